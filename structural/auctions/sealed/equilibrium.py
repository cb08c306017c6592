"""The first-price equilibrium of bidders whose values differ in distribution.

The first-order conditions are integrated down from the top bid, which is found by bisection. The clock is the log of
the chance `H` that every bid is lower. On that clock the point where bids meet the reserve is regular, a bidder's atom
there needs no special case, and the method's known instability is confined to bids that almost never win.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.auctions.sealed.ranks import RANKS, SEGMENTS, place_of, rank_at
from structural.numerics.compilation import Compiled, compiled
from structural.numerics.precision import in_float64
from structural.numerics.threads import map_threads

LEAST_CHANCE = 1e-9
# The share of bidders' surplus that they could add by deviating, above which a solution is rejected.
MAX_REGRET = 2e-3
_LANES = 128


class Games(NamedTuple):
    """Auctions side by side along the last axis. A group may have no bidders, but each game has two in all."""

    values: Float[Array, "group rank game"]
    excluded: Float[Array, "group game"]
    counts: Float[Array, "group game"]
    reserve: Float[Array, " game"]


class Path(NamedTuple):
    """From the top down: the bid, and the rank and the value of each group's bidder who makes it."""

    bids: Float[Array, "step game"]
    ranks: Float[Array, "step group game"]
    values: Float[Array, "step group game"]


@dataclass(frozen=True)
class Accuracy:
    steps: int = 192
    bisections: int = 28


