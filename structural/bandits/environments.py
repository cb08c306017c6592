"""Worlds for agents to learn in, with every arm's expected reward known."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from structural.bandits.core import Observations
from structural.bandits.reading import Layout, require_flag, require_number
from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.tables.columns import column_names
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame, column_name
from structural.tables.values import as_labels, row_locator


class Rounds(NamedTuple):
    """A row for each step.

    Attributes:
        contexts: What the agent sees.
        means: Each arm's expected reward, from which regret is counted.
        rewards: What each arm would pay.
    """

    contexts: np.ndarray
    means: np.ndarray
    rewards: np.ndarray


class Environment(ABC):
    """Subclass this with `arms`, `features` and a `draw` in NumPy to simulate a world of your own.

    Attributes:
        arms: How many, or their labels, as an agent takes them.
        features: How many, or their names.
        steps: How long a simulation runs unless it is told.
    """

    arms: Any
    features: Any = 0
    steps: int = 2000

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Rounds:
        """That many independent steps."""

    def stream(self, rng: np.random.Generator, count: int) -> Iterator[Rounds]:
        """One run, `count` steps at a time. Override this for a world that changes."""
        while True:
            yield self.draw(rng, count)

    def history(self, rng: np.random.Generator) -> Observations | None:
        """Rows that an agent learns from before a run's first step."""
        return None

    def sample(self, steps: int, seed: int = 0) -> Rounds:
        """Steps for a live loop."""
        require_count("steps", steps, 1)
        require_count("seed", seed, 0)
        layout = Layout.of(self.arms, self.features)
        require_memory(3 * steps * (len(layout.names) + len(layout.labels)), f"{steps:,} steps", "Ask for fewer.")
        return next(self.stream(np.random.default_rng(seed), steps))

    def __repr__(self) -> str:
        layout = Layout.of(self.arms, self.features)
        return f"{type(self).__name__} with {len(layout.labels):,} arms and {len(layout.names):,} features"


class FixedArms(Environment):
    """Arms without a context.

    Args:
        means: Each arm's expected reward: a list, or a mapping from its label.
        noise: The standard deviation of normal rewards. Left out, rewards are 0 or 1.
    """

    def __init__(self, means: Any, noise: float | None = None) -> None:
        values = list(means.values()) if isinstance(means, Mapping) else list(np.atleast_1d(means))
        for mean in values:
            require_number("means", mean, *((0, 1) if noise is None else (-1e50, 1e50)))
        if noise is not None:
            require_number("noise", noise, 0)
        self.arms = tuple(means) if isinstance(means, Mapping) else len(values)
        self.means, self.noise = np.array(values, float), noise
        Layout.of(self.arms, 0)

    def draw(self, rng: np.random.Generator, count: int) -> Rounds:
        return _rounds(rng, np.empty((count, 0)), np.tile(self.means, (count, 1)), self.noise)


class LinearEnvironment(Environment):
    """Standard normal contexts, and rewards that are linear in them, or whose log odds are.

    Args:
        arms: How many, or their labels.
        features: How many, or their names.
        noise: The standard deviation of a reward about its mean.
        binary: Whether rewards are instead 0 or 1, by a logit.
        coefficients: A row for each arm. By default normal, with rows of about unit length.
        seed: Of those coefficients.
    """

    def __init__(
        self,
        arms: Any = 10,
        features: Any = 20,
        *,
        noise: float = 1.0,
        binary: bool = False,
        coefficients: Any = None,
        seed: int = 0,
    ) -> None:
        layout = Layout.of(arms, features)
        shape = len(layout.labels), len(layout.names)
        require_count("features", shape[1], 1)
        require_number("noise", noise, 0)
        require_flag("binary", binary)
        require_count("seed", seed, 0)
        if coefficients is None:
            coefficients = np.random.default_rng(seed).standard_normal(shape) / np.sqrt(shape[1])
        self.arms, self.features, self.noise = arms, features, None if binary else noise
        self.coefficients = layout.contexts(coefficients)
        if len(self.coefficients) != shape[0]:
            raise DataError(f"coefficients= needs a row for each of the {shape[0]} arms, not {len(self.coefficients)}.")

    def draw(self, rng: np.random.Generator, count: int) -> Rounds:
        contexts = rng.standard_normal((count, self.coefficients.shape[1]))
        index = contexts @ self.coefficients.T
        return _rounds(rng, contexts, 0.5 + np.tanh(index / 2) / 2 if self.noise is None else index, self.noise)


