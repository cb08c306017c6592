"""Whether the running variable's density jumps at the cutoff (Cattaneo, Jansson and Ma, 2020).

On each side the density is the slope of a local polynomial in the empirical distribution function.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from structural.causal.discontinuity.sides import LocalFit, Side
from structural.causal.small_samples import RowwiseEstimate

_MOST_POINTS = 2000
_LEAST_VALUES = 8
_LEAST_ROWS = 25
_ORDER = 2


@dataclass(frozen=True, eq=False)
class _Distribution:
    """One side's rows as points with counts, and the share of all rows that lie nearer the cutoff than each."""

    side: Side
    points: np.ndarray
    counts: np.ndarray
    shares: np.ndarray
    total: int

    @classmethod
    def of(cls, side: Side, total: int) -> "_Distribution":
        starts = side.starts[:: -(-len(side.starts) // _MOST_POINTS)]
        counts = np.diff(starts, append=len(side.distance))
        points = np.add.reduceat(side.distance, starts) / counts
        return cls(side, points, counts, (starts + counts / 2) / total, total)

    @property
    def narrowest(self) -> float:
        enough = np.searchsorted(np.cumsum(self.counts), _LEAST_ROWS)
        return float(self.points[min(max(enough, _LEAST_VALUES), len(self.points) - 1)])

    def fit(self, bandwidth: float, order: int) -> LocalFit:
        near = slice(np.searchsorted(self.points, bandwidth))
        return LocalFit.of(
            self.points[near], self.shares[None, near], self.counts[near], bandwidth, order, "triangular"
        )

    def influence(self, fit: LocalFit, power: int) -> np.ndarray:
        """What one row at each point adds to a coefficient."""
        weights = fit.weights(power, len(self.points))
        return (np.cumsum(weights[::-1])[::-1] - weights / 2) / self.total

    def variance(self, fit: LocalFit, power: int) -> float:
        return float(self.counts @ self.influence(fit, power) ** 2)

    def best_bandwidth(self, pilot: float) -> float:
        """The least mean squared error of a local quadratic's slope, with the bias bounded away from zero."""
        widest = self.points[-1]
        near = self.fit(np.clip(pilot, self.narrowest, widest), _ORDER)
        far = self.fit(np.clip(pilot * self.total ** (1 / 5 - 1 / 9), self.narrowest, widest), _ORDER + 2)
        bend = far.coefficient(_ORDER + 1)[0] ** 2 + self.variance(far, _ORDER + 1)
        balance = self.variance(near, 1) / (2 * _ORDER * near.bias(1) ** 2 * bend)
        return float(np.clip(near.bandwidth * balance ** (1 / (2 * _ORDER + 1)), self.narrowest, widest))


def density_test(sides: list[Side], pilot: float, bandwidths: np.ndarray | None = None) -> RowwiseEstimate | None:
    """The density `below` and `above` the cutoff and their `difference`; None if a side has too few values."""
    if any(len(side.starts) <= _LEAST_VALUES or len(side.distance) < _LEAST_ROWS for side in sides):
        return None
    total = sum(len(side.distance) for side in sides)
    halves = [_Distribution.of(side, total) for side in sides]
    widths = [half.best_bandwidth(pilot) for half in halves] if bandwidths is None else bandwidths
    fits = [half.fit(width, _ORDER + 1) for half, width in zip(halves, widths, strict=True)]
    densities = np.array([fit.coefficient(1)[0] for fit in fits])
    scores = linalg.block_diag(*[half.influence(fit, 1) for half, fit in zip(halves, fits, strict=True)])
    scores -= densities[:, None] / total
    counts, degrees = np.concatenate([half.counts for half in halves]), np.inf
    covariance = (scores * counts) @ scores.T
    if sides[0].clusters is not None:
        clusters = np.concatenate([side.clusters for side in sides])
        totals = np.array([np.bincount(clusters, np.repeat(score, counts)) for score in scores])
        degrees = np.count_nonzero(np.bincount(clusters)) - 1.0
        covariance = totals @ totals.T * (degrees + 1) / degrees
    rows = np.array([[-1.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    return RowwiseEstimate(
        description=f"Density of the running variable at the cutoff, bandwidths {widths[0]:.3g} and {widths[1]:.3g}",
        names=("difference", "below", "above"),
        values=rows @ densities,
        covariance=rows @ covariance @ rows.T,
        observations=total,
        degrees=np.full(3, degrees),
        stretch=np.ones(3),
    )
