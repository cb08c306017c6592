"""What a fit says about the observed markets: substitution, costs, predictions and checks."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from structural.demand import responses
from structural.demand.market import Market, item_codes
from structural.demand.markets import Markets
from structural.demand.protocol import LOVERS_FOR_PRICES
from structural.errors import DataError, warn
from structural.markets.data import MarketData
from structural.markets.demand import ShareDemand
from structural.markets.outcomes import marginal_costs
from structural.numerics.memory import require_memory
from structural.results.outcome import group_means
from structural.results.table import Table

OUTSIDE = "outside"


@dataclass(frozen=True)
class Effects:
    """Tables at the point estimate, and lazily for each draw."""

    demand: ShareDemand
    markets: Markets
    point: np.ndarray
    draws: Callable[[], np.ndarray]
    progress: bool

    def elasticities(self) -> Table:
        return self._matrix("elasticity", ("share", "price"), _elasticities)

    def diversion_ratios(self) -> Table:
        return self._matrix("diversion_ratio", ("from", "to"), _diversion_ratios)

    def own_elasticities(self, data: MarketData) -> Table:
        self._require_price()
        return self._by_row("own_elasticity", data, lambda vectors: self._run(_own_elasticities, vectors)[0])

    def costs(self, data: MarketData) -> Table:
        self._require_price()
        if data.firm is None:
            raise DataError("Costs depend on who owns what. Name the owners' column with firm= in MarketData.")

        def values(vectors: np.ndarray) -> np.ndarray:
            costs, lovers, _ = self._run(_costs, vectors)
            if (senseless := lovers > LOVERS_FOR_PRICES).any():
                warn(
                    f"In {senseless.any(axis=1).sum():,} of {len(vectors):,} draws, over {LOVERS_FOR_PRICES:.0%} of "
                    "some market's consumers like higher prices. Its prices cannot be optimal, so its costs are NaN "
                    "there. Make the price coefficient '-lognormal'."
                )
            costs = np.where(senseless[:, self.markets.market_of_row], np.nan, costs)
            if len(vectors) == 1 and (odd := (costs[0] < 0) | (costs[0] > self.markets.rows.prices[0])).any():
                warn(
                    f"Marginal costs are negative or above the price in {data.locate(odd)}: demand is too inelastic "
                    "there."
                )
            return costs

        return self._by_row("cost", data, values)

    def shares(self, data: MarketData, rows: Market, places: np.ndarray) -> Table:
        """Of the `places` among `rows`, which are the markets' own after some changes. `data` labels them."""
        changed = dataclasses.replace(self, markets=dataclasses.replace(self.markets, rows=rows))
        return self._by_row("share", data, lambda vectors: changed._run(predicted_shares, vectors)[0][:, places])

    def _run(self, function: Callable[..., Any], vectors: np.ndarray) -> tuple[Any, Any, Any]:
        return self.markets.map(function, self.demand, vectors, self.markets.stack, progress=self.progress)

    def _require_price(self) -> None:
        if not self.demand.has_prices:
            raise DataError("The model has no price. Name it with price= in MarketData, and use it in the formula.")

    def _by_row(self, quantity: str, data: MarketData, values: Callable[[np.ndarray], np.ndarray]) -> Table:
        frame, back = data.by_row({quantity: values(self.point)[0]}), np.argsort(data.order)
        return Table.of(quantity, frame, lambda: values(self.draws())[:, back, None])

    def _matrix(self, quantity: str, axes: tuple[str, str], function: Callable[..., Any]) -> Table:
        """Each cell is a mean over the markets that offer both of its items."""
        self._require_price()
        (codes, items), (first, second) = item_codes(self.markets.rows.items, self.markets.items), self.markets.pairs
        cells, groups = np.unique(codes[first] * len(items) + codes[second], return_inverse=True)

        def values(vectors: np.ndarray) -> np.ndarray:
            what = f"A table of {len(items):,} x {len(items):,} items for {len(vectors):,} draws"
            require_memory(
                3.0 * len(vectors) * len(items) ** 2, what, "Ask for one market with at=, or for fewer draws."
            )
            by_row, _, by_pair = self._run(function, vectors)
            table = np.full((len(vectors), len(items) ** 2), np.nan)
            table[:, cells] = group_means(by_pair, groups)
            table = table.reshape(-1, len(items), len(items))
            return np.dstack([table, group_means(by_row, codes)]) if len(by_row) else table

        point, labels = values(self.point)[0], pd.Index(items)
        columns = labels if point.shape[1] == len(items) else pd.Index([*labels, OUTSIDE])
        return Table.of(
            quantity, pd.DataFrame(point, labels.rename(axes[0]), columns.rename(axes[1])), lambda: values(self.draws())
        )


def _elasticities(demand: ShareDemand, vector: Any, market: Market) -> tuple[Any, Any, Any]:
    return (), (), responses.elasticities(*responses.price_jacobian(demand, vector, market, relative=True))


def _own_elasticities(demand: ShareDemand, vector: Any, market: Market) -> tuple[Any, Any, Any]:
    return jnp.diagonal(_elasticities(demand, vector, market)[2]), (), ()


def _diversion_ratios(demand: ShareDemand, vector: Any, market: Market) -> tuple[Any, Any, Any]:
    ratios = responses.diversion_ratios(responses.price_jacobian(demand, vector, market)[1], jnp)
    return 1 - jnp.nansum(ratios, axis=1), (), ratios


def _costs(demand: ShareDemand, vector: Any, market: Market) -> tuple[Any, Any, Any]:
    found = demand.calibrate(vector, market)
    return marginal_costs(demand, found, market), demand.price_lovers(found, market), ()


def predicted_shares(demand: ShareDemand, vector: Any, market: Market) -> tuple[Any, Any, Any]:
    return demand.consumers(vector, market).shares, (), ()
