"""Where compiled programs run: on the CPU, unless there is a GPU and the program is both long and wide."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.custom_batching import custom_vmap

# A loop of unknown length is counted as this many steps.
ASSUMED_STEPS = 8
# A GPU repays its slower compilation only after this many array elements have been computed in all, and keeps ahead of
# its kernel launches only if the mean operation has this many. Both are estimates; benchmarks/gpu_speed.py tests them.
_LONG, _WIDE = 3e10, 1e4
# The share of a GPU's memory for one array. A program holds many at once, and several programs may run together.
_ARRAY_SHARE = 1 / 128
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "iota", "stop_gradient"}

_UNSET: Any = object()
_requested: ContextVar[Any] = ContextVar("the user's jax.default_device", default=_UNSET)
_tracing_for: ContextVar[Any] = ContextVar("the accelerator that is being traced for", default=None)
_copies: dict[tuple[int, Any], Any] = {}


class Work(NamedTuple):
    """What a traced program does: its operations, the elements that they compute, and its largest array."""

    operations: float
    elements: float
    largest: int

    @classmethod
    def of(cls, traced: Any) -> "Work":
        parts = [_work_of(equation) for equation in getattr(traced, "jaxpr", traced).eqns]
        operations, elements, largest = zip(cls(0, 0, 1), *parts, strict=True)
        return cls(sum(operations), sum(elements), max(largest))


def _work_of(equation: Any) -> Work:
    name, sizes = equation.primitive.name, [math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars]
    made, read = max(sizes, default=0), [math.prod(getattr(v.aval, "shape", ())) for v in equation.invars]
    if name in _RESHAPES:
        return Work(0, 0, made)
    if name.startswith(("scatter", "dynamic_update")):
        # To repeat exactly, XLA may have a GPU apply updates to places that can coincide one at a time.
        in_turn = not equation.params.get("unique_indices", True)
        return Work(math.prod(equation.invars[1].aval.shape[:-1]) if in_turn else 1, max(read[1:]), 1)
    if inner := [Work.of(part) for part in jax.tree.leaves(dict(equation.params)) if hasattr(part, "eqns")]:
        steps = {"scan": equation.params.get("length"), "while": ASSUMED_STEPS}.get(name, 1)
        operations, elements, largest = zip(*inner, strict=True)
        return Work(steps * sum(operations), steps * sum(elements), max(largest))
    if name == "dot_general":
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        # Multiplications inside a matrix product cost about a sixteenth of those outside one.
        return Work(1, max(*read, made * (1 + depth / 16)), made)
    return Work(1, max(read) if name.startswith("reduce") else made, made)


@contextmanager
def on_host() -> Iterator[None]:
    """Make the CPU the default device, and remember whether the user had asked for any in particular."""
    token = _requested.set(asked := _asked())
    try:
        with jax.default_device(_host_platform() or asked):
            yield
    finally:
        _requested.reset(token)


def host() -> Any:
    return jax.local_devices(backend=_host_platform())[0]


def _host_platform() -> str | None:
    """JAX_PLATFORMS may leave the CPU out, and everything then runs on the GPU."""
    return "cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None


def accelerator() -> Any:
    """This process's GPU, or the one that `jax.default_device` names. None if there is none, or it names the CPU."""
    asked = _asked()
    device = asked if hasattr(asked, "platform") else jax.local_devices(backend=asked)[0]
    return None if device.platform == "cpu" else device


def _asked() -> Any:
    return jax.config.jax_default_device if _requested.get() is _UNSET else _requested.get()


def is_insisted_on() -> bool:
    """Whether the user has named a GPU, which then takes every program that can use one, whatever its size."""
    return _asked() is not None and accelerator() is not None


def is_long(elements: float) -> bool:
    return elements >= _LONG


def suits(device: Any, work: Work) -> bool:
    return work.elements >= _WIDE * work.operations and work.largest <= 8 * array_limit(device)


def array_limit(device: Any) -> int:
    """How many float64 numbers one array on an accelerator should hold."""
    return int((device.memory_stats() or {}).get("bytes_limit", 2**33) * _ARRAY_SHARE / 8)


@contextmanager
def tracing_for(device: Any) -> Iterator[None]:
    """An accelerator, or None for the CPU."""
    token = _tracing_for.set(device)
    try:
        # By default a GPU multiplies float32 matrices with only ten bits. Asking a CPU for more just slows it.
        with jax.default_device(device or _host_platform()), jax.default_matmul_precision(device and "highest"):
            yield
    finally:
        _tracing_for.reset(token)


def lanes(function: Callable[[Any], Any], rows: Any) -> int | None:
    """While tracing for an accelerator, how many of `rows` it has room to work on at once. None for a CPU."""
    if (device := _tracing_for.get()) is None:
        return None
    largest = Work.of(jax.make_jaxpr(function)(jax.tree.map(lambda leaf: leaf[0], rows))).largest
    return max(1, min(len(jax.tree.leaves(rows)[0]), array_limit(device) // largest))


def map_rows(function: Callable[[Any], Any], rows: Any) -> Any:
    """`lax.map`: one row after another on a CPU, where each stays in the cache, and side by side on an accelerator."""
    return jax.lax.map(function, rows, batch_size=lanes(function, rows))


def sum_and_map_rows(function: Callable[[Any], tuple[Any, Any]], rows: Any, zero: Any) -> tuple[Any, Any]:
    """`map_rows` of a function whose first output is wanted only as a sum, which starts from `zero`."""
    if _tracing_for.get() is not None:
        terms, outputs = map_rows(function, rows)
        return zero + terms.sum(axis=0), outputs

    def add(total: Any, row: Any) -> tuple[Any, Any]:
        term, output = function(row)
        return total + term, output

    return jax.lax.scan(add, zero, rows)


@custom_vmap
def in_any_lane(flag: Any) -> Any:
    """`flag`, or under `vmap` whether any lane's is set. A `cond` on it still skips a branch that no lane needs."""
    return flag


@in_any_lane.def_vmap
def _across_lanes(_: int, __: Any, flags: Any) -> tuple[Any, bool]:
    return in_any_lane(flags.any()), False


def moved(tree: Any, device: Any) -> Any:
    """Its JAX arrays on `device`. A copy lasts as long as its original, so data that every call reads cross once."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or device in leaf.devices():
            return leaf
        if (copy := _copies.get(key := (id(leaf), device))) is None:
            copy = _copies[key] = jax.device_put(leaf, device)
            weakref.finalize(leaf, _copies.pop, key, None)
        return copy

    return jax.tree.map(move, tree)
