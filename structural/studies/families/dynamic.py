"""What a study of dynamic choice may name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from structural import dynamic
from structural.dynamic.counterfactuals import apply
from structural.studies.family import Family


def _exhibits(fit: dynamic.DynamicFit) -> dict[str, Any]:
    return {"Fitted and observed hazards": fit.hazards(), "Predictive check": fit.posterior_predictive()}


def _caveats(fit: dynamic.DynamicFit) -> list[str]:
    return ["Whatever the decision maker saw and the data omit is taken to be independent from period to period."]


def _rehearse(
    model: dynamic.BusEngine, data: dynamic.DecisionData, scenarios: Sequence[Any], options: Mapping[str, Any]
) -> None:
    specification = model.general().specify(data.panel)[0]
    # Of a parameter that is yet to be estimated only the name can be checked, so any valid value stands in.
    blank = {variable.name: np.full((1, *variable.shape), 0.5) for variable in specification.layout.variables}
    apply(specification, scenarios, specification.completed(blank))


FAMILY = Family(
    models=(dynamic.BusEngine,),
    layouts={"panel": dynamic.DecisionData},
    scenarios=(dynamic.ParameterChange, dynamic.TransitionChange),
    solver=dynamic.DynamicFit.solve_scenarios,
    questions={"demand_curve": dynamic.DynamicFit.demand_curve},
    exhibits=_exhibits,
    caveats=_caveats,
    rehearse=_rehearse,
)
