"""What a coupon does for each user, from either kind of fit that knows its users."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from structural.choice import ChoiceData, ChoiceFit
from structural.choice.demand import ChoiceDemand
from structural.counterfactual.plan import number
from structural.errors import DataError, listing, show
from structural.numerics.batches import map_draws
from structural.numerics.memory import require_memory
from structural.results.result import Finding
from structural.shopping import ShoppingData, ShoppingFit, economics
from structural.shopping.category_stage import sampled_occasions
from structural.shopping.comparison import overlap_findings
from structural.shopping.data import require_shopping_data
from structural.shopping.keys import hashed, positions
from structural.shopping.tastes import Moments
from structural.tables.frames import position

_OCCASIONS = 2**18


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


def source_of(fit: Any, item: Any, outside_share: float | None, progress: bool) -> Source:
    if isinstance(fit, ShoppingFit):
        if outside_share is not None:
            raise DataError("This model knows who buys nothing, so it takes no outside_share=.")
        return _Shoppers(fit, item, progress)
    if isinstance(fit, ChoiceFit) and fit.specification.layout.tastes is not None and fit.data.users is not None:
        return _Panellists(fit, outside_share, progress)
    raise DataError(
        "Targeting needs each user's own tastes: fit NestedFactorization, or MixedLogit to data with user=."
    )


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


def _effects(offer: Offer, prices: Any, before: Any, after: Any) -> tuple[Any, ...]:
    """The fields of `Effects` by occasion, from quantities by `[..., item, occasion]` without and with the coupon."""
    margins = prices - offer.costs[:, None]
    baseline = before[..., offer.place, :] * margins[offer.place]
    redeemed = after[..., offer.place, :] * prices[offer.place] * offer.fraction_off
    own = after[..., offer.place, :] * margins[offer.place] - baseline
    return baseline, own - redeemed, ((after - before) * margins).sum(axis=-2) - own, redeemed


class _Shoppers:
    def __init__(self, fit: ShoppingFit, item: Any, progress: bool) -> None:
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
                np.stack(_effects(offer, prices[:, moments.periods], before, after)) * trips[moments.occasions]
            )

        draws = _shared_out(draws, fit.posterior.count)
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
        rivals = _rival_prices(panel.prices[:, self._own], place, offer.place)
        controls = np.column_stack([rivals, *inputs.controls[..., item]])[period]
        user = positions(panel.users, self.users)[panel.occasion_user]
        return _known(History(user, period, panel.occasion_trips, panel.prices[period, item], controls, *sums))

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


@dataclass
class _Panellists:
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
        fit, draws = self.fit, _shared_out(draws, self.fit.settings.chains * self.fit.settings.kept)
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
        controls = np.column_stack([_rival_prices(prices, chosen[rivals > 0], own), *features])
        user = positions(data.users, self.users)[data.user_of_case]
        return _known(History(user, user, counts, prices[:, own], controls, *sums))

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
    found = jnp.stack(_effects(offer, market.prices.T[inside], before, after)) * counts
    return jax.ops.segment_sum(found.T, user, users).T


def _shared_out(wanted: tuple[int, ...], count: int) -> tuple[int, ...]:
    """The draws that each part gets, if the fit has fewer than they ask for together."""
    return wanted if sum(wanted) <= count else tuple(max(1, part * count // sum(wanted)) for part in wanted)


def _rival_prices(prices: np.ndarray, bought: np.ndarray, own: int) -> np.ndarray:
    """An index of `prices[row, item]`, weighted by how often each of the other items was `bought`."""
    logs = pd.DataFrame(np.log(prices))
    weights = np.bincount(bought[bought != own], minlength=prices.shape[1])
    return ((logs - logs.mean()).fillna(0) * weights).sum(axis=1).to_numpy() / max(weights.sum(), 1)


def _known(history: History) -> History:
    return History(*(column[(history.user >= 0) & np.isfinite(history.price)] for column in history))
