"""Counterfactuals, against the two worlds solved by brute force."""

import numpy as np
import pandas as pd
import pytest
from dynamic_cases import (
    ACTIONS,
    PRICES,
    STATES,
    STEPS,
    TRUTH,
    controlled,
    machine,
    machine_arrays,
    machine_utility,
    normal_priors,
    panel,
    steady_state,
    value_iteration,
)
from scipy.special import logsumexp, softmax

import structural
from structural import DataError, dynamic
from structural import counterfactual as cf

SUBSIDY = cf.ParameterChange(by={"replace": -1.0}, subsidy=True)


@pytest.fixture(scope="module")
def fit():
    return machine().fit(panel(machine().simulate(TRUTH, 100, 20)), "mle")


def brute_force(before, after, steps=STEPS, paid=0.0):
    """The changes in replacement, surplus and subsidy from the old steady state, and the path of replacement."""
    (old, old_moves), (new, new_moves) = machine_arrays(before), machine_arrays(after, steps)
    (was, old_policy), (now, policy) = value_iteration(old, old_moves, 0.9), value_iteration(new, new_moves, 0.9)
    start, chain = steady_state(old_policy, old_moves), controlled(policy, new_moves)
    path = np.array([start @ np.linalg.matrix_power(chain, period) for period in range(400)])
    cost = 0.1 * 0.9 ** np.arange(400) @ path @ (paid * policy[2] * np.tile(STATES["price"], 8))
    return path[-1] @ policy[2] - start @ old_policy[2], 0.1 * start @ (now - was), cost, path @ policy[2]


def test_each_draw_of_a_subsidy_is_solved_again(fit):
    out, draws = cf.evaluate(fit, SUBSIDY, draws=3, money={"replace": 700}), fit.parameter_draws(3)
    change = {name: out.idata.posterior[name].sel(world="change").squeeze() for name in out.quantities}
    for draw in range(3):
        point = {name: draws[name][draw] for name in TRUTH}
        share, surplus, cost, _ = brute_force(point, point | {"replace": point["replace"] - 1}, paid=1.0)
        found = {name: values[draw] for name, values in change.items()}
        assert float(found["share"].sel(item="replace")) == pytest.approx(share, rel=1e-7)
        money = [
            float(found[name]) * point["replace"] / 700 for name in ("consumer_surplus", "subsidy_cost", "welfare")
        ]
        np.testing.assert_allclose(money, [surplus, cost, surplus - cost], rtol=1e-7)
    assert (change["welfare"] < 0).all() and out.normalisation is None and out.converged.all()


def test_a_small_subsidy_is_a_pure_transfer(fit):
    change = cf.evaluate(fit, cf.ParameterChange(by={"replace": -1e-4}, subsidy=True), draws=0).summary()["change"]
    assert abs(change["welfare", "all"]) < 1e-4 * change["subsidy_cost", "all"]


def test_scenarios_compose_and_the_path_reaches_the_new_steady_state():
    solution, steps = machine().solve(TRUTH), [0.6, 0.3, 0.1]
    scenarios = (cf.TransitionChange(increments=steps), cf.ParameterChange(relative={"upkeep": 0.5}), SUBSIDY)
    out = cf.evaluate(solution, *scenarios)
    share, surplus, cost, path = brute_force(TRUTH, TRUTH | {"upkeep": 0.525, "replace": 2.5}, steps, paid=1.0)
    found = out.summary()["change"][[("share", "replace"), ("consumer_surplus", "all"), ("subsidy_cost", "all")]]
    np.testing.assert_allclose(found, [share, surplus, cost], rtol=1e-7)
    np.testing.assert_allclose(out.path().loc["counterfactual", "share of replace"], path[:120], rtol=1e-7)
    assert "normalised" in repr(out) and "normalised" in out._repr_html_() and len(out.path().plot().axes) == 5
    matrices = dict(zip(ACTIONS, machine_arrays(TRUTH, steps)[1], strict=True))
    whole = cf.TransitionChange(to=matrices).apply(solution.specification)
    np.testing.assert_allclose(whole.chain.weights[whole.chain.row_of[0]], matrices["keep"])


def test_what_is_said_of_normalisation_is_true():
    """Adding `h - discount * E h` to utility leaves choices alone. Answers without the note must not move either."""
    shift = np.random.default_rng(0).normal(size=24)
    extra = shift - 0.9 * machine_arrays(TRUTH)[1] @ shift

    def shifted(p, state):
        return [own + more for own, more in zip(machine_utility(p, state).values(), extra, strict=True)]

    solutions = machine().solve(TRUTH), machine(utility=shifted).solve(TRUTH)
    for scenario in (SUBSIDY, cf.TransitionChange(increments=[0.6, 0.3, 0.1])):
        first, second = (cf.evaluate(solution, scenario, SUBSIDY) for solution in solutions)
        is_same = np.allclose(first.summary()["change"], second.summary()["change"])
        assert is_same == (first.normalisation is None) == (scenario is SUBSIDY)


