"""What can be asked of a model once its parameters are known or fitted."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import pandas as pd

from structural.dynamic.chain import Chain, long_run
from structural.dynamic.counterfactuals import evaluate, long_run_of
from structural.dynamic.curves import Curves
from structural.dynamic.outcome import DynamicOutcome
from structural.dynamic.parameters import DISCOUNT, MOVES, SHARES, Values
from structural.dynamic.payoffs import Payoffs, Preferences, utilities
from structural.dynamic.program import Histories, behave, by_type_and_unit
from structural.dynamic.scenarios import ParameterChange
from structural.dynamic.simulation import Cohort, panel_frame, simulate_paths
from structural.dynamic.specification import Specification
from structural.errors import ConvergenceError, DataError, require_count
from structural.numerics.batches import concatenate, map_draws
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.results.result import Diagnostics

_LONG_RUN = ("stationary_distribution", "rate")


class _Shared(NamedTuple):
    chain: Chain
    mass: Any
    histories: Histories | None


class Solved(ABC):
    """Tables come as a DataFrame at the point estimate, whose `summary()` and `plot()` add intervals over `draws`."""

    specification: Specification
    fingerprint: np.ndarray
    built_in: Any
    model: Any

    def __post_init__(self) -> None:
        if self.model is None:
            object.__setattr__(self, "model", self.built_in)

    @abstractmethod
    def parameter_draws(self, draws: int, seed: int = 0) -> Values:
        """Each parameter in that many draws. `draws=0` gives the point estimate as one draw."""

    @abstractmethod
    def diagnostics(self) -> Diagnostics:
        """What was checked."""

    @property
    @abstractmethod
    def population(self) -> np.ndarray:
        """Where units begin, by type, period and state. It sums to one for each type."""

    def values(self, *, relative: bool = False, draws: int = 200) -> Curves:
        """The value of each state before the period's shocks are seen; with `relative`, less the first state's."""
        return self._by_state("relative_value" if relative else "value", ["value"], draws)

    def policy(self, *, draws: int = 200) -> Curves:
        """The probability of each action, a row per state."""
        return self._by_state("probability", self.specification.grid.actions, draws)

    def stationary_distribution(self, *, draws: int = 200) -> Curves:
        """The long-run share of periods spent in each state, for each type."""
        self._require_endless("A stationary distribution")
        return self._by_state("stationary_distribution", ["share"], draws)

    def demand_curve(self, parameter: str, values: Sequence[float], *, per: float = 1, draws: int = 200) -> Curves:
        """How often a unit takes each action in the long run, in `per` periods, at each value of `parameter`."""
        self._require_endless("A demand curve")
        if np.ndim(values) != 1 or not len(values) or not isinstance(per, int | float | np.number) or not per > 0:
            raise DataError("demand_curve takes a list of values, and per= a positive number of periods.")
        if long_run_of(self.specification, self.population)[1]:
            raise DataError(
                "Units leave their states for good, as by exit, so the long run says nothing about demand. "
                "Use counterfactual.evaluate, and its path()."
            )
        changes = [ParameterChange(to={parameter: value}) for value in values]

        def rates(count: int) -> np.ndarray:
            drawn = self.parameter_draws(count)
            changed = concatenate([change.apply(self.specification, drawn) for change in changes])
            return per * self._compute("rate", changed).reshape(len(changes), len(drawn[SHARES]), -1).swapaxes(0, 1)

        actions = pd.Index(self.specification.grid.actions, name="action")
        table = pd.DataFrame(rates(0)[0], pd.Index(np.asarray(values, float), name=parameter), actions)
        require_count("draws", draws, 2)
        curves = Curves.along(parameter, "long_run_rate", table, lambda: rates(draws))
        curves.note = (
            f"Times a unit takes the action in {per:g} period{'s' * (per != 1)}. "
            "The curve can depend on how utility is normalised."
        )
        return curves

    def simulate(
        self, units: int, periods: int | None = None, *, stationary: bool = False, seed: int = 0
    ) -> pd.DataFrame:
        """A panel at the point estimate: `unit`, `period`, the state variables, `action`, and any latent `type`.

        Units begin where the population does or, with `stationary`, in the long-run distribution. With a finite
        horizon they stop at its end, and `periods` may be left out.
        """
        specification, point, mass = self.specification, self.parameter_draws(0), self.population
        horizon = len(specification.periods or ())
        periods = horizon if periods is None and horizon else periods
        for name, value, minimum in (("units", units, 1), ("periods", periods, 1), ("seed", seed, 0)):
            require_count(name, value, minimum)
        require_memory(
            10.0 * units * int(periods or 0), f"Simulating {units:,} units", "Ask for fewer units or periods."
        )
        if stationary:
            self._require_endless("A stationary start")
            mass = self._compute("stationary_distribution", point)[0, :, 0]
        rng = np.random.default_rng(seed)
        joint = (point[SHARES][0, :, None, None] * mass).ravel()
        types, firsts, states = np.unravel_index(rng.choice(joint.size, units, p=joint / joint.sum()), mass.shape)
        lengths = np.full(units, periods)
        cohort = Cohort(types, states, firsts, np.minimum(lengths, horizon - firsts) if horizon else lengths)
        paths = simulate_paths(specification.rows, self._compute("probability", point)[0], point[MOVES][0], cohort, rng)
        return panel_frame(specification, cohort, *paths)

    @in_float64
    def solve_scenarios(
        self,
        scenarios: Sequence[Any],
        *,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = True,
        periods: int | None = None,
        money: Any = None,
        start: str | None = None,
    ) -> DynamicOutcome:
        """What `counterfactual.evaluate` calls.

        Args:
            periods: The length of `path()`: 120, or the rest of a finite horizon.
            money: Puts surplus and costs in money. Either the parameter that is the utility of one unit of money, or
                `{parameter: amount}` for a parameter whose worth in money you know.
            start: Where units are when the change comes: in the old `"steady"` state, or as in the `"data"`. Left
                out, it is the steady state unless units in the data are bound to leave their states for good.
        """
        point = self.parameter_draws(0)
        # Each draw solves two models, so the largest get fewer.
        count = int(np.clip(1e8 // self.specification.rows.targets.size, 100, 1000)) if draws is None else draws
        drawn = self.parameter_draws(count, seed)
        has_draws = any(np.ptp(values, axis=0).any() for values in drawn.values())
        problems = tuple(finding for finding in self.diagnostics().findings if finding.problem)
        options = {"periods": periods, "money": money, "start": start, "progress": progress}
        setting = (self.specification, self._payoffs(), self.population)
        return evaluate(*setting, scenarios, drawn if has_draws else point, problems, **options)

    def with_model(self, model: Any) -> Self:
        """The same result with its `DynamicChoice`, or just its utility function, attached again after loading."""
        if not isinstance(model, type(self.built_in)) and self.built_in is not None:
            raise DataError("This file holds a built-in model, which needs no model=.")
        if not hasattr(model, "utility") and not callable(model):
            raise DataError(f"model= takes the DynamicChoice or its utility function, not {type(model).__name__}.")
        found = model if hasattr(model, "utility") else SimpleNamespace(utility=model, terminal=None)
        result = dataclasses.replace(self, model=found)  # type: ignore[type-var]
        result._payoffs()
        return result

    @in_float64
    def _payoffs(self) -> Payoffs:
        if self.model is None:
            raise DataError("This was loaded without its utility function. Pass it: structural.load(path, model=...).")
        specification, model = self.specification, self.model
        preferences = Preferences(model.utility, model.terminal, specification.grid, specification.periods)
        payoffs = Payoffs.of(preferences, specification.layout, specification.available)
        if self.built_in is None:
            found = fingerprint(payoffs, specification, self.parameter_draws(0))
            if not np.allclose(found, self.fingerprint, rtol=1e-6, atol=1e-9):
                raise DataError(
                    "The utility function gives other values than the one that was fitted or solved: it, or a "
                    "variable that it reads, has changed. Use the original, or fit again."
                )
        return payoffs

    @cached_property
    def _at_point(self) -> np.ndarray:
        shared = _Shared(self.specification.chain, None, None)
        return map_draws(_quantity, (self._payoffs(), "behaviour"), self.parameter_draws(0), shared)

    def _compute(self, quantity: str, values: Values, histories: Histories | None = None) -> np.ndarray:
        """By draw, type, period, column and state; but a `rate` is by draw and action, `joint` by type and unit."""
        shared = _Shared(self.specification.chain, self.population[:, 0] if quantity in _LONG_RUN else None, histories)
        program = quantity if quantity in (*_LONG_RUN, "joint") else "behaviour"
        payoffs, point = self._payoffs(), self.parameter_draws(0)
        is_point = program == "behaviour" and all(np.array_equal(values[name], point[name]) for name in point)
        found = self._at_point if is_point else map_draws(_quantity, (payoffs, program), values, shared)
        if (failed := np.isnan(found).reshape(len(found), -1).any(axis=1)).any():
            raise ConvergenceError(
                f"The model has no finite solution in {failed.sum():,} of {failed.size:,} sets of parameter values. "
                "Check that utility is finite there wherever an action is available"
                + ", and that the chain settles within a million periods." * (quantity in _LONG_RUN)
                + "." * (quantity not in _LONG_RUN)
            )
        return found if program == quantity else _from_behaviour(self.specification, quantity, found, values[DISCOUNT])

    def _by_state(self, quantity: str, columns: Sequence[Any], draws: int) -> Curves:
        require_count("draws", draws, 2)
        specification, grid = self.specification, self.specification.grid
        levels: dict[str, Any] = {"type": range(specification.layout.types)} if specification.layout.types > 1 else {}
        levels |= ({"period": specification.periods} if specification.periods else {}) | grid.variables
        index = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)) if len(levels) > 1 else grid.index

        def compute(count: int) -> np.ndarray:
            found = self._compute(quantity, self.parameter_draws(count))
            return found.swapaxes(-1, -2).reshape(len(found), len(index), len(columns))

        table = pd.DataFrame(compute(0)[0], index, pd.Index(columns, name="action" if len(columns) > 1 else None))
        axis = max(reversed(levels), key=lambda name: len(levels[name]) * (name != "type"))
        return Curves.along(axis, quantity, table, lambda: compute(draws))

    def _require_endless(self, what: str) -> None:
        if self.specification.periods is not None:
            raise DataError(f"{what} needs an infinite horizon. Use simulate() or counterfactual.evaluate() instead.")


def fingerprint(payoffs: Payoffs, specification: Specification, point: Values) -> np.ndarray:
    """A few weighted sums of the utilities at `point`, by which another function can be told from this one."""
    found = np.nan_to_num(utilities(payoffs, specification.available, point)[0])
    return np.array([np.cos(np.arange(found.size) * rate) @ np.arcsinh(found) for rate in (0.0, 1.0, 0.1)])


def _quantity(static: tuple[Payoffs, str], values: Values, shared: _Shared) -> Any:
    (payoffs, name), chain = static, shared.chain
    behaviour = behave(payoffs, chain, values, jnp.zeros((payoffs.layout.types, chain.size)))
    if shared.histories is not None:
        return by_type_and_unit(chain, shared.histories, values, behaviour)
    if name not in _LONG_RUN:
        return jnp.concatenate([behaviour.values[:, :, None], behaviour.log_policy], axis=2)
    moves = chain.moves(values[MOVES])
    mass = payoffs.over_types(lambda kind: long_run(chain, moves, behaviour.policy[kind, 0], shared.mass[kind]))
    if name == "rate":
        return values[SHARES] @ (behaviour.policy[:, 0] * mass[:, None]).sum(axis=2)
    return mass[:, None, None]


def _from_behaviour(specification: Specification, name: str, found: np.ndarray, discount: np.ndarray) -> np.ndarray:
    """One program gives relative values and the log-policy, and the tables that follow from them need no other."""
    values, log_policy = np.split(found, [1], axis=3)
    if name == "relative_value":
        return values - values[..., :1]
    if name == "value":
        discount = discount.reshape(len(found), -1, 1, 1, 1)
        return values.copy() if specification.periods else values + discount / (1 - discount) * values[..., :1]
    return log_policy if name == "log_probability" else np.exp(log_policy) * specification.available
