"""The result of a counterfactual."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from structural.errors import DataError
from structural.numerics.memory import require_memory
from structural.results import plots
from structural.results.inference_data import coordinate, on_request, to_arviz
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Diagnostics, Finding, Result
from structural.results.sentences import change_sentence, is_plural
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WORLDS = ("baseline", "counterfactual", "change")
ALL = ("all",)
_MENTIONED, _NEGLIGIBLE = 2, 1e-7
# Quantities that have a table of their own, not rows of the summary.
_APART = ("cost", "hhi")
# Totals that are in money, and so can share an axis.
_MONEY = re.compile("revenue|profit|welfare|cost|payment|consumer_surplus|bidder_surplus")


@storable
@dataclass(frozen=True, eq=False)
class Quantity:
    """`values[draw, market, world, item]`, NaN where a draw has no solution or the quantity no meaning.

    With `cells`, most items are missing from most markets. `values` then has one market and a last axis over the
    cells that exist, and `cells` gives the market and the item of each.
    """

    items: tuple[Any, ...]
    values: np.ndarray
    cells: np.ndarray | None = None

    @property
    def by_draw(self) -> np.ndarray:
        """Each item's mean over the markets that offer it."""
        if self.cells is not None:
            return group_means(self.values[:, 0], self.cells[1])
        return group_means(np.moveaxis(self.values, 1, -1), np.zeros(self.values.shape[1], int))[..., 0]

    def by_market(self, markets: int, items: Sequence[Any]) -> np.ndarray:
        """`[draw, market, world, item]` for these items."""
        shape = (len(self.values), markets, len(WORLDS), len(items))
        require_memory(np.prod(shape, dtype=float), "Every item in every market", "Ask for fewer draws or markets.")
        place_of = {item: place for place, item in enumerate(items)}
        whole, places = np.full(shape, np.nan), np.array([place_of[item] for item in self.items], int)
        if self.cells is None:
            whole[..., places] = self.values
        else:
            whole[:, self.cells[0], :, places[self.cells[1]]] = np.moveaxis(self.values[:, 0], -1, 0)
        return whole


