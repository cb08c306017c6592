"""First-price estimates against simulated truth and simple-fpa, and what must not change them."""

import functools

import arviz
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from auctions_helpers import auction_reference, bid_data, kernel_fit, relative_rmse, total, uniform_revenue
from conftest import problems_allowed, shared_file
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy import stats

import structural
from structural import DataError, StructuralWarning, auctions, datasets
from structural import counterfactual as cf
from structural.auctions.sealed.checks import Dependence


def svi(table, model=None, **roles):
    return (model or auctions.FirstPrice()).fit(bid_data(table, **roles), "svi", draws=100)


@pytest.fixture(scope="module")
def table():
    return datasets.simulate_bids(3000, 3)


@pytest.fixture(scope="module")
def fit(table):
    return auctions.FirstPrice().fit(bid_data(table), seed=0)


def test_the_default_fit_recovers_values_and_revenue(fit, table):
    values = fit.valuations()
    assert fit.diagnostics().ok
    assert list(values.columns) == ["estimate", "lower", "upper"]
    assert relative_rmse(fit, table) < 0.02
    assert table["value"].between(values["lower"], values["upper"]).mean() > 0.85
    out = cf.evaluate(fit, cf.Reserve(0.5))
    assert list(out.summary().index) == [
        (q, "all") for q in ("revenue", "bidder_surplus", "welfare", "sale_probability")
    ]
    assert total(out, world="baseline") == pytest.approx(0.5, rel=0.015)
    assert total(out) == pytest.approx(0.53125, rel=0.015)
    assert total(out, world="change_lower") < 0.03125 < total(out, world="change_upper")
    best = fit.reserve_curve().best()
    assert best.loc["reserve", "lower"] < 0.5 < best.loc["reserve", "upper"]


def test_values_increase_with_bids_in_every_draw(fit, table):
    draws = fit.idata["predictions"]["value"].to_numpy().reshape(-1, len(table))[:, np.argsort(table["bid"])]
    assert (np.diff(draws) >= -1e-9).all()


@pytest.mark.parametrize("law", [stats.lognorm(0.5), stats.beta(2, 3), stats.powerlaw(0.5), stats.expon()])
@pytest.mark.parametrize("bidders", [2, 5])
def test_other_distributions_are_recovered_with_their_tails(law, bidders):
    table = datasets.simulate_bids(3000, bidders, law, seed=1)
    fit = svi(table)
    second = np.sort(law.rvs((400_000, bidders), random_state=0), axis=1)[:, -2].mean()
    assert relative_rmse(fit, table) < 0.02
    assert total(cf.evaluate(fit, draws=0)) == pytest.approx(second, rel=0.03)


@pytest.mark.parametrize("estimate", [kernel_fit, svi])
@pytest.mark.parametrize(
    "design",
    [{}, {"bidders": [2, 3, 4, 5]}, {"size_effect": 0.5}, {"procurement": True, "values": [1, 2]}],
    ids=["plain", "varying numbers", "covariates", "procurement"],
)
def test_both_estimators_recover_values(estimate, design):
    table = datasets.simulate_bids(3000, seed=2, **design)
    fit = estimate(table, auctions.FirstPrice(procurement=design.get("procurement", False)))
    scale = np.exp(0.5 * table["size"]) if "size" in table else 1.0
    assert np.sqrt(np.mean(((fit.valuations()["estimate"] - table["value"]) / scale) ** 2)) < 0.02
    winning = table.groupby("auction")["bid"].agg("min" if fit.model.procurement else "max").mean()
    assert cf.evaluate(fit, draws=0).summary().iloc[0, 0] == pytest.approx(winning, rel=0.015)


def test_a_reserve_in_money_binds_more_on_small_items():
    table = datasets.simulate_bids(3000, 3, size_effect=0.5)
    fit, scale = svi(table), np.exp(0.5 * table.groupby("auction")["size"].first())
    assert fit.summary().loc["effect[size]", "lower"] < 0.5 < fit.summary().loc["effect[size]", "upper"]
    expected = np.mean(scale * uniform_revenue(3, np.minimum(0.6 / scale, 1)))
    assert total(cf.evaluate(fit, cf.Reserve(0.6))) == pytest.approx(expected, rel=0.015)


