"""What every live agent does: check the input, call its core, and record the decision."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from structural.bandits import ordering
from structural.bandits.core import OPENING, Core, Observations
from structural.bandits.decision import Decision, decisions_of
from structural.bandits.memory import CONTEXT, DISCARDED, Memory, uniforms
from structural.bandits.reading import Layout, read_reward, read_rewards, require_flag, require_number
from structural.bandits.reports import AgentReport
from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.tables import logs
from structural.tables.columns import read_numbers
from structural.tables.frames import as_frame, column_name

_FLOATS_AT_ONCE = 2**19
# A live agent checks itself once, when this decision's reward arrives.
_CHECKED_DECISION = 250


@dataclass(frozen=True, eq=False, repr=False)
class Agent(AgentReport):
    """A bandit that chooses, and learns from rewards whenever they arrive. A refused call leaves it as it was.

    Attributes:
        arms: How many, or their labels.
        features: How many numbers a context has, or their names.
        floor: The least propensity of an available arm. Left out, Thompson sampling keeps every arm above
            `(1 + rewards) ** -0.7 / arms`, and `LinUCB` has no floor.
        keep_log: If false, only pending decisions are kept, so memory does not grow.
        seed: The same seed and the same calls give the same decisions.
        memory: What `structural.load` restores. Leave it out.
    """

    arms: Any
    features: Any = 0
    _: KW_ONLY
    floor: float | None = None
    keep_log: bool = True
    seed: int = 0
    memory: Memory = None  # type: ignore[assignment]
    binary: ClassVar[bool] = False

    def __post_init__(self) -> None:
        layout = self.layout
        if not np.isscalar(self.arms):
            vars(self)["arms"] = layout.labels
        if layout.named:
            vars(self)["features"] = layout.names
        require_count("seed", self.seed, 0)
        require_flag("keep_log", self.keep_log)
        if self.floor is not None:
            require_number("floor", self.floor, 0, 1 / len(layout.labels))
        if self.memory is None:
            rows = np.empty((0, CONTEXT + len(layout.names) + len(layout.labels)))
            vars(self)["memory"] = Memory(self.core.init(self.seed), rows)

    @cached_property
    def layout(self) -> Layout:
        """The arms' `labels` and the features' `names`."""
        return Layout.of(self.arms, self.features)

    @cached_property
    def core(self) -> Core:
        """The pure `init`, `choose` and `update` behind this agent, for NumPy or JAX arrays."""
        return self._core(arms=len(self.labels), features=len(self.layout.names))

    def choose(self, context: Any = None, *, available: Any = None) -> Decision:
        """Pick an arm.

        Args:
            context: The features in order, or a mapping or Series that holds them by name.
            available: The labels of the arms on offer, or True or False for each arm.
        """
        layout, memory = self.layout, self.memory
        context = layout.context(context)
        mask = None if available is None else layout.available(available)
        with memory.lock:
            number = memory.decisions
            arm, chances = self.core.choose(memory.state, context, mask, number, memory.next_uniform(self.seed))
            memory.record(context, arm, chances, self.keep_log)
        return Decision(number, layout.labels[arm], chances.item(arm), chances, context)

    def update(self, decision: Decision, reward: float) -> None:
        """Learn from the reward of a pending decision, in any order."""
        memory, reward = self.memory, read_reward(reward, self.binary)
        with memory.lock:
            arm = memory.arm_of(decision, self.layout.labels)
            if self.core.order_matters:
                ordering.expect(memory, [decision.id])
            if memory.is_lent:
                memory.state, memory.is_lent = self.core.own(memory.state), False
            state = self.core.absorb(memory.state, decision.context, arm, reward, decision.propensity)
            if OPENING in state:
                row = decision.context[None], np.array([arm]), np.array([reward]), np.array([decision.propensity])
                state = self.core.reviewed(state, Observations(*row))
            memory.state = state
            memory.close(decision.id, reward)
            if memory.backlog:
                ordering.settle(memory, self.core)
        if decision.id == _CHECKED_DECISION:
            self.warn_of_problems()

    def choose_batch(self, contexts: Any, *, available: Any = None) -> list[Decision]:
        """`choose` for each row of a table or matrix; without features, for that many decisions.

        `available` is as for `choose`, or a table of True and False with a row for each context.
        """
        memory, (matrix, mask) = self.memory, self._read(contexts, available)
        with memory.lock:
            first = memory.decisions
            numbers, randoms = first + np.arange(len(matrix)), uniforms(self.seed, first, len(matrix))
            arms, chances = np.empty(len(matrix), int), np.empty((len(matrix), len(self.labels)))
            for part in self._parts(len(matrix)):
                offered = None if mask is None else mask[part]
                chosen = self.core.choose(memory.state, matrix[part], offered, numbers[part], randoms[part])
                arms[part], chances[part] = chosen
            memory.record(matrix, arms, chances, self.keep_log)
        return decisions_of(self.labels, numbers.tolist(), arms, chances, matrix)

    def update_batch(self, decisions: Iterable[Decision], rewards: Any) -> None:
        """`update` for each decision in turn. If one is refused, none is used."""
        if not isinstance(decisions, Iterable):
            raise DataError("update_batch takes a list of decisions. For one, use update.")
        memory, decisions, rewards = self.memory, list(decisions), read_rewards(rewards, self.binary)
        if len(decisions) != len(rewards):
            raise DataError(f"There are {len(decisions):,} decisions and {len(rewards):,} rewards. Give one for each.")
        with memory.lock:
            seen = memory.observations(decisions, rewards, self.labels)
            if self.core.order_matters:
                ordering.expect(memory, [decision.id for decision in decisions])
            memory.state = self.core.update_many(memory.state, seen, True)
            for decision, reward in zip(decisions, rewards, strict=True):
                memory.close(decision.id, reward)
            ordering.settle(memory, self.core)
        if any(decision.id == _CHECKED_DECISION for decision in decisions):
            self.warn_of_problems()

    def discard(self, decision: Decision) -> None:
        """Give up on a pending decision's reward. If silence means no sale, update with a reward of zero instead."""
        with self.memory.lock:
            self.memory.arm_of(decision, self.labels)
            self.memory.close(decision.id, DISCARDED)
            ordering.settle(self.memory, self.core)

    def warm_start(
        self, log: Any, *, action: str = "arm", reward: str = "reward", propensity: Any = None, progress: bool = True
    ) -> Self:
        """Learn from past rows, which do not enter this agent's own log, and return the agent.

        Args:
            log: A table with the features by name (`x0`, `x1`, ... if they have none), the arm and the reward.
            action: The column of the arms that were played.
            reward: The column of rewards.
            propensity: A column or a number: the chance of the arm that was played. By default, the column
                `propensity` if there is one. Only balanced Thompson sampling needs it.
            progress: Whether long work shows a progress bar.
        """
        frame = as_frame(log)
        columns = [column_name(frame, name, "features=") for name in self.layout.names]
        contexts = self.layout.contexts(frame[columns])
        arms = self.layout.arms(frame[column_name(frame, action, "action=")])
        rewards = read_rewards(read_numbers(frame, column_name(frame, reward, "reward=")), self.binary)
        if propensity is None and logs.PROPENSITY not in frame.columns:
            if self._needs_propensities:
                raise DataError(
                    "A balanced agent weights rewards by their propensity. Give propensity= a column or number."
                )
            propensity = 1.0
        chances = logs.read_propensity(frame, logs.PROPENSITY if propensity is None else propensity)
        memory, seen = self.memory, Observations(contexts, arms, rewards, chances)
        seen = ordering.unclumped(seen) if self.core.order_matters else seen
        with memory.lock:
            state, backlog = self.core.update_many(memory.state, seen, progress), memory.backlog
            if backlog:
                backlog = backlog | {"state": self.core.update_many(backlog["state"], seen, progress)}
            memory.state, memory.backlog = state, backlog
            memory.remember(contexts, rewards)
        return self

    def probabilities(self, contexts: Any = 1, *, available: Any = None) -> pd.DataFrame:
        """A row per context and a column per arm: the probabilities of the next decision. Nothing is recorded."""
        matrix, mask = self._read(contexts, available)
        chances, state, number = np.empty((len(matrix), len(self.labels))), self.state, self.memory.decisions
        for part in self._parts(len(matrix)):
            chances[part] = self.core.probabilities(state, matrix[part], None if mask is None else mask[part], number)
        return self._by_arm(chances, contexts)

    @property
    def pending(self) -> list[Decision]:
        """The decisions that await a reward, oldest first."""
        with self.memory.lock:
            return self.memory.recalled(list(self.memory.pending), self.labels)

    def decision(self, id: int) -> Decision:
        """The pending decision with that `id`, for when only the number travelled with the request."""
        require_count("id", id, 0)
        with self.memory.lock:
            return self.memory.recalled([int(id)], self.labels)[0]

    @abstractmethod
    def _core(self, **sizes: Any) -> Core: ...

    @property
    def _needs_propensities(self) -> bool:
        return False

    @property
    def _floats_per_context(self) -> int:
        return len(self.labels) * (len(self.layout.names) + 100)

    def _read(self, contexts: Any, available: Any) -> tuple[np.ndarray, np.ndarray | None]:
        matrix = self.layout.contexts(contexts)
        floats = 4 * len(matrix) * (self.memory.rows.shape[1] + 10)
        require_memory(floats, f"A batch of {len(matrix):,} contexts", "Pass fewer at a time.")
        return matrix, None if available is None else self.layout.available(available, len(matrix))

    def _parts(self, rows: int) -> list[slice]:
        size = max(16, _FLOATS_AT_ONCE // self._floats_per_context // 16 * 16)
        return [slice(start, start + size) for start in range(0, rows, size)]
