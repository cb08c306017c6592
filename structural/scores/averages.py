"""Averages and regressions of scores, with weights and clusters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from structural.errors import DataError, listing
from structural.numerics.linear import dependent_columns
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.scores.formulas import Score

_FEW_CLUSTERS = 15


class Average(NamedTuple):
    """Estimates, and each row's influence on them: the columns of `influence` sum to their errors, to first order."""

    values: np.ndarray
    influence: np.ndarray
    clusters: np.ndarray | None = None

    def to_estimate(self, description: str, names: Sequence[Any], **details: Any) -> Estimate:
        """An `Estimate` with the sandwich covariance. `details` are its other fields."""
        covariance, degrees = covariance_of(self.influence, self.clusters)
        details["findings"] = (*details.get("findings", ()), *few_clusters(None if degrees is None else degrees + 1))
        details = {"observations": len(self.influence), "degrees_of_freedom": degrees} | details
        return Estimate(
            description=description, names=tuple(names), values=self.values, covariance=covariance, **details
        )


def few_clusters(count: int | None) -> list[Finding]:
    """A problem if there are too few clusters for a sandwich standard error; else nothing."""
    if count is None or count >= _FEW_CLUSTERS:
        return []
    return [Finding(f"There are only {count} clusters, too few to trust a standard error. Collect more.", problem=True)]


def covariance_of(influence: np.ndarray, clusters: np.ndarray | None = None) -> tuple[np.ndarray, int | None]:
    """The covariance of the column sums of `influence`, and its degrees of freedom (None without clusters).

    With G clusters, it is scaled by `G / (G - 1)` and has `G - 1` degrees of freedom.
    """
    if clusters is None:
        return influence.T @ influence, None
    count = len(np.unique(clusters[influence.any(axis=1)])) or len(np.unique(clusters))
    if count < 2:
        raise DataError("These rows all lie in one cluster, so no standard error exists. Use more rows.")
    totals = np.stack([np.bincount(clusters, column) for column in influence.T], axis=1)
    return totals.T @ totals * count / (count - 1), count - 1


def average(score: Score, weights: np.ndarray | None = None, clusters: np.ndarray | None = None) -> Average:
    """Solve each column's moment condition. `weights` has a value for each row, or a column for each estimand."""
    rows = len(score.numerator)
    numerator = score.numerator.reshape(rows, -1)
    denominator = np.reshape(score.denominator, (rows, -1)) if np.ndim(score.denominator) else score.denominator
    weights = np.ones((rows, 1)) if weights is None else weights.reshape(rows, -1)
    slope = np.sum(weights * denominator, axis=0)
    if not slope.all():
        raise DataError("No row carries weight in this average. Check the weights, the subset and the treatment.")
    values = np.sum(weights * numerator, axis=0) / slope
    return Average(values, weights * (numerator - values * denominator) / slope, clusters)


def project(
    scores: np.ndarray,
    regressors: np.ndarray,
    names: Sequence[str],
    weights: np.ndarray | None = None,
    clusters: np.ndarray | None = None,
) -> Average:
    """Weighted least squares of `scores` on `regressors`. Residuals are corrected for leverage, as in HC3."""
    weighted = regressors if weights is None else regressors * weights[:, None]
    gram = weighted.T @ regressors
    if (dependent := dependent_columns(gram)).size:
        raise DataError(
            f"The columns {listing([names[column] for column in dependent])} are constant or collinear in these rows. "
            "Leave one of them out."
        )
    scale = np.sqrt(np.diag(gram))
    pull = (weighted / scale) @ np.linalg.inv(gram / np.outer(scale, scale)) / scale
    values = scores @ pull
    leverage = np.minimum(np.sum(pull * regressors, axis=1), 0.99)
    return Average(values, pull * ((scores - regressors @ values) / (1 - leverage))[:, None], clusters)
