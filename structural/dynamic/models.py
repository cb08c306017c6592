"""The models that users write."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.dynamic.data import DecisionData, Panel, panel_of
from structural.dynamic.estimation import DynamicSettings, by_likelihood, by_posterior, identification_findings
from structural.dynamic.fits import DynamicFit
from structural.dynamic.grid import Grid
from structural.dynamic.laws import matrices_in
from structural.dynamic.objective import LogLikelihood, log_likelihood_at
from structural.dynamic.parameters import (
    DISCOUNT,
    SHARES,
    Layout,
    Priors,
    require_discount,
    require_discount_prior,
    require_priors,
)
from structural.dynamic.payoffs import Payoffs, Preferences
from structural.dynamic.program import Histories, ModelData, dynamic_model
from structural.dynamic.rules import Moves
from structural.dynamic.solution import Solution
from structural.dynamic.solved import fingerprint
from structural.dynamic.specification import (
    Specification,
    Tally,
    availability,
    horizon_periods,
    laws_of,
    periods_of,
    require_available,
)
from structural.errors import DataError, listing, require_one_of
from structural.inference.estimates import Estimates
from structural.numerics.precision import in_float64, to_device, to_numpy
from structural.results.result import Finding


class DynamicModel(ABC):
    """What `DynamicChoice` and `BusEngine` can do."""

    @abstractmethod
    def general(self, panel: Panel | None = None) -> "DynamicChoice":
        """The model in its general form. Default priors may follow the scale of the `panel`."""

    @collective()
    @resumable
    @in_float64
    def fit(
        self, data: DecisionData, method: str = "mcmc", *, start: Mapping[str, Any] | None = None, **options: Any
    ) -> DynamicFit:
        """Estimate the parameters.

        Args:
            data: The panel.
            method: `"mle"` is the nested fixed point; `"ccp"` Hotz and Miller's estimator, and `"npl"` that iterated
                to the end; `"mcmc"` and `"svi"` give the posterior. The first three ignore the priors, and keep
                their supports.
            start: Starting values by parameter.
            **options: See `DynamicSettings`.
        """
        settings = DynamicSettings.of(method, options)
        arrays, tally = self._bind(data)
        specification = tally.specification
        if not specification.layout.variables:
            raise DataError("The model has nothing to estimate. Name the parameters in priors=.")
        if method == "ccp" and specification.layout.types > 1:
            raise DataError("Latent types have no observed choice probabilities. Use method='npl' or method='mle'.")
        tally.require_estimable()
        estimate: Any = by_posterior if method in ("mcmc", "svi") else by_likelihood
        found = estimate(to_device(arrays), tally, settings, start or {})
        everything, rows = found.estimates, sum(len(variable.rows) for variable in specification.layout.variables)
        parts = (everything.draws, everything.estimate, everything.std_error, everything.normal)
        shown = Estimates(tuple(specification.layout.variables), *(part[..., :rows] for part in parts))
        point = specification.completed(everything.split(everything.estimate[None]))
        findings = (*found.findings, *identification_findings(specification.layout, shown))
        common = (settings, shown, found.log_likelihood, found.statistics, findings)
        own = (specification, tally.moves.panel, everything, found.model_based)
        fit = DynamicFit(*common, *own, *self._identity(arrays.payoffs, specification, point))
        fit.warn_of_problems()
        return fit

    @in_float64
    def solve(self, parameters: Mapping[str, Any], *, start: Any = None) -> Solution:
        """The model at known `parameters`, which needs given transitions.

        `start` is the state that units begin in, or a list of equally likely ones; by default the first.
        """
        model = self.general()
        specification = model.specify(None)[0]
        values = specification.layout.checked(parameters, "parameters")
        point = specification.completed({name: value[None] for name, value in values.items()})
        require_discount(point[DISCOUNT][0])
        if (point[SHARES] < 0).any() or abs(point[SHARES].sum() - 1) > 1e-9:
            raise DataError(
                f"{SHARES!r} must not be negative, and must sum to one, unlike {listing(point[SHARES][0])}."
            )
        findings = (Finding("The Bellman equation is solved whenever a table is asked for; a failure is an error."),)
        identity = self._identity(model.payoffs(specification), specification, point)
        solution = Solution(specification, point, specification.grid.mass_at(start), findings, *identity)
        solution.values()
        return solution

    def simulate(
        self,
        parameters: Mapping[str, Any],
        units: int,
        periods: int | None = None,
        *,
        start: Any = None,
        **options: Any,
    ) -> pd.DataFrame:
        """`solve(parameters, start=start).simulate(units, periods, stationary=, seed=)`."""
        return self.solve(parameters, start=start).simulate(units, periods, **options)

    @in_float64
    def log_likelihood(self, data: DecisionData, parameters: Mapping[str, Any]) -> LogLikelihood:
        """The choices' log-likelihood at `parameters`, with its exact `gradient` and `hessian`."""
        arrays, tally = self._bind(data)
        return log_likelihood_at(to_device(arrays), tally, parameters)

    @in_float64
    def prepare(self, data: DecisionData) -> ModelData:
        """The arrays and priors that `numpyro_model` takes."""
        # NumPyro calls `numpyro_model` while tracing, when even work on constants would give tracers.
        with jax.ensure_compile_time_eval():
            return to_numpy(self._bind(data)[0])

    def numpyro_model(self, data: DecisionData | ModelData) -> None:
        """The model as a NumPyro function, of `DecisionData` or (much faster) of `prepare(data)`."""
        dynamic_model(data if isinstance(data, ModelData) else self.prepare(data))

    def _bind(self, data: DecisionData) -> tuple[ModelData, Tally]:
        model = self.general(panel := panel_of(data))
        specification, tally = model.specify(panel)
        assert tally is not None
        tally.require_counted_from_zero()
        tally.require_possible()
        layout = specification.layout
        priors = Priors.of(layout, model.all_priors, specification.discount, specification.evidence)
        observed = tally.counts if layout.types == 1 else Histories.of(tally)
        start = np.zeros((layout.types, specification.grid.size))
        return ModelData(model.payoffs(specification), priors, specification.chain, observed, start), tally

    def _identity(self, payoffs: Payoffs, specification: Specification, point: Any) -> tuple[np.ndarray, Any, Any]:
        """What a result needs to find its utility function again: a fingerprint, or else the whole built-in model."""
        if isinstance(self, DynamicChoice):
            return fingerprint(payoffs, specification, point), None, self
        return np.zeros(0), self, self


