"""A row-wise evidence lower bound for any likelihood of some `Table`s, and its maximisation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from structural.errors import DataError, suggestion
from structural.inference.rowwise import Noise, Normal, Optimiser, Schedule, Slopes, Solution
from structural.inference.settings import Settings
from structural.shopping.blocks import by_user
from structural.shopping.factors import Group, Table
from structural.shopping.latent.guides import Guides
from structural.shopping.posterior import Marginals

Values = dict[str, Any]
_SHARED_SPREAD, _USER_SPREAD, _MAX_EPOCHS = 0.1, 0.4, 2000


class Common(NamedTuple):
    """`share` is the part of the terms that belong to no user which each block carries."""

    priors: Any
    share: Any
    arrays: Any


@dataclass(frozen=True)
class Latent(ABC):
    """`sizes` counts the rows of each axis, with the users of one block."""

    tables: tuple[Table, ...]
    sizes: tuple[tuple[str, int], ...]

    @abstractmethod
    def likelihood(self, values: Values, settled: Any, block: Any, common: Common, noise: Noise) -> tuple[Any, Any]:
        """A block's log-likelihood at one draw of the tables, and the new value of its `settled` state."""

    @property
    def groups(self) -> dict[str, Group]:
        axes, rows = dict.fromkeys(table.axis for table in self.tables), dict(self.sizes)
        return {axis: Group(tuple(t for t in self.tables if t.axis == axis), rows.get(axis, 1)) for axis in axes}

    @property
    def places(self) -> dict[str, np.ndarray]:
        """Where each table's scales stand in the vector of them all."""
        ends = np.cumsum([table.scales for table in self.tables])
        return {t.name: np.arange(end - t.scales, end) for t, end in zip(self.tables, ends, strict=True) if t.scales}

    def slopes(
        self, shared: Any, rows: Normal, settled: Any, block: Any, common: Any, noise: Noise, rate: Any
    ) -> Slopes:
        def bound(shared: Any, rows: Normal) -> tuple[Any, Any]:
            (guides, log_scales), places = shared, self.places
            values: dict[str, Any] = {}
            scales = jnp.exp(log_scales)
            densities = [common.priors[f"sd[{name}]"].log_prob(scales[at]).sum() for name, at in places.items()]
            total = common.share * (sum(densities) + log_scales.sum())
            for axis, group in self.groups.items():
                drawn, part = group.draw(guides.get(axis, rows), scales, places, common.priors, noise)
                values |= drawn
                total += part if axis == "user" else common.share * part
            fit, moved = self.likelihood(values, settled, block, common, noise)
            return total + fit, moved

        (value, moved), slopes = jax.value_and_grad(bound, (0, 1), has_aux=True)(shared, rows)
        return Slopes(value, slopes[0], slopes[1], moved)


@dataclass(frozen=True)
class Climb:
    """One maximisation. `members[block, slot]` are the users, and `arrays` the data that every block reads."""

    objective: Latent
    members: np.ndarray
    blocks: Sequence[Any]
    settled: list[Any]
    arrays: Any
    priors: Mapping[str, Any]

    def run(
        self,
        starts: Values | Solution,
        tolerance: float,
        settings: Settings,
        description: str,
        held: Guides | None = None,
        rates: tuple[float, ...] = Schedule.rates,
    ) -> tuple[Guides, Solution]:
        """From standardised values, or from an earlier run. With `held`, only the users' own tables are fitted."""
        shared, rows = (starts.shared, starts.rows) if isinstance(starts, Solution) else self._first(starts)
        if held is not None:
            shared = ({axis: self._guide_of(held, axis) for axis in shared[0]}, self._log_scales(held))
        common = Common(jax.tree.map(np.float32, dict(self.priors)), np.float32(1 / len(self.members)), self.arrays)
        optimiser = Optimiser(
            self.objective, shared, rows[0], self.settled[0], self.blocks[0], common, len(self.members)
        )
        schedule = Schedule(tolerance, settings.max_steps or _MAX_EPOCHS, rates, learn_shared=held is None)
        rng = np.random.default_rng([settings.seed, 1])
        solution = optimiser.run(rows, self.settled, self.blocks, schedule, rng, description, settings.progress)
        return self._guides(solution.shared, solution.rows), solution

    def first_guides(self, starts: Values) -> Guides:
        return self._guides(*self._first(starts))

    def _first(self, starts: Values) -> tuple[Any, list[Normal]]:
        groups = self.objective.groups
        guides = {axis: group.first_guide(_SHARED_SPREAD) for axis, group in groups.items() if axis != "user"}
        rows = [groups["user"].first_guide(_USER_SPREAD) for _ in self.members]
        for axis, group in groups.items():
            for name in group.columns.keys() & starts.keys():
                if axis == "user":
                    for guide, users in zip(rows, self.members, strict=True):
                        guide.loc[:, group.columns[name]] = starts[name][users]
                else:
                    guides[axis].loc[:, group.columns[name]] = starts[name]
        scales = [table.start for table in self.objective.tables for _ in range(table.scales)]
        return (guides, np.log(scales, dtype=np.float32)), rows

    def _guides(self, parameters: Any, rows: list[Normal]) -> Guides:
        shared, log_scales = parameters
        users = Normal(*(by_user([guide[part] for guide in rows], self.members) for part in (0, 1)))
        scales = {name: np.exp(log_scales[at]) for name, at in self.objective.places.items()}
        tables = {}
        for axis, group in self.objective.groups.items():
            guide = shared.get(axis, users)
            for table in group.tables:
                unit, columns = scales.get(table.name, np.float32(table.unit)), group.columns[table.name]
                tables[table.name] = Marginals(unit * guide.loc[:, columns], unit * np.exp(guide.log_scale[:, columns]))
        own = {t.name: self.priors[t.name] for t in self.objective.tables if t.prior == "own" and t.width}
        return Guides(tables, {table.name: table.axis for table in self.objective.tables}, scales, own)

    def _guide_of(self, held: Guides, axis: str) -> Normal:
        parts = [
            np.stack([held.tables[t.name].loc, held.tables[t.name].scale]) / held.scales.get(t.name, t.unit)
            for t in self.objective.groups[axis].tables
        ]
        loc, scale = np.concatenate(parts, axis=2, dtype=np.float32)
        return Normal(loc, np.log(scale))

    def _log_scales(self, held: Guides) -> np.ndarray:
        return np.log(np.concatenate([np.zeros(0, np.float32), *(held.scales[name] for name in self.objective.places)]))


def priors_of(tables: Sequence[Table], defaults: Mapping[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A prior for each table that has its own and for each learned scale, which is half-normal unless in `defaults`."""
    names = [t.scale_name if t.scales else t.name for t in tables if t.width and t.prior != "standard"]
    priors = {name: defaults.get(name, dist.HalfNormal(1.0)) for name in names}
    if not isinstance(given, Mapping | None):
        raise DataError("priors= maps names to NumPyro distributions, as in {'log_sensitivity': Normal(0, 1)}.")
    for name, prior in (given or {}).items():
        if name not in priors:
            raise DataError(f"priors= names {name!r}, which this model does not have. {suggestion(name, priors)}")
        if not isinstance(prior, dist.Distribution) or prior.shape() or prior.support.is_discrete:
            raise DataError(f"The prior of {name!r} must be a NumPyro distribution of one continuous number.")
        if name.startswith("sd[") and prior.support(-1e-6):
            raise DataError(f"{name!r} is a standard deviation, so its prior must be positive, like HalfNormal(1).")
    return priors | dict(given or {})