def test_additive_covariates_are_recovered_and_the_wrong_form_is_reported(table):
    shift = np.random.default_rng(0).uniform(1, 4, 3000)[table["auction"]]
    moved = table.assign(size=shift, bid=table["bid"] + shift)
    fit = svi(moved, auctions.FirstPrice(heterogeneity="additive"))
    assert np.sqrt(np.mean((fit.valuations()["estimate"] - shift - table["value"]) ** 2)) < 0.02
    with problems_allowed():
        assert "heterogeneity='additive'" in " ".join(kernel_fit(moved).diagnostics().problems)


def test_bidders_who_do_not_know_their_number():
    rng = np.random.default_rng(0)
    auction = np.repeat(np.arange(3000), rng.choice([2, 5], 3000))
    value = rng.random(auction.size)
    bid = value - (value**2 + value**5) / (2 * value + 5 * value**4)
    table = pd.DataFrame({"auction": auction, "value": value, "bid": bid})
    assert relative_rmse(svi(table, auctions.FirstPrice(rivals="unknown")), table) < 0.02


def test_a_binding_reserve_and_the_auctions_that_it_hides():
    table = datasets.simulate_bids(3000, 3, reserve=0.4)
    fit = svi(table)
    assert relative_rmse(fit, table) < 0.02
    assert fit.summary().loc["kept_away", "lower"] < 0.4 < fit.summary().loc["kept_away", "upper"]
    out = cf.evaluate(fit, cf.Reserve(0.7))
    assert total(out, world="baseline") == pytest.approx(uniform_revenue(3, 0.4), rel=0.015)
    assert total(out) == pytest.approx(uniform_revenue(3, 0.7), rel=0.015)
    assert total(out, "sale_probability", "baseline") == pytest.approx(1 - 0.4**3, abs=0.01)
    with pytest.raises(DataError, match="below the observed one"):
        cf.evaluate(fit, cf.Reserve(0.39))
    assert fit.reserve_curve(draws=0).reserves[0] == pytest.approx(0.4)


def test_reserves_that_differ_between_auctions():
    rng = np.random.default_rng(0)
    auction = np.repeat(np.arange(3000), 3)
    reserve, value = rng.uniform(0.1, 0.6, 3000)[auction], rng.random(9000)
    table = pd.DataFrame({"auction": auction, "value": value, "reserve": reserve})[value > reserve]
    fit = svi(table.assign(bid=2 * table["value"] / 3 + table["reserve"] ** 3 / (3 * table["value"] ** 2)))
    assert relative_rmse(fit, table) < 0.02
    assert total(cf.evaluate(fit, cf.Reserve(0.7))) == pytest.approx(uniform_revenue(3, 0.7), rel=0.02)


def test_procurement_under_a_ceiling_mirrors_a_sale():
    table = datasets.simulate_bids(3000, 3, [1, 2], reserve=1.8, procurement=True)
    fit = svi(table, auctions.FirstPrice(procurement=True))
    values = fit.valuations()
    assert relative_rmse(fit, table) < 0.02
    assert ((values["lower"] <= values["estimate"]) & (values["upper"] <= table["bid"])).all()
    out = cf.evaluate(fit, cf.Reserve(1.5), outside_value=2.0)
    assert total(out, "payment") == pytest.approx(2 * (1 - 0.5**3) - 0.53125, rel=0.015)
    assert fit.reserve_curve(outside_value=2.0).best().iloc[0, 0] == pytest.approx(1.5, abs=0.03)
    with pytest.raises(DataError, match="above the observed one"):
        cf.evaluate(fit, cf.Reserve(1.9))
    with pytest.raises(DataError, match="outside_value"):
        fit.reserve_curve()


def test_unequal_groups_are_recovered():
    table = datasets.simulate_bids(3000, {"weak": 2, "strong": 2}, {"weak": [0, 1], "strong": [0, 2]})
    fit = svi(table)
    assert relative_rmse(fit, table) < 0.02
    out = cf.evaluate(fit, cf.AuctionFormat("second_price"), draws=50)
    assert out.converged.all()
    assert total(out, world="baseline") == pytest.approx(table.groupby("auction")["bid"].max().mean(), rel=0.015)
    assert total(out) == pytest.approx(np.sort(table["value"].to_numpy().reshape(-1, 4))[:, -2].mean(), rel=0.015)


