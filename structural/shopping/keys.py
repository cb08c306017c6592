"""Key columns as codes, matched across tables however each table spells them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.tables.frames import as_frame, match, spelling
from structural.tables.values import as_labels, row_locator

# Dates that do not start with the year, and names of months.
_UNSORTABLE = (
    r"\d\d?[-/.]\d\d?[-/.]\d{2,4}.*|.*\b(jan|feb|apr|aug|sep|oct|nov|dec)(uary|ruary|il|ust|tember|ober|ember)?\b.*"
)


def table_with(table: Any, name: str, columns: Sequence[str]) -> pd.DataFrame:
    """`table` as a frame in which the required `columns` have exactly these names."""
    try:
        frame = as_frame(table)
    except DataError as error:
        raise DataError(f"{name}=: {error}") from None
    found = {column: match(column, frame.columns) for column in columns}
    if absent := [column for column, at in found.items() if at is None]:
        raise DataError(
            f"The table {name}= needs the columns {listing(columns)}, but lacks {listing(absent)}. It has "
            f"{listing(frame.columns, 12)}: rename them."
        )
    return frame.rename(columns={frame.columns[at]: column for column, at in found.items()})


def coded(frame: pd.DataFrame, column: str, table: str, *, fold_case: bool = False) -> tuple[np.ndarray, pd.Index]:
    """Each row's code and the sorted labels. Text sorts by the numbers in it, so `week 9` precedes `week 10`."""
    values = frame[column].rename(f"{column} of {table}")
    if isinstance(values.dtype, pd.CategoricalDtype) and not values.dtype.ordered:
        values = values.astype(values.dtype.categories.dtype if values.notna().all() else object)
    codes, labels = as_labels(values, row_locator(frame.index), fold_case=fold_case)
    if column == "period" and pd.api.types.is_string_dtype(labels) and values.dtype != "category":
        if ambiguous := [label for label in labels if re.fullmatch(_UNSORTABLE, label, re.IGNORECASE)]:
            raise DataError(
                f"The periods of {table} are text such as {listing(ambiguous, 3)}, whose order in time is not clear. "
                "Convert them with pandas.to_datetime, or make them numbers or an ordered categorical."
            )
        order = np.array(sorted(range(len(labels)), key=lambda at: _natural(labels[at])))
        codes, labels = np.argsort(order)[codes], labels[order]
    return codes.astype(np.int32), labels.rename(column)


def positions(labels: pd.Index, known: pd.Index) -> np.ndarray:
    """Where each label stands in `known`, or -1. The number 7 finds the text `'7'`."""
    if labels.dtype.kind == known.dtype.kind or {labels.dtype.kind, known.dtype.kind} <= set("iuf"):
        return known.get_indexer(labels)
    spelled = pd.Series(np.arange(len(known)), [_plain(label) for label in known])
    unique = spelled[~spelled.index.duplicated(keep=False)]
    return unique.reindex([_plain(label) for label in labels], fill_value=-1).to_numpy()


def refuse_repeats(keys: np.ndarray, frame: pd.DataFrame, columns: list[str], table: str, remedy: str) -> None:
    ordered = np.sort(keys)
    if (ordered[1:] == ordered[:-1]).any():
        repeats = pd.Series(keys).duplicated().to_numpy()
        raise DataError(f"In {table}, {counted(repeats, frame, columns)} repeat an earlier row's key. {remedy}")


def counted(bad: np.ndarray, frame: pd.DataFrame, columns: list[str]) -> str:
    """Such as `3 of 2,412 rows (trip = 118, 540, 1907)`."""
    rows = frame.iloc[np.flatnonzero(bad)[:1000]][columns].drop_duplicates()
    examples = list(rows.itertuples(index=False, name=None)) if len(columns) > 1 else rows[columns[0]].tolist()
    return f"{bad.sum():,} of {bad.size:,} rows ({', '.join(columns)} = {listing(examples, 3)})"


def hashed(*keys: np.ndarray | int) -> np.ndarray:
    """A uniform number for each row of integer keys, the same in any row order (SplitMix64's finaliser)."""
    state = np.zeros(np.broadcast_shapes((1,), *map(np.shape, keys)), np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(11)) / 2.0**53


def _plain(label: Any) -> str:
    return spelling(label).removesuffix(" 00:00:00")


def _natural(label: str) -> list[tuple[int, Any]]:
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in re.split(r"(\d+)", label)]
