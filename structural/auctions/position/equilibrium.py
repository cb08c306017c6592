"""Standing bids at which every advertiser is best responding."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from structural.auctions.position.market import Game, log_or_absent
from structural.auctions.position.responses import ABSENT

# The share of its profit that an advertiser could add by deviating, above which bids are no equilibrium.
MAX_REGRET = 5e-3
_TOLERANCE = 1e-5
_LOWER = -np.array([0.02, 0.07, 0.17, 0.35, 0.7, 1.4, 3.0])
_HIGHER = np.array([0.08, 0.25, 0.55, 1.0])
# Without a reserve, one who pays its bid and is sure of some position would bid ever less.
_LEAST_BID = np.log(1e-4)


@dataclass(frozen=True)
class Play:
    """Log `bids` and what they bring. `better` is each advertiser's best bid on a grid, and `regret` what it adds."""

    bids: np.ndarray
    clicks: np.ndarray
    spend: np.ndarray
    better: np.ndarray
    regret: np.ndarray


def best_responses(game: Game, values: np.ndarray, bids: np.ndarray) -> Play:
    """Try other bids, from a twentieth of the current one up to the value. A value of zero is an absent advertiser."""
    floor, logs = _floor(game, values), log_or_absent(values)
    higher = np.maximum(logs - bids, 0.1)[:, None] * _HIGHER
    tried = np.column_stack([bids, np.maximum(bids[:, None] + _LOWER, floor[:, None]), bids[:, None] + higher])
    tried[bids <= ABSENT] = ABSENT
    clicks, spend = game.curves(bids, tried)
    profit = values[:, None] * clicks - spend
    # An advertiser with next to no profit is held to a small part of the market's.
    stake = np.maximum(profit[:, 0], 1e-3 * np.abs(profit[:, 0]).mean() + 1e-300)
    better = np.take_along_axis(tried, profit.argmax(axis=1)[:, None], axis=1)[:, 0]
    return Play(bids, clicks[:, 0], spend[:, 0], better, (profit.max(axis=1) - profit[:, 0]) / stake)


def equilibrium(game: Game, values: np.ndarray, start: np.ndarray | None = None) -> Play:
    """From `start` if that leads to one. Otherwise along a path from VCG, where bids are values, to the format."""
    stays = (values > 0) & (values >= game.market.reserve)
    values = np.where(stays, values, 0.0)
    bids = log_or_absent(values)
    if game.market.format == "vcg":
        return best_responses(game, values, bids)
    if start is not None:
        play = best_responses(game, values, _stationary(game, values, np.minimum(start, bids), _TOLERANCE))
        if play.regret.max() <= MAX_REGRET:
            return play
    for progress in (0.25, 0.5, 0.75):
        bids = _stationary(dataclasses.replace(game, progress=progress), values, bids, 1e-2)
    for _ in range(4):
        play = best_responses(game, values, _stationary(game, values, bids, _TOLERANCE))
        if play.regret.max() <= MAX_REGRET:
            break
        bids = np.where(play.regret > MAX_REGRET, play.better, play.bids)
    return play


def _floor(game: Game, values: np.ndarray) -> np.ndarray:
    return np.where(
        values > 0, np.maximum(log_or_absent(game.market.reserve), log_or_absent(values) + _LEAST_BID), ABSENT
    )


def _stationary(game: Game, values: np.ndarray, bids: np.ndarray, tolerance: float) -> np.ndarray:
    """Newton's method on the first-order conditions, with bids between the reserve and the value.

    The Jacobian costs several residuals, so it is kept for as long as it works.
    """
    floor, ceiling, identity = _floor(game, values), log_or_absent(values), np.eye(values.size)

    def residual(bids: np.ndarray) -> np.ndarray:
        return np.minimum(bids + game.margins(bids)[0] - ceiling, bids - floor)

    bids = np.clip(bids, floor, ceiling)
    error, jacobian = residual(bids), None
    for _ in range(40):
        if not np.abs(error).max() > tolerance:
            break
        fresh = jacobian is None
        if jacobian is None:
            jacobian = identity + np.where(
                (error >= bids - floor)[:, None], 0.0, np.nan_to_num(game.margin_slopes(bids))
            )
        step = -np.linalg.lstsq(jacobian, error)[0]
        step /= max(1.0, np.abs(step).max())
        for length in (1.0, 0.5, 0.2, 0.05) if fresh else (1.0,):
            moved = np.clip(bids + length * step, floor, ceiling)
            if (ratio := np.linalg.norm(found := residual(moved)) / np.linalg.norm(error)) < 1:
                bids, error = moved, found
                break
        else:
            if fresh:
                # Where the conditions fold back, a plain step towards each best response gets past the fold.
                bids = np.clip(bids - 0.3 * np.clip(error, -1, 1), floor, ceiling)
                error = residual(bids)
        jacobian = jacobian if ratio < 0.3 else None
    return bids
