"""Where each parameter sits in the one vector that likelihoods, simulators and demand all read.

The vector holds the item terms' coefficients, the case terms' coefficients for each item but the base, and then
either the nests' log dissimilarities or the tastes' demographic shifts and Cholesky entries. A random coefficient's
place holds its mean, or the mean of its log. Layouts hold no labels, so equal shapes share compiled programs.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.storable import storable

Parameters = Float[Array, " parameter"]


@storable
@dataclass(frozen=True)
class Nests:
    """`parameter_of_nest` is -1 for a nest of one item, whose dissimilarity plays no part."""

    nest_of_item: tuple[int, ...]
    parameter_of_nest: tuple[int, ...]
    bounded: bool

    @property
    def size(self) -> int:
        return max(self.parameter_of_nest) + 1


@storable
@dataclass(frozen=True)
class Tastes:
    """A user's random coefficients are `sign * exp(u)`, or `u` where the sign is 0, for a normal vector `u`.

    Attributes:
        columns: The coefficient that each taste replaces.
        shifts: A (taste, demographic) pair for each shift of a mean.
    """

    columns: tuple[int, ...]
    signs: tuple[int, ...]
    correlated: bool
    shifts: tuple[tuple[int, int], ...]
    demographics: int

    @property
    def count(self) -> int:
        return len(self.columns)

    @property
    def entries(self) -> tuple[np.ndarray, ...]:
        """The rows and columns of the free entries of the Cholesky factor."""
        return np.tril_indices(self.count) if self.correlated else np.diag_indices(self.count)

    @property
    def size(self) -> int:
        return len(self.shifts) + self.entries[0].size

    def coefficients(self, normals: Any) -> Any:
        """From `normals[taste, ...]` to the coefficients themselves."""
        if not any(self.signs):
            return normals
        return jnp.stack([sign * jnp.exp(row) if sign else row for sign, row in zip(self.signs, normals, strict=True)])


@storable
@dataclass(frozen=True)
class Layout:
    """`first_stage` counts the last item terms, which carry the control function's uncertainty."""

    item_terms: int
    case_terms: int
    items: int
    base: int
    first_stage: int = 0
    nests: Nests | None = None
    tastes: Tastes | None = None

    @property
    def coefficients(self) -> int:
        return self.item_terms + self.case_terms * (self.items - 1)

    @property
    def size(self) -> int:
        return self.coefficients + sum(part.size for part in (self.nests, self.tastes) if part is not None)

    @property
    def held(self) -> np.ndarray:
        """The first-stage terms, which the choices are not asked to estimate."""
        index = np.arange(self.size)
        return (index >= self.item_terms - self.first_stage) & (index < self.item_terms)

    @property
    def control(self) -> int:
        return self.item_terms - self.first_stage - 1

    @property
    def upper(self) -> np.ndarray | None:
        if self.nests is None or not self.nests.bounded:
            return None
        return np.where(np.arange(self.size) < self.coefficients, np.inf, 0.0)

    @property
    def random(self) -> Tastes:
        assert self.tastes is not None
        return self.tastes

    @property
    def fixed_columns(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.coefficients), self.random.columns)

    def by_item(self, parameters: Parameters) -> Float[Array, "term item"]:
        free = parameters[self.item_terms : self.coefficients].reshape(self.case_terms, self.items - 1)
        return jnp.concatenate([free[:, : self.base], jnp.zeros((self.case_terms, 1)), free[:, self.base :]], axis=1)

    def case_term_of(self, column: int) -> tuple[int, int]:
        """The case term and the item of a coefficient that comes after the item terms."""
        term, other = divmod(column - self.item_terms, self.items - 1)
        return term, other + (other >= self.base)

    def dissimilarities(self, parameters: Parameters) -> Float[Array, " nest"]:
        assert self.nests is not None
        return jnp.exp(jnp.append(parameters[self.coefficients :], 0.0))[np.array(self.nests.parameter_of_nest)]

    def taste_means(
        self, parameters: Parameters, demographics: Float[Array, "term user"]
    ) -> Float[Array, "taste user"]:
        means = [jnp.broadcast_to(parameters[column], demographics.shape[1:]) for column in self.random.columns]
        for index, (taste, demographic) in enumerate(self.random.shifts):
            means[taste] = means[taste] + parameters[self.coefficients + index] * demographics[demographic]
        return jnp.stack(means)

    def cholesky(self, parameters: Parameters) -> Float[Array, "taste taste"]:
        entries = parameters[self.coefficients + len(self.random.shifts) :]
        return jnp.zeros((self.random.count, self.random.count)).at[self.random.entries].set(entries)

    def without_tastes(self, parameters: Parameters) -> Parameters:
        """The parameters with the random coefficients' places zeroed, for the part of utility that all users share."""
        return jnp.where(np.isin(np.arange(self.size), self.random.columns), 0.0, parameters)
