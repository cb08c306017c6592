"""Counterfactuals over many markets, and the tools of merger review, against theory and brute force."""

import dataclasses

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from markets_fixtures import LOGIT, logit_fit, logit_table, market_data, mixed_fit, mixed_table
from scipy.optimize import fsolve

import structural
from structural import DataError, markets
from structural import counterfactual as cf
from structural.counterfactual.ownership import Stake, profit_weights
from structural.demand import Consumers, responses
from structural.demand.kernels import logit, nested_logit


def by_row(outcome, name, world="counterfactual"):
    return outcome.idata.posterior[name].sel(world=world, chain=0, draw=0).to_series().dropna().to_numpy()


def at_point(fit, *scenarios, **options):
    return cf.evaluate(fit, *scenarios, draws=0, **options)


def logit_prices(table, alpha, before, after):
    """Each market's equilibrium, by a generic root finder, from matrices of profit weights between firms."""
    found = []
    for _, rows in table.groupby("market"):
        price, share, firm = (rows[name].to_numpy() for name in ("price", "share", "firm"))

        def markups(prices, weights, price=price, share=share, firm=firm):
            appeal = share / (1 - share.sum()) * np.exp(alpha * (prices - price))
            sold = appeal / (1 + appeal.sum())
            return np.linalg.solve(weights[np.ix_(firm, firm)] * alpha * (np.outer(sold, sold) - np.diag(sold)), sold)

        cost = price - markups(price, before)
        found.append(fsolve(lambda prices, cost=cost, markups=markups: prices - cost - markups(prices, after), price))
    return np.concatenate(found)


@pytest.mark.parametrize(
    ("before", "deal", "weights"),
    [
        ([], cf.Merger(0, 1), [[1, 1, 0], [1, 1, 0], [0, 0, 1]]),
        ([], cf.PartialOwnership(0, 1, 0.3), [[1, 0.3, 0], [0, 1, 0], [0, 0, 1]]),
        ([], cf.PartialOwnership(0, 1, 0.8, control=1), [[1, 0.8, 0], [1.25, 1, 0], [0, 0, 1]]),
        ([cf.PartialOwnership(1, 2, 0.4)], cf.Merger(0, 1), [[1, 1, 0.4], [1, 1, 0.4], [0, 0, 1]]),
    ],
)
def test_deals_match_a_generic_solver(before, deal, weights):
    outcome, first = at_point(logit_fit(), deal, supply=cf.Bertrand(stakes=before)), np.eye(3)
    first[1, 2] = 0.4 * len(before)
    expected = logit_prices(logit_table(), logit_fit().point[1], first, np.array(weights))
    np.testing.assert_allclose(by_row(outcome, "price"), expected, rtol=1e-7)


def test_stakes_held_through_other_firms_count():
    weights = profit_weights(np.arange(4), {(0, 1): Stake(0.5, 0), (1, 2): Stake(0.4, 0), (2, 0): Stake(0.1, 0)})
    np.testing.assert_allclose(weights, [[1, 0.5, 0.2, 0], [0.04, 1, 0.4, 0], [0.1, 0.05, 1, 0], [0, 0, 0, 1]])
    for deals in ([cf.PartialOwnership(0, 1, 30)], [cf.PartialOwnership(0, 1, 0.6), cf.PartialOwnership(2, 1, 0.6)]):
        with pytest.raises(DataError, match="use Merger"):
            at_point(logit_fit(), *deals)
    with pytest.raises(DataError, match="third firm holds a stake"):
        at_point(logit_fit(), cf.PartialOwnership(2, 1, 0.2), cf.Merger(0, 1))


