"""Hand scenarios to a family that solves them its own way, as auctions, dynamic models, baskets and places do."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, singledispatch
from typing import Any

from structural.auctions import FirstPriceFit, PositionFit, RemoveBidder
from structural.counterfactual.baskets import solve_baskets, solve_places
from structural.counterfactual.scenarios import Remove
from structural.errors import DataError, suggestion
from structural.results.outcome import Outcome
from structural.shopping import PlacesFit, ShopperFit


@singledispatch
def own_solver(fit: Any) -> Callable[..., Outcome] | None:
    """The fit's `solve_scenarios`, if it has one."""
    return getattr(fit, "solve_scenarios", None)


# These take this package's scenarios, which their own package lies below, so their solvers cannot be methods.
own_solver.register(ShopperFit, lambda fit: partial(solve_baskets, fit))
own_solver.register(PlacesFit, lambda fit: partial(solve_places, fit))


def solve_by_family(solver: Callable[..., Outcome], fit: Any, scenarios: Sequence[Any], **options: Any) -> Outcome:
    require_options(solver, options)
    if isinstance(fit, FirstPriceFit | PositionFit):
        scenarios = [RemoveBidder(*each.items) if isinstance(each, Remove) else each for each in scenarios]
    outcome = solver(tuple(scenarios), **options)
    outcome.warn_of_problems()
    return outcome


def require_options(solver: Callable[..., Any], options: Mapping[str, Any]) -> None:
    known = [name for name, part in inspect.signature(solver).parameters.items() if part.kind is part.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise DataError(f"evaluate has no option {name}= for this fit. {suggestion(name, known)}")
