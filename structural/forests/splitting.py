"""The best split of one node.

Candidate cuts come from a histogram of each feature's ranks. Its bins are spread over the node's own range and
shifted at random, so small nodes keep their resolution and no two trees try the same cuts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.forests.ranks import LAST, MISSING
from structural.forests.rules import Labels, Rule
from structural.forests.sampling import scramble, uniform
from structural.numerics.indexing import add, at, get, put

_FEWEST_BINS, _MOST_BINS = 8, 48
_POINT = 20  # binary places of the fixed-point map from rank to bin
_CUT_BITS = 7  # a gain's last bits are overwritten with its bin and its side for missing values


class Shape(NamedTuple):
    """What a compiled grower is specialised to. `width` features have a histogram at each node."""

    rule: Rule
    width: int
    has_missing: bool


class Limits(NamedTuple):
    """A child needs `min_leaf` rows, and `min_side` of them on each side of the node's mean treatment."""

    min_leaf: Any
    min_side: Any
    min_share: Any
    features_per_split: Any

    @classmethod
    def of(cls, min_leaf: int, min_side: int, min_share: float, features_per_split: int) -> "Limits":
        return cls(np.float32(min_leaf), np.float32(min_side), np.float32(min_share), np.int32(features_per_split))


class Node(NamedTuple):
    """A node holds the rows `order[start:stop]` of `ranks` and `columns`."""

    ranks: Array
    columns: Array
    order: Array
    start: Array
    stop: Array
    salt: Array


class Split(NamedTuple):
    """Ranks up to `threshold` go left."""

    found: Array
    feature: Array
    threshold: Array
    missing_right: Array
    saw_missing: Array


class _Grid(NamedTuple):
    """Rank r falls in bin `1 + ((r - low) * slope + shift) >> _POINT`. Bin 0 is for missing values."""

    low: Array
    slope: Array
    shift: Array


def best_split(shape: Shape, limits: Limits, node: Node) -> Split:
    features, tried = _candidates(shape, limits, node)
    estimate, low, high = _survey(shape, node, features)
    bins = jnp.clip((node.stop - node.start) >> 2, _FEWEST_BINS, _MOST_BINS)
    slope = ((bins - 1) << _POINT).astype(jnp.float32) / jnp.maximum(high - low + 1, 1).astype(jnp.float32)
    noise = scramble(node.salt + 1, np.arange(shape.width))
    grid = _Grid(low, slope.astype(jnp.int32), (noise >> (32 - _POINT)).astype(jnp.int32))
    histogram, total = _histogram(shape, node, features, grid, estimate)
    layout = jax.eval_shape(shape.rule.relabel, node.columns[0], estimate)
    scores = jnp.where(tried, _best_cuts(shape, limits, layout, histogram, total, bins), 0)

    # In a small node many features give the same two children. The last bits choose among them at random.
    winner = jnp.argmax(scores >> _CUT_BITS << _CUT_BITS | (noise & (2**_CUT_BITS - 1)).astype(jnp.int32))
    score, (low, slope, shift) = at(scores, winner), (at(part, winner) for part in grid)
    cut = (score & (2**_CUT_BITS - 1)) >> 1
    threshold = jnp.where(cut == 0, MISSING, low + lax.div((cut << _POINT) - shift - 1, jnp.maximum(slope, 1)))
    saw_missing = at(histogram, winner)[0] > 0
    return Split(score >= 2**_CUT_BITS, at(features, winner), threshold, (score & 1) == 1, saw_missing)


