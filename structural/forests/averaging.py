"""Prediction from averages kept in the leaves, so that its cost does not grow with the number of training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from structural.forests import routing
from structural.forests.bags import little_bags_variance
from structural.forests.grove import Grove, Query, block_size, router, stand_capacity
from structural.forests.ranks import CACHE_LINE, Rows, aligned, padded
from structural.forests.regression import LocalRegression
from structural.forests.settings import SMALLER_FOREST, Forest
from structural.numerics.compilation import Compiled, compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.numerics.threads import cores, map_threads, progress_bar


class Prediction(NamedTuple):
    """Rows by outputs. `tree_noise` is the part of the standard error that more trees would remove."""

    estimate: np.ndarray
    std_error: np.ndarray
    tree_noise: np.ndarray


class _Routed(NamedTuple):
    """A block in one stand: each row's sums, how many trees it met, and what the pass for intervals will read."""

    sums: np.ndarray
    reached: Any
    arguments: tuple[Any, ...]


def _leaf_capacity(rows: Rows) -> int:
    return stand_capacity(rows) // 2 + routing.TREES_PER_STAND


@in_float64
def _summer(rows: Rows, regression: LocalRegression, squares: bool) -> Compiled:
    means = np.broadcast_to(np.float32(0), (_leaf_capacity(rows), regression.width))
    leaves = np.broadcast_to(np.int32(0), (routing.TREES_PER_STAND, block_size(rows)))
    arguments = means, leaves, np.int32(0), np.int32(0)
    if not squares:
        return compiled(routing.sum_leaves, None, *arguments)
    gradient = np.broadcast_to(np.float32(0), (block_size(rows), regression.outputs, regression.width))
    return compiled(routing.sum_squares, None, *arguments, gradient)


def prepare(rows: Rows, forests: Sequence[tuple[Forest, LocalRegression]], intervals: bool) -> None:
    """Compile all that these forests will need. With `intervals`, the last one is to have them.

    A grower takes as long as all the rest, so it starts first, and the rest take turns to leave it a core.
    """
    for forest, regression in forests:
        forest.prepare(rows, regression.rule, regression.columns.shape[1])
    router(rows).wait()
    for _, regression in forests:
        _summer(rows, regression, False).wait()
    _summer(rows, forests[-1][1], intervals)


@dataclass(frozen=True, eq=False)
class Averager:
    """A grove whose leaves hold the means of a local regression's statistics."""

    grove: Grove
    regression: LocalRegression

    @classmethod
    def grow(
        cls,
        forest: Forest,
        rows: Rows,
        regression: LocalRegression,
        seed: int,
        description: str | None,
        bag_size: int = 2,
    ) -> "Averager":
        return cls(
            forest.grow(rows, regression.rule, regression.columns, seed, description, regression.treated, bag_size),
            regression,
        )

    @cached_property
    def _means(self) -> list[np.ndarray]:
        """For each stand, leaves by statistics. Each runs on into the next stand's, which pads it at no cost."""
        grove, width, capacity = self.grove, self.regression.width, _leaf_capacity(self.grove.rows)
        starts = np.cumsum([0, *(-(-grove.leaf_count(trees) // CACHE_LINE) * CACHE_LINE for trees in grove.stands)])
        routed = len(grove.stands) * block_size(grove.rows) * (routing.TREES_PER_STAND + width) / 2
        floats = width * (starts[-1] / 2 + 2 * len(grove.rows) + cores() * capacity) + routed
        require_memory(floats, "Filling this forest's leaves", SMALLER_FOREST)
        statistics = np.column_stack([self.regression.statistics, np.ones(len(grove.rows))])[grove.rows.order]
        means = aligned((starts[-2] + capacity, width), np.float32)

        def fill(stand: int) -> np.ndarray:
            sums, own = grove.members(grove.stands[stand]) @ statistics, means[starts[stand] :][:capacity]
            np.divide(sums[:, :-1], np.maximum(sums[:, -1:], 1), out=own[: len(sums)])
            return own

        return map_threads(fill, range(len(grove.stands)))

    @in_float64
    def predict(self, query: Query, *, intervals: bool = True, description: str | None = None) -> Prediction:
        """NaN where the trees leave the estimate undetermined; without `intervals`, the errors are all zero."""
        blocks = self.grove.spans(len(query.ranks))
        with progress_bar(description or "", len(blocks) * len(self.grove.stands), bool(description)) as bar:
            parts = [self._predict_block(self.grove.block(query, span), intervals, bar) for span in blocks]
        return Prediction(*map(np.concatenate, zip(*parts, strict=True)))

    def _predict_block(self, block: routing.Block, intervals: bool, bar: tqdm) -> Prediction:
        """The cores share the stands, so each tree is read once a block, and only one block's leaves are held."""
        grove, means, count = self.grove, self._means, int(block.count)
        sum_leaves = _summer(grove.rows, self.regression, False)

        def route(stand: int) -> _Routed:
            trees = grove.stands[stand]
            leaves = grove.leaves(grove.stand(trees), block)
            arguments = means[stand], leaves, np.int32(len(trees)), block.count
            sums = np.asarray(sum_leaves(*arguments))[:count]
            if not intervals:
                return _Routed(sums, 0, ())
            return _Routed(sums, 2 * np.count_nonzero(np.asarray(leaves)[: len(trees) : 2, :count], axis=0), arguments)

        sums, reached, arguments = zip(*map_threads(route, range(len(means)), bar), strict=True)
        estimate, gradient = self.regression.solve(_total(sums) / np.maximum(sum(reached), 1).reshape(-1, 1))
        std_error = tree_noise = np.zeros_like(estimate)
        if intervals:
            sum_squares = _summer(grove.rows, self.regression, True)
            gradient = padded(gradient, len(block.ranks), np.float32)
            squares = map_threads(lambda own: np.asarray(sum_squares(*own, gradient))[:count], arguments)
            between, within, bags = _total(squares).transpose(1, 0, 2)
            std_error = np.sqrt(little_bags_variance(between, within, bags))
            tree_noise = np.sqrt(between) / np.maximum(bags, 1)
        return Prediction(
            *self.regression.in_units(estimate, std_error), self.regression.in_units(estimate, tree_noise)[1]
        )


def _total(parts: Sequence[np.ndarray]) -> np.ndarray:
    return sum(parts[1:], parts[0].astype(np.float64))
