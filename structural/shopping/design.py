"""What a model remembers of the data it was fitted to, and any data seen through that memory."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, suggestion
from structural.shopping import economics
from structural.shopping.columns import Columns
from structural.shopping.data import ShoppingData, require_shopping_data
from structural.shopping.keys import counted, positions
from structural.shopping.panel import Panel
from structural.storable import storable
from structural.tables.frames import match

_MAX_COLLINEARITY = 1 - 1e-9
_MAX_PRICE_RATIO = 5.0


@storable
@dataclass(frozen=True, eq=False)
class Catalogue:
    """The labels that a model's tables are indexed by."""

    users: pd.Index
    periods: pd.Index
    items: pd.Index
    categories: pd.Index
    category_starts: np.ndarray

    @classmethod
    def of(cls, panel: Panel) -> "Catalogue":
        return cls(panel.users, panel.periods, panel.items, panel.categories, panel.category_starts)

    def aligned(self, panel: Panel) -> Panel:
        """`panel` with these items in this order. It keeps its own users and periods."""
        if panel.items.equals(self.items) and np.array_equal(panel.category_starts, self.category_starts):
            return panel
        place = positions(panel.items, self.items)
        if (new := (place < 0) & panel.available.any(axis=0)).any():
            raise DataError(
                f"{new.sum():,} of {new.size:,} items ({listing(panel.items[new])}) were not in the fitted data. Drop "
                "them and their purchases, or fit again with them."
            )
        source = np.full(len(self.items), -1)
        source[place[place >= 0]] = np.flatnonzero(place >= 0)
        order = np.lexsort((place[panel.purchase_item], panel.purchase_occasion))
        panel = panel.with_purchases(order)
        return dataclasses.replace(
            panel,
            items=self.items,
            categories=self.categories,
            category_starts=self.category_starts,
            prices=np.where(source < 0, np.nan, panel.prices[:, source]),
            price_rows=np.where(source < 0, -1, panel.price_rows[:, source]),
            item_rows=np.where(source < 0, -1, panel.item_rows[source]),
            purchase_item=place[panel.purchase_item].astype(np.int32),
        )


@dataclass(frozen=True, eq=False)
class Inputs:
    """A panel as a fitted model sees it.

    Attributes:
        user_rows, period_rows: The position of each of the panel's users and periods in the fit; -1 if new.
        price_term: By `[period, item]`; zero where the item is unavailable.
        controls: By `[control, period, item]`, less the item's mean.
        demographics: By `[user, column]`, standardised.
    """

    panel: Panel
    user_rows: np.ndarray
    period_rows: np.ndarray
    price_term: np.ndarray
    controls: np.ndarray
    demographics: np.ndarray

    @cached_property
    def price_moments(self) -> np.ndarray:
        """The mean and the variance of each item's price term, over the trips on which it was available."""
        reach = self.panel.period_trips[:, None] * self.panel.available
        weights = reach / np.maximum(reach.sum(axis=0), 1)
        mean, square = ((weights * self.price_term**power).sum(axis=0) for power in (1, 2))
        return np.stack([mean, square - mean**2]).astype(np.float32)


