"""A second draw of users' unknowns, one Langevin step nearer to their true posterior than the guide's own.

A normal guide pays for every way in which a posterior is not normal and independent, and the larger a prior scale, the
more it pays. So the bound prefers small scales, by a fifth or more when each user has few purchases.

With `r = log p - log q`, the slope that the shared parameters lack is, to first order, its covariance with `r` under
the guide. A step along the slope of `r` supplies it. For the part of `r` of degree `k` in the noise, it supplies
`k * STEP * KEPT ** (k - 1)` times what is due, which is within 13% of one from `k = 2` to 8.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from structural.inference.rowwise import TOGETHER, Noise, Normal

STEP, KEPT = 0.55, 0.8
# In standard deviations. A rare draw of a high sensitivity has a slope that no first-order step should follow.
_LIMIT = 1.5


class Nudge(NamedTuple):
    """What is added to a draw: to the standard noise of the users' `rows`, and to the `residuals`."""

    rows: Any
    residuals: Any


def starting_rate(blocks: int) -> float:
    """Nudges wait for the first fall in the rate, unless an epoch is one step: the scales could then not catch up."""
    return 0.05 if blocks > TOGETHER else np.inf


def noise_of_turn(noise: Noise, turn: Any) -> Any:
    """The first turn's noise, and at the second that noise partly renewed."""
    kept, fresh = jnp.where(turn == 0, 1, np.float32(KEPT)), noise.other(2)
    return lambda shape: kept * noise(shape) + jnp.sqrt(1 - kept**2) * fresh(shape)


def row_nudge(guide: Normal, noise: Any, slope: Any) -> Any:
    """From the bound's `slope` in the guide's means, at the draw that this `noise` gave."""
    spread = jnp.exp(guide.log_scale)
    return jnp.clip(STEP * (spread * slope + (1 - spread**2) * noise), -_LIMIT, _LIMIT)


def residual_nudge(scale: Any, missed: Any) -> Any:
    """`missed` is the slope that the guide's quadratics lack, times the guide's covariance over the prior's."""
    return scale * jnp.clip(STEP * scale * missed, -_LIMIT, _LIMIT)
