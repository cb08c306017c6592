"""How far an omitted confounder could move an estimate (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis, 2022)."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from structural.errors import DataError
from structural.results import plots
from structural.results.estimate import Estimate, critical_value
from structural.results.result import Result
from structural.results.sentences import interval_words, rounded
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Result):
    """Bounds on an effect, if a confounder of a given strength was left out.

    Attributes:
        parts: The effect, and the `scale` of its bias: the root of the outcome's residual variance times the mean
            square of the weights on the residuals.
    """

    parts: Estimate
    outcome_share: float
    treatment_share: float
    correlation: float
    findings = ()

    def __post_init__(self) -> None:
        for name in ("outcome_share", "treatment_share", "correlation"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not (
                0 <= float(value) < 1 or (name == "correlation" and abs(float(value)) <= 1)
            ):
                raise DataError(f"{name}= is a fraction between 0 and 1, such as 0.03, not {value!r}.")

    @property
    def title(self) -> str:
        return (
            f"Bounds if a confounder explains {100 * self.outcome_share:g}% of what is left of the outcome and "
            f"{100 * self.treatment_share:g}% of the treatment"
        )

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """The rows `lower_bound` and `upper_bound`, each with its own interval."""
        return self._bounds(self.outcome_share, self.treatment_share).summary(level).drop(columns="p_value")

    def robustness_value(self, level: float | None = None) -> float:
        """The share of both that would take the estimate to zero; with `level`, the near end of its interval."""
        effect = self.parts.values[0]
        reach = 0.0 if level is None else critical_value(level, self.parts.degrees_of_freedom)

        def nearest(share: float) -> float:
            bounds, side = self._bounds(share, share), int(effect < 0)
            return np.sign(effect) * bounds.values[side] - reach * bounds.std_errors[side]

        if nearest(0.0) <= 0:
            return 0.0
        return 1.0 if nearest(1 - 1e-12) > 0 else brentq(nearest, 0.0, 1 - 1e-12, xtol=1e-14)

    def headline(self, level: float = 0.95) -> list[str]:
        low, high = (row for _, row in self.summary(level).iterrows())
        interval = interval_words(0.0, low["lower"], high["upper"], level)
        return [
            f"{self.title}: {rounded(low['estimate'])} to {rounded(high['estimate'])}{interval}.",
            f"One that explained {self.robustness_value():.1%} of both could account for the whole estimate.",
        ]

    def plot(self, level: float = 0.95) -> "Figure":
        """The bounds and their interval as the confounder's share of both the outcome and the treatment grows."""
        shares = np.linspace(0, min(0.9, 1.5 * max(self.robustness_value(), self.outcome_share, 0.01)), 40)
        rows = np.array([self._bounds(share, share).summary(level).to_numpy() for share in shares])
        figure, (panel,) = plots.new_figure(1, 3.6)
        panel.fill_between(100 * shares, rows[:, 0, 2], rows[:, 1, 3], color=plots.INK, alpha=0.15)
        panel.plot(100 * shares, rows[:, :, 0], color=plots.INK)
        panel.axhline(0, color=plots.GREY, linewidth=0.8)
        panel.set(xlabel="Share that a confounder explains of both outcome and treatment (%)", ylabel="Effect")
        panel.set_title(f"Bounds on the effect, with {level:.0%} intervals", loc="left", fontsize=10)
        return figure

    @property
    def idata(self) -> object:
        """Draws of the two bounds, for ArviZ."""
        return self._bounds(self.outcome_share, self.treatment_share).idata

    def _bounds(self, outcome_share: float, treatment_share: float) -> Estimate:
        strength = abs(self.correlation) * np.sqrt(outcome_share * treatment_share / (1 - treatment_share))
        mix = np.array([[1, -strength], [1, strength]])
        return Estimate(
            description=self.title,
            names=("lower_bound", "upper_bound"),
            values=mix @ self.parts.values,
            covariance=mix @ self.parts.covariance @ mix.T,
            degrees_of_freedom=self.parts.degrees_of_freedom,
        )
