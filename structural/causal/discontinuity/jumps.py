"""The jump of each column at the cutoff, before and after bias correction, and its variance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from structural.causal.discontinuity.sides import LocalFit, Side
from structural.errors import DataError
from structural.numerics.satterthwaite import effective_count, residual_moments

# With this many effective rows the usual normal interval is kept.
_ENOUGH_ROWS = 30


@dataclass(frozen=True, eq=False)
class Limit:
    """One side's part in a jump: a weighted sum of its nearest rows, and the fit that supplies their residuals."""

    side: Side
    fit: LocalFit
    weights: np.ndarray

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.side.residuals(self.fit, len(self.weights))

    @property
    def clusters(self) -> np.ndarray:
        assert self.side.clusters is not None
        return self.side.clusters[: len(self.weights)]


def limits(side: Side, near: LocalFit, far: LocalFit, derivative: int) -> tuple[Limit, Limit]:
    """The conventional limit, and the one from which `far` has removed the leading bias."""
    rows, sign = max(near.rows, far.rows), side.sign ** (derivative + 1)
    weights = near.weights(derivative, rows)
    corrected = weights - near.bias(derivative) * far.weights(near.parameters, rows)
    return Limit(side, near, sign * weights), Limit(side, far, sign * corrected)


@dataclass(frozen=True, eq=False)
class Jump:
    """Above less below. With `careful`, clusters may span the cutoff and small samples are allowed for."""

    limits: tuple[Limit, ...]
    careful: bool

    @cached_property
    def values(self) -> np.ndarray:
        parts = [np.einsum("cr,r->c", part.side.columns[:, : len(part.weights)], part.weights) for part in self.limits]
        return parts[0] + parts[1]

    @cached_property
    def covariance(self) -> np.ndarray:
        scores = [part.residuals * part.weights for part in self.limits]
        return sum(part.side.variance(s, part.fit.parameters) for part, s in zip(self.limits, scores, strict=True))

    def allowance(self, mix: np.ndarray) -> tuple[float, float]:
        """The degrees of freedom of one sum of columns, and the factor by which its interval stretches its error."""
        if not self.careful:
            return np.inf, 1.0
        if self._clustered:
            degrees, stretch = self._cluster_allowance(mix)
            joint = sum(self._totals(part, mix @ part.residuals * part.weights) for part in self.limits)
            ratio = np.linalg.norm(joint) / (np.sqrt(max(mix @ self.covariance @ mix, 0.0)) or 1.0)
            return degrees, float(stretch * ratio)
        count = effective_count(np.concatenate([part.weights for part in self.limits]))
        return count if count < _ENOUGH_ROWS else np.inf, 1.0

    @property
    def _clustered(self) -> bool:
        return self.limits[0].side.clusters is not None

    @cached_property
    def _cluster_count(self) -> int:
        return 1 + max(int(part.clusters.max()) for part in self.limits)

    def _totals(self, part: Limit, values: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(part.clusters, row, self._cluster_count) for row in np.atleast_2d(values)])

    def _correlation(self, mix: np.ndarray) -> float:
        """Between two errors of one cluster, on one side."""
        products = pairs = squares = rows = 0.0
        for part in self.limits:
            errors, clusters = (mix @ part.residuals)[: part.fit.rows], part.clusters[: part.fit.rows]
            products += np.sum(np.bincount(clusters, errors) ** 2) - errors @ errors
            pairs += np.sum(np.bincount(clusters) ** 2.0) - len(errors)
            squares, rows = squares + errors @ errors, rows + len(errors)
        return float(np.clip(products / pairs * rows / squares, 0, 1)) if pairs and squares else 0.0

    def _cluster_allowance(self, mix: np.ndarray) -> tuple[float, float]:
        """Satterthwaite's rule, were the errors a cluster effect plus noise (Imbens and Kolesar, 2016)."""
        shared = self._correlation(mix)
        own, loadings, crossed, sums, fitted, totals = [], [], [], [], [], []
        for part in self.limits:
            fit, rows = part.fit, len(part.weights)
            powers = np.vander(part.side.distance[:rows] / fit.bandwidth, fit.parameters, increasing=True).T
            solving = np.array([fit.weights(k, rows) * fit.bandwidth**k for k in range(fit.parameters)])
            own.append(self._totals(part, part.weights**2)[0])
            totals.append(self._totals(part, part.weights)[0])
            loadings.append(self._totals(part, powers * part.weights))
            crossed.append(self._totals(part, solving * part.weights))
            sums.append(self._totals(part, solving))
            fitted.append(solving @ solving.T)
        total, summed = np.sum(totals, axis=0), np.vstack(sums)
        variances = (1 - shared) * np.sum(own, axis=0) + shared * total**2
        covariances = (1 - shared) * np.vstack(crossed) + shared * summed * total
        spread = (1 - shared) * linalg.block_diag(*fitted) + shared * summed @ summed.T
        mean, degrees = residual_moments(variances, np.vstack(loadings).T, covariances.T, spread)
        if mean <= 1e-6 * variances.sum():
            raise DataError("Too few clusters lie near the cutoff for a standard error. Use finer clusters.")
        return max(degrees, 1.0), float(np.sqrt(variances.sum() / mean))
