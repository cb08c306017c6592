"""Which item is chosen, and when, as a row-wise objective.

People who like an item, or who watch prices, come to the category when it is on deal. Fitting choices alone would
credit their tastes to the deal, and overstate sensitivity. So at every step each purchase is matched with a random trip
of the same user, as `timing` describes.

The residual is kept only where a user has bought in the category. Elsewhere the data say nothing, so its guide is its
prior and adds nothing to the bound.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from structural.inference.rowwise import Noise, ranges, rows_of
from structural.shopping import economics, timing
from structural.shopping.blocks import Shelves, padded
from structural.shopping.design import Design, Inputs
from structural.shopping.residuals import SetSums
from structural.shopping.stage import Derivatives, Stage, add_up, take
from structural.shopping.structure import Structure

# No sane utility comes near this, and float32 overflows a little beyond it.
_MAX_UTILITY = 70.0


class Purchases(NamedTuple):
    """A row for each purchase and each shelf of its category. A pair is a user and a shelf.

    Attributes:
        pairs: `slot * shelves + shelf` of each pair.
        sets: From 1, the same for one user's pairs in one category.
        trip_periods: Of the block's trips, user by user.
        offer: `period * shelves + shelf`.
        chosen: One more than the place of the item that was bought; 0 if it is on another shelf.
        purchase: From 1; 0 marks padding.
        first_trip, trips: Where the user's trips stand in `trip_periods`.
        bought: By trip, one bit for each shelf, set if its category was bought.
        mean_prices: By pair and place, the price term at which sensitivity and taste stand in for each other: midway
            between its mean at the pair's purchases, where choices compare them, and on all trips, where timing does.
        counts: Of each pair's purchases.
    """

    pairs: Any
    sets: Any
    trip_periods: Any
    pair: Any
    shelf: Any
    offer: Any
    chosen: Any
    purchase: Any
    first_trip: Any
    trips: Any
    bought: Any
    mean_prices: Any
    counts: Any


class Offers(NamedTuple):
    """By `[period * shelves + shelf, place]`. `closed` is zero for an available item, and very negative otherwise."""

    price_term: Any
    closed: Any
    controls: Any
    presence: Any
    price_moments: Any
    items: Any
    category_of_item: Any
    attributes: Any
    affinity: Any


class Others(NamedTuple):
    """`sensitivity` is by pair, the controls' `shift` and the `period` effect by offer, and `nesting` by shelf."""

    sensitivity: Any
    shift: Any
    period: Any
    nesting: Any


