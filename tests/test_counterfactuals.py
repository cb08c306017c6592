"""Counterfactuals against closed forms, identities and brute force."""

from dataclasses import dataclass

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import FIRMS, LOGIT_TRUTH, compilations, long_data, problems_allowed
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import lambertw

import structural
from structural import ConvergenceError, DataError, StructuralWarning, choice, datasets
from structural import counterfactual as cf

SUPPLY = cf.Bertrand(FIRMS)
SEPARATE = cf.Bertrand({item: item.upper() for item in "abcd"})


def at_point(fit, *scenarios, **options):
    return cf.evaluate(fit, *scenarios, draws=0, **options)


def price_sensitivity(fit):
    return -fit.summary().loc["price", "estimate"]


@pytest.fixture(scope="module")
def nested_fit():
    model = choice.NestedLogit("price + quality", {"x": ["a", "b"], "y": ["c", "d"]})
    table = datasets.simulate_choices(model, LOGIT_TRUTH | {"price": -2, "lambda[x]": 0.3, "lambda[y]": 0.7})
    return model.fit(long_data(table), "mle")


@pytest.fixture(scope="module")
def interacted_fit():
    model = choice.Logit("price + price:income + quality | income")
    truth = {"price": -2, "price:income": 0.2, "quality": 0.7}
    truth |= {f"{term}[{item}]": value for term, value in (("intercept", 2.5), ("income", 0.1)) for item in "abcd"}
    return model.fit(long_data(datasets.simulate_choices(model, truth, outside="none"), outside="none"), "mle")


@pytest.fixture(params=["nested_fit", "mixed_fit", "interacted_fit"])
def any_fit(request):
    fit = request.getfixturevalue(request.param)
    return fit, {} if fit.data.outside else {"outside_share": 0.5}


@given(owners=st.lists(st.sampled_from("ABC"), min_size=4, max_size=4), outside=st.floats(0.3, 0.95))
def test_logit_markups_have_their_closed_form(yogurt_logit, owners, outside):
    firms = pd.Series(dict(zip(FIRMS, owners, strict=True)))
    merger = [cf.Merger(*sorted(set(owners))[:2])] if len(set(owners)) > 1 else []
    with problems_allowed():
        outcome = at_point(yogurt_logit, *merger, supply=cf.Bertrand(firms), outside_share=outside)
    summary, costs = outcome.summary(), outcome.costs()["estimate"]
    merged = firms.replace(dict([sorted(set(owners))[1::-1]])) if merger else firms
    assert summary.loc["share", "baseline"].sum() == pytest.approx(1 - outside)
    for world, owner in (("baseline", firms), ("counterfactual", merged)):
        firm_share = summary.loc["share", world].groupby(owner).transform("sum")
        markups = summary.loc["price", world] - costs
        np.testing.assert_allclose(markups, 1 / (price_sensitivity(yogurt_logit) * (1 - firm_share)), rtol=1e-8)


@pytest.mark.parametrize(("outside", "rise"), [(0, 0.27), (0.5, 0.07), (0.9, 0.01)])
def test_the_outside_share_decides_the_yogurt_merger(yogurt_logit, outside, rise):
    outcome = at_point(yogurt_logit, cf.Merger("A", "B"), supply=SUPPLY, outside_share=outside)
    assert outcome.summary(relative=True).loc[("price", "dannon"), "change"] == pytest.approx(rise, abs=0.005)


def test_a_scenario_that_changes_nothing_changes_nothing(any_fit):
    fit, outside = any_fit
    nothing = [cf.PriceChange(relative={"a": 0.0}), cf.Tax(rate=0.0), cf.FeatureChange("quality", by=0.0)]
    observed = fit.data.to_long().groupby("item")["price"].mean()
    for supply in (None, SEPARATE):
        with problems_allowed():
            outcome = cf.evaluate(fit, *nothing, supply=supply, draws=20, **outside)
        summary = outcome.summary()
        np.testing.assert_allclose(summary[["change", "change_lower", "change_upper"]], 0, atol=1e-9)
        np.testing.assert_allclose(summary.loc["price", "counterfactual"], observed[list("abcd")], rtol=1e-12)
        assert outcome.converged.all()
        assert outcome.converged.shape == (20, 1)


