"""A model with its transitions worked out, and a panel counted on its grid."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from structural.dynamic.chain import Chain
from structural.dynamic.data import Panel
from structural.dynamic.evidence import Evidence
from structural.dynamic.grid import Grid, find
from structural.dynamic.laws import Law, Rows, combine
from structural.dynamic.parameters import DISCOUNT, MOVES, SHARES, Layout, Values
from structural.dynamic.rules import Moves, law_of, rules_by_variable
from structural.errors import DataError, listing
from structural.inference.estimates import Variable
from structural.numerics.memory import require_memory
from structural.storable import storable

# Data that the model did produce reach these odds against it less than once in as many samples.
_DECISIVE_ODDS = 1000


@storable
@dataclass(frozen=True, eq=False)
class Specification:
    """All of a model but its functions, so it can be saved.

    Attributes:
        discount: The discount factor, unless it is estimated.
        periods: The labels of a finite horizon's periods.
        first_choice: Whether a unit's first choice counts even though the move into it was not seen.
        stationary_start: Whether each type's first state is drawn from its own long-run distribution.
    """

    grid: Grid
    available: np.ndarray
    laws: tuple[Law, ...]
    evidence: Evidence
    layout: Layout
    discount: float
    periods: tuple[int, ...] | None
    first_choice: bool
    stationary_start: bool

    @cached_property
    def rows(self) -> Rows:
        return combine(self.grid, self.available, self.laws)

    @cached_property
    def chain(self) -> Chain:
        return Chain.of(self.rows, self.available)

    @property
    def cells(self) -> tuple[int, int, int]:
        """The shape of a policy: periods, actions and states."""
        return len(self.periods or (0,)), len(self.grid.actions), self.grid.size

    @property
    def variables(self) -> list[Variable]:
        """Everything that is estimated: the summary's rows, then the transition probabilities."""
        moves = tuple(f"{variable}: {move}" for variable, move in self.evidence.labels)
        return self.layout.variables + [Variable(MOVES, (("move", moves),))] * bool(self.evidence.size)

    def completed(self, draws: Values) -> Values:
        """`draws` with what is known added."""
        count = len(next(iter(draws.values()), [0]))
        known = {DISCOUNT: np.full(count, self.discount), SHARES: np.ones((count, 1)), MOVES: np.ones((count, 1))}
        return known | draws

    def cells_of(self, panel: Panel) -> tuple[Moves, np.ndarray]:
        """Each row's state and action, and its period within the horizon."""
        moves = Moves(panel, self.grid.states_of(panel), self.grid.actions_of(panel))
        return moves, periods_of(self.periods, panel)


