"""The bootstrap of little bags (Athey, Tibshirani and Wager, 2019, section 4)."""

import numpy as np
from scipy.special import erfcx


def little_bags_variance(squared_means: np.ndarray, squared_gaps: np.ndarray, bags: np.ndarray) -> np.ndarray:
    """The variance of a forest's estimate, from sums over bags of two trees.

    The mean of a bag's two scores varies with its half-sample, as the estimate does with the sample, and with the
    trees' own randomness, which half their difference measures. The gap between the two variances is noisy and can be
    negative, so this is its posterior mean under a flat prior on the positive numbers. The forest's own Monte Carlo
    error is added. NaN without a bag.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        between, within = squared_means / bags, squared_gaps / bags
        noise = np.sqrt(2 * (between**2 + within**2) / bags)
        z = (between - within) / np.where(noise == 0, 1.0, noise)
        return noise * (z + np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))) + between / bags
