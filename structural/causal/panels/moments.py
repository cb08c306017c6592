"""Shortcuts for large cohorts: an orthogonal change of basis turns the units into a few rows, and leaves every variance
and covariance as it was.

In a balanced panel with no covariates or clusters, each unit's influence on any effect is linear in its outcomes, so a
cohort needs as many rows as there are periods. In any other, the influences are computed first and then rotated.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from structural.causal.panels.adoption import Adoption
from structural.causal.panels.tallies import ENOUGH, Tally
from structural.numerics.linear import root
from structural.numerics.satterthwaite import effective_count

Compared = tuple[Tally, tuple[int, int]] | None

_MOST_CELLS = 100
# An average of cells can have a smaller effective count than any of them, so each needs a wide margin.
_AMPLE = 10 * ENOUGH


def rotated(cells: Iterable[Compared], count: int) -> list[Compared] | None:
    """The cells' tallies in two rows for each cell. None if they are too many, or any needs its clusters one by one."""
    if count > _MOST_CELLS:
        return None
    columns: list[np.ndarray] = []
    found: list[Compared] = []
    places, weights_at, nothing = [], 0, np.zeros(0)
    for compared in cells:
        if compared is not None:
            tally, counts = compared
            if min(sizes := tally.sizes) < _AMPLE:
                return None
            if not columns or not np.array_equal(columns[weights_at], tally.treated):
                weights_at = len(columns)
                columns.append(tally.treated)
            places.append((len(columns), weights_at))
            columns.append(tally.own + tally.other)
            compared = (
                Tally(tally.mass, tally.value, tally.inflation, nothing, nothing, nothing, nothing, sizes),
                counts,
            )
        found.append(compared)
    if columns:
        rows = root(_gram(columns))
        for (tally, _), (influence, weights) in zip(filter(None, found), places, strict=True):
            tally.own, tally.treated = rows[influence], rows[weights]
            tally.other = tally.matched = np.zeros(len(rows))
    return found


def _gram(columns: list[np.ndarray]) -> np.ndarray:
    """A few thousand clusters at a time, which spares a second copy of them all."""
    starts = range(0, len(columns[0]), 4096)
    blocks = (np.array([column[start : start + 4096] for column in columns]) for start in starts)
    return sum(block @ block.T for block in blocks)


@dataclass(frozen=True, eq=False)
class Moments:
    """By cohort, the never treated included.

    Attributes:
        powers: The sums of the weights to the powers 0, 1, 2 and 4.
        rotated: In the new basis: the weights, then each later period's weighted deviations from its mean.
    """

    cohorts: np.ndarray
    powers: Float[np.ndarray, "cohort 4"]
    means: Float[np.ndarray, "cohort period"]
    rotated: Float[np.ndarray, "column cohort row"]

    @classmethod
    def of(cls, data: Adoption) -> "Moments | None":
        if data.feature_names or data.clusters is not None or not data.present.all():
            return None
        edges = np.flatnonzero(np.diff(data.first, prepend=-1, append=-1))
        groups = [slice(start, stop) for start, stop in pairwise(edges)]
        if min(effective_count(data.weights[group]) for group in groups) < max(ENOUGH, data.never):
            return None
        powers, means, roots = [], [], []
        for group in groups:
            weights = data.weights[group]
            # Levels cancel in every comparison, and would cost precision.
            columns = data.outcome[:, group] - data.outcome[0, group]
            means.append(columns @ weights / weights.sum())
            columns -= means[-1][:, None]
            columns[0] = 1.0
            columns *= weights
            roots.append(root(columns @ columns.T))
            powers.append([len(weights), weights.sum(), weights @ weights, weights**2 @ weights**2])
        return cls(data.first[edges[:-1]], np.array(powers), np.array(means), np.stack(roots, axis=1))

    def compare(self, cohort: int, period: int, base: int, first_control: int) -> tuple[Tally, tuple[int, int]] | None:
        """The cell's tally and its counts of treated and control units; None if it has no controls."""
        treated = self.cohorts == cohort
        if not (controls := (self.cohorts >= first_control) & ~treated).any():
            return None
        counts, masses, squares, fourths = (np.array([treated, controls]) @ self.powers).T
        changes = self.means[:, period] - self.means[:, base]
        gain, trend = changes[treated][0], (self.powers[:, 1] * changes) @ controls / masses[1]
        weights = self.rotated[0]
        deviations = self.rotated[period] * (period > 0) - self.rotated[base] * (base > 0)
        own, matched = treated[:, None], controls[:, None] * masses[0] / masses[1]
        other = matched * ((trend - changes)[:, None] * weights - deviations)
        parts = (part.ravel() for part in (own * deviations, own * weights, other, matched * weights))
        tally = Tally(masses[0], gain - trend, 1.0, *parts)
        tally.known_sizes = tuple(squares**2 / fourths)
        return tally, (int(counts[0]), int(counts[1]))
