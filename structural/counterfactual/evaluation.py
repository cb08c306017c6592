"""`evaluate`: apply scenarios, solve every draw, and check what came out."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from structural.counterfactual.checks import review
from structural.counterfactual.families import require_options, solve_by_family
from structural.counterfactual.plan import Economy, Plan
from structural.counterfactual.quantities import collect
from structural.counterfactual.scenarios import Scenario
from structural.counterfactual.setting import Setting
from structural.counterfactual.simulation import Inputs, Rules, simulate
from structural.counterfactual.supply import Bertrand
from structural.demand.blocks import Cut, sum_over_types
from structural.demand.market import Market
from structural.demand.protocol import Demand
from structural.errors import DataError, listing
from structural.numerics.precision import in_float64
from structural.results.outcome import Outcome

# Roughly how many evaluations of demand an equilibrium costs, per item.
_SOLVER_EVALUATIONS = 40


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
    With it, there is one market at mean prices, and firms respond. Auction and dynamic fits take their own
    scenarios, and none of the arguments from `supply` to `demand`.

    Args:
        fit: A fitted model.
        *scenarios: Applied in order.
        supply: Who sets prices.
        outside_share: The part of the market assumed to buy nothing, when the data hold only purchases.
        at: Where to evaluate: other data, a `Market`, or baseline prices by item.
        size: The number of consumers, so that money is for the whole market.
        demand: Your own `Demand`, which receives the fit's draws.
        draws: How many of the fit's draws to use: 1,000 for demand unless given. 0 uses the point estimate alone.
        seed: Decides which draws.
        progress: Whether long work shows a progress bar.
        **options: Those of an auction or dynamic fit's `solve_scenarios`.
    """
    if hasattr(fit, "solve_scenarios"):
        given = {"supply": supply, "outside_share": outside_share, "at": at, "size": size, "demand": demand}
        options |= {name: value for name, value in given.items() if value is not None}
        return solve_by_family(fit, scenarios, draws=draws, seed=seed, progress=progress, **options)
    require_options(evaluate, options)
    draws = 1000 if draws is None else draws
    setting = Setting.of(fit, demand, at, outside_share, size, one_price=supply is not None)
    rehearsal = make_plan(setting.observed, scenarios, supply)
    if setting.is_captive:
        _refuse_captive_corners(rehearsal)
    if supply is not None:
        supply.known_costs(setting.observed)
    setting = setting.priced(one_price=supply is not None)
    plan = make_plan(setting.market, scenarios, supply)
    _refuse_negative_prices(plan)
    costs = np.full(len(plan.changed.market.items), np.nan)
    assumptions = ["Firms do not respond: only the prices that a scenario names change."]
    if supply is not None:
        costs[: len(setting.market.items)] = supply.known_costs(setting.market)
        assumptions = _supply_assumptions(plan, costs)
    title = "; ".join(map(str, scenarios)) or "No change"
    outcome = run_plan(setting, plan, costs, title, assumptions, fit.parameter_draws(draws, seed), draws > 0, progress)
    outcome.warn_of_problems()
    return outcome


def make_plan(market: Market, scenarios: Sequence[Scenario], supply: Bertrand | None) -> Plan:
    if supply is not None and not isinstance(supply, Bertrand):
        raise DataError(f"supply= takes Bertrand(firms=...), not {type(supply).__name__}.")
    plan = Plan.of(market, *(() if supply is None else supply.ownership(market)))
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
    market, sets_prices = plan.changed.market, plan.firms is not None
    count = len(jax.tree.leaves(parameters)[0])
    source = setting.demand_key(market, parameters, count * (_SOLVER_EVALUATIONS * len(costs) if sets_prices else 2))
    demand = Rules(source, sets_prices, None).demand
    prices_move = sets_prices or (plan.changed.price.factor != 1).any() or plan.changed.price.shift.any()
    if not (has_prices := getattr(demand, "has_prices", True)) and prices_move:
        raise DataError("The model has no price. Name it with price= in ChoiceData, and use it in the formula.")
    surplus = "formula" if hasattr(demand, "surplus") and getattr(demand, "has_surplus", True) else None
    surplus = surplus or ("area" if has_prices and plan.only_prices_change else None)

    def inputs(cut: Cut) -> Inputs:
        worlds = (economy._replace(market=cut(economy.market)) for economy in (plan.baseline, plan.changed))
        return Inputs(jax.tree.map(lambda *sides: np.stack(sides), *worlds), costs, setting.outside_share)

    block = None if sets_prices or not hasattr(demand, "types_per_block") else demand.types_per_block(len(costs))
    raw = sum_over_types(
        simulate,
        Rules(source, sets_prices, surplus),
        parameters,
        inputs,
        types=len(market.weights),
        block=block,
        description="Counterfactual",
        progress=progress,
    )
    raw["price"] = raw["price_total"] / np.where((raw["reach"] > 0) & market.inside, raw["reach"], np.nan)
    verdict = review(raw, plan, setting, costs, has_prices=has_prices, surplus=surplus)
    quantities = collect(raw, plan, costs, verdict.converged, verdict.has_surplus, has_prices=has_prices)
    inherited = [finding for finding in getattr(setting.fit, "findings", ()) if finding.problem]
    return Outcome(
        title,
        quantities,
        verdict.converged[:, None],
        has_draws,
        (*setting.assumptions, *assumptions, *verdict.assumptions),
        tuple(verdict.findings),
        tuple(inherited),
    )


def _supply_assumptions(plan: Plan, costs: np.ndarray) -> list[str]:
    market, firms = plan.baseline.market, plan.firms or []
    items = np.array(market.items, object)
    offered = market.available.any(axis=0)
    owned = [
        f"{firm} owns {', '.join(map(str, own))}"
        for index, firm in enumerate(firms)
        if (own := items[(plan.baseline.owner == index) & offered]).size
    ]
    rules = f"Firms set prices at the same time, with constant marginal costs. At the baseline, {'; '.join(owned)}."
    if np.isnan(costs).all():
        return [rules, "Marginal costs are those that make the baseline prices optimal, recovered for each draw."]
    return [
        rules,
        f"Costs are given for {listing(items[np.isfinite(costs)], 10)}, and any others recovered. The baseline is "
        "the equilibrium under these costs, not the observed prices.",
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
        items = listing(np.array(market.items, object)[negative])
        raise DataError(f"The scenario makes the price of {items} negative for some consumers. Check its units.")


def _is_monopoly(economy: Economy) -> bool:
    offered = economy.market.available.any(axis=0)
    return np.ptp(economy.owner[offered]) == 0 and not economy.pinned[offered].any()
