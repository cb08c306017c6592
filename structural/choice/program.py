"""The NumPyro model of every choice model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int
from numpyro.distributions import constraints

from structural.choice.cases import Cases, case_choices
from structural.choice.layout import Layout, Parameters
from structural.choice.priors import Priors, sample_parameters
from structural.choice.simulated import UserBlock, simulated_log_likelihood


class ModelData(NamedTuple):
    """The arrays of `choice_model`. With `simulated`, users' tastes are integrated out instead of sampled."""

    priors: Priors
    cases: Cases | None = None
    user_of_case: Any = None
    demographics: Any = None  # [term, user]
    simulated: UserBlock | None = None


class ItemChoice(dist.Distribution):
    """Which item each case chooses, as a position in the sorted items, from log-probabilities by slot."""

    support = constraints.nonnegative_integer
    pytree_data_fields = ("log_probabilities", "items")

    def __init__(self, log_probabilities: Float[Array, "slot case"], items: Int[Array, "slot case"]) -> None:
        self.log_probabilities, self.items = log_probabilities, items
        super().__init__(batch_shape=items.shape[1:], validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        slot = jax.random.categorical(key, self.log_probabilities, axis=0, shape=sample_shape + self.batch_shape)
        return jnp.asarray(self.items)[slot, jnp.arange(self.batch_shape[0])]

    def log_prob(self, value: Array) -> Array:
        # Empty slots repeat the first slot's item, with a log-probability of minus infinity.
        found = (self.items == jnp.expand_dims(value, -2)) & (self.log_probabilities != -jnp.inf)
        return jnp.where(found.any(axis=-2), jnp.where(found, self.log_probabilities, 0.0).sum(axis=-2), -jnp.inf)


def choice_model(data: ModelData) -> None:
    """Sample the parameters, then each user's tastes if they are random, then observe the site `choice`."""
    layout = data.priors.layout
    parameters = sample_parameters(data.priors)
    if data.simulated is not None:
        numpyro.factor("choice", simulated_log_likelihood(layout, parameters, data.simulated))
        return
    assert data.cases is not None
    normals = None
    if layout.tastes is not None:
        with numpyro.plate("user", data.demographics.shape[1]):
            noise = numpyro.sample("user_noise", dist.Normal().expand([layout.tastes.count]).to_event(1))
        normals = user_normals(layout, parameters, data.demographics, noise.T)
    with numpyro.plate("case", len(data.cases.weight)), numpyro.handlers.scale(scale=data.cases.weight + 1e-300):
        distribution = choice_distribution(layout, parameters, data.cases, normals, data.user_of_case)
        numpyro.sample("choice", distribution, obs=data.cases.item[0])


def user_normals(
    layout: Layout, parameters: Parameters, demographics: Array, noise: Array
) -> Float[Array, "taste user"]:
    return layout.taste_means(parameters, demographics) + layout.cholesky(parameters) @ noise


def choice_distribution(
    layout: Layout, parameters: Parameters, cases: Cases, normals: Array | None, user_of_case: Array | None
) -> ItemChoice:
    tastes = None if normals is None else layout.random.coefficients(normals)[:, user_of_case]
    return ItemChoice(case_choices(layout, parameters, cases, tastes).log_probabilities, cases.item)
