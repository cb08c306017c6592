"""The effect on each cohort in each period (Callaway and Sant'Anna, 2021)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from structural.causal.panels.adjustment import AdjustedComparison, Comparison, Notes
from structural.causal.panels.adoption import Adoption
from structural.causal.panels.moments import Moments, rotated
from structural.causal.panels.periods import plain
from structural.causal.panels.tallies import Tally

Counts = tuple[int, int]


class Cell(NamedTuple):
    """A cohort in a period, against its `base` period. The cohort is a tick, and the periods are positions."""

    cohort: int
    period: int
    base: int
    event: int
    lead: bool


@dataclass(frozen=True)
class Plan:
    """Which comparisons are made."""

    not_yet: bool
    varying: bool
    anticipation: int
    method: str

    def cells(self, data: Adoption) -> list[Cell]:
        clock, cells = data.ticks, []
        for cohort in np.unique(data.first[data.first < data.never]).tolist():
            last = int(np.searchsorted(clock, cohort - self.anticipation)) - 1
            for period in range(len(clock)):
                base = period - 1 if self.varying and period <= last else last
                if 0 <= base != period:
                    cells.append(Cell(cohort, period, base, int(clock[period] - cohort), period <= last))
        return cells

    def estimate(self, data: Adoption, cells: list[Cell], notes: Notes) -> Iterator[tuple[Cell, Tally, Counts]]:
        """Each cell that has treated units and controls in both of its periods, in enough clusters for an error."""
        found: Iterable[tuple[Tally, Counts] | None]
        if (moments := Moments.of(data)) is None:
            found = rotated(self._unit_by_unit(data, cells, notes), len(cells)) or self._unit_by_unit(
                data, cells, notes
            )
        else:
            found = (moments.compare(c.cohort, c.period, c.base, self._first_control(data, c)) for c in cells)
        for cell, compared in zip(cells, found, strict=True):
            if compared is not None:
                yield cell, *compared
            elif not cell.lead:
                notes.skipped.append((plain(data.cohort_names[cell.cohort]), data.label(cell.period)))

    def _first_control(self, data: Adoption, cell: Cell) -> int:
        """The earliest cohort that can serve as a control."""
        return (
            min(int(data.ticks[max(cell.period, cell.base)]) + self.anticipation + 1, data.never)
            if self.not_yet
            else data.never
        )

    def _unit_by_unit(self, data: Adoption, cells: list[Cell], notes: Notes) -> Iterator[tuple[Tally, Counts] | None]:
        balanced, adjusted = bool(data.present.all()), bool(data.feature_names)
        known: tuple[int, ...] = ()
        comparison = None
        for cell in cells:
            start = int(np.searchsorted(data.first, self._first_control(data, cell)))
            key = (cell.cohort, start, cell.base if adjusted or not balanced else 0, 0 if balanced else cell.period)
            if key != known:
                known, comparison = key, self._comparison(data, cell, start, notes)
            if comparison is not None and (tally := _tally(data, cell, comparison)).measurable:
                yield tally, comparison.counts
            else:
                yield None

    def _comparison(self, data: Adoption, cell: Cell, start: int, notes: Notes) -> Comparison | None:
        members = slice(*np.searchsorted(data.first, [cell.cohort, cell.cohort + 1]))
        controls = data.weights * (data.present[cell.period] & data.present[cell.base])
        treated = np.zeros(len(controls))
        treated[members] = controls[members]
        controls[members] = controls[:start] = 0.0
        if not treated.any() or not controls.any():
            return None
        if not data.feature_names:
            return Comparison(treated, controls)
        features, cohort = data.features[cell.base], plain(data.cohort_names[cell.cohort])
        return AdjustedComparison(treated, controls, features, data.feature_names, self.method, cohort, notes)


def _tally(data: Adoption, cell: Cell, comparison: Comparison) -> Tally:
    effect, own, other = comparison.effect(data.outcome[cell.period] - data.outcome[cell.base])
    parts = [own, comparison.treated, other, comparison.matched]
    if data.clusters is not None:
        parts = [np.bincount(data.clusters, part) for part in parts]
    return Tally(comparison.mass, effect, comparison.inflation, *parts)
