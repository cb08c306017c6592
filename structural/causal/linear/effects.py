"""Categorical columns as codes: their combinations, their rank, and rows that they fit exactly."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from structural.tables.values import as_labels, row_locator


def cell_codes(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Each row's combination of the columns' labels, numbered from zero."""
    return crossed([as_labels(frame[name], row_locator(frame.index), fold_case=False)[0] for name in columns])


def crossed(effects: Sequence[np.ndarray]) -> np.ndarray:
    codes = effects[0]
    for other in effects[1:]:
        codes = pd.factorize(codes.astype(np.int64) * (int(other.max()) + 1) + other, sort=True)[0]
    return codes


def levels(codes: np.ndarray) -> int:
    return int(codes.max()) + 1


def nested_in(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Whether each level of `fine` lies within one level of `coarse`."""
    parent = np.zeros(levels(fine), coarse.dtype)
    parent[fine] = coarse
    return bool((parent[fine] == coarse).all())


def finest(effects: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The effects that no other already spans, those with the most levels first."""
    kept: list[np.ndarray] = []
    for codes in sorted(effects, key=levels, reverse=True):
        if not any(nested_in(other, codes) for other in kept):
            kept.append(codes)
    return kept


def rank(effects: Sequence[np.ndarray]) -> int:
    """How many free parameters the effects have: exact for two that are not nested, an upper bound for more."""
    effects = finest(effects)
    shared = [
        max(_components(earlier, codes) for earlier in effects[:place]) for place, codes in enumerate(effects) if place
    ]
    return sum(map(levels, effects)) - sum(shared)


def _components(first: np.ndarray, second: np.ndarray) -> int:
    size = levels(first) + levels(second)
    links = sparse.coo_array(
        (np.ones(len(first), bool), (first, second.astype(np.int32) + levels(first))), (size, size)
    )
    return connected_components(links, directed=False)[0]


def singletons(effects: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Rows that are alone in a level, or become so as others go. Their residual is zero whatever the coefficients."""
    alone = np.zeros(rows, bool)
    while effects:
        counts = [np.bincount(codes[~alone] if alone.any() else codes, minlength=levels(codes)) for codes in effects]
        if not any((count == 1).any() for count in counts):
            break
        alone |= np.any([count[codes] == 1 for count, codes in zip(counts, effects, strict=True)], axis=0)
    return alone
