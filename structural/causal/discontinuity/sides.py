"""The rows on one side of the cutoff, nearest first, and local polynomials fitted to them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float

from structural.errors import DataError
from structural.numerics.regression import regress

# Each kernel's factor in the normal-reference bandwidth.
KERNELS = {"triangular": 2.576, "epanechnikov": 2.34, "uniform": 1.843}
_NEIGHBOURS = 3
_BLOCK = 2**14


@dataclass(frozen=True, eq=False)
class Side:
    """Polynomials are in the distance from the cutoff, so on the left their odd coefficients change sign.

    Attributes:
        sign: -1 below the cutoff and 1 above.
        columns: The outcome, then the treatment if there is one, then the covariates.
        centres: What was taken off each column, for precision.
        responses: How many of the columns are not covariates.
        covariance: `"neighbours"`, `"hc0"` or `"hc1"`; clusters take its place.
    """

    sign: int
    distance: Float[np.ndarray, " row"]
    columns: Float[np.ndarray, "column row"]
    centres: Float[np.ndarray, " column"]
    responses: int
    weights: np.ndarray | None
    clusters: np.ndarray | None
    kernel: str
    covariance: str
    _shocks: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "below" if self.sign < 0 else "above"

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each distinct value."""
        return np.flatnonzero(np.append(True, self.distance[1:] != self.distance[:-1]))

    def reach(self, values: int) -> float:
        """The distance of the value that is so many distinct values out, or of the last."""
        return float(self.distance[self.starts[min(values, len(self.starts)) - 1]])

    def rows_within(self, bandwidth: float) -> int:
        return int(np.searchsorted(self.distance, bandwidth, "right" if self.kernel == "uniform" else "left"))

    def values_within(self, bandwidth: float) -> int:
        return int(np.searchsorted(self.starts, self.rows_within(bandwidth)))

    def fit(self, bandwidth: float, order: int) -> "LocalFit":
        if (values := self.values_within(bandwidth)) <= order or self.rows_within(bandwidth) <= order + 1:
            raise DataError(
                f"Within {bandwidth:.4g} {self.name} the cutoff there are {self.rows_within(bandwidth):,} rows with "
                f"{values} distinct values, too few for a polynomial of order {order}. Widen the bandwidth or lower "
                "order=."
            )
        rows = self.rows_within(bandwidth)
        weights = None if self.weights is None else self.weights[:rows]
        try:
            return LocalFit.of(self.distance[:rows], self.columns[:, :rows], weights, bandwidth, order, self.kernel)
        except np.linalg.LinAlgError:
            raise DataError(
                f"No polynomial fits the rows from {self.distance[0]:.4g} to {self.distance[rows - 1]:.4g} {self.name} "
                "the cutoff. Look for outliers or missing-value codes in the running variable, or give bandwidth=."
            ) from None

    def residuals(self, fit: "LocalFit", rows: int) -> Float[np.ndarray, "column row"]:
        """Stand-ins for the errors of the nearest rows."""
        if self.covariance != "neighbours" or self.clusters is not None:
            return self.columns[:, :rows] - fit.predict(self.distance[:rows])
        if rows not in self._shocks:
            self._shocks[rows] = _against_neighbours(self.distance[:rows], self.columns[:, :rows])
        return self._shocks[rows]

    def variance(self, scores: Float[np.ndarray, "column row"], parameters: int) -> np.ndarray:
        """The covariance of the sums of the nearest rows' scores."""
        rows = scores.shape[1]
        if self.clusters is None:
            return scores @ scores.T * (rows / (rows - parameters) if self.covariance == "hc1" else 1.0)
        count = np.count_nonzero(np.bincount(self.clusters[:rows]))
        totals = np.array([np.bincount(self.clusters[:rows], score) for score in scores])
        return totals @ totals.T * (rows - 1) / (rows - parameters) * count / max(count - 1, 1)


