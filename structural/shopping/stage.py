"""A row-wise objective over tables and one large residual: what the item stage and the category stage share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.inference.rowwise import Noise, Normal, Slopes
from structural.shopping import nudges
from structural.shopping.factors import Group, Table
from structural.shopping.nudges import Nudge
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
    """`sizes` counts the rows of each axis, with the users of one block.

    Draws are nudged once the learning rate is under `nudged_below`, which doubles the work of a step.
    """

    tables: tuple[Table, ...]
    residual: Table
    sizes: tuple[tuple[str, int], ...]
    nudged_below: float = field(default=0.0, kw_only=True)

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
        """Users' guides learn from a draw of their own. The shared parameters may learn from a nudged one."""

        def turn(at: Any, carried: tuple[Slopes, Nudge]) -> tuple[Slopes, Nudge]:
            earlier, nudge = carried
            found, nudge = self._turn(at, nudge, (shared, rows, settled), block, common, noise, rate)
            kept = jax.tree.map(lambda new, old: jnp.where(at == 0, new, old), found, earlier)
            return kept._replace(shared=found.shared), nudge

        still = Nudge(jnp.zeros_like(rows.loc), settled.residuals and jnp.zeros_like(settled.residuals.pull))
        if not self.nudged_below:
            return self._turn(0, still, (shared, rows, settled), block, common, noise, rate)[0]
        # A loop, so that the two turns are compiled once.
        turns = 1 + (rate < self.nudged_below)
        return jax.lax.fori_loop(0, turns, turn, (Slopes(0 * rate, shared, rows, settled), still))[0]

    def _turn(
        self, at: Any, nudge: Nudge, state: tuple[Any, ...], block: Block, common: Common, noise: Noise, rate: Any
    ) -> tuple[Slopes, Nudge]:
        (shared, rows, (residuals, levels)), own = state, nudges.noise_of_turn(noise, at)
        row_noise, natural = own(rows.loc.shape), jnp.minimum(_NATURAL * rate, 0.5)
        forward = partial(self._forward, block=block, common=common, noise=noise, row_noise=row_noise + nudge.rows)
        (factors, others, felt, log_scale, bound), pull = jax.vjp(forward, shared, rows)

        def likelihood(total: Any) -> Derivatives:
            return self.likelihood(total, others, block.records, common.arrays, noise.other(at), levels)

        if residuals is None:
            fit = likelihood(factors)
            slope, by_scale, moved, residual_nudge = fit.total, 0 * log_scale, None, None
        else:
            sums, scale = self.set_sums(block.records), jnp.exp(log_scale)
            given = residuals.given(factors + felt, scale, sums)
            mean = scale**2 * given.pressure
            drawn = given.residual(scale, own(factors.shape), self.set_noise(block.records, own)) + nudge.residuals
            fit = likelihood(factors + drawn)
            # What the quadratics foresaw of the draw is taken out, so these hold for a nudged draw too.
            slope = given.passed_on(fit.total + residuals.bend(drawn - mean, sums), sums)
            missed = slope - given.pressure
            by_scale = (given.excess(scale) + missed * (drawn + mean)).sum()
            centred = [factors + part + felt - given.shift for part in (mean, drawn)]
            moved = residuals.moved(*centred, fit.total, fit.curvature, sums, natural)
            bound, residual_nudge = bound + residuals.bound(given, scale, sums), nudges.residual_nudge(scale, missed)
        by_shared, by_rows = pull((slope, fit.others, slope - fit.total, by_scale, jnp.ones_like(bound)))
        found = Slopes(bound + fit.value, by_shared, by_rows, Settled(moved, levels + natural * fit.drift))
        return found, Nudge(nudges.row_nudge(rows, row_noise, by_rows.loc), residual_nudge)

    def _forward(
        self, shared: Shared, rows: Normal, *, block: Block, common: Common, noise: Noise, row_noise: Any
    ) -> tuple[Any, ...]:
        places, scales = self.places, jnp.exp(shared.log_scales)
        parts = zip(self.scaled, jnp.split(scales, [place[0] for place in places.values()][1:]), strict=True)
        densities = jnp.concatenate([common.priors[table.scale_name].log_prob(part) for table, part in parts])
        values, bound = dict(block.users), common.share * (densities + shared.log_scales).sum()
        for axis, group in self.groups.items():
            source: Any = (lambda _: row_noise) if axis == "user" else noise
            drawn, part = group.draw(shared.guides.get(axis, rows), scales, places, common.priors, source)
            values, bound = values | drawn, bound + (part if axis == "user" else common.share * part)
        factors, others = self.predictors(values, block.records, common.arrays)
        return factors, others, self.felt_with_residual(others, block.records), shared.log_scales[-1], bound


def take(table: Any, rows: Any) -> Any:
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_up(values: Any, rows: Any, count: int) -> Any:
    empty = jnp.zeros((count, *values.shape[1:]), values.dtype)
    return empty.at[rows].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
