"""`evaluate`: apply scenarios, solve every draw, and check what came out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from structural.counterfactual import baskets, categories
from structural.counterfactual.checks import extrapolation_findings, review_solutions, review_surplus
from structural.counterfactual.families import require_options, solve_by_family
from structural.counterfactual.plan import Economy, Plan
from structural.counterfactual.quantities import collect
from structural.counterfactual.running import rules_for, run
from structural.counterfactual.scenarios import Scenario
from structural.counterfactual.setting import Setting
from structural.counterfactual.simulation import simulate
from structural.counterfactual.supply import Bertrand
from structural.demand.market import Market
from structural.demand.protocol import Demand
from structural.errors import DataError, listing
from structural.numerics.precision import in_float64
from structural.results.outcome import Outcome
from structural.shopping import ShoppingFit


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
    if (solver := baskets.SOLVERS.get(type(fit))) or hasattr(fit, "solve_scenarios"):
        given = {"supply": supply, "outside_share": outside_share, "at": at, "size": size, "demand": demand}
        options |= {name: value for name, value in given.items() if value is not None}
        if solver:
            require_options(solver, options)
            return solver(fit, scenarios, prepare, draws=draws, seed=seed, progress=progress, **options)
        return solve_by_family(fit, scenarios, draws=draws, seed=seed, progress=progress, **options)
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


def prepare(
    setting: Setting, scenarios: Sequence[Scenario], supply: Bertrand | None
) -> tuple[Setting, Plan, np.ndarray, list[str]]:
    """The priced setting, the plan, the costs that are known, and what is assumed of firms. Refusals come first."""
    rehearsal = make_plan(setting.observed, scenarios, supply, setting.recorded_firms)
    if setting.is_captive:
        _refuse_captive_corners(rehearsal)
    if supply is not None:
        supply.known_costs(setting.observed)
    setting = setting.priced(one_price=supply is not None)
    plan = make_plan(setting.market, scenarios, supply, setting.recorded_firms)
    _refuse_negative_prices(plan)
    costs = np.full(len(plan.changed.market.items), np.nan)
    if supply is None:
        return setting, plan, costs, ["Firms do not respond: only the prices that a scenario names change."]
    costs[: len(setting.market.items)] = supply.known_costs(setting.market)
    return setting, plan, costs, _supply_assumptions(plan, costs, supply)


def make_plan(
    market: Market, scenarios: Sequence[Scenario], supply: Bertrand | None, recorded: np.ndarray | None = None
) -> Plan:
    if supply is not None and not isinstance(supply, Bertrand):
        raise DataError(f"supply= takes Bertrand(firms=...), not {type(supply).__name__}.")
    plan = Plan.of(market) if supply is None else supply.plan(market, recorded)
    for scenario in scenarios:
        if not isinstance(scenario, Scenario):
            raise DataError(f"{scenario!r} is not a scenario. Pass each on its own, and name options such as supply=.")
        scenario.apply(plan)
    return plan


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


def _supply_assumptions(plan: Plan, costs: np.ndarray, supply: Bertrand) -> list[str]:
    rules = "Firms set prices at the same time, with constant marginal costs."
    if supply.firms is not None:
        offered = plan.baseline.market.available.any(axis=0)
        owned = pd.Series(plan.labels[offered]).groupby(plan.baseline.owner[offered]).unique().drop(-1, errors="ignore")
        firms = [f"{(plan.firms or [])[firm]} owns {', '.join(map(str, items))}" for firm, items in owned.items()]
        rules += f" At the baseline, {'; '.join([*firms, *map(str, supply.stakes)])}."
    elif supply.stakes:
        rules += f" At the baseline, {'; '.join(map(str, supply.stakes))}."
    if np.isnan(costs).all():
        return [rules, "Marginal costs are those that make the baseline prices optimal, recovered for each draw."]
    return [
        rules,
        f"Costs are given for {listing(pd.unique(plan.labels[np.isfinite(costs)]), 10)}, and any others recovered. "
        "The baseline is the equilibrium under these costs, not the observed prices.",
    ]


def _refuse_captive_corners(plan: Plan) -> None:
    """With no outside good, an empty choice set has no choice, and a monopoly no best price."""
    market = plan.changed.market
    if (stranded := ~market.available.any(axis=1)).any():
        raise DataError(
            f"The scenario leaves {market.weights[stranded].sum():.1%} of consumers with nothing to choose. "
            "Give them an outside good with outside_share=."
        )
    if plan.firms is not None and any(map(_is_monopoly, (plan.baseline, plan.changed))):
        raise DataError(
            "One firm owns every item and there is no outside good, so it could raise prices without limit. "
            "Use an outside_share= above 0."
        )


def _refuse_negative_prices(plan: Plan) -> None:
    market = plan.changed.market
    offered = np.where(market.available, market.prices, np.inf).min(axis=0)
    positive = np.isfinite(offered) & (offered > 0)
    negative = positive & (plan.changed.price(np.where(positive, offered, 0.0)) < 0)
    if (negative := negative & (plan.changed.pinned | (plan.firms is None))).any():
        items = listing(pd.unique(plan.labels[negative]))
        raise DataError(f"The scenario makes the price of {items} negative for some consumers. Check its units.")


def _is_monopoly(economy: Economy) -> bool:
    offered = economy.market.available.any(axis=0)
    return np.ptp(economy.owner[offered]) == 0 and not economy.pinned[offered].any()
