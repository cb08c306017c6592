"""Checked choice data: a row for each item that each case could choose."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from structural.choice.wide import lengthen
from structural.errors import DataError, listing, show, suggestion, warn
from structural.storable import storable
from structural.tables.frames import as_frame, column_name, match, spelling
from structural.tables.values import Locator, as_flags, as_labels, as_numbers, refuse_missing, row_locator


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
        case_of_row, cases = _case_labels(frame, keys, locate)
        user = None if user is None else column_name(frame, user, "user=")
        if user is not None and _restarts_by_user(case_of_row, frame[user], len(items), locate):
            case_of_row, cases = _case_labels(frame, [user, *keys], locate)
        if (np.diff(case_of_row) < 0).any():
            order = np.argsort(case_of_row, kind="stable")
            frame, case_of_row, item_of_row = frame.take(order), case_of_row[order], item_of_row[order]
        starts = np.searchsorted(case_of_row, np.arange(len(cases) + 1, dtype=np.int32))
        data = cls(frame, cases, items.rename(column_name(frame, item, "item=")), starts, item_of_row)
        data._refuse_repeated_items(case_of_row)
        picked = None
        if chosen is not None:
            chosen = column_name(frame, chosen, "chosen=")
            picked = as_flags(frame[chosen], data.locate)
        if outside is not None and match(outside, items) is None:
            data, picked = data._with_outside_rows(outside, picked, [price, available])
        return data._checked(picked, chosen, user, price, available, weight, frequency, outside)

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
        return data._checked(picked, chosen, user, price, available, weight, frequency, outside)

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
        codes, labels = _identifiers(self.frame[name], self.locate)
        return self.per_case(codes, name, f"A case has one {role}: correct these rows."), labels.rename(name)

    def _name_cases(self, bad: np.ndarray) -> str:
        return f"{', '.join(map(str, self.cases.names)) if self.cases.names[0] else 'row'} = {listing(self.cases[bad])}"

    def _refuse_repeated_items(self, case_of_row: np.ndarray) -> None:
        rising = np.diff(self.item_of_row) > 0
        rising[self.starts[1:-1] - 1] = True
        if rising.all():
            return
        keys = case_of_row.astype(np.int64) * len(self.items) + self.item_of_row
        if (np.diff(np.sort(keys, kind="stable")) == 0).any():
            raise DataError(
                f"An item appears more than once in its case in {self.locate(pd.Index(keys).duplicated())}. "
                "Remove the repeated rows, or give case= the columns that tell these choices apart."
            )

    def _with_outside_rows(
        self, outside: Any, picked: np.ndarray | None, item_columns: list[str | None]
    ) -> tuple["ChoiceData", np.ndarray | None]:
        first = self.starts[:-1]
        idle = None if picked is None else ~np.logical_or.reduceat(picked, first)
        if idle is not None and not idle.any():
            raise DataError(
                f"outside={show(outside)} is not among the items, and every case chose one of them. "
                f"{suggestion(outside, self.items)} If the data hold only purchases, leave outside= out and give "
                "counterfactuals an outside_share=."
            )
        # The new row repeats what describes the case, and is blank in what describes an item.
        shared = [
            name for name, column in self.frame.items() if not self.varies_within_case(pd.factorize(column)[0]).any()
        ]
        added = self.frame[[name for name in shared if match(name, item_columns) is None]].take(first)
        order = np.argsort(np.concatenate([self.case_of_row, np.arange(first.size)]), kind="stable")
        data = dataclasses.replace(
            self,
            frame=pd.concat([self.frame, added]).take(order),
            items=self.items.append(pd.Index([outside], name=self.items.name)),
            starts=self.starts + np.arange(self.starts.size),
            item_of_row=np.append(self.item_of_row, np.full(first.size, len(self.items), np.int32))[order],
        )
        return data, None if picked is None or idle is None else np.append(picked, idle)[order]

    def _checked(
        self,
        picked: np.ndarray | None,
        chosen: str | None,
        user: str | None,
        price: str | None,
        available: str | None,
        weight: str | None,
        frequency: bool,
        outside: Any,
    ) -> "ChoiceData":
        if len(self.items) < 2:
            raise DataError(f"A choice needs at least two items, but there is only {listing(self.items)}.")
        data = (
            self
            if outside is None
            else dataclasses.replace(self, outside=self.items.tolist()[match(outside, self.items)])
        )
        if picked is not None:
            data._require_one_choice(picked, str(chosen))
        if available is not None:
            data, picked = data._available_rows(column_name(data.frame, available, "available="), picked)
        if picked is not None and outside is not None:
            data._require_outside_on_offer(picked)
        fields: dict[str, Any] = {"chosen_rows": None if picked is None else np.flatnonzero(picked)}
        if user is not None:
            fields["user_of_case"], fields["users"] = data.case_labels(user, "user")
        if weight is not None:
            fields["weights"] = data._case_weights(column_name(data.frame, weight, "weight="))
        if price is not None:
            fields["price"] = price = column_name(data.frame, price, "price=")
            if (missing := ~np.isfinite(as_numbers(data.frame[price], data.locate)) & ~data.is_outside).any():
                remedy = " If these items were not on offer, say so with available=."
                refuse_missing(price, missing, data.locate, remedy)
        return dataclasses.replace(data, weights_are_counts=frequency and weight is not None, **fields)

    def _require_one_choice(self, picked: np.ndarray, name: str) -> None:
        rows = np.flatnonzero(picked)
        marks = np.diff(np.searchsorted(rows, self.starts))
        if (none := marks == 0).any():
            raise DataError(
                f"Each case needs exactly one chosen item, but column {name!r} marks none in "
                f"{self.locate_cases(none)}. If nothing was bought, name that option with outside=. "
                "If the choice was not recorded, drop these cases."
            )
        if (several := marks > 1).any():
            raise DataError(
                f"Each case needs exactly one chosen item, but column {name!r} marks several in "
                f"{self.locate_cases(several)}. Give each purchase a case of its own."
            )

    def _require_outside_on_offer(self, picked: np.ndarray) -> None:
        taken = picked[self.is_outside]
        if taken.size < len(self.cases) and taken.all():
            raise DataError(
                f"The outside good {show(self.outside)} has a row only in the {taken.size:,} cases that chose it, "
                "which would mean that nobody else could. Give it a row in every case, or in none."
            )

    def _available_rows(self, name: str, picked: np.ndarray | None) -> tuple["ChoiceData", np.ndarray | None]:
        column = self.frame[name]
        offered = as_flags(column.astype(object).mask(self.is_outside & column.isna(), 1), self.locate)
        if picked is not None and (impossible := picked & ~offered).any():
            raise DataError(
                f"The chosen item is marked unavailable by {name!r} in {self.locate(impossible, name)}. "
                "Correct the choice or the availability."
            )
        sizes = np.add.reduceat(offered, self.starts[:-1], dtype=np.int64)
        if (empty := sizes == 0).any():
            raise DataError(f"Column {name!r} leaves nothing on offer in {self.locate_cases(empty)}. Drop them.")
        kept = {"frame": self.frame[offered], "item_of_row": self.item_of_row[offered]}
        data = dataclasses.replace(self, starts=np.append(0, sizes.cumsum()), **kept)
        return data, None if picked is None else picked[offered]

    def _case_weights(self, name: str) -> np.ndarray:
        values = as_numbers(self.frame[name], self.locate)
        if (missing := ~np.isfinite(values) & ~self.is_outside).any():
            refuse_missing(name, missing, self.locate)
        weights = self.per_case(values, name, "A weight belongs to the whole case: repeat it on each row.")
        if (negative := ~(weights >= 0)).any() or not weights.any():
            where = self.locate_cases(negative if negative.any() else weights == 0)
            raise DataError(f"Weights must be zero or more, and not all zero; column {name!r} is not in {where}.")
        return weights

    def __repr__(self) -> str:
        panel = "" if self.users is None else f" by {len(self.users):,} users"
        outside = "" if self.outside is None else f" (outside good: {show(self.outside)})"
        return (
            f"ChoiceData: {len(self.cases):,} cases{panel} among {len(self.items):,} items, "
            f"{listing(self.items, 10)}{outside}. Columns: {listing(self.frame.columns, 30)}"
        )

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self))}</p>{self.frame.head(8).to_html(border=0)}"


def _identifiers(column: pd.Series, locate: Locator) -> tuple[np.ndarray, pd.Index]:
    """Identifiers can be case-sensitive codes, so spellings are kept apart, with a warning."""
    codes, labels = as_labels(column, locate, fold_case=False)
    if labels.dtype.kind == "O" and (alike := labels.map(spelling).duplicated(keep=False)).any():
        warn(
            f"Column {column.name!r} holds labels that differ only in letter case: {listing(labels[alike], 4)}. "
            "They are treated as different; if they are the same, spell them alike."
        )
    return codes, labels


def _case_labels(frame: pd.DataFrame, keys: list[str], locate: Locator) -> tuple[np.ndarray, pd.Index]:
    codes, labels = zip(*(_identifiers(frame[key], locate) for key in keys), strict=True)
    if len(keys) == 1:
        return codes[0], labels[0].rename(keys[0])
    sizes = [len(level) for level in labels]
    case_of_row, combined = pd.factorize(np.ravel_multi_index(codes, sizes), sort=True)
    return case_of_row, pd.MultiIndex(labels, np.unravel_index(combined, sizes), names=keys)


def _restarts_by_user(case_of_row: np.ndarray, user: pd.Series, items: int, locate: Locator) -> bool:
    """Whether case labels are shared between users, as task numbers are, rather than a user being mistyped."""
    if np.bincount(case_of_row).max() <= items:
        return False
    codes = as_labels(user, locate, fold_case=False)[0]
    last = np.empty(case_of_row.max() + 1, codes.dtype)
    last[case_of_row] = codes
    return bool((last[case_of_row] != codes).any())
