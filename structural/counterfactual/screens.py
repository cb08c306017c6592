"""What can be said at today's prices: concentration, pricing pressure, compensating savings and pass-through."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

from structural.counterfactual.checks import review_solutions
from structural.counterfactual.deals import Deal
from structural.counterfactual.equilibrium import (
    Conditions,
    at_prices,
    conditions,
    cost_responses,
    for_sale,
    recover_costs,
)
from structural.counterfactual.plan import Economy
from structural.counterfactual.preparation import prepare
from structural.counterfactual.running import rules_for, run
from structural.counterfactual.setting import Setting
from structural.counterfactual.simulation import Arrays, Inputs, Rules, calibrated, concentration, settle, worlds
from structural.counterfactual.supply import Bertrand
from structural.demand.protocol import Demand
from structural.demand.responses import bertrand_markups
from structural.distributed.calls import collective
from structural.errors import DataError
from structural.numerics.precision import in_float64
from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.outcome import group_means, spread_table
from structural.results.result import Diagnostics, Finding, Result
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Measures(Result):
    """Figures that are computed for each draw, as means over the markets that have a solution.

    Attributes:
        converged: By draw and market.
        assumptions: What the answer takes for granted, in words.
    """

    description: str
    rows: pd.MultiIndex
    values: np.ndarray
    converged: np.ndarray
    has_draws: bool
    assumptions: tuple[str, ...]
    findings: tuple[Finding, ...]
    fit_findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return f"{self.description} ({f'{len(self.values):,} draws' if self.has_draws else 'at the point estimate'})"

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per figure: the median `estimate`, `std_error`, `lower` and `upper`."""
        return spread_table(self.values, self.rows, level, self.has_draws)

    def diagnostics(self) -> Diagnostics:
        """What was checked here, and any problem with the fit that this rests on."""
        return Diagnostics([*self.findings, *(Finding(f"In the fit: {f.message}", True) for f in self.fit_findings)])

    def plot(self, level: float = 0.95) -> "Figure":
        """Pass-through as a matrix; otherwise a panel for each quantity."""
        summary, title = (
            self.summary(level),
            f"{self.description[:90]}" + f", with {level:.0%} intervals" * self.has_draws,
        )
        if self.rows.names[0] == "price":
            table, lower, upper = (summary[name].unstack(sort=False) for name in ("estimate", "lower", "upper"))
            return plots.matrix_figure(table, lower.to_numpy(), upper.to_numpy(), title)
        summary = summary.rename(index={"hhi_change": "hhi"}, level=0)
        panels = {name: rows.droplevel(0) for name, rows in summary.groupby(level=0, sort=False)}
        panels["hhi"].index = ["baseline", "change"]
        tallest = min(max(map(len, panels.values())), plots.MAX_ROWS)
        figure, axes = plots.new_figure(len(panels), 1.2 + 0.28 * tallest, columns=2, width=4.2)
        for panel, (name, rows) in zip(axes, panels.items(), strict=True):
            words = "HHI" if name == "hhi" else name.replace("_", " ").capitalize()
            plots.interval_panel(panel, list(rows.index), rows["estimate"], rows["lower"], rows["upper"], words)
        figure.suptitle(title.replace("$", r"\$"), fontsize=11)
        return figure

    @property
    def idata(self) -> Any:
        """The draws, labelled for ArviZ."""
        draws = xr.Dataset(
            {"value": (("chain", "draw", "figure"), self.values[None])}, {"figure": coordinate(self.rows)}
        )
        solved = xr.Dataset({"converged": (("chain", "draw", "market"), self.converged[None])})
        return to_arviz({"posterior": draws, "sample_stats": solved})


