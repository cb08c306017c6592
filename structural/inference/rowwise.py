"""Stochastic variational inference whose step touches only one block of users' rows.

Stock SVI passes every user's parameters through the optimiser at every step, so an epoch is quadratic in the number
of users. Here each block of users owns its rows and their Adam moments, and an epoch is linear.
"""

import functools
import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy.special import ndtri

from structural.distributed.calls import total
from structural.distributed.checkpoints import Stage
from structural.errors import ConvergenceError
from structural.numerics.compilation import compiled
from structural.numerics.threads import map_threads, progress_bar
from structural.results.result import Finding

# Blocks in one step. They run in threads, but the number is fixed so that the result does not depend on the cores.
TOGETHER = 2
_NOISE_SLOTS, _NOISE_SLACK = 64, 2**17
_USUAL_EPOCHS = 60
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95)


class Normal(NamedTuple):
    """Independent normal guides for the entries of an array."""

    loc: Any
    log_scale: Any

    def draw(self, noise: "Noise") -> Any:
        return self.loc + jnp.exp(self.log_scale) * noise(self.loc.shape)

    @property
    def entropy(self) -> Any:
        return self.log_scale + (1 + math.log(2 * math.pi)) / 2

    @property
    def divergence(self) -> Any:
        """Kullback-Leibler, from the standard normal."""
        return (self.loc**2 + jnp.exp(2 * self.log_scale) - 1) / 2 - self.log_scale


class Noise:
    """Standard normal arrays, cut from a pool at random places: drawing them afresh would be most of a step."""

    def __init__(self, pool: Any, offsets: Any, sign: Any) -> None:
        self._pool, self._offsets, self._sign, self._used = pool, offsets, sign, 0

    def __call__(self, shape: tuple[int, ...]) -> Any:
        lap, slot = divmod(self._used, _NOISE_SLOTS)
        self._used += 1
        start = (self._offsets[slot] + 7919 * lap) % _NOISE_SLACK
        return self._sign * jax.lax.dynamic_slice(self._pool, (start,), (math.prod(shape),)).reshape(shape)

    def other(self, which: Any) -> "Noise":
        """A source that is independent of this one, and of any with another `which`."""
        return Noise(self._pool, self._offsets[::-1] + 104_729 * which, self._sign)

    def uniform(self, shape: tuple[int, ...]) -> Any:
        """Between 0 and 1, from the digits of normals beyond their second."""
        return jnp.minimum(128 * self(shape) % 1, 1 - 1e-6)


class Slopes(NamedTuple):
    """A block's part of the evidence lower bound, its gradients, and the new value of its `settled` state."""

    bound: Any
    shared: Any
    rows: Any
    settled: Any = ()


class Objective(Hashable, Protocol):
    def slopes(self, shared: Any, rows: Any, settled: Any, block: Any, common: Any, noise: Noise, rate: Any) -> Slopes:
        """For one block, which carries its share of the terms that belong to no user.

        `shared` and `rows` are moved by Adam. `settled` is state of the block that the objective updates itself.
        """


@dataclass(frozen=True)
class Schedule:
    """The learning rate falls to the next of `rates` when a window of epochs gains no more than about `tolerance`."""

    tolerance: float
    max_epochs: int
    rates: tuple[float, ...] = (0.1, 0.03, 0.01)
    window: int = 16
    learn_shared: bool = True


class Solution(NamedTuple):
    """`rows` and `settled` are lists by block; `trace` has each epoch's `bound`, learning `rate` and `seconds`."""

    shared: Any
    rows: list[Any]
    settled: list[Any]
    trace: pd.DataFrame
    converged: bool

    def finding(self, what: str) -> Finding:
        if self.converged:
            return Finding(f"{what} converged in {len(self.trace):,} epochs: its bound had stopped rising.")
        return Finding(f"{what} has not converged after {len(self.trace):,} epochs. Raise max_steps=.", problem=True)