def test_surplus_falls_by_quantity_times_a_small_price_rise(any_fit):
    fit, outside = any_fit
    summary = at_point(fit, cf.PriceChange(by={"b": 1e-6}), **outside).summary()
    lost = -summary.loc[("consumer_surplus", "all"), "change"]
    assert lost / 1e-6 == pytest.approx(summary.loc[("share", "b"), "baseline"], rel=1e-5)


def test_no_firm_gains_by_deviating_from_the_merged_equilibrium(any_fit):
    fit, outside = any_fit
    outcome = at_point(fit, cf.Merger("A", "B", cost_change=-0.03), supply=SEPARATE, **outside)
    prices, costs = outcome.summary().loc["price", "counterfactual"], outcome.costs()["estimate"] * [0.97, 0.97, 1, 1]
    market = fit.one_price_market(fit.market())[0]
    for owned in (["a", "b"], ["c"]):

        def loss(own, owned=owned):
            tried = cf.PriceChange(to=prices.to_dict() | dict(zip(owned, own, strict=True)))
            shares = at_point(fit, tried, at=market, **outside).summary().loc["share", "counterfactual"]
            return -(own - costs[owned]) @ shares[owned]

        best = minimize(loss, prices[owned].to_numpy() * 1.1, tol=1e-8)
        np.testing.assert_allclose(best.x, prices[owned], rtol=1e-5)


def test_an_assumed_outside_good_keeps_the_fitted_shares_among_buyers(mixed_fit):
    shares = at_point(mixed_fit, outside_share=0.6).summary().loc["share", "baseline"]
    np.testing.assert_allclose(shares, 0.4 * mixed_fit.predict().mean(), atol=1e-4)


def test_price_terms_are_recomputed_and_scenarios_compose(interacted_fit):
    table = interacted_fit.data.to_long()
    scenarios = cf.PriceChange(relative={"a": 0.2}), cf.PriceChange(by={"a": 0.1}), cf.Remove("c")
    summary = at_point(interacted_fit, *scenarios, cf.FeatureChange("quality", to={"d": 1.0})).summary()
    table.loc[table["item"] == "a", "price"] = table["price"] * 1.2 + 0.1
    table.loc[table["item"] == "d", "quality"] = 1.0
    expected = interacted_fit.predict(long_data(table[table["item"] != "c"], chosen=None, outside="none")).mean()
    np.testing.assert_allclose(summary.loc["share", "counterfactual"], expected, atol=1e-12)
    assert np.isnan(summary.loc[("price", "c"), "counterfactual"])


def test_removing_an_item_costs_what_an_endless_price_rise_does(nested_fit):
    for items in (["a"], ["a", "b"]):
        removed = at_point(nested_fit, cf.Remove(*items)).summary()
        priced_out = at_point(nested_fit, cf.PriceChange(by=dict.fromkeys(items, 500.0))).summary()
        rows = ["share", "consumer_surplus"]
        assert np.isfinite(removed.loc[rows, "change"]).all()
        np.testing.assert_allclose(removed.loc[rows, "change"], priced_out.loc[rows, "change"], atol=1e-10)


def test_an_item_replaced_by_its_copy_changes_nothing(any_fit):
    fit, outside = any_fit
    summary = at_point(fit, cf.Remove("b"), cf.Introduce("new", like="b"), supply=SEPARATE, **outside).summary()
    for quantity in ("price", "share", "profit"):
        assert summary.loc[(quantity, "new"), "counterfactual"] == pytest.approx(
            summary.loc[(quantity, "b"), "baseline"]
        )
    assert summary.loc[("welfare", "all"), "change"] == pytest.approx(0, abs=1e-9)


def test_an_entrant_lowers_prices_and_a_stated_price_is_held(yogurt_logit):
    entrant = cf.Introduce("store", like="dannon", firm="E", cost=3.0, price=6.0, features={"feat": 1})
    summary = at_point(yogurt_logit, entrant, supply=SUPPLY, outside_share=0.5).summary()
    assert summary.loc[("price", "store"), "counterfactual"] == 6
    assert summary.loc[("profit", "store"), "change"] == pytest.approx(3 * summary.loc[("share", "store"), "change"])
    assert (summary.loc["price", "change"].drop("store") < 0).all()


