"""Predictive checks: statistics of the data beside the same statistics of simulated data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.errors import listing
from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import quantiles, tails
from structural.results.result import Finding, Result
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(Result):
    """Whether data simulated from the prior or the posterior look like the observed data."""

    source: str
    statistics: tuple[str, ...]
    observed: np.ndarray
    simulated: np.ndarray

    @property
    def title(self) -> str:
        return f"{self.source.capitalize()} predictive check, {len(self.simulated):,} simulated data sets"

    @property
    def findings(self) -> tuple[Finding, ...]:  # type: ignore[override]
        # Many statistics are looked at, so the threshold is shared among them.
        p_value = self.summary()["p_value"]
        missed = p_value.index[p_value < 0.05 / len(p_value)]
        if missed.empty:
            return (Finding(f"The {self.source} reproduces every statistic that was checked."),)
        return (Finding(f"Data simulated from the {self.source} do not reproduce {listing(missed)}.", problem=True),)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per statistic: `observed`, the simulated median `estimate`, `lower`, `upper`, a two-sided `p_value`."""
        lower, middle, upper = quantiles(self.simulated, (tails(level)[0], 0.5, tails(level)[1]))
        tail = np.minimum((self.simulated <= self.observed).mean(0), (self.simulated >= self.observed).mean(0))
        columns = {"observed": self.observed, "estimate": middle, "lower": lower, "upper": upper}
        return pd.DataFrame(columns | {"p_value": np.minimum(1, 2 * tail)}, pd.Index(self.statistics, name="statistic"))

    def plot(self, level: float = 0.95) -> "Figure":
        """Each simulated interval on a scale of its own, with the observed value as a cross."""
        summary = self.summary(level).drop(columns="p_value")
        gaps = summary.sub(summary["estimate"], axis=0)
        reach = (gaps["upper"] - gaps["lower"]) / 2
        gaps = gaps.div(reach.where(reach > 0, gaps["observed"].abs()).replace(0.0, 1.0), axis=0)
        figure = plots.interval_figure(gaps, f"Simulated from the {self.source} ({level:.0%}), and observed (x)")
        observed = gaps["observed"].to_numpy()[: plots.MAX_ROWS]
        figure.axes[0].plot(observed, np.arange(observed.size), "x", color=plots.ACCENT, markersize=8, mew=2)
        figure.axes[0].set_xlabel("From the median, in half-widths of the interval", fontsize=9)
        return figure

    @property
    def idata(self) -> Any:
        """The simulated and observed statistics, labelled for ArviZ."""
        labels = {"statistic": coordinate(self.statistics)}
        simulated = xr.Dataset({"value": (("chain", "draw", "statistic"), self.simulated[None])}, labels)
        observed = xr.Dataset({"value": ("statistic", self.observed)}, labels)
        return to_arviz({f"{self.source}_predictive": simulated, "observed_data": observed})
