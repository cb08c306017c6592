"""The grid of ranks on which bid and value quantiles are tabulated. It is densest in the tails."""

from typing import Any

import numpy as np

SEGMENTS = 128


def rank_at(place: np.ndarray) -> np.ndarray:
    """The rank at a `place` between 0 and 1 along the grid."""
    return np.where(place < 0.5, 2 * place**2, 1 - 2 * (1 - place) ** 2)


def place_of(rank: Any, xp: Any) -> Any:
    """The inverse of `rank_at`, which spares a search of the grid."""
    return xp.where(rank < 0.5, xp.sqrt(rank / 2), 1 - xp.sqrt((1 - rank) / 2))


RANKS = rank_at(np.linspace(0, 1, SEGMENTS + 1))
# Where a formula is 0 / 0 at either end, its limit is taken from just inside.
INNER_RANKS = np.clip(RANKS, 1e-9, 1 - 1e-9)


def full_ranks(excluded: Any, ranks: np.ndarray = RANKS) -> np.ndarray:
    """Ranks among those who bid, as ranks among all, of whom the share `excluded` have values under the reserve."""
    excluded = np.asarray(excluded)[..., None]
    return excluded + (1 - excluded) * ranks
