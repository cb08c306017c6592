"""What would happen if prices, products, costs, taxes or owners changed, solved again for every draw."""

from structural.auctions import (
    AuctionFormat,
    Bidders,
    BidPreference,
    QualityScores,
    RemoveBidder,
    Reserve,
    SetAside,
    Slots,
)
from structural.counterfactual.coupon_plan import CouponPlan
from structural.counterfactual.coupons import target_coupons
from structural.counterfactual.deals import Divest, Merger, PartialOwnership
from structural.counterfactual.evaluation import evaluate
from structural.counterfactual.optimal import OptimalPrices, optimal_prices
from structural.counterfactual.scenarios import (
    CostChange,
    FeatureChange,
    Introduce,
    PriceChange,
    Remove,
    Scenario,
    Tax,
)
from structural.counterfactual.screens import Measures, merger_screens, pass_through
from structural.counterfactual.supply import Bertrand
from structural.counterfactual.validation import Validation, validate
from structural.demand import Demand, Market
from structural.dynamic import ParameterChange, TransitionChange
from structural.results.outcome import Outcome

__all__ = [
    "AuctionFormat",
    "Bertrand",
    "BidPreference",
    "Bidders",
    "CostChange",
    "CouponPlan",
    "Demand",
    "Divest",
    "FeatureChange",
    "Introduce",
    "Market",
    "Measures",
    "Merger",
    "OptimalPrices",
    "Outcome",
    "ParameterChange",
    "PartialOwnership",
    "PriceChange",
    "QualityScores",
    "Remove",
    "RemoveBidder",
    "Reserve",
    "Scenario",
    "SetAside",
    "Slots",
    "Tax",
    "TransitionChange",
    "Validation",
    "evaluate",
    "merger_screens",
    "optimal_prices",
    "pass_through",
    "target_coupons",
    "validate",
]
