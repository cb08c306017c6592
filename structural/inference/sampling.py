"""How a likelihood's units were sampled, and the sums of their scores' outer products that errors are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from structural.distributed.calls import of_parts, total
from structural.distributed.pooling import outer_products


class ScoreProducts(NamedTuple):
    """`by_observation` reads weights as counts of observations; `by_cluster` is the middle of the sandwich."""

    by_observation: np.ndarray
    by_cluster: np.ndarray


class BlockProducts(NamedTuple):
    """One block's part. Clusters can span blocks, so their sums are not multiplied out yet."""

    by_observation: np.ndarray
    by_unit: np.ndarray
    clusters: np.ndarray
    cluster_sums: np.ndarray


@dataclass(frozen=True)
class Sample:
    """The default is unweighted, independent units.

    Attributes:
        weights: Of each unit, as the likelihood uses them.
        weight_scale: What the user's weights were divided by.
        counts: Whether a weight counts repeats of its unit, rather than being a sampling weight.
        clusters: The cluster of each unit, from 0 over all parts of the data; None if every unit is its own.
        clustered_by: The name of what the errors are clustered by.
    """

    weights: np.ndarray | None = None
    weight_scale: float = 1.0
    counts: bool = False
    clusters: np.ndarray | None = None
    clustered_by: str | None = None

    def independent_groups(self, units: int) -> int:
        if self.clusters is not None:
            return max(of_parts(int(self.clusters.max()))) + 1
        if self.weights is None:
            return units
        weighted, weight = total((np.count_nonzero(self.weights), self.weights.sum()))
        return max(int(weighted), int(weight) * self.counts)

    def reduce(self, scores: np.ndarray, units: slice) -> BlockProducts:
        """From `scores[parameter, unit]`, which are then not kept: on large data they rival the data in size."""
        by_unit = by_observation = scores @ scores.T
        if self.weights is not None:
            by_observation = (scores / np.maximum(self.weights[units], 1e-300)) @ scores.T
        if self.clusters is None:
            return BlockProducts(by_observation, by_unit, np.zeros(0, int), np.zeros((0, len(scores))))
        clusters, own = np.unique(self.clusters[units], return_inverse=True)
        return BlockProducts(by_observation, by_unit, clusters, _sum_by(own, scores.T))

    def combine(self, blocks: Sequence[BlockProducts]) -> ScoreProducts:
        by_observation, by_unit, clusters, sums = zip(*blocks, strict=True)
        outer = total(np.sum(by_observation, axis=0))
        if self.clusters is None:
            return ScoreProducts(outer, outer if self.counts else total(np.sum(by_unit, axis=0)))
        keys, own = np.unique(np.concatenate(clusters), return_inverse=True)
        return ScoreProducts(outer, outer_products(keys, _sum_by(own, np.concatenate(sums))))


def _sum_by(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return sparse.csc_array((np.ones(groups.size), groups, np.arange(groups.size + 1))) @ rows
