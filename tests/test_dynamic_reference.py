"""Rust's buses, against ruspy, the published table and quadrature."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import shared_file
from dynamic_cases import (
    bus_data,
    reference,
)

from structural import counterfactual as cf
from structural import datasets, dynamic


def buses(groups, **options):
    return datasets.rust_buses(groups, folder=shared_file("data/zurcher"), **options)


def fitted(name, **options):
    data = bus_data(buses(4 if "_g4" in name else (1, 2, 3, 4)), increment=None if "floor" in name else "increment")
    return dynamic.BusEngine(90, float(name.partition("beta")[2])).fit(data, "mle", **options)


CASES = ["g4_beta0.9999", "g4_beta0.0", "g1234_beta0.9999", "g1234_beta0.0"]


def test_the_raw_files_give_the_known_panel():
    known = pd.read_csv(shared_file("data/rust_bus.csv")).drop(columns="increment_floor")
    pd.testing.assert_frame_equal(buses((1, 2, 3, 4)), known, check_dtype=False)


@pytest.mark.parametrize("name", [f"nfxp_{case}" for case in [*CASES, "g4_floor_beta0.9999"]])
@pytest.mark.parametrize("covariance", ["hessian", "opg"])
def test_nfxp_matches_ruspy(name, covariance):
    values, fit = reference(name)["values"], fitted(name, covariance=covariance)
    np.testing.assert_allclose(fit.summary()["estimate"], [values["RC"], values["theta11"]], rtol=1e-5)
    np.testing.assert_allclose(fit.summary()["std_error"], values[f"se_{covariance}"], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(values["loglik_choice"], abs=1e-6)
    np.testing.assert_allclose(fit.transition_probabilities()["probability"], values["transition_probs"], rtol=1e-10)
    replace = fit.policy()["replace"][list(map(int, values["p_replace"]))]
    np.testing.assert_allclose(replace, list(values["p_replace"].values()), rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_the_demand_for_engines_matches_ruspy(case):
    values = reference(f"demand_{case}")["values"]
    curve = fitted(f"nfxp_{case}").demand_curve("replacement_cost", list(map(float, values)), per=12)
    np.testing.assert_allclose(curve["replace"], list(values.values()), rtol=1e-5)


def test_a_parameter_change_lands_on_the_demand_curve():
    out = cf.evaluate(fitted("nfxp_g4_beta0.9999"), cf.ParameterChange(to={"replacement_cost": 4}), draws=0)
    engines = 12 * out.summary().loc[("share", "replace"), "counterfactual"]
    assert engines == pytest.approx(reference("demand_g4_beta0.9999")["values"]["4.0"], rel=1e-5)


def test_the_full_likelihood_reproduces_table_ix():
    fit = fitted("nfxp_g4_beta0.9999", likelihood="full", covariance="opg")
    np.testing.assert_allclose(fit.summary()["estimate"], [10.075, 2.293], rtol=1e-4)
    np.testing.assert_allclose(fit.summary()["std_error"], [1.582, 0.639], rtol=5e-3)
    assert fit.log_likelihood == pytest.approx(-3304.155, abs=1e-3)


def test_policy_steps_leave_a_first_discount_factor_of_zero():
    model, data = dynamic.BusEngine(90, "estimate"), bus_data(buses(4), increment="increment")
    nested, iterated = (model.fit(data, method, draws=10) for method in ("mle", "npl"))
    assert iterated.log_likelihood == pytest.approx(nested.log_likelihood, abs=1e-6)
    np.testing.assert_allclose(iterated.summary()["estimate"], nested.summary()["estimate"], rtol=1e-4)


def test_a_thousand_states_match_ruspy():
    values, data = reference("nfxp_g4_1000_states")["values"], bus_data(buses(4, bin_miles=450), increment="increment")
    model = dynamic.BusEngine(1000, 0.9999, scale=0.00009)
    fit = model.fit(data, "mle")
    np.testing.assert_allclose(fit.summary()["estimate"], [values["RC"], values["theta11"]], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(values["loglik_choice"], abs=1e-6)
    found = model.log_likelihood(data, {"replacement_cost": 10, "maintenance": 2})
    assert found.value == pytest.approx(values["at_10_2"]["loglik_choice"], abs=1e-6)
    np.testing.assert_allclose(found.gradient, values["at_10_2"]["gradient"], atol=1e-7, rtol=0)


def test_the_posterior_matches_quadrature():
    values = reference("nfxp_g4_posterior")["values"]
    priors = {"replacement_cost": dist.HalfNormal(20.0), "maintenance": dist.HalfNormal(10.0)}
    fit = dynamic.BusEngine(priors=priors).fit(bus_data(buses(4), increment="increment"), "mcmc")
    summary, draws = fit.summary(), fit.parameter_draws(4000)
    error = summary["std_error"] / np.sqrt(summary["ess"])
    assert ((summary["estimate"] - values["mean"]).abs() < 4 * error).all()
    assert ((summary["std_error"] - values["sd"]).abs() < 4 * error).all()
    correlation = np.corrcoef(draws["replacement_cost"], draws["maintenance"])[0, 1]
    assert correlation == pytest.approx(values["corr"], abs=4 * (1 - values["corr"] ** 2) / summary["ess"].min() ** 0.5)
