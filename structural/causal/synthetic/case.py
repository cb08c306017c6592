"""A few treated units and the donors that stand in for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from structural.causal.panels.clock import Clock
from structural.causal.panels.panel import Panel, single_columns
from structural.causal.panels.periods import is_never, plain
from structural.errors import DataError, listing, require_one_of
from structural.results.result import Finding
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame, position

_LEAST_DONORS = 3
_LEAST_BEFORE = 2


class Assignment(NamedTuple):
    """Positions of treated units, of the first treated period of each, and of donors; real or placebo."""

    treated: np.ndarray
    starts: np.ndarray
    donors: np.ndarray


class Imputed(NamedTuple):
    """The treated units' untreated outcomes, by unit or for their mean, and what made them."""

    untreated: np.ndarray
    weights: np.ndarray | None = None
    time_weights: np.ndarray | None = None
    rank: int | None = None


Imputer = Callable[[Assignment], Imputed]


@dataclass(frozen=True, eq=False)
class Case:
    """`values` is units by periods, with NaN where the outcome is unknown."""

    frame: pd.DataFrame
    panel: Panel
    outcome: str
    values: np.ndarray
    actual: Assignment
    findings: tuple[Finding, ...]

    @property
    def start(self) -> int:
        return int(self.actual.starts.min())


def read_grid(frame: pd.DataFrame, panel: Panel, name: str) -> np.ndarray:
    """A column of numbers as units by periods."""
    reading = Covariates((name,), {}, allow_missing=True)
    return np.ascontiguousarray(panel.grid(reading.read(frame)[:, 0]).T)


def read_case(table: Any, keys: dict[str, Any], treated: Any, start: Any, donors: Any, missing: str | None) -> Case:
    """`keys` names the outcome, unit and period. Without a rule for `missing`, gaps and several starts are allowed."""
    frame = as_frame(table)
    outcome, unit, period = single_columns(frame, **keys)
    panel = Panel.of(frame, unit, period)
    if isinstance(treated, str) and treated in frame.columns and treated not in panel.units:
        raise DataError(f"treated= takes the treated units' labels in {unit!r}, not the name of a column.")
    chosen = _units(treated, panel, "treated=")
    pool = np.setdiff1d(np.arange(len(panel.units)) if donors is None else _units(donors, panel, "donors="), chosen)
    values, (starts, doubts) = read_grid(frame, panel, outcome), _starts(start, chosen, panel)
    if missing is None:
        pool, findings = _with_gaps(values, Assignment(chosen, starts, pool), panel)
    elif np.ptp(starts):
        raise DataError("These weights need one start for all. Use causal.matrix_completion or causal.did instead.")
    else:
        pool, findings = _without_gaps(values, Assignment(chosen, starts, pool), panel, missing)
    if len(pool) < _LEAST_DONORS:
        raise DataError(
            f"There are {len(pool)} untreated units to compare with, and at least {_LEAST_DONORS} are needed."
        )
    if np.nanmax(values[pool]) == np.nanmin(values[pool]):
        raise DataError(f"The outcome {outcome!r} is the same in every row of the donors, so they predict nothing.")
    # Folds and resamples go by position, so units are ordered by their outcomes and not by their labels.
    first, second = (np.argsort(np.nansum(values[units], axis=1), kind="stable") for units in (chosen, pool))
    actual = Assignment(chosen[first], starts[first], pool[second])
    return Case(frame, panel, outcome, values, actual, (*doubts, *findings))


def _units(wanted: Any, panel: Panel, asker: str) -> np.ndarray:
    labels = list(wanted) if types.is_list_like(wanted) else [wanted]
    if not labels:
        raise DataError(f"{asker} is empty. Name at least one unit.")
    exact = panel.units.get_indexer(pd.Index(labels, dtype=object))
    pairs = zip(exact, labels, strict=True)
    return np.unique([place if place >= 0 else position(label, panel.units, "unit", asker) for place, label in pairs])


