"""Formulas give formulaic's columns without executing anything."""

import formulaic
import numpy as np
import pandas as pd
import pytest

from structural import DataError, choice
from structural.tables.formulas import Binder, parse_formula, term_values
from structural.tables.values import row_locator


@pytest.mark.parametrize(
    "formula",
    [
        "x * z + log(x)",
        "(x + z):g + g",
        "x + x:g + C(n)",
        "g * C(n)",
        "center(x) + scale(z) + I(x**2 / 3 - z)",
        "`unit price` + np.log(`unit price`) + qualité",
        "0 + g + x",
    ],
)
def test_columns_match_formulaic(formula):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((40, 4)), columns=["x", "z", "unit price", "qualité"])
    frame = frame.assign(g=rng.choice(list("abc"), 40), n=rng.integers(3, size=40))
    (parsed,), binder = parse_formula(formula), Binder(frame, row_locator(frame.index))
    terms = binder.bind(parsed, has_constant=() in parsed)
    features = binder.encoding.features(frame, binder.locate)
    ours = pd.DataFrame({term.name: term_values(term, features) for term in terms})
    theirs = pd.DataFrame(formulaic.model_matrix(formula, frame)).drop(columns="Intercept", errors="ignore")
    pd.testing.assert_frame_equal(ours, theirs, check_like=True, check_dtype=False, check_column_type=False)


@pytest.mark.parametrize(
    "term",
    [
        "open('{path}', 'w')",
        "I(open('{path}', 'w'))",
        "{{__import__('pathlib').Path('{path}').touch()}}",
        "np.savetxt('{path}', price)",
        "price.to_csv('{path}')",
        "log([open('{path}', 'w') for _ in 'a'])",
        "I((lambda: open('{path}', 'w'))())",
        "log(price, out=open('{path}', 'w'))",
    ],
)
def test_a_formula_cannot_run_code(tmp_path, term):
    with pytest.raises(DataError, match=r"not allowed|cannot be read"):
        choice.Logit("price + " + term.format(path=tmp_path / "made"))
    assert not list(tmp_path.iterdir())
