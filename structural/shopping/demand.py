"""Some categories of a fit as a `Demand`, for `counterfactual`. A consumer type is a user in a period."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.demand.market import OBSERVED, Market
from structural.errors import DataError, listing, require_count
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads
from structural.results.result import Finding
from structural.shopping import economics
from structural.shopping.design import Inputs
from structural.shopping.forecasts import thinned

USER, PERIOD = OBSERVED + "user", OBSERVED + "period"
_CELLS, _MIN_TYPES, _MAX_TYPES = 2**20, 2**11, 2**15
# The point estimate is a mean over draws: at the mean of a user's tastes their rare purchases would be far too rare.
_POINT_NODES = 16
# Each draw holds its users' tastes, so a wide question gets fewer draws than it asks for.
_DRAWN_CELLS, _MIN_DRAWS = 2**26, 100


class DemandParameters(NamedTuple):
    """One draw, as a mean over a first axis of nodes. The last period is an average one.

    Attributes:
        taste, sensitivity: By `[node, item, user]`. Taste is at controls of zero.
        slopes: By `[node, item, control]`.
        appeal: By `[node, category, user]`.
        period: By `[node, category, period]`.
        nesting: By `[node, category, 1]`.
    """

    taste: Any
    sensitivity: Any
    slopes: Any
    appeal: Any
    period: Any
    nesting: Any
    reference_prices: Any


@dataclass(frozen=True)
class ShoppingDemand:
    """Attributes:
    like, category: For each of the market's items, whose parameters it has and which category it is in.
    valued: The items by whose price sensitivity utility is turned into money, when more than prices change.
    """

    like: tuple[int, ...]
    category: tuple[int, ...]
    controls: tuple[str, ...]
    log_price: bool
    valued: tuple[int, ...] = ()

    @property
    def has_surplus(self) -> bool:
        return bool(self.valued)

    def types_per_block(self, items: int) -> int:
        return max(64, 2**17 // items)

    def quantities(self, parameters: DemandParameters, market: Market) -> Any:
        choice, odds = self._choose(parameters, market)
        bought = (choice.within * economics.logistic(odds)[:, :, None]).mean(axis=0)
        return bought[np.array(self.category), self._layout[1]].T

    def surplus(self, parameters: DemandParameters, market: Market) -> Any:
        """The log-sum over the marginal utility of money. That differs by item, so it is the `valued` items' mean."""
        odds, user = self._choose(parameters, market)[1], market.features[USER][:, 0].astype(int)
        source, category = np.array(self.like)[list(self.valued)], np.array(self.category)[list(self.valued)]
        taste, sensitivity = (part[:, source].astype(float) for part in (parameters.taste, parameters.sensitivity))
        total = 0.0
        for at in np.unique(category):
            shares = jax.nn.softmax(taste[:, category == at], axis=1)
            money = sensitivity[:, category == at] / parameters.reference_prices[source[category == at], None]
            money = parameters.nesting[:, at] * (shares * money).sum(axis=1)
            total += (jax.nn.softplus(odds[:, at]) / money[:, user]).mean(axis=0)
        return total

    def _choose(self, parameters: DemandParameters, market: Market) -> tuple[economics.Choice, Any]:
        """By `[node, category, place, type]`, and the log-odds of buying by `[node, category, type]`."""
        parameters = jax.tree.map(lambda leaf: leaf.astype(market.prices.dtype), parameters)
        user, period = (market.features[name][:, 0].astype(int) for name in (USER, PERIOD))
        like, places = np.array(self.like), self._layout[0]
        reference = parameters.reference_prices[like, None]
        prices = jnp.where(market.available.T, market.prices.T, reference)
        utility = economics.utility(
            parameters.taste[:, like][..., user],
            parameters.sensitivity[:, like][..., user],
            economics.price_term(prices, reference, self.log_price),
            parameters.slopes[:, like],
            [market.features[name].T for name in self.controls],
        )
        choice = economics.choose(utility[:, places], market.available.T[places] & (places >= 0)[..., None])
        appeal = parameters.appeal[..., user] + parameters.period[..., period]
        return choice, economics.purchase_odds(appeal, parameters.nesting, choice.inclusive)

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """The item at each `[category, place]`, or -1, and the place of each item."""
        category = np.array(self.category)
        place = np.array([np.sum(category[:at] == own) for at, own in enumerate(category)])
        places = np.full((category.max() + 1, place.max() + 1), -1)
        places[category, place] = np.arange(len(category))
        return places, place


