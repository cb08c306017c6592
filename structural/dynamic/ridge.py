"""Draws that follow the profile likelihood of an estimated discount factor.

The data often bound it on one side only, and the other parameters move with it along a curved ridge. A normal
approximation on any one scale then gives intervals that miss.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from structural.dynamic.objective import Objective
from structural.dynamic.parameters import DISCOUNT
from structural.errors import ConvergenceError
from structural.inference.covariance import inverse_information
from structural.inference.mle import Optimum
from structural.inference.sampling import ScoreProducts
from structural.numerics.maximize import Maximum, maximize
from structural.numerics.threads import progress_bar
from structural.results.result import Finding

# A position is the discount factor's place within its range, from 0 to 1. A distance is in standard errors.
_EDGE, _STRIDE, _MAX_STEP, _MAX_POINTS = 1e-6, 0.3, 0.05, 100
_REMEDY = "Fix the discount factor, or use method='mcmc'."


class _Point(NamedTuple):
    """The best fit at one position. `distance` is the signed root of twice the fall in the log-likelihood."""

    distance: float
    position: float
    best: Maximum


def ceiling(objective: Objective) -> np.ndarray:
    """Upper bounds for the search. The likelihood often rises all the way to a discount factor of one."""
    return np.where(_is_discount(objective), logit(1 - _EDGE), np.inf)


def off_the_floor(objective: Objective, point: np.ndarray) -> np.ndarray:
    """A point to climb from. At a discount factor of zero its log-odds have no slope, so a search would stay there."""
    return np.where(_is_discount(objective) & (point < logit(_EDGE)), 0.0, point)


def set_apart(optimum: Optimum) -> Optimum:
    """Curvature says nothing of a discount factor at its ceiling. It gets standard normal draws of its own to bend."""
    if not (top := optimum.maximum.at_bound).any():
        return optimum

    def apart(matrix: np.ndarray) -> np.ndarray:
        return matrix * np.outer(~top, ~top) + np.diag(top)

    note = Finding("The discount factor is estimated at the top of its range, so the data bound it only from below.")
    maximum = replace(optimum.maximum, information=apart(optimum.maximum.information))
    products = ScoreProducts(*map(apart, optimum.products))
    return replace(optimum, maximum=maximum, products=products, findings=(*optimum.findings, note))


def along_ridge(
    objective: Objective, peak: Maximum, draws: list[np.ndarray], inverse: np.ndarray, progress: bool
) -> list[np.ndarray]:
    """Sets of normal `draws` around the `peak`, bent onto the ridge. `inverse` is their model-based covariance.

    A draw that is some standard errors out in the discount factor goes to where the profile likelihood has fallen as
    far as a normal one would have. The rest of the draw keeps its place relative to the best fit there.
    """
    size, held = peak.point.size, _is_discount(objective)
    if held.sum() != 1:
        _require_far_from_edges(peak.point[held], np.sqrt(np.diag(inverse)[:size][held]))
        return draws
    at = int(held.argmax())
    if expit(peak.point[at]) < _EDGE:
        raise ConvergenceError(f"The likelihood keeps rising to the bottom of the discount factor's range. {_REMEDY}")
    error, slopes = np.sqrt(inverse[at, at]), inverse[:size, at] / inverse[at, at]
    distances = [(own[:, at] - peak.point[at]) / error for own in draws]
    reach, points = np.abs(np.concatenate(distances)).max(), [_Point(0.0, expit(peak.point[at]), peak)]
    with progress_bar("Profiling the discount factor", None, progress) as bar:
        below, above = (list(_walk(objective, points[0], held, side, reach, error, bar.update)) for side in (-1, 1))
    points = [*reversed(below), *points, *above]
    known = np.array([point.distance for point in points])
    # An interval must hold every position that fits well enough, even beyond a dip.
    known = np.where(known > 0, np.minimum.accumulate(known[::-1])[::-1], np.maximum.accumulate(known))
    centres = np.array([np.where(held, point.position, point.best.point) for point in points])
    roots = [np.linalg.cholesky(inverse_information(p.best.information, held) + np.diag(held)) for p in points]

    def bend(own: np.ndarray, distance: np.ndarray) -> np.ndarray:
        rest = np.linalg.solve(roots[len(below)], (own[:, :size] - peak.point - np.outer(distance * error, slopes)).T).T
        bent = np.column_stack([np.interp(distance, known, column) for column in centres.T])
        nearest = np.interp(distance, known, np.arange(known.size)).round()
        for index, root in enumerate(roots):
            bent[nearest == index] += rest[nearest == index] @ root.T * ~held
        bent[:, at] = logit(bent[:, at])
        return np.hstack([bent, own[:, size:]])

    return list(map(bend, draws, distances))


def _is_discount(objective: Objective) -> np.ndarray:
    return objective.criterion.prior.spread(lambda site: site.name == DISCOUNT)


def _walk(
    objective: Objective,
    top: _Point,
    held: np.ndarray,
    side: int,
    reach: float,
    error: float,
    tick: Callable[[], object],
) -> Iterator[_Point]:
    """Points about a stride apart, out to `reach` or to the edge. `error` is the standard error of the log-odds."""
    last, step = top, np.clip(_STRIDE * error * top.position * (1 - top.position), 1e-3, _MAX_STEP)
    for _ in range(_MAX_POINTS):
        position = float(np.clip(last.position + side * step, _EDGE, 1 - _EDGE))
        if side * (last.position - 0.5) > 0.5 - 1.01 * _EDGE or abs(last.distance) >= reach:
            return
        best = maximize(objective.curvature, np.where(held, logit(position), last.best.point), held=held)
        if best.value > top.best.value + 1e-3:
            raise ConvergenceError(f"The likelihood has more than one peak in the discount factor. {_REMEDY}")
        distance = side * np.sqrt(2 * max(top.best.value - best.value, 0.0))
        gained = abs(distance - last.distance) if best.converged else np.inf
        if gained <= 2 * _STRIDE:
            yield (last := _Point(distance, position, best))
        step = min(step * _STRIDE / np.clip(gained, _STRIDE / 2, 4 * _STRIDE), _MAX_STEP)
        tick()
    raise ConvergenceError(f"The likelihood could not be followed as the discount factor changes. {_REMEDY}")


def _require_far_from_edges(log_odds: np.ndarray, errors: np.ndarray) -> None:
    """With one discount factor for each type there is no single ridge to follow."""
    if (3 * errors * expit(np.abs(log_odds)) > 1).any():
        raise ConvergenceError(
            "A type's discount factor is within three standard errors of the edge of its range, where the intervals "
            f"of this method would be unreliable. {_REMEDY}"
        )
