"""Triangular factors of a sparse `I - M` as a list of steps, and an iterative solver for when they are approximate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float, Int

from structural.numerics.indexing import add, at, get, put

Operator = Callable[[Array], Array]
Nodes = Float[Array, " node"]
_ROUNDS, _STEPS_PER_ROUND = 20, 250


@jax.tree_util.register_static
class Length(int):
    """An array's length, which is fixed when compiling."""


class Factors(NamedTuple):
    """To solve, each step adds its weight times one unknown to another; then each unknown is divided by its pivot."""

    weights: Float[Array, " step"]
    pivots: Nodes

    def solve(self, steps: Int[Array, "step 2"], right: Nodes, *, transposed: bool) -> Nodes:
        def apply(count: Array, x: Array) -> Array:
            step = len(steps) - 1 - count if transposed else count
            cell = read(steps, step)
            into, source = cell[int(transposed)], cell[int(not transposed)]
            return write(x, into, at(x, into) + at(self.weights, step) * at(x, source))

        if transposed:
            return count_to(len(steps), apply, right / self.pivots)
        return count_to(len(steps), apply, right) / self.pivots


class Sweeps(NamedTuple):
    """Symmetric Gauss-Seidel: approximate factors made of the entries of `M`, below and then above the diagonal."""

    steps: Int[Array, "step 2"]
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

    def factor(self, entries: Float[Array, " entry"]) -> Factors:
        pivots = 1 - sum_by(self.diagonal_nodes, get(entries, self.diagonal_entries), int(self.size))
        return Factors(get(entries, self.entries) / get(pivots, self.steps[:, 1]), pivots)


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


def sum_by(index: Array, values: Array, size: int) -> Array:
    return add(jnp.zeros(size, values.dtype), index, values)


def count_to(count: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """A loop with a 32-bit counter, like the indices that it reads."""
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, body(*c)), (np.int32(0), state))[1]


# With several cores, XLA runs a loop 100 times slower if its body reads two large arrays independently. The barriers
# keep the reads in one chain.
def read(table: Array, row: Array) -> Array:
    return lax.optimization_barrier(at(table, row))


def write(array: Array, index: Array, value: Array) -> Array:
    return put(array, index, lax.optimization_barrier(value))
