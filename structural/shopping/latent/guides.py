"""Fitted tables, drawn one draw at a time: all the draws of a users x items table would not fit in memory."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to

from structural.numerics.threads import map_threads, progress_bar
from structural.shopping.posterior import Marginals
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False)
class Guides:
    """Attributes:
    tables: By name; on the unconstrained scale for those in `priors`.
    axes: What each table's rows stand for.
    scales: The learned prior scales of the tables that have them.
    """

    tables: dict[str, Marginals]
    axes: dict[str, str]
    scales: dict[str, np.ndarray]
    priors: dict[str, Any]

    def of(self, **rows: np.ndarray) -> "Guides":
        """Some rows of some axes, as in `of(user=...)`. A row of -1 is new, and is like the others in general."""
        tables = dict(self.tables)
        for name, table in self.tables.items():
            if (own := rows.get(self.axes[name])) is not None:
                tables[name] = Marginals(loc := table.loc[own], scale := table.scale[own])
                if (new := own < 0).any():
                    # Not the prior: the data do not say how a level divides among tables, so a table's mean drifts.
                    loc[new] = table.loc.mean(axis=0)
                    scale[new] = np.sqrt(table.loc.var(axis=0) + (table.scale**2).mean(axis=0))
        return dataclasses.replace(self, tables=tables)

    def centre(self) -> dict[str, np.ndarray]:
        return {name: self._constrained(name, table.loc) for name, table in self.tables.items()}

    def draw(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {name: self.draws(name, 1, rng)[0] for name in self.tables}

    def draws(self, name: str, count: int, rng: np.random.Generator) -> np.ndarray:
        """`[draw, row, column]` of one table."""
        table = self.tables[name]
        return self._constrained(name, table.loc + table.scale * rng.standard_normal((count, *table.loc.shape), "f"))

    def mean_draws(self, name: str, count: int, rng: np.random.Generator) -> np.ndarray:
        """`[draw, column]` of the mean of a table's rows."""
        table = self.tables[name]
        spread = np.linalg.norm(table.scale, axis=0) / len(table.loc)
        return table.loc.mean(axis=0, dtype=float) + spread * rng.standard_normal((count, len(spread)))

    def product_variance(self, left: str, right: str) -> np.ndarray:
        """The variance of `left @ right.T`."""
        first, second = self.tables[left], self.tables[right]
        return (first.loc**2 + first.scale**2) @ (second.scale**2).T + first.scale**2 @ (second.loc**2).T

    def with_spreads(self, spreads: Mapping[str, Any]) -> "Guides":
        """With these standard deviations, wherever they are wider than the guides' own."""
        wider = {
            name: Marginals(self.tables[name].loc, np.maximum(self.tables[name].scale, spread, dtype=np.float32))
            for name, spread in spreads.items()
        }
        return dataclasses.replace(self, tables=self.tables | wider)

    def _constrained(self, name: str, raw: np.ndarray) -> np.ndarray:
        prior = self.priors.get(name)
        if prior is None or prior.support is dist.constraints.real:
            return raw
        return np.exp(raw) if prior.support is dist.constraints.positive else np.asarray(biject_to(prior.support)(raw))


def each_draw(
    function: Callable[[int, np.random.Generator], Any], draws: int, seed: int, description: str, progress: bool = True
) -> list[Any]:
    """`function(draw, rng)` in threads. A draw's random numbers depend only on the seed and its number."""
    with progress_bar(description, draws, progress) as bar:
        return map_threads(lambda at: function(at, np.random.default_rng([seed, at])), range(draws), bar)


def sampled(weights: np.ndarray, interest: Any, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` rows, evenly spread but leaning to those of most `interest`, and the part of the `weights` of each."""
    weights = weights / weights.sum()
    lean = weights * (interest + 1e-30)
    chance = 0.25 * weights + 0.75 * lean / lean.sum()
    rows = np.searchsorted(np.cumsum(chance), (np.arange(count) + rng.random(count)) / count).clip(max=len(weights) - 1)
    return rows, weights[rows] / chance[rows] / count
