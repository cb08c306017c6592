"""Revenue against the reserve, and the best reserve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.interpolate import CubicSpline

from structural.results import plots
from structural.results.inference_data import to_arviz
from structural.results.intervals import quantiles, tails
from structural.results.result import Finding, Result, format_number
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ReserveCurve(Result):
    """The seller's expected revenue per auction at each reserve, by draw; in procurement, the buyer's total cost.

    Attributes:
        objective: `"revenue"`; `"seller_payoff"`, which adds the value of unsold items; or `"total_cost"`.
        times: What the reserves are multiples of, if they are not prices.
    """

    objective: str
    times: str | None
    reserves: np.ndarray
    payoffs: np.ndarray
    baseline: np.ndarray
    sales: np.ndarray
    findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        unit = f", in multiples of {self.times}" if self.times else ""
        return f"{self.objective.replace('_', ' ').capitalize()} against the reserve{unit}"

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per reserve: the objective's `estimate` and interval, its `change` from the observed rules with that
        interval, and the `sale_probability`."""
        names = ["estimate", "lower", "upper", "change", "change_lower", "change_upper", "sale_probability"]
        parts = [self._interval(self.payoffs, level), self._interval(self.payoffs - self.baseline[:, None], level)]
        table = np.vstack([*parts, quantiles(self.sales, 0.5)]).T
        return pd.DataFrame(table, pd.Index(self.reserves, name="reserve"), names)

    def best(self, level: float = 0.95) -> pd.DataFrame:
        """The best `reserve`, and the objective and its `change` there: `estimate`, `lower`, `upper`.

        The reserve's interval is that of each draw's own best. The other rows hold the reserve at its estimate, so
        they do not flatter it.
        """
        solved = np.isfinite(self.baseline)
        gains = (-1 if self.objective == "total_cost" else 1) * self.payoffs[solved]
        payoffs, reserve = self.payoffs[solved], self._peak(gains.mean(axis=0, keepdims=True))[0]
        chosen = CubicSpline(self.reserves, payoffs, axis=1)(reserve)
        table = self._interval(np.column_stack([self._peak(gains), chosen, chosen - self.baseline[solved]]), level).T
        table[0] = reserve, np.minimum(table[0, 1], reserve), np.maximum(table[0, 2], reserve)
        rows = pd.Index(["reserve", self.objective, "change"], name="quantity")
        return pd.DataFrame(table, rows, ["estimate", "lower", "upper"])

    def _peak(self, gains: np.ndarray) -> np.ndarray:
        """For each row, the top of the parabola through its best reserve and that one's neighbours."""
        best = gains.argmax(axis=1)
        around = np.clip(best[:, None] + [-1, 0, 1], 0, self.reserves.size - 1)
        prices, heights = self.reserves[around], np.take_along_axis(gains, around, axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            rise, fall = (np.diff(heights) / np.diff(prices)).T
            peak = (prices[:, 0] + prices[:, 1]) / 2 + (prices[:, 2] - prices[:, 0]) / 2 * rise / (rise - fall)
        return np.where(np.isfinite(peak), peak, prices[:, 1])

    def _interval(self, draws: np.ndarray, level: float) -> np.ndarray:
        spread = 1.0 if len(self.baseline) > 1 else np.nan
        return np.vstack([quantiles(draws, 0.5), quantiles(draws, tails(level)) * spread])

    def headline(self, level: float = 0.95) -> list[str]:
        """The best reserve and what it gains."""
        best, unit = self.best(level), f" times {self.times}" if self.times else ""

        def words(row: str) -> tuple[str, str]:
            middle, lower, upper = map(format_number, best.loc[row])
            return middle, f" ({level:.0%} interval {lower} to {upper})" * (len(self.baseline) > 1)

        (reserve, where), (change, size) = words("reserve"), words("change")
        name = self.objective.replace("_", " ")
        sentences = [
            f"The best reserve is {reserve}{unit}{where}.",
            f"It changes {name} per auction by {change}{size}.",
        ]
        edge = best.loc["reserve", "estimate"] in self.reserves[[0, -1]]
        return sentences + ["It lies at an end of the range that was tried."] * bool(edge)

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"best": self.best(level)}

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.headline()])

    def plot(self, level: float = 0.95) -> "Figure":
        """The objective and its change against the reserve, with the best reserve marked."""
        summary, name = self.summary(level), self.objective.replace("_", " ").capitalize()
        figure, (total, change) = plots.new_figure(2, 3.2, width=4.2)
        for panel, columns, title in (
            (total, slice(0, 3), f"{name} per auction"),
            (change, slice(3, 6), "Change from the observed rules"),
        ):
            middle, lower, upper = summary.to_numpy().T[columns]
            panel.fill_between(self.reserves, lower, upper, color=plots.INK, alpha=0.2, linewidth=0)
            panel.plot(self.reserves, middle, color=plots.INK)
            panel.axvline(self.best(level).iloc[0, 0], color=plots.ACCENT, linewidth=1, label="Best reserve")
            panel.set_xlabel(plots.text(f"Reserve, times {self.times}" if self.times else "Reserve"))
            panel.set_title(f"{title} ({level:.0%} band)", loc="left", fontsize=10)
        change.axhline(0, color=plots.GREY, linewidth=0.8)
        total.legend(frameon=False, fontsize=9)
        return figure

    @property
    def idata(self) -> Any:
        """The objective, its change and the sale probability by draw and reserve, for ArviZ."""
        arrays = {
            self.objective: self.payoffs,
            "change": self.payoffs - self.baseline[:, None],
            "sale_probability": self.sales,
        }
        draws = {name: (("chain", "draw", "reserve"), values[None]) for name, values in arrays.items()}
        return to_arviz({"posterior": xr.Dataset(draws, {"reserve": self.reserves})})
