"""Least squares over weights that are not negative and sum to one, solved exactly."""

import numpy as np
from jaxtyping import Float
from scipy.optimize import nnls

from structural.errors import ConvergenceError

Gaps = Float[np.ndarray, "feature candidate"]

_TIE = 1e-10
_NEWTON_STEPS = 60


def simplex_weights(gaps: Gaps, ridge: float = 0.0) -> Float[np.ndarray, " candidate"]:
    """The weights that minimise `|gaps @ w|^2 + ridge |w|^2`. Of several minima, the most even.

    Each column of `gaps` is a candidate less the target.
    """
    scale = np.sqrt(np.vdot(gaps, gaps) / gaps.shape[1])
    if scale == 0:
        return np.full(gaps.shape[1], 1 / gaps.shape[1])
    gaps = gaps / scale
    if ridge > _TIE * scale**2:
        return _with_ridge(gaps, ridge / scale**2)
    weights = corner_weights(gaps)
    nearest = gaps @ weights
    tied = (nearest @ gaps <= nearest @ nearest + _TIE * np.linalg.norm(nearest) + 1e-14) | (weights > 0)
    if tied.sum() > np.count_nonzero(weights):
        # A corner among equally good weights would depend on the order of the candidates.
        weights[tied] = _with_ridge(gaps[:, tied] - nearest[:, None], _TIE**1.2)
    return weights


def corner_weights(gaps: Gaps) -> np.ndarray:
    """One minimum of `|gaps @ w|^2`, for columns of about unit length.

    The minimum of `|gaps @ u|^2 + (sum(u) - 1)^2` over `u >= 0` is a multiple of it.
    """
    target = np.zeros(len(gaps) + 1)
    target[-1] = 1.0
    try:
        found = nnls(np.vstack([gaps, np.ones(gaps.shape[1])]), target, maxiter=30 * sum(gaps.shape))[0]
    except RuntimeError:
        raise ConvergenceError("No weights were found. Check for units whose outcomes are on another scale.") from None
    return found / found.sum()


def _with_ridge(gaps: Gaps, ridge: float) -> np.ndarray:
    """Newton's method on the dual, which has one variable for each feature however many candidates there are."""
    if len(gaps) > gaps.shape[1]:
        gaps = np.linalg.qr(gaps, "r")

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        pull = -point @ gaps
        weights = _project(pull)
        return ridge * point @ point / 2 + weights @ (pull - weights / 2), weights

    point = np.zeros(len(gaps))
    value, weights = dual(point)
    for _ in range(_NEWTON_STEPS):
        used = gaps[:, weights > 0]
        used = used - used.mean(axis=1, keepdims=True)
        slope = ridge * point - gaps @ weights
        step = -np.linalg.solve(used @ used.T + ridge * np.eye(len(gaps)), slope)
        length, (new_value, new_weights) = 1.0, dual(point + step)
        if ((new_weights > 0) == (weights > 0)).all():
            return new_weights
        while new_value > value + 1e-4 * length * (slope @ step) and length > 1e-12:
            length /= 4
            new_value, new_weights = dual(point + length * step)
        point, value, weights = point + length * step, new_value, new_weights
    return corner_weights(np.vstack([gaps, np.sqrt(ridge) * np.eye(gaps.shape[1])]))


def _project(values: np.ndarray) -> np.ndarray:
    shifts = (np.cumsum(np.sort(values)[::-1]) - 1) / np.arange(1, values.size + 1)
    return np.maximum(values - shifts.max(), 0.0)
