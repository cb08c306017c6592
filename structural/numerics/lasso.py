"""The lasso: an exact solver for a penalised quadratic, and the plug-in choice of columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse, special

_RIDGE = 1e-10
_SLACK = 1.1
_LOADING_ROUNDS = 10
_MOST_ENTERING = 50


def solve_lasso(gram: np.ndarray, linear: np.ndarray, penalties: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Minimise `b' gram b / 2 - linear' b + penalties' |b|`, by an active-set search from `start`."""
    point, free = start.copy(), penalties == 0
    signs = np.sign(point)
    tolerance = 1e-9 * np.abs(linear).max(initial=0.0)
    for _ in range(10 * len(point) + 10):
        active = np.flatnonzero(free | (signs != 0))
        target = _solve(gram[np.ix_(active, active)], (linear - penalties * signs)[active])
        crossing = (target * signs[active] < 0) & ~free[active]
        if crossing.any():
            # Go as far as the signs hold, and release whichever coefficient reaches zero.
            reach = np.where(crossing, point[active] / np.where(crossing, point[active] - target, 1.0), np.inf)
            point[active] += reach.min() * (target - point[active])
            released = active[reach <= reach.min()]
            point[released] = signs[released] = 0.0
            continue
        point[active] = target
        pull = linear - gram[:, active] @ target
        excess = np.where(free | (signs != 0), 0.0, np.abs(pull) - penalties)
        if excess.max(initial=0.0) <= tolerance:
            break
        entering = excess > max(tolerance, 0.3 * excess.max())
        signs[entering] = np.sign(pull[entering])
    return point


def _solve(gram: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """The ridge shares a coefficient among collinear columns, and is too small to move any other."""
    if not linear.size:
        return linear
    ridged = gram + np.diag(_RIDGE * np.diag(gram) + np.finfo(float).tiny)
    return linalg.lapack.dposv(ridged, linear)[1]


def select_columns(
    columns: np.ndarray | sparse.csc_array,
    target: np.ndarray,
    clusters: np.ndarray | None = None,
    partial: Callable[[np.ndarray], np.ndarray] = lambda values: values,
) -> np.ndarray:
    """The columns kept by the lasso with the plug-in penalty of Belloni, Chen, Chernozhukov and Hansen (2012).

    The penalty just exceeds the largest score that noise would give, allowing for unequal variances and clusters.
    `target` must be free of the controls. So must dense `columns`; sparse ones go through `partial` when they enter.
    """
    rows, count = columns.shape
    units = rows if clusters is None else len(np.unique(clusters))
    reach = _SLACK * special.ndtri(1 - 0.1 / np.log(max(units, 3)) / (2 * max(count, 1)))
    working = _WorkingSet(columns, target, partial)
    residual, selected = target, np.zeros(0, int)
    for round_ in range(_LOADING_ROUNDS):
        # The first residual still holds the signal, so it overstates the noise.
        penalties = reach * _score_spread(columns, residual, clusters) * (0.5 if round_ == 0 else 1.0)
        previous, selected = selected, working.solve(np.where(penalties > 0, penalties, np.inf))
        if round_ and np.array_equal(previous, selected):
            break
        residual = working.refit_residual(selected)
    return selected


def _score_spread(columns: Any, residual: np.ndarray, clusters: np.ndarray | None) -> np.ndarray:
    groups = np.arange(len(residual)) if clusters is None else clusters
    totals = sparse.csr_array((residual, (groups, np.arange(len(residual))))) @ columns
    return np.sqrt((totals**2).sum(axis=0))


class _WorkingSet:
    """Only columns that have come near to entering are ever made dense or multiplied together."""

    def __init__(self, columns: Any, target: np.ndarray, partial: Callable[[np.ndarray], np.ndarray]) -> None:
        self._columns, self._target, self._partial = columns, target, partial
        self._members, self._values, self._point = np.zeros(0, int), np.zeros((len(target), 0)), np.zeros(0)

    def solve(self, penalties: np.ndarray) -> np.ndarray:
        while True:
            gram, own = self._values.T @ self._values, np.minimum(penalties[self._members], np.finfo(float).max)
            self._point = solve_lasso(gram, self._target @ self._values, own, self._point)
            excess = np.abs(self._columns.T @ (self._target - self._values @ self._point)) / penalties
            excess[self._members] = 0.0
            entering = np.argsort(-excess)[: min(np.count_nonzero(excess > 1), _MOST_ENTERING)]
            if not entering.size:
                return np.sort(self._members[self._point != 0])
            values = self._columns[:, entering]
            values = self._partial(values.toarray()) if sparse.issparse(values) else values
            self._members, self._values = np.append(self._members, entering), np.hstack([self._values, values])
            self._point = np.append(self._point, np.zeros(entering.size))

    def refit_residual(self, selected: np.ndarray) -> np.ndarray:
        values = self._values[:, np.isin(self._members, selected)]
        return self._target - values @ _solve(values.T @ values, self._target @ values)
