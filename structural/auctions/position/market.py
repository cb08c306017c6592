"""A position auction's primitives and rules, and the game that they make with simulated queries."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from structural.auctions.position import responses
from structural.auctions.position.allocation import Steps
from structural.auctions.position.responses import ABSENT, Economy, Queries
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.quasi_random import sobol_normals

_LEAST_SPREAD = 1e-3
# Below this spread of log scores, clicks rise with the bid in separate steps, one for each rival.
_STEADY = 0.04
_POOL = 2**15


@dataclass(frozen=True)
class Market:
    """One draw of the primitives, under one set of rules.

    Attributes:
        effects: Each position's clicks relative to the first.
        clickability: By advertiser: clicks in the first position at its median score.
        score: The mean of its log score, whose own shock has the standard deviation `spread`.
        tilt: The effect on its log clicks of one standard deviation of that shock.
        query_spread: As `spread`, for the shock that all scores in a query share; likewise `query_tilt`.
        entry: The share of queries that it enters.
    """

    effects: np.ndarray
    clickability: np.ndarray
    score: np.ndarray
    spread: np.ndarray
    tilt: np.ndarray
    query_spread: float
    query_tilt: float
    entry: np.ndarray
    format: str
    reserve: float
    rank_reserve: float


class Traffic:
    """Draws queries like the logged ones. Reusing their sets of entrants keeps who tends to meet whom."""

    def __init__(self, entrants: np.ndarray, advertisers: int, simulations: int, seed: int) -> None:
        """`entrants[query, place]` lists each query's advertisers, padded with `advertisers`."""
        self._size, places = simulations, max(entrants.shape[1], 2)
        what = f"Simulating {simulations:,} queries with up to {places} entrants for each of {advertisers} advertisers"
        require_memory(8 * advertisers * places * simulations, what, "Lower simulations=.")
        self._entrants = np.pad(entrants, ((0, 0), (0, places - entrants.shape[1])), constant_values=advertisers)
        members = np.argsort(self._entrants, axis=None, kind="stable")
        counts = np.bincount(self._entrants.ravel(), minlength=advertisers + 1)
        self._rows = np.split(members // places, np.cumsum(counts))[:advertisers]
        self._shares = (counts[:-1] + 0.5) / (len(entrants) + 1)
        # Every aligned block of a Sobol sequence is balanced on its own.
        pool = max(_POOL, 4 * simulations) // simulations * simulations
        normals = sobol_normals(places, 1, pool, np.random.default_rng(seed))[0]
        self._blocks = np.ascontiguousarray(normals.reshape(places, -1, simulations).swapaxes(0, 1))

    def queries(self, market: Market, rng: np.random.Generator) -> Queries:
        count, evenly = len(self._rows), np.arange(self._size) / self._size
        # The picks start anywhere and wrap round. The first rival's shock is nearly the same in every block, so a fixed
        # order would give its extremes to the same entrants in every draw: an error that no interval would show.
        picks = np.stack([rows[((evenly + rng.random()) % 1 * rows.size).astype(int)] for rows in self._rows])
        entrants = self._entrants[picks]
        rivals = entrants[entrants != np.arange(count)[:, None, None]].reshape(count, self._size, -1)
        rivals = np.ascontiguousarray(rivals.swapaxes(1, 2), np.int32)
        shocks = self._blocks[rng.integers(len(self._blocks), size=count)]
        # Reweighting turns the logged entry rates into this draw's.
        entry = np.clip(market.entry, 1e-12, 1 - 1e-12)
        odds = np.append(np.log(entry / (1 - entry) * (1 - self._shares) / self._shares), 0.0)
        weights = np.exp(odds[rivals].sum(axis=1))
        weights *= np.exp(market.query_tilt * shocks[:, -1]) / weights.mean(axis=1, keepdims=True)
        return jax.device_put(Queries(rivals, shocks[:, :-1], shocks[:, -1], weights))


def log_or_absent(amount: Any) -> np.ndarray:
    return np.where(np.asarray(amount) > 0, np.log(np.maximum(amount, 1e-80)), ABSENT)


def stakes(profit: np.ndarray) -> np.ndarray:
    """What regret is a share of. An advertiser with next to no profit is held to a small part of the market's."""
    return np.maximum(profit, 1e-3 * np.abs(profit).mean() + 1e-300)


@dataclass(frozen=True)
class Game:
    """The functions of `responses` for one market and its queries, in NumPy. Bids are in logs."""

    market: Market
    queries: Queries
    progress: float = 1.0

    def margins(self, bids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(responses.margins, self.market.format == "pay_per_bid", bids)

    def margin_slopes(self, bids: np.ndarray) -> np.ndarray:
        return self._run(responses.margin_slopes, self.market.format == "pay_per_bid", bids)

    def curves(self, bids: np.ndarray, tried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Clicks and spend per query, entered or not."""
        reach = (self.market.entry * self.market.clickability)[:, None]
        clicks, spend = self._run(responses.curves, bool(self.market.reserve > 0), bids, tried)
        return reach * clicks, reach * spend

    def outcomes(self, bids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clicks, spend = self.curves(bids, bids[:, None])
        return clicks[:, 0], spend[:, 0]

    @property
    def spreads(self) -> np.ndarray:
        """A steady score among shifting ones would leave too few simulated queries at the margin, so it is blurred."""
        return np.maximum(self.market.spread, max(0.2 * np.median(self.market.spread), _LEAST_SPREAD))

    @property
    def steady(self) -> bool:
        return bool(np.median(self.market.spread) < _STEADY)

    def _run(self, function: Any, rare_term: bool, bids: np.ndarray, *more: np.ndarray) -> Any:
        market = self.market
        steps, reserves = Steps.of(market.format, market.effects, self.progress), (market.reserve, market.rank_reserve)
        scores = (market.score, self.spreads, market.tilt, np.float64(market.query_spread))
        economy = Economy(steps, *scores, *map(log_or_absent, reserves))
        arguments = (economy, bids, self.queries, *more)
        return jax.device_get(compiled(function, rare_term, *arguments)(*arguments))