def test_rivals_respond_to_a_pinned_price(yogurt_logit):
    summary = at_point(
        yogurt_logit, cf.PriceChange(relative={"dannon": 0.1}), supply=SUPPLY, outside_share=0.5
    ).summary(relative=True)
    assert summary.loc[("price", "dannon"), "change"] == pytest.approx(0.1)
    assert (summary.loc["price", "change"].drop("dannon") > 0).all()


def test_taxes_act_as_costs_and_their_revenue_counts_as_welfare(yogurt_logit):
    def summary(*scenarios):
        return at_point(yogurt_logit, *scenarios, supply=SUPPLY, outside_share=0.5).summary()

    for tax, cost in ((cf.Tax(per_unit=0.7), cf.CostChange(by=0.7)), (cf.Tax(rate=0.2), cf.CostChange(relative=0.2))):
        np.testing.assert_allclose(summary(tax).loc["price"], summary(cost).loc["price"], rtol=1e-8)
    taxed = summary(cf.Tax(per_unit=0.7))["change"]
    assert taxed["tax_revenue", "all"] == pytest.approx(0.7 * (0.5 + taxed["share"].sum()))
    assert taxed["welfare", "all"] == pytest.approx(taxed[["profit", "consumer_surplus", "tax_revenue"]].sum())


def test_given_costs_and_margins_set_the_baseline(yogurt_logit):
    recovered = at_point(yogurt_logit, supply=SUPPLY, outside_share=0.5)
    prices, costs = recovered.summary().loc["price", "baseline"], recovered.costs()["estimate"]
    same = cf.Bertrand(
        FIRMS, costs={"dannon": costs["dannon"]}, margins={"hiland": 1 - costs["hiland"] / prices["hiland"]}
    )
    pd.testing.assert_frame_equal(
        at_point(yogurt_logit, supply=same, outside_share=0.5).summary(), recovered.summary(), atol=1e-9
    )
    cheaper = (
        at_point(yogurt_logit, supply=cf.Bertrand(FIRMS, costs=costs - 1), outside_share=0.5).summary().loc["price"]
    )
    assert (cheaper["baseline"] < prices - 0.5).all()
    np.testing.assert_allclose(cheaper["change"], 0, atol=1e-9)


def test_size_scales_money_and_at_moves_the_baseline(yogurt_logit):
    options = {"supply": SUPPLY, "outside_share": 0.5, "at": {"dannon": 9.0}}
    each, total = (at_point(yogurt_logit, cf.Merger("A", "B"), size=size, **options).summary() for size in (None, 1000))
    assert each.loc[("price", "dannon"), "baseline"] == 9
    money = ["profit", "consumer_surplus", "welfare"]
    np.testing.assert_allclose(total.loc[money, "change"], 1000 * each.loc[money, "change"])
    np.testing.assert_allclose(total.loc["share", "change"], each.loc["share", "change"])


def test_a_categorical_feature_can_be_set(table):
    table["size"] = np.random.default_rng(0).choice(["small", "medium", "large"], len(table))
    fit = choice.Logit("price + size").fit(long_data(table), "mle")
    shares = at_point(fit, cf.FeatureChange("size", to={"a": "small"})).summary().loc["share", "counterfactual"]
    np.testing.assert_allclose(
        shares, fit.predict(long_data(table.assign(size=table["size"].mask(table["item"] == "a", "small")))).mean()
    )
    with pytest.raises(DataError, match="category 'huge'"):
        at_point(fit, cf.FeatureChange("size", to={"a": "huge"}))


def test_surplus_with_a_curved_price_term_is_the_area_beside_demand(table):
    fit = choice.Logit("log(price) + quality").fit(long_data(table), "mle")
    surplus = at_point(fit, cf.PriceChange(by={"a": 0.5})).summary().loc[("consumer_surplus", "all")]
    steps = [
        at_point(fit, cf.PriceChange(by={"a": by})).summary().loc[("share", "a"), "counterfactual"]
        for by in np.linspace(0, 0.5, 21)
    ]
    assert surplus["change"] == pytest.approx(-np.trapezoid(steps, dx=0.025), rel=1e-3)
    assert np.isnan(surplus["baseline"])
    with pytest.warns(StructuralWarning, match="Surplus is not reported"):
        assert at_point(fit, cf.Remove("a")).summary().loc["consumer_surplus"].isna().all(axis=None)


