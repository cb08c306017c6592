"""The generalised method of moments: the search, from several starts and in steps, and the checks of its end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares as trust_region

from structural.errors import ConvergenceError, DataError, listing
from structural.markets.equations import least_squares
from structural.markets.moments import Moments
from structural.markets.starts import typical_sizes
from structural.numerics.linear import scaled_eigen
from structural.numerics.maximize import finite_difference_curvature, maximize
from structural.numerics.threads import progress_bar
from structural.results.result import Finding

# Objectives are in squared standard errors, so two ends this close are the same for any practical purpose.
_SAME_OBJECTIVE = 1e-3
# A search that goes this many times past a parameter's natural size is running away, and inversions there are slow.
_FURTHEST = 1e3


@dataclass(frozen=True)
class Optimum:
    """`weights` is the root of the last step's weighting matrix, so the objective is `|weights @ moments|^2`.

    `previous` is the estimate that those weights were built from, if they were.
    """

    vector: np.ndarray
    weights: np.ndarray
    objective: float
    findings: tuple[Finding, ...]
    previous: np.ndarray | None


class Objective:
    """The weighted moments as a function of the searched parameters, with all the others at their best."""

    def __init__(self, moments: Moments, weights: np.ndarray, tick: Callable[[], object] = lambda: None) -> None:
        self.moments, self.weights, self._tick = moments, weights, tick
        layout = moments.specification
        self.searched, self.sizes = layout.searched, typical_sizes(moments)[layout.searched]
        self._solved = np.setdiff1d(np.arange(layout.size), layout.searched)
        self._design = weights @ moments.linear[:, self._solved]

    def profile(self, searched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whole vector, and `[moment, 1 + parameter]`: the weighted moments and their slopes."""
        self._tick()
        vector = np.zeros(self.moments.specification.size)
        vector[self.searched] = searched
        found = np.full((self.moments.count, 1 + searched.size), np.nan)
        if (np.abs(searched) < _FURTHEST * self.sizes).all():
            values, jacobian = self.moments.at(vector)
            found = self.weights @ np.column_stack([values, jacobian[:, self.searched]])
        if not np.isfinite(found).all():
            return vector, np.nan * found
        coefficients = least_squares(self._design, found)
        vector[self._solved] = coefficients[:, 0]
        return vector, found - self._design @ coefficients

    def slope(self, searched: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus half the objective, which is on the scale of a log-likelihood, and its gradient."""
        found = self.profile(searched)[1]
        return -found[:, 0] @ found[:, 0] / 2, -found[:, 0] @ found[:, 1:]

    def descend(self, start: np.ndarray, max_steps: int) -> tuple[float, np.ndarray]:
        """Gauss-Newton steps in a trust region, which travel fast but end slowly when moments remain unmet."""
        if not np.isfinite(self.slope(start)[0]):
            return np.inf, start
        upper = self.moments.specification.upper[self.searched]
        first = np.minimum(start, upper - 1e-3)
        # Measured from the start, the first region is one natural size wide.
        found = trust_region(
            lambda move: self.profile(first + move * self.sizes)[1][:, 0],
            np.zeros(start.size),
            lambda move: self.profile(first + move * self.sizes)[1][:, 1:] * self.sizes,
            bounds=(-np.inf, (upper - first) / self.sizes),
            ftol=1e-6,
            max_nfev=max_steps,
        )
        return 2 * found.cost, first + found.x * self.sizes

    def polish(self, start: np.ndarray, max_steps: int) -> tuple[np.ndarray, Finding]:
        """Quasi-Newton steps to the minimum, which a Hessian from differences of the gradient then confirms."""
        slopes = self.profile(start)[1][:, 1:]
        metric = slopes.T @ slopes + np.diag(1e-4 / self.sizes**2)
        curvature = finite_difference_curvature(self.slope, np.minimum(1 / np.sqrt(np.diag(metric)), self.sizes))
        layout = self.moments.specification
        end = maximize(
            curvature,
            start,
            slope=self.slope,
            metric=metric,
            upper=layout.upper[self.searched],
            max_iterations=max_steps,
        )
        if end.converged and np.isfinite(self.slope(end.point)[0]):
            free = ~end.at_bound
            strict = scaled_eigen(end.information[np.ix_(free, free)])[0].min(initial=1.0) > 0
            shape = (
                "the Hessian is positive definite" if strict else "no nearby point is better, though it is nearly flat"
            )
            return end.point, Finding(f"The optimiser converged: the gradient is zero, and {shape}.")
        moving = np.abs(end.last_step / self.sizes)
        names = listing([layout.names[place] for place in self.searched[~(moving < 0.3 * moving.max())]])
        message = (
            f"The optimiser has not converged, so these are not the GMM estimates: {names} kept moving. Raise "
            "max_steps=, try other start= values or stronger instruments, or simplify the model."
        )
        return end.point if np.isfinite(self.slope(end.point)[0]) else start, Finding(message, problem=True)


def minimise(moments: Moments, starts: list[np.ndarray], steps: int, max_steps: int, progress: bool) -> Optimum:
    """Each step after the first weights the moments by their covariance at the estimate before. With no steps, the
    searched parameters stay at their start."""
    searched, weights, previous = moments.specification.searched, moments.first_weights, None
    points, findings = [start[searched] for start in starts], []  # type: ignore[var-annotated]
    with progress_bar("GMM", None, progress) as bar:
        for step in range(max(steps, 1)):
            objective = Objective(moments, weights, bar.update)
            if steps and searched.size:
                ends = sorted((objective.descend(point, max_steps) for point in points), key=lambda end: end[0])
                _require_finite(ends[0][0], moments, points[0])
                point, finding = objective.polish(ends[0][1], max_steps)
                findings = [*(findings[:-1] if step else _start_findings([value for value, _ in ends])), finding]
                # Other weights can reverse the order of two local minima, so each distinct one goes on.
                distinct = np.diff([value for value, _ in ends]) > _SAME_OBJECTIVE
                points = [
                    point,
                    *(end for (value, end), new in zip(ends[1:], distinct, strict=True) if new and np.isfinite(value)),
                ]
            vector, found = objective.profile(points[0])
            _require_finite(found.sum(), moments, points[0])
            if step + 1 < steps and moments.count > vector.size:
                weights, previous = next_weights(moments, vector), vector
    if not steps:
        findings = [Finding("With steps=0 nothing was estimated but the linear coefficients, given start=.")]
    return Optimum(vector, weights, float(found[:, 0] @ found[:, 0]), tuple(findings), previous)


def next_weights(moments: Moments, vector: np.ndarray, hidden: np.ndarray | None = None) -> np.ndarray:
    if (weights := moments.efficient_weights(moments.covariance(vector) + (0 if hidden is None else hidden))) is None:
        units = "rows" if moments.clusters is None else f"clusters of {moments.data.cluster!r}"
        raise DataError(
            f"The covariance of the {moments.count} moments over {moments.groups:,} {units} is singular, so it cannot "
            "weight them. Use method='gmm' with steps=1, fewer instruments, or absorb= in place of dummies."
        )
    return weights


def _start_findings(values: list[float]) -> list[Finding]:
    if len(values) == 1:
        return [Finding("One start was tried; starts= tries more, in case there is a lower minimum.")]
    agreeing = sum(value < values[0] + max(_SAME_OBJECTIVE, 1e-4 * values[0]) for value in values)
    message = f"{agreeing} of {len(values)} starts reached the lowest objective."
    if agreeing == 1:
        return [
            Finding(
                f"{message} The objective has several local minima, and a lower one may exist. Raise starts=.", True
            )
        ]
    return [Finding(message)]


def _require_finite(value: float, moments: Moments, searched: np.ndarray) -> None:
    if np.isfinite(value):
        return
    failed = ~np.isfinite(moments.invert(searched).rows).all(axis=(0, 1))
    where = f" in {moments.data.locate(failed)}" if failed.any() else ""
    raise ConvergenceError(
        f"At the starting values, no mean utilities reproduce the shares{where}, or the markups do not exist. "
        "Give smaller tastes with start=."
    )
