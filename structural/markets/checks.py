"""Shares simulated from a fit, and what its estimate says about the sign of price."""

import dataclasses
from typing import Any

import jax
import numpy as np

from structural.demand.market import OBSERVED, Market
from structural.demand.markets import Markets
from structural.demand.protocol import LOVERS_FOR_PRICES
from structural.markets.demand import SHARE, ShareDemand, as_observed
from structural.markets.equations import least_squares
from structural.markets.moments import Moments
from structural.results.checks import PredictiveCheck
from structural.results.result import Finding
from structural.tables.expressions import evaluate

_NOISE, _ROW = OBSERVED + "noise", OBSERVED + "row"


def simulated_shares(moments: Moments, point: np.ndarray, vectors: np.ndarray, seed: int, progress: bool) -> np.ndarray:
    """`[draw, row]`. Moments give unobserved quality no distribution, so it is resampled as in a wild bootstrap: the
    part that is unrelated to the endogenous terms' first-stage errors gets a random sign."""
    equation, layout, markets = moments.equations[0], moments.specification, moments.markets
    controls = equation.absorb(np.column_stack([markets.rows.prices[0], equation.terms[:, equation.endogenous]]))
    controls -= equation.basis @ (equation.basis.T @ controls)
    errors = moments.errors(point)[0]
    features = {_NOISE: errors - controls @ least_squares(controls, errors), _ROW: np.arange(errors.size)}
    rows = markets.rows.replace(features=markets.rows.features | {name: v[None] for name, v in features.items()})
    markets, keys = (
        dataclasses.replace(markets, rows=rows),
        np.random.default_rng(seed).integers(2**31, size=len(vectors)),
    )
    return markets.map(_resampled, ShareDemand(layout), (vectors, keys), markets.stack, progress=progress)[0]


def share_check(markets: Markets, simulated: np.ndarray) -> PredictiveCheck:
    def statistics(shares: np.ndarray) -> dict[str, float]:
        inside, logs = np.bincount(markets.market_of_row, shares), np.log(shares)
        return {
            "mean inside share": inside.mean(),
            "sd of inside share": inside.std(),
            "mean concentration of items": np.mean(np.bincount(markets.market_of_row, shares**2) / inside**2),
            "sd of log share": logs.std(),
            "skew of log share": np.mean((logs - logs.mean()) ** 3) / logs.std() ** 3,
        }

    observed = statistics(markets.rows.features[SHARE][0])
    values = np.array([list(statistics(shares).values()) for shares in simulated if np.isfinite(shares).all()])
    return PredictiveCheck("posterior", tuple(observed), np.array(list(observed.values())), values)


def price_findings(moments: Moments, point: np.ndarray) -> list[Finding]:
    """Who likes higher prices at the estimate, judged at each market's first item. NumPy spares a compilation."""
    layout, markets = moments.specification, moments.markets
    if not layout.price_terms:
        return []
    first = np.unique(markets.market_of_row, return_index=True)[1]
    features = {name: values[0, first, None] for name, values in markets.rows.features.items()}
    prices = markets.rows.prices[0, first, None]
    step = 1e-6 * (np.abs(prices) + 1e-6 * np.abs(prices).max())
    tastes = ShareDemand(layout).tastes(point, markets.consumer_features, np)
    change = np.zeros(markets.weights.shape)
    for term, coefficient in zip(
        (*layout.linear, *layout.tastes), (*point[layout.places["linear"]], *tastes), strict=True
    ):
        if layout.involves_price(term):
            after, before = (
                evaluate(term.expression, features | {str(layout.price): at}, np) for at in (prices + step, prices)
            )
            change += coefficient * (after - before)
    lovers = (markets.weights * (change >= 0)).sum(axis=1) / markets.weights.sum(axis=1)
    if not lovers.any():
        return [Finding("At the estimate, every consumer dislikes higher prices.")]
    message = f"At the estimate, {lovers.mean():.3%} of consumers like higher prices"
    if lovers.max() <= LOVERS_FOR_PRICES:
        return [Finding(message + ".")]
    random = any(map(layout.involves_price, layout.tastes))
    remedy = "Make the price coefficient '-lognormal'." if random else "Check the instruments."
    failing = f"{(lovers > LOVERS_FOR_PRICES).sum():,} of {lovers.size:,} markets"
    return [Finding(f"{message}, so {failing} have no optimal prices and no surplus. {remedy}", problem=True)]


def _resampled(demand: ShareDemand, draw: tuple[Any, Any], market: Market) -> tuple[Any, Any, Any]:
    market = as_observed(market, demand.specification.price)
    found, noise = demand.calibrate(draw[0], market), market.features[_NOISE][0]
    flipped = jax.random.bernoulli(
        jax.random.fold_in(jax.random.key(draw[1]), market.features[_ROW][0, 0]), shape=noise.shape
    )
    return (
        demand.consumers(found._replace(mean_utility=found.mean_utility - 2 * flipped * noise), market).shares,
        (),
        (),
    )
