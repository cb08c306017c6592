"""Local linear prediction (Friedberg, Tibshirani, Athey and Wager, 2020).

A forest averages over a neighbourhood, which biases it wherever the signal slopes and the neighbours lie to one side.
A ridge regression on the distance from the point, under the forest's weights, takes that slope out.
"""

from dataclasses import dataclass

import numpy as np

from structural.forests.grove import Query
from structural.forests.neighbours import Neighbourhood, Neighbours
from structural.forests.regression import LocalRegression

_PENALTIES = np.array([0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0])
_TUNING_ROWS = 1000


@dataclass(frozen=True, eq=False)
class LocalLinear:
    """`features` are the training values of the covariates that get a slope. A missing one counts as no distance."""

    neighbours: Neighbours
    regression: LocalRegression
    features: np.ndarray

    def predict(self, query: Query, points: np.ndarray, penalty: float, description: str | None) -> np.ndarray:
        """Rows, by estimate and standard error, by outputs."""
        features, points, base = self._scaled(self.features), self._scaled(points), self._base
        effects = self.regression.effects

        def solver(position: int, around: Neighbourhood) -> np.ndarray:
            design, outcome, inverse, fitted = self._ridge(
                around, base, features, points[position], np.array([penalty])
            )
            wanted = slice(int(effects > 0), 1 + effects)
            influence = design @ inverse[0][:, wanted] * (outcome - design @ fitted[0])[:, None]
            return np.stack([fitted[0, wanted], around.std_error(influence - around.weights @ influence)])

        return self.neighbours.solve(query, solver, (2, self.regression.outputs), description)

    def best_penalty(self, description: str | None) -> float:
        """The penalty with the least out-of-bag squared error (for effects, R-loss) on up to 1,000 rows."""
        rows = self.neighbours.grove.rows
        chosen = rows.order[: rows.weighted][:: -(-rows.weighted // _TUNING_ROWS)]
        features, base = self._scaled(self.features), self._base

        def errors(position: int, around: Neighbourhood) -> np.ndarray:
            row = chosen[position]
            fitted = self._ridge(around, base, features, features[row], _PENALTIES)[3]
            wanted = slice(int(self.regression.treated), base.shape[1])
            return (
                self.regression.weights[row]
                * (self.regression.outcomes[row] - fitted[:, wanted] @ base[row, wanted]) ** 2
            )

        losses = self.neighbours.solve(Query.out_of_bag(rows, chosen), errors, _PENALTIES.shape, description)
        return float(_PENALTIES[np.nansum(losses, axis=0).argmin()])

    @property
    def _base(self) -> np.ndarray:
        return np.c_[np.ones(len(self.features)), self.regression.treatments]

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        spread = np.ma.masked_invalid(self.features).std(axis=0).filled(0)
        return np.ascontiguousarray(values / np.where(spread > 0, spread, np.inf))

    def _ridge(
        self, around: Neighbourhood, base: np.ndarray, features: np.ndarray, point: np.ndarray, penalties: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The design `(1, W) x (1, X - x)` and the outcome; then, by penalty, the inverse and the coefficients."""
        distance, base = features.take(around.rows, axis=0).T.copy(), base.take(around.rows, axis=0)
        distance -= point[:, None]
        distance[np.isnan(distance)] = 0
        # With a row for each term, every product runs along the neighbours.
        design = np.vstack([base.T, distance, *(column * distance for column in base.T[1:].copy())]).T
        outcome = self.regression.outcomes[:, 0][around.rows]
        weighted = design.T * around.weights
        gram = weighted @ design
        # Each slope is penalised in the units of the column that it multiplies, which is not penalised itself.
        own = np.diag(gram)[: base.shape[1]]
        shrunk = np.diag(np.r_[np.zeros(len(own)), np.repeat(own, len(point))])
        inverse = np.linalg.inv(gram + penalties[:, None, None] * shrunk + 1e-12 * np.diag(np.diag(gram) + 1e-300))
        return design, outcome, inverse, inverse @ (weighted @ outcome)
