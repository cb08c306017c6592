"""The value of the best two-level tree at every cut of its root, in one compiled sweep.

A one-split rule gives action a up to a cut and b beyond it. Its reward is the total of b plus a prefix sum of a - b
along the feature, so the best cut is the largest prefix sum. A segment tree keeps that maximum as rows enter one by
one, in the order of the root's feature. The search is exact and takes O(p^2 d^2 n log n) steps for d actions.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.numerics.indexing import at, get, put


class Sweep(NamedTuple):
    """Padded arrays, of which `count` rows are in use.

    Attributes:
        orders: The rows in rising order of the first feature, in its falling order, and so on for the others.
        ranks: Features by rows: each row's rank from zero, with ties equal.
        heights: For each feature, the height of a segment tree with a leaf for each rank.
        rewards: Rows by actions.
    """

    orders: Any
    ranks: Any
    heights: Any
    rewards: Any
    count: Any
    min_leaf: Any


def running_bests(constrained: bool, sweep: Sweep, first: Array, stop: Array) -> Array:
    """For each of `orders[first:stop]`: the best reward with at most one split, on its first 1, 2, ... rows."""

    def one_order(index: Array, found: Array) -> Array:
        return put(found, index, _running_best(constrained, sweep, at(sweep.orders, index)))

    return lax.fori_loop(first, stop, one_order, jnp.zeros(sweep.orders.shape))


def _running_best(constrained: bool, sweep: Sweep, rows: Array) -> Array:
    rewards = get(sweep.rewards, rows)
    below, above = np.nonzero(~np.eye(rewards.shape[1], dtype=bool))
    gaps = rewards[:, below] - rewards[:, above]

    def one_feature(feature: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        ranks, height = get(sweep.ranks, feature, rows), at(sweep.heights, feature)
        tree = lax.fori_loop(np.int32(0), 2 << height, lambda node, tree: put(tree, node, empty), state[0])
        if constrained:
            return _insert_constrained(tree, state[1], ranks, gaps, height, sweep)
        return _insert(tree, state[1], ranks, gaps, height, sweep.count)

    empty = jnp.stack([jnp.zeros(len(below)), jnp.full(len(below), -jnp.inf if constrained else 0.0)])
    # A peak of zero stands for no split.
    state = jnp.zeros((2 * len(rows), *empty.shape)), jnp.zeros_like(gaps)
    peaks = lax.fori_loop(np.int32(0), len(sweep.ranks), one_feature, state)[1]
    totals = lax.scan(lambda total, reward: (total + reward,) * 2, jnp.zeros(rewards.shape[1]), rewards)[1]
    return (totals[:, above] + peaks).max(axis=1)


def _climb(tree: Array, node: Array, total: Array, peak: Array, height: Array) -> tuple[Array, Array]:
    """Set a leaf's total and its largest prefix sum, and mend the nodes above it. Returns the root's peak too."""

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tree, node, own = state
        tree = put(tree, node, own)
        left, right = at(tree, node & ~1), at(tree, node | 1)
        return tree, node >> 1, jnp.maximum(left[0] + right, jnp.where(np.arange(2)[:, None], left, -jnp.inf))

    tree, _, root = lax.fori_loop(np.int32(0), height, step, (tree, node, jnp.stack([total, peak])))
    return tree, root[1]


def _insert(tree: Array, peaks: Array, ranks: Array, gaps: Array, height: Array, count: Array) -> tuple[Array, Array]:
    def step(row: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tree, peaks, total = state
        tree, peak = _climb(tree, (1 << height) + at(ranks, row), total, total, height)
        following = at(tree, (1 << height) + at(ranks, row + 1))[0] + at(gaps, row + 1)
        return tree, put(peaks, row, jnp.maximum(at(peaks, row), peak)), following

    return lax.fori_loop(np.int32(0), count, step, (tree, peaks, gaps[0]))[:2]


def _insert_constrained(
    tree: Array, peaks: Array, ranks: Array, gaps: Array, height: Array, sweep: Sweep
) -> tuple[Array, Array]:
    """A cut is allowed once `min_leaf` rows lie on each side. As rows enter, the allowed ranks form a range that only
    widens, so each rank is opened once; until then its peak is minus infinity."""
    size = 1 << height
    lows, highs = _kth_smallest(ranks, size, sweep), size - 2 - _kth_smallest(size - 1 - ranks, size, sweep)

    def refresh(tree: Array, rank: Array, gap: Array, is_open: Array) -> tuple[Array, Array]:
        total = at(tree, size + rank)[0] + gap
        return _climb(tree, size + rank, total, jnp.where(is_open, total, -jnp.inf), height)

    def step(row: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        tree, found, low, high = state
        new_low, new_high, rank = at(lows, row), at(highs, row), at(ranks, row)
        # While no rank is open, the open range is an empty one at the start of the new.
        low, high = jnp.where(low > high, new_low, low), jnp.where(low > high, new_low - 1, high)
        opened = jnp.maximum(new_high - new_low + 1, 0) - (high - low + 1)

        def event(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Open each new rank, and last of all add the row."""
            opening = jnp.where(index < low - new_low, new_low + index, new_low + index + high - low + 1)
            where = jnp.where(index == opened, rank, opening)
            return refresh(state[0], where, (index == opened) * at(gaps, row), (new_low <= where) & (where <= new_high))

        tree, peak = lax.fori_loop(np.int32(0), opened + 1, event, (tree, jnp.zeros(gaps.shape[1])))
        return tree, put(found, row, peak), new_low, new_high

    tree, found, *_ = lax.fori_loop(np.int32(0), sweep.count, step, (tree, peaks, np.int32(1), np.int32(0)))
    return tree, jnp.maximum(peaks, found)


def _kth_smallest(ranks: Array, size: Array, sweep: Sweep) -> Array:
    """Entry i is the `min_leaf`-th smallest of the first i + 1 ranks, or `size` while there are too few."""

    def step(row: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        counts, found, kth, smaller = state
        rank = at(ranks, row)
        counts = put(counts, rank, at(counts, rank) + 1)
        kth, smaller = lax.while_loop(
            lambda pointer: pointer[1] >= sweep.min_leaf,
            lambda pointer: (pointer[0] - 1, pointer[1] - at(counts, pointer[0] - 1)),
            (kth, smaller + (rank < kth)),
        )
        return counts, put(found, row, kth), kth, smaller

    return lax.fori_loop(np.int32(0), sweep.count, step, (jnp.zeros_like(ranks), ranks, size, np.int32(0)))[1]
