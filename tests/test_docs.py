"""The docs are current and their links lead somewhere. test_examples.py runs their examples."""

import ast
import functools
import re
import runpy
import subprocess

import pytest
from conftest import ROOT
from examples import NOTEBOOKS, PAGES, blocks, code_cells, fences, text

import structural


def public(name):
    """What a dotted name such as `cf.evaluate` stands for."""
    first, *rest = name.split(".")
    start = structural if first == "structural" else getattr(structural, {"cf": "counterfactual"}.get(first, first))
    return functools.reduce(getattr, rest, start)


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    assert builder["render"]() == builder["PAGE"].read_text(encoding="utf-8"), "run `make docs`"


def test_the_first_page_names_real_calls_and_leads_to_every_page_and_notebook():
    page = text("docs/index.md")
    assert page.startswith("# Which method answers my question?")
    assert all(callable(public(name)) for name in re.findall(r"`(\w+\.\w+)`", page))
    others = {name.removeprefix("docs/") for name in (*PAGES, *NOTEBOOKS)} - {"README.md", "index.md"}
    assert others - set(re.findall(r"\]\((?:\.\./)?([^)#]*)", page)) == set()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebooks_are_executed_and_quiet(name):
    cells = code_cells(name)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [o for cell in cells for o in cell.outputs if o.output_type == "error" or o.get("name") == "stderr"]


@pytest.mark.parametrize("page", PAGES)
def test_blocks_that_cannot_run_here_are_well_formed(page):
    """`py` marks Python that needs a cluster or a GPU, and `python` what the tests run."""
    assert {language for language, _ in fences(page)} <= {"python", "py", "sh", "bash", "toml", "text"}
    for block in blocks(page, "py"):
        ast.parse(block)
        for name in re.findall(r"\b(?:structural|cf)(?:\.\w+)+", block):
            public(name)
    for block in blocks(page, "sh|bash"):
        subprocess.run(["bash", "-n"], input=block, text=True, check=True)


@pytest.mark.parametrize("page", [ROOT / page for page in PAGES], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
