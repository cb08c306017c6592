"""Multi-product Bertrand equilibrium for any `Demand`: one market, one draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from structural.counterfactual.plan import Economy
from structural.demand.market import Market
from structural.demand.protocol import Demand
from structural.demand.responses import (
    Items,
    Matrix,
    bertrand_markups,
    price_jacobian,
    price_responses,
    profits_after,
)
from structural.numerics.devices import in_any_lane
from structural.numerics.solves import solve

_TOLERANCE = 1e-10
_MAX_ITERATIONS = 200
# How far, in markups, a firm is tempted to raise prices when an equilibrium is checked for being more than local.
_DEVIATIONS = np.array([1.0, 3.0, 9.0, 27.0])


class Equilibrium(NamedTuple):
    """`stationary`: the first-order conditions hold. `concave`: each firm is at a local maximum. `unbeaten`: none of
    the large price rises that were tried pays better."""

    prices: Items
    stationary: Bool[Array, ""]
    concave: Bool[Array, ""]
    unbeaten: Bool[Array, ""]


class Conditions(NamedTuple):
    """`gradient[j]` is the slope of the objective of `j`'s owner in `j`'s price, and `hessian` its slopes in prices."""

    shares: Items
    jacobian: Matrix
    gradient: Items
    hessian: Matrix


def at_prices(market: Market, prices: Items) -> Market:
    return market.replace(prices=jnp.broadcast_to(prices, market.prices.shape))


def for_sale(market: Market) -> Bool[Array, " item"]:
    offered = market.available if len(market.available) == 1 else market.available & (market.weights > 0)[:, None]
    return offered.any(axis=0) & market.inside


def recover_costs(demand: Demand, parameters: Any, economy: Economy, known: Items) -> Items:
    """The marginal costs at which the market's prices are optimal, for the items whose `known` cost is NaN."""
    market = economy.market
    level, jacobian = price_jacobian(demand, parameters, market)
    markups = bertrand_markups(
        level,
        jacobian,
        interest=economy.interest,
        unknown=jnp.isnan(known) & for_sale(market),
        known=jnp.nan_to_num(market.prices[0] - known),
    )
    return jnp.where(jnp.isnan(known), market.prices[0] - markups, known)


def conditions(demand: Demand, parameters: Any, economy: Economy, costs: Items, prices: Items) -> Conditions:
    """The owner of item `j` maximises the sum over `k` of `interest[j, k]` times `k`'s profit."""
    stakes, kept = economy.interest * (economy.tax.undo(prices) - costs), 1 / economy.tax.factor
    level, jacobian, curvature = price_responses(demand, parameters, at_prices(economy.market, prices), stakes)
    gradient = kept * level + (stakes * jacobian.T).sum(axis=1)
    return Conditions(
        level, jacobian, gradient, kept[:, None] * jacobian + economy.interest * kept * jacobian.T + curvature
    )


