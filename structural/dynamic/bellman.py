"""The Bellman equation with logit shocks: `V(s) = log sum_a exp(u(s, a) + discount * E[V(s') | s, a])`.

Shocks are Gumbel with mean zero and scale one, so `V` carries no Euler constant.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from structural.dynamic.chain import Cells, Chain, States, System

MAX_NEWTON_STEPS = 200


class Agent(NamedTuple):
    """One type's problem. With a finite horizon, `utility` has a leading axis of periods."""

    utility: Array
    moves: Array
    discount: Float[Array, ""]
    terminal: States | None = None


class Behaviour(NamedTuple):
    """By period, of which an infinite horizon has one. `log_policy` is zero where an action is unavailable.

    With an infinite horizon `values` are relative: `V = values + discount * values[0] / (1 - discount)`.
    """

    values: Float[Array, "period state"]
    policy: Float[Array, "period action state"]
    log_policy: Float[Array, "period action state"]


class Root(NamedTuple):
    """Relative values that solve the equation, and the factors of the last Newton step."""

    values: States
    factors: Any


def respond(chain: Chain, agent: Agent, utility: Cells, future: States) -> tuple[States, Cells, Cells]:
    """Today's log-sum, choice probabilities and their logarithms, given tomorrow's values."""
    worth = utility + agent.discount * chain.expect(agent.moves, future)
    best = lax.stop_gradient(lax.select(chain.available, worth, jnp.full_like(worth, -jnp.inf)).max(axis=0))
    gaps = lax.select(chain.available, worth - best, jnp.zeros_like(worth))
    weights = jnp.exp(gaps) * chain.available
    total = weights.sum(axis=0)
    return best + jnp.log(total), weights / total, (gaps - jnp.log(total)) * chain.available


def solve(chain: Chain, agent: Agent, start: States | Root) -> Behaviour:
    """Optimal behaviour, or NaN if it was not found. `start` is the root, or a guess at its values."""
    if agent.terminal is not None:
        return _backwards(chain, agent, None)
    root = start if isinstance(start, Root) else find_root(chain, *lax.stop_gradient((agent, start)))
    return _stationary(chain, agent, _implicit_values(chain, agent, root))


@jax.custom_jvp
def _implicit_values(chain: Chain, agent: Agent, root: Root) -> States:
    """The root's values as a function of the agent. Derivatives of every order reuse the root's factors."""
    return root.values


@_implicit_values.defjvp
def _push(arguments: tuple[Chain, Agent, Root], tangents: tuple[Any, Agent, Any]) -> tuple[States, States]:
    (chain, agent, root), values = arguments, _implicit_values(*arguments)

    def side(agent: Agent) -> tuple[States, Cells]:
        log_sum, policy, _ = respond(chain, agent, agent.utility, values)
        return log_sum - agent.discount * values[0], policy

    _, shift, policy = jax.jvp(side, (agent,), (tangents[1],), has_aux=True)
    return values, System(chain, agent.moves, policy, agent.discount, root.factors).solve(shift)


def improve(chain: Chain, agent: Agent, log_policy: Float[Array, "period action state"]) -> Behaviour:
    """The best response today of an agent who will follow `log_policy` from tomorrow on (Hotz and Miller 1993)."""
    if agent.terminal is not None:
        return _backwards(chain, agent, log_policy)
    policy = jnp.exp(log_policy[0]) * chain.available
    flow = (policy * (agent.utility - log_policy[0])).sum(axis=0)
    return _stationary(chain, agent, System.of(chain, agent.moves, policy, agent.discount).solve(flow))


def _stationary(chain: Chain, agent: Agent, values: States) -> Behaviour:
    _, policy, log_policy = respond(chain, agent, agent.utility, values)
    return Behaviour(values[None], policy[None], log_policy[None])


def find_root(chain: Chain, agent: Agent, start: States) -> Root:
    """The equation is convex, so Newton steps are policy iteration and converge from any start."""
    precision = 2000 * jnp.finfo(start.dtype).eps

    def step(carry: tuple[States, Any, Array, Any]) -> tuple[States, Any, Array, Any]:
        values, _, _, count = carry
        log_sum, policy, _ = respond(chain, agent, agent.utility, values)
        shortfall = log_sum - agent.discount * values[0] - values
        system = System.of(chain, agent.moves, policy, agent.discount)
        error = jnp.sqrt(shortfall @ shortfall / (values.size + values @ values))
        return values + system.invert(shortfall, tolerance=1e-2), system.factors, error, count + 1

    first = (start, chain.blank_factors(), jnp.asarray(jnp.inf, start.dtype), 0)
    values, factors, error, _ = lax.while_loop(
        lambda carry: (carry[2] > precision) & (carry[3] < MAX_NEWTON_STEPS), step, first
    )
    return Root(jnp.where(error <= precision, values, jnp.nan), factors)


def _backwards(chain: Chain, agent: Agent, followed: Array | None) -> Behaviour:
    def step(future: States, now: tuple[Cells, Any]) -> tuple[States, Behaviour]:
        values, policy, log_policy = respond(chain, agent, now[0], future)
        if now[1] is not None:
            values += (jnp.exp(now[1]) * chain.available * (log_policy - now[1])).sum(axis=0)
        return values, Behaviour(values, policy, log_policy)

    return lax.scan(step, jnp.asarray(agent.terminal), (agent.utility, followed), reverse=True)[1]
