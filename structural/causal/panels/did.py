"""Difference-in-differences under staggered adoption."""

from typing import Any

import numpy as np

from structural.causal.panels.adjustment import METHODS, Notes
from structural.causal.panels.adoption import Adoption, read_adoption
from structural.causal.panels.aggregation import MOST_JOINT_LEADS, Aggregator, row_fields
from structural.causal.panels.cells import Cell, Plan
from structural.causal.panels.estimates import DiDEstimate
from structural.causal.panels.tallies import Row
from structural.distributed.calls import collective
from structural.errors import DataError, listing, require_count, require_one_of
from structural.numerics.memory import require_memory
from structural.numerics.threads import progress_bar
from structural.results.result import Finding

_ALARM, _DOUBT = 0.01, 0.1
_UNUSED_SHARE = 0.05


@collective()
def did(
    data: Any,
    *,
    outcome: str,
    unit: str,
    period: str,
    first_treated: str,
    covariates: Any = (),
    controls: str = "never",
    method: str = "dr",
    cluster: str | None = None,
    weight: str | None = None,
    anticipation: int = 0,
    base_period: str = "universal",
    small_sample: bool = True,
    missing: str = "refuse",
    seed: int = 0,
) -> DiDEstimate:
    """The average effect on the treated, from each cohort's change against that of untreated units.

    Args:
        data: A pandas or polars data frame, with a row for each unit and period.
        outcome: The outcome's column.
        unit: The column of units.
        period: The column of periods: numbers, dates or pandas periods.
        first_treated: The column of each unit's first treated period; 0, empty or infinity if it has none.
        covariates: Columns on which trends may depend. They are read in each cohort's last untreated period.
        controls: The `"never"` treated, or all that are `"not_yet"` treated. With none of the first, the second serve.
        method: With covariates: doubly robust (`"dr"`), `"ipw"` or `"regression"`.
        cluster: A column of groups of units that may be dependent. By default each unit is its own.
        weight: A column of sampling weights, one for each unit.
        anticipation: How many periods before its first treated one a unit may already respond.
        base_period: Leads are relative to the last untreated period (`"universal"`), or each to the one before it
            (`"varying"`).
        small_sample: Widen intervals that rest on few units or clusters.
        missing: `"refuse"` missing values, or `"drop"` and count their rows.
        seed: For the simulation behind uniform bands.
    """
    require_one_of("controls", controls, ("never", "not_yet"))
    require_one_of("method", method, METHODS)
    require_one_of("base_period", base_period, ("universal", "varying"))
    require_count("anticipation", anticipation, 0)
    require_count("seed", seed, 0)
    keys = {"outcome": outcome, "unit": unit, "period": period, "first_treated": first_treated}
    roles = {"covariates": covariates, "cluster": cluster, "weight": weight}
    adoption = read_adoption(data, keys, roles, anticipation, missing)
    plan = Plan(
        controls == "not_yet" or adoption.first[-1] < adoption.never, base_period == "varying", anticipation, method
    )
    cells, notes = plan.cells(adoption), Notes()
    _require_room(adoption, cells)
    totals = Aggregator(adoption, plan, cells, small_sample, seed)
    with progress_bar("Comparing cohorts", len(cells)) as bar:
        for estimated in plan.estimate(adoption, cells, notes):
            totals.add(*estimated)
            bar.update()
    if not totals.cohorts:
        raise DataError(
            "No treated cohort can be compared with controls. That takes units that are still untreated after it "
            "adopts, both groups seen before and after, and two units or clusters in one of the groups."
        )
    overall, paths = totals.overall(), totals.paths()
    p_value, test = totals.pre_trend(paths[0])
    findings = [
        _trend_finding(p_value, test),
        *_sample_findings(adoption, overall, controls),
        *_note_findings(notes, plan),
    ]
    fit = DiDEstimate(
        description=f"Difference-in-differences against the {'not yet' if plan.not_yet else 'never'} treated",
        **row_fields({"att": overall}),
        observations=int(adoption.present.sum()),
        findings=(*findings, *_unused_findings(adoption, anticipation), *adoption.findings),
        assumptions=_assumptions(bool(adoption.feature_names), anticipation),
        paths=paths,
        cells=totals.table(),
        pre_trend_p_value=p_value,
    )
    fit.warn_of_problems()
    return fit


