"""Checks that bids and search logs share."""

from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.tables.values import Locator, as_numbers, refuse_missing


def positive_numbers(column: pd.Series, locate: Locator, *, or_zero: bool = False) -> np.ndarray:
    values = as_numbers(column, locate)
    if not np.isfinite(values).all():
        refuse_missing(str(column.name), ~np.isfinite(values), locate)
    if (bad := values < 0 if or_zero else values <= 0).any():
        raise DataError(
            f"Column {column.name!r} must be {'at least' if or_zero else 'above'} zero, but holds "
            f"{listing(np.unique(values[bad]), 3)} in {locate(bad, column.name)}. Correct or remove these rows."
        )
    return values


def one_per_unit(values: np.ndarray, units: np.ndarray, name: str, kind: str, locate: Locator, why: str) -> np.ndarray:
    """Each unit's value of a column that must not vary within a unit."""
    own = np.empty(units.max() + 1, values.dtype)
    own[units] = values
    if (differs := (own[units] != values) & (values == values)).any():
        raise DataError(
            f"Column {name!r} must be the same throughout each {kind}, but differs in {locate(differs, name)}. {why}"
        )
    return own


def refuse_repeats(units: np.ndarray, members: np.ndarray, locate: Locator, what: str, remedy: Any) -> None:
    pairs = units.astype(np.int64) * (int(members.max()) + 1) + members
    if (np.diff(np.sort(pairs)) == 0).any():
        raise DataError(f"{what} in {locate(pd.Index(pairs).duplicated(keep=False), None)}. {remedy}")


def unit_locator(name: str, units: np.ndarray, labels: pd.Index) -> Locator:
    return lambda bad, _: f"{bad.sum():,} of {bad.size:,} rows ({name} = {listing(labels[np.unique(units[bad])])})"
