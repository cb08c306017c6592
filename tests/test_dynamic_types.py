"""Latent types and estimated discount factors, against simulated truth."""

import numpy as np
import numpyro.distributions as dist
import pytest
from dynamic_cases import (
    ACTIONS,
    TRUTH,
    machine,
    panel,
    within_errors,
)

from structural import DataError
from structural.dynamic.estimation import identification_findings
from structural.dynamic.parameters import Layout
from structural.inference.estimates import Estimates

TYPES = {"upkeep": [0.15, 0.7], "repair": 1.6, "replace": 3.5, "type_share": [0.65, 0.35]}
TYPE_ROWS = {"upkeep[0]": 0.15, "upkeep[1]": 0.7, "repair": 1.6, "replace": 3.5}
TYPE_ROWS |= {"type_share[0]": 0.65, "type_share[1]": 0.35}


@pytest.fixture(scope="module")
def typed():
    return machine(types=2, varying=["upkeep"]).simulate(TYPES, 600, 30)


@pytest.fixture(scope="module")
def typed_fit(typed):
    return machine(estimated=True, types=2, varying=["upkeep"]).fit(panel(typed), "mle")


def test_two_types_are_recovered_and_units_are_classified(typed, typed_fit):
    within_errors(typed_fit, TYPE_ROWS)
    guess = typed_fit.type_probabilities().idxmax(axis=1)
    assert (guess == typed.groupby("unit")["type"].first()).mean() > 0.9
    npl = machine(estimated=True, types=2, varying=["upkeep"]).fit(panel(typed), "npl")
    np.testing.assert_allclose(npl.summary()["estimate"], typed_fit.summary()["estimate"], rtol=1e-6)


@pytest.mark.parametrize("method", ["mcmc", "svi"])
def test_with_much_data_the_posterior_is_the_likelihood(typed, typed_fit, method):
    model, mle = machine(estimated=True, types=2, varying=["upkeep"]), typed_fit.summary()
    fit = model.fit(panel(typed), method, warmup=150, draws=500)
    assert ((fit.summary()["estimate"] - mle["estimate"]).abs() < 0.25 * mle["std_error"]).all()
    np.testing.assert_allclose(fit.summary()["std_error"], mle["std_error"], rtol=0.15)
    moves = (own.transition_probabilities().summary()["std_error"] for own in (fit, typed_fit))
    np.testing.assert_allclose(*moves, rtol=0.15)


def test_predictions_with_types_multiply_out_to_the_likelihood(typed, typed_fit):
    predicted = typed_fit.predict(panel(typed.iloc[::-1]))
    assert predicted.index.equals(typed.index[::-1])
    chosen = predicted.sort_index().to_numpy()[np.arange(len(typed)), typed["action"].map(ACTIONS.index)]
    assert np.log(chosen).sum() == pytest.approx(typed_fit.log_likelihood, rel=1e-9)


def test_types_that_start_in_their_own_steady_states_need_saying_so():
    table = machine(types=2, varying=["upkeep"]).simulate(TYPES, 4000, 3, stationary=True)
    with pytest.raises(DataError, match="initial='stationary'"):
        machine(types=2, varying=["upkeep"]).fit(panel(table), "mle")
    within_errors(machine(types=2, varying=["upkeep"], initial="stationary").fit(panel(table), "mle"), TYPE_ROWS)


def test_a_sampler_that_switches_labels_is_put_back_in_order(typed_fit):
    draws, layout = typed_fit.parameter_draws(100), typed_fit.specification.layout
    flip = (np.arange(100) % 2 == 0)[:, None]
    mixed = draws | {name: np.where(flip, draws[name][:, ::-1], draws[name]) for name in ("upkeep", "type_share")}
    found = layout.sorted_types(mixed, typed_fit.parameter_draws(0), may_switch=True)
    np.testing.assert_array_equal(found["type_share"], draws["type_share"])


def test_a_discount_factor_and_a_finite_horizon_are_recovered():
    def terminal(p, state):
        return -0.5 * state["wear"]

    table = machine(discount_factor=0.7, horizon=8, terminal=terminal).simulate(TRUTH, 3000)
    model = machine(discount_factor="estimate", horizon=8, terminal=terminal)
    for method in ("mle", "ccp"):
        within_errors(model.fit(panel(table), method), TRUTH | {"discount_factor": 0.7})


def test_the_discount_factor_of_an_infinite_horizon_is_recovered():
    data = panel(machine(discount_factor=0.7).simulate(TRUTH, 3000, 30))
    within_errors(machine(discount_factor=dist.Beta(2, 2)).fit(data, "mle"), TRUTH | {"discount_factor": 0.7})


def test_the_interval_of_a_discount_factor_near_one_is_that_of_the_profile_likelihood():
    solution, at_top = machine(discount_factor=0.99).solve(TRUTH), []
    for seed in range(4):
        data = panel(solution.simulate(60, 20, seed=seed))
        fit = machine(discount_factor=dist.Beta(2, 2)).fit(data, "mle", covariance="hessian", draws=10_000)
        lower, upper = fit.summary().loc["discount_factor", ["lower", "upper"]]
        edge = machine(discount_factor=lower).fit(data, "mle")
        assert np.sqrt(2 * (fit.log_likelihood - edge.log_likelihood)) == pytest.approx(1.96, abs=0.05)
        assert upper > 0.999
        at_top.append("only from below" in fit.diagnostics())
    assert any(at_top) and not all(at_top)


def test_the_predictive_check_passes_two_types_and_fails_one(typed, typed_fit):
    assert typed_fit.posterior_predictive(200).diagnostics().ok
    pooled = machine(estimated=True).fit(panel(typed), "mle")
    assert "spread over units" in pooled.posterior_predictive(200).diagnostics()


def test_types_that_are_alike_are_flagged():
    layout = Layout((("a", ()),), False, 2, ("a",))
    draws = np.random.default_rng(0).normal([1.0, 1.1, 0.5, 0.5], 0.1, (1, 500, 4))
    assert "apart" in identification_findings(layout, Estimates.from_draws(layout.variables, draws))[0].message
    draws[..., 1] += 2.0
    assert not identification_findings(layout, Estimates.from_draws(layout.variables, draws))
