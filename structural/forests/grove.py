"""Grown trees beside their training rows: growing them, and finding the leaves that rows fall in."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from structural.distributed.calls import spread
from structural.forests import growing, routing
from structural.forests.ranks import Rows, padded
from structural.forests.routing import TREES_PER_STAND, Block, Stand
from structural.forests.sampling import ANY, FILL, OUT_OF_BAG, Subsampling
from structural.forests.splitting import Limits, Shape
from structural.numerics.compilation import Compiled, compiled
from structural.numerics.precision import in_float64
from structural.numerics.threads import map_threads, progress_bar
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False)
class Trees:
    """All that is saved of a forest: four bytes a node. What fills the leaves follows from the seed and the data.

    Attributes:
        nodes: The trees' nodes, end to end.
        sizes: How many each tree has.
        label_ranks: Each tree's order of the categorical labels.
        subsampling: The fields of its `Subsampling`.
    """

    nodes: np.ndarray
    sizes: np.ndarray
    label_ranks: np.ndarray
    subsampling: tuple[int, int, float, float]

    def __len__(self) -> int:
        return len(self.sizes)


class Query(NamedTuple):
    """Rows to send down the trees. A training row comes with its cluster, and meets only trees that never saw it."""

    ranks: np.ndarray
    clusters: np.ndarray
    role: int

    @classmethod
    def new(cls, ranks: np.ndarray) -> "Query":
        return cls(ranks, np.zeros(len(ranks), np.int32), ANY)

    @classmethod
    def out_of_bag(cls, rows: Rows, which: Any = slice(None)) -> "Query":
        return cls(rows.in_table_order(rows.ranks)[which], rows.in_table_order(rows.clusters)[which], OUT_OF_BAG)


def _plan(seed: int, bag_size: int, grow: float, fill: float) -> Subsampling:
    return Subsampling(np.uint32(seed), np.int32(bag_size), np.float32(grow), np.float32(fill))


def block_size(rows: Rows) -> int:
    """Larger trees need more rows in a block to repay loading them."""
    return int(np.clip(rows.capacity // 16, 1024, 32768))


def stand_capacity(rows: Rows) -> int:
    """Nodes in a stand: room for the two largest trees possible."""
    return max(2**14, 2 * rows.capacity)


def _training(rows: Rows, columns: np.ndarray) -> growing.Training:
    arrays = padded(rows.ranks, rows.capacity), padded(columns, rows.capacity, np.float32)
    return growing.Training(*arrays, padded(rows.clusters, rows.capacity), np.int32(rows.weighted), rows.categories)


@in_float64
def grower(rows: Rows, shape: Shape, columns: int) -> Compiled:
    """The compiled grower. Asking for it early lets it compile while other work goes on."""
    data, zero = _training(rows, np.zeros((0, columns))), np.int32(0)
    return compiled(growing.grow_trees, shape, data, _plan(0, 0, 0, 0), Limits.of(0, 0, 0, 0), zero, zero)


@in_float64
def router(rows: Rows) -> Compiled:
    nothing = Trees(np.zeros(0, np.uint32), np.zeros(0, int), np.zeros((0, len(rows.categories.owner))), (0, 0, 0, 0))
    empty = Grove(rows, nothing)
    block = empty.block(Query.new(rows.ranks[:0]), slice(None))
    return compiled(routing.find_leaves, None, empty.stand(range(0)), block, _plan(0, 0, 0, 0), rows.categories)


@dataclass(frozen=True, eq=False)
class Grove:
    """Trees are handled in stands of up to 64, and rows in blocks, so that compiled shapes never change."""

    rows: Rows
    trees: Trees

    @classmethod
    @in_float64
    def grow(
        cls,
        rows: Rows,
        columns: np.ndarray,
        shape: Shape,
        limits: Limits,
        subsampling: tuple[int, int, float, float],
        count: int,
        description: str | None,
    ) -> "Grove":
        """Grow `count` trees on `columns`, which are in the table's order. No description, no progress bar."""
        program, per_call = grower(rows, shape, columns.shape[1]), growing.trees_per_call(rows.capacity)
        data, plan = jax.device_put(_training(rows, columns[rows.order])), _plan(*subsampling)

        def batch(first: int) -> tuple[np.ndarray, ...]:
            wanted = min(per_call, count - first)
            outputs = program(data, plan, limits, np.int32(first), np.int32(wanted))
            nodes, sizes, label_ranks = (np.asarray(output)[:wanted] for output in outputs)
            return np.concatenate([tree[:size] for tree, size in zip(nodes, sizes, strict=True)]), sizes, label_ranks

        firsts = range(0, count, per_call)
        with progress_bar(description or "", len(firsts), bool(description)) as bar:
            batches = spread(lambda own: map_threads(batch, own, bar), firsts)
        nodes, sizes, label_ranks = map(np.concatenate, zip(*batches, strict=True))
        return cls(rows, Trees(nodes, sizes, label_ranks, subsampling))

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each tree's nodes begin, and where the last one's end."""
        return np.concatenate([[0], np.cumsum(self.trees.sizes, dtype=np.int64)])

    @cached_property
    def stands(self) -> list[range]:
        """The trees of each stand. The two of a bag are never parted."""
        bounds = [0]
        while (first := bounds[-1]) < len(self.trees):
            fitting = np.searchsorted(self.starts, self.starts[first] + stand_capacity(self.rows), "right") - 1 - first
            bounds.append(first + min(TREES_PER_STAND, int(fitting) // 2 * 2))
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    def stand(self, trees: range) -> Stand:
        first, last = self.starts[trees.start], self.starts[trees.stop]
        return Stand(
            padded(self.trees.nodes[first:last], stand_capacity(self.rows)),
            padded(self.starts[trees.start : trees.stop] - first, TREES_PER_STAND, np.uint32),
            padded(self.trees.label_ranks[trees.start : trees.stop], TREES_PER_STAND, np.uint16),
            np.int32(trees.start),
            np.int32(len(trees)),
        )

    def leaf_count(self, trees: range) -> int:
        """The leaves of a stand, with leaf 0 that no row fills."""
        return 1 + int(self.starts[trees.stop] - self.starts[trees.start] + len(trees)) // 2

    def spans(self, count: int) -> list[slice]:
        """Even blocks of a query's rows."""
        blocks = -(-count // block_size(self.rows))
        return [slice(*pair) for pair in itertools.pairwise(np.arange(blocks + 1) * count // blocks)]

    def block(self, query: Query, span: slice) -> Block:
        ranks, clusters = (padded(part[span], block_size(self.rows)) for part in (query.ranks, query.clusters))
        return Block(ranks, clusters, np.int32(len(query.ranks[span])), np.int32(query.role))

    @cached_property
    def _router(self) -> Compiled:
        return router(self.rows)

    def leaves(self, stand: Stand, block: Block) -> Any:
        """Trees by rows, padded: each row's leaf, or 0."""
        return self._router(stand, block, _plan(*self.trees.subsampling), self.rows.categories)

    def members(self, trees: range) -> sparse.coo_array:
        """A stand's leaves by the training rows: one where the row fills the leaf."""
        leaves, rows = map(np.concatenate, zip(*self._fillings(self.stand(trees)), strict=True))
        return sparse.coo_array(
            (np.ones(len(rows), np.float32), (leaves, rows)), (self.leaf_count(trees), len(self.rows))
        )

    def _fillings(self, stand: Stand) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        query = Query(self.rows.ranks[: self.rows.weighted], self.rows.clusters[: self.rows.weighted], FILL)
        size = block_size(self.rows)
        for start in range(0, len(query.ranks), size):
            leaves = np.asarray(self.leaves(stand, self.block(query, slice(start, start + size)))).ravel()
            filled = np.flatnonzero(leaves != 0)
            yield leaves[filled], start + (filled.astype(np.int32) & (size - 1))

    def split_counts(self, depth: int) -> np.ndarray:
        """Depths by features: how many splits there are, in the top `depth` levels."""
        counts = np.zeros((depth, self.rows.ranks.shape[1]))
        for start in self.starts[:-1]:
            width = 1
            for level in counts:
                words = self.trees.nodes[start : start + width]
                features = growing.feature_of(words[words != growing.LEAF])
                np.add.at(level, features, 1)
                start, width = start + width, 2 * len(features)
        return counts
