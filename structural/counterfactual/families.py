"""Hand scenarios to a fit whose family has its own equilibrium, as auctions and dynamic models do."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from structural.auctions import FirstPriceFit, PositionFit, RemoveBidder
from structural.counterfactual.scenarios import Remove
from structural.errors import DataError, suggestion
from structural.results.outcome import Outcome


def solve_by_family(fit: Any, scenarios: Sequence[Any], **options: Any) -> Outcome:
    require_options(fit.solve_scenarios, options)
    if isinstance(fit, FirstPriceFit | PositionFit):
        scenarios = [RemoveBidder(*each.items) if isinstance(each, Remove) else each for each in scenarios]
    outcome = fit.solve_scenarios(tuple(scenarios), **options)
    outcome.warn_of_problems()
    return outcome


def require_options(solver: Callable[..., Any], options: Mapping[str, Any]) -> None:
    known = [name for name, part in inspect.signature(solver).parameters.items() if part.kind is part.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise DataError(f"evaluate has no option {name}= for this fit. {suggestion(name, known)}")
