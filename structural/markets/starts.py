"""The natural size of each parameter, and where searches begin."""

from collections.abc import Mapping

import numpy as np

from structural.errors import ConvergenceError, listing
from structural.markets.demand import LOG_ODDS
from structural.markets.moments import Moments


def typical_sizes(moments: Moments) -> np.ndarray:
    """For each parameter but the costs', a value that moves a typical utility by about one."""
    layout, agents = moments.specification, moments.agents
    sizes, places = np.ones(layout.size), layout.places
    sizes[places["linear"]] = 1 / np.sqrt((moments.equations[0].terms ** 2).mean(axis=0))
    own = 1 / np.sqrt((moments.taste_values**2).mean(axis=0))
    own[np.flatnonzero(layout.signs)] = 1.0
    spread = [np.sqrt(np.average(values**2, weights=agents.weights)) or 1.0 for values in agents.values]
    sizes[places["shifts"]] = [own[taste] / spread[term] for taste, term in layout.shifts]
    sizes[places["spreads"]] = own[layout.entries[0]]
    return sizes


def starting_points(moments: Moments, given: Mapping[str, float] | None, count: int, seed: int) -> list[np.ndarray]:
    """The first is the logit's estimates with modest tastes, or `given`. The others scatter the tastes around it."""
    layout, places, sizes = moments.specification, moments.specification.places, typical_sizes(moments)
    first = _from_logit(moments, sizes)
    points, rng = [first if given is None else layout.vector(given, "start=", first)], np.random.default_rng(seed)
    for _ in range(count - 1):
        point, noise = points[0].copy(), rng.standard_normal(layout.size)
        point[places["sds"]] = (first * np.exp(0.5 + 0.7 * noise))[places["sds"]]
        for part, reach in (("shifts", 1.0), ("log_means", 0.5)):
            point[places[part]] += (reach * sizes * noise)[places[part]]
        point[places["lambdas"]] = np.log(rng.uniform(0.3, 0.9, places["lambdas"].size))
        points.append(point)
    return points


def _from_logit(moments: Moments, sizes: np.ndarray) -> np.ndarray:
    layout, places = moments.specification, moments.specification.places
    linear, lambdas, _ = moments.logit
    if (lambdas <= 0).any() and layout.searched.size == lambdas.size and not moments.surveyed.size:
        names = listing([layout.names[place] for place in places["lambdas"][lambdas <= 0]])
        raise ConvergenceError(
            f"The data put {names} at {lambdas.min():.3g}, and a nested logit needs it above 0. The instruments may "
            "not move shares within nests: add the number of items in each market's nest, or choose other nests."
        )
    point = np.zeros(layout.size)
    point[places["linear"]], point[places["lambdas"]] = linear, np.log(np.clip(lambdas, 0.1, 0.9))
    point[places["sds"]] = 0.5 * sizes[places["sds"]]
    for taste, (term, sign, place) in enumerate(zip(layout.tastes, layout.signs, places["sds"], strict=False)):
        values = moments.taste_values[:, taste]
        if sign:
            slope = (
                sign
                * moments.equations[0].two_stage(moments.markets.rows.features[LOG_ODDS][0], values[:, None])[0][-1]
            )
            point[places["log_means"][np.count_nonzero(layout.signs[:taste])]] = np.log(
                max(slope, 0.3 / np.abs(values).mean())
            )
            point[place] = 0.3
        elif layout.involves_price(term) and term in layout.linear:
            # Consumers who like higher prices would put poles in the markups.
            point[place] = min(point[place], abs(linear[layout.linear.index(term)]) / 5)
    return point
