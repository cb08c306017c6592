"""The study files of average effects and instruments give what the Python calls give."""

import pandas as pd
import pytest
from conftest import ROOT
from typer.testing import CliRunner

import structural
from structural import causal, datasets
from structural.studies.cli import app


def run(study, folder):
    result = CliRunner().invoke(app, ["run", str(study), "--out", str(folder)], catch_exceptions=False)
    assert (result.exit_code, "Problem" in result.output) == (0, False)
    return structural.load(folder / "fit.structural")


def test_the_401k_study(tmp_path):
    fit = run(ROOT / "models/401k_average_effect.toml", tmp_path)
    bounds = pd.read_csv(tmp_path / "if_a_taste_for_saving_was_left_out.csv")["estimate"]
    assert 0 < bounds[0] < fit.estimate < bounds[1]
    # Published estimates on these households lie near 8,000 dollars.
    assert fit.estimate == pytest.approx(8, abs=1.5)


def test_the_schooling_study(tmp_path):
    formula = "lwage ~ exper + I(exper**2) + black + smsa + south + [educ ~ nearc4]"
    expected = causal.iv(datasets.load("schooling"), formula).summary()
    pd.testing.assert_frame_equal(run(ROOT / "models/schooling_iv.toml", tmp_path).summary(), expected)
    assert "Anderson-Rubin" in (tmp_path / "report.html").read_text()


def test_the_airline_study(tmp_path):
    fit = run(ROOT / "models/airline_deep_iv.toml", tmp_path)
    written = pd.read_csv(next(tmp_path.glob("raising*.csv")))["estimate"]
    assert written.tolist() == pytest.approx(fit.effect(datasets.simulate_airline(10, seed=1), 15, 20)["estimate"])
