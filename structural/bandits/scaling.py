"""The origin and unit of each feature that a default prior assumes, learned from an agent's first rewards.

`scales` has a row of origins and a row of units. They start at zero and one, and only move when the contexts are far
from them, so standardised features keep the textbook prior.
"""

import numpy as np

REVIEWS = (8, 32, 128, 512)
_TOLERATED = 3.0
# Differences this small beside a feature's level are rounding.
_ROUNDING, _LEAST_UNIT = 1e-12, 1e-30


def standard(features: int) -> np.ndarray:
    return np.array([np.zeros(features), np.ones(features)])


def measured(contexts: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's median, or zero unless `centred`, and its mean distance from that in the rows where it differs.

    So a 0/1 feature has a unit of one however rare it is. A feature that never differs has a unit of zero.
    """
    origins = np.sort(contexts, axis=0)[len(contexts) // 2] * centred
    distances = np.abs(contexts - origins)
    differs = distances > np.maximum(_ROUNDING * np.abs(origins), _LEAST_UNIT)
    return origins, (distances * differs).sum(axis=0) / np.maximum(differs.sum(axis=0), 1)


def is_due(known: int, coming: int) -> bool:
    return any(known < count <= known + coming for count in REVIEWS)


def revisions(scales: np.ndarray, contexts: np.ndarray, known: int, centred: bool) -> dict[int, np.ndarray]:
    """The new scales at each review that changes them, by its number of rows. The first `known` have been reviewed."""
    found = {}
    for count in REVIEWS:
        if known < count <= len(contexts) and ((new := _revised(scales, contexts[:count], centred)) != scales).any():
            found[count] = scales = new
    return found


def _revised(scales: np.ndarray, contexts: np.ndarray, centred: bool) -> np.ndarray:
    origins, units = measured(contexts, centred)
    stretched = (units > 0) & ((units > _TOLERATED * scales[1]) | (units < scales[1] / _TOLERATED))
    units = np.where(stretched, units, scales[1])
    shifted = np.abs(origins - scales[0]) > _TOLERATED * units
    return np.array([np.where(shifted, origins, scales[0]), units])
