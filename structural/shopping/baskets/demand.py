"""Expected baskets, by simulation. A consumer type is a period, and each draw brings its own sample of shoppers.

Every item has a random threshold, and enters the basket once its rate has added up to that. The thresholds stay the
same when prices change, so a basket changes only where the model says that it must. The items in `focus`, whose prices
or presence are in question, are integrated over: each trip is run without them and with one of them, and the two
outcomes are weighted by their probabilities. A rare item's effects are then as precise as a common one's.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from structural.demand.market import Market
from structural.shopping.baskets import economics
from structural.shopping.baskets.economics import OUT, Links
from structural.shopping.baskets.tastes import next_utility

_NEVER, _BATCH_CELLS = 1e30, 2**11


class Trips(NamedTuple):
    """By trip, and for `level`, `sensitivity` and `thresholds` by item too.

    Attributes:
        level: The appeal at usual prices and controls.
        weight: The part of all the trips that each stands for.
        gate: A uniform number that decides when the first item in focus enters.
    """

    period: Any
    weight: Any
    level: Any
    sensitivity: Any
    length: Any
    thresholds: Any
    gate: Any


class BasketParameters(NamedTuple):
    """One draw. `slopes` are per unit of each control, which like prices are measured from their `usual` values."""

    trips: Trips
    links: Links
    slopes: Any
    usual_prices: Any
    usual_controls: Any
    horizon: Any
    focus: Any


class Walk(NamedTuple):
    """A trip so far. `expected` sums each item's rate while it could enter, so its mean is the chance of buying it.

    `hazard` sums the rates of the items in focus for as long as they are held back.
    """

    left: Any
    bought: Any
    pull: Any
    thresholds: Any
    expected: Any
    hazard: Any
    released: Any


def walk(appeal: Any, thresholds: Any, length: Any, links: Links, horizon: Any, focus: Any, gate: Any) -> Walk:
    """One trip. Items in `focus` are held back until their hazard reaches `gate`, when one of them enters."""
    items = jnp.arange(len(appeal), dtype=jnp.int32)

    def step(now: Walk) -> Walk:
        count = now.bought.sum(dtype=appeal.dtype)[None]
        rates = economics.rates(next_utility(jnp.where(now.bought, OUT, appeal), links, now.pull, count, horizon))
        waits = jnp.where(rates > 0, jnp.minimum(now.thresholds / rates, _NEVER), _NEVER)
        waiting = focus & ~now.released
        pressure, soonest = jnp.where(waiting, rates, 0).sum(), jnp.where(waiting, waits, _NEVER).min()
        opening = jnp.where(pressure > 0, (gate - now.hazard) / pressure, _NEVER)
        waits = jnp.where(waiting, jnp.where(waits == soonest, opening, _NEVER), waits)
        item = jnp.argmin(waits)
        elapsed, buys = jnp.minimum(waits[item], now.left), waits[item] < now.left
        opens = buys & waiting[item]
        # Exponential thresholds have no memory, so winding the held items forward to their winner leaves them fresh.
        spent = rates * jnp.where(waiting, jnp.where(opens, soonest, 0), elapsed)
        return Walk(
            jnp.where(buys, now.left - elapsed, -1),
            now.bought | (buys & (items == item)),
            now.pull + links.between(item, items),
            jnp.maximum(now.thresholds - spent, 0),
            now.expected + rates * elapsed,
            now.hazard + pressure * elapsed,
            now.released | opens,
        )

    nothing, zero = jnp.zeros_like(appeal), jnp.zeros((), appeal.dtype)
    start = Walk(length, nothing > 0, nothing, thresholds, nothing, zero, zero > 0)
    return jax.lax.while_loop(lambda now: now.left >= 0, step, start)


def over_trips(function: Any, trips: Trips) -> Any:
    """A few trips at a time: all those of a batch run for as long as its longest."""
    count, items = trips.level.shape
    batch = min(2 ** (max(_BATCH_CELLS // items, 1).bit_length() - 1), count & -count)
    return jax.lax.map(function, trips, batch_size=batch if batch > 1 else None)


@dataclass(frozen=True)
class BasketDemand:
    """It has no surplus, and it is not smooth in prices, so its slopes are taken over finite steps."""

    controls: tuple[str, ...]

    def quantities(self, parameters: BasketParameters, market: Market) -> Any:
        trips, weights = parameters.trips, market.weights
        totals = jax.ops.segment_sum(
            trips.weight[:, None] * self.by_trip(parameters, market), trips.period, len(weights)
        )
        return totals / jnp.where(weights > 0, weights, 1)[:, None]

    def by_trip(self, parameters: BasketParameters, market: Market) -> Any:
        """The expected purchases by `[trip, item]`."""
        run = self._runner(parameters, market)

        def expected(trip: Trips) -> Any:
            without = run(trip, parameters.focus, jnp.float32(_NEVER))
            chance = -jnp.expm1(-without.hazard)
            drawn = run(trip, parameters.focus, -jnp.log1p(-chance * trip.gate))
            return without.expected + chance * (drawn.expected - without.expected)

        return over_trips(expected, parameters.trips)

    def walks(self, parameters: BasketParameters, market: Market) -> tuple[Any, Any]:
        """With nothing in focus: what each `[trip, item]` bought, and its `expected` purchases."""
        run, nothing = self._runner(parameters, market), jnp.zeros(len(parameters.focus), bool)
        ends = over_trips(lambda trip: run(trip, nothing, jnp.float32(_NEVER)), parameters.trips)
        return ends.bought, ends.expected

    def _runner(self, parameters: BasketParameters, market: Market) -> Any:
        prices = jnp.log(jnp.where(market.available, market.prices / parameters.usual_prices, 1))
        controls = [market.features[name] - parameters.usual_controls[at] for at, name in enumerate(self.controls)]
        shelf = jnp.stack([jnp.where(market.available, 0, OUT), prices, *controls], axis=-1).astype(jnp.float32)

        def run(trip: Trips, focus: Any, gate: Any) -> Walk:
            appeal = economics.appeal(trip.level, trip.sensitivity, parameters.slopes, shelf[trip.period])
            return walk(appeal, trip.thresholds, trip.length, parameters.links, parameters.horizon, focus, gate)

        return run
