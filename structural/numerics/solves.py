"""Small linear systems inside compiled loops, where `jnp.linalg.solve` spends most of its time on bookkeeping."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import linalg
from jaxtyping import Array, Float

Matrix = Float[Array, "row row"]
Vector = Float[Array, " row"]


@jax.custom_jvp
def solve(matrix: Matrix, vector: Vector) -> Vector:
    """Eliminating with the vector as a last column applies the pivots to it, so no permutation has to be built."""
    reduced = linalg.lu(jnp.column_stack([matrix, vector]))[0]
    return linalg.triangular_solve(reduced[:, :-1], reduced[:, -1:], left_side=True)[:, 0]


@solve.defjvp
def _solve_with_slopes(arguments: Any, tangents: Any) -> Any:
    return jax.jvp(jnp.linalg.solve, arguments, tangents)


def solve_positive(matrix: Matrix, vector: Vector) -> Vector:
    """For a symmetric positive definite matrix."""
    return jax.scipy.linalg.cho_solve((linalg.cholesky(matrix, symmetrize_input=False), True), vector)
