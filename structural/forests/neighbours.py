"""A forest as a set of weights on its training rows, for the solvers that need the rows themselves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from structural.forests.bags import little_bags_variance
from structural.forests.grove import Grove, Query
from structural.forests.settings import SMALLER_FOREST
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.numerics.threads import map_threads, progress_bar


class Neighbourhood(NamedTuple):
    """The training rows that share a leaf with one point.

    Attributes:
        rows: Their positions in the table.
        weights: Their forest weights, which sum to one.
        by_tree: Trees by those rows: the weight that each tree gives. Only trees that the point met are here.
    """

    rows: np.ndarray
    weights: np.ndarray
    by_tree: sparse.csr_array

    def std_error(self, influence: np.ndarray) -> np.ndarray:
        """The standard error of `weights @ influence`, for an influence (rows by outputs) with a mean of zero."""
        scores = self.by_tree @ influence * self.by_tree.shape[0]
        first, second = scores[::2], scores[1::2]
        between, within = (np.sum((pair / 2) ** 2, axis=0) for pair in (first + second, first - second))
        return np.sqrt(little_bags_variance(between, within, np.array(len(first))))


Solver = Callable[[int, Neighbourhood], np.ndarray]


@dataclass(frozen=True, eq=False)
class Neighbours:
    grove: Grove
    weights: np.ndarray

    @cached_property
    def _members(self) -> list[np.ndarray]:
        """Every leaf's rows, end to end; where each leaf's begin; and where each stand's leaves begin."""
        grove = self.grove
        entries = len(grove.trees) * len(grove.rows) * grove.trees.subsampling[3] / 2
        require_memory(entries + len(grove.trees.nodes), "Listing the rows in every leaf", SMALLER_FOREST)
        order = grove.rows.order.astype(np.int32)

        def listed(trees: range) -> tuple[np.ndarray, np.ndarray]:
            members = grove.members(trees).tocsr()
            return order[members.indices], np.diff(members.indptr)

        rows, sizes = zip(*map_threads(listed, grove.stands), strict=True)
        return [np.concatenate(rows), np.cumsum(np.concatenate([[0], *sizes])), np.cumsum([0, *map(len, sizes)])]

    def around(self, query: Query) -> Iterator[Neighbourhood]:
        grove, (members, starts, offsets) = self.grove, self._members
        slot, even = np.zeros(len(grove.rows), np.intp), np.ptp(self.weights) == 0
        for leaves in self._leaves(query, offsets):
            first = starts.take(leaves)
            sizes = starts.take(leaves + 1) - first
            ends = np.concatenate([[0], np.cumsum(sizes)])
            entry = np.arange(ends[-1])
            # NumPy would otherwise widen these positions again each time that they index an array.
            rows = members.take(entry + np.repeat(first - ends[:-1], sizes)).astype(np.intp)
            # Numbering the distinct rows through a scratch table takes no sort, and no pass over all training rows.
            slot[rows] = entry
            distinct = rows.take(np.flatnonzero(slot.take(rows) == entry))
            slot[distinct] = entry[: len(distinct)]
            column, shares = slot.take(rows), np.repeat(1 / np.maximum(sizes, 1), sizes)
            if not even:
                shares *= self.weights.take(rows)
            shares /= shares.sum() or 1.0
            by_tree = sparse.csr_array((shares, column, ends), (len(leaves), len(distinct)))
            yield Neighbourhood(distinct, np.bincount(column, shares), by_tree)

    def _leaves(self, query: Query, offsets: np.ndarray) -> Iterator[np.ndarray]:
        """Each query row's leaves, numbered across the forest."""
        grove = self.grove
        for span in grove.spans(len(query.ranks)):
            block, found = grove.block(query, span), []
            for trees, offset in zip(grove.stands, offsets[:-1].tolist(), strict=True):
                leaves = np.asarray(grove.leaves(grove.stand(trees), block))[: len(trees), : block.count]
                found.append(np.where(leaves > 0, leaves + offset, 0))
            for leaves in np.ascontiguousarray(np.concatenate(found).T):
                yield leaves[leaves > 0]

    @in_float64
    def solve(self, query: Query, solver: Solver, shape: tuple[int, ...], description: str | None) -> np.ndarray:
        """`solver(position, neighbourhood)`, of this shape, for each row of the query; NaN if it has no neighbour."""
        answers = np.full((len(query.ranks), *shape), np.nan)
        with progress_bar(description or "", len(answers), bool(description)) as bar:
            for position, neighbourhood in enumerate(self.around(query)):
                if len(neighbourhood.rows):
                    answers[position] = solver(position, neighbourhood)
                bar.update()
        return answers

    @in_float64
    def matrix(self, query: Query) -> sparse.csr_array:
        """Query rows by training rows: the forest weights."""
        rows, weights = [], []
        for position, neighbourhood in enumerate(self.around(query)):
            rows.append(neighbourhood.rows)
            weights.append(neighbourhood.weights)
            if position == 10:
                floats = 4 * len(query.ranks) * np.mean([len(found) for found in rows])
                require_memory(floats, f"The weights of {len(query.ranks):,} rows", "Ask for fewer rows at a time.")
        ends = np.cumsum([0, *map(len, rows)])
        shape = len(query.ranks), len(self.grove.rows)
        return sparse.csr_array((np.concatenate(weights), np.concatenate(rows), ends), shape).sorted_indices()