def solve_prices(
    demand: Demand, parameters: Any, economy: Economy, costs: Items, start: Items, hopeless: Any = False
) -> Equilibrium:
    """Prices at which no firm wants to change those of its items that are not pinned. No search is made if `hopeless`.

    Newton's method runs on each first-order condition divided by the item's quantity. That is nearly linear in
    prices under logit demand, and unlike the condition itself it does not vanish as prices go to infinity.
    """
    count, free = len(start), for_sale(economy.market) & ~economy.pinned
    both_free, identity = free[:, None] & free, jnp.eye(count)
    same_owner = economy.owner[:, None] == economy.owner

    def iterate(state: _Search) -> _Search:
        prices = state.prices + state.step
        found = conditions(demand, parameters, economy, costs, prices)
        quantity = jnp.where(free, found.shares, 1.0)
        residual = jnp.where(free, found.gradient / quantity, 0.0)
        slopes = jnp.where(
            both_free, (found.hessian - residual[:, None] * found.jacobian) / quantity[:, None], -identity
        )
        sensitivity = jnp.where(free, jnp.abs(jnp.diagonal(found.jacobian)) / quantity, 1.0)
        error, scale = jnp.abs(residual).max(), jax.lax.rsqrt(quantity * sensitivity)
        convexity = _convexity(jnp.where(same_owner, (quantity * scale)[:, None] * slopes * scale, 0.0))
        # Damping turns steps towards each firm's own gradient when far away or where its profit is convex, so the
        # search settles only where firms would.
        damping = jnp.minimum(error, 1.0) ** 2 / 2 + 2 * jnp.maximum(convexity, 0.0)
        system = identity * (damping * sensitivity) - slopes
        step = jax.lax.cond(error > _TOLERANCE, solve, lambda _, small: 0 * small, system, residual)
        moved = _Search(prices, step, error, convexity, state.iteration + 1)
        retreat = state._replace(step=state.step / 2, iteration=state.iteration + 1)
        sound = jnp.isfinite(step).all() & (error <= jnp.maximum(3 * state.error, 1.0))
        return jax.tree.map(lambda new, old: jnp.where(sound, new, old), moved, retreat)

    def searching(state: _Search) -> Array:
        lost = hopeless | ((state.iteration > 0) & jnp.isinf(state.error))
        return (state.error > _TOLERANCE) & (state.iteration < _MAX_ITERATIONS) & ~lost

    first = _Search(start, jnp.zeros(count), jnp.array(jnp.inf), jnp.array(jnp.inf), jnp.array(0))
    end = jax.lax.while_loop(searching, iterate, first)
    unbeaten = _is_unbeaten(demand, parameters, economy, costs, end.prices, free)
    return Equilibrium(end.prices, end.error <= _TOLERANCE, end.convexity < 0, unbeaten)


def cost_responses(found: Conditions, economy: Economy) -> Matrix:
    """Pass-through at an equilibrium: the slope of price `j` (row) in marginal cost `k`, as every firm responds."""
    free = for_sale(economy.market) & ~economy.pinned
    both_free, quantity = free[:, None] & free, jnp.where(free, found.shares, 1.0)[:, None]
    slopes = jnp.where(both_free, found.hessian / quantity, jnp.eye(free.size))
    return jnp.linalg.solve(slopes, jnp.where(free[:, None], economy.interest * found.jacobian.T / quantity, 0.0))


class _Search(NamedTuple):
    prices: Array
    step: Array
    error: Array
    convexity: Array
    iteration: Array


def _convexity(hessian: Matrix) -> Array:
    """The largest eigenvalue, or -1 if it is negative, which a Cholesky factor shows at a tenth of the cost."""
    concave = jnp.isfinite(jnp.linalg.cholesky(-hessian)[-1, -1])
    largest = jax.lax.cond(
        in_any_lane(~concave), lambda matrix: jnp.linalg.eigvalsh(jnp.nan_to_num(matrix))[-1], lambda _: -1.0, hessian
    )
    return jnp.where(concave, -1.0, largest)


def _is_unbeaten(demand: Demand, parameters: Any, economy: Economy, costs: Items, prices: Items, free: Array) -> Array:
    """Whether no item alone, and no firm of several items, gains from any of the `_DEVIATIONS`."""
    same_owner, margins = economy.owner[:, None] == economy.owner, economy.tax.undo(prices) - costs
    first_of_several = (same_owner.argmax(axis=1) == jnp.arange(free.size)) & (same_owner.sum(axis=1) > 1)
    movers = jnp.concatenate([same_owner & first_of_several[:, None], jnp.eye(free.size, dtype=bool)]) & free
    stakes, market = jnp.tile(economy.interest * margins, (2, 1)), at_prices(economy.market, prices)

    def gains(size: Array) -> Array:
        step = size * jnp.abs(margins)
        before, after = profits_after(
            demand, parameters, market, movers, stakes, step, margins + step / economy.tax.factor
        )
        return (movers.any(axis=1) & (after - before > 1e-6 * jnp.abs(before))).any()

    return ~jax.lax.map(gains, _DEVIATIONS).any()