@storable
@dataclass(frozen=True, eq=False)
class Design:
    """Prices and controls are measured from each item's mean over the fitted trips: the reference shelf.

    Attributes:
        presence: The fraction of the fitted trips on which each item was available.
        attributes: Items' own columns, by `[item, column]` and standardised.
    """

    catalogue: Catalogue
    log_price: bool
    reference_prices: np.ndarray
    presence: np.ndarray
    controls: Columns
    reference_controls: np.ndarray
    attributes: np.ndarray
    demographics: Columns

    @classmethod
    def bind(
        cls, data: ShoppingData, controls: Sequence[str], demographics: Sequence[str], log_price: bool
    ) -> "Design":
        panel = data.panel
        by_period = [name for name in controls if match(name, data.prices.columns) is not None]
        by_item = [name for name in controls if name not in by_period]
        known = [*data.prices.columns.difference(["item", "period", "price"]), *data.items.columns.drop("item")]
        for name in controls:
            if match(name, known) is None:
                raise DataError(
                    f"controls= names {name!r}, which is no column of prices or items. {suggestion(name, known)}"
                )
        if demographics and data.users is None:
            raise DataError(
                "demographics= names columns of users, but the data have none. Pass users= to ShoppingData."
            )
        columns = Columns.bind(
            data.prices.iloc[panel.price_rows[panel.available]], by_period, "controls=", drop_first=True
        )
        reach = panel.period_trips[:, None] * panel.available
        weights = reach / np.maximum(reach.sum(axis=0), 1)
        items = data.items.iloc[panel.item_rows]
        design = cls(
            Catalogue.of(panel),
            log_price,
            np.where(reach.any(axis=0), (weights * np.nan_to_num(panel.prices)).sum(axis=0), _fallback_prices(panel)),
            reach.sum(axis=0) / panel.period_trips.sum(),
            columns,
            (weights * _control_grid(columns, data, panel)).sum(axis=1),
            Columns.bind(items, by_item, "controls=").standardised(items),
            Columns.bind(data.user_table(), demographics, "demographics="),
        )
        design._refuse_redundant_controls(design.inputs(data), weights)
        return design

    def inputs(self, data: Any, prices: np.ndarray | None = None) -> Inputs:
        """`prices[period, item]` replace those of the items that are available."""
        panel = self.catalogue.aligned(require_shopping_data(data, "The model").panel)
        if (needed := self.demographics.encoding.columns) and data.users is None:
            raise DataError(
                f"The model uses the demographics {listing(needed)}. Pass users= to these ShoppingData too."
            )
        prices = np.where(panel.available, panel.prices if prices is None else prices, self.reference_prices)
        controls = _control_grid(self.controls, data, panel) - self.reference_controls[:, None]
        ratios = (panel.prices / self.reference_prices)[panel.available]
        if ratios.size and not 1 / _MAX_PRICE_RATIO < (ratio := np.median(ratios)) < _MAX_PRICE_RATIO:
            raise DataError(
                f"These prices are typically {ratio:.3g} times the fitted ones. Give them in the same units."
            )
        return Inputs(
            panel,
            positions(panel.users, self.catalogue.users),
            positions(panel.periods, self.catalogue.periods),
            economics.price_term(prices, self.reference_prices, self.log_price).astype(np.float32),
            np.where(panel.available, controls, 0).astype(np.float32),
            self.demographics.standardised(data.user_table()).astype(np.float32),
        )

    @cached_property
    def category_of_item(self) -> np.ndarray:
        starts = self.catalogue.category_starts
        return np.repeat(np.arange(len(starts) - 1), np.diff(starts))

    def _refuse_redundant_controls(self, inputs: Inputs, weights: np.ndarray) -> None:
        if not self.controls.names:
            return
        price = inputs.price_term - (weights * inputs.price_term).sum(axis=0)
        columns = np.concatenate([price[None], inputs.controls / self.controls.spread[:, None, None]]) * np.sqrt(
            weights
        )
        products = columns.reshape(len(columns), -1) @ columns.reshape(len(columns), -1).T
        for at, name in enumerate(self.controls.names, start=1):
            explained = products[at, :at] @ np.linalg.lstsq(products[:at, :at], products[at, :at], rcond=1e-12)[0]
            if products[at, at] < 1e-9 or explained > _MAX_COLLINEARITY * products[at, at]:
                raise DataError(
                    f"The control {name!r} adds nothing to the item intercepts, the price and the controls before it. "
                    "Leave it out. If it is an attribute of items, make it a column of items and not of prices."
                )


def _fallback_prices(panel: Panel) -> np.ndarray:
    """For items that no fitted trip could buy."""
    return pd.DataFrame(panel.prices).mean().fillna(1.0).to_numpy()


def _control_grid(columns: Columns, data: ShoppingData, panel: Panel) -> np.ndarray:
    """`[control, period, item]`, zero where the item is unavailable."""
    grid = np.zeros((len(columns.names), *panel.prices.shape))
    if columns.names:
        rows = data.prices.iloc[panel.price_rows[panel.available]]
        values = columns.values(rows)
        if (gaps := np.isnan(values).any(axis=1)).any():
            names = {columns.encoding.source(name) for name in np.array(columns.names)[np.isnan(values).any(axis=0)]}
            raise DataError(
                f"In prices, {listing(sorted(names))} is missing in {counted(gaps, rows, ['item', 'period'])}. Fill "
                "it in: with 0 if there was no promotion."
            )
        grid[:, panel.available] = values.T
    return grid
