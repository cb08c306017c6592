"""What a coupon does for each user of a mixed logit that was fitted to a panel."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from structural.choice import ChoiceData, ChoiceFit
from structural.choice.demand import ChoiceDemand
from structural.counterfactual.coupon_sources import (
    Effects,
    History,
    Offer,
    effects_of,
    known_history,
    rival_prices,
    shared_out,
)
from structural.counterfactual.plan import number
from structural.errors import DataError
from structural.numerics.batches import map_draws
from structural.results.result import Finding
from structural.shopping.keys import hashed, positions


@dataclass
class Panellists:
    fit: ChoiceFit
    outside_share: float | None
    progress: bool

    def __post_init__(self) -> None:
        design, share = self.fit.specification.design, self.outside_share
        if not design.price_terms:
            raise DataError("The model has no price. Name it with price= in ChoiceData, and use it in the formula.")
        if share is not None and (design.outside is not None or not 0 <= number(share, "outside_share=") < 1):
            raise DataError("outside_share= is a fraction from 0 up to 1, for data with no outside good of their own.")
        self._market = design.market(self.fit.data)
        self._inside = np.flatnonzero(self._market.inside)
        self.users: pd.Index = self.fit.data.users
        self.items = [design.items[at] for at in self._inside]
        self.mean_prices = self._market.item_means(self._market.prices)[self._inside]
        self.trips = float(self._counts(self.fit.data).sum())
        self.assumptions = ["The coupon only moves purchases between the items; outside_share= lets it add some."] * (
            design.outside is None and not share
        )
        self.assumptions += [f"Without the coupon, {share:.0%} of occasions end with no purchase."] if share else []

    def effects(self, offer: Offer, draws: tuple[int, ...], seed: int, tastes_from: Any = None) -> list[Effects]:
        fit, draws = self.fit, shared_out(draws, self.fit.settings.chains * self.fit.settings.kept)
        parameters = fit.user_parameters(fit.data if tastes_from is None else tastes_from, sum(draws), seed)
        shared = (self._market, offer, fit.data.user_of_case, self._counts(fit.data), self.outside_share or None)
        task = (ChoiceDemand(fit.specification), len(self.users))
        found = map_draws(_panel_effects, task, parameters, shared, description="Coupons", progress=self.progress)
        return [Effects(*part.swapaxes(0, 1)) for part in np.split(found, np.cumsum(draws)[:-1])]

    def history(self, data: ChoiceData, offer: Offer) -> History:
        design, counts = self.fit.specification.design, self._counts(data)
        market, own = design.market(data), self._inside[offer.place]
        chosen = design.item_positions(data)[data.chosen_rows]
        margins = np.zeros(market.prices.shape)
        margins[:, self._inside] = market.prices[:, self._inside] - offer.costs
        rivals = counts * ((chosen != own) & market.inside[chosen])
        sums = (counts * (chosen == own), rivals, rivals * margins[np.arange(len(chosen)), chosen])
        prices = np.where(market.available & (market.prices > 0), market.prices, np.nan)
        features = [values[:, min(own, values.shape[1] - 1)] for values in market.features.values()]
        controls = np.column_stack([rival_prices(prices, chosen[rivals > 0], own), *features])
        user = positions(data.users, self.users)[data.user_of_case]
        return known_history(History(user, user, counts, prices[:, own], controls, *sums))

    def halves(self, seed: int) -> tuple[ChoiceData, ChoiceData]:
        first = hashed(seed, np.arange(len(self.fit.data.cases))) < 0.5
        return self.fit.data.of_cases(first), self.fit.data.of_cases(~first)

    def overlap(self, data: Any) -> list[Any]:
        if not isinstance(data, ChoiceData) or data.users is None or data.chosen_rows is None:
            raise DataError("held_out= takes ChoiceData with user= and chosen=.")
        design = self.fit.specification.design

        def keys(own: ChoiceData) -> pd.Series:
            users = pd.Index(own.users).astype(str)[own.user_of_case]
            cases = pd.DataFrame(design.market(own).prices).assign(
                user=users, case=own.cases.to_flat_index().astype(str)
            )
            return pd.util.hash_pandas_object(
                cases.assign(chosen=design.item_positions(own)[own.chosen_rows]), index=False
            )

        # Case labels may restart in another table, so a few can match by chance.
        if (shared := keys(data).isin(keys(self.fit.data)).mean()) < 0.1:
            return []
        return [
            Finding(f"{shared:.0%} of the held-out cases were also fitted, which flatters the results.", problem=True)
        ]

    def demographics(self) -> tuple[pd.DataFrame, list[str]]:
        features = {name: values[:, 0] for name, values in self._market.features.items() if values.shape[1] == 1}
        table = pd.DataFrame(features, range(len(self.fit.data.cases))).groupby(self.fit.data.user_of_case).mean()
        return table.set_axis(self.users), list(features)

    @staticmethod
    def _counts(data: ChoiceData) -> np.ndarray:
        return data.weights if data.weights_are_counts and data.weights is not None else np.ones(len(data.cases))


def _panel_effects(task: tuple[ChoiceDemand, int], parameters: Any, shared: Any) -> Any:
    (demand, users), (market, offer, user, counts, share) = task, shared
    parameters, inside = (
        parameters._replace(normals=parameters.normals[:, user, None]),
        jnp.flatnonzero(market.inside, size=len(offer.costs)),
    )
    if share is not None:
        parameters = demand.with_outside(parameters, market, share)
        counts = counts / (1 - share)
    cut = market.replace(prices=market.prices.at[:, inside[offer.place]].multiply(1 - offer.fraction_off))
    before, after = (demand.quantities(parameters, world).T[inside] for world in (market, cut))
    found = jnp.stack(effects_of(offer, market.prices.T[inside], before, after)) * counts
    return jax.ops.segment_sum(found.T, user, users).T
