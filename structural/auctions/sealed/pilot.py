"""A penalised least-squares fit of the sieve, which sets the NumPyro model's weights, priors and coordinates.

How rough the value curve may be, and how much cells may differ, are chosen to maximise the marginal likelihood.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.linalg import solve_triangular

from structural.auctions.posteriors import split_sites
from structural.auctions.priors import rough_moments
from structural.auctions.sealed.checks import Dependence
from structural.auctions.sealed.entry import Entry
from structural.auctions.sealed.histograms import MAX_EDGES, Histogram
from structural.auctions.sealed.ranks import SEGMENTS
from structural.auctions.sealed.sample import Sample
from structural.auctions.sealed.sieve import BASIS, CELL_TERMS, SITES, Bidding, log_curve, site_shapes
from structural.inference.starts import Gaussian

_ITERATIONS = 60
# Where bids pile up, their order statistics are far from normal, and must not be trusted to many digits.
_LEAST_SLOPE = 0.05


@dataclass(frozen=True)
class Pilot:
    """`data` for the NumPyro model, a `guess` at its posterior, and the fit's chi-square and degrees of freedom."""

    data: dict[str, Any]
    guess: Gaussian
    misfit: float
    freedom: float


def fit_pilot(
    sample: Sample, cells: list[Histogram], entries: list[Entry], dependence: Dependence, replaced: Mapping[str, Any]
) -> Pilot:
    problem = _Problem(sample, cells, entries, dependence, replaced)
    vector = problem.mean.copy()
    for iteration in range(_ITERATIONS):
        information, gradient = problem.normal_equations(vector)
        root = solve_triangular(np.linalg.cholesky(information), np.eye(vector.size), lower=True).T
        step, before = root @ (root.T @ gradient), problem.objective(vector)
        length = next((0.5**k for k in range(30) if problem.objective(vector + 0.5**k * step) <= before), 0.0)
        vector = vector + length * step
        determined = 1 - (root**2).sum(axis=1) / problem.spread**2
        if iteration == _ITERATIONS - 1 or (iteration > 10 and step @ gradient < 1e-3):
            break
        if iteration >= 3:
            problem.reweigh(vector)
            problem.update_spreads(vector, determined)
    misfit, freedom = np.sum(problem.residuals(vector) ** 2), sum(cell.edges.size for cell in cells) - determined.sum()
    return Pilot(problem.model_data(vector), Gaussian(vector, root), float(misfit), float(freedom))


