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

from structural.dynamic import bellman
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
from structural.dynamic.program import Histories, ModelData, behave, choice_terms, for_each_type
from structural.dynamic.specification import Tally
from structural.errors import ConvergenceError
from structural.inference.program import Program
from structural.inference.sampling import Sample, ScoreProducts
from structural.numerics.compilation import compiled
from structural.numerics.linear import inverse_root, scaled_eigen
from structural.numerics.memory import require_memory
from structural.numerics.precision import to_numpy


@dataclass(frozen=True)
class Criterion:
    """What is maximised. The transitions' likelihood is part of it if the `prior` program has sites for them."""

    prior: Program
    with_prior: bool = False


class Given(NamedTuple):
    """First-stage estimates. With a `log_policy`, agents respond to it and no fixed point is solved."""

    moves: Any = None
    log_policy: Any = None


class Derivatives(NamedTuple):
    """`crossed` holds how each parameter's slope moves with what is given. `behaviour` is the start of a next round."""

    value: Any
    gradient: Any
    hessian: Any
    scores: Any
    value_slopes: Any
    crossed: Given
    behaviour: Any


class Objective:
    """Each fixed point starts from the last one of the same fit."""

    has_slope = False

    def __init__(self, criterion: Criterion, data: ModelData, tally: Tally, given: Given) -> None:
        size, estimates_moves = criterion.prior.size, bool(tally.specification.evidence.size)
        floats = (size + 2) * len(data.start) * (4 * data.chain.weights.size * estimates_moves + 20 * tally.counts.size)
        require_memory(floats, f"The derivatives in {size:,} parameters", "Use a coarser grid.")
        self.criterion, self.data, self.tally, self.given = criterion, data, tally, given
        self.units = tally.units
        self.sample = Sample(clusters=np.arange(tally.units), clustered_by=tally.moves.panel.unit.name)
        arguments, self._roots = (criterion, np.zeros(size), data, given), None
        # As a program of its own, the search for the fixed point compiles while the derivatives are traced.
        if given.log_policy is None and tally.specification.periods is None:
            self._roots = compiled(_roots, *arguments, scalar=data.is_small)
        start = data.start if self._roots is None else self._roots.output
        self._program = compiled(_derivatives, *arguments, start, scalar=data.is_small)
        observed, sticks = data.observed, data.priors.sticks
        counts = observed.present if isinstance(observed, Histories) else observed
        self._counts = np.append(np.asarray(counts), [] if sticks is None else np.asarray(sticks.counts))
        self.latest: Derivatives

    def evaluate(self, point: np.ndarray) -> Derivatives:
        arguments = (point, self.data, self.given)
        start = self.data.start if self._roots is None else self._roots(*arguments)
        found = jax.tree.map(np.asarray, self._program(*arguments, start))
        # A parameter that moves values but no choice, such as a constant in every utility, has slopes that are only
        # rounding error. Left in, they would pass for information.
        idle = np.abs(found.scores).max(axis=1) < 1e-10 * np.abs(found.value_slopes).reshape(point.size, -1).max(axis=1)
        if self.criterion.with_prior or not idle.any():
            return found
        return found._replace(gradient=found.gradient * ~idle, hessian=found.hessian * np.outer(~idle, ~idle))

    def slope(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        found = self.evaluate(point)
        return float(found.value), found.gradient

    def curvature(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        found = self.latest = self.evaluate(point)
        if self.given.log_policy is None and np.isfinite(found.behaviour).all():
            self.data = self.data._replace(start=found.behaviour)
        information = -(found.hessian + found.hessian.T) / 2
        # Far from the peak the likelihood is not concave, and the outer product of the scores is the better guide.
        if not self.criterion.with_prior and np.isfinite(information).all() and scaled_eigen(information)[0][0] < -1e-6:
            outer = found.scores * self._counts @ found.scores.T
            if np.isfinite(outer).all() and np.linalg.norm(found.gradient @ inverse_root(outer)) > 1:
                information = outer
        return float(found.value), found.gradient, information

    def latest_products(self) -> ScoreProducts:
        return self.products(self.latest.scores)

    def products(self, scores: np.ndarray) -> ScoreProducts:
        """From `scores[parameter, term]`. This is the only step whose cost grows with the number of rows."""
        tally, sums = self.tally, np.zeros((self.units, len(scores)))
        if self.data.priors.sticks is not None:
            sums += tally.events_by_unit @ scores[:, -tally.events_by_unit.shape[1] :].T
        if isinstance(self.data.observed, Histories):
            sums += scores[:, : self.units].T
        else:
            sums += tally.choices_by_unit @ scores[:, : tally.counts.size].T
        return ScoreProducts(scores * self._counts @ scores.T, sums.T @ sums)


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


def _values(criterion: Criterion, vector: Array, data: ModelData, given: Given) -> Values:
    return constrain(criterion.prior, vector, data.priors) | ({} if given.moves is None else {MOVES: given.moves})


def _roots(criterion: Criterion, vector: Array, data: ModelData, given: Given) -> bellman.Root:
    values = _values(criterion, vector, data, given)
    return for_each_type(bellman.find_root, data.payoffs, data.chain, values, data.start)


def _derivatives(criterion: Criterion, vector: Array, data: ModelData, given: Given, start: Any) -> Derivatives:
    # Traced once as a whole, it is differentiated sooner than call by call.
    @jax.jit
    def total(vector: Array, given: Given) -> tuple[Array, tuple[Array, Any]]:
        values = _values(criterion, vector, data, given)
        if given.log_policy is None:
            behaviour = behave(data.payoffs, data.chain, values, start)
        else:
            behaviour = for_each_type(bellman.improve, data.payoffs, data.chain, values, given.log_policy)
        terms, counts = choice_terms(data, values, behaviour)
        if (sticks := data.priors.sticks) is not None:
            terms, counts = jnp.append(terms, sticks.log_events(values[MOVES])), jnp.append(counts, sticks.counts)
        value = terms @ counts + (criterion.prior.log_density(vector, data.priors) if criterion.with_prior else 0.0)
        return value, (terms, behaviour)

    def slopes(vector: Array) -> tuple[tuple[Any, Array, Array], tuple[Array, Array, Array]]:
        (value, (terms, behaviour)), gradients = jax.value_and_grad(total, (0, 1), has_aux=True)(vector, given)
        after = behaviour.values[:, 0] if given.log_policy is None else behaviour.log_policy
        return (gradients, terms, behaviour.values), (value, gradients[0], after)

    def along(direction: Array) -> Any:
        return jax.jvp(slopes, (vector,), (direction,), has_aux=True)[1:]

    moved, (value, gradient, after) = jax.vmap(along, out_axes=(0, None))(np.eye(vector.size))
    (hessian, crossed), scores, value_slopes = moved
    return Derivatives(value, gradient, hessian, scores, value_slopes, crossed, after)
