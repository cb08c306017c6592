"""A small network over numbers and embedded labels, in NumPy for prediction and in JAX for training."""

import itertools
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from structural.numerics.memory import require_memory
from structural.storable import storable

_WIDEST_EMBEDDING, _CLIP = 8, 6.0
# As float64 numbers for each weight: several networks, each with its gradient, its optimiser and its best so far.
_COPIES = 16

Weights = dict[str, list[Any]]


class Inputs(NamedTuple):
    numbers: Any
    codes: Any


@storable
@dataclass(frozen=True, eq=False)
class Encoder:
    """Standardises numeric columns, and sets those with `levels` aside as codes."""

    levels: tuple[int, ...]
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, levels: tuple[int, ...]) -> "Encoder":
        return cls(levels, features.mean(axis=0), np.where((spread := features.std(axis=0)) > 0, spread, 1.0))

    def __call__(self, features: np.ndarray) -> Inputs:
        labelled = np.array(self.levels, int) > 0
        # One far outlier would otherwise dominate the gradients.
        numbers = np.clip((features - self.centre) / self.scale, -_CLIP, _CLIP)[:, ~labelled]
        return Inputs(numbers.astype(np.float32), features[:, labelled].astype(np.int32))

    def initial_weights(self, hidden: tuple[int, ...], outputs: int, generator: np.random.Generator) -> Weights:
        embeddings = [0.1 * generator.standard_normal((n, min(n, _WIDEST_EMBEDDING))) for n in self.levels if n]
        sizes = [self.levels.count(0) + sum(table.shape[1] for table in embeddings), *hidden, outputs]
        count = sum(rows * columns for rows, columns in itertools.pairwise(sizes))
        require_memory(_COPIES * count, f"A network of {count:,} weights", "Use narrower layers in hidden=.")
        gains = [1.0] * len(hidden) + [0.01]
        matrices = [
            gain * generator.standard_normal((rows, columns)) / np.sqrt(max(rows, 1))
            for gain, rows, columns in zip(gains, sizes, sizes[1:], strict=False)
        ]
        biases = [gain * generator.uniform(-1, 1, size) for gain, size in zip(gains, sizes[1:], strict=True)]
        parts = {"embeddings": embeddings, "matrices": matrices, "biases": biases}
        return {name: [array.astype(np.float32) for array in arrays] for name, arrays in parts.items()}


def top_layer(weights: Weights, inputs: Inputs, backend: ModuleType, masks: Any = None) -> Any:
    """The last hidden layer. `masks` has a multiplier for the units of each hidden layer."""
    embedded = [table[inputs.codes[:, place]] for place, table in enumerate(weights["embeddings"])]
    units = backend.concatenate([inputs.numbers, *embedded], axis=1)
    for layer, (matrix, bias) in enumerate(zip(weights["matrices"][:-1], weights["biases"], strict=False)):
        units = backend.maximum(units @ matrix + bias, 0)
        units = units if masks is None else units * masks[layer]
    return units


def outputs(weights: Weights, inputs: Inputs, backend: ModuleType, masks: Any = None) -> Any:
    return top_layer(weights, inputs, backend, masks) @ weights["matrices"][-1] + weights["biases"][-1]
