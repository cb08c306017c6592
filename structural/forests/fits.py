"""What every fitted forest can do."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse

from structural.errors import DataError
from structural.forests import plots
from structural.forests.grove import Grove, Query, Trees
from structural.forests.neighbours import Neighbours
from structural.forests.ranks import Rows, to_ranks
from structural.forests.settings import Forest
from structural.results.estimate import critical_value
from structural.results.intervals import COLUMNS
from structural.results.result import Finding, Result
from structural.tables.frames import as_frame
from structural.tables.sample import Sample
from structural.tables.values import row_locator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_ROWS = 500
_PERCENTILES = (10, 50, 90)


@dataclass(frozen=True, eq=False)
class Points:
    """Rows to predict: their labels, their covariates, and the query that sends them down the trees."""

    index: pd.Index
    features: np.ndarray
    query: Query


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForestFit(Result):
    """A fitted forest.

    Attributes:
        model: The settings that grew it; after tuning, the chosen ones.
        sample: The columns that it was fitted to.
        trees: The splits.
        seed: The seed of the fit.
        progress: Whether later work that grows more forests shows a bar.
        table_order: The covariates in the order of the table that it was fitted to.
    """

    kind: ClassVar[str]
    model: Forest
    sample: Sample
    trees: Trees
    seed: int
    table_order: tuple[str, ...]
    progress: bool = True
    findings: tuple[Finding, ...] = ()

    @property
    @abstractmethod
    def outputs(self) -> Sequence[Any]:
        """A label for each thing that is predicted."""

    @abstractmethod
    def _estimates(self, points: Points, level: float, description: str | None) -> tuple[np.ndarray, ...]:
        """The four columns of `predict`, each rows by outputs."""

    @property
    def title(self) -> str:
        sizes = f"{len(self.trees):,} trees, {len(self.sample):,} rows, {len(self.covariates):,} covariates"
        return f"{self.kind} forest for {self.sample.outcome_name!r}: {sizes}"

    @property
    def covariates(self) -> list[str]:
        return list(self.sample.covariates.names)

    def predict(self, new: Any = None, level: float = 0.95, *, progress: bool = True) -> pd.DataFrame:
        """A row for each of `new`: `estimate`, `std_error`, `lower` and `upper`. Without `new`, out of bag.

        With several outputs (arms, classes, quantiles, parameters), each of the four has a column for each output.
        """
        return self._table(self._points(new), level, progress)

    def weights(self, new: Any = None) -> sparse.csr_array:
        """The weight of each training row (columns) in the estimate for each of `new` (rows); or out of bag."""
        return self._neighbours.matrix(self._points(new).query)

    def importance(self, depth: int = 4) -> pd.Series:
        """Each covariate's share of the splits in the top levels, level k counting 1 / k^2. Largest first.

        It shows where to look, and is no test: covariates with many values are split on more even when they are noise.
        """
        counts = self._grove.split_counts(depth)
        shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).T @ (1 / np.arange(1, depth + 1) ** 2)
        importance = pd.Series(shares / (shares.sum() or 1), pd.Index(self.covariates, name="covariate"))
        return importance.rename("importance").sort_values(ascending=False, kind="stable")

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Out-of-bag estimates for the rows at the 10th, 50th and 90th percentile of each output."""
        rows = {}
        for output, table in self._sorted_estimates(level).items():
            for percentile in _PERCENTILES:
                rows[output, f"{percentile}th percentile"] = table.iloc[len(table) * percentile // 100]
        return pd.DataFrame(rows).T.rename_axis(["output", "row"])

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"importance": self.importance().to_frame()}

    def plot(self, level: float = 0.95) -> "Figure":
        """Out-of-bag estimates in rising order with their intervals, and the covariates' importance."""
        return plots.forest_figure(self._sorted_estimates(level), self.importance(), level)

    def _sorted_estimates(self, level: float) -> dict[Any, pd.DataFrame]:
        rows = self._grove.rows
        points = self._training_points(rows.order[: rows.weighted][:: -(-rows.weighted // _SHOWN_ROWS)])
        columns = np.stack(self._estimates(points, level, None), axis=2)
        tables = (pd.DataFrame(part, columns=COLUMNS).sort_values("estimate") for part in columns.transpose(1, 0, 2))
        return dict(zip(self.outputs, tables, strict=True))

    @cached_property
    def _grove(self) -> Grove:
        return Grove(Rows.of(self.sample), self.trees)

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self._grove, self.sample.weights)

    def knowing(self, **computed: Any) -> Self:
        """The fit, with cached properties that fitting has already worked out. A loaded fit works them out again."""
        vars(self).update(computed)
        return self

    def _training_points(self, which: Any = slice(None)) -> Points:
        return Points(self.sample.index[which], self.sample.features[which], Query.out_of_bag(self._grove.rows, which))

    def _points(self, new: Any) -> Points:
        if new is None:
            return self._training_points()
        frame = as_frame(new)
        features = self.sample.covariates.read_new(frame, self.table_order, self._always_observed)
        return Points(frame.index, features, Query.new(to_ranks(self._grove.rows.edges, features)))

    @cached_property
    def _always_observed(self) -> np.ndarray:
        return ~np.isnan(self.sample.features).any(axis=0)

    def _table(self, points: Points, level: float, progress: bool) -> pd.DataFrame:
        critical_value(level)
        return self._labelled(points.index, self._estimates(points, level, "Predicting" if progress else None))

    def _labelled(self, index: pd.Index, columns: Sequence[np.ndarray]) -> pd.DataFrame:
        require_determined(index, *columns)
        labels = COLUMNS if len(self.outputs) == 1 else pd.MultiIndex.from_product([COLUMNS, list(self.outputs)])
        return pd.DataFrame(np.hstack(columns), index, labels)


def with_interval(estimate: np.ndarray, std_error: np.ndarray, level: float) -> tuple[np.ndarray, ...]:
    reach = critical_value(level) * std_error
    return estimate, std_error, estimate - reach, estimate + reach


def require_determined(index: pd.Index, *estimates: np.ndarray) -> None:
    if (undetermined := ~np.isfinite(np.hstack(estimates)).all(axis=1)).any():
        raise DataError(
            f"The forest has no estimate for {row_locator(index)(undetermined, '')}: they have too few neighbours, "
            "or the treatment does not vary among them. Grow more trees, raise min_leaf=, or remove these rows."
        )
