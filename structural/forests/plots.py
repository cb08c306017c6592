"""Figures of forests."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.results import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_OUTPUTS, _MOST_COVARIATES = 5, 15


def forest_figure(estimates: Mapping[Any, pd.DataFrame], importance: pd.Series, level: float) -> "Figure":
    shown = list(estimates.items())[:_MOST_OUTPUTS]
    figure, panels = plots.new_figure(len(shown) + 1, 3.2, width=4.0)
    for panel, (output, table) in zip(panels, shown, strict=False):
        percentile = np.linspace(0, 100, len(table))
        panel.vlines(percentile, table["lower"], table["upper"], color=plots.INK, alpha=0.2, linewidth=0.8)
        panel.plot(percentile, table["estimate"], color=plots.INK)
        panel.set_xlabel("Rows, by percentile of the estimate", fontsize=9)
        panel.set_ylabel("Estimate", fontsize=9)
        panel.set_title(f"{plots.text(output)}: out of bag, {level:.0%} intervals", loc="left", fontsize=10)
    top = importance[:_MOST_COVARIATES][::-1]
    panels[-1].barh(np.arange(len(top)), top, color=plots.INK, tick_label=[plots.text(name) for name in top.index])
    panels[-1].set_title("Share of the top splits", loc="left", fontsize=10)
    return figure


def curve_figure(curve: pd.DataFrame, title: str) -> "Figure":
    figure, (panel,) = plots.new_figure(1, 3.4)
    panel.axhline(0, color=plots.GREY, linewidth=0.8)
    panel.fill_between(curve.index, curve["lower"], curve["upper"], color=plots.INK, alpha=0.2, linewidth=0)
    panel.plot(curve.index, curve["estimate"], color=plots.INK)
    panel.set_xlabel("Share of rows treated, highest priority first", fontsize=9)
    panel.set_ylabel("Their average effect, less everyone's", fontsize=9)
    panel.set_title(title, loc="left", fontsize=10)
    return figure
