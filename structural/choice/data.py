"""Checked choice data: a row for each item that each case could choose."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from structural.choice.reading import (
    case_codes,
    identifiers,
    refuse_repeated_items,
    restarts_by_user,
    with_outside_rows,
    with_roles,
)
from structural.choice.wide import lengthen
from structural.errors import DataError, listing, show
from structural.storable import storable
from structural.tables.frames import as_frame, column_name, match
from structural.tables.values import as_flags, as_labels, row_locator


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ChoiceData:
    """Choices and what was on offer. Build it with `from_long` or `from_wide`.

    Attributes:
        frame: The available rows, grouped by case.
        cases: The label of each case.
        items: The item labels, sorted.
        users: The user labels, sorted; None without a panel.
        price: The name of the price column, if there is one.
        outside: The item that means no purchase, if there is one.
    """

    frame: pd.DataFrame
    cases: pd.Index
    items: pd.Index
    starts: np.ndarray
    item_of_row: np.ndarray
    chosen_rows: np.ndarray | None = None
    users: pd.Index | None = None
    user_of_case: np.ndarray | None = None
    weights: np.ndarray | None = None
    weights_are_counts: bool = False
    price: str | None = None
    outside: Any = None
    wide_columns: dict[str, dict[Any, str]] | None = None

    @classmethod
    def from_long(
        cls,
        table: Any,
        *,
        case: str | Sequence[str],
        item: str,
        chosen: str | None = None,
        user: str | None = None,
        price: str | None = None,
        available: str | None = None,
        weight: str | None = None,
        frequency: bool = False,
        outside: Any = None,
    ) -> "ChoiceData":
        """From a pandas or polars table with a row per case and item, in any order. A missing row is unavailable.

        Args:
            table: The data.
            case: The column, or columns, that identify a choice occasion. Its numbers may restart for each user.
            item: The column of item labels.
            chosen: 1/0, True/False or Yes/No. Leave it out of data that are only for prediction.
            user: Who chose, for panels.
            price: The price column. Elasticities and counterfactuals need it.
            available: 1/0; rows marked 0 were not on offer.
            weight: A sampling weight for each case.
            frequency: The weights count identical cases instead, so that larger weights mean more information.
            outside: The item that means no purchase; its features may be blank. If it has no rows, it is added to
                every case, and chosen wherever nothing else is.
        """
        frame = as_frame(table)
        locate = row_locator(frame.index)
        keys = [column_name(frame, name, "case=") for name in ([case] if isinstance(case, str) else case)]
        item_of_row, items = as_labels(frame[column_name(frame, item, "item=")], locate, fold_case=True)
        case_of_row, cases = case_codes(frame, keys, locate)
        user = None if user is None else column_name(frame, user, "user=")
        if user is not None and restarts_by_user(case_of_row, frame[user], len(items), locate):
            case_of_row, cases = case_codes(frame, [user, *keys], locate)
        if (np.diff(case_of_row) < 0).any():
            order = np.argsort(case_of_row, kind="stable")
            frame, case_of_row, item_of_row = frame.take(order), case_of_row[order], item_of_row[order]
        starts = np.searchsorted(case_of_row, np.arange(len(cases) + 1, dtype=np.int32))
        data = cls(frame, cases, items.rename(column_name(frame, item, "item=")), starts, item_of_row)
        refuse_repeated_items(data, case_of_row)
        picked = None
        if chosen is not None:
            chosen = column_name(frame, chosen, "chosen=")
            picked = as_flags(frame[chosen], data.locate)
        if outside is not None and match(outside, items) is None:
            data, picked = with_outside_rows(data, outside, picked, [price, available])
        return with_roles(data, picked, chosen, user, price, available, weight, frequency, outside)

    @classmethod
    def from_wide(
        cls,
        table: Any,
        *,
        chosen: str | None = None,
        user: str | None = None,
        price: str | None = None,
        sep: str = ".",
        items: Sequence[Any] | None = None,
        case: str | None = None,
        available: str | None = None,
        weight: str | None = None,
        frequency: bool = False,
        outside: Any = None,
    ) -> "ChoiceData":
        """From a pandas or polars table with a row per case, and columns such as `price.dannon` and `feat.dannon`.

        Args:
            table: The data.
            chosen: The column that holds the chosen item's label.
            user: Who chose, for panels.
            price: The stem of the price columns, such as `"price"`.
            sep: What stands between a stem and an item: `"."`, `"_"`, or `""` for `price1`.
            items: The item labels, if the column names and the choices leave them unclear.
            case: A column of case labels; by default the table's index.
            available: The stem of 1/0 columns; 0 means not on offer.
            weight: A sampling weight for each case.
            frequency: The weights count identical cases instead.
            outside: The item that means no purchase. It needs no columns.
        """
        wide = lengthen(as_frame(table), chosen, price, sep, items, case, available, outside)
        count, width = len(wide.cases), len(wide.items)
        item_of_row = np.tile(np.arange(width, dtype=np.int32), count)
        data = cls(
            wide.frame, wide.cases, wide.items, np.arange(count + 1) * width, item_of_row, wide_columns=wide.columns
        )
        picked = None if wide.chosen is None else item_of_row == np.repeat(wide.chosen, width)
        return with_roles(data, picked, chosen, user, price, available, weight, frequency, outside)

    def to_long(self) -> pd.DataFrame:
        """The data as a long table, with the columns `case`, `item`, `chosen` and `user` beside the others."""
        roles: dict[str, Any] = {"case": self.cases.to_flat_index()[self.case_of_row]}
        roles["item"] = self.items[self.item_of_row]
        if self.chosen_rows is not None:
            roles["chosen"] = np.bincount(self.chosen_rows, minlength=len(self.frame))
        if self.users is not None and self.user_of_case is not None:
            roles["user"] = self.users[self.user_of_case[self.case_of_row]]
        return self.frame.reset_index(drop=True).assign(**roles)

    @property
    def case_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.cases), dtype=np.int32), np.diff(self.starts))

    @cached_property
    def is_outside(self) -> np.ndarray:
        return self.item_of_row == (-1 if self.outside is None else self.items.get_loc(self.outside))

    def of_cases(self, kept: np.ndarray) -> "ChoiceData":
        """The cases marked True, and the users who still have one."""
        rows = kept[self.case_of_row]
        changes: dict[str, Any] = {
            "frame": self.frame[rows],
            "cases": self.cases[kept],
            "item_of_row": self.item_of_row[rows],
        }
        changes["starts"] = np.append(0, np.cumsum(np.diff(self.starts)[kept]))
        if self.chosen_rows is not None:
            changes["chosen_rows"] = (np.cumsum(rows) - 1)[self.chosen_rows[kept]]
        if self.users is not None and self.user_of_case is not None:
            present, changes["user_of_case"] = np.unique(self.user_of_case[kept], return_inverse=True)
            changes["users"] = self.users[present]
        return dataclasses.replace(self, **changes, weights=None if self.weights is None else self.weights[kept])

    def with_columns(self, names: Iterable[str]) -> "ChoiceData":
        """The same data with only these columns, so that a saved fit holds nothing it does not need."""
        kept = list(dict.fromkeys(names))
        wide = self.wide_columns and {stem: columns for stem, columns in self.wide_columns.items() if stem in kept}
        return dataclasses.replace(self, frame=self.frame[kept].reset_index(drop=True), wide_columns=wide)

    def locate(self, bad: np.ndarray, column: Any = None) -> str:
        """Where some rows are, in the user's own terms."""
        rows = np.flatnonzero(bad)
        cases = np.zeros(len(self.cases), bool)
        cases[np.searchsorted(self.starts, rows, side="right") - 1] = True
        items = self.items[np.unique(self.item_of_row[rows])]
        if self.wide_columns is None:
            return f"{rows.size:,} of {bad.size:,} rows ({self._name_cases(cases)}; {items.name} = {listing(items)})"
        if column not in self.wide_columns:
            return self.locate_cases(cases)
        names = [self.wide_columns[column].get(item, f"{column} of {item}, which has no column") for item in items]
        return f"{self.locate_cases(cases)}: see {listing(names)}"

    def locate_cases(self, bad: np.ndarray) -> str:
        return f"{bad.sum():,} of {bad.size:,} cases ({self._name_cases(bad)})"

    def varies_within_case(self, values: np.ndarray) -> np.ndarray:
        """For each case, whether its rows hold different numbers. NaN is passed over."""
        return np.fmax.reduceat(values, self.starts[:-1]) > np.fmin.reduceat(values, self.starts[:-1])

    def per_case(self, values: np.ndarray, name: str, remedy: str) -> np.ndarray:
        """The one value that the rows of each case share."""
        if (varying := self.varies_within_case(values)).any():
            raise DataError(f"Column {name!r} differs between the rows of {self.locate_cases(varying)}. {remedy}")
        return np.fmax.reduceat(values, self.starts[:-1])

    def case_labels(self, wanted: str, role: str) -> tuple[np.ndarray, pd.Index]:
        """The code of each case, and the labels, of a column such as the user or the cluster."""
        name = column_name(self.frame, wanted, f"{role}=")
        codes, labels = identifiers(self.frame[name], self.locate)
        return self.per_case(codes, name, f"A case has one {role}: correct these rows."), labels.rename(name)

    def _name_cases(self, bad: np.ndarray) -> str:
        return f"{', '.join(map(str, self.cases.names)) if self.cases.names[0] else 'row'} = {listing(self.cases[bad])}"

    def __repr__(self) -> str:
        panel = "" if self.users is None else f" by {len(self.users):,} users"
        outside = "" if self.outside is None else f" (outside good: {show(self.outside)})"
        return (
            f"ChoiceData: {len(self.cases):,} cases{panel} among {len(self.items):,} items, "
            f"{listing(self.items, 10)}{outside}. Columns: {listing(self.frame.columns, 30)}"
        )

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self))}</p>{self.frame.head(8).to_html(border=0)}"
