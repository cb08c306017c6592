"""The mixed logit's simulated likelihood, with analytic derivatives.

A user's likelihood is the mean, over quasi-random tastes, of the product of their choice probabilities. A CPU takes
users one at a time, so the work stays in its cache and memory does not grow with the derivatives.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.choice.layout import Layout, Parameters
from structural.choice.panels import Strips, strip_logit
from structural.distributed.calls import total
from structural.inference.likelihood import SLOPE_PASSES
from structural.numerics.compilation import compiled
from structural.numerics.devices import accelerator, map_rows, sum_and_map_rows
from structural.numerics.memory import require_memory
from structural.numerics.quasi_random import halton_normals_at, sobol_source
from structural.numerics.threads import map_threads

# Beyond this many dimensions, unscrambled Halton coordinates are visibly correlated.
_MAX_HALTON = 8
_BLOCK_WORK = 2**22
# A GPU finishes a block sooner than Python can hand it the next, so a long job has this many at most.
_GPU_BLOCKS = 32


class UserBlock(NamedTuple):
    """Some users. Those who only pad the block have no strips."""

    differences: Any  # as in Strips
    offset: Any
    span: Any  # [user, 2]: the first strip and one past the last
    demographics: Any  # [user, term]
    nodes: Any  # [user, taste, simulation]
    weight: Any  # [user]


def user_blocks(
    layout: Layout,
    strips: Strips,
    demographics: np.ndarray,
    weights: np.ndarray,
    simulations: int,
    seed: int,
    *,
    whole: bool,
    places: np.ndarray | None = None,
) -> tuple[list[UserBlock], list[int]]:
    """Equally shaped blocks on the device, and the number of real users in each.

    A user's nodes follow from their place among all users, which `places` gives if these are only some.
    """
    users, tastes = weights.size, layout.random.count
    places = np.arange(users) if places is None else places
    what = f"{simulations:,} simulations of {tastes} tastes for each of {users:,} users"
    require_memory((3 if whole else 1.2) * users * tastes * simulations, what, "Lower simulations=, or use 'mcmc'.")
    count = 1 if whole else min(users, 2 * -(-strips.offset.size * simulations // (2 * _BLOCK_WORK)))
    length = -(-users // (min(count, _GPU_BLOCKS) if accelerator() else count))
    edges = np.searchsorted(strips.user, np.minimum(np.arange(-(-users // length) * length + 1), users))
    depth = int(np.diff(edges[::length]).max())
    if tastes > _MAX_HALTON:
        sobol = sobol_source(tastes, places.max() + 1, simulations, np.random.default_rng([seed, 0]))

    def build(begin: int) -> UserBlock:
        own = edges[begin : begin + length + 1]
        rows = np.minimum(own[0] + np.arange(depth), len(strips.user) - 1)
        user = np.minimum(np.arange(begin, begin + length), users - 1)
        if tastes <= _MAX_HALTON:
            nodes = halton_normals_at(tastes, (places[user, None] * simulations + np.arange(simulations)).ravel())
            nodes = np.ascontiguousarray(nodes.reshape(tastes, length, simulations).swapaxes(0, 1))
        else:
            nodes = sobol(places[user])
        span = np.column_stack([own[:-1], own[1:]]) - own[0]
        block = UserBlock(
            strips.differences[rows], strips.offset[rows], span, demographics.T[user], nodes, weights[user]
        )
        return jax.device_put(block)

    begins = range(0, users, length)
    return map_threads(build, begins), [min(length, users - begin) for begin in begins]


class _Draws(NamedTuple):
    """One user at every node: `slopes` and `gradient` are derivatives in the coefficients before any exponential."""

    log_likelihood: Array
    score: Array
    posterior: Array
    coefficients: Array
    inputs: Array
    slopes: Array
    gradient: Array


@dataclass(frozen=True)
class SimulatedTerms:
    """`Terms` for blocks of users.

    Before any exponential, coefficient `k` at node `r` is `sum_e loadings[k, e] * inputs[e, r]`, where the inputs
    are a one, the demographics and the normal nodes. Each parameter is one entry of `loadings`.
    """

    layout: Layout

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficient and the input of each parameter."""
        size, tastes = self.layout.coefficients, self.layout.random
        pairs = [(column, 0) for column in range(size)]
        pairs += [(tastes.columns[taste], 1 + term) for taste, term in tastes.shifts]
        pairs += [(tastes.columns[i], 1 + tastes.demographics + j) for i, j in zip(*tastes.entries, strict=True)]
        column, source = np.array(pairs).T
        return column, source

    @cached_property
    def _signs(self) -> np.ndarray:
        signs = np.zeros(self.layout.coefficients)
        signs[list(self.layout.random.columns)] = self.layout.random.signs
        return signs

    def scores(self, parameters: Parameters, block: UserBlock) -> tuple[Array, Array]:
        loadings = self._loadings(parameters)
        values, scores = map_rows(lambda user: self._simulate(loadings, block, *user)[:2], block[2:5])
        return values * block.weight, scores.T * block.weight

    def curvature(self, parameters: Parameters, block: UserBlock) -> tuple[Array, Array, Array]:
        loadings = self._loadings(parameters)

        def of_user(user: tuple[Array, ...]) -> tuple[Array, Any]:
            draws = self._simulate(loadings, block, *user[:3])
            return user[3] * self._hessian(draws, block, user[0]), draws[:2]

        hessian, (values, scores) = sum_and_map_rows(of_user, block[2:], jnp.zeros((parameters.size, parameters.size)))
        return values * block.weight, scores.T * block.weight, hessian

    def _loadings(self, parameters: Parameters) -> Array:
        inputs = 1 + self.layout.random.demographics + self.layout.random.count
        return jnp.zeros((self.layout.coefficients, inputs)).at[self._places].set(parameters)

    def _simulate(self, loadings: Array, block: UserBlock, span: Array, demographics: Array, nodes: Array) -> _Draws:
        count = nodes.shape[1]
        constants = jnp.append(1.0, demographics)[:, None]
        inputs = jnp.concatenate([jnp.broadcast_to(constants, (len(constants), count)), nodes])
        coefficients, slopes = loadings @ inputs, jnp.ones((1, 1))
        if (logged := self._signs[:, None] != 0).any():
            # The cap keeps a hopeless node's gradient finite, so that its weight of zero can cancel it.
            coefficients = jnp.where(
                logged, self._signs[:, None] * jnp.exp(jnp.minimum(coefficients, 100)), coefficients
            )
            slopes = jnp.where(logged, coefficients, 1.0)

        def add_strip(strip: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            differences, log_probability, probabilities = _strip(block, strip, coefficients)
            return totals[0] + log_probability, totals[1] - differences.T @ probabilities.reshape(-1, count)

        start = (jnp.zeros(count), jnp.zeros_like(coefficients))
        log_probability, gradient = jax.lax.fori_loop(span[0], span[1], add_strip, start)
        top = log_probability.max()
        weights = jnp.exp(log_probability - top)
        posterior, gradient = weights / weights.sum(), gradient * slopes
        score = ((gradient * posterior) @ inputs.T)[self._places]
        return _Draws(top + jnp.log(weights.mean()), score, posterior, coefficients, inputs, slopes, gradient)

    def _hessian(self, draws: _Draws, block: UserBlock, span: Array) -> Array:
        """The variance of the nodes' scores plus the mean of their Hessians, both under the user's posterior."""
        column, source = self._places
        node_scores = draws.gradient[column] * draws.inputs[source]
        weighted = node_scores * draws.posterior
        hessian = weighted @ node_scores.T - jnp.outer(draws.score, draws.score)
        logged = self._signs[column] != 0
        if logged.any():
            hessian += (logged & (column[:, None] == column)) * (weighted @ draws.inputs[source].T)

        # How a parameter moves its coefficient at each node. Most parameters share one of a few such rows.
        kinds, kind = np.unique(np.stack([np.where(logged, column, -1), source]), axis=1, return_inverse=True)
        rates = draws.inputs[kinds[1]] * jnp.sqrt(draws.posterior)
        if logged.any():
            rates = rates * jnp.where(kinds[0, :, None] >= 0, draws.slopes[kinds[0]], 1.0)
        first, second = np.triu_indices(len(rates))
        pair = np.zeros((len(rates), len(rates)), int)
        pair[first, second] = pair[second, first] = np.arange(first.size)
        rate_pairs = rates[first] * rates[second]

        def add_strip(strip: Array, hessian: Array) -> Array:
            differences, _, probabilities = _strip(block, strip, draws.coefficients)
            by_parameter = differences[:, column]
            means = jnp.einsum("jtp,jtr->tpr", by_parameter.reshape(*probabilities.shape[:2], -1), probabilities)
            means = (means * rates[kind]).swapaxes(0, 1).reshape(column.size, -1)
            moments = (probabilities.reshape(len(differences), -1) @ rate_pairs.T)[:, pair[np.ix_(kind, kind)]]
            return hessian + means @ means.T - (by_parameter[:, :, None] * by_parameter[:, None] * moments).sum(axis=0)

        return jax.lax.fori_loop(span[0], span[1], add_strip, hessian)


def _strip(block: UserBlock, strip: Array, coefficients: Array) -> tuple[Array, Array, Array]:
    offset = block.offset[strip]
    differences = block.differences[strip].reshape(offset.size, -1)
    return differences, *strip_logit((differences @ coefficients).reshape(*offset.shape, -1) + offset[..., None])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def simulated_log_likelihood(layout: Layout, parameters: Parameters, block: UserBlock) -> Array:
    """Each user's weighted log-likelihood, differentiable once in `parameters`."""
    return SimulatedTerms(layout).scores(parameters, block)[0]


@simulated_log_likelihood.defjvp
def _simulated_jvp(layout: Layout, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    values, scores = SimulatedTerms(layout).scores(*primals)
    return values, tangents[0] @ scores


def simulation_mean_square(
    layout: Layout, point: np.ndarray, blocks: list[UserBlock], response: np.ndarray, seed: int, places: np.ndarray
) -> np.ndarray:
    """The mean squared error matrix that finitely many nodes leave in the estimate, from one fresh set of nodes.

    `response` turns a change in the gradient into a change in the estimate. The noise comes from how the two sets'
    scores differ user by user, and the bias from the jackknife: pooling the sets halves it.
    """
    scores = compiled(SimulatedTerms.scores, SimulatedTerms(layout), point, blocks[0], calls=SLOPE_PASSES * len(blocks))
    users, tastes, simulations = blocks[0].nodes.shape
    sobol = sobol_source(tastes, places.max() + 1, simulations, np.random.default_rng([seed, 0, 1]))

    def compare(numbered: tuple[int, UserBlock]) -> tuple[np.ndarray, np.ndarray]:
        number, block = numbered
        fresh = block._replace(nodes=sobol(places.take(number * users + np.arange(users), mode="clip")))
        (own_value, own), (new_value, new) = (map(np.asarray, scores(point, part)) for part in (block, fresh))
        lead = np.tanh((own_value - new_value) / (2 * np.maximum(np.asarray(block.weight), 1e-300)))
        return (own - new) @ (own - new).T / 2, (own - new) @ lead

    found = map_threads(compare, enumerate(blocks))
    noise, bias = total([np.sum(parts, axis=0) for parts in zip(*found, strict=True)])
    return response @ (noise + np.outer(bias, bias)) @ response.T
