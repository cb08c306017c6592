"""What a study of whole baskets, or of choice among places, may name."""

from collections.abc import Mapping, Sequence
from typing import Any

from structural import counterfactual as cf
from structural import shopping
from structural.counterfactual import baskets
from structural.counterfactual.preparation import make_plan
from structural.shopping.baskets.data import uncategorised
from structural.shopping.baskets.reports import tells_pairs_from_tastes
from structural.studies.family import Family


def _basket_exhibits(fit: shopping.ShopperFit) -> dict[str, Any]:
    exhibits: dict[str, Any] = {"Audit of the data": fit.data.audit()}
    if fit.model.interactions and tells_pairs_from_tastes(fit.shoppers().baskets):
        exhibits |= {"Complements": fit.complements(), "Substitutes": fit.substitutes()}
    return exhibits


def _rehearse(model: Any, data: Any, scenarios: Sequence[Any], options: Mapping[str, Any]) -> None:
    items = uncategorised(data, "A study of Shopper").panel.items
    named = [scenario for scenario in scenarios if not isinstance(scenario, cf.FeatureChange)]
    make_plan(cf.Market(items, [1.0] * len(items)), named, None)


FAMILY = Family(
    models=(shopping.Shopper,),
    layouts={"transactions": shopping.ShoppingData.from_transactions, "tables": shopping.ShoppingData},
    scenarios=(cf.PriceChange, cf.Remove, cf.FeatureChange, cf.Tax),
    solver=baskets.solve_baskets,
    questions={
        "compare": shopping.ShopperFit.compare,
        "elasticities": shopping.ShopperFit.elasticities,
        "complete": shopping.ShopperFit.complete,
        "target_coupons": cf.target_coupons,
    },
    exhibits=_basket_exhibits,
    caveats=lambda fit: [
        "Given the controls and seasons, prices are taken to be unrelated to whatever else moved demand.",
        "Items that one user buys on the same trips are taken to be complements, whatever the reason for the trip.",
    ],
    rehearse=_rehearse,
)

PLACES = Family(
    models=(shopping.TravelTimeFactorization,),
    layouts={"visits": shopping.PlaceData},
    scenarios=(cf.Remove, cf.Introduce, cf.FeatureChange),
    solver=baskets.solve_places,
    questions={
        "openings": shopping.PlacesFit.openings,
        "willingness_to_travel": shopping.PlacesFit.willingness_to_travel,
    },
    exhibits=lambda fit: {"Elasticities to distance": fit.elasticities()},
    caveats=lambda fit: ["Where users live is taken to be unrelated to their tastes, given the factors."],
)
