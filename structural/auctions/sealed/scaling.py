"""Putting bids from different auctions on one scale (Haile, Hong and Shum 2003).

If values are `shift + scale * v` for a `v` whose distribution does not depend on the item, equilibrium bids are
`shift + scale * b` alike. So the covariates' effect can be estimated from the bids alone.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from structural.errors import DataError, listing
from structural.numerics.linear import dependent_columns


@dataclass(frozen=True)
class Effect:
    """`index[auction]` is the covariates' estimated effect, and `error` the size of its sampling error."""

    index: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray
    error: float


class Regression:
    """Least squares of bids on their auctions' covariates, with an intercept for each cell.

    Covariates are constant within an auction, so nothing has a row per bid and a column per covariate.
    """

    def __init__(self, design: np.ndarray, auction: np.ndarray, cell: np.ndarray) -> None:
        self._auction, self._cell = auction, cell
        self._design = design - design.mean(axis=0)
        self._bids = sparse.csr_array((np.ones(cell.size), (auction, cell)), (len(design), cell.max() + 1))
        self._sizes = np.maximum(np.bincount(cell), 1)
        self._means = self._bids.T @ self._design / self._sizes[:, None]
        weighted = self._design * np.sqrt(self._bids.sum(axis=1))[:, None]
        total = weighted.T @ weighted
        self._gram = total - (self._means.T * self._sizes) @ self._means
        # What is left of a term that the cells explain is rounding error, which scaling must not blow up.
        varies = np.diag(self._gram) > 1e-10 * np.diag(total) + 1e-20 * cell.size * design[0] ** 2
        self._gram *= np.outer(varies, varies)
        spread = np.sqrt(np.where(varies, np.diag(self._gram), 1.0))
        scales = np.outer(spread, spread)
        self._inverse = np.linalg.pinv(self._gram / scales, rcond=1e-11, hermitian=True) / scales

    def require_identified(self, names: tuple[str, ...]) -> None:
        """Columns past those named may be redundant."""
        if names and (flat := dependent_columns(self._gram[: len(names), : len(names)])).size:
            raise DataError(
                f"The covariates {listing([names[term] for term in flat], 10)} are constant, or repeat what the other "
                "covariates and the number of bidders say. Remove one of them."
            )

    def fit(self, outcome: np.ndarray) -> Effect:
        coefficients = self._step(outcome)
        return self._effect(coefficients, outcome - (self._design @ coefficients)[self._auction])

    def fit_scale(self, outcome: np.ndarray, floor: np.ndarray) -> Effect:
        """The effect on the log scale of an `outcome` that piles up at zero, where its own log is mostly noise."""
        coefficients = self._step(np.log(outcome + floor))
        for _ in range(50):
            ratio = outcome * np.exp(-self._design @ coefficients)[self._auction]
            ratio /= np.quantile(ratio, 0.75)
            score = np.log1p(ratio) / np.mean(ratio / (1 + ratio))
            coefficients = coefficients + (step := self._step(score))
            if step @ self._gram @ step < 1e-10 * outcome.size:
                break
        return self._effect(coefficients, score)

    def error(self, covariance: np.ndarray) -> float:
        """The typical error of an index with these uncertain coefficients, within the cells."""
        return float(np.sqrt(max(np.sum(covariance * self._gram), 0.0) / self._cell.size))

    def _centred(self, outcome: np.ndarray) -> np.ndarray:
        return outcome - (np.bincount(self._cell, outcome) / self._sizes)[self._cell]

    def _step(self, outcome: np.ndarray) -> np.ndarray:
        return self._inverse @ (np.bincount(self._auction, self._centred(outcome), len(self._design)) @ self._design)

    def _effect(self, coefficients: np.ndarray, residual: np.ndarray) -> Effect:
        sums = sparse.csr_array((self._centred(residual), (self._auction, self._cell)), self._bids.shape)
        scores = self._design * sums.sum(axis=1)[:, None] - sums @ self._means
        covariance = self._inverse @ (scores.T @ scores) @ self._inverse
        return Effect(self._design @ coefficients, coefficients, covariance, self.error(covariance))
