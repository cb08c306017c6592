"""The prices that maximise a seller's posterior expected profit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import minimize

from structural.counterfactual import categories
from structural.counterfactual.equilibrium import at_prices
from structural.counterfactual.evaluation import run_plan
from structural.counterfactual.plan import Plan, number
from structural.counterfactual.scenarios import PriceChange
from structural.counterfactual.setting import Setting
from structural.counterfactual.simulation import Rules, calibrated
from structural.counterfactual.supply import item_values
from structural.demand.market import Market
from structural.demand.protocol import Demand
from structural.demand.responses import shares
from structural.distributed.calls import collective
from structural.errors import ConvergenceError, DataError, listing, show
from structural.numerics.batches import map_draws
from structural.numerics.precision import in_float64
from structural.results import plots
from structural.results.intervals import quantiles, tails
from structural.results.outcome import Outcome
from structural.results.result import Finding
from structural.results.sentences import rounded
from structural.shopping import ShoppingFit
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID, _CURVE_DRAWS, _RESTARTS = 25, 250, 5


@storable
@dataclass(frozen=True, eq=False, repr=False)
class OptimalPrices(Outcome):
    """The best prices, and the `Outcome` of moving to them. `curves[draw, item, point]` is profit along `grid`."""

    items: tuple[Any, ...]
    best: np.ndarray
    grid: np.ndarray
    curves: np.ndarray

    @property
    def prices(self) -> pd.Series:
        """The optimal price of each item."""
        return pd.Series(self.best, pd.Index(self.items, name="item"), name="price")

    def headline(self, level: float = 0.95) -> list[str]:
        """The best prices, and what they do to profit and consumer surplus."""
        now = self.summary(level).loc["price", "baseline"]
        prices = [
            f"The best price of {item} is {rounded(best)}, against {rounded(now.loc[item])} now."
            for item, best in self.prices.head(4).items()
        ]
        return prices + self._sentences("profit", level)

    def plot(self, level: float = 0.95) -> "Figure":
        """The seller's profit as each price moves between its bounds, with the others at their best."""
        shown = self.items[:12]
        figure, axes = plots.new_figure(len(shown), 3.0)
        current = self.summary().loc["price", "baseline"]
        for index, (panel, item) in enumerate(zip(axes, shown, strict=True)):
            panel.fill_between(
                self.grid[index], *quantiles(self.curves[:, index], tails(level)), color=plots.INK, alpha=0.15
            )
            panel.plot(self.grid[index], self.curves[:, index].mean(axis=0), color=plots.INK)
            panel.axvline(current.loc[item], color=plots.GREY, linestyle="--", label="current")
            panel.axvline(self.best[index], color=plots.ACCENT, label="best")
            panel.set(xlabel=f"Price of {plots.text(item)}", ylabel="Profit" if index == 0 else None)
        axes[0].legend(frameon=False, fontsize=9)
        figure.suptitle("Expected profit" + f", with a {level:.0%} band" * self.has_draws, fontsize=11)
        return figure


class _Seller(NamedTuple):
    market: Market
    costs: Any
    outside_share: Any


