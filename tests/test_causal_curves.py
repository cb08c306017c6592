"""Deep IV and sieve 2SLS against known curves."""

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed

import structural
from structural import ConvergenceError, DataError, causal, datasets
from structural.causal.curves.losses import Responses, integral_loss
from structural.causal.curves.network import Encoder

AIRLINE = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}


@pytest.fixture(scope="module")
def airline():
    return datasets.simulate_airline(5000, seed=11), datasets.simulate_airline(5000, test=True, seed=12)


@pytest.fixture(scope="module")
def shop():
    """Demand is `a - b p`, so the best price is `(a / b + cost) / 2`. It has the airline's columns and shapes."""
    generator = np.random.default_rng(0)
    z, shock, noise = generator.normal(size=(3, 5000))
    t, s = generator.uniform(-1, 1, 5000), generator.integers(2, size=5000)
    a, b, p = 20 + 2 * t, 2 + s, 6 + 1.2 * z + 0.5 * shock
    return pd.DataFrame({"t": t, "s": s, "z": z, "p": p, "y": a - b * p + 2 * shock + noise, "a": a, "b": b})


@pytest.fixture(scope="module")
def shop_fit(shop):
    return causal.DeepIV().fit(shop, **AIRLINE)


def error(fit, test):
    return np.mean((fit.predict(test)["estimate"] - test["truth"]) ** 2)


def test_the_airline_design_is_the_authors():
    """The figures are from a run of the design's formulas in the reference cases."""
    test = datasets.simulate_airline(400_000, test=True)
    assert test["truth"].var() == pytest.approx(1.2382, rel=0.01)
    assert (test["p"].min(), test["p"].max()) == pytest.approx((10.15, 24.51), rel=0.01)


def test_deep_iv_beats_2sls_and_the_sieve_on_the_airline_design(airline):
    train, test = airline
    fit = causal.DeepIV().fit(train, **AIRLINE)
    with problems_allowed():
        rivals = [error(causal.SieveIV(degree).fit(train, **AIRLINE), test) for degree in (1, 2, 3)]
    assert error(fit, test) < min(0.05, *rivals)
    predicted = fit.predict(test)
    assert test["truth"].between(predicted["lower"], predicted["upper"]).mean() > 0.85


def test_two_draws_give_the_true_slope_where_one_would_halve_it():
    generator = np.random.default_rng(0)
    z, shock, first, second = generator.normal(size=(4, 200_000, 1))
    encoder = Encoder.of(z[:, :0], ())
    weights = encoder.initial_weights((1,), 1, generator)
    weights["matrices"][-1][:] = 0

    def gradient(slope, other):
        rows = Responses(encoder(z[:, :0]), (z + shock)[:, 0], z + first, z + other, 0.0)
        at = lambda value: weights | {"biases": [weights["biases"][0], value[None]]}  # noqa: E731
        return jax.grad(lambda value: integral_loss(at(value), rows, None, 0.0).mean())(np.float32(slope))

    assert gradient(1.0, second) == pytest.approx(0, abs=0.03)
    assert gradient(0.5, first) == pytest.approx(0, abs=0.03)


def test_slopes_effects_and_best_prices_follow_the_true_demand(shop, shop_fit):
    assert np.abs(shop_fit.slope(shop)["estimate"] + shop.b).mean() < 0.25
    assert np.abs(shop_fit.effect(shop, 5, 7)["estimate"] + 2 * shop.b).mean() < 0.4
    best, truth = shop_fit.best_prices(shop.assign(cost=2.0), "cost"), (shop.a / shop.b + 2) / 2
    assert np.abs(best["price"] - truth).mean() < 0.25
    assert truth.between(best["lower"], best["upper"]).mean() > 0.85
    with pytest.warns(match="No price in the observed range"):
        dear = shop_fit.best_prices(shop.head(50), 30.0)
    assert dear["price"].max() <= shop.p.max()
    assert dear["at_limit"].all()


