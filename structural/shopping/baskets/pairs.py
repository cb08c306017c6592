"""The pairs of items that get an interaction of their own, beside the factors'.

Most items have a few partners at most. A few factors cannot hold hundreds of such pairs, and their normal priors would
pull each towards zero. So pairs are screened by whether a user's two items share a trip more or less often than chance,
given how often that user buys each. Liking both items does not pass this test.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, xlogy

from structural.shopping.baskets.data import Baskets
from structural.storable import storable

_FALSE_DISCOVERIES, _MAX_PARTNERS, _SCREENED = 0.05, 4, 4096
_SCALINGS, _STANDS_OUT, _PRIOR_PAIRS, _LEAST_ROOM = 12, 12.0, 50.0, 0.6
# The part of all pairs of purchases that the small baskets hold.
_SMALL = 0.1


@storable
@dataclass(frozen=True, eq=False)
class Pairs:
    """By `[item, place]`: the item's `partners`, and the number of each `pair`. An empty place has -1 in both."""

    partners: np.ndarray
    pair: np.ndarray

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray, items: int) -> "Pairs":
        """In the order given, for as long as both items have room."""
        partners, pair = np.full((2, items, _MAX_PARTNERS), -1, np.int32)
        filled, count = np.zeros(items, int), 0
        for both in np.column_stack([first, second]):
            if filled[both].max() < _MAX_PARTNERS:
                partners[both, filled[both]], pair[both, filled[both]] = both[::-1], count
                filled[both] += 1
                count += 1
        return cls(partners[:, : filled.max()], pair[:, : filled.max()])

    @property
    def count(self) -> int:
        return int(self.pair.max(initial=-1)) + 1


def same_trip_chances(baskets: Baskets, largest: float = np.inf) -> np.ndarray:
    """For each user, the part of their pairs of purchases that are on one trip, of no more than `largest` items."""
    sizes, size = np.bincount(baskets.user, baskets.size), baskets.size * (baskets.size <= largest)
    return np.bincount(baskets.user, size * (size - 1.0)) / np.maximum(sizes**2 - sizes, 1)


def screened(baskets: Baskets) -> Pairs:
    """The strongest first, at a false discovery rate of 5% (Benjamini and Hochberg), among the best sellers.

    A large basket dilutes an interaction. So each pair has two tests: one of all its trips, and one in which the few
    small baskets count as much as all the rest.
    """
    chance, pairs_up_to = Chance(baskets), np.cumsum(np.bincount(baskets.size, baskets.size * (baskets.size - 1.0)))
    items, (first, second) = chance.screened, np.triu_indices(len(chance.screened), 1)
    every, small = (
        [part[first, second] for part in own.among_screened[:2]]
        for own in (chance, Chance(baskets, np.searchsorted(pairs_up_to, _SMALL * pairs_up_to[-1])))
    )
    large = (every[0] - small[0], np.maximum(every[1] - small[1], every[1] / 4))
    roots = sum(
        np.sign(seen - guess) * np.sqrt(np.maximum(_deviance(seen, guess), 0)) for seen, guess in (small, large)
    )
    deviance = np.maximum(_deviance(*every), roots**2 / 2) / chance.dispersion(items[first], items[second])
    order = np.flatnonzero(deviance > 3.84)
    order = order[np.argsort(-deviance[order], kind="stable")]
    # Two tests, each of two sides.
    chances = 4 * ndtr(-np.sqrt(deviance[order].astype(float)))
    passing = np.flatnonzero(chances <= _FALSE_DISCOVERIES * np.arange(1, len(order) + 1) / len(first))
    order = order[: passing.max(initial=-1) + 1]
    return Pairs.of(items[first[order]], items[second[order]], len(baskets.sales))


