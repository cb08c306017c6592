"""Closed forms for a market of logit or nested logit consumers, whatever model gave them their utilities.

Each is a few matrix products. Automatic differentiation would take a pass over the market for every item.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structural.numerics.memory import require_memory

ByConsumer = Float[Array, "item consumer"]
Items = Float[Array, " item"]
Matrix = Float[Array, "item item"]


class Consumers(NamedTuple):
    """One market's consumers at its prices. What the probabilities leave of one is the outside good's.

    Attributes:
        utility: Given a step by which the market's prices move, the utilities. Each depends on its own price alone.
        nest: Each item's nest; None for plain logit.
    """

    utility: Callable[[Any], ByConsumer]
    probabilities: ByConsumer
    weights: Float[Array, " consumer"]
    nest: Int[Array, " item"] | None = None
    dissimilarity: Float[Array, " nest"] | None = None

    @property
    def shares(self) -> Items:
        return self.probabilities @ self.weights

    def slopes(self, unit: Any = 1.0, at: Any = 0.0) -> ByConsumer:
        """The change in each utility as prices move by `unit`."""
        at = jnp.asarray(at, self.probabilities.dtype)
        return jax.jvp(lambda along: self.utility(along * unit), (at,), (jnp.ones_like(at),))[1]

    def share_jacobian(self, slopes: ByConsumer | float) -> Matrix:
        """The slope of share `j` (row) as the utilities of item `k` move by `slopes[k]`.

        From `dP_j/du_k = P_k (1[j = k] / lambda - P_j - 1[same nest] (1 / lambda - 1) P_j / P_nest)`.
        """
        items = len(self.probabilities)
        require_memory(4.0 * items**2, f"The responses among {items:,} items", "Group the items of the largest market.")
        pushed = self.probabilities * slopes * self.weights
        return self._jacobian(pushed, _products(pushed, self.probabilities)[0])

    def price_responses(self, stakes: Matrix) -> tuple[Items, Matrix, Matrix]:
        """Shares, `ds_j/dp_k`, and in row `j` and column `l` the sum over `k` of `stakes[j, k] d2s_k/dp_j dp_l`."""
        slope, bend = jax.jvp(lambda at: self.slopes(at=at), (0.0,), (1.0,))
        bought, own = self.probabilities, jnp.diagonal(stakes)[:, None]
        moved = slope * bought
        pushed, elsewhere = moved * self.weights, stakes @ bought
        # `moved * lead` is each consumer's sum over `k` of `stakes[j, k] dP_k/dp_j`.
        lead, closeness, nested = own - elsewhere, jnp.ones_like(own), 0.0
        if self.nest is not None:
            closeness, together, within = self._nesting()
            nearby = (stakes * together) @ within
            lead = closeness * own - (closeness - 1) * nearby - elsewhere
            gap, level = _products(slope * within, pushed * (lead - closeness * nearby), pushed)

            def through(member: Array) -> Matrix:
                return member * ((pushed * ((stakes * member) @ within)) @ ((closeness - 1) * moved).T)

            nested = together * (closeness - 1) * (gap + closeness * stakes * level) - self._sum_over_nests(through)
        rivalry, shifting, overlap = _products(pushed, bought, moved * (lead - elsewhere), moved)
        direct = ((bend + closeness * slope**2) * bought * lead) @ self.weights
        curvature = _diagonal(direct) - shifting - stakes * closeness.T * overlap - nested
        return self.shares, self._jacobian(pushed, rivalry), curvature

    def profits_after(
        self, movers: Bool[Array, "set item"], stakes: Float[Array, "set item"], step: Items, margins: Items
    ) -> Float[Array, " set"]:
        """For each set of `movers`, the profit if their prices alone move by `step`.

        The movers then earn `margins` a unit, and the other items `stakes`.
        """
        change = self.utility(step) - self.utility(0.0)
        bought, moves = self.probabilities, movers.astype(change.dtype)
        tiny = jnp.finfo(change.dtype).eps
        outside = jnp.maximum(1 - bought.sum(axis=0), tiny)
        closeness = 1.0 if self.nest is None else self._nesting()[0]
        after = jnp.where(bought > 0, bought * jnp.exp(jnp.minimum(closeness * change, 300.0)), 0.0)

        def totals(member: Array | float) -> list[Array]:
            staying, moving = (1 - moves) * member, moves * member
            counted = jnp.block([[staying, moving], [staying * stakes, moving * margins]])
            return jnp.split(counted @ jnp.concatenate([bought, after]), 2)

        def in_nest(member: Array) -> tuple[Array, Array]:
            appeal, earned = totals(member)
            growth = jnp.where(appeal > 0, appeal / (member @ bought), 1.0)
            spill = growth ** (1 / jnp.maximum((member[:, None] * closeness).max(), tiny) - 1)
            return appeal * spill, earned * spill

        appeal, earned = totals(1.0) if self.nest is None else self._sum_over_nests(in_nest)
        return (earned / (outside + appeal) * self.weights).sum(axis=1)

    def _jacobian(self, pushed: ByConsumer, rivalry: Matrix) -> Matrix:
        own = pushed @ jnp.ones_like(self.weights)
        if self.nest is None:
            return _diagonal(own) - rivalry
        closeness, together, within = self._nesting()
        return closeness * _diagonal(own) - rivalry - together * (closeness - 1) * (within @ pushed.T)

    def _nesting(self) -> tuple[Float[Array, "item 1"], Matrix, ByConsumer]:
        """Each item's `1 / lambda`, which items share a nest, and the probabilities within nests."""
        assert self.nest is not None and self.dissimilarity is not None
        together = (self.nest[:, None] == self.nest).astype(self.probabilities.dtype)
        total = together @ self.probabilities
        return 1 / self.dissimilarity[self.nest][:, None], together, self.probabilities / (total + (total == 0))

    def _sum_over_nests(self, function: Callable[[Items], Any]) -> Any:
        assert self.nest is not None and self.dissimilarity is not None
        members = (jnp.arange(len(self.dissimilarity))[:, None] == self.nest).astype(self.probabilities.dtype)
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, members[0]))
        return jax.lax.scan(
            lambda total, member: (jax.tree.map(jnp.add, total, function(member)), None), zero, members
        )[0]


def _products(right: ByConsumer, *lefts: ByConsumer) -> list[Matrix]:
    """Each `left @ right.T`, in one call."""
    return jnp.split(jnp.concatenate(lefts) @ right.T, len(lefts))


def _diagonal(values: Items) -> Matrix:
    # Unlike `jnp.diag`, this fuses with the arithmetic around it.
    return jnp.where(jnp.eye(len(values), dtype=bool), values, 0.0)
