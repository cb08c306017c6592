"""Weights that match chosen predictors (Abadie, Diamond and Hainmueller, 2010)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy.optimize import minimize
from scipy.special import softmax

from structural.causal.panels.clock import Clock
from structural.causal.panels.periods import plain
from structural.causal.synthetic.case import Assignment, Case, read_grid
from structural.errors import DataError, listing, require_one_of
from structural.numerics.simplex import corner_weights, simplex_weights
from structural.tables.columns import column_names

_LOG_RANGE = 9.0
_MOST_STARTS = 12


def earlier_periods(wanted: Any, case: Case, asker: str) -> np.ndarray:
    """Positions of the named periods, all before treatment; of every such period if none is named."""
    if wanted is None:
        return np.arange(case.start)
    dates = list(wanted) if types.is_list_like(wanted) else [wanted]
    clock = Clock(case.panel.periods)
    ticks, doubts = clock.locate(dates, asker)
    places = np.searchsorted(clock.ticks, ticks)
    if not dates or doubts or ticks.min() < 0 or places.max() >= case.start:
        span = f"{plain(case.panel.periods[0])} to {plain(case.panel.periods[case.start - 1])}"
        raise DataError(f"{asker} must list periods before treatment, from {span}, not {listing(dates)}.")
    return np.unique(places)


@dataclass(frozen=True, eq=False)
class Predictors:
    """`values` is predictors by units. `importance` weights their squared gaps; None if it is searched for."""

    names: list[str]
    values: np.ndarray
    scale: np.ndarray
    importance: np.ndarray | None

    @classmethod
    def of(cls, case: Case, wanted: Any, importance: Any) -> "Predictors":
        entries = wanted.items() if isinstance(wanted, Mapping) else wanted if types.is_list_like(wanted) else [wanted]
        pairs = [entry if isinstance(entry, tuple | list) else (entry, None) for entry in entries]
        if not pairs or any(len(pair) != 2 for pair in pairs):
            raise DataError("predictors= lists columns, or pairs of a column and its periods, as in ('sales', [1980]).")
        names, rows = zip(*(_predictor(case, *pair) for pair in pairs), strict=True)
        values = np.array(rows)
        scale = values[:, [*case.actual.treated, *case.actual.donors]].std(axis=1)
        if (constant := scale <= 1e-12 * np.nanmax(np.abs(values), axis=1)).any():
            raise DataError(
                f"The predictors {listing(np.array(names)[constant])} are the same for every unit. Drop them."
            )
        return cls(list(names), values, scale, _importance(importance, len(names)))

    def solve(self, assignment: Assignment, outcome_gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The donors' weights and the predictors' importance."""
        target = self.values[:, assignment.treated].mean(axis=1, keepdims=True)
        gaps = (self.values[:, assignment.donors] - target) / self.scale[:, None]
        importance = _search(gaps, outcome_gaps) if self.importance is None else self.importance
        return simplex_weights(gaps * np.sqrt(importance)[:, None]), importance

    def balance(self, assignment: Assignment, outcome_gaps: np.ndarray) -> pd.DataFrame:
        weights, importance = self.solve(assignment, outcome_gaps)
        donors = self.values[:, assignment.donors]
        columns = {"treated": self.values[:, assignment.treated].mean(axis=1), "synthetic": donors @ weights}
        columns |= {"donor_mean": donors.mean(axis=1), "importance": importance}
        return pd.DataFrame(columns, pd.Index(self.names, name="predictor"))


def _predictor(case: Case, column: Any, periods: Any) -> tuple[str, np.ndarray]:
    (name,) = column_names(case.frame, [column], "predictors")
    places = earlier_periods(periods, case, f"The predictor {name!r}")
    means = pd.DataFrame(read_grid(case.frame, case.panel, name)[:, places]).mean(axis=1).to_numpy()
    used = np.concatenate([case.actual.treated, case.actual.donors])
    if (unknown := np.isnan(means[used])).any():
        raise DataError(
            f"The predictor {name!r} is missing in all of its periods for {listing(case.panel.units[used[unknown]])}. "
            "Give it other periods, or leave out the predictor or those units."
        )
    ends = dict.fromkeys(str(plain(case.panel.periods[place])) for place in places[[0, -1]])
    return name if periods is None else f"{name}[{' to '.join(ends)}]", means


def _importance(given: Any, count: int) -> np.ndarray | None:
    if isinstance(given, str):
        require_one_of("importance", given, ("fit", "equal"))
        return None if given == "fit" else np.full(count, 1 / count)
    numbers = np.ravel(given)
    if numbers.dtype.kind not in "iuf" or numbers.size != count or not (numbers.min() >= 0 < numbers.sum() < np.inf):
        raise DataError(f"importance= is 'fit', 'equal', or {count} numbers of zero or more, one for each predictor.")
    return numbers / numbers.sum()


def _search(gaps: np.ndarray, outcome_gaps: np.ndarray) -> np.ndarray:
    """The importance whose weights best track the outcome. It has many local minima, so there are many starts."""
    count = len(gaps)
    outcome_gaps = outcome_gaps / (np.abs(outcome_gaps).max() or 1.0)

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = gaps * np.sqrt(softmax(logs))[:, None]
        weights = corner_weights(scaled)
        used = weights > 0
        scaled, outcomes, weights = scaled[:, used], outcome_gaps[:, used], weights[used]
        misfit = outcomes @ weights
        error = misfit @ misfit + 1e-16
        # The weights' response to the importance comes from their first-order conditions.
        system = np.ones((len(weights) + 1,) * 2)
        system[:-1, :-1], system[-1, -1] = scaled.T @ scaled + 1e-14 * np.eye(len(weights)), 0.0
        adjoint = np.linalg.solve(system, np.append(2 * misfit @ outcomes / error, 0.0))[:-1]
        return np.log(error), -(scaled @ adjoint) * (scaled @ weights)

    # Each start favours one predictor, first those whose gaps go most with the outcome's.
    likeness = np.linalg.norm(gaps @ outcome_gaps.T, axis=1) / (np.linalg.norm(gaps, axis=1) + 1e-300)
    favoured = np.eye(count)[np.argsort(-likeness, kind="stable")[:_MOST_STARTS]]
    bounds, options = [(-_LOG_RANGE, _LOG_RANGE)] * count, {"maxfun": 40, "maxls": 8, "ftol": 1e-6}
    found = [
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
        for start in (np.zeros(count), *5 * favoured)
    ]
    return softmax(min(found, key=lambda logs: round(loss(logs)[0], 9)))
