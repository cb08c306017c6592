"""One draw of a counterfactual: the baseline and the changed world, side by side."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.counterfactual.equilibrium import at_prices, recover_costs, solve_prices
from structural.counterfactual.plan import Economy
from structural.demand.market import Market
from structural.numerics.compilation import Fingerprinted

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)


@dataclass(frozen=True)
class Rules:
    """What is fixed when compiling. `surplus` is `"formula"`, `"area"` or None."""

    source: Any
    sets_prices: bool
    surplus: str | None

    @property
    def demand(self) -> Any:
        return self.source.value if isinstance(self.source, Fingerprinted) else self.source


class Inputs(NamedTuple):
    """`economies` stacks the baseline and the changed world. `costs` are NaN where unknown."""

    economies: Economy
    costs: Any
    outside_share: Any


def calibrated(demand: Any, parameters: Any, market: Market, outside_share: Array | None) -> Any:
    return parameters if outside_share is None else demand.with_outside(parameters, market, outside_share)


def simulate(rules: Rules, parameters: Any, inputs: Inputs) -> dict[str, Array]:
    """Every entry but `cost` and `area` has a first axis of two: before and after.

    When firms do not set prices, every entry is a weighted sum over the consumer types.
    """
    demand = rules.demand
    baseline, changed = (jax.tree.map(lambda leaf, side=side: leaf[side], inputs.economies) for side in (0, 1))
    parameters = calibrated(demand, parameters, baseline.market, inputs.outside_share)
    costs = recover_costs(demand, parameters, baseline, inputs.costs) if rules.sets_prices else inputs.costs

    def settle(previous: Array, economy: Economy) -> tuple[Array, dict[str, Array]]:
        like, found = economy.market.like, {}
        prices, own_costs = economy.price(previous[:, like]), economy.cost(costs[like])
        if rules.sets_prices:
            solved = solve_prices(demand, parameters, economy, own_costs, prices[0])
            prices, found = at_prices(economy.market, solved.prices).prices, dict(list(solved._asdict().items())[1:])
        return prices, found | _measure(rules, parameters, economy, economy.market.replace(prices=prices), own_costs)

    # A loop over the two worlds compiles the solver once.
    def step(carry: tuple[Array, Array], economy: Economy) -> tuple[tuple[Array, Array], dict[str, Array]]:
        prices, found = settle(carry[1], economy)
        return (carry[1], prices), found

    (before, after), results = jax.lax.scan(step, (baseline.market.prices,) * 2, inputs.economies)
    if rules.surplus == "area":
        results["area"] = _area(demand, parameters, changed.market, before, after)
    return (results | {"cost": costs}) if rules.sets_prices else results


def _measure(rules: Rules, parameters: Any, economy: Economy, market: Market, costs: Array) -> dict[str, Array]:
    demand = rules.demand
    bought = market.weights[:, None] * jnp.where(market.available, demand.quantities(parameters, market), 0.0)
    offered = market.weights[:, None] * market.available
    net = economy.tax.undo(market.prices)
    found = {
        "reach": offered.sum(axis=0),
        "price_total": (offered * market.prices).sum(axis=0),
        "share": bought.sum(axis=0),
        "revenue": market.size * (bought * net).sum(axis=0),
        "profit": market.size * (bought * (net - costs)).sum(axis=0),
        "tax_revenue": market.size * (bought * (market.prices - net)).sum(),
    }
    if rules.surplus == "formula":
        found["consumer_surplus"] = market.size * (market.weights @ demand.surplus(parameters, market))
    if hasattr(demand, "price_lovers"):
        found["price_lovers"] = demand.price_lovers(parameters, market)
    return found


def _area(demand: Any, parameters: Any, market: Market, before: Array, after: Array) -> Array:
    """The change in Marshallian surplus: minus the integral of quantities along the straight path between prices."""

    def spending_change(along: Array) -> Array:
        bought = demand.quantities(parameters, market.replace(prices=before + along * (after - before)))
        return market.weights @ jnp.where(market.available, bought * (after - before), 0.0).sum(axis=1)

    return -market.size * (jax.lax.map(spending_change, (_NODES + 1) / 2) @ _WEIGHTS) / 2
