"""Position auctions against closed forms, brute force and simulated truth."""

import dataclasses

import arviz
import numpy as np
import pandas as pd
import pytest
from auctions_helpers import total
from conftest import problems_allowed
from hypothesis import given
from hypothesis import strategies as st

import structural
from structural import DataError, StructuralWarning, auctions, datasets
from structural import counterfactual as cf
from structural.auctions.position.allocation import Steps, allocate
from structural.auctions.position.equilibrium import MAX_REGRET, best_responses, equilibrium, follow_path
from structural.auctions.position.market import Game, Market
from structural.auctions.position.responses import Queries
from structural.numerics.precision import in_float64

DESIGN = {"advertisers": 6, "queries": 40_000, "effects": (1.0, 0.6, 0.3), "query_sd": 0.3, "score_signal": 0.6}
STEADY = {"score_sd": 0.0, "query_sd": 0.0}


def svi(log, model=None):
    return (model or auctions.PositionAuction()).fit(auctions.SearchLog(log), "svi", draws=25)


def realised_revenue(log):
    return (log["price"] * log["click_rate"]).sum() / DESIGN["queries"]


def plain_market(count, spread, format="gsp"):
    ones, zeros = np.ones(count), np.zeros(count)
    return Market(np.array([1.0, 0.5]), ones, zeros, spread * ones, zeros, 0.0, 0.0, ones / 2, format, 0.0, 0.0)


@pytest.fixture(scope="module")
def log():
    return datasets.simulate_search(**DESIGN)


@pytest.fixture(scope="module")
def fit(log):
    return auctions.PositionAuction().fit(auctions.SearchLog(log), seed=0)


def test_vcg_equals_the_lowest_envy_free_gsp_equilibrium():
    vcg = auctions.run_auction([10, 4, 2], [200, 100], format="vcg")
    np.testing.assert_allclose(vcg["payment"], [600, 200, 0], rtol=0, atol=1e-9)
    np.testing.assert_allclose(auctions.run_auction([10, 3, 2], [200, 100])["payment"], vcg["payment"], 0, 1e-9)
    assert auctions.run_auction([10, 4, 2], [200, 100])["payment"].sum() == pytest.approx(1000, abs=1e-9)
    assert auctions.run_auction([10, 4, 2], [200, 100], format="pay per bid")["payment"].sum() == pytest.approx(2400)


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(1, 4))
def test_vcg_charges_each_bidder_the_harm_that_it_does(seed, bidders, slots):
    rng = np.random.default_rng(seed)
    bids, scores, effects = rng.uniform(1, 3, bidders), rng.uniform(0.5, 2, bidders), np.sort(rng.random(slots))[::-1]
    found = auctions.run_auction(bids, effects, scores, format="vcg")
    for own in range(bidders):
        others = np.sort(np.delete(bids * scores, own))[::-1][:slots]
        harm = others @ effects[: others.size] - np.delete(bids * scores * found["clicks"].to_numpy(), own).sum()
        assert found["payment"][own] * scores[own] == pytest.approx(harm, abs=1e-12)


def test_a_click_curve_is_inverted_with_its_spend():
    def spend(bid):
        return bid**2 / 2 + bid**3 / 6

    assert auctions.invert_clicks(0.6, lambda b: b, spend).iloc[0, 0] == pytest.approx(0.78, abs=1e-8)
    assert auctions.invert_clicks(0.6, lambda b: b, lambda b: b**2 / 2).iloc[0, 0] == pytest.approx(0.6, abs=1e-8)
    assert auctions.invert_clicks(0.6, lambda b: b, format="pay_per_bid").iloc[0, 0] == pytest.approx(1.2, abs=1e-8)
    at = np.linspace(0, 1, 101)
    draws = auctions.invert_clicks([0.3, 0.6], at * np.linspace(0.9, 1.1, 41)[:, None], spend(at), at=at)
    np.testing.assert_allclose(draws["estimate"], [0.345, 0.78], atol=1e-3)
    assert (draws["lower"] < draws["estimate"]).all()
    with pytest.raises(DataError, match="also pass spend="):
        auctions.invert_clicks(0.6, lambda b: b, format="gsp")


