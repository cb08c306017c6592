"""The fitted tables, and draws of any part of them.

Draws of a users x items table would not fit in memory, so they are made when needed. An entry's draws depend only on
the seed and on which entry it is, so every question put to a fit sees the same draws.
"""

import functools
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.inference.rowwise import stratified_normals
from structural.shopping.blocks import Shelves
from structural.shopping.keys import hashed
from structural.shopping.residuals import Residuals
from structural.storable import storable

_POOL = 4096


@storable
@dataclass(frozen=True, eq=False)
class Marginals:
    """Independent normals, `[row, width]`."""

    loc: np.ndarray
    scale: np.ndarray

    def under(self, scale: np.ndarray, cells: Any) -> tuple[np.ndarray, np.ndarray]:
        """The means and spreads of these cells, given draws of their prior's `scale`."""
        return self.loc[cells], self.scale[cells]


@storable
@dataclass(frozen=True, eq=False)
class Pooled(Marginals):
    """Guides that were fitted under one `prior_scale`, and that follow the draws of it."""

    prior_scale: float

    def under(self, scale: np.ndarray, cells: Any) -> tuple[np.ndarray, np.ndarray]:
        loc, spread, ratio = self.loc[cells], self.scale[cells], (scale / self.prior_scale) ** 2
        growth = ratio / (1 + (ratio - 1) * np.maximum(1 - (spread / self.prior_scale) ** 2, 0))
        return loc * growth, spread * np.sqrt(growth)


@storable
@dataclass(frozen=True, eq=False)
class Draws:
    """`values[draw, row, width]`."""

    values: np.ndarray


@storable
@dataclass(frozen=True, eq=False)
class ResidualGuides:
    """See `Residuals`. With `shelves` there is a row for each pair of user and shelf in the data, else for each user.

    Attributes:
        keys: The sorted `shelf * 2**32 + user` of the pairs.
        rows: The row of each key.
    """

    pull: np.ndarray
    curvature: np.ndarray
    mean_prices: np.ndarray | None = None
    shelves: Shelves | None = None
    keys: np.ndarray | None = None
    rows: np.ndarray | None = None

    def of(self, users: np.ndarray, columns: np.ndarray) -> tuple[Residuals, np.ndarray | None]:
        """With the `mean_prices`, by `[column, user]`. An entry that the data say nothing of keeps its prior."""
        if self.shelves is None or self.keys is None or self.rows is None:
            rows, places, known = users[None], columns, users[None] >= 0
        else:
            shelf, places = np.divmod(self._slots[columns], self.shelves.items.shape[1])
            wanted = np.arange(shelf.min(), shelf.max() + 1)[:, None] * 2**32 + users
            found = np.minimum(np.searchsorted(self.keys, wanted), len(self.keys) - 1)
            rows, known = self.rows[found][shelf - shelf.min()], (self.keys[found] == wanted)[shelf - shelf.min()]
        cells = (rows, places[:, None])
        prices = None if self.mean_prices is None else self.mean_prices[cells].astype(np.float32) * known
        return Residuals(self.pull[cells] * known, self.curvature[cells] * known), prices

    @functools.cached_property
    def _slots(self) -> np.ndarray:
        return np.zeros(0, int) if self.shelves is None else self.shelves.slots


@storable
@dataclass(frozen=True, eq=False)
class Posterior:
    """Attributes:
    scales: The prior scales of each table that has them, as `[draw, 1, width]`; one draw for a point estimate.
    count: The number of draws in every `Draws`.
    period_slopes: After SVI, how each `[period, category]` effect falls as `lambda` rises above its mean.
    price_moments: After SVI, those of the fitted `Inputs`, by which each draw's appeal offsets its sensitivity.
    """

    tables: dict[str, Any]
    scales: dict[str, np.ndarray]
    count: int
    period_slopes: np.ndarray | None = None
    price_moments: np.ndarray | None = None


class Sampler:
    """Some draws of a posterior, along a leading axis and in float32. A row of -1 is new, and drawn from the prior."""

    def __init__(self, posterior: Posterior, draws: int, seed: int, skip: int = 0) -> None:
        """Samplers of one seed share no draw if one skips as many as the other has."""
        self.posterior, self.draws = posterior, min(draws, posterior.count - skip)
        self._chosen = np.sort(np.random.default_rng(seed).permutation(posterior.count)[skip : skip + self.draws])
        self._pool = _pool(self.draws, seed, skip)

    def table(self, name: str, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """`[draw, row, column]`."""
        table = self.posterior.tables[name]
        if isinstance(table, Marginals):
            columns = np.arange(table.loc.shape[1]) if columns is None else columns
            cells = (rows[:, None], columns)
            loc, spread = table.under(self._scale(name), cells)
            values = loc + spread * self._noise(name, *cells)
        else:
            columns = np.arange(table.values.shape[2]) if columns is None else columns
            values = table.values[self._chosen[:, None, None], rows[:, None], columns]
        if (new := np.flatnonzero(rows < 0)).size:
            values[:, new] = self._scale(name) * self._noise(name, -1 - new[:, None], columns)
        return values

    def with_residual(
        self, name: str, factors: np.ndarray, users: np.ndarray, columns: np.ndarray, sensitivity: Any = None
    ) -> np.ndarray:
        """`factors[draw, column, user]` plus their residuals, whose guides may depend on the drawn `sensitivity`."""
        table = self.posterior.tables.get(name)
        if table is None:
            return factors
        if not isinstance(table, ResidualGuides):
            return factors + self.table(name, users, columns).mT
        scale, rows = self._scale(name)[0], np.where(users < 0, -1 - np.arange(len(users)), users)
        sums = None if table.shelves is None else lambda values: values.sum(axis=-2, keepdims=True)
        noise = (self._noise(name, rows, columns[:, None]), self._noise(f"{name} set", rows, columns[:1, None]))
        guides, prices = table.of(users, columns)
        felt = factors if prices is None else factors - sensitivity * prices
        return factors + guides.given(felt, scale, sums).residual(scale, *noise)

    def _scale(self, name: str) -> np.ndarray:
        scale = self.posterior.scales.get(name, np.ones((1, 1, 1), np.float32))
        return scale if len(scale) == 1 else scale[self._chosen]

    def _noise(self, name: str, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        first = (hashed(zlib.crc32(name.encode()), rows) * 2 * _POOL).astype(np.int64)
        return np.take(self._pool, (first + columns) % (2 * _POOL), axis=1)


@functools.lru_cache(maxsize=4)
def _pool(draws: int, seed: int, skip: int) -> np.ndarray:
    """Each column also appears negated: entries that happen to share one then add no covariance on average."""
    noise = stratified_normals(draws, _POOL, np.random.default_rng([seed, draws, skip]))
    return np.concatenate([noise, -noise], axis=1).astype(np.float32)
