"""Trips, purchases, prices and items: what every shopping model is fitted to."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, require_count, require_one_of
from structural.shopping.audit import Audit, audit_panel
from structural.shopping.keys import coded, hashed, table_with
from structural.shopping.panel import Panel, code_tables
from structural.shopping.transactions import NO_CATEGORIES, Roles, build_tables, split_of
from structural.storable import storable
from structural.tables.frames import match

_COLUMNS = {
    "trips": ("trip", "user", "period"),
    "purchases": ("trip", "item"),
    "prices": ("item", "period", "price"),
    "items": ("item", "category"),
    "users": ("user",),
}


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ShoppingData:
    """A panel of shopping trips, from pandas or polars tables with rows in any order.

    Args:
        trips: `trip`, `user`, `period`. Include the trips on which none of the items was bought.
        purchases: `trip`, `item`.
        prices: `item`, `period`, `price`, and any controls. An item with no price in a period is unavailable then.
            A 1/0 column `imputed` marks prices that were filled in.
        items: `item`, `category`, and any attributes. `Shopper` needs neither the categories nor the table.
        users: `user`, and any demographics. Users and values may be missing.
        multiple: What several items of one category on one trip mean: an `"error"`; `"one"`, which keeps one of
            them at random; or `"all"`, for models of whole baskets.

    Attributes:
        validation, test: The held-out trips, after `from_transactions`.
        notes: What was done to the data, in words.
    """

    trips: Any
    purchases: Any
    prices: Any
    items: Any = None
    users: Any = None
    _: KW_ONLY
    multiple: str = "error"
    validation: "ShoppingData | None" = None
    test: "ShoppingData | None" = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_one_of("multiple", self.multiple, ("error", "one", "all"))
        listed = table_with(self.prices, "prices", ("item",))[["item"]] if self.items is None else None
        items = table_with(self.items, "items", ("item",)) if listed is None else listed.drop_duplicates()
        if match("category", items.columns) is None:
            object.__setattr__(self, "items", items.assign(category=coded(items, "item", "items")[0]))
            object.__setattr__(self, "notes", (*self.notes, NO_CATEGORIES))
        for name, columns in _COLUMNS.items():
            if name != "users" or self.users is not None:
                object.__setattr__(self, name, table_with(getattr(self, name), name, columns))
        # Bad tables are refused now, not when they are first used.
        self._coded  # noqa: B018

    @classmethod
    def from_transactions(
        cls,
        lines: Any,
        *,
        user: str = "user",
        trip: str | Sequence[str] = "trip",
        period: str = "period",
        item: str = "item",
        category: str | None = "category",
        price: str | None = None,
        spend: str | None = None,
        quantity: str | None = None,
        regular_price: str | None = None,
        items: Any = None,
        users: Any = None,
        controls: Any = None,
        held_out: tuple[float, float] = (0.1, 0.2),
        min_trips: int = 1,
        min_periods: int = 1,
        max_gap: int | None = None,
        categories: int | None = None,
        items_per_category: int | None = None,
        seed: int = 0,
    ) -> "ShoppingData":
        """The training trips of a table of till lines. The held-out trips are in `.validation` and `.test`.

        Whole user-periods are held out first. Prices, availability and the item list then come from the other lines
        alone: an item's price in a period is the one that most users paid.

        Args:
            lines: A row per item bought. Lines of items that are not modelled still show that a trip took place.
            user, trip, period, item, category: The columns with these roles. `trip` may be several, and may restart
                for each user. `category` may be a column of `items`, or None for `Shopper`: every purchase is then
                kept, and `categories=` counts items.
            price: The column of unit prices paid, net of discounts open to everyone; by default `"price"`.
            spend, quantity: In place of `price`, the line's value and its number of units.
            regular_price: The unit price before discounts. It improves the prices of periods without a sale.
            items, users: Tables of attributes and of demographics, keyed like `lines`.
            controls: A table by item and period, such as promotions. A missing row means zero.
            held_out: The fractions of user-periods kept for validation and for testing.
            min_trips: Users with fewer trips are left out, though their lines still inform the prices.
            min_periods, max_gap: Keep the items sold in this many periods, and never unsold for more in a row.
            categories, items_per_category: Keep only this many of the best sellers.
            seed: Decides the split, and which of several items of one category is kept.
        """
        # A study file cannot spell None.
        category = None if category is False else category
        roles = Roles(user, trip, period, item, category, price, spend, quantity, regular_price)
        limits = {
            "min_trips": min_trips,
            "min_periods": min_periods,
            "max_gap": max_gap,
            "categories": categories,
            "items_per_category": items_per_category,
        }
        tables, notes = build_tables(lines, roles, items, users, controls, held_out, limits, seed)
        whole = cls(**tables, multiple="one", notes=notes)
        parts = {name: whole.trips["split"].eq(name).to_numpy() for name in ("train", "validation", "test")}
        others = {name: whole.select(parts[name]) for name in ("validation", "test") if parts[name].any()}
        return whole.select(parts["train"], **others)

    @property
    def panel(self) -> Panel:
        """The data as arrays."""
        return self._coded[0]

    def select(self, trips: Any, **changes: Any) -> "ShoppingData":
        """The data of some trips, given as True or False for each row of `trips`."""
        kept = np.asarray(trips)
        if kept.dtype != bool or kept.shape != (len(self.trips),):
            raise DataError(f"select() takes True or False for each of the {len(self.trips):,} rows of trips.")
        panel = self.panel
        mine = kept[panel.purchase_trip]
        bought = {
            "trip": self.trips["trip"].array[panel.purchase_trip[mine]],
            "item": panel.items[panel.purchase_item[mine]],
        }
        fields: Mapping[str, Any] = {"validation": None, "test": None, "notes": self._notes, **changes}
        return dataclasses.replace(self, trips=self.trips[kept], purchases=pd.DataFrame(bought), **fields)

    def split(self, held_out: float = 0.2, seed: int = 0) -> tuple["ShoppingData", "ShoppingData"]:
        """Training and held-out trips. A user's trips in one period stay together."""
        panel = self.panel
        # With the size in the seed, splitting a part again divides it afresh.
        require_count("seed", seed, 0)
        salted = seed + 2**32 * len(panel.occasion_user)
        part = split_of(panel.occasion_user, panel.occasion_period, (0.0, held_out), salted)[panel.trip_occasion]
        if part.all() or not part.any():
            raise DataError(f"held_out={held_out!r} leaves one part of these {len(part):,} trips empty.")
        return self.select(part == 0), self.select(part > 0)

    def audit(self) -> Audit:
        """Report imputed and fixed prices, and test whether prices or availability depend on the shopper's choice."""
        return audit_panel(self.panel, self.prices, self._notes)

    def user_table(self) -> pd.DataFrame:
        """The demographics of each user who made a trip, blank where `users` has none."""
        if self.users is None:
            return pd.DataFrame(index=self.panel.users)
        table = self.users.drop(columns="user").reset_index(drop=True)
        return table.reindex(self.panel.user_rows).set_axis(self.panel.users)

    def training_only(self) -> "ShoppingData":
        """Without `validation` and `test`, which a fit has no business keeping."""
        alone = copy.copy(self)
        vars(alone).update(validation=None, test=None)
        return alone

    @property
    def _notes(self) -> tuple[str, ...]:
        return (*self.notes, *self._coded[1])

    @cached_property
    def _coded(self) -> tuple[Panel, tuple[str, ...]]:
        panel = code_tables(self.trips, self.purchases, self.prices, self.items, self.users)
        return (panel, ()) if self.multiple == "all" else _one_per_category(panel, self.trips, self.multiple)

    def __repr__(self) -> str:
        panel = self.panel
        return (
            f"ShoppingData: {len(panel.purchase_item):,} purchases on {len(self.trips):,} trips by "
            f"{len(panel.users):,} users; {len(panel.items):,} items in {len(panel.categories):,} categories; "
            f"{len(panel.periods):,} periods"
        )


