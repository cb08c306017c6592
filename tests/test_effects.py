"""Predictions, elasticities, diversion, marginal effects and willingness to pay."""

import pickle

import numpy as np
import pandas as pd
import pytest
from conftest import LOGIT_TRUTH, long_data
from scipy.special import softmax
from scipy.stats import norm

from structural import DataError, StructuralWarning, choice, datasets

INTERACTED = "log(price) + price:income + quality + I(quality**2) | income"
TRUTH = {k: v for k, v in LOGIT_TRUTH.items() if k != "price"} | {"log(price)": -2, "price:income": 0.2}
TRUTH |= {"I(quality ** 2)": -0.1, "income[b]": 0.3, "income[c]": 0, "income[d]": -0.2}


@pytest.fixture(scope="module", params=["logit", "nested", "mixed"])
def fitted(request):
    model, extra = {
        "logit": (choice.Logit(INTERACTED), {}),
        "nested": (choice.NestedLogit(INTERACTED, {"x": ["a", "c"], "y": ["b"], "z": ["d"]}), {"lambda[x]": 0.5}),
        "mixed": (choice.MixedLogit(INTERACTED, {"quality": "normal"}), {"sd[quality]": 0.8}),
    }[request.param]
    table = datasets.simulate_choices(model, TRUTH | extra, users=150, cases=6)
    return model.fit(long_data(table), "mle"), table


def slope_of_shares(fit, table, column, step):
    up, down = (
        fit.predict(long_data(table.assign(**{column: table[column] + sign * 1e-5 * step}))) for sign in (1, -1)
    )
    return (up - down).mean() / 2e-5


def test_effects_equal_differences_of_predictions(fitted):
    fit, table = fitted
    is_b, shares = table["item"] == "b", fit.predict().mean()
    np.testing.assert_allclose(
        fit.elasticities()["b"], slope_of_shares(fit, table, "price", is_b * table["price"]) / shares, rtol=1e-6
    )
    np.testing.assert_allclose(
        fit.marginal_effects("quality")["b"], slope_of_shares(fit, table, "quality", is_b), rtol=1e-6
    )
    np.testing.assert_allclose(
        fit.marginal_effects("income")["income"], slope_of_shares(fit, table, "income", 1), rtol=1e-5
    )
    lost = slope_of_shares(fit, table, "price", is_b)
    np.testing.assert_allclose(fit.marginal_effects("price")["b"], lost, rtol=1e-6)
    np.testing.assert_allclose(fit.diversion_ratios().loc["b"].drop("b"), -lost.drop("b") / lost["b"], rtol=1e-6)
    np.testing.assert_allclose(fit.diversion_ratios().sum(axis=1), 1)


def test_every_table_has_intervals_and_a_plot(fitted):
    fit, _ = fitted
    for table in (fit.predict(draws=50), fit.elasticities(draws=50), fit.marginal_effects("income", draws=50)):
        summary = table.summary()
        assert list(summary.columns) == ["estimate", "std_error", "lower", "upper"]
        assert len(summary) == table.size
        assert ((summary["lower"] < summary["estimate"]) & (summary["estimate"] < summary["upper"])).all()
        assert table.plot().axes
        assert type(table * 2) is type(pickle.loads(pickle.dumps(table))) is pd.DataFrame


def test_mixed_predictions_match_brute_force(mixed_fit, mixed_data):
    value, rng = mixed_fit.summary()["estimate"], np.random.default_rng(0)
    slope = -np.exp(value["log_mean[price]"] + value["log_sd[price]"] * rng.normal(size=400_000))
    taste = value["quality"] + value["sd[quality]"] * rng.normal(size=400_000)
    first = mixed_data.to_long().head(4)
    intercepts = np.array([0, *value[[f"intercept[{item}]" for item in "bcd"]]])
    utility = intercepts[:, None] + np.outer(first["price"], slope) + np.outer(first["quality"], taste)
    np.testing.assert_allclose(mixed_fit.predict().iloc[0], softmax(utility, axis=0).mean(axis=1), atol=1.5e-3)


def test_willingness_to_pay_is_a_ratio_with_the_delta_method_spread(table):
    fit = choice.Logit("price + quality").fit(long_data(table), "mle")
    (price, quality), covariance = fit.point[:2], np.cov(fit.vectors.reshape(-1, 5)[:, :2].T)
    gradient, found = np.array([quality / price**2, -1 / price]), fit.willingness_to_pay().summary().loc["quality"]
    assert found["estimate"] == pytest.approx(-quality / price)
    assert found["std_error"] == pytest.approx(np.sqrt(gradient @ covariance @ gradient), rel=0.1)


def test_willingness_to_pay_by_quantile_of_a_lognormal_price():
    model = choice.MixedLogit("price + quality | 0", {"price": "-lognormal"})
    table = datasets.simulate_choices(model, {"log_mean[price]": 0.3, "log_sd[price]": 0.7, "quality": 1}, users=200)
    fit = model.fit(long_data(table), "mle")
    log_mean, quality, log_sd = fit.point
    expected = quality * np.exp(-log_mean + abs(log_sd) * norm.ppf(0.9))
    assert fit.willingness_to_pay(quantile=0.9).loc["quality", "estimate"] == pytest.approx(expected, rel=0.005)


def test_willingness_to_pay_warns_when_price_may_not_matter(table):
    noise = long_data(table.assign(price=np.random.default_rng(1).random(len(table))))
    with pytest.warns(StructuralWarning, match="like higher prices"):
        choice.Logit("price + quality").fit(noise, "mle").willingness_to_pay().summary()


def test_price_questions_need_a_price(table):
    with pytest.raises(DataError, match="no price"):
        choice.Logit("price + quality").fit(long_data(table, price=None), "mle").elasticities()


def test_item_dummies_in_a_price_slope_have_no_willingness_to_pay(table):
    fit = choice.Logit("price:C(item) + quality").fit(long_data(table), "mle")
    assert list(fit.willingness_to_pay().index) == ["quality"]
