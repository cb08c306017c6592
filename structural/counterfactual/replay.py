"""What a list of users did when the item really was on deal: a score for a coupon that uses no model of their tastes.

Their purchases per trip at deal prices and at regular ones give a lift, which is scaled to the coupon's depth as a
constant elasticity and applied to what they bought. Deals come with advertising, so this is observational.
"""

import numpy as np

from structural.counterfactual.coupon_sources import History, Offer

# The regular price is this quantile of the prices that trips faced, and a deal is this much below it.
_REGULAR, _DEAL = 0.75, 0.1
_MIN_PURCHASES = 10


def replay(
    history: History, offer: Offer, lists: np.ndarray, trips: float, draws: int, seed: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Gains by `[draw, list, (own, rivals)]` and the item's baseline profit by draw, scaled to that many `trips`.

    `lists[list, user]` are the chances of being sent the coupon. Draws reweight the users (Rubin's Bayesian bootstrap).
    A list with too few purchases gets NaN; None means that there were no deals.
    """
    if not history.user.size:
        return None
    regular = np.quantile(history.price, _REGULAR, weights=history.trips, method="inverted_cdf")
    deal = history.price <= (1 - _DEAL) * regular
    if not deal.any():
        return None
    user, trip_counts, price, bought, rivals = history

    def by_user(*columns: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(user, column, lists.shape[1]) for column in columns], axis=1)

    spells = [
        by_user(*(spell * column for column in (trip_counts, bought, rivals, trip_counts * np.log(price))))
        for spell in (deal, ~deal)
    ]
    columns = np.hstack([*spells, by_user(bought * price)])
    rng, cost = np.random.default_rng(seed), offer.costs[offer.place]
    everyone = np.vstack([lists, np.ones(lists.shape[1])])
    sums = np.stack(
        [np.einsum("lu,uk->kl", everyone * rng.standard_exponential(len(columns)), columns) for _ in range(draws)],
        axis=1,
    )
    low, usual, revenue = sums[:4], sums[4:8], sums[8]
    with np.errstate(all="ignore"):
        stretch = np.log1p(-offer.fraction_off) / (low[3] / low[0] - usual[3] / usual[0])
        lift, diversion = (((low[at] / low[0]) / (usual[at] / usual[0])) ** stretch for at in (1, 2))
    units, rival_profit = low[1] + usual[1], low[2] + usual[2]
    baseline = revenue - cost * units
    own = lift * (baseline - offer.fraction_off * revenue) - baseline
    gains = np.stack([own, np.where(rival_profit == 0, 0, (diversion - 1) * rival_profit)], axis=2)[:, :-1]
    thin = np.minimum(*((lists > 0) @ spell[:, 1] for spell in spells)) < _MIN_PURCHASES
    gains[:, thin] = np.where(lists[thin].any(axis=1), np.nan, 0)[:, None]
    scale = trips / (low[0] + usual[0])[:, -1]
    return gains * scale[:, None, None], baseline[:, -1] * scale
