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
        order: Features by rows: the rows in rising order of each feature.
        ranks: Features by rows: each row's rank from zero, with ties equal.
        heights: For each feature, the height of a segment tree with a leaf for each rank.
        rewards: Rows by actions.
    """

    order: Any
    ranks: Any
    heights: Any
    rewards: Any
    count: Any
    min_leaf: Any


def best_roots(constrained: bool, sweep: Sweep, first: Array, stop: Array) -> tuple[Array, Array]:
    """For the root features `first` to `stop`: the best reward (-inf with no cut), and the rows left of the cut."""
    place = jnp.arange(len(sweep.rewards), dtype=jnp.int32)
    mirrored = jnp.maximum(sweep.count - 1 - place, 0)

    def one_root(root: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        order = at(sweep.order, root)
        left, right = lax.map(
            lambda rows: _running_best(constrained, sweep, rows), jnp.stack([order, get(order, mirrored)])
        )
        own = get(sweep.ranks, root, order)
        allowed = (jnp.roll(own, -1) > own) & (place + 1 >= sweep.min_leaf) & (mirrored >= sweep.min_leaf)
        values = jnp.where(allowed, left + get(right, jnp.maximum(mirrored - 1, 0)), -jnp.inf)
        best = jnp.argmax(values)
        return put(found[0], root, at(values, best)), put(found[1], root, best + 1)

    features = len(sweep.order)
    return lax.fori_loop(first, stop, one_root, (jnp.full(features, -jnp.inf), jnp.zeros(features, jnp.int32)))


def _running_best(constrained: bool, sweep: Sweep, rows: Array) -> Array:
    """Entry i is the reward of the best rule with at most one split, on the first i + 1 of `rows`."""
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
    peaks = lax.fori_loop(np.int32(0), len(sweep.order), one_feature, state)[1]
    totals = lax.scan(lambda total, reward: (total + reward,) * 2, jnp.zeros(rewards.shape[1]), rewards)[1]
    return (totals[:, above] + peaks).max(axis=1)


def _climb(tree: Array, node: Array, total: Array, peak: Array, height: Array) -> tuple[Array, Array]:
    """Set a leaf's total and its largest prefix sum, and mend the nodes above it. Returns the root's peak too."""

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tree, node, own = state
        tree = put(tree, node, own)
        other = at(tree, node ^ 1)
        left, right = lax.select(node & 1 == 1, other, own), lax.select(node & 1 == 1, own, other)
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
        total = lax.optimization_barrier(at(tree, size + rank)[0] + gap)
        return _climb(tree, size + rank, total, jnp.where(is_open, total, -jnp.inf), height)

    def step(row: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        tree, peaks, low, high = state
        new_low, new_high, rank = at(lows, row), at(highs, row), at(ranks, row)
        # While no rank is open, the open range is an empty one at the start of the new.
        low, high = jnp.where(low > high, new_low, low), jnp.where(low > high, new_low - 1, high)
        opened = jnp.maximum(new_high - new_low + 1, 0) - (high - low + 1)

        def event(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Open each new rank, and last of all add the row."""
            opening = jnp.where(index < low - new_low, new_low + index, new_low + index + high - low + 1)
            where = jnp.where(index == opened, rank, opening)
            return refresh(state[0], where, (index == opened) * at(gaps, row), (new_low <= where) & (where <= new_high))

        tree, peak = lax.fori_loop(np.int32(0), opened + 1, event, (tree, gaps[0]))
        return tree, put(peaks, row, jnp.maximum(at(peaks, row), peak)), new_low, new_high

    return lax.fori_loop(np.int32(0), sweep.count, step, (tree, peaks, np.int32(1), np.int32(0)))[:2]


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
