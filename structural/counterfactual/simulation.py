"""One draw of a counterfactual: the baseline and the changed world, side by side."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.counterfactual.equilibrium import at_prices, for_sale, recover_costs, solve_prices
from structural.counterfactual.plan import Economy
from structural.demand.market import Market
from structural.demand.protocol import LOVERS_FOR_PRICES
from structural.numerics.compilation import Fingerprinted

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)

Arrays = dict[str, Array]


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


def calibrated(demand: Any, parameters: Any, market: Market, outside_share: Any) -> Any:
    if hasattr(demand, "calibrate"):
        parameters = demand.calibrate(parameters, market)
    return parameters if outside_share is None else demand.with_outside(parameters, market, outside_share)


def worlds(inputs: Inputs) -> tuple[Economy, Economy]:
    baseline, changed = (jax.tree.map(lambda leaf, side=side: leaf[side], inputs.economies) for side in (0, 1))
    return baseline, changed


def settle(demand: Any, parameters: Any, economy: Economy, costs: Array, start: Array) -> tuple[Array, Arrays]:
    """The equilibrium's prices, and what `review` needs to know about it."""
    hopeless = False
    if hasattr(demand, "price_lovers"):
        hopeless = demand.price_lovers(parameters, at_prices(economy.market, start)) > LOVERS_FOR_PRICES
    checks = solve_prices(demand, parameters, economy, costs, start, hopeless)._asdict()
    return checks.pop("prices"), checks


def concentration(shares: Array, economy: Economy) -> Array:
    """The Herfindahl-Hirschman index over the products, from 0 to 10,000; with stakes, the modified index."""
    inside = jnp.where(for_sale(economy.market), shares, 0.0)
    return 1e4 * (inside[:, None] * economy.interest * inside).sum() / inside.sum() ** 2


def simulate(rules: Rules, parameters: Any, inputs: Inputs) -> tuple[Arrays, Arrays, Arrays]:
    """Results by item and for the market. All but `area` have a first axis of two: before and after.

    When firms do not set prices, every entry is a weighted sum over the consumer types.
    """
    demand, (baseline, changed) = rules.demand, worlds(inputs)
    parameters = calibrated(demand, parameters, baseline.market, inputs.outside_share)
    costs = recover_costs(demand, parameters, baseline, inputs.costs) if rules.sets_prices else inputs.costs

    # A loop over the two worlds compiles the solver once.
    def step(carry: tuple[Array, Array], economy: Economy) -> tuple[tuple[Array, Array], tuple[Arrays, Arrays]]:
        like, checks = economy.market.like, {}  # type: ignore[var-annotated]
        prices, own_costs = economy.price(carry[1][:, like]), costs[like]
        if hasattr(demand, "moved_costs"):
            own_costs = demand.moved_costs(parameters, economy.market, own_costs)
        own_costs = economy.cost(own_costs)
        if rules.sets_prices:
            solved, checks = settle(demand, parameters, economy, own_costs, prices[0])
            prices = at_prices(economy.market, solved).prices
        by_item, overall = _measure(rules, parameters, economy, economy.market.replace(prices=prices), own_costs)
        return (carry[1], prices), (by_item, overall | checks)

    (before, after), (by_item, overall) = jax.lax.scan(step, (baseline.market.prices,) * 2, inputs.economies)
    if rules.surplus == "area" and hasattr(demand, "surplus_change"):
        old, new = baseline.market.replace(prices=before), changed.market.replace(prices=after)
        overall["area"] = new.size * (new.weights @ demand.surplus_change(parameters, old, new))
    elif rules.surplus == "area":
        overall["area"] = _area(demand, parameters, changed.market, before, after)
    return by_item, overall, {}


def _measure(rules: Rules, parameters: Any, economy: Economy, market: Market, costs: Array) -> tuple[Arrays, Arrays]:
    demand = rules.demand
    quantities, surplus = _quantities_and_surplus(rules, parameters, market)
    bought = jnp.where(market.available, quantities, 0.0).T
    # Taxes and costs are by item, so two passes over the consumer types give every total.
    share, spending = bought @ market.weights, (bought * market.prices.T) @ market.weights
    revenue = (spending - economy.tax.shift * share) / economy.tax.factor
    by_item = {"share": share, "profit": market.size * (revenue - costs * share)}
    overall = {"tax_revenue": market.size * (spending - revenue).sum()}
    if rules.sets_prices:
        by_item["price"] = jnp.where(for_sale(market), market.prices[0], jnp.nan)
        by_item["cost"] = costs
        overall["hhi"] = concentration(by_item["share"], economy)
    else:
        offered = jnp.broadcast_to(market.available, quantities.shape)
        by_item["reach"] = market.weights @ (1.0 * offered)
        by_item["price_total"] = market.weights @ (offered * market.prices)
        by_item["revenue"] = market.size * revenue
    if rules.surplus == "formula":
        overall["consumer_surplus"] = market.size * (market.weights @ surplus)
    if hasattr(demand, "price_lovers"):
        overall["price_lovers"] = demand.price_lovers(parameters, market)
    return by_item, overall


def _quantities_and_surplus(rules: Rules, parameters: Any, market: Market) -> tuple[Array, Array | None]:
    demand = rules.demand
    if rules.surplus != "formula":
        return demand.quantities(parameters, market), None
    if hasattr(demand, "quantities_and_surplus"):
        return demand.quantities_and_surplus(parameters, market)
    return demand.quantities(parameters, market), demand.surplus(parameters, market)


def _area(demand: Any, parameters: Any, market: Market, before: Array, after: Array) -> Array:
    """The change in Marshallian surplus: minus the integral of quantities along the straight path between prices."""

    def spending_change(along: Array) -> Array:
        bought = demand.quantities(parameters, market.replace(prices=before + along * (after - before)))
        return market.weights @ jnp.where(market.available, bought * (after - before), 0.0).sum(axis=1)

    # Nearly all the area of a very large change lies near the lower price, so the nodes follow the price's logarithm.
    growth = jnp.where(market.available & (before > 0) & (after > 0), jnp.log(after / before), 0.0).ravel()
    rate = growth[jnp.abs(growth).argmax()]
    rate = jnp.where(jnp.abs(rate) < 1e-6, 1e-6, rate)
    grown = rate * (_NODES + 1) / 2
    along, weights = jnp.expm1(grown) / jnp.expm1(rate), _WEIGHTS / 2 * rate * jnp.exp(grown) / jnp.expm1(rate)
    return -market.size * (jax.lax.map(spending_change, along) @ weights)
