"""Who could have bid: the competition that each bidder expected."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from scipy.stats import binom, chi2

from structural.auctions.sealed.data import BidData
from structural.errors import DataError
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False)
class Market:
    """Auctions in which bidders face the same competition, and so bid by the same strategy.

    Attributes:
        potential: The bidders of each group; None if bidders know only how often each number of bids occurs.
        patterns: Each number of bids that was seen, by group.
        frequency: How many auctions had each pattern.
    """

    potential: np.ndarray | None
    patterns: np.ndarray
    frequency: np.ndarray

    def draw_entry(self, draws: int, rng: np.random.Generator, *, binding: bool) -> "Entry":
        """The estimate in the first row, then `draws` from the Bayesian bootstrap of the numbers of bids."""
        shares = np.vstack([self.frequency, rng.gamma(self.frequency, size=(draws, self.frequency.size))])
        shares /= shares.sum(axis=1, keepdims=True)
        excluded = np.zeros((draws + 1, self.patterns.shape[1]))
        if self.potential is None:
            return Entry(self.patterns[:, 0], shares, excluded)
        if binding:
            excluded = self._excluded(shares @ self.patterns, self.potential)
        return Entry(self.potential.sum(keepdims=True), np.ones((draws + 1, 1)), excluded)

    def _excluded(self, mean_bids: np.ndarray, potential: np.ndarray) -> np.ndarray:
        """The maximum-likelihood share under the reserve, given that auctions with no bid leave no row."""
        auctions = self.frequency.sum()
        rate = (auctions * mean_bids + 0.5) / (auctions * potential + 1)
        # The chance of a sale solves sold = 1 - prod((1 - rate * sold) ** potential), which zero also does.
        low, high = np.zeros((len(rate), 1)), np.ones((len(rate), 1))
        for _ in range(40):
            sold = (low + high) / 2
            above = 1 - np.prod((1 - rate * sold) ** potential, axis=1, keepdims=True) > sold
            low, high = np.where(above, sold, low), np.where(above, high, sold)
        # With a few auctions of one bid each, the likelihood rises all the way to "nobody ever bids".
        return 1 - rate * np.maximum(high, 1 / (1 + auctions))

    def has_binomial_counts(self, excluded: np.ndarray) -> bool:
        """Whether independent bidders, as many as `potential`, would give these numbers of bids."""
        assert self.potential is not None
        chance = binom.pmf(self.patterns, self.potential, 1 - excluded).prod(axis=1)
        chance /= 1 - np.prod(excluded**self.potential)
        share = self.frequency / self.frequency.sum()
        deviance = 2 * self.frequency @ np.log(share / np.maximum(chance, 1e-300))
        patterns = min(np.prod(self.potential + 1.0), 2.0 * share.size)
        return bool(np.maximum(share - chance, 0).sum() < 0.04 or chi2.sf(deviance, patterns) > 1e-4)


@dataclass(frozen=True)
class Entry:
    """By draw: the `shares` of auctions with each of `sizes` bidders, and the share `excluded` of each group."""

    sizes: np.ndarray
    shares: np.ndarray
    excluded: np.ndarray

    def rows(self, rows: slice) -> "Entry":
        return Entry(self.sizes, self.shares[rows], self.excluded[rows])


def markets_of(keys: np.ndarray, potential: np.ndarray | None, counts: np.ndarray) -> tuple[Market, ...]:
    """A market for each value of `keys` from zero up. An auction with a negative key is in none."""
    markets = []
    for key in range(keys.max() + 1):
        members = np.flatnonzero(keys == key)
        pattern, first = distinct_rows(counts[members])
        markets.append(
            Market(None if potential is None else potential[members[0]], counts[members[first]], np.bincount(pattern))
        )
    return tuple(markets)


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A code for each row of small whole numbers, and the first row with each code. Far quicker than by axis."""
    codes = np.zeros(len(table), np.int64)
    for column in table.T:
        _, first, codes = np.unique(codes * (column.max() + 1) + column, return_index=True, return_inverse=True)
    return codes, first


def reserve_binds(data: BidData, sign: float) -> bool:
    """Whether the reserve keeps bidders away: bids come close to it, and some who could have bid did not."""
    if data.reserves is None or not (data.reserves > 0).any():
        return False
    own = data.reserves[data.auctions[0]]
    closest, usual = np.quantile(sign * (data.bids / np.maximum(own, 1e-9 * data.bids) - 1), [0.005, 0.5])
    potential = data.counts.max(axis=0) if data.potential is None else data.potential
    absent = (data.counts < potential).any()
    if data.potential is not None and absent:
        return True
    return bool(absent and closest < 0.05 * usual)


def refuse_unequal_competition(evidence: str) -> NoReturn:
    raise DataError(
        f"{evidence}, so the auctions do not share one set of potential bidders, some of whom the reserve keeps away. "
        "Name a column with each auction's potential_bidders=; or use FirstPrice(rivals='unknown') if bidders did "
        "not know their number; or leave out reserve= if it kept nobody away."
    )
