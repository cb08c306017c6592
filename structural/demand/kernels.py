"""Logit and nested logit choice, with items on the first axis and anything else after it.

Likelihoods, simulators and counterfactuals all call these. They follow the caller's precision.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structural.numerics.fusion import stored


class Choices(NamedTuple):
    """`inclusive_value` is the expected maximum utility less Euler's constant: minus infinity with nothing on offer."""

    probabilities: Float[Array, "item ..."]
    log_probabilities: Float[Array, "item ..."]
    inclusive_value: Float[Array, "..."]


def logit(utility: Float[Array, "item ..."], available: Bool[Array, "item ..."], *, outside: bool = False) -> Choices:
    """`P_j = exp(u_j) / sum_k exp(u_k)` over the available items and, with `outside`, one more of utility zero."""
    utility = stored(jnp.where(available, utility, -jnp.inf))
    top = jax.lax.stop_gradient(utility.max(axis=0, initial=0.0 if outside else None))
    empty = top == -jnp.inf
    shifted = utility - jnp.where(empty, 0.0, top)
    weights = stored(jnp.exp(shifted))
    total = stored(weights.sum(axis=0) + jnp.exp(-top) if outside else jnp.where(empty, 1.0, weights.sum(axis=0)))
    return Choices(weights * (1 / total), shifted - jnp.log(total), top + jnp.log(total))


def nested_logit(
    utility: Float[Array, "item ..."],
    available: Bool[Array, "item ..."],
    nest: Int[Array, "item ..."],
    dissimilarity: Float[Array, " nest"],
    *,
    outside: bool = False,
) -> Choices:
    """A logit over nests of a logit within each, whose utilities are divided by the nest's `dissimilarity`.

    A dissimilarity of one everywhere is plain logit. A nest with nothing available drops out.
    """
    count = len(dissimilarity)
    member = jnp.stack([available & (nest == index) for index in range(count)])

    def of_own_nest(values: Array) -> Array:
        return jnp.where(member, values[:, None], 0.0).sum(axis=0)

    scale = dissimilarity.reshape(count, *[1] * (utility.ndim - 1))
    scaled = utility * of_own_nest(1 / scale)
    offered = member.any(axis=1)
    top = jnp.where(offered, jax.lax.stop_gradient(jnp.where(member, scaled, -jnp.inf).max(axis=1)), 0.0)
    weights = jnp.exp(jnp.where(available, scaled - of_own_nest(top), -jnp.inf))
    total = jnp.where(offered, jnp.where(member, weights, 0.0).sum(axis=1), 1.0)
    within = top + jnp.log(total)
    nests = logit(scale * within, offered, outside=outside)
    log_probabilities = scaled + of_own_nest(jnp.where(offered, nests.log_probabilities, 0.0) - within)
    probabilities = weights * of_own_nest(nests.probabilities / total)
    return Choices(probabilities, jnp.where(available, log_probabilities, -jnp.inf), nests.inclusive_value)
