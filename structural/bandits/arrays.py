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
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def special(array: Array) -> Any:
    return scipy.special if namespace(array) is np else jax.scipy.special


def replaced(array: Array, index: Any, value: Any) -> Array:
    """A copy of `array` with `value` at `index`."""
    if not isinstance(array, np.ndarray):
        return array.at[index].set(value, mode="promise_in_bounds")
    array = array.copy()
    array[index] = value
    return array


def vector(xp: Any, *scalars: Any) -> Array:
    return xp.asarray(scalars, dtype=float)


def project(matrices: Array, rows: Array) -> Array:
    """`matrices[arm] @ row` for every arm, and for one row or several."""
    flat = rows @ matrices.reshape(-1, matrices.shape[-1]).T
    return flat.reshape(*rows.shape[:-1], *matrices.shape[:-1])
