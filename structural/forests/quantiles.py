"""Quantiles of the outcome under the forest's weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, warn
from structural.forests.fits import ForestFit, Points
from structural.forests.neighbours import Neighbourhood
from structural.results.estimate import critical_value
from structural.storable import storable


def checked_quantiles(quantiles: Any) -> tuple[float, ...]:
    levels = np.atleast_1d(quantiles)
    if levels.dtype.kind != "f" or levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise DataError(f"quantiles= takes numbers between 0 and 1, such as [0.1, 0.5, 0.9], not {quantiles!r}.")
    return tuple(np.unique(levels).tolist())


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantileFit(ForestFit):
    """A fitted `QuantileForest`. `fit.predict(new)["estimate"]` has a column for each of `quantiles`."""

    kind: ClassVar[str] = "Quantile"
    quantiles: tuple[float, ...]

    @property
    def outputs(self) -> Sequence[Any]:
        return self.quantiles

    def predict(
        self, new: Any = None, level: float = 0.95, *, quantiles: Any = None, progress: bool = True
    ) -> pd.DataFrame:
        """A row for each of `new`: `estimate`, `std_error`, `lower` and `upper`. Without `new`, out of bag.

        With several quantiles, each of the four has a column for each. The intervals are for the quantile itself.
        `quantiles` may differ from those that the trees were grown for.
        """
        fit = self if quantiles is None else self._at(checked_quantiles(quantiles))
        return fit._table(self._points(new), level, progress)

    def _at(self, quantiles: tuple[float, ...]) -> "QuantileFit":
        return replace(self, quantiles=quantiles).knowing(_grove=self._grove, _neighbours=self._neighbours)

    def _estimates(self, points: Points, level: float, description: str | None) -> tuple[np.ndarray, ...]:
        """Woodruff's (1952) interval: that of the distribution function at the quantile, mapped back to outcomes."""
        levels, reach = np.array(self.quantiles), np.array([critical_value(level), critical_value(0.95)])

        beyond = np.zeros((len(points.index), len(levels)), bool)

        def solver(position: int, around: Neighbourhood) -> np.ndarray:
            beyond[position] = np.minimum(levels, 1 - levels) < around.weights @ around.weights
            outcomes = self.sample.outcome[around.rows]
            order = np.argsort(outcomes)
            cumulative = np.cumsum(around.weights[order])

            def quantile(shares: np.ndarray) -> np.ndarray:
                return outcomes[order[np.minimum(np.searchsorted(cumulative, shares - 1e-12), len(order) - 1)]]

            estimate = quantile(levels)
            # Counting ties as half keeps the error positive when the quantile is the largest of a discrete outcome.
            signs = np.sign(estimate[:, None] - outcomes)
            error = around.std_error((signs - (signs @ around.weights)[:, None]).T / 2)
            lower, upper = quantile(levels - reach[:, None] * error), quantile(levels + reach[:, None] * error)
            return np.stack([estimate, (upper[1] - lower[1]) / (2 * reach[1]), lower[0], upper[0]])

        answers = self._neighbours.solve(points.query, solver, (4, len(levels)), description)
        if beyond.any():
            warn(
                f"For {beyond.any(axis=1).sum():,} rows, less than one effective neighbour lies beyond the quantiles "
                f"{listing(levels[beyond.any(axis=0)])}, so the estimates are too central and the intervals too short. "
                "Raise min_leaf=, bring more rows, or ask for less extreme quantiles."
            )
        return tuple(answers.transpose(1, 0, 2))
