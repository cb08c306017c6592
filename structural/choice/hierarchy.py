"""The mixed logit as a `Hierarchy`, for the fast sampler and for each user's own coefficients."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.choice.layout import Layout
from structural.choice.panels import Strips, strip_logit
from structural.inference.centring import Population, Users
from structural.inference.program import Program


class Panel(NamedTuple):
    """Strips with their index last, so that every operation runs along long vectors."""

    fixed: Any  # [coefficient, rejected item, case, strip]
    random: Any  # [taste, rejected item, case, strip]
    offset: Any  # [rejected item, case, strip]
    user: Any  # [strip]
    demographics: Any  # [term, user]
    priors: Any = None

    @classmethod
    def of(cls, layout: Layout, strips: Strips, demographics: np.ndarray) -> "Panel":
        columns = strips.differences.transpose(3, 1, 2, 0)
        fixed, random = columns[layout.fixed_columns], columns[list(layout.random.columns)]
        return cls(fixed, random, strips.offset.transpose(1, 2, 0), strips.user, demographics)


@dataclass(frozen=True)
class ChoiceHierarchy:
    """With a `prior` program, a position is that program's unconstrained vector; without, it is the parameters."""

    layout: Layout
    prior: Program | None = None

    def population(self, position: Array, data: Panel) -> Population:
        parameters, log_prior = position, jnp.zeros(())
        if self.prior is not None:
            parameters = self.prior.constrain(position, data.priors)["parameters"]
            log_prior = self.prior.log_density(position, data.priors)
        means = self.layout.taste_means(parameters, data.demographics)
        return Population(log_prior, parameters[self.layout.fixed_columns], means, self.layout.cholesky(parameters))

    def user_log_likelihood(self, fixed: Array, users: Users, data: Panel) -> Array:
        tastes = self.layout.random.coefficients(users)
        if len(data.user) == users.shape[1]:
            return _strip_log_likelihood(fixed, tastes, data)
        by_strip = _strip_log_likelihood(fixed, tastes[:, data.user], data)
        return jax.ops.segment_sum(by_strip, data.user, users.shape[1], indices_are_sorted=True)


def _strip_log_likelihood(fixed: Array, tastes: Array, data: Panel) -> Array:
    advantage = data.offset + jnp.tensordot(fixed, data.fixed, 1)
    return _log_probability(sum((column * taste for column, taste in zip(data.random, tastes, strict=True)), advantage))


@jax.custom_jvp
def _log_probability(advantage: Array) -> Array:
    return strip_logit(advantage)[0]


@_log_probability.defjvp
def _log_probability_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Differentiating the product of denominators would be slow, and its second derivative could overflow.
    value, probabilities = strip_logit(*primals)
    return value, -(probabilities * tangents[0]).sum(axis=(0, 1))
