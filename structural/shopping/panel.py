"""The shopping tables as checked arrays, in an order that does not depend on the order of their rows."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from structural.errors import DataError, listing
from structural.numerics.memory import require_memory
from structural.shopping.keys import coded, counted, positions, refuse_repeats
from structural.tables.values import as_numbers, row_locator


@dataclass(frozen=True, eq=False)
class Panel:
    """An occasion is a user in a period: all their trips then face the same prices.

    Items are sorted by category, occasions by user and period, and purchases by occasion and item.

    Attributes:
        category_starts: Category `c` holds the items from `category_starts[c]` up to `category_starts[c + 1]`.
        prices: By `[period, item]`; NaN where the item is unavailable.
        price_rows: The row of the prices table behind each price, or -1.
        item_rows, user_rows: The row of the items or users table; -1 for a user without one.
        trip_occasion: For each row of the trips table.
        purchase_trip: The row of the trips table.
    """

    users: pd.Index
    periods: pd.Index
    items: pd.Index
    categories: pd.Index
    category_starts: np.ndarray
    prices: np.ndarray
    price_rows: np.ndarray
    item_rows: np.ndarray
    user_rows: np.ndarray
    occasion_user: np.ndarray
    occasion_period: np.ndarray
    occasion_trips: np.ndarray
    trip_occasion: np.ndarray
    purchase_trip: np.ndarray
    purchase_occasion: np.ndarray
    purchase_item: np.ndarray

    @cached_property
    def category_of_item(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.categories), dtype=np.int32), np.diff(self.category_starts))

    @cached_property
    def purchase_user(self) -> np.ndarray:
        return self.occasion_user[self.purchase_occasion]

    @cached_property
    def purchase_period(self) -> np.ndarray:
        return self.occasion_period[self.purchase_occasion]

    @cached_property
    def purchase_category(self) -> np.ndarray:
        return self.category_of_item[self.purchase_item]

    @cached_property
    def available(self) -> np.ndarray:
        return np.isfinite(self.prices)

    @cached_property
    def period_trips(self) -> np.ndarray:
        return np.bincount(self.occasion_period, self.occasion_trips, len(self.periods))

    @cached_property
    def user_trips(self) -> np.ndarray:
        return np.bincount(self.occasion_user, self.occasion_trips, len(self.users))

    @cached_property
    def sales(self) -> np.ndarray:
        """Purchases by `[period, item]`."""
        return tally(self.purchase_period, self.purchase_item, self.prices.shape)

    @cached_property
    def offered(self) -> np.ndarray:
        """Whether each `[period, category]` has an item on offer."""
        return self.by_category(self.available) > 0

    def trips_offered(self, occasions: np.ndarray | slice = slice(None)) -> np.ndarray:
        """By `[user, category]`, the trips of these occasions on which the category was on offer."""
        cells, shape = (
            (self.occasion_user[occasions], self.occasion_period[occasions]),
            (len(self.users), len(self.periods)),
        )
        return sparse.csr_array(
            (self.occasion_trips[occasions].astype(np.float32), cells), shape
        ) @ self.offered.astype(np.float32)

    def period_of_trip(self, users: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """Of the trip that lies the fraction `turns` of the way through each user's."""
        periods, starts = self._trips_in_order
        return periods[starts[users] + (turns * self.user_trips[users]).astype(int)]

    @cached_property
    def _trips_in_order(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum(self.user_trips) - self.user_trips
        return np.repeat(self.occasion_period, self.occasion_trips), starts.astype(int)

    @cached_property
    def purchases_by_category(self) -> list[np.ndarray]:
        counts = np.bincount(self.purchase_category, minlength=len(self.categories))
        return np.split(np.argsort(self.purchase_category, kind="stable").astype(np.int32), np.cumsum(counts)[:-1])

    def items_of(self, category: int) -> slice:
        return slice(int(self.category_starts[category]), int(self.category_starts[category + 1]))

    def by_category(self, values: np.ndarray) -> np.ndarray:
        """Sums over each category's items, which run along the last axis."""
        return np.add.reduceat(values, self.category_starts[:-1], axis=-1, dtype=np.result_type(values, np.int32))

    def with_purchases(self, kept: np.ndarray) -> "Panel":
        fields = ("purchase_trip", "purchase_occasion", "purchase_item")
        return dataclasses.replace(self, **{name: getattr(self, name)[kept] for name in fields})


def tally(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...], weights: np.ndarray | None = None
) -> np.ndarray:
    return np.bincount(rows.astype(np.int64) * shape[1] + columns, weights, shape[0] * shape[1]).reshape(shape)


