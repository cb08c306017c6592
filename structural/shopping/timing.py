"""Which of a user's trips a purchase fell on, given how often they bought in the category.

Given that count, the user's own appeal drops out of the category stage's likelihood. Its score is then a sum over pairs
of a trip with a purchase and one without: a weight, times the slope of the difference in their log-odds. One random
pair for each purchase estimates it.

The score has mean zero whatever `own` and `other` are measured from, but only these weights give it a variance equal to
its curvature. That equality lets what a purchase teaches about its buyer's tastes make up for the noise in them. A
logistic likelihood for each pair lacks it, and puts `lambda` too low when histories are thin.
"""

from typing import Any

import jax.numpy as jnp

_MAX_ODDS, _MAX_DRIFT = 20.0, 3.0
# A half where lambda is 1, and a little less below it.
_CONVEXITY = 0.4


def pair_weights(own: Any, other: Any, purchases: Any, trips: Any) -> tuple[Any, Any]:
    """Each pair's weight, and how far its user's level should rise.

    `own` and `other` are the log-odds of the two trips less that level, at which as many purchases are expected as
    were made.
    """
    rate = jnp.clip((purchases - 0.5) / jnp.maximum(trips - 1, 1), 1e-4, 1 - 1e-4)
    own, other = (jnp.exp(jnp.clip(odds, -_MAX_ODDS, _MAX_ODDS)) for odds in (own, other))
    chance = other / (1 - rate + rate * other)
    return chance / (1 - rate + rate * own), jnp.minimum(chance - 1, _MAX_DRIFT) / jnp.maximum(purchases, 1)


def usual_lift(sensitivity: Any, mean: Any, variance: Any) -> Any:
    """Roughly what an item's moving price adds to its utility in a user's odds over all trips, from its two moments.

    Were the level left to learn this, it would rise with each purchase on a deal and weigh those purchases less.
    """
    return sensitivity.__array_namespace__().minimum(
        sensitivity * (_CONVEXITY * sensitivity * variance - mean), _MAX_DRIFT
    )


def curvature(shares: Any, other_shares: Any, pull: Any, nesting: Any) -> Any:
    """Minus the second derivative in each taste, of a choice and its timing. `pull` is `nesting` times the weight."""
    # A guide needs a positive curvature, which a rare large weight could overturn.
    pull = jnp.minimum(pull, 1)
    timed = other_shares * (1 - other_shares) + nesting / 2 * (other_shares - shares) ** 2
    return (1 - pull) * shares * (1 - shares) + pull * timed
