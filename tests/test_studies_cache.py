"""The command line starts quickly, and keeps compiled programs in a private folder of bounded size."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from structural.studies import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "structural" / "compiled"


@pytest.fixture
def settings(monkeypatch):
    """Stands in for JAX's settings, which the other tests of this process depend on."""
    values = cache.jax.config.values | {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    monkeypatch.setattr(cache, "jax", SimpleNamespace(config=SimpleNamespace(values=values, update=values.__setitem__)))
    return values


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "structural", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pandas", "matplotlib"}


def test_the_default_folder_is_private(folder, settings):
    cache.use_compilation_cache()
    assert settings["jax_compilation_cache_dir"] == str(folder)
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("choice", [{"jax_compilation_cache_dir": "mine"}, {"jax_enable_compilation_cache": False}])
def test_the_users_settings_stand(folder, settings, choice, monkeypatch):
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "3")
    settings |= choice | {"jax_persistent_cache_min_compile_time_secs": 3.0}
    before = dict(settings)
    cache.use_compilation_cache()
    assert settings == before
    assert not folder.exists()


def test_a_folder_that_cannot_be_made_is_passed_over(folder, settings):
    folder.parent.write_text("a file is in the way")
    cache.use_compilation_cache()
    assert settings["jax_compilation_cache_dir"] is None


def test_a_folder_that_others_can_write_to_is_not_used(folder, settings):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    cache.use_compilation_cache()
    assert settings["jax_compilation_cache_dir"] is None


def test_the_least_recently_used_programs_go_first(folder, settings, monkeypatch):
    folder.mkdir(parents=True, mode=0o700)
    for name, used in {"old-cache": 1, "new-cache": 3, "middle-cache": 2, "notes.txt": 0}.items():
        (folder / name).write_bytes(bytes(40))
        os.utime(folder / name, (used, used))
    monkeypatch.setattr(cache, "_MOST_BYTES", 100)
    cache.use_compilation_cache()
    assert {path.name for path in folder.iterdir()} == {"new-cache", "middle-cache", "notes.txt"}
