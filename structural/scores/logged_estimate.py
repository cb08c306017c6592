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
# One outlier can make a skew, and then the interval must still reach back past it.
_NEAR_SIDE = 0.65


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoggedEstimate(Estimate):
    """An `Estimate` whose interval takes the variance at each end, as Wilson's does for a proportion.

    Attributes:
        effective_rows: Each row's effective sample size.
        degrees: Each row's degrees of freedom.
        shares: How each row's variance divides among the means that it adds and subtracts.
        leans: How fast the variance of each of those rises with the row's true value.
        is_rate: Whether the rows are means of rewards of 0 or 1, whose intervals stop there.
    """

    effective_rows: np.ndarray
    degrees: np.ndarray
    shares: np.ndarray
    leans: np.ndarray
    is_rate: bool = False

    @classmethod
    def of(cls, values: Sequence[Value], clusters: np.ndarray | None = None, **fields: Any) -> Self:
        covariance, most = covariance_of(np.column_stack([value.influence for value in values]), clusters)
        effective = np.array([value.effective_rows for value in values])
        shares, leans = np.array([value.sides() for value in values]).swapaxes(0, 1)
        return cls(
            values=np.array([value.estimate for value in values]),
            covariance=covariance,
            observations=len(values[0].influence),
            degrees_of_freedom=most,
            effective_rows=effective,
            degrees=np.clip(effective - 1, 1, most),
            shares=shares,
            leans=leans,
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
        fields |= {"covariance": matrix @ self.covariance @ matrix.T}
        fields["shares"] = (shares[..., None] * self.shares).reshape(len(matrix), -1)
        fields["leans"] = (matrix[..., None] * self.leans).reshape(len(matrix), -1)
        used = np.argsort(~np.repeat(matrix != 0, self.leans.shape[1], axis=1), axis=1, kind="stable")
        used = used[:, : self.leans.shape[1] * max(1, np.count_nonzero(matrix, axis=1).max())]
        fields |= {key: np.take_along_axis(fields[key], used, axis=1) for key in ("shares", "leans")}
        degrees = np.minimum(1 / (shares**2 @ (1 / self.degrees)), self.degrees_of_freedom or np.inf)
        return LoggedEstimate(**fields, degrees=degrees, effective_rows=1 / (shares**2 @ (1 / self.effective_rows)))

    def draws(self, count: int = 4000, seed: int = 0) -> np.ndarray:
        """Draws by row whose quantiles are the ends of the intervals."""
        normal = dataclasses.replace(self, degrees_of_freedom=None)
        noise = (Estimate.draws(normal, count, seed) - self.values) / np.where(self.std_errors > 0, self.std_errors, 1)
        return np.where(noise < 0, *self._interval(np.abs(noise)))

    def _interval(self, normal_errors: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each part's own interval, joined as Newcombe (1998) joins those of two proportions."""
        student = special.stdtrit(self.degrees, special.ndtr(-normal_errors)) * self.std_errors
        plain = np.abs(student)[..., None] * np.sqrt(self.shares)
        shift = np.asarray(normal_errors)[..., None] ** 2 * self.leans / 2
        reaches = (np.maximum(np.hypot(plain, shift) + sign * shift, _NEAR_SIDE * plain) for sign in (-1, 1))
        down, up = (np.linalg.norm(reach, axis=-1) for reach in reaches)
        lower, upper = self.values - down, self.values + up
        if self.is_rate:
            return np.maximum(lower, np.minimum(self.values, 0)), np.minimum(upper, np.maximum(self.values, 1))
        return lower, upper
