"""Exact LU factors of a sparse `I - M`, where `M` is non-negative and its rows sum to at most one.

Such a matrix needs no pivoting, so its factors stay inside its envelope: each row of L, and each column of U, is one
unbroken run that ends at the diagonal. A band with a few full rows and columns at the end costs little more than its
entries. The loops are scalar, which XLA compiles into native code.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from structural.numerics.indexing import at, get
from structural.numerics.sweeps import Factors, Length, count_to, read, sum_by, write

_LOWER, _UPPER = 0, 1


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


def uncrowded_graph(size: int, rows: np.ndarray, columns: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """The links that touch none of the most connected nodes, and a mask of those nodes."""
    degree = np.bincount(rows, minlength=size) + np.bincount(columns, minlength=size)
    crowded = degree > 5 * degree.mean()
    kept = ~(crowded[rows] | crowded[columns])
    return sparse.csr_array((np.ones(kept.sum(), bool), (rows[kept], columns[kept])), (size, size)), crowded


def cheapest_ordering(rows: np.ndarray, columns: np.ndarray, natural: np.ndarray) -> Ordering:
    """The better of the `natural` order and reverse Cuthill-McKee, each with the most connected nodes moved last."""
    graph, crowded = uncrowded_graph(natural.size, rows, columns)

    def crowded_last(order: np.ndarray) -> Ordering:
        return Ordering.of(order[np.argsort(crowded[order], kind="stable")], rows, columns)

    best = crowded_last(natural)
    if best.operations < 20 * rows.size:
        return best
    others = (crowded_last(reverse_cuthill_mckee(graph)), Ordering.of(natural, rows, columns))
    return min(best, *others, key=lambda ordering: ordering.operations)


class Envelope(NamedTuple):
    """Where the factors are worked out.

    Run `2 * place + side` has a start and a base, and holds entry `k` in slot `base + k`. U's runs end in a pivot.
    """

    runs: Int[Array, "run 2"]
    entry_slots: Int[Array, " entry"]
    steps: Int[Array, "step 2"]
    step_slots: Int[Array, " step"]
    pivot_slots: Int[Array, " node"]
    lower_steps: Length
    size: Length

    @classmethod
    def of(cls, ordering: Ordering, rows: np.ndarray, columns: np.ndarray) -> "Envelope":
        (rank, starts), places = ordering, np.arange(ordering.rank.size, dtype=np.int32)
        lengths, nodes = places[:, None] - starts, np.argsort(rank).astype(np.int32)
        pivot = np.array([0, 1])
        bases = (np.cumsum(lengths + pivot).reshape(-1, 2) - places[:, None] - pivot).astype(np.int32)
        rows, columns = rank[rows], rank[columns]
        entry_slots = bases[np.maximum(rows, columns), (rows <= columns).astype(np.int8)] + np.minimum(rows, columns)

        def cells(side: int) -> tuple[np.ndarray, np.ndarray]:
            own = np.repeat(places, lengths[:, side])
            k = np.arange(own.size, dtype=np.int32) + (places - np.cumsum(lengths[:, side], dtype=np.int32))[own]
            return np.column_stack([nodes[own], nodes[k]]), bases[own, side] + k

        # Rows of L are applied from first to last, and then columns of U from last to first.
        (lower, lower_slots), (upper, upper_slots) = cells(_LOWER), cells(_UPPER)
        # A last step that does nothing keeps the list from being empty.
        steps = np.concatenate([lower, upper[::-1, ::-1], np.zeros((1, 2), np.int32)])
        step_slots = np.concatenate([lower_slots, upper_slots[::-1], [ordering.entries]], dtype=np.int32)
        runs = np.column_stack([starts.ravel(), bases.ravel()])
        pivot_slots = bases[rank, _UPPER] + rank
        return cls._make([runs, entry_slots, steps, step_slots, pivot_slots, Length(len(lower)), Length(rank.size)])

    def factor(self, entries: Float[Array, " entry"]) -> Factors:
        """The factors of `I - M`. Entries of `M` that share a cell add up."""

        def eliminate(run: Array, values: Array) -> Array:
            place, upper = run >> 1, run & 1
            start, base = read(self.runs, run)

            def one_entry(k: Array, values: Array) -> Array:
                other_start, other = read(self.runs, 2 * k + 1 - upper)

                def add_product(j: Array, total: Array) -> Array:
                    return total + at(values, base + j) * at(values, other + j)

                total = lax.fori_loop(lax.max(start, other_start), k, add_product, np.zeros((), values.dtype))
                total = (k == place) - at(values, base + k) - total
                return write(values, base + k, lax.select(upper == 1, total, total / at(values, other + k)))

            return lax.fori_loop(start, place + upper, one_entry, values)

        values = count_to(len(self.runs), eliminate, sum_by(self.entry_slots, entries, len(self.steps) + self.size))
        pivots = get(values, self.pivot_slots)
        is_upper = lax.iota(np.int32, len(self.steps)) >= int(self.lower_steps)
        return Factors(-get(values, self.step_slots) / jnp.where(is_upper, get(pivots, self.steps[:, 1]), 1.0), pivots)
