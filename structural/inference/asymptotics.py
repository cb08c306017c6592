"""Draws from the asymptotic normal distribution of an estimate."""

import numpy as np
from scipy.optimize import nnls

from structural.numerics.linear import root


def matched_normals(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws whose sample mean and covariance are exact, so their spread is the reported error."""
    noise = rng.standard_normal((count, size))
    noise -= noise.mean(axis=0)
    if count < 4 * size:
        return noise / noise.std(axis=0, ddof=1)
    return noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / (count - 1))).T


def asymptotic_draws(
    point: np.ndarray, covariance: np.ndarray, count: int, rng: np.random.Generator, upper: np.ndarray | None = None
) -> np.ndarray:
    """Normal draws around `point`.

    A draw past an `upper` bound moves to the nearest allowed point in the estimate's own metric, which is how
    an estimator with a bound is distributed (Andrews 1999).
    """
    draws = point + matched_normals(count, point.size, rng) @ root(covariance).T
    if upper is None or not (bounded := np.isfinite(upper)).any():
        return draws
    factor = np.linalg.cholesky(covariance[np.ix_(bounded, bounded)])
    excess = np.linalg.solve(factor, (draws[:, bounded] - upper[bounded]).T).T
    for row in np.flatnonzero((draws > upper).any(axis=1)):
        draws[row] -= covariance[:, bounded] @ nnls(factor.T, excess[row])[0]
    return np.minimum(draws, upper)
