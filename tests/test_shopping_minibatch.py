"""Row-wise SVI of users' own NumPyro functions, against closed forms and NUTS."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import structural
from structural import DataError

USERS, VISITS = 601, 4


def wide_model(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("users", USERS):
        own = numpyro.sample("own", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(mean + own[:, None], 1).expand(y.shape).to_event(1), obs=y)


def long_model(user, x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    level = numpyro.sample("level", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    with numpyro.plate("users", 150):
        own = numpyro.sample("own", dist.Normal(level, spread))
    with numpyro.plate("visits", len(y)):
        numpyro.sample("y", dist.Poisson(jnp.exp(own[user] + slope * x)), obs=y)


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    return 2 + rng.standard_normal((USERS, 1)) + rng.standard_normal((USERS, VISITS))


@pytest.fixture(scope="module")
def long():
    rng = np.random.default_rng(1)
    user = rng.integers(150, size=900)
    x = rng.standard_normal(150)[user] + 0.5 * rng.standard_normal(900)
    return {"user": user, "x": x, "y": rng.poisson(np.exp(rng.normal(0.3, 0.7, 150)[user] + 0.4 * x))}


def test_a_conjugate_model_gets_its_exact_posterior(wide):
    fit = structural.fit(wide_model, {"y": wide}, "svi", batch_size=200, draws=250)
    summary = fit.summary()
    precision = 1 / 100 + USERS / (1 + 1 / VISITS)
    mean, kept = wide.mean(axis=1).sum() / (1 + 1 / VISITS) / precision, VISITS / (1 + VISITS)
    # Independent guides would give the mean a spread of 1 / sqrt(USERS * VISITS), less than half of this.
    assert summary.loc["mean", "std_error"] == pytest.approx(precision**-0.5, rel=0.01)
    assert summary.loc["mean", "estimate"] == pytest.approx(mean, abs=0.05 * precision**-0.5)
    own = summary.drop("mean")
    np.testing.assert_allclose(own["estimate"], kept * (wide.mean(axis=1) - mean), atol=0.01)
    assert own["std_error"].mean() == pytest.approx(np.sqrt(1 - kept + kept**2 / precision), rel=0.03)


def test_a_long_table_agrees_with_nuts(long):
    fit = structural.fit(long_model, long, "svi", batch_size=80, user="user", draws=250)
    exact = structural.fit(long_model, long, "mcmc", chains=2, warmup=300).summary()
    gaps = (fit.summary()["estimate"] - exact["estimate"]) / exact["std_error"]
    ratios = fit.summary()["std_error"] / exact["std_error"]
    assert gaps.abs().max() < 0.4
    assert ratios[["slope", "level", "spread"]].between(0.85, 1.15).all()
    again = structural.fit(long_model, long, "svi", batch_size=80, user="user", draws=250)
    assert again.summary().equals(fit.summary())


def test_a_model_that_blocks_would_change_is_refused(long):
    def centring(user, x, y):
        long_model(user, x - x.mean(), y)

    with pytest.raises(DataError, match="changes when it is cut"):
        structural.fit(centring, long, "svi", batch_size=80, user="user")
    with pytest.raises(DataError, match="user="):
        structural.fit(long_model, long, "svi", batch_size=80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mcmc", "batch_size": 50}, "applies to method='svi'"),
        ({"method": "svi", "user": "user"}, "go with it"),
        ({"method": "svi", "batch_size": 50, "plate": "people"}, "plate='people'"),
        ({"method": "svi", "batch_size": 50, "user": "x"}, "whole numbers"),
    ],
)
def test_bad_options_are_named(long, options, message):
    with pytest.raises(DataError, match=message):
        structural.fit(long_model, long, **options)
