"""A DataFrame of point values that also knows its uncertainty."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import COLUMNS, cell_blocks, quantiles, tails

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Table(pd.DataFrame):
    """An ordinary DataFrame of values at the point estimate, with `summary()`, `plot()` and `idata` added.

    The draws behind these are computed when first needed. Anything derived from a `Table` is a plain DataFrame.
    """

    _internal_names: ClassVar = [*pd.DataFrame._internal_names, "_quantity", "_draws", "_original"]
    _internal_names_set: ClassVar = set(_internal_names)

    @classmethod
    def of(cls, quantity: str, values: pd.DataFrame, draws: Callable[[], np.ndarray]) -> "Table":
        table = cls(values)
        table._quantity, table._draws, table._original = quantity, functools.cache(draws), values
        return table

    def parts(self) -> tuple[str, pd.DataFrame, np.ndarray]:
        """What `of` was given, with the draws computed."""
        return self._quantity, self._original, np.asarray(self._draws())

    @property
    def _constructor(self) -> type[pd.DataFrame]:
        return pd.DataFrame

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pd.DataFrame, (pd.DataFrame(self),)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per cell: `estimate`, `std_error`, `lower` and `upper`."""
        table = self._original
        lower, upper = quantiles(self._draws(), tails(level))
        # A draw with no solution is NaN, which pandas passes over.
        spread = np.concatenate([pd.DataFrame(block).std() for block in cell_blocks(self._draws())])
        columns = [np.ravel(part) for part in (table.to_numpy(), spread, lower, upper)]
        index = table.index if table.shape[1] == 1 else table.stack().index
        return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), index=index)

    def plot(self, level: float = 0.95) -> "Figure":
        """The values with their intervals; for a table with a row per case, the mean of each column."""
        table, title = self._original, f"{self._quantity.replace('_', ' ').capitalize()}, with {level:.0%} intervals"
        if table.shape[1] == 1:
            return plots.interval_figure(self.summary(level), title)
        # Items by items, where the outside good has a row and no column.
        if len(set(table.index) - set(table.columns)) <= (len(table) > table.shape[1]):
            lower, upper = quantiles(self._draws(), tails(level))
            labelled = max(table.shape) <= plots.MAX_LABELLED
            return plots.matrix_figure(table, lower, upper, title if labelled else title.rpartition(", with")[0])
        lower, upper = quantiles(np.ma.masked_invalid(self._draws()).mean(axis=1).filled(np.nan), tails(level))
        means = pd.DataFrame({"estimate": table.mean(), "lower": lower, "upper": upper})
        return plots.interval_figure(means, f"Mean {title.lower()}")

    @property
    def idata(self) -> Any:
        """The draws, labelled for ArviZ."""
        table = self._original
        row, column = str(table.index.name or "row"), str(table.columns.name or "column")
        coordinates = {row: coordinate(table.index), column: coordinate(table.columns)}
        draws = xr.Dataset({self._quantity: (("chain", "draw", row, column), self._draws()[None])}, coordinates)
        return to_arviz({"posterior": draws.squeeze(column, drop=True) if table.shape[1] == 1 else draws})
