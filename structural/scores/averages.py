"""Averages and regressions of scores, with weights and clusters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from structural.errors import DataError, listing
from structural.numerics.linear import dependent_columns
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.scores.formulas import Score

_FEW_CLUSTERS, _FEW_EFFECTIVE = 15, 5
_NOTABLE_LEVERAGE = 0.01


class Average(NamedTuple):
    """Estimates, and each row's influence on them: the columns of `influence` sum to their errors, to first order."""

    values: np.ndarray
    influence: np.ndarray
    clusters: np.ndarray | None = None
    findings: tuple[Finding, ...] = ()

    def to_estimate(self, description: str, names: Sequence[Any], **details: Any) -> Estimate:
        """An `Estimate` with the sandwich covariance. `details` are its other fields."""
        covariance, degrees = covariance_of(self.influence, self.clusters)
        few = few_clusters(None if degrees is None else degrees + 1)
        details["findings"] = (*details.get("findings", ()), *self.findings, *few)
        details = {"observations": len(self.influence), "degrees_of_freedom": degrees} | details
        return Estimate(
            description=description, names=tuple(names), values=self.values, covariance=covariance, **details
        )


def few_clusters(count: int | None) -> list[Finding]:
    """A problem if there are too few clusters for a sandwich standard error; else nothing."""
    if count is None or count >= _FEW_CLUSTERS:
        return []
    return [Finding(f"An estimate rests on only {count} clusters, too few to trust a standard error.", problem=True)]


def covariance_of(influence: np.ndarray, clusters: np.ndarray | None = None) -> tuple[np.ndarray, int | None]:
    """The covariance of the column sums of `influence`, and its degrees of freedom (None without clusters).

    A column that G clusters contribute to is scaled by `G / (G - 1)`. The degrees of freedom are the least `G - 1`.
    """
    if clusters is None:
        return influence.T @ influence, None
    counts = np.array([np.count_nonzero(np.bincount(clusters, column != 0)) for column in influence.T])
    counts[counts == 0] = len(np.unique(clusters))
    if counts.min() < 2:
        raise DataError("The rows of an estimate all lie in one cluster, so it has no standard error. Use more rows.")
    totals = np.stack([np.bincount(clusters, column) for column in influence.T], axis=1) * np.sqrt(
        counts / (counts - 1)
    )
    return totals.T @ totals, int(counts.min()) - 1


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
    """Weighted least squares of `scores` on `regressors`. Errors are the jackknife's, over rows or clusters."""
    weighted = regressors if weights is None else regressors * weights[:, None]
    gram = weighted.T @ regressors
    if (dependent := dependent_columns(gram)).size:
        raise DataError(
            f"The columns {listing([names[column] for column in dependent])} are constant or collinear in these rows. "
            "Leave one of them out."
        )
    scale = np.sqrt(np.diag(gram))
    inverse = np.linalg.inv(gram / np.outer(scale, scale)) / np.outer(scale, scale)
    pull = weighted @ inverse
    values, leverage = scores @ pull, np.sum(pull * regressors, axis=1)
    influence = pull * (scores - regressors @ values)[:, None]
    units = np.arange(len(scores)) if clusters is None else clusters
    # Where a whole cluster has little leverage, leaving it out is much like leaving out each of its rows.
    whole = (np.bincount(units, leverage) > _NOTABLE_LEVERAGE)[units] & (clusters is not None)
    influence[~whole] /= 1 - np.minimum(leverage[~whole, None], 0.99)
    for rows in _rows_of(units, whole):
        without = (gram - weighted[rows].T @ regressors[rows]) / np.outer(scale, scale)
        influence[rows] = influence[rows] @ gram / scale @ np.linalg.pinv(without, 1e-10, hermitian=True) / scale
    return Average(values, influence, clusters, _concentration(pull, units, names))


def _rows_of(units: np.ndarray, chosen: np.ndarray) -> list[np.ndarray]:
    """The chosen rows, unit by unit."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(units[rows], kind="stable")]
    return np.split(rows, 1 + np.flatnonzero(np.diff(units[rows]))) if rows.size else []


def _concentration(pull: np.ndarray, units: np.ndarray, names: Sequence[str]) -> tuple[Finding, ...]:
    """A problem if a coefficient's effective number of independent units (Carter and others, 2017) is tiny."""
    shares = [np.bincount(units, column**2) / (column @ column) for column in pull.T]
    if not (narrow := [name for name, share in zip(names, shares, strict=True) if share @ share > 1 / _FEW_EFFECTIVE]):
        return ()
    return (
        Finding(f"A handful of rows or clusters determine {listing(narrow)}: too few to trust the interval.", True),
    )
