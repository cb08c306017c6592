"""The result of adjusting for covariates: the effect, with its overlap, balance and sensitivity."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.causal.adjustment.sensitivity import Sensitivity
from structural.errors import DataError
from structural.results import plots
from structural.results.estimate import Estimate
from structural.storable import storable
from structural.tables.frames import position

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AverageEffect(Estimate):
    """An `Estimate` with a row for each arm but the control. The weighted mean of `scores` is the estimate.

    Attributes:
        propensity: Each row's estimated chance of each arm, beside the arm that it `received`.
        balance: By covariate, the largest gap between an arm's mean and the control's, in standard deviations,
            `before` and `after` weighting.
    """

    propensity: pd.DataFrame | None = None
    received: np.ndarray | None = None
    balance: pd.DataFrame | None = None
    bias_scales: tuple[Estimate, ...] = ()

    def sensitivity(
        self, outcome_share: float = 0.03, treatment_share: float = 0.03, *, correlation: float = 1.0, arm: Any = None
    ) -> Sensitivity:
        """Bounds on the effect if a confounder was left out.

        Args:
            outcome_share: How much of the outcome's remaining variance the confounder explains.
            treatment_share: How much of the weights' mean square it accounts for. For a dose or overlap weights, this
                is its share of the treatment's remaining variance.
            correlation: How well the two line up; 1 is the worst case.
            arm: Which row, if there are several.
        """
        if not self.bias_scales:
            raise DataError("Sensitivity needs models of both outcome and treatment. Use aipw or partially_linear.")
        place = self.main if arm is None else position(arm, self.names, "row", "arm=")
        return Sensitivity(self.bias_scales[place], outcome_share, treatment_share, correlation)

    def plot_overlap(self) -> "Figure":
        """For each arm but the control, the chance of receiving it, among the rows of every arm."""
        if self.propensity is None or self.received is None:
            raise DataError("This estimator has no propensities. Use aipw, ipw or matching to see the overlap.")
        arms = list(self.propensity.columns)
        figure, axes = plots.new_figure(len(arms) - 1, 3.2)
        for panel, arm in zip(axes, arms[1:], strict=True):
            chances = self.propensity[arm].to_numpy()
            edges = np.histogram_bin_edges(chances, 40)
            for place, label in enumerate(arms):
                own = chances[self.received == place]
                colour = (plots.GREY, plots.INK, plots.ACCENT)[place] if place < 3 else None
                shares = np.histogram(own, edges)[0] / len(own)
                panel.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=f"Received {plots.text(label)}")
            panel.set(xlabel=f"Estimated chance of receiving {plots.text(arm)}", ylabel="Share of the arm's rows")
            panel.legend(frameon=False, fontsize=9)
        return figure

    def plot_balance(self) -> "Figure":
        """The gap between the arms in each covariate, before and after weighting, the widest first."""
        if self.balance is None or self.balance.empty:
            raise DataError("This estimate has no weights or no covariates, so there is no balance to show.")
        shown = self.balance.abs().sort_values("before", ascending=False).head(plots.MAX_ROWS)
        figure, (panel,) = plots.new_figure(1, 1.2 + 0.28 * len(shown))
        rows = np.arange(len(shown))
        panel.axvline(0.1, color=plots.GREY, linewidth=0.8, linestyle=":")
        panel.plot(shown["before"], rows, "o", color=plots.GREY, markerfacecolor="none", label="Before")
        panel.plot(shown["after"], rows, "o", color=plots.INK, label="After weighting")
        panel.set_yticks(rows, map(plots.text, shown.index))
        panel.set(xlabel="Gap between the arms, in standard deviations", ylim=(len(shown) - 0.5, -0.5))
        panel.legend(frameon=False, fontsize=9, loc="lower right")
        return figure

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {} if self.balance is None or self.balance.empty else {"balance": self.balance}
