"""The study files of the research designs, and the panels that are read from files."""

import pandas as pd
import pytest
from conftest import ROOT, shared_file
from typer.testing import CliRunner

import structural
from structural import DataError, causal, datasets
from structural.studies.cli import app


def run(name, folder):
    arguments = ["run", str(ROOT / f"models/{name}.toml"), "--out", str(folder)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, "Problem" in result.output) == (0, False)
    return structural.load(folder / "fit.structural")


@pytest.mark.parametrize(
    ("name", "truth", "table"),
    [("senate_incumbency", 7.41, "density"), ("store_rollout", 1.37, "event_study"), ("test_market", 2, "weights")],
)
def test_studies_of_effects(name, truth, table, tmp_path):
    lower, upper = run(name, tmp_path).interval()
    assert lower[0] < truth < upper[0]
    assert len(pd.read_csv(tmp_path / f"{table}.csv")) > 2


def test_the_study_of_a_graph(tmp_path):
    expected = causal.discover(datasets.simulate_graph(), alpha=0.01, tiers=[["v0", "v1"], ["v6", "v7"]])
    assert run("signal_graph", tmp_path).directed == expected.directed
    assert "No unmeasured variable" in (tmp_path / "report.html").read_text()


def test_published_panels_are_read_from_a_folder():
    folder = shared_file("data/mpdta.csv").parent
    assert datasets.county_employment(folder=folder)["first_treated"].value_counts()[2004] == 100
    assert datasets.proposition_99(folder=folder).groupby("state")["packs"].count().tolist() == [31] * 39


def test_another_file_of_the_same_name_is_refused(tmp_path):
    (tmp_path / "mpdta.csv").write_text("a,b\n1,2\n3,4\n")
    with pytest.raises(DataError, match="lacks some of the columns"):
        datasets.county_employment(folder=tmp_path)
