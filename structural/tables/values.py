"""Columns as numbers, yes/no flags or labels, however they were typed."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError, listing
from structural.tables.frames import spelling

# Turns a mask of bad rows, and their column, into words such as "3 of 2,412 rows (trip = 118, 540, 1907)".
Locator = Callable[[np.ndarray, Any], str]

MISSING = frozenset({"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", ".", "-"})
_FLAGS = {"yes": 1.0, "y": 1.0, "true": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "false": 0.0, "f": 0.0}


def row_locator(index: pd.Index) -> Locator:
    return lambda bad, _: f"{bad.sum():,} of {bad.size:,} rows (row {listing(index[bad])})"


def is_categorical(column: pd.Series) -> bool:
    """Whether a column holds labels. Text that is mostly numbers is a numeric column with typing errors."""
    if types.is_numeric_dtype(column):
        return False
    words = _words(column)[1]
    words = words[~words.isin(MISSING)]
    if words.isin(_FLAGS).all():
        return False
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    return bool(words.str.fullmatch(r"[-+(\s$€£¥−]*[\d.,' ]*\d(e[-+]?\d+)?[\s%$€£¥)]*").mean() < 0.5)  # noqa: RUF001


def as_numbers(column: pd.Series, locate: Locator) -> np.ndarray:
    """float64, with NaN where a value is missing. Yes/No and True/False count as 1 and 0."""
    if types.is_numeric_dtype(column) and not types.is_complex_dtype(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    codes, words = _words(column)
    numbers = pd.to_numeric(words, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
    if not (np.isfinite(numbers) & (numbers != 0) & (numbers != 1)).any():
        numbers = np.where(np.isnan(numbers), words.map(_FLAGS).to_numpy(np.float64, na_value=np.nan), numbers)
    unreadable = np.append(np.isnan(numbers) & ~words.isin(MISSING).to_numpy(), False)[codes]
    if unreadable.any():
        raise DataError(
            f"Column {column.name!r} should hold numbers, but holds text such as "
            f"{listing(column[unreadable].unique(), 3)} in {locate(unreadable, column.name)}. "
            "Write plain numbers, with no units. For decimal commas, read the file with structural.read_table. "
            "If the values are categories, write C(column) in the formula."
        )
    return np.append(numbers, np.nan)[codes]


def as_flags(column: pd.Series, locate: Locator) -> np.ndarray:
    """Booleans from 1/0, True/False or Yes/No."""
    if column.dtype == bool:
        return column.to_numpy()
    if is_categorical(column):
        codes, words = _words(column)
        values = np.append(words.map(_FLAGS | {"1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}).astype(float), np.nan)[
            codes
        ]
    else:
        values = column.to_numpy() if column.dtype == np.int64 else as_numbers(column, locate)
    flags = values == 1
    if (other := ~flags & (values != 0)).any():
        raise DataError(
            f"Column {column.name!r} should hold 1/0, True/False or Yes/No, but holds "
            f"{listing(column[other].unique(), 3)} in {locate(other, column.name)}. Recode these values."
        )
    return flags


def as_labels(
    column: pd.Series, locate: Locator, *, fold_case: bool, allow_missing: bool = False
) -> tuple[np.ndarray, pd.Index]:
    """Each row's code (-1 where missing) and the sorted labels, so that row order changes nothing.

    Stray spaces never make a new label. With `fold_case`, nor does letter case: the commonest spelling wins.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        return _integer_labels(column.to_numpy())
    codes, found = pd.factorize(column, sort=isinstance(column.dtype, pd.CategoricalDtype))
    labels = pd.Index(np.asarray(found))
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == np.round(labels)).all():
        labels = labels.astype(np.int64)
    elif labels.dtype.kind == "O":
        labels = labels.astype(str).str.strip()
        if fold_case and (keys := labels.map(spelling)).has_duplicates:
            counts = np.bincount(codes[codes >= 0], minlength=len(labels))
            ranked = pd.DataFrame({"key": keys, "label": labels, "count": counts}).sort_values(["count", "label"])
            labels = keys.map(dict(zip(ranked["key"], ranked["label"], strict=True)))
        labels = labels.where(labels != "")
    merged, labels = pd.factorize(labels, sort=not isinstance(column.dtype, pd.CategoricalDtype))
    codes = np.append(merged, -1).astype(np.int32)[codes]
    if not allow_missing and (codes < 0).any():
        refuse_missing(str(column.name), codes < 0, locate)
    return codes, labels


def refuse_missing(name: str, missing: np.ndarray, locate: Locator, remedy: str = "") -> NoReturn:
    raise DataError(
        f"Column {name!r} is missing or infinite in {locate(missing, name)}. "
        f"No row is dropped for you: fill these values in, or remove the rows.{remedy}"
    )


def _words(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, found = pd.factorize(column)
    return codes, pd.Series(np.asarray(found, dtype=object)).astype(str).str.strip().str.lower()


def _integer_labels(values: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    low, high = int(values.min()), int(values.max())
    if high - low > 2 * values.size:
        codes, labels = pd.factorize(values, sort=True)
        return codes.astype(np.int32), pd.Index(labels)
    # Dense integer ids need no hash table, which is most of the time it takes to read ten million rows.
    shifted = values.astype(np.int64, copy=False) - low if low else values
    present = np.zeros(high - low + 1, bool)
    present[shifted] = True
    codes = (np.cumsum(present) - 1).astype(np.int16 if present.size < 2**15 else np.int32)
    return codes[shifted], pd.Index(np.flatnonzero(present) + low)
