"""Many runs of an agent's core, compiled."""

import copy
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from structural.bandits import stepping
from structural.bandits.agent import Agent
from structural.bandits.arrays import State
from structural.bandits.core import OPENING, fixed_part
from structural.bandits.environments import Environment, Rounds
from structural.bandits.memory import rows_of
from structural.bandits.reading import Layout, read_rewards
from structural.bandits.regret import Regret
from structural.bandits.stepping import Call, Draws
from structural.errors import DataError, listing, require_count
from structural.numerics.compilation import Compiled, compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.numerics.threads import map_threads, progress_bar

# With twice the steps, XLA no longer compiles the loop into one kernel, and it runs four times slower.
_STEPS_PER_CALL, _POINTS = 2048, 200


@in_float64
def simulate(
    agents: Agent | Mapping[str, Agent],
    environment: Environment,
    *,
    steps: int | None = None,
    runs: int = 20,
    batch: int = 1,
    keep_logs: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Regret:
    """Run each agent in the environment many times. In a run, all agents meet the same contexts and the same luck.

    Args:
        agents: One, or a mapping from names. Every run starts from what the agent knows now, and leaves it unchanged.
        environment: Its arms and features must be the agents'.
        steps: Decisions in a run. By default, the environment's own `steps`.
        runs: How many.
        batch: Rewards arrive only after every so many decisions.
        keep_logs: Whether the result keeps each run's log. Without logs, Thompson agents that need no propensity draw
            from the posterior directly, so the same seed gives other runs of the same distribution.
        seed: Of the environment and the decisions. The agents' own seeds are not used.
        progress: Whether long work shows a progress bar.
    """
    named = _named(agents, environment)
    steps = environment.steps if steps is None else steps
    for argument, value, least in (("steps", steps, 1), ("runs", runs, 2), ("batch", batch, 1), ("seed", seed, 0)):
        require_count(argument, value, least)
    layout, batch = Layout.of(environment.arms, environment.features), min(batch, steps)
    width = 3 + len(layout.names) + len(layout.labels)
    floats = len(named) * runs * (_POINTS + 2 * keep_logs * steps * width) + 8 * batch * width
    require_memory(floats, f"{runs:,} runs of {steps:,} steps", "Ask for fewer, or leave out keep_logs=.")
    marks = np.unique(np.linspace(0, steps, _POINTS + 1).round().astype(int))
    seeds = np.random.SeedSequence(seed).generate_state(2 * runs, np.uint64).reshape(runs, 2).tolist()
    stop = threading.Event()
    with progress_bar("Simulating", len(named) * runs * steps, progress) as bar:
        runners = [_Runner(agent, environment, steps, batch, marks, keep_logs, bar, stop) for agent in named.values()]
        jobs = [partial(runner.run, runner.compile(seeds[0][0])) for runner in runners]
        try:
            results = [map_threads(job, seeds) for job in jobs]
        finally:
            stop.set()
    curves = np.array([[curve for curve, _ in by_run] for by_run in results])
    logs = np.array([[rows for _, rows in by_run] for by_run in results]) if keep_logs else None
    return Regret.of(tuple(named), marks, curves, tuple(agent.layout for agent in named.values()), logs)


@dataclass(frozen=True)
class _Runner:
    agent: Agent
    environment: Environment
    steps: int
    batch: int
    marks: np.ndarray
    keep_logs: bool
    bar: Any
    stop: threading.Event

    def compile(self, seed: int) -> Compiled:
        """NumPyro models cannot be traced in threads, so this comes first."""
        state, stream = self._begin(seed)
        draws = self._draws(self._checked(next(stream)), np.random.default_rng(0))
        return compiled(
            stepping.advance, (self.agent.core, self.batch, self.keep_logs), fixed_part(state), draws, 0, 0, 0
        )

    def run(self, advance: Compiled, seeds: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """The cumulative regret at the marks, and the log's rows."""
        curve, total, rows = np.zeros(len(self.marks)), 0.0, []
        # A call is read only once the next is under way, so the core is kept busy while Python wakes.
        for call, _ in pairwise(chain(self._calls(advance, seeds), [None])):
            assert call is not None
            seen, record = call.read()
            running, first = total + np.cumsum(record.regret), call.offset + call.start
            inside = (self.marks > first) & (self.marks <= first + len(running))
            curve[inside], total = running[self.marks[inside] - first - 1], running[-1]
            if self.keep_logs:
                rows.append(
                    rows_of(first + np.arange(len(running)), seen.arm, seen.reward, seen.context, record.chances)
                )
            self.bar.update(len(running))
        return curve, np.concatenate(rows) if rows else None

    def _calls(self, advance: Compiled, seeds: list[int]) -> Iterator[Call]:
        """One run. The program also stops after a batch that changes the prior, since NumPy revises that."""
        core, (state, stream), rng = self.agent.core, self._begin(seeds[0]), np.random.default_rng(seeds[1])
        for offset in range(0, self.steps, self._size):
            draws, count = self._draws(self._checked(next(stream)), rng), min(self._size, self.steps - offset)
            first, start = self.agent.memory.decisions + offset, 0
            while start < count:
                if self.stop.is_set():
                    return
                rows = core.until_revision(state, draws.rounds.contexts[start:count]) or count - start
                batches = start // self.batch, -(-(start + rows) // self.batch)
                learned, record = advance(fixed_part(state), draws, first, *batches)
                call = Call(draws.rounds, record, offset, start, min(count, batches[1] * self.batch))
                state, start = state | learned, call.end
                if OPENING in state:
                    state = core.reviewed(state, call.read()[0])
                yield call

    @property
    def _size(self) -> int:
        return self.batch * max(1, _STEPS_PER_CALL // self.batch)

    def _begin(self, seed: int) -> tuple[State, Iterator[Rounds]]:
        core, rng = self.agent.core, np.random.default_rng(seed)
        state, history = copy.deepcopy(self.agent.state), self.environment.history(rng)
        if history is not None and len(history.arm):
            read_rewards(history.reward, self.agent.binary)
            state = core.update_many(state, history)
        return core.with_room(state, self.steps + self.batch), self.environment.stream(rng, self._size)

    def _draws(self, rounds: Rounds, rng: np.random.Generator) -> Draws:
        core = self.agent.core
        normals = rng.standard_normal((self._size, core.arms)) if core.can_sample and not self.keep_logs else None
        return Draws(rounds, rng.random(self._size), normals)

    def _checked(self, drawn: Any) -> Rounds:
        rounds, core = Rounds(*(np.asarray(values, np.float64) for values in drawn)), self.agent.core
        for name, values, columns in zip(Rounds._fields, rounds, (core.features, core.arms, core.arms), strict=True):
            if values.shape != (self._size, columns) or not np.isfinite(values).all():
                raise DataError(
                    f"The environment's {name} must be finite numbers of the shape {(self._size, columns)}; their "
                    f"shape is {values.shape}. Check its draw method."
                )
        if self.agent.binary:
            read_rewards(rounds.rewards.ravel(), True)
        return rounds


def _named(agents: Any, environment: Any) -> dict[str, Agent]:
    named = dict(agents) if isinstance(agents, Mapping) else {type(agents).__name__: agents}
    if not named or not all(isinstance(agent, Agent) for agent in named.values()):
        raise DataError("simulate takes an agent, or a mapping from names to agents, and then an environment.")
    if not isinstance(environment, Environment):
        raise DataError(f"simulate needs an Environment, not {type(environment).__name__}.")
    world = Layout.of(environment.arms, environment.features)
    for name, agent in named.items():
        own, numbered = agent.layout, tuple(range(len(world.labels)))
        same_arms = own.labels == world.labels or (
            len(own.labels) == len(numbered) and numbered in (own.labels, world.labels)
        )
        same_features = own.names == world.names if own.named and world.named else len(own.names) == len(world.names)
        if not (same_arms and same_features):
            raise DataError(
                f"{name!r} does not fit the environment, which has the arms {listing(world.labels)} and "
                f"{len(world.names)} features. Make it with arms=environment.arms and features=environment.features."
            )
    return named
