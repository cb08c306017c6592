"""One stage's run of the optimiser, and the earlier fit that it may be held to."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from structural.inference.rowwise import Normal, Optimiser, Schedule, Solution
from structural.shopping.blocks import by_user
from structural.shopping.posterior import Marginals, Posterior
from structural.shopping.residuals import Residuals
from structural.shopping.stage import Block, Common, Settled, Shared, Stage

if TYPE_CHECKING:
    from structural.shopping.variational import Problem

# The gain per purchase below which the bound has stopped rising.
_TOLERANCE = 1e-3
_MAX_EPOCHS = 2000


class Earlier(NamedTuple):
    """A fit whose tables of items, categories and periods are kept. `periods` are the new data's rows in it, or -1."""

    posterior: Posterior
    guides: dict[str, Any]
    periods: np.ndarray

    def shared(self, stage: str) -> Shared:
        guides = {axis: Normal(*parts) for axis, parts in self.guides[stage]["guides"].items()}
        if "period" in guides:
            guides["period"] = Normal(*(self._by_period(part, 0) for part in guides["period"]))
        return Shared(guides, self.guides[stage]["log_scales"])

    def joined(self, own: Posterior, by_user: Collection[str]) -> Posterior:
        tables = self.posterior.tables | {name: own.tables[name] for name in by_user if name in own.tables}
        for name in ("period_effect", "category_period"):
            table, scale = tables[name], self.posterior.scales[name].item()
            tables[name] = Marginals(self._by_period(table.loc, 0), self._by_period(table.scale, scale))
        slopes = self.posterior.period_slopes
        slopes = None if slopes is None else self._by_period(slopes, slopes.mean(axis=0))
        return dataclasses.replace(self.posterior, tables=tables, period_slopes=slopes)

    def _by_period(self, values: np.ndarray, new: Any) -> np.ndarray:
        return np.where(self.periods[:, None] < 0, new, values[self.periods])


class Run:
    """One stage's blocks and starting values. Making it starts the compilation."""

    def __init__(
        self,
        problem: "Problem",
        stage: Stage,
        members: np.ndarray,
        records: Sequence[Any],
        arrays: Any,
        residual_shape: tuple[int, ...],
        frozen: Shared | None,
        rng: np.random.Generator,
    ) -> None:
        self._problem, self._stage, self._members, self._rng, self._is_frozen = (
            problem,
            stage,
            members,
            rng,
            frozen is not None,
        )
        known = {
            "one": np.ones((len(problem.inputs.user_rows), 1), np.float32),
            "demographics": problem.inputs.demographics,
        }
        if problem.affinity is not None:
            known["user_affinity"] = problem.affinity.users[problem.inputs.user_rows]
        self._blocks = [
            Block({name: values[users] for name, values in known.items()}, own)
            for users, own in zip(members, records, strict=True)
        ]
        self._shared = stage.first_shared() if frozen is None else frozen
        self._rows = [stage.first_rows() for _ in members]
        residuals = Residuals.first(residual_shape) if stage.residual.width else None
        self._settled = Settled(residuals, np.zeros(residual_shape[0], np.float32))
        common = Common(jax.tree.map(np.float32, problem.priors), np.float32(1 / len(members)), arrays)
        self._optimiser = Optimiser(
            stage, self._shared, self._rows[0], self._settled, self._blocks[0], common, len(members)
        )

    def start(self, values: dict[str, np.ndarray]) -> None:
        for axis, group in self._stage.groups.items():
            for name, columns in group.columns.items():
                if name in values and axis == "user":
                    for guide, users in zip(self._rows, self._members, strict=True):
                        guide.loc[:, columns] = values[name][users]
                elif name in values:
                    self._shared.guides[axis].loc[:, columns] = values[name]

    def solve(self, description: str) -> Solution:
        settings, purchases = self._problem.settings, len(self._problem.inputs.panel.purchase_item)
        schedule = Schedule(_TOLERANCE * purchases, settings.max_steps or _MAX_EPOCHS, learn_shared=not self._is_frozen)
        settled = [self._settled] * len(self._blocks)
        return self._optimiser.run(
            self._rows, settled, self._blocks, schedule, self._rng, description, settings.progress
        )

    def tables(self, solution: Solution) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The guides on the scale of the tables' values, and the learned prior scales."""
        users = Normal(*(by_user([guide[part] for guide in solution.rows], self._members) for part in (0, 1)))
        scales = {
            name: np.exp(solution.shared.log_scales[place])[None, None] for name, place in self._stage.places.items()
        }
        tables = {}
        for axis, group in self._stage.groups.items():
            guide = solution.shared.guides.get(axis, users)
            for table, columns in zip(group.tables, group.columns.values(), strict=True):
                unit = scales[table.name][0] if table.scales else np.float32(table.unit)
                tables[table.name] = Marginals(unit * guide.loc[:, columns], unit * np.exp(guide.log_scale[:, columns]))
        return tables, scales
