"""Prediction from averages kept in the leaves, so that its cost does not grow with the number of training rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from structural.forests import routing
from structural.forests.bags import little_bags_variance
from structural.forests.grove import Grove, Query, block_size, router, stand_capacity
from structural.forests.ranks import Rows, padded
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


def prepare(forest: Forest, rows: Rows, regression: LocalRegression, intervals: bool) -> None:
    """Start to compile all that this forest will need. Only the shapes of `regression` are read."""
    forest.prepare(rows, regression.rule, regression.columns.shape[1])
    router(rows)
    for squares in {False, intervals}:
        _summer(rows, regression, squares)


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
        """For each stand, leaves by statistics."""
        grove, width = self.grove, self.regression.width
        floats = width * (len(grove.trees.nodes) / 4 + 2 * len(grove.rows) + cores() * _leaf_capacity(grove.rows))
        require_memory(floats, "Filling this forest's leaves", SMALLER_FOREST)
        statistics = np.column_stack([self.regression.statistics, np.ones(len(grove.rows))])[grove.rows.order]

        def fill(trees: range) -> np.ndarray:
            sums = grove.members(trees) @ statistics
            return (sums[:, :-1] / np.maximum(sums[:, -1:], 1)).astype(np.float32)

        return map_threads(fill, grove.stands)

    @in_float64
    def predict(self, query: Query, *, intervals: bool = True, description: str | None = None) -> Prediction:
        """NaN where the trees leave the estimate undetermined; without `intervals`, the errors are all zero."""
        programs = [_summer(self.grove.rows, self.regression, squares) for squares in (False, intervals)]
        means, spans = self._means, self.grove.spans(len(query.ranks))

        def one_block(span: slice) -> Prediction:
            return self._predict_block(self.grove.block(query, span), means, programs[0], programs[1], intervals)

        with progress_bar(description or "", len(spans), bool(description)) as bar:
            return Prediction(*map(np.concatenate, zip(*map_threads(one_block, spans, bar), strict=True)))

    def _predict_block(
        self,
        block: routing.Block,
        means: list[np.ndarray],
        sum_leaves: Compiled,
        sum_squares: Compiled,
        intervals: bool,
    ) -> Prediction:
        grove, count, capacity = self.grove, int(block.count), _leaf_capacity(self.grove.rows)
        totals, reached, kept = np.zeros((count, self.regression.width)), np.zeros(count), []
        for trees, leaf_means in zip(grove.stands, means, strict=True):
            leaves: Any = grove.leaves(grove.stand(trees), block)
            sums = sum_leaves(padded(leaf_means, capacity), leaves, np.int32(len(trees)), block.count)
            totals += np.asarray(sums)[:count]
            if intervals:
                reached += np.count_nonzero(np.asarray(leaves)[: len(trees) : 2, :count], axis=0) * 2
                kept.append(leaves)
        estimate, gradient = self.regression.solve(totals / np.maximum(reached, 1)[:, None])
        std_error = tree_noise = np.zeros_like(estimate)
        if intervals:
            gradient, squares = padded(gradient, len(block.ranks), np.float32), np.zeros((count, 3, estimate.shape[1]))
            for trees, leaf_means, leaves in zip(grove.stands, means, kept, strict=True):
                sums = sum_squares(padded(leaf_means, capacity), leaves, np.int32(len(trees)), block.count, gradient)
                squares += np.asarray(sums)[:count]
            between, within, bags = squares.transpose(1, 0, 2)
            std_error, tree_noise = (
                np.sqrt(little_bags_variance(between, within, bags)),
                np.sqrt(between) / np.maximum(bags, 1),
            )
        return Prediction(
            *self.regression.in_units(estimate, std_error), self.regression.in_units(estimate, tree_noise)[1]
        )
