"""The ways of writing transitions, and the laws that they stand for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from structural.dynamic.data import Panel
from structural.dynamic.evidence import Evidence
from structural.dynamic.grid import Grid, find
from structural.dynamic.laws import SUM_TOLERANCE, Law, increments_law, matrix_law
from structural.errors import DataError, listing
from structural.tables.frames import match, position


@dataclass(frozen=True)
class Increments:
    """A variable that moves a random number of grid steps each period, and stops at the ends of its grid.

    Attributes:
        probabilities: Of 0, 1, 2, ... steps, or `{steps: probability}`. Left out, they are estimated.
        after: Where the action puts the variable before it steps: `{action: value}` for the actions that reset it,
            or a function of `(state, action)`. Left out, it steps from where it is.
        falls: Whether estimated steps may be negative. If not, a fall in the data is an error.
    """

    probabilities: Sequence[float] | Mapping[int, float] | None = None
    after: Mapping[Any, Any] | Callable[[Any, Any], Any] | None = None
    falls: bool = False


@dataclass(frozen=True)
class Frequencies:
    """A Markov matrix estimated from the observed moves. Set `by_action=False` if actions do not affect it."""

    by_action: bool = True


class Moves(NamedTuple):
    """A panel's rows as positions in a grid."""

    panel: Panel
    states: np.ndarray
    actions: np.ndarray

    def previous(self, table: np.ndarray) -> np.ndarray:
        """`table[action, state]` of the row before each row. A unit's first row gets another unit's."""
        return np.roll(table[self.actions, self.states], 1)


class Estimated(NamedTuple):
    """`event_of_row` is the event that led into each row of the panel, or -1."""

    law: Law
    evidence: Evidence | None = None
    event_of_row: np.ndarray | None = None


def rules_by_variable(grid: Grid, transitions: Any, *, complete: bool = True) -> dict[str | None, Any]:
    """The rule of each variable, or one rule of the whole state under None."""
    if isinstance(transitions, Mapping) and any(match(key, grid.variables) is not None for key in transitions):
        names = list(grid.variables)
        rules = {names[position(key, names, "state variable", "transitions")]: r for key, r in transitions.items()}
        if complete and (missing := [name for name in names if name not in rules]):
            raise DataError(f"transitions has no rule for {listing(missing)}. Give one for every state variable.")
        return {name: rules[name] for name in names if name in rules}
    if len(grid.variables) == 1:
        return {next(iter(grid.variables)): transitions}
    if isinstance(transitions, Increments) or callable(transitions):
        raise DataError(f"With several state variables, say which rule is for which of {listing(grid.variables)}.")
    return {None: transitions}


def law_of(
    grid: Grid, available: np.ndarray, variable: str | None, rule: Any, moves: Moves | None, offset: int = 0
) -> Estimated:
    """Outcomes that are estimated from `moves` are numbered from `offset`."""
    if callable(rule):
        found = law_of(grid, available, variable, Increments({0: 1.0}, after=rule), None)
        return Estimated(replace(found.law, has_increments=False))
    if not isinstance(rule, Increments | Frequencies):
        return Estimated(matrix_law(grid, available, variable, rule))
    if isinstance(rule, Increments) and variable is not None:
        origins, size = _origins(grid, available, variable, rule.after), len(grid.variables[variable])
        if rule.probabilities is not None:
            steps, weights = steps_and_probabilities(rule.probabilities)
            return Estimated(increments_law(variable, origins, size, steps, weights))
        if moves is not None:
            return _estimate_increments(grid, variable, origins, rule.falls, moves, offset)
    if moves is None or not isinstance(rule, Frequencies):
        raise DataError(
            f"The transitions of {variable or 'the state'!r} are to be estimated, which needs data. "
            "Give their probabilities, or fit the model and use the fit."
        )
    return _estimate_frequencies(grid, available, variable, rule.by_action, moves, offset)


