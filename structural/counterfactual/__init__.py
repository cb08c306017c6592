"""What would happen if prices, products, costs, taxes or owners changed, solved again for every draw."""

from structural.counterfactual.evaluation import evaluate
from structural.counterfactual.optimal import OptimalPrices, optimal_prices
from structural.counterfactual.scenarios import (
    CostChange,
    FeatureChange,
    Introduce,
    Merger,
    PriceChange,
    Remove,
    Scenario,
    Tax,
)
from structural.counterfactual.supply import Bertrand
from structural.demand import Demand, Market
from structural.results.outcome import Outcome

__all__ = [
    "Bertrand",
    "CostChange",
    "Demand",
    "FeatureChange",
    "Introduce",
    "Market",
    "Merger",
    "OptimalPrices",
    "Outcome",
    "PriceChange",
    "Remove",
    "Scenario",
    "Tax",
    "evaluate",
    "optimal_prices",
]
