"""The mean utilities at which one market's consumers buy its observed shares (Berry 1994)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structural.demand.consumers import ByConsumer, Consumers, Items
from structural.numerics.fixed_point import fixed_point, refined


def logit_utility(log_odds: Any, log_within: Any, dissimilarity: Any) -> Any:
    """The inversion's closed form when consumers are alike, from `log(s / s_outside)` and `log(s / s_nest)`."""
    return log_odds - (1 - dissimilarity) * log_within


def utility_shifts(
    consumers: Consumers,
    outside: Float[Array, " consumer"],
    shares: Items,
    sold: Bool[Array, " item"],
    tolerance: float,
) -> Items:
    """What must be added to each item's utility for these consumers to buy `shares`; NaN if nothing is found.

    A step is the gap between the closed form at the observed and at the predicted shares. Unlike BLP's contraction it
    corrects the outside share too, and is exact at once when consumers are alike (Fukasawa 2024). Trial shares rescale
    the given probabilities, so no step takes an exponential for every item and consumer.
    """
    weights, bought = consumers.weights, consumers.probabilities
    staying_out = weights.sum() - jnp.where(sold, shares, 0.0).sum()

    def plain(shifts: Items) -> Items:
        scale = jnp.exp(shifts)
        per_appeal = weights / (outside + (scale[:, None] * bought).sum(axis=0))
        predicted = scale * (bought * per_appeal).sum(axis=1)
        return jnp.where(sold, jnp.log(shares / predicted * (outside * per_appeal).sum() / staying_out), 0.0)

    if consumers.nest is None or consumers.dissimilarity is None:
        return fixed_point(plain, jnp.zeros_like(shares), tolerance=tolerance)
    nest, dissimilarity = consumers.nest, consumers.dissimilarity
    members = ((jnp.arange(len(dissimilarity))[:, None] == nest) & sold).astype(bought.dtype)
    by_nest: ByConsumer = members @ bought

    def nested(shifts: Items) -> Items:
        scale = jnp.exp(shifts / dissimilarity[nest])
        growth = jnp.where(by_nest > 0, (members * scale) @ bought / by_nest, 1.0)
        spill = growth ** (dissimilarity[:, None] - 1)
        per_appeal = weights / (outside + (by_nest * growth * spill).sum(axis=0))
        predicted = scale * (bought * (spill * per_appeal)[nest]).sum(axis=1)
        ratio, nest_ratio = shares / predicted, ((members @ shares) / (members @ predicted))[nest]
        odds = ratio * (outside * per_appeal).sum() / staying_out
        return jnp.where(sold, logit_utility(jnp.log(odds), jnp.log(ratio / nest_ratio), dissimilarity[nest]), 0.0)

    return fixed_point(nested, jnp.zeros_like(shares), tolerance=tolerance)


def with_derivatives(mean_utility: Items, consumers: Consumers, shares: Items, sold: Bool[Array, " item"]) -> Items:
    """A solution made exact and differentiable, given the `consumers` at it as functions of the parameters."""
    frozen = consumers._replace(probabilities=jax.lax.stop_gradient(consumers.probabilities))
    slopes = jnp.where(sold[:, None], frozen.share_jacobian(1.0), np.eye(sold.size, dtype=shares.dtype))
    return refined(mean_utility, jnp.where(sold, consumers.shares - shares, 0.0), slopes)
