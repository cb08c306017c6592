"""Who owns what, and what is known about costs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.counterfactual.deals import PartialOwnership
from structural.counterfactual.plan import Plan, number, product_places
from structural.demand.market import Market
from structural.errors import DataError, listing, show
from structural.tables.frames import spelling


@dataclass(frozen=True)
class Bertrand:
    """Firms set prices at the same time, each to maximise the profit of all its items.

    Costs that are not given are recovered, draw by draw, as those that make the baseline prices optimal. If some are
    given, the baseline is the equilibrium under them, which need not be the observed prices.

    Args:
        firms: Each product's owner. `MarketData` with `firm=` has them already, and these then override some.
        costs: Marginal costs by item.
        margins: `(price - cost) / price` by item at the baseline prices, for items without a cost.
        stakes: The `PartialOwnership`s that exist at the baseline.
    """

    firms: Mapping[Any, Any] | None = None
    _: KW_ONLY
    costs: Mapping[Any, float] | None = None
    margins: Mapping[Any, float] | None = None
    stakes: Sequence[PartialOwnership] = ()

    def plan(self, market: Market, recorded: np.ndarray | None = None) -> Plan:
        """The baseline, with its owners and stakes. `recorded` are the items' owners in the data."""
        plan = Plan.of(market, *self.ownership(market, recorded))
        if not isinstance(self.stakes, Sequence) or not all(isinstance(s, PartialOwnership) for s in self.stakes):
            raise DataError("stakes= is a list, as in [PartialOwnership('A', 'B', 0.3)].")
        for stake in self.stakes:
            stake.apply(plan)
        plan.baseline_stakes = plan.stakes
        return plan

    def ownership(self, market: Market, recorded: np.ndarray | None = None) -> tuple[list[Any], np.ndarray]:
        """The firms, and each item's position among them."""
        given = {} if self.firms is None and recorded is not None else self.firms
        if given is None or not hasattr(given, "items"):
            raise DataError(
                "Prices and costs depend on who owns what. Pass Bertrand(firms={item: firm, ...}), or name the "
                "owners' column with firm= in MarketData."
            )
        owner, labels = (np.full(len(market.items), -1), []) if recorded is None else pd.factorize(recorded, sort=True)
        firms = list(labels)
        known = {spelling(firm): index for index, firm in enumerate(firms)}
        for item, firm in given.items():
            if firm is not None and firm == firm and (market.outside is None or item != market.outside):
                if known.setdefault(spelling(firm), len(firms)) == len(firms):
                    firms.append(firm)
                owner[product_places(market, item, "firms=")] = known[spelling(firm)]
        if (orphans := (owner < 0) & market.inside & market.available.any(axis=0)).any():
            items = pd.unique(np.fromiter(market.items, object)[orphans])
            raise DataError(f"firms= gives no owner for {listing(items)}. Add them.")
        return firms, owner

    def known_costs(self, market: Market) -> np.ndarray:
        """By item, with NaN where the cost is to be recovered."""
        costs, margins = item_values(market, self.costs, "costs="), item_values(market, self.margins, "margins=")
        items = np.array(market.items, object)
        if (both := np.isfinite(costs + margins)).any():
            raise DataError(f"{listing(pd.unique(items[both]))} has both a cost and a margin. Give one.")
        if (impossible := margins > 1).any():
            raise DataError(
                f"margins= are fractions of price, so 0.3 is 30%; that of {listing(pd.unique(items[impossible]))} is "
                "not."
            )
        return np.where(np.isnan(margins), costs, market.prices[0] * (1 - margins))


def item_values(market: Market, values: Mapping[Any, float] | None, asker: str) -> np.ndarray:
    """A number for each named product, and NaN for the other items."""
    if values is not None and not hasattr(values, "items"):
        raise DataError(f"{asker} maps items to numbers, as in {{{show(market.items[0])}: 0.5}}.")
    found = np.full(len(market.items), np.nan)
    for item, value in () if values is None else values.items():
        found[product_places(market, item, asker)] = number(value, f"{asker} for {show(item)}")
    return found
