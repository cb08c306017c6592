"""Newton and quasi-Newton maximisation, with upper bounds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from structural.numerics.linear import inverse_root, scaled_eigen

Slope = Callable[[np.ndarray], tuple[float, np.ndarray]]
Curvature = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]

# The squared distance to the maximum in standard errors, so the units of the parameters play no part.
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Maximum:
    """Where the search ended. `information` is minus the Hessian, and `last_step` the way it was heading."""

    point: np.ndarray
    value: float
    information: np.ndarray
    at_bound: np.ndarray
    last_step: np.ndarray
    iterations: int
    converged: bool


def maximize(
    curvature: Curvature,
    start: np.ndarray,
    *,
    slope: Slope | None = None,
    metric: np.ndarray | None = None,
    upper: np.ndarray | None = None,
    held: np.ndarray | None = None,
    max_iterations: int = 500,
    on_iteration: Callable[[], object] = lambda: None,
) -> Maximum:
    """Maximise a log-density from `start`, leaving the `held` coordinates where they are.

    `curvature` returns the value, the gradient and minus the Hessian. Alone, it gives Newton's method. With
    `slope` (value and gradient only), BFGS updates of `metric` do the travelling and `curvature` confirms the end.
    """
    upper = np.full(start.size, np.inf) if upper is None else upper
    held = np.zeros(start.size, bool) if held is None else held
    point = np.minimum(start, upper)
    exact = slope is None or metric is None
    if slope is not None and metric is not None:
        value, gradient = slope(point)
    else:
        value, gradient, metric = curvature(point)
    converged, iteration = False, 0
    step, at_bound = np.zeros(start.size), np.zeros(start.size, bool)

    while iteration < max_iterations and np.isfinite([value, gradient.sum(), metric.sum()]).all():
        iteration += 1
        on_iteration()
        step, at_bound = _bounded_step(gradient, metric, point >= upper, held)
        gain = gradient @ step
        if gain < _TOLERANCE * (10 if exact else 1):
            if not exact:
                (value, gradient, metric), exact = curvature(point), True
                continue
            escape = _saddle_direction(metric, ~(at_bound | held))
            moved = None if escape is None else _line_search(slope or curvature, point, value, escape, 1e-3, upper)
            if moved is None:
                point, value, converged = np.minimum(point + step, upper), value + gain / 2, True
                break
        else:
            moved = _line_search(slope or curvature, point, value, step, gain, upper)
        if moved is None:
            if exact:
                break
            (value, gradient, metric), exact = curvature(point), True
            continue
        new_point, (value, new_gradient, *new_metric) = moved
        exact = bool(new_metric)
        metric = new_metric[0] if exact else _bfgs(metric, new_point - point, gradient - new_gradient)
        point, gradient = new_point, new_gradient
    return Maximum(point, float(value), metric, at_bound, step, iteration, converged)


def finite_difference_curvature(slope: Slope, scale: np.ndarray) -> Curvature:
    """Curvature from one more gradient per coordinate. `scale` is a rough standard error of each."""

    def curvature(point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient = slope(point)
        sizes = 1e-4 * scale
        columns = np.stack([gradient - slope(point + shift)[1] for shift in np.diag(sizes)]) / sizes[:, None]
        return value, gradient, (columns + columns.T) / 2

    return curvature


def _bounded_step(
    gradient: np.ndarray, metric: np.ndarray, on_edge: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    at_bound = on_edge & (gradient > 0)
    while True:
        free = ~(at_bound | held)
        step = np.zeros(gradient.size)
        factor = inverse_root(metric[np.ix_(free, free)])
        step[free] = factor @ (factor.T @ gradient[free])
        if not (leaving := on_edge & (step > 0)).any():
            return step, at_bound
        at_bound = at_bound | leaving


def _saddle_direction(metric: np.ndarray, free: np.ndarray) -> np.ndarray | None:
    values, vectors, scale = scaled_eigen(metric[np.ix_(free, free)])
    if not values.size or values[0] > -1e-6:
        return None
    direction = np.zeros(free.size)
    direction[free] = vectors[:, 0] / scale / np.sqrt(-values[0])
    return direction


def _line_search(
    evaluate: Slope | Curvature, point: np.ndarray, value: float, step: np.ndarray, gain: float, upper: np.ndarray
) -> tuple[np.ndarray, tuple] | None:
    # Near the top of a sum over millions of rows, the true gain is smaller than the rounding error.
    rounding = 1e-14 * abs(value)
    length = 1.0
    for _ in range(40):
        candidate = np.minimum(point + length * step, upper)
        result = evaluate(candidate)
        finite = all(np.isfinite(part).all() for part in result)
        if finite and result[0] >= value + 1e-4 * length * gain - rounding:
            return candidate, result
        shortfall = value + length * gain - result[0]
        length *= float(np.clip(length * gain / (2 * shortfall), 0.1, 0.5)) if finite and shortfall > 0 else 0.1
    return None


def _bfgs(metric: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update, with Powell's damping to keep the metric positive where the function is not concave."""
    if (np.linalg.eigvalsh(metric) <= 0).any():
        factor = np.linalg.inv(inverse_root(metric))
        metric = factor.T @ factor
    predicted = metric @ step
    expected, seen = step @ predicted, step @ change
    if expected <= 0:
        return metric
    if seen < 0.2 * expected:
        mix = 0.8 * expected / (expected - seen)
        change = mix * change + (1 - mix) * predicted
    return metric - np.outer(predicted, predicted) / expected + np.outer(change, change) / (step @ change)