def test_a_flat_click_curve_gives_bounds():
    # The second of three bidders, between rivals at 5 and 2.
    def outcome(bid):
        return auctions.run_auction([bid, 5, 2], [200, 100]).iloc[0]

    at = np.linspace(0.25, 8.25, 17)
    found = auctions.invert_clicks(3, [outcome(b)["clicks"] for b in at], [outcome(b)["payment"] for b in at], at=at)
    assert not found["identified"].iloc[0]
    np.testing.assert_allclose(found.iloc[0, :3].astype(float), [np.nan, 3, 8])


@in_float64
def test_two_uniform_rivals_give_the_closed_form():
    grid = (np.stack(np.divmod(np.arange(250_000), 500)) + 0.5) / 500
    rivals = np.broadcast_to(np.array([[1, 2], [0, 2], [0, 1]], np.int32)[..., None], (3, 2, 250_000))
    shocks = np.broadcast_to(np.log(grid) / 0.01, rivals.shape)
    game = Game(plain_market(3, 0.01), Queries(rivals, shocks, np.zeros((3, 250_000)), np.ones((3, 250_000))))
    bids = np.log([0.6, 1.0, 1.0])
    assert 0.6 * np.exp(game.margins(bids)[0][0]) == pytest.approx(0.78, abs=1e-3)
    np.testing.assert_allclose([2 * part[0] for part in game.outcomes(bids)], [0.6, 0.216], atol=1e-3)
    vcg = Game(plain_market(3, 0.01, "vcg"), game.queries)
    np.testing.assert_allclose([2 * part[0] for part in vcg.outcomes(bids)], [0.6, 0.18], atol=1e-3)


@in_float64
def test_three_uniform_values_bid_the_log_of_one_plus_the_value():
    # Each type meets every pair of types, its own included, with the weights of the trapezoid rule.
    values = np.linspace(0, 1, 33)
    shares = np.r_[0.5, np.ones(31), 0.5] / 32
    rivals = np.broadcast_to(np.divmod(np.arange(33**2, dtype=np.int32), 33), (33, 2, 33**2))
    queries = Queries(rivals, np.zeros(rivals.shape), np.zeros((33, 33**2)), 33**2 * shares[rivals].prod(axis=1))
    gsp, vcg = (
        Game(dataclasses.replace(plain_market(33, 0.001, format), entry=3 * shares), queries)
        for format in ("gsp", "vcg")
    )
    play = best_responses(gsp, values, follow_path(gsp, values))
    assert play.regret.max() < MAX_REGRET
    np.testing.assert_allclose(np.exp(play.bids), np.log1p(values), rtol=0, atol=1e-3)
    np.testing.assert_allclose([play.spend.sum(), equilibrium(vcg, values).spend.sum()], 0.5, rtol=0, atol=1e-3)


@in_float64
def test_steady_scores_give_the_lowest_envy_free_bids():
    rivals = np.array([[1, 2], [0, 2], [0, 1]], np.int32)[..., None]
    game = Game(plain_market(3, 0.0), Queries(rivals, np.zeros((3, 2, 1)), np.zeros((3, 1)), np.ones((3, 1))))
    bids = np.exp(equilibrium(game, np.array([10.0, 4.0, 2.0])).bids)
    np.testing.assert_allclose(bids, [10, 3, 2], rtol=0, atol=1e-9)


@pytest.mark.parametrize("reserve", [cf.Reserve(0.0), cf.Reserve(0.17, rank_score=True)], ids=str)
def test_ranked_by_bid_alone_nobody_gains_in_auctions_that_are_run(fit, reserve):
    with pytest.warns(StructuralWarning, match="range of equilibria"):
        out = cf.evaluate(fit, cf.QualityScores(squash=0), reserve, draws=0)
    bids, market = out.summary().loc["bid", "counterfactual"].to_numpy(), fit.market(0)
    enters = (np.arange(64)[:, None] >> np.arange(6)) % 2
    chance = np.where(enters, market.entry, 1 - market.entry).prod(axis=1)
    scores = enters * np.exp(np.average(market.score, weights=market.entry))
    for own, value in enumerate(fit.valuations()["estimate"]):
        profits = []
        for bid in (bids[own], *(0.999 * bids), *(1.001 * bids)):
            tried = np.where(np.arange(6) == own, bid, bids)
            _, effect, price = allocate(Steps.of("gsp", market.effects), tried, scores, 0.0, reserve.price)
            profits.append(chance @ (effect * (value - price))[:, own])
        assert max(profits) <= 1.01 * profits[0] + 1e-9


