"""Tables of unknowns with learned prior scales, as NumPyro sites and as variational parameters.

A factor model lists its `Table`s once. Both its NumPyro function and its row-wise objective read that list, so they
cannot disagree about a prior.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import biject_to

from structural.inference.rowwise import Noise, Normal

Priors = Mapping[str, dist.Distribution]


class Table(NamedTuple):
    """An array of unknowns, `[row, width]`.

    Attributes:
        axis: What the rows stand for, such as `"user"`; `"all"` for a single row.
        prior: `"standard"` normal; `"scaled"`, which is that times the learned `sd[name]`; or its `"own"`.
        start: Of a scaled table, the first guess at its scale.
        by_column: Each column has a scale of its own, so that unneeded factors shrink away one by one.
        unit: The size of a typical entry of a table with its own prior, so that one learning rate suits all.
    """

    name: str
    axis: str
    width: int
    prior: str = "scaled"
    start: float = 0.2
    by_column: bool = False
    unit: float = 1.0

    @property
    def scale_name(self) -> str:
        return f"sd[{self.name}]"

    @property
    def scales(self) -> int:
        """How many scales are learned."""
        return 0 if self.prior != "scaled" else self.width if self.by_column else min(self.width, 1)


def sample_tables(tables: Sequence[Table], sizes: Mapping[str, int], priors: Priors) -> dict[str, Any]:
    """NumPyro sites. A scaled table's site holds its standardised entries, on which samplers move best."""
    values = {}
    for table in tables:
        rows = sizes.get(table.axis, 1)
        if not table.width:
            values[table.name] = jnp.zeros((rows, 0))
            continue
        scale = 1.0
        if table.scales:
            scale = numpyro.sample(table.scale_name, priors[table.scale_name].expand((table.scales,)).to_event(1))
        prior = priors[table.name] if table.prior == "own" else dist.Normal()
        with numpyro.plate(table.axis, rows):
            values[table.name] = scale * numpyro.sample(table.name, prior.expand((table.width,)).to_event(1))
    return values


@dataclass(frozen=True)
class Group:
    """The tables of one axis, side by side under one guide. Each separate array would lengthen the compilation."""

    tables: tuple[Table, ...]
    rows: int

    @property
    def columns(self) -> dict[str, slice]:
        ends = np.cumsum([table.width for table in self.tables]).tolist()
        return {table.name: slice(end - table.width, end) for table, end in zip(self.tables, ends, strict=True)}

    def by_column(self, values: Sequence[Any]) -> np.ndarray:
        return np.repeat(values, [table.width for table in self.tables])

    def first_guide(self, spread: float) -> Normal:
        """At zero. Standardised entries start with this `spread`."""
        spreads = self.by_column([0.03 if table.prior == "own" else spread for table in self.tables])
        log_scale = np.tile(np.log(spreads).astype(np.float32), (self.rows, 1))
        return Normal(np.zeros_like(log_scale), log_scale)

    def draw(self, guide: Normal, scales: Any, places: Mapping[str, Any], priors: Priors, noise: Noise) -> Any:
        """One draw of each table, and their part of the evidence lower bound, which is exact for standard normals.

        `scales[places[name]]` are the scales of the table with that name.
        """
        which = [np.broadcast_to(places[t.name] if t.scales else len(scales), t.width) for t in self.tables]
        drawn = guide.draw(noise) * jnp.append(scales, np.float32(1))[np.concatenate(which)]
        standard = self.by_column([table.prior != "own" for table in self.tables])
        bound = jnp.where(standard, -guide.divergence, guide.entropy).sum()
        values = {name: drawn[:, columns] for name, columns in self.columns.items()}
        for table in self.tables:
            if table.prior == "own" and table.width:
                values[table.name], density = constrained(table.unit * values[table.name], priors[table.name])
                bound += density.sum()
        return values, bound


def constrained(raw: Any, prior: dist.Distribution) -> tuple[Any, Any]:
    """The value on the prior's support, and the log-density of `raw`."""
    transform = biject_to(prior.support)
    value = transform(raw)
    return value, prior.log_prob(value) + transform.log_abs_det_jacobian(raw, value)
