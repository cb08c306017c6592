"""Whether anything is bought in each category on each trip, as a row-wise objective.

The log-likelihood is `sum(bought * odds) - sum(trips * softplus(odds))`. The first sum needs only counts of purchases.
The second runs over every occasion and category, and in a large panel over a weighted sample of each user's occasions.
`lambda` is the item stage's: fitted to fixed inclusive values that have seen these purchases, it would be too high.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.inference.rowwise import Noise, rows_of
from structural.numerics.memory import require_memory
from structural.numerics.threads import progress_bar
from structural.shopping import economics
from structural.shopping.blocks import padded
from structural.shopping.panel import Panel, tally
from structural.shopping.stage import Derivatives, Stage, add_up, take
from structural.shopping.tastes import Aisle, Moments

_EXACT_CELLS, _CELLS_PER_PURCHASE = 2**23, 6


class Visits(NamedTuple):
    """A row per occasion, then two tables by `[slot, category]`.

    Attributes:
        lift: By `[occasion, category]`, the inclusive value less its reference.
        weight: Scales the sampled trips up to all of those on which the category was on offer.
    """

    slot: Any
    period: Any
    trips: Any
    lift: Any
    bought: Any
    weight: Any


class Totals(NamedTuple):
    """`offered` and `bought` are by `[period, category]`. `nesting` comes from the item stage."""

    offered: Any
    bought: Any
    nesting: Any
    affinity: Any


@dataclass(frozen=True)
class CategoryStage(Stage):
    blocks: int

    def predictors(self, values: dict[str, Any], records: Visits, arrays: Totals) -> tuple[Any, Any]:
        categories, users = economics.stacked(economics.appeal_terms(values))
        appeal = users @ categories.T
        if arrays.affinity is not None:
            appeal += values["category_affinity"] * economics.affinity(values["user_affinity"], arrays.affinity)
        return appeal, values["period_effect"] + values["category_period"]

    def felt_with_residual(self, others: Any, records: Visits) -> Any:
        return jnp.zeros_like(records.bought)

    def likelihood(
        self, total: Any, others: Any, records: Visits, arrays: Totals, noise: Noise, levels: Any
    ) -> Derivatives:
        odds = take(total, records.slot) + take(others, records.period) + arrays.nesting * records.lift
        trips = records.trips[:, None] * take(records.weight, records.slot) * take(arrays.offered, records.period)
        small = jnp.exp(-jnp.abs(odds))
        chance = jnp.where(odds > 0, 1, small) / (1 + small)
        expected = trips * chance
        value = (records.bought * total).sum() - (trips * (jax.nn.relu(odds) + jnp.log1p(small))).sum()
        value += (arrays.bought * others).sum() / self.blocks
        by_period = arrays.bought / self.blocks - add_up(expected, records.period, len(others))
        by_user, curvature = (add_up(part, records.slot, len(total)) for part in (expected, expected * (1 - chance)))
        return Derivatives(value, records.bought - by_user, by_period, curvature)


class Exposure(NamedTuple):
    """The `occasions` that are evaluated, their `lift[category, occasion]`, and tables by `[user, category]`."""

    occasions: np.ndarray
    lift: np.ndarray
    bought: np.ndarray
    weight: np.ndarray
    totals: Totals


def occasion_limit(panel: Panel) -> float:
    return max(_EXACT_CELLS, _CELLS_PER_PURCHASE * len(panel.purchase_item)) / len(panel.categories)


def sampled_occasions(panel: Panel, limit: float, rng: np.random.Generator) -> np.ndarray:
    """All of them, or else about `limit`: the same fraction of each user's, and at least two."""
    count = len(panel.occasion_user)
    fraction = limit / count
    if fraction >= 1:
        return np.arange(count)
    order, lengths = np.argsort(panel.occasion_user + rng.random(count)), np.bincount(panel.occasion_user)
    rank = np.arange(count) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.sort(order[rank < np.maximum(2, np.rint(fraction * lengths))[panel.occasion_user]])


def exposure(panel: Panel, aisle: Callable[[int], Aisle], occasions: np.ndarray, progress: bool) -> Exposure:
    shape = (len(panel.users), len(panel.categories))
    what = f"The category stage of {shape[0]:,} users x {shape[1]:,} categories"
    require_memory(shape[1] * (1.5 * len(occasions) + 5 * shape[0]), what, "Fit fewer categories at a time.")
    offered = panel.offered.astype(np.float32)
    seen = panel.trips_offered(occasions)
    weight = panel.trips_offered() * (seen > 0) / np.maximum(seen, 1)
    counted = np.flatnonzero(weight[panel.purchase_user, panel.purchase_category] > 0)
    category, lift = panel.purchase_category[counted], np.empty((shape[1], len(occasions)), np.float32)
    with progress_bar("Inclusive values", shape[1], progress) as bar:
        for at in range(shape[1]):
            lift[at] = np.concatenate(aisle(at).sweep(Moments.lift, occasions))
            bar.update()
    by_period = tally(panel.purchase_period[counted], category, offered.shape).astype(np.float32)
    bought = tally(panel.purchase_user[counted], category, shape).astype(np.float32)
    return Exposure(occasions, lift, bought, weight, Totals(offered, by_period, None, None))


def visit_blocks(panel: Panel, found: Exposure, members: np.ndarray) -> list[Visits]:
    starts = np.searchsorted(panel.occasion_user[found.occasions], np.arange(len(panel.users) + 1))
    parts = []
    for users in members:
        rows, slot = rows_of(users, starts)
        own = found.occasions[rows]
        parts.append((slot, panel.occasion_period[own], panel.occasion_trips[own].astype(np.float32), rows))
    return [
        Visits(
            slot,
            period,
            trips,
            np.ascontiguousarray(found.lift[:, rows].T),
            found.bought[users] * (users >= 0)[:, None],
            found.weight[users],
        )
        for (slot, period, trips, rows), users in zip(padded(parts), members, strict=True)
    ]
