"""Query-level logs of a position auction, checked."""

from typing import Any

import numpy as np
import pandas as pd

from structural.auctions.columns import one_per_unit, positive_numbers, refuse_repeats, unit_locator
from structural.errors import DataError, listing
from structural.tables.frames import as_frame, column_name
from structural.tables.values import as_labels, as_numbers, row_locator

MAX_ADVERTISERS = 200
MAX_SLOTS = 30


class SearchLog:
    """A row for each advertiser that entered each query's auction, shown or not.

    Args:
        table: A pandas or polars DataFrame.
        query: The column that identifies one search, and so one auction.
        advertiser: The column that identifies the advertiser.
        bid: Its standing bid per click, the same in all of its rows.
        score: Its quality score in this query. Ads are ranked by bid times score.
        position: 1 for the top; 0 or blank if it was not shown.
        clicks: How often it was clicked in this query; may be blank if it was not shown.
    """

    def __init__(
        self,
        table: Any,
        *,
        query: str = "query",
        advertiser: str = "advertiser",
        bid: str = "bid",
        score: str = "score",
        position: str = "position",
        clicks: str = "clicks",
    ) -> None:
        frame = as_frame(table)

        def column(name: str) -> pd.Series:
            return frame[column_name(frame, name, "SearchLog")]

        codes, labels = as_labels(column(query), row_locator(frame.index), fold_case=False)
        self.query, self.queries, self.locate = codes.astype(np.int64), len(labels), unit_locator(query, codes, labels)
        codes, self.advertisers = as_labels(column(advertiser), self.locate, fold_case=True)
        self.advertiser = codes.astype(np.int64)
        if not 2 <= len(self.advertisers) <= MAX_ADVERTISERS:
            raise DataError(
                f"Column {advertiser!r} has {len(self.advertisers):,} advertisers; between 2 and {MAX_ADVERTISERS} are "
                "needed. Fit one keyword, or one group of related keywords, at a time."
            )
        remedy = f"Column {query!r} must identify a single search, not its text. Keep each advertiser's best ad."
        refuse_repeats(self.query, self.advertiser, self.locate, "An advertiser enters a query more than once", remedy)
        why = "The model is of standing bids: fit a period in which they did not change."
        by_advertiser = unit_locator(advertiser, codes, self.advertisers)
        bids = positive_numbers(column(bid), self.locate)
        self.bids = one_per_unit(bids, self.advertiser, bid, "advertiser's rows", by_advertiser, why)
        self.scores = positive_numbers(column(score), self.locate)
        self.positions = self._positions(column(position))
        self.clicks = self._clicks(column(clicks))
        # In one fixed order, sums round alike and so a seed repeats, however the rows were sorted.
        order = np.argsort(self.query * len(self.advertisers) + self.advertiser, kind="stable")
        self.query, self.advertiser, self.scores, self.positions, self.clicks = (
            part[order] for part in (self.query, self.advertiser, self.scores, self.positions, self.clicks)
        )
        self.locate = unit_locator(query, self.query, labels)

    def __repr__(self) -> str:
        return f"SearchLog({self.queries:,} queries, {len(self.advertisers)} advertisers, {self.query.size:,} rows)"

    def _counts(self, column: pd.Series, values: np.ndarray, limit: float) -> np.ndarray:
        if (bad := ~((values >= 0) & (values <= limit) & (values == np.round(values)))).any():
            raise DataError(
                f"Column {column.name!r} must hold whole numbers from 0 to {limit:,}, but holds "
                f"{listing(np.unique(values[bad]), 3)} in {self.locate(bad, None)}. Correct these rows."
            )
        return values.astype(np.int64)

    def _positions(self, column: pd.Series) -> np.ndarray:
        values = as_numbers(column, self.locate)
        positions = self._counts(column, np.where(np.isnan(values), 0.0, values), MAX_SLOTS)
        filled = np.bincount(self.query, positions > 0).astype(np.int64)
        # Positions 1 to n, each once, are the only n powers of two that add up to 2^(n+1) - 2.
        bits = np.bincount(self.query, np.where(positions > 0, 2.0**positions, 0.0))
        if (broken := bits != 2.0 ** (filled + 1) - 2).any():
            raise DataError(
                f"Column {column.name!r} must count 1, 2, 3, ... within a query, with no gap or repeat, unlike in "
                f"{self.locate(broken[self.query], None)}. Give every shown ad a row, and the top one position 1."
            )
        return positions

    def _clicks(self, column: pd.Series) -> np.ndarray:
        values, hidden = as_numbers(column, self.locate), self.positions == 0
        clicks = self._counts(column, np.where(np.isnan(values) & hidden, 0.0, values), 1_000)
        if (unseen := hidden & (clicks > 0)).any():
            raise DataError(
                f"Ads that were not shown have clicks in {self.locate(unseen, None)}. Positions count from 1; "
                "0 or a blank means not shown."
            )
        if not clicks.any():
            raise DataError(f"Column {column.name!r} has no clicks, so position effects cannot be estimated.")
        return clicks

    def entrants(self) -> np.ndarray:
        """Each query's advertisers in order, padded with their number. Like queries are next to one another."""
        count = len(self.advertisers)
        query, advertiser = self.query, self.advertiser
        sizes = np.bincount(query)
        table = np.full((self.queries, sizes.max()), count, np.int16)
        table[query, np.arange(query.size) - (np.cumsum(sizes) - sizes)[query]] = advertiser
        return table[np.lexsort(table.T[::-1])]
