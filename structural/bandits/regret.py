"""The result of a simulation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.bandits.memory import log_frame
from structural.bandits.reading import Layout
from structural.errors import DataError, show
from structural.results import plots
from structural.results.estimate import Estimate, critical_value
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Finding
from structural.results.sentences import interval_words, rounded
from structural.storable import storable
from structural.tables.frames import position

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = (plots.INK, plots.ACCENT, "#4f9a6a", "#d9972b", "#7a5aa6", "#3aa6b9", plots.GREY)


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regret(Estimate):
    """Each agent's mean cumulative regret: the expected reward that it lost by not always playing the best arm.

    The runs are paired, so `contrast({"b": 1, "a": -1})` compares two agents more sharply than their intervals do.

    Attributes:
        steps: The steps at which regret was recorded.
        curves: Cumulative regret by agent, run and recorded step.
    """

    steps: np.ndarray
    curves: np.ndarray
    layouts: tuple[Layout, ...]
    logs: np.ndarray | None

    @classmethod
    def of(
        cls,
        names: tuple[Any, ...],
        steps: np.ndarray,
        curves: np.ndarray,
        layouts: tuple[Layout, ...],
        logs: np.ndarray | None,
    ) -> "Regret":
        final, runs = curves[..., -1], curves.shape[1]
        return cls(
            description=f"Mean regret after {steps[-1]:,} steps, over {runs:,} runs",
            names=names,
            values=final.mean(axis=1),
            covariance=np.cov(final) / runs,
            main=int(final.mean(axis=1).argmin()),
            degrees_of_freedom=runs - 1,
            findings=(Finding("Intervals are for the mean over runs. A single run varies more: see `worst`."),),
            steps=steps,
            curves=curves,
            layouts=layouts,
            logs=logs,
        )

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """By agent: mean regret with its interval, the `worst` run's, and `late`, a step's in the last tenth."""
        start = int(0.9 * (len(self.steps) - 1))
        late = (self.curves[..., -1] - self.curves[..., start]).mean(axis=1) / (self.steps[-1] - self.steps[start])
        table = super().summary(level)[COLUMNS].rename_axis("agent")
        return table.assign(worst=self.curves[..., -1].max(axis=1), late=late)

    def headline(self, level: float = 0.95) -> list[str]:
        best, *others = np.argsort(self.values, kind="stable")
        sentences = super().headline(level)
        for other in others:
            gap = self.contrast({self.names[other]: 1, self.names[best]: -1})
            (lower,), (upper,) = gap.interval(level)
            interval = interval_words(gap.estimate, lower, upper, level)
            sentences.append(f"{show(self.names[other])} loses {rounded(gap.estimate)} more{interval}.")
        return sentences

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {
            "regret by step": pd.DataFrame(self.curves.mean(axis=1).T, pd.Index(self.steps, name="step"), self.names)
        }

    def plot(self, level: float = 0.95) -> "Figure":
        """Mean cumulative regret. The dark band is its interval, and the light one holds that share of the runs."""
        figure, (panel,) = plots.new_figure(1, 3.8)
        lines, critical = [], critical_value(level, self.degrees_of_freedom)
        for place, runs in enumerate(self.curves):
            colour, mean = _COLOURS[place % len(_COLOURS)], runs.mean(axis=0)
            reach = critical * runs.std(axis=0, ddof=1) / np.sqrt(len(runs))
            panel.fill_between(self.steps, *quantiles(runs, tails(level)), color=colour, alpha=0.07, linewidth=0)
            panel.fill_between(self.steps, mean - reach, mean + reach, color=colour, alpha=0.3, linewidth=0)
            lines += panel.plot(self.steps, mean, color=colour, linestyle="-" if place < len(_COLOURS) else "--")
        panel.legend(lines, [plots.text(name) for name in self.names], frameon=False, fontsize=9, loc="upper left")
        panel.set(xlabel="Step", ylabel="Cumulative regret", xlim=(0, self.steps[-1]), ylim=(0, None))
        title = f"Mean regret with its {level:.0%} interval (dark), and {level:.0%} of runs (light)"
        panel.set_title(title, loc="left", fontsize=10)
        return figure

    def log(self, agent: Any = None, run: int = 0) -> pd.DataFrame:
        """One run's log, as a live agent would have kept it. `agent` is its name, if there are several."""
        if self.logs is None:
            raise DataError("The logs were not kept. Simulate with keep_logs=True.")
        place = 0 if agent is None and len(self.names) == 1 else position(agent, self.names, "agent", "log")
        return log_frame(self.logs[place, position(run, range(self.logs.shape[1]), "run", "log")], self.layouts[place])

    @property
    def idata(self) -> Any:
        """Cumulative regret by agent and step, with each run as a draw."""
        regret = ("chain", "draw", "agent", "step"), self.curves.swapaxes(0, 1)[None]
        labels = {"agent": coordinate(self.names), "step": self.steps}
        return to_arviz({"posterior": xr.Dataset({"regret": regret}, labels)})
