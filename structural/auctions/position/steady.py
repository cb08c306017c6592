"""GSP when scores hardly vary, as when ads are ranked by bid alone.

Clicks are then a step function of the bid, so no first-order condition holds and there is a range of equilibria. With
advertisers in the order of value times score, the gain from every other place in that order is linear in the rank
scores, and the equilibria are the feasible set of a linear program.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.optimize import linprog

from structural.auctions.position.allocation import Steps
from structural.auctions.position.market import Game, log_or_absent, stakes

# Rank scores are kept this many standard deviations of a shock apart, so that their order all but never changes.
_GAP = 5.0
# Moves past more rivals than this are left to the check of best responses.
_NEIGHBOURS = 20
_PRICE_OF_REGRET = 1e4


@dataclass(frozen=True)
class Ladder:
    """Those who can be shown, best first, with money in units of bid times score.

    Attributes:
        order: Their numbers among all advertisers.
        worth: Value times score.
        least: The least price that the reserves allow.
        clicks: By advertiser and rival: what passing that rival adds, per entered query.
        costs: What it adds to spend, as a multiple of the price that matches each advertiser, and last, nobody.
    """

    game: Game
    values: np.ndarray
    order: np.ndarray
    worth: np.ndarray
    least: np.ndarray
    clicks: Float[np.ndarray, "own rival"]
    costs: Float[np.ndarray, "own rival matched"]

    @classmethod
    def of(cls, game: Game, values: np.ndarray) -> "Ladder":
        market, score = game.market, np.exp(game.market.score)
        worth, least = values * score, np.maximum(market.rank_reserve, market.reserve * score)
        order = np.argsort(-worth, kind="stable")
        order = order[((worth >= least) & (values > 0))[order]]
        return cls(game, values, order, worth[order], least[order], *_passing(game, order))

    def nearest_envy_free(self) -> np.ndarray | None:
        """The log bids of the equilibrium nearest the lowest envy-free bids, or of what comes closest to being one."""
        return self._solve(np.zeros(self.order.size), 1.0)

    def extremes(self) -> list[np.ndarray | None]:
        """Likewise, for the least revenue and the most."""
        own = np.arange(self.order.size)
        paid = _from_below(self.costs)[own, own] * self._reach[:, None]
        revenue = paid[:, :-1].sum(axis=0) * self.worth
        return [self._solve(sign * revenue / (np.abs(revenue).sum() + 1e-300), 0.0) for sign in (1, -1)]

    @property
    def _reach(self) -> np.ndarray:
        market = self.game.market
        return (market.entry * market.clickability * np.exp(-market.score))[self.order]

    def _envy_free(self) -> np.ndarray:
        """Each would just as soon pass the one above at its own bid (Edelman, Ostrovsky and Schwarz 2007)."""
        ranks = np.append(self.worth, 0.0)
        for own in range(self.order.size - 1, 0, -1):
            if (cost := self.costs[own, own - 1])[own - 1] > 0:
                spared = cost[own:] @ np.maximum(ranks[own:], self.least[own])
                ranks[own] = (self.worth[own] * self.clicks[own, own - 1] - spared) / cost[own - 1]
        return ranks[:-1]

    def _bids(self, ranks: np.ndarray) -> np.ndarray:
        bids = log_or_absent(self.values)
        own = np.log(ranks) - self.game.market.score[self.order]
        bids[self.order] = np.maximum(own, log_or_absent(self.game.market.reserve))
        return bids

    def _incentives(self, near: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`rows @ ranks - limits` is the gain from each move, as a share of the mover's profit at the ranks `near`."""
        count = self.order.size
        own, place = np.nonzero(np.abs(np.arange(count)[:, None] - np.arange(count + 1)) <= _NEIGHBOURS)
        clicks, costs = (part[own, place] - part[own, own] for part in map(_from_below, (self.clicks, self.costs)))
        floored = np.append(near, 0.0) < self.least[own, None]
        floored[:, -1] = True
        limits = (costs * floored).sum(axis=1) * self.least[own] - self.worth[own] * clicks
        got, paid = self.game.outcomes(self._bids(near))
        scale = (self._reach / stakes(self.values * got - paid)[self.order])[own]
        return -scale[:, None] * (costs * ~floored)[:, :-1], scale * limits

    def _solve(self, per_bid: np.ndarray, per_distance: float) -> np.ndarray | None:
        """The unknowns are each bid over its value, its distance from the envy-free one, and the greatest regret."""
        count, target = self.order.size, self._envy_free()
        rows, limits = self._incentives(target)
        identity, blank = np.eye(count), np.zeros((count, 1))
        gap = np.exp(_GAP * np.median(self.game.spreads))
        apart = gap * identity[1:] * self.worth / self.worth[:-1, None]
        matrix = np.block(
            [
                [rows * self.worth, 0 * rows, -np.ones((len(rows), 1))],
                [apart - identity[:-1], 0 * apart, blank[1:]],
                [identity, -identity, blank],
                [-identity, -identity, blank],
            ]
        )
        limits = np.concatenate([limits, np.zeros(count - 1), target / self.worth, -target / self.worth])
        lowest = np.clip(np.maximum(self.least, gap * self.game.market.rank_reserve) / self.worth, 1e-4, 1.0)
        bounds = [(share, 1.0) for share in lowest] + [(0.0, np.inf)] * (count + 1)
        cost = np.concatenate([per_bid, np.full(count, per_distance), [_PRICE_OF_REGRET]])
        found = linprog(cost, matrix, limits, bounds=bounds)
        return self._bids(found.x[:count] * self.worth) if found.success else None


def _passing(game: Game, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Ladder.clicks` and `Ladder.costs`, from the simulated queries."""
    count, steps = order.size, Steps.of("gsp", game.market.effects)
    places = np.full(game.market.entry.size + 1, count)
    places[order] = np.arange(count)
    rivals = np.sort(places[np.asarray(game.queries.rivals)[order]], axis=1)
    rivals = np.pad(rivals, ((0, 0), (0, steps.clicks.size), (0, 0)), constant_values=count)
    passed, following = rivals[:, : steps.clicks.size], rivals[:, 1 : steps.clicks.size + 1]
    weights = np.asarray(game.queries.weights)[order, None] / rivals.shape[-1]
    shape = (count, count + 1, count + 1)

    def total(amount: np.ndarray, matched: np.ndarray) -> np.ndarray:
        cells = np.ravel_multi_index((np.arange(count)[:, None, None], passed, matched), shape)
        return np.bincount(cells.ravel(), (weights * amount[:, None]).ravel(), np.prod(shape)).reshape(shape)[:, :-1]

    return total(steps.clicks, passed).sum(axis=2), total(steps.passed, passed) - total(steps.spared, following)


def _from_below(by_rival: np.ndarray) -> np.ndarray:
    """By advertiser and place in the order: the sum over the rivals that it has passed there."""
    padded = np.concatenate([by_rival, np.zeros_like(by_rival[:, :1])], axis=1)
    return np.cumsum(padded[:, ::-1], axis=1)[:, ::-1]
