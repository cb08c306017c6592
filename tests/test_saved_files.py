"""A saved file of every kind still opens, and answers as its result did before it was saved."""

import json
import re
import zipfile

import pytest
from conftest import problems_allowed
from saved.specimens import FOLDER, answers, opened

import structural
from structural.storable import CLASSES

FILES = sorted(FOLDER.glob("*/*.structural"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_saved_file_still_answers(path, tmp_path):
    structural.save(opened(path), tmp_path / path.name)
    result, expected = opened(tmp_path / path.name), json.loads((path.parent / "answers.json").read_text())[path.stem]
    with problems_allowed():
        found = answers(path.stem, result)
    for column, cells in expected.items():
        near = [pytest.approx(cell, rel=1e-4, abs=1e-7) if isinstance(cell, float) else cell for cell in cells]
        assert found[column] == near, column
    assert repr(result)


def test_every_storable_class_is_in_a_saved_file():
    # A comparison keeps what this model fits, but no result keeps the model itself.
    held = {"shopping.PastShares"}
    for path in FILES:
        with zipfile.ZipFile(path) as archive:
            held |= set(re.findall(r'"object": \["([\w.]+)"', archive.read("manifest.json").decode()))
    assert held == set(CLASSES), "Add a result that holds each new class to tests/saved/specimens.py, and run it."
    assert sum(path.stat().st_size for path in FOLDER.rglob("*.structural")) < 2e6
