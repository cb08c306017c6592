"""Estimates whose rows each rest on their own number of observations or clusters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from structural.results.estimate import Estimate
from structural.results.intervals import tails
from structural.storable import storable
from structural.tables.frames import position


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RowwiseEstimate(Estimate):
    """An `Estimate` whose intervals are Student's t, with degrees of freedom that differ by row.

    Attributes:
        degrees: Each row's effective degrees of freedom; infinite for a normal interval.
        stretch: The factor that undoes the downward bias of each standard error in small samples.
    """

    degrees: np.ndarray
    stretch: np.ndarray

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        reach = special.stdtrit(self.degrees, tails(level)[1]) * self.stretch * self.std_errors
        return self.values - reach, self.values + reach

    @property
    def p_values(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = np.where(self.values == 0, 0.0, self.values / (self.stretch * self.std_errors))
        return 2 * special.stdtr(self.degrees, -np.abs(statistics))

    def contrast(self, weights: Mapping[Any, float], name: str = "contrast") -> Estimate:
        """A weighted sum of rows, such as `{"b": 1, "a": -1}`, with the degrees of freedom of the weakest."""
        named = tuple(weights) if isinstance(weights, Mapping) else ()
        return Estimate.contrast(self._as_weakest(named, "contrast"), weights, name)

    def joint_p_value(self, *names: Any) -> float:
        """The Wald test that all the named rows are zero, with the degrees of freedom of the weakest."""
        return Estimate.joint_p_value(self._as_weakest(names, "joint_p_value"), *names)

    def draws(self, count: int = 4000, seed: int = 0) -> np.ndarray:
        """Draws whose rows have the covariance's correlations, and each its own Student's t."""
        spread = np.where(self.std_errors > 0, self.std_errors, 1.0)
        normal = (super().draws(count, seed) - self.values) / spread
        return self.values + special.stdtrit(self.degrees, special.ndtr(normal)) * self.stretch * self.std_errors

    def _as_weakest(self, names: tuple[Any, ...], asker: str) -> Estimate:
        degrees = self.degrees[[position(name, self.names, "row", asker) for name in names] or slice(None)].min()
        covariance = self.covariance * np.outer(self.stretch, self.stretch)
        return replace(self, covariance=covariance, degrees_of_freedom=None if np.isinf(degrees) else float(degrees))
