"""The NumPyro model: priors, times the quasi-likelihood `exp(-J / 2)` of Chernozhukov and Hong (2003).

`J` is the GMM objective under the efficient weights, with the share inversion inside it. Given the other parameters,
linear coefficients with normal priors are exactly normal, and are sampled as standard normal noise around their mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions import biject_to

from structural.errors import DataError, listing, suggestion
from structural.markets.demand import LOG_ODDS, LOG_WITHIN, NEST
from structural.markets.inversion import logit_utility
from structural.markets.moments import Moments
from structural.markets.outcomes import Outcomes, nest_members
from structural.markets.specification import Specification
from structural.tables.frames import match

# Prior spreads, in utility per standard deviation of the variable; for lognormal tastes, in logs.
_COEFFICIENT, _TASTE, _LOG_MEAN, _LOG_TASTE = 10.0, 2.5, 2.0, 1.0
# Markets are inverted side by side in batches of about this many items x consumers, which spares small ones overhead.
_BATCH = 2**14
_SITES = ("corr", "linear_noise", "moments", "parameters")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelData:
    """What `numpyro_model` takes.

    Attributes:
        priors: By site. `sites` gives the place in the vector that each fills.
        stacks: Markets of one shape, with each equation's instruments as `[market, item, instrument]`.
        solve: Turns the weighted moments into the mean of the `solved` coefficients, whose covariance root is `root`.
    """

    priors: dict[str, Any]
    stacks: list[Any]
    surveyed: Any
    weights: Any
    linear: Any
    solve: Any
    root: Any
    prior_scale: Any
    outcomes: Outcomes = field(metadata={"static": True})
    sites: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    solved: tuple[int, ...] = field(metadata={"static": True})


def share_model(data: ModelData) -> None:
    """The site `parameters` holds the parameter vector, and the factor `moments` the log quasi-likelihood."""
    vector, solved = sampled_parameters(data), np.array(data.solved, int)
    gaps = data.weights @ (_implied_moments(data, vector[data.outcomes.specification.searched]) - data.linear @ vector)
    means = data.solve @ gaps
    remaining = gaps - data.weights @ (data.linear[:, solved] @ means)
    objective = remaining @ remaining + ((means / data.prior_scale) ** 2).sum()
    numpyro.factor("moments", jnp.where(jnp.isnan(objective), -jnp.inf, -objective / 2))
    if solved.size:
        means += data.root @ numpyro.sample("linear_noise", dist.Normal().expand([solved.size]).to_event(1))
    numpyro.deterministic("parameters", vector.at[solved].set(means))


def sampled_parameters(data: ModelData) -> Array:
    """The vector with the parameters that have sites of their own, and zeros elsewhere."""
    layout, places = data.outcomes.specification, data.outcomes.specification.places
    vector = jnp.zeros(layout.size)
    for name, place in data.sites:
        vector = vector.at[place].set(numpyro.sample(name, data.priors[name]))
    vector = vector.at[places["lambdas"]].set(jnp.log(vector[places["lambdas"]]))
    if "corr" in data.priors:
        factor = vector[places["sds"], None] * numpyro.sample("corr", data.priors["corr"])
        vector = vector.at[places["spreads"]].set(factor[layout.entries])
    return vector


def prepare(moments: Moments, weights: np.ndarray, replaced: Mapping[str, Any]) -> ModelData:
    layout = moments.specification
    location, scale = _prior_normals(moments)
    priors = {place: _default_prior(layout, place, location[place], scale[place]) for place in layout.searched.tolist()}
    priors = {place: prior for place, prior in priors.items() if not layout.names[place].startswith("corr[")}
    priors |= _replacements(layout, replaced, priors)
    names = {place: layout.names[place] + " prior" * (layout.names[place] in _SITES) for place in sorted(priors)}
    distributions = {names[place]: prior for place, prior in priors.items()}
    if layout.correlated and (count := len(layout.signs)) > 1:
        distributions["corr"] = replaced.get("corr", dist.LKJCholesky(count, 1.0))
        if not isinstance(distributions["corr"], dist.LKJCholesky) or distributions["corr"].shape() != (count, count):
            raise DataError(f"The prior of 'corr' must be LKJCholesky({count}, concentration).")
    solved = np.setdiff1d(np.arange(layout.size), [*layout.searched, *priors])
    design = weights @ moments.linear[:, solved] * scale[solved]
    root = scale[solved, None] * np.linalg.inv(np.linalg.qr(np.vstack([design, np.eye(solved.size)]), mode="r"))
    solve = root @ root.T @ (design / scale[solved]).T
    sites = tuple((name, place) for place, name in names.items())
    arrays = (moments.surveyed, weights, moments.linear, solve, root, scale[solved])
    return ModelData(distributions, _stacks(moments), *arrays, moments.outcomes, sites, tuple(solved.tolist()))


def site_values(data: ModelData, vector: np.ndarray, least: np.ndarray) -> dict[str, Any]:
    """The value of each site near this vector, strictly inside its prior's support. No spread is below `least`."""
    layout = data.outcomes.specification
    values, sds, lambdas = layout.interpretable(vector[None])[0], layout.places["sds"], layout.places["lambdas"]
    values[sds], values[lambdas] = (
        np.maximum(np.abs(values[sds]), least[sds]),
        np.minimum(values[lambdas], np.exp(layout.upper[lambdas]) - 0.02),
    )
    found = {}
    for name, place in data.sites:
        support = data.priors[name].support
        inside = getattr(support, "lower_bound", -np.inf) < values[place] < getattr(support, "upper_bound", np.inf)
        found[name] = values[place] if inside else np.asarray(biject_to(support)(0.0))
    if "corr" in data.priors:
        correlation = np.tril(layout.cholesky(values), -1)
        found["corr"] = np.linalg.cholesky(0.9 * (correlation + correlation.T) + np.eye(sds.size))
    return found


