"""One fit to a simulated panel, against its truth, and everything that is asked of a fit."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed
from shopping_helpers import true_coupon_gains, true_own_elasticities, true_sales

import structural
from structural import DataError, StructuralWarning, datasets, shopping
from structural import counterfactual as cf
from structural.counterfactual.coupon_sources import Offer
from structural.counterfactual.coupons import source_of
from structural.counterfactual.replay import replay
from structural.numerics import threads

MODEL = shopping.NestedFactorization(4, 1, category_factors=2, controls=["mailer"], demographics=["income"])
COUPON = {"item": 0, "fraction_off": 0.3, "cost": 0.5, "cross_check": False, "draws": 100}


@pytest.fixture(scope="module")
def world():
    data, truth = datasets.simulate_shopping(400, 3, 4, 40, trips=150, out_of_stock=0.05, truth=True)
    return *data.split(0.3), truth


@pytest.fixture(scope="module")
def fit(world):
    return MODEL.fit(world[0], seed=0)


def test_elasticities_nesting_and_the_control_are_recovered(fit, world):
    own, true = fit.own_elasticities().summary(), true_own_elasticities(world[0], world[2])
    assert (np.abs(own["estimate"] - true) < 3 * own["std_error"]).all()
    # Intervals that said nothing would pass the line above.
    assert (own["std_error"] < 0.12 * np.abs(true)).all()
    rows = fit.summary().filter(regex="lambda|mailer", axis=0)
    assert (np.abs(rows["estimate"] - [world[2].mailer, *world[2].nesting]) < 3 * rows["std_error"]).all()
    assert rows["std_error"].max() < 0.1


def test_elasticities_have_the_right_signs_and_users_differ_as_they_should(fit, world):
    matrix, same = fit.elasticities().to_numpy(), np.kron(np.eye(3), np.ones((4, 4)))
    np.testing.assert_array_equal(np.sign(matrix), same - 2 * np.eye(12))
    by_user = fit.user_elasticities("c0")
    assert (by_user.stack().dropna() < 0).all()
    assert by_user[0].corr(pd.Series(-world[2].sensitivity[0]), method="spearman") > 0.5


def test_the_spread_of_sensitivity_is_recovered_with_its_uncertainty(fit, world):
    tastes = fit.aisle(fit.sampler(100, 0), fit.inputs(None), 0).tastes(np.arange(400))
    spread, true = np.log(tastes.sensitivity).std(axis=2).mean(axis=1), np.log(world[2].sensitivity[0]).std()
    assert abs(spread.mean() - true) < 2.5 * spread.std() < 0.25 * true


def test_a_seed_repeats_in_any_row_order_and_currency_on_any_number_of_threads(fit, world, monkeypatch):
    monkeypatch.setattr(threads, "_pool", lambda _: threads.ThreadPoolExecutor(1))
    data = world[0]
    prices = data.prices.assign(price=128 * data.prices["price"])
    shuffled = shopping.ShoppingData(
        *(table.iloc[::-1] for table in (data.trips, data.purchases, prices, data.items, data.users))
    )
    assert MODEL.fit(shuffled, seed=0).summary().equals(fit.summary())


def test_the_score_is_that_of_the_predictions_and_beats_habit(fit, world):
    train, test, _ = world
    chances = fit.predict(test, given_purchase=True).stack()
    direct = np.log(chances.loc[list(test.purchases.itertuples(index=False, name=None))]).mean()
    score = fit.score(test)
    assert score["item"] == pytest.approx(direct, abs=1e-3)
    assert (score > shopping.PastShares().fit(train).score(test)).all()


def test_new_users_and_periods_are_predicted_from_the_population(fit, world):
    test = world[1]
    trips, prices = (table.assign(period=table["period"] + 100) for table in (test.trips, test.prices))
    strangers = shopping.ShoppingData(
        trips.assign(user=trips["user"] + 1000),
        test.purchases,
        prices,
        test.items,
        test.users.assign(user=test.users["user"] + 1000),
    )
    np.testing.assert_allclose(fit.predict(strangers).mean(), fit.predict(test).mean(), rtol=0.2)
    with pytest.warns(StructuralWarning, match="new user"):
        assert np.log(1 / 4) < fit.score(strangers)["item"] < fit.score(test)["item"]


def test_a_price_change_agrees_with_the_elasticities_and_the_truth(fit, world):
    outcome = cf.evaluate(fit, cf.PriceChange(relative={1: 0.001}), draws=32)
    summary, draws = outcome.summary(), outcome.quantities["share"].by_draw
    shares = summary.loc["share"].sort_index()
    np.testing.assert_allclose(1000 * (draws[:, 2] / draws[:, 0]).mean(axis=0), fit.elasticities()[1], rtol=0.03)
    revenue = summary.loc[("revenue", 1), "baseline"]
    assert summary.loc[("consumer_surplus", "all"), "change"] == pytest.approx(-0.001 * revenue, rel=0.01)
    np.testing.assert_allclose(
        shares["baseline"][:4], true_sales(world[0], world[2], 0)[0].sum(axis=1) / len(world[0].trips), rtol=0.1
    )


def test_removal_diverts_as_the_truth_does(fit, world):
    summary = cf.evaluate(fit, cf.Remove(0), draws=32).summary()
    before, after = (
        true_sales(world[0], world[2], 0, scale)[0].sum(axis=1) for scale in (1, np.array([[np.nan, 1, 1, 1]]).T)
    )
    change = summary.loc["share", "change"].to_numpy()
    assert change[1:4].sum() / -change[0] == pytest.approx((after - before)[1:].sum() / before[0], abs=0.08)
    assert summary.loc[("consumer_surplus", "all"), "change_upper"] < 0


def test_a_removal_costs_what_an_endless_price_rise_does(fit, world):
    def loss(*scenarios):
        return -cf.evaluate(fit, *scenarios, draws=32).summary().loc[("consumer_surplus", "all"), "change"]

    rises = [loss(cf.PriceChange(relative={0: rise})) for rise in (1, 9, 999)]
    assert rises[0] < rises[1] < rises[2] == pytest.approx(loss(cf.Remove(0)), rel=2e-3)
    factors = np.linspace(1, 2, 9)
    spending = [
        (true_sales(world[0], world[2], 0, np.array([[factor, 1, 1, 1]]).T)[0] * true_sales(world[0], world[2], 0)[1])[
            0
        ].sum()
        for factor in factors
    ]
    assert rises[0] == pytest.approx(np.trapezoid(spending, factors) / len(world[0].trips), rel=0.12)


def test_a_copy_that_replaces_an_item_changes_nothing_and_firms_respond_to_one_that_joins_it(fit):
    swap = cf.evaluate(fit, cf.Remove(0), cf.Introduce("copy", like=0), draws=0).summary()
    assert swap.loc[("share", "copy"), "counterfactual"] == pytest.approx(swap.loc[("share", 0), "baseline"])
    assert swap.loc[("consumer_surplus", "all"), "change"] == pytest.approx(0, abs=1e-9)
    supply = cf.Bertrand(firms=dict(enumerate("ABCD")))
    entry = cf.evaluate(fit, cf.Introduce("copy", like=0, firm="E"), supply=supply, draws=0).summary()
    prices = entry.loc["price", "counterfactual"]
    assert prices["copy"] == pytest.approx(prices[0]) and prices[0] < entry.loc[("price", 0), "baseline"]
    assert entry.loc[("consumer_surplus", "all"), "change"] > 0 > entry.loc[("profit", 0), "change"]


def test_the_optimal_price_is_a_maximum_of_profit(fit):
    best = cf.optimal_prices(fit, [0], {0: 1.5, 9: 1.0}, draws=16)
    assert 1.5 < best.prices[0] < 2 * fit.design.reference_prices[0]
    assert best.grid[0, best.curves[:, 0].mean(axis=0).argmax()] == pytest.approx(
        best.prices[0], abs=np.diff(best.grid[0])[0]
    )


def test_the_reported_coupon_gain_is_the_true_gain_of_the_list(fit, world):
    plan = cf.target_coupons(fit, fraction_targeted=0.3, **COUPON)
    true, gains = true_coupon_gains(world[0], world[2], 0, 0.3, 0.5), plan.summary().loc["model"]
    own = gains.xs("own_profit", level="quantity")
    assert len(plan.recipients) == 120
    for policy, gain in {"individual": true[plan.recipients].sum(), "uniform": 0.3 * true.sum(), "none": 0}.items():
        assert abs(own.loc[policy, "estimate"] - gain) <= 2.5 * own.loc[policy, "std_error"]
    assert true[plan.recipients].sum() > true @ plan.users["demographic"].sort_index() > 0.3 * true.sum()
    assert gains.loc[("individual", "rival_profit"), "upper"] < 0


def test_a_budget_is_kept_and_a_retailer_chooses_for_the_category(fit):
    own, category = (cf.target_coupons(fit, budget=400, profit=profit, **COUPON) for profit in ("own", "category"))
    assert 300 < own.users.loc[own.recipients, "redeemed"].sum() <= 400.001
    assert own.users.loc[own.recipients, "gain"].is_monotonic_decreasing
    assert (category.users.loc[category.recipients, "gain"] > 0).all()
    net = [plan.summary().loc[("model", "individual", "category_profit"), "estimate"] for plan in (own, category)]
    assert net[1] > net[0]


def test_a_list_is_scored_again_on_held_out_trips(fit, world, tmp_path):
    plan = cf.target_coupons(fit, fraction_targeted=0.3, held_out=world[1], **COUPON | {"cross_check": True})
    gains = plan.summary().xs("own_profit", level="quantity")["estimate"].unstack()
    assert set(gains.index) == {"model", "held_out", "replay"}
    assert (gains["individual"] > gains["uniform"]).drop("replay").all()
    # On so few trips the replay cannot rank the lists, and its interval must say so.
    replayed = plan.summary().loc[("replay", "individual", "own_profit")]
    true = true_coupon_gains(world[0], world[2], 0, 0.3, 0.5)[plan.recipients].sum()
    assert abs(replayed["estimate"] - true) < 2.5 * replayed["std_error"]
    # Both count only the trips on which the item was on offer.
    assert plan.baselines["replay"].mean() == pytest.approx(plan.baselines["model"].mean(), rel=0.1)
    assert gains.loc["held_out", "individual"] < gains.loc["model", "individual"]
    structural.save(plan, tmp_path / "plan.structural")
    assert repr(structural.load(tmp_path / "plan.structural")) == repr(plan)
    assert plan.plot().axes and plan.idata.posterior["replay"].sizes["policy"] == 4


def test_the_replay_leaves_out_what_the_advertising_of_deals_did(fit):
    data, truth = datasets.simulate_shopping(400, 1, 4, 400, trips=400, truth=True)
    offer, true = Offer(0, 0.3, np.full(4, 0.5)), true_coupon_gains(data, truth, 0, 0.3, 0.5)
    history, best = source_of(fit, 0, None, False).history(data, offer), true > np.quantile(true, 0.7)
    gains, naive = (
        replay(seen, offer, best[None] * 1.0, history.trips.sum(), 200, 0).gains[:, 0, 0]
        for seen in (history, history._replace(controls=history.controls[:, :0]))
    )
    assert abs(gains.mean() - true[best].sum()) < 2.5 * gains.std() < 0.5 * true[best].sum()
    assert np.quantile(naive, 0.025) > true[best].sum()


def test_a_replay_on_few_trips_is_wide_or_says_why_there_is_none(fit, world):
    offer, source = Offer(0, 0.3, np.full(4, 0.5)), source_of(fit, 0, None, False)
    history = source.history(world[1], offer)
    lists = np.arange(400) < np.array([[0], [8], [400]])
    gains = replay(history, offer, lists * 1.0, 1.0, 100, 0).gains[..., 0]
    assert np.isfinite(gains).all() and not gains[:, 0].any()
    assert gains[:, 1].std() / 8 > 2 * gains[:, 2].std() / 400
    assert "periods" in replay(history._replace(cluster=history.cluster % 9), offer, lists, 1.0, 100, 0)
    assert "fewer than 3" in replay(history._replace(bought=0 * history.bought), offer, lists, 1.0, 100, 0)
    assert "promotions" in replay(history._replace(controls=np.log(history.price)[:, None]), offer, lists, 1.0, 100, 0)


def test_tuning_fits_linear_prices_and_poisson_controls(world):
    train, test, truth = world
    model = shopping.NestedFactorization(0, 0, category_factors=0, controls=["mailer"], residual=False, log_price=False)
    grid = {"affinity": [shopping.PoissonFactorization(1), shopping.PoissonFactorization(8)]}
    tuned = shopping.tune(dataclasses.replace(model, nested=False), train, test, grid, progress=False)
    assert "above that of" in tuned.headline()[0]
    assert tuned.best.model.affinity.factors == 8 and tuned.best.summary().loc["affinity", "lower"] > 0.5
    own, true = tuned.best.own_elasticities("c0")["estimate"], true_own_elasticities(train, truth)[:4]
    assert own.mean() == pytest.approx(true.mean(), rel=0.2)
    sales = [
        tuned.best.forecast(train, train.panel.prices * np.where(np.arange(12) == 0, factor, 1)).everywhere(0)[0]
        @ train.panel.occasion_trips
        for factor in (1, 1.01)
    ]
    assert np.log(sales[1] / sales[0]) / np.log(1.01) == pytest.approx(own[0], rel=0.02)


def test_the_standard_comparison_has_ten_distinct_models(fit, world, monkeypatch):
    """Each would take seconds to compile, so one fit stands in for the logits."""
    asked = []
    monkeypatch.setattr(shopping.NestedFactorization, "fit", lambda model, *_, **__: asked.append(model) or fit)
    some = world[1].select(world[1].trips["user"] < 40)
    table = shopping.compare(world[0], some, controls=["mailer"], demographics=["income"], progress=False)
    assert table.table().shape == (10, 6) and table.table().notna().all(axis=None) and table.plot().axes
    assert len({model.problem(world[0], fit.settings).structure for model in asked}) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": None}, "cost= is required"),
        ({"cost": 150}, "Check its units"),
        ({"cost": {0: 0.5, 1: 150}}, "over twice its mean price"),
        ({"cost": {0: 0.5, 77: 0.5}}, "which the fit does not have"),
        ({"fraction_off": 30}, "between 0 and 1"),
        ({"budget": 10}, "either fraction_targeted= or budget="),
        ({"item": 77}, "does not exist"),
    ],
)
def test_bad_coupons_are_refused(fit, options, message):
    with pytest.raises(DataError, match=message):
        cf.target_coupons(fit, **COUPON | {"fraction_targeted": 0.3} | options)


def test_other_users_trips_cannot_score_a_list(fit, world):
    test = world[1]
    others = shopping.ShoppingData(
        test.trips.assign(user=test.trips["user"] + 1000), test.purchases, test.prices, test.items
    )
    with pytest.raises(DataError, match="none of the fitted users"):
        cf.target_coupons(fit, fraction_targeted=0.3, held_out=others, **COUPON)


def test_two_held_out_periods_raise_no_false_alarm(fit, world):
    for first in range(0, 12, 2):
        result = cf.validate(fit, world[1].select(world[1].trips["period"].between(first, first + 1)))
        assert result.diagnostics().ok and result.headline()


def test_validation_confirms_a_right_model(fit, world):
    result = cf.validate(fit, world[1])
    summary = result.summary().sort_index()
    assert {"own_price", "cross_price", "out_of_stock", "adjacent_days"} < set(summary.index.get_level_values("check"))
    assert summary.loc[("stale_prices", "all", "item"), "lower"] > 0
    realised = summary.loc["response"].xs("realised", level="measure")
    assert realised.loc["most elastic", "upper"] < realised.loc["least elastic", "lower"]
    assert result.plot().axes


def test_validation_warns_of_fitted_trips_and_of_responses_that_did_not_happen(fit, world):
    train = world[0]
    rng = np.random.default_rng(0)
    scrambled = train.prices.assign(price=train.prices.groupby("item")["price"].transform(rng.permutation))
    with pytest.warns(StructuralWarning) as caught:
        cf.validate(fit, shopping.ShoppingData(train.trips, train.purchases, scrambled, train.items, train.users))
    assert all(
        any(words in str(warning.message) for warning in caught) for words in ("also fitted", "far from the predicted")
    )


def test_a_loaded_fit_gives_the_same_answers(fit, world, tmp_path):
    structural.save(fit, tmp_path / "fit.structural")
    loaded = structural.load(tmp_path / "fit.structural")
    assert loaded.predict(world[1], category="c1").equals(fit.predict(world[1], category="c1"))
    assert (
        cf.evaluate(loaded, cf.Remove(0), draws=32).summary().equals(cf.evaluate(fit, cf.Remove(0), draws=32).summary())
    )
    assert loaded.idata.posterior["lambda"].shape == (4, 1000, 3)


def test_a_fit_that_is_cut_short_says_so(world):
    with problems_allowed():
        assert "has not converged" in MODEL.fit(world[0], max_steps=4).diagnostics().problems[0]


def test_mixed_logit_coupons_agree_with_personal_predictions(mixed_fit, mixed_data):
    item = mixed_data.items[0]
    with problems_allowed():
        plan = cf.target_coupons(mixed_fit, item, 0.3, 0.3, cost=0.2, draws=100)
    table = mixed_data.to_long()
    cut = table.assign(price=table["price"] * np.where(table["item"] == item, 0.7, 1))
    profits = []
    for prices in (table, cut):
        data = structural.choice.ChoiceData.from_long(
            prices, case="case", item="item", chosen="chosen", user="user", price="price"
        )
        profits.append(
            mixed_fit.predict(data, personal=True)[item].to_numpy()
            * (prices.query("item == @item")["price"].to_numpy() - 0.2)
        )
    gains = np.bincount(mixed_data.user_of_case, profits[1] - profits[0])
    assert np.corrcoef(gains, plan.users["gain"].sort_index())[0, 1] > 0.97
    assert plan.summary().loc[("model", "uniform", "own_profit"), "estimate"] == pytest.approx(
        0.3 * gains.sum(), rel=0.05
    )
    assert {"split", "split_replay"} < set(plan.gains)
