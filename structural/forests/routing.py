"""Compiled passes of a block of rows through a stand of trees. No shape here depends on the number of trees."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.forests.categories import recode
from structural.forests.growing import LEAF, feature_of, goes_right
from structural.forests.ranks import Categories
from structural.forests.sampling import ANY, Subsampling, roles
from structural.numerics.indexing import at, get, put

TREES_PER_STAND = 64
_LANES = 32  # rows that walk down a tree together, so that their loads overlap


class Stand(NamedTuple):
    """Trees `first` to `first + count`, with their nodes end to end. Leaves are numbered from 1 across the stand."""

    nodes: Any
    roots: Any
    label_ranks: Any
    first: Any
    count: Any


class Block(NamedTuple):
    """The first `count` rows are sent down each tree that gives them this `role`."""

    ranks: Any
    clusters: Any
    count: Any
    role: Any


def find_leaves(_: None, stand: Stand, block: Block, plan: Subsampling, categories: Categories) -> Array:
    """Each row's leaf in each tree, or 0 where it is not sent down."""
    size = len(block.ranks)
    _, splits_before = lax.scan(lambda total, word: (total + (word != LEAF), total), np.uint32(0), stand.nodes)

    def one_tree(tree: Array, leaves: Array) -> Array:
        wanted = (roles(plan, stand.first + tree, block.clusters) == block.role) | (block.role == ANY)
        rows, count = _positions(wanted, block.count)
        ranks = recode(block.ranks, categories, at(stand.label_ranks, tree)).ravel()
        first_child = tree.astype(jnp.uint32) + 1

        def descend(lane: Array, leaves: Array) -> Array:
            # The last lanes repeat the last row.
            these = get(rows, jnp.minimum(lane * _LANES + np.arange(_LANES, dtype=np.int32), count - 1))
            starts = these.astype(jnp.uint32) * block.ranks.shape[1]

            def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
                node, word = state
                child = (
                    2 * get(splits_before, node) + first_child + goes_right(word, get(ranks, starts + feature_of(word)))
                )
                node = lax.select(word == LEAF, node, child)
                return node, get(stand.nodes, node)

            root = jnp.full(_LANES, at(stand.roots, tree))
            node, _ = lax.while_loop(lambda state: state[1].min() != LEAF, step, (root, get(stand.nodes, root)))
            leaf = (1 + node - get(splits_before, node)).astype(jnp.int32)
            return leaves.at[tree * size + these].set(leaf, mode="promise_in_bounds", wrap_negative_indices=False)

        return lax.fori_loop(np.int32(0), lax.div(count + _LANES - 1, np.int32(_LANES)), descend, leaves)

    leaves = lax.fori_loop(np.int32(0), stand.count, one_tree, jnp.zeros(TREES_PER_STAND * size, jnp.int32))
    return leaves.reshape(TREES_PER_STAND, size)


def _positions(chosen: Array, count: Array) -> tuple[Array, Array]:
    """The positions of the true entries among the first `count`, packed to the front, and how many there are."""

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, total = state
        return put(found, total, index), total + at(chosen, index)

    return lax.fori_loop(np.int32(0), count, step, (jnp.zeros(len(chosen), jnp.int32), np.int32(0)))


def sum_leaves(_: None, means: Array, leaves: Array, trees: Array, rows: Array) -> Array:
    """For each row, the sum over trees of its leaf's `means`. Leaf 0 holds zeros."""

    def one_tree(tree: Array, totals: Array) -> Array:
        def one_row(row: Array, totals: Array) -> Array:
            return put(totals, row, at(totals, row) + at(means, get(leaves, tree, row)))

        return lax.fori_loop(np.int32(0), rows, one_row, totals)

    return lax.fori_loop(np.int32(0), trees, one_tree, jnp.zeros((leaves.shape[1], means.shape[1]), means.dtype))


def sum_squares(_: None, means: Array, leaves: Array, trees: Array, rows: Array, gradient: Array) -> Array:
    """Sums over bags of two trees: of the squared mean and half-difference of `gradient @ means`, and of ones.

    `gradient` is by row, output and statistic, and the result by row, those three sums, and output.
    """

    def one_bag(bag: Array, totals: Array) -> Array:
        def one_row(row: Array, totals: Array) -> Array:
            first, second = (at(means, get(leaves, 2 * bag + tree, row)) for tree in (0, 1))
            mean, gap = ((at(gradient, row) * pair).sum(axis=1) / 2 for pair in (first + second, first - second))
            filled = (first[0] > 0) & (second[0] > 0)
            return put(totals, row, at(totals, row) + filled * jnp.stack([mean**2, gap**2, jnp.ones_like(gap)]))

        return lax.fori_loop(np.int32(0), rows, one_row, totals)

    return lax.fori_loop(
        np.int32(0), trees >> 1, one_bag, jnp.zeros((len(gradient), 3, gradient.shape[1]), means.dtype)
    )
