"""Market shares with a known truth, at prices that firms have set in equilibrium."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from structural.counterfactual.equilibrium import at_prices, solve_prices
from structural.counterfactual.plan import Economy
from structural.demand.market import OBSERVED, Market
from structural.errors import ConvergenceError, DataError, require_count
from structural.markets import BLP, MarketData, Quadrature, QuasiRandom
from structural.markets.binding import build_markets, specify
from structural.markets.demand import FIRM, UTILITY, ShareDemand
from structural.markets.terms import term_matrix
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64

_COST = OBSERVED + "cost"
_MODEL = BLP("1 + price + quality + size", {"quality": "normal"})
_TRUTH = {"1": -1.0, "price": -1.5, "quality": 1.0, "size": 0.5, "sd[quality]": 1.0}


@in_float64
def simulate_markets(
    model: BLP | None = None,
    parameters: Mapping[str, float] | None = None,
    *,
    markets: int = 100,
    items: int = 10,
    firms: int = 4,
    missing: float = 0.2,
    noise: float = 0.3,
    agents: pd.DataFrame | None = None,
    integration: Quadrature | QuasiRandom | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per market and item, with the `share` and the Bertrand `price` that the model implies.

    The other columns are `market`, `item`, `firm`, `nest`, the features `quality` and `size`, the cost shifters `wage`
    and `freight`, and the truth that data would lack: `true_cost` and `true_quality`. Unobserved quality and cost are
    correlated, so the price is endogenous.

    Args:
        model: Of those columns. Left out, it is `BLP("1 + price + quality + size", {"quality": "normal"})`, with the
            parameters -1, -1.5, 1, 0.5 and 1. Without `costs`, cost is `1 + 0.2 quality + wage + 0.5 freight`.
        parameters: A value for each row of the model's summary.
        markets, items, firms: How many of each. Items are dealt out to the firms in turn.
        missing: The chance that an item is absent from a market, so that competition varies. One always remains.
        noise: The standard deviation of unobserved quality. That of cost is a third of it.
        agents, integration: As in `MarketData`. Markets are numbered from 0.
        seed: The same seed gives the same table.
    """
    for name, count, least in (("markets", markets, 1), ("items", items, 1), ("firms", firms, 1), ("seed", seed, 0)):
        require_count(name, count, least)
    if not (0 <= missing < 1 and 0 <= noise < np.inf):
        raise DataError(f"missing= is a fraction below 1, and noise= is not negative; not {missing!r} and {noise!r}.")
    model, parameters = (_MODEL, _TRUTH | dict(parameters or {})) if model is None else (model, parameters or {})
    require_memory(60.0 * markets * items, f"{markets:,} markets of {items:,} items", "Ask for fewer.")
    rng = np.random.default_rng(seed)
    table = _exogenous(rng, markets, items, firms, missing)
    roles: dict[str, Any] = {name: name for name in ("market", "item", "share", "price", "firm")}
    data = MarketData(table.assign(share=0.1 / items, price=1.0), **roles, agents=agents, integration=integration)
    layout = specify(model, data)
    vector = layout.vector(parameters, "parameters=")

    def linear(terms: Any, part: str) -> np.ndarray:
        return term_matrix(terms, layout.encoding, data.frame, data.locate) @ vector[layout.places[part]]

    quality, other = noise * rng.standard_normal((2, len(table)))
    costs = (0.5 * quality + np.sqrt(0.75) * other) / 3
    costs += (
        table.eval("1 + 0.2 * quality + wage + 0.5 * freight").to_numpy()
        if layout.costs is None
        else linear(layout.costs, "costs")
    )
    costs = np.exp(costs) if layout.log_costs else costs
    economy, consumers = build_markets(model, layout, data)
    if integration is None and consumers.finer_rule is not None:
        economy = build_markets(model, layout, dataclasses.replace(data, integration=consumers.finer_rule))[0]
    known = {UTILITY: (linear(layout.linear, "linear") + quality)[None], _COST: costs[None]}
    economy = dataclasses.replace(economy, rows=economy.rows.replace(features=economy.rows.features | known))
    (prices, shares), solved, _ = economy.map(_equilibrium, ShareDemand(layout), vector[None], economy.stack)
    if not solved.all():
        raise ConvergenceError(
            f"{(~solved).sum():,} of {markets:,} markets have no equilibrium under these parameters. Every consumer "
            "must dislike higher prices: make the price coefficient more negative, or '-lognormal'."
        )
    return table.assign(share=shares[0], price=prices[0], true_cost=costs, true_quality=quality)


def _exogenous(rng: np.random.Generator, markets: int, items: int, firms: int, missing: float) -> pd.DataFrame:
    chances = rng.random((markets, items))
    market, item = np.nonzero((chances >= missing) | (chances == chances.max(axis=1, keepdims=True)))
    # Markets differ in how alike their items are, which is what reveals the spread of tastes.
    quality = rng.standard_normal(item.size) * rng.uniform(0.3, 1.2, markets)[market]
    uniform = dict(zip(("size", "wage", "freight"), rng.random((3, item.size)), strict=True))
    labels = {"market": market, "item": item, "firm": item % firms, "nest": 2 * item // items}
    return pd.DataFrame(labels | {"quality": quality} | uniform)


def _equilibrium(demand: ShareDemand, vector: Any, market: Market) -> tuple[Any, Any, Any]:
    owner, costs, found = market.features[FIRM][0], market.features[_COST][0], demand.calibrate(vector, market)
    economy = Economy.unchanged(market, owner)._replace(interest=1.0 * (owner[:, None] == owner))
    solved = solve_prices(demand, found, economy, costs, abs(costs) + 0.5)
    shares = demand.consumers(found, at_prices(market, solved.prices)).shares
    return (solved.prices, shares), solved.stationary & solved.concave, ()
