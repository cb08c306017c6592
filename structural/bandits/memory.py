"""All that changes in a live agent: its state, and its decisions with their rewards."""

import bisect
import copy
import struct
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from structural.bandits.arrays import State
from structural.bandits.core import Observations
from structural.bandits.decision import Decision, decisions_of
from structural.bandits.reading import Layout
from structural.errors import DataError, listing
from structural.storable import storable
from structural.tables import logs

NUMBER, ARM, REWARD, CONTEXT = range(4)
# In the reward's place, since a reward is finite.
PENDING, DISCARDED = np.nan, -np.inf
_BLOCK, _SKETCH = 1024, 1024
_STREAM = tuple(b"decisions")


@storable
@dataclass(eq=False, repr=False)
class Memory:
    """A row of `rows` is a decision's number, arm and reward, its context, and every arm's probability.

    `sketch` holds the smallest `row_marks` of the rows of warm starts: enough to tell if a table is among them.
    Updates overwrite the arrays of `state`, so other readers take it through `lend`.
    While rewards are out of turn, `backlog` holds the `state` before decision `first`: see `ordering`.
    """

    state: State
    rows: np.ndarray
    decisions: int = 0
    sketch: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    backlog: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.lock, self.is_lent = threading.RLock(), True
        self._uniforms: tuple[int, np.ndarray] = (-1, np.empty(0))
        self._format = struct.Struct(f"{CONTEXT}d{8 * (self.rows.shape[1] - CONTEXT)}s")
        self._move_to(self.rows, len(self.rows))
        self._oldest = min(self.pending, default=self.decisions)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            return Memory, (self.lend(), self.rows.copy(), self.decisions, self.sketch, self.backlog)

    def snapshot(self) -> "Memory":
        """What `structural.save` writes, since another thread may update the agent meanwhile."""
        return copy.copy(self)

    def lend(self) -> State:
        """The state, which the next update will copy and so leave as it is."""
        with self.lock:
            self.is_lent = True
            return self.state

    def next_uniform(self, seed: int) -> Any:
        block, place = divmod(self.decisions, _BLOCK)
        if self._uniforms[0] != block:
            self._uniforms = block, uniforms(seed, block * _BLOCK, _BLOCK)
        return self._uniforms[1][place]

    def record(self, context: np.ndarray, arm: Any, probabilities: np.ndarray, keep: bool) -> None:
        """Add one pending decision, or a row of them each. Unless `keep`, finished ones may be dropped for room."""
        count = 1 if context.ndim == 1 else len(context)
        if len(self.rows) + count > len(self._buffer):
            first = self.decisions if self.backlog is None else self.backlog["first"]
            kept = self.rows if keep else self.rows[np.isnan(self.rows[:, REWARD]) | (self.rows[:, NUMBER] >= first)]
            self._move_to(kept, max(2 * len(kept) + count, 256))
        start, first = len(self.rows), self.decisions
        if context.ndim == 1:
            # A row's bytes are written and read in a third of the time that NumPy takes.
            rest = context.tobytes() + probabilities.tobytes()
            self._format.pack_into(self._bytes, start * self._format.size, first, int(arm), PENDING, rest)
            self.pending[first] = start
        else:
            numbers = range(first, first + count)
            self._buffer[start : start + count] = rows_of(numbers, arm, np.full(count, PENDING), context, probabilities)
            self.pending.update(zip(numbers, range(start, start + count), strict=True))
        self.rows, self.decisions = self._buffer[: start + count], first + count

    def place(self, number: int) -> int:
        """The row of a pending decision."""
        if (place := self.pending.get(number)) is not None:
            return place
        if 0 <= number < self.decisions:
            raise DataError(f"Decision {number} has already had its reward, or was discarded. Use each one once.")
        raise DataError(f"This agent has not made a decision {number}. Update the agent that made it.")

    def arm_of(self, decision: Decision, labels: tuple[Any, ...]) -> int:
        """The position of the arm of a pending decision, which must be as it was recorded."""
        if not isinstance(decision, Decision):
            raise DataError(
                f"Expected the Decision that choose returned, not {type(decision).__name__}. From its id, get it with "
                "agent.decision(id). To learn from arms that were chosen otherwise, use warm_start."
            )
        place = self.place(decision.id)
        _, arm, _, rest = self._format.unpack_from(self._bytes, place * self._format.size)
        same_context, arm = decision.context.tobytes() == rest[: -8 * len(labels)], int(arm)
        propensity = self.rows.item(place, arm - len(labels))
        if not same_context or decision.arm != labels[arm] or decision.propensity != propensity:
            raise DataError(
                f"{decision!r} is not this agent's decision {decision.id}: its context, arm or propensity differs. "
                "To learn from choices that were made otherwise, use warm_start."
            )
        return arm

    def observations(self, decisions: list[Decision], rewards: np.ndarray, labels: tuple[Any, ...]) -> Observations:
        """Pending decisions, none of them repeated, as rows to learn from."""
        for decision in decisions:
            self.arm_of(decision, labels)
        numbers = pd.Index([decision.id for decision in decisions])
        if numbers.has_duplicates:
            raise DataError(f"The decisions {listing(numbers[numbers.duplicated()])} are in the batch twice.")
        return _observations(self.rows[[self.pending[number] for number in numbers]], len(labels))._replace(
            reward=rewards
        )

    def rewarded(self, first: int, end: int, arms: int) -> Observations:
        """The rewarded decisions from `first` up to `end`."""
        start, stop = (bisect.bisect_left(self.rows[:, NUMBER], number) for number in (first, end))
        return _observations((rows := self.rows[start:stop])[np.isfinite(rows[:, REWARD])], arms)

    def oldest_pending(self) -> int:
        """Its number, or else that of the next decision."""
        while self._oldest < self.decisions and self._oldest not in self.pending:
            self._oldest += 1
        return self._oldest

    def recalled(self, numbers: list[int], labels: tuple[Any, ...]) -> list[Decision]:
        rows, end = self.rows[[self.place(number) for number in numbers]], -len(labels)
        return decisions_of(labels, numbers, rows[:, ARM].astype(int), rows[:, end:], rows[:, CONTEXT:end])

    def close(self, number: int, reward: float) -> None:
        self.rows[self.pending.pop(number), REWARD] = reward

    def remember(self, contexts: np.ndarray, rewards: np.ndarray) -> None:
        self.sketch = np.union1d(self.sketch, row_marks(contexts, rewards)[:_SKETCH])[:_SKETCH]

    def has_seen(self, contexts: np.ndarray, rewards: np.ndarray) -> bool:
        """Whether most of these rows were in a warm start or in the log."""
        marks, own = row_marks(contexts, rewards), self.rows[np.isfinite(self.rows[:, REWARD])]
        sampled = marks if len(self.sketch) < _SKETCH else marks[marks <= self.sketch[-1]]
        logged = row_marks(own[:, CONTEXT : CONTEXT + contexts.shape[1]], own[:, REWARD])
        # By chance alone, at most 1 / e of rows occur exactly once in another sample.
        pairs = (sampled, self.sketch), (marks, logged)
        return any(len(given) >= 20 and np.isin(given, known).mean() > 0.7 for given, known in pairs)

    def _move_to(self, rows: np.ndarray, capacity: int) -> None:
        buffer = np.empty((max(capacity, 1), rows.shape[1]))
        buffer[: len(rows)] = rows
        places = np.flatnonzero(np.isnan(rows[:, REWARD]))
        self.pending: dict[int, int] = dict(
            zip(rows[places, NUMBER].astype(int).tolist(), places.tolist(), strict=True)
        )
        self._buffer, self._bytes, self.rows = buffer, buffer.data.cast("B"), buffer[: len(rows)]