def test_consumers_who_like_high_prices_are_reported_not_averaged():
    model = choice.MixedLogit("price + quality | 0", {"price": "normal"})
    fit = model.fit(long_data(datasets.simulate_choices(model, {"price": -1, "sd[price]": 1, "quality": 1})), "mle")
    with pytest.warns(StructuralWarning, match=r"like higher prices \(typically 1\d.*-lognormal"):
        summary = cf.evaluate(fit, cf.PriceChange(relative={"a": 0.1}), draws=20).summary()
    assert summary.loc["consumer_surplus"].isna().all(axis=None)
    assert np.isfinite(summary.loc["share"]).all(axis=None)
    with pytest.raises(ConvergenceError, match=r"profit has no maximum.*-lognormal"):
        cf.evaluate(fit, cf.Merger("A", "B"), supply=SEPARATE, outside_share=0.5, draws=20)


def test_negative_costs_and_unsolved_draws_are_reported(table):
    fit = choice.Logit("price + quality").fit(long_data(table.assign(price=table["price"] - 1.5)), "mle")
    with pytest.warns(StructuralWarning, match="Recovered marginal costs are negative"):
        cf.evaluate(fit, supply=SEPARATE, outside_share=0.5)
    diluted = table["price"] + 12 * np.random.default_rng(1).random(len(table))
    vague = choice.Logit("price + quality").fit(long_data(table.assign(price=diluted).query("user < 45")), "mle")
    wrong_sign = vague.parameter_draws(1000).vector[:, 0] >= 0
    with problems_allowed():
        outcome = cf.evaluate(vague, cf.Merger("A", "B"), supply=SEPARATE, outside_share=0.5)
    assert 0 < wrong_sign.sum() < 500
    assert np.array_equal(~outcome.converged[:, 0], wrong_sign)
    assert f"{wrong_sign.sum()} of 1,000 draws have no solution" in outcome.diagnostics().problems[0]
    assert np.isnan(outcome.idata.posterior["price"].to_numpy()[0, wrong_sign]).all()


REFUSALS = [
    ([cf.Merger("A", "B")], {"outside_share": 0.5}, "who owns what"),
    ([cf.CostChange(by=1)], {}, "who owns what"),
    ([], {"supply": cf.Bertrand(), "outside_share": 0.5}, "who owns what"),
    ([], {"supply": cf.Bertrand({"dannon": "A"}), "outside_share": 0.5}, "no owner for 'hiland', 'weight', 'yoplait'"),
    ([cf.Merger("A", "B")], {"supply": SUPPLY}, "needs an outside good"),
    ([cf.Merger("A", "Z")], {"supply": SUPPLY, "outside_share": 0.5}, "firm 'Z'"),
    ([cf.Merger(*"ABCD")], {"supply": SUPPLY, "outside_share": 0}, "without limit"),
    ([], {"supply": cf.Bertrand(FIRMS, margins={"dannon": 30}), "outside_share": 0.5}, "fractions of price"),
    ([], {"outside_share": 60}, "outside_share= is a fraction"),
    ([cf.PriceChange(relative={"danon": 0.1})], {}, "Did you mean 'dannon'"),
    ([cf.PriceChange(relative={"dannon": -10})], {}, "is a fraction"),
    ([cf.PriceChange(to={"dannon": float("nan")})], {}, "finite number"),
    ([cf.Remove(*FIRMS)], {}, "nothing to choose"),
    ([cf.Remove("dannon"), cf.PriceChange(by={"dannon": 1})], {}, "not on offer"),
    ([cf.FeatureChange("price", by=1)], {}, "use PriceChange"),
    ([cf.Introduce("dannon", like="hiland")], {}, "already exists"),
    ([SUPPLY], {}, "not a scenario"),
]


@pytest.mark.parametrize(("scenarios", "options", "message"), REFUSALS)
def test_questions_without_an_answer_are_refused_before_compiling(yogurt_logit, scenarios, options, message):
    with compilations() as seen, pytest.raises(DataError, match=message):
        cf.evaluate(yogurt_logit, *scenarios, **options)
    assert not seen


