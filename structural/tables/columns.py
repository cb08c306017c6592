"""A data frame's number, cluster and weight columns, as checked arrays."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError
from structural.tables.frames import column_name
from structural.tables.values import as_labels, as_numbers, is_categorical, refuse_missing, row_locator


def column_names(frame: pd.DataFrame, wanted: Any, role: str) -> list[str]:
    """The frame's own spelling of no column (None), one, or a list of them."""
    if isinstance(wanted, pd.DataFrame | pd.Series):
        raise DataError(f"{role}= takes column names, not values. Add the values to the table and give their name.")
    wanted = [] if wanted is None else list(wanted) if types.is_list_like(wanted) else [wanted]
    if not all(types.is_scalar(name) for name in wanted):
        raise DataError(f"{role}= takes a column's name, not a list or the column's values.")
    return [column_name(frame, name, f"{role}=") for name in wanted]


def read_numbers(frame: pd.DataFrame, name: str) -> np.ndarray:
    """A column as finite float64 numbers."""
    return checked_numbers(np.array(column_numbers(frame[name])), frame, name, allow_missing=False)


def read_clusters(frame: pd.DataFrame, name: str) -> np.ndarray:
    codes, labels = as_labels(frame[name], row_locator(frame.index), fold_case=False)
    if len(labels) < 2:
        raise DataError(f"Column {name!r} puts every row in one cluster, so no standard error exists. Use finer ones.")
    return codes.astype(np.int32)


def read_weights(frame: pd.DataFrame, name: str) -> np.ndarray:
    weights = read_numbers(frame, name)
    if (weights < 0).any():
        where = row_locator(frame.index)(weights < 0, name)
        raise DataError(f"Column {name!r} is negative in {where}. Weights must be zero or more.")
    if not weights.any():
        raise DataError(f"Column {name!r} gives every row a weight of zero. Some weights must be positive.")
    return weights / weights.mean()


def holds_labels(column: pd.Series) -> bool:
    if types.is_datetime64_any_dtype(column) or types.is_timedelta64_dtype(column):
        raise DataError(f"Column {column.name!r} holds dates or durations. Turn it into a number, such as days.")
    return is_categorical(column)


def column_numbers(column: pd.Series) -> np.ndarray:
    return as_numbers(column, row_locator(column.index))


def checked_numbers(values: np.ndarray, frame: pd.DataFrame, name: str, allow_missing: bool) -> np.ndarray:
    if allow_missing and (infinite := np.isinf(values)).any():
        where = row_locator(frame.index)(infinite, name)
        raise DataError(f"Column {name!r} is infinite in {where}. Replace these values, with NaN if they are unknown.")
    if not allow_missing and not (finite := np.isfinite(values)).all():
        refuse_missing(name, ~finite, row_locator(frame.index))
    return values
