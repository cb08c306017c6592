"""The result of a regression discontinuity or kink design."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.causal.robust_sets import MomentTest
from structural.causal.small_samples import RowwiseEstimate
from structural.errors import DataError
from structural.results import plots
from structural.results.estimate import Estimate, critical_value
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RULE_OF_THUMB = 10.0


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RDEstimate(Estimate):
    """Conventional estimates and standard errors, with robust bias-corrected intervals, which are not centred on them.

    Attributes:
        robust: The bias-corrected estimates, with standard errors that count the correction's own noise.
        sides: For `below` and `above`: the `bandwidth`, the `bias_bandwidth`, all `rows`, and the `rows_used` and
            distinct `values_used` within the bandwidth.
        density: The test for a jump in the running variable's density; None if it has too few values.
        balance: The jump in each covariate, which should be zero; None without covariates.
        bins: The binned means behind the plot.
        curves: The fitted polynomials.
        labels: The names of the running variable, the outcome and any treatment.
    """

    robust: RowwiseEstimate
    sides: pd.DataFrame
    density: RowwiseEstimate | None
    balance: RowwiseEstimate | None
    bins: pd.DataFrame
    curves: pd.DataFrame
    cutoff: float
    labels: tuple[str, ...]
    test: MomentTest | None = None

    @property
    def first_stage_f(self) -> float:
        """The squared robust t statistic of the treatment's jump; infinite in a sharp design."""
        if self.test is None or self.robust.std_errors[-1] == 0:
            return np.inf
        return float((self.robust.values[-1] / (self.robust.std_errors[-1] * self.robust.stretch[-1])) ** 2)

    @property
    def weak(self) -> bool:
        """Whether the treatment jumps too little for the usual interval."""
        return self.first_stage_f < _RULE_OF_THUMB

    def anderson_rubin(self, level: float = 0.95) -> list[tuple[float, float]]:
        """The effects that cannot be rejected however little the treatment jumps: intervals, which may be unbounded."""
        if self.test is None:
            raise DataError("A sharp design has no first stage, so there is no Anderson-Rubin set. Use summary().")
        centre = self.test.moments[0, 0] / self.test.moments[1, 0]
        return self.test.accepted(level, centre, 2 * self.robust.std_error)

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The robust interval, or with a weak first stage the smallest that holds the Anderson-Rubin set."""
        lower, upper = self.robust.interval(level)
        if self.weak:
            pieces = self.anderson_rubin(level)
            lower[0], upper[0] = pieces[0][0], pieces[-1][1]
        return lower, upper

    @property
    def p_values(self) -> np.ndarray:
        p_values = self.robust.p_values
        if self.test is not None and self.weak:
            p_values[0] = self.test.p_values(np.zeros(1))[0]
        return p_values

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """`estimate`, `std_error`, the robust `lower`, `upper` and `p_value`, `bias_corrected`, `robust_std_error`."""
        return super().summary(level).assign(bias_corrected=self.robust.values, robust_std_error=self.robust.std_errors)

    def contrast(self, weights: Mapping[Any, float], name: str = "contrast") -> Estimate:
        """A weighted sum of the bias-corrected rows."""
        return self.robust.contrast(weights, name)

    def joint_p_value(self, *names: Any) -> float:
        """The Wald test that all the named bias-corrected rows are zero."""
        return self.robust.joint_p_value(*names)

    def draws(self, count: int = 4000, seed: int = 0) -> np.ndarray:
        """Draws around the bias-corrected estimates. They make no allowance for a weak first stage."""
        return self.robust.draws(count, seed)

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        checks = {"density": self.density, "balance": self.balance}
        summaries = {name: check.summary(level) for name, check in checks.items() if check is not None}
        return {"bandwidths": self.sides, **summaries}

    def plot(self, level: float = 0.95) -> "Figure":
        """Binned means with the fitted polynomials, for the outcome and any treatment, and the rows in each bin."""
        figure, panels = plots.new_figure(len(self.labels), 3.4, width=4.0)
        for panel, role, label in zip(panels, ("outcome", "treatment"), self.labels[1:], strict=False):
            self._draw_means(panel, role, level)
            panel.set_ylabel(plots.text(label))
        panels[0].set_title(f"Binned means, with {level:.0%} intervals", loc="left", fontsize=10)
        bins = self.bins
        panels[-1].bar(bins["start"], bins["rows"] / bins["width"], bins["width"], align="edge", color=plots.GREY)
        verdict = "" if self.density is None else f"; p = {self.density.p_value:.2g} for no jump"
        panels[-1].set_title(f"Rows per unit{verdict}", loc="left", fontsize=10)
        for panel in panels:
            panel.axvline(self.cutoff, color="black", linewidth=0.8, linestyle="--")
            panel.set_xlabel(plots.text(self.labels[0]))
        return figure

    def _draw_means(self, panel: "Axes", role: str, level: float) -> None:
        reach = critical_value(level) * self.bins[f"{role}_std_error"]
        panel.errorbar(self.bins["running"], self.bins[role], reach, fmt="o", color=plots.INK, ms=3.5, elinewidth=0.6)
        for _, curve in self.curves.groupby("side"):
            panel.plot(curve["running"], curve[role], color=plots.ACCENT, linewidth=2, zorder=3)