def _implied_moments(data: ModelData, searched: Array) -> Array:
    layout = data.outcomes.specification
    if not (layout.tastes or layout.costs is not None or data.outcomes.micro):
        log_odds, within = data.stacks
        return logit_utility(log_odds, within, jnp.exp(searched)[:, None]).sum(axis=0) if searched.size else log_odds[0]

    def one(market: Any, bases: list[Array]) -> tuple[Array, Array]:
        rows, micro = data.outcomes.at(searched, market)
        return jnp.concatenate(
            [(row[:, None] * basis).sum(axis=0) for row, basis in zip(rows, bases, strict=True)]
        ), micro

    sums = totals = jnp.zeros(())
    for markets, bases, counted in data.stacks:
        by_market = jax.lax.map(lambda batch: jax.vmap(one)(*batch), (markets, bases))
        sums, totals = sums + by_market[0].sum(axis=(0, 1)), totals + jnp.tensordot(counted, by_market[1], 2)
    return jnp.concatenate([sums, totals[0] / totals[1] - data.surveyed])


def _stacks(moments: Moments) -> list[Any]:
    layout, markets = moments.specification, moments.markets
    if not (layout.tastes or layout.costs is not None or moments.outcomes.micro):
        # The moments are linear in each lambda, so the data reduce to their sums against the instruments.
        features, basis = markets.rows.features, moments.equations[0].basis
        members = nest_members(layout, features[NEST][0]) if layout.nests else np.ones((1, len(basis)))
        return [(members * features[name]) @ basis for name in (LOG_ODDS, LOG_WITHIN)]
    stacks = []
    for blocks in markets.batches(_BATCH):
        bases = [np.stack([e.basis[block.rows] * block.real[..., None] for block in blocks]) for e in moments.equations]
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *map(markets.stack, blocks))
        stacks.append((stacked, bases, np.stack([1.0 * block.real[:, 0] for block in blocks])))
    return stacks


def _prior_normals(moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Scales follow the part of each variable that the others leave unexplained, so an intercept's is wide enough."""
    layout, places, agents = moments.specification, moments.specification.places, moments.agents
    location, scale = np.zeros(layout.size), np.ones(layout.size)

    def per_unexplained(columns: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        norms = np.sqrt((weights * columns.T**2).sum(axis=1)) + 1e-300
        gram = (weights * columns.T) @ columns / np.outer(norms, norms)
        return (
            np.sqrt(np.diag(np.linalg.inv(gram + 1e-10 * np.eye(len(gram)))) * np.sum(weights * np.ones(len(columns))))
            / norms
        )

    scale[places["linear"]] = _COEFFICIENT * per_unexplained(moments.equations[0].terms)
    if layout.costs is not None:
        prices = moments.markets.rows.prices[0]
        size = 1 + np.abs(np.log(prices)).mean() if layout.log_costs else np.abs(prices).mean()
        scale[places["costs"]] = _COEFFICIENT * size * per_unexplained(moments.equations[1].terms)
    values, logged = moments.taste_values, np.flatnonzero(layout.signs)
    spread = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.abs(values[0]))
    own, widening = _TASTE / spread, np.ones(spread.size)
    own[logged] = _LOG_TASTE
    for taste in range(spread.size):
        shifts = [index for index, (owner, _) in enumerate(layout.shifts) if owner == taste]
        columns = [np.ones(agents.weights.size), *(agents.values[layout.shifts[index][1]].ravel() for index in shifts)]
        widening[taste], *units = per_unexplained(np.column_stack(columns), agents.weights.ravel())
        scale[places["shifts"][shifts]] = own[taste] * np.array(units)
    scale[places["spreads"]] = own[layout.entries[0]]
    location[places["log_means"]], scale[places["log_means"]] = -np.log(spread[logged]), _LOG_MEAN * widening[logged]
    return location, scale


def _default_prior(layout: Specification, place: int, location: float, scale: float) -> dist.Distribution:
    if place in layout.places["lambdas"]:
        return (
            dist.Beta(np.float64(2), np.float64(1)) if layout.bounded else dist.LogNormal(np.float64(0), np.float64(1))
        )
    return dist.HalfNormal(scale) if place in layout.places["spreads"] else dist.Normal(location, scale)


def _replacements(layout: Specification, replaced: Mapping[str, Any], defaults: Mapping[int, Any]) -> dict[int, Any]:
    """A variable's name, such as `sd`, replaces each of its rows; a single row then overrides it."""
    place_of = {name: place for place, name in enumerate(layout.names) if not name.startswith("corr[")}
    targets = {v.name: v.rows for v in layout.variables if v.name != "corr"} | {row: [row] for row in place_of}
    found: dict[int, Any] = {}
    for key, prior in sorted(replaced.items(), key=lambda pair: pair[0] in place_of):
        if key == "corr" and len(place_of) < layout.size:
            continue
        if (index := match(key, targets)) is None:
            raise DataError(f"priors= names {key!r}, which has no prior here. {suggestion(key, targets)}")
        if not isinstance(prior, dist.Distribution) or prior.shape() or prior.is_discrete:
            raise DataError(f"The prior of {key!r} must be a continuous NumPyro distribution over one number.")
        rows = list(targets.values())[index]
        if (
            not isinstance(defaults.get(place_of[rows[0]]), dist.Normal | None)
            and not getattr(prior.support, "lower_bound", -1) >= 0
        ):
            raise DataError(
                f"{listing(rows)} cannot be negative, so it needs a prior on positive numbers, such as HalfNormal(1)."
            )
        found |= {place_of[row]: prior for row in rows}
    return found
