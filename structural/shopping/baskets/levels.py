"""Make simulated baskets as large as the fitted ones, since every figure in money scales with them.

The likelihood matches each item's sales given the baskets that were seen. Baskets simulated from empty match them only
if the model is right, and on real data they come out smaller.
"""

import dataclasses
from typing import Any

import numpy as np

from structural.results.result import Finding
from structural.shopping.baskets.demand import BasketDemand
from structural.shopping.latent.guides import each_draw
from structural.shopping.posterior import Marginals

_DRAWS, _SURE, _PROBLEM = 24, 3.0, 0.2


def anchored(fit: Any) -> Any:
    """The fit with every user's level moved by one Newton step, if the gap is more than the simulation's noise."""
    crowd = fit.crowd()
    program = crowd.program(BasketDemand.walks)

    def size_and_slope(_: int, rng: np.random.Generator) -> list[float]:
        parameters = crowd.draw(rng)
        expected = np.asarray(program(parameters, crowd.market)[1])
        return [parameters.trips.weight @ part.sum(axis=1) for part in (expected, expected - expected**2 / 2)]

    sizes, slopes = np.array(each_draw(size_and_slope, _DRAWS, fit.settings.seed, "Levels", fit.settings.progress)).T
    observed, guides = crowd.shoppers.baskets.size.mean(), fit.tastes.guides
    if not observed or abs(observed - sizes.mean()) < _SURE * sizes.std(ddof=1) / np.sqrt(_DRAWS):
        return fit
    gap, table = np.log(observed / sizes.mean()), guides.tables["user_level"]
    moved = Marginals(table.loc + np.float32(gap / max(slopes.mean() / sizes.mean(), 0.2)), table.scale)
    tastes = dataclasses.replace(
        fit.tastes, guides=dataclasses.replace(guides, tables=guides.tables | {"user_level": moved})
    )
    if tastes.exposure is not None:
        # Habits are judged against what the fit expected, which must stay as it was.
        tastes = dataclasses.replace(tastes, exposure=tastes.exposure * np.exp(table.loc - moved.loc))
    message = (
        f"Simulated baskets held {sizes.mean():.3g} items and the fitted ones {observed:.3g}, so all rates were moved "
        "to match."
    )
    return dataclasses.replace(
        fit, tastes=tastes, findings=(*fit.findings, Finding(message, bool(abs(gap) > _PROBLEM)))
    )
