"""Rust's (1987) model of engine replacement."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import numpyro.distributions as dist

from structural.dynamic.data import Panel
from structural.dynamic.grid import Grid
from structural.dynamic.models import DynamicChoice, DynamicModel
from structural.dynamic.parameters import DISCOUNT, MOVES, SHARES, Values, require_priors
from structural.dynamic.rules import Increments, steps_and_probabilities
from structural.errors import DataError, require_count, require_one_of
from structural.storable import storable

_ACTIONS = ("keep", "replace")
_POWERS = {
    "linear": {"maintenance": 1.0},
    "quadratic": {"maintenance": 1.0, "maintenance_quadratic": 2.0},
    "square_root": {"maintenance": 0.5},
}
# A prior's spread, in the log-odds of replacing.
_PRIOR_SCALE = 20.0


@storable
@dataclass(frozen=True, eq=False)
class BusEngine(DynamicModel):
    """Each period, keep an engine and pay to maintain it, or pay `replacement_cost` and start again from state 0.

    The actions are `keep` and `replace`, or 0 and 1. As in Rust's likelihood, a choice counts only if the move into
    it is known, so a bus's first period is left out unless the data give its increment.

    Attributes:
        states: The number of mileage bins. Mileage stops at the last.
        discount_factor: A number in [0, 1); or, to estimate it, `"estimate"` or its prior.
        cost: `"linear"`: `scale * maintenance * state`. `"square_root"` takes the root of the state, and
            `"quadratic"` adds `scale * maintenance_quadratic * state**2`.
        scale: Multiplies the maintenance parameters.
        increments: The probabilities of moving 0, 1, 2, ... bins in a period. Left out, they are estimated.
        priors: Replaces default priors, by parameter.
        types: With `varying` and `initial`, latent types as in `DynamicChoice`.
    """

    states: int = 90
    discount_factor: Any = 0.9999
    _: KW_ONLY
    cost: str = "linear"
    scale: float = 0.001
    increments: Sequence[float] | Mapping[int, float] | None = None
    priors: Mapping[str, Any] | None = None
    types: int = 1
    varying: Sequence[str] = ()
    initial: str | None = None
    terminal: ClassVar[None] = None

    def __post_init__(self) -> None:
        require_count("states", self.states, 2)
        require_one_of("cost", self.cost, _POWERS)
        if not isinstance(self.scale, int | float | np.number) or not 0 < self.scale < np.inf:
            raise DataError(f"scale= must be a positive number, not {self.scale!r}.")
        if self.increments is not None:
            steps_and_probabilities(self.increments)
        require_priors(self.priors or {})
        for name in self.priors or {}:
            require_one_of("priors", name, ["replacement_cost", *_POWERS[self.cost], DISCOUNT, SHARES, MOVES])
        self.general()

    def utility(self, parameters: Values, state: np.ndarray) -> dict[str, Any]:
        upkeep = sum(parameters[name] * (self.scale * state**power) for name, power in _POWERS[self.cost].items())
        return {"keep": -upkeep, "replace": -parameters["replacement_cost"]}

    def general(self, panel: Panel | None = None) -> DynamicChoice:
        """The same model as a `DynamicChoice`."""
        return DynamicChoice(
            self.utility,
            Increments(self.increments, after={"replace": 0}),
            self.discount_factor,
            self._default_priors(panel) | dict(self.priors or {}),
            states=self.states,
            actions=_ACTIONS,
            types=self.types,
            varying=self.varying,
            initial=self.initial,
            first_choice=False,
        )

    def _default_priors(self, panel: Panel | None) -> dict[str, Any]:
        """A cost counts at a typical mileage, for as long as the agent looks ahead or an engine lasts."""
        mileage, periods = self.states / 3, 1.0
        if panel is not None:
            states = Grid.of(self.states, _ACTIONS).states_of(panel)
            rises = np.maximum(np.diff(states), 0)[~panel.is_first[1:]]
            mileage = max(states.mean(), 1.0)
            patience = 1 / (1 - self.discount_factor) if isinstance(self.discount_factor, int | float) else np.inf
            periods = max(1.0, min(patience, mileage * rises.size / max(rises.sum(), 1)))
        spreads = {name: _PRIOR_SCALE / (self.scale * mileage**p * periods) for name, p in _POWERS[self.cost].items()}
        return {
            name: dist.Normal(0.0, float(own)) for name, own in ({"replacement_cost": _PRIOR_SCALE} | spreads).items()
        }