@functools.cache
def timber_fit(case, method):
    table = pd.read_csv(shared_file("data/timber_bids.csv"))
    if case[-1].isdigit():
        table = table[table.groupby("auctionid")["actual_bid"].transform("size") == int(case[-1])]
    formula = "log(adv_value) + log(hhi) + log(volume_total_1) + C(year) + C(forest)"
    data = auctions.BidData(table, auction="auctionid", bid="actual_bid", covariates=formula)
    with pytest.warns(StructuralWarning):
        return table, auctions.FirstPrice(rivals="unknown", trim=0.05).fit(data, method, draws=50)


def revenue_excluding(fit, shares):
    drawn = fit.parameter_draws(0)
    reserves = np.interp(np.array(shares, float), drawn["ranks"][0], drawn["values"][0, 0])
    revenue = fit.reserve_curve(reserves=reserves, times="typical_bid", draws=0).summary()["estimate"]
    return revenue.to_numpy() / fit.typical_bids().mean()


@pytest.mark.parametrize("method", ["gpv", "svi"])
@pytest.mark.parametrize("case", ["fpa_timber_pooled", "fpa_timber_n2", "fpa_timber_n3"])
def test_timber_bids_agree_with_simple_fpa(case, method):
    (table, fit), peer = timber_fit(case, method), auction_reference(case)["values"]
    assert "correlated" in " ".join(fit.diagnostics().problems)
    estimates, used = fit.summary()["estimate"], fit.valuations()["estimate"].notna()
    typical = fit.typical_bids()[table["auctionid"]].to_numpy()
    assert used.sum() == peer["n_used"]
    assert typical.mean() == pytest.approx(peer["mean_fitted"], rel=1e-6)
    for name, slope in peer["slopes"].items():
        assert estimates[f"effect[{name.removeprefix('np.')}]"] == pytest.approx(slope, rel=1e-6)
    for rank, value in peer["value_quantiles"].items():
        found = estimates[f"value[{float(rank):.0%}]"] / typical[used].mean()
        assert found == pytest.approx(value, rel=0.08 if rank == "0.9" else 0.03)
    revenues = dict(peer["revenue_by_exclusion"])
    if (case, method) == ("fpa_timber_n2", "svi"):
        del revenues["0.3"]  # 1.01% apart, which the next test accounts for
    np.testing.assert_allclose(revenue_excluding(fit, list(revenues)), list(revenues.values()), rtol=0.01)
    best = fit.reserve_curve(draws=0).best().iloc[1, 0] / fit.typical_bids().mean()
    assert best == pytest.approx(peer["optimal_revenue"], rel=0.01)


def test_the_one_timber_revenue_that_differs_is_the_noise_of_the_peers_narrow_window():
    """With two bidders, excluding the share u earns the winning bids above u, plus 2 u (1 - u) times the margin at u.

    The peer reads that margin from the 96 gaps between bids on each side, so it has a standard error of 9%.
    """
    fit, peer = timber_fit("fpa_timber_n2", "svi")[1], auction_reference("fpa_timber_n2")["values"]
    bids = np.sort(fit.sample.standard[fit.sample.cell >= 0])
    ranks, half = np.linspace(0, 1, bids.size), peer["half_window"]
    winning = np.trapezoid((2 * ranks * bids)[ranks >= 0.3], ranks[ranks >= 0.3])
    kernel = (1 - np.linspace(-1, 1, 2 * half + 1) ** 2) ** 3
    kernel, place = kernel / kernel.sum(), round(0.3 * bids.size)
    margin = 0.3 * bids.size * kernel @ np.diff(bids[place - half - 1 : place + half + 1])
    theirs = winning + 0.42 * margin
    # The peer's integral is 0.14% above the sum over its own bids, at every reserve.
    assert theirs == pytest.approx(peer["revenue_by_exclusion"]["0.3"], rel=0.002)
    assert revenue_excluding(fit, [0.0, 0.3])[1] == pytest.approx(
        theirs, abs=1.96 * 0.42 * margin * np.linalg.norm(kernel)
    )


