"""Cohort-period effects gathered by event time, cohort and period, and the test of their leads."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from structural.causal.panels.adoption import Adoption
from structural.causal.panels.cells import Cell, Plan
from structural.causal.panels.estimates import EffectPath, largest_statistics
from structural.causal.panels.periods import plain
from structural.causal.panels.tallies import Row, Tally, pooled
from structural.causal.small_samples import RowwiseEstimate
from structural.errors import listing
from structural.results.estimate import Estimate
from structural.results.result import Finding

_CLUSTERS_PER_LEAD = 20
_LEAST_CLUSTERS = 40
MOST_JOINT_LEADS = 100


def row_fields(rows: dict[Any, Row]) -> dict[str, Any]:
    """The fields of a `RowwiseEstimate`."""
    values, influence, degrees, stretch, _ = map(np.array, zip(*rows.values(), strict=True))
    fields = {"names": tuple(rows), "values": values, "covariance": influence @ influence.T}
    return fields | {"degrees": degrees, "stretch": stretch}


class Aggregator:
    """Takes in one cell at a time, so that memory grows with the rows reported and not with the cells."""

    def __init__(self, data: Adoption, plan: Plan, cells: list[Cell], small_sample: bool, seed: int) -> None:
        self.data, self.plan, self.small_sample, self.seed = data, plan, small_sample, seed
        self.events: dict[int, Tally] = {}
        self.cohorts: dict[int, Tally] = {}
        self.periods: dict[int, Tally] = {}
        self.spans: Counter[int] = Counter()
        self.records: list[dict[str, Any]] = []
        self._lead_counts = Counter(cell.cohort for cell in cells if cell.lead)
        self._leads: dict[int, Row] | None = {} if self._lead_counts.total() <= MOST_JOINT_LEADS else None

    def add(self, cell: Cell, tally: Tally, counts: tuple[int, int]) -> None:
        groups = [(self.events, cell.event)]
        if cell.event >= 0:
            groups += [(self.cohorts, cell.cohort), (self.periods, cell.period)]
            self.spans[cell.cohort] += 1
        for tallies, key in groups:
            if key in tallies:
                tallies[key].add(tally)
            else:
                tallies[key] = tally.scaled(1.0)
        row = tally.row(self.small_sample)
        labels = {"cohort": self.data.cohort_names[cell.cohort], "period": cell.period, "base": cell.base}
        record = {"estimate": row.value, "std_error": np.linalg.norm(row.influence), "event_time": cell.event}
        record |= {"degrees": row.degrees, "stretch": row.stretch}
        self.records.append(labels | record | dict(zip(("treated", "controls"), counts, strict=True)))
        if cell.lead and self._leads is not None:
            self._leads[len(self._leads)] = row
            treated = max(_LEAST_CLUSTERS, _CLUSTERS_PER_LEAD * self._lead_counts[cell.cohort])
            controls = max(_LEAST_CLUSTERS, _CLUSTERS_PER_LEAD * max(self._lead_counts.values()))
            if (np.round(tally.sizes) < (treated, controls)).any():
                self._leads = None

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.records)
        return table.assign(**{name: self.data.periods[table[name]] for name in ("period", "base")})

    def overall(self) -> Row:
        return pooled(list(self.cohorts.values())).row(self.small_sample)

    def paths(self) -> tuple[EffectPath, ...]:
        reference = None if self.plan.varying else -1 - self.plan.anticipation
        against = "each lead against the period before it" if reference is None else f"relative to time {reference}"
        events = self._rows(self.events)
        if reference is not None:
            events = dict(sorted(({reference: Row(0.0, 0 * next(iter(events.values())).influence)} | events).items()))
        cohorts = {plain(self.data.cohort_names[key]): row for key, row in self._rows(self.cohorts).items()}
        periods = {self.data.label(key): row for key, row in self._rows(self.periods).items()}
        by_size = pooled(list(self.cohorts.values()), [1 / self.spans[cohort] for cohort in self.cohorts])
        after = [tally for event, tally in self.events.items() if event >= 0]
        return (
            self._path(f"Event study, {against}", "event_time", events, _evenly(after), reference),
            self._path("Effect by cohort", "cohort", cohorts, by_size),
            self._path("Effect by period", "period", periods, _evenly(list(self.periods.values()))),
        )

    def pre_trend(self, study: EffectPath) -> tuple[float | None, str]:
        """Wald's test of every cohort's leads where cohorts are large enough for it, or else of the largest lead."""
        cells = [record["estimate"] for record in self.records if record["event_time"] < -self.plan.anticipation]
        if cells and np.abs(cells).max() <= 1e-12 * np.abs(self.data.outcome[[0, -1]]).max():
            return 1.0, "every lead is zero"
        if self._leads:
            joint = RowwiseEstimate(description="", **row_fields(self._leads))
            return Estimate.joint_p_value(joint), f"Wald test of {len(self._leads)} cohort-period leads"
        leads = (np.array(study.names) < -self.plan.anticipation) & (study.std_errors > 0)
        if not leads.any():
            return None, ""
        smallest = study.p_values[leads].min()
        simulated = np.mean(
            largest_statistics(study.covariance[np.ix_(leads, leads)], self.seed) >= -special.ndtri(smallest / 2)
        )
        p_value = np.clip(simulated, smallest, leads.sum() * smallest)
        return float(p_value), f"largest of {leads.sum()} event-study leads"

    def _rows(self, tallies: dict[int, Tally]) -> dict[int, Row]:
        return {key: tallies[key].row(self.small_sample) for key in sorted(tallies)}

    def _path(
        self, words: str, axis: str, rows: dict[Any, Row], mean: Tally, reference: int | None = None
    ) -> EffectPath:
        average = RowwiseEstimate(description=words, **row_fields({"average": mean.row(self.small_sample)}))
        lone = [name for name, row in rows.items() if row.placebo]
        note = f"The rows {listing(lone)} rest on one treated or control cluster, so their errors are placebo errors."
        return EffectPath(
            description=words,
            **row_fields(rows),
            main=next(place for place, name in enumerate(rows) if axis != "event_time" or name >= 0),
            findings=(Finding(note if lone else "Every row compares several treated clusters with several controls."),),
            axis=axis,
            average=average,
            reference=reference,
            seed=self.seed,
        )


def _evenly(tallies: list[Tally]) -> Tally:
    return pooled(tallies, [1 / tally.mass for tally in tallies], fixed_shares=True)
