"""Equal-tailed intervals from draws."""

import numpy as np

from structural.errors import DataError

COLUMNS = ["estimate", "std_error", "lower", "upper"]
_BLOCK_FLOATS = 2**18


def tails(level: float) -> tuple[float, float]:
    if not isinstance(level, int | float) or not 0 < level < 1:
        raise DataError(f"level= is a probability between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def quantiles(draws: np.ndarray, probabilities: float | tuple[float, ...]) -> np.ndarray:
    """Quantiles over the first axis, among the draws that are defined. NaN if most are not."""
    found = np.concatenate([_of_block(block, np.atleast_1d(probabilities)) for block in cell_blocks(draws)])
    return found.T.reshape(np.shape(probabilities) + np.shape(draws)[1:])[()]


def cell_blocks(draws: np.ndarray) -> list[np.ndarray]:
    """Views of draws by cells, each small enough for its working copies to stay in the processor's cache."""
    flat = np.asarray(draws).reshape(len(draws), -1)
    return np.array_split(flat, 1 + flat.size // _BLOCK_FLOATS, axis=1)


def _of_block(draws: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """One sort is several times quicker than `np.quantile`'s partitions, and puts the undefined draws last."""
    ordered = np.array(draws.T, float, order="C")
    ordered.sort()
    defined = len(draws) - np.isnan(ordered).sum(axis=1, keepdims=True)
    place = probabilities * np.maximum(defined - 1, 0)
    low, high = (np.take_along_axis(ordered, rounded(place).astype(int), 1) for rounded in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        between = np.where(low == high, low, (1 - place % 1) * low + place % 1 * high)
    return np.where(2 * defined < len(draws), np.nan, between)
