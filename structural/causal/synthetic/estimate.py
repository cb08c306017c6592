"""The result of a synthetic control, a synthetic DiD or a matrix completion."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.causal.panels.periods import on_axis
from structural.errors import DataError
from structural.results import plots
from structural.results.estimate import Estimate, critical_value
from structural.results.intervals import tails
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLACEBOS_DRAWN = 100


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SyntheticEstimate(Estimate):
    """The mean gap, over treated unit-periods, between the outcome and what it would have been.

    With one treated unit, the interval and the p-value come from the ranks of the placebos' `scaled_effect`.

    Attributes:
        paths: By period, the treated units' mean `observed` and `synthetic` outcome, and the `gap`.
        start: The position of the first treated period.
        inference: `"placebo"`, `"bootstrap"` or `"jackknife"`.
        placebos: Each placebo's `effect`, the same scaled to the treated unit's noise, and its `before_rmse` and
            `after_rmse`.
        balance: With predictors: their means for the treated, the synthetic and all donors, and their importance.
        penalty: For matrix completion, the penalty on singular values.
        rank: For matrix completion, how many factors it leaves.
    """

    outcome: str
    treated: tuple[Any, ...]
    paths: pd.DataFrame
    start: int
    inference: str
    donors: pd.Index
    donor_shares: np.ndarray | None = None
    period_shares: np.ndarray | None = None
    placebos: pd.DataFrame | None = None
    placebo_paths: np.ndarray | None = None
    balance: pd.DataFrame | None = None
    penalty: float | None = None
    rank: int | None = None

    @property
    def weights(self) -> pd.Series | None:
        """Each donor's weight, largest first; None for matrix completion."""
        if self.donor_shares is None:
            return None
        return pd.Series(self.donor_shares, self.donors, name="weight").sort_values(ascending=False, kind="stable")

    @property
    def time_weights(self) -> pd.Series | None:
        """For synthetic DiD, the weight of each period before treatment."""
        if self.period_shares is None:
            return None
        return pd.Series(self.period_shares, self.paths.index[: self.start], name="weight")

    @property
    def before_rmse(self) -> float:
        """The root mean square gap before treatment."""
        return float(np.sqrt(np.mean(self.paths["gap"].iloc[: self.start] ** 2)))

    @property
    def ratio_p_value(self) -> float:
        """Abadie's test: the share of units, the treated included, whose RMSE grows by as large a factor."""
        if self.placebos is None:
            raise DataError(f"This fit used the {self.inference}, and has no placebos. Fit with inference='placebo'.")
        after = np.sqrt(np.mean(self.paths["gap"].iloc[self.start :] ** 2))
        # An exact fit has a ratio of rounding errors.
        floor = 1e-8 * self.placebos["after_rmse"].mean()
        ratios = self.placebos["after_rmse"] / np.maximum(self.placebos["before_rmse"], floor)
        return float((1 + np.sum(ratios >= after / max(self.before_rmse, floor))) / (1 + len(ratios)))

    @property
    def _ranked(self) -> np.ndarray | None:
        if self.placebos is None or len(self.treated) > 1:
            return None
        return np.sort(np.abs(self.placebos["scaled_effect"].to_numpy()))

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Where placebos are too few to reach `level` by rank, Student's t takes over, never inside the largest."""
        if (ranked := self._ranked) is None:
            return super().interval(level)
        tails(level)
        reach = np.interp(level * (len(ranked) + 1), np.arange(len(ranked) + 1), np.append(0.0, ranked))
        if level * (len(ranked) + 1) > len(ranked) + 1e-9:
            reach = max(reach, critical_value(level, len(ranked)) * np.sqrt(np.mean(ranked**2)))
        return self.values - reach, self.values + reach

    @property
    def p_values(self) -> np.ndarray:
        if (ranked := self._ranked) is None:
            return super().p_values
        rank = np.interp(abs(self.estimate), np.append(0.0, ranked), np.arange(len(ranked) + 1)) * bool(self.estimate)
        return np.array([1 - rank / (len(ranked) + 1)])

    def draws(self, count: int = 4000, seed: int = 0) -> np.ndarray:
        """With one treated unit, the estimate plus or minus a placebo; otherwise from Student's t."""
        if (ranked := self._ranked) is None:
            return super().draws(count, seed)
        return self.values + np.random.default_rng(seed).choice(np.append(ranked, -ranked), (count, 1))

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        found = {"paths": self.paths, "weights": self.weights, "time_weights": self.time_weights}
        found |= {"balance": self.balance, "placebos": self.placebos}
        return {name: pd.DataFrame(table) for name, table in found.items() if table is not None}

    def plot(self, level: float = 0.95) -> "Figure":
        """The observed and synthetic paths; and their gap among the placebos', with the mean effect's interval."""
        figure, (paths, gaps) = plots.new_figure(2, 3.6, width=4.8)
        times, (lower, upper) = on_axis(self.paths.index), self.interval(level)
        name = plots.text(self.treated[0]) if len(self.treated) == 1 else f"mean of {len(self.treated)} treated"
        lines = paths.plot(times, self.paths["observed"], color=plots.INK, linewidth=2)
        lines += paths.plot(times, self.paths["synthetic"], color=plots.ACCENT, linestyle="--")
        paths.legend(lines, [name, "without treatment"], frameon=False, fontsize=9)
        paths.set_title(self.description, loc="left", fontsize=10)
        paths.set_ylabel(plots.text(self.outcome))
        if self.placebo_paths is not None:
            gaps.plot(times, self.placebo_paths[:_PLACEBOS_DRAWN].T, color=plots.GREY, linewidth=0.5, alpha=0.5)
        gaps.axhline(0, color="black", linewidth=0.6)
        gaps.fill_between(times[self.start :], lower[0], upper[0], color=plots.ACCENT, alpha=0.15, linewidth=2)
        gaps.plot(times, self.paths["gap"], color=plots.INK, linewidth=2)
        grey = "" if self.placebos is None else ", placebos (grey)"
        gaps.set_title(f"Gap{grey} and the mean's {level:.0%} interval", loc="left", fontsize=10)
        for panel in (paths, gaps):
            panel.axvline(times[self.start], color="black", linewidth=0.8, linestyle=":")
            panel.set_xlabel(plots.text(times.name))
        if times.dtype.kind == "M":
            figure.autofmt_xdate()
        return figure
