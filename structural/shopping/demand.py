"""Some categories of a fit as a `Demand`, for `counterfactual`. A consumer type is a user in a period."""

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
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)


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
    """`like` and `category` say whose parameters each of the market's items has, and which category it is in."""

    like: tuple[int, ...]
    category: tuple[int, ...]
    controls: tuple[str, ...]
    log_price: bool

    def types_per_block(self, items: int) -> int:
        return max(64, 2**17 // items)

    def quantities(self, parameters: DemandParameters, market: Market) -> Any:
        choice, odds = self._choose(parameters, market)
        bought = (choice.within * economics.logistic(odds)[:, :, None]).mean(axis=0)
        return bought[np.array(self.category), self._layout[1]].T

    def surplus_change(self, parameters: DemandParameters, before: Market, after: Market) -> Any:
        """The area beside the demand curves. An item that is not on offer is one whose price has risen without limit.

        First the items that go are priced out, then the prices of the others move, and last the items that are new or
        altered are valued as they were and as they are.
        """
        middle = before.replace(available=before.available & after.available)
        repriced = middle.replace(prices=after.prices)
        altered = after.available & ~before.available
        for name in self.controls:
            altered |= after.features[name] != before.features[name]
        ratios = jnp.where(middle.available, after.prices / before.prices, 1).clip(1e-6, 1e12)
        widest = jnp.take_along_axis(ratios, jnp.abs(jnp.log(ratios)).argmax(axis=1, keepdims=True), axis=1)
        moves = middle.available * (after.prices - before.prices) / jnp.where(widest == 1, 1, widest - 1)
        endless = jnp.full_like(widest, jnp.inf)
        legs = [
            (before, before.prices * (before.available & ~after.available), endless),
            (middle, moves, widest),
            (repriced, after.prices * (altered & middle.available), endless),
            (after, after.prices * (altered & after.available), endless),
        ]

        def area(leg: tuple[Market, Any, Any]) -> Any:
            return jax.lax.cond(leg[1].any(), lambda: self._area(parameters, *leg), lambda: 0 * widest[:, 0])

        return jnp.array([-1.0, -1.0, -1.0, 1.0]) @ jax.lax.map(
            area, jax.tree.map(lambda *parts: jnp.stack(parts), *legs)
        )

    def _area(self, parameters: DemandParameters, market: Market, step: Any, reach: Any) -> Any:
        """Of purchases over the prices `market.prices + step * (t - 1)`, for `t` from 1 to `reach`.

        Nodes are placed by `t ** -0.5`, in which demand is smooth however far the prices go.
        """
        length = reach**-0.5 - 1

        def spending(node: Any) -> Any:
            root = 1 + length * (node + 1) / 2
            bought = self.quantities(parameters, market.replace(prices=market.prices + step * (root**-2 - 1)))
            return (bought * step * -length / root**3).sum(axis=1)

        return _WEIGHTS @ jax.lax.map(spending, _NODES)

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
            tuple(market.like.tolist()), tuple(category.tolist()), design.controls.names, design.log_price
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
