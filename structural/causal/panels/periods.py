"""Periods written as numbers, dates or pandas periods."""

import datetime
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show
from structural.tables.values import MISSING, as_labels, refuse_missing, row_locator

_YEARS = (1000, 3000)


def read_periods(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among the distinct periods, and those periods in order of time."""
    locate = row_locator(column.index)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        return as_labels(column, locate, fold_case=False)
    codes, found = pd.factorize(column)
    merged, periods = pd.factorize(_as_times(found, f"Column {column.name!r}"), sort=True)
    codes = np.append(merged, -1)[codes]
    if (codes < 0).any():
        refuse_missing(str(column.name), codes < 0, locate)
    if periods.dtype.kind == "f" and (periods == np.round(periods)).all():
        periods = periods.astype(np.int64)
    return codes, periods


def is_never(value: Any) -> bool:
    """Whether an adoption date is empty or infinite."""
    if isinstance(value, str):
        return value.strip().lower() in MISSING | {"inf", "infinity", "never", "nat"}
    return bool(pd.isna(value) or (isinstance(value, Real) and value == np.inf))


def is_zero(value: Any) -> bool:
    return value.strip() in ("0", "0.0") if isinstance(value, str) else isinstance(value, Real) and value == 0


def times_like(dates: list[Any], periods: pd.Index, subject: str) -> pd.Index:
    """Dates, written as the periods are."""
    return _like(_as_times(dates, subject), periods, subject)


def plain(period: Any) -> Any:
    """A period as it should be printed: a date without its midnight."""
    return period.date() if isinstance(period, pd.Timestamp) and period == period.normalize() else period


def on_axis(periods: pd.Index) -> pd.Index:
    """Periods as Matplotlib can place them."""
    return periods.to_timestamp() if isinstance(periods, pd.PeriodIndex) else periods


def _as_times(values: Any, subject: str) -> pd.Index:
    times = pd.Index(list(values))
    if isinstance(times, pd.PeriodIndex | pd.DatetimeIndex) or times.dtype.kind in "iuf":
        return times
    try:
        if all(isinstance(value, datetime.date) for value in times):
            return pd.DatetimeIndex(times)
        words = times.astype(str).str.strip()
        if (numbers := pd.to_numeric(words, errors="coerce")).notna().all():
            return numbers
        if words.str.fullmatch(r"\d{4}-?[Qq][1-4]").all():
            return pd.PeriodIndex(words, freq="Q")
        if words.str.fullmatch(r"\d{4}-\d\d").all():
            return pd.PeriodIndex(words, freq="M")
        return pd.to_datetime(words, format="ISO8601")
    except (ValueError, TypeError):
        raise DataError(
            f"{subject} holds {listing(times, 3)}, whose order in time is not clear. Use numbers, dates, pandas "
            "periods, or text such as '2020-03-31', '2020-03' or '2020Q1'."
        ) from None


def _like(times: pd.Index, periods: pd.Index, subject: str) -> pd.Index:
    numeric, dated = times.dtype.kind in "iuf", periods.dtype.kind not in "iuf"
    if numeric and not dated:
        return times
    if not dated or (numeric and not times.isin(range(*_YEARS)).all()):
        raise DataError(
            f"{subject} holds {show(plain(times[0]))}, but the periods are written like {show(plain(periods[0]))}. "
            "Write both the same way."
        )
    if isinstance(times, pd.PeriodIndex) and isinstance(periods, pd.PeriodIndex):
        return times.asfreq(periods.freq, "start")
    times = pd.to_datetime(times.astype(int).astype(str), format="%Y") if numeric else on_axis(times)
    if isinstance(periods, pd.PeriodIndex):
        return times.tz_localize(None).to_period(periods.freq)
    return times.tz_convert(periods.tz) if times.tz and periods.tz else times.tz_localize(periods.tz)
