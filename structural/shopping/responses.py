"""Price elasticities in closed form: `dP_j / du_k = P_j (1[j = k] - w_k + lambda (1 - B) w_k)`.

`B` is the probability of buying in the category, `w` that of each item given a purchase, and `P = B w`.
"""

from typing import NamedTuple

import numpy as np

from structural.numerics.threads import map_threads
from structural.shopping import economics
from structural.shopping.tastes import Aisle, Moments


class _Parts(NamedTuple):
    """By `[draw, item, occasion]`: purchases, the slope of utility in log price, and the effect on all items alike."""

    bought: np.ndarray
    slope: np.ndarray
    spill: np.ndarray


def _parts(moments: Moments, trips: np.ndarray) -> _Parts:
    aisle, choice = moments.aisle, moments.choose()
    buy = moments.buy(choice)
    slope = -moments.sensitivity * economics.price_term_slope(moments.price_term, aisle.design.log_price)
    spill = choice.within * slope * (aisle.nesting * (1 - buy) - 1)[:, None]
    return _Parts(choice.within * (buy * trips[moments.occasions])[:, None], slope, spill)


def elasticity_matrix(aisle: Aisle, occasions: np.ndarray, trips: np.ndarray) -> np.ndarray:
    """`[draw, item that responds, price]`, of total purchases over these occasions. NaN for an item never on offer."""
    weights = np.zeros(occasions.max() + 1, np.float32)
    weights[occasions] = trips

    def totals(moments: Moments) -> np.ndarray:
        bought, slope, spill = _parts(moments, weights)
        return np.dstack([bought.sum(axis=2), (bought * slope).sum(axis=2), bought @ spill.mT])

    found = np.sum(aisle.sweep(totals, occasions), axis=0, dtype=float)
    level, own, spill = found[..., :1], found[..., 1:2], found[..., 2:]
    return (spill + own * np.eye(len(aisle.items))) / np.where(level > 0, level, np.nan)


def user_elasticities(aisle: Aisle, occasions: np.ndarray, *, by_draw: bool) -> np.ndarray:
    """`[draw, user, item]`: of each user's own purchases in the item's own price. Else one row, of posterior means."""
    panel = aisle.inputs.panel

    def ratios(moments: Moments) -> np.ndarray:
        bought, slope, spill = _parts(moments, panel.occasion_trips.astype(np.float32))
        level = moments.by_user(bought)
        found = moments.by_user(bought * (slope + spill)) / np.where(level > 0, level, np.nan)
        return (found if by_draw else found.mean(axis=0, keepdims=True)).mT

    return np.concatenate(aisle.sweep(ratios, occasions), axis=1)


def reference_elasticities(aisle: Aisle) -> np.ndarray:
    """`[user, item]`: posterior mean own-price elasticities on the reference shelf, whenever the user shopped."""

    def means(users: np.ndarray) -> np.ndarray:
        tastes = aisle.tastes(users)
        within = economics.choose(tastes.taste, True).within
        inclusive = economics.reference_value(tastes.taste, aisle.design.presence[aisle.items].astype(np.float32))
        buy = economics.logistic(economics.purchase_odds(tastes.appeal, aisle.nesting, inclusive))
        return (-tastes.sensitivity * (1 + within * (aisle.nesting * (1 - buy) - 1)[:, None])).mean(axis=0).T

    return np.concatenate(map_threads(means, aisle.chunks(np.arange(len(aisle.inputs.user_rows)))))
