"""Compile each program once per shape, in the background."""

import functools
import gc
import hashlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from structural.numerics import devices
from structural.numerics.precision import in_float64

# On a CPU, XLA hands reductions to a library that is two to six times slower on arrays as small as ours, and that
# has leaked memory in long chains. An unknown option is an error, so it is passed only to releases known to have it.
_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ < (0, 13) else {}
# XLA compiles a kernel for every few operations. Scalar kernels, and sums left in one piece, take a third less time.
_SCALAR = {"xla_cpu_prefer_vector_width": 64, "xla_disable_hlo_passes": "tree_reduction_rewriter"}
# LLVM's lighter optimisation takes a fifth less time, and still vectorises.
_HASTY: dict[str, Any] = {"xla_backend_optimization_level": 1}
# Otherwise a GPU adds in the order that its threads arrive and picks kernels by timing, so a seed would not repeat.
_GPU_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}


class Compiled:
    """A traced function whose compilation runs in the background. Safe to call from any thread.

    Attributes:
        accelerator: The device that it runs on, if that is not the CPU.
    """

    def __init__(
        self, lowered: jax.stages.Lowered, scalar: bool = False, accelerator: Any = None, hasty: bool = False
    ) -> None:
        self.output, self.accelerator = lowered.out_info, accelerator
        self._device = accelerator or (None if jax.default_backend() == "cpu" else devices.host())
        on_cpu: dict[str, Any] = _OPTIONS | (_SCALAR if scalar else {}) | (_HASTY if hasty else {})
        options = {"cpu": on_cpu, "gpu": _GPU_OPTIONS}.get(self._device.platform if self._device else "cpu", {})
        pool = ThreadPoolExecutor(1)
        self._executable = pool.submit(in_float64(lowered.compile), options)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        self._executable.result()

    def __call__(self, *arguments: Any) -> Any:
        return self._executable.result()(*(devices.moved(arguments, self._device) if self._device else arguments))


def compiled(
    function: Callable[..., Any],
    static: Hashable,
    *arguments: Any,
    scalar: bool = False,
    hasty: bool = False,
    calls: float = 0,
    beside: Compiled | None = None,
) -> Compiled:
    """`function(static, *arguments)` as a program of `arguments`, reused for any arrays of their shapes.

    A `scalar` program compiles sooner, and suits short arrays and loops that vector instructions would not help.
    So does a `hasty` one, which suits a program of many small kernels that is compiled for longer than it runs.
    It runs on the CPU, unless it is kept `beside` another, or a GPU would repay about this many `calls`.
    """
    chosen = accelerator_for(function, static, *arguments, calls=calls) or (beside and beside.accelerator)
    return _compile(_Call.of(function, static, arguments), scalar, chosen, hasty)


def accelerator_for(function: Callable[..., Any], static: Hashable, *arguments: Any, calls: float) -> Any:
    """The GPU, if it would repay this many calls.

    That is judged from the shapes alone, never from a timing, so that a seed gives the same answer every time.
    """
    if not calls or (found := devices.accelerator()) is None:
        return None
    if devices.is_insisted_on():
        return found
    call = _Call.of(function, static, arguments)
    is_long = devices.is_long(calls * devices.Work.of(_trace(call, None).jaxpr).elements)
    return found if is_long and devices.suits(found, devices.Work.of(_trace(call, found).jaxpr)) else None


class _Call(NamedTuple):
    function: Callable[..., Any]
    static: Hashable
    structure: Any
    shapes: tuple[Any, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], static: Hashable, arguments: Any) -> "_Call":
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((np.shape(leaf), getattr(leaf, "dtype", None) or np.result_type(leaf)) for leaf in leaves)
        return cls(function, static, structure, shapes)


@functools.lru_cache(maxsize=128)
def _trace(call: _Call, accelerator: Any) -> Any:
    arguments = call.structure.unflatten([jax.ShapeDtypeStruct(*shape) for shape in call.shapes])
    with _collector_paused(), devices.tracing_for(accelerator):
        return jax.jit(functools.partial(call.function, call.static)).trace(*arguments)


@functools.lru_cache(maxsize=128)
def _compile(call: _Call, scalar: bool, accelerator: Any, hasty: bool) -> Compiled:
    with _collector_paused(), devices.tracing_for(accelerator):
        return Compiled(_trace(call, accelerator).lower(), scalar, accelerator, hasty)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes enough objects to set off a collection of everything imported, which takes a fifth of a second."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@dataclass(frozen=True)
class Fingerprinted:
    """A user's function or object as a cache key that changes when its computation does.

    In a notebook the same function can read a global that has been edited since the last call.
    Keyed on identity alone, the cache would answer with the old value.
    """

    value: Any = field(compare=False)
    identity: int
    computation: str


def fingerprinted(value: Any, computation: Callable[..., Any], *arguments: Any) -> Fingerprinted:
    traced, output = jax.make_jaxpr(computation, return_shape=True)(*arguments)
    digest = hashlib.sha256(f"{traced}{jax.tree.structure(output)}".encode())
    for constant in _constants(traced):
        is_key = hasattr(constant, "dtype") and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return Fingerprinted(value, id(value), digest.hexdigest())


def _constants(traced: Any) -> Iterator[Any]:
    """Every array that a traced function has closed over. Its printed form leaves their values out."""
    yield from getattr(traced, "consts", ())
    body = getattr(traced, "jaxpr", traced)
    for variable in [*body.outvars, *(variable for equation in body.eqns for variable in equation.invars)]:
        if isinstance(variable, Literal):
            yield variable.val
    for equation in body.eqns:
        for inner in jax.tree.leaves(dict(equation.params)):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)
