"""The panels of the research designs that are read from files."""

import pytest
from conftest import shared_file

from structural import DataError, datasets


def test_published_panels_are_read_from_a_folder():
    folder = shared_file("data/mpdta.csv").parent
    assert datasets.county_employment(folder=folder)["first_treated"].value_counts()[2004] == 100
    assert datasets.proposition_99(folder=folder).groupby("state")["packs"].count().tolist() == [31] * 39


def test_another_file_of_the_same_name_is_refused(tmp_path):
    (tmp_path / "mpdta.csv").write_text("a,b\n1,2\n3,4\n")
    with pytest.raises(DataError, match="lacks some of the columns"):
        datasets.county_employment(folder=tmp_path)
