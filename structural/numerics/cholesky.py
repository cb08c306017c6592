"""Inverse Cholesky factors of many small matrices at once.

LAPACK pays a call for each matrix. With the batch on the last axis, the work is a few long vector operations.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Matrices = Float[Array, "row column batch"]
Vectors = Float[Array, "row batch"]


def times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return sum((matrices[:, k] * vectors[k] for k in range(1, len(vectors))), matrices[:, 0] * vectors[0])


def transposed_times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return sum((matrices[k] * vectors[k] for k in range(1, len(vectors))), matrices[0] * vectors[0])


@jax.custom_vjp
def inverse_cholesky(precision: Matrices) -> Matrices:
    """Lower-triangular `B` with `B @ precision @ B.T` the identity, so `B.T @ B` is the covariance."""
    size = len(precision)

    def add_row(row: Array, factor: Matrices) -> Matrices:
        border = times(factor, precision[row])
        pivot = jax.lax.rsqrt(precision[row, row] - (border**2).sum(axis=0))
        unit = (jnp.arange(size) == row)[:, None]
        return factor.at[row].set((unit - transposed_times(factor, border)) * pivot)

    return jax.lax.fori_loop(0, size, add_row, jnp.zeros_like(precision))


def _forward(precision: Matrices) -> tuple[Matrices, Matrices]:
    factor = inverse_cholesky(precision)
    return factor, factor


def _backward(factor: Matrices, cotangent: Matrices) -> tuple[Matrices]:
    """From `dB = -lower(B dP B') B`, where `lower` keeps the lower triangle and halves the diagonal (Murray 2016)."""
    size = len(factor)
    lower = (jnp.tri(size) - jnp.eye(size) / 2)[..., None]
    inner = lower * _product(cotangent, factor.swapaxes(0, 1))
    return (-_product(factor.swapaxes(0, 1), _product(inner, factor)),)


def _product(left: Matrices, right: Matrices) -> Matrices:
    return sum((left[:, k, None] * right[k] for k in range(1, len(right))), left[:, 0, None] * right[0])


inverse_cholesky.defvjp(_forward, _backward)