def _observations(rows: np.ndarray, arms: int) -> Observations:
    played = rows[:, ARM].astype(int)
    return Observations(rows[:, CONTEXT:-arms], played, rows[:, REWARD], rows[np.arange(len(rows)), played - arms])


def row_marks(contexts: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Sorted hashes of the rows that occur once. Single precision lets them survive a text file."""
    keys = (contexts @ np.sqrt(np.arange(2.0, contexts.shape[1] + 2)) + np.pi * rewards).clip(-1e38, 1e38)
    marks, counts = np.unique(pd.util.hash_array(keys.astype(np.float32)), return_counts=True)
    return marks[counts == 1]


def uniforms(seed: int, start: int, count: int) -> np.ndarray:
    """The random numbers of decisions `start` onwards. They depend on nothing else, so no generator is saved."""
    # A stream of its own: rewards simulated by `default_rng(seed)` would otherwise share each decision's luck.
    stream = np.random.SeedSequence(seed, spawn_key=_STREAM)
    return np.random.Generator(np.random.PCG64(stream).advance(start)).random(count)


def rows_of(numbers: Any, arms: Any, rewards: Any, contexts: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.column_stack([numbers, arms, rewards, contexts, probabilities])


def log_frame(rows: np.ndarray, layout: Layout) -> pd.DataFrame:
    """The decisions that have their reward."""
    rows, end = rows[np.isfinite(rows[:, REWARD])], CONTEXT + len(layout.names)
    contexts = pd.DataFrame(rows[:, CONTEXT:end], columns=list(layout.names))
    numbers, arms = rows[:, NUMBER].astype(int), rows[:, ARM].astype(int)
    return logs.bandit_log(numbers, contexts, layout.labels, arms, rows[:, REWARD], rows[:, end:])
