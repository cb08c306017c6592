"""2SLS for a curve that is linear in given functions of the covariates, times those of the treatment."""

from dataclasses import dataclass

import numpy as np

from structural import scores
from structural.errors import DataError
from structural.numerics.linear import root
from structural.numerics.regression import regress
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False)
class Series:
    """Term `t` is covariate function `pairs[t, 0]` times treatment function `pairs[t, 1]`.

    `coefficients[0]` are the estimates, and the other rows a root of their covariance.
    """

    pairs: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def fit(
        cls,
        outcome: np.ndarray,
        pairs: np.ndarray,
        terms: np.ndarray,
        expected: np.ndarray,
        clusters: np.ndarray | None,
    ) -> "Series":
        """`expected` is what the instruments predict of each of `terms`. The covariance is the IV sandwich."""
        kept = regress(terms, terms[:, :0]).kept
        terms, expected = terms[:, kept], expected[:, kept]
        first = regress(expected, expected[:, :0], np.linalg.norm(terms, axis=0))
        if not first.kept.all():
            raise DataError(
                f"The instruments do not identify {np.sum(~first.kept)} of the curve's {kept.sum()} terms: they take "
                "too few values, or do not vary for some covariates. Fit a simpler curve."
            )
        orthonormal = expected @ np.linalg.inv(first.triangle)
        pull = orthonormal @ np.linalg.inv(orthonormal.T @ terms).T
        estimates = outcome @ pull
        influence = pull * (outcome - terms @ estimates)[:, None] * np.sqrt(len(terms) / (len(terms) - len(estimates)))
        return cls(pairs[kept], np.vstack([estimates, root(scores.covariance_of(influence, clusters)[0]).T]))

    def __call__(self, functions: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients of `count` treatment functions given the covariates' `functions`, and their deviations."""
        table = np.zeros((len(self.coefficients), functions.shape[1], count))
        table[:, self.pairs[:, 0], self.pairs[:, 1]] = self.coefficients
        values = functions @ table
        return values[0], values[1:]


def products(functions: np.ndarray, basis: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return functions[:, pairs[:, 0]] * basis[:, pairs[:, 1]]
