"""Every estimator, against simulated truth and against formulas written out here."""

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from conftest import compilations, problems_allowed
from dynamic_cases import (
    ACTIONS,
    PRICES,
    STEPS,
    TRUTH,
    bus_data,
    machine,
    machine_arrays,
    machine_utility,
    normal_priors,
    panel,
    value_iteration,
    within_errors,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit, softmax
from scipy.stats import beta as beta_distribution
from scipy.stats import norm

import structural
from structural import ConvergenceError, DataError, datasets, dynamic
from structural.dynamic.parameters import _Beta
from structural.numerics import threads
from structural.numerics.precision import in_float64


@pytest.fixture(scope="module")
def buses():
    return datasets.simulate_buses(60, 100, replacement_cost=7.0, maintenance=4.0)


@pytest.fixture(scope="module")
def bus_fit(buses):
    return dynamic.BusEngine().fit(bus_data(buses), "mle")


@pytest.fixture(scope="module")
def machines():
    return machine().simulate(TRUTH, 400, 25)


@pytest.fixture(scope="module")
def machine_fit(machines):
    return machine(estimated=True).fit(panel(machines), "mle")


def test_a_discount_factor_of_zero_is_a_static_logit(buses):
    fit = dynamic.BusEngine(90, 0.0).fit(bus_data(buses), "mle", covariance="hessian")
    rows = buses[buses["month"] > 0]
    x, beta = np.column_stack([-np.ones(len(rows)), 0.001 * rows["state"]]), np.zeros(2)
    for _ in range(30):
        p = expit(x @ beta)
        information = x.T * (p * (1 - p)) @ x
        beta += np.linalg.solve(information, x.T @ (rows["decision"] - p))
    np.testing.assert_allclose(fit.summary()["estimate"], beta, rtol=1e-8)
    np.testing.assert_allclose(fit.summary()["std_error"], np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-5)


@pytest.mark.parametrize(
    ("cost", "scale", "truth"),
    [
        ("square_root", 0.01, {"maintenance": 3.0}),
        ("quadratic", 0.001, {"maintenance": 2.0, "maintenance_quadratic": 0.1}),
    ],
)
def test_other_costs_enter_as_documented(cost, scale, truth):
    state = np.arange(12)
    upkeep = 0.03 * np.sqrt(state) if cost == "square_root" else 0.002 * state + 0.0001 * state**2
    solution = dynamic.BusEngine(12, 0.0, cost=cost, scale=scale, increments=STEPS).solve(
        truth | {"replacement_cost": 2}
    )
    np.testing.assert_allclose(solution.policy()["replace"], expit(upkeep - 2))


def test_three_actions_and_two_variables_are_recovered_with_their_transitions(machine_fit):
    within_errors(machine_fit, TRUTH)
    moves = machine_fit.transition_probabilities().summary()
    # Many moves end at the top of the grid, where plain frequencies would understate the steps.
    truth = np.append(STEPS, PRICES[PRICES > 0])
    assert (np.abs(moves["estimate"] - truth) < 3.5 * moves["std_error"]).all()


def test_increments_cut_off_at_both_ends_get_their_maximum_likelihood_estimate():
    def model(rule):
        return dynamic.DynamicChoice(lambda p: [0.0, p["a"]], rule, 0.5, normal_priors("a"), states=4, actions=2)

    table = model(dynamic.Increments({-1: 0.3, 0: 0.2, 1: 0.3, 2: 0.2})).simulate({"a": 0.0}, 200, 20)
    before, after = table["state"][table["period"] < 19].to_numpy(), table["state"][table["period"] > 0].to_numpy()
    hits = np.clip(before[:, None] + np.arange(-1, 3), 0, 3) == after[:, None]
    best = minimize(lambda z: -np.log(hits @ softmax(np.append(z, 0))).mean(), np.zeros(3), tol=1e-10)
    evidence = model(dynamic.Increments(falls=True)).specify(panel(table, "state").panel)[0].evidence
    np.testing.assert_allclose(evidence.frequencies, softmax(np.append(best.x, 0)), atol=1e-5)


def test_two_step_errors_allow_for_the_transitions_as_the_full_likelihood_does():
    """When wear is rare, much of what is known about upkeep hangs on the transitions."""
    data = bus_data(
        datasets.simulate_buses(20, 400, replacement_cost=8, maintenance=300, increments=[0.97, 0.03], states=8)
    )
    model = dynamic.BusEngine(8)
    with problems_allowed():
        known = model.fit(data, "mle", covariance="hessian").summary()
    two_step, full = (model.fit(data, "mle", likelihood=kind).summary() for kind in ("two-step", "full"))
    np.testing.assert_allclose(two_step["std_error"], full["std_error"], rtol=0.01)
    assert two_step.loc["maintenance", "std_error"] > 1.03 * known.loc["maintenance", "std_error"]


def test_clustered_errors_match_the_sandwich_written_out(machines):
    fit = machine().fit(panel(machines), "mle")
    point, state = fit.summary()["estimate"], machines["wear"] * 3 + machines["price"].map({0.8: 0, 1.0: 1, 1.4: 2})

    def by_unit(theta):
        policy = value_iteration(*machine_arrays(dict(zip(point.index, theta, strict=True))), 0.9)[1]
        return np.bincount(machines["unit"], np.log(policy[machines["action"].map(ACTIONS.index), state]))

    def scores(theta):
        return np.array([by_unit(theta + step) - by_unit(theta - step) for step in 1e-4 * np.eye(3)]) / 2e-4

    theta = point.to_numpy()
    bread = np.linalg.inv([(scores(theta + h) - scores(theta - h)).sum(axis=1) / 2e-3 for h in 1e-3 * np.eye(3)])
    sandwich = bread @ scores(theta) @ scores(theta).T @ bread.T
    np.testing.assert_allclose(fit.summary()["std_error"], np.sqrt(np.diag(sandwich)), rtol=1e-4)


def test_pseudo_likelihood_converges_to_the_mle_and_one_step_comes_close(machines, machine_fit):
    mle, model = machine_fit.summary(), machine(estimated=True)
    npl, ccp = (model.fit(panel(machines), method).summary() for method in ("npl", "ccp"))
    np.testing.assert_allclose(npl["estimate"], mle["estimate"], rtol=1e-7)
    assert ((ccp["estimate"] - mle["estimate"]).abs() < 0.3 * mle["std_error"]).all()
    np.testing.assert_allclose([npl["std_error"], ccp["std_error"]], [mle["std_error"]] * 2, rtol=0.05)


def test_one_step_scores_are_the_effect_of_one_more_choice_on_the_estimate(machines):
    """The sandwich of a one-step fit, against refits that each leave one unit out."""
    table, model = machines[machines["unit"] < 60], machine()
    fit = model.fit(panel(table), "ccp", steps=1)
    with problems_allowed():
        left_out = [model.fit(panel(table[table["unit"] != u]), "ccp", steps=1).estimates.estimate for u in range(60)]
    np.testing.assert_allclose(fit.summary()["std_error"], np.sqrt(59 * np.var(left_out, axis=0)), rtol=0.1)


def test_exit_for_good_is_recovered_with_the_transitions_of_those_still_active():
    def model(demand):
        return dynamic.DynamicChoice(
            lambda p, state: {"stay": p["slope"] * state["demand"] - p["cost"], "exit": 0.0},
            {"active": lambda state, action: state["active"] * (action == "stay"), "demand": demand},
            0.9,
            normal_priors("slope", "cost"),
            states={"active": [1, 0], "demand": [1.0, 2.0, 3.0]},
            actions=["stay", "exit"],
            available=lambda state: {"stay": state["active"] == 1},
        )

    truth = {"slope": 0.6, "cost": 1.2}
    data = panel(model(PRICES).simulate(truth, 1000, 20).query("active == 1"), ["active", "demand"])
    fit = model(dynamic.Frequencies(by_action=False)).fit(data, "mle")
    within_errors(fit, truth)
    moves = fit.transition_probabilities().summary()
    assert (np.abs(moves["estimate"] - PRICES[PRICES > 0]) < 3.5 * moves["std_error"]).all()
    assert fit.posterior_predictive(100).diagnostics().ok
    with pytest.raises(DataError, match="by_action=False"):
        model(dynamic.Frequencies()).fit(data, "mle")


def test_the_numpyro_model_is_the_same_likelihood(machines):
    from numpyro.infer.util import log_density

    model, data = machine(), panel(machines)
    value = float(jax.jit(lambda values: log_density(model.numpyro_model, (data,), {}, values)[0])(TRUTH))
    prior = norm.logpdf(list(TRUTH.values()), scale=10).sum()
    assert value - prior == pytest.approx(model.log_likelihood(data, TRUTH).value, rel=1e-4)


@in_float64
def test_the_prior_of_the_transitions_is_a_beta_for_each_fraction(machines):
    priors = machine(estimated=True).prepare(panel(machines)).priors
    fractions = np.linspace(0.1, 0.9, priors.fractions.shape[1])
    found = jax.jit(lambda given: _Beta(*given).log_prob(fractions))(priors.fractions)
    np.testing.assert_allclose(found, beta_distribution.logpdf(fractions, *priors.fractions[:2]))


def test_parameters_that_the_data_cannot_tell_apart_are_named(machines):
    def utility(p, state):
        return {action: own + p["level"] for action, own in machine_utility(p, state).items()}

    with pytest.raises(ConvergenceError, match="'level'"):
        machine(utility=utility, priors=normal_priors(*TRUTH, "level")).fit(panel(machines), "mle")


def test_a_rule_that_the_data_follow_exactly_has_no_maximum():
    state = np.arange(200) % 10
    table = pd.DataFrame({"bus": 0, "month": range(200), "state": state + 1, "decision": state == 9})
    with pytest.raises(ConvergenceError):
        dynamic.BusEngine(12, 0.0).fit(bus_data(table), "mle")


@given(st.integers(0, 2**32 - 1), st.sampled_from(["words", "flags", "yes"]), st.sampled_from(["MS", "ME", "W", "QS"]))
def test_row_order_labels_and_dates_change_nothing(buses, bus_fit, seed, labels, frequency):
    names = {"words": [" Keep", "REPLACE"], "flags": [False, True], "yes": ["No", "Yes"]}[labels]
    table = buses.sample(frac=1, random_state=seed).assign(
        bus=lambda t: "bus " + t["bus"].astype(str),
        month=lambda t: pd.date_range("1990-01-01", periods=100, freq=frequency)[t["month"]],
        state=lambda t: t["state"].astype(np.float32),
        decision=lambda t: np.array(names)[t["decision"]],
    )
    with compilations() as seen:
        fit = dynamic.BusEngine().fit(bus_data(table), "mle")
    pd.testing.assert_frame_equal(fit.summary(), bus_fit.summary(), rtol=1e-8)
    assert not seen


def test_the_units_of_a_parameter_only_rescale_it(buses, bus_fit):
    fit = dynamic.BusEngine(scale=1e3).fit(bus_data(buses), "mle")
    np.testing.assert_allclose(fit.summary().mul([1, 1e6], axis=0), bus_fit.summary(), rtol=1e-5)


def test_draws_do_not_depend_on_the_number_of_threads(bus_fit, monkeypatch):
    first = bus_fit.policy().summary()
    monkeypatch.setattr("structural.numerics.batches.cores", lambda: 7)
    monkeypatch.setattr(threads, "_pool", lambda _: threads.ThreadPoolExecutor(1))
    pd.testing.assert_frame_equal(bus_fit.policy().summary(), first, check_exact=True)


def test_fitted_hazards_match_the_observed_ones(machine_fit):
    hazards = machine_fit.hazards().summary()
    error = np.sqrt(hazards["estimate"] * (1 - hazards["estimate"]) / hazards["count"])
    assert ((hazards["observed"] - hazards["estimate"]).abs() <= 4 * error).all()
    assert machine_fit.plot_hazards("price").axes[0].get_xlabel() == "price"


def test_a_fit_opens_in_arviz(machines):
    fit = machine().fit(panel(machines[machines["unit"] < 40]), "mle", draws=100)
    assert list(az.summary(fit.idata).index) == list(TRUTH)
    pointwise = fit.idata.log_likelihood["action"]
    assert fit.log_likelihood - float(pointwise.sum("row").mean()) == pytest.approx(1.5, abs=0.1)
    simulated, observed = fit.idata.posterior_predictive["action"], fit.idata.observed_data["action"]
    assert float(simulated.mean()) == pytest.approx(float(observed.mean()), abs=0.03)


def test_fits_survive_saving_and_need_only_a_users_own_function(bus_fit, machine_fit, tmp_path):
    structural.save(bus_fit, tmp_path / "bus")
    pd.testing.assert_frame_equal(structural.load(tmp_path / "bus").policy().summary(), bus_fit.policy().summary())
    structural.save(machine_fit, tmp_path / "own")
    bare = structural.load(tmp_path / "own")
    assert repr(bare) == repr(machine_fit)
    with pytest.raises(DataError, match="model="):
        bare.policy()
    for model in (machine(estimated=True), machine_utility):
        pd.testing.assert_frame_equal(
            pd.DataFrame(structural.load(tmp_path / "own", model=model).predict()), pd.DataFrame(machine_fit.predict())
        )
    with pytest.raises(DataError, match="other values"):
        structural.load(tmp_path / "own", model=lambda p, state: machine_utility(p | {"repair": 0.0}, state))
