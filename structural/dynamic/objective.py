"""The log-likelihood with its exact derivatives, as the optimiser and the covariance formulas need them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import biject_to
from scipy import sparse

from structural.dynamic.parameters import (
    DISCOUNT,
    MOVES,
    SHARES,
    Priors,
    Values,
    flatten,
    require_discount,
    sample_parameters,
)
from structural.dynamic.program import Histories, ModelData, behave, choice_terms, respond_to
from structural.dynamic.specification import Tally
from structural.errors import ConvergenceError
from structural.inference.program import Program
from structural.inference.sampling import Sample, ScoreProducts
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import to_numpy


@dataclass(frozen=True)
class Criterion:
    """What is maximised, over the first `free` coordinates of the unconstrained parameters.

    Attributes:
        pseudo: Whether agents respond to a given policy, and no fixed point is solved.
        with_moves: Whether the transitions' likelihood is added.
        with_prior: Whether the log-prior is added.
    """

    prior: Program
    free: int
    pseudo: bool = False
    with_moves: bool = False
    with_prior: bool = False


class Derivatives(NamedTuple):
    """`hessian` has a row for each free coordinate, and a column for all. `by_policy` is its block for the policy."""

    value: Any
    gradient: Any
    hessian: Any
    scores: Any
    by_policy: Any
    state: Any


class Objective:
    """`state` is the policy that a pseudo-likelihood takes as given, or else the last fixed point, as a warm start."""

    has_slope = False

    def __init__(self, criterion: Criterion, data: ModelData, tally: Tally, held: np.ndarray, state: Any) -> None:
        types, chain = data.payoffs.layout.types, data.chain
        floats = (criterion.free + 2) * types * (4 * chain.weights.size * bool(held.size) + 20 * tally.counts.size)
        require_memory(floats, f"The derivatives in {criterion.free:,} parameters", "Use a coarser grid.")
        self.criterion, self.data, self.tally, self.held, self.state = criterion, data, tally, held, state
        self.units = tally.units
        self.sample = Sample(clusters=np.arange(tally.units), clustered_by=tally.moves.panel.unit.name)
        self._program = compiled(_derivatives, criterion, np.zeros(criterion.prior.size), data, state)
        self.latest: Derivatives

    def evaluate(self, point: np.ndarray) -> Derivatives:
        return jax.tree.map(np.asarray, self._program(np.append(point, self.held), self.data, self.state))

    def slope(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        found = self.evaluate(point)
        return float(found.value), found.gradient[: point.size]

    def curvature(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        found = self.latest = self.evaluate(point)
        if not self.criterion.pseudo and np.isfinite(found.state).all():
            self.state = found.state
        hessian = found.hessian[:, : point.size]
        return float(found.value), found.gradient[: point.size], -(hessian + hessian.T) / 2

    def latest_products(self) -> ScoreProducts:
        return self.products(self.latest.scores)

    def products(self, scores: np.ndarray) -> ScoreProducts:
        """From `scores[parameter, term]`. This is the only step whose cost grows with the number of rows."""
        tally, observed = self.tally, self.data.observed
        is_mixture = isinstance(observed, Histories)
        by_unit = [sparse.eye_array(tally.units, observed.present.size) if is_mixture else tally.choices_by_unit]  # type: ignore[union-attr]
        by_unit += [tally.events_by_unit] if self.criterion.with_moves else []
        parts = np.split(scores, [by_unit[0].shape[1]], axis=1)
        sums = sum(table @ part.T for table, part in zip(by_unit, parts, strict=False))
        counts = np.concatenate([table.sum(axis=0) for table in by_unit])
        return ScoreProducts(scores * counts @ scores.T, sums.T @ sums)


class LogLikelihood(NamedTuple):
    """A log-likelihood, with its derivatives labelled by parameter."""

    value: float
    gradient: pd.Series
    hessian: pd.DataFrame


def log_likelihood_at(data: ModelData, tally: Tally, parameters: Any) -> LogLikelihood:
    """Estimated transitions stay at their frequencies. Type shares vary one by one, and are then rescaled."""
    specification, variables = tally.specification, tally.specification.layout.variables
    values = specification.layout.checked(parameters, "parameters")
    require_discount(values.get(DISCOUNT, 0.0))
    known = {DISCOUNT: np.float64(specification.discount), MOVES: np.append(specification.evidence.frequencies, 1.0)}
    arguments = (flatten(values, variables)[0], known, data)
    value, gradient, hessian = to_numpy(compiled(_on_own_scale, None, *arguments)(*arguments))
    if not np.isfinite(value):
        raise ConvergenceError("The model has no finite solution at these parameters. Check that utility is finite.")
    rows = [row for variable in variables for row in variable.rows]
    return LogLikelihood(float(value), pd.Series(gradient, rows), pd.DataFrame(hessian, rows, rows))


def _on_own_scale(_: None, flat: Array, known: Values, data: ModelData) -> tuple[Array, Array, Array]:
    variables = data.payoffs.layout.variables
    ends = np.cumsum([len(variable.rows) for variable in variables])

    def total(flat: Array) -> Array:
        parts = zip(variables, jnp.split(flat, ends[:-1]), strict=True)
        values = known | {SHARES: jnp.ones(1)} | {v.name: part.reshape(v.shape) for v, part in parts}
        values[SHARES] /= values[SHARES].sum()
        terms, counts = choice_terms(data, values, behave(data.payoffs, data.chain, values, data.start))
        return terms @ counts

    def slope(flat: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(total)(flat)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(flat)
    return value, gradient, hessian


def constrain(prior: Program, vector: Array, priors: Priors) -> Values:
    """Every value, known or not, at an unconstrained `vector`."""
    free = prior.unflatten(vector)

    def on_support(site: dict[str, Any]) -> Any:
        return biject_to(site["fn"].support)(free[site["name"]]) if site["type"] == "sample" else None

    return handlers.substitute(sample_parameters, substitute_fn=on_support)(priors)


def _derivatives(criterion: Criterion, vector: Array, data: ModelData, state: Array) -> Derivatives:
    def total(vector: Array, policy: Array | None) -> tuple[Array, tuple[Array, Array]]:
        values = constrain(criterion.prior, vector, data.priors)
        if policy is None:
            behaviour = behave(data.payoffs, data.chain, values, state)
        else:
            behaviour = respond_to(data.payoffs, data.chain, values, policy)
        terms, counts = choice_terms(data, values, behaviour)
        if criterion.with_moves and (sticks := data.priors.sticks) is not None:
            terms, counts = jnp.append(terms, sticks.log_events(values[MOVES])), jnp.append(counts, sticks.counts)
        value = (terms * counts).sum()
        if criterion.with_prior:
            value += criterion.prior.log_density(vector, data.priors)
        return value, (terms, behaviour.values[:, 0] if policy is None else behaviour.log_policy)

    def slopes(vector: Array) -> tuple[tuple[Any, Array], tuple[Array, Array]]:
        policy = state if criterion.pseudo else None
        (value, (terms, after)), gradients = jax.value_and_grad(total, (0, 1), has_aux=True)(vector, policy)
        return (gradients, terms), (value, after)

    def along(direction: Array) -> Any:
        return jax.jvp(slopes, (vector,), (direction,), has_aux=True)

    directions = np.eye(criterion.free, vector.size)
    ((gradient, _), _), ((hessian, by_policy), scores), (value, after) = jax.vmap(along, out_axes=(None, 0, None))(
        directions
    )
    return Derivatives(value, gradient, hessian, scores, by_policy, after)