def steps_and_probabilities(given: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        pairs = given.items() if hasattr(given, "items") else enumerate(given)
        steps, weights = np.array([(float(step), float(weight)) for step, weight in pairs]).T
    except (TypeError, ValueError):
        raise DataError(f"Increments are a list of probabilities or {{steps: probability}}, not {given!r}.") from None
    if (steps != np.round(steps)).any() or not (weights >= 0).all() or abs(weights.sum() - 1) > SUM_TOLERANCE:
        raise DataError(
            f"Increments need whole steps, and probabilities that are not negative and sum to one; "
            f"{listing(weights)} sum to {weights.sum():.8g}."
        )
    return steps[weights > 0].astype(int), weights[weights > 0] / weights.sum()


def _origins(grid: Grid, available: np.ndarray, variable: str, after: Any) -> np.ndarray:
    asker, values = f"The rule of {variable!r}", grid.variables[variable]
    if callable(after):
        given = [after(grid.state, action) for action in grid.actions]
    else:
        given = grid.by_action(after or {}, asker, default=values[grid.positions[variable]])
    wanted = [grid.over_states(np.asarray(value), asker) for value in given]
    origins = np.stack([find(value, values) for value in wanted])
    if (bad := (origins < 0) & available).any():
        raise DataError(
            f"{asker} leads off the grid, to {listing(np.stack(wanted)[bad], 3)}, in {grid.describe(bad)}. "
            "Clip it to the grid, or rule these actions out with available=."
        )
    return np.maximum(origins, 0)


def _estimate_increments(
    grid: Grid, variable: str, origins: np.ndarray, falls: bool, moves: Moves, offset: int
) -> Estimated:
    panel, own, top = moves.panel, grid.positions[variable][moves.states], len(grid.variables[variable]) - 1
    origin = moves.previous(origins)
    steps, seen = own - origin, ~panel.is_first
    # A move that ends at an end of the grid shows only that the step was at least that long.
    side = (own == top).astype(np.int8) - ((own == 0) & falls)
    if (given := panel.increments.get(grid.columns_in(panel)[variable])) is not None:
        # Mileage since a reset may be rounded either way.
        slack = origin != np.roll(own, 1)
        if (bad := seen & (np.abs(np.clip(origin + given, 0, top) - own) > slack)).any():
            raise DataError(
                f"The increment of {variable!r} is not the move that the states show in {panel.locate(bad)}. "
                "It must be the grid steps into the row, not out of it."
            )
        steps, seen, side = np.nan_to_num(given).astype(int), ~np.isnan(given), np.zeros_like(side)
    if not falls and (bad := seen & (steps < 0)).any():
        raise DataError(
            f"The model calls a move impossible: {variable!r} falls without an action that resets it in "
            f"{panel.locate(bad)}. Check the action in the row before, or allow falls with Increments(falls=True)."
        )
    _require_moves(seen, variable)
    is_reset = seen & ~panel.is_first & (origin != np.roll(own, 1))
    usual = np.abs(steps[seen & ~is_reset])
    if usual.size >= 100 and (bad := is_reset & (np.abs(steps) > 2 * usual.max() + 2)).any():
        raise DataError(
            f"After an action that resets it, {variable!r} moves {listing(steps[bad], 3)} steps in "
            f"{panel.locate(bad)}, and otherwise never over {usual.max()}. Check the action in the row before."
        )
    support, evidence, events = Evidence.of_steps(variable, steps[seen], side[seen])
    law = increments_law(variable, origins, top + 1, support, np.ones(support.size), offset + np.arange(support.size))
    return Estimated(law, evidence, _spread(events, seen))


def _estimate_frequencies(
    grid: Grid, available: np.ndarray, variable: str | None, by_action: bool, moves: Moves, offset: int
) -> Estimated:
    name = variable or "state"
    own = np.arange(grid.size) if variable is None else grid.positions[variable]
    values = grid.index if variable is None else grid.variables[variable].tolist()
    size, seen = len(values), ~moves.panel.is_first
    _require_moves(seen, name)
    row_of = own + size * by_action * np.arange(len(grid.actions))[:, None]
    pairs = (moves.previous(row_of) * size + own[moves.states])[seen]
    keys, events, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    rows, targets = np.divmod(keys, size)
    starts = np.searchsorted(rows, np.arange(row_of.max() + 2))
    if (bad := (np.diff(starts) == 0)[row_of] & available).any():
        pooled = ", use Frequencies(by_action=False) if actions do not affect it" * by_action
        raise DataError(
            f"The transitions of {name!r} cannot be estimated in {grid.describe(bad)}: the data show no move from "
            f"there. Use a coarser grid{pooled}, or give the probabilities. Where units exit, make being active a "
            "variable of its own, with a function as its rule."
        )
    labels = [
        f"{values[row % size]} to {values[target]}" + f" after {grid.actions[row // size]}" * by_action
        for row, target in zip(rows.tolist(), targets.tolist(), strict=True)
    ]
    law = Law(variable, row_of, starts, targets, np.ones(keys.size), offset + np.arange(keys.size))
    return Estimated(law, Evidence.of_counts(name, labels, rows, counts), _spread(events, seen))


def _require_moves(seen: np.ndarray, variable: str) -> None:
    if not seen.any():
        raise DataError(f"Estimating the transitions of {variable!r} needs units with at least two periods.")


def _spread(events: np.ndarray, seen: np.ndarray) -> np.ndarray:
    by_row = np.full(seen.size, -1, np.int32)
    by_row[seen] = events
    return by_row
