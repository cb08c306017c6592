"""Bad bids are refused, or handled by a stated rule that is reported."""

import numpy as np
import pandas as pd
import pytest
from auctions_helpers import bid_data, kernel_fit, relative_rmse
from conftest import problems_allowed

from structural import DataError, StructuralWarning, auctions, datasets
from structural import counterfactual as cf


@pytest.fixture
def table():
    return datasets.simulate_bids(1000, 3, [1, 2])


@pytest.mark.parametrize(
    ("column", "value", "roles", "message"),
    [
        ("bid", 0.0, {}, r"above zero.*auction = 1\)"),
        ("bid", -2.0, {}, "above zero"),
        ("bid", np.nan, {}, "missing or infinite"),
        ("bid", np.inf, {}, "missing or infinite"),
        ("bidder", 0, {"bidder": "bidder"}, r"more than once.*auction = 1\)"),
        ("bid", 0.5, {"reserve": 0.9}, r"below the reserve in 1 of"),
        ("potential_bidders", 9, {"covariates": ["potential_bidders"]}, "same throughout each auction"),
    ],
)
def test_a_bad_row_is_located(table, column, value, roles, message):
    table.loc[4, column] = value
    with pytest.raises(DataError, match=message):
        bid_data(table, **roles)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda t: kernel_fit(t, reserve=5.0), "procurement=True"),
        (lambda t: kernel_fit(t.groupby("auction").head(1)), "losing bids"),
        (lambda t: kernel_fit(t.head(12)), "30 are needed"),
        (lambda t: kernel_fit(t.assign(bid=t["bid"].round())), "different values"),
        (lambda t: kernel_fit(t.assign(size=3.3)), "constant"),
        (lambda t: kernel_fit(t.assign(a=t["auction"], b=2 * t["auction"]), covariates="a + b"), "'a', 'b'"),
        (lambda t: kernel_fit(t, covariates="log(auction)"), "log of zero"),
        (lambda t: kernel_fit(t.assign(auction=1)), "identifies single auctions"),
        (lambda t: kernel_fit(t, group="auction"), "the limit is 8"),
        (lambda t: kernel_fit(t, potential_bidders=4), "needs reserve="),
        (lambda t: kernel_fit(t, reserve=1, potential_bidders=2), "between the number of bids"),
        (lambda t: kernel_fit(t, bid="bids"), "Did you mean 'bid'"),
        (lambda t: auctions.FirstPrice().fit(t), "takes BidData"),
        (lambda t: auctions.FirstPrice().fit(bid_data(t), "mle"), "'gpv'"),
        (lambda t: cf.evaluate(kernel_fit(t), cf.QualityScores(squash=0.5)), "not a scenario for FirstPrice"),
        (lambda t: cf.evaluate(kernel_fit(t), cf.AuctionFormat("gsp")), "second_price"),
        (lambda t: cf.evaluate(kernel_fit(t), cf.SetAside("small")), "group="),
        (lambda t: cf.evaluate(kernel_fit(t, reserve=0.5), cf.Reserve(0.4)), "below the observed one"),
        (lambda t: cf.Reserve(-1), "at least 0"),
        (lambda t: cf.Reserve(float("nan")), "at least 0"),
        (lambda t: cf.Bidders(2.5), "whole number"),
    ],
)
def test_refusals_name_the_cause(table, make, message):
    with pytest.raises(DataError, match=message):
        make(table)


def test_single_bids_are_left_out_and_reported(table):
    with pytest.warns(StructuralWarning, match="2 auctions have a single bid"):
        fit = kernel_fit(table.drop([0, 1, 3, 4]))
    assert list(fit.valuations().index[fit.valuations()["estimate"].isna()]) == [2, 5]


