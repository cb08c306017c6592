"""2SLS, LIML, Fuller and two-step GMM. Coefficients come in the order: endogenous terms, then controls."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from structural.causal.linear.covariance import Dependence
from structural.causal.linear.projection import Projection
from structural.errors import DataError
from structural.numerics.linear import dependent_columns, inverse_root

METHODS = {"2sls": "2SLS", "liml": "LIML", "fuller": "Fuller", "gmm": "Two-step GMM"}


class Solution(NamedTuple):
    coefficients: np.ndarray
    covariance: np.ndarray
    residuals: np.ndarray
    kappa: float


def solve(method: str, found: Projection, dependence: Dependence) -> Solution:
    if method in ("2sls", "gmm") or not found.instrument_count:
        solution = k_class(found, dependence, 1.0)
        return two_step(found, dependence, solution.residuals) if method == "gmm" else solution
    return k_class(found, dependence, liml_kappa(found) - (method == "fuller") / found.first_stage_degrees)


def liml_kappa(found: Projection) -> float:
    """The smallest variance ratio. It is found as an inverse, since the unexplained part may be singular."""
    whitened = found.unexplained @ inverse_root(found.partialled.T @ found.partialled)
    return float(1 / np.linalg.eigvalsh(whitened.T @ whitened)[-1])


def k_class(found: Projection, dependence: Dependence, kappa: float) -> Solution:
    """Instruments the endogenous terms with `(I - kappa M) D`, where `M` leaves what nothing exogenous explains."""
    partialled, on_controls = found.partialled, found.on_controls.coefficients
    instruments = partialled[:, 1:] - kappa * found.unexplained[:, 1:]
    moments = instruments.T @ partialled
    bread = np.linalg.inv(moments[:, 1:])
    slopes = bread @ moments[:, 0]
    residuals = partialled @ np.append(1, -slopes)
    coefficients = np.append(slopes, on_controls @ np.append(1, -slopes))
    inverse_gram, count = found.on_controls.inverse_gram, len(coefficients)
    if dependence.kind == "iid":
        separate = linalg.block_diag(bread, inverse_gram) * (residuals**2).mean() * dependence.factor(count)
    else:
        if kappa != 1:
            # Taking the residual's part out of D gives Bekker's variance, which holds with many instruments.
            loading = residuals @ partialled[:, 1:] / (residuals @ residuals)
            instruments -= np.outer(residuals - kappa * found.unexplained @ np.append(1, -slopes), loading)
        breads = linalg.block_diag(bread, inverse_gram)
        meat = dependence.covariance(np.hstack([instruments, found.controls.values]), residuals, count)
        separate = breads @ meat @ breads.T
    # The controls' coefficients inherit the error in the slopes.
    carry = np.eye(count)
    carry[len(slopes) :, : len(slopes)] = -on_controls[:, 1:]
    return Solution(coefficients, carry @ separate @ carry.T, residuals, kappa)


def two_step(found: Projection, dependence: Dependence, first_residuals: np.ndarray) -> Solution:
    exogenous = np.hstack([found.instruments.values, found.controls.values])
    regressors = np.hstack([found.joint[:, 1:], found.controls.values])
    spread = dependence.covariance(exogenous, first_residuals, regressors.shape[1])
    if dependent_columns(spread).size:
        raise DataError(
            "GMM cannot weight these moments: there are too few clusters for them, or a dummy marks a single row or "
            "cluster. Use method='2sls', or give such dummies in absorb=."
        )
    whiten = inverse_root(spread).T
    slope = whiten @ (exogenous.T @ regressors)
    scale = np.linalg.norm(slope, axis=0)
    pull = np.linalg.pinv(slope / scale) / scale[:, None] @ whiten
    coefficients = pull @ (found.joint[:, 0] @ exogenous)
    residuals = found.joint[:, 0] - regressors @ coefficients
    covariance = pull @ dependence.covariance(exogenous, residuals, len(coefficients)) @ pull.T
    return Solution(coefficients, covariance, residuals, np.nan)


def overidentification(found: Projection, dependence: Dependence) -> tuple[float, float] | None:
    """Hansen's J, which is Sargan's statistic under classical errors, and its p-value. None if it cannot be formed."""
    instruments, surplus = found.instruments.values, found.instrument_count - found.joint.shape[1] + 1
    if surplus < 1 or instruments.shape[1] != found.instrument_count:
        return None
    slopes = np.linalg.lstsq(found.explained[:, 1:], found.explained[:, 0])[0]
    spread = dependence.covariance(instruments, found.partialled @ np.append(1, -slopes), 0) / dependence.factor(0)
    if dependent_columns(spread).size:
        return None
    moments = inverse_root(spread).T @ (instruments.T @ found.partialled)
    statistic = float(np.sum((moments[:, 0] - moments[:, 1:] @ np.linalg.lstsq(moments[:, 1:], moments[:, 0])[0]) ** 2))
    return statistic, float(special.chdtrc(surplus, statistic))
