"""Users' NumPyro functions, where other processes can import them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

USERS, PENALTY = 60, 100


def visits():
    rng = np.random.default_rng(1)
    user, x = rng.integers(USERS - 1, size=500), rng.standard_normal(500)
    y = rng.poisson(np.exp(rng.normal(0.3, 0.5, USERS)[user] + 0.4 * x))
    return {
        "user": user,
        "x": x,
        "y": y,
        "store": np.array(list("abcdefghijklmnopqrstuvwxyzABCDEFGH"), object)[user % 34],
    }


def penalised(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 0.05).expand([2]).to_event(1))
    numpyro.factor("penalty", -PENALTY * (beta**2).sum())
    numpyro.sample("y", dist.Poisson(jnp.exp(beta[0] + beta[1] * x)), obs=y)


def by_user(user, x, y):
    slope, level = numpyro.sample("slope", dist.Normal(0, 0.1)), numpyro.sample("level", dist.Normal(0, 2))
    with numpyro.plate("users", USERS):
        own = numpyro.sample("own", dist.Normal(level, 0.5))
    numpyro.sample("y", dist.Poisson(jnp.exp(own[user] + slope * x)), obs=y)


def centred(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("beta", dist.Normal()) * (x - x.mean())), obs=y)


def within_users(user, x, y):
    totals = jax.ops.segment_sum(x, user, USERS)
    numpyro.sample("y", dist.Normal(numpyro.sample("beta", dist.Normal()) * (x - totals[user])), obs=y)


def rare_events(x, y):
    level = numpyro.sample("level", dist.Normal())
    numpyro.sample("y", dist.Normal(level), obs=y)
    numpyro.factor("rare", jnp.where(x > 2.4, -30 * level, 0.0).sum())


def capped(x, y):
    """The cap binds where the posterior lies, and nowhere near zero."""
    level = numpyro.sample("level", dist.Normal(100, 50))
    numpyro.sample("y", dist.Normal(jnp.minimum(level + 10 * x, PENALTY + 5), 5), obs=100 + y)


def by_row(x, y):
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("own", dist.Normal())), obs=y)


def averaging(x, y):
    mean = numpyro.sample("beta", dist.Normal()) * x
    numpyro.deterministic("typical", mean.mean())
    numpyro.sample("y", dist.Normal(mean), obs=y)


class Shifted:
    """Reads a number from outside the data, where no comparison of arguments can see it."""

    __slots__ = ("shift",)

    def __init__(self, shift):
        self.shift = shift

    def __call__(self, x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("beta", dist.Normal()) * x + self.shift), obs=y)
