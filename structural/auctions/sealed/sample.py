"""From checked bids to standardised bids, sorted into cells that share a distribution.

Procurement is a sale with every sign reversed, so past this point the highest bid always wins.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import logit

from structural.auctions.sealed.data import BidData
from structural.auctions.sealed.entry import (
    Market,
    distinct_rows,
    markets_of,
    refuse_unequal_competition,
    reserve_binds,
)
from structural.auctions.sealed.scaling import Regression
from structural.errors import DataError
from structural.results.result import Finding
from structural.storable import storable

if TYPE_CHECKING:
    from structural.auctions.sealed.model import FirstPrice

MAX_CELLS = 120
_MIN_BIDS = 30
_MAX_STRATA, _AUCTIONS_PER_STRATUM = 6, 250
_FENCE = 6.0
_MAX_ALONE = 0.1


@storable
@dataclass(frozen=True, eq=False)
class Sample:
    """`sign * bid = shift + scale * standard`. A cell is one group of bidders in one market.

    Attributes:
        market: By auction; -1 if it is left out.
        bidders: By auction and group: the potential bidders, or where bidders do not know them, the bids.
        cell: By row; -1 if the bid is left out.
        cells: The market and the group of each cell.
        blur: The sampling error of `standard` that comes from the covariates' effect, as a constant and a proportion.
        absence: By auction: the odds that the reserve keeps a bidder away, over those of its market.
    """

    sign: float
    binding: bool
    shift: np.ndarray
    scale: np.ndarray
    standard: np.ndarray
    market: np.ndarray
    bidders: np.ndarray
    markets: tuple[Market, ...]
    cell: np.ndarray
    cells: np.ndarray
    blur: tuple[float, float]
    absence: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of bids in each cell."""
        return np.bincount(self.cell[self.cell >= 0])

    @property
    def typical_bid(self) -> np.ndarray:
        """By auction, in money."""
        if self.binding:
            return self.sign * (self.shift + self.scale)
        return self.sign * self.shift if self.shift.any() else self.scale


def prepare(data: BidData, model: "FirstPrice", least_per_cell: int) -> tuple[Sample, list[Finding]]:
    sign = -1.0 if model.procurement else 1.0
    if data.reserves is not None:
        data.require_reserve_met(data.reserves, sign)
    if model.rivals == "unknown" and data.group is not None:
        raise DataError("Groups of bidders need rivals='known': each bidder must know how many of each it faces.")
    binding = reserve_binds(data, sign)
    bidders = data.counts
    if binding and model.rivals == "known":
        bidders = np.tile(bidders.max(axis=0), (len(bidders), 1)) if data.potential is None else data.potential
    builder = _Builder(data, model, sign, binding, bidders)
    builder.sort_into_cells(least_per_cell)
    builder.standardise()
    if binding and builder.stratify():
        builder.sort_into_cells(least_per_cell)
        builder.standardise()
    builder.screen()
    return builder.sample(), list(builder.findings.values())


