"""Visits to restaurants simulated from the travel-time factorization, with their true probabilities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.shopping import PlaceData
from structural.shopping.places.economics import PLANE, distances

_CUISINES = np.array(["burgers", "pizza", "sushi", "tacos", "thai"])
_RATING, _HABIT_SHAPE, _TOWN_KM, _PERIODS = 0.5, 3.0, 10.0, 12


@dataclass(frozen=True, eq=False)
class PlaceTruth:
    """The parameters behind `simulate_places`.

    Attributes:
        utility, sensitivity: By `[user, place]`. Utility falls by `sensitivity * log(distance + 0.25)`.
        rating: What a point of rating adds to utility.
        visits: Of each user.
    """

    utility: pd.DataFrame
    sensitivity: np.ndarray
    rating: float
    visits: np.ndarray

    def shares(self, without: Any = ()) -> pd.Series:
        """Each place's expected part of the visits, with some places closed."""
        utility = np.where(self.utility.columns.isin(np.atleast_1d(without)), -np.inf, self.utility)
        return pd.Series(self.visits @ softmax(utility, axis=1) / self.visits.sum(), self.utility.columns, name="share")


def simulate_places(
    users: int = 600, places: int = 40, *, visits: float = 30.0, truth: bool = False, seed: int = 0
) -> Any:
    """`PlaceData` of restaurants with a `cuisine` and a `rating`, in a town 10 km across.

    Users differ in their tastes for cuisines and in how much they mind travelling, and have favourites of their own.

    Args:
        users, places: How many.
        visits: Per user, on average.
        truth: Return the data and their `PlaceTruth`.
        seed: The same seed gives the same visits.
    """
    for name, value, least in (("users", users, 1), ("places", places, 2), ("seed", seed, 0)):
        require_count(name, value, least)
    if not visits >= 1:
        raise DataError(f"visits= is at least 1 per user, not {visits!r}.")
    require_memory(8.0 * users * (places + visits), f"Visits of {users:,} users to {places:,} places", "Ask for fewer.")
    rng, labels = np.random.default_rng(seed), pd.Index([f"place {at}" for at in range(places)], name="place")
    homes, sites = (rng.beta(2, 2, (2, count)) * _TOWN_KM for count in (users, places))
    cuisine, rating = rng.permutation(places) % len(_CUISINES), rng.uniform(2.5, 5, places).round(1)
    appeal = _RATING * rating + np.linspace(0.3, -0.3, len(_CUISINES))[cuisine] + rng.normal(0, 0.4, places)
    factors = 1.2 * np.eye(len(_CUISINES))[cuisine] + rng.normal(0, 0.15, (places, len(_CUISINES)))
    habit = np.log(rng.standard_gamma(_HABIT_SHAPE, (users, places)) / _HABIT_SHAPE)
    sensitivity = 1.5 * np.exp(rng.normal(0, 0.3, (users, 1)) + rng.normal(0, 0.15, places))
    utility = appeal + rng.normal(size=(users, len(_CUISINES))) @ factors.T + habit
    utility -= sensitivity * np.log((distances(homes, sites, PLANE) + 0.25) / 2)
    counts = 1 + rng.poisson(visits - 1, users)
    user, place = np.divmod(
        np.repeat(np.arange(utility.size), rng.multinomial(counts, softmax(utility, 1)).ravel()), places
    )
    data = PlaceData(
        pd.DataFrame({"user": user, "place": labels[place], "period": rng.integers(_PERIODS, size=len(user))}),
        pd.DataFrame({"place": labels, "cuisine": _CUISINES[cuisine], "rating": rating, "x": sites[0], "y": sites[1]}),
        pd.DataFrame({"user": np.arange(users), "x": homes[0], "y": homes[1]}),
    )
    return (data, PlaceTruth(pd.DataFrame(utility, columns=labels), sensitivity, _RATING, counts)) if truth else data