@in_float64
def test_extreme_shocks_fall_on_any_entrants(fit):
    # When scores hardly vary, a rival's rarest shocks decide a value, so it matters which queries they fall in.
    market, rng, met = fit.market(0), np.random.default_rng(0), []
    for _ in range(150):
        queries = fit.traffic.queries(market, rng)
        met.append(np.asarray(queries.rivals)[1, 0, np.asarray(queries.shocks)[1, 0].argmin()] == 0)
    assert np.mean(met) == pytest.approx(market.entry[0], abs=0.12)


@pytest.mark.parametrize("format", ["gsp", "vcg", "pay_per_bid"])
@in_float64
def test_expected_curves_and_their_slopes_match_brute_force(fit, format):
    market = dataclasses.replace(fit.market(0), format=format, reserve=0.9 * fit.bids.min(), rank_reserve=0.1)
    game, rng, bids = Game(market, fit.game(0).queries), np.random.default_rng(0), np.log(fit.bids)
    own, shared = rng.standard_normal((200_000, 6)), rng.standard_normal((200_000, 1))
    scores = np.exp(market.score + market.spread * own + market.query_spread * shared)
    scores *= rng.random(own.shape) < market.entry
    _, effect, price = allocate(Steps.of(format, market.effects), fit.bids, scores, market.reserve, 0.1)
    clicks = effect * market.clickability * np.exp(market.tilt * own + market.query_tilt * shared)
    np.testing.assert_allclose(game.outcomes(bids), [clicks.mean(axis=0), (clicks * price).mean(axis=0)], rtol=0.03)
    near = np.stack([game.curves(bids, bids[:, None] + step) for step in (-1e-5, 1e-5)])
    slopes = np.diff(near, axis=0)[0, :, :, 0]
    np.testing.assert_allclose(fit.bids * np.exp(game.margins(bids)[0]), slopes[1] / slopes[0], rtol=1e-5)
    moved = np.stack([game.margins(bids + 1e-7 * step)[0] for step in np.eye(6)], axis=1)
    np.testing.assert_allclose(game.margin_slopes(bids), (moved - game.margins(bids)[0][:, None]) / 1e-7, atol=1e-4)


def test_primitives_and_values_are_recovered(fit, log):
    summary, values = fit.summary(0.999), fit.valuations(0.999)
    assert fit.diagnostics().ok
    for row, truth in {"position[2]": 0.6, "position[3]": 0.3, "score_signal": 0.6, "query_sd": 0.3}.items():
        assert summary.loc[row, "lower"] < truth < summary.loc[row, "upper"]
    truth = log.groupby("advertiser")["value"].first().to_numpy()
    np.testing.assert_allclose(values["estimate"], truth, rtol=0.02)
    assert ((values["lower"] < truth) & (truth < values["upper"])).all()


@pytest.mark.parametrize(
    "scenario",
    [
        auctions.AuctionFormat("vcg"),
        auctions.AuctionFormat("pay_per_bid"),
        auctions.QualityScores(squash=0.5),
        auctions.QualityScores(relative={"ad02": 0.5}),
        auctions.Reserve(1.7),
        auctions.Reserve(0.15, rank_score=True),
        auctions.Slots(2),
        auctions.RemoveBidder("ad03"),
    ],
    ids=str,
)
def test_predicted_revenue_is_within_two_percent_of_the_truth(fit, log, scenario):
    out = cf.evaluate(fit, scenario, draws=20)
    assert out.converged.all()
    assert total(out, world="baseline") == pytest.approx(realised_revenue(log), rel=0.02)
    assert total(out) == pytest.approx(
        realised_revenue(datasets.simulate_search(**DESIGN, scenarios=[scenario])), rel=0.02
    )
    assert total(out, "welfare") == pytest.approx(total(out) + total(out, "bidder_surplus"), rel=0.01)


