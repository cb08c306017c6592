"""What `target_coupons` asks of any fit that knows its users, and the accounting that all of them share."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from structural.counterfactual.plan import number
from structural.errors import DataError, listing, show
from structural.shopping.keys import positions


class Offer(NamedTuple):
    """The coupon is for the item at `place` among its category's, whose marginal `costs` these are."""

    place: Any
    fraction_off: Any
    costs: Any


class Effects(NamedTuple):
    """By `[draw, user]`, over the user's fitted trips: the item's profit with no coupon, the changes in its profit and
    in its rivals', and the value of the coupons redeemed."""

    baseline: Any
    own: Any
    rivals: Any
    redeemed: Any


class History(NamedTuple):
    """A row per occasion on which the item was on offer.

    Attributes:
        user: A position among the fit's users.
        cluster: Occasions that share their shocks: a period's, or a user's where there are no periods.
        controls: By `[occasion, column]`: the level of the rivals' prices, and the item's promotions.
    """

    user: np.ndarray
    cluster: np.ndarray
    trips: np.ndarray
    price: np.ndarray
    controls: np.ndarray
    bought: np.ndarray
    rivals_bought: np.ndarray
    rival_profit: np.ndarray


class Source(Protocol):
    """`items` are the coupon's item and its rivals, with their `mean_prices`."""

    users: pd.Index
    items: list[Any]
    mean_prices: np.ndarray
    trips: float
    assumptions: list[str]

    def effects(self, offer: Offer, draws: tuple[int, ...], seed: int, tastes_from: Any = None) -> list[Effects]:
        """One for each count in `draws`, with no draw in common. Tastes come from the fit, or from other trips."""

    def history(self, data: Any, offer: Offer) -> History: ...

    def halves(self, seed: int) -> tuple[Any, Any]:
        """The fitted trips, split at random within each user."""

    def overlap(self, data: Any) -> list[Any]:
        """Findings, if these trips were also fitted. Data of the wrong kind are refused."""

    def demographics(self) -> tuple[pd.DataFrame, list[str]]:
        """What is known of each user, and the columns that the model uses."""


def item_costs(source: Source, place: int, cost: Any, fitted: pd.Index) -> tuple[np.ndarray, bool]:
    """The cost of the item and each rival, and whether any rival's had to be assumed. `fitted` are all the items."""
    given = cost if isinstance(cost, Mapping | pd.Series) else {source.items[place]: cost}
    costs = np.full(len(source.items), np.nan)
    found = positions(pd.Index(list(given.keys())), pd.Index(source.items))
    for at, (label, value) in zip(found, given.items(), strict=True):
        if number(value, "cost=") < 0:
            raise DataError(f"cost= is a marginal cost, so it cannot be negative, as it is for {show(label)}.")
        if at >= 0:
            costs[at] = value
            # A rival may be a loss leader, but not by this much.
            if value > 2 * source.mean_prices[at]:
                raise DataError(f"cost= of {show(label)} is {value:g}, over twice its mean price. Check its units.")
    labels = pd.Index(list(given.keys()))
    if np.isnan(costs).any() and (stray := labels[positions(labels, fitted) < 0]).size:
        raise DataError(f"cost= names {listing(stray)}, which the fit does not have. Correct the labels, or drop them.")
    if np.isnan(costs[place]):
        raise DataError(f"cost= must give the marginal cost of {show(source.items[place])}.")
    return np.where(np.isnan(costs), source.mean_prices * costs[place] / source.mean_prices[place], costs), bool(
        np.isnan(costs).any()
    )


def effects_of(offer: Offer, prices: Any, before: Any, after: Any) -> tuple[Any, ...]:
    """The fields of `Effects` by occasion, from quantities by `[..., item, occasion]` without and with the coupon."""
    margins = prices - offer.costs[:, None]
    baseline = before[..., offer.place, :] * margins[offer.place]
    redeemed = after[..., offer.place, :] * prices[offer.place] * offer.fraction_off
    own = after[..., offer.place, :] * margins[offer.place] - baseline
    return baseline, own - redeemed, ((after - before) * margins).sum(axis=-2) - own, redeemed


def shared_out(wanted: tuple[int, ...], count: int) -> tuple[int, ...]:
    """The draws that each part gets, if the fit has fewer than they ask for together."""
    return wanted if sum(wanted) <= count else tuple(max(1, part * count // sum(wanted)) for part in wanted)


def rival_prices(prices: np.ndarray, bought: np.ndarray, own: int) -> np.ndarray:
    """An index of `prices[row, item]`, weighted by how often each of the other items was `bought`."""
    logs = pd.DataFrame(np.log(prices))
    weights = np.bincount(bought[bought != own], minlength=prices.shape[1])
    return ((logs - logs.mean()).fillna(0) * weights).sum(axis=1).to_numpy() / max(weights.sum(), 1)


def known_history(history: History) -> History:
    """The occasions of fitted users on which the item was on offer."""
    return History(*(column[(history.user >= 0) & np.isfinite(history.price)] for column in history))
