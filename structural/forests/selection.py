"""Arguments that pick, group or describe a forest's training rows: a covariate's name, or a value for each row."""

from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, suggestion
from structural.tables.columns import read_numbers
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame, match
from structural.tables.sample import Sample
from structural.tables.values import as_flags, as_labels, row_locator

_MOST_GROUPS = 100


def chosen_rows(sample: Sample, subset: Any) -> np.ndarray:
    rows = sample.weights > 0
    if subset is not None:
        rows &= as_flags(_column(sample, subset, "subset"), row_locator(sample.index))
    if not rows.any():
        raise DataError("subset= is true for no row. Check the condition.")
    return rows


def groups(sample: Sample, subset: Any, by: Any) -> dict[Any, np.ndarray]:
    rows = chosen_rows(sample, subset)
    if by is None:
        return {None: rows}
    codes = np.full(len(rows), -1)
    codes[rows], labels = as_labels(_column(sample, by, "by")[rows], row_locator(sample.index[rows]), fold_case=False)
    if len(labels) > _MOST_GROUPS:
        raise DataError(f"by= makes {len(labels):,} groups, over the limit of {_MOST_GROUPS}. Bin it with pd.qcut.")
    return {label: codes == code for code, label in enumerate(labels.tolist())}


def regressors(sample: Sample, columns: Any, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """An intercept and the columns, with categorical ones as indicators, for the chosen rows."""
    if columns is None or isinstance(columns, str | list | tuple | pd.Index):
        names = sample.covariates.names if columns is None else [columns] if isinstance(columns, str) else columns
        frame = pd.DataFrame({name: _column(sample, name, "columns") for name in names}, sample.index)
    else:
        frame = as_frame(columns.to_frame() if isinstance(columns, pd.Series) else columns)
        _require_aligned(sample, columns if isinstance(columns, pd.Series | pd.DataFrame) else frame.values, "columns")
    if frame.columns.empty:
        return np.ones((rows.sum(), 1)), ["intercept"]
    encoding = Covariates.of(frame[rows], frame.columns)
    matrix, names = encoding.indicators(encoding.read(frame[rows]))
    return np.c_[np.ones(len(matrix)), matrix], ["intercept", *names]


def priorities(sample: Sample, priority: Any, own_estimates: np.ndarray) -> np.ndarray:
    values = read_numbers(_column(sample, priority, "priority").to_frame("priority"), "priority")
    steps = np.diff(values[np.argsort(own_estimates)])
    if np.count_nonzero(steps) > len(steps) / 2 and ((steps >= 0).all() or (steps <= 0).all()):
        raise DataError(
            "priority= is this forest's own out-of-bag estimate, which was learned from the outcomes that would "
            "judge it. Leave priority= out, to learn it on half of the rows and judge it on the rest."
        )
    return values


def _column(sample: Sample, given: Any, argument: str) -> pd.Series:
    if isinstance(given, str):
        if (place := match(given, sample.covariates.names)) is None:
            raise DataError(
                f"{argument}= names {given!r}, which is not a covariate. {suggestion(given, sample.covariates.names)} "
                f"For another column, pass its values: table[{given!r}]."
            )
        return sample.covariates.decode(sample.features).iloc[:, place].set_axis(sample.index)
    if np.ndim(given) != 1:
        raise DataError(f"{argument}= takes a covariate's name, or a value for each training row.")
    _require_aligned(sample, given, argument)
    return pd.Series(given.array if isinstance(given, pd.Series) else given, sample.index, name=argument)


def _require_aligned(sample: Sample, given: Any, argument: str) -> None:
    if len(given) != len(sample):
        raise DataError(f"{argument}= needs a value for each of the {len(sample):,} training rows, not {len(given):,}.")
    if isinstance(given, pd.Series | pd.DataFrame) and not given.index.equals(sample.index):
        raise DataError(f"{argument}= is not indexed as the training table is. Reindex it, or pass its plain values.")
