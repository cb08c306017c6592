"""What differs between NumPy, which runs the live loop, and JAX, which compiles the same code for simulations.

A call into JAX costs more than a whole step of a linear bandit does in NumPy.
"""

from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

Array = Any
State = dict[str, Any]


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def special(array: Array) -> Any:
    return scipy.special if namespace(array) is np else jax.scipy.special


def replaced(array: Array, index: Any, value: Any) -> Array:
    """A copy of `array` with `value` at `index`."""
    if not isinstance(array, np.ndarray):
        return array.at[index].set(value, mode="promise_in_bounds")
    array = array.copy()
    array[index] = value
    return array


def scalars(array: Array) -> Any:
    """A vector's entries. Arithmetic is several times quicker on Python's floats than on NumPy's."""
    return array.tolist() if isinstance(array, np.ndarray) else list(array)


def entry(array: Array, index: Any) -> Any:
    return array.item(index) if isinstance(array, np.ndarray) else array[index]


def larger(first: Any, second: Any) -> Any:
    return max(first, second) if isinstance(first, float) else jnp.maximum(first, second)


def project(matrices: Array, rows: Array) -> Array:
    """`matrices[arm] @ row` for every arm, and for one row or several."""
    arms, height, width = matrices.shape
    if rows.ndim == 1:
        return matrices.reshape(-1, width).dot(rows).reshape(arms, height)
    return (rows @ matrices.reshape(-1, width).T).reshape(-1, arms, height)