@dataclass(frozen=True, eq=False)
class Chance:
    """How many trips two items would share by chance, given who buys them, when, and in baskets of what size.

    Only baskets of up to `largest` items count.
    """

    baskets: Baskets
    largest: Any = np.inf

    @cached_property
    def screened(self) -> np.ndarray:
        return np.sort(np.argsort(-self.baskets.sales, kind="stable")[:_SCREENED])

    @property
    def among_screened(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The trips that each pair shares, those expected, and each item's factor in that.

        An item is in a basket once at most, so common ones saturate and rare ones sit in the large baskets. Scaling to
        each item's total allows for that. The second time, the pairs that stand out are left out of the totals.
        """
        together, expected = self._unscaled(self.screened, self.screened)
        ordinary = distinct = ~np.eye(len(together), dtype=bool)
        scales = np.ones(len(together), "f")
        for _ in range(2):
            seen, guess, factors = (together * ordinary).sum(axis=1) + 1, expected * ordinary, np.ones_like(scales)
            for _ in range(_SCALINGS):
                factors *= np.sqrt(seen / (factors * (guess @ factors) + 1))
            expected, scales = expected * factors[:, None] * factors, scales * factors
            ordinary = distinct & (_deviance(together, expected) < _STANDS_OUT)
        return together, expected, scales

    def counts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By `[row, item]`: the trips shared, and those expected."""
        together, expected = self._unscaled(rows, np.arange(len(self._scales)))
        return together, expected * self._scales[rows, None] * self._scales

    def dispersion(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """A count's variance over its mean: items that their buyers nearly always take leave little to chance."""
        return np.maximum(self._room[first], _LEAST_ROOM) * np.maximum(self._room[second], _LEAST_ROOM)

    def informative(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The part of a count's Poisson information that is left once items' levels and baskets' sizes are fitted.

        In simulations it is near the square of the `dispersion`, which errs high so that the screen is cautious.
        """
        return np.maximum(self.dispersion(first, second) ** 2, _LEAST_ROOM / 2)

    def company(self, shape: float) -> tuple[np.ndarray, np.ndarray]:
        """By item: how much fuller its baskets are than is usual for its buyers, as a ratio, and the error of that.

        Buying an item is a sign of a long trip, the more so the rarer the item and the lower the `shape` of lengths.
        """
        ratios, size = self._scales / (1 + self._room / shape), self.baskets.size.astype(float)
        others = np.maximum(size @ (size - 1) / max(size.sum(), 1), 1e-3)
        spread = np.sqrt(size @ (size - 1 - others) ** 2 / max(size.sum(), 1)) / others
        left = np.maximum(self._room, _LEAST_ROOM) ** 2
        return 1 + (ratios / np.median(ratios) - 1) / left, spread / np.sqrt(left * (self.baskets.sales + 1))

    @cached_property
    def _room(self) -> np.ndarray:
        """One less the chance that the item is on another trip of someone who bought it."""
        baskets, bought = self.baskets, self.baskets.by_user
        repeats = (bought**2 - bought).T @ (1 / np.maximum(baskets.panel.user_trips - 1, 1))
        return np.maximum(1 - repeats / np.maximum(baskets.sales, 1), 0, dtype=np.float32)

    @cached_property
    def _scales(self) -> np.ndarray:
        own = self.among_screened[2]
        scales = np.full(len(self.baskets.sales), np.median(own))
        scales[self.screened] = own
        return scales

    def _unscaled(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        baskets, sales = self.baskets, self.baskets.panel.sales.astype(np.float32)
        together = (baskets.by_trip[:, rows].T @ baskets.by_trip[:, columns]).toarray()
        weighted = (
            baskets.by_user[:, columns] * same_trip_chances(baskets, self.largest)[:, None].astype(np.float32)
        ).tocsr()
        expected = (baskets.by_user[:, rows].T @ weighted).toarray()
        # Deals and seasons bring two items into the same periods. That is judged from pairs on different trips.
        totals, shares = sales.sum(axis=1, dtype=float), sales.sum(axis=0) / max(len(baskets.item), 1)
        usual = np.outer(shares[rows], shares[columns]) * np.float32(totals @ totals - (baskets.size**2.0).sum())
        apart = sales[:, rows].T @ sales[:, columns] - together
        if np.isfinite(self.largest):
            counted = baskets.by_trip[baskets.size <= self.largest]
            together = (counted[:, rows].T @ counted[:, columns]).toarray()
        return together, expected * (apart + _PRIOR_PAIRS) / (usual + _PRIOR_PAIRS)


def _deviance(together: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Poisson's, with half a basket taken off each difference, since small counts are far from normal."""
    together = expected + np.sign(together - expected) * np.maximum(abs(together - expected) - 0.5, 0)
    return 2 * (xlogy(together, together / np.maximum(expected, 1e-9)) - together + expected)
