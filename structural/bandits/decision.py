"""What an agent answers with."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class Decision:
    """One choice, to hand back to `update` with its reward.

    Attributes:
        id: How many decisions the agent had made before. `agent.decision(id)` finds it again.
        arm: The label of the arm to play.
        propensity: The probability with which that arm was chosen.
        probabilities: That of every arm, in the order of the agent's `labels`.
        context: The features that it was made for.
    """

    id: int
    arm: Any
    propensity: float
    probabilities: np.ndarray
    context: np.ndarray

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Decision):
            return NotImplemented
        same = (self.id, self.arm, self.propensity) == (other.id, other.arm, other.propensity)
        return same and np.array_equal(self.context, other.context)

    def __hash__(self) -> int:
        return hash((self.id, self.arm))

    def __repr__(self) -> str:
        return f"Decision(id={self.id}, arm={self.arm!r}, propensity={self.propensity:.4g})"


def decisions_of(
    labels: tuple[Any, ...], numbers: list[int], arms: np.ndarray, chances: np.ndarray, contexts: np.ndarray
) -> list[Decision]:
    parts = zip(numbers, arms.tolist(), chances, contexts, strict=True)
    return [Decision(number, labels[arm], row.item(arm), row, context) for number, arm, row, context in parts]
