"""Shopper on simulated baskets: what it recovers, what it answers, and what it refuses."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density

import structural
from structural import DataError, datasets, shopping
from structural import counterfactual as cf
from structural.shopping.baskets import scores
from structural.shopping.baskets.pairs import Pairs

MODEL = shopping.Shopper(6, 2, controls=["mailer"])
PLANTED = ["pasta", "sauce", "cola", "own-brand cola", "cat food", "cat litter"]


@pytest.fixture(scope="module")
def world():
    data, truth = datasets.simulate_baskets(users=200, items=14, trips=36, truth=True)
    return *data.split(0.2), truth


@pytest.fixture(scope="module")
def fit(world):
    return MODEL.fit(world[0], progress=False)


def tables_of(data, **changes):
    return {name: getattr(data, name) for name in ("trips", "purchases", "prices")} | changes


def test_planted_pairs_are_found_and_told_from_items_that_the_same_people_like(fit, world):
    train, _, truth = world
    for found, planted in ((fit.complements(2), truth.complements), (fit.substitutes(2), truth.substitutes)):
        assert set(map(frozenset, found.index)) == set(map(frozenset, planted))
        for pair, row in found.summary().iterrows():
            assert abs(row["estimate"] - truth.interactions.loc[pair]) < 3 * row["std_error"] < abs(row["estimate"])
    bought = pd.crosstab(train.purchases["trip"], train.purchases["item"]).reindex(train.trips["trip"], fill_value=0)
    for first, second in truth.co_liked:
        assert bought[first].corr(bought[second]) > bought["pasta"].corr(bought["tofu"]) + 0.1
        assert abs(fit.complementarity([first, second]).loc[first, second]) < 0.1


def test_price_effects_have_the_true_signs_and_sizes(fit, world):
    found = fit.elasticities(PLANTED, draws=24).summary()
    own = fit.own_elasticities(draws=40).summary()
    for item, other in (("pasta", "sauce"), ("cola", "own-brand cola"), ("cat food", "cat litter")):
        true = world[2].elasticities(item)
        for row, value in ((found.loc[other, item], true[other]), (own.loc[item], true[item])):
            assert abs(row["estimate"] - value) < 3 * row["std_error"]
        assert found.loc[(item, item), "estimate"] == pytest.approx(own.loc[item, "estimate"], rel=0.08)
    assert found.loc[("sauce", "pasta"), "upper"] < 0 < found.loc[("own-brand cola", "cola"), "lower"]


def test_a_pair_that_the_screen_missed_gets_an_interval_that_holds_the_truth(fit, world):
    pairs, pair = fit.tastes.pairs, ["cola", "own-brand cola"]
    missed = Pairs(*(np.where(fit.items.isin(pair)[:, None], -1, part) for part in (pairs.partners, pairs.pair)))
    blind = dataclasses.replace(fit, tastes=dataclasses.replace(fit.tastes, pairs=missed))
    row = blind.complementarity(pair).summary().loc[tuple(pair)]
    assert abs(row["estimate"]) < 0.1 and row["lower"] < world[2].interactions.loc[tuple(pair)] and row["upper"] < 0.1
    cross = blind.elasticities("cola", draws=24).summary().loc["own-brand cola"]
    assert cross["lower"] < world[2].elasticities("cola", 2**13)["own-brand cola"] < cross["upper"]
    unrelated = fit.complementarity(["cat food", "cat litter"]).summary().loc["cat food", "cat litter"]
    assert -1.5 < unrelated["lower"] < 0 < unrelated["upper"] < 1


def test_sampling_items_gives_the_fit_of_the_exact_softmax(fit, world):
    sampled = dataclasses.replace(MODEL, samples=8).fit(world[0], progress=False)
    for pairs in (shopping.ShopperFit.complements, shopping.ShopperFit.substitutes):
        assert set(pairs(sampled, 2).index) == set(pairs(fit, 2).index)
    exact = fit.summary()
    assert (abs(sampled.summary()["estimate"] - exact["estimate"]) < exact["std_error"]).all()
    np.testing.assert_allclose(sampled.own_elasticities(), fit.own_elasticities(), rtol=0.05)
    np.testing.assert_allclose(sampled.complementarity(PLANTED), fit.complementarity(PLANTED), atol=0.25)


def test_held_out_baskets_are_predicted_better_than_by_simpler_models(fit, world):
    table = fit.compare(world[1])
    assert set(table.index) == {"Shopper", "no interactions", "Poisson factorization", "popularity"}
    assert (table["lead_lower"].drop("Shopper") > 0).all()
    assert table.loc["Shopper", "item"] == fit.score(world[1])["item"]
    with pytest.warns(structural.StructuralWarning, match="also fitted"):
        fitted = fit.score(world[0])["item"]
    pointwise = scores.by_draw(fit.shoppers(), 4, 0)
    assert pointwise.shape[1] == fit.idata.log_likelihood.sizes["purchase"] == len(world[0].purchases)
    labels = fit.idata.log_likelihood.coords
    assert set(zip(labels["trip"].values, labels["bought"].values, strict=True)) == set(
        map(tuple, world[0].purchases[["trip", "item"]].to_numpy())
    )
    assert fitted - 0.1 < pointwise.mean() < fitted


def test_predictions_reproduce_sales_and_complete_baskets(fit, world):
    test = world[1]
    sold = test.purchases["item"].value_counts()[fit.items]
    assert (abs(fit.predict(test).sum() - sold) < 4 * np.sqrt(sold)).all()
    assert fit.complete(["pasta"]).index[0] == "sauce"
    assert fit.complete("cola", user=0, count=20)["probability"].sum() == pytest.approx(1, abs=1e-4)
    assert fit.posterior_predictive(40).diagnostics().ok


def test_a_deal_counts_the_rest_of_the_basket(fit):
    outcome = cf.evaluate(fit, cf.PriceChange(relative={"pasta": -0.2}), margin=0.4, costs={"pasta": 0.5}, draws=40)
    summary = outcome.summary()
    assert summary.loc[("share", "sauce"), "change_lower"] > 0
    profits = outcome.quantities["profit"].by_draw.sum(axis=2)
    np.testing.assert_allclose(outcome.quantities["basket_profit"].by_draw[..., 0], profits)
    assert summary.loc[("basket_profit", "all"), "change"] > summary.loc[("profit", "pasta"), "change"]
    assert "consumer_surplus" not in outcome.quantities and "no surplus" in outcome.diagnostics()
    panels = {panel.get_title("left"): panel.get_yticklabels() for panel in outcome.plot().axes}
    assert [label.get_text() for label in panels["Change in totals"]] == ["basket revenue", "basket profit"]
    assert "Change in basket size" in panels and outcome.idata.posterior["share"].sizes["draw"] == 40
    gone = cf.evaluate(fit, cf.Remove("cola", "pasta"), draws=0).summary().loc["share"]
    assert gone.loc["cola", "counterfactual"] == 0
    assert gone.loc["sauce", "change"] < 0 < gone.loc["own-brand cola", "change"]


def test_a_coupon_for_everyone_is_a_price_cut(fit, world):
    costs = dict.fromkeys(fit.items, 0.5)
    plan = cf.target_coupons(fit, "pasta", 0.3, 1.0, cost=costs, profit="category", held_out=world[1], draws=40)
    cut = cf.PriceChange(relative={"pasta": -0.3})
    change = cf.evaluate(fit, cut, costs=costs, size=len(fit.data.trips), draws=0).summary()["change"]
    gains = plan.summary().loc["model"].loc["individual", "estimate"]
    assert gains["rival_profit"] > 0
    assert gains["rival_profit"] == pytest.approx(change["basket_profit", "all"] - change["profit", "pasta"], rel=0.15)
    assert {"held_out", "replay"} < set(plan.gains)


def test_a_saved_fit_gives_the_same_answers(fit, tmp_path):
    structural.save(fit, tmp_path / "fit")
    loaded = structural.load(tmp_path / "fit")
    answers = [cf.evaluate(own, cf.Remove("cola"), draws=4).summary() for own in (fit, loaded)]
    pd.testing.assert_frame_equal(*answers)
    assert loaded.plot() and "sensitivity" in loaded.idata.posterior


def test_row_order_and_currency_change_nothing(fit, world):
    tables = {name: table.sample(frac=1, random_state=1) for name, table in tables_of(world[0]).items()}
    data = shopping.ShoppingData(**tables | {"prices": tables["prices"].assign(price=lambda own: 128 * own["price"])})
    pd.testing.assert_frame_equal(MODEL.fit(data, progress=False).summary(), fit.summary(), rtol=1e-3)


def test_the_numpyro_model_has_a_finite_density():
    data = datasets.simulate_baskets(users=4, items=14, trips=3)

    def density(value):
        trace = handlers.trace(handlers.seed(MODEL.numpyro_model, 0)).get_trace(data)
        values = {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}
        return log_density(MODEL.numpyro_model, (data,), {}, {name: 0 * values[name] + value for name in values})[0]

    assert np.isfinite(jax.jit(density)(0.5))


def test_till_lines_need_no_categories(world):
    train = world[0]
    lines = train.purchases.merge(train.trips).merge(train.prices)
    data = shopping.ShoppingData.from_transactions(pd.concat([lines, lines]), category=None, held_out=(0, 0))
    assert len(data.purchases) == len(lines)
    with pytest.raises(DataError, match="no category"):
        shopping.NestedFactorization().fit(data)
    with pytest.raises(DataError, match="perfect substitutes"):
        MODEL.fit(shopping.ShoppingData.from_transactions(lines.assign(category="all")))


def test_bad_input_is_refused(fit, world):
    test = world[1]
    with pytest.raises(DataError, match="repeat an earlier"):
        shopping.ShoppingData(**tables_of(test, purchases=pd.concat([test.purchases, test.purchases.head(1)])))
    novel = pd.concat([test.prices, test.prices.head(1).assign(item="kale")])
    questions = {
        "not in the fitted data": lambda: fit.score(shopping.ShoppingData(**tables_of(test, prices=novel))),
        "Did you mean 'pasta'": lambda: fit.complete(["pastaa"]),
        "cannot be free": lambda: cf.evaluate(fit, cf.PriceChange(to={"pasta": 0})),
        "cannot Introduce": lambda: cf.evaluate(fit, cf.Introduce("penne", like="pasta")),
        "no option supply": lambda: cf.evaluate(fit, supply=cf.Bertrand()),
        "cannot be solved": lambda: cf.optimal_prices(fit, items=["pasta"], costs={"pasta": 1.0}),
        "must be even": lambda: shopping.Shopper(orders=3),
        "does not have": lambda: MODEL.fit(test, priors={"lambda": None}),
    }
    for message, ask in questions.items():
        with pytest.raises(DataError, match=message):
            ask()


def test_what_the_data_cannot_show_is_refused(fit, world):
    train = world[0]
    anonymous = shopping.ShoppingData(**tables_of(train, trips=train.trips.assign(user=train.trips["trip"])))
    with pytest.raises(DataError, match="cannot be told from"):
        dataclasses.replace(fit, data=anonymous).complements()
    fixed = shopping.ShoppingData(**tables_of(train, prices=train.prices.assign(price=2.0)))
    with pytest.raises(DataError, match="No price ever moves"):
        dataclasses.replace(fit, data=fixed).own_elasticities()
