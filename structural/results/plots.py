"""The plot style, and the two kinds of panel that most results need."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK = "#1f4e79"
ACCENT = "#c0504d"
GREY = "#8a8f98"
MAX_ROWS = 40
MAX_LABELLED = 8


def new_figure(panels: int, height: float, *, columns: int = 3, width: float = 3.3) -> tuple["Figure", list["Axes"]]:
    from matplotlib import pyplot

    columns = min(columns, panels)
    rows = -(-panels // columns)
    figure = pyplot.figure(figsize=(max(6.0, width * columns), height * rows), layout="constrained")
    # A notebook shows the returned figure; left open, it would be shown a second time.
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return figure, axes


def text(label: Any) -> str:
    """A label that Matplotlib prints as typed. It would read text between dollar signs as mathematics."""
    words = " / ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return (words if len(words) <= 50 else words[:49] + "…").replace("$", r"\$")


def interval_panel(panel: "Axes", labels: Sequence[Any], middle: Any, lower: Any, upper: Any, title: str) -> None:
    """A dot and an interval for each label, the first `MAX_ROWS` of them."""
    shown = min(len(labels), MAX_ROWS)
    rows = np.arange(shown)
    panel.axvline(0, color=GREY, linewidth=0.8)
    ends = np.array([lower, upper], float)[:, :shown]
    panel.plot(np.asarray(middle)[:shown], rows, "o", color=INK, markersize=5)
    if np.isinf(ends).any():
        ends = _run_off_the_edges(panel, ends, rows)
    panel.hlines(rows, *ends, color=INK, linewidth=2)
    panel.set_yticks(rows, [text(label) for label in labels[:shown]])
    panel.set_ylim(shown - 0.5, -0.5)
    panel.locator_params(axis="x", nbins=5)
    cut = f" (first {shown} of {len(labels):,})" if shown < len(labels) else ""
    panel.set_title(title.replace("$", r"\$") + cut, loc="left", fontsize=10, wrap=True)


def _run_off_the_edges(panel: "Axes", ends: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Matplotlib leaves out an unbounded line, which would show the least certain estimate as the most precise."""
    finite = np.append(ends[np.isfinite(ends)], panel.get_xlim())
    edges = finite.min() - 0.2 * np.ptp(finite), finite.max() + 0.2 * np.ptp(finite)
    for end, edge, arrow in zip(ends, edges, "<>", strict=True):
        panel.plot(np.full(np.isinf(end).sum(), edge), rows[np.isinf(end)], arrow, color=INK, clip_on=False)
    panel.set_xlim(edges)
    return np.clip(ends, *edges)


def interval_figure(summary: pd.DataFrame, title: str) -> "Figure":
    figure, (panel,) = new_figure(1, 0.9 + 0.28 * min(len(summary), MAX_ROWS))
    interval_panel(panel, list(summary.index), summary["estimate"], summary["lower"], summary["upper"], title)
    return figure


def matrix_figure(table: pd.DataFrame, lower: np.ndarray, upper: np.ndarray, title: str) -> "Figure":
    """A heat map of a matrix. Small ones carry each cell's value and interval."""
    values = table.to_numpy()
    figure, (panel,) = new_figure(1, min(1.4 + 0.7 * len(values), 9), width=min(2 + 1.3 * values.shape[1], 11))
    limit = np.nanmax(np.abs(values)) or 1.0
    image = panel.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    if max(values.shape) <= MAX_ROWS:
        panel.set_xticks(range(values.shape[1]), map(text, table.columns), rotation=90 * (values.shape[1] > 8))
        panel.set_yticks(range(len(values)), map(text, table.index))
    if max(values.shape) <= MAX_LABELLED:
        for row, column in zip(*np.nonzero(np.isfinite(values)), strict=True):
            colour = "white" if abs(values[row, column]) > 0.6 * limit else "black"
            words = f"{values[row, column]:.3g}\n[{lower[row, column]:.3g}, {upper[row, column]:.3g}]"
            panel.text(column, row, words, ha="center", va="center", fontsize=8, color=colour)
    else:
        figure.colorbar(image)
    panel.set(xlabel=text(table.columns.name), ylabel=text(table.index.name))
    panel.set_title(title.replace("$", r"\$"), loc="left", fontsize=10)
    return figure