def _starts(start: Any, chosen: np.ndarray, panel: Panel) -> tuple[np.ndarray, list[Finding]]:
    dates = [start] * len(chosen)
    if isinstance(start, Mapping | pd.Series):
        given = {position(label, panel.units, "unit", "start="): date for label, date in start.items()}
        if set(given) != set(chosen):
            raise DataError("start= must give a period for each unit in treated=, and for no other.")
        dates = [given[unit] for unit in chosen]
    if any(types.is_list_like(date) or is_never(date) for date in dates):
        raise DataError(f"start= is the first treated period, such as {plain(panel.periods[-1])}, not {start!r}.")
    clock = Clock(panel.periods)
    ticks, doubts = clock.locate(dates, "start=")
    starts = np.searchsorted(clock.ticks, ticks)
    span = f"The periods run from {plain(panel.periods[0])} to {plain(panel.periods[-1])}"
    if starts.min() < _LEAST_BEFORE:
        found = "only one pre-period" if starts.min() else "no pre-period"
        raise DataError(f"{span}, so start= leaves {found}. At least {_LEAST_BEFORE} are needed: add earlier periods.")
    if starts.max() == len(panel.periods):
        raise DataError(f"{span}, so start= leaves no treated period. Give the first period of treatment.")
    return starts, doubts


def _without_gaps(values: np.ndarray, actual: Assignment, panel: Panel, rule: str) -> tuple[np.ndarray, list[Finding]]:
    require_one_of("missing", rule, ("refuse", "drop"))
    needed = np.isin(np.arange(len(values)), [*actual.treated, *actual.donors] if rule == "refuse" else actual.treated)
    if (gaps := np.flatnonzero((np.isnan(values) & needed[:, None]).T)).size:
        raise DataError(
            f"The outcome is missing in {gaps.size:,} unit-periods: {panel.describe(gaps)}. Fill them in, leave out "
            "incomplete donors with missing='drop', or use causal.matrix_completion, which allows gaps."
        )
    return _keeping(actual.donors, ~np.isnan(values[actual.donors]).any(axis=1), panel, "with missing outcomes")


def _with_gaps(values: np.ndarray, actual: Assignment, panel: Panel) -> tuple[np.ndarray, list[Finding]]:
    known, periods = ~np.isnan(values), np.arange(len(panel.periods))
    before = periods < actual.starts[:, None]
    short = ((known[actual.treated] & before).sum(axis=1) < _LEAST_BEFORE) | ~(known[actual.treated] & ~before).any(
        axis=1
    )
    if short.any():
        raise DataError(
            f"The treated units {listing(panel.units[actual.treated[short]])} lack a pre-period or a treated period. "
            f"Each needs {_LEAST_BEFORE} outcomes before its start and one from then on. Leave them out of the table."
        )
    seen = known[actual.donors]
    usable = (seen[:, : actual.starts.min()].sum(axis=1) >= _LEAST_BEFORE) & seen[:, actual.starts.max() :].any(axis=1)
    pool, findings = _keeping(actual.donors, usable, panel, "that are not seen both before and after the start")
    if len(pool) >= _LEAST_DONORS and (thin := known[pool].sum(axis=0) < 2).any():
        when = listing([plain(period) for period in panel.periods[thin]])
        raise DataError(f"Fewer than two donors have an outcome in {panel.periods.name} {when}. Drop these periods.")
    if gaps := np.count_nonzero(~known[[*actual.treated, *pool]]):
        findings.append(Finding(f"{gaps:,} unit-periods have no outcome, and are left out of the fit and the mean."))
    return pool, findings


def _keeping(donors: np.ndarray, kept: np.ndarray, panel: Panel, reason: str) -> tuple[np.ndarray, list[Finding]]:
    words = f"Dropped {np.sum(~kept):,} donors {reason}: {listing(panel.units[donors[~kept]])}."
    return donors[kept], [] if kept.all() else [Finding(words)]
