"""The choice models against theory, brute force and simulated truth."""

import dataclasses

import arviz as az
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import LOGIT_TRUTH, MIXED, MIXED_TRUTH, compilations, long_data, problems_allowed
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import structural
from structural import ConvergenceError, DataError, StructuralWarning, choice, datasets
from structural.choice.hierarchy import ChoiceHierarchy, Panel
from structural.choice.problem import Problem
from structural.choice.program import choice_distribution
from structural.choice.simulated import SimulatedTerms, user_blocks
from structural.demand.kernels import logit, nested_logit

LOGIT = choice.Logit("price + quality")
NESTED = choice.NestedLogit("price + quality", {"x": ["a", "b"], "y": ["c", "d"]})
NESTED_TRUTH = LOGIT_TRUTH | {"lambda[x]": 0.5, "lambda[y]": 0.7}
RICH = choice.MixedLogit(
    "price + quality | age",
    {"price": "-lognormal", "quality": "normal", "intercept[c]": "normal"},
    correlated=True,
    demographics={"price": ["income"], "quality": ["income", "age"]},
)
RICH_TRUTH = MIXED_TRUTH | {"age[b]": 0.2, "age[c]": -0.3, "age[d]": 0.0, "sd[intercept[c]]": 0.9}
RICH_TRUTH |= {"price:income": -0.2, "quality:income": 0.3, "quality:age": 0.1}
RICH_TRUTH |= {"corr[price, quality]": -0.4, "corr[price, intercept[c]]": 0.0, "corr[quality, intercept[c]]": 0.5}


def assert_recovers(fit, truth):
    summary = fit.summary()
    assert set(summary.index) == set(truth)
    assert ((summary["estimate"] - pd.Series(truth)) / summary["std_error"]).abs().max() < 3.5


@pytest.mark.parametrize(("model", "truth"), [(LOGIT, LOGIT_TRUTH), (NESTED, NESTED_TRUTH), (MIXED, MIXED_TRUTH)])
def test_the_three_methods_recover_the_truth_and_agree(model, truth):
    data = long_data(datasets.simulate_choices(model, truth, users=800, cases=12, seed=1))
    fits = [model.fit(data, method, simulations=200) for method in ("mcmc", "svi", "mle")]
    exact = fits[0].summary()
    for fit in fits:
        assert_recovers(fit, truth)
        assert ((fit.summary()["estimate"] - exact["estimate"]) / exact["std_error"]).abs().max() < 0.4
        assert (fit.summary()["std_error"] / exact["std_error"] - 1).abs().max() < 0.2


@pytest.mark.parametrize("method", ["mle", "mcmc"])
def test_correlated_tastes_with_demographics_are_recovered(method):
    data = long_data(datasets.simulate_choices(RICH, RICH_TRUTH, users=500, cases=15, seed=2))
    assert_recovers(RICH.fit(data, method), RICH_TRUTH)


def test_the_simulator_draws_from_the_textbook_nested_logit():
    table = datasets.simulate_choices(NESTED, NESTED_TRUTH, users=40_000, cases=1)
    utility = (-1.2 * table["price"] + 0.7 * table["quality"]).to_numpy().reshape(-1, 2, 2) + np.array(
        [[0, 0.3], [-0.4, 0.1]]
    )
    scale = np.array([0.5, 0.7])
    within = softmax(utility / scale[:, None], axis=2)
    expected = (softmax(scale * logsumexp(utility / scale[:, None], axis=2), axis=1)[..., None] * within).ravel()
    fifths = pd.qcut(expected, 5, labels=False)
    np.testing.assert_allclose(
        table["chosen"].groupby(fifths).mean(), pd.Series(expected).groupby(fifths).mean(), atol=0.008
    )