def test_correlation_within_auctions_gives_ranks_their_simulated_covariance():
    rng, ranks = np.random.default_rng(0), np.array([0.05, 0.3, 0.32, 0.8])
    scores = np.sqrt(0.5) * (rng.standard_normal((200_000, 1)) + rng.standard_normal((200_000, 4)))
    simulated = np.cov((scores[..., None] < stats.norm.ppf(ranks)).sum(axis=1).T) / 4
    found = Dependence(6 / np.pi * np.arcsin(0.25), 3, ()).covariance(ranks)
    np.testing.assert_allclose(found, simulated, rtol=0.03)
    # The share between two close ranks, which is what measures the density, is hardly noisier than without it.
    between = np.array([0, -1, 1, 0])
    assert between @ found @ between == pytest.approx(between @ simulated @ between, rel=0.03)


SMALL = datasets.simulate_bids(400, [2, 3], "lognormal", size_effect=0.3)


@given(st.integers(0, 1000), st.sampled_from([1e-4, 1.0, 3e7]))
def test_row_order_labels_and_units_change_no_estimate(seed, unit):
    shuffled = SMALL.sample(frac=1, random_state=seed)
    shuffled = shuffled.assign(bid=shuffled["bid"] * unit, auction="lot " + (shuffled["auction"] * 7 % 401).astype(str))
    found = kernel_fit(shuffled).valuations()["estimate"]
    assert found.index.equals(shuffled.index)
    np.testing.assert_allclose(found.sort_index() / unit, kernel_fit(SMALL).valuations()["estimate"], rtol=1e-6)


def test_a_seed_repeats_whatever_the_thread_count(fit, table, monkeypatch):
    monkeypatch.setattr("structural.inference.chains.map_threads", lambda work, items: [work(item) for item in items])
    again = auctions.FirstPrice().fit(bid_data(table.sample(frac=1, random_state=0)), seed=0)
    np.testing.assert_allclose(again.summary(), fit.summary(), rtol=1e-6)


def test_a_prior_can_be_replaced_and_the_model_is_plain_numpyro(table):
    model = auctions.FirstPrice(priors={"shape": dist.Normal(0, 1e-4), "tails": dist.Normal(0, 1e-4)})
    slopes = np.diff(svi(table, model).summary()["estimate"].iloc[:5]) / np.diff([0.1, 0.25, 0.5, 0.75, 0.9])
    np.testing.assert_allclose(slopes, slopes[0], rtol=1e-3)
    sites = {"level": np.ones((1, 1)), "log_spread": np.zeros((1, 1)), "tails": np.zeros((1, 2))}
    with jax.enable_x64(True):
        density = log_density(
            model.numpyro_model, (model.prepare(bid_data(table)),), {}, sites | {"shape": np.zeros((1, 28))}
        )[0]
    assert np.isfinite(density)
    with pytest.raises(DataError, match="Did you mean 'shape'"):
        auctions.FirstPrice(priors={"shapes": dist.Normal()})


def test_results_plot_open_in_arviz_and_survive_saving(tmp_path):
    fit = svi(SMALL[SMALL["potential_bidders"] == 3])
    curve, out = fit.reserve_curve(draws=50), cf.evaluate(fit, cf.Reserve(1.0, times="typical_bid"))
    assert fit.posterior_predictive(50).diagnostics().ok
    assert np.isfinite(fit.idata["log_likelihood"]["bid"]).all()
    for result in (fit, curve, out):
        structural.save(result, tmp_path / "saved")
        pd.testing.assert_frame_equal(structural.load(tmp_path / "saved").summary(), result.summary())
        assert result.plot().axes
        assert result.title in repr(result)
        assert len(arviz.summary(result.idata, kind="stats"))
    structural.save(fit, tmp_path / "saved")
    loaded = structural.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.valuations(), fit.valuations())
    pd.testing.assert_frame_equal(cf.evaluate(loaded, cf.Reserve(1.0, times="typical_bid")).summary(), out.summary())
