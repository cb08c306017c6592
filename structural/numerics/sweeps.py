"""An iterative solver for a sparse `I - M` whose exact factors would be too large."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float, Int

from structural.numerics.envelope import Length, count_to, get, put, read, sum_by

Operator = Callable[[Array], Array]
_ROUNDS, _STEPS_PER_ROUND = 20, 250


class Sweeps(NamedTuple):
    """Symmetric Gauss-Seidel: an approximate inverse, as the entries off the diagonal in the order they are applied."""

    cells: Int[Array, "step 2"]
    entries: Int[Array, " step"]
    diagonal_nodes: Int[Array, " diagonal"]
    diagonal_entries: Int[Array, " diagonal"]
    size: Length

    @classmethod
    def of(cls, order: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> "Sweeps":
        rank = np.argsort(order)
        place = rank[rows]
        turn = np.where(place > rank[columns], place, 2 * order.size - place)
        off, on = np.flatnonzero(rows != columns), np.flatnonzero(rows == columns)
        steps = off[np.argsort(turn[off], kind="stable")]
        arrays = (np.column_stack([rows[steps], columns[steps]]), steps, rows[on], on)
        return cls._make([*(array.astype(np.int32) for array in arrays), Length(order.size)])

    def factor(self, entries: Float[Array, " entry"]) -> tuple[Array, Array]:
        diagonal = 1 - sum_by(self.diagonal_nodes, get(entries, self.diagonal_entries), int(self.size))
        return diagonal, get(entries, self.entries) / get(diagonal, self.cells[:, 0])

    def solve(self, factors: tuple[Array, Array], right: Float[Array, " node"], *, transposed: bool) -> Array:
        diagonal, weights = factors

        def apply(count: Array, x: Array) -> Array:
            step = weights.size - 1 - count if transposed else count
            cell = read(self.cells, step)
            into, source = cell[int(transposed)], cell[int(not transposed)]
            return put(x, into, get(x, into) + get(weights, step) * get(x, source))

        if transposed:
            return count_to(weights.size, apply, right) / diagonal
        return count_to(weights.size, apply, right / diagonal)


def iterate(times: Operator, roughly_invert: Operator, right: Array, tolerance: float) -> Array:
    """`x` with `times(x)` equal to `right` up to that relative error, or NaN if none is found.

    BiCGSTAB can break down, and its running residual drifts, so it is restarted from the true residual.
    """
    length = jnp.linalg.norm(right)

    def unfinished(x: Array, residual: Array) -> Array:
        # No solver gets below the rounding error of the product itself.
        return jnp.linalg.norm(residual) > tolerance * length + 50 * jnp.finfo(x.dtype).eps * jnp.linalg.norm(x)

    def one_round(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        x, residual, rounds = carry
        step = bicgstab(times, residual, tol=0, atol=tolerance * length, maxiter=_STEPS_PER_ROUND, M=roughly_invert)[0]
        return x + step, right - times(x + step), rounds + 1

    start = (jnp.zeros_like(right), right, 0)
    x, residual, _ = lax.while_loop(lambda c: unfinished(*c[:2]) & (c[2] < _ROUNDS), one_round, start)
    return jnp.where(unfinished(x, residual) | ~jnp.isfinite(length), jnp.nan, x)
