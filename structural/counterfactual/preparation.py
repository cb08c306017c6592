"""Turn scenarios into a plan, and refuse those that have no answer."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from structural.counterfactual.plan import Economy, Plan
from structural.counterfactual.scenarios import Scenario
from structural.counterfactual.setting import Setting
from structural.counterfactual.supply import Bertrand
from structural.demand.market import Market
from structural.errors import DataError, listing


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
