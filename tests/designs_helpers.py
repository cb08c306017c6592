import json

import numpy as np
import pandas as pd
import pytest
from conftest import shared_file

import structural
from structural.results.estimate import Estimate

PANEL = {"outcome": "y", "unit": "unit", "period": "period"}


def reference_case(name):
    return next(case for case in json.loads(shared_file("reference/causal.json").read_text()) if case["id"] == name)


def shared_table(name):
    return pd.read_csv(shared_file(f"data/{name}.csv"))


def assert_same(first, second, rel=1e-7):
    columns = ["estimate", "std_error", "lower", "upper"]
    assert first.summary()[columns].to_numpy() == pytest.approx(second.summary()[columns].to_numpy(), rel=rel)


def assert_complete(result, folder):
    """The result prints, plots, opens in ArviZ, and comes back the same from a file."""
    structural.save(result, folder / "fit.structural")
    loaded = structural.load(folder / "fit.structural")
    pd.testing.assert_frame_equal(loaded.summary(), result.summary())
    assert repr(loaded) == repr(result)
    assert loaded.diagnostics() == result.diagnostics()
    assert "<table" in loaded._repr_html_()
    for name, table in result.tables().items():
        assert loaded.tables()[name].to_csv() == table.to_csv()
    loaded.plot().canvas.draw()
    if isinstance(result, Estimate):
        draws = np.asarray(loaded.idata.posterior["estimate"])[..., result.main]
        lower, upper = (end[result.main] for end in result.interval())
        assert 0.92 < np.mean((lower <= draws) & (draws <= upper)) <= 1
    return loaded
