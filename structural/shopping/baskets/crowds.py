"""The trips that stand for all the others in each draw of a simulation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import gammaincinv

from structural.demand.market import Market
from structural.numerics.compilation import Compiled, compiled
from structural.shopping.baskets import economics
from structural.shopping.baskets.demand import BasketDemand, BasketParameters, Trips
from structural.shopping.baskets.tastes import Shoppers, next_utility
from structural.shopping.design import Design
from structural.shopping.latent.guides import sampled

_CELLS, _MIN_TRIPS, _MAX_TRIPS = 2**20, 2**8, 2**10


@dataclass(frozen=True, eq=False)
class Crowd:
    """Shoppers who are to be asked about the items in `focus`."""

    design: Design
    shoppers: Shoppers
    focus: np.ndarray

    @property
    def demand(self) -> BasketDemand:
        return BasketDemand(self.design.controls.names)

    @property
    def size(self) -> int:
        return int(np.clip(2 ** (max(_CELLS // len(self.focus), 1).bit_length() - 1), _MIN_TRIPS, _MAX_TRIPS))

    @cached_property
    def market(self) -> Market:
        inputs, design = self.shoppers.baskets.inputs, self.design
        panel, controls = inputs.panel, inputs.controls + design.reference_controls[:, None]
        return Market(
            panel.items,
            np.where(panel.available, panel.prices, design.reference_prices),
            available=panel.available,
            features=dict(zip(design.controls.names, controls, strict=True)),
            weights=panel.period_trips,
        )

    def at_price(self, factor: float) -> Market:
        """With the prices in focus multiplied by `factor`."""
        return self.market.replace(prices=self.market.prices * np.where(self.focus, factor, 1))

    def program(self, method: Any) -> Compiled:
        """A method of the demand, compiled for this crowd's draws."""
        return compiled(method, self.demand, self.draw(np.random.default_rng(0)), self.market)

    def draw(self, rng: np.random.Generator) -> BasketParameters:
        """Trips are sampled with a lean to the users who buy the items in focus."""
        occasions, weights = sampled(self.shoppers.baskets.panel.occasion_trips, self._interest, self.size, rng)
        # Lengths are spread evenly over the weights, which takes most of the noise out of a weighted mean.
        ranks = np.argsort(np.argsort(weights))
        return self.draw_for(occasions, weights, (_scattered(self.size)[ranks] + rng.random()) % 1, rng, sort=True)

    def draw_for(
        self, occasions: np.ndarray, weights: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator, *, sort: bool
    ) -> BasketParameters:
        """A trip for each occasion, whose length is at that quantile. Sorted by size, they simulate faster."""
        shoppers, design = self.shoppers, self.design
        panel, horizon = shoppers.baskets.panel, shoppers.tastes.horizon
        (users, user), period = (
            np.unique(panel.occasion_user[occasions], return_inverse=True),
            panel.occasion_period[occasions],
        )
        values, taste = shoppers.drawn(users, rng)
        links, shape = shoppers.tastes.links(values), float(np.exp(values["log_checkout_shape"][0, 0]))
        level, lengths = taste[user] + economics.season(values, period), gammaincinv(shape, quantiles) / shape
        if shoppers.tastes.never_empty:
            # Each recorded trip stands also for those that ended empty, which a lower price could have filled.
            nothing = np.zeros((len(user), 1), np.float32)
            appeal = shoppers.appeal(values, taste, user, period)
            first = economics.rates(next_utility(appeal, links, 0 * appeal, nothing, horizon))
            weights = weights / np.maximum(economics.chance_of_any(first.sum(axis=1), shape), 1e-3)
        order = np.argsort(lengths * economics.rates(taste).sum(axis=1)[user]) if sort else np.arange(len(user))
        trips = Trips(
            period[order],
            weights[order].astype(np.float32),
            level[order],
            economics.sensitivity(values)[user[order]],
            lengths[order].astype(np.float32),
            rng.standard_exponential(level.shape, np.float32),
            rng.random(len(user), np.float32),
        )
        slopes = (economics.control_slopes(values) / design.controls.spread).astype(np.float32)
        usual = (design.reference_prices, design.reference_controls)
        return BasketParameters(trips, links, slopes, *usual, horizon, self.focus)

    @cached_property
    def _interest(self) -> np.ndarray:
        panel = self.shoppers.baskets.panel
        parts = np.array_split(np.arange(len(panel.users)), -(-len(panel.users) * len(self.focus) // _CELLS))
        wanted = self.focus if self.focus.any() else ~self.focus
        rates = np.concatenate([economics.rates(self.shoppers.typical(part)[1]) @ wanted for part in parts])
        return (rates / (1 + rates / wanted.sum()))[panel.occasion_user].astype(float)


def _scattered(count: int) -> np.ndarray:
    """The multiples of `1 / count`, in an order that leaves neighbours far apart."""
    return np.argsort(np.argsort(np.arange(count) * 0.6180339887498949 % 1)) / count