def _require_room(data: Adoption, cells: list[Cell]) -> None:
    rows = sum(len({getattr(cell, part) for cell in cells}) for part in ("event", "cohort", "period"))
    clusters = len(data.first) if data.clusters is None else data.clusters.max() + 1
    floats = (6 * rows + 2 * min(len(cells), MOST_JOINT_LEADS)) * clusters + 100 * len(cells) + 3 * rows**2
    require_memory(floats, f"{len(cells):,} cohort-period effects", "Use coarser periods, or a sample of the units.")


def _trend_finding(p_value: float | None, test: str) -> Finding:
    if p_value is None:
        return Finding("With one period before treatment, pre-trends cannot be tested.")
    if p_value < _ALARM:
        words = (
            f"Treated and control units were already moving apart before treatment (pre-trend p = {p_value:.2g}; "
            f"{test}). Look at plot(), and consider covariates=, anticipation= or causal.synthetic_did."
        )
        return Finding(words, problem=True)
    verdict = "casts some doubt on" if p_value < _DOUBT else "does not reject"
    return Finding(f"The pre-trend test {verdict} parallel trends: p = {p_value:.2g} ({test}).")


def _sample_findings(data: Adoption, overall: Row, controls: str) -> list[Finding]:
    treated = data.first[data.first < data.never]
    counts = f"{len(treated):,} treated units in {len(np.unique(treated)):,} cohorts"
    level = "unit" if data.clusters is None else f"{data.clusters.max() + 1:,} groups"
    findings = [Finding(f"{counts}, and {len(data.first) - len(treated):,} never treated. Errors cluster by {level}.")]
    if controls == "never" and len(treated) == len(data.first):
        findings.append(Finding("No unit is never treated, so those not yet treated are the controls."))
    if overall.placebo:
        words = (
            "One unit or cluster has most of the weight of the treated or the controls, so only placebo inference is "
            "possible: the interval takes it to be as noisy as the other group's. See also causal.synthetic_did."
        )
        findings.append(Finding(words, problem=True))
    elif np.isfinite(overall.degrees):
        findings.append(
            Finding(f"The interval is Student's t, with {overall.degrees:.3g} effective degrees of freedom.")
        )
    return findings


def _unused_findings(data: Adoption, anticipation: int) -> list[Finding]:
    treated = np.flatnonzero(data.first <= data.ticks[-1])
    unused = ~data.present[np.searchsorted(data.ticks, data.first[treated] - anticipation) - 1, treated]
    words = (
        f"{unused.sum():,} of {len(treated):,} treated units have no row in their last untreated period, so the "
        "estimate leaves them out. Fill that period in, or move it back with anticipation=."
    )
    return [Finding(words, problem=bool(unused.mean() > _UNUSED_SHARE))] if unused.any() else []


def _note_findings(notes: Notes, plan: Plan) -> list[Finding]:
    findings = []
    if notes.skipped:
        words = (
            f"{len(notes.skipped):,} treated cohort-periods are left out, for lack of treated units or controls seen "
            f"both then and in the last untreated period: {listing(notes.skipped, 3)}."
        )
        findings.append(Finding(words, problem=not plan.not_yet))
    if notes.collinear:
        findings.append(Finding(f"Dropped {listing(notes.collinear)} from comparisons where constant or collinear."))
    if notes.unweighted:
        words = f"The cohorts {listing(notes.unweighted)} are too small for a propensity score"
        findings.append(Finding(f"{words}, and are adjusted by regression alone."))
    if notes.unmatched:
        words = f"Over 5% of the units in the cohorts {listing(notes.unmatched)} resemble no control"
        findings.append(Finding(f"{words}, so their effects are extrapolated. Drop them, or some covariates.", True))
    return findings


def _assumptions(adjusted: bool, anticipation: int) -> tuple[str, ...]:
    alike = " with the same covariates" * adjusted
    early = f" more than {anticipation} periods" * bool(anticipation)
    return (
        f"Without treatment, each cohort's mean outcome would have moved in parallel with that of controls{alike}.",
        f"No unit responds{early} before its treatment, treatment does not stop, and it does not reach the controls.",
    )
