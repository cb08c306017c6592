"""Exact LU factors of a sparse `I - M`, where `M` is non-negative and its rows sum to at most one.

Such a matrix needs no pivoting, so its factors stay inside its envelope: each row of L, and each column of U, is one
unbroken run that ends at the diagonal. A band with a few full rows and columns at the end costs little more than its
entries. The loops are scalar, which XLA compiles into native code.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

_LOWER, _UPPER = 0, 1


def get(array: Array, index: Any) -> Array:
    """`array[index]` for indices known to be in bounds, which is twice as fast."""
    if jnp.ndim(index) == 0:
        return lax.dynamic_index_in_dim(array, index, 0, keepdims=False, allow_negative_indices=False)
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: Array, index: Any, value: Array) -> Array:
    # Without the barrier, XLA can decline to compile a loop over a large array natively, and it runs 100 times slower.
    value = lax.optimization_barrier(value)
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def sum_by(index: Array, values: Array, size: int) -> Array:
    return jnp.zeros(size, values.dtype).at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


class Ordering(NamedTuple):
    """`rank[node]` is its place in the elimination; `starts[place, side]` where its run of L or U begins."""

    rank: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, order: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> "Ordering":
        rank = np.empty(order.size, np.int32)
        rank[order] = np.arange(order.size)
        starts = np.tile(np.arange(order.size, dtype=np.int32), (2, 1))
        rows, columns = rank[rows], rank[columns]
        np.minimum.at(starts[_LOWER], rows, columns)
        np.minimum.at(starts[_UPPER], columns, rows)
        return cls(rank, starts.T)

    @property
    def entries(self) -> int:
        return int((np.arange(self.rank.size)[:, None] - self.starts).sum()) + self.rank.size

    @property
    def operations(self) -> float:
        """The multiplications of one factorisation, and the visit to each entry."""
        lower, upper = (np.cumsum(np.bincount(side, minlength=side.size) - 1.0) for side in self.starts.T)
        return float(lower @ upper) + 4.0 * self.entries


def cheapest_ordering(rows: np.ndarray, columns: np.ndarray, natural: np.ndarray) -> Ordering:
    """The better of the `natural` order and reverse Cuthill-McKee, each with the most connected nodes moved last."""
    size = natural.size
    degree = np.bincount(rows, minlength=size) + np.bincount(columns, minlength=size)
    crowded = degree > 5 * degree.mean()

    def crowded_last(order: np.ndarray) -> Ordering:
        return Ordering.of(order[np.argsort(crowded[order], kind="stable")], rows, columns)

    best = crowded_last(natural)
    if best.operations < 20 * rows.size:
        return best
    kept = ~(crowded[rows] | crowded[columns])
    graph = sparse.csr_array((np.ones(kept.sum(), bool), (rows[kept], columns[kept])), (size, size))
    others = (crowded_last(reverse_cuthill_mckee(graph)), Ordering.of(natural, rows, columns))
    return min(best, *others, key=lambda ordering: ordering.operations)


@jax.tree_util.register_static
class Length(int):
    """An array's length, which is fixed when compiling."""


class Envelope(NamedTuple):
    """Where the factors live. `runs[place, side]` is a run's start and base: it holds its entry `k` at `base + k`."""

    order: Int[Array, " node"]
    rank: Int[Array, " node"]
    runs: Int[Array, "node side 2"]
    slots: Int[Array, " entry"]
    length: Length

    @classmethod
    def of(cls, ordering: Ordering, rows: np.ndarray, columns: np.ndarray) -> "Envelope":
        rank, starts = ordering
        lengths = np.arange(rank.size)[:, None] + [_LOWER, _UPPER] - starts
        bases = (np.cumsum(lengths).reshape(-1, 2) - lengths - starts).astype(np.int32)
        rows, columns = rank[rows], rank[columns]
        slots = bases[np.maximum(rows, columns), (rows <= columns).astype(np.int8)] + np.minimum(rows, columns)
        runs = np.stack([starts, bases], axis=2)
        return cls._make([np.argsort(rank).astype(np.int32), rank, runs, slots, Length(ordering.entries)])

    def factor(self, entries: Float[Array, " entry"]) -> Float[Array, " slot"]:
        """The factors of `I - M`. Entries of `M` that share a cell add up."""
        runs = self.runs.reshape(-1, 2)

        def eliminate(run: Array, values: Array) -> Array:
            place, upper = run >> 1, run & 1
            start, base = read(runs, run)

            def one_entry(k: Array, values: Array) -> Array:
                other_start, other = read(runs, 2 * k + 1 - upper)
                total = _dot(values, base, values, other, lax.max(start, other_start), k)
                total = (k == place) - get(values, base + k) - total
                return put(values, base + k, lax.select(upper == 1, total, total / get(values, other + k)))

            return lax.fori_loop(start, place + upper, one_entry, values)

        return count_to(len(runs), eliminate, sum_by(self.slots, entries, int(self.length)))

    def solve(self, factors: Array, right: Float[Array, " node"], *, transposed: bool) -> Float[Array, " node"]:
        first, size = _UPPER if transposed else _LOWER, self.order.size

        def forward(place: Array, x: Array) -> Array:
            start, base = read(self.runs, place)[first]
            total = get(x, place) - _dot(factors, base, x, 0, start, place)
            return put(x, place, total / get(factors, base + place) if transposed else total)

        def backward(step: Array, x: Array) -> Array:
            place = size - 1 - step
            start, base = read(self.runs, place)[1 - first]

            def spread(k: Array, x: Array) -> Array:
                known = get(x, place) if transposed else get(x, place) / get(factors, base + place)
                return put(x, k, jnp.where(k == place, known, get(x, k) - get(factors, base + k) * known))

            return lax.fori_loop(start, place + 1, spread, x)

        return get(count_to(size, backward, count_to(size, forward, get(right, self.order))), self.rank)


def _dot(left: Array, left_base: Any, right: Array, right_base: Any, start: Array, stop: Array) -> Array:
    def add(k: Array, total: Array) -> Array:
        return total + get(left, left_base + k) * get(right, right_base + k)

    return lax.fori_loop(start, stop, add, np.zeros((), left.dtype))


def read(table: Array, row: Array) -> Array:
    return lax.optimization_barrier(get(table, row))


def count_to(count: int, body: Any, state: Any) -> Any:
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, body(*c)), (np.int32(0), state))[1]
