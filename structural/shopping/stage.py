"""A row-wise objective over tables and one large residual: what the item stage and the category stage share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.inference.rowwise import Noise, Normal, Slopes
from structural.shopping.factors import Group, Table
from structural.shopping.residuals import SetSums

# Natural gradients take this many times Adam's rate.
_NATURAL = 3.0
_SHARED_SPREAD, _USER_SPREAD = 0.2, 0.6


class Shared(NamedTuple):
    """Guides by axis, and the logs of the scales. Scales are point estimates: a whole table informs each."""

    guides: dict[str, Normal]
    log_scales: Any


class Common(NamedTuple):
    """`share` is the part of the terms that belong to no user which each block carries."""

    priors: Any
    share: Any
    arrays: Any


class Block(NamedTuple):
    """`users` holds known values by user, such as demographics, and `records` the observations."""

    users: dict[str, Any]
    records: Any


class Derivatives(NamedTuple):
    """A log-likelihood, its slopes in the total and the other predictors, and minus its curvature in the total.

    `drift` is how far the `levels` are from where they should be.
    """

    value: Any
    total: Any
    others: Any
    curvature: Any
    drift: Any = 0.0


class Settled(NamedTuple):
    """What a block updates without Adam: its residuals' guide, if any, and running `levels` by row of the total."""

    residuals: Any
    levels: Any


@dataclass(frozen=True)
class Stage(ABC):
    """`sizes` counts the rows of each axis, with the users of one block."""

    tables: tuple[Table, ...]
    residual: Table
    sizes: tuple[tuple[str, int], ...]

    @abstractmethod
    def predictors(self, values: dict[str, Any], records: Any, arrays: Any) -> tuple[Any, Any]:
        """At one draw of the tables: the array that the residual is added to, and whatever else the likelihood uses."""

    @abstractmethod
    def likelihood(self, total: Any, others: Any, records: Any, arrays: Any, noise: Noise, levels: Any) -> Derivatives:
        """Written out, because the curvature then comes from the same pass over the observations."""

    @abstractmethod
    def felt_with_residual(self, others: Any, records: Any) -> Any:
        """What the other predictors add, on average, to each residual's observations. Its guide offsets that too."""

    def set_sums(self, records: Any) -> SetSums | None:
        """How to sum the residuals of a choice set, if they come in sets."""
        return None

    def set_noise(self, records: Any, noise: Noise) -> Any:
        return 0.0

    @property
    def groups(self) -> dict[str, Group]:
        axes = dict.fromkeys(table.axis for table in self.tables)
        rows = dict(self.sizes)
        return {axis: Group(tuple(t for t in self.tables if t.axis == axis), rows.get(axis, 1)) for axis in axes}

    @property
    def scaled(self) -> list[Table]:
        return [table for table in (*self.tables, self.residual) if table.scales]

    @property
    def places(self) -> dict[str, np.ndarray]:
        """Where each table's scales stand in the vector of them all. The residual's is the last."""
        ends = np.cumsum([table.scales for table in self.scaled])
        return {table.name: np.arange(end - table.scales, end) for table, end in zip(self.scaled, ends, strict=True)}

    def first_shared(self) -> Shared:
        guides = {axis: group.first_guide(_SHARED_SPREAD) for axis, group in self.groups.items() if axis != "user"}
        return Shared(
            guides, np.log([table.start for table in self.scaled for _ in range(table.scales)], dtype=np.float32)
        )

    def first_rows(self) -> Normal:
        return self.groups["user"].first_guide(_USER_SPREAD)

    def slopes(
        self, shared: Shared, rows: Normal, settled: Settled, block: Block, common: Common, noise: Noise, rate: Any
    ) -> Slopes:
        def forward(shared: Shared, rows: Normal) -> tuple[Any, ...]:
            places, scales = self.places, jnp.exp(shared.log_scales)
            parts = zip(self.scaled, jnp.split(scales, [place[0] for place in places.values()][1:]), strict=True)
            densities = jnp.concatenate([common.priors[table.scale_name].log_prob(part) for table, part in parts])
            values, bound = dict(block.users), common.share * (densities + shared.log_scales).sum()
            for axis, group in self.groups.items():
                drawn, part = group.draw(shared.guides.get(axis, rows), scales, places, common.priors, noise)
                values, bound = values | drawn, bound + (part if axis == "user" else common.share * part)
            factors, others = self.predictors(values, block.records, common.arrays)
            return factors, others, self.felt_with_residual(others, block.records), shared.log_scales[-1], bound

        (factors, others, felt, log_scale, bound), pull = jax.vjp(forward, shared, rows)
        one, (residuals, levels), natural = jnp.ones_like(bound), settled, jnp.minimum(_NATURAL * rate, 0.5)
        if residuals is None:
            fit = self.likelihood(factors, others, block.records, common.arrays, noise, levels)
            slopes = pull((fit.total, fit.others, jnp.zeros_like(felt), 0 * one, one))
            return Slopes(bound + fit.value, slopes[0], slopes[1], Settled(None, levels + natural * fit.drift))
        sums, scale = self.set_sums(block.records), jnp.exp(log_scale)
        given = residuals.given(factors + felt, scale, sums)
        total = factors + given.residual(scale, noise(factors.shape), self.set_noise(block.records, noise))
        fit = self.likelihood(total, others, block.records, common.arrays, noise, levels)
        slope = given.passed_on(fit.total, sums)
        slopes = pull((slope, fit.others, slope - fit.total, given.excess(scale).sum(), one))
        centred = [part + felt - given.shift for part in (factors + scale**2 * given.pressure, total)]
        moved = Settled(
            residuals.moved(*centred, fit.total, fit.curvature, sums, natural), levels + natural * fit.drift
        )
        return Slopes(bound + fit.value + residuals.bound(given, scale, sums), slopes[0], slopes[1], moved)


def take(table: Any, rows: Any) -> Any:
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_up(values: Any, rows: Any, count: int) -> Any:
    empty = jnp.zeros((count, *values.shape[1:]), values.dtype)
    return empty.at[rows].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
