"""Market shares, with the roles of their columns."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.markets.integration import Integration, Quadrature, QuasiRandom
from structural.storable import storable
from structural.tables.frames import as_frame, column_name
from structural.tables.values import as_labels, as_numbers, refuse_missing, row_locator

_ROLES = ("market", "item", "share", "price", "firm", "size", "cluster")
_LISTS = ("instruments", "cost_instruments")


@storable
@dataclass(frozen=True, eq=False, repr=False)
class MarketData:
    """A row for each item in each market. Markets may hold different items; a missing row is an item not on offer.

    Args:
        table: A pandas or polars DataFrame, in any order.
        market: The column that names the market.
        item: The column that names the item. Left out, every row is an item of its own.
        share: The item's share of all the market's potential consumers, so that shares sum to less than one.
        price: Terms built from it are endogenous, and are recomputed when it moves.
        firm: The item's owner, for costs and mergers.
        instruments: Columns that move prices or rivals' appeal but are unrelated to an item's unobserved quality.
            The model's exogenous terms are added for you.
        agents: Consumers, a row each: the market column, `weights`, `nodes0`, `nodes1`, ... in the order of the
            model's `random`, and demographics. Without the market column they serve every market; without `weights`
            they count equally; without nodes, `integration` builds them.
        integration: `Quadrature(...)` or `QuasiRandom(...)`. Left out, a rule is chosen and refined until it suffices.
        size: The column with the market's number of potential consumers, so that money is for the whole market.
        cluster: The column within whose values errors may be correlated.
        cost_instruments: Columns unrelated to unobserved costs, for a model with `costs=`.
    """

    table: pd.DataFrame
    _: KW_ONLY
    market: str
    item: str | None = None
    share: str
    price: str | None = None
    firm: str | None = None
    instruments: Sequence[str] = ()
    agents: pd.DataFrame | None = None
    integration: Integration | None = None
    size: str | None = None
    cluster: str | None = None
    cost_instruments: Sequence[str] = ()

    def __post_init__(self) -> None:
        table = as_frame(self.table)
        tidy: dict[str, Any] = {"table": table, "agents": None if self.agents is None else as_frame(self.agents)}
        for role in _ROLES:
            name = getattr(self, role)
            tidy[role] = (
                None if name is None and role not in ("market", "share") else column_name(table, name, f"{role}=")
            )
        for role in _LISTS:
            tidy[role] = tuple(column_name(table, name, f"{role}=") for name in as_list(getattr(self, role)))
            if repeated := [name for name, count in pd.Series(tidy[role]).value_counts().items() if count > 1]:
                raise DataError(f"{role}= lists {listing(repeated)} twice, which makes them collinear. List each once.")
        vars(self).update(tidy)
        if not isinstance(self.integration, Quadrature | QuasiRandom | None):
            raise DataError(f"integration= takes Quadrature(...) or QuasiRandom(...), not {self.integration!r}.")
        self._check_rows()
        self._check_shares()
        for name in filter(None, (self.price, *self.instruments, *self.cost_instruments)):
            self.numbers(name)
        for name in filter(None, (self.firm, self.cluster)):
            self.labels(name)
        _ = self.sizes

    @cached_property
    def _markets(self) -> tuple[np.ndarray, pd.Index]:
        codes, labels = as_labels(self.table[self.market], row_locator(self.table.index), fold_case=False)
        return codes.astype(int), labels.rename(self.market)

    @cached_property
    def _items(self) -> tuple[np.ndarray, pd.Index]:
        if self.item is None:
            return np.arange(len(self.table)), pd.RangeIndex(len(self.table))
        return as_labels(self.table[self.item], row_locator(self.table.index), fold_case=False)

    @cached_property
    def order(self) -> np.ndarray:
        """The table's rows by market and item. Every array here is in this order, so the table's own plays no part."""
        return np.lexsort((self._items[0], self._markets[0]))

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.table.iloc[self.order]

    @property
    def markets(self) -> pd.Index:
        """The markets' labels, sorted."""
        return self._markets[1]

    @property
    def items(self) -> pd.Index:
        """The items' labels, sorted."""
        return self._items[1]

    @cached_property
    def market_of_row(self) -> np.ndarray:
        return self._markets[0][self.order]

    @cached_property
    def item_of_row(self) -> np.ndarray:
        return self._items[0][self.order].astype(int)

    @cached_property
    def shares(self) -> np.ndarray:
        return self.numbers(self.share)

    @cached_property
    def sizes(self) -> np.ndarray:
        if self.size is None:
            return np.ones(len(self.markets))
        by_row, sizes = self.numbers(self.size), np.zeros(len(self.markets))
        sizes[self.market_of_row] = by_row
        if (bad := (by_row <= 0) | ~np.isclose(by_row, sizes[self.market_of_row], rtol=1e-9, atol=0)).any():
            raise DataError(
                f"Column {self.size!r} must hold one positive size for each market, but does not in {self.locate(bad)}."
            )
        return sizes

    def locate(self, bad: np.ndarray, _: Any = None) -> str:
        markets = self.markets[np.unique(self.market_of_row[bad])]
        return f"{bad.sum():,} of {bad.size:,} rows ({self.market} = {listing(markets)})"

    def numbers(self, name: str) -> np.ndarray:
        values = as_numbers(self.frame[name], self.locate)
        if not np.isfinite(values).all():
            refuse_missing(name, ~np.isfinite(values), self.locate)
        return values

    def labels(self, name: str, asker: str = "The model") -> tuple[np.ndarray, pd.Index]:
        return as_labels(self.frame[column_name(self.table, name, asker)], self.locate, fold_case=False)

    def by_row(self, columns: dict[str, np.ndarray]) -> pd.DataFrame:
        """Arrays as a frame in the table's own order, indexed by market and item."""
        index = pd.MultiIndex((self.markets, self.items), (self._markets[0], self._items[0]), names=["market", "item"])
        back = np.argsort(self.order)
        return pd.DataFrame({name: values[back] for name, values in columns.items()}, index)

    def with_instruments(self, *frames: pd.DataFrame) -> "MarketData":
        """The same data with the columns of these frames, whose rows are the table's, as further instruments."""
        table = self.table.copy()
        for frame in map(as_frame, frames):
            if not frame.index.equals(table.index):
                raise DataError("New instruments need the same rows as the data's table, with the same index.")
            table[list(frame.columns)] = frame
        added = (name for frame in frames for name in as_frame(frame).columns)
        return dataclasses.replace(self, table=table, instruments=tuple(dict.fromkeys([*self.instruments, *added])))

    def with_columns(self, columns: Iterable[str]) -> "MarketData":
        """Only the columns that have a role, and these."""
        wanted = {*(getattr(self, role) for role in _ROLES), *self.instruments, *self.cost_instruments, *columns}
        return dataclasses.replace(self, table=self.table[[name for name in self.table.columns if name in wanted]])

    def __repr__(self) -> str:
        counts = np.bincount(self.market_of_row)
        each = f"{counts.min():,}" + (f" to {counts.max():,}" if np.ptp(counts) else "")
        agents = "" if self.agents is None else f", {len(self.agents):,} agents"
        return f"MarketData: {counts.size:,} markets of {each} items, {len(self.instruments)} instruments{agents}"

    def _check_rows(self) -> None:
        repeated = np.append(False, (np.diff(self.market_of_row) == 0) & (np.diff(self.item_of_row) == 0))
        if repeated.any():
            raise DataError(
                "An item may appear once in a market, but "
                f"{listing(self.items[np.unique(self.item_of_row[repeated])])} recur in {self.locate(repeated)}. Add "
                "such rows up, or give market= a column that tells them apart."
            )

    def _check_shares(self) -> None:
        if (empty := self.shares <= 0).any():
            raise DataError(
                f"Column {self.share!r} is zero or negative in {self.locate(empty)}, for "
                f"{listing(self.items[np.unique(self.item_of_row[empty])])}. No utility gives a zero share, and a "
                "small number in its place would decide the estimates. If the item was not on offer, drop the row; "
                "if it did not sell, pool periods or items until it does."
            )
        totals = np.bincount(self.market_of_row, self.shares)
        # Shares of sales that were rounded, or stored in single precision, fall a hair short of one.
        full = (totals > 1 - 1e-6) | (totals.min() > 1 - 2e-3)
        if full.any():
            raise DataError(
                f"Column {self.share!r} sums to one or more (up to {totals.max():.4g}) in {full.sum():,} of "
                f"{full.size:,} markets ({self.market} = {listing(self.markets[full])}), which leaves no outside good. "
                "Divide sales by the number of potential consumers, not by total sales; write 5% as 0.05; and give "
                "the outside good no row of its own."
            )


def as_list(values: Any) -> list[Any]:
    return [] if values is None else [values] if np.isscalar(values) else list(values)
