"""Shopping data as whole baskets, and those as the steps of random orders in blocks of users."""

import dataclasses
import heapq
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from structural.errors import DataError, listing
from structural.inference.rowwise import ranges, rows_of, user_blocks
from structural.shopping.baskets.economics import OUT
from structural.shopping.data import ShoppingData
from structural.shopping.design import Design, Inputs
from structural.shopping.keys import coded
from structural.shopping.panel import Panel

# Steps run side by side in this many lanes, each a queue of whole trips, so that sums along trips are vector work.
LANES = 16
# Beyond this, a wrong guess at an item's rate would give its late times great weights.
_MAX_HAZARD = 6.0


def uncategorised(data: Any, asker: str) -> ShoppingData:
    """The data with every item in a category of its own, which is how a model of baskets sees them."""
    if not isinstance(data, ShoppingData):
        raise DataError(f"{asker} takes ShoppingData, not {type(data).__name__}. Build it from your tables first.")
    if any("kept at random" in note for note in data.notes):
        raise DataError(
            "These data keep one item of each category per trip, which would make a category's items look like perfect "
            "substitutes. Build them with from_transactions(category=None), or with ShoppingData(multiple='all')."
        )
    codes = coded(data.items, "item", "items")[0]
    if np.array_equal(data.items["category"], codes):
        return data
    items = data.items.assign(category=codes)
    return dataclasses.replace(data, items=items, multiple="all", validation=None, test=None)


def bind(data: ShoppingData, controls: tuple[str, ...]) -> Design:
    """Prices and controls are measured from their means over purchases, where their slopes are least tied to levels."""
    design, panel = Design.bind(data, controls, (), True), data.panel
    if design.attributes.shape[1]:
        raise DataError(
            f"Shopper's controls= are columns of prices, such as promotions, but {listing(controls)} include one of "
            "items. Leave it out: the factors learn what items are like."
        )
    inputs, weights = design.inputs(data), panel.sales / np.maximum(panel.sales.sum(axis=0), 1)
    return dataclasses.replace(
        design,
        reference_prices=design.reference_prices * np.exp((weights * inputs.price_term).sum(axis=0)),
        reference_controls=design.reference_controls + (weights * inputs.controls).sum(axis=1),
    )


@dataclass(frozen=True, eq=False)
class Baskets:
    """Trips sorted by user, period and label, with their items end to end.

    Attributes:
        shelf: By `[period, item, :]`, as `economics.appeal` takes it.
        rows: Each trip's row in the table of trips.
    """

    inputs: Inputs
    shelf: np.ndarray
    rows: np.ndarray
    user: np.ndarray
    period: np.ndarray
    size: np.ndarray
    item: np.ndarray

    @classmethod
    def of(cls, design: Design, data: ShoppingData) -> "Baskets":
        inputs = design.inputs(data)
        panel = inputs.panel
        rows = np.lexsort((coded(data.trips, "trip", "trips")[0], panel.trip_occasion))
        trip, occasion = np.argsort(rows)[panel.purchase_trip], panel.trip_occasion[rows]
        controls = inputs.controls / design.controls.spread[:, None, None]
        return cls(
            inputs,
            np.stack([np.where(panel.available, 0, OUT), inputs.price_term, *controls], axis=-1, dtype=np.float32),
            rows,
            panel.occasion_user[occasion],
            panel.occasion_period[occasion],
            np.bincount(trip, minlength=len(rows)),
            panel.purchase_item[np.lexsort((panel.purchase_item, trip))],
        )

    @property
    def panel(self) -> Panel:
        return self.inputs.panel

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each trip's items begin, and then their number."""
        return np.append(0, np.cumsum(self.size))

    @cached_property
    def by_trip(self) -> sparse.csr_array:
        shape = (len(self.size), len(self.panel.items))
        return sparse.csr_array((np.ones(len(self.item), np.float32), self.item, self.starts), shape)

    @cached_property
    def by_user(self) -> sparse.csr_array:
        cells, shape = (np.repeat(self.user, self.size), self.item), (len(self.panel.users), len(self.panel.items))
        return sparse.csr_array((np.ones(len(self.item), np.float32), cells), shape)

    @cached_property
    def user_starts(self) -> np.ndarray:
        return np.searchsorted(self.user, np.arange(len(self.panel.users) + 1))

    @cached_property
    def sales(self) -> np.ndarray:
        return np.bincount(self.item, minlength=len(self.panel.items))


class Steps(NamedTuple):
    """A block's trips, and a step for each purchase and each checkout. Rows of zeros are padding.

    A trip's steps are `LANES` rows apart.

    Attributes:
        first: Each trip's first step.
        offset: By `[trip, order]`, the log of the importance weight of an order that was not drawn uniformly.
        rank: How many items are in the basket at each step.
        item: By `[step, order]`, the item that enters.
        gap: By `[step, order]`, the part of the trip's length that the step takes.
        listed, earlier: Each purchase's item once, and how many of that user's purchases of it were listed before.
        joined: By `[step, order, place]`, whether that partner of the entering item is in the basket already.
    """

    user: Any
    period: Any
    size: Any
    real: Any
    first: Any
    offset: Any
    trip: Any
    rank: Any
    buys: Any
    item: Any
    gap: Any
    listed: Any
    earlier: Any
    joined: Any


