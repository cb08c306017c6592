"""A log-likelihood that is a sum over independent units, evaluated block by block in threads and processes."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.distributed.calls import total
from structural.inference.sampling import BlockProducts, Sample, ScoreProducts
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads

Vector = Float[Array, " parameter"]
# About how many passes over the data a search makes, for gradients and for Hessians.
SLOPE_PASSES, _CURVATURE_PASSES = 25, 5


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

    Blocks are added in order, so the number of threads changes nothing. With `slopes`, a second program gives
    gradients alone, which repays its compilation only when the Hessian is slow.
    """

    def __init__(
        self,
        terms: Terms,
        blocks: Sequence[Any],
        counts: Sequence[int],
        size: int,
        *,
        slopes: bool = False,
        sample: Sample | None = None,
    ) -> None:
        what = f"The derivatives of {sum(counts):,} observations in {size:,} parameters"
        require_memory(8 * max(counts) * size + 4 * (len(blocks) + 5) * size**2, what, "Use fewer parameters.")
        self.sample = sample or Sample()
        self._parts = [
            (block, slice(end - count, end))
            for block, count, end in zip(blocks, counts, np.cumsum(counts), strict=True)
        ]
        like = (np.zeros(size), blocks[0])
        self._scores = compiled(type(terms).scores, terms, *like, calls=SLOPE_PASSES * len(blocks)) if slopes else None
        self._curvature = compiled(
            type(terms).curvature, terms, *like, calls=_CURVATURE_PASSES * len(blocks), beside=self._scores
        )
        self._products: list[BlockProducts] = []

    @property
    def units(self) -> int:
        return int(total(sum(int(units.stop - units.start) for _, units in self._parts)))

    @property
    def has_slope(self) -> bool:
        return self._scores is not None

    def every(self, step: int) -> "Likelihood":
        """The likelihood of every `step`-th block alone."""
        part = copy.copy(self)
        part._parts = self._parts[::step]
        return part

    def slope(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        return self._total(self._scores or self._curvature, point, keep_products=False)[:2]

    def curvature(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, hessian = self._total(self._curvature, point, keep_products=True)
        return value, gradient, -(hessian + hessian.T) / 2

    def latest_products(self) -> ScoreProducts:
        """Those of the last call of `curvature`."""
        return self.sample.combine(self._products)

    def outer_product(self, point: np.ndarray) -> np.ndarray:
        """The BHHH stand-in for minus the Hessian, for terms whose `scores` are by unit."""
        self._total(self._scores or self._curvature, point, keep_products=True)
        return self.latest_products().by_observation

    def _total(self, program: Callable[..., Any], point: np.ndarray, *, keep_products: bool) -> tuple[Any, Any, Any]:
        def evaluate(part: tuple[Any, slice]) -> tuple[Any, ...]:
            block, units = part
            value, scores, *hessian = map(np.asarray, program(point, block))
            with np.errstate(invalid="ignore", over="ignore"):
                products = self.sample.reduce(scores[:, : units.stop - units.start], units) if keep_products else None
                return products, value.sum(), scores.sum(axis=1), *hessian

        products, *parts = zip(*map_threads(evaluate, self._parts), strict=True)
        self._products = list(products) if keep_products else self._products
        with np.errstate(invalid="ignore", over="ignore"):
            value, gradient, *hessian = total([np.sum(part, axis=0) for part in parts])
        return float(value), gradient, hessian[0] if hessian else None
