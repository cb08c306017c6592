"""An agent as pure functions of a state, on NumPy or JAX arrays alike."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from structural.bandits import chances
from structural.bandits.arrays import Array, State
from structural.numerics.compilation import compiled
from structural.numerics.precision import in_float64, to_device, to_numpy
from structural.numerics.threads import progress_bar

# Hadad and others (2021) need the floor to fall more slowly than 1 / rewards, and use this power.
FLOOR_DECAY = 0.7
_WORTH_COMPILING, _CHUNK = 10_000, 4096
# The rows that a state keeps for as long as its prior may be revised. They grow, so compiled programs go without.
OPENING = "opening"


class Observations(NamedTuple):
    """Rows to learn from. An arm is its position."""

    context: Array
    arm: Array
    reward: Array
    propensity: Array


@dataclass(frozen=True, kw_only=True)
class Core(ABC):
    """`init`, `choose` and `update`. A state is a dictionary, whose `counts` are each arm's rewards.

    Attributes:
        arms: How many.
        features: The length of a context.
        floor: The least propensity of an available arm, or None for one that falls as rewards arrive.
    """

    arms: int
    features: int
    floor: float | None
    order_matters: ClassVar[bool] = False

    @abstractmethod
    def init(self, seed: int) -> State:
        """The state before any reward."""

    @abstractmethod
    def preferences(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        """Each arm's probability before the floor, for one context or a row of them each. `number` counts decisions."""

    @abstractmethod
    def absorb(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        """`update` for a state from `own`, whose NumPy arrays it overwrites."""

    def update(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        """The state after one reward."""
        return self.absorb(self.own(state), context, arm, reward, propensity)

    def own(self, state: State) -> State:
        """A copy for `absorb`, in C's order."""
        return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in state.items()}

    def probabilities(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        preferred = self.preferences(state, context, available, number)
        if self.floor == 0:
            return preferred
        offered = self.arms if available is None else available.sum(-1, keepdims=True)
        return chances.floored(preferred, self.least_chance(state, offered), available)

    def least_chance(self, state: State, offered: Array) -> Array:
        return (1 + state["counts"].sum()) ** -FLOOR_DECAY / offered if self.floor is None else self.floor

    def choose(
        self, state: State, context: Array, available: Array | None, number: Array, uniform: Array
    ) -> tuple[Array, Array]:
        """The arm that a uniform random number picks, and every arm's probability."""
        probabilities = self.probabilities(state, context, available, number)
        return chances.drawn(probabilities, uniform), probabilities

    @property
    def can_sample(self) -> bool:
        """Whether the core has `sample`, and learns without propensities."""
        return False

    def sample(self, state: State, context: Array, uniform: Array, normals: Array) -> Array:
        """An arm with the distribution that `choose` gives it, from a normal number for each arm and no integral."""
        raise NotImplementedError

    def until_revision(self, state: State, contexts: np.ndarray) -> int | None:
        """After how many of these coming contexts `reviewed` will change the prior, if it will."""
        return None

    def reviewed(self, state: State, rows: Observations) -> State:
        """The state that has just learned these rows of NumPy arrays, with its prior fitted to the features' scale."""
        return state

    def with_room(self, state: State, rewards: int) -> State:
        """A state whose shapes need not change in that many more updates."""
        return state

    def update_many(self, state: State, rows: Observations, progress: bool = False) -> State:
        """`update` for each row of NumPy arrays in turn, and then `reviewed`."""
        return self.reviewed(self._updated(state, rows, progress), rows)

    def _updated(self, state: State, rows: Observations, progress: bool = False) -> State:
        if len(rows.arm) >= _WORTH_COMPILING:
            return state | _compiled_updates(self, fixed_part(state), rows, progress)
        state = self.own(state)
        for row in zip(*rows, strict=True):
            state = self.absorb(state, *row)
        return state

    def update_first(self, state: State, rows: Observations, count: Any) -> State:
        """`update` for the first `count` rows, inside a compiled program."""
        return jax.lax.fori_loop(0, count, lambda row, now: self.update(now, *(part[row] for part in rows)), state)


def fixed_part(state: State) -> State:
    return {name: value for name, value in state.items() if name != OPENING}


@in_float64
def _compiled_updates(core: Core, state: State, rows: Observations, progress: bool) -> State:
    state, total = to_device(state), len(rows.arm)
    with progress_bar("Learning", total, progress) as bar:
        for start in range(0, total, _CHUNK):
            places, count = np.arange(start, start + _CHUNK), min(_CHUNK, total - start)
            chunk = Observations(*(part.take(places, axis=0, mode="clip") for part in rows))
            state = jax.block_until_ready(compiled(Core.update_first, core, state, chunk, count)(state, chunk, count))
            bar.update(count)
    return jax.tree.map(lambda value: value if value.ndim else value.item(), to_numpy(state))