def test_no_change_changes_nothing_and_fixed_bids_differ_from_equilibrium(fit):
    summary = cf.evaluate(fit, draws=10).summary()
    assert (summary["change"].abs() < 1e-4 * summary["baseline"]).all()
    out = cf.evaluate(fit, cf.AuctionFormat("vickrey"), draws=0)
    assert total(out, "revenue_at_fixed_bids") < 0.9 * total(out)
    np.testing.assert_allclose(out.summary().loc["bid", "counterfactual"], fit.valuations()["estimate"], rtol=0.02)


def test_with_one_slot_gsp_is_vcg_and_bids_are_values(fit):
    gsp, vcg = (cf.evaluate(fit, cf.Slots(1), cf.AuctionFormat(name), draws=0).summary() for name in ("gsp", "vcg"))
    pd.testing.assert_frame_equal(gsp, vcg)


def test_more_slots_bring_more_clicks(fit):
    out = cf.evaluate(fit, cf.Slots(4, effects=[0.1]), draws=0)
    assert total(out, "total_clicks", "change") > 0
    assert "Total clicks rise by" in " ".join(out.headline())
    assert "average rate" in " ".join(cf.evaluate(fit, cf.Slots(4), draws=0).assumptions)


def relogged(log, bids, scores):
    """The log as it would be with other bids or scores."""
    table = log.assign(bid=bids, score=scores)
    place = (table["bid"] * table["score"]).groupby(table["query"]).rank(ascending=False).astype(int)
    rate = 0.2 * np.array([0, 1, 0.6, 0.3, 0, 0, 0])[place]
    return table.assign(position=place.where(place <= 3, 0), clicks=np.random.default_rng(0).random(len(log)) < rate)


def test_an_advertiser_who_always_wins_gets_bounds(log):
    fit = svi(relogged(log, log["bid"].mask(log["advertiser"] == "ad01", 100.0), log["score"]))
    values = fit.valuations()
    assert list(values.index[~values["identified"]]) == ["ad01"]
    np.testing.assert_allclose(values.loc["ad01", ["estimate", "lower", "upper"]].astype(float), [np.nan, 100, np.inf])
    with pytest.warns(StructuralWarning, match="only bounded"):
        low = cf.evaluate(fit, cf.AuctionFormat("vcg"), draws=0)
    high = cf.evaluate(fit, cf.AuctionFormat("vcg"), draws=0, values={"ad01": 200})
    assert total(high) == pytest.approx(total(low), rel=1e-3)
    assert total(high, "welfare") > 1.5 * total(low, "welfare")
    assert fit.plot().axes


def test_with_fixed_scores_bounds_hold_the_values_and_the_revenue_under_vcg():
    log, vcg = (datasets.simulate_search(**(DESIGN | STEADY), format=format) for format in ("gsp", "vcg"))
    fit = svi(log)
    values, truth = fit.valuations(), log.groupby("advertiser")["value"].first().to_numpy()
    assert fit.diagnostics().ok
    assert not values["identified"].any()
    assert ((values["bid"] <= values["lower"]) & (values["lower"] <= truth + 1e-9) & (truth <= values["upper"])).all()
    assert np.isinf(values["upper"]).sum() == 1
    with problems_allowed():
        unchanged, out = (cf.evaluate(fit, cf.AuctionFormat(format), draws=20) for format in ("gsp", "vcg"))
    assert total(unchanged, world="change_lower") == total(unchanged, world="change_upper") == 0
    change = realised_revenue(vcg) - realised_revenue(log)
    assert total(out, world="change_lower") < change < total(out, world="change_upper")


