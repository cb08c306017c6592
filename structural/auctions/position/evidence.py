"""A log reduced to the few sums that the likelihood needs, after checking it against the auction's rules."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from structural.auctions.position.logs import SearchLog
from structural.errors import DataError
from structural.results.result import Finding
from structural.storable import storable

if TYPE_CHECKING:
    from structural.auctions.position.model import PositionAuction

_SHOCK_BINS = 12
# Logs round their scores, so near ties can seem to have been ranked the wrong way.
_ROUNDING, _MAX_MISRANKED = 0.005, 0.02


@storable
@dataclass(frozen=True, eq=False)
class Evidence:
    """By advertiser unless said otherwise.

    Attributes:
        score_mean: Of its log score, net of what its rivals' scores say of the shock that the query shares.
        score_variance: Likewise. `leftover` is the part of it that is the shared shock's remainder.
        informative: How many equally good rows those two are worth.
        query_variance: The moment estimate of the shared shock's variance, and its standard error.
        shown: By advertiser, position and band of the score's `shock`: how often. `clicks` likewise.
    """

    queries: int
    entered: np.ndarray
    score_mean: np.ndarray
    score_variance: np.ndarray
    leftover: np.ndarray
    informative: np.ndarray
    query_variance: np.ndarray
    shown: np.ndarray
    shock: np.ndarray
    clicks: np.ndarray


def gather(log: SearchLog, model: "PositionAuction") -> tuple[Evidence, list[Finding]]:
    slots = _slots(log, model)
    findings = _ranking_findings(log, model, slots)
    entered, logs = np.bincount(log.advertiser), np.log(log.scores)
    shock = logs - (np.bincount(log.advertiser, logs) / entered)[log.advertiser]
    shared = _shared_variance(log, shock)
    moments, standard = _score_moments(log, logs, shared[0] if shared[0] > 3 * shared[1] else 0.0)
    findings += _shape_findings(standard[(moments.variance > 1e-6)[log.advertiser]])

    rows = log.positions > 0
    width = np.sqrt(np.bincount(log.advertiser, shock**2) / entered + 1e-12)[log.advertiser[rows]] / 2
    band = np.clip(np.floor(shock[rows] / width) + _SHOCK_BINS // 2, 0, _SHOCK_BINS - 1).astype(int)
    shape = (entered.size, slots, _SHOCK_BINS)
    cell = np.ravel_multi_index((log.advertiser[rows], log.positions[rows] - 1, band), shape)
    shown, total, clicks = (
        np.bincount(cell, weights, np.prod(shape)).reshape(shape).astype(float)
        for weights in (None, shock[rows], log.clicks[rows])
    )
    return Evidence(log.queries, entered, *moments, shared, shown, total / np.maximum(shown, 1), clicks), findings


def _slots(log: SearchLog, model: "PositionAuction") -> int:
    seen = int(log.positions.max())
    if model.slots is not None and model.slots != seen:
        reason = (
            "Correct slots=." if model.slots < seen else "A position that was never filled can be added with Slots."
        )
        raise DataError(f"slots={model.slots}, but the lowest position in the log is {seen}. {reason}")
    full = np.mean(np.bincount(log.query) == seen)
    if model.slots is None and (log.positions > 0).all() and len(log.advertisers) > seen and full > 0.05:
        raise DataError(
            f"Every ad in the log was shown, although {full:.0%} of queries filled all {seen} positions. The losers "
            "set prices and are needed: log them with position 0. If nobody ever lost, confirm it with "
            f"PositionAuction(slots={seen})."
        )
    return seen


def _ranking_findings(log: SearchLog, model: "PositionAuction", slots: int) -> list[Finding]:
    bids = log.bids[log.advertiser]
    ranked, shown = bids * log.scores, log.positions > 0
    if (under := (bids < model.reserve) | (shown & (ranked < model.rank_reserve * (1 - _ROUNDING)))).any():
        raise DataError(
            f"Bids are under the reserve in {log.locate(under, None)}. Remove these rows, or correct the reserve."
        )
    # What holds each position, or else the reserve; then the most that anyone in a place may have.
    holders = np.full((log.queries, slots + 1), np.inf)
    holders[:, 1:] = model.rank_reserve
    holders[log.query[shown], log.positions[shown]] = ranked[shown]
    wrong = ranked > (1 + _ROUNDING) * holders[log.query, np.where(shown, log.positions - 1, slots)]
    if not wrong.any():
        return [Finding("Every query's positions follow bid times score.")]
    share = np.unique(log.query[wrong]).size / log.queries
    message = f"In {share:.1%} of queries the positions do not follow bid times score: {log.locate(wrong, None)}."
    if share > _MAX_MISRANKED:
        raise DataError(
            f"{message} Pass the scores that ranked the ads, in full precision. If ads were held back while positions "
            "stood empty, give PositionAuction the rank_reserve= that did it."
        )
    return [Finding(f"{message} They are kept as logged.")]


def _shared_variance(log: SearchLog, shock: np.ndarray) -> np.ndarray:
    sizes = np.bincount(log.query)
    pairs, products = sizes * (sizes - 1.0), np.bincount(log.query, shock) ** 2 - np.bincount(log.query, shock**2)
    if not pairs.any():
        raise DataError(
            "No query has more than one advertiser, so there is no competition to learn from. Check query=."
        )
    estimate = products.sum() / pairs.sum()
    return np.array([estimate, np.linalg.norm(products - estimate * pairs) / pairs.sum() + 1e-12])


class _Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    leftover: np.ndarray
    informative: np.ndarray


def _score_moments(log: SearchLog, logs: np.ndarray, shared: float) -> tuple[_Moments, np.ndarray]:
    """Of log scores less the shared shock as predicted from the query's other scores, and those standardised.

    A shock to every score moves nobody's position or price, so it must not be taken for uncertainty about rank. Where
    it dwarfs an advertiser's own, a query with few rivals says next to nothing, so rows are weighted by precision.
    """
    own, remainder, net = log.advertiser, np.zeros(logs.size), logs
    moments = _weighted_moments(own, net, remainder, np.ones(logs.size))
    mean, variance = moments.mean, moments.variance
    for _ in range(40 if shared else 0):
        precision = (1 / variance)[own]
        signal = precision * (logs - mean[own])
        remainder = 1 / (1 / shared + (np.bincount(log.query, precision)[log.query] - precision))
        net = logs - remainder * (np.bincount(log.query, signal)[log.query] - signal)
        moments = _weighted_moments(own, net, remainder, 1 / (variance[own] + remainder))
        found = np.maximum(moments.variance - moments.leftover, 0.05 * variance + 1e-8)
        found = np.where(moments.informative > 30, found, np.median(found))
        if max(np.abs(found / variance - 1).max(), np.max((moments.mean - mean) ** 2 / variance) * 1e3) < 0.01:
            break
        # Two rivals each take the other's shock for their own, so full steps would swing back and forth.
        mean, variance = mean + 0.7 * (moments.mean - mean), variance**0.3 * found**0.7
    return moments, (net - moments.mean[own]) / np.sqrt(variance[own] + remainder)


def _weighted_moments(own: np.ndarray, net: np.ndarray, remainder: np.ndarray, weight: np.ndarray) -> _Moments:
    squared = weight * weight
    total, total_squared = np.bincount(own, weight), np.bincount(own, squared)
    mean, size = np.bincount(own, weight * net) / total, total**2 / total_squared
    variance = np.bincount(own, squared * (net - mean[own]) ** 2) / total_squared * size / np.maximum(size - 1, 1)
    return _Moments(mean, np.maximum(variance, 1e-8), np.bincount(own, squared * remainder) / total_squared, size)


def _shape_findings(standard: np.ndarray) -> list[Finding]:
    if standard.size < 500:
        return []
    squares = standard * standard
    skewness, kurtosis = np.mean(squares * standard), np.mean(squares * squares) - 3
    if abs(skewness) < 0.6 and abs(kurtosis) < 1.5:
        return [Finding("Each advertiser's scores are close to lognormal.")]
    message = (
        f"Scores are far from lognormal (skewness {skewness:.1f} and excess kurtosis {kurtosis:.1f} of their logs), so "
        "the clicks that other bids would get may be wrong. Fit unlike keywords or devices apart."
    )
    return [Finding(message, problem=True)]
