"""A panel whose units adopt a treatment at different dates, checked and sorted by cohort."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.complete_rows import complete_rows
from structural.causal.learners import indicator_matrix
from structural.causal.panels.clock import Clock
from structural.causal.panels.panel import Panel, single_columns
from structural.causal.panels.periods import is_never, is_zero, plain, times_like
from structural.causal.samples import require_varying_outcome
from structural.errors import DataError, listing
from structural.numerics.memory import require_memory
from structural.results.result import Finding
from structural.tables.columns import column_names
from structural.tables.frames import as_frame
from structural.tables.sample import Sample, read_sample
from structural.tables.values import as_labels, row_locator


@dataclass(frozen=True, eq=False)
class Adoption:
    """Units are in order of adoption, the never treated last.

    Attributes:
        ticks: Each period on the clock.
        first: Each unit's first treated period on that clock; `never` if it has none that matters.
        cohort_names: The label of each such period, which need not be in the data.
        outcome: Periods by units, zero where `present` is false.
        features: Periods by covariates by units.
        clusters: Each unit's cluster; None if units are independent.
    """

    periods: pd.Index
    ticks: np.ndarray
    first: np.ndarray
    never: int
    cohort_names: dict[int, Any]
    outcome: np.ndarray
    present: np.ndarray
    features: np.ndarray
    feature_names: list[str]
    weights: np.ndarray
    clusters: np.ndarray | None
    findings: tuple[Finding, ...]

    def label(self, period: int) -> Any:
        return plain(self.periods[period])


def read_adoption(table: Any, keys: dict[str, Any], roles: dict[str, Any], anticipation: int, missing: str) -> Adoption:
    """`keys` names the outcome, unit, period and adoption date, and `roles` the covariates, cluster and weight."""
    frame = as_frame(table)
    outcome, unit, period, dated = single_columns(frame, **keys)
    named = {role: column_names(frame, names, role) for role, names in roles.items()}
    _require_covariates_throughout(frame, named["covariates"], unit, period, dated)
    used = [outcome, unit, period, *(name for names in named.values() for name in names)]
    frame, findings = complete_rows(frame, used, missing)
    sample, panel = read_sample(frame, outcome=outcome, **roles), Panel.of(frame, unit, period)
    require_varying_outcome(sample)
    clock = Clock(panel.periods)
    # Units that adopt soon after the last period are already anticipating.
    never = int(clock.ticks[-1]) + anticipation + 1
    first, cohort_names = _first_periods(frame[dated], panel, clock, never, findings)
    weights, clusters = np.ones(len(first)), None
    if named["weight"]:
        weights = panel.per_unit(sample.weights, named["weight"][0], "Give each unit one weight, such as its first.")
    if sample.clusters is not None and named["cluster"] != [unit]:
        clusters = panel.per_unit(sample.clusters, named["cluster"][0], "Each unit must stay in one cluster.")
    kept = _with_pre_period(first, first <= clock.ticks[-1], panel, dated, anticipation, findings) & (weights > 0)
    order = np.flatnonzero(kept)[np.argsort(first[kept].astype(np.min_scalar_type(never)), kind="stable")]
    features, names = _features(sample, panel, order)
    present = panel.present.take(order, axis=1)
    if not present.all():
        words = f"The panel is unbalanced: {np.mean(~present):.1%} of unit-periods have no row."
        findings.append(Finding(f"{words} Each comparison uses the units seen in both of its periods."))
    clusters = None if clusters is None else np.unique(clusters[order], return_inverse=True)[1]
    values = panel.grid(sample.outcome).take(order, axis=1)
    values[~present] = 0.0
    timing = clock.ticks, first[order], never, cohort_names
    notes = (*findings, *clock.findings())
    return Adoption(panel.periods, *timing, values, present, features, names, weights[order], clusters, notes)


def _first_periods(
    column: pd.Series, panel: Panel, clock: Clock, beyond: int, findings: list[Finding]
) -> tuple[np.ndarray, dict[int, Any]]:
    name, periods = str(column.name), panel.periods
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        codes, found = as_labels(column, row_locator(column.index), fold_case=False)
    else:
        codes, found = pd.factorize(column, use_na_sentinel=False)
    dates, subject = list(found), f"Column {name!r}"
    never, zero = (np.array([test(date) for date in dates]) for test in (is_never, is_zero))
    ticks, dated = np.full(len(dates), beyond), np.flatnonzero(~never & ~zero)
    ticks[dated], doubts = clock.locate([dates[place] for place in dated], subject)
    late = ~never & ~zero & (ticks >= beyond)
    if zero.any() and _zero_means_never(periods, never.any() or (periods[0] == 0 and late.any()), name, findings):
        never |= zero
    elif zero.any():
        ticks[zero] = clock.locate([0], subject)[0][0]
    remedy = "It must hold the unit's first treated period in every row, before treatment too, not a 0/1 indicator."
    # The many ways of writing "never" are one value.
    if never.sum() > 1:
        codes = np.where(never, never.argmax(), np.arange(len(dates)))[codes]
    chosen = panel.per_unit(codes, name, remedy)
    if count := np.count_nonzero(late[chosen]):
        findings.append(Finding(f"{count:,} units adopt after the last period, and count as never treated."))
    if len(dates) == 2 and zero.any() and dates[zero.argmin()] == 1 and len(periods) > 2:
        words = f"{subject} holds only 0 and 1. It is read as the first treated period, not as an indicator."
        findings.append(Finding(words, problem=True))
    findings += doubts
    unseen = np.flatnonzero(~never & ~np.isin(ticks, clock.ticks))
    names = {int(ticks[place]): times_like([dates[place]], periods, subject)[0] for place in unseen}
    names |= dict(zip(clock.ticks.tolist(), periods, strict=True))
    return np.minimum(ticks, beyond)[chosen], names


def _zero_means_never(periods: pd.Index, other_code: bool, name: str, findings: list[Finding]) -> bool:
    if periods.dtype.kind not in "iuf" or not periods[0] <= 0 <= periods[-1]:
        return True
    if periods[0] < 0 and not other_code:
        raise DataError(
            f"In {name!r}, 0 could mean never treated or treated from period 0. Write never treated as empty or "
            "infinity; if every unit is treated, shift the periods to start above 0."
        )
    if periods[0] == 0 and not other_code:
        findings.append(Finding(f"In {name!r}, 0 is read as never treated, although 0 is also the first period."))
    return not other_code


def _with_pre_period(
    first: np.ndarray, treated: np.ndarray, panel: Panel, name: str, anticipation: int, notes: list[Finding]
) -> np.ndarray:
    periods = panel.periods
    span = f"{plain(periods[0])} to {plain(periods[-1])}"
    if not treated.any():
        raise DataError(f"By column {name!r}, no unit is treated within the periods {span}. Check its values.")
    early = treated & (first <= anticipation)
    if (early == treated).all():
        raise DataError(
            f"There is no pre-period: by column {name!r}, every treated unit is treated from the start of {span}"
            f"{', counting anticipation' * bool(anticipation)}. It must hold each unit's first treated period, not a "
            "0/1 indicator, and the data must begin earlier."
        )
    if early.any():
        words = (
            f"Dropped {early.sum():,} units with no pre-period ({panel.units.name} = {listing(panel.units[early])}). "
            f"If they were never treated, write 0 or nothing in {name!r}."
        )
        notes.append(Finding(words, problem=True))
    return ~early


def _features(sample: Sample, panel: Panel, order: np.ndarray) -> tuple[np.ndarray, list[str]]:
    matrix, names = indicator_matrix(sample)
    require_memory(len(names) * panel.present.size, f"{len(names):,} covariates in this panel", "Use fewer.")
    features = np.empty((len(panel.periods), len(names), len(order)))
    for place, column in enumerate(matrix.T):
        features[:, place] = panel.grid(column).take(order, axis=1)
    return features, names


def _require_covariates_throughout(frame: pd.DataFrame, names: list[str], unit: str, period: str, dated: str) -> None:
    """Dropping these rows would silently lose a whole comparison."""
    for name in names:
        if not frame[name].hasnans:
            continue
        codes, dates = pd.factorize(frame[dated], use_na_sentinel=False)
        never = np.array([is_never(date) or is_zero(date) for date in dates])[codes]
        group = np.where(never, "never-treated control", "treated")
        known = frame[name].notna().groupby([group, frame[period].to_numpy()]).any()
        if not known.all():
            kind = known.index[~known][0][0]
            when = [plain(label) for which, label in known.index[~known] if which == kind]
            raise DataError(
                f"The covariate {name!r} is missing for all {kind} units in {period} {listing(when)}, so no comparison "
                f"can adjust for it there. Fill it with each {unit}'s value from before treatment, or leave it out."
            )