def user_blocks(loads: np.ndarray, wanted: float) -> np.ndarray:
    """`members[block, slot]` for about `wanted` blocks, padded with -1. Dealing by load, to and fro, evens them out."""
    blocks = TOGETHER * int(np.clip(np.ceil(wanted / TOGETHER), 1, max(1, len(loads) // TOGETHER)))
    dealt = np.append(np.argsort(-loads, kind="stable"), np.full(-len(loads) % blocks, -1)).reshape(-1, blocks)
    dealt[1::2] = dealt[1::2, ::-1]
    return np.ascontiguousarray(dealt.T)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`start, start + 1, ...` for each start, one after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def rows_of(members: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of these users in a table sorted by user, whose rows begin at `starts`, and each row's slot."""
    lengths = np.where(members < 0, 0, starts[members + 1] - starts[members])
    return ranges(starts[members], lengths), np.repeat(np.arange(len(members), dtype=np.int32), lengths)


def stratified_normals(draws: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """Independent columns of standard normals, stratified and mirrored, so that a mean over a few draws is close."""
    half = -(-draws // 2)
    strata = rng.permuted(np.broadcast_to(np.arange(half)[:, None], (half, columns)), axis=0)
    noise = ndtri((strata + rng.uniform(1e-6, 1, strata.shape)) / (2 * half)) * rng.choice([-1, 1], strata.shape)
    return np.concatenate([noise, -noise])[:draws]


class Optimiser:
    """Compiles in the background as soon as it is made, so that the caller can go on preparing blocks.

    Args:
        objective: What to maximise.
        shared: Starting values of the parameters that belong to no user.
        rows, settled, block: Arrays with the shapes of one block's parameters, own state and data.
        common: Data that every block reads.
        blocks: How many there will be.
    """

    def __init__(
        self,
        objective: Objective,
        shared: Any,
        rows: Any,
        settled: Any,
        block: Any,
        common: Any,
        blocks: int = TOGETHER,
    ) -> None:
        leaves = jax.tree.leaves((shared, rows, settled))
        self._dtype = leaves[0].dtype
        self._pool_size = max(leaf.size for leaf in leaves) + _NOISE_SLACK
        self._shared, self._common = shared, common
        number = np.zeros((), self._dtype)
        noise = (np.empty(self._pool_size, self._dtype), np.zeros(_NOISE_SLOTS, np.int32), number)
        arguments: tuple[Any, ...] = (shared, _fresh(rows), settled, block, common, noise, number)
        self._visit = compiled(_visit, objective, *arguments, calls=_USUAL_EPOCHS * blocks)
        arguments = (_fresh(shared), shared, [shared] * TOGETHER, number, number)
        self._update = compiled(_update, None, *arguments, beside=self._visit)

    def run(
        self,
        rows: Sequence[Any],
        settled: list[Any],
        blocks: Sequence[Any],
        schedule: Schedule,
        rng: np.random.Generator,
        description: str,
        progress: bool,
    ) -> Solution:
        """Climb from these starting values. Blocks come in a multiple of `TOGETHER`, the same in each part."""
        pool = rng.standard_normal(self._pool_size).astype(self._dtype)
        moving, average, own = jax.device_put((_fresh(self._shared), self._shared, list(map(_fresh, rows))))
        state = _State(moving, average, own, settled)
        data = jax.device_put((list(blocks), self._common, pool))
        steps = len(blocks) // TOGETHER
        # With many steps to an epoch the shared parameters settle early, and so do the rows that follow them.
        # Each further epoch then also costs more, and must gain more to be worth it.
        window = max(4, 2 * round(schedule.window / steps**0.35 / 2))
        # The built-in models work in float32, whose rounding differs too much between machines to be compared.
        witness = functools.partial(self._bounds, data) if self._dtype == np.float64 else None
        stage, noise = Stage("row-wise SVI", witness, by_part=True), rng.bit_generator
        state, (level, began, trace, noise.state) = stage.resumed(state, (0, 0, [], noise.state))
        with progress_bar(description, None, progress) as bar:
            while level < len(schedule.rates) and len(trace) < schedule.max_epochs:
                rate = schedule.rates[level]
                shared_rate = rate / math.sqrt(steps) * schedule.learn_shared
                offsets = rng.integers(_NOISE_SLACK, size=(len(blocks), _NOISE_SLOTS), dtype=np.int32)
                # The second epoch mirrors the noise of the first, which cancels most of it in their mean.
                for sign in (1.0, -1.0)[: schedule.max_epochs - len(trace)]:
                    bound, clock = 0.0, time.perf_counter()
                    for group in rng.permutation(len(blocks)).reshape(steps, TOGETHER):
                        state.count += 1
                        weight = 1 / min(state.count, window * steps / 2)
                        bound += self._step(state, data, group, offsets, (sign, rate, shared_rate, weight))
                    if not math.isfinite(bound):
                        raise ConvergenceError(
                            f"{description} failed: the density is not finite. Check the data for extreme values."
                        )
                    trace.append((bound, rate, time.perf_counter() - clock))
                    bar.update()
                if _has_levelled(
                    [epoch[0] for epoch in trace[began:]], window, schedule.tolerance * steps**0.25, last=level > 0
                ):
                    level, began = level + 1, len(trace)
                stage.save(state, (level, began, trace, noise.state))
        stage.save(state, (level, began, trace, noise.state), now=True)
        shared, own, settled = jax.tree.map(
            np.asarray, (state.average, [rows for rows, _ in state.rows], state.settled)
        )
        return Solution(
            shared,
            own,
            settled,
            pd.DataFrame(trace, columns=["bound", "rate", "seconds"]).rename_axis("epoch"),
            level == len(schedule.rates),
        )

    def _bounds(self, data: Any, state: "_State") -> np.ndarray:
        """Of the first few blocks, under fixed noise."""
        (blocks, common, pool), one = data, np.ones((), self._dtype)
        noise = (pool, np.arange(_NOISE_SLOTS, dtype=np.int32) * 1021, one)
        visits = zip(state.rows, state.settled, blocks[:8], strict=False)
        return np.array([[self._visit(state.shared[0], *own, common, noise, one)[0] for own in visits]])

    def _step(
        self, state: "_State", data: Any, group: np.ndarray, offsets: np.ndarray, numbers: Sequence[float]
    ) -> float:
        sign, rate, shared_rate, weight = np.array(numbers, self._dtype)
        blocks, common, pool = data

        def visit(at: int) -> tuple[float, Any]:
            noise = (pool, offsets[at], sign)
            bound, slope, state.rows[at], state.settled[at] = self._visit(
                state.shared[0], state.rows[at], state.settled[at], blocks[at], common, noise, rate
            )
            return float(bound), slope

        bounds, slopes = zip(*total(map_threads(visit, group)), strict=True)
        state.shared, state.average = self._update(state.shared, state.average, list(slopes), shared_rate, weight)
        return float(sum(bounds))


@jax.tree_util.register_dataclass
@dataclass
class _State:
    """`shared` and each of `rows` pair parameters with their Adam moments. `average` smooths the shared ones."""

    shared: Any
    average: Any
    rows: list[Any]
    settled: list[Any]
    count: int = 0


def _has_levelled(trace: list[float], window: int, tolerance: float, *, last: bool) -> bool:
    """Whether the latest window's mean bound is no better than that of the one before it."""
    window = window // 2 + window // 2 % 2 if last else window
    return len(trace) >= 2 * window and np.mean(trace[-window:]) - np.mean(trace[-2 * window : -window]) <= tolerance


def _fresh(parameters: Any) -> tuple[Any, Any]:
    zeros = jax.tree.map(np.zeros_like, parameters)
    return parameters, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros)


def _ascend(state: tuple[Any, Any], slope: Any, rate: Any) -> tuple[Any, Any]:
    direction, moments = _ADAM.update(slope, state[1])
    return jax.tree.map(lambda value, step: value + rate * step, state[0], direction), moments


def _visit(
    objective: Objective, shared: Any, rows: Any, settled: Any, block: Any, common: Any, noise: Any, rate: Any
) -> Any:
    slopes = objective.slopes(shared, rows[0], settled, block, common, Noise(*noise), rate)
    return slopes.bound, slopes.shared, _ascend(rows, slopes.rows, rate), slopes.settled


def _update(_: None, shared: Any, average: Any, slopes: list[Any], rate: Any, weight: Any) -> Any:
    shared = _ascend(shared, jax.tree.map(lambda *parts: sum(parts), *slopes), rate)
    return shared, jax.tree.map(lambda mean, value: mean + weight * (value - mean), average, shared[0])
