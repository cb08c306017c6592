"""Partial centring of a normal hierarchy, and the Hamiltonian step that moves within it.

Each user has a vector `u ~ Normal(mean, L L')`. A quadratic stand-in for the user's log-likelihood makes the
conditional posterior of `u` about `Normal(centre, B'B)`, and `u = centre + B' e` defines a residual `e` that is
nearly independent of the population. A user with much data is then centred and one with little is non-centred,
direction by direction. The stand-in only chooses coordinates: every move is accepted on the exact density.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from structural.numerics.cholesky import Matrices, inverse_cholesky, normal_from_noise, times, transposed_times

Users = Float[Array, "taste user"]


class Population(NamedTuple):
    """What one value of the global parameters implies. `fixed` holds the coefficients that all users share."""

    log_prior: Array
    fixed: Float[Array, " fixed"]
    mean: Users
    cholesky: Float[Array, "taste taste"]


class Hierarchy(Hashable, Protocol):
    """A model whose users are independent given the population."""

    def population(self, position: Array, data: Any) -> Population: ...

    def user_log_likelihood(self, fixed: Array, users: Users, data: Any) -> Float[Array, " user"]: ...


class Quadratic(NamedTuple):
    """A user's log-likelihood as `u' (pull - cross @ fixed) - u' information u / 2`."""

    information: Any
    cross: Any
    pull: Any

    @classmethod
    def around(cls, fixed: Any, users: Any, gradient: Any, information: Any, cross: Any) -> "Quadratic":
        """From derivatives at a point, or their averages over draws. Directions of convexity are flattened."""
        values, vectors = np.linalg.eigh(np.nan_to_num(information).transpose(2, 0, 1))
        information = np.einsum("nik,nk,njk->ijn", vectors, np.maximum(values, 0), vectors)
        pull = gradient + np.einsum("ijn,jn->in", information, users) + np.einsum("ifn,f->in", cross, fixed)
        return cls(information, cross, pull)


def local_derivatives(hierarchy: Hierarchy, position: Array, users: Users, data: Any) -> tuple[Array, ...]:
    """The arguments of `Quadratic.around`. Users are independent, so one tangent serves them all."""
    fixed = hierarchy.population(position, data).fixed
    total = jax.grad(lambda fixed, users: hierarchy.user_log_likelihood(fixed, users, data).sum(), argnums=1)
    gradient, push = jax.linearize(total, fixed, users)

    def column(unit: Array) -> Users:
        return -push(unit[len(users) :], jnp.broadcast_to(unit[: len(users), None], users.shape))

    columns = jax.lax.map(column, jnp.eye(len(users) + fixed.size)).swapaxes(0, 1)
    return fixed, users, gradient, columns[:, : len(users)], columns[:, len(users) :]


class Centring(NamedTuple):
    """The map between residuals and users for one population."""

    population: Population
    precision: Matrices
    factor: Matrices
    offset: Users

    @classmethod
    def of(cls, population: Population, quadratic: Quadratic) -> "Centring":
        whitener = _whitener(population)
        precision = (whitener.T @ whitener)[..., None] + quadratic.information
        factor = inverse_cholesky(precision)
        return cls(population, precision, factor, times(factor, _pull(population, quadratic)))

    def users(self, residuals: Users) -> Users:
        return self.population.mean + transposed_times(self.factor, self.offset + residuals)

    def residuals(self, users: Users) -> Users:
        return times(self.factor, times(self.precision, users - self.population.mean)) - self.offset


def user_log_density(hierarchy: Hierarchy, population: Population, users: Users, data: Any) -> Float[Array, " user"]:
    """Each user's prior and likelihood, without the terms that the population alone decides."""
    prior = -((_whitener(population) @ (users - population.mean)) ** 2).sum(axis=0) / 2
    return prior + hierarchy.user_log_likelihood(population.fixed, users, data)


def joint_log_density(
    hierarchy: Hierarchy, population: Population, quadratic: Quadratic, residuals: Users, data: Any
) -> tuple[Array, Users]:
    """The density of the global parameters and the residuals together, and the users that they make."""
    whitener = _whitener(population)
    pull = _pull(population, quadratic)
    deviations, jacobian = normal_from_noise(whitener.T @ whitener, quadratic.information, pull, residuals)
    users = population.mean + deviations
    normaliser = residuals.shape[1] * jnp.log(jnp.abs(jnp.diag(whitener))).sum()
    own = user_log_density(hierarchy, population, users, data).sum()
    return population.log_prior + normaliser + jacobian + own, users


def _whitener(population: Population) -> Float[Array, "taste taste"]:
    return solve_triangular(population.cholesky, jnp.eye(len(population.cholesky)), lower=True)


def _pull(population: Population, quadratic: Quadratic) -> Users:
    """The stand-in's gradient at the population's mean."""
    shared = (quadratic.cross * population.fixed[:, None]).sum(axis=1)
    return quadratic.pull - times(quadratic.information, population.mean) - shared


class Move(NamedTuple):
    position: Array
    acceptance: Array
    energy_error: Array
    gradient: Array
    extra: Any


def hamiltonian_move(
    log_density: Callable[[Array], tuple[Array, Any]], position: Array, step: Array, steps: Any, key: Array
) -> Move:
    """One Metropolis-corrected trajectory for each column of `position`, each accepted on its own.

    `log_density` returns a value per column, and something extra that is kept for the accepted position.
    """
    momentum_key, accept_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, position.shape)

    @jax.jit
    def evaluate(position: Array) -> tuple[Array, Array, Any]:
        value, pull_back, extra = jax.vjp(log_density, position, has_aux=True)
        return value, pull_back(jnp.ones_like(value))[0], extra

    def leap(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        position, momentum, current, first = carry
        # A first leap of length zero gives the gradient at the start without compiling the density twice.
        size = jnp.where(index == 0, 0.0, step)
        momentum = momentum + size / 2 * current[1]
        position = position + size * momentum
        current = evaluate(position)
        first = jax.tree.map(lambda new, old: jnp.where(index == 0, new, old), current, first)
        return position, momentum + size / 2 * current[1], current, first

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, position))
    end, end_momentum, last, first = jax.lax.fori_loop(0, steps + 1, leap, (position, momentum, blank, blank))
    error = first[0] - last[0] + (end_momentum**2 - momentum**2).sum(axis=0) / 2
    error = jnp.where(jnp.isfinite(error), error, jnp.inf)
    acceptance = jnp.exp(-jnp.maximum(error, 0.0))
    accepted = jax.random.uniform(accept_key, error.shape) < acceptance
    kept = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), (end, *last[1:]), (position, *first[1:]))
    return Move(kept[0], acceptance, error, kept[1], kept[2])