@given(seed=st.integers(0, 10_000), size=st.sampled_from([1.0, 30.0, 2000.0]))
def test_nests_with_lambda_one_are_plain_logit(seed, size):
    rng = np.random.default_rng(seed)
    utility, available, nest = size * rng.normal(size=(6, 8)), rng.random((6, 8)) < 0.7, rng.integers(3, size=(6, 8))
    available[0] = True
    with jax.enable_x64(True):
        plain, nested = logit(utility, available), nested_logit(utility, available, nest, np.ones(3))
        for left, right in zip(plain, nested, strict=True):
            np.testing.assert_allclose(left, right, rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(
            plain.probabilities, softmax(np.where(available, utility, -np.inf), axis=0), atol=1e-12
        )


def test_lambda_is_bounded_unless_freed():
    data = long_data(datasets.simulate_choices(NESTED, LOGIT_TRUTH | {"lambda[x]": 1.6, "lambda[y]": 1.5}, users=300))
    with pytest.warns(StructuralWarning, match=r"bound lambda <= 1 binds for 'lambda\[x\]', 'lambda\[y\]'"):
        bounded = NESTED.fit(data, "mle")
    plain = LOGIT.fit(data, "mle")
    assert bounded.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-7)
    np.testing.assert_allclose(bounded.predict(), plain.predict(), atol=1e-7)
    assert bounded.idata.posterior["lambda"].max() <= 1
    assert (bounded.summary()["std_error"] > 0).all()
    with pytest.warns(StructuralWarning, match="above 1"):
        free = dataclasses.replace(NESTED, bounded=False).fit(data, "mle")
    assert_recovers(free, LOGIT_TRUTH | {"lambda[x]": 1.6, "lambda[y]": 1.5})


@pytest.fixture(scope="module")
def ragged_problem():
    table = datasets.simulate_choices(RICH, RICH_TRUTH, users=9, cases=40)
    rng = np.random.default_rng(0)
    table = table[
        (table["case"] % 40 < 1 + 4 * table["user"]) & ((table["chosen"] == 1) | (rng.random(len(table)) > 0.2))
    ]
    data = long_data(table)
    return Problem(RICH.specify(data), data)


