"""Columns of numbers and labels as one matrix, read the same way from any later table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show, warn
from structural.storable import storable
from structural.tables.columns import checked_numbers, column_numbers, holds_labels
from structural.tables.frames import as_frame, match
from structural.tables.values import as_labels, row_locator


@storable
@dataclass(frozen=True, eq=False)
class Covariates:
    """How columns became a matrix, kept so that new rows are read the same way.

    Attributes:
        names: The columns, in the matrix's order.
        levels: The labels of each categorical column. The matrix holds a label's position.
        allow_missing: Whether a missing value becomes NaN or is refused.
    """

    names: tuple[str, ...]
    levels: Mapping[str, pd.Index]
    allow_missing: bool = False

    @classmethod
    def of(cls, frame: pd.DataFrame, names: Iterable[str], *, allow_missing: bool = False) -> "Covariates":
        """Columns of text or of pandas' `category` type are categorical; all others are numbers."""
        names, locate = tuple(names), row_locator(frame.index)
        labelled = [name for name in names if holds_labels(frame[name])]
        levels = {name: as_labels(frame[name], locate, fold_case=False, allow_missing=True)[1] for name in labelled}
        return cls(names, levels, allow_missing)

    def read(self, table: Any) -> np.ndarray:
        """The matrix of rows by covariates. An absent column, an infinite value or a new label is a `DataError`."""
        frame = as_frame(table)
        if absent := [name for name in self.names if name not in frame.columns]:
            raise DataError(f"The table lacks the covariates {listing(absent, 20)}, which the fit used. Add them.")
        matrix = np.empty((len(frame), len(self.names)), order="F")
        for place, name in enumerate(self.names):
            values = self._codes(frame[name]) if name in self.levels else column_numbers(frame[name])
            matrix[:, place] = checked_numbers(values, frame, name, self.allow_missing)
        return matrix

    def read_new(self, table: Any, table_order: tuple[str, ...], always_observed: np.ndarray) -> np.ndarray:
        """`read`, for prediction by trees. The columns must come in the order of `names`, or of the fitted table."""
        frame = as_frame(table)
        matrix, given = self.read(frame), tuple(name for name in frame.columns if name in self.names)
        if given not in (table_order, self.names):
            moved = [name for name, expected in zip(given, table_order, strict=True) if name != expected]
            raise DataError(
                f"The columns {listing(moved)} are not in the order of the fit, which can mean that their names were "
                "mixed up. If the names are right, pass new[fit.covariates]."
            )
        if (unmet := np.isnan(matrix).any(axis=0) & always_observed).any():
            warn(
                f"{listing(np.array(self.names)[unmet])} had no missing values in the fit, but has some here. "
                "At a split on it, such rows follow the majority."
            )
        return matrix

    def decode(self, matrix: np.ndarray) -> pd.DataFrame:
        """The matrix as a table again, with its labels."""
        table = pd.DataFrame(matrix, columns=list(self.names), copy=False)
        for name, labels in self.levels.items():
            table[name] = pd.Categorical.from_codes(table[name].fillna(-1).astype(int), labels)
        return table

    def indicators(self, matrix: np.ndarray, *, drop_first: bool = True) -> tuple[np.ndarray, list[str]]:
        """The matrix with a 0/1 column `name[label]` for each label of a categorical column, and the column names."""
        blocks, names = [matrix[:, :0]], []
        for column, name in zip(matrix.T, self.names, strict=True):
            if name in self.levels:
                codes = np.arange(int(drop_first), len(self.levels[name]))
                blocks.append(np.where(np.isnan(column)[:, None], np.nan, column[:, None] == codes))
                names += [f"{name}[{self.levels[name][code]}]" for code in codes]
            else:
                blocks.append(column[:, None])
                names.append(name)
        return np.hstack(blocks), names

    def _codes(self, column: pd.Series) -> np.ndarray:
        locate, known = row_locator(column.index), self.levels[str(column.name)]
        codes, labels = as_labels(column, locate, fold_case=False, allow_missing=True)
        places = known.get_indexer(labels)
        for unmatched in np.flatnonzero(places < 0):
            if (found := match(labels[unmatched], known)) is None:
                raise DataError(
                    f"Column {column.name!r} holds {show(labels[unmatched])} in {locate(codes == unmatched, '')}, "
                    f"a label that the fit never saw. It knows {listing(known, 20)}. Recode or remove these rows."
                )
            places[unmatched] = found
        return np.append(places, np.nan)[codes]