class MisspecifiedEnvironment(Environment):
    """Three arms with curved rewards, first seen in a small corner (Dimakopoulou, Zhou, Athey and Imbens, 2019).

    With `q = ((x0 + 1)^2 + (x1 + 1)^2) / 2`, the arms pay `q`, 1 and `2 - q`, plus noise of 0.1. Contexts are standard
    normal, but each run starts from a randomised history in which both lie between -1.15 and -0.85. They include a
    constant.

    Args:
        quadratic: Whether agents also see the squares, which makes a linear model right.
        warm_start: The rows of that history.
    """

    def __init__(self, quadratic: bool = False, warm_start: int = 50) -> None:
        require_flag("quadratic", quadratic)
        require_count("warm_start", warm_start, 0)
        self.arms, self.warm_start, self.steps = 3, warm_start, 10_000
        self.features = ("constant", "x0", "x1", "x0_squared", "x1_squared")[: 5 if quadratic else 3]

    def draw(self, rng: np.random.Generator, count: int) -> Rounds:
        return self._at(rng, rng.standard_normal((count, 2)))

    def history(self, rng: np.random.Generator) -> Observations:
        count = self.warm_start
        rounds, arms = self._at(rng, rng.uniform(-1.15, -0.85, (count, 2))), rng.integers(3, size=count)
        return Observations(rounds.contexts, arms, rounds.rewards[np.arange(count), arms], np.full(count, 1 / 3))

    def _at(self, rng: np.random.Generator, points: np.ndarray) -> Rounds:
        bowl, ones = ((points + 1) ** 2).mean(axis=1), np.ones(len(points))
        contexts = np.column_stack([ones, points, points**2])[:, : len(self.features)]
        return _rounds(rng, contexts, np.column_stack([bowl, ones, 2 - bowl]), 0.1)


class ClassificationEnvironment(Environment):
    """A table as a bandit: its labels are the arms, and the right one pays 1. Regret counts mistakes.

    A run meets the rows in a random order, and by default once each. The context is a constant and the standardised
    features, with a 0/1 column for each value of a categorical one.

    Args:
        table: A pandas or polars data frame.
        label: The column to guess.
        features: The columns to guess it from. By default, all the others.
    """

    def __init__(self, table: Any, label: Any, features: Any = None) -> None:
        frame = as_frame(table)
        label = column_name(frame, label, "label=")
        names = list(frame.columns.drop(label)) if features is None else column_names(frame, features, "features")
        if label in names:
            raise DataError(f"The label {label!r} cannot also be a feature.")
        self.truth, labels = as_labels(frame[label], row_locator(frame.index), fold_case=False)
        if not 2 <= len(labels) <= len(frame) / 2:
            raise DataError(f"Column {label!r} has {len(labels):,} values in {len(frame):,} rows. Name one of classes.")
        encoding = Covariates.of(frame, names)
        width = len(names) + sum(map(len, encoding.levels.values()))
        require_memory(3 * len(frame) * width, f"{width:,} features", "Leave out columns of ids or free text.")
        matrix = encoding.indicators(encoding.read(frame))[0]
        matrix = matrix[:, np.ptp(matrix, axis=0) > 0]
        self.contexts = np.column_stack([np.ones(len(frame)), (matrix - matrix.mean(axis=0)) / matrix.std(axis=0)])
        self.arms, self.features, self.steps = tuple(labels.tolist()), self.contexts.shape[1], len(frame)

    def draw(self, rng: np.random.Generator, count: int) -> Rounds:
        return next(self.stream(rng, count))

    def stream(self, rng: np.random.Generator, count: int) -> Iterator[Rounds]:
        queue = np.empty(0, int)
        while True:
            passes = -((len(queue) - count) // len(self.truth))
            queue = np.concatenate([queue, *(rng.permutation(len(self.truth)) for _ in range(passes))])
            rows, queue = queue[:count], queue[count:]
            right = 1.0 * (self.truth[rows, None] == np.arange(len(self.arms)))
            yield Rounds(self.contexts[rows], right, right)


def _rounds(rng: np.random.Generator, contexts: np.ndarray, means: np.ndarray, noise: float | None) -> Rounds:
    """Only one arm's reward is ever seen, so the arms can share a step's luck."""
    if noise is None:
        return Rounds(contexts, means, 1.0 * (rng.random((len(means), 1)) < means))
    return Rounds(contexts, means, means + noise * rng.standard_normal((len(means), 1)))