class _Problem:
    def __init__(
        self,
        sample: Sample,
        cells: list[Histogram],
        entries: list[Entry],
        dependence: Dependence,
        replaced: Mapping[str, Any],
    ) -> None:
        self.cells, self.replaced = cells, replaced
        self.whitening = [
            np.linalg.inv(np.linalg.cholesky(dependence.covariance(cell.ranks) / (cell.bids.size + 2)))
            for cell in cells
        ]
        self.groups, self.group = np.unique(sample.cells[:, 1], return_inverse=True)
        self.shapes = site_shapes(self.groups.size, len(cells))
        self.places = split_sites(np.arange(sum(map(math.prod, self.shapes.values()))), self.shapes)
        self.bidding = [
            Bidding.at(cell.ranks, entries[market], group, sample.binding)
            for cell, (market, group) in zip(cells, sample.cells, strict=True)
        ]
        low, middle, high = np.quantile(sample.standard[sample.cell >= 0], [0.05, 0.5, 0.95])
        self.width = width = high - low or 1.0
        # Of the spreads that are estimated, these are what a single further observation would say.
        self.least = {"shape": 0.25, "cell_level": 0.005 * width, "cell_spread": 0.01, "cell_shape": 0.02}
        if self.groups.size > 1:
            # Unequal bidders bend one another's bids, above all near the top.
            self.least["shape"] = 0.8
        self.moments = {"level": (middle, 3 * width), "log_spread": (np.log(width), 2.0), "tails": (0.3, 0.6)}
        self.moments |= {
            "shape": (0.0, 1.0),
            "cell_level": (0.0, 0.1 * width),
            "cell_spread": (0.0, 0.2),
            "cell_shape": (0.0, 0.2),
        }
        self.moments |= {name: rough_moments(prior) for name, prior in replaced.items()}
        self.slopes = [self._crude_slopes(cell) for cell in cells]
        self._whiten()

    @property
    def mean(self) -> np.ndarray:
        return np.concatenate([np.full(places.size, self.moments[name][0]) for name, places in self.places.items()])

    @property
    def spread(self) -> np.ndarray:
        return np.concatenate([np.full(places.size, self.moments[name][1]) for name, places in self.places.items()])

    def _crude_slopes(self, cell: Histogram) -> np.ndarray:
        if cell.edges.size < 8:
            return np.full(cell.edges.size, self.width)
        ahead, behind = (np.clip(np.arange(cell.edges.size) + step, 0, cell.edges.size - 1) for step in (3, -3))
        bids = cell.bids[cell.edges]
        return np.maximum(
            (bids[ahead] - bids[behind]) / (cell.ranks[ahead] - cell.ranks[behind]), _LEAST_SLOPE * self.width
        )

    def _whiten(self) -> None:
        """Order statistics, divided by the bid's slope, vary as their ranks do."""
        table = np.zeros((len(self.cells), MAX_EDGES, SEGMENTS + 2))
        for index, cell in enumerate(self.cells):
            columns = np.column_stack([cell.bids[cell.edges], self.bidding[index].bids])
            table[index, : cell.edges.size] = (self.whitening[index] / self.slopes[index]) @ columns
        self.observed, self.design = table[..., 0], table[..., 1:]

    def curve(self, vector: np.ndarray) -> np.ndarray:
        level, log_slope = log_curve(split_sites(vector, self.shapes), self.group, np)
        return np.hstack([level, np.exp(np.minimum(log_slope, 50.0))])

    def residuals(self, vector: np.ndarray) -> np.ndarray:
        return self.observed - (self.design @ self.curve(vector)[..., None])[..., 0]

    def objective(self, vector: np.ndarray) -> float:
        return float(np.sum(self.residuals(vector) ** 2) + np.sum(((vector - self.mean) / self.spread) ** 2))

    def normal_equations(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        information, gradient = np.diag(self.spread**-2.0), (self.mean - vector) / self.spread**2
        by_term = (self.design[..., 1:] * self.curve(vector)[:, None, 1:]) @ BASIS.T
        jacobians = np.concatenate([self.design[..., :1], by_term], axis=-1)
        for cell, (jacobian, residual) in enumerate(zip(jacobians, self.residuals(vector), strict=True)):
            rows = [self.group[cell] if name in SITES[:4] else cell for name in self.places]
            own = np.concatenate([places[row] for places, row in zip(self.places.values(), rows, strict=True)])
            jacobian = np.hstack([jacobian, jacobian[:, : 1 + CELL_TERMS]])[:, : own.size]
            information[np.ix_(own, own)] += jacobian.T @ jacobian
            gradient[own] += jacobian.T @ residual
        return information, gradient

    def reweigh(self, vector: np.ndarray) -> None:
        """Move halfway to the fitted slopes, since the full step can cycle."""
        pairs = zip(self.slopes, self.bidding, self.curve(vector), strict=True)
        self.slopes = [
            np.sqrt(old * np.maximum(bidding.slopes @ curve, _LEAST_SLOPE * self.width))
            for old, bidding, curve in pairs
        ]
        self._whiten()

    def update_spreads(self, vector: np.ndarray, determined: np.ndarray) -> None:
        """MacKay's (1992) update: the sum of squares over the number of terms that the data determine."""
        for name in (self.least.keys() & self.places.keys()) - self.replaced.keys():
            places = self.places[name]
            variance = (np.sum(vector[places] ** 2) + self.least[name] ** 2) / (determined[places].sum() + 1)
            self.moments[name] = (0.0, np.sqrt(variance))

    def model_data(self, vector: np.ndarray) -> dict[str, Any]:
        priors = {
            name: self.replaced.get(name) or dist.Normal(*map(np.float64, self.moments[name])) for name in self.shapes
        }
        arrays = {"design": self.design, "observed": self.observed, "group": self.group, "groups": self.groups}
        return arrays | {"pilot": log_curve(split_sites(vector, self.shapes), self.group, np)[1], "priors": priors}
