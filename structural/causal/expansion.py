"""Covariates with linear splines and pairwise products of those most related to a target."""

import itertools

import numpy as np

_BENT, _CROSSED, _KNOTS = 20, 10, (0.2, 0.4, 0.6, 0.8)


class Expansion:
    """What does not depend on the target is done once. Each column is kept as one contiguous row."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._columns = np.ascontiguousarray(matrix.T)
        # Trimmed, so that a product of two outliers does not become a wild prediction.
        trimmed = np.clip(self._columns, *np.quantile(self._columns, (0.002, 0.998), axis=1, keepdims=True))
        trimmed -= trimmed.mean(axis=1, keepdims=True)
        trimmed /= np.where((spread := trimmed.std(axis=1, keepdims=True)) > 0, spread, np.inf)
        self._trimmed, self._squares = trimmed, trimmed**2
        self._square_spreads = np.maximum(self._squares.std(axis=1), 1.0)
        self._known_knots: dict[int, np.ndarray] = {}

    def for_target(self, target: np.ndarray, learned: np.ndarray, last: list[np.ndarray]) -> np.ndarray:
        """Rows by columns: the covariates, the terms that the `learned` rows choose, and the `last` columns."""
        trimmed, centred = self._trimmed, np.where(learned, target - target[learned].mean(), 0.0)
        related = np.maximum(np.abs(trimmed @ centred), np.abs(self._squares @ centred) / self._square_spreads)
        ranked = np.argsort(-related, kind="stable").tolist()
        pairs = list(itertools.combinations(ranked[:_CROSSED], 2))
        bent = {place: knots for place in ranked[:_BENT] if (knots := self._knots(place)).size}
        first, added = len(trimmed), len(pairs) + sum(1 + knots.size for knots in bent.values())
        columns = np.empty((first + added + len(last), len(target)))
        columns[:first], free = self._columns, iter(columns[first:])
        for a, b in pairs:
            np.multiply(trimmed[a], trimmed[b], out=next(free))
        for place, knots in bent.items():
            next(free)[:] = self._squares[place]
            for knot in knots:
                np.maximum(trimmed[place] - knot if knot > 0 else knot - trimmed[place], 0, out=next(free))
        for column in last:
            next(free)[:] = column
        return columns.T

    def _knots(self, place: int) -> np.ndarray:
        """A column of two values has none."""
        if place not in self._known_knots:
            column = self._trimmed[place]
            bends = ((column > column.min()) & (column < column.max())).any()
            self._known_knots[place] = np.unique(np.quantile(column, _KNOTS)) if bends else np.zeros(0)
        return self._known_knots[place]
