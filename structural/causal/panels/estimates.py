"""The results of difference-in-differences."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from structural.causal.small_samples import RowwiseEstimate
from structural.numerics.linear import root
from structural.results import plots
from structural.results.intervals import tails
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 20_000


def largest_statistics(covariance: np.ndarray, seed: int) -> np.ndarray:
    """Draws of the largest of the rows' absolute z statistics, when every true value is zero."""
    spread = np.sqrt(np.diag(covariance))
    if not (varying := spread > 0).any():
        return np.zeros(1)
    correlation = covariance[np.ix_(varying, varying)] / np.outer(spread[varying], spread[varying])
    noise = np.random.default_rng(seed).standard_normal((len(correlation), _DRAWS))
    statistics = root(correlation) @ noise
    return np.abs(statistics, out=statistics).max(axis=0)


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EffectPath(RowwiseEstimate):
    """Effects by event time, cohort or period, with a band that covers all of them at once.

    Attributes:
        axis: What the rows are: `event_time`, `cohort` or `period`.
        average: The rows' average after treatment. Cohorts count by their size; times and periods count equally.
        reference: The event time against which the others are measured, whose row is zero by construction.
    """

    axis: str
    average: RowwiseEstimate
    reference: int | None = None
    seed: int = 0

    def band(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of the uniform band."""
        tails(level)
        critical = np.quantile(largest_statistics(self.covariance, self.seed), level)
        return self.interval(max(float(2 * special.ndtr(critical) - 1), level))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """The usual columns, with `band_lower` and `band_upper`. In an event study, `phase` labels each row."""
        lower, upper = self.band(level)
        table = super().summary(level).assign(band_lower=lower, band_upper=upper).rename_axis(self.axis)
        if self.axis != "event_time":
            return table
        phase = np.where(table.index >= 0, "after", np.where(table.index == self.reference, "reference", "before"))
        return table.assign(phase=phase)

    def headline(self, level: float = 0.95) -> list[str]:
        return self.average.headline(level)

    def plot(self, level: float = 0.95) -> "Figure":
        """Each effect with its own interval (thick) and the uniform band (thin)."""
        table = self.summary(level)
        figure, (panel,) = plots.new_figure(1, 3.8, width=7.0)
        by_event = self.axis == "event_time"
        places = np.array(self.names) if by_event else np.arange(len(table))
        colours = np.where(places < 0, plots.GREY, plots.INK)
        panel.axhline(0, color="black", linewidth=0.6)
        panel.vlines(places, table["band_lower"], table["band_upper"], colors=colours, linewidth=1)
        panel.vlines(places, table["lower"], table["upper"], colors=colours, linewidth=3)
        panel.scatter(places, self.values, 36, c=colours, zorder=3)
        if by_event:
            panel.axvline(-0.5, color=plots.ACCENT, linewidth=0.8, linestyle="--")
            panel.locator_params(axis="x", integer=True)
        else:
            shown = slice(None, None, -(-len(places) // 8))
            panel.set_xticks(places[shown], [plots.text(name) for name in self.names[shown]])
        if self.reference is not None:
            panel.scatter([self.reference], [0], 36, c="white", edgecolors="black", zorder=4, label="reference period")
            figure.legend(frameon=False, fontsize=9, loc="upper right")
        panel.set(xlabel="periods since first treatment" if by_event else self.axis, ylabel="effect")
        panel.set_title(f"{self.description}\n{level:.0%} intervals (thick), uniform band (thin)", loc="left", size=10)
        return figure


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DiDEstimate(RowwiseEstimate):
    """The average effect over all treated unit-periods.

    Attributes:
        pre_trend_p_value: For the hypothesis that every lead is zero; None if there are no leads to test.
    """

    paths: tuple[EffectPath, ...]
    cells: pd.DataFrame
    pre_trend_p_value: float | None

    def event_study(self) -> EffectPath:
        """Effects by periods since first treatment, which is time 0. Leads are relative to the last untreated one."""
        return self.paths[0]

    def by_cohort(self) -> EffectPath:
        """Each cohort's mean effect after its treatment."""
        return self.paths[1]

    def by_period(self) -> EffectPath:
        """In each period, the mean effect on the units treated by then."""
        return self.paths[2]

    def group_time(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each cohort and period: the usual columns, the `base` period, and the counts of units compared."""
        cells = self.cells
        reach = special.stdtrit(cells["degrees"], tails(level)[1]) * cells["stretch"] * cells["std_error"]
        table = cells.assign(lower=cells["estimate"] - reach, upper=cells["estimate"] + reach)
        columns = ["estimate", "std_error", "lower", "upper", "event_time", "base", "treated", "controls"]
        return table.set_index(["cohort", "period"])[columns]

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        paths = dict(zip(("event_study", "by_cohort", "by_period"), self.paths, strict=True))
        return {name: path.summary(level) for name, path in paths.items()} | {"group_time": self.group_time(level)}

    def plot(self, level: float = 0.95) -> "Figure":
        """The event study."""
        return self.event_study().plot(level)
