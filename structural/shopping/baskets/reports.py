"""The rows of a basket fit's summary, its findings, and its predictive check."""

from typing import Any

import numpy as np

from structural.errors import listing
from structural.inference.estimates import Estimates, Variable
from structural.inference.settings import Settings
from structural.numerics.precision import in_float64
from structural.results.checks import PredictiveCheck
from structural.results.result import Finding
from structural.shopping.baskets.crowds import Crowd
from structural.shopping.baskets.data import Baskets
from structural.shopping.baskets.demand import BasketDemand
from structural.shopping.baskets.tastes import Tastes
from structural.shopping.design import Design
from structural.shopping.latent.guides import Guides, each_draw

_MIN_TRIPS, _SHOCKS = 3, 1.5
_STATISTICS = ("items per basket", "baskets of one item", "baskets over twice the mean size", "mean log price paid")


def estimates(guides: Guides, design: Design, settings: Settings) -> Estimates:
    """Means over these items and users. The data fix those, but not how a sum divides among its tables."""
    rng, count = np.random.default_rng([settings.seed, 3]), settings.chains * settings.kept

    def mean(name: str) -> np.ndarray:
        return (
            guides.draws(name, count, rng)[:, 0] if guides.axes[name] == "all" else guides.mean_draws(name, count, rng)
        )

    logs = mean("log_sensitivity") + mean("item_sensitivity") + mean("user_sensitivity")
    logs += (mean("user_price_factors") * mean("item_price_factors")).sum(axis=1, keepdims=True)
    controls = (mean("controls") + mean("item_controls")) / design.controls.spread
    draws = np.hstack([np.exp(logs), controls, np.exp(mean("log_checkout_shape"))], dtype=float)
    variables = [Variable(name) for name in ("sensitivity", *design.controls.names, "checkout_shape")]
    return Estimates.from_draws(variables, draws.reshape(settings.chains, settings.kept, -1))


def tells_pairs_from_tastes(baskets: Baskets) -> bool:
    """Whether most purchases are by users who were seen on several trips."""
    filled = np.bincount(baskets.user, baskets.size > 0)
    return bool(baskets.size[filled[baskets.user] >= _MIN_TRIPS].sum() >= baskets.size.sum() / 2)


def prices_move(baskets: Baskets) -> bool:
    prices = baskets.panel.prices[baskets.panel.period_trips > 0][:, baskets.sales > 0]
    return bool((np.nanmax(prices, axis=0) > 1.0001 * np.nanmin(prices, axis=0)).any())


def findings(model: Any, baskets: Baskets, tastes: Tastes, excess: float, samples: int) -> list[Finding]:
    found, items = [], baskets.panel.items
    if model.interactions and not tells_pairs_from_tastes(baskets):
        message = (
            f"Most purchases are by users with under {_MIN_TRIPS} baskets, so complements cannot be told from items "
            "that the same people like. The fit completes baskets, but gives no effects of one item on another."
        )
        found.append(Finding(message, problem=True))
    if model.interactions:
        found.append(
            Finding(f"{tastes.pairs.count:,} pairs of items passed the screen for an interaction of their own.")
        )
    if tastes.never_empty:
        found.append(Finding("No trip is empty, so trips without a purchase are taken to have gone unrecorded."))
    if (unsold := baskets.sales == 0).any():
        message = (
            f"{unsold.sum():,} items ({listing(items[unsold])}) were never bought, so they have only their priors."
        )
        found.append(Finding(message))
    if excess > _SHOCKS:
        message = (
            f"Items' sales vary between periods {excess:.1f} times as much as chance and the model explain. The "
            "intervals of price effects are widened for that, but not for prices set in response to demand."
        )
        found.append(Finding(message))
    if samples < len(items):
        found.append(Finding(f"Each step evaluated a sample of {samples:,} of the {len(items):,} items."))
    return found


@in_float64
def predictive_check(crowd: Crowd, draws: int, seed: int) -> PredictiveCheck:
    baskets, program = crowd.shoppers.baskets, crowd.program(BasketDemand.walks)
    paid, long = baskets.inputs.price_term, 2 * baskets.size.mean()

    def statistics(size: np.ndarray, spent: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weights = weights * ((size > 0) | (not crowd.shoppers.tastes.never_empty))
        means = np.stack([size, size == 1, size > long, spent]) @ weights / weights.sum()
        return means / [1, 1, 1, max(means[0], 1e-12)]

    def simulated(_: int, rng: np.random.Generator) -> np.ndarray:
        parameters = crowd.draw(rng)
        bought, trips = np.asarray(program(parameters, crowd.market)[0]), parameters.trips
        return statistics(bought.sum(axis=1), (bought * paid[trips.period]).sum(axis=1), trips.weight)

    trip = np.repeat(np.arange(len(baskets.size)), baskets.size)
    spent = np.bincount(trip, paid[baskets.period[trip], baskets.item], len(baskets.size))
    observed = statistics(baskets.size, spent, np.ones(len(spent)))
    return PredictiveCheck(
        "posterior", _STATISTICS, observed, np.array(each_draw(simulated, draws, seed, "Simulating"))
    )
