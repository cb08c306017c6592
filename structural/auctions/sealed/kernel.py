"""The nonparametric estimate of the bid distribution.

The gaps between order statistics measure one over the density. Their logs are smoothed against the normal score of the
rank by local polynomials, so no bid is trimmed: a support that ends sharply is a flat line, and a thinning tail a
gentle curve.
"""

import numpy as np
from scipy.special import digamma, ndtri, polygamma, softmax

from structural.auctions.sealed.histograms import Histogram
from structural.auctions.sealed.inversion import BidQuantiles
from structural.auctions.sealed.ranks import RANKS
from structural.numerics.local_polynomials import smoother

_BANDWIDTHS = np.geomspace(0.1, 7.5, 12)
# Mallows' own penalty of 2 too often picks a window that follows the noise, and the worst fits come from those.
_PENALTY = 3.0
# A quadratic needs a wider window than a line does for the same variance.
_QUADRATIC = 1.3
# The slope in the outer bins is mostly noise, so only this share of it is carried beyond them.
_CARRIED = 0.5


def smooth_bids(cells: list[Histogram], resampled: list[np.ndarray], bandwidth: float | None) -> BidQuantiles:
    """The estimate in the first row, then one for each bootstrap draw of the edges' ranks."""
    pairs = list(zip(cells, resampled, strict=True))
    slopes = [_slopes(cell, ranks, bandwidth) for cell, ranks in pairs]
    return BidQuantiles(np.stack([_bids(cell, ranks) for cell, ranks in pairs], axis=1), np.stack(slopes, axis=1))


def _bids(cell: Histogram, resampled: np.ndarray) -> np.ndarray:
    ranks = np.pad(np.vstack([cell.ranks, resampled]), ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1)))
    # Ranks run from 0 to 1, so the draws can be laid end to end and interpolated in one call.
    starts = 2.0 * np.arange(len(ranks))[:, None]
    moved = np.interp(starts + RANKS, (starts + ranks).ravel(), np.tile(ranks[0], len(ranks)))
    place = np.clip(moved * (cell.bids.size + 1) - 1, 0, cell.bids.size - 1)
    below = np.minimum(place.astype(int), cell.bids.size - 2)
    return cell.bids[below] + (place - below) * np.diff(cell.bids)[below]


def _slopes(cell: Histogram, resampled: np.ndarray, bandwidth: float | None) -> np.ndarray:
    counts, widths = np.diff(cell.edges), np.diff(cell.bids[cell.edges])
    log_widths = np.log(np.maximum(widths, 1e-3 * widths.mean() * counts / counts.mean() + 1e-12))
    # A sum of k gaps is gamma distributed, which gives its log's bias and variance.
    observed = log_widths - digamma(counts) + np.log(cell.bids.size + 1)
    precision = 1 / polygamma(1, counts)
    middles = (cell.ranks[1:] + cell.ranks[:-1]) / 2
    scores = ndtri(middles)
    # One degree more than the bandwidth was chosen for removes the leading bias, which the bootstrap cannot see.
    bandwidth = bandwidth or _QUADRATIC * _linear_bandwidth(middles, observed, precision)
    inside = np.clip(RANKS, middles[0], middles[-1])
    width = bandwidth * _widening(inside)
    weights = smoother(ndtri(inside), scores, precision, width, 2)
    # Past the outer bins the fit goes on in a straight line, as far as the most extreme bid. A slope is carried no
    # further than the width of the window that measured it.
    beyond = np.clip(RANKS, 1 / (cell.bids.size + 1), cell.bids.size / (cell.bids.size + 1))
    window = np.maximum(1.5 * width, np.abs(ndtri(beyond) - ndtri(inside)))
    far, near = (smoother(ndtri(at), scores, precision, window, 1) for at in (beyond, inside))
    weights += _CARRIED * (far - near)
    return np.exp(np.vstack([observed, log_widths - np.log(np.diff(resampled, axis=1))]) @ weights.T)


def _linear_bandwidth(ranks: np.ndarray, observed: np.ndarray, precision: np.ndarray) -> float:
    """The mean of the candidates, weighted by their local linear fits' Cp. The best one alone is far more erratic."""
    weights = smoother(ndtri(ranks), ndtri(ranks), precision, _BANDWIDTHS[:, None] * _widening(ranks), 1)
    risk = (observed - weights @ observed) ** 2 @ precision + _PENALTY * np.trace(weights, axis1=1, axis2=2)
    return float(np.exp(softmax(-risk / 4) @ np.log(_BANDWIDTHS)))


def _widening(ranks: np.ndarray) -> np.ndarray:
    """Bids are sparse in the tails of the normal scores, so the window widens there."""
    return (4 * ranks * (1 - ranks)) ** -0.3
