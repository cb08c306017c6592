"""A panel of states and actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError, listing
from structural.storable import storable
from structural.tables.frames import as_frame, column_name
from structural.tables.values import Locator, as_labels, as_numbers, is_categorical, refuse_missing, row_locator


@storable
@dataclass(frozen=True, eq=False)
class Column:
    """A column as each row's position in the distinct `labels`."""

    name: str
    codes: np.ndarray
    labels: pd.Index

    @property
    def values(self) -> pd.Index:
        return self.labels[self.codes]


@storable
@dataclass(frozen=True, eq=False)
class Panel:
    """Rows sorted by unit and period, with no gaps. `order` holds their positions in the user's table."""

    unit: Column
    period: Column
    states: dict[str, Column]
    action: Column
    increments: dict[str, np.ndarray]
    order: np.ndarray
    index: pd.Index

    @cached_property
    def is_first(self) -> np.ndarray:
        return np.diff(self.unit.codes, prepend=-1) != 0

    def locate(self, bad: np.ndarray) -> str:
        """Such as "3 of 4,329 rows (bus, month = (5297, 4), ...)"."""
        rows = np.flatnonzero(bad)[:4]
        unit, period = (column.labels[column.codes[rows]] for column in (self.unit, self.period))
        where = listing(list(zip(unit, period, strict=True)), 3)
        return f"{bad.sum():,} of {bad.size:,} rows ({self.unit.name}, {self.period.name} = {where})"


class DecisionData:
    """What each unit did in each period, and the state it was in when it chose. Rows may come in any order.

    Args:
        table: A pandas or polars DataFrame with a row per unit and period.
        unit: The column that identifies the decision maker. Standard errors are clustered by it.
        period: Whole numbers or evenly spaced dates. A unit's periods must follow one another without a gap.
        state: The state's column, a list of columns named like the model's state variables, or `{variable: column}`.
        action: The model's action labels, or their positions from 0.
        increment: A column with the grid steps that the state moved into this row, or `{variable: column}`. It is
            blank in a unit's first row. Left out, the steps are found from the states.
    """

    def __init__(
        self,
        table: Any,
        *,
        unit: str,
        period: str,
        state: str | Sequence[str] | Mapping[str, str],
        action: str,
        increment: str | Mapping[str, str] | None = None,
    ) -> None:
        frame = as_frame(table)
        locate = row_locator(frame.index)

        def column(name: Any, role: str) -> pd.Series:
            return frame[column_name(frame, name, f"{role}=")]

        units = _labels(column(unit, "unit"), locate, fold_case=False)
        periods, clock = _periods(column(period, "period"), locate)
        key = units.codes.astype(np.int64) * len(clock) + periods.codes
        order = np.arange(key.size) if (key[1:] >= key[:-1]).all() else np.argsort(key, kind="stable")

        def in_order(found: Column) -> Column:
            return Column(found.name, found.codes[order], found.labels)

        states = {name: in_order(_state(column(own, "state"), locate)) for name, own in _by_variable(state).items()}
        steps = {
            name: as_numbers(column(own, "increment"), locate)[order]
            for name, own in _increment_columns(increment, list(states)).items()
        }
        actions = in_order(_labels(column(action, "action"), locate, fold_case=True))
        self.panel = Panel(in_order(units), in_order(periods), states, actions, steps, order, frame.index)
        _require_consecutive(self.panel, clock)
        _require_whole_increments(self.panel)

    @classmethod
    def of(cls, panel: Panel) -> "DecisionData":
        data = cls.__new__(cls)
        data.panel = panel
        return data

    def to_frame(self) -> pd.DataFrame:
        """The unit, period, state and action columns, sorted by unit and period."""
        panel = self.panel
        return pd.DataFrame(
            {c.name: c.values for c in (panel.unit, panel.period, *panel.states.values(), panel.action)}
        )

    def __len__(self) -> int:
        return self.panel.order.size

    def __repr__(self) -> str:
        panel = self.panel
        return (
            f"DecisionData: {len(self):,} decisions by {len(panel.unit.labels):,} units; "
            f"state {listing(panel.states)}; actions {listing(panel.action.labels)}"
        )


def panel_of(data: Any) -> Panel:
    if not isinstance(data, DecisionData):
        raise DataError(
            f"Expected DecisionData, not {type(data).__name__}. "
            "Build it with dynamic.DecisionData(table, unit=..., period=..., state=..., action=...)."
        )
    return data.panel


