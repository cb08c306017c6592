"""Relabelling rules: all that the tree grower knows about a kind of forest.

A rule estimates the parameter in a node, and gives each row a label: its influence on that estimate. The grower then
splits to separate the labels (Athey, Tibshirani and Wager, 2019). A row is `[weight, *columns]`, in float32.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import ndtri


class Labels(NamedTuple):
    """One row's labels, and what a split must keep in balance.

    Attributes:
        labels: Its weighted influence on each parameter.
        above: For each treatment, whether it is above the node's mean. A child needs `min_leaf` rows on each side.
        mass: What a child must hold a share of; without it, rows.
    """

    labels: Array
    above: Array | None = None
    mass: Array | None = None


class Rule(ABC):
    """The node's estimate comes from `passes` rounds of `update(sum of summarise(row, estimate), estimate)`."""

    passes: ClassVar[int] = 1

    def start(self, row: Array) -> Any:
        """The estimate before the first pass. `row` gives only the shape."""
        return ()

    @abstractmethod
    def summarise(self, row: Array, estimate: Any) -> Array: ...

    @abstractmethod
    def update(self, totals: Array, estimate: Any) -> Any: ...

    @abstractmethod
    def relabel(self, row: Array, estimate: Any) -> Labels: ...


@dataclass(frozen=True)
class MeanRule(Rule):
    """Columns: several outcomes. Their residuals are the labels, as in a regression tree."""

    def summarise(self, row: Array, estimate: Any) -> Array:
        return row[0] * _with_one(row)

    def update(self, totals: Array, estimate: Any) -> Array:
        return totals[1:] / totals[0]

    def relabel(self, row: Array, estimate: Array) -> Labels:
        return Labels(row[0] * (row[1:] - estimate))


@dataclass(frozen=True)
class EffectRule(Rule):
    """Columns: outcome, treatment, instrument. Without an instrument, the treatment is its own.

    A mean is the effect of a constant, so with columns of ones this rule grows a regression tree. A causal forest and
    its nuisance forests then share one compiled grower.
    """

    def summarise(self, row: Array, estimate: Any) -> Array:
        weight, instrument = row[0], row[3]
        return jnp.stack([weight, weight * instrument])[:, None] * _with_one(row)

    def update(self, totals: Array, estimate: Any) -> Array:
        means, products = totals / totals[0, 0]
        means = jnp.where((totals[0] == totals[1]).all(), 0, means)  # a constant is not centred
        covariances = products - means[3] * means
        return jnp.where(np.arange(4) == 0, covariances[1] / covariances[2], means)

    def relabel(self, row: Array, estimate: Array) -> Labels:
        _, outcome, treatment, instrument = row - estimate
        label = row[0] * instrument * (outcome - estimate[0] * treatment)
        return Labels(label[None], (instrument > 0)[None], row[0] * instrument**2)


@dataclass(frozen=True)
class ArmsRule(Rule):
    """Columns: the outcome, then a treatment for each arm but the control."""

    def summarise(self, row: Array, estimate: Any) -> Array:
        return row[0] * _with_one(row)[:, None] * _with_one(row)

    def update(self, totals: Array, estimate: Any) -> tuple[Array, Array, Array]:
        means = totals[0] / totals[0, 0]
        covariance = totals / totals[0, 0] - means[:, None] * means
        inverse = small_inverse(covariance[2:, 2:])
        return means, inverse, times(inverse, covariance[2:, 1])

    def relabel(self, row: Array, estimate: tuple[Array, Array, Array]) -> Labels:
        means, inverse, effects = estimate
        outcome, treatments = (row - means)[1], (row - means)[2:]
        residual = outcome - times(treatments[None], effects)
        return Labels(row[0] * times(inverse, treatments) * residual, treatments > 0)


@dataclass(frozen=True)
class QuantileRule(Rule):
    """Column: the outcome's normal score. The labels say between which two of the node's quantiles a row lies.

    A node cannot afford a sort. Its quantiles start from those of a normal distribution, and take Newton steps.
    """

    levels: tuple[float, ...]
    passes: ClassVar[int] = 4

    def start(self, row: Array) -> tuple[Array, Array]:
        return jnp.full(len(self.levels), jnp.nan, row.dtype), jnp.zeros(len(self.levels), row.dtype)

    def summarise(self, row: Array, estimate: tuple[Array, Array]) -> Array:
        return row[0] * jnp.concatenate([_with_one(row), row[1:] ** 2, row[1] <= estimate[0]])

    def update(self, totals: Array, estimate: tuple[Array, Array]) -> tuple[Array, Array]:
        means, levels = totals / totals[0], np.array(self.levels, np.float32)
        spread, score = jnp.sqrt(jnp.maximum(means[2] - means[1] ** 2, 0)), ndtri(levels)
        step = jnp.clip((levels - means[3:]) * np.exp(score**2 / 2) * np.float32(np.sqrt(2 * np.pi)), -0.5, 0.5)
        return jnp.where(jnp.isnan(estimate[0]), means[1] + spread * score, estimate[0] + spread * step), levels

    def relabel(self, row: Array, estimate: tuple[Array, Array]) -> Labels:
        below = jnp.pad((row[1] <= estimate[0]) - estimate[1], 1)
        return Labels(row[0] * (below[1:] - below[:-1]))


def times(matrix: Array, vector: Array) -> Array:
    """A matrix product written out: a call to a library would break the grower's single kernel."""
    return sum((matrix[:, column] * vector[column] for column in range(1, len(vector))), matrix[:, 0] * vector[0])


def small_inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, by Gauss-Jordan elimination. Not finite if it is singular."""
    index = np.arange(len(matrix), dtype=np.int32)

    def eliminate(pivot: Array, work: Array) -> Array:
        row = jnp.where(index == pivot, 1, work[pivot]) / work[pivot, pivot]
        cleared = jnp.where(index == pivot, 0, work) - work[:, pivot, None] * row
        return jnp.where((index == pivot)[:, None], row, cleared)

    return lax.fori_loop(0, len(matrix), eliminate, matrix)


def _with_one(row: Array) -> Array:
    """The row with a one in place of its weight."""
    return jnp.where(np.arange(len(row)) == 0, 1, row)
