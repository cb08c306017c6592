"""Accelerated fixed points, and derivatives of a solution that do not pass through its iterations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structural.numerics.solves import solve_positive

Vector = Float[Array, " unknown"]

# Spectral steps are not monotone. A trial is thrown away only if it is this many times worse than the best so far.
_SETBACK = 1e3


class _Iterate(NamedTuple):
    point: Array
    residual: Array
    length: Array
    error: Array
    best: Array
    steps: Array


def fixed_point(
    residual: Callable[[Vector], Vector],
    start: Vector,
    *,
    tolerance: float,
    max_steps: int = 2000,
    max_move: float = 20.0,
) -> Vector:
    """The `x` at which `residual(x) = f(x) - x` is below `tolerance` everywhere, or NaN if none is found.

    Each step moves along the residual, by the spectral length `|change in x| / |change in residual|` (Varadhan and
    Gilbert 2009) but no further than `max_move`. A step costs one evaluation. Not differentiable: see `refined`.
    """

    def step(state: _Iterate) -> _Iterate:
        length = jnp.minimum(state.length, max_move / jnp.abs(state.residual).max())
        point = state.point + length * state.residual
        found = residual(point)
        error = jnp.abs(found).max()
        spectral = length * jnp.sqrt((state.residual**2).sum() / ((found - state.residual) ** 2).sum())
        best = jnp.minimum(error, state.best)
        moved = _Iterate(point, found, jnp.where(state.steps == 0, 1.0, spectral), error, best, state.steps + 1)
        retreat = state._replace(length=length / 4, steps=state.steps + 1)
        return jax.tree.map(lambda new, old: jnp.where(error < _SETBACK * state.best, new, old), moved, retreat)

    def searching(state: _Iterate) -> Array:
        hopeless = (state.steps > 0) & jnp.isinf(state.best)
        return (state.error > tolerance) & (state.steps < max_steps) & ~hopeless

    one = jnp.ones((), start.dtype)
    first = _Iterate(start, jnp.zeros_like(start), one, jnp.inf * one, jnp.inf * one, jnp.array(0))
    end = jax.lax.while_loop(searching, step, first)
    return jnp.where(end.error <= tolerance, end.point, jnp.nan)


def refined(solution: Vector, residual: Vector, jacobian: Float[Array, "unknown unknown"]) -> Vector:
    """One Newton step from a near `solution`, which squares its error and gives it the implicit first derivative.

    `residual` is evaluated at `stop_gradient(solution)`, and carries the dependence on the parameters. Its `jacobian`
    in the unknowns is symmetric and positive definite.
    """
    return jax.lax.stop_gradient(solution) - solve_positive(jax.lax.stop_gradient(jacobian), residual)