@dataclass(frozen=True, eq=False)
class CategoryDemand:
    """What `ShoppingFit.within` returns: a fit, for `counterfactual`, of these categories on the trips of `inputs`."""

    fit: Any
    inputs: Inputs
    categories: tuple[int, ...]
    valued: tuple[int, ...] = ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.fit.findings

    @cached_property
    def items(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.inputs.panel.category_of_item, self.categories))

    @cached_property
    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The occasions that stand for all, and their trips."""
        return thinned(self.inputs.panel, int(np.clip(_CELLS // len(self.items), _MIN_TYPES, _MAX_TYPES)))

    def market(self, data: Any = None) -> Market:
        if data is not None:
            raise DataError("For the market of other trips, call fit.within(data=...).market().")
        design, panel, (occasions, trips) = self.fit.design, self.inputs.panel, self.sample
        period, user = (
            panel.occasion_period[occasions],
            np.unique(panel.occasion_user[occasions], return_inverse=True)[1],
        )
        cells = (period[:, None], self.items)
        controls = self.inputs.controls[:, *cells] + design.reference_controls[:, None, self.items]
        features = dict(zip(design.controls.names, controls, strict=True)) | {
            USER: user[:, None],
            PERIOD: period[:, None],
        }
        prices = np.where(panel.available[cells], panel.prices[cells], design.reference_prices[self.items])
        return Market(
            panel.items[self.items], prices, available=panel.available[cells], features=features, weights=trips
        )

    def one_price_market(self, market: Market) -> tuple[Market, list[str]]:
        market = market.averaged(self.fit.design.controls.names)
        average = np.full_like(market.features[PERIOD], len(self.inputs.panel.periods))
        stocked = np.broadcast_to(market.available.any(axis=0), market.available.shape)
        note = (
            "It is an average period, with promotions at their means and every item in stock. Users keep their tastes."
        )
        return market.replace(features=market.features | {PERIOD: average}, available=stocked).distinct(), [note]

    def demand_for(self, market: Market, evaluations: int = 1) -> ShoppingDemand:
        design, known = self.fit.design, tuple(self.inputs.panel.items[self.items])
        if market.items[: len(known)] != known or USER not in market.features or np.max(market.like) >= len(known):
            raise DataError(f"The market's items must be {listing(known, 10)}, in that order. Start from fit.market().")
        category = np.searchsorted(self.categories, design.category_of_item[self.items])[market.like]
        return ShoppingDemand(
            tuple(market.like.tolist()), tuple(category.tolist()), design.controls.names, design.log_price, self.valued
        )

    def parameter_draws(self, draws: int, seed: int = 0) -> DemandParameters:
        require_count("draws", draws, 0)
        users = np.unique(self.inputs.panel.occasion_user[self.sample[0]])
        affordable = max(_MIN_DRAWS, _DRAWN_CELLS // (len(users) * len(self.items)))
        sampler, design = self.fit.sampler(min(draws, affordable) or _POINT_NODES, seed), self.fit.design
        what = f"{sampler.draws:,} draws of {len(users):,} users' tastes for {len(self.items):,} items"
        require_memory(2.5 * (sampler.draws + 64) * len(users) * len(self.items), what, "Ask for fewer draws.")
        parts = []
        for category in self.categories:
            aisle = self.fit.aisle(sampler, self.inputs, category)
            found = map_threads(aisle.tastes, aisle.chunks(users))
            taste, sensitivity, _, appeal = (np.concatenate(part, axis=-1) for part in zip(*found, strict=True))
            taste -= (aisle.slopes @ design.reference_controls[:, aisle.items]).mT.astype(np.float32)
            average = np.average(aisle.period_effects, axis=1, weights=self.inputs.panel.period_trips)
            period = np.column_stack([aisle.period_effects, average])
            slopes = np.repeat(aisle.slopes, len(aisle.items), axis=1)
            parts.append((taste, sensitivity, slopes, appeal[:, None], period[:, None], aisle.nesting[:, None]))
        joined = [np.expand_dims(np.concatenate(part, axis=1), int(draws > 0)) for part in zip(*parts, strict=True)]
        return DemandParameters._make([*joined, np.tile(design.reference_prices[self.items], (len(joined[0]), 1))])

    def valuing(self, items: np.ndarray) -> "CategoryDemand":
        return dataclasses.replace(self, valued=tuple(np.flatnonzero(items).tolist()))
