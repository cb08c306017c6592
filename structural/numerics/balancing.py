"""Weights that bring a sample's means close to a target."""

import numpy as np
from scipy.optimize import minimize

from structural.errors import ConvergenceError


def balancing_weights(values: np.ndarray, target: np.ndarray, prior: np.ndarray, evenness: float) -> np.ndarray:
    """Weights `g >= 0` that sum to one and minimise `z sum(g^2 / prior) + (1 - z) max|target - values' g|^2`.

    `z` is `evenness`. The dual has one variable for each column, however many rows there are, and is smooth once each
    is split into its positive and negative part.
    """
    rows, count = values.shape
    gaps, shares = values - target, prior / prior.sum()
    stiffness = evenness / ((1 - evenness) * prior.sum())

    def tilt(point: np.ndarray) -> np.ndarray:
        return np.maximum(point[0] - gaps @ (point[1 : count + 1] - point[count + 1 :]), 0.0)

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        ratio, length = tilt(point), point[1:].sum()
        imbalance = (shares * ratio) @ gaps
        slope = np.concatenate([[shares @ ratio - 1], stiffness * length - imbalance, stiffness * length + imbalance])
        return shares @ ratio**2 / 2 - point[0] + stiffness * length**2 / 2, slope

    start, bounds = np.append(1.0, np.zeros(2 * count)), [(None, None), *[(0, None)] * (2 * count)]
    options = {"maxiter": 20_000, "maxfun": 40_000, "ftol": 1e-13, "gtol": 1e-9}
    found = minimize(dual, start, jac=True, bounds=bounds, method="L-BFGS-B", options=options)
    weights = shares * tilt(found.x)
    if not abs(weights.sum() - 1) < 1e-3:
        raise ConvergenceError(
            f"No balancing weights were found for these {rows:,} rows. Check the covariates' overlap."
        )
    return weights / weights.sum()