@dataclass(frozen=True)
class ItemStage(Stage):
    """`split` says that some category takes several shelves."""

    structure: Structure
    split: bool

    def predictors(self, values: dict[str, Any], records: Purchases, arrays: Offers) -> tuple[Any, Others]:
        width, places = arrays.items.shape[1], arrays.items.ravel()
        category = take(arrays.category_of_item, arrays.items[:, 0])
        values = values | {"attributes": arrays.attributes}
        values["category_sensitivity"] = take(values["category_sensitivity"], arrays.category_of_item)

        def by_pair(table: Any) -> Any:
            return take(table.reshape(-1, width), records.pairs)

        def product(terms: economics.Terms) -> Any:
            items, users = economics.stacked(terms)
            return by_pair(users @ take(items, places).T)

        taste = product(economics.taste_terms(values))
        if arrays.affinity is not None:
            rates = economics.affinity(values["user_affinity"], take(arrays.affinity, places))
            taste += values["affinity"] * by_pair(rates)
        slopes = economics.control_slopes(values, self.structure.control_names, self.structure.control_units)
        slopes = jnp.repeat(take(slopes, category), width, axis=0)
        shift = arrays.closed + sum(
            (controls * slopes[:, at]).reshape(-1, width) for at, controls in enumerate(arrays.controls)
        )
        period = take((values["timing_season"] + values["timing_period"]).T, category).T.ravel()
        nesting = (
            take(values["lambda"][:, 0], category) if self.structure.nested else jnp.ones(len(category), jnp.float32)
        )
        return taste, Others(jnp.exp(product(economics.sensitivity_terms(values))), shift, period, nesting)

    def felt_with_residual(self, others: Others, records: Purchases) -> Any:
        return -others.sensitivity * records.mean_prices

    def set_sums(self, records: Purchases) -> SetSums:
        return lambda values: self._sums(values, records.sets)

    def set_noise(self, records: Purchases, noise: Noise) -> Any:
        drawn = noise((len(records.pairs), 1))
        return take(drawn, records.sets) if self.split else drawn

    def likelihood(
        self, total: Any, others: Others, records: Purchases, arrays: Offers, noise: Noise, levels: Any
    ) -> Derivatives:
        count, real = len(arrays.items), records.purchase > 0
        luck = noise.uniform(records.purchase.shape)
        trip = records.first_trip + ((take(luck, records.purchase) if self.split else luck) * records.trips).astype(
            jnp.int32
        )
        elsewhen = take(records.trip_periods, trip) * count + records.shelf
        bits = take(records.bought.ravel(), trip * records.bought.shape[1] + records.shelf // 8)
        taste, sensitivity = take(total, records.pair), take(others.sensitivity, records.pair)

        def visit(offer: Any) -> tuple[Any, Any, Any]:
            price = take(arrays.price_term, offer)
            weights = _exp(taste + take(others.shift, offer) - sensitivity * price)
            sums = self._sums(weights, records.purchase)
            return price, weights * (real[:, None] / sums), jnp.log(sums[:, 0])

        (price, shares, inclusive), (other_price, other_shares, other_inclusive) = map(visit, (records.offer, elsewhen))
        nesting, lift = take(others.nesting, records.shelf), inclusive - other_inclusive
        odds = take(others.period, records.offer) - take(others.period, elsewhen) + nesting * lift
        matched = (real & (other_inclusive > 10 - _MAX_UTILITY) & ((bits >> records.shelf % 8) & 1 == 0)).astype(
            total.dtype
        )
        # Choices leave the level of a user's tastes free, so the odds are measured from their reference value.
        usual = timing.usual_lift(
            others.sensitivity, *(take(part, records.pairs % count) for part in arrays.price_moments)
        )
        reference = jnp.log(
            self._sums(_exp(total + usual) * take(arrays.presence, records.pairs % count), records.sets)
        )[:, 0]
        own = take(others.period, records.offer) + nesting * (inclusive - take(reference, records.pair))
        own -= take(levels, records.pair)
        weight, drift = timing.pair_weights(own, own - odds, take(records.counts, records.pair), records.trips)
        surprise, drift = matched * weight, add_up(real * drift, records.pair, len(total))

        chosen = records.chosen[:, None] == jnp.arange(1, shares.shape[1] + 1, dtype=records.chosen.dtype)
        once = (records.chosen > 0).astype(total.dtype)
        choice = jnp.log(jnp.maximum(jnp.where(chosen, shares, 0).sum(axis=1), 1e-30))
        # The timing's own likelihood needs every trip. The stopping rule follows the pair's, which is close to it.
        value = (once * (choice + 2 * matched * jax.nn.log_sigmoid(odds))).sum()
        pull = (nesting * surprise)[:, None]
        here, there = chosen - (1 - pull) * shares, -pull * other_shares
        bend = timing.curvature(shares, other_shares, pull, nesting[:, None])
        parts = (here + there, -here * price - there * other_price, bend)
        by_taste, by_sensitivity, curvature = (add_up(part, records.pair, len(total)) for part in parts)

        def by_offer(own: Any, other: Any) -> Any:
            return add_up(own, records.offer, len(others.shift)).at[elsewhen].add(other, mode="promise_in_bounds")

        by_nesting = add_up(once * surprise * lift, records.shelf, count)
        slopes = Others(by_sensitivity, by_offer(here, there), by_offer(once * surprise, -once * surprise), by_nesting)
        return Derivatives(value, by_taste, slopes, curvature, drift)

    def _sums(self, values: Any, groups: Any) -> Any:
        """Over the places of each row's whole category."""
        found = values.sum(axis=1, keepdims=True)
        return take(add_up(found, groups, len(found)), groups) if self.split else found


def _exp(utility: Any) -> Any:
    return jnp.exp(jnp.clip(jax.lax.optimization_barrier(utility), -_MAX_UTILITY, _MAX_UTILITY))


def offers(design: Design, inputs: Inputs, shelves: Shelves, affinity: np.ndarray | None) -> Offers:
    places, width = shelves.items.ravel(), shelves.items.shape[1]
    available = inputs.panel.available[:, places] & (places >= 0)
    return Offers(
        inputs.price_term[:, places].reshape(-1, width),
        np.where(available, 0, economics.ABSENT).astype(np.float32).reshape(-1, width),
        inputs.controls[:, :, places],
        np.where(shelves.items < 0, 0, design.presence[shelves.items] + 1e-6).astype(np.float32),
        inputs.price_moments[:, shelves.items],
        np.maximum(shelves.items, 0),
        design.category_of_item.astype(np.int32),
        design.attributes.astype(np.float32),
        affinity,
    )


def purchase_blocks(inputs: Inputs, shelves: Shelves, members: np.ndarray) -> tuple[list[Purchases], list[int]]:
    """Each block's records, and how many of its pairs are real."""
    panel, (count, width), slots = inputs.panel, shelves.items.shape, shelves.slots
    starts, visits = (
        np.searchsorted(users, np.arange(len(panel.users) + 1)) for users in (panel.purchase_user, panel.occasion_user)
    )
    price_term = inputs.price_term[:, shelves.items.ravel()].reshape(-1, width)
    # Trips of one occasion are alike, so its purchases in a category may as well be on the first of them.
    keys = panel.purchase_occasion.astype(np.int64) * len(panel.categories) + panel.purchase_category
    nth_trip = np.arange(len(keys)) - np.searchsorted(keys, keys)

    def block(users: np.ndarray) -> Purchases:
        rows, slot = rows_of(users, starts)
        spans = np.diff(shelves.starts)[panel.purchase_category[rows]]
        purchase, shelf = (
            np.repeat(np.arange(len(rows)), spans),
            ranges(shelves.starts[panel.purchase_category[rows]], spans),
        )
        order = np.argsort(slot[purchase] * count + shelf, kind="stable")
        purchase, shelf = purchase[order], shelf[order]
        rows, slot = rows[purchase], slot[purchase]
        pairs, pair, bought = np.unique(slot * count + shelf, return_inverse=True, return_counts=True)
        own_shelf, place = np.divmod(slots[panel.purchase_item[rows]], width)
        (occasions, visitor), trips = rows_of(users, visits), panel.user_trips[users] * (users >= 0)
        offer = panel.purchase_period[rows] * count + shelf
        whole = (
            *(pairs, np.cumsum(np.isin(pairs % count, shelves.starts))),
            np.repeat(panel.occasion_period[occasions], panel.occasion_trips[occasions]),
            *(pair, shelf, offer, np.where(own_shelf == shelf, place + 1, 0)),
            *(purchase + 1, (np.cumsum(trips) - trips)[slot]),
        )
        first = np.cumsum(panel.occasion_trips[occasions]) - panel.occasion_trips[occasions]
        order = np.argsort(occasions)
        own = order[np.searchsorted(occasions, panel.purchase_occasion[rows], sorter=order)]
        marks = np.zeros((int(trips.sum()), count), bool)
        marks[first[own] + nth_trip[rows], shelf] = True
        means = sparse.csr_array((1 / bought[pair], (pair, offer)), (len(pairs), len(price_term))) @ price_term
        cells, shape = (visitor, panel.occasion_period[occasions]), (len(users), len(panel.periods))
        seen = sparse.csr_array(((panel.occasion_trips[occasions] / trips[visitor]).astype(np.float32), cells), shape)
        means = (means + (seen @ price_term.reshape(shape[1], -1)).reshape(-1, width)[pairs]) / 2
        columns = (
            trips[slot].astype(np.float32),
            np.packbits(marks, axis=1, bitorder="little"),
            means.astype(np.float16),
            bought.astype(np.float32),
        )
        return Purchases._make([*(part.astype(np.int32) for part in whole), *columns])

    blocks = [block(users) for users in members]
    return padded(blocks), [len(own.pairs) for own in blocks]
