"""Who owns what, and what is known about costs."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from structural.counterfactual.plan import number, product_position
from structural.demand.market import Market
from structural.errors import DataError, listing, show
from structural.tables.frames import spelling


@dataclass(frozen=True)
class Bertrand:
    """Firms set prices at the same time, each to maximise the profit of all its items.

    Costs that are not given are recovered, draw by draw, as those that make the baseline prices optimal. If some are
    given, the baseline is the equilibrium under them, which need not be the observed prices.

    Args:
        firms: Each product's owner.
        costs: Marginal costs by item.
        margins: `(price - cost) / price` by item at the baseline prices, for items without a cost.
    """

    firms: Mapping[Any, Any] | None = None
    _: KW_ONLY
    costs: Mapping[Any, float] | None = None
    margins: Mapping[Any, float] | None = None

    def ownership(self, market: Market) -> tuple[list[Any], np.ndarray]:
        """The firms, and each item's position among them."""
        if self.firms is None or not hasattr(self.firms, "items"):
            raise DataError("Prices and costs depend on who owns what. Pass Bertrand(firms={item: firm, ...}).")
        firms: dict[str, Any] = {}
        owner = np.full(len(market.items), -1)
        for item, firm in self.firms.items():
            if firm is not None and firm == firm and (market.outside is None or item != market.outside):
                firms.setdefault(spelling(firm), firm)
                owner[product_position(market, item, "firms=")] = list(firms).index(spelling(firm))
        if (orphans := (owner < 0) & market.inside & market.available.any(axis=0)).any():
            raise DataError(f"firms= gives no owner for {listing(np.array(market.items, object)[orphans])}. Add them.")
        return list(firms.values()), owner

    def known_costs(self, market: Market) -> np.ndarray:
        """By item, with NaN where the cost is to be recovered."""
        costs, margins = item_values(market, self.costs, "costs="), item_values(market, self.margins, "margins=")
        items = np.array(market.items, object)
        if (both := np.isfinite(costs + margins)).any():
            raise DataError(f"{listing(items[both])} has both a cost and a margin. Give one.")
        if (impossible := margins > 1).any():
            raise DataError(
                f"margins= are fractions of price, so 0.3 is 30%; that of {listing(items[impossible])} is not."
            )
        return np.where(np.isnan(margins), costs, market.prices[0] * (1 - margins))


def item_values(market: Market, values: Mapping[Any, float] | None, asker: str) -> np.ndarray:
    """A number for each named product, and NaN for the other items."""
    if values is not None and not hasattr(values, "items"):
        raise DataError(f"{asker} maps items to numbers, as in {{{show(market.items[0])}: 0.5}}.")
    found = np.full(len(market.items), np.nan)
    for item, value in () if values is None else values.items():
        found[product_position(market, item, asker)] = number(value, f"{asker} for {show(item)}")
    return found
