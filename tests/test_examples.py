"""Every example runs: the blocks of the docs, the files in models/ and the notebooks.

They share a file, and so a worker, because they fit the same models.
"""

import functools
import os
import re
import shlex
import tomllib
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, problems_allowed, shared_file
from dynamic_cases import within_errors
from examples import NOTEBOOKS, PAGES, STUDIES, blocks, code_cells, shrunk, text
from markupsafe import escape
from nbclient import NotebookClient
from smaller import SMALLER
from typer.testing import CliRunner

import structural
from structural import causal, choice, datasets
from structural import counterfactual as cf
from structural.studies.cli import app

# Data that a notebook's reader downloads, and that the tests do not.
NEEDS = {
    "notebooks/auctions.ipynb": ["timber_bids.csv"],
    "notebooks/designs.ipynb": ["mpdta.csv", "california_prop99.csv"],
}
# Nevo's model has consumers who like higher prices, and real till lines fail some checks. Their reports say so.
FLAGGED = {"models/cereal_merger.toml", "models/grocery_coupons.toml"}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("name", SMALLER)
def test_what_shrinks_an_example_is_in_it(name):
    source = "\n".join(cell.source for cell in code_cells(name)) if name in NOTEBOOKS else text(name)
    assert [old for old in SMALLER[name] if old not in source] == [], "update tests/smaller.py"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with problems_allowed():
        exec(shrunk(page, "\n".join(blocks(page, "python"))), {"__name__": "__docs__"})
    assert re.search(r"lower +\w*upper", capsys.readouterr().out)