def test_a_finite_life_with_two_types_adds_up_by_hand():
    truth = TRUTH | {"upkeep": [0.2, 0.6], "type_share": [0.3, 0.7]}
    out = cf.evaluate(machine(horizon=4, types=2, varying=["upkeep"]).solve(truth), SUBSIDY)
    surplus, cost, annuity = np.zeros(2), 0.0, (0.9 ** np.arange(4)).sum()
    for upkeep, share in zip(truth["upkeep"], truth["type_share"], strict=True):
        for world in (0, 1):
            (utility, moves), values, paid = (
                machine_arrays(TRUTH | {"upkeep": upkeep, "replace": 3.5 - world}),
                *np.zeros((2, 24)),
            )
            for _ in range(4):
                worth = utility + 0.9 * moves @ values
                values, policy = logsumexp(worth, axis=0), softmax(worth, axis=0)
                paid = world * policy[2] * np.tile(STATES["price"], 8) + 0.9 * controlled(policy, moves) @ paid
            surplus[world] += share * values[0] / annuity
            cost += share * paid[0] / annuity
    np.testing.assert_allclose(out.summary().loc[("consumer_surplus", "all"), ["baseline", "counterfactual"]], surplus)
    assert out.summary().loc[("subsidy_cost", "all"), "change"] == pytest.approx(cost)


def test_units_that_join_a_finite_horizon_late_count_from_their_own_first_period():
    model = machine(horizon=6)
    table = model.simulate(TRUTH, 300)
    table = table[table["period"] >= np.where(table["unit"] == 0, 0, 2 + table["unit"] % 2)]
    fit = model.fit(panel(table), "mle")
    point, firsts = fit.summary()["estimate"], table.groupby("unit").first()
    where = pd.MultiIndex.from_frame(firsts[["period", "wear", "price"]])
    was, now = (model.solve(point - [0, 0, cut]).values()["value"][where].sum() for cut in (0, 1))
    change = cf.evaluate(fit, SUBSIDY, draws=0).summary()["change"]["consumer_surplus", "all"]
    assert change == pytest.approx((now - was) / ((1 - 0.9 ** (6 - firsts["period"])) / 0.1).sum())
    periods = fit.simulate(500).groupby("unit")["period"]
    assert periods.min().mean() == pytest.approx(2.5, abs=0.15) and (periods.max() == 5).all()


def test_with_exit_for_good_the_change_finds_firms_still_alive():
    model = dynamic.DynamicChoice(
        lambda p, state: {"stay": p["profit"], "exit": 0.0},
        lambda state, action: "gone" if action == "exit" else state,
        0.9,
        normal_priors("profit"),
        states=["active", "gone"],
        actions=["stay", "exit"],
        available=lambda state: {"stay": state == "active"},
    )
    out = cf.evaluate(model.solve({"profit": -0.1}), cf.ParameterChange(by={"profit": 0.2}))
    assert out.summary().loc[("consumer_surplus", "all"), "change"] > 0.05
    stay = out.path().loc[("baseline", 0), "share of stay"]
    assert out.summary().loc[("share", "stay"), "baseline"] == pytest.approx(0.1 * stay / (1 - 0.9 * stay))
    assert "for good" in repr(out)
    with pytest.raises(DataError, match="for good"):
        model.solve({"profit": -0.1}).demand_curve("profit", [0, 1])


def test_an_outcome_survives_saving_and_repeats(fit, tmp_path):
    out = cf.evaluate(fit, SUBSIDY, draws=50, seed=3)
    structural.save(out, tmp_path / "out")
    loaded = structural.load(tmp_path / "out")
    pd.testing.assert_frame_equal(loaded.path().summary(), out.path().summary())
    pd.testing.assert_frame_equal(loaded.summary(), cf.evaluate(fit, SUBSIDY, draws=50, seed=3).summary())
    assert loaded.plot().axes and any("Welfare falls" in sentence for sentence in loaded.headline())


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda fit: cf.evaluate(fit, cf.ParameterChange(by={"replce": 1})), "Did you mean 'replace'"),
        (lambda fit: cf.evaluate(fit, cf.ParameterChange(to={"discount_factor": 1})), "below 1"),
        (lambda fit: cf.evaluate(fit, cf.ParameterChange(to={"replace": np.nan})), "finite numbers"),
        (lambda fit: cf.evaluate(fit, cf.Remove("keep")), "not Remove"),
        (lambda fit: cf.evaluate(fit), "at least one scenario"),
        (lambda fit: cf.evaluate(fit, SUBSIDY, money="cash"), "money='cash'"),
        (lambda fit: cf.evaluate(fit, cf.TransitionChange(to={"price": 2 * PRICES})), "sum to one"),
        (lambda fit: cf.evaluate(fit, cf.TransitionChange(to={"price": dynamic.Frequencies()})), "needs data"),
        (lambda fit: cf.TransitionChange(increments=[0.5, 0.4]), "sum to 0.9"),
        (lambda fit: cf.ParameterChange(to={"replace": 1}, by={"replace": 1}), "twice"),
    ],
)
def test_a_bad_scenario_is_explained(fit, ask, words):
    with pytest.raises(DataError, match=words):
        ask(fit)
