"""The honest tree grower that every forest uses.

A tree grows one node at a time, so the work follows the rows in each node and nothing is padded to a worst case. It
grows depth first, which keeps a branch's rows in the processor's cache. It is stored as one 32-bit word a node, breadth
first: the children of the k-th split are nodes 2k + 1 and 2k + 2, so they need no pointer.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.forests.categories import order_labels, recode
from structural.forests.ranks import LAST, MISSING, Categories
from structural.forests.sampling import FILL, GROW, Subsampling, roles, scramble, tree_salt
from structural.forests.splitting import Limits, Node, Shape, Split, best_split
from structural.numerics.indexing import at, get, put

LEAF = np.uint32(LAST << 16)
_LINK = 4


class Training(NamedTuple):
    """Padded arrays, of which the first `count` rows may be drawn."""

    ranks: Any
    columns: Any
    clusters: Any
    count: Any
    categories: Categories


def pack(feature: Array, threshold: Array, missing_right: Array) -> Array:
    # Missing ranks are zero. To send them right, one is taken from every rank, and zero wraps round to the largest.
    flag = missing_right.astype(jnp.uint32)
    return (threshold.astype(jnp.uint32) - flag) << 16 | feature.astype(jnp.uint32) << 1 | flag


def feature_of(word: Any) -> Any:
    return (word & 0xFFFF) >> 1


def goes_right(word: Array, rank: Array) -> Array:
    """False for every rank at a leaf."""
    return ((rank - (word & 1)) & 0xFFFF) > (word >> 16)


def trees_per_call(capacity: int) -> int:
    return int(np.clip(2**18 // capacity, 1, 50))


def grow_trees(
    shape: Shape, data: Training, plan: Subsampling, limits: Limits, first: Array, count: Array
) -> tuple[Array, ...]:
    """Trees `first` to `first + count`: their nodes, padded; their sizes; and their orders of categorical labels."""
    capacity, slots = len(data.ranks), trees_per_call(len(data.ranks))

    def step(slot: Array, outputs: tuple[Array, ...]) -> tuple[Array, ...]:
        role, salt = roles(plan, first + slot, data.clusters), tree_salt(plan, first + slot)
        grows = (role == GROW) & (jnp.arange(capacity) < data.count)
        label_ranks = order_labels(shape.rule, data.categories, data.ranks, data.columns, grows, ~salt)
        ranks = recode(data.ranks, data.categories, label_ranks)
        tree = _grow(shape, limits, ranks, data.columns, *_subsample(role, data.count), salt)
        return tuple(put(output, slot, part) for output, part in zip(outputs, (*tree, label_ranks), strict=True))

    nodes, sizes = jnp.zeros((slots, capacity + 3), jnp.uint32), jnp.zeros(slots, jnp.int32)
    orders = jnp.zeros((slots, len(data.categories.owner)), jnp.uint16)
    return lax.fori_loop(np.int32(0), count, step, (nodes, sizes, orders))


def _subsample(role: Array, count: Array) -> tuple[Array, Array]:
    """The rows that grow the tree at the front and those that fill it at the back, and the root's record."""
    end = np.int32(len(role) + 1)

    def step(row: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        order, grown, unfilled = state
        fills = at(role, row) == FILL
        return (
            put(order, lax.select(fills, unfilled - 1, grown), row),
            grown + (at(role, row) == GROW),
            unfilled - fills,
        )

    order, grown, unfilled = lax.fori_loop(np.int32(0), count, step, (jnp.zeros(end, jnp.int32), np.int32(0), end))
    return order, _record(0 * grown, grown, unfilled, end, np.int32(0))


def _record(start: Array, stop: Array, fill_start: Array, fill_stop: Any, link: Any, word: Any = LEAF) -> Array:
    """A node in growth: where its growing rows and its filling rows lie in the order, a link, and its word.

    A split links to its first child. A leaf links to the node that is visited after it, or the last one to 0.
    """
    return jnp.stack([start, stop, fill_start, fill_stop, link, lax.bitcast_convert_type(word, jnp.int32)])


class _Tree(NamedTuple):
    """`size` records are in use, and `record` is that of node `current`. The rows of a node lie together in `order`."""

    records: Array
    size: Array
    current: Array
    record: Array
    order: Array
    scratch: Array


def _grow(
    shape: Shape, limits: Limits, ranks: Array, columns: Array, order: Array, root: Array, salt: Array
) -> tuple[Array, Array]:
    def visit(tree: _Tree) -> _Tree:
        start, stop, fill_start, fill_stop, after, _ = tree.record
        node = Node(ranks, columns, tree.order, start, stop, scramble(scramble(salt, start), stop))
        split = best_split(shape, limits, node)
        order, scratch, word, middle, fill_middle = _divide(ranks, split, tree)
        kept = split.found & (fill_start < fill_middle) & (fill_middle < fill_stop)
        left = _record(start, middle, fill_start, fill_middle, jnp.where(kept, tree.size + 1, after))
        right = _record(middle, stop, fill_middle, fill_stop, after)
        # A child that no row would fill is pruned: the node starts again as its other child.
        pruned = jnp.where(fill_middle == fill_start, right, left)
        own = jnp.where(kept, _record(start, stop, fill_start, fill_stop, tree.size, word), pruned)
        records = put(put(put(tree.records, tree.current, own), tree.size, left), tree.size + 1, right)
        current = next_to_visit(records, jnp.where(kept, tree.size, jnp.where(split.found, tree.current, after)))
        return _Tree(records, tree.size + 2 * kept.astype(jnp.int32), current, at(records, current), order, scratch)

    def next_to_visit(records: Array, first: Array) -> Array:
        def too_small(node: Array) -> Array:
            start, stop, fill_start, fill_stop, *_ = at(records, node)
            return (node > 0) & ((stop - start < 2 * limits.min_leaf) | (fill_stop - fill_start < 2))

        return lax.while_loop(too_small, lambda node: at(records, node)[_LINK], first)

    # Each leaf holds a row of each kind, so a tree has fewer nodes than the table has rows.
    tree = _Tree(jnp.zeros((len(ranks) + 3, len(root)), jnp.int32), np.int32(2), np.int32(1), root, order, order)
    tree = lax.while_loop(lambda tree: tree.current > 0, visit, tree)
    return _breadth_first(tree.records, tree.size - 1), tree.size - 1


def _breadth_first(records: Array, size: Array) -> Array:
    """The nodes' words, level by level. Each takes its node's place in the queue of those still to be written."""

    def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        queue, end, node = state
        *_, child, word = lax.bitcast_convert_type(at(records, node), jnp.uint32)
        queue = put(put(put(queue, index, word), end, child), end + 1, child + 1)
        return queue, end + 2 * (word != LEAF).astype(jnp.int32), at(queue, index + 1)

    return lax.fori_loop(np.int32(0), size, step, (jnp.zeros(len(records), jnp.uint32), np.int32(1), np.uint32(1)))[0]


def _divide(ranks: Array, split: Split, tree: _Tree) -> tuple[Array, ...]:
    """Part the growing rows, settle the split by them, and part the filling rows. One loop serves both."""

    def one_kind(kind: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        order, scratch, word, _, previous = state
        start = at(tree.record, 2 * kind)
        stop = jnp.where(split.found, at(tree.record, 2 * kind + 1), start)
        order, scratch, middle, under, over = _partition(ranks, word, order, scratch, start, stop)
        # The threshold lies midway between the children, unless one of them holds only missing values.
        threshold = jnp.where((under > MISSING) & (over < LAST), (under + over + 1) >> 1, split.threshold)
        # Missing values that this node never saw will follow the majority.
        missing_right = jnp.where(split.saw_missing, split.missing_right, stop - middle > middle - start)
        return (
            order,
            scratch,
            jnp.where(kind == 0, pack(split.feature, threshold, missing_right), word),
            previous,
            middle,
        )

    state = tree.order, tree.scratch, pack(split.feature, split.threshold, split.missing_right), tree.size, tree.size
    return lax.fori_loop(np.int32(0), np.int32(2), one_kind, state)


def _partition(ranks: Array, word: Array, order: Array, scratch: Array, start: Array, stop: Array) -> tuple[Array, ...]:
    """Move the rows that go left to the front of their span.

    Also returns where the right ones begin, the largest rank on the left, and one less than the smallest on the right.
    """
    feature = feature_of(word)

    def step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        scratch, middle, under, over = state
        row = at(order, index)
        rank = get(ranks, row, feature)
        right = goes_right(word, rank)
        scratch = put(scratch, lax.select(right, stop - 1 - (index - middle), middle), row)
        return scratch, middle + ~right, jnp.maximum(under, rank * ~right), jnp.minimum(over, rank * right - 1)

    scratch, middle, under, over = lax.fori_loop(start, stop, step, (scratch, start, np.uint16(0), np.uint16(LAST)))
    order = lax.fori_loop(start, stop, lambda index, order: put(order, index, at(scratch, index)), order)
    return order, scratch, middle, under.astype(jnp.int32), over.astype(jnp.int32)
