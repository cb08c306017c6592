"""What scenarios do to a position auction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from structural.auctions.position.allocation import checked_effects
from structural.auctions.position.logs import MAX_SLOTS
from structural.auctions.position.market import Market
from structural.auctions.scenarios import (
    POSITION_FORMATS,
    AuctionFormat,
    QualityScores,
    RemoveBidder,
    Reserve,
    Slots,
    refuse_scenario,
)
from structural.errors import DataError
from structural.tables.frames import position

SCENARIOS = (AuctionFormat, QualityScores, Reserve, Slots, RemoveBidder)


def apply(market: Market, scenarios: Sequence[Any], advertisers: Sequence[Any]) -> tuple[Market, np.ndarray]:
    """The changed market, and whether each advertiser is still in it."""
    changed, present = market, np.ones(len(advertisers), bool)
    for scenario in scenarios:
        match scenario:
            case AuctionFormat():
                changed = replace(changed, format=scenario.among(POSITION_FORMATS))
            case Reserve():
                changed = _reserve(changed, scenario, market)
            case QualityScores():
                changed = _scores(changed, scenario, advertisers)
            case Slots():
                changed = replace(changed, effects=_effects(changed.effects, scenario))
            case RemoveBidder():
                present[[position(name, advertisers, "advertiser", "RemoveBidder") for name in scenario.bidders]] = (
                    False
                )
            case _:
                refuse_scenario(scenario, "PositionAuction", SCENARIOS)
    return changed, present


def _reserve(market: Market, scenario: Reserve, observed: Market) -> Market:
    if scenario.times is not None:
        raise DataError("times= applies to first-price auctions. Give the reserve as a price per click.")
    if scenario.price < (seen := observed.rank_reserve if scenario.rank_score else observed.reserve):
        raise DataError(
            f"The new reserve of {scenario.price:g} is below the observed one of {seen:g}. Advertisers whom that "
            "reserve kept away are not in the log, so what they would do is not known."
        )
    return (
        replace(market, rank_reserve=scenario.price) if scenario.rank_score else replace(market, reserve=scenario.price)
    )


def _scores(market: Market, scenario: QualityScores, advertisers: Sequence[Any]) -> Market:
    """A change to everyone's scores keeps their geometric mean, so that a reserve on rank scores keeps its meaning."""

    def centred(logs: np.ndarray, like: np.ndarray) -> np.ndarray:
        return logs + np.average(like - logs, weights=market.entry)

    score = market.score.copy()
    if isinstance(scenario.to, str):
        score = centred(np.log(market.clickability), score)
    else:
        for name, median in (scenario.to or {}).items():
            score[position(name, advertisers, "advertiser", "QualityScores")] = np.log(median)
    for name, change in (scenario.relative or {}).items():
        score[position(name, advertisers, "advertiser", "QualityScores")] += np.log1p(change)
    power = 1.0 if scenario.squash is None else scenario.squash
    return replace(
        market,
        score=centred(power * score, score),
        spread=power * market.spread,
        query_spread=power * market.query_spread,
    )


def _effects(effects: np.ndarray, scenario: Slots) -> np.ndarray:
    added = scenario.count - effects.size
    if scenario.count > MAX_SLOTS:
        raise DataError(f"Slots asks for {scenario.count:,} positions; the limit is {MAX_SLOTS}.")
    if scenario.effects is not None:
        if len(scenario.effects) != added:
            raise DataError(
                f"Going from {effects.size} to {scenario.count} slots needs {max(added, 0)} numbers in effects=."
            )
        # A draw of the last fitted position can fall below the first given one.
        return np.minimum.accumulate(np.append(effects, checked_effects(scenario.effects, "effects=")))
    if added <= 0:
        return effects[: scenario.count]
    if effects.size == 1:
        raise DataError("With one fitted position, nothing shows how clicks fall. Give Slots the new effects=.")
    return np.append(effects, effects[-1] * effects[-1] ** (np.arange(1, added + 1) / (effects.size - 1)))
