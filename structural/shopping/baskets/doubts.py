"""What the fit cannot rule out about the pairs that have no term of their own.

The factors give most such pairs an interaction near zero, and are sure of it whether or not the data could have shown
one. So in half the draws a pair keeps the fit's value, and in the other half it takes one from its own count of shared
trips. The median stays at the fit, and the interval reaches as far as that count allows.

An interaction `x` multiplies a pair's shared trips by `lift(x)`, the mean of `exp(x / count)` over the number of items
in the basket when the later of the two enters. The count gives that multiplier a gamma posterior.

An item may also draw all the others a little, which no one pair shows but which adds up in the basket's profit. That
is judged from the size of its baskets, and is one doubt for all its pairs.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from structural.shopping.baskets.economics import Links
from structural.shopping.baskets.pairs import Chance

# With only half the draws spread out, this much more variance puts the 95% interval where the count's own would be.
_TEMPER = (1.96 / 1.645) ** 2
# The prior's worth in shared trips. Its mean is one, so that many rare pairs add up to no effect.
_PRIOR_TRIPS = 0.5
# Interactions are searched for over the 95% range of a pair's default prior.
_GRID = np.linspace(-4, 4, 161)
_MAX_CELLS, _TYPICAL = 2**21, 256


@dataclass(frozen=True, eq=False)
class Doubts:
    """About the pairs of each of `rows` with each of `columns`. `links` are at the centre of the fit.

    `shape` is that of the lengths of trips, and only `spillovers` needs it.
    """

    chance: Chance
    links: Links
    rows: np.ndarray
    columns: np.ndarray
    shape: float = 1.0

    @classmethod
    def about(cls, chance: Chance, links: Links, focus: np.ndarray, shape: float) -> "Doubts":
        """The items in `focus` with every item. Of very many, the best sellers bring nearly all the doubt."""
        rows = np.flatnonzero(focus)
        best = np.argsort(-chance.baskets.sales[rows], kind="stable")[: max(_MAX_CELLS // len(focus), 1)]
        return cls(chance, links, rows[best], np.arange(len(focus)), shape)

    def interactions(self, fitted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A draw by `[row, column]`, given one from the fit."""
        doubted, multiplier = self._draw(rng)
        found = np.where(doubted, np.interp(multiplier, self._lifts, _GRID), fitted)
        return np.triu(found) + np.triu(found, 1).T if np.array_equal(self.rows, self.columns) else found

    def spillovers(self, rng: np.random.Generator) -> np.ndarray:
        """A draw by `[row, column]` of the purchases of the column's item that one more of the row's would bring,
        beyond those that the fit gives it. The row's item comes first on half the trips that they share.
        """
        doubted, multiplier = self._draw(rng)
        gap, error = self._row_gaps
        # Half the draws keep the fit's value. The rest spread towards the evidence, so that the median is stable.
        shared = np.maximum(rng.uniform(-1, 1, len(gap)), 0) * gap / 0.95 + error * rng.standard_normal(len(gap))
        return self._stakes * (doubted * (multiplier - self._pair_centres) + shared[:, None].astype(np.float32))

    def _draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        together, expected, dispersion = self._counts
        shape, rate = (_PRIOR_TRIPS + part / (_TEMPER * dispersion) for part in (together, expected))
        # A count that varies less than Poisson's responds less, in the same proportion.
        multiplier = 1 + (rng.standard_gamma(shape, dtype=np.float32) / rate - 1) / dispersion
        return self._open & (rng.random(shape.shape, np.float32) < 0.5), multiplier

    @cached_property
    def _counts(self) -> tuple[np.ndarray, ...]:
        counts = (part[:, self.columns].astype(np.float32) for part in self.chance.counts(self.rows))
        return *counts, self.chance.informative(self.rows[:, None], self.columns)

    @cached_property
    def _open(self) -> np.ndarray:
        settled = np.column_stack([self.rows, self.links.partners[self.rows]])
        return (settled[..., None] != self.columns).all(axis=1)

    @cached_property
    def _lifts(self) -> np.ndarray:
        longer = np.cumsum(np.bincount(self.chance.baskets.size, minlength=3)[::-1])[::-1][2:]
        count = np.arange(1, len(longer) + 1)
        return np.average(np.exp(_GRID[:, None] / count), axis=1, weights=count * longer + 1e-9)

    @cached_property
    def _stakes(self) -> np.ndarray:
        return self._open * self._counts[1] / (2 * np.maximum(self.chance.baskets.sales[self.rows, None], 1))

    @cached_property
    def _fitted(self) -> np.ndarray:
        return np.interp(self.links.between(self.rows, self.columns), _GRID, self._lifts)

    @cached_property
    def _pair_centres(self) -> np.ndarray:
        """The fit's multipliers, scaled so that a row's doubts about single pairs add up to nothing on average."""
        together, expected, informative = self._counts
        means = 1 + (together - expected) / (expected + _PRIOR_TRIPS * _TEMPER * informative) / informative
        return self._fitted * (self._row_means(means) / self._row_means(self._fitted))[:, None]

    @cached_property
    def _row_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The multiplier that the size of a row's baskets suggests, less the fit's, and its error."""
        ratio, error = (part[self.rows] for part in self.chance.company(self.shape))
        common = np.argsort(-self.chance.baskets.sales, kind="stable")[:_TYPICAL]
        typical = np.median(np.interp(self.links.between(common, common), _GRID, self._lifts).mean(axis=1))
        return ratio - self._row_means(self._fitted) / typical, np.minimum(error, 1)

    def _row_means(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=1, weights=self._stakes + 1e-30)


def spilled(before: np.ndarray, after: np.ndarray, doubts: Doubts | None, rng: np.random.Generator) -> np.ndarray:
    """The purchases `after[..., item]` a change, with a draw of the spillovers that the fit may have missed."""
    if doubts is None:
        return after
    return after + (after > 0) * ((after - before)[..., doubts.rows] @ doubts.spillovers(rng))