def steps_of(
    baskets: Baskets,
    users: np.ndarray,
    partners: np.ndarray,
    orders: int,
    rng: np.random.Generator,
    haste: tuple[np.ndarray, np.ndarray] | None = None,
) -> Steps:
    """Items enter at random times: uniform ones, or with a `haste` sooner the higher their rates.

    `haste` holds rates by `[user, item]`, and the expected length of each trip.
    """
    trips, slot = rows_of(users, baskets.user_starts)
    size = baskets.size[trips]
    bought, owner = baskets.item[ranges(baskets.starts[trips], size)], np.repeat(np.arange(len(trips)), size)
    first = np.cumsum(size + 1) - size - 1
    trip, buying = np.repeat(np.arange(len(trips)), size + 1), ranges(first, size)
    rank = np.arange(len(trip)) - first[trip]

    times, offset = _uniforms(len(bought), orders, rng), np.zeros((len(trips), orders))
    if haste is not None:
        # Given that an item entered, the time at which it did is a truncated exponential.
        hazard = np.clip(haste[0][slot[owner], bought] * haste[1][owner], 1e-3, _MAX_HAZARD)[:, None].astype(float)
        times = -np.log1p(times * np.expm1(-hazard)) / hazard
        by_owner = sparse.csr_array(
            (np.ones(len(owner)), np.arange(len(owner)), np.append(0, np.cumsum(size))), (len(trips), len(owner))
        )
        offset = by_owner @ (hazard * times - np.log(hazard / -np.expm1(-hazard)))
    order = np.argsort(owner[:, None] + times, axis=0)
    item, ends = np.zeros((len(trip), orders), np.int32), np.ones((len(trip), orders))
    item[buying], ends[buying] = bought[order], np.take_along_axis(times, order, axis=0)
    gap = ends - np.where(rank[:, None] == 0, 0, np.roll(ends, 1, axis=0))

    keys, wanted = (owner[:, None] * len(partners) + part for part in (bought[:, None], partners[bought]))
    found = np.minimum(np.searchsorted(keys[:, 0], wanted), len(keys) - 1)
    sooner = ((keys[found, 0] == wanted) & (partners[bought] >= 0))[:, None] & (times[found].mT < times[..., None])
    joined = np.zeros((*item.shape, partners.shape[1]), bool)
    joined[buying] = np.take_along_axis(sooner, order[..., None], axis=0)

    pairs = slot[owner].astype(np.int64) * len(baskets.sales) + item[buying, 0]
    earlier, ordered = np.zeros(len(trip)), np.sort(pairs)
    earlier[buying[np.argsort(pairs)]] = np.arange(len(pairs)) - np.searchsorted(ordered, ordered)
    lane, begins = dealt(size + 1, LANES)[:2]
    first = begins * LANES + lane
    rows = first[trip] + rank * LANES
    parts = [slot, baskets.period[trips], 1.0 * size, np.ones(len(trips)), first, offset]
    for values in (trip, rank, 1.0 * (rank < size[trip]), item, gap, item[:, 0], earlier, joined):
        parts.append(np.zeros(((rows.max(initial=0) // LANES + 1) * LANES, *values.shape[1:]), values.dtype))
        parts[-1][rows] = values
    return Steps(*(part.astype({"f": np.float32, "i": np.int32, "b": bool}[part.dtype.kind]) for part in parts))


def _uniforms(count: int, orders: int, rng: np.random.Generator) -> np.ndarray:
    """By `[count, order]`, stratified and in mirrored pairs."""
    strata = rng.permuted(np.broadcast_to(np.arange(orders // 2), (count, orders // 2)), axis=1)
    times = (strata + rng.random(strata.shape)) / orders
    times = np.where(rng.random(strata.shape) < 0.5, times, 1 - times)
    return np.hstack([times, 1 - times])


def dealt(loads: np.ndarray, queues: int) -> np.ndarray:
    """Each load's queue, the load ahead of it there, and its place. The heaviest go first, each to the shortest."""
    heap, found, order = [(0, queue, 0) for queue in range(queues)], [], np.argsort(-loads, kind="stable")
    for load in loads[order].tolist():
        ahead, queue, place = heap[0]
        heapq.heapreplace(heap, (ahead + load, queue, place + 1))
        found.append((queue, ahead, place))
    return np.array(found, int).reshape(-1, 3)[np.argsort(order)].T


def even_blocks(loads: np.ndarray, wanted: float) -> np.ndarray:
    """As `user_blocks`, but even where a few users have most of a block's load to themselves."""
    block, _, slot = dealt(loads, blocks := len(user_blocks(loads, min(wanted, loads.sum() / loads.max()))))
    members = np.full((blocks, slot.max() + 1), -1)
    members[block, slot] = np.arange(len(loads))
    return members


def inclusion(baskets: Baskets, users: np.ndarray, samples: int) -> np.ndarray:
    """Each item's chance of being among a block's `samples`: higher for best sellers, and for those its users buy."""
    own, root = baskets.by_user[users[users >= 0]].sum(axis=0), np.sqrt(baskets.sales + 1.0)
    weights = 0.5 * own / max(own.sum(), 1) + 0.5 * root / root.sum()
    # Kept just below one, so that rounding cannot draw an item twice.
    most, ordered = 0.999, np.sort(weights)[::-1]
    factors = (samples - most * np.arange(len(ordered))) / np.cumsum(ordered[::-1])[::-1]
    return np.minimum(weights * factors[np.argmax(factors * ordered <= most)], most).astype(np.float32)
