"""Which item is chosen, given a purchase in its category, as a row-wise objective.

The residual is kept only where a user has bought in the category. Elsewhere the data say nothing, so its guide is its
prior and adds nothing to the bound.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from structural.shopping import economics
from structural.shopping.blocks import Shelves, padded, ranges, rows_of
from structural.shopping.design import Design, Inputs
from structural.shopping.stage import Derivatives, Stage, add_up, take
from structural.shopping.structure import Structure

# No sane utility comes near this, and float32 overflows a little beyond it.
_MAX_UTILITY = 70.0


class Purchases(NamedTuple):
    """A row for each purchase and each shelf of its category. A pair is a user and a shelf.

    Attributes:
        pairs: `slot * shelves + shelf` of each pair.
        offer: `period * shelves + shelf`.
        chosen: One more than the place of the item that was bought; 0 if it is on another shelf.
        purchase: From 1; 0 marks padding.
    """

    pairs: Any
    pair: Any
    offer: Any
    chosen: Any
    purchase: Any


class Offers(NamedTuple):
    """By `[period * shelves + shelf, place]`. `closed` is zero for an available item, and very negative otherwise."""

    price_term: Any
    closed: Any
    controls: Any
    items: Any
    category_of_item: Any
    attributes: Any
    affinity: Any


@dataclass(frozen=True)
class ItemStage(Stage):
    """`split` says that some category takes several shelves."""

    structure: Structure
    split: bool

    def predictors(self, values: dict[str, Any], records: Purchases, arrays: Offers) -> tuple[Any, Any]:
        """Taste without its residual and sensitivity, both by pair, and the controls' part of utility by offer."""
        width, places = arrays.items.shape[1], arrays.items.ravel()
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
        slopes = take(slopes, take(arrays.category_of_item, places))
        shift = arrays.closed + (arrays.controls * slopes.T[:, None]).sum(axis=0).reshape(-1, width)
        return taste, (jnp.exp(product(economics.sensitivity_terms(values))), shift)

    def likelihood(self, total: Any, others: Any, records: Purchases, arrays: Offers) -> Derivatives:
        sensitivity, shift = others
        price = take(arrays.price_term, records.offer)
        utility = take(total, records.pair) + take(shift, records.offer) - take(sensitivity, records.pair) * price
        weights = jnp.exp(jnp.clip(utility, -_MAX_UTILITY, _MAX_UTILITY))
        sums = weights.sum(axis=1)
        if self.split:
            sums = take(add_up(sums, records.purchase, len(sums)), records.purchase)
        shares = weights * ((records.purchase > 0) / sums)[:, None]
        chosen = records.chosen[:, None] == jnp.arange(1, utility.shape[1] + 1, dtype=records.chosen.dtype)
        surprise = chosen - shares
        value = jnp.where(records.chosen > 0, jnp.log(jnp.where(chosen, weights, 0).sum(axis=1) / sums), 0).sum()
        parts = (surprise, -surprise * price, shares * (1 - shares))
        by_taste, by_sensitivity, curvature = (add_up(part, records.pair, len(total)) for part in parts)
        return Derivatives(value, by_taste, (by_sensitivity, add_up(surprise, records.offer, len(shift))), curvature)


def offers(design: Design, inputs: Inputs, shelves: Shelves, affinity: np.ndarray | None) -> Offers:
    places, width = shelves.items.ravel(), shelves.items.shape[1]
    available = inputs.panel.available[:, places] & (places >= 0)
    return Offers(
        inputs.price_term[:, places].reshape(-1, width),
        np.where(available, 0, economics.ABSENT).astype(np.float32).reshape(-1, width),
        inputs.controls[:, :, places],
        np.maximum(shelves.items, 0),
        design.category_of_item.astype(np.int32),
        design.attributes.astype(np.float32),
        affinity,
    )


def purchase_blocks(inputs: Inputs, shelves: Shelves, members: np.ndarray) -> tuple[list[Purchases], list[int]]:
    """Each block's records, and how many of its pairs are real."""
    panel, (count, width) = inputs.panel, shelves.items.shape
    starts, slots = np.searchsorted(panel.purchase_user, np.arange(len(panel.users) + 1)), shelves.slots
    blocks = []
    for users in members:
        rows, slot = rows_of(users, starts)
        category = panel.purchase_category[rows]
        spans = np.diff(shelves.starts)[category]
        purchase, shelf = np.repeat(np.arange(len(rows)), spans), ranges(shelves.starts[category], spans)
        pairs, pair = np.unique(slot[purchase] * count + shelf, return_inverse=True)
        own_shelf, place = np.divmod(slots[panel.purchase_item[rows]][purchase], width)
        offer = panel.purchase_period[rows][purchase] * count + shelf
        order = np.argsort(pair, kind="stable")
        columns = (pair, offer, np.where(own_shelf == shelf, place + 1, 0), purchase + 1)
        blocks.append(Purchases(pairs.astype(np.int32), *(column[order].astype(np.int32) for column in columns)))
    return padded(blocks), [len(block.pairs) for block in blocks]
