"""What the parameters imply for the data: mean utilities, marginal costs and the means that surveys report."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.demand.market import Market
from structural.demand.markets import Markets
from structural.demand.responses import bertrand_markups
from structural.markets.demand import FIRM, LOG_ODDS, LOG_WITHIN, NEST, Calibrated, ShareDemand, as_observed
from structural.markets.inversion import logit_utility
from structural.markets.micro import micro_products, micro_totals
from structural.markets.specification import Specification

# Below this fraction of the price, the log of a cost is continued as a straight line, so that it exists everywhere.
LOWEST_COST = 0.02


class Implied(NamedTuple):
    """The first axis holds the value, then its slope in each searched parameter.

    Attributes:
        rows: `[1 + parameter, equation, row]`: the mean utility and, with a cost side, the (log) marginal cost.
        micro: `[1 + parameter, moment]`.
    """

    rows: np.ndarray
    micro: np.ndarray


@dataclass(frozen=True)
class Outcomes:
    """One market's, in JAX. `micro` counts the micro moments."""

    specification: Specification
    micro: int = 0

    def at(self, searched: Array, market: Market) -> tuple[Array, Array]:
        """`[equation, item]` and the `micro_totals`, differentiable once in the searched parameters."""
        demand, found, market = self._calibrated(searched, market)
        rows, consumers = [found.mean_utility], demand.consumers(found, market)
        if self.specification.costs is not None:
            costs, lowest = marginal_costs(demand, found, market), LOWEST_COST * market.prices[0]
            if self.specification.log_costs:
                costs = jnp.log(jnp.maximum(costs, lowest)) + jnp.minimum(costs / lowest - 1, 0.0)
            rows.append(costs)
        return jnp.stack(rows), micro_totals(consumers, market, self.micro) if self.micro else jnp.zeros((2, 0))

    def with_slopes(self, searched: Array, market: Market) -> tuple[Array, Array, tuple[()]]:
        values, slopes = jax.vmap(
            lambda direction: jax.jvp(lambda at: self.at(at, market), (searched,), (direction,)), out_axes=(None, 0)
        )(jnp.eye(searched.size))
        rows, micro = jax.tree.map(lambda value, slope: jnp.concatenate([value[None], slope]), values, slopes)
        return rows, micro, ()

    def products(self, searched: Array, market: Market) -> tuple[tuple[()], Array, tuple[()]]:
        demand, found, market = self._calibrated(searched, market)
        return (), micro_products(demand.consumers(found, market), market, self.micro), ()

    def _calibrated(self, searched: Array, market: Market) -> tuple[ShareDemand, Calibrated, Market]:
        layout, demand = self.specification, ShareDemand(self.specification)
        market = as_observed(market, layout.price)
        vector = np.eye(layout.size, dtype=searched.dtype)[:, layout.searched] @ searched
        return demand, demand.calibrate(vector, market, differentiable=True), market


def marginal_costs(demand: ShareDemand, found: Calibrated, market: Market) -> Array:
    """Those at which the observed prices are a Bertrand equilibrium among the data's firms."""
    consumers, owner = demand.consumers(found, market), market.features[FIRM][0]
    jacobian, sold = consumers.share_jacobian(consumers.slopes()), market.available[0]
    return market.prices[0] - bertrand_markups(
        consumers.shares, jacobian, interest=owner[:, None] == owner, unknown=sold
    )


class Inverter:
    """The `Implied` values of all the markets, as a function of the searched parameters."""

    def __init__(self, outcomes: Outcomes, markets: Markets) -> None:
        layout = outcomes.specification
        self._outcomes, self._markets, self._program = outcomes, markets, None
        self._last: tuple[np.ndarray, Implied] | None = None
        # Without tastes, costs or surveys there is a closed form, and compiling would be most of the work.
        if layout.tastes or layout.costs is not None or outcomes.micro:
            self._program = markets.prepared(Outcomes.with_slopes, outcomes, np.zeros(layout.searched.size))

    def __call__(self, searched: np.ndarray) -> Implied:
        if self._last is None or not np.array_equal(self._last[0], searched):
            self._last = (
                searched.copy(),
                self._closed_form(searched) if self._program is None else self._solved(searched),
            )
        return self._last[1]

    def _solved(self, searched: np.ndarray) -> Implied:
        rows, by_market, _ = self._program(np.asarray(searched, float))  # type: ignore[misc]
        totals, buyers = by_market.sum(axis=-1).swapaxes(0, 1)
        mean = totals[0] / buyers[0]
        return Implied(rows, np.vstack([mean, (totals[1:] - mean * buyers[1:]) / buyers[0]]))

    def _closed_form(self, log_lambdas: np.ndarray) -> Implied:
        features: dict[str, Any] = self._markets.rows.features
        members = nest_members(self._outcomes.specification, features[NEST][0])
        own = np.exp(log_lambdas @ members)
        utility = logit_utility(features[LOG_ODDS][0], features[LOG_WITHIN][0], own)
        rows = np.vstack([utility, members * own * features[LOG_WITHIN][0]])
        return Implied(rows[:, None], np.zeros((len(rows), 0)))


def nest_members(specification: Specification, nest_of_row: np.ndarray) -> np.ndarray:
    """`[lambda, row]`: whether each row's nest uses each parameter."""
    return np.arange(specification.places["lambdas"].size)[:, None] == nest_of_row * (not specification.shared)