def require_shopping_data(data: Any, asker: str) -> ShoppingData:
    if not isinstance(data, ShoppingData):
        raise DataError(f"{asker} takes ShoppingData, not {type(data).__name__}. Build it from your tables first.")
    if data.multiple == "all":
        _one_per_category(data.panel, data.trips, "error")
    return data


def require_draws(draws: int, seed: int) -> None:
    require_count("draws", draws, 2)
    require_count("seed", seed, 0)


def _one_per_category(panel: Panel, trips: pd.DataFrame, rule: str) -> tuple[Panel, tuple[str, ...]]:
    keys = panel.purchase_trip.astype(np.int64) * len(panel.categories) + panel.purchase_category
    ordered = np.sort(keys)
    crowded = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if not crowded.size:
        return panel, ()
    labels = trips["trip"].iloc[crowded // len(panel.categories)].unique()
    if rule == "error":
        raise DataError(
            f"{len(labels):,} of {len(trips):,} trips (trip = {listing(labels, 3)}) hold several items of one "
            "category, but the model takes at most one. Pass multiple='one' to keep one of them at random, or use "
            "narrower categories."
        )
    # Chosen by neither price nor spending, which would make the kept item look more or less elastic.
    trip_keys = pd.util.hash_pandas_object(trips["trip"], index=False).to_numpy()[panel.purchase_trip]
    order = np.lexsort((hashed(trip_keys, panel.purchase_item), keys))
    kept = np.sort(order[np.append(True, np.diff(keys[order]) != 0)])
    note = (
        f"Where a trip held several items of one category ({crowded.size:,} cases), one was kept at random. That "
        f"dropped {keys.size - kept.size:,} of {keys.size:,} purchases ({1 - kept.size / keys.size:.1%})."
    )
    return panel.with_purchases(kept), (note,)
