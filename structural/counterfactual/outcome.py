"""The result of a counterfactual."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.counterfactual.plan import Plan
from structural.errors import DataError
from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Diagnostics, Finding, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WORLDS = ("baseline", "counterfactual", "change")
ALL = ("all",)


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
            plots.interval_panel(panel, list(rows.index), change, lower, upper, f"Change in {name}")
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
        items = list(self.quantities["share"].items)
        aligned = {name: a.reindex(item=items) if "item" in a.dims else a for name, a in arrays.items()}
        posterior = xr.Dataset(aligned).assign_coords(item=coordinate(items))
        return to_arviz({"posterior": posterior, "sample_stats": self.converged.expand_dims("chain").to_dataset()})


def collect(
    raw: dict[str, np.ndarray],
    plan: Plan,
    costs: np.ndarray,
    converged: np.ndarray,
    has_surplus: np.ndarray,
    *,
    has_prices: bool,
) -> dict[str, Quantity]:
    """The quantities that this counterfactual can speak of, from the arrays of one market's draws."""
    market, sets_prices = plan.changed.market, plan.firms is not None
    offered = market.available.any(axis=0) | plan.baseline.market.available.any(axis=0)
    products = offered & market.inside

    def with_change(levels: np.ndarray) -> np.ndarray:
        return np.concatenate([levels, np.diff(levels, axis=1)], axis=1)

    def quantity(values: np.ndarray, items: np.ndarray | None = None, valid: np.ndarray = converged) -> Quantity:
        labels = ALL if items is None else tuple(item for item, kept in zip(market.items, items, strict=True) if kept)
        values = values[..., None] if items is None else values[..., items]
        return Quantity(labels, np.where(valid[:, None, None], values, np.nan)[:, None])

    found = {"share": quantity(with_change(raw["share"]), offered)}
    if not has_prices:
        return found
    found = {"price": quantity(with_change(raw["price"]), products), **found}
    if (costed := products & (sets_prices | np.isfinite(costs))).any():
        found["profit"] = quantity(with_change(raw["profit"]), costed)
    else:
        found["revenue"] = quantity(with_change(raw["revenue"]), products)
    surplus = with_change(raw.get("consumer_surplus", np.full((len(converged), 2), np.nan)))
    surplus[:, 2] = raw.get("area", surplus[:, 2])
    found["consumer_surplus"] = quantity(surplus, valid=has_surplus)
    taxes = with_change(raw["tax_revenue"])
    if (plan.changed.tax.factor != 1).any() or plan.changed.tax.shift.any():
        found["tax_revenue"] = quantity(taxes)
    if sets_prices:
        profits = with_change(raw["profit"][..., products].sum(axis=2))
        found["welfare"] = quantity(surplus + profits + taxes, valid=has_surplus)
        before = np.where(plan.baseline.market.available.any(axis=0), raw["cost"], np.nan)
        levels = np.stack([before, plan.changed.cost(raw["cost"][:, market.like])], axis=1)
        found["cost"] = quantity(with_change(levels), products)
    return found
