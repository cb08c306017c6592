"""From a fit and the user's options to a market, a demand and an outside good."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.counterfactual.plan import number
from structural.counterfactual.supply import item_values
from structural.demand.market import Market
from structural.demand.protocol import Demand, DemandFit
from structural.errors import DataError, show
from structural.numerics.compilation import fingerprinted
from structural.numerics.precision import to_device


@dataclass(frozen=True)
class Setting:
    """`observed` is the market as the data have it, and `market` the one to be changed."""

    fit: Any
    own_demand: Demand | None
    at: Any
    observed: Market
    market: Market
    outside_share: float | None
    assumptions: tuple[str, ...]

    @classmethod
    def of(
        cls,
        fit: Any,
        demand: Demand | None,
        at: Any,
        outside_share: float | None,
        size: float | None,
        *,
        one_price: bool,
    ) -> "Setting":
        if not hasattr(fit, "parameter_draws"):
            raise DataError(f"Expected a fit, not {type(fit).__name__}. Pass the result of model.fit(data).")
        if demand is not None and not isinstance(demand, Demand):
            raise DataError("demand= needs an object with a method quantities(parameters, market).")
        if not isinstance(fit, DemandFit) and (demand is None or not isinstance(at, Market)):
            raise DataError("This fit has no demand or market of its own. Pass demand= and at=Market(...).")
        market = at if isinstance(at, Market) else fit.market(None if isinstance(at, Mapping | pd.Series) else at)
        assumptions = []
        if size is not None:
            if not number(size, "size=") > 0:
                raise DataError(f"size= is the number of consumers, so it must be positive, not {size!r}.")
            market = market.replace(size=np.float64(size))
        assumptions.append(
            "Money is per consumer." if market.size == 1 else f"Money is for {market.size:,.0f} consumers."
        )
        lacks_outside = market.outside is None and hasattr(demand or fit.demand_for(market), "with_outside")
        assumptions += _outside_assumptions(market, outside_share, lacks_outside, one_price)
        return cls(fit, demand, at, market, market, outside_share or None, tuple(assumptions))

    def priced(self, *, one_price: bool) -> "Setting":
        """With the baseline's prices settled. This may evaluate demand, so it comes after the checks of the input."""
        market = self.observed
        assumptions = ["Consumers face the prices and features that were observed for each of them."]
        if one_price:
            given = isinstance(self.at, Market)
            market, notes = (market.at_means(()), []) if given else self.fit.one_price_market(market)
            assumptions = ["One market, in which every item has its mean price.", *notes]
        if isinstance(self.at, Mapping | pd.Series):
            prices = item_values(market, self.at, "at=")
            market = market.replace(prices=np.where(np.isnan(prices), market.prices, prices))
            assumptions.append(f"Baseline prices are set to {', '.join(f'{k} {v:g}' for k, v in self.at.items())}.")
        return dataclasses.replace(self, market=market, assumptions=(*assumptions, *self.assumptions))

    @property
    def is_captive(self) -> bool:
        """Whether everyone must buy one of the products."""
        demand = self.own_demand or self.fit.demand_for(self.market)
        return self.market.outside is None and self.outside_share is None and hasattr(demand, "with_outside")

    def demand_key(self, market: Market, parameters: Any, evaluations: int) -> Any:
        """The demand, in a form that can key the compilation cache."""
        if (demand := self.own_demand) is None:
            return self.fit.demand_for(market, evaluations)

        def everything(parameters: Any, market: Market) -> list[Any]:
            if self.outside_share is not None:
                parameters = demand.with_outside(parameters, market, 0.5)  # type: ignore[attr-defined]
            quantities = demand.quantities(parameters, market)
            if np.shape(quantities) != market.prices.shape:
                raise DataError(
                    f"quantities() must return [type, item] = {market.prices.shape}, not {np.shape(quantities)}."
                )
            extras = [getattr(demand, name) for name in ("surplus", "price_lovers") if hasattr(demand, name)]
            if hasattr(demand, "price_jacobian"):
                extras.append(lambda *both: demand.price_jacobian(*both, market.prices))
            return [quantities, *(method(parameters, market) for method in extras)]

        return fingerprinted(demand, everything, *to_device((jax.tree.map(lambda leaf: leaf[0], parameters), market)))


def _outside_assumptions(market: Market, share: float | None, lacks_outside: bool, sets_prices: bool) -> list[str]:
    if share is None:
        if lacks_outside and sets_prices:
            raise DataError(
                "Setting prices needs an outside good, because the answer turns on how many consumers would stop "
                "buying. If the data record no-purchase, name it with outside= in ChoiceData. Otherwise assume a "
                "share with outside_share=, and try several; an explicit 0 means that everyone must buy."
            )
        if market.outside is not None:
            return [f"Consumers who buy nothing choose {show(market.outside)}, as observed."]
        return ["There is no outside good: everyone buys one of the items."] * lacks_outside
    if not 0 <= number(share, "outside_share=") < 1:
        raise DataError(f"outside_share= is a fraction from 0 up to but not including 1, not {share!r}.")
    if not lacks_outside:
        raise DataError("outside_share= cannot be used, because this demand already has an outside good.")
    if share == 0:
        return ["There is no outside good: everyone buys one of the items, whatever the prices."]
    return [f"{100 * share:g}% of consumers buy nothing at the baseline. This is assumed, not estimated, and matters."]
