"""A fitted dynamic model."""

import functools
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp, softmax

from structural.dynamic import checks
from structural.dynamic.curves import Curves
from structural.dynamic.data import DecisionData, Panel, panel_of
from structural.dynamic.parameters import MOVES, SHARES, Values
from structural.dynamic.program import Histories
from structural.dynamic.simulation import pick
from structural.dynamic.solved import Solved
from structural.dynamic.specification import Specification, Tally, require_available
from structural.errors import DataError, require_count
from structural.inference.estimates import Estimates
from structural.inference.fits import Fit, subsample
from structural.numerics.memory import require_memory
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import coordinate, on_request
from structural.results.table import Table
from structural.storable import NOT_STORED, storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class DynamicFit(Fit, Solved):
    """A fitted `DynamicChoice` or `BusEngine`.

    Tables come as a DataFrame at the point estimate, whose `summary()` and `plot()` add intervals over `draws` draws.

    Attributes:
        log_likelihood: Of the choices; with `likelihood="full"`, of the moves too. None after MCMC and SVI.
        model: The model that was fitted. A `DynamicChoice` holds your functions, so it is not saved.
    """

    specification: Specification
    panel: Panel
    everything: Estimates
    model_based: np.ndarray | None
    fingerprint: np.ndarray
    built_in: Any
    model: Any = field(default=None, metadata=NOT_STORED)

    @property
    def title(self) -> str:
        value = "" if self.log_likelihood is None else f"; log-likelihood {self.log_likelihood:,.3f}"
        discount = "" if self.specification.layout.estimates_discount else f", discount {self.specification.discount:g}"
        name = f"{type(self.built_in).__name__ if self.built_in else 'DynamicChoice'}"
        size = f"{self._tally.cells.size:,} decisions by {self._tally.units:,} units"
        how = f"fitted by {self.method.upper()} to {size}{value}"
        return f"{name} ({self.specification.grid.size:,} states{discount}), {how}"

    @property
    def data(self) -> DecisionData:
        """The data that were fitted."""
        return DecisionData.of(self.panel)

    def parameter_draws(self, draws: int, seed: int = 0) -> Values:
        """Each parameter in that many draws, the transition probabilities too. `draws=0` gives the point estimate."""
        return self._values(subsample(self.everything.estimate, self.everything.draws, draws, seed))

    def transition_probabilities(self) -> Table:
        """The estimated probability of each move."""
        if not (labels := self.specification.evidence.labels):
            raise DataError("No transition probability was estimated: all were given, or the moves are certain.")
        index = pd.MultiIndex.from_tuples(labels, names=["variable", "move"])
        table = pd.DataFrame({"probability": self.parameter_draws(0)[MOVES][0]}, index)
        return Table.of(
            "probability", table, lambda: self.parameter_draws(self.everything.draws.size)[MOVES][..., None]
        )

    def type_probabilities(self, data: DecisionData | None = None, *, draws: int = 200) -> Table:
        """The probability that each unit is of each type, given its whole history in `data` or in the fit."""
        if self.specification.layout.types == 1:
            raise DataError("This model has one type. Give it more with types= and varying=.")
        require_count("draws", draws, 2)
        tally = self._tally_of(data)

        def compute(count: int) -> np.ndarray:
            return softmax(self._joint(tally, self.parameter_draws(count)), axis=1).swapaxes(1, 2)

        unit = tally.moves.panel.unit
        table = pd.DataFrame(compute(0)[0], unit.labels.rename(unit.name)).rename_axis(columns="type")
        return Table.of("probability", table, lambda: compute(draws))

    def predict(self, data: DecisionData | None = None, *, draws: int = 200) -> Table:
        """Each action's probability, for each row of `data` or of the fit. Types are weighed by the earlier rows."""
        require_count("draws", draws, 2)
        tally = self._tally_of(data)
        panel, back = tally.moves.panel, np.argsort(tally.moves.panel.order)
        actions = pd.Index(self.specification.grid.actions, name="action")
        table = pd.DataFrame(self._predict(tally, self.parameter_draws(0))[0, back], panel.index, actions)
        return Table.of("probability", table, lambda: self._predict(tally, self.parameter_draws(draws))[:, back])

    def hazards(self, by: str | None = None, *, bins: int = 20, draws: int = 200) -> Curves:
        """Fitted against observed shares of each action, in bins of a state variable or of a finite horizon's `period`.

        `plot()` draws them. By default the axis is the one with the most values in the data.
        """
        require_count("draws", draws, 2)
        return checks.hazards(
            self._tally,
            self._visits,
            by,
            bins,
            lambda count: self._compute("probability", self.parameter_draws(count)),
            draws,
        )

    def plot_hazards(self, by: str | None = None, level: float = 0.95) -> "Figure":
        """`hazards(by).plot(level)`."""
        return self.hazards(by).plot(level)

    def posterior_predictive(self, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """Compare the panel with panels simulated from each unit's first state."""
        require_count("draws", draws, 2)
        values = self.parameter_draws(draws, seed)
        weights = np.broadcast_to(values[SHARES][..., None], (*values[SHARES].shape, self._tally.units))
        if self.specification.stationary_start:
            weights = weights * self._compute("stationary_distribution", values)[:, :, 0, 0, self._tally.first_states]
        policies = self._compute("probability", values)
        return checks.simulated_panels(self._tally, policies, values[MOVES], weights, seed, self.settings.progress)

    @cached_property
    def population(self) -> np.ndarray:
        """The share of each type's rows by period and state: of all rows, or with a finite horizon of first rows."""
        (periods, _, size), tally = self.specification.cells, self._tally
        rows = self.panel.is_first if self.specification.periods else slice(None)
        places, units = (tally.periods * size + tally.moves.states)[rows], self.panel.unit.codes[rows]
        mass = np.stack([np.bincount(places, own[units] + 1e-100, periods * size) for own in self._weights])
        return (mass / mass.sum(axis=1, keepdims=True)).reshape(-1, periods, size)

    @cached_property
    def _tally(self) -> Tally:
        return self._tally_of(self.data)

    @cached_property
    def _weights(self) -> np.ndarray:
        """Each unit's type probabilities at the point estimate."""
        if self.specification.layout.types == 1:
            return np.ones((1, self._tally.units))
        return softmax(self._joint(self._tally, self.parameter_draws(0))[0], axis=0)

    @property
    def _visits(self) -> np.ndarray:
        """The expected number of choices by type, period and state."""
        return (self._weights @ self._tally.choices_by_unit).reshape(-1, *self.specification.cells).sum(axis=2)

    def _tally_of(self, data: DecisionData | None) -> Tally:
        if data is None:
            return self._tally
        moves, periods = self.specification.cells_of(panel_of(data))
        require_available(self.specification.available, moves)
        return Tally(self.specification, moves, periods)

    def _values(self, flat: np.ndarray) -> Values:
        return self.specification.completed(self.everything.split(flat))

    def _joint(self, tally: Tally, values: Values) -> np.ndarray:
        return self._compute("joint", values, Histories.of(tally))[..., : tally.units]

    def _predict(self, tally: Tally, values: Values) -> np.ndarray:
        panel, states, actions = tally.moves
        floats = 4.0 * values[SHARES].size * states.size * len(self.specification.grid.actions)
        require_memory(floats, f"Predicting {states.size:,} rows in {len(values[SHARES]):,} draws", "Lower draws=.")
        policy = self._compute("probability", values).swapaxes(-1, -2)[:, :, tally.periods, states]
        if self.specification.layout.types == 1:
            return policy[:, 0]
        logs = np.log(np.maximum(policy[:, :, np.arange(states.size), actions], 1e-300)) * tally.counted
        later = np.cumsum(logs[..., ::-1], axis=2)[..., ::-1]
        beyond = np.pad(later[..., panel.is_first][..., 1:], ((0, 0), (0, 0), (0, 1)))
        weights = softmax((self._joint(tally, values) + beyond)[..., panel.unit.codes] - later, axis=1)
        return (weights[..., None] * policy).sum(axis=1)

    def _data_groups(self) -> dict[str, xr.Dataset]:
        if self.model is None:
            return {}
        tally, layout = self._tally, self.everything.draws.shape[:2]
        drawn = functools.partial(self.parameter_draws, layout[0] * layout[1])
        # Leave-one-out formulas take the draws for a posterior, whose spread is the Hessian's and not the sandwich's.
        model_based = drawn if self.model_based is None else functools.partial(self._values, self.model_based)
        rows, rng = {"row": self.panel.order[tally.counted]}, np.random.default_rng(self.settings.seed)
        is_mixture = self.specification.layout.types > 1

        def log_likelihood() -> np.ndarray:
            if is_mixture:
                return logsumexp(self._joint(tally, model_based()), axis=1)
            require_memory(2.0 * layout[0] * layout[1] * tally.cells.size, "Every row's likelihood", "Lower draws=.")
            return self._compute("log_probability", model_based()).reshape(layout[0] * layout[1], -1)[:, tally.cells]

        def replicate() -> np.ndarray:
            probabilities = self._predict(tally, drawn())[:, tally.counted]
            return pick(probabilities, rng.random(probabilities.shape[:2]))

        def group(labels: dict[str, Any], dtype: type, compute: Any) -> xr.Dataset:
            shape = (*layout, *map(len, labels.values()))
            return xr.Dataset({"action": on_request(("chain", "draw", *labels), shape, dtype, compute)}, labels)

        units = {"unit": coordinate(self.panel.unit.labels)} if is_mixture else rows
        return {
            "log_likelihood": group(units, float, log_likelihood),
            "posterior_predictive": group(rows, np.int32, replicate),
            "observed_data": xr.Dataset({"action": ("row", tally.moves.actions[tally.counted])}, rows),
        }
