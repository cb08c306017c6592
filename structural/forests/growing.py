"""The honest tree grower that every forest uses.

A tree grows one node at a time, breadth first, so the work follows the rows in each node and nothing is padded to a
worst case. It is stored as one 32-bit word a node, in that order: the children of the k-th split are nodes 2k + 1
and 2k + 2, so they need no pointer.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.forests.categories import order_labels, recode
from structural.forests.ranks import LAST, Categories
from structural.forests.sampling import FILL, GROW, Subsampling, positions, roles, scramble, tree_salt
from structural.forests.splitting import Limits, Node, Shape, best_split
from structural.numerics.indexing import at, get, put

LEAF = np.uint32(LAST << 16)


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

    nodes, sizes = jnp.zeros((slots, capacity + 2), jnp.uint32), jnp.zeros(slots, jnp.int32)
    orders = jnp.zeros((slots, len(data.categories.owner)), jnp.uint16)
    return lax.fori_loop(np.int32(0), count, step, (nodes, sizes, orders))


def _subsample(role: Array, count: Array) -> tuple[Array, Array, Array]:
    """The rows that grow the tree and those that fill it, and the root's spans in the two."""
    (growing, grown), (filling, filled) = positions(role == GROW, count), positions(role == FILL, count)
    return growing, filling, jnp.stack([0 * grown, grown, 0 * filled, filled])


class _Order(NamedTuple):
    """Rows, kept so that those of each node lie together, and room to rearrange them."""

    rows: Array
    scratch: Array


class _Tree(NamedTuple):
    """A tree in growth. A node's span is the start and stop of its rows in `growing`, and then in `filling`."""

    nodes: Array
    size: Array
    spans: Array
    current: Array
    span: Array
    growing: _Order
    filling: _Order


def _grow(
    shape: Shape, limits: Limits, ranks: Array, columns: Array, growing: Array, filling: Array, root: Array, salt: Array
) -> tuple[Array, Array]:
    def visit(tree: _Tree) -> _Tree:
        start, stop, fill_start, fill_stop = tree.span
        node = Node(ranks, columns, tree.growing.rows, start, stop, scramble(scramble(salt, start), stop))
        split = best_split(shape, limits, node)
        word = pack(split.feature, split.threshold, split.missing_right)
        stop_or_skip = jnp.where(split.found, stop, start)
        growing, middle, gap = _partition(ranks, word, tree.growing, start, stop_or_skip)
        # Missing values that this node never saw will follow the majority.
        missing_right = jnp.where(split.saw_missing, split.missing_right, stop - middle > middle - start)
        word = pack(split.feature, _centred(gap, split.threshold), missing_right)
        stop_or_skip = jnp.where(split.found, fill_stop, fill_start)
        filling, fill_middle, _ = _partition(ranks, word, tree.filling, fill_start, stop_or_skip)

        left = jnp.stack([start, middle, fill_start, fill_middle])
        right = jnp.stack([middle, stop, fill_middle, fill_stop])
        # A child that no row would fill is pruned: the node starts again as its other child.
        kept = split.found & (fill_start < fill_middle) & (fill_middle < fill_stop)
        spans = put(tree.spans, tree.current, jnp.where(fill_middle == fill_start, right, left))
        spans = put(put(spans, tree.size, left), tree.size + 1, right)
        nodes = put(tree.nodes, tree.current, jnp.where(kept, word, LEAF))
        size = tree.size + 2 * kept.astype(jnp.int32)
        current = next_to_visit(spans, tree.current + (kept | ~split.found), size)
        return _Tree(nodes, size, spans, current, at(spans, current), growing, filling)

    def next_to_visit(spans: Array, first: Array, size: Array) -> Array:
        def too_small(node: Array) -> Array:
            start, stop, fill_start, fill_stop = at(spans, node)
            return (node < size) & ((stop - start < limits.min_rows) | (fill_stop - fill_start < 2))

        return lax.while_loop(too_small, lambda node: node + 1, first)

    # Each leaf holds a row of each kind, so a tree has fewer nodes than the table has rows.
    nodes, spans = jnp.full(len(ranks) + 2, LEAF), jnp.zeros((len(ranks) + 2, 4), jnp.int32)
    tree = _Tree(nodes, jnp.int32(1), spans, jnp.int32(0), root, _Order(growing, growing), _Order(filling, filling))
    tree = lax.while_loop(lambda tree: tree.current < tree.size, visit, tree)
    return tree.nodes, tree.size


def _centred(gap: tuple[Array, Array], threshold: Array) -> Array:
    """The threshold midway between the two children, unless one of them holds only missing values."""
    return jnp.where((gap[0] > 0) & (gap[1] < LAST), (gap[0] + gap[1] + 1) >> 1, threshold)


def _partition(
    ranks: Array, word: Array, order: _Order, start: Array, stop: Array
) -> tuple[_Order, Array, tuple[Array, Array]]:
    """Move the rows that go left to the front of their span.

    Also returns where the right ones begin, the largest rank on the left, and one less than the smallest on the right.
    """
    feature = feature_of(word)

    def step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        scratch, middle, under, over = state
        row = at(order.rows, index)
        rank = get(ranks, row, feature)
        right = goes_right(word, rank)
        scratch = put(scratch, lax.select(right, stop - 1 - (index - middle), middle), row)
        return scratch, middle + ~right, jnp.maximum(under, rank * ~right), jnp.minimum(over, rank * right - 1)

    state = order.scratch, start, np.uint16(0), np.uint16(LAST)
    scratch, middle, under, over = lax.fori_loop(start, stop, step, state)
    rows = lax.fori_loop(start, stop, lambda index, rows: put(rows, index, at(scratch, index)), order.rows)
    return _Order(rows, scratch), middle, (under.astype(jnp.int32), over.astype(jnp.int32))