@collective(unchecked=("fit",))
@in_float64
def merger_screens(
    fit: Any,
    *deals: Deal,
    supply: Bertrand | None = None,
    outside_share: float | None = None,
    at: Any = None,
    demand: Demand | None = None,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> Measures:
    """Screens of a change of ownership, at the baseline's prices and shares. Rows are `(quantity, item)`.

    - `hhi`, `hhi_change`: the Herfindahl-Hirschman index of the firms' shares of sales, and what the deal adds.
    - `upward_pricing_pressure`: the profit on the sales diverted to newly owned items, per unit lost, plus any
      `cost_change`; in the units of price.
    - `gross_pricing_pressure`: the same without `cost_change`, as a fraction of price (GUPPI).
    - `compensating_cost_saving`: the fraction by which marginal costs must fall for no price to change (Werden 1996).

    Args:
        fit: A fitted model.
        *deals: `Merger`, `Divest` and `PartialOwnership`, applied in order.
        supply, outside_share, at, demand, draws, seed, progress: As in `evaluate`.
    """
    if not deals or not all(isinstance(deal, Deal) for deal in deals):
        raise DataError(
            "merger_screens takes one or more of Merger, Divest and PartialOwnership, as in Merger('A', 'B')."
        )
    solved = _Solved(
        _screen, Setting.of(fit, demand, at, outside_share, None, one_price=True), deals, supply, draws, seed, progress
    )
    raw, touched = solved.raw, solved.raw["touched"][0]
    codes, items = solved.setting.item_codes(solved.plan.labels[touched])

    def means(name: str) -> np.ndarray:
        return solved.means(raw[name].reshape(len(raw[name]), -1)[:, touched], solved.market_of[touched], codes)

    everywhere = np.arange(solved.converged.shape[1])
    columns = {name: (("all",), solved.means(raw[name], everywhere, 0 * everywhere)) for name in ("hhi", "hhi_change")}
    if items:
        cost = means("cost")
        columns |= {name: (items, means(name)) for name in ("upward_pricing_pressure", "gross_pricing_pressure")}
        columns["compensating_cost_saving"] = (items, means("saving") / np.where(cost > 0, cost, np.nan))
    rows = [(name, item) for name, (labels, _) in columns.items() for item in labels]
    values = np.hstack([values for _, values in columns.values()])
    return solved.measures(f"Screens: {'; '.join(map(str, deals))}", rows, ["quantity", "item"], values)


@collective(unchecked=("fit",))
@in_float64
def pass_through(
    fit: Any,
    *,
    supply: Bertrand | None = None,
    outside_share: float | None = None,
    at: Any = None,
    demand: Demand | None = None,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> Measures:
    """How much each equilibrium price rises per unit rise in each marginal cost. Rows are `(price, cost)`.

    Args:
        fit: A fitted model.
        supply, outside_share, at, demand, draws, seed, progress: As in `evaluate`.
    """
    setting = Setting.of(fit, demand, at, outside_share, None, one_price=True)
    solved = _Solved(_pass_through, setting, (), supply, draws, seed, progress)
    market = solved.plan.baseline.market
    codes, items = setting.item_codes(market.items)
    first, second = (
        np.divmod(np.arange(codes.size**2), codes.size) if setting.markets is None else setting.markets.pairs
    )
    sold = market.available.any(axis=0) & market.inside
    kept = sold[first] & sold[second]
    cells, groups = np.unique(codes[first[kept]] * len(items) + codes[second[kept]], return_inverse=True)
    values = solved.means(solved.raw["pass_through"][:, kept], solved.market_of[first[kept]], groups)
    rows = [(items[row], items[column]) for row, column in zip(*np.divmod(cells, len(items)), strict=True)]
    return solved.measures("Pass-through of marginal costs", rows, ["price", "cost"], values)


class _Solved:
    """A function of the baseline's equilibrium, run over the draws and markets and checked."""

    def __init__(
        self,
        function: Any,
        setting: Setting,
        deals: Any,
        supply: Bertrand | None,
        draws: int,
        seed: int,
        progress: bool,
    ) -> None:
        setting, self.plan, costs, assumptions = prepare(setting, deals, supply or Bertrand())
        self.setting, parameters = setting, setting.fit.parameter_draws(draws, seed)
        self.raw = run(
            function, rules_for(setting, self.plan, parameters), parameters, setting, self.plan, costs, progress
        )
        self.converged, findings = review_solutions(self.raw, self.plan, setting, costs)
        self.market_of = setting.market_of(self.plan.baseline.market)
        inherited = tuple(finding for finding in getattr(setting.fit, "findings", ()) if finding.problem)
        self._rest = (draws > 0, (*setting.assumptions, *assumptions), tuple(findings), inherited)

    def means(self, values: np.ndarray, markets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return group_means(np.where(self.converged[:, markets], values, np.nan), groups)

    def measures(self, description: str, rows: list[Any], names: list[str], values: np.ndarray) -> Measures:
        result = Measures(
            description, pd.MultiIndex.from_tuples(rows, names=names), values, self.converged, *self._rest
        )
        result.warn_of_problems()
        return result


def _baseline(rules: Rules, parameters: Any, inputs: Inputs) -> tuple[Economy, Conditions, Arrays, Arrays]:
    """The baseline's equilibrium, and what `review_solutions` needs, with an axis of one world."""
    demand, economy = rules.demand, worlds(inputs)[0]
    parameters = calibrated(demand, parameters, economy.market, inputs.outside_share)
    costs = recover_costs(demand, parameters, economy, inputs.costs)
    prices, checks = settle(demand, parameters, economy, costs, economy.market.prices[0])
    economy = economy._replace(market=at_prices(economy.market, prices))
    if hasattr(demand, "price_lovers"):
        checks["price_lovers"] = demand.price_lovers(parameters, economy.market)
    found = conditions(demand, parameters, economy, costs, prices)
    overall = {name: jnp.reshape(value, 1) for name, value in checks.items()}
    return economy, found, {"share": found.shares[None], "cost": costs[None]}, overall


def _screen(rules: Rules, parameters: Any, inputs: Inputs) -> tuple[Arrays, Arrays, Arrays]:
    (before, found, by_item, overall), after = _baseline(rules, parameters, inputs), worlds(inputs)[1]
    prices, costs, sold = before.market.prices[0], by_item["cost"][0], for_sale(before.market)
    acquired = jnp.where(sold[:, None] & sold, after.interest - before.interest, 0.0)
    pressure = -(acquired * found.jacobian.T) @ (prices - costs) / jnp.diagonal(found.jacobian)
    needed = bertrand_markups(found.shares, found.jacobian, interest=after.interest, unknown=sold)
    by_item |= {
        "touched": (jnp.abs(acquired) > 1e-12).any(axis=1),
        "upward_pricing_pressure": pressure + after.cost(costs) - costs,
        "gross_pricing_pressure": pressure / prices,
        "saving": needed - (prices - costs),
    }
    hhi = concentration(found.shares, before)
    return by_item, overall | {"hhi": hhi, "hhi_change": concentration(found.shares, after) - hhi}, {}


def _pass_through(rules: Rules, parameters: Any, inputs: Inputs) -> tuple[Arrays, Arrays, Arrays]:
    economy, found, by_item, overall = _baseline(rules, parameters, inputs)
    return by_item, overall, {"pass_through": cost_responses(found, economy)}