def equilibrium_path(accuracy: Accuracy, games: Games) -> Path:
    clock = _clock(games, accuracy.steps)
    floor = jnp.maximum(games.reserve, _second_highest(games.values[:, 0], games.counts))
    ceiling = jnp.maximum(floor, _second_highest(games.values[:, -1], games.counts))

    def descend(top: Array, keep: bool) -> tuple[Any, Any]:
        def step(state: tuple[Array, Array], fall: Array) -> tuple[Any, Any]:
            slope, shares = _motion(games, *state)
            slope, shares = _motion(games, state[0] + fall / 2 * slope, state[1] + fall / 2 * shares)
            state = state[0] + fall * slope, state[1] + fall * shares
            return state, state if keep else None

        return jax.lax.scan(step, (top, jnp.zeros_like(games.counts)), jnp.diff(clock, axis=0))

    def bisect(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        # From too high a top, values run into bids and the bid stalls. From too low a top, it falls through the floor.
        top = (bracket[0] + bracket[1]) / 2
        stalled = descend(top, False)[0][0] > floor
        return jnp.where(stalled, bracket[0], top), jnp.where(stalled, top, bracket[1])

    top = jax.lax.fori_loop(0, accuracy.bisections, bisect, (floor, ceiling))[1]
    bids, log_ranks = descend(top, True)[1]
    ranks = jnp.exp(jnp.concatenate([jnp.zeros_like(log_ranks[:1]), log_ranks]))
    bids = jnp.maximum(jnp.concatenate([top[None], bids]), floor)
    return Path(bids, ranks, jax.vmap(lambda rank: _value_at(games, rank))(ranks))


def _clock(games: Games, steps: int) -> Float[Array, "step game"]:
    def rank_of(reserve: Array, values: Array) -> Array:
        return jnp.interp(reserve, values, RANKS)

    inside = jax.vmap(jax.vmap(rank_of, (0, 1)), (None, 0))(games.reserve, games.values)
    unsold = jnp.prod((games.excluded + (1 - games.excluded) * inside) ** games.counts, axis=0)
    lowest = jnp.sqrt(jnp.maximum(unsold, LEAST_CHANCE))
    return 2 * jnp.log(lowest + (1 - lowest) * rank_at(np.linspace(1, 0, steps + 1))[:, None])


def _second_highest(values: Array, counts: Array) -> Array:
    at_least = (counts[None] * (values[None] >= values[:, None])).sum(axis=1)
    return jnp.where((at_least >= 2) & (counts > 0), values, -jnp.inf).max(axis=0)


def _value_at(games: Games, ranks: Array) -> Array:
    inside = jnp.clip((ranks - games.excluded) / (1 - games.excluded), 0.0, 1.0)
    segment = jnp.minimum((place_of(inside, jnp) * SEGMENTS).astype(jnp.int32), SEGMENTS - 1)
    low, high = (
        jnp.take_along_axis(games.values, (segment + end)[:, None], axis=1, mode="promise_in_bounds")[:, 0]
        for end in (0, 1)
    )
    start, width = (jnp.asarray(table).at[segment].get(mode="promise_in_bounds") for table in (RANKS, np.diff(RANKS)))
    return low + (inside - start) / width * (high - low)


def _motion(games: Games, bid: Array, log_ranks: Array) -> tuple[Array, Array]:
    """The derivatives in `log H` of the bid and of each group's log rank.

    A group's first-order condition says that its rivals' reversed hazards add to one over its margin. A group whose
    margin is too thin for that does not bid this high, and the total hazard is the least over who might be bidding.
    """
    keenness = list(1 / jnp.maximum(_value_at(games, jnp.exp(log_ranks)) - bid, 1e-11))
    counts, total = list(games.counts), jnp.full_like(bid, jnp.inf)
    # Written out group by group, XLA fuses the whole step into one loop.
    for limit in keenness:
        active = [jnp.where(own <= limit, count, 0.0) for own, count in zip(keenness, counts, strict=True)]
        hazards = sum(count * own for count, own in zip(active, keenness, strict=True))
        total = jnp.minimum(total, jnp.where(sum(active) >= 2, hazards / (sum(active) - 1), jnp.inf))
    return 1 / total, jnp.stack([jnp.maximum(1 - own / total, 0.0) for own in keenness])


def _outcomes(accuracy: Accuracy, games: Games) -> tuple[Array, Array]:
    path = equilibrium_path(accuracy, games)
    log_ranks = games.counts * jnp.log(path.ranks)
    chance = jnp.exp(log_ranks.sum(axis=1))
    falls = -jnp.diff(log_ranks, axis=0)
    wins = -jnp.diff(chance, axis=0)[:, None] * falls / jnp.maximum(falls.sum(axis=1, keepdims=True), 1e-300)
    values, bids = (path.values[1:] + path.values[:-1]) / 2, (path.bids[1:] + path.bids[:-1])[:, None] / 2
    outcomes = jnp.stack([wins.sum(axis=0), (wins * values).sum(axis=0), (wins * (values - bids)).sum(axis=0)])
    return outcomes, _regret(games, path, chance) / jnp.maximum(outcomes[2].sum(axis=0), 1e-9)


def _regret(games: Games, path: Path, chance: Array) -> Array:
    """What bidders would gain in all by each switching to its best bid on the path."""
    winning = chance[:, None] / path.ranks
    types = slice(None, None, (len(chance) - 1) // 32)

    def best(_: None, value: Array) -> tuple[None, Array]:
        return None, ((value - path.bids[:, None]) * winning).max(axis=0)

    gain = jax.lax.scan(best, None, path.values[types])[1] - ((path.values - path.bids[:, None]) * winning)[types]
    return (games.counts * -jnp.diff(path.ranks[types], axis=0) * (gain[1:] + gain[:-1]) / 2).sum(axis=(0, 1))


@in_float64
def first_price_outcomes(
    values: Float[np.ndarray, "draw group rank"], excluded: np.ndarray, counts: np.ndarray, reserves: np.ndarray
) -> tuple[Float[np.ndarray, "3 draw group reserve"], Float[np.ndarray, " draw"]]:
    """As `second_price_outcomes`, and each draw's largest regret. A game that fails is solved again, more finely."""
    draws, total = len(values), len(values) * reserves.size
    outcomes, regret = np.empty((3, counts.size, total)), np.full(total, np.inf)
    lowest = values.min() - 1.0

    def batch(lanes: np.ndarray) -> Games:
        draw, reserve = np.divmod(np.resize(lanes, _LANES), reserves.size)
        sizes = np.repeat(counts[:, None].astype(float), _LANES, axis=1)
        arrays = values[draw].transpose(1, 2, 0), excluded[draw].T, sizes, np.maximum(reserves[reserve], lowest)
        return Games(*map(np.ascontiguousarray, arrays))

    def solve(program: Compiled, lanes: np.ndarray) -> Any:
        return jax.device_get(program(batch(lanes)))

    # The equations stiffen with the number of bidders.
    steps = Accuracy.steps * 2 ** max(0, int(np.ceil(np.log2(counts.sum() / 12))))
    for accuracy in (Accuracy(steps), Accuracy(8 * steps, 40)):
        if not (pending := np.flatnonzero(~(regret <= MAX_REGRET))).size:
            break
        parts = np.split(pending, range(_LANES, pending.size, _LANES))
        program = compiled(_outcomes, accuracy, batch(parts[0]))
        solved = map_threads(functools.partial(solve, program), parts)
        for lanes, (found, gain) in zip(parts, solved, strict=True):
            outcomes[..., lanes], regret[lanes] = found[..., : lanes.size], gain[: lanes.size]
    return outcomes.reshape(3, counts.size, draws, -1).swapaxes(1, 2), regret.reshape(draws, -1).max(axis=1)


@in_float64
def bid_functions(
    values: Float[np.ndarray, "group rank"], counts: np.ndarray, reserve: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each group, increasing values and their equilibrium bids. Those too low ever to win are left out."""
    games = Games(values[..., None], np.zeros((counts.size, 1)), counts[:, None].astype(float), np.array([reserve]))
    path = jax.device_get(compiled(equilibrium_path, Accuracy(4096, 52), games)(games))
    sound = np.prod(path.ranks[..., 0] ** counts, axis=1) > 100 * LEAST_CHANCE
    functions = []
    for own in path.values[sound, :, 0].T:
        # A group that does not bid near the top stays at its highest value until it joins in.
        moving = np.append(np.diff(own) < 0, True)
        functions.append((own[moving][::-1], path.bids[sound, 0][moving][::-1]))
    return functions
