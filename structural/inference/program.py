"""A NumPyro model as functions of one flat, unconstrained vector."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_feasible
from numpyro.infer.util import constrain_fn, potential_energy

from structural.errors import DataError, listing

Model = Callable[[Any], Any]
Vector = Float[Array, " parameter"]


@dataclass(frozen=True)
class Site:
    """An unknown of the model. `shape` is its unconstrained shape."""

    name: str
    shape: tuple[int, ...]
    in_plate: bool
    has_prior: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Program:
    """A hashable model with the layout of its unknowns. The data stay an argument, so new data need no compiling.

    With the data in parts, `common` names the observed sites that do not depend on any part's rows.
    """

    model: Model
    sites: tuple[Site, ...]
    common: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model, data: Any) -> "Program":
        leaves, structure = jax.tree.flatten(data)
        return cls(model, _find_sites(model, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)))

    @property
    def size(self) -> int:
        return sum(site.size for site in self.sites)

    @property
    def names(self) -> list[str]:
        """A name for each coordinate of the vector."""
        return [
            f"{site.name}[{', '.join(map(str, index))}]" if index else site.name
            for site in self.sites
            for index in np.ndindex(site.shape)
        ]

    def spread(self, value_of: Callable[[Site], Any]) -> np.ndarray:
        """A vector with each site's value repeated over its coordinates."""
        return np.concatenate([np.broadcast_to(value_of(site), site.shape).ravel() for site in self.sites])

    def unflatten(self, vector: Vector) -> dict[str, Array]:
        ends = np.cumsum([site.size for site in self.sites])
        return {s.name: vector[end - s.size : end].reshape(s.shape) for s, end in zip(self.sites, ends, strict=True)}

    def log_density(self, vector: Vector, data: Any) -> Array:
        return -potential_energy(self.model, (data,), {}, self.unflatten(vector))

    def slope(self, vector: Vector, data: Any) -> tuple[Array, Vector]:
        return jax.value_and_grad(self.log_density)(vector, data)

    def rows_slope(self, vector: Vector, data: Any) -> tuple[Array, Vector]:
        """What a further part of the data adds to `slope`."""

        def log_likelihood(vector: Vector) -> Any:
            sites = self.pointwise(self.constrain(vector, data), data)
            return sum(terms.sum() for name, terms in sites.items() if name not in self.common)

        return jax.value_and_grad(log_likelihood)(vector)

    def constrain(self, vector: Vector, data: Any) -> dict[str, Array]:
        """Every unknown and every deterministic site, on its own scale."""
        return constrain_fn(self.model, (data,), {}, self.unflatten(vector), return_deterministic=True)

    def unconstrain(self, values: Mapping[str, Any], data: Any) -> Vector:
        """The vector at which the named sites take `values`. The other coordinates are zero."""
        trace = _feasible_trace(self.model, data)
        parts = [
            biject_to(_support(trace[site.name])).inv(jnp.broadcast_to(values[site.name], trace[site.name]["shape"]))
            if site.name in values
            else jnp.zeros(site.shape)
            for site in self.sites
        ]
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    def observed_sites(self, values: Mapping[str, Any], data: Any) -> dict[str, dict[str, Any]]:
        """The observed sites of the trace in which the unknowns take `values`."""
        unknowns = {site.name: values[site.name] for site in self.sites}
        trace = handlers.trace(handlers.substitute(self.model, data=unknowns)).get_trace(data)
        return {name: site for name, site in trace.items() if site["type"] == "sample" and site["is_observed"]}

    def pointwise(self, values: Mapping[str, Any], data: Any) -> dict[str, Array]:
        """The log-likelihood of each observation, by observed site."""
        return {
            name: site["fn"].log_prob(site["value"]) * (1.0 if site["scale"] is None else site["scale"])
            for name, site in self.observed_sites(values, data).items()
        }

    def require_priors(self, method: str) -> None:
        if bare := [site.name for site in self.sites if not site.has_prior]:
            raise DataError(
                f"method={method!r} needs a prior for {listing(bare)}. Declare them with numpyro.sample instead "
                "of numpyro.param, or use method='mle'."
            )


def _support(site: dict[str, Any]) -> Any:
    return site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint", constraints.real)


def _is_unknown(site: dict[str, Any]) -> bool:
    return site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])


def _feasible_trace(model: Model, data: Any) -> dict[str, dict[str, Any]]:
    seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
    trace = handlers.trace(seeded).get_trace(data)
    for name, site in trace.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise DataError(f"The plate {name!r} subsamples the data. Remove subsample_size: every row is used.")
        if site["type"] == "sample" and site["is_observed"] and jnp.size(site["value"]) > 1:
            shape = jnp.shape(site["value"])
            if math.prod(wanted := np.broadcast_shapes(shape, site["fn"].shape())) > math.prod(shape):
                raise DataError(
                    f"The site {name!r} observes an array of shape {shape}, which its distribution would repeat to "
                    f"{wanted}. Give the observations and their means the same shape."
                )
        if _is_unknown(site):
            if _support(site).is_discrete:
                raise DataError(
                    f"The site {name!r} is discrete and not observed. Pass its data as obs=, or sum it out."
                )
            site["shape"] = jnp.shape(site["value"])
    return trace


@functools.lru_cache(maxsize=128)
def _find_sites(model: Model, structure: Any, shapes: tuple[Any, ...]) -> tuple[Site, ...]:
    sites = []

    def record(data: Any) -> None:
        for name, site in _feasible_trace(model, data).items():
            if _is_unknown(site):
                shape = tuple(biject_to(_support(site)).inverse_shape(site["shape"]))
                sites.append(Site(name, shape, bool(site["cond_indep_stack"]), site["type"] == "sample"))

    jax.eval_shape(record, structure.unflatten([jax.ShapeDtypeStruct(*shape) for shape in shapes]))
    if not sites:
        raise DataError("The model has no unknowns. Declare each with numpyro.sample(name, prior).")
    return tuple(sites)
