"""Multi-product Bertrand equilibrium for any `Demand`: one market, one draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structural.counterfactual.plan import Economy
from structural.demand.market import Market
from structural.demand.protocol import Demand
from structural.demand.responses import Items, Matrix, bertrand_markups, price_jacobian, shares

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


def at_prices(market: Market, prices: Items) -> Market:
    return market.replace(prices=jnp.broadcast_to(prices, market.prices.shape))


def for_sale(market: Market) -> Bool[Array, " item"]:
    return (market.weights @ market.available > 0) & market.inside


def recover_costs(demand: Demand, parameters: Any, economy: Economy, known: Items) -> Items:
    """The marginal costs at which the market's prices are optimal, for the items whose `known` cost is NaN."""
    market = economy.market
    level, jacobian = price_jacobian(demand, parameters, market)
    markups = bertrand_markups(
        level,
        jacobian,
        same_owner=economy.owner[:, None] == economy.owner,
        unknown=jnp.isnan(known) & for_sale(market),
        known=jnp.nan_to_num(market.prices[0] - known),
    )
    return jnp.where(jnp.isnan(known), market.prices[0] - markups, known)


def solve_prices(demand: Demand, parameters: Any, economy: Economy, costs: Items, start: Items) -> Equilibrium:
    """Prices at which no firm wants to change those of its items that are not pinned.

    Newton's method runs on each first-order condition divided by the item's quantity. That is nearly linear in
    prices under logit demand, and unlike the condition itself it does not vanish as prices go to infinity.
    """
    market, count = economy.market, len(start)
    free, same_owner = for_sale(market) & ~economy.pinned, economy.owner[:, None] == economy.owner

    def profits(prices: Items) -> tuple[Items, Items]:
        quantities = shares(demand, parameters, at_prices(market, jnp.where(market.inside, prices, start)))
        return (economy.tax.undo(prices) - costs) * quantities, quantities

    def condition(prices: Items, item: Array) -> tuple[Array, tuple[Array, Array]]:
        (_, level), (gain, response) = jax.jvp(profits, (prices,), (1.0 * (jnp.arange(count) == item),))
        quantity = jnp.where(free[item], level[item], 1.0)
        return jnp.where(same_owner[item], gain, 0.0).sum() / quantity, (response[item] / quantity, quantity)

    def conditions(prices: Items) -> tuple[Items, Matrix, Items, Items]:
        # Row j needs only the profit of j's own firm, so the whole Jacobian takes one reverse pass per item.
        row = jax.value_and_grad(condition, has_aux=True)
        batch = count if count**2 * max(256, len(market.weights)) <= 2**19 else None
        (residual, (sensitivity, quantity)), jacobian = jax.lax.map(
            lambda item: row(prices, item), jnp.arange(count), batch_size=batch
        )
        jacobian = jnp.where(free[:, None] & free, jacobian, -jnp.eye(count))
        return jnp.where(free, residual, 0.0), jacobian, jnp.where(free, jnp.abs(sensitivity), 1.0), quantity

    def iterate(state: _Search) -> _Search:
        prices = state.prices + state.step
        residual, jacobian, sensitivity, quantity = conditions(prices)
        error = jnp.abs(residual).max()
        scale = jnp.sqrt(quantity * sensitivity)
        hessian = jnp.where(same_owner, quantity[:, None] * jacobian, 0.0) / jnp.outer(scale, scale)
        curvature = jnp.linalg.eigvalsh(jnp.nan_to_num(hessian))[-1]
        # Damping turns steps towards each firm's own gradient when far away or where its profit is convex, so the
        # search settles only where firms would.
        damping = jnp.minimum(error, 1.0) / 2 + 2 * jnp.maximum(curvature, 0.0)
        step = jnp.linalg.solve(jnp.diag(damping * sensitivity) - jacobian, residual)
        moved = _Search(prices, step, error, curvature, state.iteration + 1)
        retreat = state._replace(step=state.step / 2, iteration=state.iteration + 1)
        sound = jnp.isfinite(step).all() & (error <= jnp.maximum(3 * state.error, 1.0))
        return jax.tree.map(lambda new, old: jnp.where(sound, new, old), moved, retreat)

    def searching(state: _Search) -> Array:
        hopeless = (state.iteration > 0) & jnp.isinf(state.error)
        return (state.error > _TOLERANCE) & (state.iteration < _MAX_ITERATIONS) & ~hopeless

    first = _Search(start, jnp.zeros(count), jnp.array(jnp.inf), jnp.array(jnp.inf), jnp.array(0))
    end = jax.lax.while_loop(searching, iterate, first)

    def gain(deviation: Float[Array, " item"]) -> Array:
        owned = (same_owner & (deviation > 0)).any(axis=1)
        tempted = profits(end.prices + deviation * jnp.abs(economy.tax.undo(end.prices) - costs))[0]
        return jnp.where(owned, tempted - settled, 0.0).sum() / jnp.where(owned, jnp.abs(settled), 0.0).sum()

    settled = profits(end.prices)[0]
    # Each item alone, and each firm of several items once.
    firms = same_owner & ((same_owner.argmax(axis=1) == jnp.arange(count)) & (same_owner.sum(axis=1) > 1))[:, None]
    movers = jnp.concatenate([firms, jnp.eye(count, dtype=bool)]) & free
    deviations = (_DEVIATIONS[:, None, None] * movers).reshape(-1, count)
    gains = jax.lax.map(lambda deviation: jax.lax.cond(deviation.any(), gain, jnp.sum, deviation), deviations)
    return Equilibrium(end.prices, end.error <= _TOLERANCE, end.curvature < 0, ~(gains > 1e-6).any())


class _Search(NamedTuple):
    prices: Array
    step: Array
    error: Array
    curvature: Array
    iteration: Array
