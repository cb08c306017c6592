"""The rules of each auction in the data, and what scenarios do to them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.auctions.scenarios import (
    SEALED_FORMATS,
    AuctionFormat,
    Bidders,
    BidPreference,
    RemoveBidder,
    Reserve,
    SetAside,
    refuse_scenario,
)
from structural.auctions.sealed.data import MAX_BIDDERS, BidData
from structural.auctions.sealed.sample import Sample
from structural.errors import DataError, listing
from structural.results.result import format_number
from structural.tables.frames import match, position

SCENARIOS = (Reserve, AuctionFormat, Bidders, BidPreference, SetAside, RemoveBidder)


@dataclass(frozen=True)
class Rules:
    """Money carries the sample's sign, so that a higher reserve is always a stricter one.

    Attributes:
        reserve: By auction.
        bidders: By auction and group.
        factor: What each group's bids are multiplied by before they are compared.
        removed: The rows of the bidders who have been removed.
    """

    data: BidData
    sample: Sample
    reserve: np.ndarray
    bidders: np.ndarray
    factor: np.ndarray
    removed: np.ndarray
    format: str = "first_price"

    @classmethod
    def observed(cls, data: BidData, sample: Sample) -> "Rules":
        reserve = np.full(len(sample.scale), 0.0 if sample.sign > 0 else -np.inf)
        if data.reserves is not None:
            reserve = sample.sign * data.reserves
        if not sample.binding and sample.markets[0].potential is None and (sample.bidders.sum(axis=1) == 1).any():
            # A bidder who may be alone bids no lower than the others only if a lower bid would be turned down.
            reserve = np.maximum(reserve, sample.shift + sample.scale * sample.standard[sample.cell >= 0].min())
        return cls(
            data, sample, reserve, sample.bidders, np.ones(sample.bidders.shape[1]), np.zeros(data.bids.size, bool)
        )

    def after(self, scenarios: Sequence[Any]) -> "Rules":
        rules = self
        for scenario in scenarios:
            rules = dataclasses.replace(rules, **rules._changes(scenario))
        return rules

    def _changes(self, scenario: Any) -> dict[str, Any]:
        match scenario:
            case Reserve(rank_score=True):
                raise DataError("rank_score= applies to position auctions. A first-price reserve is a price.")
            case Reserve():
                return {"reserve": self.sample.sign * scenario.price * self.unit(scenario.times)}
            case AuctionFormat():
                return {"format": scenario.among(SEALED_FORMATS)}
            case Bidders():
                return {"bidders": self._numbers(scenario)}
            case BidPreference():
                factor = self.factor.copy()
                for group, size in scenario.groups.items():
                    factor[self._group(group, "BidPreference")] = (1 + size) ** self.sample.sign
                return {"factor": factor}
            case SetAside():
                allowed = [self._group(group, "SetAside") for group in scenario.groups]
                return {"bidders": self.bidders * np.isin(np.arange(self.factor.size), allowed)}
            case RemoveBidder():
                return self._without(scenario.bidders)
        refuse_scenario(scenario, "FirstPrice", SCENARIOS)

    def unit(self, times: str | None) -> np.ndarray:
        """What a reserve is a multiple of, by auction."""
        if times is not None and match(times, self.data.table.columns) is None:
            if times == "typical_bid":
                return self.sample.typical_bid
            if times == "reserve" and self.data.reserves is not None:
                return self.data.reserves
        return self.data.by_auction(1.0 if times is None else times, "times=")

    def _group(self, label: Any, asker: str) -> int:
        if self.data.group is None:
            raise DataError(f"{asker} needs groups of bidders. Name their column with BidData(group=...).")
        return position(label, self.data.groups[1], "group", asker)

    def _numbers(self, scenario: Bidders) -> np.ndarray:
        given: Any = scenario.count if scenario.add is None else scenario.add
        if isinstance(given, Mapping):
            given = {self._group(label, "Bidders"): number for label, number in given.items()}
        elif self.factor.size > 1:
            raise DataError(
                f"With groups, Bidders needs a dictionary of numbers for {listing(self.data.groups[1], 8)}."
            )
        if self.sample.binding and self.sample.markets[0].potential is None:
            raise DataError(
                "With a binding reserve and rivals='unknown', the number of potential bidders is not known."
            )
        bidders = self.bidders.copy()
        for group, number in given.items() if isinstance(given, Mapping) else [(0, given)]:
            bidders[:, group] = number if scenario.add is None else np.maximum(bidders[:, group] + number, 0)
        if bidders.sum(axis=1).max() > MAX_BIDDERS:
            raise DataError(
                f"Bidders asks for {bidders.sum(axis=1).max():,} in an auction; the limit is {MAX_BIDDERS}."
            )
        return bidders

    def _without(self, labels: Sequence[Any]) -> dict[str, Any]:
        data, bidders, removed = self.data, self.bidders.copy(), self.removed.copy()
        for label in labels:
            if data.group is not None and (data.bidders is None or match(label, data.groups[1]) is not None):
                bidders[:, self._group(label, "RemoveBidder")] = 0
                continue
            if data.bidders is None:
                raise DataError("Removing a bidder needs BidData(bidder=...). For one fewer, use Bidders(add=-1).")
            if self.sample.binding:
                raise DataError(
                    "Under a binding reserve, the data do not show where a named bidder could have bid and did not. "
                    "Use Bidders(add=-1)."
                )
            rows = (data.bidders[0] == position(label, data.bidders[1], "bidder", "RemoveBidder")) & ~removed
            bidders[data.auctions[0][rows], data.groups[0][rows]] -= 1
            removed |= rows
        return {"bidders": np.maximum(bidders, 0), "removed": removed}

    def require_identified(self) -> None:
        """Refuse rules whose outcome depends on values that the data cannot show, or has no limit."""
        data, sample, kept = self.data, self.sample, self.sample.market >= 0
        if np.isinf(self.reserve[kept & (self.bidders.sum(axis=1) == 1)]).any():
            raise DataError("Some auctions would have one bidder, who could name any price. Add a Reserve.")
        if data.reserves is None:
            return
        observed, lenient = sample.sign * data.reserves, "below" if sample.sign > 0 else "above"
        if (short := kept & (self.reserve < observed - 1e-9 * data.reserves)).any():
            new, old = (format_number(abs(part[short][0])) for part in (self.reserve, observed))
            raise DataError(
                f"The new reserve is {lenient} the observed one in {short.sum():,} of {kept.sum():,} auctions ({new} "
                f"against {old}). Bidders whom the observed reserve kept away left no bids, so what they would do is "
                "not known. Use a stricter reserve, such as Reserve(1.1, times='reserve')."
            )
        needed = (observed[:, None] * self.factor).max(axis=1)
        if sample.binding and (kept & (self.reserve < needed - 1e-9 * data.reserves)).any():
            raise DataError(
                f"The preference would let in favoured bidders whom the observed reserve kept away, and whose values "
                f"are not known. Add Reserve({np.max(self.factor**sample.sign) ** sample.sign:.10g}, times='reserve')."
            )
