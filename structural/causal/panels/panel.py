"""A long table as a grid of periods by units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.panels.periods import plain, read_periods
from structural.errors import DataError, listing, show
from structural.numerics.memory import require_memory
from structural.tables.columns import column_names
from structural.tables.values import as_labels, row_locator


def single_columns(frame: pd.DataFrame, **roles: Any) -> list[str]:
    """The frame's own spelling of one column for each role, all different."""
    names = [column_names(frame, [wanted], role)[0] for role, wanted in roles.items()]
    if len(set(names)) < len(names):
        raise DataError(f"{', '.join(f'{role}=' for role in roles)} must name different columns, not {listing(names)}.")
    return names


@dataclass(frozen=True, eq=False)
class Panel:
    """Where each row belongs. `units` and `periods` are sorted, so the order of the rows changes nothing."""

    units: pd.Index
    periods: pd.Index
    unit_codes: np.ndarray
    cells: np.ndarray
    present: np.ndarray

    @classmethod
    def of(cls, frame: pd.DataFrame, unit: str, period: str) -> "Panel":
        unit_codes, units = as_labels(frame[unit], row_locator(frame.index), fold_case=False)
        period_codes, periods = read_periods(frame[period])
        if len(periods) < 2:
            raise DataError(f"Column {period!r} holds one period, so there is no pre-period. Add earlier periods.")
        grid = f"A grid of {len(units):,} units by {len(periods):,} periods"
        require_memory(4 * len(units) * len(periods), grid, "Check unit= and period=, or use coarser periods.")
        unit_codes = unit_codes.astype(np.intp)
        cells = np.multiply(period_codes, len(units), dtype=np.intp)
        cells += unit_codes
        present = np.zeros(len(periods) * len(units), bool)
        present[cells] = True
        panel = cls(units.rename(unit), periods.rename(period), unit_codes, cells, present.reshape(len(periods), -1))
        if np.count_nonzero(present) < len(cells):
            repeated = np.flatnonzero(np.bincount(cells) > 1)
            raise DataError(
                f"Each unit needs one row a period, but {len(repeated):,} unit-periods are repeated: "
                f"{panel.describe(repeated)}. Remove the duplicates, or average the rows of each unit and period."
            )
        return panel

    def describe(self, cells: np.ndarray) -> str:
        """The first few of these positions in the grid, in the user's labels."""
        places = [divmod(int(cell), len(self.units)) for cell in cells[:3]]
        words = [
            f"{self.units.name} = {show(self.units[unit])} in {self.periods.name} {plain(self.periods[period])}"
            for period, unit in places
        ]
        return ", ".join(words) + ", ..." * (len(cells) > 3)

    def grid(self, values: np.ndarray) -> np.ndarray:
        """A column as periods by units, with NaN where there is no row."""
        grid = np.full(self.present.size, np.nan)
        grid[self.cells] = values
        return grid.reshape(self.present.shape)

    def per_unit(self, values: np.ndarray, name: str, remedy: str) -> np.ndarray:
        """The one value that a column must have for each unit."""
        found = np.empty(len(self.units), values.dtype)
        found[self.unit_codes] = values
        if (differs := found.take(self.unit_codes) != values).any():
            changing = self.units[np.unique(self.unit_codes[differs])]
            raise DataError(
                f"Column {name!r} changes within {len(changing):,} of {len(self.units):,} units "
                f"({self.units.name} = {listing(changing)}). {remedy}"
            )
        return found