@jax.enable_x64(True)
def test_the_fast_likelihoods_equal_the_numpyro_model_and_its_derivatives(ragged_problem):
    problem, layout = ragged_problem, ragged_problem.specification.layout
    point, weights = problem.specification.vector(RICH_TRUTH, "truth"), np.linspace(0.5, 2, 9)
    (block,), _ = user_blocks(layout, problem.strips, problem.demographics, weights, 7, 0, whole=True)

    def given_noise(vector, noise):
        normals = layout.taste_means(vector, problem.demographics) + layout.cholesky(vector) @ noise
        model = choice_distribution(layout, vector, problem.cases, normals, problem.user_of_case)
        return jax.ops.segment_sum(model.log_prob(problem.cases.item[0]), problem.user_of_case, 9), normals

    def slow(vector):
        by_node = jax.vmap(lambda noise: given_noise(vector, noise)[0])(block.nodes.transpose(2, 1, 0))
        return weights * (jax.nn.logsumexp(by_node, axis=0) - np.log(7))

    values, scores, hessian = jax.jit(SimulatedTerms(layout).curvature)(point, block)
    np.testing.assert_allclose(values, jax.jit(slow)(point), rtol=1e-11)
    np.testing.assert_allclose(scores.T, jax.jit(jax.jacfwd(slow))(point), rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(hessian, jax.jit(jax.hessian(lambda v: slow(v).sum()))(point), rtol=1e-8, atol=1e-9)

    for size in (1.0, 8.0):
        expected, normals = given_noise(jax.numpy.asarray(point), size * block.nodes[..., 0].T)
        panel = Panel.of(layout, problem.strips, problem.demographics)
        fast = ChoiceHierarchy(layout).user_log_likelihood(point[layout.fixed_columns], normals, panel)
        np.testing.assert_allclose(fast, expected, rtol=1e-11)


def test_the_fast_sampler_agrees_with_nuts_on_the_public_model():
    model = dataclasses.replace(MIXED, correlated=True)
    table = datasets.simulate_choices(model, MIXED_TRUTH | {"log_sd[price]": 0.6}, users=40, cases=12, seed=3)
    data = long_data(table[table["case"] % 12 <= table["user"] // 2])
    fast = model.fit(data, draws=5000)
    with problems_allowed():
        nuts = structural.fit(model.numpyro_model, model.prepare(data), draws=1500, target_accept=0.9)
    slow = fast.specification.report(nuts.parameter_draws(6000)["parameters"])
    summary = fast.summary()
    assert (np.abs(slow.mean(axis=0) - summary["estimate"]) / summary["std_error"]).max() < 0.1
    assert np.abs(slow.std(axis=0) / summary["std_error"] - 1).max() < 0.1


def test_the_public_model_runs_in_plain_numpyro(table):
    data = long_data(table)
    sampler = MCMC(NUTS(LOGIT.numpyro_model), num_warmup=200, num_samples=400, progress_bar=False)
    sampler.run(jax.random.key(0), data)
    fit = LOGIT.fit(data, "mle")
    np.testing.assert_allclose(sampler.get_samples()["parameters"].mean(axis=0), fit.point, atol=0.05)
    with jax.enable_x64(True):
        trace = log_density(LOGIT.numpyro_model, (LOGIT.prepare(data),), {}, {"coefficients": fit.point})[1]
        assert float(trace["choice"]["fn"].log_prob(trace["choice"]["value"]).sum()) == pytest.approx(
            fit.log_likelihood
        )


@pytest.mark.parametrize("method", ["mle", "mcmc"])
def test_a_very_long_history_does_not_underflow(method):
    model, truth = (
        choice.MixedLogit("price + quality | 0", {"quality": "normal"}),
        {"price": -1, "quality": 0.5, "sd[quality]": 0.5},
    )
    table = datasets.simulate_choices(model, truth, users=60, cases=1200)
    assert_recovers(model.fit(long_data(table[(table["user"] == 0) | (table["case"] % 1200 < 10)]), method), truth)


def test_one_choice_per_user_and_a_taste_with_no_spread():
    model = choice.MixedLogit("price + quality | 0", {"price": "normal", "quality": "normal"})
    truth = {"price": -1, "quality": 1.0, "sd[price]": 0.0, "sd[quality]": 1.0}
    fit = model.fit(
        long_data(datasets.simulate_choices(model, truth, users=3000, cases=1), user=None), "mle", simulations=100
    )
    assert_recovers(fit, truth)
    assert 0 <= fit.summary().loc["sd[price]", "lower"] < 0.1


def test_a_single_user_does_not_get_errors_of_zero(table):
    with pytest.warns(StructuralWarning, match="1 clusters of 'user'"):
        alone = LOGIT.fit(long_data(table.assign(user=1)), "mle")
    pd.testing.assert_frame_equal(alone.summary(), LOGIT.fit(long_data(table), "mle", covariance="hessian").summary())


def test_clustering_by_a_column_equals_clustering_by_that_user(table):
    table["store"] = table["user"] // 2
    by_column = LOGIT.fit(long_data(table), "mle", cluster="store").summary()
    pd.testing.assert_frame_equal(by_column, LOGIT.fit(long_data(table, user="store"), "mle").summary())


@pytest.mark.parametrize("block_floats", [2**19, 800])
def test_terms_that_predict_perfectly_together_are_named(table, monkeypatch, block_floats):
    monkeypatch.setattr("structural.choice.cases._BLOCK_FLOATS", block_floats)
    table["first"] = np.random.default_rng(0).normal(size=len(table))
    table["second"] = table["chosen"] * (table["case"] < 30) - table["first"]
    model = choice.Logit("price + first + second")
    with pytest.raises(ConvergenceError, match=r"'first', 'second'.*prior"):
        model.fit(long_data(table), "mle")
    with problems_allowed():
        assert np.isfinite(model.fit(long_data(table), "svi").summary()).all(axis=None)


def test_many_blocks_give_the_answer_of_one(table, monkeypatch):
    expected = LOGIT.fit(long_data(table), "mle")
    monkeypatch.setattr("structural.choice.cases._BLOCK_FLOATS", 500)
    blocked = LOGIT.fit(long_data(table), "mle")
    pd.testing.assert_frame_equal(blocked.summary(), expected.summary(), rtol=1e-4)


def test_asymptotic_draws_have_the_reported_spread(yogurt_logit, mixed_fit):
    for fit in (yogurt_logit, mixed_fit):
        draws = az.summary(fit.idata, kind="stats", round_to=8)
        np.testing.assert_allclose(
            draws.loc[fit.summary().index, "sd"].astype(float), fit.summary()["std_error"], rtol=2e-3
        )


def test_every_prior_can_be_replaced(table):
    priors = {"log_mean[price]": dist.Normal(1.0, 0.001), "intercept": dist.Normal(0, 0.001)}
    priors |= {"sd[quality]": dist.Uniform(2.0, 2.01), "log_sd": dist.LogNormal(np.log(0.5), 0.001)}
    priors |= {"intercept[d]": dist.Normal(-3, 0.001), "corr": dist.LKJCholesky(2, 5000.0)}
    summary = dataclasses.replace(MIXED, correlated=True).fit(long_data(table), priors=priors).summary()["estimate"]
    expected = {"log_mean[price]": 1, "intercept[b]": 0, "intercept[d]": -3, "sd[quality]": 2, "log_sd[price]": 0.5}
    np.testing.assert_allclose(summary[[*expected, "corr[price, quality]"]], [*expected.values(), 0], atol=0.01)
    for bad, message in (({"qualty": dist.Normal()}, "Did you mean"), ({"sd": dist.Normal()}, "cannot be negative")):
        with pytest.raises(DataError, match=message):
            MIXED.fit(long_data(table), priors=bad)


def test_default_priors_follow_the_scale_of_the_data(table):
    usual = LOGIT.fit(long_data(table)).summary()
    scaled = LOGIT.fit(long_data(table.assign(price=table["price"] * 1e-5))).summary()
    scaled.loc["price", ["estimate", "std_error"]] *= 1e-5
    assert ((scaled["estimate"] - usual["estimate"]) / usual["std_error"]).abs().max() < 0.1


def test_a_posterior_that_ignores_the_panel_says_so(yogurt):
    with problems_allowed():
        assert "resemble each other" in choice.Logit("price + feat").fit(yogurt, "svi").diagnostics()


@pytest.mark.parametrize(
    ("model", "method"), [(LOGIT, "mle"), (LOGIT, "mcmc"), (MIXED, "mle"), (MIXED, "svi"), (MIXED, "mcmc")]
)
def test_a_second_fit_compiles_nothing_and_a_seed_repeats(model, method):
    first, second = (long_data(datasets.simulate_choices(MIXED, MIXED_TRUTH, users=50, seed=seed)) for seed in (0, 1))
    options = {"warmup": 50, "draws": 50, "simulations": 50, "max_steps": 50}
    with problems_allowed():
        fit = model.fit(first, method, seed=7, **options)
        with compilations() as seen:
            other = model.fit(second, method, seed=8, **options)
            again = model.fit(first, method, seed=7, **options)
    assert not seen
    assert np.array_equal(fit.vectors, again.vectors)
    assert not np.array_equal(fit.vectors, other.vectors)


def test_each_users_coefficient_matches_quadrature():
    model = choice.MixedLogit("price + quality | 0", {"price": "-lognormal"})
    table = datasets.simulate_choices(
        model, {"log_mean[price]": 0.3, "log_sd[price]": 0.7, "quality": 1}, users=300, cases=8
    )
    fit = model.fit(long_data(table), "mle")
    own = fit.user_coefficients(draws=4000)
    features = table[["price", "quality"]].to_numpy().reshape(300, 8, 4, 2)[:25]
    chosen, nodes = table["chosen"].to_numpy().reshape(300, 8, 4)[:25], norm.ppf((np.arange(400) + 0.5) / 400)
    means = []
    for log_mean, quality, log_sd in fit.parameter_draws(60).vector:
        slope = -np.exp(log_mean + log_sd * nodes)
        utility = features[..., :1] * slope + quality * features[..., 1:]
        history = (chosen[..., None] * (utility - logsumexp(utility, axis=2, keepdims=True))).sum(axis=(1, 2))
        means.append(softmax(history, axis=1) @ slope)
    gaps = (own["price"].to_numpy()[:25] - np.mean(means, axis=0)) / own.summary()["std_error"].to_numpy()[:25]
    assert np.abs(gaps).max() < 0.12
    picked = table["chosen"].to_numpy() == 1
    personal, population = (np.log(fit.predict(personal=p).to_numpy().ravel()[picked]).mean() for p in (True, False))
    assert personal > population + 0.03


def test_arviz_opens_every_result_and_prefers_the_true_model(mixed_data, mixed_fit):
    with problems_allowed():
        fits = {"mixed": mixed_fit, "logit": LOGIT.fit(mixed_data, "svi", draws=200)}
    assert az.compare({name: fit.idata for name, fit in fits.items()}).index[0] == "mixed"
    assert az.loo(fits["logit"].idata) is not None
    az.plot_trace(mixed_fit.idata)
    assert mixed_fit.idata.posterior_predictive["choice"].shape == (4, 1000, 4800)
    assert len(az.summary(mixed_fit.elasticities(draws=100).idata, kind="stats")) == 16


def test_predictive_checks_tell_the_true_model_from_a_wrong_one(mixed_data, mixed_fit, yogurt_logit):
    assert mixed_fit.posterior_predictive().diagnostics().ok
    assert "two choices by one user agree" in yogurt_logit.posterior_predictive().diagnostics().problems[0]
    prior = MIXED.prior_predictive(mixed_data).summary().loc["share of a"]
    assert prior["lower"] < 0.02
    assert prior["upper"] > 0.6


def test_clustered_errors_do_not_count_as_parameters_in_loo(yogurt_logit):
    loo = az.loo(yogurt_logit.idata)
    assert (loo.p if hasattr(loo, "p") else loo.p_loo) == pytest.approx(5, abs=1)
