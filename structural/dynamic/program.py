"""The likelihood and the NumPyro model. Both see the panel only as counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float, Int

from structural.dynamic import bellman
from structural.dynamic.chain import Chain, long_run
from structural.dynamic.parameters import MOVES, SHARES, Priors, Values, sample_parameters
from structural.dynamic.payoffs import Payoffs
from structural.dynamic.specification import Tally
from structural.numerics.indexing import get
from structural.numerics.sweeps import sum_by


class Histories(NamedTuple):
    """How often each unit was in each cell, padded with zeros. `first_states` is given if they bear on its type."""

    units: Int[Array, " entry"]
    cells: Int[Array, " entry"]
    repeats: Float[Array, " entry"]
    present: Float[Array, " unit"]
    first_states: Int[Array, " unit"] | None

    @classmethod
    def of(cls, tally: Tally) -> "Histories":
        table = tally.choices_by_unit.copy()
        table.sum_duplicates()
        table = table.tocoo()
        first = _padded(tally.first_states, "edge") if tally.specification.stationary_start else None
        entries = (table.row.astype(np.int32), table.col.astype(np.int32), table.data, np.ones(tally.units))
        return cls._make([*(_padded(part, "constant") for part in entries), first])


class ModelData(NamedTuple):
    """The arrays of `dynamic_model`. `start` guesses each type's relative values, and only saves time."""

    payoffs: Payoffs
    priors: Priors
    chain: Chain
    observed: Float[Array, "period action state"] | Histories
    start: Float[Array, "type state"]

    @property
    def is_small(self) -> bool:
        """Whether a fit will spend longer compiling than vector instructions would save."""
        dense = self.chain.size**2 * (self.chain.links is None)
        return dense + self.start.size + sum(leaf.size for leaf in jax.tree.leaves(self.observed)) < 10_000


def for_each_type(solver: Callable[..., Any], payoffs: Payoffs, chain: Chain, values: Values, given: Any) -> Any:
    """`solver(chain, agent, given[type])` for each type, stacked."""
    moves = chain.moves(values[MOVES])

    def one_type(kind: Array) -> Any:
        own = jax.tree.map(lambda leaf: jnp.asarray(leaf)[kind], given)
        return solver(chain, payoffs.agent(values, kind, chain.available, moves), own)

    return payoffs.over_types(one_type)


def behave(payoffs: Payoffs, chain: Chain, values: Values, start: Array | bellman.Root) -> bellman.Behaviour:
    """Each type's optimal behaviour."""
    return for_each_type(bellman.solve, payoffs, chain, values, start)


def by_type_and_unit(
    chain: Chain, histories: Histories, values: Values, behaviour: bellman.Behaviour
) -> Float[Array, "type unit"]:
    """The log-probability that a unit is of a type and acts as it did."""
    units, first = histories.present.size, histories.first_states

    def one_type(own: bellman.Behaviour) -> Array:
        total = sum_by(histories.units, histories.repeats * get(own.log_policy.ravel(), histories.cells), units)
        if first is None:
            return total
        mass = sum_by(first, histories.present / histories.present.sum(), chain.size)
        # Long-run shares are exact only to rounding, so one that should be tiny can come out as zero.
        return total + jnp.log(get(long_run(chain, chain.moves(values[MOVES]), own.policy[0], mass), first) + 1e-15)

    return jnp.log(values[SHARES])[:, None] + jax.lax.map(one_type, behaviour)


def choice_terms(data: ModelData, values: Values, behaviour: bellman.Behaviour) -> tuple[Array, Array]:
    """Log-probabilities and how often each counts: of the cells or, with latent types, of the units."""
    if isinstance(data.observed, Histories):
        joint = by_type_and_unit(data.chain, data.observed, values, behaviour)
        return jax.nn.logsumexp(joint, axis=0), data.observed.present
    return behaviour.log_policy.ravel(), data.observed.ravel()


def dynamic_model(data: ModelData) -> None:
    """Sample the parameters, solve the Bellman equation, and add the log-likelihood of the choices and the moves."""
    data = jax.tree.map(jnp.asarray, data)
    values = sample_parameters(data.priors)
    terms, counts = choice_terms(data, values, behave(data.payoffs, data.chain, values, data.start))
    numpyro.factor("choices", terms @ counts)
    if (sticks := data.priors.sticks) is not None:
        numpyro.factor("moves", sticks.log_events(values[MOVES]) @ sticks.counts)


def _padded(array: np.ndarray, mode: str) -> np.ndarray:
    """Lengthened by at most a quarter, so that data of about one size share their compiled programs."""
    step = 2 ** max(int(array.size).bit_length() - 3, 0)
    return np.pad(array, (0, -array.size % step), mode)
