"""The nonparametric estimate of the bid distribution.

The gaps between order statistics measure one over the density. Their logs are smoothed against the logit of the rank
by local polynomials, so no bid is trimmed: a support that ends sharply and a thinning tail are both straight lines.
"""

import numpy as np
from scipy.special import digamma, logit, polygamma

from structural.auctions.sealed.histograms import Histogram
from structural.auctions.sealed.inversion import BidQuantiles
from structural.auctions.sealed.ranks import RANKS
from structural.numerics.interpolation import interpolate_rows
from structural.numerics.local_polynomials import best_bandwidth, smoother

_BANDWIDTHS = np.geomspace(0.15, 12, 12)


def smooth_bids(cells: list[Histogram], resampled: list[np.ndarray], bandwidth: float | None) -> BidQuantiles:
    """The estimate in the first row, then one for each bootstrap draw of the edges' ranks."""
    pairs = list(zip(cells, resampled, strict=True))
    slopes = [_slopes(cell, ranks, bandwidth) for cell, ranks in pairs]
    return BidQuantiles(np.stack([_bids(cell, ranks) for cell, ranks in pairs], axis=1), np.stack(slopes, axis=1))


def _bids(cell: Histogram, resampled: np.ndarray) -> np.ndarray:
    ranks = np.pad(np.vstack([cell.ranks, resampled]), ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1)))
    place = np.clip(interpolate_rows(RANKS, ranks, ranks[0]) * (cell.bids.size + 1) - 1, 0, cell.bids.size - 1)
    below = np.minimum(place.astype(int), cell.bids.size - 2)
    return cell.bids[below] + (place - below) * np.diff(cell.bids)[below]


def _slopes(cell: Histogram, resampled: np.ndarray, bandwidth: float | None) -> np.ndarray:
    counts, widths = np.diff(cell.edges), np.diff(cell.bids[cell.edges])
    log_widths = np.log(np.maximum(widths, 1e-3 * widths.mean() * counts / counts.mean() + 1e-12))
    # A sum of k gaps is gamma distributed, which gives its log's bias and variance.
    observed = log_widths - digamma(counts) + np.log(cell.bids.size + 1)
    precision = 1 / polygamma(1, counts)
    middles = (cell.ranks[1:] + cell.ranks[:-1]) / 2
    if bandwidth is None:
        candidates = _BANDWIDTHS[:, None] * _widening(middles)
        bandwidth = _BANDWIDTHS[best_bandwidth(logit(middles), observed, precision, candidates)]
    # One degree more than the bandwidth was chosen for removes the leading bias, which the bootstrap cannot see.
    # Past the outer bins the fit goes on in a straight line, as far as the most extreme bid.
    inside = np.clip(RANKS, middles[0], middles[-1])
    weights = smoother(logit(inside), logit(middles), precision, bandwidth * _widening(inside), 2)
    beyond = np.clip(RANKS, 1 / (cell.bids.size + 1), cell.bids.size / (cell.bids.size + 1))
    # A slope is carried no further than the width of the window that measured it.
    window = np.maximum(1.5 * bandwidth * _widening(inside), np.abs(logit(beyond) - logit(inside)))
    far, near = (smoother(logit(at), logit(middles), precision, window, 1) for at in (beyond, inside))
    weights += far - near
    return np.exp(np.vstack([observed, log_widths - np.log(np.diff(resampled, axis=1))]) @ weights.T)


def _widening(ranks: np.ndarray) -> np.ndarray:
    """Bids are sparse in the tails of the logit scale, so the window widens there."""
    return (4 * ranks * (1 - ranks)) ** -0.3
