"""The one interface between a model of demand and the counterfactuals."""

from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array, Float

from structural.demand.market import Market

# Profit is unbounded with any consumers who like higher prices, but only at absurd prices unless they are numerous.
LOVERS_FOR_PRICES = 0.01


@runtime_checkable
class Demand(Protocol):
    """Demand for one draw of the parameters, written in JAX and twice differentiable in `market.prices`.

    Only `quantities` is required. These optional methods are used when present:

    - `surplus(parameters, market)`: money surplus per consumer, by type. Without it, the change in surplus is the
      area beside the demand curve, which is known when only prices change.
    - `surplus_change(parameters, before, after)`: that area by type, from one market to another, for a demand that
      also knows it when items come, go or change.
    - `price_jacobian(parameters, market, step)`: the slope of share `j` (row) as each type's price `k` moves by
      `step[type, k]`, where a closed form is faster than automatic differentiation.
    - `consumers(parameters, market)`: for a mixture of logits or nested logits, its `Consumers`. Every derivative
      that an equilibrium needs then has a closed form, which is many times faster.
    - `calibrate(parameters, market)`: the parameters completed for one market, as by inverting its observed shares.
    - `moved_costs(parameters, market, costs)`: the baseline's marginal costs at `market`'s features.
    - `price_lovers(parameters, market)`: the fraction of consumers who like higher prices.
    - `types_per_block(items)`: how many types to evaluate at once, if no parameter belongs to a type.
    - `with_outside(parameters, market, share)`: parameters under which that share of `market` buys nothing. A
      demand with this method has no outside good of its own, unless `market.outside` names one.
    """

    def quantities(self, parameters: Any, market: Market) -> Float[Array, "type item"]:
        """What one consumer of each type is expected to buy of each item; zero where it is unavailable."""


@runtime_checkable
class DemandFit(Protocol):
    """A fit that brings its own demand and market, as the built-in models' fits do.

    One with a method `markets(at)` that returns `Markets` is solved market by market.
    """

    def parameter_draws(self, draws: int, seed: int = 0) -> Any:
        """Draws along a leading axis; the point estimate alone if `draws` is zero."""

    def market(self, data: Any = None) -> Market:
        """The market that `data` describe, or else the fitted data."""

    def one_price_market(self, market: Market) -> tuple[Market, list[str]]:
        """`market` with one price for each item, and what that simplification does to the fitted shares."""

    def demand_for(self, market: Market, evaluations: int = 1) -> Demand:
        """A hashable demand. One that integrates numerically uses fewer nodes if it is to be evaluated often."""
