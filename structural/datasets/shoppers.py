"""A grocery panel simulated from the nested factorization, with its true parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads
from structural.shopping import ShoppingData, economics

_MAILER, _DAYS = 0.5, 7


@dataclass(frozen=True, eq=False)
class ShoppingTruth:
    """The parameters behind `simulate_shopping`. Labels are positions, and categories are in order.

    utility = taste[item, user] - sensitivity[item, user] * log(price / regular[item]) + mailer * (0 or 1)
    P(buy in category c) = logistic(appeal[c, user] + period[c, t] + nesting[c] * log sum exp(utility))
    """

    taste: np.ndarray
    sensitivity: np.ndarray
    regular: np.ndarray
    mailer: float
    appeal: np.ndarray
    period: np.ndarray
    nesting: np.ndarray


def simulate_shopping(
    users: int = 400,
    categories: int = 4,
    items: int = 5,
    periods: int = 30,
    *,
    trips: float = 30.0,
    purchase_rate: float = 0.3,
    out_of_stock: float = 0.02,
    truth: bool = False,
    seed: int = 0,
) -> Any:
    """`ShoppingData` with weekly deals, a `mailer` control, stock-outs, a `day` for each trip and users' `income`.

    Args:
        users, categories, periods: How many.
        items: In each category.
        trips: Per user, on average.
        purchase_rate: Roughly the part of trips on which a category is bought.
        out_of_stock: The part of item-periods that are unavailable.
        truth: Return the data and their `ShoppingTruth`.
        seed: The same seed gives the same panel.
    """
    for name, value in {"users": users, "categories": categories, "items": items, "periods": periods}.items():
        require_count(name, value, 1)
    require_count("seed", seed, 0)
    if not (trips >= 1 and 0 < purchase_rate < 1 and 0 <= out_of_stock < 1):
        raise DataError("trips= is at least 1, and purchase_rate= and out_of_stock= are fractions.")
    require_memory(
        users * (trips * (20 + 12 * categories * purchase_rate) + 3 * truth * categories * items),
        "This panel",
        "Simulate a smaller one.",
    )
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(users, dtype=np.int32), 1 + rng.poisson((trips - 1) * rng.gamma(4, 0.25, users)))
    day = rng.integers(periods * _DAYS, size=len(user), dtype=np.int32)
    world = _World(
        user,
        day // _DAYS,
        periods,
        items,
        purchase_rate,
        out_of_stock,
        rng.standard_normal((8, users)),
        0.1 * rng.standard_normal(periods),
    )
    parts = map_threads(lambda own: world.category(own, truth), rng.spawn(categories))
    prices, mailer, bought, chosen, truths = zip(*parts, strict=True)
    labels = np.arange(categories * items)
    grid = {
        "item": np.repeat(labels, periods),
        "period": np.tile(np.arange(periods), len(labels)),
        "price": np.ravel(prices),
        "mailer": np.ravel(mailer),
    }
    data = ShoppingData(
        trips=pd.DataFrame({"trip": np.arange(len(user)), "user": user, "period": world.period, "day": day}),
        purchases=pd.DataFrame(
            {
                "trip": np.concatenate(bought),
                "item": np.concatenate([own + at * items for at, own in enumerate(chosen)]),
            }
        ),
        prices=pd.DataFrame(grid).dropna(),
        items=pd.DataFrame(
            {"item": labels, "category": [f"c{at:0{len(str(categories - 1))}}" for at in labels // items]}
        ),
        users=pd.DataFrame({"user": np.arange(users), "income": world.traits[0].round(2)}),
    )
    if not truth:
        return data
    taste, sensitivity, regular, appeal, period, nesting = map(np.array, zip(*truths, strict=True))
    taste, sensitivity, regular = map(np.concatenate, (taste, sensitivity, regular))
    return data, ShoppingTruth(taste, sensitivity, regular, _MAILER, appeal, period, nesting)


@dataclass(frozen=True)
class _World:
    """`traits[:, user]` are income, then factors: three of taste, two of sensitivity and two of appeal."""

    user: np.ndarray
    period: np.ndarray
    periods: int
    items: int
    purchase_rate: float
    out_of_stock: float
    traits: np.ndarray
    season: np.ndarray

    def category(self, rng: np.random.Generator, keep: bool) -> tuple[Any, ...]:
        shape, traits = (self.items, self.periods), self.traits
        regular, deal = np.exp(rng.normal(1.0, 0.3, self.items)).round(2), rng.random(shape) < 0.25
        prices = (regular[:, None] * (1 - deal * rng.uniform(0.1, 0.4, shape))).round(2)
        mailer, available = rng.random(shape) < np.where(deal, 0.5, 0.05), rng.random(shape) >= self.out_of_stock
        loadings = rng.standard_normal((self.items, 4)) * [0.2, 0.5, 0.5, 0.5]
        taste = (
            rng.normal(0, 0.6, (self.items, 1))
            + np.einsum("ik,ku->iu", loadings, traits[:4])
            + 0.7 * rng.standard_normal((self.items, traits.shape[1]))
        )
        by_user = -0.2 * traits[0] + 0.4 * traits[4] + rng.normal(0, 0.25) * traits[5]
        sensitivity = np.exp(rng.normal(0.7, 0.2) + rng.normal(0, 0.15, (self.items, 1)) + by_user)
        nesting, period = rng.uniform(0.3, 0.8), self.season + 0.1 * rng.standard_normal(self.periods)
        level = np.log(self.purchase_rate / (1 - self.purchase_rate)) - 0.5 + rng.normal(0, 0.2)
        appeal = level + 0.4 * traits[6] + rng.normal(0, 0.4) * traits[7] + 0.5 * rng.standard_normal(traits.shape[1])
        reference = economics.choose(taste, True).inclusive
        price_term = economics.price_term(prices, regular[:, None], True)

        # Most trips buy nothing. A cheap ceiling on the odds settles those without evaluating any item.
        luck, user, week = rng.logistic(size=len(self.user)), self.user, self.period
        steepest = nesting * sensitivity.max(axis=0)
        trips = np.flatnonzero(
            luck
            < appeal[user]
            + (period + nesting * _MAILER)[week]
            + steepest[user] * np.maximum(-price_term.min(axis=0), 0)[week]
        )
        user, week = user[trips], week[trips]
        utility = economics.utility(
            taste[:, user], sensitivity[:, user], price_term[:, week], np.array([[_MAILER]]), [mailer[:, week]]
        )
        choice, appeal = economics.choose(utility, available[:, week]), appeal - nesting * reference
        buys = luck[trips] < economics.purchase_odds(appeal[user] + period[week], nesting, choice.inclusive)
        cumulative = np.cumsum(choice.within[:, buys], axis=0)
        chosen = (cumulative < (1 - rng.random(buys.sum())) * cumulative[-1]).sum(axis=0)
        found = (taste, sensitivity, regular, appeal, period, nesting) if keep else None
        return (
            np.where(available, prices, np.nan),
            mailer.astype(int),
            trips[buys].astype(np.int32),
            chosen.astype(np.int32),
            found,
        )