@collective(unchecked=("fit",))
@in_float64
def optimal_prices(
    fit: Any,
    items: Sequence[Any],
    costs: Mapping[Any, float] | None = None,
    *,
    relative_bounds: tuple[float, float] = (0.5, 2.0),
    bounds: Mapping[Any, tuple[float, float]] | None = None,
    portfolio: Sequence[Any] = (),
    outside_share: float | None = None,
    at: Any = None,
    size: float | None = None,
    demand: Demand | None = None,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> OptimalPrices:
    """One set of prices that maximises profit averaged over the draws, with rivals' prices held at their means.

    Args:
        fit: A fitted model.
        items: The items to price, all of one seller.
        costs: The marginal cost of each of `items` and `portfolio`.
        relative_bounds: The lowest and highest price, as multiples of the current one.
        bounds: The lowest and highest price by item, in place of `relative_bounds`.
        portfolio: The seller's other items, whose prices stay put but whose profit counts.
        outside_share, at, size, demand, draws, seed, progress: As in `evaluate`.
    """
    if isinstance(fit, ShoppingFit):
        named = [label for part in (items, portfolio) for label in ([part] if np.isscalar(part) else part)]
        fit, at = categories.for_items(fit, named, at, "items=")
        costs = categories.inside(fit, costs)
    if hasattr(fit, "markets") and not isinstance(at, Market):
        at = fit.market(at)
    setting = Setting.of(fit, demand, at, outside_share, size, one_price=True).priced(one_price=True)
    market, plan = setting.market, Plan.of(setting.market)
    chosen, held = (_positions(plan, labels, asker) for labels, asker in ((items, "items="), (portfolio, "portfolio=")))
    labels = np.array(market.items, object)
    owned = np.isin(np.arange(labels.size), chosen + held)
    known = np.where(owned, item_values(market, costs, "costs="), np.nan)
    if not chosen or (lacking := owned & np.isnan(known)).any():
        raise DataError(
            f"costs= must give the marginal cost of {listing(labels[lacking])}." if chosen else "items= is empty."
        )
    lower, upper = _bounds(plan, chosen, relative_bounds, bounds or {})

    parameters = fit.parameter_draws(draws, seed)
    rules = Rules(setting.demand_key(market, parameters, 100 * max(draws, 1)), False, None)
    if not getattr(rules.demand, "has_prices", True):
        raise DataError("The model has no price. Name it with price= in ChoiceData, and use it in the formula.")
    search = _Search(rules, parameters, _Seller(market, known, setting.outside_share), chosen, lower, upper, progress)
    best, curves = search.run()

    PriceChange(to=dict(zip(labels[chosen], best, strict=True))).apply(plan)
    title = f"Optimal prices of {', '.join(map(str, labels[chosen]))}"
    stated = ", ".join(f"{label} {cost:g}" for label, cost in zip(labels[owned], known[owned], strict=True))
    assumptions = [
        f"The seller maximises the expected profit of items with these costs: {stated}. Rivals do not respond."
    ]
    outcome = run_plan(setting, plan, known, title, assumptions, parameters, draws > 0, progress)
    finding = Finding("The best prices lie inside their bounds.")
    if (binding := (best == lower) | (best == upper)).any():
        message = (
            f"The price of {listing(labels[chosen][binding])} is at a bound, so the bound decides it, not the data."
        )
        finding = Finding(message, problem=True)
    fields: dict[str, Any] = vars(outcome) | {"findings": (*outcome.findings, finding)}
    result = OptimalPrices(**fields, items=tuple(labels[chosen]), best=best, grid=search.grid, curves=curves)
    result.warn_of_problems()
    return result


def _positions(plan: Plan, labels: Any, asker: str) -> list[int]:
    return list(dict.fromkeys(plan.item(label, asker) for label in ([labels] if np.isscalar(labels) else labels)))


def _bounds(plan: Plan, chosen: list[int], relative: Any, absolute: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    def pair(values: Any, asker: str) -> list[float]:
        if np.shape(values) != (2,):
            raise DataError(f"{asker} is a pair, (lowest, highest), not {values!r}.")
        return [number(value, asker) for value in values]

    market = plan.baseline.market
    limits = np.outer(market.prices[0], pair(relative, "relative_bounds="))
    for item, values in absolute.items():
        limits[plan.item(item, "bounds=")] = pair(values, f"bounds= for {show(item)}")
    lower, upper = limits[chosen].T
    if (empty := lower >= upper).any():
        items = np.array(market.items, object)[chosen][empty]
        raise DataError(f"The lowest allowed price of {listing(items)} is not below the highest. Check the bounds.")
    return lower, upper


@dataclass(frozen=True)
class _Search:
    """Climb to a local maximum, then look along each price's whole range for a higher hill, and repeat."""

    rules: Rules
    parameters: Any
    seller: _Seller
    chosen: list[int]
    lower: np.ndarray
    upper: np.ndarray
    progress: bool

    @property
    def grid(self) -> np.ndarray:
        return np.linspace(self.lower, self.upper, _GRID, axis=1)

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        best, value = self._climb(np.clip(self.seller.market.prices[0, self.chosen], self.lower, self.upper))
        curves = self._curves(best)
        for _ in range(_RESTARTS):
            means = np.nan_to_num(curves.mean(axis=0), nan=-np.inf)
            item, point = np.unravel_index(means.argmax(), means.shape)
            start = np.where(np.arange(best.size) == item, self.grid[item, point], best)
            if (np.abs(start - best) <= (self.upper - self.lower) / (_GRID - 1)).all():
                break
            other, higher = self._climb(start)
            if higher <= value + 1e-9 * abs(value):
                break
            best, value, curves = other, higher, self._curves(other)
        return best, curves

    def _all_prices(self, own: np.ndarray) -> np.ndarray:
        prices = np.tile(self.seller.market.prices[0], (*own.shape[:-1], 1))
        prices[..., self.chosen] = own
        return prices

    def _expected(self, own: np.ndarray) -> tuple[float, np.ndarray]:
        shared = (self.seller, self._all_prices(own))
        values, gradients = map_draws(_profit_and_slope, self.rules, self.parameters, shared, progress=self.progress)
        return float(values.mean()), gradients.mean(axis=0)[self.chosen]

    def _climb(self, start: np.ndarray) -> tuple[np.ndarray, float]:
        width = self.upper - self.lower
        value, gradient = self._expected(start)
        unit = max(abs(value), np.abs(gradient * width).max())

        def loss(fraction: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._expected(self.lower + fraction * width)
            return -value / unit, -gradient * width / unit

        options = {"ftol": 1e-15, "gtol": 1e-8}
        found = minimize(loss, (start - self.lower) / width, jac=True, bounds=[(0, 1)] * start.size, options=options)
        uphill = np.clip(found.x - found.jac, 0, 1) - found.x
        if not np.abs(uphill).max() < 1e-4 or not np.isfinite(found.fun):
            raise ConvergenceError(
                "No maximum of expected profit was found. Demand must be finite and smooth between the bounds."
            )
        return np.where(found.x == 1, self.upper, self.lower + found.x * width), -found.fun * unit

    def _curves(self, best: np.ndarray) -> np.ndarray:
        own = np.where(np.eye(best.size, dtype=bool)[:, None], self.grid[..., None], best)
        some = jax.tree.map(lambda leaf: leaf[:: -(-len(leaf) // _CURVE_DRAWS)], self.parameters)
        shared = (self.seller, self._all_prices(own).reshape(best.size * _GRID, -1))
        return map_draws(_profits, self.rules, some, shared, progress=self.progress).reshape(-1, best.size, _GRID)


def _profit(rules: Rules, parameters: Any, seller: _Seller, prices: Any) -> Any:
    parameters = calibrated(rules.demand, parameters, seller.market, seller.outside_share)
    sold = shares(rules.demand, parameters, at_prices(seller.market, prices))
    return seller.market.size * jnp.where(jnp.isnan(seller.costs), 0.0, prices - jnp.nan_to_num(seller.costs)) @ sold


def _profit_and_slope(rules: Rules, parameters: Any, shared: tuple[_Seller, Any]) -> Any:
    return jax.value_and_grad(_profit, argnums=3)(rules, parameters, *shared)


def _profits(rules: Rules, parameters: Any, shared: tuple[_Seller, Any]) -> Any:
    return jax.lax.map(lambda prices: _profit(rules, parameters, shared[0], prices), shared[1])
