"""The project's pages, study files and notebooks, ready to run."""

import re

import nbformat
from conftest import ROOT
from smaller import SMALLER


def files(pattern):
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))


# The blocks of the API reference are signatures.
PAGES = ["README.md", *(page for page in files("docs/*.md") if page != "docs/api.md")]
STUDIES, NOTEBOOKS = files("models/*.toml"), files("notebooks/*.ipynb")


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def shrunk(name, source):
    for old, new in SMALLER.get(name, {}).items():
        source = source.replace(old, new)
    return source


def blocks(page, language):
    """The page's fenced blocks whose language matches a pattern."""
    return [code for kind, code in fences(page) if re.fullmatch(language, kind)]


def fences(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text(page))


def code_cells(name):
    return [cell for cell in nbformat.reads(text(name), as_version=4).cells if cell.cell_type == "code"]
