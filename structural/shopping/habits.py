"""The yardstick with no model: each user buys what they bought before."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from structural.distributed.calls import collective
from structural.shopping.data import ShoppingData, require_shopping_data
from structural.shopping.design import Catalogue
from structural.shopping.forecasts import Forecast, Forecaster, bernoulli
from structural.shopping.keys import positions
from structural.shopping.panel import tally
from structural.storable import storable

_STRENGTHS = 2.0 ** np.arange(-2, 9, 0.5)


@storable
@dataclass(frozen=True, eq=False)
class HabitFit(Forecaster):
    """A fitted `PastShares`. Everyone's shares count as `item_strength` purchases and `trip_strength` trips."""

    data: ShoppingData
    item_strength: float
    trip_strength: float

    def forecast(self, data: ShoppingData, prices: np.ndarray | None = None, seed: int = 0) -> Forecast:
        past = self.data.panel
        panel = Catalogue.of(past).aligned(require_shopping_data(data, "The model").panel)
        rows, (shares, rates) = positions(panel.users, past.users), _pooled(self.data)
        cells = (past.purchase_item, past.purchase_user)
        history = sparse.csr_array((np.ones(len(cells[0])), cells), (len(past.items), len(past.users) + 1))

        def probabilities(category: int, occasions: np.ndarray, draws: int) -> np.ndarray:
            items, users = panel.items_of(category), rows[panel.occasion_user[occasions]]
            counts = history[items].toarray()[:, users]
            weights = (counts + self.item_strength * shares[items, None]) * panel.available[
                panel.occasion_period[occasions], items
            ].T
            buy = (counts.sum(axis=0) + self.trip_strength * rates[category]) / (
                np.append(past.user_trips, 0)[users] + self.trip_strength
            )
            return weights * buy / np.maximum(weights.sum(axis=0), 1e-300)

        return Forecast(panel, probabilities)


@storable
@dataclass(frozen=True)
class PastShares:
    """Each user's own past shares, pulled towards everyone's by as much as best predicts a left-out purchase."""

    @collective()
    def fit(self, data: ShoppingData, **_: Any) -> HabitFit:
        panel, (shares, rates) = require_shopping_data(data, "fit()").panel, _pooled(data)
        bought = tally(panel.purchase_user, panel.purchase_category, (len(panel.users), len(rates)))
        keys = panel.purchase_user.astype(np.int64) * len(shares) + panel.purchase_item
        _, first, same = np.unique(keys, return_index=True, return_counts=True)
        others, prior = (
            bought[panel.purchase_user[first], panel.purchase_category[first]] - 1,
            shares[panel.purchase_item[first]],
        )
        trips = panel.user_trips[:, None]

        def item_fit(strength: float) -> float:
            return float(same @ np.log((same - 1 + strength * prior) / (others + strength)))

        def trip_fit(strength: float) -> float:
            after, before = ((bought - left_out + strength * rates) / (trips - 1 + strength) for left_out in (1, 0))
            return float((bernoulli(bought, bought, after) + bernoulli(0 * bought, trips - bought, before)).sum())

        return HabitFit(
            data.training_only(), float(max(_STRENGTHS, key=item_fit)), float(max(_STRENGTHS, key=trip_fit))
        )


def _pooled(data: ShoppingData) -> tuple[np.ndarray, np.ndarray]:
    """Each item's share of its category, and each category's purchases per trip."""
    panel = data.panel
    sales = panel.sales.sum(axis=0) + 0.5
    totals = panel.by_category(sales)
    return sales / totals[panel.category_of_item], totals / (panel.user_trips.sum() + np.diff(panel.category_starts))