def code_tables(
    trips: pd.DataFrame, purchases: pd.DataFrame, prices: pd.DataFrame, items: pd.DataFrame, users: pd.DataFrame | None
) -> Panel:
    labels, categories, starts, item_rows = _catalogue(items)
    periods, grid, price_rows = _price_grid(prices, labels)
    trip_codes, trip_labels = coded(trips, "trip", "trips")
    refuse_repeats(trip_codes, trips, ["trip"], "trips", "Give each trip one row and its own label.")
    user_codes, user_labels = coded(trips, "user", "trips")
    period_codes = _lookup(trips, "period", "trips", periods)
    if (unpriced := period_codes < 0).any():
        raise DataError(
            f"In trips, {counted(unpriced, trips, ['period'])} fall in periods in which no item has a price. Add "
            "those periods to prices, or drop the trips."
        )
    keys, trip_occasion, occasion_trips = np.unique(
        user_codes.astype(np.int64) * len(periods) + period_codes, return_inverse=True, return_counts=True
    )
    occasion_user, occasion_period = (part.astype(np.int32) for part in np.divmod(keys, len(periods)))
    trip_rows = np.argsort(trip_codes).astype(np.int32)
    trip, item = _purchase_keys(purchases, trip_labels, labels)
    trip, trip_occasion = trip_rows[trip], trip_occasion.astype(np.int32)
    if (unpriced := np.isnan(grid[period_codes[trip], item])).any():
        raise DataError(
            f"In purchases, {counted(unpriced, purchases, ['trip', 'item'])} are of an item with no price in that "
            "trip's period, which means that it was unavailable. Add the prices, or drop these purchases."
        )
    order = np.argsort(trip_occasion[trip].astype(np.int64) * len(labels) + item, kind="stable")
    return Panel(
        *(user_labels, periods, labels, categories, starts, grid, price_rows, item_rows),
        *(_user_rows(users, user_labels), occasion_user, occasion_period, occasion_trips, trip_occasion),
        *(trip[order], trip_occasion[trip[order]], item[order]),
    )


def _lookup(frame: pd.DataFrame, column: str, table: str, known: pd.Index) -> np.ndarray:
    codes, labels = coded(frame, column, table)
    return positions(labels, known).astype(np.int32)[codes]


def _catalogue(items: pd.DataFrame) -> tuple[pd.Index, pd.Index, np.ndarray, np.ndarray]:
    codes, labels = coded(items, "item", "items")
    refuse_repeats(codes, items, ["item"], "items", "Give each item one row and one category.")
    if (loose := (items["category"].isna() | items["category"].astype(str).str.strip().eq("")).to_numpy()).any():
        raise DataError(f"In items, {counted(loose, items, ['item'])} have no category. Give them one, or drop them.")
    groups, categories = coded(items, "category", "items", fold_case=True)
    order = np.lexsort((codes, groups))
    return labels[codes[order]], categories, np.searchsorted(groups[order], np.arange(len(categories) + 1)), order


def _known_items(frame: pd.DataFrame, table: str, labels: pd.Index) -> np.ndarray:
    item = _lookup(frame, "item", table, labels)
    if (loose := item < 0).any():
        raise DataError(
            f"In {table}, {counted(loose, frame, ['item'])} are of items with no category. Add these to items, or "
            "drop the rows."
        )
    return item


def _price_grid(prices: pd.DataFrame, labels: pd.Index) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    item = _known_items(prices, "prices", labels)
    period, periods = coded(prices, "period", "prices")
    cells = period.astype(np.int64) * len(labels) + item
    refuse_repeats(cells, prices, ["item", "period"], "prices", "Keep one price for each item and period.")
    values = as_numbers(prices["price"], row_locator(prices.index))
    if (bad := (values <= 0) | np.isinf(values)).any():
        raise DataError(
            f"In prices, {counted(bad, prices, ['item', 'period'])} have a price that is not a positive number. "
            "Correct them, or drop the rows if the item was not on offer."
        )
    what = f"Prices for {len(periods):,} periods x {len(labels):,} items"
    require_memory(8.0 * len(periods) * len(labels), what, "Use longer periods, or fewer items.")
    rows = np.full(len(periods) * len(labels), -1, np.int32)
    rows[cells] = np.where(np.isnan(values), -1, np.arange(len(cells)))
    rows = rows.reshape(len(periods), -1)
    return periods, np.append(values, np.nan)[rows], rows


def _purchase_keys(purchases: pd.DataFrame, trips: pd.Index, items: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    trip = _lookup(purchases, "trip", "purchases", trips)
    if (stray := trip < 0).any():
        raise DataError(
            f"In purchases, {counted(stray, purchases, ['trip'])} belong to no row of trips. Add the trips, or keep "
            "only the purchases of the trips that you pass."
        )
    item = _known_items(purchases, "purchases", items)
    remedy = "Quantities are not modelled: keep one row for each trip and item."
    refuse_repeats(trip.astype(np.int64) * len(items) + item, purchases, ["trip", "item"], "purchases", remedy)
    return trip, item


def _user_rows(users: pd.DataFrame | None, labels: pd.Index) -> np.ndarray:
    if users is None:
        return np.full(len(labels), -1)
    codes, listed = coded(users, "user", "users")
    refuse_repeats(codes, users, ["user"], "users", "Give each user one row.")
    found = positions(labels, listed)
    if (found < 0).all():
        raise DataError(
            f"No user of trips ({listing(labels, 3)}) is in users ({listing(listed, 3)}). Use the same labels in both."
        )
    return np.append(np.argsort(codes), -1)[found]
