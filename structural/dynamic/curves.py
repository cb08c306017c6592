"""A table whose rows lie along an axis, such as mileage, a price or time, and are plotted as lines."""

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from structural.results import plots
from structural.results.intervals import quantiles, tails
from structural.results.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = (plots.INK, plots.ACCENT, "#4f8f5b", "#c98a1b", "#7a5ba6", "#3a9aa8", plots.GREY, "#8c5a3c")
_MAX_PANELS, _MAX_POINTS = 9, 500


def _label(name: str, value: object) -> str:
    if name == "world":
        return str(value)
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"


class Curves(Table):
    """A DataFrame of values at the point estimate. `summary()` and `plot()` add their intervals."""

    _internal_names: ClassVar = [*Table._internal_names, "_axis", "_observed", "note"]
    _internal_names_set: ClassVar = set(_internal_names)

    @classmethod
    def along(
        cls, axis: str, quantity: str, values: pd.DataFrame, draws: Callable[[], np.ndarray], observed: Any = None
    ) -> "Curves":
        """`axis` is a level of the index. `observed` holds the counts behind shares that the values should match."""
        curves: Any = cls.of(quantity, values, draws)
        curves._axis, curves._observed, curves.note = axis, observed, ""
        return curves

    def __repr__(self) -> str:
        return super().__repr__() + f"\nNOTE: {self.note}" * bool(self.note)

    def _repr_html_(self) -> str:
        return (super()._repr_html_() or "") + f"<p><b>Note:</b> {escape(self.note)}</p>" * bool(self.note)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per cell: `estimate`, `std_error`, `lower`, `upper`; for hazards also `observed` and its `count`."""
        summary = super().summary(level)
        if self._observed is None:
            return summary
        totals = self._observed.sum(axis=1, keepdims=True)
        counts = np.repeat(totals, self._observed.shape[1]).astype(int)
        return summary.assign(observed=(self._observed / totals).ravel(), count=counts)

    def plot(self, level: float = 0.95) -> "Figure":
        """A panel for each column, with a line and a band for each value of the other levels of the index."""
        table = self._original
        lower, upper = quantiles(self._draws(), tails(level))
        shown = list(range(table.shape[1]))[:_MAX_PANELS]
        # Of two probabilities that add up to a constant, the rarer says it all.
        if len(shown) == 2 and np.ptp(table.sum(axis=1)) < 1e-9:
            shown = [int(np.argmin(table.mean()))]
        figure, axes = plots.new_figure(len(shown), 3.2)
        lines, hidden = self._lines()
        for panel, column in zip(axes, shown, strict=True):
            for colour, (label, rows) in zip(_COLOURS, lines.items(), strict=False):
                x = table.index.get_level_values(self._axis)[rows]
                x = x if x.dtype.kind in "iuf" else list(map(plots.text, x))
                panel.fill_between(x, lower[rows, column], upper[rows, column], color=colour, alpha=0.18, linewidth=0)
                panel.plot(x, table.iloc[rows, column], color=colour, label=label, marker="." * (len(rows) < 3))
                if self._observed is not None:
                    counts = self._observed[rows].sum(axis=1)
                    shares, sizes = self._observed[rows, column] / counts, 8 + 50 * counts / counts.max()
                    panel.scatter(x, shares, sizes, color=plots.ACCENT, alpha=0.8, linewidths=0, zorder=3)
            panel.set_xlabel(plots.text(self._axis))
            panel.set_title(plots.text(table.columns[column]), loc="left", fontsize=10)
        if len(lines) > 1:
            axes[0].legend(fontsize=8, frameon=False, title=hidden, title_fontsize=8)
        bands = f", with {level:.0%} intervals" * bool((upper > lower).any())
        dots = "; dots are observed shares, sized by count" * (self._observed is not None)
        figure.suptitle(plots.text(self._quantity.replace("_", " ").capitalize()) + bands + dots, fontsize=10)
        if self.note:
            figure.supxlabel(self.note, fontsize=8, color=plots.GREY)
        return figure

    def _lines(self) -> tuple[dict[str, np.ndarray], str | None]:
        """The rows of a few evenly spread lines, and a note if there are more."""
        index = self._original.index.to_frame(index=False)
        others = [name for name in index if name != self._axis]
        groups = list(index.groupby(others, sort=False).indices.items()) if others else [((), np.arange(len(index)))]
        picks = np.unique(np.linspace(0, len(groups) - 1, len(_COLOURS)).round().astype(int))
        lines = {}
        for key, rows in (groups[pick] for pick in picks):
            if index[self._axis].dtype.kind in "iuf":
                rows = rows[np.argsort(index[self._axis].to_numpy()[rows])]
            values = key if isinstance(key, tuple) else (key,)
            words = map(_label, others, values)
            lines[plots.text(", ".join(words)).lstrip("_")] = rows[:: -(-len(rows) // _MAX_POINTS)]
        return lines, f"{len(lines)} of {len(groups):,} lines" if len(groups) > len(lines) else None
