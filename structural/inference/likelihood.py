"""A log-likelihood that is a sum over independent units, evaluated block by block in threads."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads

Vector = Float[Array, " parameter"]


class Terms(Hashable, Protocol):
    """The derivatives of one block's weighted log-likelihood. Each method first returns its value or its terms."""

    def scores(self, point: Vector, block: Any) -> tuple[Array, Float[Array, "parameter unit"]]:
        """The gradient of each unit's term. It may return their sum as one column, if that is much cheaper."""

    def curvature(
        self, point: Vector, block: Any
    ) -> tuple[Array, Float[Array, "parameter unit"], Float[Array, "parameter parameter"]]:
        """The gradient of each unit's term, and the Hessian of their sum."""


@dataclass(frozen=True)
class AutodiffTerms:
    """`Terms` for any `pointwise(point, block)` that returns a log-likelihood per unit."""

    pointwise: Callable[[Vector, Any], Float[Array, " unit"]]

    def scores(self, point: Vector, block: Any) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(lambda point: self.pointwise(point, block).sum())(point)
        return value, gradient[:, None]

    def curvature(self, point: Vector, block: Any) -> tuple[Array, Array, Array]:
        def values_and_gradient(point: Vector) -> tuple[Array, Array]:
            values, pull_back = jax.vjp(lambda point: self.pointwise(point, block), point)
            return values, pull_back(jnp.ones_like(values))[0]

        (values, _), push_forward = jax.linearize(values_and_gradient, point)
        scores, hessian = jax.lax.map(push_forward, jnp.eye(point.size), batch_size=min(point.size, 32))
        return values.sum(), scores, hessian


class Likelihood:
    """`terms` summed over equally shaped `blocks`, of which block `i` holds `counts[i]` units and then padding.

    Blocks are added in order, so the number of threads changes nothing.
    """

    def __init__(self, terms: Terms, blocks: Sequence[Any], counts: Sequence[int], size: int, *, slopes: bool) -> None:
        what = f"The scores of {sum(counts):,} observations and {size:,} parameters"
        require_memory(3 * sum(counts) * size + 20 * size**2, what, "Use fewer parameters, or a sample of the data.")
        self.blocks, self.counts = list(blocks), list(counts)
        like = (np.zeros(size), self.blocks[0])
        self._scores = compiled(type(terms).scores, terms, *like) if slopes else None
        self._curvature = compiled(type(terms).curvature, terms, *like)
        self._last_scores: list[np.ndarray] = []

    @property
    def has_slope(self) -> bool:
        return self._scores is not None

    def every(self, step: int) -> "Likelihood":
        """The likelihood of every `step`-th block alone."""
        sample = copy.copy(self)
        sample.blocks, sample.counts = self.blocks[::step], self.counts[::step]
        return sample

    def slope(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        return self._total(self._scores or self._curvature, point)[:2]

    def curvature(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, hessian = self._total(self._curvature, point)
        return value, gradient, -(hessian + hessian.T) / 2

    def latest_scores(self) -> Float[np.ndarray, "parameter unit"]:
        """The units' scores at the point that was evaluated last."""
        return np.concatenate([part[:, :n] for part, n in zip(self._last_scores, self.counts, strict=True)], axis=1)

    def _total(self, program: Callable[..., Any], point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        def evaluate(block: Any) -> tuple[np.ndarray, ...]:
            value, scores, *hessian = map(np.asarray, program(point, block))
            return scores, value.sum(), scores.sum(axis=1), *hessian

        self._last_scores = []
        with np.errstate(invalid="ignore", over="ignore"):
            scores, *parts = zip(*map_threads(evaluate, self.blocks), strict=True)
            value, gradient, *hessian = (np.sum(part, axis=0) for part in parts)
        self._last_scores = list(scores)
        return float(value), gradient, hessian[0] if hessian else np.empty(0)
