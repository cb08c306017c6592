"""Solve the model before and after a change, draw by draw, and follow the population from one to the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from structural.results.result import Finding

_PERIODS = 120


class Population(NamedTuple):
    """`mass[type, state]` sums to one for each type. `period` is where it stands within a finite horizon."""

    mass: np.ndarray
    period: int = 0


@dataclass(frozen=True)
class _Question:
    payoffs: Payoffs
    first: int
    periods: int
    from_steady_state: bool
    has_subsidy: bool


class _World(NamedTuple):
    """Means over one type's units. Columns are the actions' shares, then the numeric state variables."""

    lasting: Float[Array, " column"]
    path: Float[Array, "period column"]
    surplus: Array
    subsidy: Array


def evaluate(
    specification: Specification,
    payoffs: Payoffs,
    population: Population,
    scenarios: Sequence[Any],
    draws: Values,
    fit_problems: tuple[Finding, ...],
    *,
    periods: int | None,
    money: Any,
    start: str | None,
    progress: bool,
) -> DynamicOutcome:
    changed, after, unsubsidised = apply(specification, scenarios, draws)
    left = None if specification.periods is None else len(specification.periods) - population.period
    periods = (left or _PERIODS) if periods is None else periods
    require_count("periods", periods, 1)
    require_one_of("start", start, (None, "data") if left else (None, "steady", "data"))
    classes, passing = closed_classes(changed)
    is_passing = not left and population.mass[:, closed_classes(specification)[1]].sum(axis=1).max() > 0.1
    is_steady = start == "steady" or (start is None and not left and not is_passing)
    has_subsidy = any(getattr(scenario, "subsidy", False) for scenario in scenarios)
    question = _Question(payoffs, population.period, min(periods, left or periods), is_steady, has_subsidy)
    columns = np.array(list(specification.grid.numeric_columns.values())).reshape(-1, specification.grid.size)
    shared = (specification.chain, changed.chain, population.mass, columns)
    unit = money_per_util(specification, draws, money)
    raw = map_draws(
        _both_worlds, question, (draws, after, unsubsidised), shared, description="Solving", progress=progress
    )
    ends = not left and population.mass[:, passing].sum(axis=1).max() > 0.1
    is_fixed = _is_fixed_shift(payoffs, specification, draws, after)
    context = Context(
        specification, tuple(scenarios), draws, after, population.period, is_steady, classes, ends, is_fixed
    )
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
    if others or not isinstance(amount, int | float) or not 0 < amount < np.inf:
        raise DataError(f"money= takes one parameter and its positive worth, as in {{{name!r}: 4000}}.")
    utility = draws[str(name)].reshape(len(draws[SHARES]), -1)
    if (np.minimum((utility <= 0).mean(axis=0), (utility >= 0).mean(axis=0)) > 0.005).any():
        raise DataError(f"The sign of {name!r} is uncertain, so it gives no scale for money. Leave money= out.")
    return amount / np.abs(utility)


def closed_classes(specification: Specification) -> tuple[int, np.ndarray]:
    """How many sets of states are never left once entered, and which states lie outside them all."""
    rows, available, size = specification.rows, specification.available, specification.grid.size
    origins = np.append(np.nonzero(available)[1], size + rows.owners)
    ends = np.append(size + rows.row_of[available], rows.targets)
    nodes = size + rows.starts.size - 1
    graph = sparse.csr_array((np.ones(origins.size, bool), (origins, ends)), (nodes, nodes))
    count, labels = connected_components(graph, connection="strong")
    is_left = np.bincount(labels[origins[labels[origins] != labels[ends]]], minlength=count) > 0
    return int((~is_left).sum()), is_left[labels[:size]]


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


def _both_worlds(question: _Question, draw: tuple[Values, Values, Values], shared: Any) -> dict[str, Array]:
    """Each field of `_World`, by type and world."""
    (before, after, unsubsidised), (old_chain, new_chain, mass, columns), payoffs = draw, shared, question.payoffs
    old_moves, new_moves = old_chain.moves(before[MOVES]), new_chain.moves(after[MOVES])

    def one_type(kind: Any) -> dict[str, Array]:
        old = payoffs.agent(before, kind, old_chain.available, old_moves)
        new = payoffs.agent(after, kind, new_chain.available, new_moves)
        unpaid = payoffs.agent(unsubsidised, kind, new_chain.available, new_moves) if question.has_subsidy else None
        was = bellman.solve(old_chain, old, jnp.zeros(old_chain.size))
        now = bellman.solve(new_chain, new, was.values[0])
        if old.terminal is not None:
            worlds = [
                _over_a_life(question, old_chain, old, was, None, mass[kind], columns),
                _over_a_life(question, new_chain, new, now, unpaid, mass[kind], columns),
            ]
        else:
            steady = long_run(old_chain, old_moves, was.policy[0], mass[kind])
            start = steady if question.from_steady_state else mass[kind]
            ends = long_run(new_chain, new_moves, now.policy[0], start)
            worlds = [
                _for_ever(question, old_chain, old, was, None, (start, steady), columns),
                _for_ever(question, new_chain, new, now, unpaid, (start, ends), columns),
            ]
        return jax.tree.map(lambda *pair: jnp.stack(pair), *worlds)._asdict()

    return payoffs.over_types(one_type)


def _means(policy: Array, mass: Array, columns: Array) -> Array:
    return jnp.append(policy @ mass, columns @ mass)


def _for_ever(
    question: _Question,
    chain: Chain,
    agent: bellman.Agent,
    behaviour: bellman.Behaviour,
    unpaid: bellman.Agent | None,
    masses: tuple[Array, Array],
    columns: Array,
) -> _World:
    (start, steady), policy, discount = masses, behaviour.policy[0], agent.discount

    def per_period(relative: Array) -> Array:
        return (1 - discount) * start @ relative + discount * relative[0]

    def step(mass: Array, _: None) -> tuple[Array, Array]:
        return chain.advance(agent.moves, policy * mass), _means(policy, mass, columns)

    subsidy = jnp.zeros(())
    if unpaid is not None:
        paid = (policy * (agent.utility - unpaid.utility)).sum(axis=0)
        subsidy = per_period(System.of(chain, agent.moves, policy, discount).invert(paid))
    path = jax.lax.scan(step, start, length=question.periods)[1]
    return _World(_means(policy, steady, columns), path, per_period(behaviour.values[0]), subsidy)


def _over_a_life(
    question: _Question,
    chain: Chain,
    agent: bellman.Agent,
    behaviour: bellman.Behaviour,
    unpaid: bellman.Agent | None,
    start: Array,
    columns: Array,
) -> _World:
    unpaid = agent if unpaid is None else unpaid

    def step(mass: Array, now: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        policy, paid = now
        return chain.advance(agent.moves, policy * mass), (_means(policy, mass, columns), (policy * paid).sum(0) @ mass)

    rest = slice(question.first, None)
    last, (path, paid) = jax.lax.scan(step, start, (behaviour.policy[rest], (agent.utility - unpaid.utility)[rest]))
    weights = agent.discount ** jnp.arange(paid.size + 1)
    subsidy = weights @ jnp.append(paid, last @ (jnp.asarray(agent.terminal) - jnp.asarray(unpaid.terminal)))
    surplus, annuity = start @ behaviour.values[question.first], weights[:-1].sum()
    return _World(path.mean(axis=0), path[: question.periods], surplus / annuity, subsidy / annuity)