def _by_variable(state: Any) -> Mapping[str, str]:
    names = [state] if isinstance(state, str | int) else state
    if not isinstance(names, Mapping | Sequence) or not names:
        raise DataError(f"state= takes a column's name, a list of names or a dictionary, not {state!r}.")
    return names if isinstance(names, Mapping) else {str(name): str(name) for name in names}


def _increment_columns(increment: Any, variables: list[str]) -> Mapping[str, str]:
    if increment is None:
        return {}
    columns = increment if isinstance(increment, Mapping) else dict.fromkeys(variables, increment)
    if not set(columns) <= set(variables) or (len(variables) > 1 and columns is not increment):
        raise DataError(f"increment= must say which of {listing(variables)} it belongs to, as {{variable: column}}.")
    return columns


def _labels(column: pd.Series, locate: Locator, *, fold_case: bool) -> Column:
    return Column(str(column.name), *as_labels(column, locate, fold_case=fold_case))


def _state(column: pd.Series, locate: Locator) -> Column:
    return _labels(column, locate, fold_case=not types.is_numeric_dtype(column) and is_categorical(column))


def _periods(column: pd.Series, locate: Locator) -> tuple[Column, np.ndarray]:
    """The periods in the order of time, and each one's count on a clock that ticks once a period."""
    found = _labels(column, locate, fold_case=False)
    clock = _clock(pd.Index(list(found.labels)) if found.labels.dtype == object else found.labels, found.name)
    if np.isnan(clock).any():
        refuse_missing(found.name, np.isnan(clock)[found.codes], locate)
    clock, first, merged = np.unique(clock, return_index=True, return_inverse=True)
    return Column(found.name, merged.astype(np.int32)[found.codes], found.labels[first]), clock


def _clock(labels: pd.Index, name: str) -> np.ndarray:
    if not isinstance(labels, pd.DatetimeIndex):
        numbers = pd.to_numeric(labels, errors="coerce").to_numpy(float)
        if np.isfinite(numbers).all() and (numbers == np.round(numbers)).all():
            return numbers
        try:
            text = labels.astype(str)
            quarters = text.str.fullmatch(r"\d{4}-?Q\d").all()
            days = text.str.split("/").str[0] if text.str.fullmatch(r"[\d-]{10}/[\d-]{10}").all() else text
            labels = pd.PeriodIndex(text, freq="Q").start_time if quarters else pd.to_datetime(days, format="ISO8601")
        except ValueError:
            raise DataError(
                f"Column {name!r} should hold whole numbers or dates such as 2024-01-31, but holds "
                f"{listing(labels, 3)}. Number the periods 0, 1, 2, ..."
            ) from None
    dates = pd.DatetimeIndex(labels).tz_localize(None)
    months = np.asarray(12 * dates.year + dates.month, np.int64)
    is_monthly = dates.day.nunique() == 1 or dates.is_month_end.all()
    ticks = months if is_monthly and np.unique(months).size == months.size else dates.asi8
    return (ticks - ticks.min()) / max(np.gcd.reduce(ticks - ticks.min()), 1)


def _require_consecutive(panel: Panel, clock: np.ndarray) -> None:
    step = np.where(panel.is_first, 1, np.diff(clock[panel.period.codes], prepend=0))
    unit, period = panel.unit.name, panel.period.name
    if (repeated := step == 0).any():
        raise DataError(
            f"Each {unit!r} needs one row per {period!r}, but a period is repeated in {panel.locate(repeated)}. "
            "Remove the duplicates, or give units that share an identifier their own."
        )
    if (skipped := step > 1).any():
        raise DataError(
            f"A unit's periods must follow one another, but one or more are skipped before {panel.locate(skipped)}. "
            f"Fill in the missing rows, give the rows after a gap a new {unit!r}, or number the periods 0, 1, 2, ..."
        )


def _require_whole_increments(panel: Panel) -> None:
    for variable, steps in panel.increments.items():
        if (bad := (np.isinf(steps) | (steps != np.round(steps))) & ~(panel.is_first & np.isnan(steps))).any():
            raise DataError(
                f"The increment of {variable!r} must be a whole number of grid steps, but is missing or fractional in "
                f"{panel.locate(bad)}. It may be blank only in a unit's first row."
            )
