"""Run one draw's computation over all the draws, and over all the markets if there are several."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from structural.counterfactual.ownership import profit_weights
from structural.counterfactual.plan import Economy, Plan
from structural.counterfactual.setting import Setting
from structural.counterfactual.simulation import Inputs, Rules
from structural.demand.blocks import Cut, sum_over_types
from structural.demand.market import WAS, Market
from structural.demand.markets import Block
from structural.errors import DataError

# Roughly how many evaluations of demand an equilibrium costs, per item.
_SOLVER_EVALUATIONS = 40


def rules_for(setting: Setting, plan: Plan, parameters: Any) -> Rules:
    market, sets_prices = plan.changed.market, plan.firms is not None
    evaluations = len(jax.tree.leaves(parameters)[0]) * (_SOLVER_EVALUATIONS * len(market.items) if sets_prices else 2)
    source = setting.demand_key(market, parameters, evaluations)
    demand = Rules(source, sets_prices, None).demand
    prices_move = sets_prices or (plan.changed.price.factor != 1).any() or plan.changed.price.shift.any()
    if not (has_prices := getattr(demand, "has_prices", True)) and prices_move:
        raise DataError("The model has no price. Name it with price= in the data, and use it in the formula.")
    surplus = "formula" if hasattr(demand, "surplus") and getattr(demand, "has_surplus", True) else None
    has_area = has_prices and (plan.only_prices_change or hasattr(demand, "surplus_change"))
    return Rules(source, sets_prices, surplus or ("area" if has_area else None))


def run(
    function: Callable[[Rules, Any, Inputs], tuple[Any, Any, Any]],
    rules: Rules,
    parameters: Any,
    setting: Setting,
    plan: Plan,
    costs: np.ndarray,
    progress: bool,
) -> dict[str, np.ndarray]:
    """The function's results by draw, with a last axis over the plan's items, the markets, or pairs of items."""

    def inputs(baseline: Economy, changed: Economy, costs: np.ndarray, axis: int) -> Inputs:
        if rules.sets_prices:
            baseline = baseline._replace(interest=profit_weights(baseline.owner, plan.baseline_stakes))
            changed = changed._replace(interest=profit_weights(changed.owner, plan.stakes))
        return Inputs(
            jax.tree.map(lambda *sides: np.stack(sides, axis), baseline, changed), costs, setting.outside_share
        )

    options: dict[str, Any] = {"description": "Counterfactual", "progress": progress}
    if setting.markets is not None:
        markets = dataclasses.replace(setting.markets, market_of_row=setting.market_of(plan.changed.market))

        both = (plan.baseline.market, plan.changed.market)
        unchanged = [
            name
            for name in both[0].features
            if all(np.array_equal(market.features[name], market.features.get(WAS + name)) for market in both)
        ]

        def lean(market: Market) -> Market:
            return market.replace(features={name: v for name, v in market.features.items() if name not in unchanged})

        def stacked(block: Block) -> Inputs:
            baseline, changed = (
                Economy(
                    markets.stack(block, lean(world.market)),
                    *jax.tree.map(lambda values: values[block.rows], world[1:]),
                )
                for world in (plan.baseline, plan.changed)
            )
            return inputs(baseline, changed, costs[block.rows], 1)

        by_item, overall, by_pair = markets.map(function, rules, parameters, stacked, **options)
        return by_item | overall | by_pair

    def cut_to(cut: Cut) -> Inputs:
        baseline, changed = (world._replace(market=cut(world.market)) for world in (plan.baseline, plan.changed))
        return inputs(baseline, changed, costs, 0)

    in_blocks = not rules.sets_prices and hasattr(rules.demand, "types_per_block")
    block, types = rules.demand.types_per_block(len(costs)) if in_blocks else None, len(plan.changed.market.weights)
    by_item, overall, by_pair = sum_over_types(function, rules, parameters, cut_to, types=types, block=block, **options)
    by_pair = {name: values.reshape(len(values), -1) for name, values in by_pair.items()}
    return by_item | {name: values[..., None] for name, values in overall.items()} | by_pair
