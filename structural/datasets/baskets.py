"""Baskets simulated from `Shopper`, with planted complements, substitutes and items that the same people like."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.demand.market import Market
from structural.errors import DataError, require_count
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.shopping import ShoppingData
from structural.shopping.baskets.demand import BasketDemand, BasketParameters, Trips
from structural.shopping.baskets.economics import Links
from structural.shopping.latent.guides import each_draw

_PLANTED = {
    "complements": (("pasta", "sauce"), ("hot dogs", "buns")),
    "substitutes": (("cola", "own-brand cola"), ("butter", "margarine")),
    "co_liked": (("cat food", "cat litter"), ("tofu", "oat milk")),
}
_NAMED = [item for pairs in _PLANTED.values() for pair in pairs for item in pair]
_COMPLEMENT, _SUBSTITUTE, _MAILER, _CELLS = 2.0, -2.5, 0.3, 2**21
_DEMAND = BasketDemand(("mailer",))


@dataclass(frozen=True, eq=False)
class BasketTruth:
    """The parameters behind `simulate_baskets`.

    Attributes:
        complements, substitutes, co_liked: The planted pairs. The last are liked by the same users, and no more.
        taste, sensitivity: By `[user, item]`, at the `regular` prices.
        season: By `[period, item]`.
        market: Prices and the mailer, with periods as its types.
        user, period: Of each trip.
    """

    complements: tuple[tuple[str, str], ...]
    substitutes: tuple[tuple[str, str], ...]
    co_liked: tuple[tuple[str, str], ...]
    taste: np.ndarray
    sensitivity: np.ndarray
    season: np.ndarray
    regular: np.ndarray
    links: Links
    horizon: np.ndarray
    checkout_shape: float
    market: Market
    user: np.ndarray
    period: np.ndarray

    @property
    def interactions(self) -> pd.DataFrame:
        """What `ShopperFit.complementarity` estimates."""
        items = np.arange(len(self.regular))
        return pd.DataFrame(self.links.between(items, items), self.market.items, self.market.items)

    @in_float64
    def elasticities(self, item: Any, trips: int = 2**16, seed: int = 0) -> pd.Series:
        """Of every item's purchases to one item's price, between 10% below and above it, from that many trips."""
        rng, focus = np.random.default_rng(seed), np.array([label == item for label in self.market.items])
        parameters = self.parameters(np.resize(rng.permutation(len(self.user)), trips), focus, rng)
        program = compiled(BasketDemand.by_trip, _DEMAND, parameters, self.market)
        markets = (self.market.replace(prices=self.market.prices * np.exp(step * focus)) for step in (-0.1, 0.1))
        low, high = (np.asarray(program(parameters, market)).sum(axis=0, dtype=float) for market in markets)
        return pd.Series(np.log(high / low) / 0.2, self.market.items, name="elasticity")

    def parameters(self, trips: np.ndarray, focus: np.ndarray, rng: np.random.Generator) -> BasketParameters:
        user, period, shape = self.user[trips], self.period[trips], self.checkout_shape
        level, count = self.taste[user] + self.season[period], len(trips)
        lengths = (rng.standard_gamma(shape, count) / shape).astype(np.float32)
        chance = (rng.standard_exponential(level.shape, np.float32), rng.random(count, np.float32))
        own = Trips(period, np.full(count, 1 / count, np.float32), level, self.sensitivity[user], lengths, *chance)
        slopes = np.full((len(focus), 1), _MAILER, np.float32)
        return BasketParameters(own, self.links, slopes, self.regular, 0 * slopes.T, self.horizon, focus)


@in_float64
def simulate_baskets(
    users: int = 300,
    items: int = 20,
    periods: int = 30,
    *,
    trips: float = 30.0,
    basket_size: float = 2.5,
    checkout_shape: float = 1.0,
    look_ahead: bool = False,
    truth: bool = False,
    seed: int = 0,
) -> Any:
    """`ShoppingData` of whole baskets, with weekly deals and a `mailer` control.

    Pasta and sauce are complements, as are hot dogs and buns. Cola and own-brand cola are substitutes, as are butter
    and margarine. Cat food and cat litter are liked by the same users but do not interact, like tofu and oat milk.

    Args:
        users, items, periods: How many. There are at least 12 items.
        trips: Per user, on average.
        basket_size: Roughly the mean number of items.
        checkout_shape: Of the length of trips: 1 makes checkout a logit alternative.
        look_ahead: Whether shoppers think ahead to the planted items.
        truth: Return the data and their `BasketTruth`.
        seed: The same seed gives the same baskets.
    """
    for name, value, least in (
        ("users", users, 1),
        ("items", items, len(_NAMED)),
        ("periods", periods, 1),
        ("seed", seed, 0),
    ):
        require_count(name, value, least)
    if not (trips >= 1 and 0 < basket_size < items / 2 and checkout_shape > 0):
        raise DataError("trips= is at least 1, basket_size= is below half the items, and checkout_shape= is positive.")
    require_memory(3.0 * users * (items + 4 * trips * basket_size), f"Baskets of {users:,} users", "Ask for fewer.")
    rng = np.random.default_rng(seed)
    world = _world(users, items, periods, trips, basket_size, checkout_shape, look_ahead, rng)
    labels, market = np.array(world.market.items, object), world.market
    trip, item = _purchases(world, seed)
    cells = {"item": np.tile(labels, periods), "period": np.repeat(np.arange(periods), items)}
    data = ShoppingData(
        pd.DataFrame({"trip": np.arange(len(world.user)), "user": world.user, "period": world.period}),
        pd.DataFrame({"trip": trip, "item": labels[item]}),
        pd.DataFrame(cells | {"price": market.prices.ravel(), "mailer": market.features["mailer"].ravel()}),
    )
    return (data, world) if truth else data


def _world(
    users: int, items: int, periods: int, trips: float, size: float, shape: float, ahead: bool, rng: np.random.Generator
) -> BasketTruth:
    labels = [*_NAMED, *(f"item {at}" for at in range(len(_NAMED), items))]
    popularity = np.append(np.full(len(_NAMED), np.log(items / 20) / 2), rng.normal(-0.3, 0.6, items - len(_NAMED)))
    taste = popularity + rng.normal(0, 0.3, (users, 1)) + rng.normal(size=(users, 3)) @ rng.normal(0, 0.3, (3, items))
    taste[:, 8:12] += np.repeat(rng.normal(0, 1.2, (users, 2)), 2, axis=1) - 0.7
    taste += np.log(size / np.exp(taste).sum(axis=1).mean())
    sensitivity = 2 * np.exp(rng.normal(0, 0.25, items) + rng.normal(0, 0.2, (users, 1)))
    season = np.outer(np.sin(2 * np.pi * np.arange(periods) / periods), rng.normal(0, 0.2, items))
    regular, deal = rng.uniform(1, 5, items).round(2), rng.random((periods, items)) < 0.25
    prices = (regular * np.where(deal, rng.uniform(0.6, 0.85, deal.shape), rng.uniform(0.95, 1.1, deal.shape))).round(2)
    mailer = rng.random(deal.shape) < np.where(deal, 0.5, 0.05)
    partners, strengths, no_factors = (
        np.full((items, 1), -1),
        np.zeros((items, 1), np.float32),
        np.zeros((items, 0), "f"),
    )
    partners[:8, 0], strengths[:8, 0] = np.arange(8) ^ 1, np.repeat([_COMPLEMENT, _SUBSTITUTE], 4)
    user = np.repeat(np.arange(users), 1 + rng.poisson(trips - 1, users))
    period = rng.integers(periods, size=len(user))
    return BasketTruth(
        _PLANTED["complements"],
        _PLANTED["substitutes"],
        _PLANTED["co_liked"],
        taste.astype(np.float32),
        sensitivity.astype(np.float32),
        season.astype(np.float32),
        regular,
        Links(no_factors, no_factors, partners, strengths),
        np.arange(len(_NAMED) * ahead),
        shape,
        Market(labels, prices, features={"mailer": mailer}),
        user,
        period,
    )


def _purchases(world: BasketTruth, seed: int) -> np.ndarray:
    """The trip and the item of each."""
    count, nothing = len(world.user), np.zeros(len(world.regular), bool)
    size = min(2**10, 2 ** (max(_CELLS // len(nothing), 1).bit_length() - 1))
    example = world.parameters(np.zeros(size, int), nothing, np.random.default_rng(0))
    program = compiled(BasketDemand.walks, _DEMAND, example, world.market)

    def chunk(at: int, rng: np.random.Generator) -> np.ndarray:
        trips = np.arange(at * size, (at + 1) * size)
        bought = np.asarray(program(world.parameters(trips % count, nothing, rng), world.market)[0])
        trip, item = np.nonzero(bought[trips < count])
        return np.stack([trips[trip], item])

    return np.hstack(each_draw(chunk, -(-count // size), seed + 1, "Simulating"))
