"""Logs of a position auction in equilibrium, from known values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from structural.auctions.position.allocation import Steps, allocate, checked_effects
from structural.auctions.position.equilibrium import MAX_REGRET, equilibrium
from structural.auctions.position.logs import MAX_ADVERTISERS
from structural.auctions.position.market import Game, Market, Traffic
from structural.auctions.position.model import PositionAuction
from structural.auctions.position.responses import ABSENT
from structural.auctions.position.rules import apply
from structural.auctions.scenarios import require_number
from structural.errors import ConvergenceError, DataError, require_count
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64

_SIMULATIONS = 2**14


@in_float64
def simulate_search(
    advertisers: int = 8,
    queries: int = 20_000,
    *,
    effects: Sequence[float] = (1.0, 0.6, 0.35, 0.2),
    format: str = "gsp",
    reserve: float = 0.0,
    rank_reserve: float = 0.0,
    score_sd: float = 0.3,
    query_sd: float = 0.0,
    score_signal: float = 0.0,
    scenarios: Sequence[Any] = (),
    seed: int = 0,
) -> pd.DataFrame:
    """A row per query and entrant, with the columns that `SearchLog` reads and three that a log would not hold: the
    true `value`, the `price` per click, and the `click_rate` from which `clicks` was drawn.

    Values are lognormal around 2, clickabilities lognormal around 0.1, and entry rates uniform from 0.4 to 0.9. Median
    scores are clickabilities measured with error. Bids are the equilibrium. One seed gives the same advertisers,
    entrants and shocks under any rules, so the true effect of a change is the difference between two tables.

    Args:
        advertisers: How many. They are named `ad01`, `ad02` and so on.
        queries: How many.
        effects: Each position's clicks relative to the first.
        format: `"gsp"`, `"vcg"` or `"pay_per_bid"`.
        reserve: The least price per click. An advertiser whose value is lower has no rows.
        rank_reserve: The least bid times score that is shown.
        score_sd: The standard deviation of each advertiser's own shock to its log score, give or take a fifth.
        query_sd: That of the shock that a query's scores share.
        score_signal: The elasticity of clicks in the score's shocks.
        scenarios: Changes to all this, as for `counterfactual.evaluate`.
        seed: The same seed gives the same table.
    """
    require_count("advertisers", advertisers, 2)
    require_count("queries", queries, 1)
    if advertisers > MAX_ADVERTISERS:
        raise DataError(f"advertisers= is {advertisers:,}; the limit is {MAX_ADVERTISERS}.")
    for name, number in {"score_sd=": score_sd, "query_sd=": query_sd, "score_signal=": score_signal}.items():
        require_number(name, number)
    require_memory(24.0 * advertisers * queries, f"{queries:,} queries", "Ask for fewer.")
    rules = PositionAuction(format, reserve=reserve, rank_reserve=rank_reserve)
    people, solver, traffic = np.random.default_rng(seed).spawn(3)
    names = [f"ad{number:02d}" for number in range(1, advertisers + 1)]
    values, clickability = (middle * np.exp(0.3 * people.standard_normal(advertisers)) for middle in (2.0, 0.1))
    score, spread = (
        np.log(clickability) + people.normal(0, 0.15, advertisers),
        score_sd * people.uniform(0.8, 1.2, advertisers),
    )
    market = Market(
        effects=checked_effects(effects, "effects="),
        clickability=clickability,
        score=score,
        spread=spread,
        tilt=score_signal * spread,
        query_spread=query_sd,
        query_tilt=score_signal * query_sd,
        entry=people.uniform(0.4, 0.9, advertisers),
        format=rules.format,
        reserve=reserve,
        rank_reserve=rank_reserve,
    )
    market, present = apply(market, scenarios, names)
    bids = _equilibrium_bids(market, values * present, solver)

    enters = (traffic.random((queries, advertisers)) < market.entry) & (bids > 0)
    own, shared = traffic.standard_normal((queries, advertisers)), traffic.standard_normal((queries, 1))
    scores = np.exp(market.score + market.spread * own + market.query_spread * shared)
    steps = Steps.of(market.format, market.effects)
    position, effect, price = allocate(steps, bids, scores * enters, market.reserve, market.rank_reserve)
    rate = np.minimum(effect * clickability * np.exp(market.tilt * own + market.query_tilt * shared), 1.0)
    clicks = traffic.random(rate.shape) < rate
    query, advertiser = np.nonzero(enters)
    columns = {"query": query, "advertiser": pd.Categorical.from_codes(advertiser, names), "bid": bids[advertiser]}
    columns |= {"score": scores[enters], "position": position[enters], "clicks": clicks[enters].astype(int)}
    return pd.DataFrame(columns | {"value": values[advertiser], "price": price[enters], "click_rate": rate[enters]})


def _equilibrium_bids(market: Market, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count = values.size
    enters = rng.random((8 * _SIMULATIONS, count)) < market.entry
    entrants = np.sort(np.where(enters, np.arange(count, dtype=np.int16), count), axis=1)[:, : enters.sum(axis=1).max()]
    # Each advertiser's cost grows with its rivals, and their errors average out.
    simulations = _SIMULATIONS // 4 ** (count > 40)
    traffic = Traffic(entrants[np.lexsort(entrants.T[::-1])], count, simulations, int(rng.integers(2**31)))
    play = equilibrium(Game(market, traffic.queries(market, rng)), values)
    if not play.regret.max() <= MAX_REGRET:
        raise ConvergenceError("These advertisers have no equilibrium that could be found. Raise score_sd=.")
    return np.where(play.bids > ABSENT, np.maximum(np.exp(play.bids), market.reserve), 0.0)