@dataclass(frozen=True, eq=False, repr=False)
class DynamicChoice(DynamicModel):
    """An agent who each period picks one of a few actions, with logit shocks, knowing how the state will move.

    Attributes:
        utility: A JAX function of `(parameters, state)`, or with a finite horizon of `(parameters, state, period)`.
            `state` holds every state at once. It returns a dictionary with each action's utility.
        transitions: A matrix for each action, dense or sparse, as a list or a dictionary; or `{variable: rule}`. A
            rule is such matrices, one matrix, a function of `(state, action)` that gives the next value,
            `Increments` or `Frequencies`.
        discount_factor: A number in [0, 1); or, to estimate it, `"estimate"` or its prior.
        priors: A NumPyro distribution for each parameter, which gives its name, shape and support.
        states: A count, a list of values, or a dictionary of these by variable. Left out, it is the matrices' size.
        actions: A count or a list of labels. Left out, it is taken from the matrices.
        available: A function of the state that returns `{action: mask}`. Actions left out are always available.
        horizon: The number of periods, or their `range` as the data number them. Left out, it is infinite.
        terminal: A function of `(parameters, state)` that gives the value after the last period; by default zero.
        types: The number of latent types. A unit keeps its type for good.
        varying: The parameters that differ between types, which are numbered in rising order of the first.
        initial: How types relate to a unit's first state: `"independent"` of it, or drawn from each type's
            `"stationary"` distribution. It is needed if units begin in different states.
        first_choice: Whether each unit's first choice counts, though the move into it was not seen.
    """

    utility: Callable[..., Any]
    transitions: Any
    discount_factor: Any
    priors: Mapping[str, Any]
    _: KW_ONLY
    states: Any = None
    actions: Any = None
    available: Any = None
    horizon: int | range | None = None
    terminal: Callable[..., Any] | None = None
    types: int = 1
    varying: Sequence[str] = ()
    initial: str | None = None
    first_choice: bool = True

    def __post_init__(self) -> None:
        if not callable(self.utility) or not (self.terminal is None or (callable(self.terminal) and self.horizon)):
            raise DataError("utility= must be a function, and so must terminal=, which needs a horizon=.")
        require_priors(self.priors)
        require_one_of("initial", self.initial, (None, "independent", *["stationary"] * (self.horizon is None)))
        if DISCOUNT in self.all_priors:
            require_discount_prior(self.all_priors[DISCOUNT], self._estimates_discount)
        if not self._estimates_discount:
            require_discount(self.discount_factor, single=True)
        Layout.of(self.priors, self._estimates_discount, self.types, self.varying)

    def general(self, panel: Panel | None = None) -> "DynamicChoice":
        return self

    @property
    def all_priors(self) -> dict[str, Any]:
        own = {DISCOUNT: self.discount_factor} if isinstance(self.discount_factor, dist.Distribution) else {}
        return dict(self.priors) | own

    def specify(self, panel: Panel | None) -> tuple[Specification, Tally | None]:
        """The model as arrays, with what is to be estimated of its transitions taken from the `panel`."""
        grid = self._grid()
        available, periods = availability(grid, self.available), horizon_periods(self.horizon, grid)
        moves = None if panel is None else Moves(panel, grid.states_of(panel), grid.actions_of(panel))
        if moves is not None:
            require_available(available, moves)
        laws, evidence, events = laws_of(grid, available, self.transitions, moves)
        layout = Layout.of(self.priors, self._estimates_discount, self.types, self.varying)
        discount = 0.0 if layout.estimates_discount else float(self.discount_factor)
        from_steady_state = self.initial == "stationary" and self.types > 1
        specification = Specification(
            grid, available, laws, evidence, layout, discount, periods, self.first_choice, from_steady_state
        )
        if moves is None:
            return specification, None
        tally = Tally(specification, moves, periods_of(periods, moves.panel), events)
        self._require_clear_start(tally)
        return specification, tally

    def payoffs(self, specification: Specification) -> Payoffs:
        preferences = Preferences(self.utility, self.terminal, specification.grid, specification.periods)
        return Payoffs.of(preferences, specification.layout, specification.available)

    def __repr__(self) -> str:
        grid = self._grid()
        actions, parameters = listing(grid.actions), listing(self.priors, 10)
        return f"DynamicChoice: {grid.size:,} states; actions {actions}; parameters {parameters}"

    @property
    def _estimates_discount(self) -> bool:
        given = self.discount_factor
        return isinstance(given, dist.Distribution) or (isinstance(given, str) and given == "estimate")

    def _grid(self) -> Grid:
        matrices = matrices_in(self.transitions)
        keys = set(self.transitions) if isinstance(self.transitions, Mapping) else set()
        by_action = len(matrices) > 1 and not (isinstance(self.states, Mapping) and keys & set(self.states))
        if (self.states is None and not matrices) or (self.actions is None and not by_action):
            raise DataError(
                "Give states= and actions=. They can be left out only if transitions= is a matrix by action."
            )
        actions = list(self.transitions) if isinstance(self.transitions, Mapping) else len(matrices)
        states = np.shape(matrices[0])[0] if self.states is None else self.states
        return Grid.of(states, actions if self.actions is None else self.actions)

    def _require_clear_start(self, tally: Tally) -> None:
        """Two things that would bias the estimates without a sign."""
        if not isinstance(self.horizon, range | None) and tally.periods.min() > 0:
            first = tally.periods.min()
            raise DataError(
                f"horizon={self.horizon} counts periods from 0, and the data begin at {first}. Say which is meant: "
                f"horizon=range({self.horizon}), or horizon=range({first}, {first + self.horizon})."
            )
        if self.types > 1 and self.initial is None and np.ptp(tally.first_states) > 0:
            raise DataError(
                "Units begin in different states, which may reflect their types. Pass initial='stationary' if they "
                "had long been running when the data begin, or initial='independent' if first states say nothing "
                "about types."
            )
