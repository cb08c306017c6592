"""Data frames as they arrive, and looking up the names that users type."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show, suggestion


def as_frame(table: Any) -> pd.DataFrame:
    """A pandas frame with unique text column names. Later edits to `table` do not reach it."""
    if type(table).__module__.startswith("polars"):
        table = (table.collect() if hasattr(table, "collect") else table).to_pandas()
    elif isinstance(table, Mapping):
        table = pd.DataFrame(table)
    if not isinstance(table, pd.DataFrame):
        raise DataError(
            f"Expected a pandas or polars DataFrame, not {type(table).__name__}. "
            "To read a file, call structural.read_table(path) first."
        )
    frame = table.set_axis([str(name).strip() for name in table.columns], axis=1)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise DataError(f"More than one column is named {listing(repeated)}. Give each column its own name.")
    if frame.empty:
        raise DataError("The table has no rows. Check the file or the filter that produced it.")
    return frame


def spelling(label: Any) -> str:
    """What stays the same when a label is retyped: `' Dannon'` and `'dannon'`, or `3`, `3.0` and `'3'`."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    return " ".join(unicodedata.normalize("NFKC", str(label)).split()).casefold()


def match(wanted: Any, known: Iterable[Any]) -> int | None:
    """The position of `wanted`: the exact label if it is there, else the only one with its spelling."""
    known = list(known)
    if wanted in known:
        return known.index(wanted)
    alike = [position for position, label in enumerate(known) if spelling(label) == spelling(wanted)]
    return alike[0] if len(alike) == 1 else None


def position(wanted: Any, known: Iterable[Any], kind: str, asker: str) -> int:
    """Like `match`, but an unknown label is an error that says who asked for what kind of thing."""
    known = list(known)
    if (found := match(wanted, known)) is None:
        raise DataError(f"{asker} names the {kind} {show(wanted)}, which does not exist. {suggestion(wanted, known)}")
    return found


def column_name(frame: pd.DataFrame, wanted: Any, asker: str) -> str:
    # Searching for each of thousands of covariates would take time in their square.
    if isinstance(wanted, str) and wanted in frame.columns:
        return str(wanted)
    return str(frame.columns[position(wanted, frame.columns, "column", asker)])
