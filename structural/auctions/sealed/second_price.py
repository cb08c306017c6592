"""Expected outcomes when the highest value wins and pays the second highest.

By revenue equivalence these are also the first-price outcomes whenever all bidders are alike.
"""

import numpy as np
from jaxtyping import Float

from structural.auctions.sealed.ranks import full_ranks
from structural.numerics.interpolation import interpolate_rows


def second_price_outcomes(
    values: Float[np.ndarray, "draw group rank"],
    excluded: Float[np.ndarray, "draw group"],
    counts: np.ndarray,
    reserves: Float[np.ndarray, " reserve"],
) -> Float[np.ndarray, "3 draw group reserve"]:
    """Each group's chance of winning, the value that it wins, and its surplus.

    With `W` the chance that every rival's value is below `v`, these are the integrals above the reserve of
    `W dF`, `v W dF` and `(1 - F) W dv`, times the size of the group. Every count must be positive.
    """
    draws, groups = excluded.shape
    # Reserves become nodes, which makes them exact, unless that would more than double the work.
    exact = np.clip(reserves, values.min(), values.max()) if reserves.size <= values[0].size else reserves[:0]
    nodes = np.sort(np.hstack([values.reshape(draws, -1), np.broadcast_to(exact, (draws, exact.size))]), axis=1)
    ranks = full_ranks(excluded)
    below = np.stack([interpolate_rows(nodes, values[:, group], ranks[:, group]) for group in range(groups)])
    outcomes = np.empty((3, draws, groups, reserves.size))
    for group in range(groups):
        rivals = (counts - (np.arange(groups) == group))[:, None, None]
        wins, won, surplus = 0.0, 0.0, 0.0
        for point in 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3):
            chances = below[..., :-1] + point * np.diff(below)
            beaten = np.prod(chances**rivals, axis=0) * counts[group] / 2
            wins, won = wins + beaten, won + beaten * (nodes[:, :-1] + point * np.diff(nodes))
            surplus = surplus + beaten * (1 - chances[group])
        mass = np.diff(below[group])
        for outcome, pieces in zip(outcomes, (wins * mass, won * mass, surplus * np.diff(nodes)), strict=True):
            above = np.pad(np.cumsum(pieces[:, ::-1], axis=1)[:, ::-1], ((0, 0), (0, 1)))
            outcome[:, group] = interpolate_rows(reserves, nodes, above)
    if counts.sum() == 1:
        outcomes[2, :, 0] += (1 - excluded) * np.maximum(nodes[:, :1] - reserves, 0.0)
    return outcomes
