"""The unknowns of a model: their names and shapes, their priors, and the order of the latent types."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from scipy.special import betaln

from structural.dynamic.evidence import Evidence, Sticks
from structural.errors import DataError, listing, require_count, suggestion
from structural.inference.estimates import Variable
from structural.inference.model_fit import site_axes
from structural.storable import storable

DISCOUNT, SHARES, MOVES = "discount_factor", "type_share", "transitions"
MAX_TYPES = 6
Values = dict[str, Any]


@storable
@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """`shapes` are those of the utility's parameters for one type. The `varying` ones have a leading axis of types."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    estimates_discount: bool
    types: int
    varying: tuple[str, ...]

    @classmethod
    def of(cls, priors: Mapping[str, Any], estimates_discount: bool, types: int, varying: Sequence[str]) -> "Layout":
        require_count("types", types, 1)
        own = {name: prior for name, prior in priors.items() if name not in (DISCOUNT, SHARES, MOVES)}
        varying = (varying,) if isinstance(varying, str) else tuple(varying)
        known = [*own, *[DISCOUNT] * estimates_discount]
        for name in varying:
            if name not in known:
                raise DataError(f"varying= names {name!r}, which is not estimated. {suggestion(name, known)}")
        if (types > 1) != bool(varying) or types > MAX_TYPES:
            raise DataError(
                f"Latent types need types= from 2 to {MAX_TYPES}, and varying= with the parameters that differ between "
                f"them. {suggestion('', known)}"
            )
        return cls(tuple((name, tuple(p.shape())) for name, p in own.items()), estimates_discount, types, varying)

    @property
    def variables(self) -> list[Variable]:
        """The rows of the summary."""
        by_type = (("type", tuple(range(self.types))),)
        variables = [
            Variable(name, by_type * (name in self.varying) + _axes(name, shape))
            for name, shape in (*self.shapes, *[(DISCOUNT, ())] * self.estimates_discount)
        ]
        return variables + [Variable(SHARES, by_type)] * (self.types > 1)

    def checked(self, given: Any, asker: str, *, complete: bool = True) -> Values:
        """Values by name, or by row of the summary, as arrays. Unless `complete`, NaN stands for what is not given."""
        if not hasattr(given, "items"):
            raise DataError(f"{asker} takes a dictionary of values by parameter, not {given!r}.")
        values = {variable.name: np.full(variable.shape, np.nan) for variable in self.variables}
        places = {name: (name, ...) for name in values}
        for variable in self.variables:
            places |= {
                row: (variable.name, at) for row, at in zip(variable.rows, np.ndindex(variable.shape), strict=True)
            }
        for key, value in given.items():
            if key not in places:
                raise DataError(f"{asker} names {key!r}, which is not a parameter. {suggestion(key, values)}")
            name, at = places[key]
            try:
                values[name][at] = np.asarray_chkfinite(value, float)
            except (TypeError, ValueError):
                shape = values[name][at].shape
                raise DataError(f"{asker} needs finite numbers of shape {shape} for {key!r}, not {value!r}.") from None
        if complete and (missing := [name for name, value in values.items() if np.isnan(value).any()]):
            raise DataError(f"{asker} has no value for {listing(missing)}. Give one for every parameter.")
        return values

    def sorted_types(self, draws: Values, reference: Values, *, may_switch: bool) -> Values:
        """Types numbered by the `reference`'s first varying parameter.

        A sampler `may_switch` labels, so each of its draws is first matched to the nearest order of the reference.
        """
        if self.types == 1:
            return draws
        table, anchor = (
            np.concatenate([part[name].reshape(len(part[name]), self.types, -1) for name in self.varying], axis=2)
            for part in (draws, reference)
        )
        ranks = np.argsort(anchor[0, :, 0], kind="stable")
        orders = np.broadcast_to(ranks, table.shape[:2])
        if may_switch:
            # Sorted values show each parameter's spread within a type, whichever way the labels fell.
            spread = np.sort(table, axis=1).std(axis=0).mean(axis=0) + 1e-300
            distance = (((table[:, None] - anchor[0, ranks, None]) / spread) ** 2).sum(axis=3)
            choices = np.array(list(itertools.permutations(range(self.types))))
            orders = choices[distance[:, np.arange(self.types), choices].sum(axis=2).argmin(axis=1)]
        rows = np.arange(len(table))[:, None]
        return draws | {name: draws[name][rows, orders] for name in (*self.varying, SHARES)}


