"""The sampled bound on the likelihood of a block's baskets.

A basket's log-probability is convex in its sums of rates over all the items. So it lies above its tangent, which is
linear in those sums, and a sample of the items estimates the tangent without bias. Each basket keeps a running mean of
its sums, at which the tangent touches. The bound is then tight, up to the noise in that mean.

That noise flattens the fit, and so does the optimiser's scaling of noisy slopes. So a control, a like sum that is known
for all the items, leaves the sample only the difference to estimate.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from structural.inference.rowwise import Noise
from structural.shopping.baskets import economics
from structural.shopping.baskets.data import LANES, Steps
from structural.shopping.baskets.economics import Ahead, Links
from structural.shopping.latent import habits
from structural.shopping.latent.objective import Common, Latent, Values
from structural.shopping.stage import add_up, take

# How fast the running means forget, when items are sampled.
_FORGET = 0.25
_TAKEN, _TINY = -1e9, 1e-12


class Block(NamedTuple):
    """`inclusion` is each item's chance of being sampled; None if all are used."""

    steps: Steps
    inclusion: Any


class Store(NamedTuple):
    """`horizon` lists the items that shoppers think ahead to. `partners` and `pair` are those of `Pairs`."""

    shelf: Any
    horizon: Any
    never_empty: Any
    partners: Any
    pair: Any


class Running(NamedTuple):
    """Attributes:
    totals: By trip, those of `economics.log_probability` over the sum of the control.
    exposure: By user, their expected purchases over their sum of rates at usual prices.
    relative: By `[user, item]`, the item's own exposure over the user's. None without habits.
    """

    totals: Any
    exposure: Any
    relative: Any


class Walked(NamedTuple):
    """`rates[step, order, sampled item]`, and `chosen[trip, order]` as in `economics.log_probability`."""

    rates: Any
    chosen: Any


@dataclass(frozen=True)
class BasketBound(Latent):
    samples: int

    def likelihood(self, values: Values, settled: Running, block: Block, common: Common, noise: Noise) -> Any:
        steps, store = block.steps, common.arrays
        taste, total = _with_habits(values, settled, steps)
        items, weights = self._sample(block.inclusion, len(taste.T), noise.uniform((1,)))
        walked = walk(values, taste, steps, store, items)
        totals, usual = totals_of(walked.rates @ weights, steps), economics.rates(taste)
        whole, seen = _control(values, taste, block, store, items, weights)
        totals += settled.totals * (whole - seen)
        point = stop_gradient(totals if block.inclusion is None else settled.totals * whole)

        def fit(chosen: Any, totals: Any, shape: Any) -> Any:
            return economics.log_probability(chosen, totals, steps.size, shape, store.never_empty) @ steps.real

        inputs = (walked.chosen + steps.offset, totals, jnp.exp(values["log_checkout_shape"][0, 0]))
        touching = stop_gradient((inputs[0], point, inputs[2]))
        value, slopes = jax.value_and_grad(fit, (0, 1, 2))(*touching)
        total += value + sum(
            (slope * (at - was)).sum() for slope, at, was in zip(slopes, inputs, touching, strict=True)
        )

        forget, pressure = 1.0 if block.inclusion is None else _FORGET, -slopes[1]
        moved = jnp.maximum(settled.totals + forget * (totals / whole - settled.totals), (1 - forget) * settled.totals)
        exposure = add_up((pressure * point).sum(axis=1), steps.user, len(taste)) / usual.sum(axis=1)
        relative = settled.relative
        if relative is not None:
            expected = _expected(walked.rates, pressure, steps, len(taste))
            found = expected / jnp.maximum(usual[:, items] * exposure[:, None], 1e-30)
            relative = relative.at[:, items].set((relative[:, items] + found) / 2)
        return total, stop_gradient(Running(moved, exposure, relative))

    def weigh(self, values: Values, settled: Running, block: Block, store: Store, uniform: Any) -> tuple[Any, Any]:
        """By `[trip, order]`: the log of its integrand, and its `Running.totals`."""
        steps, taste = block.steps, _with_habits(values, settled, block.steps)[0]
        items, weights = self._sample(block.inclusion, len(taste.T), uniform)
        walked = walk(values, taste, steps, store, items)
        whole, seen = _control(values, taste, block, store, items, weights)
        totals, shape = totals_of(walked.rates @ weights, steps) / seen, jnp.exp(values["log_checkout_shape"][0, 0])
        return economics.by_order(walked.chosen + steps.offset, totals[:, :-1] * whole, steps.size, shape), totals

    def _sample(self, inclusion: Any, count: int, uniform: Any) -> tuple[Any, Any]:
        """Systematic sampling, and the inverse of each sampled item's chance."""
        if inclusion is None:
            return jnp.arange(count, dtype=jnp.int32), jnp.ones(count, jnp.float32)
        points = uniform + jnp.arange(self.samples, dtype=inclusion.dtype)
        items = jnp.minimum((jnp.cumsum(inclusion) <= points[:, None]).sum(axis=1, dtype=jnp.int32), count - 1)
        return items, 1 / inclusion[items]


