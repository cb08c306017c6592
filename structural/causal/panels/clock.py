"""Time in whole steps, so that absent periods count and any date has a place."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.panels.periods import plain, times_like
from structural.errors import listing
from structural.results.result import Finding

# Of a step: wide enough for dates stored in single precision.
_TOLERANCE = 0.01
_CALENDAR_CODE = r"(19|20)\d\d([1-4]|[0-5]\d|[01]\d[0-3]\d)"


@dataclass(frozen=True, eq=False)
class Clock:
    """The first period is tick 0. Irregular periods, and codes such as 202012 and 202101, are simply numbered."""

    periods: pd.Index

    @cached_property
    def ticks(self) -> np.ndarray:
        return np.round(self._steps(self.periods)).astype(np.int64)

    def locate(self, dates: list[Any], subject: str) -> tuple[np.ndarray, list[Finding]]:
        """The tick of the period that holds each date. Where that is not clear, the next tick, with a warning."""
        if not dates:
            return np.zeros(0, np.int64), []
        times = times_like(dates, self.periods, subject)
        steps = np.clip(self._steps(times), -1, 2**40)
        if self._unit == "month" and self._step and (self.periods.day == 1).all():
            return np.floor(steps + _TOLERANCE).astype(np.int64), []
        ticks = np.ceil(steps - _TOLERANCE).astype(np.int64)
        unclear = (ticks - steps > _TOLERANCE) & (ticks > 0) & (ticks <= self.ticks[-1])
        if not unclear.any() or (self._unit == "month" and self.periods.is_month_end.all()):
            return ticks, []
        words = (
            f"{subject} holds {listing([plain(time) for time in times[unclear]], 3)}, between two periods, and is "
            "counted from the later. If the earlier was partly treated, the estimate is biased: name it instead."
        )
        return ticks, [Finding(words, problem=True)]

    def findings(self) -> list[Finding]:
        if self._step is None:
            return [Finding("The periods are not evenly spaced, so event time simply counts those in the data.")]
        absent = self.ticks[-1] + 1 - len(self.ticks)
        return [Finding(f"{absent:,} periods are absent from the data, and count in event time.")] if absent else []

    @cached_property
    def _unit(self) -> str:
        periods = self.periods
        if not isinstance(periods, pd.DatetimeIndex):
            return "period" if isinstance(periods, pd.PeriodIndex) else "number"
        if (gap := np.diff(self._days(periods)).astype(int).min()) == 0:
            return "second"
        if gap >= 28 and np.ptp(periods.day) <= 3 and (np.diff(periods.month + 12 * periods.year) > 0).all():
            return "month"
        return "weekday" if gap == 1 and (periods.day_of_week < 5).all() else "day"

    @cached_property
    def _counts(self) -> np.ndarray:
        return self._count(self.periods)

    @cached_property
    def _step(self) -> float | None:
        gaps, span = np.diff(self._counts), np.ptp(self._counts)
        if self._unit == "number" and np.ptp(gaps) and self.periods.astype(str).str.fullmatch(_CALENDAR_CODE).all():
            return None
        step = span / np.round(span / gaps.min())
        return step if np.abs(gaps / step - np.round(gaps / step)).max() < _TOLERANCE / 2 else None

    def _steps(self, times: pd.Index) -> np.ndarray:
        counts, known = self._count(times), self._counts
        if self._step is not None:
            return (counts - known[0]) / self._step
        beyond = np.maximum(counts - known[-1], 0) / np.diff(known).min()
        return np.interp(counts, known, np.arange(len(known)), left=-1) + beyond

    def _count(self, times: pd.Index) -> np.ndarray:
        if self._unit == "month":
            return np.asarray(12 * times.year + times.month, float)
        if self._unit == "weekday":
            return np.busday_count("1900-01-01", self._days(times)).astype(float)
        if self._unit == "day":
            return self._days(times).astype(float)
        if self._unit == "second":
            return np.asarray((times - self.periods[0]).total_seconds())
        return np.asarray(times.asi8 if self._unit == "period" else times, float)

    @staticmethod
    def _days(times: pd.Index) -> np.ndarray:
        return times.tz_localize(None).to_numpy().astype("datetime64[D]")
