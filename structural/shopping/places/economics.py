"""The equations of a choice among places, for NumPy and JAX arrays alike. Tables are by `[user, place]`.

    utility = taste[u, p] - sensitivity[u, p] * (log(distance[u, p] + offset) - its mean over visits)

A place's appeal, sensitivity and factors are each normal around a linear function of its features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.shopping import economics
from structural.storable import storable

Values = Mapping[str, Any]
OF_PLACES = ("appeal", "place_sensitivity", "place_factors", "place_distance_factors")
PLANE, GLOBE = ("x", "y"), ("latitude", "longitude")
_EARTH_KM = 6371.0
# The part of the typical trip that is added to every distance, so that a place next door is not infinitely attractive.
_OFFSET = 0.1


@storable
@dataclass(frozen=True)
class Travel:
    """How distance enters utility. `typical` is the mean distance of a visit, so its unit does not matter."""

    log: bool
    typical: float
    centre: float = 0.0

    def term(self, distance: Any) -> Any:
        relative = distance / self.typical
        return (distance.__array_namespace__().log(relative + _OFFSET) if self.log else relative) - self.centre

    def slope(self, distance: Any) -> Any:
        return 1 / (self.log * distance + self.typical * (_OFFSET if self.log else 1))

    def distance(self, term: np.ndarray) -> np.ndarray:
        return self.typical * (np.exp(term + self.centre) - _OFFSET if self.log else term + self.centre)


def distances(users: Sequence[Any], places: Sequence[Any], axes: tuple[str, ...]) -> Any:
    """Straight lines between two pairs of coordinates; on the globe, great circles in kilometres."""
    xp = places[0].__array_namespace__()
    first, second = (user[:, None] - place for user, place in zip(users, places, strict=True))
    if axes == PLANE:
        return xp.sqrt(first**2 + second**2)
    narrowing = xp.cos(users[0][:, None] * (np.pi / 180)) * xp.cos(places[0] * (np.pi / 180))
    half = xp.sin(first * (np.pi / 360)) ** 2 + narrowing * xp.sin(second * (np.pi / 360)) ** 2
    return 2 * _EARTH_KM * xp.arcsin(xp.sqrt(xp.minimum(half, 1)))


def sensitivity(values: Values) -> Any:
    logs = values["log_sensitivity"] + values["place_sensitivity"].T + values["user_sensitivity"].sum(1, keepdims=True)
    logs = logs + values["user_distance_factors"] @ values["place_distance_factors"].T
    return logs.__array_namespace__().exp(logs)


def taste(values: Values) -> Any:
    return values["appeal"].T + values["user_factors"] @ values["place_factors"].T


def utility(values: Values, term: Any) -> Any:
    """Without habits."""
    return taste(values) - sensitivity(values) * term


def choose(utility: Any, available: Any) -> tuple[Any, Any]:
    """The logit probabilities, and each user's inclusive value."""
    choice = economics.choose(utility.T, available.T)
    return choice.within.T, choice.inclusive
