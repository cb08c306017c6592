"""Price elasticities of whole baskets, by draw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from structural.numerics.precision import in_float64
from structural.shopping.baskets.crowds import Crowd
from structural.shopping.baskets.demand import BasketDemand
from structural.shopping.baskets.doubts import Doubts, spilled
from structural.shopping.latent.guides import each_draw

# Slopes are taken between prices this far either side of the observed ones, in logs.
_STEP = 0.1


@in_float64
def cross(
    crowd: Crowd, items: np.ndarray, doubts: Callable[[np.ndarray], Doubts | None], draws: int, seed: int
) -> np.ndarray:
    """`[draw, item, price]` for the prices of `items`: as the fit has them, and then with the `doubts` of each."""
    crowds = [dataclasses.replace(crowd, focus=np.arange(len(crowd.focus)) == item) for item in items]
    program, weights = crowds[0].program(BasketDemand.quantities), crowd.market.weights
    doubted = [doubts(own.focus) for own in crowds]

    def column(at: int, rng: np.random.Generator) -> list[np.ndarray]:
        own = crowds[at % len(crowds)]
        parameters = own.draw(rng)
        low, high = (weights @ np.asarray(program(parameters, own.at_price(np.exp(step)))) for step in (-_STEP, _STEP))
        return [low, high, spilled(low, high, doubted[at % len(crowds)], rng)]

    found = np.reshape(each_draw(column, draws * len(items), seed, "Elasticities"), (draws, len(items), 3, -1))
    low, high = (found := np.moveaxis(found, (2, 1), (0, 3)))[0], found[1:]
    with np.errstate(all="ignore"):
        own = np.log(high / low)
        # Of another item, the level is known far better from all the draws than from one draw's few trips.
        others = 2 * (high - low) / (high[0] + low).mean(axis=0)
    return np.where(np.arange(len(crowd.focus))[:, None] == items, own, others) / (2 * _STEP)


@in_float64
def own(crowd: Crowd, draws: int, seed: int) -> np.ndarray:
    """`[draw, item]`, all from one simulation. It holds if no item's price sways the choices made before it.

    An item enters at its rate for as long as it has not entered, so with `x` its summed rate, the slope of its
    purchases in its utility is the mean of `x - x^2 / 2`.
    """
    program = crowd.program(_own_terms)
    found = each_draw(lambda _, rng: np.asarray(program(crowd.draw(rng), crowd.market)), draws, seed, "Elasticities")
    level, free, slope = np.moveaxis(np.array(found, float), 1, 0)
    # How often the item is in the basket already is noisy in one draw, and hardly uncertain.
    with np.errstate(all="ignore"):
        return -free / level * (slope.sum(axis=0) / free.sum(axis=0))


def _own_terms(demand: BasketDemand, parameters: Any, market: Any) -> Any:
    expected, trips = demand.walks(parameters, market)[1], parameters.trips
    felt = trips.sensitivity * expected
    return expected.__array_namespace__().stack(
        [trips.weight @ part for part in (expected, felt, felt * (1 - expected / 2))]
    )
