"""Formulas as columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from structural.errors import DataError
from structural.tables.expressions import columns_of
from structural.tables.formulas import Binder, Encoding, Term, indicator_name, parse_formula, refuse_term, term_values
from structural.tables.frames import match
from structural.tables.values import Locator

CONSTANT = Term("1", ("number", 1.0))


def bind_formula(binder: Binder, text: str, *, absorbed: bool = False) -> tuple[Term, ...]:
    """The formula's terms, with its intercept first unless fixed effects take its place."""
    parts = parse_formula(text)
    if len(parts) > 1:
        raise DataError(f"The formula {text!r} has a bar, which means nothing here. Fixed effects go in absorb=.")
    has_constant = () in parts[0]
    return (CONSTANT,) * (has_constant and not absorbed) + binder.bind(parts[0], has_constant=has_constant or absorbed)


def bind_term(binder: Binder, text: object) -> tuple[Term, ...]:
    """The columns of one term, which may be `"1"`, or a column's name without backticks."""
    if str(text).strip() in ("1", "intercept") and match(text, binder.frame.columns) is None:
        return (CONSTANT,)
    quoted = f"`{text}`" if text in binder.frame.columns else str(text)
    return bind_formula(binder, quoted, absorbed=True)


def used_features(
    terms: Sequence[Term], encoding: Encoding, frame: pd.DataFrame, locate: Locator
) -> dict[str, np.ndarray]:
    """The columns that these terms read, each category of them included. Values that are not finite are refused."""
    encoding = _narrowed(encoding, terms)
    term_matrix(terms, encoding, frame, locate)
    return {name: values.astype(float) for name, values in encoding.features(frame, locate).items()}


def term_matrix(terms: Sequence[Term], encoding: Encoding, frame: pd.DataFrame, locate: Locator) -> np.ndarray:
    """`[row, term]`. Values that are missing or not finite are refused."""
    features, matrix = _narrowed(encoding, terms).features(frame, locate), np.empty((len(frame), len(terms)), order="F")
    for column, term in zip(matrix.T, terms, strict=True):
        column[:] = term_values(term, features)
        if (bad := ~np.isfinite(column)).any():
            refuse_term(term, bad, features, encoding, locate)
    return matrix


def _narrowed(encoding: Encoding, terms: Sequence[Term]) -> Encoding:
    used = {column for term in terms for column in columns_of(term.expression)}
    categorical = (
        pair for pair in encoding.categorical if any(indicator_name(pair[0], level) in used for level in pair[1])
    )
    return Encoding(tuple(name for name in encoding.numeric if name in used), tuple(categorical))
