"""How a market's shares respond to prices and features, for any `Demand` and one draw."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from structural.demand.consumers import Items, Matrix
from structural.demand.market import Market
from structural.demand.protocol import Demand
from structural.numerics.solves import solve


def shares(demand: Demand, parameters: Any, market: Market) -> Items:
    """Quantity per consumer in the whole market."""
    return market.weights @ jnp.where(market.available, demand.quantities(parameters, market), 0.0)


def price_jacobian(demand: Demand, parameters: Any, market: Market, *, relative: bool = False) -> tuple[Items, Matrix]:
    """Shares, and `ds_j/dp_k` in row `j`. With `relative`, every type's price `k` rises by the same fraction."""
    unit = market.prices if relative else jnp.ones_like(market.prices)
    if hasattr(demand, "consumers"):
        consumers = demand.consumers(parameters, market)
        return consumers.shares, consumers.share_jacobian(consumers.slopes(unit))
    if hasattr(demand, "price_jacobian"):
        return shares(demand, parameters, market), demand.price_jacobian(parameters, market, unit)
    return _responses(
        demand, parameters, lambda step: market.replace(prices=market.prices + step * unit), market.prices
    )


def price_responses(demand: Demand, parameters: Any, market: Market, stakes: Matrix) -> tuple[Items, Matrix, Matrix]:
    """Shares, `ds_j/dp_k`, and in row `j` and column `l` the sum over `k` of `stakes[j, k] d2s_k/dp_j dp_l`."""
    if hasattr(demand, "consumers"):
        return demand.consumers(parameters, market).price_responses(stakes)
    count, moved = len(stakes), _shares_after(demand, parameters, market)

    def weighted_slope(step: Items, item: Array) -> tuple[Array, tuple[Array, Items]]:
        level, slopes = jax.jvp(moved, (step,), (1.0 * (jnp.arange(count) == item),))
        return stakes[item] @ slopes, (level[item], slopes)

    row = jax.grad(weighted_slope, has_aux=True)
    batch = count if count**2 * max(256, len(market.weights)) <= 2**19 else None
    curvature, (level, slopes) = jax.lax.map(
        lambda item: row(jnp.zeros(count), item), jnp.arange(count), batch_size=batch
    )
    return level, slopes.T, curvature


def profits_after(
    demand: Demand, parameters: Any, market: Market, movers: Array, stakes: Array, step: Items, margins: Items
) -> tuple[Array, Array]:
    """For each row of `movers`, a profit before and after those items' prices move by `step`.

    A unit of each item earns that row of `stakes`, except that the movers earn `margins` once they have moved.
    """
    if hasattr(demand, "consumers"):
        consumers = demand.consumers(parameters, market)
        return stakes @ consumers.shares, consumers.profits_after(movers, stakes, step, margins)
    moved = _shares_after(demand, parameters, market)

    def profit(moves: Array, stake: Items) -> Array:
        return jnp.where(moves, margins, stake) @ moved(moves * step)

    after = jax.lax.map(lambda row: jax.lax.cond(row[0].any(), profit, lambda *_: 0.0, *row), (movers, stakes))
    return stakes @ shares(demand, parameters, market), after


def feature_jacobian(demand: Demand, parameters: Any, market: Market, feature: str) -> tuple[Items, Array]:
    """Shares, and `ds_j/dx_k` in row `j`; a single column if the feature belongs to consumers."""
    values = market.features[feature]

    def moved(step: Array) -> Market:
        return market.replace(features=market.features | {feature: values + step})

    return _responses(demand, parameters, moved, values)


def elasticities(level: Any, relative_jacobian: Any) -> Any:
    """The percentage change in share `j` when price `k` rises by one percent, over any leading axes."""
    return relative_jacobian / level[..., None]


def diversion_ratios(jacobian: Any, backend: ModuleType = np) -> Any:
    """Of the sales that item `j` loses when its price rises a little, the part that goes to item `k`."""
    ratios = -jacobian.swapaxes(-1, -2) / backend.diagonal(jacobian, axis1=-2, axis2=-1)[..., None]
    return backend.where(np.eye(jacobian.shape[-1], dtype=bool), np.nan, ratios)


def bertrand_markups(
    level: Items, jacobian: Matrix, *, interest: Matrix, unknown: Bool[Array, " item"], known: Items | float = 0.0
) -> Items:
    """Price minus marginal cost that makes the prices of the `unknown` items optimal; the others keep `known`.

    Solves `s_j + sum_k interest[j, k] * markup_k * ds_k/dp_j = 0`, where `jacobian[j, k]` is `ds_j/dp_k` and `interest`
    is one for items of the same owner. No solution exists if one firm owns every item and there is no outside good.
    """
    conditions = jnp.where(unknown[:, None], interest * jacobian.T, jnp.eye(level.size))
    return solve(conditions, jnp.where(unknown, -level, known))


def _shares_after(demand: Demand, parameters: Any, market: Market) -> Callable[[Items], Items]:
    return lambda step: shares(demand, parameters, market.replace(prices=market.prices + step * market.inside))


def _responses(demand: Demand, parameters: Any, moved: Callable[[Array], Market], like: Array) -> tuple[Array, Array]:
    count = like.shape[1]
    level, push = jax.linearize(lambda step: shares(demand, parameters, moved(step)), jnp.zeros(count))
    # One column at a time: all of them at once would hold items x items x types x nodes numbers.
    return level, jax.lax.map(push, jnp.eye(count)).T
