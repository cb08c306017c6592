"""All that changes in a live agent: its state, and its decisions with their rewards."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.bandits.arrays import State
from structural.bandits.reading import Layout
from structural.storable import storable
from structural.tables import logs

NUMBER, ARM, REWARD, CONTEXT = range(4)
# In the reward's place, since a reward is finite.
PENDING, DISCARDED = np.nan, -np.inf
_BLOCK = 1024


@dataclass(frozen=True, slots=True)
class Decision:
    """One choice, to hand back to `update` with its reward.

    Attributes:
        id: How many decisions the agent had made before. `update` accepts this in place of the decision.
        arm: The label of the arm to play.
        propensity: The probability with which that arm was chosen.
        probabilities: That of every arm, in the order of the agent's `labels`.
    """

    id: int
    arm: Any
    propensity: float
    probabilities: np.ndarray

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Decision) and (self.id, self.arm) == (other.id, other.arm)
        return same and np.array_equal(self.probabilities, getattr(other, "probabilities", None))

    def __hash__(self) -> int:
        return hash((self.id, self.arm))

    def __repr__(self) -> str:
        return f"Decision(id={self.id}, arm={self.arm!r}, propensity={self.propensity:.4g})"


@storable
@dataclass(eq=False, repr=False)
class Memory:
    """A row of `rows` is a decision's number, arm and reward, its context, and every arm's probability."""

    state: State
    rows: np.ndarray
    decisions: int = 0

    def __post_init__(self) -> None:
        self.lock = threading.RLock()
        self._uniforms: tuple[int, np.ndarray] = (-1, np.empty(0))
        self._move_to(self.rows, len(self.rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.state, self.rows, self.decisions)

    def next_uniform(self, seed: int) -> Any:
        block, place = divmod(self.decisions, _BLOCK)
        if self._uniforms[0] != block:
            self._uniforms = block, uniforms(seed, block * _BLOCK, _BLOCK)
        return self._uniforms[1][place]

    def record(self, context: np.ndarray, arm: Any, probabilities: np.ndarray, keep: bool) -> None:
        """Add one pending decision, or a row of them each. Unless `keep`, finished ones may be dropped for room."""
        count = 1 if context.ndim == 1 else len(context)
        if len(self.rows) + count > len(self._buffer):
            kept = self.rows if keep else self.rows[np.isnan(self.rows[:, REWARD])]
            self._move_to(kept, max(2 * len(kept) + count, 256))
        start, first = len(self.rows), self.decisions
        if context.ndim == 1:
            row, end = self._buffer[start], CONTEXT + context.size
            row[NUMBER], row[ARM], row[REWARD], row[CONTEXT:end], row[end:] = (
                first,
                arm,
                PENDING,
                context,
                probabilities,
            )
            self.pending[first] = start
        else:
            numbers = range(first, first + count)
            self._buffer[start : start + count] = rows_of(numbers, arm, np.full(count, PENDING), context, probabilities)
            self.pending.update(zip(numbers, range(start, start + count), strict=True))
        self.rows, self.decisions = self._buffer[: start + count], first + count

    def close(self, number: int, reward: float) -> None:
        self.rows[self.pending.pop(number), REWARD] = reward

    def _move_to(self, rows: np.ndarray, capacity: int) -> None:
        buffer = np.empty((capacity, rows.shape[1]))
        buffer[: len(rows)] = rows
        places = np.flatnonzero(np.isnan(rows[:, REWARD]))
        self.pending: dict[int, int] = dict(
            zip(rows[places, NUMBER].astype(int).tolist(), places.tolist(), strict=True)
        )
        self._buffer, self.rows = buffer, buffer[: len(rows)]


def uniforms(seed: int, start: int, count: int) -> np.ndarray:
    """The random numbers of decisions `start` onwards. They depend on nothing else, so no generator is saved."""
    return np.random.Generator(np.random.PCG64(seed).advance(start)).random(count)


def rows_of(numbers: Any, arms: Any, rewards: Any, contexts: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.column_stack([numbers, arms, rewards, contexts, probabilities])


def log_frame(rows: np.ndarray, layout: Layout) -> pd.DataFrame:
    """The decisions that have their reward."""
    rows, end = rows[np.isfinite(rows[:, REWARD])], CONTEXT + len(layout.names)
    contexts = pd.DataFrame(rows[:, CONTEXT:end], columns=list(layout.names))
    numbers, arms = rows[:, NUMBER].astype(int), rows[:, ARM].astype(int)
    return logs.bandit_log(numbers, contexts, layout.labels, arms, rows[:, REWARD], rows[:, end:])
