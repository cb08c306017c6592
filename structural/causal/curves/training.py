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
from structural.numerics.compilation import compiled
from structural.numerics.threads import map_threads, progress_bar

_ROUND_STEPS, _PATIENCE = 100, 6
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


def _round(recipe: Recipe, state: Any, data: Any, batches: Any, validation: Any, seed: Any) -> tuple[Any, Any]:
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


def train(loss: Callable[..., Any], jobs: Sequence[Job], plan: Plan, description: str) -> list[Trained]:
    """Each job's weights from its round with the lowest held-out loss. The jobs' arrays must share their shapes."""
    recipe = Recipe(loss, plan.learning_rate, plan.weight_decay, plan.dropout)
    rows = len(jax.tree.leaves(jobs[0].data)[0])
    batch = int(np.clip(2 ** np.round(np.log2(rows / 40)), 64, 1024))
    held = min(_MOST_VALIDATION_ROWS, max(len(job.validation) for job in jobs))
    patience, stop = _PATIENCE * max(1, rows // (batch * _ROUND_STEPS)), threading.Event()

    def start(job: Job) -> Any:
        moments = jax.eval_shape(recipe.optimiser.init, job.weights)
        return job.weights, job.weights, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moments)

    starts = list(map(start, jobs))
    shapes = np.zeros((_ROUND_STEPS, batch), np.int32), np.zeros(held, np.int32), np.uint32(0)
    advance = compiled(_round, recipe, starts[0], jobs[0].data, *shapes, calls=3 * patience * len(jobs))

    def run(place: int) -> Trained:
        job, state, generator = jobs[place], starts[place], np.random.default_rng(jobs[place].seed)
        data, validation = jax.device_put(job.data), np.resize(job.validation, held).astype(np.int32)
        best, since = Trained(job.weights, np.inf, False), 0
        for _ in range(-(-plan.max_steps // _ROUND_STEPS)):
            batches = generator.choice(job.training, (_ROUND_STEPS, batch)).astype(np.int32)
            state, loss = advance(state, data, batches, validation, generator.integers(2**32, dtype=np.uint32))
            if not np.isfinite(loss := float(loss)):
                raise ConvergenceError(
                    f"{description}: the loss is not finite. Lower learning_rate=, or look for extreme values."
                )
            best, since = (Trained(state[1], loss, False), 0) if loss < best.loss else (best, since + 1)
            if since >= patience or stop.is_set():
                break
        return Trained(jax.tree.map(np.array, best.weights), best.loss, since >= patience)

    with progress_bar(description, len(jobs), plan.progress) as bar:
        try:
            return map_threads(run, range(len(jobs)), bar)
        finally:
            stop.set()


def dropout_masks(weights: Weights, key: Any, rows: int, dropout: float) -> list[Any] | None:
    if not dropout:
        return None
    sizes = [len(bias) for bias in weights["biases"][:-1]]
    # Sixteen random bits a unit are enough, and cost half as much as a float.
    kept = jax.random.bits(key, (rows, sum(sizes)), jnp.uint16) >= np.uint16(dropout * 2**16)
    return jnp.split(kept.astype(jnp.float32) / np.float32(1 - dropout), np.cumsum(sizes)[:-1], axis=1)
