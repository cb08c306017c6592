"""An endogenous price: the control function removes the bias, and its intervals count the first stage."""

import numpy as np
import pandas as pd
import pytest
from conftest import long_data, problems_allowed

from structural import DataError, StructuralWarning, choice
from structural import counterfactual as cf

MODEL = choice.Logit("price", instruments=["cost"])


def confounded(seed, markets=60, shoppers=80, strength=0.6):
    """Prices are set by market, and respond to a quality that shoppers see and the analyst does not."""
    rng = np.random.default_rng(seed)
    cost, hidden = rng.normal(size=(2, markets, 1, 3)).repeat(shoppers, axis=2)
    price = 3 + strength * cost + 0.5 * hidden
    utility = -price + 0.8 * hidden + rng.gumbel(size=price.shape)
    chosen, row = utility == utility.max(axis=2, keepdims=True), np.arange(price.size)
    columns = {"case": row // 3, "item": row % 3, "market": row // (3 * shoppers), "user": row // 3 % (10 * shoppers)}
    return pd.DataFrame(columns | {"price": price.ravel(), "cost": cost.ravel(), "chosen": chosen.ravel()})


def test_intervals_cover_the_truth_although_the_first_stage_dominates_them():
    rows = [MODEL.fit(long_data(confounded(seed), user=None), "mle").summary().loc["price"] for seed in range(150)]
    rows = pd.DataFrame(rows)
    assert rows["estimate"].mean() == pytest.approx(-1, abs=0.03)
    assert rows["std_error"].mean() == pytest.approx(rows["estimate"].std(), rel=0.15)
    assert ((rows["lower"] < -1) & (rows["upper"] > -1)).mean() >= 0.9
    naive = choice.Logit("price").fit(long_data(confounded(0), user=None), "mle").summary().loc["price"]
    assert naive["lower"] > -0.6
    assert naive["std_error"] < rows["std_error"].mean() / 3


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (MODEL, "mcmc"),
        (MODEL, "svi"),
        (choice.MixedLogit("price", {"intercept[1]": "normal"}, instruments=["cost"]), "mle"),
        (choice.MixedLogit("price", {"intercept[1]": "normal"}, instruments=["cost"]), "mcmc"),
    ],
)
def test_every_method_carries_the_first_stage(model, method):
    data = long_data(confounded(1))
    expected = MODEL.fit(data, "mle").summary().loc["price"]
    with problems_allowed():
        found = model.fit(data, method, simulations=50, draws=500).summary().loc["price"]
    assert found["estimate"] == pytest.approx(expected["estimate"], abs=0.3 * expected["std_error"])
    assert found["std_error"] == pytest.approx(expected["std_error"], rel=0.2)


def test_a_price_change_holds_the_hidden_quality_fixed():
    fit = MODEL.fit(long_data(confounded(2)), "mle", cluster="market")
    shares, slope = fit.predict().to_numpy(), fit.summary().loc["price", "estimate"]
    change = cf.evaluate(fit, cf.PriceChange(by={0: 1e-5}), draws=0).summary().loc[("share", 0), "change"]
    assert change / 1e-5 == pytest.approx(slope * (shares[:, 0] * (1 - shares[:, 0])).mean(), rel=1e-4)
    # Draws move the price coefficient and the residual together, so they leave the fitted shares well determined.
    assert fit.predict().summary()["std_error"].mean() < 0.02


def test_weak_and_invalid_instruments_are_named():
    with pytest.warns(StructuralWarning, match="instruments are weak"):
        MODEL.fit(long_data(confounded(1, strength=0.03)), "mle")
    with pytest.raises(DataError, match="'cost' are collinear"):
        choice.Logit("price + cost", instruments=["cost"]).fit(long_data(confounded(0)), "mle")
