"""The fixed point, the quadrature and the absorber, against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from structural.demand import Consumers
from structural.demand.kernels import logit, nested_logit
from structural.markets.inversion import utility_shifts
from structural.numerics.absorb import Absorber
from structural.numerics.fixed_point import fixed_point
from structural.numerics.quadrature import gauss_hermite


@given(seed=st.integers(0, 999), levels=st.lists(st.integers(1, 40), min_size=1, max_size=3), weighted=st.booleans())
def test_absorbing_equals_a_regression_on_dummies(seed, levels, weighted):
    rng = np.random.default_rng(seed)
    effects, weights = [rng.integers(count, size=90) for count in levels], rng.uniform(0.1, 5, 90) ** weighted
    values = np.column_stack([rng.normal(size=(90, 2)) * [1e-6, 1e6], effects[-1] ** 2.0, np.zeros(90)])
    dummies, root = np.hstack([np.eye(40)[codes] for codes in effects]), np.sqrt(weights)[:, None]
    expected = values - dummies @ np.linalg.lstsq(root * dummies, root * values)[0]
    found = Absorber(effects, weights if weighted else None)(values)
    assert (np.abs(found - expected) <= 1e-9 * np.abs(values).max(axis=0)).all()


def test_a_long_chain_of_levels_is_absorbed():
    rows = np.arange(4000)
    effects = [rows // 4, (rows + 2) // 4]
    residuals = Absorber(effects)(np.random.default_rng(0).normal(size=4000) + rows)
    assert max(np.abs(np.bincount(codes, residuals)).max() for codes in effects) < 1e-8


def test_the_product_rule_has_the_normals_moments():
    (first, second), weights = gauss_hermite(2, 4)
    np.testing.assert_allclose([weights.sum(), weights @ first**6, weights @ (first**2 * second**4)], [1, 15, 3])


def test_a_slow_contraction_is_accelerated_and_no_solution_is_nan():
    with jax.enable_x64(True):
        rates = jnp.linspace(0.01, 1, 5)
        found = fixed_point(lambda x: rates * (3 - x), jnp.zeros(5), tolerance=1e-12, max_steps=300)
        np.testing.assert_allclose(found, 3, atol=1e-9)
        assert np.isnan(fixed_point(lambda x: 1 + x**2, jnp.zeros(5), tolerance=1e-12)).all()


@pytest.mark.parametrize("dissimilarity", [None, (0.2, 0.7)])
def test_shares_are_inverted_under_extreme_tastes(dissimilarity):
    nest, sold = np.arange(12) % 2, np.ones(12, bool)

    def error(tastes, mean):
        def consumers(shifts):
            utility = shifts[:, None] + tastes
            if dissimilarity is None:
                choices, nests = logit(utility, sold[:, None], outside=True), ()
            else:
                nests = (jnp.array(nest), jnp.array(dissimilarity))
                choices = nested_logit(utility, sold[:, None], nest[:, None], nests[1], outside=True)
            return Consumers(None, choices.probabilities, jnp.full(30, 1 / 30), *nests), jnp.exp(
                -choices.inclusive_value
            )

        shares = consumers(mean)[0].shares
        start = jnp.log(shares / (1 - shares.sum())) - tastes.max(axis=1)
        found = start + utility_shifts(*consumers(start), shares, sold, 1e-11)
        return jnp.abs(consumers(found)[0].shares / shares - 1).max()

    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(300, 12, 3)) @ rng.normal(size=(300, 3, 30)) * np.linspace(0.1, 5, 300)[:, None, None]
    means = rng.normal(size=(300, 12)) + rng.uniform(-12, 2, (300, 1))
    with jax.enable_x64(True):
        errors = np.asarray(jax.jit(jax.vmap(error))(tastes, means))
    # An inversion may fail, as one with nests does when utilities differ by dozens, but it must then say so.
    assert (errors[~np.isnan(errors)] < 1e-9).all()
    assert not np.isnan(errors[: 300 if dissimilarity is None else 250]).any()
    assert np.isnan(errors).sum() <= 1
