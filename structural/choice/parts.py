"""Choice data that several processes hold a part of each: what must be the same in all, or span them all."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.choice.data import ChoiceData
from structural.distributed.calls import of_parts, require_same, total
from structural.distributed.messages import process_index
from structural.distributed.pooling import anywhere, moments, pooled_categories, pooled_labels, require_other_rows
from structural.errors import DataError, listing, show
from structural.storable import storable
from structural.tables.formulas import Binder
from structural.tables.frames import match


@storable
@dataclass(frozen=True)
class Whole:
    """The size of all the parts together."""

    parts: int
    cases: int
    users: int


class PartBinder(Binder):
    """Binds a formula to one part as it would be bound to the whole table."""

    def _is_categorical(self, name: str) -> bool:
        """A part whose only category is "no" would be read as numbers by itself."""
        column = self.frame[name]
        found = bool(anywhere(super()._is_categorical(name)))
        if found and pd.api.types.is_numeric_dtype(column) and column.notna().any():
            raise DataError(
                f"The parts disagree about whether {name!r} holds numbers or categories. Write C({name}) in the "
                "formula if it holds categories, or correct its text."
            )
        return found

    def _labels(self, name: str) -> pd.Index:
        return pooled_categories(super()._labels(name), self.frame[name].dtype, name)[1]

    def _moments(self, values: np.ndarray) -> tuple[int, float, float]:
        count = int(total(values.size))
        return (count, *moments(values, ddof=1)) if count > 1 else (count, 0.0, 0.0)


def joined(data: ChoiceData) -> tuple[ChoiceData, np.ndarray, Whole]:
    """This part with the items of all, the place of each of its users among all, and the size of the whole."""
    remedy = "Build every part with the same arguments."
    require_same(data.users is None or data.users.name, "user=", remedy)
    require_same(data.price, "price=", remedy)
    require_same((data.weights is None, data.weights_are_counts), "weight= or frequency=", remedy)
    require_same((data.outside is None, show(data.outside)), "outside=", remedy)
    require_same(data.wide_columns is None or data.items, "the items of wide data", f"{remedy} Give items=.")
    data = data if data.wide_columns is not None else _with_all_items(data)
    places = _user_places(data)
    sizes = np.array(of_parts([len(data.cases), len(places)]))
    return data, places, Whole(len(sizes), *sizes.sum(axis=0).tolist())


def _with_all_items(data: ChoiceData) -> ChoiceData:
    column = data.frame.get(data.items.name, pd.Series())
    # An outside good that had no rows of its own comes last.
    added = bool(data.items[-1] == data.outside) and match(data.outside, column[column.notna()].unique()) is None
    require_same(added, "whether the outside good has rows", "Give it a row in every case of every part, or in none.")
    listed = pd.Index(data.items[: len(data.items) - added].tolist(), name=data.items.name)
    places, items = pooled_categories(listed, column.dtype, data.items.name)
    if added:
        data = _with_blank_outside(data)
        places, items = np.append(places, len(items)), items.append(data.items[-1:])
    outside = None if data.outside is None else items.tolist()[places[data.items.get_loc(data.outside)]]
    item_of_row = places.astype(np.int32)[data.item_of_row]
    return dataclasses.replace(data, items=items, item_of_row=item_of_row, outside=outside)


def _with_blank_outside(data: ChoiceData) -> ChoiceData:
    """A column that describes the items in any part does so in all, though here it may never vary within a case."""
    blank = data.frame.columns[data.frame[data.is_outside].isna().all()].tolist()
    others = {name for names in of_parts(blank) for name in names if name in data.frame} - set(blank)
    frame = data.frame.copy(deep=False)
    for name in others:
        frame[name] = (frame[name].astype(float) if frame[name].dtype == bool else frame[name]).mask(data.is_outside)
    return dataclasses.replace(data, frame=frame)


def _user_places(data: ChoiceData) -> np.ndarray:
    """Without a panel, each case is a user of its own."""
    labels = data.cases if data.users is None else data.users
    dtype: Any = data.frame[labels.name].dtype if labels.name in data.frame else None
    places, whole, counts = pooled_labels(labels, dtype)
    if not (shared := counts > 1).any():
        return places
    if labels.names == [None]:
        # Row numbers that start again in each file.
        rows = data.frame.select_dtypes("number").assign(item=data.item_of_row, chosen=False)
        rows.iloc[data.chosen_rows, rows.columns.get_loc("chosen")] = True
        require_other_rows(rows, "Give each process its own cases, and label them with case=.")
        return sum(of_parts(len(labels))[: process_index()]) + np.arange(len(labels))
    kind = "case" if data.users is None else "user"
    raise DataError(
        f"{shared.sum():,} of {shared.size:,} {kind}s are in more than one part of the data "
        f"({', '.join(map(str, labels.names))} = {listing(whole[shared])}). Put all the rows of a {kind} in one part, "
        f"and give different {kind}s different labels."
    )
