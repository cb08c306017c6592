"""Visits as a `Demand`. The market lists the places with their features and sites; each draw brings its own users."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from structural.demand.market import Market
from structural.shopping.columns import Columns
from structural.shopping.places import economics
from structural.shopping.places.economics import OF_PLACES, Travel


class PlaceParameters(NamedTuple):
    """One draw.

    Attributes:
        values: The tables, with the rows of some users. Those of places hold only what features leave unexplained.
        weights: The part of all the visits that each user stands for.
        habits: Their logs by `[user, place]`, with further columns for any new places.
        distance, homes: The fitted distances by `[user, place]`, and the users' coordinates if they are known.
    """

    values: dict[str, Any]
    weights: Any
    habits: Any
    distance: Any
    homes: Any


class Travels(NamedTuple):
    """By `[user, place]`."""

    utility: Any
    sensitivity: Any
    distance: Any
    available: Any


@dataclass(frozen=True)
class PlaceDemand:
    """It works on NumPy and JAX arrays alike. Visits have no price, so there is no surplus in money."""

    columns: Columns
    travel: Travel
    axes: tuple[str, ...]
    reach: float
    has_prices = False

    def quantities(self, parameters: PlaceParameters, market: Market) -> Any:
        found = self.travels(parameters, market)
        return parameters.weights[None] @ economics.choose(found.utility, found.available)[0]

    def travels(self, parameters: PlaceParameters, market: Market) -> Travels:
        xp, like = parameters.habits.__array_namespace__(), market.like
        raw = xp.stack([0 * market.prices[0], *(market.features[name][0] for name in self.columns.names)], axis=1)[
            :, 1:
        ]
        features, values = ((raw - self.columns.centre) / self.columns.spread).astype("f"), parameters.values
        values = values | {name: values[name][like] + features @ values[f"{name}_loadings"] for name in OF_PLACES}
        distance = parameters.distance[:, like]
        if self.axes:
            sites = [market.features[axis][0] for axis in self.axes]
            distance = economics.distances(parameters.homes, sites, self.axes).astype("f")
        available = market.available & (distance <= min(self.reach, np.finfo("f").max))
        distance, sensitivity = xp.where(available, distance, 0), economics.sensitivity(values)
        utility = economics.taste(values) - sensitivity * self.travel.term(distance) + parameters.habits[:, : len(like)]
        return Travels(utility, sensitivity, distance, available)

    def totals(self, parameters: PlaceParameters, markets: tuple[Market, Market]) -> dict[str, np.ndarray]:
        """In each market: every place's `share` and the mean `distance` of a visit. Then the `travel_surplus` gained.

        That is the change in each user's inclusive value, over what a further unit of distance to every place costs.
        """
        shares, distances, values, costs = [], [], [], []
        for market in markets:
            found = self.travels(parameters, market)
            chances, inclusive = economics.choose(found.utility, found.available)
            shares.append(parameters.weights @ chances)
            distances.append(parameters.weights @ (chances * found.distance).sum(axis=1))
            values.append(inclusive)
            costs.append((chances * found.sensitivity * self.travel.slope(found.distance)).sum(axis=1))
        gain = parameters.weights @ (2 * (values[1] - values[0]) / (costs[0] + costs[1]))
        return {"share": np.array(shares), "distance": np.array(distances), "travel_surplus": gain}
