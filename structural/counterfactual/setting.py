"""From a fit and the user's options to a market, a demand and an outside good."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.counterfactual.plan import number
from structural.counterfactual.simulation import calibrated
from structural.counterfactual.supply import item_values
from structural.demand.market import Market, item_codes
from structural.demand.markets import Markets
from structural.demand.protocol import Demand, DemandFit
from structural.errors import DataError, show
from structural.numerics.compilation import fingerprinted
from structural.numerics.precision import to_device


@dataclass(frozen=True)
class Setting:
    """`observed` is the market as the data have it, and `market` the one to be changed.

    With `markets`, both hold the items of all of them, end to end.
    """

    fit: Any
    own_demand: Demand | None
    at: Any
    observed: Market
    market: Market
    outside_share: float | None
    assumptions: tuple[str, ...]
    markets: Markets | None = None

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
        where = None if isinstance(at, Mapping | pd.Series) else at
        markets = fit.markets(where) if hasattr(fit, "markets") and not isinstance(at, Market) else None
        market = at if isinstance(at, Market) else fit.market(where) if markets is None else markets.rows
        if size is not None:
            if not number(size, "size=") > 0:
                raise DataError(f"size= is the number of consumers, so it must be positive, not {size!r}.")
            market = market.replace(size=np.float64(size))
            markets = markets and dataclasses.replace(markets, sizes=np.full(len(markets.labels), market.size))
        sizes = market.size if markets is None else markets.sizes
        assumptions = [
            "Money is per consumer." if np.all(sizes == 1) else f"Money is for {np.max(sizes):,.0f} consumers."
        ]
        if np.ptp(sizes):
            assumptions = ["Money is for all the consumers of a market."]
        lacks_outside = market.outside is None and hasattr(demand or fit.demand_for(market), "with_outside")
        assumptions += _outside_assumptions(market, outside_share, lacks_outside, one_price)
        return cls(fit, demand, at, market, market, outside_share or None, tuple(assumptions), markets)

    def priced(self, *, one_price: bool) -> "Setting":
        """With the baseline's prices settled. This may evaluate demand, so it comes after the checks of the input."""
        market = self.observed
        assumptions = ["Consumers face the prices and features that were observed for each of them."]
        if self.markets is not None:
            assumptions = [
                f"Each of {len(self.markets.labels):,} markets is solved on its own, with its unobserved qualities "
                "recovered from its shares for each draw and then held fixed. Figures are means over the markets."
            ]
        elif one_price:
            given = isinstance(self.at, Market)
            market, notes = (market.at_means(()), []) if given else self.fit.one_price_market(market)
            assumptions = ["One market, in which every item has its mean price.", *notes]
        if isinstance(self.at, Mapping | pd.Series):
            prices = item_values(market, self.at, "at=")
            market = market.replace(prices=np.where(np.isnan(prices), market.prices, prices))
            assumptions.append(f"Baseline prices are set to {', '.join(f'{k} {v:g}' for k, v in self.at.items())}.")
        return dataclasses.replace(self, market=market, assumptions=(*assumptions, *self.assumptions))

    @property
    def recorded_firms(self) -> np.ndarray | None:
        return None if self.markets is None else self.markets.firms

    def item_codes(self, items: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        return item_codes(items, () if self.markets is None else self.markets.items)

    def market_of(self, market: Market) -> np.ndarray:
        """For each of its items, the position of the market that it is in."""
        return 0 * market.like if self.markets is None else self.markets.market_of_row[market.like]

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
            parameters = calibrated(demand, parameters, market, self.outside_share and 0.5)
            quantities = demand.quantities(parameters, market)
            if np.shape(quantities) != market.prices.shape:
                raise DataError(
                    f"quantities() must return [type, item] = {market.prices.shape}, not {np.shape(quantities)}."
                )
            extras = [getattr(demand, name) for name in ("surplus", "price_lovers") if hasattr(demand, name)]
            if hasattr(demand, "consumers"):
                extras.append(lambda *both: demand.consumers(*both).price_responses(np.eye(len(market.items))))
            if hasattr(demand, "price_jacobian"):
                extras.append(lambda *both: demand.price_jacobian(*both, market.prices))
            return [quantities, *(method(parameters, market) for method in extras)]

        market = market if self.markets is None else self.markets.one(0)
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
