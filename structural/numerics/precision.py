"""float64 inside the package, without touching JAX's global setting."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from structural.numerics.devices import on_host

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def in_float64(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Run `function` with 64-bit JAX types, on the CPU. The settings belong to a thread, so workers need them too."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        with jax.enable_x64(True), on_host():
            return function(*args, **kwargs)

    return wrapper


def to_device(tree: Value) -> Value:
    """Copy arrays to the device, with floats as float64.

    The copy matters: JAX remembers a NumPy array that a float32 function has closed over, and would
    hand back the float32 buffer.
    """

    def fresh(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return np.array(leaf, dtype=np.float64 if leaf.dtype.kind == "f" else None, order="C")

    return jax.device_put(jax.tree.map(fresh, tree))


def to_numpy(tree: Any) -> Any:
    """JAX arrays fall back to float32 once used outside `in_float64`, so results leave as NumPy."""
    return jax.tree.map(np.array, tree)