def test_another_scenario_reuses_the_program_and_opens_everywhere(yogurt_logit):
    cf.evaluate(yogurt_logit, cf.Merger("A", "B"), supply=SUPPLY, outside_share=0.6)
    with compilations() as seen:
        outcome = cf.evaluate(
            yogurt_logit, cf.Tax(rate=0.1), cf.Remove("hiland"), supply=SUPPLY, outside_share=0.7, draws=300
        )
    assert not seen
    assert list(outcome.summary().columns) == ["baseline", "counterfactual", "change", "change_lower", "change_upper"]
    assert outcome.idata.posterior["price"].shape == (1, 300, 1, 3, 4)
    assert len(az.summary(outcome.idata, var_names=["share"], kind="stats")) == 12
    assert len(outcome.plot().axes) == 4
    assert "Remove hiland" in repr(outcome)
    assert "<table" in outcome._repr_html_()


def test_the_optimal_logit_price_has_its_closed_form(yogurt_logit):
    best = cf.optimal_prices(yogurt_logit, ["dannon"], {"dannon": 4.0}, outside_share=0.6, draws=0)
    alpha, summary = price_sensitivity(yogurt_logit), best.summary()
    price, share = summary.loc[("price", "dannon"), "baseline"], summary.loc[("share", "dannon"), "baseline"]
    markup = (1 + lambertw(share / (1 - share) * np.exp(alpha * (price - 4) - 1)).real) / alpha
    assert best.prices["dannon"] == pytest.approx(4 + markup, rel=1e-6)
    assert best.plot().axes


def test_optimal_prices_maximise_expected_profit_within_bounds(yogurt_logit):
    costs = {"dannon": 4.0, "yoplait": 6.0}
    options = {"outside_share": 0.6, "draws": 200}
    best = cf.optimal_prices(yogurt_logit, list(costs), costs, **options).prices

    def expected_profit(prices):
        outcome = cf.evaluate(
            yogurt_logit, cf.PriceChange(to=prices.to_dict()), at=yogurt_logit.market().at_means(), **options
        )
        shares = (
            outcome.idata.posterior["share"]
            .sel(world="counterfactual", item=list(costs))
            .mean(["chain", "draw", "market"])
        )
        return (prices - pd.Series(costs)) @ shares.to_numpy()

    assert all(
        expected_profit(best + step) < expected_profit(best) for step in 0.002 * np.vstack([np.eye(2), -np.eye(2)])
    )
    alone, beside = (
        cf.optimal_prices(yogurt_logit, ["dannon"], costs, portfolio=own, **options) for own in ([], ["yoplait"])
    )
    assert beside.prices["dannon"] > alone.prices["dannon"] + 0.3
    with pytest.warns(StructuralWarning, match="at a bound"):
        assert (
            cf.optimal_prices(yogurt_logit, ["dannon"], costs, bounds={"dannon": (8, 9)}, **options).prices["dannon"]
            == 8
        )
    with pytest.raises(DataError, match="marginal cost of 'hiland'"):
        cf.optimal_prices(yogurt_logit, ["hiland"], costs, **options)
    with pytest.raises(DataError, match="needs an outside good"):
        cf.optimal_prices(yogurt_logit, ["dannon"], costs)


@dataclass
class Linear:
    cross: float

    def quantities(self, parameters, market):
        others = market.prices.sum(axis=1, keepdims=True) - market.prices
        return parameters["level"] - market.prices + self.cross * others


def test_a_users_own_demand_gets_the_textbook_merger():
    def model(sales):
        numpyro.sample("sales", dist.Normal(numpyro.sample("level", dist.Normal(0, 100)), 1), obs=sales)

    fit = structural.fit(model, 10 + jnp.linspace(-1, 1, 101), "mle")
    demand, market = Linear(0.5), cf.Market(["x", "y"], [8.0, 8.0])
    supply = cf.Bertrand({"x": 1, "y": 2}, costs={"x": 2, "y": 2})
    for cross in (0.5, 0.25):
        demand.cross = cross
        summary = at_point(fit, cf.Merger(1, 2), supply=supply, demand=demand, at=market).summary()
        before, after = 12 / (2 - cross), 5 / (1 - cross) + 1
        np.testing.assert_allclose(
            summary.loc[("price", "x"), ["baseline", "counterfactual"]], [before, after], rtol=1e-6
        )
        area = (after - before) * (20 - (1 - cross) * (before + after))
        assert summary.loc[("consumer_surplus", "all"), "change"] == pytest.approx(-area, rel=1e-5)


