"""An exact sampler for normal hierarchies, many times faster than NUTS on the whole model.

Given the population, users are independent, so all of them take a Hamiltonian step at once, each accepted on its
own. The global parameters then move with the users' partially centred residuals held fixed (see `centring`).
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.distributed.checkpoints import Stage
from structural.inference.centring import (
    Centring,
    Hierarchy,
    Quadratic,
    Users,
    hamiltonian_move,
    joint_log_density,
    local_derivatives,
    user_log_density,
)
from structural.inference.chains import Chains, Posterior, require_room_for_draws
from structural.inference.predictive import as_key, random_keys
from structural.inference.settings import Settings
from structural.inference.starts import Gaussian
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64, to_device
from structural.numerics.threads import map_threads, progress_bar

# In whitened coordinates a quarter turn of the Hamiltonian flow gives an independent draw.
_QUARTER_TURN = np.pi / 2
_MAX_LEAPS, _USER_LEAPS = 24, 3
_MAX_STEP, _MAX_USER_STEP = 0.9, 0.6
_USER_ACCEPTANCE = 0.85
_DIVERGENCE = 1000.0
_CAREFUL_EVERY = 9
_ROUND = 10
# The fractions of the warm-up after which the metric is estimated afresh. The last stretch tunes only step sizes.
_WINDOWS = (0.04, 0.08, 0.12, 0.18, 0.26, 0.36, 0.52, 0.86)


class _State(NamedTuple):
    key: Any
    iteration: Any
    position: Any
    users: Any
    log_step: Any
    user_log_steps: Any


class _Tuning(NamedTuple):
    quadratic: Quadratic
    root: Any
    rate: Any
    target_accept: Any


def sample_hierarchy(
    hierarchy: Hierarchy, data: Any, settings: Settings, guess: Gaussian, users: np.ndarray
) -> Posterior:
    """Draws of the global parameters. The chains start within `guess`, and with the users at `users`."""
    require_room_for_draws(settings, guess.mean.size)
    rng = np.random.default_rng(settings.seed)
    starts = guess.mean + rng.uniform(-2, 2, (settings.chains, guess.mean.size)) @ guess.root.T
    states = _first_states(starts, users, settings.seed)
    stand_in = _StandIn(hierarchy, states[0], data)
    tuning = _Tuning(stand_in.shapes, guess.root, 0.3, settings.target_accept)
    chains = Chains(_transition, hierarchy, states[0], (data, tuning))
    chains.states = states

    with progress_bar("MCMC", settings.chains * (settings.warmup + settings.kept), settings.progress) as bar:
        tuning = _warm_up(chains, stand_in, tuning, data, settings.warmup, bar)
        chains.states = _with_pooled_steps(chains.states)
        posterior = chains.sample(settings, (data, to_device(tuning._replace(rate=0.0))), bar)
    statistics = {name: values for name, values in posterior.statistics.items() if name != "gradient"}
    return dataclasses.replace(posterior, statistics=statistics)


def _warm_up(chains: Chains, stand_in: "_StandIn", tuning: _Tuning, data: Any, length: int, bar: Any) -> _Tuning:
    ends = sorted({*np.ceil(length * np.array(_WINDOWS)).astype(int).tolist(), length})
    stage = Stage("warm-up")
    state, (done, records) = stage.resumed((chains.states, tuning, stand_in.memory), (0, []))
    chains.states, tuning, stand_in.memory = state
    bar.update(done * len(chains.states))
    for begin, end in zip([0, *ends], ends, strict=False):
        while done < end:
            rate, count = 0.3 if end < length else 0.3 / (1 + (done - begin) / 5), min(_ROUND, end - done)
            tuning = tuning._replace(quadratic=stand_in.refreshed(chains.states), rate=rate)
            records.append(chains.run(count, (data, to_device(tuning)), bar, saved=False))
            if (done := done + count) == end < length:
                positions, gradients = (np.hstack([part[key] for part in records]) for key in ("position", "gradient"))
                tuning, records = tuning._replace(root=_better_root(tuning.root, positions, gradients)), []
            stage.save((chains.states, tuning, stand_in.memory), (done, records), now=done == length)
    return tuning


@in_float64
def sample_users(
    hierarchy: Hierarchy, data: Any, positions: np.ndarray, seed: int, progress: bool = True
) -> np.ndarray:
    """`users[draw, taste, user]`: everyone's vector given their own history, for each draw of the global parameters.

    The residuals hardly depend on the population, so they carry over from draw to draw and two steps refresh them.
    """
    data = to_device(data)
    mean = jax.eval_shape(hierarchy.population, positions[0], data).mean
    what = f"Keeping {len(positions):,} draws of {mean.shape[1]:,} users' tastes"
    require_memory(3 * len(positions) * mean.size, what, "Ask for fewer draws.")
    lanes = positions[np.arange(4 * -(-len(positions) // 4)) % len(positions)].reshape(4, -1, positions.shape[1])
    first = np.asarray(compiled(_mean_user, hierarchy, positions[0], data)(positions[0], data))
    states = _first_states(lanes[:, 0], first, seed)
    stand_in = _StandIn(hierarchy, states[0], data)
    chains = Chains(_follow, hierarchy, (states[0], lanes[0]), (data, stand_in.shapes, 0.0))
    with progress_bar("Users", 4 * (6 * _ROUND + lanes.shape[1]), progress) as bar:
        for done in range(6):
            quadratic = to_device(stand_in.refreshed(states))
            chains.states = list(zip(states, lanes, strict=True))
            chains.run(_ROUND, (data, quadratic, 0.3 / (1 + done)), bar, keep=False)
            states = [state for state, _ in chains.states]
        chains.states = list(zip(_with_pooled_steps(states), lanes, strict=True))
        users = chains.run(lanes.shape[1], (data, quadratic, 0.0), bar)["users"]
    return users.reshape(-1, *mean.shape)[: len(positions)]


def _first_states(positions: np.ndarray, users: np.ndarray, seed: int) -> list[_State]:
    steps = np.full(users.shape[1], np.log(0.3))
    keys = random_keys(len(positions), seed)
    return [
        _State(key, np.int64(0), position, users, np.log(0.2), steps)
        for key, position in zip(keys, positions, strict=True)
    ]


def _with_pooled_steps(states: list[_State]) -> list[_State]:
    step = np.mean([np.asarray(state.log_step) for state in states])
    user_steps = np.mean([np.asarray(state.user_log_steps) for state in states], axis=0)
    return [state._replace(log_step=step, user_log_steps=user_steps) for state in states]


class _StandIn:
    """The users' quadratic stand-ins, from derivatives averaged over the chains and their recent past."""

    def __init__(self, hierarchy: Hierarchy, like: _State, data: Any) -> None:
        self._derivatives = compiled(local_derivatives, hierarchy, like.position, like.users, data)
        self._data = data
        self.memory: tuple[int, list[Any]] = (0, [0.0] * 5)
        _, users, _, information, cross = self._derivatives.output
        self.shapes = Quadratic(information, cross, users)

    def refreshed(self, states: list[_State]) -> Quadratic:
        found = map_threads(lambda state: self._derivatives(state.position, state.users, self._data), states)
        count, average = self.memory
        # The first rounds are far from the posterior, so they are forgotten faster than a plain mean would.
        share = min(1.0, 3 / (count + 1))
        latest = [np.mean([np.asarray(part) for part in parts], axis=0) for parts in zip(*found, strict=True)]
        self.memory = count + 1, [(1 - share) * old + share * new for old, new in zip(average, latest, strict=True)]
        return Quadratic.around(*self.memory[1])