def test_outliers_are_reported_and_move_nothing_else():
    table = datasets.simulate_bids(3000, 3, [1, 2], size_effect=0.5)
    spoiled = table.assign(bid=table["bid"].mask(table.index % 1000 == 0, 100 * table["bid"]))
    with pytest.warns(StructuralWarning, match="outliers in 9 of 9,000"):
        values = kernel_fit(spoiled).valuations()["estimate"]
    assert values.isna().sum() == 9
    assert (values / kernel_fit(table).valuations()["estimate"] - 1).abs().max() < 0.01
    with pytest.raises(DataError, match="outliers"):
        kernel_fit(spoiled, auctions.FirstPrice(outliers="refuse"))


@pytest.mark.parametrize("method", ["gpv", "svi"])
def test_rounded_bids_are_spread(method):
    table = datasets.simulate_bids(3000, 3, [1, 2])
    fit = auctions.FirstPrice().fit(bid_data(table.assign(bid=table["bid"].round(2))), method, draws=100)
    assert relative_rmse(fit, table) < 0.02


def test_bids_that_no_equilibrium_gives_are_reported(table):
    # Just above a sparse stretch the density jumps, so the implied value falls.
    rng = np.random.default_rng(0)
    bids = np.where(rng.random(9000) < 0.3, rng.uniform(1, 2, 9000), rng.uniform(2, 2.1, 9000))
    with pytest.warns(StructuralWarning, match="cannot come from any equilibrium.*fall as bids rise"):
        fit = kernel_fit(
            pd.DataFrame({"auction": np.arange(9000) // 3, "bid": bids}), auctions.FirstPrice(outliers="keep")
        )
    assert fit.valuations()["estimate"].iloc[np.argsort(bids)].diff().min() > -1e-9
    with pytest.warns(StructuralWarning) as caught:
        kernel_fit(table.assign(bid=table["bid"].mask(table.index % 7 == 0, 1.4)))
    assert any("same amount" in str(warning.message) for warning in caught)


def test_an_omitted_covariate_is_reported():
    with pytest.warns(StructuralWarning, match="correlated"):
        kernel_fit(datasets.simulate_bids(1000, 3, [1, 2], size_effect=0.15).drop(columns="size"))


def test_a_forgotten_reserve_is_suspected():
    with pytest.raises(DataError, match=r"single bid.*pass reserve="):
        kernel_fit(datasets.simulate_bids(1000, 4, reserve=0.5).drop(columns="reserve"))


def test_a_baseline_that_misses_the_winning_bids_is_reported():
    table = datasets.simulate_bids(2000, 3, [1, 2], size_effect=0.7)
    with problems_allowed():
        out = cf.evaluate(kernel_fit(table.assign(size=np.exp(0.7 * table["size"]))), draws=0)
    assert "mean winning bid" in " ".join(out.diagnostics().problems)


@pytest.mark.parametrize(("bidders", "reserve"), [([2, 8], 0.3), ([3, 5], 0.4), ([4, 8], 0.6), ([2, 3, 5], 0.3)])
def test_a_binding_reserve_with_unknown_numbers_of_bidders_asks_for_them(bidders, reserve):
    table = datasets.simulate_bids(3000, bidders, reserve=reserve)
    with pytest.raises(DataError, match="potential_bidders="):
        kernel_fit(table)
    if len(bidders) == 2:
        fit = auctions.FirstPrice().fit(bid_data(table, potential_bidders="potential_bidders"), "svi", draws=100)
        assert relative_rmse(fit, table) < 0.02


def test_a_preference_may_not_reach_below_a_binding_reserve():
    fit = kernel_fit(datasets.simulate_bids(1000, {"a": 2, "b": 2}, {"a": [0, 1], "b": [0, 1.2]}, reserve=0.4))
    with pytest.raises(DataError, match=r"Reserve\(1.1, times='reserve'\)"):
        cf.evaluate(fit, cf.BidPreference({"a": 0.1}))
    out = cf.evaluate(fit, cf.BidPreference({"a": 0.1}), cf.Reserve(1.1, times="reserve"), draws=0)
    assert out.summary().loc[("win_probability", "a"), "change"] > 0
