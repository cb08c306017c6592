"""A GPU gives the CPU's answers. Where there is none, the CPU stands in for it, which checks the side-by-side code."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from conftest import MIXED, problems_allowed
from numpyro.distributions import Bernoulli, Normal

import structural
from structural import causal, datasets, forests, shopping
from structural import counterfactual as cf
from structural.numerics import compilation, devices
from structural.numerics.batches import map_draws
from structural.numerics.compilation import compiled
from structural.numerics.precision import in_float64

HAS_GPU = jax.default_backend() == "gpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture
def accelerated(monkeypatch):
    """Runs a function with every program that can use an accelerator on it, and checks that some did."""

    def run(function):
        used, call = [], compilation.Compiled.__call__

        def recorded(program, *arguments):
            used.append(program.accelerator)
            return call(program, *arguments)

        with monkeypatch.context() as patch, jax.default_device(jax.local_devices()[0]):
            patch.setattr(compilation.Compiled, "__call__", recorded)
            if not HAS_GPU:
                patch.setattr(devices, "accelerator", lambda: jax.local_devices()[0])
            result = function()
        assert any(used)
        return result

    return run


def on_cpu(function):
    with jax.default_device("cpu"):
        return function()


def _repeated(steps, values):
    return jax.lax.scan(lambda values, _: (jnp.tanh(values), None), values, length=steps)[0]


@pytest.mark.parametrize(
    ("steps", "width", "calls", "moves"),
    [(10**5, 10**6, 1, True), (10, 10**6, 10**4, True), (10, 10**6, 1, False), (10**9, 100, 1, False)],
)
def test_only_long_and_wide_programs_leave_the_cpu(monkeypatch, steps, width, calls, moves):
    monkeypatch.setattr(devices, "accelerator", lambda: jax.local_devices()[0])
    program = in_float64(compiled)(_repeated, steps, np.zeros(width), calls=calls)
    assert (program.accelerator is not None) == moves


def _tallied(_, places):
    return jnp.zeros(1000).at[places].add(1.0)


def test_programs_that_add_into_shared_places_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: jax.local_devices()[0])
    assert in_float64(compiled)(_tallied, None, np.zeros(10**6, int), calls=10**6).accelerator is None


def test_naming_the_cpu_keeps_everything_on_it():
    program = on_cpu(lambda: in_float64(compiled)(_repeated, 10**5, np.zeros(10**6), calls=1))
    assert program.accelerator is None
    assert jax.config.jax_default_device is None


def _outer_sums(_, draw, shared):
    return jnp.outer(draw, shared).sum(axis=0)


def test_draws_that_do_not_fit_at_once_run_in_turns(accelerated, monkeypatch):
    monkeypatch.setattr(devices, "array_limit", lambda _: 5 * 3 * 7)
    draws, shared = np.random.default_rng(0).normal(size=(23, 3)), np.arange(7.0)
    found = accelerated(lambda: map_draws(_outer_sums, None, draws, shared))
    np.testing.assert_allclose(found, draws.sum(axis=1)[:, None] * shared, rtol=1e-12)


def test_simulated_likelihood_matches(accelerated, mixed_data, mixed_fit):
    fit = accelerated(lambda: MIXED.fit(mixed_data, "mle", simulations=200))
    assert fit.log_likelihood == pytest.approx(mixed_fit.log_likelihood, abs=1e-6)
    np.testing.assert_allclose(fit.summary(), mixed_fit.summary(), atol=1e-6)


def test_merger_matches(accelerated, mixed_fit):
    def merger():
        supply = cf.Bertrand({"a": 1, "b": 2, "c": 3, "d": 4})
        with problems_allowed():
            return cf.evaluate(mixed_fit, cf.Merger(1, 2), supply=supply, outside_share=0.5, draws=70).summary()

    np.testing.assert_allclose(accelerated(merger), on_cpu(merger), atol=1e-8)


@needs_gpu
def test_float32_products_keep_their_precision(accelerated):
    matrix = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    square = accelerated(lambda: compiled(lambda _, a: a @ a, None, matrix, calls=1)(matrix))
    assert {device.platform for device in square.devices()} == {"gpu"}
    np.testing.assert_allclose(square, matrix.astype(float) @ matrix, atol=5e-4)


def _logistic(x, y):
    slopes = numpyro.sample("slopes", Normal(0, 1).expand([3]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", Bernoulli(logits=x @ slopes), obs=y)


def _own_model(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    return structural.fit(_logistic, {"x": x, "y": 1 * (x @ [1, -1, 0.5] > rng.logistic(size=2000))}, method)


def _deep_iv():
    roles = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}
    return causal.DeepIV().fit(datasets.simulate_airline(), **roles).predict(datasets.simulate_airline(50, test=True))


STOCHASTIC = {
    "hierarchical": lambda data: MIXED.fit(data, "mcmc", draws=300).summary(),
    "mixed-svi": lambda data: MIXED.fit(data, "svi", simulations=100).summary(),
    "nuts": lambda _: _own_model("mcmc").summary(),
    "mle": lambda _: _own_model("mle").summary(),
    "factorization": lambda _: shopping.NestedFactorization().fit(datasets.simulate_shopping()).summary(),
    "deep-iv": lambda _: _deep_iv(),
}


@needs_gpu
@pytest.mark.parametrize("name", STOCHASTIC)
def test_fits_repeat_exactly_and_agree_with_the_cpu(accelerated, mixed_data, name):
    def fit():
        with problems_allowed():
            return STOCHASTIC[name](mixed_data)

    first, second, host = accelerated(fit), accelerated(fit), on_cpu(fit)
    np.testing.assert_array_equal(first, second)
    assert ((first["estimate"] - host["estimate"]).abs() <= 0.5 * host["std_error"]).all()


@needs_gpu
def test_forests_stay_on_the_cpu():
    table = datasets.simulate_airline(500)
    before = jax.local_devices()[0].memory_stats()["num_allocs"]
    with jax.default_device("gpu"):
        forests.RegressionForest(trees=100).fit(table, outcome="y", covariates=["t", "p"]).predict()
    assert jax.local_devices()[0].memory_stats()["num_allocs"] == before