def group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Means over the last axis by group, for each draw along the first.

    NaNs are left out. A draw that has under half of a group's usual entries would describe other markets, and is NaN.
    """
    members = sparse.csr_array((np.ones(groups.size), groups, np.arange(groups.size + 1)))
    flat = values.reshape(-1, groups.size)
    known = np.isfinite(flat)
    totals, counts = ((part @ members).reshape(*values.shape[:-1], -1) for part in (np.where(known, flat, 0.0), known))
    return totals / np.where((counts > 0) & (2 * counts >= counts.max(axis=0)), counts, np.nan)


def spread_table(values: np.ndarray, index: pd.Index, level: float, has_draws: bool) -> pd.DataFrame:
    """The median `estimate` of `values[draw, row]`, and its `std_error`, `lower` and `upper`."""
    spread = [pd.DataFrame(values).std().to_numpy(), *quantiles(values, tails(level))]
    columns = [quantiles(values, 0.5), *(part * (1.0 if has_draws else np.nan) for part in spread)]
    return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), index)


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
    markets: tuple[Any, ...] | None = field(default=None, kw_only=True)

    @property
    def title(self) -> str:
        return f"{self.description} ({f'{len(self.solved):,} draws' if self.has_draws else 'at the point estimate'})"

    @property
    def converged(self) -> xr.DataArray:
        """Whether each draw and market has a solution. Those without are NaN in `idata`."""
        return xr.DataArray(self.solved, self._market_labels, ("draw", "market"), name="converged")

    def summary(self, level: float = 0.95, *, relative: bool = False) -> pd.DataFrame:
        """A row per quantity and item: the medians of `baseline`, `counterfactual` and `change`, and its interval.

        With `relative`, the change is a fraction of the same draw's baseline. Surplus and welfare have none,
        since only their differences mean anything.
        """
        return self._changes([name for name in self.quantities if name not in _APART], level, relative)

    def costs(self, level: float = 0.95) -> pd.DataFrame:
        """The baseline's marginal costs, given or recovered: the median `estimate` and its interval."""
        if "cost" not in self.quantities:
            raise DataError("Costs are known only with supply=Bertrand(...).")
        quantity = self.quantities["cost"]
        return spread_table(quantity.by_draw[:, 0], pd.Index(quantity.items, name="item"), level, self.has_draws)

    def hhi(self, level: float = 0.95) -> pd.Series:
        """The Herfindahl-Hirschman index of the firms' shares of sales at each equilibrium, as a row of `summary`."""
        if "hhi" not in self.quantities:
            raise DataError("Concentration is known only with supply=Bertrand(...).")
        return self._changes(["hhi"], level, False).iloc[0].rename("hhi")

    def _changes(self, names: list[str], level: float, relative: bool) -> pd.DataFrame:
        rows, index = [], []
        levelless = ("consumer_surplus", "welfare") if "consumer_surplus" in self.quantities else ()
        for name in names:
            values = self.quantities[name].by_draw
            if relative:
                meaningful = (values[:, 0] > 0) & (name not in levelless)
                values[:, 2] /= np.where(meaningful, values[:, 0], np.nan)
            bounds = quantiles(values[:, 2], tails(level)) * (1.0 if self.has_draws else np.nan)
            rows.append(np.vstack([quantiles(values, 0.5), bounds]).T)
            index += [(name, item) for item in self.quantities[name].items]
        labels = pd.MultiIndex.from_tuples(index, names=["quantity", "item"])
        return pd.DataFrame(np.vstack(rows), labels, [*WORLDS, "change_lower", "change_upper"])

    def headline(self, level: float = 0.95) -> list[str]:
        """The largest changes by item, then the totals, each with its interval."""
        leading = "price" if {"price", "welfare"} <= set(self.quantities) else "share"
        return self._sentences(leading, level) or ["Nothing changes."]

    def _sentences(self, leading: str, level: float) -> list[str]:
        """The items whose `leading` quantity changes most, then consumer surplus or else every total."""
        columns, sentences = ["change", "change_lower", "change_upper"], []
        if leading in self.quantities:
            changes = 100 * self.summary(level, relative=True).loc[leading, columns].dropna(subset="change")
            # That a removed item loses everything goes without saying.
            sizes = changes["change"].abs()[changes["change"] > -100 + _NEGLIGIBLE]
            levels = self.summary(level).loc[leading]
            for item, row in levels[(levels["baseline"] == 0) & (levels["change"] > 0)].head(_MENTIONED).iterrows():
                change, lower, upper = 100 * row[columns]
                sentences.append(change_sentence(f"The {leading} of {item}", change, lower, upper, level, " points"))
            for item in sizes[sizes > max(_NEGLIGIBLE, 0.2 * sizes.max())].nlargest(_MENTIONED).index:
                change, lower, upper = changes.loc[item]
                subject = f"The {leading} of {item}"
                sentences.append(change_sentence(subject, change, lower, upper, level, "%", plural=is_plural(leading)))
        totals = [name for name, quantity in self.quantities.items() if quantity.items == ALL]
        for name in ["consumer_surplus"] if "consumer_surplus" in totals else totals:
            change, lower, upper = self.summary(level).loc[(name, "all"), columns]
            subject = name.replace("_", " ").capitalize()
            sentences.append(change_sentence(subject, change, lower, upper, level, plural=is_plural(name)))
        return sentences

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        tables = {"marginal_costs": self.costs(level)} if "cost" in self.quantities else {}
        return tables | ({"concentration": self.hhi(level).to_frame().T} if "hhi" in self.quantities else {})

    def diagnostics(self) -> Diagnostics:
        """What was checked here, and any problem with the fit that this rests on."""
        return Diagnostics([*self.findings, *(Finding(f"In the fit: {f.message}", True) for f in self.fit_findings)])

    def plot(self, level: float = 0.95) -> "Figure":
        """The change in each quantity, with its interval. Only totals in the same unit share an axis."""
        summary = self.summary(level).dropna(subset="change")
        panels = {name: rows.droplevel(0) for name, rows in summary.groupby(level=0, sort=False)}
        if summary["change"].abs().max() > _NEGLIGIBLE:
            panels = {name: rows for name, rows in panels.items() if rows.iloc[:, 2:].fillna(0).any(axis=None)}
        if len(money := [name for name in panels if _MONEY.search(name) and self.quantities[name].items == ALL]) > 1:
            panels["totals"] = pd.concat([panels.pop(name).set_axis([name.replace("_", " ")]) for name in money])
        panels = dict(sorted(panels.items(), key=lambda panel: -min(len(panel[1]), plots.MAX_ROWS)))
        heights = [1.2 + 0.28 * min(len(rows), plots.MAX_ROWS) for rows in panels.values()][::2]
        figure, axes = plots.new_figure(len(panels), float(np.mean(heights)), columns=2, width=4.2)
        grid: Any = axes[0].get_gridspec()
        grid.set_height_ratios([height - 0.7 for height in heights])
        for panel, (name, rows) in zip(axes, panels.items(), strict=True):
            title = f"Change in {name.replace('_', ' ')}"
            if len(rows) > plots.MAX_ROWS:
                largest = rows.sort_values("change", key=abs, ascending=False, kind="stable").head(plots.MAX_ROWS)
                largest = largest[: max(np.count_nonzero(largest["change"]), 1)]
                rows, title = largest, f"{title} (largest {len(largest)} of {len(rows):,})"
            panel.ticklabel_format(axis="x", scilimits=(-2, 5))
            change, lower, upper = (rows[column] for column in ("change", "change_lower", "change_upper"))
            plots.interval_panel(panel, list(rows.index), change, lower, upper, title)
        intervals = f", with {level:.0%} intervals" * self.has_draws
        figure.suptitle((self.description[:90] + intervals).replace("$", r"\$"), fontsize=11)
        return figure

    @property
    def idata(self) -> Any:
        """Every quantity by draw, market, world (`baseline`, `counterfactual`, `change`) and item, for ArviZ."""
        by_item = sorted((q.items for q in self.quantities.values() if q.items != ALL), key=len, reverse=True)
        items = list(dict.fromkeys(item for labels in by_item for item in labels))
        arrays: dict[str, Any] = {}
        dims = ("chain", "draw", "market", "world", "item")
        for name, quantity in self.quantities.items():
            markets = quantity.values.shape[1] if quantity.cells is None else self.solved.shape[1]
            if quantity.items == ALL:
                arrays[name] = xr.Variable(dims[:-1], quantity.values[None, ..., 0])
            elif quantity.cells is None:
                arrays[name] = xr.Variable(dims, quantity.by_market(markets, items)[None])
            else:
                shape = (1, len(quantity.values), markets, len(WORLDS), len(items))
                arrays[name] = on_request(dims, shape, float, partial(quantity.by_market, markets, items))
        labels = {"world": list(WORLDS), **self._market_labels, **({"item": coordinate(items)} if items else {})}
        statistics = self.converged.expand_dims("chain").to_dataset()
        return to_arviz({"posterior": xr.Dataset(arrays, labels), "sample_stats": statistics})

    @property
    def _market_labels(self) -> dict[str, np.ndarray]:
        return {} if self.markets is None else {"market": coordinate(self.markets)}
