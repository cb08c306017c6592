"""The two losses of Deep IV (Hartford, Lewis, Leyton-Brown and Taddy, 2017), by row."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.causal.curves.network import Inputs, Weights, outputs
from structural.causal.curves.training import dropout_masks

_LEAST_SPREAD = 0.01


class Mixture(NamedTuple):
    """Normal components of the standardised dose, by row and component."""

    shares: Any
    means: Any
    spreads: Any

    @classmethod
    def of(cls, raw: Any, backend: ModuleType) -> "Mixture":
        logits, means, spreads = backend.split(raw, 3, axis=1)
        # Components start apart, or they would never separate.
        offsets = np.linspace(-0.3, 0.3, means.shape[1], dtype=np.float32)
        return cls(softmax(logits, backend), means + offsets, _LEAST_SPREAD + backend.logaddexp(spreads, 0))

    @property
    def mean(self) -> np.ndarray:
        return (self.shares * self.means).sum(axis=1)

    @property
    def spread(self) -> np.ndarray:
        return np.sqrt((self.shares * (self.spreads**2 + (self.means - self.mean[:, None]) ** 2)).sum(axis=1))

    def draws(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """`[row, count]`."""
        uniform = generator.random((len(self.shares), count, 1), np.float32)
        component = (uniform > np.cumsum(self.shares, axis=1)[:, None, :-1]).sum(axis=2)
        means, spreads = (np.take_along_axis(part, component, axis=1) for part in (self.means, self.spreads))
        return means + spreads * generator.standard_normal(means.shape, np.float32)


def softmax(logits: Any, backend: ModuleType) -> Any:
    exponentials = backend.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


class Treated(NamedTuple):
    inputs: Inputs
    treatment: Any


def dose_deviance(weights: Weights, rows: Treated, key: Any, dropout: float) -> Any:
    mixture = Mixture.of(_outputs(weights, rows.inputs, key, dropout), jnp)
    distances = (rows.treatment[:, None] - mixture.means) / mixture.spreads
    return -jax.nn.logsumexp(jnp.log(mixture.shares / mixture.spreads + 1e-30) - distances**2 / 2, axis=1)


def arm_deviance(weights: Weights, rows: Treated, key: Any, dropout: float) -> Any:
    logs = jax.nn.log_softmax(_outputs(weights, rows.inputs, key, dropout))
    return -jnp.take_along_axis(logs, rows.treatment[:, None].astype(jnp.int32), axis=1)[:, 0]


class Responses(NamedTuple):
    """`first` and `second` are independent estimates of the mean of the treatment's functions given the instruments.

    For arms both are the exact sum over them. For a dose each is an average over its own draws from the first stage.
    `pooling` is the penalty on variation in the effects.
    """

    inputs: Inputs
    outcome: Any
    first: Any
    second: Any
    pooling: Any


def integral_loss(weights: Weights, rows: Responses, key: Any, dropout: float) -> Any:
    """The product of two residuals from independent draws has the mean, and the gradient, of the squared residual.

    Squaring one residual would add the curve's variance over the draws, and so flatten it.
    """
    coefficients = _outputs(weights, rows.inputs, key, dropout)
    first, second = (rows.outcome - (coefficients * means).sum(axis=1) for means in (rows.first, rows.second))
    # Most of what a network would learn of how effects vary is noise, unless that variation costs something.
    varying = coefficients[:, 1:] - coefficients[:, 1:].mean(axis=0)
    return first * second + (rows.pooling * (varying**2).sum(axis=1) if dropout else 0.0)


def _outputs(weights: Weights, inputs: Inputs, key: Any, dropout: float) -> Any:
    return outputs(weights, inputs, jnp, dropout_masks(weights, key, len(inputs.numbers), dropout))
