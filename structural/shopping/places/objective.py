"""The likelihood of a block of users' visits, over all the places."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

from structural.inference.rowwise import Noise
from structural.shopping.latent import habits
from structural.shopping.latent.objective import Common, Latent, Values
from structural.shopping.places import economics


class Users(NamedTuple):
    """`term`, `near` and `counts` are by `[user, place]`, and `visits` by `[user, spell]`."""

    term: Any
    near: Any
    counts: Any
    visits: Any


class Town(NamedTuple):
    """`open` is by `[spell, place]`, and the standardised `features` by `[place, feature]`."""

    open: Any
    features: Any


@dataclass(frozen=True)
class VisitBound(Latent):
    """`settled[user, spell]` are the user's visits then, over the sum of the open places' shares and habits."""

    habits: bool

    def likelihood(self, values: Values, settled: Any, block: Users, common: Common, noise: Noise) -> tuple[Any, Any]:
        town, total = common.arrays, common.share * feature_density(values, common.arrays.features)
        shares = economics.choose(economics.utility(values, block.term), block.near)[0]
        if self.habits:
            shape = jnp.exp(values["log_habit_shape"][0, 0])
            lift, part = habits.bound(shape, block.counts, shares * (settled @ town.open))
            shares = shares * jnp.exp(lift)
            total += part + jnp.where(block.counts > 0, gammaln(shape + block.counts) - gammaln(shape), 0).sum()
        fit, sums = log_likelihood(shares, block, town)
        return total + fit, stop_gradient(block.visits / sums)


def log_likelihood(rates: Any, users: Users, town: Town) -> tuple[Any, Any]:
    """Of the visits, and the sums of the open places' `rates` by `[user, spell]`."""
    sums = rates @ town.open.T + 1e-15
    return (users.counts * jnp.log(rates + 1e-18)).sum() - (users.visits * jnp.log(sums)).sum(), sums


def feature_density(values: Values, features: Any) -> Any:
    """The prior of the places' tables given their features."""
    centres = {name: features @ values[f"{name}_loadings"] for name in economics.OF_PLACES}
    return sum(norm.logpdf(values[name], centre, values[f"sd[{name}]"]).sum() for name, centre in centres.items())
