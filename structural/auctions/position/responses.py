"""Expected clicks and spend as functions of an advertiser's own bid, and its first-order condition.

Rivals are simulated, which alone would give step functions with no slope. The advertiser's own score shock is
integrated exactly, so the curves are smooth. Bids, scores and rank scores are in logs throughout.

`pays_bid` and `has_reserve` say whether those terms can be other than zero. Leaving them out halves a program's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc
from jaxtyping import Array, Float, Int

from structural.auctions.position.allocation import Steps
from structural.numerics.fusion import stored

# The log bid of an advertiser who stays out. Infinity would turn differences into NaN.
ABSENT = -200.0
# Where clicks respond less than this, every bid near its value is as good, and the advertiser bids its value.
_INDIFFERENCE = 1e-7


class Queries(NamedTuple):
    """Simulated queries that one advertiser enters, or with a leading axis, that each does.

    A rival's number past the last advertiser is an empty place.
    """

    rivals: Int[Array, "*advertiser rival query"]
    shocks: Float[Array, "*advertiser rival query"]
    common: Float[Array, "*advertiser query"]
    weights: Float[Array, "*advertiser query"]


class Economy(NamedTuple):
    """`score` and `spread` describe the log score. Clicks are proportional to `exp(tilt * standardised shock)`."""

    steps: Steps
    score: Float[Array, " advertiser"]
    spread: Float[Array, " advertiser"]
    tilt: Float[Array, " advertiser"]
    query_spread: Float[Array, ""]
    reserve: Float[Array, ""]
    rank_reserve: Float[Array, ""]


def _normal_cdf(value: Array) -> Array:
    return erfc(-value / jnp.sqrt(2.0)) / 2


def _rank_scores(economy: Economy, bids: Array, queries: Queries) -> Float[Array, "rival query"]:
    middle, spread = jnp.append(bids + economy.score, ABSENT), jnp.append(economy.spread, 0.0)
    middle, spread = (part.at[queries.rivals].get(mode="promise_in_bounds") for part in (middle, spread))
    return stored(middle + spread * queries.shocks)


def _thresholds(economy: Economy, rank_scores: Array, queries: Queries) -> Float[Array, "slot query"]:
    """The rank score to beat for each position. A few comparisons per rival cost far less than XLA's sort."""

    def insert(best: Array, rival: Array) -> tuple[Array, None]:
        above = jnp.concatenate([jnp.full_like(best[:1], jnp.inf), best[:-1]])
        return jnp.maximum(best, jnp.minimum(above, rival)), None

    floor = jnp.maximum(economy.rank_reserve - economy.query_spread * queries.common, ABSENT)
    return jax.lax.scan(insert, jnp.tile(floor, (economy.steps.clicks.size, 1)), rank_scores)[0]


def _following(thresholds: Array) -> Array:
    return jnp.concatenate([thresholds[1:], thresholds[-1:]])


def _margin(
    pays_bid: bool, economy: Economy, own: Array, bid: Array, thresholds: Array, weights: Array
) -> tuple[Array, Array]:
    """The log of value over bid at which the bid is stationary, and the rate at which the bid changes positions.

    The value is `TE'(b) / Q'(b)`: the extra spend per extra click, averaged over the queries at the margin.
    """
    steps, spread = economy.steps, economy.spread[own]
    distance = (bid + economy.score[own] - thresholds) / spread + economy.tilt[own]
    at_margin = stored(weights * jnp.exp(-(distance**2) / 2) / jnp.sqrt(2 * jnp.pi))
    # At the margin, the price that matches the passed rival is the bid itself.
    next_price = jnp.exp(jnp.maximum(_following(thresholds) - thresholds, jnp.minimum(economy.reserve - bid, 0.0)))
    excess = steps.spared @ stored(at_margin * (1 - next_price)).mean(axis=1)
    if pays_bid:
        excess += spread * steps.own @ stored(weights * _normal_cdf(distance)).mean(axis=1)
    rates = at_margin.mean(axis=1)
    return jnp.log1p(excess / (steps.clicks @ rates + _INDIFFERENCE)), rates.sum() / spread


