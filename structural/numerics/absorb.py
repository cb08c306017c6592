"""Residuals of a regression on sets of dummies, without building the dummies."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from structural.errors import ConvergenceError

Columns = Float[np.ndarray, "row column"]

_TOLERANCE = 1e-13
_MAX_ITERATIONS = 20_000


class Absorber:
    """Removes fixed effects from any columns, by weighted least squares.

    The effect with the most levels is removed exactly. The others solve the normal equations that remain, by conjugate
    gradients on tables of cell counts, so an iteration costs the number of distinct pairs of levels and not of rows.

    Args:
        effects: For each effect, every row's level, counted from 0. With none, nothing is removed.
        weights: Of the rows; positive.
    """

    def __init__(self, effects: Sequence[Int[np.ndarray, " row"]], weights: np.ndarray | None = None) -> None:
        self._effects = sorted((np.asarray(codes) for codes in effects), key=np.max, reverse=True)
        self._weights = weights
        self._first = dummies(self._effects[:1], weights) if self._effects else None
        self._others = dummies(self._effects[1:], weights) if self._effects[1:] else None
        if self._first is not None:
            self._shrink = _reciprocal(self._first.sum(axis=0))[:, None]
        if self._others is not None:
            self._plain = dummies(self._effects[1:])
            self._cross = (self._first.T @ self._plain).tocsr()  # type: ignore[union-attr]
            self._gram = (self._others.T @ self._plain).tocsr()

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The residuals of a vector or of each column of a matrix."""
        values = np.asarray(values, float)
        if self._first is None or not values.size:
            return values
        columns = self._demeaned(values.reshape(len(values), -1))
        if self._others is not None:
            columns = self._demeaned(columns - self._plain @ self._other_effects(columns))
        return columns.reshape(values.shape)

    def _demeaned(self, columns: Columns) -> Columns:
        means = self._shrink * (self._first.T @ columns)  # type: ignore[union-attr]
        return columns - means[self._effects[0]]

    def _other_effects(self, columns: Columns) -> np.ndarray:
        """All columns iterate together; one that has converged stops moving."""
        scale = _reciprocal(self._gram.diagonal())[:, None]
        gap = self._others.T @ columns  # type: ignore[union-attr]
        squares = (columns**2).sum(axis=0) if self._weights is None else self._weights @ columns**2
        solution, direction = np.zeros_like(gap), scale * gap
        size = (gap * direction).sum(axis=0)
        for _ in range(_MAX_ITERATIONS):
            if not (moving := size > _TOLERANCE**2 * squares).any():
                return solution
            image = self._gram @ direction - self._cross.T @ (self._shrink * (self._cross @ direction))
            length = moving * size * _reciprocal((direction * image).sum(axis=0))
            solution += length * direction
            gap -= length * image
            previous, size = size, (scale * gap**2).sum(axis=0) * (length > 0)
            direction = scale * gap + size * _reciprocal(previous) * direction
        raise ConvergenceError(
            "The fixed effects could not be absorbed, because their levels are very weakly connected. "
            "Absorb fewer effects, or coarser ones."
        )


def dummies(effects: Sequence[np.ndarray], weights: np.ndarray | None = None) -> sparse.csr_array:
    """The effects' dummies side by side, with each row multiplied by its weight."""
    rows, ends = len(effects[0]), np.cumsum([0, *(int(codes.max()) + 1 for codes in effects)])
    places = np.column_stack([codes + begin for codes, begin in zip(effects, ends, strict=False)]).ravel()
    entries = np.ones(places.size) if weights is None else np.repeat(weights, len(effects))
    return sparse.csr_array((entries, places, np.arange(rows + 1) * len(effects)), shape=(rows, ends[-1]))


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.divide(1.0, values, out=np.zeros(values.shape), where=values > 0)
