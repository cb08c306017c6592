"""First-price counterfactuals, given exact values, against closed forms and brute force."""

import numpy as np
import pytest
from auctions_helpers import kernel_fit, total, uniform_revenue, with_true_values
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from structural import DataError, StructuralWarning, datasets
from structural import counterfactual as cf
from structural.auctions.sealed.equilibrium import MAX_REGRET, bid_functions, first_price_outcomes
from structural.auctions.sealed.ranks import RANKS
from structural.auctions.sealed.second_price import second_price_outcomes


def point(fit, *scenarios, **options):
    return cf.evaluate(fit, *scenarios, draws=0, **options)


@pytest.fixture(scope="module")
def uniform():
    return with_true_values(kernel_fit(datasets.simulate_bids(200, 3), bidder="bidder"), lambda u: u)


@pytest.fixture(scope="module")
def unequal():
    table = datasets.simulate_bids(300, {"weak": 1, "strong": 1}, {"weak": [0, 1], "strong": [0, 2]})
    return with_true_values(kernel_fit(table), lambda u: 2 * u, lambda u: u)


@pytest.mark.parametrize("bidders", [2, 3, 5])
@pytest.mark.parametrize("reserve", [0.0, 0.37, 0.5])
@pytest.mark.parametrize("format", ["first_price", "second_price"])
def test_uniform_revenue_has_its_closed_form(uniform, bidders, reserve, format):
    out = point(uniform, cf.Bidders(bidders), cf.Reserve(reserve), cf.AuctionFormat(format))
    assert total(out) == pytest.approx(uniform_revenue(bidders, reserve), abs=1e-6)
    assert total(out, "sale_probability") == pytest.approx(1 - reserve**bidders, abs=1e-6)
    assert total(out, "welfare") == pytest.approx(bidders / (bidders + 1) * (1 - reserve ** (bidders + 1)), abs=1e-6)
    assert total(out, world="baseline") == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize(("outside", "best"), [(None, 0.5), (0.3, 0.65)])
def test_the_best_reserve_is_myersons(uniform, outside, best):
    found = uniform.reserve_curve(draws=0, outside_value=outside).best().iloc[0, 0]
    assert found == pytest.approx(best, abs=1e-3)
    finer = uniform.reserve_curve(reserves=found + np.array([-5e-4, 0, 5e-4]), draws=0, outside_value=outside)
    assert finer.best().iloc[0, 0] == pytest.approx(best, abs=1e-6)


def test_a_lone_bidder_pays_the_reserve(uniform):
    assert total(point(uniform, cf.Bidders(1), cf.Reserve(0.4))) == pytest.approx(0.4 * 0.6, abs=1e-6)
    with pytest.warns(StructuralWarning, match="sell for nothing"):
        assert total(point(uniform, cf.Bidders(1))) == pytest.approx(0, abs=1e-6)


def test_removing_a_bidder_who_is_in_every_auction_leaves_one_fewer(uniform):
    assert total(point(uniform, cf.Remove(0))) == pytest.approx(1 / 3, abs=1e-6)


@pytest.mark.parametrize("power", [0.5, 2.0])
def test_simulated_bids_follow_the_power_law(power):
    table = datasets.simulate_bids(200, 4, stats.powerlaw(power))
    np.testing.assert_allclose(table["bid"], table["value"] * 3 * power / (3 * power + 1), atol=1e-6)


def test_simulated_bids_under_a_reserve_have_their_closed_form():
    table = datasets.simulate_bids(200, 3, reserve=0.5)
    np.testing.assert_allclose(table["bid"], 2 * table["value"] / 3 + 0.5**3 / (3 * table["value"] ** 2), atol=1e-6)


def test_unequal_uniform_bidders_bid_their_closed_form():
    strategies = bid_functions(np.stack([RANKS, 2 * RANKS]), np.array([1, 1]), 0.0)
    for (values, bids), k, top in zip(strategies, (0.75, -0.75), (1, 2), strict=True):
        at = top * np.array([0.25, 0.5, 0.75, 1.0])
        np.testing.assert_allclose(np.interp(at, values, bids), at / (1 + np.sqrt(1 - k * at**2)), atol=1e-5)


def test_first_price_beats_second_price_for_unequal_uniform_bidders(unequal):
    out = point(unequal, cf.AuctionFormat("second price"))
    assert total(out, world="baseline") == pytest.approx(0.459005055702835, abs=1e-4)
    assert total(out) == pytest.approx(5 / 12, abs=1e-6)
    assert total(out, "win_probability", item="weak") == pytest.approx(0.25, abs=1e-6)


def test_a_preference_that_evens_the_bidders_gives_the_symmetric_auction(unequal):
    # The weak bidder's doubled bid is distributed as the strong one's, and it pays half of it.
    out = point(unequal, cf.BidPreference({"weak": 1.0}))
    assert total(out) == pytest.approx(0.5 * 2 / 3 + 0.5 * 1 / 3, abs=1e-4)
    assert total(out, "win_probability", item="weak") == pytest.approx(0.5, abs=1e-4)


def test_a_set_aside_with_entry_is_an_auction_among_the_weak(unequal):
    out = point(unequal, cf.SetAside("weak"), cf.Bidders(add={"weak": 2}), cf.Reserve(0.5))
    assert total(out) == pytest.approx(uniform_revenue(3, 0.5), abs=1e-6)
    with pytest.raises(DataError, match="dictionary of numbers"):
        point(unequal, cf.Bidders(3))


@given(st.integers(1, 5), st.integers(1, 5), st.floats(0, 1.6), st.floats(0.2, 0.8))
def test_the_solver_gives_revenue_equivalence_when_groups_are_alike(first, second, reserve, spread):
    values = np.tile(stats.lognorm(spread).ppf(np.clip(RANKS, 1e-5, 1 - 1e-5)), (1, 2, 1))
    game = (values, np.zeros((1, 2)), np.array([first, second]), np.array([reserve]))
    solved, regret = first_price_outcomes(*game)
    assert regret[0] < MAX_REGRET
    np.testing.assert_allclose(solved, second_price_outcomes(*game), rtol=3e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("counts", "supports", "reserve"),
    [((2, 2), ([0, 1], [0, 2]), 0.0), ((3, 1), ([0, 1], [0.5, 1.5]), 0.0), ((1, 1), ([0, 1], [0, 2]), 0.6)],
)
def test_no_simulated_bidder_gains_by_deviating_and_revenue_is_what_they_pay(counts, supports, reserve):
    groups = dict(zip("ab", counts, strict=True))
    table = datasets.simulate_bids(100_000, groups, dict(zip("ab", supports, strict=True)), reserve=reserve)
    tried = np.linspace(reserve, table["bid"].max(), 300)
    for group in groups:
        own = table[table["group"] == group]
        rivals = table[table["bidder"] != own["bidder"].max()] if not reserve else table[table["group"] != group]
        best = np.sort(rivals.groupby("auction")["bid"].max().reindex(range(100_000), fill_value=-1.0))
        for value, bid in own[["value", "bid"]].to_numpy()[:25]:
            profits = (value - np.append(bid, tried)) * np.searchsorted(best, np.append(bid, tried)) / best.size
            assert profits.max() - profits[0] < 3e-3
    values = np.array([[low + (high - low) * RANKS for low, high in supports]])
    (_, won, surplus), _ = first_price_outcomes(values, np.zeros((1, 2)), np.array(counts), np.array([reserve]))
    assert (won - surplus).sum() == pytest.approx(table.groupby("auction")["bid"].max().sum() / 100_000, abs=3e-3)
