"""What a fitted response curve answers: outcomes, effects, slopes and best prices at any covariates."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.causal.curves.basis import Basis
from structural.errors import DataError, warn
from structural.results import plots
from structural.results.estimate import Estimate, critical_value
from structural.results.intervals import COLUMNS, tails
from structural.results.result import Finding, Result
from structural.results.sentences import interval_words, rounded
from structural.tables.columns import read_numbers
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame, column_name, position
from structural.tables.sample import Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TYPICAL_ROWS, _BLOCK_ROWS = 500, 512
_PRICE_GRID, _PRICE_DRAWS = 101, 100
ASSUMPTIONS = (
    "The instruments are as good as random given the covariates, and reach the outcome only through the treatment.",
    "What is unobserved adds to the outcome, and does not change the treatment's effect.",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Curve(Result):
    """The mean outcome of rows with given covariates if their treatment were set, not observed."""

    outcome: str
    treatment: str
    arms: tuple[Any, ...] | None
    covariates: Covariates
    basis: Basis
    dose_range: tuple[float, float]
    typical_features: np.ndarray
    typical_doses: np.ndarray
    findings: tuple[Finding, ...]
    assumptions = ASSUMPTIONS

    @staticmethod
    def describe(sample: Sample, order: np.ndarray) -> dict[str, Any]:
        """The fields that come from the data alone. Summaries average over rows evenly spaced in `order`."""
        assert sample.treatment is not None
        doses, rows = sample.treatment.values, order[:: -(-len(order) // _TYPICAL_ROWS)]
        return {
            "outcome": sample.outcome_name,
            "treatment": sample.treatment.name,
            "arms": sample.treatment.arms,
            "covariates": sample.covariates,
            "dose_range": (float(doses.min()), float(doses.max())),
            "typical_features": sample.features[rows],
            "typical_doses": doses[rows],
        }

    @abstractmethod
    def _coefficients(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The basis's coefficients `[row, function]`, and `[source, row, function]` whose squares sum to variances."""

    def _usual_doses(self, features: np.ndarray) -> np.ndarray:
        """`[row, 2]`: the doses between which the data speak for such a row."""
        return np.tile(np.quantile(self.typical_doses, (0.01, 0.99)), (len(features), 1))

    def predict(self, new: Any, level: float = 0.95) -> pd.DataFrame:
        """Each row's outcome at the treatment that it holds: `estimate`, `std_error`, `lower` and `upper`."""
        frame = as_frame(new)
        return self._by_row(frame, self.basis(self._doses(frame)), level)

    def effect(self, new: Any, start: Any, end: Any, level: float = 0.95) -> pd.DataFrame:
        """The change in each row's outcome as its treatment goes from `start` to `end`: two doses, or two arms."""
        frame = as_frame(new)
        change = self.basis(self._dose(end, "end=")) - self.basis(self._dose(start, "start="))
        return self._by_row(frame, np.tile(change, (len(frame), 1)), level)

    def slope(self, new: Any, level: float = 0.95) -> pd.DataFrame:
        """The derivative of each row's outcome in its dose, such as a price."""
        self._require_dose("A slope")
        frame = as_frame(new)
        return self._by_row(frame, self.basis.slope(self._doses(frame)), level)

    def best_prices(self, new: Any, cost: Any, level: float = 0.95, *, seed: int = 0) -> pd.DataFrame:
        """Each row's price that maximises `(price - cost) * outcome`, among prices that rows like it were charged.

        `cost` is a number or a column. The result has `price`, its `lower` and `upper` ends, the `profit` there with
        `profit_std_error`, and `at_limit`, which says that a price beyond the data's range might do better.
        """
        self._require_dose("A best price")
        frame, ends = as_frame(new), tails(level)
        if not isinstance(cost, str) and not (isinstance(cost, Real) and np.isfinite(float(cost))):
            raise DataError(f"cost= takes a number or a column's name, not {cost!r}.")
        costs = (
            read_numbers(frame, column_name(frame, cost, "cost="))
            if isinstance(cost, str)
            else np.full(len(frame), cost)
        )
        parts = []
        for rows, features, mean, deviations in self._blocks(self.covariates.read(frame)):
            grid = np.linspace(*self._usual_doses(features).T, _PRICE_GRID, axis=1)
            values = self.basis(grid) * (grid - costs[rows, None])[..., None]
            mixes = np.random.default_rng(seed).standard_normal((_PRICE_DRAWS, len(deviations)))
            drawn = (mean + np.tensordot(mixes, deviations, 1)).transpose(1, 2, 0)
            best, each = np.einsum("ngk,nk->ng", values, mean).argmax(axis=1), np.arange(len(grid))
            lower, upper = np.quantile(np.take_along_axis(grid, (values @ drawn).argmax(axis=1), 1), ends, axis=1)
            price, at_best = grid[each, best], values[each, best]
            profit, error = _applied(at_best, mean, deviations)
            limit = (best == 0) | (best == _PRICE_GRID - 1)
            parts.append(np.c_[price, np.minimum(lower, price), np.maximum(upper, price), profit, error, limit])
        columns = ["price", "lower", "upper", "profit", "profit_std_error", "at_limit"]
        table = pd.DataFrame(np.vstack(parts), frame.index, columns).astype({"at_limit": bool})
        if (losing := table["profit"] <= 0).any():
            warn(
                f"No price in the observed range is profitable for {losing.sum():,} of {losing.size:,} rows. Check "
                "that the outcome is a quantity, and that it and the cost are in their own units, not standardised."
            )
        return table

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Averages over the fitted rows: the slope and the outcome at three doses, or each arm's effect and outcome."""
        return self._averages.summary(level).drop(columns="p_value")

    def headline(self, level: float = 0.95) -> list[str]:
        name, row = next(self.summary(level).iterrows())
        interval = interval_words(row["estimate"], row["lower"], row["upper"], level)
        return [f"The average {name} on {self.outcome} is {rounded(row['estimate'])}{interval}."]

    def plot(self, level: float = 0.95) -> "Figure":
        """The average outcome at each treatment."""
        if self.arms is not None:
            return self._averages.plot(level)
        doses = np.linspace(*np.quantile(self.typical_doses, (0.02, 0.98)), 40)
        table = self._averaged(list(doses), lambda _: self.basis(doses)[:, None]).summary(level)
        figure, (panel,) = plots.new_figure(1, 3.6)
        panel.fill_between(doses, table["lower"], table["upper"], color=plots.INK, alpha=0.15)
        panel.plot(doses, table["estimate"], color=plots.INK)
        panel.set(xlabel=plots.text(self.treatment), ylabel=plots.text(self.outcome))
        panel.set_title(f"Average response, with its {level:.0%} interval", loc="left", fontsize=10)
        return figure

    @property
    def idata(self) -> Any:
        """Draws of the summary's rows, for ArviZ."""
        return self._averages.idata

    @cached_property
    def _averages(self) -> Estimate:
        if self.arms is not None:
            levels = self.basis(np.arange(len(self.arms)))
            names = [f"effect of {self.treatment}[{arm}]" for arm in self.arms[1:]]
            names += [f"outcome at {self.treatment}[{arm}]" for arm in self.arms]
            return self._averaged(names, lambda _: np.vstack([levels[1:] - levels[0], levels])[:, None])
        doses = np.unique(np.quantile(self.typical_doses, (0.1, 0.5, 0.9)))
        names = [f"slope of {self.treatment}", *(f"outcome at {self.treatment} = {dose:.4g}" for dose in doses)]

        def functionals(own: np.ndarray) -> np.ndarray:
            return np.stack([self.basis.slope(own), *(self.basis(np.full(len(own), dose)) for dose in doses)])

        return self._averaged(names, functionals)

    def _averaged(self, names: list[Any], functionals: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """`functionals(doses)` gives weights `[name, row, function]` on the coefficients."""
        mean, deviations = self._coefficients(self.typical_features)
        weights = np.broadcast_to(functionals(self.typical_doses), (len(names), *mean.shape)) / len(mean)
        spread = np.tensordot(weights, deviations, ((1, 2), (1, 2)))
        values = np.tensordot(weights, mean, 2)
        return Estimate(description=self.title, names=tuple(names), values=values, covariance=spread @ spread.T)

    def _blocks(self, features: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        for start in range(0, len(features), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            yield rows, features[rows], *self._coefficients(features[rows])

    def _by_row(self, frame: pd.DataFrame, weights: np.ndarray, level: float) -> pd.DataFrame:
        reach, blocks = critical_value(level), self._blocks(self.covariates.read(frame))
        estimate, error = np.hstack([_applied(weights[rows], mean, deviations) for rows, _, mean, deviations in blocks])
        return pd.DataFrame(
            np.c_[estimate, error, estimate - reach * error, estimate + reach * error], frame.index, COLUMNS
        )

    def _doses(self, frame: pd.DataFrame) -> np.ndarray:
        name = column_name(frame, self.treatment, "The fit")
        if self.arms is not None:
            return Covariates((name,), {name: pd.Index(self.arms)}).read(frame)[:, 0]
        return self._checked(read_numbers(frame, name))

    def _dose(self, value: Any, asker: str) -> np.ndarray:
        if self.arms is not None:
            return np.array(position(value, self.arms, "arm", asker))
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise DataError(f"{asker} takes a finite number, not {value!r}.")
        return self._checked(np.array(value, float))

    def _checked(self, doses: np.ndarray) -> np.ndarray:
        low, high = self.dose_range
        if (beyond := np.abs(doses - np.clip(doses, low, high)) > 0.1 * (high - low)).any():
            warn(
                f"{beyond.sum():,} values of {self.treatment!r} lie well outside the fitted range, {low:.4g} to "
                f"{high:.4g}. There the curve is only continued, and its intervals do not allow for that."
            )
        return doses

    def _require_dose(self, what: str) -> None:
        if self.arms is not None:
            raise DataError(f"{what} needs a numeric treatment, but {self.treatment!r} has arms. Use effect().")


def _applied(weights: np.ndarray, mean: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Each row's weighted sum of coefficients, and its standard error."""
    return np.stack(
        [np.sum(weights * mean, axis=1), np.linalg.norm(np.einsum("snk,nk->sn", deviations, weights), axis=0)]
    )
