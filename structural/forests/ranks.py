"""Training rows as the trees see them: 16-bit ranks, in an order that does not depend on the table's."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.errors import DataError
from structural.numerics.threads import map_threads
from structural.tables.sample import Sample

MISSING, LAST = 0, 2**16 - 1
CACHE_LINE = 64
_MOST_RANKS = LAST - 2
_MOST_FEATURES = 2**15


class Categories(NamedTuple):
    """The labels of all categorical features, end to end. Each feature's first label stands for a missing value.

    Attributes:
        features: The categorical features' positions.
        offsets: Where each one's labels begin.
        owner: For each label, its feature's position in `features`.
    """

    features: Any
    offsets: Any
    owner: Any


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that every forest of one fit shares.

    Attributes:
        edges: For each feature, the values at which its rank steps up.
        order: The table's position of each row here. Rows of zero weight come last.
        ranks: Rows by features.
        clusters: Each row's cluster; without clusters, its own position.
        weighted: How many rows have a positive weight.
    """

    edges: list[np.ndarray]
    order: np.ndarray
    ranks: np.ndarray
    clusters: np.ndarray
    weighted: int
    categories: Categories
    has_missing: bool

    @classmethod
    def of(cls, sample: Sample) -> "Rows":
        categories, names = _categories(sample), sample.covariates.names
        require_features(len(names))

        def edges_of(feature: int) -> np.ndarray:
            labels = sample.covariates.levels.get(names[feature])
            return _edges(sample.features[:, feature]) if labels is None else np.arange(len(labels) - 1) + 0.5

        edges = map_threads(edges_of, range(len(names)))
        ranks = to_ranks(edges, sample.features)
        order = _canonical_order(sample, ranks)
        clusters = np.arange(len(order)) if sample.clusters is None else pd.factorize(sample.clusters[order])[0]
        weighted, has_missing = int(np.count_nonzero(sample.weights)), bool((ranks == MISSING).any())
        return cls(edges, order, ranks[order], clusters.astype(np.int32), weighted, categories, has_missing)

    def __len__(self) -> int:
        return len(self.order)

    @property
    def capacity(self) -> int:
        """The length that arrays are padded to, so that tables of similar size share compiled programs."""
        return max(2048, 1 << (len(self) - 1).bit_length())

    def in_table_order(self, values: np.ndarray) -> np.ndarray:
        restored = np.empty_like(values)
        restored[self.order] = values
        return restored


def to_ranks(edges: list[np.ndarray], features: np.ndarray) -> np.ndarray:
    """Each value's rank, from 1, among the training values; a new value takes that of the nearest."""

    def rank(feature: int) -> np.ndarray:
        values, ranks = np.ascontiguousarray(features[:, feature]), np.empty(len(features), np.uint16)
        # Sorting and then searching in order is several times quicker than searching at random.
        order = np.argsort(values)
        ranks[order] = 1 + np.searchsorted(edges[feature], values[order])
        ranks[np.isnan(values)] = MISSING
        return ranks

    return np.stack(map_threads(rank, range(len(edges))), axis=1)


def padded(values: np.ndarray, length: int, dtype: Any = None) -> np.ndarray:
    longer = aligned((length, *values.shape[1:]), dtype or values.dtype)
    longer[: len(values)], longer[len(values) :] = values, 0
    return longer


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that starts on a cache line. JAX reads such an array where it lies, and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def _edges(values: np.ndarray) -> np.ndarray:
    distinct = np.unique(values[~np.isnan(values)])
    middles = distinct[:-1] / 2 + distinct[1:] / 2
    # Between neighbouring floats the midpoint can round up to the larger, which would give both one rank.
    middles = np.where(middles < distinct[1:], middles, distinct[:-1])
    if len(middles) < _MOST_RANKS:
        return middles
    return middles[np.linspace(0, len(middles) - 1, _MOST_RANKS - 1).astype(int)]


def _canonical_order(sample: Sample, ranks: np.ndarray) -> np.ndarray:
    """Sorted by a hash of the features. The other columns only break ties, so an outcome never moves its own row."""
    key = np.zeros(len(ranks), np.uint64)
    for feature in ranks.T:
        key = (key + feature) * np.uint64(0x9E3779B97F4A7C15)
    causes = [part.values for part in (sample.treatment, *sample.instruments) if part is not None]
    clusters = [] if sample.clusters is None else [sample.clusters]
    return np.lexsort([*clusters, sample.weights, sample.outcome, *causes, key, sample.weights == 0])


def require_features(count: int) -> None:
    if not 0 < count <= _MOST_FEATURES:
        raise DataError(f"A forest needs between 1 and {_MOST_FEATURES:,} columns in covariates=.")


def _categories(sample: Sample) -> Categories:
    levels = sample.covariates.levels
    if crowded := [name for name, labels in levels.items() if len(labels) > _MOST_RANKS]:
        raise DataError(
            f"Column {crowded[0]!r} has over {_MOST_RANKS:,} labels, the most that a forest takes. "
            "Merge the rare ones; or, if it identifies rows, pass it as cluster= instead."
        )
    sizes = np.array([len(labels) + 1 for labels in levels.values()], np.int32)
    features = np.array([sample.covariates.names.index(name) for name in levels], np.int32)
    owner = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return Categories(features, np.cumsum(sizes, dtype=np.int32) - sizes, owner)
