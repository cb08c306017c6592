"""The forests that have no treatment. Each is a relabelling rule and a local solver on the one tree grower."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtri

from structural.distributed.calls import collective
from structural.errors import ConvergenceError, DataError, listing
from structural.forests.averaged import ProbabilityFit, RegressionFit, class_regression
from structural.forests.moments import Moment, MomentFit, MomentRule
from structural.forests.quantiles import QuantileFit, checked_quantiles
from structural.forests.regression import LocalRegression
from structural.forests.rules import QuantileRule
from structural.forests.settings import Forest
from structural.forests.training import Training
from structural.storable import NOT_STORED, storable
from structural.tables.columns import column_names, read_numbers
from structural.tables.frames import as_frame, column_name, position
from structural.tables.values import as_labels, row_locator

_MOST_CLASSES = 100


@storable
@dataclass(frozen=True)
class RegressionForest(Forest):
    """The mean of an outcome given covariates. It takes the settings of `Forest`."""

    min_leaf: int = field(default=2, kw_only=True)

    @collective()
    def fit(
        self,
        data: Any,
        *,
        outcome: str,
        covariates: Sequence[str],
        cluster: str | None = None,
        weight: str | None = None,
        tune: bool = False,
        seed: int = 0,
        progress: bool = True,
    ) -> RegressionFit:
        """Grow the forest. The arguments are those of `CausalForest.fit`."""
        training = Training.of(self, data, seed, progress, outcome, covariates, cluster, weight)
        regression = LocalRegression.of_means(training.sample.weights, training.sample.outcome)
        training.prepare([], regression)
        return training.averaged(RegressionFit, regression, tune)


@storable
@dataclass(frozen=True)
class ProbabilityForest(Forest):
    """The probability of each class given covariates, for up to 100 classes. It takes the settings of `Forest`."""

    min_leaf: int = field(default=2, kw_only=True)

    @collective()
    def fit(
        self,
        data: Any,
        *,
        outcome: str,
        covariates: Sequence[str],
        cluster: str | None = None,
        weight: str | None = None,
        tune: bool = False,
        seed: int = 0,
        progress: bool = True,
    ) -> ProbabilityFit:
        """Grow the forest on a column of labels. The arguments are those of `CausalForest.fit`."""
        frame = as_frame(data)
        name = column_name(frame, outcome, "outcome=")
        codes, classes = as_labels(frame[name], row_locator(frame.index), fold_case=True)
        if not 2 <= len(classes) <= _MOST_CLASSES:
            raise DataError(
                f"Column {name!r} has {len(classes):,} distinct values, and this forest takes 2 to {_MOST_CLASSES} "
                "classes. For a number, use RegressionForest or QuantileForest."
            )
        frame[name] = codes
        training = Training.of(self, frame, seed, progress, name, covariates, cluster, weight)
        regression = class_regression(training.sample.weights, codes, len(classes))
        training.prepare([], regression)
        return training.averaged(ProbabilityFit, regression, tune, classes=tuple(classes.tolist()))


@storable
@dataclass(frozen=True)
class QuantileForest(Forest):
    """Quantiles of an outcome given covariates. It takes the settings of `Forest`.

    Args:
        quantiles: Those that the splits look for changes in, and that `predict` gives by default.
    """

    min_leaf: int = field(default=3, kw_only=True)
    quantiles: Sequence[float] = field(default=(0.1, 0.5, 0.9), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "quantiles", checked_quantiles(self.quantiles))

    @collective()
    def fit(
        self,
        data: Any,
        *,
        outcome: str,
        covariates: Sequence[str],
        cluster: str | None = None,
        weight: str | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> QuantileFit:
        """Grow the forest. The arguments are those of `CausalForest.fit`."""
        training = Training.of(self, data, seed, progress, outcome, covariates, cluster, weight)
        sample, quantiles = training.sample, tuple(self.quantiles)
        _, level, counts = np.unique(sample.outcome, return_inverse=True, return_counts=True)
        normal_scores = ndtri((np.cumsum(counts) - counts / 2) / len(sample))[level]
        return training.weighted(QuantileFit, QuantileRule(quantiles), normal_scores, quantiles=quantiles)


@storable
@dataclass(frozen=True)
class MomentForest(Forest):
    """Parameters that solve your own moment condition at each value of the covariates. It takes `Forest`'s settings.

    Args:
        moment: `moment(parameters, row)`, where both are dictionaries of scalars by name. It returns one value for
            each parameter, and those have a mean of zero at the truth. Write it with `jax.numpy`; it must be
            differentiable in the parameters.
        parameters: Their names, or a starting value for each name.
        targets: The parameters whose differences the splits look for. By default, all.
    """

    moment: Callable[..., Any] | None = field(kw_only=True, metadata=NOT_STORED)
    parameters: Sequence[str] | Mapping[str, float] = field(kw_only=True)
    targets: Sequence[str] | None = field(default=None, kw_only=True)
    min_leaf: int = field(default=10, kw_only=True)

    @collective()
    def fit(
        self,
        data: Any,
        *,
        columns: Sequence[str],
        covariates: Sequence[str],
        cluster: str | None = None,
        weight: str | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> MomentFit:
        """Grow the forest. `columns` are those that the moment reads; the rest are as for `CausalForest.fit`."""
        frame, start = as_frame(data), self._start()
        names = column_names(frame, columns, "columns")
        if not callable(self.moment) or not names or not start:
            raise DataError("A MomentForest needs a function as moment=, and names in parameters= and columns=.")
        outcome = next((name for name in names if name not in column_names(frame, covariates, "covariates")), names[0])
        training = Training.of(self, frame, seed, progress, outcome, covariates, cluster, weight)
        moment, weights = Moment.of(self.moment, list(start), names), training.sample.weights
        values = np.column_stack([read_numbers(frame, name) for name in names])
        overall, influence = moment.solve(values, weights / len(weights), np.array(list(start.values()), float))
        if not np.isfinite(influence).all():
            raise ConvergenceError(
                f"The moments have no root in the whole sample, starting from {start}. Check that they are smooth in "
                f"{listing(start)} and determine each one, and give a closer start as parameters={{name: value}}."
            )
        scale = np.sqrt(weights @ influence**2 / len(weights))
        wanted = start if self.targets is None else np.atleast_1d(self.targets).tolist()
        targets = tuple(position(name, start, "parameter", "targets=") for name in wanted)
        rule = MomentRule(moment, tuple(overall), tuple(np.where(scale > 0, scale, 1.0)), targets)
        own = {"parameters": tuple(start), "columns": tuple(names), "values": values, "overall": overall}
        return training.weighted(MomentFit, rule, values, **own)

    def _start(self) -> dict[str, float]:
        if isinstance(self.parameters, Mapping):
            return dict(self.parameters)
        return dict.fromkeys(np.atleast_1d(self.parameters).tolist(), 0.0)