def test_the_area_of_a_very_large_price_rise_is_all_counted():
    class Exponential:
        def quantities(self, parameters, market):
            return jnp.exp(parameters["level"] - market.prices)

    def model(sales):
        numpyro.sample("sales", dist.Normal(numpyro.sample("level", dist.Normal(0, 100)), 1), obs=sales)

    fit, market = structural.fit(model, 1 + jnp.linspace(-1, 1, 101), "mle"), cf.Market(["x"], [1.0])
    summary = at_point(fit, cf.PriceChange(to={"x": 1000}), demand=Exponential(), at=market).summary()
    assert summary.loc[("consumer_surplus", "all"), "change"] == pytest.approx(-1, rel=1e-3)


def test_one_market_does_not_depend_on_how_a_dummy_is_written(yogurt):
    fits = [choice.Logit(f"price + {term}").fit(yogurt, "mle") for term in ("feat", "I(feat > 0)")]
    rises = [at_point(fit, cf.Merger("A", "B"), supply=SUPPLY, outside_share=0.5).summary()["change"] for fit in fits]
    assert rises[1]["price", "dannon"] == pytest.approx(rises[0]["price", "dannon"], rel=0.02)


def test_features_are_not_averaged_when_that_would_distort_the_shares():
    model = choice.Logit("price + quality")
    truth = {"price": -1, "quality": 4, "intercept[a]": 0, "intercept[b]": -2}
    table = datasets.simulate_choices(model, truth, items="ab", users=300, outside="none")
    fit = model.fit(long_data(table, outside="none"), "mle")
    outcome = cf.optimal_prices(fit, ["b"], {"b": 0.5}, draws=0)
    np.testing.assert_allclose(outcome.summary().loc["share", "baseline"], fit.predict().mean(), atol=0.015)
    assert any("keeps its own item features" in assumption for assumption in outcome.assumptions)


def test_prices_too_spread_out_for_one_market_are_pointed_out():
    model = choice.Logit("price")
    table = datasets.simulate_choices(model, {"price": -8, "intercept[a]": 12}, items="a", outside="none")
    outcome = at_point(model.fit(long_data(table, outside="none"), "mle"), supply=cf.Bertrand({"a": "A"}))
    assert any("one price per item is a real change" in assumption for assumption in outcome.assumptions)


def test_new_data_cannot_lose_the_outside_good(interacted_fit):
    products = long_data(interacted_fit.data.to_long().query("item != 'none'"), chosen=None)
    for call in (interacted_fit.predict, lambda data: cf.evaluate(interacted_fit, at=data)):
        with pytest.raises(DataError, match="Pass outside='none'"):
            call(products)


def test_prices_may_be_a_series_but_not_negative(yogurt_logit):
    summary = at_point(yogurt_logit, cf.PriceChange(to=pd.Series({"dannon": 9.0}))).summary()
    assert summary.loc[("price", "dannon"), "counterfactual"] == pytest.approx(9)
    with pytest.raises(DataError, match="'dannon' negative"):
        at_point(yogurt_logit, cf.PriceChange(by={"dannon": -20}))


def test_a_market_cut_into_blocks_gives_the_same_totals(nested_fit, monkeypatch):
    def answers():
        scenarios = cf.Tax(rate=0.1), cf.Remove("c")
        return cf.evaluate(nested_fit, *scenarios, outside_share=0.3, draws=5).summary(), nested_fit.elasticities()

    whole = answers()
    monkeypatch.setattr("structural.choice.demand.ChoiceDemand.types_per_block", lambda *_: 700)
    for blocked, expected in zip(answers(), whole, strict=True):
        pd.testing.assert_frame_equal(blocked, expected, rtol=1e-10)
