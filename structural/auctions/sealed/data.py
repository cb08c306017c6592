"""Sealed bids, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from structural.auctions.columns import one_per_unit, positive_numbers, refuse_repeats, unit_locator
from structural.auctions.scenarios import require_number
from structural.errors import DataError, listing
from structural.numerics.memory import require_memory
from structural.storable import storable
from structural.tables.formulas import Binder, parse_formula, refuse_term, term_values
from structural.tables.frames import as_frame, column_name, position
from structural.tables.values import Locator, as_labels, row_locator

MAX_GROUPS = 8
MAX_BIDDERS = 500


@storable
@dataclass(frozen=True, eq=False, repr=False)
class BidData:
    """Every bid of many sealed-bid auctions, winning or not, one to a row.

    Attributes:
        table: A pandas or polars DataFrame.
        auction: The column that identifies the auction.
        bid: The column of bids.
        bidder: The column that identifies the bidder, if known.
        group: A column of at most eight kinds of bidder, whose values may differ in distribution.
        covariates: What bidders know about the item: a list of columns, or a formula such as
            `"log(appraisal) + C(year)"`.
        reserve: The announced reserve price: a number, or a column.
        potential_bidders: Where the reserve keeps some away, how many could have bid: a number or a column, or with
            groups a dictionary of either. Left out, it is the most bids seen in any auction.
    """

    table: Any
    _: KW_ONLY
    auction: str
    bid: str
    bidder: str | None = None
    group: str | None = None
    covariates: str | Sequence[str] | None = None
    reserve: float | str | None = None
    potential_bidders: int | str | Mapping[Any, int | str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", as_frame(self.table))
        for checked in ("bids", "bidders", "reserves", "potential"):
            getattr(self, checked)
        named = [self.auction, self.bidder, self.group, self.bid, self.reserve, *self.design[2]]
        used = {self._column(name).name for name in named if isinstance(name, str)}
        # Numbers are kept so that a counterfactual reserve can be a multiple of one.
        kept = [name for name in self.table if name in used or is_numeric_dtype(self.table[name])]
        given = self.potential_bidders
        extra = [
            self._column(v).name
            for v in (given.values() if isinstance(given, Mapping) else [given])
            if isinstance(v, str)
        ]
        object.__setattr__(self, "table", self.table[list(dict.fromkeys([*kept, *extra]))])

    def __repr__(self) -> str:
        groups = f", groups {listing(self.groups[1], MAX_GROUPS)}" if self.group else ""
        return f"BidData({self.bids.size:,} bids in {len(self.auctions[1]):,} auctions{groups})"

    @cached_property
    def auctions(self) -> tuple[np.ndarray, pd.Index]:
        """Each row's code, and the labels."""
        return as_labels(self._column(self.auction), row_locator(self.table.index), fold_case=False)

    @property
    def locate(self) -> Locator:
        return unit_locator(self.auction, *self.auctions)

    @cached_property
    def bids(self) -> np.ndarray:
        return positive_numbers(self._column(self.bid), self.locate)

    @cached_property
    def bidders(self) -> tuple[np.ndarray, pd.Index] | None:
        if self.bidder is None:
            return None
        codes, labels = as_labels(self._column(self.bidder), self.locate, fold_case=False)
        remedy = "Keep each bidder's final bid, or give each lot an auction label of its own."
        refuse_repeats(self.auctions[0], codes, self.locate, "A bidder bids more than once in an auction", remedy)
        return codes, labels

    @cached_property
    def groups(self) -> tuple[np.ndarray, pd.Index]:
        if self.group is None:
            return np.zeros(len(self.table), np.int32), pd.Index(["all"])
        codes, labels = as_labels(self._column(self.group), self.locate, fold_case=True)
        if len(labels) > MAX_GROUPS:
            raise DataError(
                f"Column {self.group!r} has {len(labels):,} groups, such as {listing(labels, 3)}; the limit is "
                f"{MAX_GROUPS}. Merge them into a few kinds of bidder."
            )
        return codes.astype(np.int32), labels

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of bids by auction and group."""
        shape = len(self.auctions[1]), len(self.groups[1])
        units = self.auctions[0].astype(np.int64) * shape[1] + self.groups[0]
        counts = np.bincount(units, minlength=shape[0] * shape[1]).reshape(shape)
        if (crowded := counts.sum(axis=1) > MAX_BIDDERS).any():
            raise DataError(
                f"Some auctions have over {MAX_BIDDERS} bids, in {self.locate(crowded[self.auctions[0]], None)}. "
                f"Check that {self.auction!r} identifies single auctions."
            )
        return counts

    @cached_property
    def reserves(self) -> np.ndarray | None:
        """By auction."""
        if self.reserve is None:
            return None
        reserves = self.by_auction(self.reserve, "reserve=")
        gap = self.bids - reserves[self.auctions[0]]
        if (gap > 0).any() and (gap < 0).any():
            self.require_reserve_met(reserves, 1.0 if np.median(gap) >= 0 else -1.0)
        return reserves

    def require_reserve_met(self, reserves: np.ndarray, sign: float) -> None:
        own = reserves[self.auctions[0]]
        if (failing := sign * (self.bids - own) < -1e-9 * own).any():
            other = "pass procurement=True if the lowest bid wins" if sign > 0 else "drop procurement=True"
            raise DataError(
                f"Bids lie {'below' if sign > 0 else 'above'} the reserve in {self.locate(failing, None)}, so they "
                f"could not have won. Remove these rows, correct the reserve, or {other}."
            )

    @cached_property
    def potential(self) -> np.ndarray | None:
        """The potential bidders that were given, by auction and group."""
        given, labels, counts = self.potential_bidders, self.groups[1], self.counts
        if given is None:
            return None
        if self.reserve is None:
            raise DataError("potential_bidders= needs reserve=: without a reserve, every potential bidder bids.")
        entries = {0: given}
        if isinstance(given, Mapping):
            entries = {position(key, labels, "group", "potential_bidders="): value for key, value in given.items()}
        if len(entries) != len(labels):
            raise DataError(f"potential_bidders= needs a dictionary with an entry for each of {listing(labels, 8)}.")
        potential = np.column_stack([self.by_auction(entries[g], "potential_bidders=") for g in range(len(labels))])
        if (bad := ((potential < counts) | (potential % 1 != 0) | (potential > MAX_BIDDERS)).any(axis=1)).any():
            raise DataError(
                f"potential_bidders= must be a whole number between the number of bids and {MAX_BIDDERS}, but is not "
                f"in {self.locate(bad[self.auctions[0]], None)}."
            )
        return potential.astype(np.int64)

    @cached_property
    def design(self) -> tuple[np.ndarray, tuple[str, ...], tuple[str, ...]]:
        """The covariates by auction and term, the terms' names, and the columns that they read."""
        codes, labels = self.auctions
        if isinstance(self.covariates, str):
            parsed = sum(parse_formula(self.covariates), ())
        else:
            names = [] if self.covariates is None else [str(name) for name in self.covariates]
            parsed = tuple(((name, ("column", name)),) for name in names)
        binder = Binder(self.table, self.locate)
        terms = binder.bind(parsed, has_constant=True)
        require_memory(6 * len(labels) * len(terms), f"{len(terms):,} covariates", "Use fewer categories.")
        why = "Covariates describe the item; for differences between bidders, use group=."
        for name in binder.encoding.columns:
            one_per_unit(pd.factorize(self.table[name])[0], codes, name, "auction", self.locate, why)
        rows = np.empty(len(labels), np.int64)
        rows[codes] = np.arange(codes.size)
        locate: Locator = lambda bad, name: self.locate(bad[codes], name)  # noqa: E731
        features = binder.encoding.features(self.table[list(binder.encoding.columns)].iloc[rows], locate)
        matrix = np.empty((len(terms), len(labels)))
        for values, term in zip(matrix, terms, strict=True):
            values[:] = term_values(term, features)
            if not np.isfinite(values).all():
                refuse_term(term, ~np.isfinite(values), features, binder.encoding, locate)
        return matrix.T, tuple(term.name for term in terms), binder.encoding.columns

    def by_auction(self, given: Any, asker: str) -> np.ndarray:
        """A number, or the column of that name, for each auction."""
        if not isinstance(given, str):
            require_number(f"{asker} names a column, or else it", given)
            return np.full(len(self.auctions[1]), float(given))
        column = self.table[column_name(self.table, given, asker)]
        values = positive_numbers(column, self.locate, or_zero=True)
        return one_per_unit(values, self.auctions[0], given, "auction", self.locate, "Give each auction one value.")

    def _column(self, name: Any) -> pd.Series:
        return self.table[column_name(self.table, name, "BidData")]