def test_the_script_for_a_cluster_runs_as_one_process(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jax.distributed.initialize", lambda: None)
    trips = datasets.coffee().head(1600)
    for name in ("trips-0", "sample", "category-0"):
        trips.to_parquet(f"{name}.parquet")
    with problems_allowed():
        exec("\n".join(blocks("docs/scale.md", "py")), {"__name__": "__docs__"})
    assert "consumer_surplus" in capsys.readouterr().out


def commands(page):
    """The page's calls of `structural`, but for those of a file in models/, which has a test of its own."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("structural ")]
    return [words for line in lines if not set(words := shlex.split(line, comments=True)[1:]) & set(STUDIES)]


@pytest.fixture(scope="module")
def after_commands(tmp_path_factory):
    @functools.cache
    def folder(page):
        with chdir(tmp_path_factory.mktemp("commands")):
            for words in commands(page):
                assert "Problem" not in command(*words)
            return Path.cwd()

    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_run(page, after_commands):
    assert any(after_commands(page).iterdir())


def test_the_starter_study_gives_what_the_python_calls_give(after_commands):
    folder = after_commands("docs/studies.md")
    files = {"estimates.csv", "elasticities.csv", "counterfactuals.csv", "fit.structural", "report.html"}
    assert {path.name for path in (folder / "results").iterdir()} >= files
    roles = {
        "case": "trip",
        "item": "brand",
        "chosen": "bought",
        "user": "shopper",
        "price": "price",
        "outside": "none",
    }
    data = choice.ChoiceData.from_long(pd.read_csv(folder / "my-study/coffee.csv"), **roles)
    fit = choice.MixedLogit("price + promoted", random={"price": "-lognormal"}).fit(data, seed=0)
    pd.testing.assert_frame_equal(structural.load(folder / "results/fit.structural").summary(), fit.summary())
    written = pd.read_csv(folder / "results/counterfactuals.csv", index_col=[0, 1, 2], encoding="utf-8-sig")
    expected = cf.evaluate(fit, cf.PriceChange(relative={"alto": 0.1})).summary()
    pd.testing.assert_frame_equal(written.loc["Alto raises its price by 10%"], expected)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_toml_blocks_run(page, tmp_path):
    """A block stands in for those sections of the yogurt study that it has."""
    sections = re.split(r"(?m)^(?=\[)", text("models/yogurt_merger.toml"))[1:]
    for block in blocks(page, "toml"):
        given = tomllib.loads(block)
        rest = [section for section in sections if not given.keys() & tomllib.loads(section).keys()]
        (tmp_path / "study.toml").write_text("\n".join([block, *rest]), encoding="utf-8")
        assert "95% interval" in command("run", tmp_path / "study.toml", "--out", tmp_path / "out")


@dataclass
class Run:
    folder: Path
    output: str

    @property
    def fit(self):
        return structural.load(self.folder / "fit.structural")

    @property
    def report(self):
        return (self.folder / "report.html").read_text(encoding="utf-8")

    def table(self, pattern, **options):
        [path] = self.folder.glob(f"{pattern}.csv")
        return pd.read_csv(path, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def once(stem):
        folder, name = tmp_path_factory.mktemp(stem), f"models/{stem}.toml"
        (folder / "study.toml").write_text(shrunk(name, text(name)), encoding="utf-8")
        return Run(folder, command("run", folder / "study.toml", "--out", folder))

    return once


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_answers_each_question_in_a_report_that_stands_alone(name, run):
    done = run(Path(name).stem)
    sections = [section for section in tomllib.loads(text(name)).values() if isinstance(section, list)]
    for question in (question for section in sections for question in section):
        assert f"<h2>{escape(question['name'])}</h2>" in done.report
    assert "<img" in done.report and not re.search(r'(src|href)="(?!data:)', done.report)
    assert len(done.table("estimates")) == len(done.fit.summary()) > 0
    assert "Problem" not in done.output or name in FLAGGED, done.output


def test_the_yogurt_study_leads_with_its_answer(run):
    page = run("yogurt_merger").report
    answer = re.search(r"The price of dannon rises by [\d.]+% \(95% interval", page)
    assert answer.start() < page.index("60% of consumers buy nothing") < page.index("<img") < page.index("R-hat")


def test_the_401k_study(run):
    done = run("401k_average_effect")
    bounds = done.table("if_a_taste_for_saving_was_left_out")["estimate"]
    assert 0 < bounds[0] < done.fit.estimate < bounds[1]
    # Published estimates on these households lie near 8,000 dollars.
    assert done.fit.estimate == pytest.approx(8, abs=1.5)


def test_the_targeting_study_keeps_to_its_budget(run):
    done = run("401k_targeting")
    assert 5 < done.fit.summary().loc["ate", "estimate"] < 12
    assert done.table("whom_to_offer*dollars", index_col=0).loc["share treated", "estimate"] < 0.45


def test_the_schooling_study(run):
    formula = "lwage ~ exper + I(exper**2) + black + smsa + south + [educ ~ nearc4]"
    done = run("schooling_iv")
    pd.testing.assert_frame_equal(done.fit.summary(), causal.iv(datasets.load("schooling"), formula).summary())
    assert "Anderson-Rubin" in done.report


def test_the_airline_study(run):
    done = run("airline_deep_iv")
    expected = done.fit.effect(datasets.simulate_airline(10, seed=1), 15, 20)["estimate"]
    assert done.table("raising*")["estimate"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "truth", "table"),
    [("senate_incumbency", 7.41, "density"), ("store_rollout", 1.37, "event_study"), ("test_market", 2, "weights")],
)
def test_studies_of_designs(name, truth, table, run):
    lower, upper = run(name).fit.interval()
    assert lower[0] < truth < upper[0]
    assert len(run(name).table(table)) > 2


def test_the_study_of_a_graph(run):
    expected = causal.discover(datasets.simulate_graph(), alpha=0.01, tiers=[["v0", "v1"], ["v6", "v7"]])
    assert run("signal_graph").fit.directed == expected.directed
    assert "No unmeasured variable" in run("signal_graph").report


def test_the_bus_study(run):
    assert "The share of replace rises" in run("bus_engines").output
    within_errors(run("bus_engines").fit, {"replacement_cost": 10, "maintenance": 2.3})


def test_balancing_helps_a_bandit_with_a_wrong_model(run):
    assert run("balanced_bandits").fit.contrast({"BLUCB": 1, "LinUCB": -1}).summary()["upper"].item() < 0


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_draws_what_it_shows(name, tmp_path):
    for file in NEEDS.get(name, []):
        shared_file(f"data/{file}")
    shown = code_cells(name)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(shrunk(name, cell.source)) for cell in shown])
    client = NotebookClient(notebook, timeout=600, kernel_name="python3")
    client.execute(cwd=str(ROOT / "notebooks"), env=os.environ | {"TQDM_DISABLE": "1"})
    nbformat.write(notebook, tmp_path / Path(name).name)
    assert pictures(notebook.cells) == pictures(shown)


def pictures(cells):
    return [sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in cells]