def test_every_draw_starts_from_the_observed_market_and_a_full_divestiture_undoes_a_merger():
    outcome = cf.evaluate(mixed_fit(), cf.Merger(0, 1), cf.Divest(1, 4, to="buyer"), draws=9)
    assert outcome.converged.shape == (9, 60)
    assert outcome.converged.all()
    observed = mixed_table().set_index(["market", "item"]).to_xarray()
    for name in ("price", "share"):
        for world in ("baseline", "counterfactual"):
            found = outcome.idata.posterior[name].sel(world=world, chain=0)
            np.testing.assert_allclose(found, np.broadcast_to(observed[name], found.shape), rtol=1e-9)
    np.testing.assert_allclose(outcome.summary().loc["price", "baseline"], observed["price"].mean("market"))
    assert len(az.summary(outcome.idata, var_names=["welfare"], kind="stats")) == 180
    assert len(outcome.plot().axes) == 4


def test_costs_are_the_simulated_ones():
    errors = mixed_fit().costs(draws=20).summary()
    assert (
        np.abs(errors["estimate"].to_numpy() - mixed_table()["true_cost"]) < 3 * errors["std_error"].to_numpy()
    ).all()


def test_scenarios_agree_with_predictions_and_with_one_market_alone():
    fit, table = mixed_fit(), mixed_table()
    scenarios = cf.PriceChange(relative={0: 0.2}), cf.FeatureChange("quality", by={1: 0.5}), cf.Remove(2)
    table.loc[table["item"] == 0, "price"] *= 1.2
    table.loc[table["item"] == 1, "quality"] += 0.5
    shares = by_row(at_point(fit, *scenarios), "share")
    np.testing.assert_allclose(shares[shares > 0], fit.predict(table.query("item != 2"))["share"], rtol=1e-10)

    market = fit.market(1)
    assert isinstance(fit, cf.Demand)
    bought = np.asarray(
        fit.quantities(fit.point, market.replace(prices=market.prices * (1 + 0.2 * (market.like == 0))))
    )
    np.testing.assert_allclose(
        market.weights @ bought, at_point(fit, scenarios[0], at=1).summary().loc["share", "counterfactual"]
    )


def test_an_item_replaced_by_its_copy_changes_nothing_in_any_market():
    outcome = at_point(logit_fit(), cf.Remove(1), cf.Introduce("new", like=1), supply=cf.Bertrand())
    prices = outcome.idata.posterior["price"]
    np.testing.assert_allclose(prices.sel(item="new", world="counterfactual"), prices.sel(item="1", world="baseline"))
    np.testing.assert_allclose(outcome.idata.posterior["welfare"].sel(world="change"), 0, atol=1e-10)


def test_sizes_scale_money_and_the_shapes_of_blocks_change_nothing(monkeypatch):
    table, plain = logit_table(), at_point(logit_fit(), cf.Merger(0, 1))
    monkeypatch.setattr("structural.demand.markets._WORTH_A_SHAPE", 6e3)
    monkeypatch.setattr("structural.demand.markets._MOST_WORK", 3e5)
    fit = LOGIT.fit(market_data(table.assign(people=100 + table["market"]), size="people"))
    assert len({block.rows.shape for block in fit.markets().blocks}) > 1
    sized = at_point(fit, cf.Merger(0, 1))
    np.testing.assert_allclose(by_row(sized, "profit"), by_row(plain, "profit") * (100 + table["market"]))
    np.testing.assert_allclose(by_row(sized, "welfare"), by_row(plain, "welfare") * np.arange(100, 160))


def test_a_cost_side_moves_costs_with_features():
    model = markets.BLP("1 + price + quality + size", costs="1 + quality + wage + freight")
    fit = model.fit(market_data(logit_table()))
    assert abs(fit.summary().loc["cost[wage]", "estimate"] - 1) < 3 * fit.summary().loc["cost[wage]", "std_error"]
    found = at_point(fit, cf.FeatureChange("wage", by=0.1), supply=cf.Bertrand())
    expected = at_point(fit, cf.CostChange(by=0.1 * fit.summary().loc["cost[wage]", "estimate"]))
    pd.testing.assert_frame_equal(found.summary(), expected.summary(), atol=1e-10)


