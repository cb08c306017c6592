"""Simulate a NumPyro model's unknowns from their priors, and its observations from either side of the fit."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions import Unit

from structural.errors import DataError, require_count
from structural.inference.program import Program
from structural.numerics.batches import map_draws
from structural.numerics.memory import require_memory
from structural.results.checks import PredictiveCheck

_STATISTICS: dict[str, Any] = {"mean": np.mean, "sd": np.std, "min": np.min, "max": np.max}


def random_keys(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def prior_draws(program: Program, data: Any, draws: int, seed: int) -> dict[str, np.ndarray]:
    """Every latent and deterministic site, drawn from the priors."""
    require_count("draws", draws, 2)
    require_memory(2.0 * draws * (program.size + 1), f"{draws:,} draws from the priors", "Ask for fewer draws.")
    return map_draws(_from_prior, program, random_keys(draws, seed), data)


def observations(program: Program, values: Mapping[str, np.ndarray], data: Any) -> dict[str, np.ndarray]:
    first = jax.tree.map(lambda leaf: leaf[:1], dict(values))
    return {name: value[0] for name, value in map_draws(_observed, program, first, data).items() if name}


def replicate(program: Program, values: Mapping[str, np.ndarray], data: Any, seed: int) -> dict[str, np.ndarray]:
    """A simulated copy of each observed site, for each draw of the unknowns."""
    keys = random_keys(len(next(iter(values.values()))), seed)
    return {name: value for name, value in map_draws(_replicate, program, (dict(values), keys), data).items() if name}


def check(source: str, observed: Mapping[str, np.ndarray], replicates: Mapping[str, np.ndarray]) -> PredictiveCheck:
    if not observed:
        raise DataError("The model has no observations to simulate. Pass them to numpyro.sample as obs=.")
    pairs = [(site, name) for site in observed for name in _STATISTICS]
    actual = [_STATISTICS[name](observed[site].astype(float)) for site, name in pairs]
    flat = {site: values.reshape(len(values), -1).astype(float) for site, values in replicates.items()}
    simulated = [_STATISTICS[name](flat[site], axis=1) for site, name in pairs]
    labels = tuple(f"{name} of {site}" for site, name in pairs)
    return PredictiveCheck(source, labels, np.array(actual), np.column_stack(simulated))


def _from_prior(program: Program, key: Any, data: Any) -> dict[str, Any]:
    trace = handlers.trace(handlers.seed(program.model, as_key(key))).get_trace(data)
    wanted = {site.name for site in program.sites}
    return {name: site["value"] for name, site in trace.items() if name in wanted or site["type"] == "deterministic"}


def _data_sites(program: Program, values: Any, data: Any) -> dict[str, dict[str, Any]]:
    """The observed sites other than `numpyro.factor`, which has nothing to simulate."""

    def is_factor(distribution: Any) -> bool:
        return isinstance(distribution, Unit) or (
            hasattr(distribution, "base_dist") and is_factor(distribution.base_dist)
        )

    return {name: site for name, site in program.observed_sites(values, data).items() if not is_factor(site["fn"])}


def _observed(program: Program, values: Any, data: Any) -> dict[str, Any]:
    # The nameless entry keeps the result from being empty, which a compiled loop cannot size.
    return {"": 0} | {name: site["value"] for name, site in _data_sites(program, values, data).items()}


def _replicate(program: Program, draw: tuple[Any, Any], data: Any) -> dict[str, Any]:
    simulated: dict[str, Any] = {"": 0}
    for index, (name, site) in enumerate(_data_sites(program, draw[0], data).items()):
        batch = np.shape(site["value"])[: np.ndim(site["value"]) - site["fn"].event_dim]
        distribution = site["fn"].expand(np.broadcast_shapes(batch, site["fn"].batch_shape))
        simulated[name] = distribution.sample(jax.random.fold_in(as_key(draw[1]), index))
    return simulated
