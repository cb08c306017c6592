"""Minibatch training with early stopping, for several networks side by side."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from structural.causal.curves.network import Encoder, Weights
from structural.errors import ConvergenceError
from structural.numerics.compilation import accelerator_for, compiled
from structural.numerics.devices import map_rows
from structural.numerics.threads import map_threads, progress_bar

_ROUND_STEPS, _PATIENCE = 100, 6
# Training lasts about this many times the rounds that it waits for an improvement.
_USUAL_PATIENCES = 4
_SMOOTHING = 0.01
_MOST_VALIDATION_ROWS = 8192


class Recipe(NamedTuple):
    """`loss(weights, rows, key, dropout)` is by row. A dropout of zero means validation."""

    loss: Callable[..., Any]
    learning_rate: float
    weight_decay: float
    dropout: float

    @property
    def optimiser(self) -> optax.GradientTransformation:
        decayed = {"embeddings": True, "matrices": True, "biases": False}
        adam = optax.adamw(self.learning_rate, weight_decay=self.weight_decay, mask=decayed)
        return optax.chain(optax.clip_by_global_norm(2.0), adam)


class Plan(NamedTuple):
    hidden: tuple[int, ...]
    learning_rate: float
    weight_decay: float
    dropout: float
    max_steps: int
    generator: np.random.Generator
    progress: bool


class Job(NamedTuple):
    weights: Weights
    data: Any
    training: np.ndarray
    validation: np.ndarray
    seed: int

    @classmethod
    def holding_out(cls, folds: np.ndarray, fold: int, data: Any, encoder: Encoder, outputs: int, plan: Plan) -> "Job":
        """Rows of a negative fold are not used at all."""
        training, validation = np.flatnonzero((folds >= 0) & (folds != fold)), np.flatnonzero(folds == fold)
        weights = encoder.initial_weights(plan.hidden, outputs, plan.generator)
        return cls(weights, data, training, plan.generator.permutation(validation), int(plan.generator.integers(2**32)))


class Trained(NamedTuple):
    weights: Weights
    loss: float
    stopped_early: bool


def _round(recipe: Recipe, state: Any, data: Any, validation: Any, batches: Any, seed: Any) -> tuple[Any, Any]:
    """A run of steps, then the held-out loss of the running average of the weights, which is far steadier."""

    def mean_loss(weights: Weights, rows: Any, key: Any, dropout: float) -> Any:
        return recipe.loss(weights, jax.tree.map(lambda column: column[rows], data), key, dropout).mean()

    def step(state: Any, batch: Any) -> tuple[Any, None]:
        weights, average, moments = state
        updates, moments = recipe.optimiser.update(
            jax.grad(mean_loss)(weights, *batch, recipe.dropout), moments, weights
        )
        weights = optax.apply_updates(weights, updates)
        return (weights, optax.incremental_update(weights, average, _SMOOTHING), moments), None

    state, _ = jax.lax.scan(step, state, (batches, jax.random.split(jax.random.key(seed), len(batches))))
    # The same draws in every round, so that rounds differ only in their weights.
    return state, mean_loss(state[1], validation, jax.random.key(0), 0.0)


def _rounds(recipe: Recipe, *group: Any) -> tuple[Any, Any]:
    return map_rows(lambda own: _round(recipe, *own), group)


def train(loss: Callable[..., Any], jobs: Sequence[Job], plan: Plan, description: str) -> list[Trained]:
    """Each job's weights from its round with the lowest held-out loss. The jobs' arrays must share their shapes."""
    recipe = Recipe(loss, plan.learning_rate, plan.weight_decay, plan.dropout)
    rows = len(jax.tree.leaves(jobs[0].data)[0])
    batch = int(np.clip(2 ** np.round(np.log2(rows / 40)), 64, 1024))
    held = min(_MOST_VALIDATION_ROWS, max(len(job.validation) for job in jobs))
    patience, stop = _PATIENCE * max(1, rows // (batch * _ROUND_STEPS)), threading.Event()

    def start(job: Job) -> Any:
        moments = jax.eval_shape(recipe.optimiser.init, job.weights)
        state = job.weights, job.weights, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moments)
        return state, job.data, np.resize(job.validation, held).astype(np.int32)

    def arguments(count: int) -> Any:
        one = *starts[0], np.zeros((_ROUND_STEPS, batch), np.int32), np.uint32(0)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), one)

    # A GPU takes all the networks as one group, and a CPU gives each a thread.
    starts, rounds = list(map(start, jobs)), _USUAL_PATIENCES * patience
    size = len(jobs) if accelerator_for(_rounds, recipe, *arguments(len(jobs)), calls=rounds) else 1
    advance = compiled(_rounds, recipe, *arguments(size), calls=rounds * (size > 1))

    def run(first: int) -> list[Trained]:
        group = [_Progress(job, patience) for job in jobs[first : first + size]]
        state, *fixed = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *starts[first : first + size]))
        for _ in range(-(-plan.max_steps // _ROUND_STEPS)):
            state, losses = advance(
                state, *fixed, *map(np.stack, zip(*(own.draw(batch) for own in group), strict=True))
            )
            for place, (own, loss) in enumerate(zip(group, np.asarray(losses).tolist(), strict=True)):
                own.record(loss, state[1], place, description)
            if all(own.has_stopped for own in group) or stop.is_set():
                break
        bar.update(size)
        return [own.result() for own in group]

    with progress_bar(description, len(jobs), plan.progress) as bar:
        try:
            return [trained for group in map_threads(run, range(0, len(jobs), size)) for trained in group]
        finally:
            stop.set()


class _Progress:
    """One network's minibatches, and its best round before it ran out of patience."""

    def __init__(self, job: Job, patience: int) -> None:
        self._job, self._patience, self._generator = job, patience, np.random.default_rng(job.seed)
        self._loss, self._since = np.inf, 0
        self._best: Any = None

    @property
    def has_stopped(self) -> bool:
        return self._since >= self._patience

    def draw(self, batch: int) -> tuple[np.ndarray, np.ndarray]:
        batches = self._generator.choice(self._job.training, (_ROUND_STEPS, batch)).astype(np.int32)
        return batches, self._generator.integers(2**32, dtype=np.uint32)

    def record(self, loss: float, group: Weights, place: int, description: str) -> None:
        if self.has_stopped:
            return
        if not np.isfinite(loss):
            raise ConvergenceError(
                f"{description}: the loss is not finite. Lower learning_rate=, or look for extreme values."
            )
        self._since += 1
        if loss < self._loss:
            self._loss, self._best, self._since = loss, (group, place), 0

    def result(self) -> Trained:
        group, place = self._best
        return Trained(jax.tree.map(lambda leaf: np.asarray(leaf)[place].copy(), group), self._loss, self.has_stopped)


def dropout_masks(weights: Weights, key: Any, rows: int, dropout: float) -> list[Any] | None:
    if not dropout:
        return None
    sizes = [len(bias) for bias in weights["biases"][:-1]]
    # Sixteen random bits a unit are enough, and cost half as much as a float.
    kept = jax.random.bits(key, (rows, sum(sizes)), jnp.uint16) >= np.uint16(dropout * 2**16)
    return jnp.split(kept.astype(jnp.float32) / np.float32(1 - dropout), np.cumsum(sizes)[:-1], axis=1)