def _candidates(shape: Shape, limits: Limits, node: Node) -> tuple[Array, Array]:
    """The features that get a histogram, and which of them may be split on: a uniform draw without replacement."""
    count = node.ranks.shape[1]
    draws = uniform(node.salt, np.arange(count))

    def step(feature: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, taken = state
        take = at(draws, feature) * (count - feature) < limits.features_per_split - taken
        if shape.width == count:
            return put(chosen, feature, take), taken + take
        return put(chosen, taken, feature), taken + take

    chosen, taken = lax.fori_loop(np.int32(0), count, step, (jnp.zeros(shape.width + 1, jnp.int32), np.int32(0)))
    every = jnp.arange(shape.width, dtype=jnp.int32)
    return (every, chosen[:-1] > 0) if shape.width == count else (chosen[:-1], every < taken)


def _read(node: Node, features: Array, index: Array) -> tuple[Array, Array]:
    row = at(node.order, index)
    ranks = at(node.ranks, row) if len(features) == node.ranks.shape[1] else get(node.ranks, row, features)
    return ranks, at(node.columns, row)


def _survey(shape: Shape, node: Node, features: Array) -> tuple[Any, Array, Array]:
    """The rule's estimate in the node, and the range of each feature's ranks without the missing ones."""
    rule = shape.rule

    def one_pass(estimate: Any) -> tuple[Any, Array, Array]:
        def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            totals, low, high = state
            ranks, row = _read(node, features, index)
            # One less than a missing rank wraps round to the largest number.
            return totals + rule.summarise(row, estimate), jnp.minimum(low, ranks - 1), jnp.maximum(high, ranks)

        totals = jnp.zeros_like(jax.eval_shape(rule.summarise, node.columns[0], estimate))
        bounds = jnp.full(shape.width, LAST, jnp.uint16), jnp.zeros(shape.width, jnp.uint16)
        totals, low, high = lax.fori_loop(node.start, node.stop, step, (totals, *bounds))
        return rule.update(totals, estimate), low.astype(jnp.int32) + 1, high.astype(jnp.int32)

    estimate = rule.start(node.columns[0])
    if rule.passes > 1:
        estimate = lax.fori_loop(1, rule.passes, lambda _, estimate: one_pass(estimate)[0], estimate)
    return one_pass(estimate)


def _channels(labels: Labels) -> Array:
    """What a row adds to a bin: a count of one, its labels, and whatever else the rule keeps in balance."""
    parts = [jnp.ones(1, jnp.float32), *(part.ravel() for part in labels if part is not None)]
    return jnp.concatenate(parts, dtype=jnp.float32)


def _histogram(shape: Shape, node: Node, features: Array, grid: _Grid, estimate: Any) -> tuple[Array, Array]:
    """Sums of the rows' channels by bin and feature, and over the whole node."""

    def load(index: Array) -> tuple[Array, Array]:
        ranks, row = _read(node, features, index)
        places = 1 + (((ranks.astype(jnp.int32) - grid.low) * grid.slope + grid.shift) >> _POINT)
        if shape.has_missing:
            places = jnp.where(ranks == MISSING, 0, places)
        return places * shape.width + np.arange(shape.width, dtype=np.int32), _channels(
            shape.rule.relabel(row, estimate)
        )

    # Carrying the next row in the state stops XLA from computing it again for each feature.
    def step(index: Array, state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        histogram, total, places, channels = state
        return add(histogram, places, channels), total + channels, *load(index + 1)

    places, nothing = (jnp.zeros_like(part) for part in jax.eval_shape(load, node.start))
    empty = jnp.zeros(((_MOST_BINS + 1) * shape.width, len(nothing)), jnp.float32)
    return lax.fori_loop(node.start - 1, node.stop, step, (empty, nothing, places, nothing))[:2]


def _best_cuts(shape: Shape, limits: Limits, layout: Labels, histogram: Array, total: Array, bins: Array) -> Array:
    """Each feature's best gain, as an integer of the same order whose last bits say where the cut is."""
    histogram = histogram.reshape(-1, shape.width, len(total))

    def scored(left: Array, cut: Array, missing_right: int) -> Array:
        gain = lax.bitcast_convert_type(_gain(limits, layout, left, total[:, None]), jnp.int32)
        return gain >> _CUT_BITS << _CUT_BITS | cut << 1 | missing_right

    def step(cut: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, best = state
        best = jnp.maximum(best, scored(left, cut, 0))
        if shape.has_missing:
            best = jnp.maximum(best, scored(left - histogram[0].T, cut, 1))
        return left + at(histogram, cut + 1).T, best

    return lax.fori_loop(np.int32(0), bins, step, (histogram[0].T, jnp.zeros(shape.width, jnp.int32)))[1]


def _gain(limits: Limits, layout: Labels, left: Array, total: Array) -> Array:
    """How far a cut separates the labels' means, or zero if a child would be too small. Channels come first."""
    right, outputs = total - left, layout.labels.size
    separation = sum((left[k] * right[0] - right[k] * left[0]) ** 2 for k in range(1, 1 + outputs))
    allowed = jnp.minimum(left[0], right[0]) >= limits.min_leaf
    for side in range(1 + outputs, 1 + outputs + (0 if layout.above is None else layout.above.size)):
        for child in (left, right):
            allowed &= jnp.minimum(child[side], child[0] - child[side]) >= limits.min_side
    mass = 0 if layout.mass is None else -1
    allowed &= jnp.minimum(left[mass], right[mass]) >= limits.min_share * total[mass]
    gain = separation / (left[0] * right[0])
    return jnp.where(allowed & (gain < jnp.inf), gain, 0)