class Priors(NamedTuple):
    """`fractions` holds the arguments of `_Beta` that make the estimated transition probabilities Dirichlet."""

    layout: Layout
    by_name: dict[str, Any]
    discount: Any
    sticks: Sticks | None
    fractions: Any

    @classmethod
    def of(cls, layout: Layout, given: Mapping[str, Any], discount: float, evidence: Evidence) -> "Priors":
        by_name = {name: prior for name, prior in given.items() if name != MOVES}
        if SHARES in given and (layout.types == 1 or given[SHARES].shape() != (layout.types,)):
            raise DataError(f"The prior of {SHARES!r} needs types= above 1, and one entry for each type.")
        weights = 1 / np.bincount(evidence.groups)[evidence.groups]
        if MOVES in given:
            weights = np.asarray(getattr(given[MOVES], "concentration", np.nan), float)
            if not isinstance(given[MOVES], dist.Dirichlet) or weights.shape != evidence.groups.shape:
                moves = listing([move for _, move in evidence.labels])
                raise DataError(
                    f"The prior of {MOVES!r} must be a Dirichlet over {evidence.groups.size} moves: {moves}."
                )
        fractions = np.stack([weights, evidence.rest(weights)])[:, evidence.later > 0]
        fractions = np.vstack([fractions, betaln(*fractions)])
        return cls(layout, by_name, np.float64(discount), evidence.sticks if evidence.size else None, fractions)


class _Beta(dist.Beta):
    """A Beta whose constant is known. NumPyro's own density would be a fifth of all that a fit compiles."""

    pytree_data_fields = ("log_constant",)

    def __init__(self, taken: Any, left: Any, log_constant: Any) -> None:
        self.log_constant = log_constant
        super().__init__(taken, left, validate_args=False)

    def log_prob(self, value: Any) -> Array:
        powers = (self.concentration1 - 1) * jnp.log(value) + (self.concentration0 - 1) * jnp.log1p(-value)
        return powers - self.log_constant


def sample_parameters(priors: Priors) -> Values:
    """Every unknown as a NumPyro site. The transitions' fractions come last."""
    layout, values = priors.layout, {DISCOUNT: priors.discount, SHARES: np.ones(1)}
    for variable in layout.variables:
        prior = priors.by_name.get(variable.name)
        if prior is None:
            prior = dist.Dirichlet(np.full(layout.types, 2.0)) if variable.name == SHARES else dist.Uniform(0.0, 1.0)
        if variable.name in layout.varying:
            prior = prior.expand((layout.types, *prior.batch_shape))
        values[variable.name] = numpyro.sample(variable.name, prior.to_event())
    if priors.sticks is None:
        return values | {MOVES: np.ones(1)}
    fractions: Array = numpyro.sample("transition_fractions", _Beta(*priors.fractions).to_event())
    return values | {MOVES: numpyro.deterministic(MOVES, priors.sticks.probabilities(fractions))}


def require_priors(priors: Any) -> None:
    if not isinstance(priors, Mapping) or not all(isinstance(prior, dist.Distribution) for prior in priors.values()):
        raise DataError(
            "priors= names each parameter and gives it a NumPyro distribution, as in {'cost': dist.Normal(0, 10)}."
        )


def require_discount(value: Any, asker: str = "discount_factor=", *, single: bool = False) -> None:
    values = np.asarray(value)
    if values.dtype.kind not in "iuf" or (single and values.ndim):
        raise DataError(f"{asker} must be a number in [0, 1), or 'estimate', or a prior, not {value!r}.")
    if not ((values >= 0) & (values < 1)).all():
        shown = f"{values.min():g}" if values.size == 1 else f"{values.min():.6g} to {values.max():.6g}"
        raise DataError(f"{asker} must be at least 0 and below 1, not {shown}. For a patient agent, try 0.9999.")


def require_discount_prior(prior: Any, is_estimated: bool) -> None:
    if not is_estimated:
        raise DataError(f"priors= names {DISCOUNT!r}, which is fixed. Pass discount_factor='estimate' to estimate it.")
    low, high = getattr(prior.support, "lower_bound", -np.inf), getattr(prior.support, "upper_bound", np.inf)
    if prior.shape() or low < 0 or high > 1:
        raise DataError(f"The prior of {DISCOUNT!r} must be of one number within [0, 1], such as dist.Beta(9, 1).")


def flatten(values: Values, variables: Sequence[Variable]) -> np.ndarray:
    """Draws by name as a column for each row of the summary."""
    return np.concatenate([np.reshape(values[v.name], (-1, math.prod(v.shape))) for v in variables], axis=1)


def _axes(name: str, shape: tuple[int, ...]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((axis, tuple(range(size))) for axis, size in zip(site_axes(name, shape), shape, strict=True))