def walk(values: Values, taste: Any, steps: Steps, store: Store, items: Any) -> Walked:
    """Go through every order of every basket, and find the rates of `items` on the way."""
    links = Links.of(values, store.partners, store.pair)
    sensitivity, slopes = economics.sensitivity(values), economics.control_slopes(values)
    given = take(links.giving, steps.item)
    held = _so_far(given, steps)
    count = steps.rank[:, None, None].astype(held.dtype)

    def on_offer(columns: Any) -> tuple[Any, Any]:
        """The appeal of these items and the basket's pull on them, by `[step, order, column]`."""
        level = take(taste[:, columns], steps.user) + economics.season(values, steps.period, columns)
        shelf = store.shelf[steps.period[:, None], columns]
        by_trip = economics.appeal(level, take(sensitivity[:, columns], steps.user), slopes[columns], shelf)
        rows = given.reshape(steps.item.size, -1) @ links.taking[columns].T
        slots = jnp.full(len(slopes) + 1, len(columns)).at[columns].set(jnp.arange(len(columns)))
        # An item rules itself out by an interaction with itself.
        swayed = jnp.column_stack([jnp.arange(len(slopes)), links.partners])
        strengths = jnp.column_stack([jnp.full(len(slopes), _TAKEN, rows.dtype), links.strengths])
        cells = (jnp.arange(len(rows))[:, None], take(slots[swayed], steps.item.ravel()))
        rows = rows.at[cells].add(take(strengths, steps.item.ravel()), mode="drop")
        return take(by_trip, steps.trip)[:, None], _so_far(rows.reshape(*steps.item.shape, -1), steps)

    user, period = (part[steps.trip, None] for part in (steps.user, steps.period))
    season = (values["period_factors"][period] * take(values["item_seasons"], steps.item)).sum(axis=-1)
    level = taste[user, steps.item] + values["period_level"][period, 0] + season
    own = economics.appeal(
        level, sensitivity[user, steps.item], take(slopes, steps.item), store.shelf[period, steps.item]
    )
    pull = (held * take(links.taking, steps.item)).sum(axis=-1) + (
        steps.joined * take(links.strengths, steps.item)
    ).sum(-1)
    horizon = on_offer(store.horizon) if len(store.horizon) else None

    def ahead(first: Any) -> Ahead | None:
        return horizon and Ahead(*horizon, links.between(first, store.horizon), first[..., None] != store.horizon)

    chosen = economics.utility(own[..., None], pull[..., None], count, ahead(steps.item[..., None]))[..., 0]
    rates = economics.rates(economics.utility(*on_offer(items), count, ahead(items)))
    return Walked(rates, add_up(jnp.where(steps.buys[:, None] > 0, chosen, 0), steps.trip, len(steps.user)))


def _control(values: Values, taste: Any, block: Block, store: Store, items: Any, weights: Any) -> tuple[Any, Any]:
    """By `[trip, 1]`: its sum over all the items, and the sample's estimate of that.

    It is the user's rate at usual prices, times what the period does to the rate of a user of average sensitivity.
    So its sums are one small product of matrices.
    """
    usual, steps = economics.rates(taste), block.steps
    if block.inclusion is None:
        return (usual.sum(axis=1)[steps.user, None],) * 2
    sensitivity, slopes = economics.sensitivity(values).mean(axis=0), economics.control_slopes(values)
    periods = economics.rates(economics.appeal(economics.season(values, slice(None)), sensitivity, slopes, store.shelf))
    whole, seen = usual @ periods.T, (usual[:, items] * weights) @ periods[:, items].T
    return whole[steps.user, steps.period, None] + _TINY, seen[steps.user, steps.period, None] + _TINY


def totals_of(by_step: Any, steps: Steps) -> Any:
    """Those of `economics.log_probability`, from the sum of rates by `[step, order]`."""
    return jnp.hstack([add_up(by_step * steps.gap, steps.trip, len(steps.user)), by_step[steps.first, :1]])


def _so_far(values: Any, steps: Steps) -> Any:
    """Sums of `values[step, order, :]` over the earlier steps of the same trip."""

    def step(total: Any, row: Any) -> tuple[Any, Any]:
        total = jnp.where(row[1], total, 0)
        return total + row[0], total

    rows = values.reshape(len(values) // LANES, LANES, values[0].size)
    sums = jax.lax.scan(step, jnp.zeros_like(rows[0]), (rows, (steps.rank > 0).reshape(-1, LANES, 1)))[1]
    return sums.reshape(values.shape)


def _with_habits(values: Values, settled: Running, steps: Steps) -> tuple[Any, Any]:
    """Tastes with the habits' posterior means, and the habits' part of the bound."""
    taste = economics.taste(values)
    if settled.relative is None:
        return taste, 0.0
    shape, item = economics.habit_shape(values), steps.listed
    chosen = jnp.zeros_like(taste).at[steps.user[steps.trip], item].add(steps.buys)
    lift, part = habits.bound(shape, chosen, economics.rates(taste) * settled.exposure[:, None] * settled.relative)
    return taste + lift, part + jnp.log(shape[item] + steps.earlier) @ steps.buys


def _expected(rates: Any, pressure: Any, steps: Steps, users: int) -> Any:
    """Purchases by `[user, sampled item]`: each step's rates times its expected length."""
    lengths = (pressure[steps.trip, :-1] * steps.gap).at[steps.first, 0].add(pressure[:, -1])
    return add_up((rates * lengths[..., None]).sum(axis=1), steps.user[steps.trip], users)
