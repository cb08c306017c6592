"""How far a sum of squared scores can be trusted as a variance (Bell and McCaffrey, 2002)."""

import numpy as np
from jaxtyping import Float

Loadings = Float[np.ndarray, "cluster coefficient"]


def effective_count(weights: np.ndarray) -> float:
    """The number of equal terms whose squares would add up as steadily as those of `weights`."""
    squares = weights * weights
    return float(squares.sum() ** 2 / (squares @ squares))


def residual_moments(
    variances: Float[np.ndarray, " cluster"], loadings: Loadings, covariances: Loadings, fitted: np.ndarray
) -> tuple[float, float]:
    """The mean of `sum(s^2)` and its degrees of freedom, for normal scores `s = u - loadings @ b`.

    The `u` are independent with these `variances`. The coefficients `b` have the covariance `fitted`, and `covariances`
    with the `u`. The scores' covariance is diagonal plus low rank, so it is never written out.
    """
    identity = np.eye(len(fitted))
    sides = np.hstack([loadings, covariances])
    core = np.block([[fitted, -identity], [-identity, 0 * identity]])
    product = core @ (sides.T @ sides)
    mean = variances.sum() + np.trace(product)
    square = variances @ variances + 2 * np.sum(core * ((sides.T * variances) @ sides)) + np.sum(product * product.T)
    return float(mean), float(mean**2 / square) if square > 0 else 0.0
