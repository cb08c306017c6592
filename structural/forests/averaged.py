"""Fits that predict from leaf averages, and the two that have no treatment: means and class probabilities."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.forests.averaging import Averager
from structural.forests.fits import ForestFit, Points, with_interval
from structural.forests.local_linear import LocalLinear
from structural.forests.regression import LocalRegression
from structural.storable import storable
from structural.tables.frames import position


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AveragedFit(ForestFit):
    """`out_of_bag` holds the training rows' estimates and standard errors, each rows by outputs."""

    out_of_bag: tuple[np.ndarray, np.ndarray]

    @property
    @abstractmethod
    def _regression(self) -> LocalRegression: ...

    @cached_property
    def _averager(self) -> Averager:
        return Averager(self._grove, self._regression)

    def _estimates(self, points: Points, level: float, description: str | None) -> tuple[np.ndarray, ...]:
        estimate, std_error, _ = self._averager.predict(points.query, description=description)
        return self._bounded(with_interval(estimate, std_error, level))

    def _bounded(self, columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return columns

    def predict(
        self,
        new: Any = None,
        level: float = 0.95,
        *,
        linear: bool | Sequence[str] = False,
        penalty: float | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """A row for each of `new`: `estimate`, `std_error`, `lower` and `upper`. Without `new`, out of bag.

        With several arms or classes, each of the four has a column for each.

        Args:
            new: A table with the covariates.
            level: Of the intervals.
            linear: Correct for the local slope in these covariates, or in all numeric ones. For regression and
                causal forests; it pays when the signal is smooth.
            penalty: The ridge penalty on those slopes, in standard deviations. By default, the best out of bag.
            progress: Whether long work shows a bar.
        """
        if linear is not False and linear is not None:
            return self._predict_linear(self._points(new), level, linear, penalty, "Predicting" if progress else None)
        if penalty is not None:
            raise DataError("penalty= applies to local linear prediction. Pass linear=True with it.")
        if new is None:
            return self._labelled(self.sample.index, self._bounded(with_interval(*self.out_of_bag, level)))
        return self._table(self._points(new), level, progress)

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        predictions = self.predict(level=level)
        if len(self.outputs) > 1:
            predictions = predictions.stack()
        return super().tables(level) | {"out of bag": predictions}

    def _predict_linear(
        self, points: Points, level: float, linear: Any, penalty: float | None, description: str | None
    ) -> pd.DataFrame:
        if self.kind not in ("Regression", "Causal"):
            raise DataError("linear= is for regression and causal forests. Leave it out.")
        if penalty is not None and not (isinstance(penalty, Real) and 0 < float(penalty) < np.inf):
            raise DataError(f"penalty= must be a positive number, not {penalty!r}.")
        columns = self._sloped_columns(linear)
        model = LocalLinear(self._neighbours, self._regression, self.sample.features[:, columns])
        if penalty is None and (penalty := self._penalties.get(columns)) is None:
            penalty = self._penalties[columns] = model.best_penalty(description and "Choosing the penalty")
        answers = model.predict(points.query, points.features[:, columns], penalty, description)
        return self._labelled(points.index, self._bounded(with_interval(answers[:, 0], answers[:, 1], level)))

    @cached_property
    def _penalties(self) -> dict[tuple[int, ...], float]:
        return {}

    def _sloped_columns(self, linear: Any) -> tuple[int, ...]:
        names, levels = self.covariates, self.sample.covariates.levels
        wanted = [name for name in names if name not in levels] if linear is True else np.atleast_1d(linear).tolist()
        columns = tuple(sorted({position(name, names, "covariate", "linear=") for name in wanted}))
        if not columns or any(names[column] in levels for column in columns):
            raise DataError(
                f"linear= takes numeric covariates; the categorical ones ({listing(levels)}) have no slope."
            )
        return columns


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionFit(AveragedFit):
    """A fitted `RegressionForest`. For an outcome of zeros and ones, it predicts probabilities."""

    kind: ClassVar[str] = "Regression"

    @property
    def outputs(self) -> Sequence[Any]:
        return (self.sample.outcome_name,)

    @property
    def _regression(self) -> LocalRegression:
        return LocalRegression.of_means(self.sample.weights, self.sample.outcome)

    def _bounded(self, columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return _as_probabilities(columns) if np.isin(self.sample.outcome, (0, 1)).all() else columns


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProbabilityFit(AveragedFit):
    """A fitted `ProbabilityForest`. `fit.predict(new)["estimate"]` has a column for each of `classes`."""

    kind: ClassVar[str] = "Probability"
    classes: tuple[Any, ...]

    @property
    def outputs(self) -> Sequence[Any]:
        return self.classes

    @property
    def _regression(self) -> LocalRegression:
        return class_regression(self.sample.weights, self.sample.outcome, len(self.classes))

    def _bounded(self, columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return _as_probabilities(columns)


def class_regression(weights: np.ndarray, codes: np.ndarray, classes: int) -> LocalRegression:
    return LocalRegression.of_means(weights, 1.0 * (codes[:, None] == np.arange(classes)))


def _as_probabilities(columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    estimate, std_error, lower, upper = columns
    return np.clip(estimate, 0, 1), std_error, np.clip(lower, 0, 1), np.clip(upper, 0, 1)
