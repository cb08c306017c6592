"""Each user's own liking for each item, beyond the factors: a gamma multiplier of the rate, with mean one.

Given how often the user chose the item and how often the factors expected it, the multiplier's posterior is
`Gamma(shape + chosen, shape + expected)`. So it is integrated out, and needs no parameters.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def log_mean(shape: Any, chosen: Any, expected: Any) -> Any:
    """The log of the multiplier's posterior mean."""
    return expected.__array_namespace__().log((shape + chosen) / (shape + expected))


def log_draw(shape: Any, chosen: Any, expected: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    drawn = rng.standard_gamma(np.broadcast_to(shape + chosen, expected.shape).astype(np.float32), dtype=np.float32)
    return np.log(np.maximum(drawn, 1e-20) / (shape + expected), dtype=np.float32)


def bound(shape: Any, chosen: Any, expected: Any) -> tuple[Any, Any]:
    """`log_mean`, and what turns the likelihood at that mean into the negative binomial one.

    The caller adds `log Gamma(shape + chosen) - log Gamma(shape)`, which is zero wherever nothing was chosen.
    The slope in `expected` is the same with the multiplier held at its mean, so only `shape` has one here.
    """
    expected = jax.lax.stop_gradient(expected)
    growth = jnp.log1p(expected / shape)
    marginal = -(shape + chosen) * growth - chosen * jnp.log(shape)
    mean = jax.lax.stop_gradient((shape + chosen) / (shape + expected))
    lift = jnp.log(mean)
    return lift, (marginal - chosen * lift + mean * expected).sum()
