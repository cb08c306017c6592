"""The pairs of items that get an interaction of their own, beside the factors'.

Most items have a few partners at most. A few factors cannot hold hundreds of such pairs, and their normal priors would
pull each towards zero. So pairs are screened by whether a user's two items share a trip more or less often than chance,
given how often that user buys each. Liking both items does not pass this test.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, xlogy

from structural.shopping.baskets.data import Baskets
from structural.storable import storable

_FALSE_DISCOVERIES, _MAX_PARTNERS, _SCREENED = 0.05, 4, 4096
_SCALINGS, _STANDS_OUT, _PRIOR_PAIRS = 12, 12.0, 50.0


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


def same_trip_chances(baskets: Baskets) -> np.ndarray:
    """For each user, the part of their pairs of purchases that are on one trip."""
    sizes, squares = (np.bincount(baskets.user, baskets.size**power) for power in (1.0, 2.0))
    return (squares - sizes) / np.maximum(sizes**2 - sizes, 1)


def screened(baskets: Baskets) -> Pairs:
    """The strongest first, at a false discovery rate of 5% (Benjamini and Hochberg), among the best sellers."""
    items = np.sort(np.argsort(-baskets.sales, kind="stable")[:_SCREENED])
    trips, (first, second) = baskets.by_trip[:, items], np.triu_indices(len(items), 1)
    together = (trips.T @ trips).toarray()
    deviance = _deviance(together, _expected(baskets, items, together))[first, second]
    order = np.flatnonzero(deviance > 3.84)
    order = order[np.argsort(-deviance[order], kind="stable")]
    chances = 2 * ndtr(-np.sqrt(deviance[order].astype(float)))
    passing = np.flatnonzero(chances <= _FALSE_DISCOVERIES * np.arange(1, len(order) + 1) / len(first))
    order = order[: passing.max(initial=-1) + 1]
    return Pairs.of(items[first[order]], items[second[order]], len(baskets.sales))


def _expected(baskets: Baskets, items: np.ndarray, together: np.ndarray) -> np.ndarray:
    """How many trips each pair would share by chance, given who buys its items, when, and in baskets of what size."""
    users, sales = baskets.by_user[:, items].astype(np.float32), baskets.panel.sales[:, items].astype(np.float32)
    expected = (users.T @ (users * same_trip_chances(baskets)[:, None].astype(np.float32)).tocsr()).toarray()
    # Deals and seasons bring two items into the same periods. That is judged from pairs on different trips.
    totals, within = (
        sales.sum(axis=1),
        np.bincount(baskets.period, baskets.by_trip[:, items].sum(axis=1) ** 2, len(sales)),
    )
    usual = np.outer(*[sales.sum(axis=0) / max(totals.sum(), 1)] * 2) * np.float32((totals**2 - within).sum())
    expected *= (sales.T @ sales - together + _PRIOR_PAIRS) / (usual + _PRIOR_PAIRS)
    # An item is in a basket once at most, so common ones saturate and rare ones sit in the large baskets. Scaling to
    # each item's total allows for that. The second time, the pairs that stand out are left out of the totals.
    ordinary = distinct = ~np.eye(len(items), dtype=bool)
    for _ in range(2):
        seen, guess, factors = (together * ordinary).sum(axis=1) + 1, expected * ordinary, np.ones(len(items), "f")
        for _ in range(_SCALINGS):
            factors *= np.sqrt(seen / (factors * (guess @ factors) + 1))
        expected *= factors[:, None] * factors
        ordinary = distinct & (_deviance(together, expected) < _STANDS_OUT)
    return expected


def _deviance(together: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Poisson's, with half a basket taken off each difference, since small counts are far from normal."""
    together = expected + np.sign(together - expected) * np.maximum(abs(together - expected) - 0.5, 0)
    return 2 * (xlogy(together, together / np.maximum(expected, 1e-9)) - together + expected)
