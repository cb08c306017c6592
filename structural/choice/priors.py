"""Default priors on the data's own scale, the user's replacements, and the NumPyro program that samples them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from structural.choice.layout import Layout, Parameters
from structural.choice.specification import Specification
from structural.distributed.pooling import moments
from structural.errors import DataError, listing, suggestion
from structural.numerics.linear import root
from structural.tables.frames import match

# Prior spreads, in utility per typical within-case difference of the variable. A difference of 5 decides any choice.
_COEFFICIENT, _TASTE_SPREAD, _LOG_MEAN, _LOG_SPREAD = 5.0, 2.5, 2.0, 1.0
_MATRIX_PRIORS = ("corr", "covariance")
_SITES = ("coefficients", "sd", "parameters", "choice", "user", "user_noise", "case", *_MATRIX_PRIORS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Priors:
    """A distribution per NumPyro site, and the places in the parameter vector that each site fills.

    Sites hold interpretable values: a dissimilarity rather than its log, a standard deviation rather than a
    Cholesky entry.
    """

    distributions: dict[str, Any]
    first_stage_root: Any
    places: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    layout: Layout = field(metadata={"static": True})


def sample_parameters(priors: Priors) -> Parameters:
    """The NumPyro program of the priors. It records the parameter vector as the site `parameters`."""
    layout = priors.layout
    values = jnp.zeros(layout.size)
    for name, places in priors.places:
        values = values.at[np.array(places)].set(numpyro.sample(name, priors.distributions[name]))
    if layout.first_stage:
        noise = numpyro.sample("first_stage_error", dist.Normal().expand([layout.first_stage]).to_event(1))
        values = values.at[np.flatnonzero(layout.held)].set(-values[layout.control] * (priors.first_stage_root @ noise))
    if layout.nests is not None:
        values = values.at[layout.coefficients :].set(jnp.log(values[layout.coefficients :]))
    if layout.tastes is not None and (name := next((n for n in _MATRIX_PRIORS if n in priors.distributions), "")):
        distribution = priors.distributions[name]
        cholesky = numpyro.sample(name, distribution)
        if not _is_factor(distribution):
            cholesky = jnp.linalg.cholesky(cholesky)
        if name == "corr":
            cholesky = jnp.diag(layout.cholesky(values))[:, None] * cholesky
        rows, columns = layout.tastes.entries
        values = values.at[-rows.size :].set(cholesky[rows, columns])
    return numpyro.deterministic("parameters", values)


def typical_sizes(specification: Specification, spread: np.ndarray, demographics: np.ndarray) -> np.ndarray:
    """The size of a noticeable value of each parameter, from the `spread` of each coefficient's variable."""
    layout = specification.layout
    sizes = np.ones(layout.size)
    sizes[: layout.coefficients] = 1 / spread
    if (tastes := layout.tastes) is not None:
        own = np.where(tastes.signs, 1.0, sizes[list(tastes.columns)])
        sizes[list(tastes.columns)] = own
        spreads = moments(demographics)[1]
        shifts = [own[taste] / spreads[term] for taste, term in tastes.shifts]
        sizes[layout.coefficients :] = np.append(shifts, own[tastes.entries[0]])
    return sizes


def build_priors(
    specification: Specification,
    replaced: Mapping[str, Any],
    spread: np.ndarray,
    case_values: np.ndarray,
    demographics: np.ndarray,
) -> Priors:
    layout = specification.layout
    location, scale = _default_normals(specification, spread, case_values, demographics)
    groups = np.where(layout.held, "", "coefficients").astype(object)
    groups[layout.coefficients :] = "lambda" if layout.nests is not None else "coefficients"
    distributions: dict[str, Any] = {}
    if (tastes := layout.tastes) is not None:
        rows, columns = tastes.entries
        groups[-rows.size :] = np.where((rows == columns) & ("covariance" not in replaced), "sd", "")
        if tastes.correlated and tastes.count > 1:
            distributions = _matrix_prior(replaced, tastes.count)

    places = []
    for name, (filled, distribution) in _replacements(specification, replaced, groups, distributions).items():
        places.append((name, tuple(filled)))
        distributions[name], groups[filled] = distribution, ""
    for name in ("coefficients", "lambda", "sd"):
        if (own := np.flatnonzero(groups == name)).size:
            if name == "coefficients":
                default = dist.Normal(location[own], scale[own])
            elif name == "sd":
                default = dist.HalfNormal(scale[own])
            elif layout.upper is None:
                default = dist.LogNormal(np.zeros(own.size), np.ones(own.size))
            else:
                default = dist.Beta(np.full(own.size, 2.0), np.ones(own.size))
            places.append((name, tuple(own.tolist())))
            distributions[name] = default.to_event(1)
    first_stage = specification.design.first_stage
    first_stage_root = None if first_stage is None else root(np.array(first_stage.covariance))
    return Priors(distributions, first_stage_root, tuple(places), layout)


