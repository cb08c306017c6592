"""The core of Thompson sampling for yes-or-no rewards without a context."""

from dataclasses import dataclass

import numpy as np

from structural.bandits import chances
from structural.bandits.arrays import Array, State, namespace, replaced
from structural.bandits.core import Core


@dataclass(frozen=True, kw_only=True)
class BernoulliCore(Core):
    """`shapes` holds the two parameters of each arm's beta posterior."""

    prior: tuple[float, ...]

    def init(self, seed: int) -> State:
        return {"counts": np.zeros(self.arms), "shapes": np.tile(np.array(self.prior, float), (self.arms, 1))}

    def preferences(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        best = chances.best_of_betas(state["shapes"][:, 0], state["shapes"][:, 1], available)
        return best * namespace(best).ones((*context.shape[:-1], 1))

    def absorb(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        counts, shapes = state["counts"], state["shapes"]
        own = shapes[arm] + namespace(shapes).array([reward, 1 - reward])
        return {"counts": replaced(counts, arm, counts[arm] + 1), "shapes": replaced(shapes, arm, own)}
