"""What a coupon does for each user in a model of baskets. Its "rivals" are all the other items."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.counterfactual.coupon_sources import Effects, History, Offer, effects_of, known_history
from structural.errors import DataError
from structural.numerics.memory import require_memory
from structural.shopping import ShopperFit, ShoppingData
from structural.shopping.baskets.data import uncategorised
from structural.shopping.baskets.demand import BasketDemand
from structural.shopping.comparison import overlap_findings
from structural.shopping.keys import positions
from structural.shopping.latent.guides import each_draw

# A draw simulates a trip of every user over every item, so large fits get fewer draws than they ask for.
_CELLS, _MIN_DRAWS = 2**26, 32


class BasketShoppers:
    def __init__(self, fit: ShopperFit, outside_share: float | None, progress: bool) -> None:
        if outside_share is not None:
            raise DataError("Shopper knows who buys nothing, so it takes no outside_share=.")
        fit.require_prices()
        fit.require_pairs()
        self._fit, self._progress, market = fit, progress, fit.market()
        self.users, self.items = fit.data.panel.users, fit.items.tolist()
        self.mean_prices, self.trips = market.item_means(market.prices), float(len(fit.data.trips))
        self.assumptions = [
            "Shoppers make the same trips, buy one unit at a time, and do not stock up for later.",
            "rival_profit is that of the rest of the basket, and category_profit that of the whole basket.",
        ]

    def effects(self, offer: Offer, draws: tuple[int, ...], seed: int, tastes_from: Any = None) -> list[Effects]:
        fit = self._fit if tastes_from is None else self._fit.for_users(tastes_from, seed=seed, progress=self._progress)
        affordable = max(_MIN_DRAWS, _CELLS // (len(self.users) * len(self.items)))
        # With few users a draw holds several trips of each, so fewer draws tell as much about every one.
        trips = max(fit.crowd().size // len(self.users), 1)
        return [
            self._simulated(fit, offer, min(count, affordable, max(count // trips, _MIN_DRAWS)), len(draws) * seed + at)
            for at, count in enumerate(draws)
        ]

    def history(self, data: ShoppingData, offer: Offer) -> History:
        inputs = self._fit.shoppers(data).baskets.inputs
        panel, period = inputs.panel, inputs.panel.occasion_period
        own = panel.purchase_item == offer.place
        margin = panel.prices[panel.purchase_period, panel.purchase_item] - offer.costs[panel.purchase_item]
        sums = (np.bincount(panel.purchase_occasion, part, len(period)) for part in (own, ~own, margin * ~own))
        others = np.bincount(panel.purchase_item[~own], minlength=len(self.items))
        level = inputs.price_term @ others / max(others.sum(), 1)
        controls = np.column_stack([level, *inputs.controls[..., offer.place]])[period]
        user = positions(panel.users, self.users)[panel.occasion_user]
        return known_history(
            History(user, period, panel.occasion_trips, panel.prices[period, offer.place], controls, *sums)
        )

    def halves(self, seed: int) -> tuple[ShoppingData, ShoppingData]:
        return self._fit.data.split(0.5, seed)

    def overlap(self, data: Any) -> list[Any]:
        return overlap_findings(self._fit.data, uncategorised(data, "held_out="))

    def demographics(self) -> tuple[pd.DataFrame, list[str]]:
        return self._fit.data.user_table(), []

    def _missed_spillovers(self, focus: np.ndarray, draws: int, seed: int) -> np.ndarray:
        """By `[draw, item]`. They are centred, so that they widen the intervals and leave the plan as it was."""
        if (doubts := self._fit.doubts(focus)) is None:
            return np.zeros((draws, len(focus)))
        rng = np.random.default_rng([seed, 1])
        found = np.concatenate([doubts.spillovers(rng) for _ in range(draws)])
        return found - found.mean(axis=0)

    def _simulated(self, fit: ShopperFit, offer: Offer, draws: int, seed: int) -> Effects:
        """Each draw has a few trips of every user, whose periods and lengths are spread evenly over the draws."""
        require_memory(
            8.0 * draws * len(self.users), f"{draws:,} draws for {len(self.users):,} users", "Ask for fewer."
        )
        crowd = dataclasses.replace(fit.crowd(self._fit.data), focus=np.arange(len(self.items)) == offer.place)
        program, markets = crowd.program(BasketDemand.by_trip), (crowd.market, crowd.at_price(1 - offer.fraction_off))
        panel, users = crowd.shoppers.baskets.panel, len(self.users)
        missed = self._missed_spillovers(crowd.focus, draws, seed)
        chunks = -(-users // crowd.size)
        user = np.arange(chunks * crowd.size) % users
        weights, ends = (panel.user_trips / np.bincount(user))[user], np.cumsum(panel.occasion_trips)
        phases = np.random.default_rng(seed).random((2, len(user)))

        def by_user(at: int, rng: np.random.Generator) -> np.ndarray:
            draw, chunk = divmod(at, chunks)
            rows = slice(chunk * crowd.size, (chunk + 1) * crowd.size)
            own, (when, length) = user[rows], (phases[:, rows] + [[draw / draws], [draw * 0.6180339887498949]]) % 1
            trip = np.cumsum(panel.user_trips)[own] - (1 - when) * panel.user_trips[own]
            occasions = np.searchsorted(ends, trip, side="right")
            parameters = crowd.draw_for(occasions, weights[rows], length, rng, sort=False)
            trips, parameters = parameters.trips, jax.device_put(parameters)
            before, after = (np.asarray(program(parameters, market)) for market in markets)
            after = after + (after > 0) * (after - before)[:, offer.place, None] * missed[draw]
            found = effects_of(offer, crowd.market.prices[trips.period].T, before.T, after.T)
            return np.stack([np.bincount(own, part * trips.weight, users) for part in found])

        found = np.reshape(
            each_draw(by_user, draws * chunks, seed, "Coupons", self._progress), (draws, chunks, 4, users)
        )
        return Effects(*found.sum(axis=1).swapaxes(0, 1))