@dataclass(frozen=True, eq=False)
class Tally:
    """The rows that count, each with its unit and its flat position in a policy; and the transitions' events."""

    specification: Specification
    moves: Moves
    periods: np.ndarray
    event_of_row: tuple[np.ndarray, ...] = ()

    @property
    def units(self) -> int:
        return len(self.moves.panel.unit.labels)

    @cached_property
    def counted(self) -> np.ndarray:
        panel = self.moves.panel
        if self.specification.first_choice:
            return np.ones(panel.order.size, bool)
        return np.logical_or.reduce([~panel.is_first, *(~np.isnan(steps) for steps in panel.increments.values())])

    @cached_property
    def cells(self) -> np.ndarray:
        _, actions, states = self.specification.cells
        return ((self.periods * actions + self.moves.actions) * states + self.moves.states)[self.counted]

    @cached_property
    def counts(self) -> np.ndarray:
        shape = self.specification.cells
        return np.bincount(self.cells, minlength=np.prod(shape)).reshape(shape).astype(float)

    @cached_property
    def choices_by_unit(self) -> sparse.csr_array:
        return self._by_unit(self.counted, self.cells, self.counts.size)

    @cached_property
    def events_by_unit(self) -> sparse.csr_array:
        parts = [self._by_unit(events >= 0, events[events >= 0], events.max() + 1) for events in self.event_of_row]
        return sparse.hstack(parts, format="csr")

    @property
    def first_states(self) -> np.ndarray:
        return self.moves.states[self.moves.panel.is_first]

    def _by_unit(self, kept: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
        ends = np.cumsum(np.bincount(self.moves.panel.unit.codes[kept], minlength=self.units))
        return sparse.csr_array((np.ones(columns.size), columns.copy(), np.append(0, ends)), (self.units, width))

    def require_estimable(self) -> None:
        grid, column = self.specification.grid, self.moves.panel.action.name
        taken, offered = self.counts.sum(axis=(0, 2)), self.specification.available.any(axis=1)
        if never := [action for action, gone in zip(grid.actions, offered & (taken == 0), strict=True) if gone]:
            skipped = "" if self.counted.all() else " (after each unit's first period)"
            raise DataError(
                f"The action {listing(never)} is never taken in column {column!r}{skipped}, so the data put no limit "
                "on how bad it is. Remove it from the model, or add data in which it is taken."
            )

    def require_counted_from_zero(self) -> None:
        """Refuse a variable that never shows its 0, if its moves are far likelier with one taken off every value."""
        grid, (panel, states, _) = self.specification.grid, self.moves
        for name, values in grid.variables.items():
            if not np.array_equal(values, np.arange(values.size)) or grid.positions[name][states].min() == 0:
                continue
            if self._log_chance(states - grid.stride(name)) - self._log_chance(states) > np.log(_DECISIVE_ODDS):
                raise DataError(
                    f"Column {panel.states[grid.columns_in(panel)[name]].name!r} seems to count from 1, and the model "
                    "counts from 0: it is never 0, and its moves fit the transitions far better with 1 taken off. "
                    "Subtract 1 from it. If it is right, the transitions are not: check where a reset leads."
                )

    def _log_chance(self, states: np.ndarray) -> float:
        """Of the moves, had the rows been in these `states`. An impossible move counts as a very rare one."""
        specification, rows = self.specification, self.specification.rows
        shape, moved = (rows.starts.size - 1, specification.grid.size), ~self.moves.panel.is_first
        chances = rows.probabilities(specification.evidence.frequencies)
        origins = self.moves._replace(states=states).previous(rows.row_of)[moved]
        seen = sparse.csr_array((np.ones(origins.size), (origins, states[moved])), shape)
        return float((seen * (1e6 * sparse.csr_array((chances, (rows.owners, rows.targets)), shape)).log1p()).sum())

    def require_possible(self) -> None:
        rows, (panel, states, _) = self.specification.rows, self.moves
        size = np.int64(self.specification.grid.size)
        possible, seen = rows.owners * size + rows.targets, self.moves.previous(rows.row_of) * size + states
        # A given increment may be rounded otherwise than the state, and was compared with it when it was counted.
        is_checked = bool(panel.increments and self.event_of_row)
        if not is_checked and (bad := ~np.isin(seen, possible) & ~panel.is_first).any():
            row, grid = np.flatnonzero(bad)[0], self.specification.grid
            raise DataError(
                f"The model calls the move into {panel.locate(bad)} impossible: the first is from state "
                f"{listing(grid.index[states[[row - 1]]])} to {listing(grid.index[states[[row]]])} after action "
                f"{grid.actions[self.moves.actions[row - 1]]!r}. Correct the data or the transitions. A row holds the "
                "state before its action is taken."
            )


def laws_of(
    grid: Grid, available: np.ndarray, transitions: Any, moves: Moves | None
) -> tuple[tuple[Law, ...], Evidence, tuple[np.ndarray, ...]]:
    """Each variable's law, the evidence on those that are estimated, and each one's event by row."""
    laws, parts, events = [], list[Evidence](), []
    for variable, rule in rules_by_variable(grid, transitions).items():
        found = law_of(grid, available, variable, rule, moves, sum(part.groups.size for part in parts))
        if found.evidence is not None and found.event_of_row is not None and found.evidence.size:
            laws.append(found.law)
            parts.append(found.evidence)
            events.append(found.event_of_row)
        else:
            # Where the data show one move from each row, there is no probability left to estimate.
            laws.append(replace(found.law, outcomes=None))
    evidence = Evidence.joined(parts)
    what = f"The covariance of {evidence.size:,} estimated transition probabilities"
    require_memory(20.0 * evidence.groups.size**2, what, "Use a coarser grid, or give the probabilities.")
    return tuple(laws), evidence, tuple(events)


def availability(grid: Grid, given: Any) -> np.ndarray:
    """A mask by action and state, from a function of the state, a dictionary by action, or a state-by-action array."""
    given = given(grid.state) if callable(given) else {} if given is None else given
    if not isinstance(given, Mapping | list | tuple):
        given = np.asarray(given)
        given = given.T if given.shape == (grid.size, len(grid.actions)) else given
    parts = grid.by_action(given, "available=", default=True)
    available = np.stack([grid.over_states(np.asarray(part, bool), "Each action's availability") for part in parts])
    if (stuck := ~available.any(axis=0)).any():
        raise DataError(
            f"No action is available in {stuck.sum():,} of {stuck.size:,} states ({listing(grid.index[stuck])}). "
            "Leave one open; in a final state, one with a utility of zero."
        )
    return available


def require_available(available: np.ndarray, moves: Moves) -> None:
    if not available.all() and (bad := ~available[moves.actions, moves.states]).any():
        raise DataError(
            f"An action that the model calls unavailable is taken in {moves.panel.locate(bad)}. "
            "Correct the data or available=."
        )


def horizon_periods(horizon: Any, grid: Grid) -> tuple[int, ...] | None:
    if horizon is None:
        return None
    periods = range(horizon) if hasattr(horizon, "__index__") and not np.ndim(horizon) else horizon
    what = f"A horizon of {len(periods) if hasattr(periods, '__len__') else 0:,} periods"
    if not isinstance(periods, range) or periods.step != 1 or not periods:
        raise DataError(f"horizon= is a number of periods, or their range as in range(25, 66), not {horizon!r}.")
    require_memory(40.0 * len(periods) * grid.size * len(grid.actions), what, "Use longer periods or a coarser grid.")
    return tuple(periods)


def periods_of(periods: tuple[int, ...] | None, panel: Panel) -> np.ndarray:
    if periods is None:
        return np.zeros(panel.order.size, np.int32)
    found = find(panel.period.labels.to_numpy(), np.array(periods))
    if (found < 0).any():
        raise DataError(
            f"Column {panel.period.name!r} lies outside the horizon, {periods[0]} to {periods[-1]}, in "
            f"{panel.locate((found < 0)[panel.period.codes])}. Give the periods as numbered in the data, as in "
            "horizon=range(25, 66)."
        )
    return found[panel.period.codes]
