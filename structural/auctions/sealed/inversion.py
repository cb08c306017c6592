"""Values from the distribution of bids, by the first-order condition of Guerre, Perrigne and Vuong (2000).

A bidder who wins with probability `W(b)` has the value `b + W(b) / W'(b)`.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from structural.auctions.sealed.entry import Entry
from structural.auctions.sealed.histograms import PER_BIN, Histogram
from structural.auctions.sealed.ranks import INNER_RANKS, RANKS, full_ranks
from structural.auctions.sealed.sample import Sample
from structural.numerics.interpolation import interpolate_rows

Curves = Float[np.ndarray, "draw cell rank"]


@dataclass(frozen=True)
class BidQuantiles:
    """The standardised bid at each of `RANKS`, and its slope in the rank, which is one over the density."""

    bids: Curves
    slopes: Curves

    def within(self, cells: list[Histogram]) -> "BidQuantiles":
        """Among the top ten bids the curve is extrapolated. This keeps it from running far past where they lie."""
        bids, slopes = self.bids.copy(), self.slopes.copy()
        for index, cell in enumerate(cells):
            if cell.bids.size >= 20 * PER_BIN and (span := cell.bids[-1] - cell.bids[-1 - PER_BIN]) > 0:
                last = np.searchsorted(RANKS, 1 - PER_BIN / cell.bids.size) - 1
                steepest = np.maximum(3 * span * cell.bids.size / PER_BIN, slopes[:, index, last, None])
                slopes[:, index, last:] = np.minimum(slopes[:, index, last:], steepest)
                bids[:, index, last:] = np.minimum(
                    bids[:, index, last:], bids[:, index, last, None] + steepest * (RANKS[last:] - RANKS[last])
                )
        return BidQuantiles(bids, slopes)


def rival_mix(sizes: np.ndarray, shares: np.ndarray, ranks: np.ndarray) -> Float[np.ndarray, "*draw rank size"]:
    """Given that a bidder of each rank wins, the chance that its auction had each number of bidders."""
    chance = sizes * shares[..., None, :] * ranks[..., None] ** (sizes - sizes.min())
    return chance / chance.sum(axis=-1, keepdims=True)


def implied_values(sample: Sample, quantiles: BidQuantiles, entries: list[Entry]) -> Curves:
    """The standardised value behind each bid quantile, rearranged to increase (Chernozhukov et al. 2009)."""
    values, sizes = np.empty_like(quantiles.bids), sample.sizes
    for index, (market, entry) in enumerate(zip(sample.markets, entries, strict=True)):
        own = np.flatnonzero(sample.cells[:, 0] == index)
        bids, groups = quantiles.bids[:, own], sample.cells[own, 1]
        excluded = entry.excluded[:, groups]
        # G / g, against one rival of each group.
        reach = full_ranks(excluded, INNER_RANKS) * quantiles.slopes[:, own] / (1 - excluded[..., None])
        if market.potential is None:
            powers = entry.sizes[:, None] * INNER_RANKS ** (entry.sizes - entry.sizes.min())[:, None]
            rivals = (entry.shares * (entry.sizes - 1)) @ powers / (entry.shares @ powers)
            values[:, own] = bids + reach / rivals[:, None]
        else:
            values[:, own] = bids + _markdowns(
                bids, reach, market.potential[groups], market.potential.sum(), sizes[own]
            )
    if sample.binding:
        values[..., 0] = 0.0
    if sample.binding or (sample.sign > 0 and not sample.shift.any()):
        values = np.maximum(values, 0.0)
    # The ramp makes every quantile function invertible.
    return np.sort(values, axis=-1) + 1e-10 * RANKS


def _markdowns(bids: Curves, reach: Curves, counts: np.ndarray, total: int, sizes: np.ndarray) -> Curves:
    if counts.size == 1:
        return reach / (total - 1)
    markdowns = np.empty_like(bids)
    tops = bids[..., -1:]
    # A rival's top bid is known only to within the span of its last few, and its density there is an extrapolation.
    last = np.stack(
        [
            interpolate_rows(np.array([1 - min(PER_BIN / size, 0.5)]), RANKS, bids[:, cell])
            for cell, size in enumerate(sizes)
        ],
        axis=1,
    )
    for own in range(counts.size):
        # A group that could have bid and never did is taken to be like the bidder's own.
        alike = total - counts.sum() + counts[own] - 1
        hazard, others = alike / np.maximum(reach[:, own], 1e-200), np.flatnonzero(np.arange(counts.size) != own)
        for other in others:
            # Nobody bids above every rival, so a bidder with none of its own kind has met the highest of the others.
            above = np.maximum(
                (bids[:, own] if alike else np.minimum(bids[:, own], tops[:, others].max(axis=1))) - tops[:, other], 0.0
            )
            rival = np.maximum(
                interpolate_rows(np.minimum(bids[:, own], last[:, other]), bids[:, other], reach[:, other]), 1e-200
            )
            hazard += counts[other] / rival * np.exp(-above / np.maximum((tops - last)[:, other] / 2, 1e-12))
        markdowns[:, own] = 1 / hazard
    return markdowns
