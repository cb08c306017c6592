"""A sparse `I - M` on groups of neighbouring nodes, small enough to solve exactly.

Sweeps pass news only between neighbours, so on a fine grid they leave errors that vary slowly. This removes those.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from structural.numerics.envelope import Envelope, cheapest_ordering, uncrowded_graph
from structural.numerics.indexing import get
from structural.numerics.sweeps import Factors, Nodes, sum_by

_GROUP_SIZES = (24, 96, 384)
# The most multiplications that factoring the groups' matrix may take, for each entry of the nodes'.
_BUDGET = 100


class Aggregation(NamedTuple):
    """A group's equation is the mean of its nodes', with one unknown for all of them."""

    groups: Int[Array, " node"]
    shares: Float[Array, " node"]
    entry_shares: Float[Array, " entry"]
    envelope: Envelope

    @classmethod
    def of(cls, size: int, rows: np.ndarray, columns: np.ndarray) -> "Aggregation | None":
        """None if every group leads to many others. Such a chain mixes quickly, and sweeps are enough."""
        graph = uncrowded_graph(size, rows, columns)[0]
        for members in _GROUP_SIZES:
            groups = _neighbourhoods(graph, members)
            ordering = cheapest_ordering(groups[rows], groups[columns], np.arange(groups.max() + 1))
            if ordering.entries > ordering.rank.size**2 / 2 > rows.size:
                break
            if ordering.operations <= _BUDGET * rows.size:
                shares = 1 / np.bincount(groups)[groups]
                return cls._make([groups, shares, shares[rows], Envelope.of(ordering, groups[rows], groups[columns])])
        return None

    def factor(self, entries: Float[Array, " entry"]) -> Factors:
        return self.envelope.factor(entries * self.entry_shares)

    def solve(self, factors: Factors, right: Nodes, *, transposed: bool) -> Nodes:
        """`right` may leave out the last nodes, where it is zero, and the solution then leaves them out too."""
        groups, shares = self.groups[: right.size], self.shares[: right.size]
        total = sum_by(groups, right if transposed else right * shares, int(self.envelope.size))
        solution = get(factors.solve(self.envelope.steps, total, transposed=transposed), groups)
        return solution * shares if transposed else solution


def _neighbourhoods(graph: sparse.csr_array, members: int) -> np.ndarray:
    """Each node's group: the nearest of some scattered nodes or, if it reaches none, its connected part."""
    size = graph.shape[0]
    centres = np.random.default_rng(0).choice(size, -(-size // members), replace=False)
    nearest = dijkstra(graph, False, centres, return_predecessors=True, unweighted=True, min_only=True)[2]
    labels = np.where(nearest >= 0, nearest, size + connected_components(graph, directed=False)[1])
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)
