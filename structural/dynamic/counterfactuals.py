"""Solve the model before and after a change, draw by draw, and follow the population from one to the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from structural.dynamic import bellman
from structural.dynamic.chain import Chain, System, long_run
from structural.dynamic.outcome import Context, DynamicOutcome, collect
from structural.dynamic.parameters import MOVES, SHARES, Values
from structural.dynamic.payoffs import Payoffs, utilities
from structural.dynamic.scenarios import ParameterChange, TransitionChange
from structural.dynamic.specification import Specification
from structural.errors import DataError, require_count, require_one_of
from structural.numerics.batches import map_draws
from structural.numerics.memory import require_memory
from structural.results.result import Finding

_PERIODS = 120


@dataclass(frozen=True)
class _Question:
    payoffs: Payoffs
    first: int
    periods: int


class _Draw(NamedTuple):
    """`unpaid` are the values without any subsidy. With an infinite horizon, units begin at `start[type, state]`."""

    values: Values
    unpaid: Values
    start: Any
    settles_first: Any


class _World(NamedTuple):
    """Means over one type's units. Columns are the actions' shares, then the numeric state variables."""

    lasting: Float[Array, " column"]
    discounted: Float[Array, " column"]
    path: Float[Array, "period column"]
    surplus: Array
    subsidy: Array
    start: Any = None


def evaluate(
    specification: Specification,
    payoffs: Payoffs,
    population: np.ndarray,
    scenarios: Sequence[Any],
    draws: Values,
    fit_problems: tuple[Finding, ...],
    *,
    periods: int | None,
    money: Any,
    start: str | None,
    progress: bool,
) -> DynamicOutcome:
    """`population[type, period, state]` is where units begin, and sums to one for each type."""
    changed, after, unsubsidised = apply(specification, scenarios, draws)
    first = int(population.any(axis=(0, 2)).argmax())
    left = None if specification.periods is None else len(specification.periods) - first
    periods = (left or _PERIODS) if periods is None else periods
    require_count("periods", periods, 1)
    require_one_of("start", start, (None, "data") if left else (None, "steady", "data"))
    is_passing = not left and long_run_of(specification, population)[1]
    is_steady = start == "steady" or (start is None and not left and not is_passing)
    question = _Question(payoffs, first, min(periods, left or periods))
    columns = np.array(list(specification.grid.numeric_columns.values())).reshape(-1, specification.grid.size)
    unit, count = money_per_util(specification, draws, money), len(draws[SHARES])
    floats = 4.0 * count * min(periods, left or periods) * (len(columns) + len(specification.grid.actions))
    require_memory(floats, f"A path of {periods:,} periods in {count:,} draws", "Lower periods= or draws=.")

    def solve(name: str, chain: Chain, draw: _Draw) -> _World:
        return map_draws(_world, question, draw, (chain, population, columns), description=name, progress=progress)

    begin = None if left else np.broadcast_to(population[:, 0], (count, *population[:, 0].shape))
    old = solve("Baseline", specification.chain, _Draw(draws, draws, begin, np.full(count, is_steady)))
    new = solve("Counterfactual", changed.chain, _Draw(after, unsubsidised, old.start, np.zeros(count, bool)))
    raw = {name: np.stack([getattr(old, name), getattr(new, name)], axis=2) for name in _World._fields[:-1]}
    classes, ends = (1, False) if left else long_run_of(changed, population)
    is_fixed = _is_fixed_shift(payoffs, specification, draws, after)
    context = Context(specification, tuple(scenarios), draws, after, first, is_steady, classes, ends, is_fixed)
    return collect(raw, context, unit, fit_problems)


def apply(
    specification: Specification, scenarios: Sequence[Any], draws: Values
) -> tuple[Specification, Values, Values]:
    """The changed model, its parameters, and what they would be without the subsidies."""
    changed, after, unsubsidised = specification, draws, draws
    if not scenarios:
        raise DataError("Give at least one scenario: a ParameterChange or a TransitionChange.")
    for scenario in scenarios:
        if isinstance(scenario, TransitionChange):
            changed = scenario.apply(changed)
        elif isinstance(scenario, ParameterChange):
            after = scenario.apply(specification, after)
            unsubsidised = unsubsidised if scenario.subsidy else scenario.apply(specification, unsubsidised)
        else:
            raise DataError(
                f"A dynamic model takes ParameterChange and TransitionChange, not {type(scenario).__name__}."
            )
    return changed, after, unsubsidised


def money_per_util(specification: Specification, draws: Values, money: Any) -> np.ndarray | None:
    """By draw and type."""
    if money is None:
        return None
    given = money if isinstance(money, Mapping) else {money: 1.0}
    (name, amount), *others = given.items() or [(None, None)]
    require_one_of("money", name, [own for own, shape in specification.layout.shapes if not shape])
    if others or not isinstance(amount, Real) or not 0 < float(amount) < np.inf:
        raise DataError(f"money= takes one parameter and its positive worth, as in {{{name!r}: 4000}}.")
    utility = draws[str(name)].reshape(len(draws[SHARES]), -1)
    if (np.minimum((utility <= 0).mean(axis=0), (utility >= 0).mean(axis=0)) > 0.005).any():
        raise DataError(f"The sign of {name!r} is uncertain, so it gives no scale for money. Leave money= out.")
    return float(amount) / np.abs(utility)


def long_run_of(specification: Specification, population: np.ndarray) -> tuple[int, bool]:
    """How many sets of states are never left once entered, and whether over a tenth of the units are outside them."""
    rows, available, size = specification.rows, specification.available, specification.grid.size
    origins = np.append(np.nonzero(available)[1], size + rows.owners)
    ends = np.append(size + rows.row_of[available], rows.targets)
    nodes = size + rows.starts.size - 1
    graph = sparse.csr_array((np.ones(origins.size, bool), (origins, ends)), (nodes, nodes))
    count, labels = connected_components(graph, connection="strong")
    is_left = np.bincount(labels[origins[labels[origins] != labels[ends]]], minlength=count) > 0
    return int((~is_left).sum()), bool((population[:, 0] @ is_left[labels[:size]]).max() > 0.1)


def _is_fixed_shift(payoffs: Payoffs, specification: Specification, before: Values, after: Values) -> bool:
    """Whether the same step from other parameter values changes utility by the same amounts."""
    names = [name for name, _ in specification.layout.shapes]
    rng = np.random.default_rng(0)
    nudge = {name: 0.1 * before[name][0] * rng.random(before[name].shape[1:]) for name in names}
    points = [
        {name: values[0] + far * nudge.get(name, 0.0) for name, values in side.items()}
        for far in (0, 1)
        for side in (before, after)
    ]
    found = utilities(payoffs, specification.available, jax.tree.map(lambda *parts: np.stack(parts), *points))
    return bool(np.allclose(found[1] - found[0], found[3] - found[2], rtol=1e-7, atol=1e-10 * np.abs(found).max()))


def _world(question: _Question, draw: _Draw, shared: tuple[Chain, Array, Array]) -> _World:
    """By type. Both worlds use this one program, unless their transitions differ in shape."""
    (chain, population, columns), payoffs = shared, question.payoffs
    moves = chain.moves(draw.values[MOVES])

    def one_type(kind: Any) -> _World:
        agent, unpaid = (payoffs.agent(values, kind, chain.available, moves) for values in (draw.values, draw.unpaid))
        behaviour = bellman.solve(chain, agent, jnp.zeros(chain.size))
        if agent.terminal is not None:
            return _over_a_life(question, chain, agent, behaviour, unpaid, population[kind], columns)
        steady = long_run(chain, moves, behaviour.policy[0], draw.start[kind])
        start = jnp.where(draw.settles_first, steady, draw.start[kind])
        return _for_ever(question, chain, agent, behaviour, unpaid, (start, steady), columns)

    return payoffs.over_types(one_type)


def _means(policy: Array, mass: Array, columns: Array) -> Array:
    return jnp.append(policy @ mass, columns @ mass)


def _for_ever(
    question: _Question,
    chain: Chain,
    agent: bellman.Agent,
    behaviour: bellman.Behaviour,
    unpaid: bellman.Agent,
    masses: tuple[Array, Array],
    columns: Array,
) -> _World:
    (start, steady), policy, discount = masses, behaviour.policy[0], agent.discount

    def step(mass: Array, _: None) -> tuple[Array, Array]:
        return chain.advance(agent.moves, policy * mass), _means(policy, mass, columns)

    system, is_first = System.of(chain, agent.moves, policy, discount), np.arange(chain.size) == 0
    occupancy = system.invert((1 - discount) * start + discount * is_first, transposed=True)
    subsidy = (policy * (agent.utility - unpaid.utility)).sum(axis=0) @ occupancy
    surplus = (1 - discount) * start @ behaviour.values[0] + discount * behaviour.values[0, 0]
    path = jax.lax.scan(step, start, length=question.periods)[1]
    return _World(_means(policy, steady, columns), _means(policy, occupancy, columns), path, surplus, subsidy, start)


def _over_a_life(
    question: _Question,
    chain: Chain,
    agent: bellman.Agent,
    behaviour: bellman.Behaviour,
    unpaid: bellman.Agent,
    entrants: Float[Array, "period state"],
    columns: Array,
) -> _World:
    """Each unit meets the change in the period in which it enters, and its present values are taken there."""

    def forwards(mass: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        policy, mass = now[0], mass + now[1]
        return chain.advance(agent.moves, policy * mass), _means(policy, mass, columns)

    def backwards(future: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (cost, annuity), (policy, paid) = future, now
        cost = (policy * (paid + agent.discount * chain.expect(agent.moves, cost))).sum(axis=0)
        return ((cost, 1 + agent.discount * annuity),) * 2

    totals = jax.lax.scan(forwards, jnp.zeros(chain.size), (behaviour.policy, entrants))[1]
    last = (jnp.asarray(agent.terminal) - jnp.asarray(unpaid.terminal), jnp.zeros(()))
    costs, annuities = jax.lax.scan(backwards, last, (behaviour.policy, agent.utility - unpaid.utility), reverse=True)[
        1
    ]
    present, annuity = jnp.cumsum(entrants.sum(axis=1)), entrants.sum(axis=1) @ annuities
    shown = slice(question.first, question.first + question.periods)
    surplus, subsidy = (jnp.vdot(entrants, values) / annuity for values in (behaviour.values, costs))
    means = totals.sum(axis=0) / present.sum()
    return _World(means, means, totals[shown] / present[shown, None], surplus, subsidy)
