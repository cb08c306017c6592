"""Columns of a table as a standardised matrix, with categories spread over indicators."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.storable import storable
from structural.tables.formulas import MAX_LEVELS, Encoding
from structural.tables.frames import column_name
from structural.tables.values import as_labels, is_categorical, refuse_missing, row_locator


@storable
@dataclass(frozen=True, eq=False)
class Columns:
    """A missing value takes its column's mean, and gets an indicator if the fitted data had any."""

    encoding: Encoding
    names: tuple[str, ...]
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def bind(cls, frame: pd.DataFrame, wanted: Sequence[str], asker: str, *, drop_first: bool = False) -> "Columns":
        """`frame` has a row for each unit that the model sees."""
        names = list(dict.fromkeys(column_name(frame, name, asker) for name in wanted))
        locate = row_locator(frame.index)
        levels = {
            name: tuple(as_labels(frame[name], locate, fold_case=True, allow_missing=True)[1].tolist())
            for name in names
            if is_categorical(frame[name]) or _is_banded(frame[name])
        }
        if crowded := [name for name, labels in levels.items() if len(labels) > MAX_LEVELS]:
            raise DataError(f"{asker} names {listing(crowded)}, with over {MAX_LEVELS:,} categories. Group them.")
        encoding = Encoding(tuple(name for name in names if name not in levels), tuple(levels.items()))
        bases = {f"{name}[{labels[0]}]" for name, labels in levels.items() if drop_first and labels}
        kept: dict[str, np.ndarray] = {}
        for name, values in _features(encoding, frame).items():
            known = values[np.isfinite(values)]
            # Columns that are missing for the same rows, as a survey's are, need one indicator.
            repeated = name.endswith(" missing") and any(np.array_equal(values, other) for other in kept.values())
            if known.size and np.ptp(known) > 0 and name not in bases and not repeated:
                kept[name] = values
        if constant := [name for name in names if not any(encoding.source(feature) == name for feature in kept)]:
            raise DataError(f"{asker} names {listing(constant)}, which never varies. Leave it out.")
        centre, spread = (
            np.array([summary(values) for values in kept.values()]) for summary in (np.nanmean, np.nanstd)
        )
        return cls(encoding, tuple(kept), centre, spread)

    def values(self, frame: pd.DataFrame) -> np.ndarray:
        """`[row, name]` in the columns' own units; NaN where missing."""
        features = _features(self.encoding, frame)
        return np.column_stack([np.zeros((len(frame), 0)), *(features[name] for name in self.names)])

    def standardised(self, frame: pd.DataFrame) -> np.ndarray:
        return np.nan_to_num((self.values(frame) - self.centre) / self.spread)


def _is_banded(column: pd.Series) -> bool:
    """Whether a column holds bands such as `'1'`, `'2'` and `'5+'`, which would otherwise read as mistyped numbers."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    return bool(
        pd.Series(column.dropna().unique()).astype(str).str.fullmatch(r"\s*(\d+\+|\d+-\d+|[<>]=?\s*\d+)\s*").any()
    )


def _features(encoding: Encoding, frame: pd.DataFrame) -> dict[str, np.ndarray]:
    locate = row_locator(frame.index)
    features = {name: values.astype(float) for name, values in encoding.features(frame, locate).items()}
    for name, values in list(features.items()):
        if np.isinf(values).any():
            refuse_missing(name, np.isinf(values), locate)
        features.setdefault(f"{encoding.source(name)} missing", np.isnan(values).astype(float))
    return features
