"""The engine on users' own NumPyro functions, against closed forms."""

import os
import signal
import subprocess
import sys
import textwrap

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import compilations

import structural
from structural import ConvergenceError, DataError, StructuralWarning
from structural.inference.convergence import mixing


def regression_data(seed=0, rows=600):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(rows), 1000 * rng.normal(size=rows), 5 + 0.01 * rng.normal(size=rows)])
    return {"x": x, "y": x @ [100, 0.002, 30] + rng.normal(size=rows) * (1 + np.abs(x[:, 1]) / 1000)}


def regression(data):
    slopes = numpyro.sample("slopes", dist.Normal(0, 1e4).expand([3]))
    noise = numpyro.sample("noise", dist.HalfNormal(10))
    numpyro.deterministic("variance", noise**2)
    numpyro.sample("y", dist.Normal(data["x"] @ slopes, noise), obs=data["y"])


SLOPES = [f"slopes[{index}]" for index in range(3)]


def least_squares(data):
    bread = np.linalg.inv(data["x"].T @ data["x"])
    slopes = np.linalg.lstsq(data["x"], data["y"])[0]
    return slopes, data["y"] - data["x"] @ slopes, bread


def test_maximum_likelihood_errors_match_the_textbook_formulas():
    data = regression_data() | {"group": np.repeat([f"g{index}" for index in range(60)], 10)}
    slopes, residuals, bread = least_squares(data)
    scores = data["x"] * residuals[:, None]
    grouped = scores.reshape(60, 10, 3).sum(axis=1)
    for options, covariance in (
        ({"covariance": "hessian"}, residuals.var() * bread),
        ({}, bread @ scores.T @ scores @ bread),
        ({"cluster": "group"}, bread @ grouped.T @ grouped @ bread),
    ):
        fit = structural.fit(regression, data, "mle", **options)
        np.testing.assert_allclose(fit.summary().loc[SLOPES, "estimate"], slopes, rtol=1e-6)
        np.testing.assert_allclose(fit.summary().loc[SLOPES, "std_error"], np.sqrt(np.diag(covariance)), rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(-300 * (np.log(2 * np.pi * residuals.var()) + 1), abs=1e-7)
    assert fit.summary().loc["variance", "estimate"] == pytest.approx(residuals.var())


@pytest.mark.parametrize("method", ["mcmc", "svi"])
def test_posteriors_match_the_closed_form_on_badly_scaled_data(method):
    data = regression_data()
    slopes, residuals, bread = least_squares(data)
    errors = np.sqrt(np.diag(bread) * residuals.var())
    fit = structural.fit(regression, data, method)
    summary = fit.summary().loc[SLOPES]
    assert (np.abs(summary["estimate"] - slopes) / errors).max() < 0.1
    np.testing.assert_allclose(summary["std_error"], errors, rtol=0.06)
    assert ("r_hat" in summary) == (method == "mcmc")
    assert "converged" in fit.diagnostics()
    assert list(az.summary(fit.idata).index) == list(fit.summary().index)
    loo = az.loo(fit.idata)
    assert (loo.p if hasattr(loo, "p") else loo.p_loo) == pytest.approx(5, abs=2)
    assert fit.posterior_predictive().summary().loc["mean of y", "p_value"] > 0.5


def groups(group, y, count):
    mean, spread = numpyro.sample("mean", dist.Normal(0, 10)), numpyro.sample("spread", dist.HalfNormal(5))
    with numpyro.plate("groups", count):
        effect = numpyro.sample("effect", dist.Normal(mean, spread))
    numpyro.sample("y", dist.Normal(effect[group], 1), obs=y)


def test_svi_with_a_large_table_agrees_with_nuts_and_states_its_limit():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(300), 10)
    data = {"group": group, "y": rng.normal(3, 2, 300)[group] + rng.normal(size=3000), "count": 300}
    with pytest.warns(StructuralWarning, match="300 parameters inside plates"):
        quick = structural.fit(groups, data, "svi").summary()
    exact = structural.fit(groups, data, "mcmc").summary()
    assert ((quick["estimate"] - exact["estimate"]) / exact["std_error"]).abs().max() < 0.2
    assert (quick["std_error"] / exact["std_error"] - 1).abs().max() < 0.15


@pytest.mark.parametrize("method", ["mle", "svi", "mcmc"])
def test_new_data_of_the_same_shape_compile_nothing(method):
    structural.fit(regression, regression_data(1), method)
    with compilations() as seen:
        structural.fit(regression, regression_data(2), method)
    assert not seen


def test_an_edited_global_is_not_answered_from_the_cache():
    constants = {"offset": 0.0, "scale": np.ones(50)}

    def model(y):
        mean = numpyro.param("mean", 0.0)
        numpyro.sample("y", dist.Normal(constants["scale"] * mean + constants["offset"], 1), obs=y)

    def estimate():
        return structural.fit(model, np.linspace(3, 5, 50), "mle").summary().loc["mean", "estimate"]

    assert estimate() == pytest.approx(4)
    constants["offset"] = 1.0
    assert estimate() == pytest.approx(3)
    constants["scale"] = np.full(50, 2.0)
    assert estimate() == pytest.approx(1.5)


