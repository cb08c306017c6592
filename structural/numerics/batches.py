"""Long compiled loops, cut into short calls so that progress shows and Ctrl-C is heard."""

import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from structural.distributed.calls import spread_rows
from structural.numerics.compilation import compiled
from structural.numerics.devices import ASSUMED_STEPS, lanes
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64, to_device
from structural.numerics.threads import cores, map_threads, progress_bar

MAX_STEPS = 64
_SECONDS_PER_CALL = 0.2
_BUFFER_FLOATS = 2**21


def scan_first(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, count: Any) -> tuple[Any, Any]:
    """`lax.scan` for a number of steps that is not known when compiling. Outputs past `count` are zero."""
    step = jax.jit(step)
    shapes = jax.eval_shape(step, state, count)[1]
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
    length = min(MAX_STEPS, max(1, _BUFFER_FLOATS // max(size, 1)))

    def body(index: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, output = step(carry[0], index)
        return state, jax.tree.map(lambda buffer, value: buffer.at[index].set(value), carry[1], output)

    buffers = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(jnp.zeros_like(count), count, body, (state, buffers))


def steps_per_call(seconds_per_step: float, buffers: Any) -> int:
    return max(1, min(jax.tree.leaves(buffers)[0].shape[0], int(_SECONDS_PER_CALL / max(seconds_per_step, 1e-9))))


def first_rows(buffers: Any, count: int) -> Any:
    return jax.tree.map(lambda buffer: np.asarray(buffer)[:count].copy(), buffers)


def concatenate(parts: list[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *parts)


@in_float64
def map_draws(
    function: Callable[[Any, Any, Any], Any],
    static: Hashable,
    draws: Any,
    shared: Any,
    *,
    description: str = "Draws",
    progress: bool = True,
    repeats: int = 1,
) -> Any:
    """`function(static, draw, shared)` for each row of `draws`, stacked as NumPy arrays.

    On a CPU draws run one after another inside a compiled loop, so one slow draw holds up no others. On a GPU they
    run side by side. Any number of draws uses the same program, which the caller will use `repeats` times.
    """
    work = functools.partial(_map_own_draws, (function, static), shared, description, progress, repeats)
    return spread_rows(work, draws, shared)


def _map_own_draws(task: Any, shared: Any, description: str, progress: bool, repeats: int, draws: Any) -> Any:
    total = len(jax.tree.leaves(draws)[0])
    shared = to_device(shared)

    def padded(start: int) -> Any:
        rows = np.minimum(np.arange(start, start + MAX_STEPS), total - 1)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], draws)

    program = compiled(_run_batch, task, padded(0), shared, 1, calls=repeats * total / ASSUMED_STEPS)
    floats = total * sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(program.output))
    require_memory(2 * floats, f"Keeping this result for {total:,} draws", "Ask for fewer draws.")

    def run(span: tuple[int, int]) -> Any:
        return first_rows(program(padded(span[0]), shared, span[1]), span[1])

    program.wait()
    if program.accelerator:
        parts, size = [], jax.tree.leaves(program.output)[0].shape[0]
    else:
        began = time.perf_counter()
        parts = [run((0, 1))]
        size = min(steps_per_call(time.perf_counter() - began, program.output), -(-total // cores()))
    spans = [(start, min(size, total - start)) for start in range(len(parts), total, size)]
    with progress_bar(description, len(spans), progress) as bar:
        return concatenate(parts + map_threads(run, spans, bar))


def _run_batch(task: tuple[Callable[..., Any], Hashable], draws: Any, shared: Any, count: Any) -> Any:
    function, static = task

    def of_draw(draw: Any) -> Any:
        return function(static, draw, shared)

    def step(_: None, index: Any) -> tuple[None, Any]:
        return None, of_draw(jax.tree.map(lambda leaf: leaf[index], draws))

    if together := lanes(of_draw, draws):
        return jax.vmap(of_draw)(jax.tree.map(lambda leaf: leaf[:together], draws))
    return scan_first(step, None, count)[1]
