"""Statistics of the whole data, from its parts. With whole data they are the plain ones, and send nothing."""

from typing import Any

import numpy as np
import pandas as pd

from structural.distributed.calls import in_parts, of_parts, total
from structural.distributed.messages import process_index
from structural.errors import DataError, listing
from structural.tables.frames import spelling
from structural.tables.values import as_labels, row_locator


def moments(values: np.ndarray, ddof: int = 0) -> tuple[Any, Any]:
    """The mean and the standard deviation along the last axis."""
    if not in_parts():
        return values.mean(axis=-1), values.std(axis=-1, ddof=ddof)
    count, sums = total((values.shape[-1], values.sum(axis=-1)))
    mean = sums / count
    return mean, np.sqrt(total(((values - mean[..., None]) ** 2).sum(axis=-1)) / (count - ddof))


def anywhere(flags: Any) -> Any:
    """Whether each flag is set in any part."""
    return total(np.asarray(flags)) > 0


def pooled_labels(labels: pd.Index, dtype: Any = None) -> tuple[np.ndarray, pd.Index, np.ndarray]:
    """The place of each of this part's distinct `labels` among all, the labels of all, and how many parts have each.

    They are ordered as `as_labels` would order the whole column, whose `dtype` may be categorical.
    """
    own = labels.to_frame(index=False)
    own = own.set_axis([str(level) for level in range(own.shape[1])], axis=1)
    if isinstance(dtype, pd.CategoricalDtype):
        every = pd.Series(dtype.categories, dtype=dtype)
        order = as_labels(every, row_locator(every.index), fold_case=False, allow_missing=True)[1]
        own = own.astype(pd.CategoricalDtype(order)) if labels.isin(order).all() else own
    parts = of_parts(own)
    stacked = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    levels = [as_labels(column, row_locator(stacked.index), fold_case=False) for _, column in stacked.items()]
    keys = np.ravel_multi_index([codes for codes, _ in levels], [max(len(level), 1) for _, level in levels])
    _, first, places, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    columns = [level[codes[first]] for codes, level in levels]
    whole = pd.MultiIndex.from_arrays(columns) if len(columns) > 1 else columns[0]
    begin = sum(len(part) for part in parts[: process_index()])
    return places[begin : begin + len(own)], whole.set_names(labels.names), counts


def pooled_codes(codes: np.ndarray, labels: pd.Index) -> np.ndarray:
    """Codes of clusters that mean the same in every part."""
    return pooled_labels(labels)[0][codes] if in_parts() else codes


def pooled_categories(labels: pd.Index, dtype: Any, column: Any) -> tuple[np.ndarray, pd.Index]:
    """`pooled_labels` for items and levels, in which letter case makes no difference."""
    places, whole, _ = pooled_labels(labels, dtype)
    if (alike := whole.map(spelling).duplicated(keep=False)).any():
        raise DataError(f"The parts spell {listing(whole[alike], 4)} differently in {column!r}. Spell them alike.")
    return places, whole


def require_other_rows(rows: pd.DataFrame, remedy: str) -> None:
    """Where rows have no labels to tell by, refuse two parts that are one table in two orders."""
    prints = of_parts(int(pd.util.hash_pandas_object(rows, index=False).to_numpy().sum()))
    if len(set(prints)) < len(prints):
        raise DataError(f"Several processes hold the same rows, which would be counted twice. {remedy}")


def distinct_count(keys: np.ndarray) -> int:
    return len(np.unique(np.concatenate(of_parts(np.unique(keys)))))


def outer_products(keys: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """`sums.T @ sums`, for a row per cluster. The rows of a cluster whose key is in several parts are added first."""
    if not in_parts():
        return sums.T @ sums
    found, counts = np.unique(np.concatenate(of_parts(keys)), return_counts=True)
    spanning = found[counts > 1]
    spans, joined = np.isin(keys, spanning), np.zeros((len(spanning), sums.shape[1]))
    joined[np.searchsorted(spanning, keys[spans])] = sums[spans]
    within, joined = total((sums[~spans].T @ sums[~spans], joined))
    return within + joined.T @ joined
