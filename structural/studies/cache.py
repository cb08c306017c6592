"""Keep compiled programs from one run of the command line to the next."""

import contextlib
import os
from pathlib import Path

import jax
import platformdirs

_MOST_BYTES = 2**28


def use_compilation_cache() -> None:
    """Point JAX at the user's cache folder. Whatever JAX's own variables say is left as it is."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX keeps only what took a second to compile, and a study is mostly smaller programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = platformdirs.user_cache_path("structural") / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder) and os.access(folder, os.W_OK | os.X_OK):
            _trim(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))


def _is_private(folder: Path) -> bool:
    """JAX runs what it finds there, and a program can hold constants from the data."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)


def _trim(folder: Path) -> None:
    """Drop the least recently used programs. JAX's own limit would list the folder again for each one it writes."""
    kept, files = 0, {path: path.stat() for path in folder.glob("*-cache")}
    for path in sorted(files, key=lambda path: -files[path].st_atime):
        kept += files[path].st_size
        if kept > _MOST_BYTES:
            path.unlink(missing_ok=True)
