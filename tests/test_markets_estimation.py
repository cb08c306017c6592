"""Estimates against simulated truth, brute force, and what must not change them."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import problems_allowed
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from markets_fixtures import (
    LOGIT,
    LOGIT_TRUTH,
    MIXED,
    MIXED_TRUTH,
    RULE,
    instrumented,
    logit_fit,
    logit_table,
    market_data,
    mixed_fit,
    mixed_table,
)

import structural
from structural import DataError, datasets, markets
from structural import counterfactual as cf


def assert_recovers(fit, truth, within=3.0):
    summary = fit.summary()
    assert set(summary.index) == set(truth)
    assert ((summary["estimate"] - pd.Series(truth)).abs() < within * summary["std_error"]).all(), summary


def test_gmm_recovers_the_truth_where_least_squares_does_not():
    assert_recovers(mixed_fit(), MIXED_TRUTH)
    assert mixed_fit().diagnostics().ok
    naive = LOGIT.fit(market_data(logit_table(), instruments=["price"])).summary().loc["price"]
    assert naive["lower"] > -1.5


def test_mcmc_recovers_the_truth_and_agrees_with_gmm():
    fit = MIXED.fit(mixed_fit().data, "mcmc", chains=2, warmup=100, draws=400)
    assert_recovers(fit, MIXED_TRUTH)
    summary, plain = fit.summary(), mixed_fit().summary()
    assert ((summary["estimate"] - plain["estimate"]).abs() < 0.3 * plain["std_error"]).all()
    np.testing.assert_allclose(summary["std_error"], plain["std_error"], rtol=0.15)
    assert list(az.summary(fit.idata, kind="stats").index) == list(summary.index)


def test_a_prior_is_combined_with_the_moments_as_bayes_rule_says():
    plain = logit_fit().summary().loc["price"]
    fit = LOGIT.fit(logit_fit().data, "svi", priors={"price": dist.Normal(-1.0, plain["std_error"])})
    expected = [(plain["estimate"] - 1) / 2, plain["std_error"] / np.sqrt(2)]
    np.testing.assert_allclose(fit.summary().loc["price", ["estimate", "std_error"]], expected, rtol=0.01)


@hypothesis_settings(max_examples=5)
@given(seed=st.integers(0, 99), unit=st.sampled_from([0.01, 1.0, 1000.0]))
def test_row_order_labels_and_units_change_nothing(seed, unit):
    table = mixed_table().sample(frac=1, random_state=seed)
    table = table.assign(
        market=table["market"].map(lambda t: f"m{(7 * t + seed) % 60}"), item="i" + (9 - table["item"]).astype(str)
    )
    table = table.assign(price=unit * table["price"], quality=table["quality"] / unit)
    fit, columns = MIXED.fit(instrumented(table, integration=RULE)), ["estimate", "std_error"]
    scale = np.array([1, unit, 1 / unit, 1, 1 / unit])[:, None]
    np.testing.assert_allclose(scale * fit.summary()[columns], mixed_fit().summary()[columns], rtol=1e-5)
    expected = mixed_fit().residuals().to_numpy()[table.index]
    np.testing.assert_allclose(fit.residuals(), expected, atol=1e-5)


def test_the_number_of_threads_changes_nothing(monkeypatch):
    expected = cf.evaluate(mixed_fit(), cf.Merger(0, 1), draws=9).summary()
    monkeypatch.setattr("structural.numerics.batches.cores", lambda: 5)
    again = MIXED.fit(mixed_fit().data)
    pd.testing.assert_frame_equal(cf.evaluate(again, cf.Merger(0, 1), draws=9).summary(), expected, check_exact=True)


def test_absorbed_effects_equal_dummies():
    data = market_data(logit_table())
    absorbed = markets.BLP("price + quality", absorb=["item", "market"]).fit(data, steps=1)
    dummies = markets.BLP("price + quality + C(item) + C(market)").fit(data, steps=1)
    pd.testing.assert_frame_equal(absorbed.summary(), dummies.summary().loc[["price", "quality"]], rtol=1e-8)


def test_another_endogenous_term_is_instrumented_as_in_two_stage_least_squares():
    table = logit_table().assign(ads=lambda t: t["size"] + t["true_quality"])
    data = market_data(table, instruments=["wage", "freight", "size"], cluster="market")
    fit = markets.BLP("1 + price + ads", endogenous=["ads"]).fit(data, steps=1)
    y = np.log(table["share"] / (1 - table.groupby("market")["share"].transform("sum"))).to_numpy()
    x, z = (table.assign(one=1.0)[["one", *names]].to_numpy() for names in (["price", "ads"], data.instruments))
    solver = np.linalg.pinv(z @ np.linalg.lstsq(z, x)[0])
    scores = pd.DataFrame(solver.T * (y - x @ solver @ y)[:, None]).groupby(table["market"]).sum()
    np.testing.assert_allclose(fit.summary()["estimate"], solver @ y)
    np.testing.assert_allclose(fit.summary()["std_error"], np.sqrt((scores**2).sum()))
    assert list(fit.instrument_strength().index) == ["price", "ads"]


def test_the_first_stage_f_is_the_squared_robust_t_of_one_instrument():
    table = logit_table()
    z = table.assign(one=1.0)[["one", "quality", "size", "wage"]].to_numpy()
    solver = np.linalg.pinv(z)
    errors = table["price"] - z @ solver @ table["price"]
    expected = (solver[3] @ table["price"]) ** 2 / ((solver[3] * errors) ** 2).sum()
    np.testing.assert_allclose(LOGIT.fit(market_data(table, instruments=["wage"])).instrument_strength(), expected)


def test_intervals_cover_with_a_fixed_effect_for_every_pair_of_rows():
    covered, market = [], np.arange(150).repeat(2)
    for rng in np.random.default_rng(0).spawn(100):
        z, quality = rng.normal(size=(2, 300))
        price = 5 + z + 0.2 * quality
        appeal = np.exp(2 - price + 0.3 * quality)
        table = {"t": market, "p": price, "z": z, "s": appeal / (1 + np.bincount(market, appeal)[market])}
        data = markets.MarketData(table, market="t", share="s", price="p", instruments=["z"])
        row = markets.BLP("p", absorb="t").fit(data, draws=4).summary().loc["p"]
        covered.append([row["lower"] < -1 < row["upper"], abs(row["estimate"] + 1) < 1.96 * row["std_error"]])
    widened, textbook = np.mean(covered, axis=0)
    assert textbook < 0.9 < widened


def test_two_step_intervals_cover_with_many_instruments_for_the_clusters():
    covered, market = [], np.arange(40).repeat(5)
    for rng in np.random.default_rng(0).spawn(60):
        z = rng.normal(size=(200, 20)) + rng.normal(size=(40, 20))[market]
        quality = 0.3 * (rng.normal(size=200) + rng.normal(size=40)[market])
        price = 5 + z.sum(axis=1) / 9 + 0.2 * quality
        appeal = np.exp(3 - price + quality)
        table = pd.DataFrame(z).assign(t=market, p=price, s=appeal / (1 + np.bincount(market, appeal)[market]))
        data = markets.MarketData(table, market="t", share="s", price="p", instruments=range(20), cluster="t")
        row = markets.BLP("p").fit(data, draws=4).summary().loc["p"]
        covered.append(row["lower"] < -1 < row["upper"])
    assert np.mean(covered) >= 0.88


def test_a_taste_with_no_spread_has_a_finite_interval_from_zero():
    rows = []
    for seed in range(10):
        table = datasets.simulate_markets(LOGIT, LOGIT_TRUTH, markets=60, items=6, firms=3, seed=seed)
        fit = MIXED.fit(instrumented(table, integration=RULE), start={"sd[quality]": (-1) ** seed / 2}, draws=250)
        rows.append(fit.summary().loc["sd[quality]"])
    spreads = pd.DataFrame(rows)
    assert (spreads["lower"] >= 0).all()
    assert (spreads["lower"] < 1e-6).sum() >= 9
    assert spreads["upper"].between(0.05, 0.7).all()
    assert (spreads["std_error"] < 0.3).all()


def test_optimal_instruments_are_the_slopes_of_quality_and_sharpen_the_tastes():
    data = markets.optimal_instruments(mixed_fit())
    assert data.instruments == ("optimal[price]", "optimal[sd[quality]]")
    table = mixed_table()
    z = instrumented(table).table.assign(one=1.0)[["one", "quality", "size", *mixed_fit().data.instruments]]
    predicted = (z @ np.linalg.lstsq(z, table["price"])[0]).clip(table["price"].min(), table["price"].max())
    np.testing.assert_allclose(data.table["optimal[price]"], predicted)

    rows, (one, slope, quality, size, spread) = table["market"] == 0, mixed_fit().point
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    mean = (one + slope * predicted + quality * table["quality"] + size * table["size"])[rows].to_numpy()

    def shares(mean, spread):
        appeal = np.exp(mean[:, None] + spread * np.outer(table["quality"][rows], nodes))
        return appeal / (1 + appeal.sum(axis=0)) @ weights

    moved = mean.copy()
    for _ in range(300):
        moved += np.log(shares(mean, spread) / shares(moved, spread + 1e-6))
    np.testing.assert_allclose(data.table["optimal[sd[quality]]"][rows], (moved - mean) / 1e-6, atol=1e-5)
    better = MIXED.fit(data, start=mixed_fit().summary()["estimate"])
    assert_recovers(better, MIXED_TRUTH)
    assert better.summary()["std_error"].iloc[-1] < mixed_fit().summary()["std_error"].iloc[-1]


def test_a_coarse_default_rule_is_refined_and_absorbed_tastes_cannot_change():
    model, truth = (
        markets.BLP("price + quality", {"quality": "normal"}),
        {"1": 0, "price": -1.5, "quality": 0, "sd[quality]": 3},
    )
    table = datasets.simulate_markets(model, truth, markets=60, items=6, noise=0.05, integration=markets.Quadrature(39))
    fit = model.fit(instrumented(table), start=truth)
    assert fit.data.integration.points > 9
    assert_recovers(fit, truth)
    with problems_allowed():
        hidden = markets.BLP("price", {"quality": "normal"}, absorb="item").fit(
            market_data(mixed_table().assign(quality=lambda t: t["item"]), integration=RULE), steps=0
        )
    with pytest.raises(DataError, match="mean taste for 'quality' is hidden in the fixed effects"):
        cf.evaluate(hidden, cf.FeatureChange("quality", by={0: 1}))


def test_the_check_of_qualities_finds_an_omitted_market_effect():
    assert mixed_fit().posterior_predictive().diagnostics().ok
    table = logit_table()
    shock = np.random.default_rng(0).uniform(0.3, 1, 60)[table["market"]]
    data = market_data(table.assign(share=table["share"] * shock))
    assert "its market's other items" in LOGIT.fit(data).posterior_predictive().diagnostics().problems[0]
    clustered = LOGIT.fit(data, cluster="market").posterior_predictive().summary()
    assert clustered.loc["correlation of quality with its market's other items", "p_value"] > 0.05


def test_a_saved_fit_and_its_answers_come_back(tmp_path):
    def again(result):
        structural.save(result, tmp_path / "file")
        return structural.load(tmp_path / "file")

    fit, loaded = mixed_fit(), again(mixed_fit())
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.predict(), fit.predict())
    outcome = cf.evaluate(fit, cf.Merger(0, 1), draws=9)
    for other in (again(outcome), cf.evaluate(loaded, cf.Merger(0, 1), draws=9)):
        pd.testing.assert_frame_equal(other.summary(), outcome.summary())
        np.testing.assert_array_equal(other.idata.posterior["price"], outcome.idata.posterior["price"])
    assert loaded.plot().axes
    assert loaded.idata.observed_data["quality"].shape == (len(mixed_table()),)
