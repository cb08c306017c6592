"""Normal distributions given by many small precision matrices at once.

LAPACK pays a call for each matrix. With the batch on the last axis, the work is a few long vector operations.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Matrices = Float[Array, "row column batch"]
Vectors = Float[Array, "row batch"]


def times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return (matrices * vectors).sum(axis=1)


def transposed_times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return (matrices * vectors[:, None]).sum(axis=0)


def inverse_cholesky(precision: Matrices) -> Matrices:
    """Lower-triangular `B` with `B @ precision @ B.T` the identity, so `B.T @ B` is the covariance.

    Gaussian elimination in place: the columns already cleared hold the inverse factor, the others what remains.
    """
    column = np.arange(len(precision))[:, None]

    def eliminate(work: Matrices, index: Array) -> tuple[Matrices, Vectors]:
        pivot_row = work[index]
        scale = jax.lax.rsqrt(pivot_row[index])
        row = jnp.where(column == index, 1.0, pivot_row) * scale
        work = jnp.where(column == index, 0.0, work) - (pivot_row * scale)[:, None] * row
        return work, jnp.where(column <= index, row, 0.0)

    return jax.lax.scan(eliminate, precision, jnp.arange(len(precision)))[1]


@jax.custom_vjp
def normal_from_noise(
    shared: Float[Array, "row column"], own: Matrices, pull: Vectors, noise: Vectors
) -> tuple[Vectors, Float[Array, ""]]:
    """Standard normal `noise` as a draw with precision `P = shared + own` and mean `P^-1 pull`, and the log-Jacobian.

    Differentiable in `shared` and `pull` only.
    """
    return _forward(shared, own, pull, noise)[0]


def _forward(shared: Array, own: Matrices, pull: Vectors, noise: Vectors) -> tuple[tuple[Vectors, Array], Any]:
    factor = inverse_cholesky(shared[..., None] + own)
    centre = times(factor, pull)
    return (transposed_times(factor, centre + noise), jnp.log(jnp.diagonal(factor)).sum()), (factor, centre, noise)


def _backward(saved: Any, cotangents: tuple[Vectors, Array]) -> tuple[Any, ...]:
    """From `dB = -lower(B dP B') B`, where `lower` keeps the lower triangle and halves the diagonal (Murray 2016).

    The middle matrix is of low rank apart from that triangle, so no product of two batches of matrices is needed.
    """
    (factor, centre, noise), size = saved, len(saved[0])
    pulled = times(factor, cotangents[0])
    running = ((np.tri(size) - np.eye(size) / 2) @ (pulled[:, None] * factor).reshape(size, -1)).reshape(factor.shape)
    middle = noise[:, None] * running + pulled[:, None] * transposed_times(factor, centre) + cotangents[1] / 2 * factor
    shared = -jnp.einsum("kin,kjn->kij", factor, middle).sum(axis=0)
    return (shared + shared.T) / 2, None, transposed_times(factor, pulled), None


normal_from_noise.defvjp(_forward, _backward)
