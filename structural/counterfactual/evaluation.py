"""`evaluate`: apply scenarios, solve every draw, and check what came out."""

from typing import Any

import numpy as np

from structural.counterfactual import categories
from structural.counterfactual.checks import extrapolation_findings, review_solutions, review_surplus
from structural.counterfactual.families import own_solver, require_options, solve_by_family
from structural.counterfactual.plan import Plan
from structural.counterfactual.preparation import prepare
from structural.counterfactual.quantities import collect
from structural.counterfactual.running import rules_for, run
from structural.counterfactual.setting import Setting
from structural.counterfactual.simulation import simulate
from structural.counterfactual.supply import Bertrand
from structural.demand.protocol import Demand
from structural.distributed.calls import collective
from structural.numerics.precision import in_float64
from structural.results.outcome import Outcome
from structural.shopping import ShoppingFit


@collective(unchecked=("fit",))
@in_float64
def evaluate(
    fit: Any,
    *scenarios: Any,
    supply: Bertrand | None = None,
    outside_share: float | None = None,
    at: Any = None,
    size: float | None = None,
    demand: Demand | None = None,
    draws: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Outcome:
    """Compare the baseline with the world in which the scenarios have happened, for each draw of a fit.

    Without `supply`, every case is evaluated at its own prices, and only the prices that a scenario names move.
    With it, there is one market at mean prices, and firms respond. A fit to `MarketData` is solved market by market,
    and a scenario that needs supply takes the owners from the data. Auction and dynamic fits take their own
    scenarios, and none of the arguments from `supply` to `demand`.

    Args:
        fit: A fitted model.
        *scenarios: Applied in order.
        supply: Who sets prices.
        outside_share: The part of the market assumed to buy nothing, when the data hold only purchases.
        at: Where to evaluate: other data, a `Market`, baseline prices by item, or labels of `MarketData`'s markets.
        size: The number of consumers, so that money is for the whole market.
        demand: Your own `Demand`, which receives the fit's draws.
        draws: How many of the fit's draws to use: 1,000 for demand and 200 for shopping unless given. 0 uses the point
            estimate alone.
        seed: Decides which draws.
        progress: Whether long work shows a progress bar.
        **options: Those of an auction or dynamic fit's `solve_scenarios`. For a `Shopper`, `costs` by item, and a
            `margin` for the items without one.
    """
    if solver := own_solver(fit):
        given = {"supply": supply, "outside_share": outside_share, "at": at, "size": size, "demand": demand}
        options |= {name: value for name, value in given.items() if value is not None}
        return solve_by_family(solver, fit, scenarios, draws=draws, seed=seed, progress=progress, **options)
    require_options(evaluate, options)
    if narrowed := isinstance(fit, ShoppingFit):
        fit, at = categories.for_scenarios(fit, scenarios, supply, at)
    draws = (categories.DRAWS if narrowed else 1000) if draws is None else draws
    if supply is None and hasattr(fit, "markets") and any(getattr(s, "needs_supply", False) for s in scenarios):
        supply = Bertrand()
    setting = Setting.of(fit, demand, at, outside_share, size, one_price=supply is not None)
    setting, plan, costs, assumptions = prepare(setting, scenarios, supply)
    title = "; ".join(map(str, scenarios)) or "No change"
    outcome = run_plan(setting, plan, costs, title, assumptions, fit.parameter_draws(draws, seed), draws > 0, progress)
    if narrowed:
        outcome = categories.with_other_categories(outcome, fit, size)
    outcome.warn_of_problems()
    return outcome


def run_plan(
    setting: Setting,
    plan: Plan,
    costs: np.ndarray,
    title: str,
    assumptions: list[str],
    parameters: Any,
    has_draws: bool,
    progress: bool,
) -> Outcome:
    rules = rules_for(setting, plan, parameters)
    has_prices = getattr(rules.demand, "has_prices", True)
    raw = run(simulate, rules, parameters, setting, plan, costs, progress)
    if not rules.sets_prices:
        reach = raw.pop("reach")
        raw["price"] = raw.pop("price_total") / np.where((reach > 0) & plan.changed.market.inside, reach, np.nan)
    converged, findings = review_solutions(raw, plan, setting, costs, has_prices=has_prices)
    has_surplus, notes = review_surplus(raw, converged, rules.surplus, has_prices=has_prices)
    if has_prices:
        findings += notes + extrapolation_findings(raw["price"][:, 1], converged, setting)
    if rules.surplus == "area":
        assumptions = [
            *assumptions,
            "The change in surplus is the area beside the demand curve; its level is not defined.",
        ]
    return Outcome(
        title,
        collect(raw, plan, setting, costs, converged, has_surplus, has_prices=has_prices),
        converged,
        has_draws,
        (*setting.assumptions, *assumptions),
        tuple(findings),
        tuple(finding for finding in getattr(setting.fit, "findings", ()) if finding.problem),
        markets=None if setting.markets is None else tuple(setting.markets.labels),
    )
