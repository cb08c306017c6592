"""The examples in the docs run, and the API reference matches the docstrings."""

import json
import re
import runpy

import pytest
from conftest import ROOT, problems_allowed

PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if path.name != "api.md"]


@pytest.mark.parametrize("page", [path.name for path in PAGES if "```python" in path.read_text(encoding="utf-8")])
def test_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = next(path for path in PAGES if path.name == page)
    blocks = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
    with problems_allowed():
        exec("\n".join(blocks), {"__name__": "__docs__"})
    assert re.search(r"lower +\w*upper", capsys.readouterr().out)


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    assert builder["render"]() == builder["PAGE"].read_text(encoding="utf-8"), "run `make docs`"


def test_notebooks_are_executed_and_quiet():
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        cells = [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
        assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
        assert not [
            o for cell in cells for o in cell["outputs"] if o["output_type"] == "error" or o.get("name") == "stderr"
        ]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
