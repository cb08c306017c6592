"""The result of a counterfactual."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.errors import DataError
from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Diagnostics, Finding, Result
from structural.results.sentences import change_sentence
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WORLDS = ("baseline", "counterfactual", "change")
ALL = ("all",)
_MENTIONED = 2


@storable
@dataclass(frozen=True, eq=False)
class Quantity:
    """`values[draw, market, world, item]`, NaN where a draw has no solution or the quantity no meaning."""

    items: tuple[Any, ...]
    values: np.ndarray

    @property
    def by_draw(self) -> np.ndarray:
        """Each item's mean over the markets that offer it."""
        offered = np.isfinite(self.values).sum(axis=1)
        return np.nansum(self.values, axis=1) / np.where(offered > 0, offered, np.nan)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Outcome(Result):
    """The baseline and the counterfactual, paired draw by draw.

    Attributes:
        assumptions: What the answer takes for granted, in words.
    """

    description: str
    quantities: dict[str, Quantity]
    solved: np.ndarray
    has_draws: bool
    assumptions: tuple[str, ...]
    findings: tuple[Finding, ...]
    fit_findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return f"{self.description} ({f'{len(self.solved):,} draws' if self.has_draws else 'at the point estimate'})"

    @property
    def converged(self) -> xr.DataArray:
        """Whether each draw and market has a solution. Those without are NaN in `idata`."""
        return xr.DataArray(self.solved, dims=("draw", "market"), name="converged")

    def summary(self, level: float = 0.95, *, relative: bool = False) -> pd.DataFrame:
        """A row per quantity and item: the medians of `baseline`, `counterfactual` and `change`, and its interval.

        With `relative`, the change is a fraction of the same draw's baseline. Surplus and welfare have none,
        since only their differences mean anything.
        """
        rows, index = [], []
        for name, quantity in self.quantities.items():
            if name == "cost":
                continue
            values = quantity.by_draw
            if relative:
                meaningful = (values[:, 0] > 0) & (name not in ("consumer_surplus", "welfare"))
                values[:, 2] /= np.where(meaningful, values[:, 0], np.nan)
            bounds = quantiles(values[:, 2], tails(level)) * (1.0 if self.has_draws else np.nan)
            rows.append(np.vstack([quantiles(values, 0.5), bounds]).T)
            index += [(name, item) for item in quantity.items]
        labels = pd.MultiIndex.from_tuples(index, names=["quantity", "item"])
        return pd.DataFrame(np.vstack(rows), labels, [*WORLDS, "change_lower", "change_upper"])

    def costs(self, level: float = 0.95) -> pd.DataFrame:
        """The baseline's marginal costs, given or recovered: the median `estimate` and its interval."""
        if "cost" not in self.quantities:
            raise DataError("Costs are known only with supply=Bertrand(...).")
        quantity = self.quantities["cost"]
        values = quantity.by_draw[:, 0]
        spread = [pd.DataFrame(values).std().to_numpy(), *quantiles(values, tails(level))]
        columns = [quantiles(values, 0.5), *(part * (1.0 if self.has_draws else np.nan) for part in spread)]
        return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), pd.Index(quantity.items, name="item"))

    def headline(self, level: float = 0.95) -> list[str]:
        """The largest changes by item, then the totals, each with its interval."""
        leading = "price" if {"price", "welfare"} <= set(self.quantities) else "share"
        return self._sentences(leading, level) or ["Nothing changes."]

    def _sentences(self, leading: str, level: float) -> list[str]:
        """The items whose `leading` quantity changes most, then consumer surplus or else every total."""
        columns, sentences = ["change", "change_lower", "change_upper"], []
        if leading in self.quantities:
            changes = 100 * self.summary(level, relative=True).loc[leading, columns].dropna(subset="change")
            sizes = changes["change"].abs()
            for item in sizes[sizes > max(1e-7, 0.2 * sizes.max())].nlargest(_MENTIONED).index:
                change, lower, upper = changes.loc[item]
                sentences.append(change_sentence(f"The {leading} of {item}", change, lower, upper, level, "%"))
        totals = [name for name, quantity in self.quantities.items() if quantity.items == ALL]
        for name in ["consumer_surplus"] if "consumer_surplus" in totals else totals:
            change, lower, upper = self.summary(level).loc[(name, "all"), columns]
            sentences.append(change_sentence(name.replace("_", " ").capitalize(), change, lower, upper, level))
        return sentences

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"marginal_costs": self.costs(level)} if "cost" in self.quantities else {}

    def diagnostics(self) -> Diagnostics:
        """What was checked here, and any problem with the fit that this rests on."""
        return Diagnostics([*self.findings, *(Finding(f"In the fit: {f.message}", True) for f in self.fit_findings)])

    def plot(self, level: float = 0.95) -> "Figure":
        """The change in each quantity, with its interval."""
        summary = self.summary(level).dropna(subset="change")
        totals = summary[summary.index.get_level_values("quantity").map(lambda q: self.quantities[q].items == ALL)]
        panels = {name: rows.droplevel(0) for name, rows in summary.drop(totals.index).groupby(level=0, sort=False)}
        if len(totals):
            panels["totals"] = totals.droplevel(1).rename(index=lambda name: name.replace("_", " "))
        tallest = min(max(map(len, panels.values())), plots.MAX_ROWS)
        figure, axes = plots.new_figure(len(panels), 1.2 + 0.28 * tallest, columns=2, width=4.2)
        for panel, (name, rows) in zip(axes, panels.items(), strict=True):
            change, lower, upper = (rows[column] for column in ("change", "change_lower", "change_upper"))
            plots.interval_panel(panel, list(rows.index), change, lower, upper, f"Change in {name.replace('_', ' ')}")
        intervals = f", with {level:.0%} intervals" * self.has_draws
        figure.suptitle((self.description[:90] + intervals).replace("$", r"\$"), fontsize=11)
        return figure

    @property
    def idata(self) -> Any:
        """Every quantity by draw, market, world (`baseline`, `counterfactual`, `change`) and item, for ArviZ."""
        arrays, dims = {}, ("chain", "draw", "market", "world", "item")
        for name, quantity in self.quantities.items():
            array = xr.DataArray(quantity.values[None], {"world": list(WORLDS), "item": list(quantity.items)}, dims)
            arrays[name] = array.squeeze("item", drop=True) if quantity.items == ALL else array
        by_item = sorted((q.items for q in self.quantities.values() if q.items != ALL), key=len, reverse=True)
        items = list(dict.fromkeys(item for labels in by_item for item in labels))
        aligned = {name: a.reindex(item=items) if "item" in a.dims else a for name, a in arrays.items()}
        posterior = xr.Dataset(aligned).assign_coords({"item": coordinate(items)} if items else {})
        return to_arviz({"posterior": posterior, "sample_stats": self.converged.expand_dims("chain").to_dataset()})
