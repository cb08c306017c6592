"""What a study of shopping may name."""

from collections.abc import Mapping, Sequence
from typing import Any

from structural import counterfactual, shopping
from structural.counterfactual.categories import touched
from structural.shopping.design import Design
from structural.studies.family import Family, price_scenarios


def _exhibits(fit: Any) -> dict[str, Any]:
    audit = {"Audit of the data": fit.data.audit()}
    return audit | (
        {"Own-price elasticities": fit.own_elasticities(draws=100)} if isinstance(fit, shopping.ShoppingFit) else {}
    )


def _caveats(fit: Any) -> list[str]:
    return ["Given the controls and period effects, prices are taken to be unrelated to whatever else moved demand."]


def _rehearse(model: Any, data: shopping.ShoppingData, scenarios: Sequence[Any], options: Mapping[str, Any]) -> None:
    if isinstance(model, shopping.NestedFactorization) and "supply" not in options:
        touched(Design.bind(data, model.controls, model.demographics, model.log_price), scenarios)


FAMILY = Family(
    models=(shopping.NestedFactorization, shopping.PoissonFactorization),
    layouts={"transactions": shopping.ShoppingData.from_transactions, "tables": shopping.ShoppingData},
    scenarios=price_scenarios(),
    questions={
        "validate": counterfactual.validate,
        "optimal_prices": counterfactual.optimal_prices,
        "target_coupons": counterfactual.target_coupons,
    },
    exhibits=_exhibits,
    caveats=_caveats,
    rehearse=_rehearse,
)
