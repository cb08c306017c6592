"""The compiled loop of a simulation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.bandits.arrays import Array, State, part, replaced
from structural.bandits.core import Core, Observations
from structural.bandits.environments import Rounds


class Draws(NamedTuple):
    """The environment's luck and the agent's. With `normals`, the agent samples and works out no propensity."""

    rounds: Rounds
    uniforms: Array
    normals: Array | None


class Record(NamedTuple):
    """A row for each decision. `chances` has no columns unless logs are kept."""

    arm: Array
    propensity: Array
    regret: Array
    chances: Array


class Call(NamedTuple):
    """A call of the program for the rows from `start` to `end` of rounds that begin at step `offset`."""

    rounds: Rounds
    record: Record
    offset: int
    start: int
    end: int

    def read(self) -> tuple[Observations, Record]:
        """Waits for the call."""
        record = Record(*(np.asarray(column)[self.start : self.end] for column in self.record))
        rewards = self.rounds.rewards[np.arange(self.start, self.end), record.arm]
        return Observations(self.rounds.contexts[self.start : self.end], record.arm, rewards, record.propensity), record


def advance(
    static: tuple[Core, int, bool], state: State, draws: Draws, first: Array, start: Array, end: Array
) -> tuple[State, Record]:
    """The state after the batches from `start` to `end`, and their decisions. The first row is decision `first`."""
    (core, batch, keep_logs), size = static, len(draws.uniforms)
    shape = (size,) if batch == 1 else (size // batch, batch)
    draws = jax.tree.map(lambda values: values.reshape(shape + values.shape[1:]), draws)

    def step(index: Array, carry: tuple[State, Record]) -> tuple[State, Record]:
        state, record = carry
        (context, means, rewards), uniform, normals = jax.tree.map(lambda values: part(values, index), draws)
        if normals is None:
            number = first + index * batch + np.arange(batch).reshape(shape[1:])
            arm, chances = core.choose(state, context, None, number, uniform)
        else:
            arm, chances = core.sample(state, context, uniform, normals), jnp.ones(means.shape)
        of_arm = part if batch == 1 else jax.vmap(part)
        seen = Observations(context, arm, of_arm(rewards, arm), of_arm(chances, arm))
        state = core.update(state, *seen) if batch == 1 else core.update_first(state, seen, batch)
        new = Record(arm, seen.propensity, means.max(-1) - of_arm(means, arm), chances)
        return state, jax.tree.map(lambda rows, row: replaced(rows, index, row) if rows.size else rows, record, new)

    blank = Record(
        jnp.zeros(shape, int), jnp.zeros(shape), jnp.zeros(shape), jnp.zeros((*shape, core.arms * keep_logs))
    )
    state, record = jax.lax.fori_loop(start, end, step, (state, blank))
    return state, jax.tree.map(lambda rows: rows.reshape(size, *rows.shape[len(shape) :]), record)
