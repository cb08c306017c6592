"""A say in which operations XLA fuses into one loop."""

import jax
from jaxtyping import Array

_WORTH_STORING = 2048


def stored(values: Array) -> Array:
    """The same values, computed once and kept.

    Left to itself XLA computes them afresh inside each use, and inside a sum or a scatter it does so one at a time.
    """
    return jax.lax.optimization_barrier(values) if values.size >= _WORTH_STORING else values