def test_float64_is_used_inside_and_nothing_global_changes():
    def model(frame):
        numpyro.sample("y", dist.Normal(1e9 + numpyro.sample("mean", dist.Normal(0, 10)), 1), obs=frame["y"])

    fit = structural.fit(model, pd.DataFrame({"y": 1e9 + np.linspace(0, 1, 41)}), "mle")
    assert fit.summary().loc["mean", "estimate"] == pytest.approx(0.5, abs=1e-5)
    assert not jax.config.jax_enable_x64
    assert jnp.ones(1).dtype == jnp.float32


def test_a_singular_hessian_names_its_parameters():
    def model(y):
        first, second, noise = (numpyro.sample(name, dist.Normal()) for name in ("first", "second", "noise"))
        numpyro.sample("y", dist.Normal(first + second, jnp.exp(noise)), obs=y)

    with pytest.raises(ConvergenceError, match=r"'first', 'second'(?!, 'noise')"):
        structural.fit(model, np.linspace(0, 1, 50), "mle")


def test_a_fit_that_has_not_converged_warns():
    def two_modes(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("root", dist.Normal(0, 5)) ** 2, 0.1), obs=y)

    with pytest.warns(StructuralWarning, match="chains have not converged.*'root'"):
        structural.fit(two_modes, np.full(20, 4.0), chains=8, draws=200)
    for method in ("mle", "svi"):
        with pytest.warns(StructuralWarning, match="not converged"):
            assert "not converged" in structural.fit(regression, regression_data(), method, max_steps=2).diagnostics()


def test_bad_models_and_data_are_explained():
    data = regression_data()
    data["y"][3] = np.nan
    with pytest.raises(DataError, match="'y' in the data hold 1 missing"):
        structural.fit(regression, data)
    with pytest.raises(DataError, match="discrete and not observed"):
        structural.fit(lambda _: numpyro.sample("coin", dist.Bernoulli(0.5)), np.ones(2))
    with pytest.raises(DataError, match="needs a prior for 'mean'"):
        structural.fit(lambda y: numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=y), np.ones(2))


def test_the_prior_predictive_has_the_priors_spread():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(2, 3)), 0.1), obs=y)

    row = structural.prior_predictive(model, np.zeros(100), draws=4000).summary().loc["mean of y"]
    np.testing.assert_allclose(row[["lower", "estimate", "upper"]], [2 - 5.88, 2, 2 + 5.88], atol=0.4)


def test_r_hat_and_ess_match_arviz():
    noise = np.random.default_rng(0).normal(size=(4, 1003, 2))
    draws = noise[:, 3:] + noise[:, 2:-1] + noise[:, :-3] + np.array([0, 0.2])[None, None] * np.arange(4)[:, None, None]
    r_hat, ess = mixing(draws)
    for index in range(2):
        assert r_hat[index] == pytest.approx(float(az.rhat(draws[..., index])), abs=1e-3)
    assert ess[0] == pytest.approx(float(az.ess(draws[..., 0])), rel=0.03)


def run_script(body, first=""):
    setup = f"""
        import os, signal
        {first}
        from structural import choice, datasets
        model = choice.MixedLogit("price | 0", dict(price="normal"))
        table = datasets.simulate_choices(model, {{"price": -1, "sd[price]": 0.5}}, users=100)
        data = choice.ChoiceData.from_long(table, case="case", item="item", chosen="chosen", user="user")
    """
    code = textwrap.dedent(setup) + textwrap.dedent(body)
    # XLA plans for the cores that it sees, so each process must compile its own programs.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs control of the cores in use")
def test_the_number_of_cores_changes_no_draw():
    body = """
        import hashlib
        for method in ("mcmc", "svi", "mle"):
            print(hashlib.sha256(model.fit(data, method, warmup=100, draws=100, simulations=50).vectors).hexdigest())
    """
    one_core = run_script(body, "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    outputs = [process.communicate()[0].split() for process in (one_core, run_script(body))]
    assert len(outputs[0]) == 3
    assert outputs[0] == outputs[1]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_a_long_run_shows_progress_and_stops_on_ctrl_c():
    process = run_script(
        "model.fit(data, warmup=10, draws=1_000_000)", "signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    seen = ""
    while seen.count("MCMC") < 2 and process.poll() is None:
        seen += process.stderr.read(1)
    process.send_signal(signal.SIGINT)
    try:
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
    finally:
        process.kill()


def test_lists_are_data_and_accidental_broadcasting_is_refused():
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x, 1), obs=y)

    fit = structural.fit(model, {"x": [1, 2, 3], "y": [2.0, 4.0, 6.0]}, "mle")
    assert fit.summary().loc["slope", "estimate"] == pytest.approx(2)
    with pytest.raises(DataError, match=r"shape \(3, 1\).*\(3, 3\)"):
        structural.fit(model, {"x": np.ones(3), "y": np.ones((3, 1))}, "mle")