def site_values(priors: Priors, interpretable: np.ndarray) -> dict[str, np.ndarray]:
    """The value of each site for these parameters, with the tastes uncorrelated."""
    values = {
        name: interpretable[list(places)].reshape(priors.distributions[name].shape()) for name, places in priors.places
    }
    if (prior := priors.distributions.get("covariance")) is not None:
        rows, columns = priors.layout.random.entries
        values["covariance"] = np.diag(interpretable[-rows.size :][rows == columns] ** (1 if _is_factor(prior) else 2))
    return values


def _is_factor(distribution: Any) -> bool:
    return distribution.support in (constraints.corr_cholesky, constraints.lower_cholesky)


def _default_normals(
    specification: Specification, spread: np.ndarray, case_values: np.ndarray, demographics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    layout = specification.layout
    location, scale = np.zeros(layout.size), _COEFFICIENT * typical_sizes(specification, spread, demographics)

    def widening(terms: np.ndarray) -> float:
        """An intercept is the value at zero, which can lie far outside a variable's range."""
        means, spreads = moments(terms)
        return float(np.sqrt(1 + ((means[spreads > 0] / spreads[spreads > 0]) ** 2).sum()))

    # A rare item's dummy has a tiny spread, which says nothing about how large its coefficients may be.
    by_term = [
        _COEFFICIENT / own if own > 0 else 2 * _COEFFICIENT * widening(case_values) for own in moments(case_values)[1]
    ]
    scale[layout.item_terms : layout.coefficients] = np.repeat(by_term, layout.items - 1)
    if (tastes := layout.tastes) is not None:
        owners = np.append([taste for taste, _ in tastes.shifts], tastes.entries[0]).astype(int)
        scale[layout.coefficients :] *= np.where(tastes.signs, _LOG_SPREAD, _TASTE_SPREAD)[owners] / _COEFFICIENT
        for taste, (column, sign) in enumerate(zip(tastes.columns, tastes.signs, strict=True)):
            if sign:
                location[column], scale[column] = -np.log(spread[column]), _LOG_MEAN
            scale[column] *= widening(demographics[[term for owner, term in tastes.shifts if owner == taste]])
    return location, scale


def _matrix_prior(replaced: Mapping[str, Any], size: int) -> dict[str, Any]:
    given = {name: replaced[name] for name in _MATRIX_PRIORS if name in replaced}
    if len(given) > 1:
        raise DataError("priors= may replace 'corr' or 'covariance', not both.")
    for name, distribution in given.items():
        if not isinstance(distribution, dist.Distribution) or distribution.shape() != (size, size):
            example = f"LKJCholesky({size}, 2.0)" if name == "corr" else f"InverseWishart({size + 3}, np.eye({size}))"
            raise DataError(f"The prior of {name!r} must be over {size} x {size} matrices, such as {example}.")
    return given or {"corr": dist.LKJCholesky(size, 1.0)}


def _replacements(
    specification: Specification, replaced: Mapping[str, Any], groups: np.ndarray, matrices: Mapping[str, Any]
) -> dict[str, tuple[list[int], Any]]:
    """A site per replaced row. A variable's name, such as `intercept` or `sd`, replaces each of its rows."""
    place_of = {name: place for place, name in enumerate(specification.names) if groups[place]}
    rows_of = {v.name: v.rows for v in specification.variables if all(row in place_of for row in v.rows)}
    targets = rows_of | {row: [row] for row in place_of}
    sites: dict[str, tuple[list[int], Any]] = {}
    # Single rows come last, so that they override their variable's prior.
    for key, distribution in sorted(replaced.items(), key=lambda pair: pair[0] in place_of):
        if key in matrices:
            continue
        if (found := match(key, targets)) is None:
            raise DataError(f"priors= names {key!r}, which has no prior here. {suggestion(key, [*targets, *matrices])}")
        if not isinstance(distribution, dist.Distribution) or distribution.shape() or distribution.is_discrete:
            raise DataError(f"The prior of {key!r} must be a continuous NumPyro distribution over one number.")
        rows = list(targets.values())[found]
        if groups[place_of[rows[0]]] != "coefficients" and not getattr(distribution.support, "lower_bound", -1) >= 0:
            raise DataError(
                f"{listing(rows)} cannot be negative, so it needs a prior on positive numbers, such as HalfNormal(1)."
            )
        sites |= {f"{row} prior" if row in _SITES else row: ([place_of[row]], distribution) for row in rows}
    return sites
