"""Standing bids at which every advertiser is best responding."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from structural.auctions.position.market import Game, log_or_absent, stakes
from structural.auctions.position.responses import ABSENT
from structural.auctions.position.steady import Ladder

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
    grids = [tried, np.maximum(_between_rivals(game, bids, tried.shape[1]), floor[:, None])] if game.steady else [tried]
    grids = [np.where(bids[:, None] > ABSENT, grid, ABSENT) for grid in grids]
    clicks, spend = np.concatenate([game.curves(bids, grid) for grid in grids], axis=2)
    profit = values[:, None] * clicks - spend
    better = np.take_along_axis(np.hstack(grids), profit.argmax(axis=1)[:, None], axis=1)[:, 0]
    return Play(bids, clicks[:, 0], spend[:, 0], better, (profit.max(axis=1) - profit[:, 0]) / stakes(profit[:, 0]))


def _between_rivals(game: Game, bids: np.ndarray, count: int) -> np.ndarray:
    """A bid in each of the nearest gaps between rank scores, which a fixed grid could step over."""
    ranks = bids + game.market.score
    levels = np.sort(ranks)
    gaps = np.append(np.maximum((levels[1:] + levels[:-1]) / 2, levels[1:] - 0.2), levels[-1] + 0.2)
    nearest = np.searchsorted(levels, ranks)[:, None] + np.arange(count) - count // 2
    return gaps[np.clip(nearest, 0, gaps.size - 1)] - game.market.score[:, None]


def equilibrium(game: Game, values: np.ndarray, start: np.ndarray | None = None) -> Play:
    """The first that passes the check of best responses, or else the last candidate."""
    for play in _candidates(game, _if_above_reserve(game, values), start):
        if play.regret.max() <= MAX_REGRET:
            break
    return play


def revenue_range(game: Game, values: np.ndarray) -> list[float]:
    """Where steady scores allow a range of equilibria, the revenues of those at its ends that pass the check."""
    values = _if_above_reserve(game, values)
    ladder = _ladder(game, values)
    plays = [best_responses(game, values, bids) for bids in (ladder.extremes() if ladder else ()) if bids is not None]
    return [float(play.spend.sum()) for play in plays if play.regret.max() <= MAX_REGRET]


def _if_above_reserve(game: Game, values: np.ndarray) -> np.ndarray:
    return np.where(values >= game.market.reserve, values, 0.0)


def _ladder(game: Game, values: np.ndarray) -> Ladder | None:
    ladder = Ladder.of(game, values) if game.steady and game.market.format == "gsp" else None
    return ladder if ladder and ladder.order.size > 1 else None


def _candidates(game: Game, values: np.ndarray, start: np.ndarray | None) -> Iterator[Play]:
    """The envy-free bids if scores are steady, then from `start`, then from VCG, then from any better replies."""
    bids = log_or_absent(values)
    if game.market.format == "vcg":
        yield best_responses(game, values, bids)
        return
    if (ladder := _ladder(game, values)) and (spaced := ladder.nearest_envy_free()) is not None:
        yield best_responses(game, values, spaced)
    if start is not None:
        yield best_responses(game, values, _stationary(game, values, np.minimum(start, bids), _TOLERANCE))
    yield (play := best_responses(game, values, follow_path(game, values)))
    for _ in range(3):
        bids = np.where(play.regret > MAX_REGRET, play.better, play.bids)
        yield (play := best_responses(game, values, _stationary(game, values, bids, _TOLERANCE)))


def follow_path(game: Game, values: np.ndarray) -> np.ndarray:
    """Keep to the first-order conditions while the payment rule turns from VCG's, where bids are values, to its own."""
    bids = log_or_absent(values)
    for progress in (0.25, 0.5, 0.75):
        bids = _stationary(dataclasses.replace(game, progress=progress), values, bids, 1e-2)
    return _stationary(game, values, bids, _TOLERANCE)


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
