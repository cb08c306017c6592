"""What a coupon does for each user of a nested factorization."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from structural.counterfactual.coupon_sources import (
    Effects,
    History,
    Offer,
    effects_of,
    known_history,
    rival_prices,
    shared_out,
)
from structural.errors import DataError
from structural.numerics.memory import require_memory
from structural.shopping import ShoppingData, ShoppingFit, economics
from structural.shopping.category_stage import sampled_occasions
from structural.shopping.comparison import overlap_findings
from structural.shopping.data import require_shopping_data
from structural.shopping.keys import positions
from structural.shopping.tastes import Moments
from structural.tables.frames import position

_OCCASIONS = 2**18


class CategoryShoppers:
    def __init__(self, fit: ShoppingFit, item: Any, outside_share: float | None, progress: bool) -> None:
        if outside_share is not None:
            raise DataError("This model knows who buys nothing, so it takes no outside_share=.")
        self._fit, self._progress, panel = fit, progress, fit.inputs(None).panel
        self._category = int(panel.category_of_item[position(item, panel.items, "item", "item=")])
        self._own = panel.items_of(self._category)
        self.users, self.items = panel.users, panel.items[self._own].tolist()
        self.mean_prices, self.trips = fit.design.reference_prices[self._own], float(panel.user_trips.sum())
        self.assumptions = ["Shoppers make the same trips, buy one unit at a time, and do not stock up for later."]

    def effects(self, offer: Offer, draws: tuple[int, ...], seed: int, tastes_from: Any = None) -> list[Effects]:
        fit = self._fit if tastes_from is None else self._from_trips(tastes_from, seed)
        inputs = fit.inputs(self._fit.data)
        panel = inputs.panel
        require_memory(
            8.0 * max(draws) * len(panel.users),
            f"{max(draws):,} draws for {len(panel.users):,} users",
            "Ask for fewer draws.",
        )
        occasions = sampled_occasions(panel, _OCCASIONS, np.random.default_rng(seed))
        seen = np.bincount(panel.occasion_user[occasions], panel.occasion_trips[occasions])
        trips = (panel.occasion_trips * (panel.user_trips / seen)[panel.occasion_user]).astype(np.float32)
        prices = np.where(panel.available, panel.prices, fit.design.reference_prices)[:, self._own].T.astype(np.float32)
        offer = offer._replace(costs=offer.costs.astype(np.float32))
        cut = prices * np.where(np.arange(len(prices)) == offer.place, 1 - offer.fraction_off, 1)[:, None]
        discounted = economics.price_term(
            cut, fit.design.reference_prices[self._own, None], fit.design.log_price
        ).astype(np.float32)

        def by_user(moments: Moments) -> np.ndarray:
            before, after = moments.probabilities(), moments.probabilities(discounted[:, moments.periods])
            return moments.by_user(
                np.stack(effects_of(offer, prices[:, moments.periods], before, after)) * trips[moments.occasions]
            )

        draws = shared_out(draws, fit.posterior.count)
        samplers = [fit.sampler(count, seed, sum(draws[:at])) for at, count in enumerate(draws)]
        return [
            Effects(*np.concatenate(fit.aisle(sampler, inputs, self._category).sweep(by_user, occasions), axis=-1))
            for sampler in samplers
        ]

    def history(self, data: ShoppingData, offer: Offer) -> History:
        inputs, item = self._fit.inputs(data), self._own.start + offer.place
        panel, period = inputs.panel, inputs.panel.occasion_period
        mine = panel.purchase_category == self._category
        occasion, place = panel.purchase_occasion[mine], panel.purchase_item[mine] - self._own.start
        margin = panel.prices[panel.purchase_period[mine], panel.purchase_item[mine]] - offer.costs[place]
        sums = (
            np.bincount(occasion, part, len(panel.occasion_user))
            for part in (place == offer.place, place != offer.place, margin * (place != offer.place))
        )
        rivals = rival_prices(panel.prices[:, self._own], place, offer.place)
        controls = np.column_stack([rivals, *inputs.controls[..., item]])[period]
        user = positions(panel.users, self.users)[panel.occasion_user]
        return known_history(History(user, period, panel.occasion_trips, panel.prices[period, item], controls, *sums))

    def halves(self, seed: int) -> tuple[ShoppingData, ShoppingData]:
        return self._fit.data.split(0.5, seed)

    def overlap(self, data: Any) -> list[Any]:
        return overlap_findings(self._fit.data, require_shopping_data(data, "held_out="))

    def demographics(self) -> tuple[pd.DataFrame, list[str]]:
        return self._fit.data.user_table(), list(self._fit.model.demographics)

    def _from_trips(self, data: ShoppingData, seed: int) -> ShoppingFit:
        fit = self._fit
        if fit.method == "svi" and fit.affinity is None:
            return fit.for_users(data, seed=seed, progress=self._progress)
        return dataclasses.replace(fit.model, affinity=None).fit(data, seed=seed, progress=self._progress)
