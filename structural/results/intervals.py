"""Equal-tailed intervals from draws."""

import warnings

import numpy as np

from structural.errors import DataError

COLUMNS = ["estimate", "std_error", "lower", "upper"]


def tails(level: float) -> tuple[float, float]:
    if not isinstance(level, int | float) or not 0 < level < 1:
        raise DataError(f"level= is a probability between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def quantiles(draws: np.ndarray, probabilities: float | tuple[float, ...]) -> np.ndarray:
    """Quantiles over the first axis, among the draws that are defined. NaN if most are not."""
    undefined = np.isnan(draws).mean(axis=0)
    if not undefined.any():
        return np.quantile(draws, probabilities, axis=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice", RuntimeWarning)
        return np.where(undefined > 0.5, np.nan, np.nanquantile(draws, probabilities, axis=0))
