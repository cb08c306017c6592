"""The search for the best policy tree: exact to depth 3, and by looking ahead beyond."""

import functools
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from structural.numerics.compilation import Compiled, compiled
from structural.numerics.precision import in_float64
from structural.numerics.threads import map_threads
from structural.policy.subsets import Cut, Subset, Tree
from structural.policy.sweeps import Sweep, running_bests

_RANGES_AT_ONCE = 8


class _Range(NamedTuple):
    """The root cuts `first` to `last` of a feature. It sorts by its bound, the most promising first."""

    negative_bound: float
    rows_between: int
    feature: int
    first: int
    last: int


@dataclass(frozen=True)
class Search:
    """`budget` arguments are in rows; `budgeted` says whether they bind at all."""

    min_leaf: int
    lookahead: int
    budgeted: bool
    bar: tqdm

    @in_float64
    def tree(self, rows: Subset, depth: int, budget: int) -> Tree:
        """Beyond the look-ahead, keep the root of the best shallower tree, and search again on each side of it."""
        best = self._exact(rows, min(depth, self.lookahead), budget)
        if depth <= self.lookahead or not isinstance(best, Cut):
            return best
        left, right = rows.children(best)
        left_tree = self.tree(left, depth - 1, budget - right.outcome(best.right)[1])
        right_tree = self.tree(right, depth - 1, budget - left.outcome(left_tree)[1])
        return _best_of(rows, best, best._replace(left=left_tree, right=right_tree))

    def _exact(self, rows: Subset, depth: int, budget: int) -> Tree:
        if depth == 1:
            return rows.stump(self.min_leaf, budget)
        if depth == 2 and not self.budgeted:
            self._program(rows, self.min_leaf)
        shallower = self._exact(rows, depth - 1, budget)
        if self.budgeted:
            root = self._bounded_root(
                rows, lambda side, least: side.frontier(least, budget), rows.outcome(shallower)[0]
            )
        elif depth == 2:
            root = self._swept_root(rows)
        else:
            root = self._bounded_root(rows, self._two_level_value, rows.outcome(shallower)[0])
        if root is None:
            return shallower
        left, right = rows.children(root)
        share = 0
        if self.budgeted:
            share = int(np.argmax(left.frontier(self.min_leaf, budget) + right.frontier(self.min_leaf, budget)[::-1]))
        deeper = root._replace(
            left=self._exact(left, depth - 1, share), right=self._exact(right, depth - 1, budget - share)
        )
        return _best_of(rows, shallower, deeper)

    def _swept_root(self, rows: Subset) -> Cut | None:
        program, sweep = self._program(rows, self.min_leaf), jax.device_put(_sweep(rows, self.min_leaf))

        def one_order(index: int) -> np.ndarray:
            return np.array(np.asarray(program(sweep, np.int32(index), np.int32(index + 1)))[index])

        values = _by_cut(rows, np.stack(map_threads(one_order, range(len(sweep.orders)), self.bar)), self.min_leaf)
        if values.max(initial=-np.inf) == -np.inf:
            return None
        feature, gap = np.unravel_index(values.argmax(), values.shape)
        return Cut(int(feature), int(gap) + 1, 0, 0)

    def _two_level_value(self, rows: Subset, min_leaf: int) -> np.ndarray:
        sweep, unsplit = _sweep(rows, min_leaf), rows.rewards[rows.rows].sum(axis=0).max()
        running = np.asarray(self._program(rows, min_leaf)(sweep, np.int32(0), np.int32(len(sweep.orders))))
        return np.array([_by_cut(rows, running, min_leaf).max(initial=unsplit)])

    def _program(self, rows: Subset, min_leaf: int) -> Compiled:
        return _program(len(rows.values), _capacity(rows), rows.rewards.shape[1], min_leaf > 1)

    def _bounded_root(self, rows: Subset, solve: Callable[[Subset, int], np.ndarray], to_beat: float) -> Cut | None:
        """Branch and bound on the root's cut. `solve` gives a child's best reward for each amount of the budget.

        For a range of cuts, some rows go left under all of them, some go right, and the rest lie between. No cut can
        do better than the best subtrees on the first two sets plus each remaining row's best action. The leaves of
        those subtrees may be short by as many rows as lie between. A range of one cut has its true value as its bound,
        so the first to top the queue is the optimum.
        """
        features = range(len(rows.order))
        cuts = [1 + np.flatnonzero(barriers == 0) for barriers in rows.barriers(self.min_leaf)]
        ceiling = rows.rewards.max(axis=1)[rows.order].cumsum(axis=1)

        @functools.lru_cache(maxsize=2**22 // len(rows) if self.budgeted else None)
        def child(feature: int, size: int, right: bool, least: int) -> np.ndarray:
            return solve(rows.side(feature, size, right), least)

        def bounded(span: tuple[int, int, int]) -> _Range:
            feature, first, last = span
            low, high = int(cuts[feature][first]), int(cuts[feature][last])
            least = max(1, self.min_leaf - (high - low))
            sides = np.max(child(feature, low, False, least) + child(feature, high, True, least)[::-1])
            return _Range(-(sides + ceiling[feature, high - 1] - ceiling[feature, low - 1]), high - low, *span)

        queue: list[_Range] = []
        spans = [(feature, 0, len(cuts[feature]) - 1) for feature in features if len(cuts[feature])]
        while True:
            for found in map_threads(bounded, spans, self.bar):
                if -found.negative_bound > to_beat:
                    heapq.heappush(queue, found)
            if not queue or queue[0].rows_between == 0:
                return Cut(queue[0].feature, int(cuts[queue[0].feature][queue[0].first]), 0, 0) if queue else None
            spans = []
            while queue and queue[0].rows_between and len(spans) < 2 * _RANGES_AT_ONCE:
                *_, feature, first, last = heapq.heappop(queue)
                spans += [(feature, first, (first + last) // 2), (feature, (first + last) // 2 + 1, last)]


def _by_cut(rows: Subset, running: np.ndarray, min_leaf: int) -> np.ndarray:
    """Features by cuts: the reward of the best two-level tree with that root."""
    gaps = len(rows) - 1
    return rows.barriers(min_leaf) + running[::2, :gaps] + running[1::2, :gaps][:, ::-1]


def _best_of(rows: Subset, simpler: Tree, other: Tree) -> Tree:
    return other if rows.outcome(other)[0] > rows.outcome(simpler)[0] else simpler


def _capacity(rows: Subset) -> int:
    """Set by the whole problem, so that every node shares one compiled program."""
    return max(256, 1 << (len(rows.rewards) - 1).bit_length())


def _program(features: int, capacity: int, actions: int, constrained: bool) -> Compiled:
    table, one = np.broadcast_to(np.int32(0), (features, capacity)), np.int32(1)
    sweep = Sweep(
        np.broadcast_to(one, (2 * features, capacity)),
        table,
        table[:, 0],
        np.broadcast_to(0.0, (capacity, actions)),
        one,
        one,
    )
    return compiled(running_bests, constrained, sweep, one, one)


def _sweep(rows: Subset, min_leaf: int) -> Sweep:
    count, capacity = len(rows), _capacity(rows)
    orders, ranks = (np.zeros((times * len(rows.order), capacity), np.int32) for times in (2, 1))
    orders[::2, :count], orders[1::2, :count] = rows.order, rows.order[:, ::-1]
    np.put_along_axis(ranks, rows.order[:, 1:], rows.steps.cumsum(axis=1), axis=1)
    heights = np.maximum(np.ceil(np.log2(ranks.max(axis=1) + 1)), 1).astype(np.int32)
    rewards = np.pad(rows.rewards, ((0, capacity - len(rows.rewards)), (0, 0)))
    return Sweep(orders, ranks, heights, rewards, np.int32(count), np.int32(min_leaf))
