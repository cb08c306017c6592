"""What differs between NumPy, which runs the live loop, and JAX, which compiles the same code for simulations.

A call into JAX costs more than a whole step of a linear bandit does in NumPy.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax
from scipy.linalg.blas import dger

Array = Any
State = dict[str, Any]


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def special(array: Array) -> Any:
    return scipy.special if namespace(array) is np else jax.scipy.special


def part(array: Array, index: Any) -> Array:
    """`array[index]`, without the checks of the index that JAX would compile."""
    if isinstance(array, np.ndarray):
        return array[index]
    if array.ndim < 3:
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
    # XLA copies a flat slice with vector instructions, and the barrier stops it from copying again for each reader.
    size = math.prod(array.shape[1:])
    flat = lax.dynamic_slice_in_dim(array.ravel(), index * size, size, allow_negative_indices=False)
    return lax.optimization_barrier(flat).reshape(array.shape[1:])


def replaced(array: Array, index: Any, value: Any) -> Array:
    """`array` with `value` at `index`. A NumPy array is changed in place."""
    if isinstance(array, np.ndarray):
        array[index] = value
        return array
    return lax.dynamic_update_index_in_dim(
        array, jnp.asarray(value, array.dtype), index, 0, allow_negative_indices=False
    )


def ending_with(vector: Array, start: int, values: Any) -> Array:
    """`vector` with `values` from `start` on. A NumPy vector is changed in place, so pass a new one."""
    if not isinstance(vector, np.ndarray):
        return jnp.concatenate([vector[:start], jnp.broadcast_to(values, vector[start:].shape)])
    vector[start if start + 1 == len(vector) else slice(start, None)] = values
    return vector


def with_outer(matrices: Array, index: Any, matrix: Array, left: Array, right: Array) -> Array:
    """`matrices` with an outer product added to `matrix`, the one at `index`. NumPy arrays are changed in place."""
    if not isinstance(matrices, np.ndarray):
        return replaced(matrices, index, matrix + left[:, None] * right)
    # BLAS copies unless the transpose is in Fortran's order, which `Core.own` sees to.
    dger(1.0, right, left, 1, 1, matrix.T, 1, 1, 1)
    return matrices


def leading_squares(rows: Array, factor: float) -> Array:
    """`factor` times each row's sum of squares, without its last entry."""
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        return np.square(rows).dot(_all_but_last(rows.shape[1], factor))
    return factor * namespace(rows).vecdot(rows[..., :-1], rows[..., :-1])


@functools.lru_cache(maxsize=64)
def _all_but_last(size: int, value: float) -> np.ndarray:
    return np.append(np.full(size - 1, value), 0.0)


def scalars(array: Array) -> Any:
    """A vector's entries. Arithmetic is several times quicker on Python's floats than on NumPy's."""
    return array.tolist() if isinstance(array, np.ndarray) else list(array)


def entry(array: Array, index: Any) -> Any:
    return array.item(index) if isinstance(array, np.ndarray) else part(array, index)


def larger(first: Any, second: Any) -> Any:
    return max(first, second) if isinstance(first, float) else namespace(first).maximum(first, second)


def project(matrices: Array, rows: Array) -> Array:
    """`matrices[arm] @ row` for every arm, and for one row or several."""
    arms, height, width = matrices.shape
    if rows.ndim == 1:
        return matrices.reshape(-1, width).dot(rows).reshape(arms, height)
    return (rows @ matrices.reshape(-1, width).T).reshape(-1, arms, height)
