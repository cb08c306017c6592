"""Fast numerical routines beside slow, obvious ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear, rosen, rosen_der, rosen_hess
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from structural.inference.asymptotics import asymptotic_draws
from structural.numerics.cholesky import normal_from_noise
from structural.numerics.maximize import maximize
from structural.numerics.quasi_random import halton_normals, sobol_normals


@given(start=st.integers(0, 50_000), dimensions=st.integers(1, 8))
def test_halton_nodes_match_scipy(start, dimensions):
    expected = ndtri(qmc.Halton(dimensions, scramble=False).random(100 + start + 20)[-20:])
    np.testing.assert_allclose(halton_normals(dimensions, start, 20).T, expected, atol=1e-10)


def test_each_group_of_sobol_nodes_is_stratified():
    nodes = sobol_normals(12, 5, 64, np.random.default_rng(0))
    assert (np.sort(np.floor(64 * ndtr(nodes)), axis=2) == np.arange(64)).all()
    assert not np.allclose(nodes[0], nodes[1])


@pytest.mark.parametrize("size", [1, 4])
@jax.enable_x64(True)
def test_batched_normals_and_their_gradient_match_lapack(size):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(7, size, size))
    own, (pull, noise, weights) = (roots @ roots.swapaxes(1, 2)).transpose(1, 2, 0), rng.normal(size=(3, size, 7))

    def slow(shared, own, pull, noise):
        precision = shared + own.transpose(2, 0, 1)
        factor = jnp.linalg.cholesky(precision)
        draws = jnp.linalg.solve(precision, pull.T[..., None]) + jnp.linalg.solve(
            factor.swapaxes(1, 2), noise.T[..., None]
        )
        return draws[..., 0].T, -jnp.linalg.slogdet(precision)[1].sum() / 2

    def results(function):
        def total(root, pull):
            draws, jacobian = function(root @ root.T, own, pull, noise)
            return (weights * jnp.sin(draws)).sum() + 0.7 * jacobian

        return jax.tree.leaves(jax.jit(jax.value_and_grad(total, argnums=(0, 1)))(roots[0] + np.eye(size), pull))

    for fast, expected in zip(results(normal_from_noise), results(slow), strict=True):
        np.testing.assert_allclose(fast, expected, rtol=1e-9, atol=1e-11)


@given(seed=st.integers(0, 1000), quasi=st.booleans())
def test_the_optimiser_finds_rosenbrocks_peak(seed, quasi):
    options = {"slope": lambda x: (-rosen(x), -rosen_der(x)), "metric": np.eye(2)} if quasi else {}
    found = maximize(
        lambda x: (-rosen(x), -rosen_der(x), rosen_hess(x)), np.random.default_rng(seed).normal(size=2), **options
    )
    assert found.converged
    np.testing.assert_allclose(found.point, 1, atol=1e-6)


@given(seed=st.integers(0, 1000))
def test_bounds_match_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    matrix, target, upper = rng.normal(size=(6, 4)), 3 * rng.normal(size=6), np.array([np.inf, 0, 0, 0.5])
    expected = lsq_linear(matrix, target, (-np.inf, upper), method="bvls").x

    def curvature(x):
        return -((matrix @ x - target) ** 2).sum() / 2, matrix.T @ (target - matrix @ x), matrix.T @ matrix

    np.testing.assert_allclose(maximize(curvature, -np.ones(4), upper=upper).point, expected, atol=1e-7)
    # A draw past the bounds must land where the bounded estimator would.
    covariance = np.linalg.inv(matrix.T @ matrix)
    free, bounded = (asymptotic_draws(expected, covariance, 20, np.random.default_rng(0), u) for u in (None, upper))
    projected = [lsq_linear(matrix, matrix @ draw, (-np.inf, upper), method="bvls").x for draw in free]
    np.testing.assert_allclose(bounded, projected, atol=1e-7)


def test_the_optimiser_leaves_a_saddle():
    def curvature(x):
        return -((x[0] ** 2 - 1) ** 2), -4 * x * (x**2 - 1), np.diag(12 * x**2 - 4)

    assert abs(maximize(curvature, np.zeros(1)).point[0]) == pytest.approx(1)
