"""The checks and repairs that turn a table's rows into `ChoiceData`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show, suggestion, warn
from structural.tables.frames import column_name, match, spelling
from structural.tables.values import Locator, as_flags, as_labels, as_numbers, refuse_missing

if TYPE_CHECKING:
    from structural.choice.data import ChoiceData


def identifiers(column: pd.Series, locate: Locator) -> tuple[np.ndarray, pd.Index]:
    """Identifiers can be case-sensitive codes, so spellings are kept apart, with a warning."""
    codes, labels = as_labels(column, locate, fold_case=False)
    if labels.dtype.kind == "O" and (alike := labels.map(spelling).duplicated(keep=False)).any():
        warn(
            f"Column {column.name!r} holds labels that differ only in letter case: {listing(labels[alike], 4)}. "
            "They are treated as different; if they are the same, spell them alike."
        )
    return codes, labels


def case_codes(frame: pd.DataFrame, keys: list[str], locate: Locator) -> tuple[np.ndarray, pd.Index]:
    codes, labels = zip(*(identifiers(frame[key], locate) for key in keys), strict=True)
    if len(keys) == 1:
        return codes[0], labels[0].rename(keys[0])
    sizes = [len(level) for level in labels]
    case_of_row, combined = pd.factorize(np.ravel_multi_index(codes, sizes), sort=True)
    return case_of_row, pd.MultiIndex(labels, np.unravel_index(combined, sizes), names=keys)


def restarts_by_user(case_of_row: np.ndarray, user: pd.Series, items: int, locate: Locator) -> bool:
    """Whether case labels are shared between users, as task numbers are, rather than a user being mistyped."""
    if np.bincount(case_of_row).max() <= items:
        return False
    codes = as_labels(user, locate, fold_case=False)[0]
    last = np.empty(case_of_row.max() + 1, codes.dtype)
    last[case_of_row] = codes
    return bool((last[case_of_row] != codes).any())


def refuse_repeated_items(data: "ChoiceData", case_of_row: np.ndarray) -> None:
    rising = np.diff(data.item_of_row) > 0
    rising[data.starts[1:-1] - 1] = True
    if rising.all():
        return
    keys = case_of_row.astype(np.int64) * len(data.items) + data.item_of_row
    if (np.diff(np.sort(keys, kind="stable")) == 0).any():
        raise DataError(
            f"An item appears more than once in its case in {data.locate(pd.Index(keys).duplicated())}. "
            "Remove the repeated rows, or give case= the columns that tell these choices apart."
        )


def with_outside_rows(
    data: "ChoiceData", outside: Any, picked: np.ndarray | None, item_columns: list[str | None]
) -> tuple["ChoiceData", np.ndarray | None]:
    first = data.starts[:-1]
    idle = None if picked is None else ~np.logical_or.reduceat(picked, first)
    if idle is not None and not idle.any():
        raise DataError(
            f"outside={show(outside)} is not among the items, and every case chose one of them. "
            f"{suggestion(outside, data.items)} If the data hold only purchases, leave outside= out and give "
            "counterfactuals an outside_share=."
        )
    # The new row repeats what describes the case, and is blank in what describes an item.
    shared = [name for name, column in data.frame.items() if not data.varies_within_case(pd.factorize(column)[0]).any()]
    added = data.frame[[name for name in shared if match(name, item_columns) is None]].take(first)
    order = np.argsort(np.concatenate([data.case_of_row, np.arange(first.size)]), kind="stable")
    data = dataclasses.replace(
        data,
        frame=pd.concat([data.frame, added]).take(order),
        items=data.items.append(pd.Index([outside], name=data.items.name)),
        starts=data.starts + np.arange(data.starts.size),
        item_of_row=np.append(data.item_of_row, np.full(first.size, len(data.items), np.int32))[order],
    )
    return data, None if picked is None or idle is None else np.append(picked, idle)[order]


def with_roles(
    data: "ChoiceData",
    picked: np.ndarray | None,
    chosen: str | None,
    user: str | None,
    price: str | None,
    available: str | None,
    weight: str | None,
    frequency: bool,
    outside: Any,
) -> "ChoiceData":
    if len(data.items) < 2:
        raise DataError(f"A choice needs at least two items, but there is only {listing(data.items)}.")
    if outside is not None:
        data = dataclasses.replace(data, outside=data.items.tolist()[match(outside, data.items)])
    if picked is not None:
        _require_one_choice(data, picked, str(chosen))
    if available is not None:
        data, picked = _available_rows(data, column_name(data.frame, available, "available="), picked)
    if picked is not None and outside is not None:
        _require_outside_on_offer(data, picked)
    fields: dict[str, Any] = {"chosen_rows": None if picked is None else np.flatnonzero(picked)}
    if user is not None:
        fields["user_of_case"], fields["users"] = data.case_labels(user, "user")
    if weight is not None:
        fields["weights"] = _case_weights(data, column_name(data.frame, weight, "weight="))
    if price is not None:
        fields["price"] = price = column_name(data.frame, price, "price=")
        if (missing := ~np.isfinite(as_numbers(data.frame[price], data.locate)) & ~data.is_outside).any():
            remedy = " If these items were not on offer, say so with available=."
            refuse_missing(price, missing, data.locate, remedy)
    return dataclasses.replace(data, weights_are_counts=frequency and weight is not None, **fields)


def _require_one_choice(data: "ChoiceData", picked: np.ndarray, name: str) -> None:
    rows = np.flatnonzero(picked)
    marks = np.diff(np.searchsorted(rows, data.starts))
    if (none := marks == 0).any():
        raise DataError(
            f"Each case needs exactly one chosen item, but column {name!r} marks none in "
            f"{data.locate_cases(none)}. If nothing was bought, name that option with outside=. "
            "If the choice was not recorded, drop these cases."
        )
    if (several := marks > 1).any():
        raise DataError(
            f"Each case needs exactly one chosen item, but column {name!r} marks several in "
            f"{data.locate_cases(several)}. Give each purchase a case of its own."
        )


def _require_outside_on_offer(data: "ChoiceData", picked: np.ndarray) -> None:
    taken = picked[data.is_outside]
    if taken.size < len(data.cases) and taken.all():
        raise DataError(
            f"The outside good {show(data.outside)} has a row only in the {taken.size:,} cases that chose it, "
            "which would mean that nobody else could. Give it a row in every case, or in none."
        )


def _available_rows(data: "ChoiceData", name: str, picked: np.ndarray | None) -> tuple["ChoiceData", np.ndarray | None]:
    column = data.frame[name]
    offered = as_flags(column.astype(object).mask(data.is_outside & column.isna(), 1), data.locate)
    if picked is not None and (impossible := picked & ~offered).any():
        raise DataError(
            f"The chosen item is marked unavailable by {name!r} in {data.locate(impossible, name)}. "
            "Correct the choice or the availability."
        )
    sizes = np.add.reduceat(offered, data.starts[:-1], dtype=np.int64)
    if (empty := sizes == 0).any():
        raise DataError(f"Column {name!r} leaves nothing on offer in {data.locate_cases(empty)}. Drop them.")
    kept = {"frame": data.frame[offered], "item_of_row": data.item_of_row[offered]}
    data = dataclasses.replace(data, starts=np.append(0, sizes.cumsum()), **kept)
    return data, None if picked is None else picked[offered]


def _case_weights(data: "ChoiceData", name: str) -> np.ndarray:
    values = as_numbers(data.frame[name], data.locate)
    if (missing := ~np.isfinite(values) & ~data.is_outside).any():
        refuse_missing(name, missing, data.locate)
    weights = data.per_case(values, name, "A weight belongs to the whole case: repeat it on each row.")
    if (negative := ~(weights >= 0)).any() or not weights.any():
        where = data.locate_cases(negative if negative.any() else weights == 0)
        raise DataError(f"Weights must be zero or more, and not all zero; column {name!r} is not in {where}.")
    return weights
