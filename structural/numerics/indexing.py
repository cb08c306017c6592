"""Reads and writes for scalar loops, without the index checks that would take most of their time.

XLA compiles nested loops over these into one native kernel. A loop must write a buffer before it reads it: in the
other order XLA copies the whole buffer at every step. And no two independent operations of a loop's body may both
touch arrays of over 256 kB, or XLA runs each as a task of its own; `TF_CPP_VMODULE=thunk_emitter=3` reports that.
"""

from jax import Array, lax


def get(array: Array, *index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def at(array: Array, index: Array | int) -> Array:
    """One entry or row. An index past the end reads the last."""
    return lax.dynamic_index_in_dim(array, index, 0, keepdims=False, allow_negative_indices=False)


def put(array: Array, index: Array | int, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value.astype(array.dtype), index, 0, allow_negative_indices=False)


def add(array: Array, index: Array, value: Array) -> Array:
    return array.at[index].add(value, mode="promise_in_bounds", wrap_negative_indices=False)
