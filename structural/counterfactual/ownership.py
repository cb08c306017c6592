"""How much the owner of each item cares about the profit of every other."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from structural.errors import DataError
from structural.numerics.memory import require_memory


class Stake(NamedTuple):
    """The fractions of a firm's profit and of its votes that another firm holds."""

    share: float
    control: float


# By the positions of the holder and of the firm that it holds a part of.
Stakes = Mapping[tuple[int, int], Stake]


def profit_weights(owner: np.ndarray, stakes: Stakes) -> np.ndarray:
    """`[..., j, k]`: the weight that the owner of item `j` gives item `k`'s profit, beside one for its own.

    A firm maximises the returns of its ultimate shareholders, weighted by their votes (O'Brien and Salop 2000).
    Stakes held through other firms count, so chains and cross-holdings are covered.
    """
    items = owner.shape[-1]
    require_memory(12.0 * owner.size * items, f"Setting the prices of {items:,} items", "Group the items.")
    weights = 1.0 * (owner[..., :, None] == owner[..., None, :])
    if not stakes:
        return weights
    firms, places = np.unique(list(stakes), return_inverse=True)
    direct = np.zeros((2, firms.size, firms.size))
    direct[(slice(None), *places.reshape(-1, 2).T)] = np.array(list(stakes.values())).T
    outsiders = 1 - direct.sum(axis=1)
    circular = np.abs(np.linalg.eigvals(direct)).max() > 1 - 1e-9
    if (outsiders[0] <= 0).any() or (outsiders[1] < -1e-12).any() or circular:
        raise DataError(
            "The stakes in one firm add up to all of its profit or over all of its votes, or firms wholly control one "
            "another. Lower them, or use Merger for full ownership."
        )
    returns, votes = outsiders[..., None] * np.linalg.inv(np.eye(firms.size) - direct)
    between = votes.T @ returns
    place, involved = np.searchsorted(firms, owner).clip(max=firms.size - 1), np.isin(owner, firms)
    found = (between / np.diag(between)[:, None])[place[..., :, None], place[..., None, :]]
    return np.where(involved[..., :, None] & involved[..., None, :], found, weights)


def checked_stake(share: float, control: float, asker: str) -> Stake:
    if not (0 <= share < 1 and 0 <= control <= 1):
        raise DataError(
            f"{asker} takes fractions: a share from 0 up to but not including 1, and control from 0 to 1, not "
            f"{share:g} and {control:g}. For full ownership use Merger."
        )
    return Stake(share, control)