def test_small_own_shocks_are_told_from_a_large_shared_one(log):
    rng = np.random.default_rng(0)
    shocks = 0.02 * rng.standard_normal(len(log)) + 0.4 * rng.standard_normal(DESIGN["queries"])[log["query"]]
    fit = svi(relogged(log, 1 + 0.03 * log["advertiser"].cat.codes, np.exp(shocks)), auctions.PositionAuction("vcg"))
    np.testing.assert_allclose(fit.summary()["estimate"].filter(like="score_sd"), 0.02, rtol=0.03)
    assert fit.diagnostics().ok


def test_row_order_changes_nothing_and_units_only_the_draws(log):
    values = svi(log).valuations()
    pd.testing.assert_frame_equal(svi(log.sample(frac=1, random_state=0)).valuations(), values, check_exact=True)
    rescaled = svi(log.assign(bid=100 * log["bid"], score=7 * log["score"], query=-log["query"])).valuations()
    assert (rescaled["estimate"] / 100 - values["estimate"]).abs().le((values["upper"] - values["lower"]) / 8).all()


def test_a_seed_repeats_whatever_the_thread_count(fit, monkeypatch):
    threaded = cf.evaluate(fit, cf.QualityScores(to="clickability"), draws=8, seed=3).summary()
    monkeypatch.setattr("structural.auctions.position.fits.map_threads", lambda work, items, _: list(map(work, items)))
    pd.testing.assert_frame_equal(
        cf.evaluate(fit, cf.QualityScores(to="clickability"), draws=8, seed=3).summary(), threaded, check_exact=True
    )


def test_the_fit_plots_opens_in_arviz_and_survives_saving(fit, tmp_path):
    structural.save(fit, tmp_path / "fit")
    loaded = structural.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(*(cf.evaluate(f, cf.Remove("ad01"), draws=4).summary() for f in (fit, loaded)))
    assert len(arviz.summary(fit.idata, kind="stats")) == len(fit.summary())
    assert fit.idata["predictions"]["value"].shape == (4, 100, 6)
    assert len(fit.plot().axes) == 2
    assert fit.posterior_predictive(50).diagnostics().ok
    curve = fit.click_curve("ad01", draws=5)
    assert curve["clicks"].is_monotonic_increasing
    assert (curve.summary()["lower"] <= curve.summary()["upper"]).all()


def first_row(log, **values):
    table, row = log.copy(), log.index[log["position"] == 1][0]
    for column, value in values.items():
        table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda log: first_row(log, bid=9.0), "standing bids"),
        (lambda log: first_row(log, bid=0.0), "above zero"),
        (lambda log: first_row(log, score=np.nan), "missing"),
        (lambda log: first_row(log, position=2), "no gap or repeat"),
        (lambda log: first_row(log, clicks=-1), "whole numbers"),
        (lambda log: pd.concat([log, log.head(1)]), "more than once"),
        (lambda log: log.assign(clicks=1), "not shown have clicks"),
        (lambda log: log.assign(clicks=0), "no clicks"),
        (lambda log: log[log["position"] > 0], "losers"),
        (lambda log: log.assign(score=1.0), "do not follow bid times score"),
        (lambda log: log.drop(columns="score"), "'score', which does not exist"),
    ],
)
def test_a_bad_log_is_refused(log, spoil, message):
    with pytest.raises(DataError, match=message):
        svi(spoil(log))


def test_bad_rules_are_refused(fit, log):
    with pytest.raises(DataError, match="under the reserve"):
        svi(log, auctions.PositionAuction(reserve=2.0))
    for scenario, message in [
        (cf.Remove("ad1"), "Did you mean 'ad01'"),
        (cf.Slots(5, effects=[0.1]), "needs 2 numbers"),
        (cf.Slots(4, effects=[0.9]), "more clicks"),
        (cf.Bidders(3), "not a scenario for PositionAuction"),
        (cf.AuctionFormat("first_price"), "pay_per_bid"),
    ]:
        with pytest.raises(DataError, match=message):
            cf.evaluate(fit, scenario, draws=0)
    with pytest.raises(DataError, match="below the observed one"):
        auctions.PositionAuction(reserve=0.5).check_scenarios(auctions.SearchLog(log), [cf.Reserve(0.4)])