def test_screens_have_their_logit_closed_forms_and_the_savings_hold_prices(tmp_path):
    fit, rows = logit_fit(), logit_table().query("market == 1").set_index("item")
    screens = cf.merger_screens(fit, cf.Merger(0, 1), at=1, draws=0)
    found, by_firm = screens.summary()["estimate"], rows.groupby("firm")["share"].sum()
    percent = 100 * by_firm / by_firm.sum()
    np.testing.assert_allclose(found[["hhi", "hhi_change"]], [(percent**2).sum(), 2 * percent[0] * percent[1]])
    parties = rows.query("firm < 2")
    partner = by_firm[1 - parties["firm"]].to_numpy()
    pressure = partner / (1 - parties["share"]) / (-fit.point[1] * (1 - partner))
    np.testing.assert_allclose(found["upward_pricing_pressure"], pressure)
    np.testing.assert_allclose(found["gross_pricing_pressure"], pressure / parties["price"])
    held = at_point(fit, cf.Merger(0, 1, cost_change=-found["compensating_cost_saving"]), at=1)
    np.testing.assert_allclose(held.summary().loc["price", "change"], 0, atol=1e-9)
    assert held.hhi()["change"] == pytest.approx(found["hhi_change", "all"])
    structural.save(screens, tmp_path / "screens")
    assert repr(structural.load(tmp_path / "screens")) == repr(screens)
    assert len(screens.plot().axes) == 4


def test_pass_through_is_the_slope_of_the_equilibrium_for_a_choice_model_too(yogurt_logit):
    options = {
        "supply": cf.Bertrand({"dannon": "A", "yoplait": "A", "hiland": "C", "weight": "D"}),
        "outside_share": 0.5,
    }
    through = cf.pass_through(yogurt_logit, draws=0, **options)
    moved = at_point(yogurt_logit, cf.CostChange(by={"dannon": 1e-5}), **options).summary().loc["price", "change"]
    np.testing.assert_allclose(through.summary()["estimate"].xs("dannon", level="cost"), moved / 1e-5, atol=1e-4)
    assert through.plot().axes
    assert through.idata.posterior["value"].shape == (1, 1, 16)


@dataclasses.dataclass(frozen=True)
class Curved:
    """Utility curved in price, with and without closed forms."""

    nest: tuple | None

    def choices(self, tastes, market, step=0.0):
        utility = tastes[0] - tastes[1] * jnp.sqrt(market.prices + step).T
        if self.nest is None:
            return utility, logit(utility, market.available.T, outside=True).probabilities
        nest, scale = jnp.array(self.nest)[:, None], jnp.array([0.4, 0.7, 0.9])
        return utility, nested_logit(utility, market.available.T, nest, scale, outside=True).probabilities

    def quantities(self, tastes, market):
        return self.choices(tastes, market)[1].T


class ClosedForm(Curved):
    def consumers(self, tastes, market):
        nests = () if self.nest is None else (jnp.array(self.nest), jnp.array([0.4, 0.7, 0.9]))
        return Consumers(
            lambda step: self.choices(tastes, market, step)[0], self.choices(tastes, market)[1], market.weights, *nests
        )


@pytest.mark.parametrize("nest", [None, (0, 0, 1, 1, 1, 2)])
def test_closed_forms_equal_automatic_differentiation(nest):
    rng = np.random.default_rng(0)
    market = cf.Market(range(6), 1 + rng.random(6), available=np.arange(6) < 5, weights=rng.random(4))
    tastes, stakes, movers = 1 + rng.random((2, 6, 4)), rng.normal(size=(6, 6)), rng.random((6, 6)) < 0.4

    def answers(demand, stakes):
        after = responses.profits_after(demand, tastes, market, movers, stakes, np.linspace(0.5, 3, 6), np.arange(6.0))
        return (*responses.price_responses(demand, tastes, market, stakes), *after)

    with jax.enable_x64(True):
        found, expected = (jax.jit(answers, static_argnums=0)(kind(nest), stakes) for kind in (ClosedForm, Curved))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12)