def _better_root(root: np.ndarray, positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The geometric mean of the draws' covariance and the inverse of their whitened gradients' covariance.

    For a normal posterior both are the answer, and their mean is exact even from a few correlated draws
    (Seyboldt's nutpie adapts this way). Directions that the draws did not explore keep their scale.
    """

    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix)
        return vectors * np.maximum(values, 1e-12) ** exponent @ vectors.T

    def covariance(rows: np.ndarray) -> np.ndarray:
        rows = rows - rows.mean(axis=0)
        return rows.T @ rows / len(rows)

    size = len(root)
    spread = covariance(np.linalg.solve(root, positions.reshape(-1, size).T).T)
    stiffness = covariance(np.nan_to_num(gradients.reshape(-1, size)))
    ridge = min(0.3, size / positions[..., 0].size) * 0.3 * np.eye(size)
    half = power(stiffness + ridge, 0.5)
    inverse = np.linalg.inv(half)
    return root @ power(inverse @ power(half @ (spread + ridge) @ half, 0.5) @ inverse, 0.5)


def _mean_user(hierarchy: Hierarchy, position: Array, data: Any) -> Users:
    return hierarchy.population(position, data).mean


def _move_users(
    hierarchy: Hierarchy, centring: Centring, residuals: Users, log_steps: Array, rate: Array, data: Any, key: Array
) -> tuple[Users, Array]:
    jitter_key, move_key = jax.random.split(key)
    # An occasional short step frees a user who sits where the likelihood is much steeper than usual.
    steps = jnp.exp(log_steps) * jax.random.uniform(jitter_key, log_steps.shape, minval=0.4, maxval=1.3)
    move = hamiltonian_move(
        lambda residuals: (user_log_density(hierarchy, centring.population, centring.users(residuals), data), None),
        residuals,
        steps,
        _USER_LEAPS,
        move_key,
    )
    return move.position, jnp.minimum(log_steps + rate * (move.acceptance - _USER_ACCEPTANCE), np.log(_MAX_USER_STEP))


def _transition(hierarchy: Hierarchy, state: _State, shared: tuple[Any, _Tuning]) -> tuple[_State, dict[str, Array]]:
    data, tuning = shared
    user_key, jitter_key, global_key = jax.random.split(jax.random.fold_in(as_key(state.key), state.iteration), 3)
    centring = Centring.of(hierarchy.population(state.position, data), tuning.quadratic)
    residuals, user_log_steps = _move_users(
        hierarchy, centring, centring.residuals(state.users), state.user_log_steps, tuning.rate, data, user_key
    )

    def log_density(shift: Array) -> tuple[Array, Users]:
        population = hierarchy.population(state.position + tuning.root @ shift, data)
        return joint_log_density(hierarchy, population, tuning.quadratic, residuals, data)

    step = jnp.exp(state.log_step)
    leaps = jnp.clip(jnp.round(_QUARTER_TURN / step), 2, _MAX_LEAPS).astype(int)
    # Short steps now and then reach where the posterior is too steep for the usual ones. Only if they diverge too
    # might part of it be missed.
    careful = state.iteration % _CAREFUL_EVERY == _CAREFUL_EVERY - 1
    step = step * jax.random.uniform(jitter_key, minval=0.7, maxval=1.2) / jnp.where(careful, 4, 1)
    leaps = jnp.where(careful, 2 * leaps, leaps)
    move = hamiltonian_move(log_density, jnp.zeros_like(state.position), step, leaps, global_key)
    position = state.position + tuning.root @ move.position
    change = jnp.where(careful, 0.0, tuning.rate * (move.acceptance - tuning.target_accept))
    log_step = jnp.minimum(state.log_step + change, np.log(_MAX_STEP))
    record = {
        "position": position,
        "gradient": move.gradient,
        "diverging": careful & (move.energy_error > _DIVERGENCE),
        "acceptance_rate": move.acceptance,
        "n_steps": leaps,
    }
    return _State(state.key, state.iteration + 1, position, move.extra, log_step, user_log_steps), record


def _follow(
    hierarchy: Hierarchy, carry: tuple[_State, Array], shared: tuple[Any, Quadratic, Array]
) -> tuple[tuple[_State, Array], dict[str, Array]]:
    """Move to the next given draw of the global parameters, and refresh the users there."""
    (state, queue), (data, quadratic, rate) = carry, shared
    before = Centring.of(hierarchy.population(state.position, data), quadratic)
    centring = Centring.of(hierarchy.population(queue[0], data), quadratic)
    key = jax.random.fold_in(as_key(state.key), state.iteration)

    def refresh(index: Array, inner: tuple[Users, Array]) -> tuple[Users, Array]:
        return _move_users(hierarchy, centring, *inner, rate, data, jax.random.fold_in(key, index))

    residuals, log_steps = jax.lax.fori_loop(0, 2, refresh, (before.residuals(state.users), state.user_log_steps))
    state = _State(state.key, state.iteration + 1, queue[0], centring.users(residuals), state.log_step, log_steps)
    return (state, jnp.roll(queue, -1, axis=0)), {"users": state.users}