def test_split_intervals_cover_the_curve(shop):
    predicted = causal.DeepIV(intervals="split").fit(shop, **AIRLINE).predict(shop)
    assert (shop.a - shop.b * shop.p).between(predicted["lower"], predicted["upper"]).mean() > 0.85
    assert predicted["std_error"].mean() < 0.6


def test_arms_and_embedded_labels():
    ads = datasets.simulate_ad_positions(40_000, tests=20, advertisers=10)
    roles = {"outcome": "click", "treatment": "position", "instruments": "test", "covariates": ["advertiser", "brand"]}
    fit = causal.DeepIV(hidden=(16,), networks=3).fit(ads, **roles)
    brand = ads.brand.mean()
    table, truth = fit.summary().head(2), np.array([-0.10, -0.16]) * (1 - 0.75 * brand)
    linear = causal.iv(ads, "click ~ brand + [position ~ test]", absorb="advertiser")
    assert (np.abs(table["estimate"] - linear.values[:2]) < linear.std_errors[:2] / 2).all()
    assert (np.abs(table["estimate"] - truth) < 3 * linear.std_errors[:2]).all()
    effects = fit.effect(ads, 1, 3)["estimate"].groupby(ads.brand).mean()
    assert effects[0] < effects[1] - 0.04
    with pytest.raises(DataError, match="never saw"):
        fit.predict(ads.head().assign(advertiser=77))


def test_a_sieve_of_degree_one_is_2sls_and_a_higher_one_finds_a_parabola(shop):
    linear, fit = causal.iv(shop, "y ~ t + s + [p ~ z]"), causal.SieveIV(1).fit(shop, **AIRLINE)
    assert fit.summary().iloc[0, :2].tolist() == pytest.approx([linear.estimate, linear.std_error])
    bent = causal.SieveIV(2).fit(shop.assign(y=shop.y + shop.p**2), **AIRLINE).slope(shop)
    assert (np.abs(bent["estimate"] - (2 * shop.p - shop.b)) < 3.5 * bent["std_error"]).all()


def test_fits_repeat_plot_open_in_arviz_and_survive_saving(shop, shop_fit, tmp_path):
    again = causal.DeepIV().fit(shop, **AIRLINE)
    pd.testing.assert_frame_equal(again.summary(), shop_fit.summary(), check_exact=True)
    for fit in (shop_fit, causal.SieveIV(2).fit(shop, **AIRLINE)):
        structural.save(fit, tmp_path / "fit")
        pd.testing.assert_frame_equal(structural.load(tmp_path / "fit").predict(shop[:9]), fit.predict(shop[:9]))
        fit.plot().canvas.draw()
        assert len(az.summary(fit.idata)) == len(fit.summary())


def test_bad_input_and_failed_training_are_errors(shop, shop_fit):
    with pytest.raises(DataError, match="too little to identify"):
        causal.DeepIV().fit(shop.assign(z=shop.t + np.roll(shop.z, 1)), **AIRLINE)
    with pytest.raises(ConvergenceError, match="not finite"):
        causal.DeepIV(learning_rate=1e30, hidden=(4,)).fit(shop, **AIRLINE)
    with pytest.raises(DataError, match="do not identify"):
        causal.SieveIV(3).fit(shop.assign(z=shop.z > 0), **AIRLINE)
    with pytest.raises(DataError, match="lacks the covariates 't'"):
        shop_fit.predict(shop.drop(columns="t"))
    with pytest.warns(match="outside the fitted range"):
        shop_fit.predict(shop.head().assign(p=100))


def test_an_instrument_that_explains_little_gives_the_slope_and_error_of_2sls(shop):
    shock, noise = np.random.default_rng(4).normal(size=(2, len(shop)))
    price = 20 + shop.t + 0.4 * shop.z + 2 * shock
    df = shop.assign(p=price, y=200 - 5 * price + 10 * shop.t + 10 * shock + 5 * noise)
    linear, slope = causal.iv(df, "y ~ t + s + [p ~ z]"), causal.DeepIV().fit(df, **AIRLINE).summary().iloc[0]
    assert abs(slope["estimate"] - linear.estimate) < linear.std_error < 1.1 * slope["std_error"]
