"""Standard deviations for the slopes of price, controls and pairs that allow for what independent guides leave out.

A guide's spread holds everything else fixed, and takes every trip as independent. But deals come with promotions, and
everyone who shops in one period shares whatever else moved an item's demand then. So each item's sales by period are
regressed on its price, controls and seasons, and the slopes get that regression's sandwich errors if those are wider.
"""

import numpy as np

from structural.shopping.baskets import economics
from structural.shopping.baskets.data import Baskets
from structural.shopping.baskets.pairs import Chance, Pairs
from structural.shopping.latent.guides import Guides

# In logs, how far below the exact softmax's the sensitivity of a fit that samples items has been found to lie.
_SAMPLING_ERROR = 0.03


def widened(guides: Guides, baskets: Baskets, pairs: Pairs, *, sampled: bool) -> tuple[Guides, float]:
    """The guides, and the typical ratio of a price slope's sandwich variance to its Poisson variance."""
    values, controls = guides.centre(), baskets.shelf.shape[2] - 2
    sensitivity = np.exp(values["log_sensitivity"][0] + values["item_sensitivity"][:, 0])
    priors = np.concatenate(
        [guides.scales["item_sensitivity"], np.resize(guides.scales.get("item_controls", 1), controls)]
    )
    information, excess = _slopes(guides, baskets, sensitivity, priors)
    own = np.sqrt(excess / (information + 1 / priors**2))
    # A slope that the data do not move cannot be less certain than its prior.
    own = np.minimum(own, np.maximum(priors, np.sqrt(excess * information) / (information + 1 / priors**2)))
    pooled = 1 / np.sqrt((information / excess).sum(axis=0) + 1)[None]
    spreads = {"item_sensitivity": own[:, :1], "item_controls": own[:, 1:]}
    overall = np.hypot(np.maximum(pooled[:, :1], guides.tables["log_sensitivity"].scale), _SAMPLING_ERROR * sampled)
    spreads |= {"log_sensitivity": overall, "controls": pooled[:, 1:]}
    spreads |= {"pairs": _pair_spreads(values["pairs"], pairs, baskets)} if pairs.count else {}
    return guides.with_spreads(spreads), float(np.average(excess[:, 0], weights=information[:, 0] + 1e-9))


def _pair_spreads(values: np.ndarray, pairs: Pairs, baskets: Baskets) -> np.ndarray:
    """From the trips that each pair shares. The guides take the orders as known, and the two items' levels as well.

    A shared trip tells as much as the square of the mean of `1 / count` when the later item enters.
    """
    first, place = np.nonzero(pairs.partners > np.arange(len(pairs.partners))[:, None])
    second, pair, columns = pairs.partners[first, place], pairs.pair[first, place], baskets.by_trip.tocsc()
    count = np.arange(1, max(baskets.size.max(), 2))
    chances = count * np.exp(values[pair] / count)
    told = (np.cumsum(chances / count, axis=1) / np.cumsum(chances, axis=1)) ** 2
    trip, shared = (columns[:, first] * columns[:, second]).nonzero()
    information = np.bincount(shared, told[shared, baskets.size[trip] - 2], len(pair))
    spreads = np.zeros_like(values)
    # One trip's worth stands in for a pair that shares none.
    spreads[pair, 0] = 1 / np.sqrt(Chance(baskets).informative(first, second) * information + 1)
    return spreads


def _slopes(guides: Guides, baskets: Baskets, sensitivity: np.ndarray, priors: np.ndarray) -> tuple[np.ndarray, ...]:
    """By `[item, slope]`: the Poisson information once the other terms are fitted, and the sandwich's ratio to it."""
    values, panel, shelf = guides.centre(), baskets.panel, baskets.shelf.astype(float)
    season = economics.season(values, slice(None))
    rates = np.exp(economics.appeal(season, sensitivity, economics.control_slopes(values), shelf))
    expected = panel.period_trips[:, None] * rates
    expected = (expected * baskets.sales / np.maximum(expected.sum(axis=0), 1e-300)).T
    misses = panel.sales.T - expected
    # An item is bought once at most, so one that is in many baskets says less about its rate.
    weights = expected * (1 - baskets.sales / (panel.period_trips @ panel.available + 1))[:, None]
    seasons = np.broadcast_to(values["period_factors"][:, None], (*shelf.shape[:2], values["period_factors"].shape[1]))
    columns = [-sensitivity[:, None] * shelf[..., 1:2], shelf[..., 2:], seasons, np.ones_like(shelf[..., :1])]
    terms = np.concatenate(columns, axis=2).swapaxes(0, 1)
    precision = np.concatenate([1 / priors**2, 1 / guides.scales.get("item_seasons", np.zeros(0)) ** 2, [1e-6]])
    products = (terms * weights[..., None]).mT @ terms
    inverse = np.linalg.inv(products + np.diag(precision))
    influence = terms @ inverse
    fitted = (influence @ (terms.mT @ misses[..., None]))[..., 0] * weights
    leverage = np.minimum((influence * terms).sum(axis=2) * weights, 0.9)
    own = influence[..., : len(priors)] ** 2
    sandwich, poisson = (
        (own * part[..., None]).sum(axis=1) for part in ((misses - fitted) ** 2 / (1 - leverage), weights)
    )
    information = 1 / np.diagonal(inverse, axis1=1, axis2=2)[:, : len(priors)] - 1 / priors**2
    return np.maximum(information, 0), np.maximum(sandwich / np.maximum(poisson, 1e-300), 1)