def _by_advertiser(
    function: Callable[[Array, Queries, Array, Array], Any], economy: Economy, bids: Array, queries: Queries
) -> Any:
    """`function(own, queries, rank_scores, thresholds)` for one at a time, so that its queries stay in the cache."""

    def one(part: tuple[Array, Queries]) -> Any:
        rank_scores = _rank_scores(economy, bids, part[1])
        return function(*part, rank_scores, _thresholds(economy, rank_scores, part[1]))

    return jax.lax.map(one, (jnp.arange(bids.size), queries))


def margins(pays_bid: bool, economy: Economy, bids: Array, queries: Queries) -> tuple[Array, Array]:
    """By advertiser: log(value / bid), and the share of its queries in which a unit of log bid changes its position."""

    def one(own: Array, queries: Queries, _: Array, thresholds: Array) -> tuple[Array, Array]:
        return _margin(pays_bid, economy, own, bids[own], thresholds, queries.weights)

    return _by_advertiser(one, economy, bids, queries)


def margin_slopes(pays_bid: bool, economy: Economy, bids: Array, queries: Queries) -> Float[Array, "advertiser bid"]:
    """The Jacobian of the first part of `margins`. A threshold moves one for one with the bid of whoever sets it."""
    slopes = jax.grad(partial(_margin, pays_bid, economy), (1, 2), has_aux=True)

    def one(own: Array, queries: Queries, rank_scores: Array, thresholds: Array) -> Array:
        (by_bid, by_threshold), _ = slopes(own, bids[own], thresholds, queries.weights)
        by_threshold = stored(by_threshold)
        by_rival = sum(
            jnp.where(rank_scores == level, slope, 0.0) for level, slope in zip(thresholds, by_threshold, strict=True)
        )
        row = jnp.zeros(bids.size + 1).at[queries.rivals].add(stored(jnp.asarray(by_rival)), mode="promise_in_bounds")
        return row.at[own].add(by_bid)[:-1]

    return _by_advertiser(one, economy, bids, queries)


def curves(
    has_reserve: bool, economy: Economy, bids: Array, queries: Queries, tried: Float[Array, "advertiser bid"]
) -> tuple[Float[Array, "advertiser bid"], Float[Array, "advertiser bid"]]:
    """Clicks and spend per entered query and unit of clickability, at each `tried` bid while rivals keep to `bids`."""
    steps = economy.steps

    def one(own: Array, queries: Queries, _: Array, thresholds: Array) -> tuple[Array, Array]:
        spread, tilt = economy.spread[own], economy.tilt[own]
        # The price that matches each rival when the advertiser's own shock is zero.
        prices = thresholds - economy.score[own]
        amounts = stored(jnp.exp(prices))
        this = steps.passed[:, None] * amounts, prices
        following = -steps.spared[:, None] * stored(_following(amounts)), stored(_following(prices))
        lift, price_lift = jnp.exp(tilt**2 / 2), jnp.exp((tilt - spread) ** 2 / 2)

        def at(bid: Array) -> tuple[Array, Array]:
            needed = (prices - bid) / spread
            passes, pays = lift * _normal_cdf(tilt - needed), price_lift * _normal_cdf(tilt - spread - needed)
            spend = (this[0] + following[0]) * pays + steps.own[:, None] * jnp.exp(bid) * passes
            if has_reserve:
                # With a score so high that matching the rival costs less than the reserve, the reserve is paid.
                for (amount, price), weight in ((this, steps.passed), (following, -steps.spared)):
                    floored = jnp.maximum(needed, (price - economy.reserve) / spread)
                    spend += weight[:, None] * jnp.exp(economy.reserve) * lift * _normal_cdf(tilt - floored)
                    spend -= amount * price_lift * _normal_cdf(tilt - spread - floored)
            allowed = (bid >= economy.reserve) & (bid > ABSENT)
            shares = allowed * queries.weights / queries.weights.size
            return steps.clicks @ (stored(passes) @ shares), (stored(spend) @ shares).sum()

        return jax.lax.map(at, tried[own])

    return _by_advertiser(one, economy, bids, queries)
