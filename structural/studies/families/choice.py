"""What a study of individual choices may name."""

from collections.abc import Mapping, Sequence
from typing import Any

from structural import choice, counterfactual
from structural.counterfactual.preparation import make_plan
from structural.studies.family import Family, price_scenarios


def _exhibits(fit: choice.ChoiceFit) -> dict[str, Any]:
    elasticities = {"Elasticities": fit.elasticities()} if fit.specification.design.price_terms else {}
    return elasticities | {"Predictive check": fit.posterior_predictive()}


def _caveats(fit: choice.ChoiceFit) -> list[str]:
    exogenous = "Prices are taken to be unrelated to whatever else consumers saw and the data omit."
    return [] if fit.model.instruments else [exogenous]


def _rehearse(
    model: choice.ChoiceModel, data: choice.ChoiceData, scenarios: Sequence[Any], options: Mapping[str, Any]
) -> None:
    make_plan(model.specify(data).design.market(data), scenarios, options.get("supply"))


FAMILY = Family(
    models=(choice.Logit, choice.NestedLogit, choice.MixedLogit),
    layouts={"long": choice.ChoiceData.from_long, "wide": choice.ChoiceData.from_wide},
    scenarios=price_scenarios(),
    questions={"optimal_prices": counterfactual.optimal_prices},
    exhibits=_exhibits,
    caveats=_caveats,
    rehearse=_rehearse,
)