class _Builder:
    def __init__(self, data: BidData, model: "FirstPrice", sign: float, binding: bool, bidders: np.ndarray) -> None:
        self.data, self.model, self.sign, self.binding, self.bidders = data, model, sign, binding, bidders
        self.auction = data.auctions[0].astype(np.int64)
        self.stratum = np.zeros(len(bidders), np.int64)
        self.design, self.names = data.design[:2]
        self.leniency = np.zeros(len(bidders))
        self.findings: dict[str, Finding] = {}
        if binding and data.reserves is not None:
            self.reserves = data.reserves
            self.log_reserve = np.log(np.maximum(data.reserves, 1e-3 * data.reserves[data.reserves > 0].min()))
            self.design = np.column_stack([self.design, self.log_reserve])

    def sort_into_cells(self, least: int) -> None:
        data, known = self.data, self.model.rivals == "known"
        self.kind = distinct_rows(self.bidders * known)[0]
        keys = distinct_rows(np.column_stack([self.stratum, self.kind]))[0]
        alone = (self.bidders.sum(axis=1) < 2) & known
        bids = np.stack([np.bincount(keys, column) for column in data.counts.T], axis=1)[keys]
        rare = ((bids < least) & (self.bidders > 0)).any(axis=1) & ~alone
        kept = ~alone & ~rare
        if data.counts[kept].sum() < _MIN_BIDS or data.counts.sum(axis=1).max() < 2:
            raise DataError(
                f"Too few bids have rivals in their auction and others like it: {_MIN_BIDS} are needed. The table "
                f"must hold the losing bids too, and {data.auction!r} must be the same for the bids of one auction."
            )
        if alone.mean() > _MAX_ALONE and not self.binding:
            raise DataError(
                f"{alone.mean():.0%} of auctions have a single bid, which a bidder who knew itself alone would not "
                "make. If a reserve kept the others away, pass reserve=. If bidders did not know their number, use "
                "FirstPrice(rivals='unknown'). Otherwise remove these auctions."
            )
        hint = " If a reserve kept the others away, pass reserve=." * (data.reserves is None)
        self._leave_out("alone", alone, "have a single bid, which says nothing of its bidder's value", hint)
        remedy = " method='mcmc' can use them."
        self._leave_out(
            "rare", rare, f"have a mix of bidders that is seen in fewer than {least} bids", remedy * (least > 1)
        )
        self.market = np.full(keys.size, -1)
        self.market[kept] = np.unique(keys[kept], return_inverse=True)[1]
        groups = self.bidders.shape[1]
        used = kept[self.auction]
        codes = self.market[self.auction[used]] * groups + data.groups[0][used]
        present = np.bincount(codes) > 0
        self.cell = np.full(used.size, -1)
        self.cell[used] = (np.cumsum(present) - 1)[codes]
        self.cells = np.column_stack(np.divmod(np.flatnonzero(present), groups))
        if len(self.cells) > MAX_CELLS:
            raise DataError(
                f"The numbers of bidders call for {len(self.cells):,} bid distributions; the limit is {MAX_CELLS}. Use "
                "fewer groups, keep the commoner numbers of bidders, or use FirstPrice(rivals='unknown')."
            )

    def _leave_out(self, key: str, auctions: np.ndarray, why: str, remedy: str) -> None:
        if auctions.any():
            where = self.data.locate(auctions[self.auction], None)
            message = (
                f"{auctions.sum():,} auctions {why}. They have no valuations and are in no figure: {where}.{remedy}"
            )
            self.findings[key] = Finding(message, problem=True)

    def standardise(self) -> None:
        used = self.cell >= 0
        bids, auction, count = self.data.bids[used], self.auction[used], len(self.bidders)
        # Strata get no intercepts, because the differences between them are what pins down the reserve's effect.
        kinds = self.kind[auction] * self.bidders.shape[1] + self.data.groups[0][used]
        regression = Regression(self.design, auction, kinds)
        regression.require_identified(self.names)
        if self.binding:
            excess = np.maximum(self.sign * (bids - self.reserves[auction]), 0.0)
            if not np.quantile(excess, 0.5) > 0:
                raise DataError("Most bids equal the reserve, so they say nothing of values. Check reserve= and bid=.")
            self.effect = regression.fit_scale(excess, 0.02 * bids)
            scale = np.exp(self.effect.index)
            self.shift, self.scale = self.sign * self.reserves, scale * np.median(excess / scale[auction])
        elif self.model.heterogeneity == "additive":
            self.effect = regression.fit(bids)
            residual = bids - self.effect.index[auction]
            self.shift = self.sign * (self.effect.index + residual.mean())
            self.scale = np.full(count, np.subtract(*np.quantile(residual, [0.9, 0.1])) or 1.0)
        else:
            logs = np.log(bids)
            self.effect = regression.fit(logs)
            self.shift = np.zeros(count)
            self.scale = np.exp(self.effect.index + np.mean(logs - self.effect.index[auction]))
        self.standard = (self.sign * self.data.bids - self.shift[self.auction]) / self.scale[self.auction]

    def stratify(self) -> bool:
        """Where the reserve keeps more bidders from some auctions than from others, treat them as separate markets."""
        leniency = np.round(self.effect.index - self.log_reserve, 9)
        share = self.data.counts.sum(axis=1) / (self.bidders.sum(axis=1) if self.model.rivals == "known" else 1)
        strata = min(_MAX_STRATA, share.size // _AUCTIONS_PER_STRATUM, MAX_CELLS // len(self.cells))
        if strata < 2 or not np.ptp(leniency) or not np.ptp(share):
            return False
        if abs(np.corrcoef(leniency, share)[0, 1]) * np.sqrt(share.size) < 3:
            return False
        levels = np.unique(leniency)
        edges = levels if levels.size <= strata else np.quantile(leniency, np.arange(strata) / strata)
        self.stratum = np.unique(np.searchsorted(edges, leniency, "right"), return_inverse=True)[1]
        self.leniency = leniency - leniency.mean()
        self.design = np.column_stack([self.design, self.leniency**2])
        message = f"The reserve binds more in some auctions than in others: {self.stratum.max() + 1} strata are fitted."
        self.findings["strata"] = Finding(message)
        return True

    def screen(self) -> None:
        """Trim the tails, or else deal with outliers, which must not stay in the covariates' regression either."""
        trim, rule = self.model.trim, self.model.outliers
        if trim:
            low, high = np.quantile(self.standard[self.cell >= 0], [trim, 1 - trim])
            self.cell[(self.standard < low) | (self.standard > high)] = -1
            message = (
                f"The lowest and highest {100 * trim:g}% of bids are left out and the rest taken for the whole "
                "distribution, which biases values and revenue."
            )
            self.findings["trim"] = Finding(message)
        elif rule != "keep" and (far := self._outliers()).any():
            every = self.cell.copy()
            self.cell[far] = -1
            self.standardise()
            self.cell = every
            self._drop_outliers(self._outliers(), rule)

    def _outliers(self) -> np.ndarray:
        """Bids beyond the 5th or 95th percentile by six times its distance from the median, within each group."""
        far = np.zeros(self.cell.size, bool)
        for group in np.unique(self.cells[:, 1]):
            own = (self.cell >= 0) & (self.data.groups[0] == group)
            standard = self.standard[own]
            low, middle, high = np.quantile(standard, [0.05, 0.5, 0.95])
            if standard.size >= _MIN_BIDS and low < middle < high:
                far[own] = (standard > high + _FENCE * (high - middle)) | (standard < low - _FENCE * (middle - low))
        return far

    def _drop_outliers(self, far: np.ndarray, rule: str) -> None:
        if not far.any():
            return
        message = (
            f"Bids are outliers in {self.data.locate(far, None)}: they lie beyond the 5th or 95th percentile by over "
            f"{_FENCE:g} times its distance from the median."
        )
        if rule == "refuse":
            raise DataError(f"{message} Correct them, or pass outliers='drop' or 'keep'.")
        self.cell[far] = -1
        rest = " They count as rivals, but are left out of the bid distribution and have no valuations."
        self.findings["outliers"] = Finding(message + rest, problem=True)

    def _blur(self) -> tuple[float, float]:
        used = self.cell >= 0
        if self.model.trim:
            return 0.0, 0.0
        if self.stratum.any():
            # Auctions within a stratum still differ a little in shape, which blurs the edges as an error would.
            return 0.0, 0.015 + Regression(self.design, self.auction[used], self.cell[used]).error(
                self.effect.covariance
            )
        additive = self.model.heterogeneity == "additive" and not self.binding
        return (self.effect.error / self.scale[0], 0.0) if additive else (0.0, self.effect.error)

    def _relative_absence(self, excluded: np.ndarray) -> np.ndarray:
        """Each auction's odds of a bidder being kept away over its market's, from the trend across the strata."""
        kept = self.market >= 0
        if np.ptp(self.stratum[kept]) == 0:
            return np.ones(kept.size)
        market, bidders = self.market[kept], self.bidders[kept]
        usual = (np.bincount(market, self.leniency[kept]) / np.bincount(market))[self.market]
        share = np.clip((excluded[market] * bidders).sum(axis=1) / bidders.sum(axis=1), 0.01, 0.99)
        slope = np.polyfit(usual[kept], logit(share), 1, w=np.sqrt(share * (1 - share)))[0]
        return np.exp(slope * (self.leniency - usual))

    def sample(self) -> Sample:
        known = self.model.rivals == "known"
        markets = markets_of(self.market, self.bidders if known else None, self.data.counts)
        absence = np.ones(len(self.market))
        if self.binding and known:
            excluded = [market.draw_entry(0, np.random.default_rng(0), binding=True).excluded[0] for market in markets]
            if self.data.potential is None and not all(map(Market.has_binomial_counts, markets, excluded)):
                refuse_unequal_competition("The numbers of bids are not binomial")
            absence = self._relative_absence(np.array(excluded))
        # A cell that has lost every bid to the screen is dropped.
        used = self.cell >= 0
        filled, self.cell[used] = np.unique(self.cell[used], return_inverse=True)
        effect, terms = self.effect, len(self.names)
        return Sample(
            sign=self.sign,
            binding=self.binding,
            shift=self.shift,
            scale=self.scale,
            standard=self.standard,
            market=self.market,
            bidders=self.bidders,
            markets=markets,
            cell=self.cell,
            cells=self.cells[filled],
            blur=self._blur(),
            absence=absence,
            coefficients=effect.coefficients[:terms],
            covariance=effect.covariance[:terms, :terms],
        )
