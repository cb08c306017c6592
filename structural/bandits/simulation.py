"""Many runs of an agent's core, compiled."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from structural.bandits.agent import Agent
from structural.bandits.arrays import Array, State
from structural.bandits.core import Core, Observations
from structural.bandits.environments import Environment, Rounds
from structural.bandits.memory import rows_of
from structural.bandits.reading import Layout, read_rewards
from structural.bandits.regret import Regret
from structural.errors import DataError, listing, require_count
from structural.numerics.compilation import Compiled, compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64, to_device
from structural.numerics.threads import map_threads, progress_bar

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
        keep_logs: Whether the result keeps each run's log.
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
        arguments = self._arguments(state, self._checked(next(stream)), np.random.default_rng(0), 0)
        return compiled(_advance, (self.agent.core, self.batch), *arguments)

    def run(self, advance: Compiled, seeds: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """The cumulative regret at the marks, and the log's rows."""
        (state, stream), curve, total, rows = self._begin(seeds[0]), np.zeros(len(self.marks)), 0.0, []
        rng = np.random.default_rng(seeds[1])
        for start in range(0, self.steps, self._size):
            if self.stop.is_set():
                break
            rounds, count = self._checked(next(stream)), min(self._size, self.steps - start)
            state, arms, chances = advance(*self._arguments(state, rounds, rng, start))
            played = np.arange(count), np.asarray(arms)[:count]
            # NumPy is slow to reduce over a short last axis.
            running = total + np.cumsum(rounds.means[:count].T.copy().max(axis=0) - rounds.means[played])
            inside = (self.marks > start) & (self.marks <= start + count)
            curve[inside], total = running[self.marks[inside] - start - 1], running[-1]
            if self.keep_logs:
                seen = rounds.rewards[played], rounds.contexts[:count], np.asarray(chances)[:count]
                rows.append(rows_of(start + played[0], played[1], *seen))
            self.bar.update(count)
        return curve, np.concatenate(rows) if rows else None

    @property
    def _size(self) -> int:
        return self.batch * max(1, _STEPS_PER_CALL // self.batch)

    def _begin(self, seed: int) -> tuple[State, Iterator[Rounds]]:
        core, rng = self.agent.core, np.random.default_rng(seed)
        state, history = jax.tree.map(np.array, self.agent.state), self.environment.history(rng)
        if history is not None and len(history.arm):
            read_rewards(history.reward, self.agent.binary)
            state = core.update_many(state, history)
        return to_device(core.with_room(state, self.steps + self.batch)), self.environment.stream(rng, self._size)

    def _arguments(self, state: State, rounds: Rounds, rng: np.random.Generator, start: int) -> tuple[Any, ...]:
        first, batches = self.agent.memory.decisions + start, -(-min(self._size, self.steps - start) // self.batch)
        return state, rounds.contexts, rounds.rewards, rng.random(self._size), first, batches

    def _checked(self, drawn: Any) -> Rounds:
        rounds, core = Rounds(*(np.asarray(part, np.float64) for part in drawn)), self.agent.core
        for name, part, columns in zip(Rounds._fields, rounds, (core.features, core.arms, core.arms), strict=True):
            if part.shape != (self._size, columns) or not np.isfinite(part).all():
                raise DataError(
                    f"The environment's {name} must be finite numbers of the shape {(self._size, columns)}; their "
                    f"shape is {part.shape}. Check its draw method."
                )
        if self.agent.binary:
            read_rewards(rounds.rewards.ravel(), True)
        return rounds


def _advance(
    static: tuple[Core, int],
    state: State,
    contexts: Array,
    rewards: Array,
    randoms: Array,
    first: Array,
    batches: Array,
) -> tuple[State, Array, Array]:
    """The state after that many batches of decisions, with each decision's arm and probabilities."""
    core, batch = static

    def step(index: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, arms, chances = carry
        rows = index if batch == 1 else index * batch + jnp.arange(batch)
        context = contexts[rows]
        arm, chance = core.choose(state, context, None, first + rows, randoms[rows])
        seen = Observations(context, arm, rewards[rows, arm], jnp.take_along_axis(chance, arm[..., None], -1)[..., 0])
        state = core.update(state, *seen) if batch == 1 else core.update_first(state, seen, batch)
        return state, arms.at[rows].set(arm), chances.at[rows].set(chance)

    return jax.lax.fori_loop(0, batches, step, (state, jnp.zeros(len(rewards), int), jnp.zeros(rewards.shape)))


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
