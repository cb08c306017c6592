"""How a market's shares respond to prices and features, for any `Demand` and one draw."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structural.demand.market import Market
from structural.demand.protocol import Demand

Items = Float[Array, " item"]
Matrix = Float[Array, "item item"]


def shares(demand: Demand, parameters: Any, market: Market) -> Items:
    """Quantity per consumer in the whole market."""
    return market.weights @ jnp.where(market.available, demand.quantities(parameters, market), 0.0)


def price_jacobian(demand: Demand, parameters: Any, market: Market, *, relative: bool = False) -> tuple[Items, Matrix]:
    """Shares, and `ds_j/dp_k` in row `j`. With `relative`, every type's price `k` rises by the same fraction."""
    unit = market.prices if relative else jnp.ones_like(market.prices)
    if hasattr(demand, "price_jacobian"):
        return shares(demand, parameters, market), demand.price_jacobian(parameters, market, unit)
    return _responses(
        demand, parameters, lambda step: market.replace(prices=market.prices + step * unit), market.prices
    )


def feature_jacobian(demand: Demand, parameters: Any, market: Market, feature: str) -> tuple[Items, Array]:
    """Shares, and `ds_j/dx_k` in row `j`; a single column if the feature belongs to consumers."""
    values = market.features[feature]

    def moved(step: Array) -> Market:
        return market.replace(features=market.features | {feature: values + step})

    return _responses(demand, parameters, moved, values)


def elasticities(level: np.ndarray, relative_jacobian: np.ndarray) -> np.ndarray:
    """The percentage change in share `j` when price `k` rises by one percent, over any leading axes."""
    return relative_jacobian / level[..., None]


def diversion_ratios(jacobian: np.ndarray) -> np.ndarray:
    """Of the sales that item `j` loses when its price rises a little, the part that goes to item `k`."""
    ratios = -jacobian.swapaxes(-1, -2) / np.diagonal(jacobian, axis1=-2, axis2=-1)[..., None]
    return np.where(np.eye(jacobian.shape[-1]), np.nan, ratios)


def bertrand_markups(
    level: Items, jacobian: Matrix, *, same_owner: Bool[Array, "item item"], unknown: Bool[Array, " item"], known: Items
) -> Items:
    """Price minus marginal cost that makes the prices of the `unknown` items optimal; the others keep `known`.

    Solves `s_j + sum_k same_owner[j, k] * markup_k * ds_k/dp_j = 0`, where `jacobian[j, k]` is `ds_j/dp_k`.
    No solution exists if one firm owns every item and there is no outside good.
    """
    conditions = jnp.where(unknown[:, None], jnp.where(same_owner, jacobian.T, 0.0), jnp.eye(level.size))
    return jnp.linalg.solve(conditions, jnp.where(unknown, -level, known))


def _responses(demand: Demand, parameters: Any, moved: Callable[[Array], Market], like: Array) -> tuple[Array, Array]:
    count = like.shape[1]
    level, push = jax.linearize(lambda step: shares(demand, parameters, moved(step)), jnp.zeros(count))
    # One column at a time: all of them at once would hold items x items x types x nodes numbers.
    return level, jax.lax.map(push, jnp.eye(count)).T
