"""The command line, from a study file to its report."""

import subprocess
import sys
from html.parser import HTMLParser

import pandas as pd
import pytest
from conftest import compilations
from typer.testing import CliRunner

import structural
from structural.studies.cli import app

FILES = ("estimates.csv", "elasticities.csv", "counterfactuals.csv", "fit.structural", "report.html")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def edit(path, *pairs):
    text = path.read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


@pytest.fixture
def study(tmp_path):
    assert command("init", tmp_path).exit_code == 0
    return tmp_path / "study.toml"


@pytest.fixture
def quick_study(study):
    edit(
        study,
        ('method = "mcmc"', 'method = "mle"'),
        ('type = "MixedLogit"', 'type = "Logit"'),
        ("random =", "# random ="),
    )
    return study


def test_labels_stay_text_in_the_report_and_the_tables(quick_study, tmp_path):
    label = "=1+<script>alert(1)</script>$x^$"
    edit(tmp_path / "coffee.csv", ("casa", label))
    edit(quick_study, ("casa =", f'"{label}" ='), ('"casa"', f'"{label}"'), ("The best price for Casa", "@<b>name"))
    assert command("run", quick_study, "--out", tmp_path / "out").exit_code == 0
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page := (tmp_path / "out/report.html").read_text())
    assert "script" not in tags
    assert "@&lt;b&gt;name" in page
    for name in FILES[:3]:
        cells = pd.read_csv(tmp_path / "out" / name, encoding="utf-8-sig").select_dtypes(exclude="number").stack()
        assert cells.str.contains("alert").any()
        assert not cells.str.match(r"[=+@-]").any()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[model]", "[modle]", "Did you mean 'model'"),
        ("formula =", "formla =", "Did you mean 'formula'"),
        ('"price + promoted"', "\"price + I(__import__('os'))\"", "not allowed in a formula"),
        ('"Merger"', '"Merge"', "Did you mean 'Merger'"),
        ("alto = 0.10", "altoo = 0.10", "Did you mean 'alto'"),
        ("alto = 0.10", 'alto = "10%"', "needs a finite number"),
        ('"coffee.csv"', '"tea.csv"', "no file"),
        ('case = "trip"\n', "", "needs case"),
        ("seed = 0", "seed = ", "cannot be read"),
    ],
)
def test_mistakes_in_a_study_are_named_before_fitting(study, tmp_path, old, new, message):
    edit(study, (old, new))
    with compilations() as seen:
        result = command("run", study, "--out", tmp_path / "out")
    assert (result.exit_code, seen) == (1, [])
    assert message in result.output
    assert not (tmp_path / "out").exists()


def test_priors_in_a_study_are_used(quick_study, tmp_path):
    edit(
        quick_study,
        ('"mle"', '"svi"'),
        ("# random =", 'priors = { promoted = { type = "Normal", loc = 2, scale = 0.001 } }\n#'),
    )
    assert command("run", quick_study, "--out", tmp_path).exit_code == 0
    assert structural.load(tmp_path / "fit.structural").summary().loc["promoted", "estimate"] == pytest.approx(
        2, abs=0.01
    )


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_or_interrupted_run_leaves_earlier_output_whole(quick_study, tmp_path, monkeypatch, failure):
    (out := tmp_path / "out").mkdir()
    earlier = {name: f"earlier {name}" for name in (*FILES, "notes.txt")}
    for name, text in earlier.items():
        (out / name).write_text(text)

    def fail(*_):
        raise failure

    monkeypatch.setattr("structural.studies.output.save", fail)
    assert command("run", quick_study, "--out", out).exit_code != 0
    assert {path.name: path.read_text() for path in out.iterdir()} == earlier


def test_a_run_removes_the_last_runs_tables_unless_they_were_edited(quick_study, tmp_path):
    out = tmp_path / "out"
    assert command("run", quick_study, "--out", out).exit_code == 0
    edited = next(out.glob("*marginal_costs.csv"))
    edited.write_text("my own notes")
    (out / "mine.csv").write_text("a,b")
    quick_study.write_text(quick_study.read_text().split("[[counterfactual]]")[0])
    assert command("run", quick_study, "--out", out).exit_code == 0
    assert not (out / "counterfactuals.csv").exists()
    assert (edited.read_text(), (out / "mine.csv").read_text()) == ("my own notes", "a,b")


def test_no_command_overwrites_the_users_input(study, tmp_path):
    study.write_text(study.read_text().replace("coffee.csv", "estimates.csv"))
    (tmp_path / "coffee.csv").rename(tmp_path / "estimates.csv")
    assert "already exists" in command("init", tmp_path).output
    assert "would overwrite" in command("run", study, "--out", tmp_path).output
    assert "estimates.csv" in study.read_text()


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    code = """
import os, sys, warnings
import structural, structural.studies.cli
assert not {"jax", "pandas", "arviz", "matplotlib"} & set(sys.modules)
import jax, numpyro
before = dict(jax.config.values), dict(os.environ)
from structural import choice, counterfactual, datasets, load
assert not {"arviz", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before[0].items()) and dict(os.environ) == before[1]
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