@dataclass(frozen=True, eq=False)
class LocalFit:
    """Weighted least squares of each column on the powers of `distance / bandwidth`.

    Attributes:
        mass: Each row's kernel weight times its sampling weight.
        inverse: The inverse of the powers' weighted cross products.
        leakage: The coefficients of the first power that was left out.
    """

    bandwidth: float
    scaled: np.ndarray
    mass: np.ndarray
    inverse: np.ndarray
    coefficients: Float[np.ndarray, "power column"]
    leakage: np.ndarray

    @classmethod
    def of(
        cls,
        distance: np.ndarray,
        columns: np.ndarray,
        weights: np.ndarray | None,
        width: float,
        order: int,
        kernel: str,
    ) -> "LocalFit":
        scaled = distance / width
        mass = np.ones(len(scaled)) if kernel == "uniform" else 1 - (scaled if kernel == "triangular" else scaled**2)
        if weights is not None:
            mass *= weights
        moments, products = np.zeros(2 * order + 2), np.zeros((order + 1, len(columns)))
        # Blocks keep the powers in the processor's cache.
        for start in range(0, len(scaled), _BLOCK):
            block = slice(start, start + _BLOCK)
            term = mass[block].copy()
            for power in range(2 * order + 2):
                moments[power] += term.sum()
                if power <= order:
                    products[power] += np.einsum("cr,r->c", columns[:, block], term)
                term *= scaled[block]
        powers = np.arange(order + 1)
        inverse = np.linalg.inv(moments[powers[:, None] + powers])
        return cls(width, scaled, mass, inverse, inverse @ products, inverse @ moments[order + 1 :])

    @property
    def rows(self) -> int:
        return len(self.scaled)

    @property
    def parameters(self) -> int:
        return len(self.inverse)

    def coefficient(self, power: int) -> np.ndarray:
        """For each column, in the running variable's own units."""
        return self.coefficients[power] / self.bandwidth**power

    def weights(self, power: int, rows: int | None = None) -> np.ndarray:
        """What each row counts for in `coefficient(power)`, with zeros up to `rows`."""
        weights = np.zeros(rows or self.rows)
        inside = weights[: self.rows]
        for coefficient in self.inverse[power, ::-1] / self.bandwidth**power:
            inside *= self.scaled
            inside += coefficient
        inside *= self.mass
        return weights

    def bias(self, power: int) -> float:
        """The bias of `coefficient(power)` for each unit of the coefficient on the first power left out."""
        return float(self.leakage[power] * self.bandwidth ** (self.parameters - power))

    def predict(self, distance: np.ndarray) -> Float[np.ndarray, "column row"]:
        return np.polynomial.polynomial.polyval(distance / self.bandwidth, self.coefficients)


def adjustment(pairs: list[tuple[Side, LocalFit]]) -> tuple[Float[np.ndarray, "response column"], np.ndarray]:
    """The sums of columns that are the responses net of the covariates, and which covariates could be used."""
    responses, count = pairs[0][0].responses, len(pairs[0][0].columns)
    if count == responses:
        return np.eye(count), np.zeros(0, bool)
    blocks, squares = [], np.zeros(count)
    for side, fit in pairs:
        columns = side.columns[:, : fit.rows]
        blocks.append(((columns - fit.predict(side.distance[: fit.rows])) * np.sqrt(fit.mass)).T)
        squares += columns**2 @ fit.mass
    left = np.vstack(blocks)
    found = regress(left[:, responses:], left[:, :responses], np.sqrt(squares[responses:]))
    mixes = np.eye(responses, count)
    mixes[:, responses + np.flatnonzero(found.kept)] = -found.coefficients.T
    return mixes, found.kept


def _against_neighbours(distance: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each row less the mean of its three nearest and all that tie with them, scaled to the variance of one error."""
    rows, wanted = len(distance), min(_NEIGHBOURS, len(distance) - 1)
    padded = np.concatenate([np.full(wanted, -np.inf), distance, np.full(wanted, np.inf)])
    totals = np.zeros((len(columns), rows + 1))
    np.cumsum(columns, axis=1, out=totals[:, 1:])
    shocks = np.empty(columns.shape)
    for start in range(0, rows, _BLOCK):
        stop = min(start + _BLOCK, rows)
        here, radius = distance[start:stop], np.full(stop - start, np.inf)
        for shift in range(wanted + 1):
            behind, ahead = padded[start + shift : stop + shift], padded[start + shift + wanted : stop + shift + wanted]
            np.minimum(radius, np.maximum(here - behind, ahead - here), out=radius)
        # Rounding must not break a tie, or the answer would depend on the units.
        radius *= 1 + 1e-8
        low, high = np.searchsorted(distance, here - radius), np.searchsorted(distance, here + radius, "right")
        size = high - low
        sums = totals.take(high, axis=1) - totals.take(low, axis=1)
        shocks[:, start:stop] = (size * columns[:, start:stop] - sums) / np.sqrt(size * (size - 1.0))
    return shocks
