"""Each cell's bids as a few dozen order statistics, which are all that either estimator reads."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from structural.auctions.sealed.ranks import rank_at
from structural.auctions.sealed.sample import Sample
from structural.errors import DataError
from structural.numerics.memory import require_memory

MAX_EDGES = 56
PER_BIN = 10
_MIN_DISTINCT = 8


@dataclass(frozen=True)
class Histogram:
    """One cell's `rows` in the order of their `bids`, and the places in that order of the bins' `edges`.

    `largest_atom` is the greatest share of the bids at one amount that rounding does not explain.
    """

    rows: np.ndarray
    bids: np.ndarray
    edges: np.ndarray
    largest_atom: float

    @property
    def ranks(self) -> np.ndarray:
        """The expected rank of each edge."""
        return (self.edges + 1) / (self.bids.size + 1)


def histograms(sample: Sample, auction: np.ndarray) -> list[Histogram]:
    used = np.flatnonzero(sample.cell >= 0)
    used = used[np.argsort(sample.standard[used])]
    tied = np.diff(sample.standard[used]) == 0
    if used.size - tied.sum() < _MIN_DISTINCT:
        raise DataError(
            f"The bids take only {used.size - tied.sum()} different values, too few to estimate a density. "
            "Check bid=, and use the amounts before rounding."
        )
    if tied.any():
        # Tied bids are ordered by a scrambled auction number, so that neither row order nor labels bias a rank.
        keys = np.append(0, np.cumsum(~tied)) * 2**31 + auction[used].astype(np.int64) * 1_327_217_885 % 2**31
        used = used[np.argsort(keys)]
    used = used[np.argsort(sample.cell[used].astype(np.int16), kind="stable")]
    return [_histogram(rows, sample) for rows in np.split(used, np.cumsum(np.bincount(sample.cell[used]))[:-1])]


def _histogram(rows: np.ndarray, sample: Sample) -> Histogram:
    bids, size = sample.standard[rows], rows.size
    starts = np.flatnonzero(np.diff(bids, prepend=-np.inf))
    ties = np.diff(starts, append=size)
    # At a sharp end of the support, rounding and the covariates' error both look like a thinning tail, which would
    # imply huge values. The bids that they can reach stay in the open-ended bins.
    reach = 5 * (sample.blur[0] + sample.blur[1] * np.abs(bids[[0, -1]]))
    least = int(np.clip(size // 8, 1, PER_BIN))
    blurred = np.searchsorted(bids, bids[0] + reach[0]), size - np.searchsorted(bids, bids[-1] - reach[1])
    low, high = (max(least, min(max(tied, near), size // 8)) for tied, near in zip(ties[[0, -1]], blurred, strict=True))
    first, last = low - 1, size - high
    edges = [first]
    for place in np.rint(first + (last - first) * rank_at(np.linspace(0, 1, MAX_EDGES))).astype(int):
        if place - edges[-1] >= least and (last - place >= least or place == last):
            edges.append(place)
    neighbours = np.maximum(np.append(ties[1:], 0), np.append(0, ties[:-1]))
    atoms = np.where(ties > 4 * neighbours + 10, ties, 0)[int(sample.binding) :]
    return Histogram(rows, _spread_ties(bids, starts, sample.binding), np.array(edges), atoms.max(initial=0) / size)


def _spread_ties(bids: np.ndarray, starts: np.ndarray, binding: bool) -> np.ndarray:
    """Equal bids are taken to be rounded, and spread evenly up to halfway to the next amounts."""
    amounts, ties = bids[starts], np.diff(starts, append=bids.size)
    if amounts.size in (1, bids.size):
        return bids
    gaps = np.diff(amounts)
    half = np.minimum(np.append(gaps[0], gaps), np.append(gaps, gaps[-1])) / 2
    low = np.maximum(amounts - half, 0.0 if binding else -np.inf)
    place = (np.arange(bids.size) - np.repeat(starts, ties) + 0.5) / np.repeat(ties, ties)
    return np.repeat(low, ties) + place * np.repeat(amounts + half - low, ties)


def resampled_ranks(
    cells: list[Histogram], auction: np.ndarray, draws: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The rank of each cell's edges, by draw, when whole auctions get random weights (the Bayesian bootstrap)."""
    ends = np.cumsum([cell.edges.size + 1 for cell in cells])
    sizes = np.concatenate([np.diff(cell.edges, prepend=-1, append=cell.bids.size - 1) for cell in cells])
    bins, owners = np.repeat(np.arange(ends[-1]), sizes), auction[np.concatenate([cell.rows for cell in cells])]
    members = sparse.csc_array((np.ones(bins.size, np.float32), (bins, owners)), (ends[-1], auction.max() + 1))
    require_memory(4 * draws * ends[-1], f"{draws:,} bootstrap draws", "Ask for fewer draws.")
    totals, step = np.zeros((ends[-1], draws)), max(1, 2**18 // draws)
    # Each auction reads its weights from its own place in one stream. Within a draw they are independent, and
    # copying them is several times quicker than drawing them.
    windows = sliding_window_view(rng.standard_exponential(members.shape[1] + 2**16 + draws, np.float32), draws)
    places = rng.choice(len(windows), members.shape[1], replace=False)
    for start in range(0, places.size, step):
        totals += members[:, start : start + step] @ windows[places[start : start + step]]
    # The top bin takes the extra spacing that n bids leave among n + 1.
    totals[ends - 1] += rng.standard_exponential((ends.size, draws))
    return [(np.cumsum(part, axis=0)[:-1] / part.sum(axis=0)).T for part in np.split(totals, ends[:-1])]
