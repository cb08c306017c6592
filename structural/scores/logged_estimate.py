"""Estimates from a log, whose intervals allow for few effective rows and for skewed rewards."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from structural.results.estimate import Estimate, critical_value
from structural.scores.averages import covariance_of
from structural.scores.logged import Value
from structural.storable import storable
from structural.tables.frames import position

_MOST_ERRORS, _HALVINGS = 30.0, 50


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoggedEstimate(Estimate):
    """An `Estimate` whose interval takes the variance at each end, as Wilson's does for a proportion.

    Attributes:
        effective_rows: Each row's effective sample size.
        degrees: Each row's degrees of freedom.
        leans: How fast each row's variance rises with its true value.
    """

    effective_rows: np.ndarray
    degrees: np.ndarray
    leans: np.ndarray

    @classmethod
    def of(cls, values: Sequence[Value], clusters: np.ndarray | None = None, **fields: Any) -> Self:
        covariance, most = covariance_of(np.column_stack([value.influence for value in values]), clusters)
        effective = np.array([value.effective_rows for value in values])
        return cls(
            values=np.array([value.estimate for value in values]),
            covariance=covariance,
            observations=len(values[0].influence),
            degrees_of_freedom=most,
            effective_rows=effective,
            degrees=np.clip(effective - 1, 1, most),
            leans=np.array([value.lean for value in values]),
            **fields,
        )

    @property
    def effective_sample_size(self) -> float:
        """Of the headline row: the squared sum of its weights over the sum of their squares."""
        return float(self.effective_rows[self.main])

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per estimate: `estimate`, `std_error`, `lower`, `upper`, `p_value` and `ess`, its effective rows."""
        return super().summary(level).assign(ess=self.effective_rows)

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        return self._interval(critical_value(level))

    @property
    def p_values(self) -> np.ndarray:
        """One less the level at which a row's interval reaches zero."""
        low, high = np.zeros(len(self.names)), np.full(len(self.names), _MOST_ERRORS)
        for _ in range(_HALVINGS):
            lower, upper = self._interval(middle := (low + high) / 2)
            outside = (lower > 0) | (upper < 0)
            low, high = np.where(outside, middle, low), np.where(outside, high, middle)
        return 2 * special.ndtr(-low)

    def contrast(self, weights: Mapping[Any, float], name: str = "contrast") -> "LoggedEstimate":
        """A weighted sum of rows, such as `{"b": 1, "a": -1}`."""
        super().contrast(weights, name)
        vector = np.zeros(len(self.names))
        np.add.at(vector, [position(label, self.names, "row", "contrast") for label in weights], list(weights.values()))
        return self.combined(vector[None], [name])

    def combined(self, matrix: np.ndarray, names: Sequence[Any]) -> "LoggedEstimate":
        """`matrix @ values`, with Satterthwaite's degrees of freedom."""
        parts = matrix**2 * self.std_errors**2 + 1e-300
        shares = parts / parts.sum(axis=1, keepdims=True)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Estimate)}
        fields |= {"names": tuple(names), "values": matrix @ self.values, "main": 0, "scores": None}
        fields |= {"covariance": matrix @ self.covariance @ matrix.T, "leans": (shares * matrix) @ self.leans}
        degrees = np.minimum(1 / (shares**2 @ (1 / self.degrees)), self.degrees_of_freedom or np.inf)
        return LoggedEstimate(**fields, degrees=degrees, effective_rows=1 / (shares**2 @ (1 / self.effective_rows)))

    def draws(self, count: int = 4000, seed: int = 0) -> np.ndarray:
        """Draws by row whose quantiles are the ends of the intervals."""
        normal = dataclasses.replace(self, degrees_of_freedom=None)
        noise = (Estimate.draws(normal, count, seed) - self.values) / np.where(self.std_errors > 0, self.std_errors, 1)
        return np.where(noise < 0, *self._interval(np.abs(noise)))

    def _interval(self, normal_errors: Any) -> tuple[np.ndarray, np.ndarray]:
        student = special.stdtrit(self.degrees, special.ndtr(-normal_errors))
        shift = normal_errors**2 * self.leans / 2
        reach = np.hypot(student * self.std_errors, shift)
        return self.values + shift - reach, self.values + shift + reach
