"""The bound and the simulated demand against enumeration of every order of every basket, as the paper defines them."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import rel_entr

from structural import shopping
from structural.demand import Market
from structural.shopping.baskets import economics, relations
from structural.shopping.baskets.data import Baskets, bind, steps_of, uncategorised
from structural.shopping.baskets.demand import BasketDemand, BasketParameters, Trips
from structural.shopping.baskets.objective import BasketBound, Block, Running, Store
from structural.shopping.baskets.pairs import Pairs
from structural.shopping.latent.objective import Common

ITEMS = 4
BASKETS = [chosen for size in range(ITEMS + 1) for chosen in itertools.combinations(range(ITEMS), size)]
APPEAL = np.float32([-0.4, -1.5, -0.8, -2.0])
UP, DOWN = np.float32([[0.6], [0.0], [0.2], [0.9]]), np.float32([[0.3], [0.8], [-0.5], [0.0]])
PAIRS = Pairs.of(np.array([0, 0]), np.array([1, 2]), ITEMS)
INTERACTION = UP @ UP.T - DOWN @ DOWN.T
INTERACTION[[0, 1, 0, 2], [1, 0, 2, 0]] += [1.5, 1.5, -2.0, -2.0]
EMPTY = ("user_factors", "item_factors", "user_price_factors", "item_price_factors", "period_factors", "item_seasons")
ZERO = ("user_level", "log_sensitivity", "item_sensitivity", "user_sensitivity", "period_level", "log_checkout_shape")
VALUES = {
    **{name: np.zeros((ITEMS if "item" in name else 1, 0), "f") for name in (*EMPTY, "controls", "item_controls")},
    **{name: np.zeros((ITEMS if "item" in name else 1, 1), "f") for name in ZERO},
    **{"intercept": APPEAL[:, None], "complement_factors": UP, "substitute_factors": DOWN},
    "pairs": np.float32([[1.5], [-2.0]]),
}


def probability(basket, appeal=APPEAL, horizon=()):
    """Summed over orders, of logit choices among the items left and a checkout of utility zero."""

    def plain(item, held):
        return appeal[item] + (INTERACTION[item, list(held)].mean() if held else 0)

    def weight(item, held):
        later = [other for other in horizon if other != item and other not in held]
        with_item, without = (1 + sum(np.exp(plain(other, own)) for other in later) for own in ((*held, item), held))
        return np.exp(plain(item, held)) * with_item / without

    def total(held):
        return 1 + sum(weight(item, held) for item in range(ITEMS) if item not in held)

    return sum(
        np.prod([weight(item, order[:at]) / total(order[:at]) for at, item in enumerate(order)]) / total(order)
        for order in itertools.permutations(basket)
    )


def purchases(appeal, horizon=()):
    return sum(probability(basket, appeal, horizon) * np.isin(range(ITEMS), basket) for basket in BASKETS)


def bound(baskets, orders, horizon=(), samples=ITEMS, values=VALUES, haste=None):
    """The bound on these baskets as a function of the sampler's uniform number and of the running state."""
    data = shopping.ShoppingData(
        pd.DataFrame({"trip": range(len(baskets)), "user": 0, "period": 0}),
        pd.DataFrame([(trip, item) for trip, own in enumerate(baskets) for item in own], columns=["trip", "item"]),
        pd.DataFrame({"item": range(ITEMS), "period": 0, "price": 1.0}),
    )
    coded = Baskets.of(bind(uncategorised(data, ""), ()), data)
    steps = steps_of(coded, np.zeros(1, int), PAIRS.partners, orders, np.random.default_rng(0), haste)
    store = Store(coded.shelf, np.array(horizon, np.int32), np.float32(all(baskets)), PAIRS.partners, PAIRS.pair)
    block = Block(steps, None if samples == ITEMS else np.float32([0.7, 0.3, 0.6, 0.4]))

    @jax.jit
    def evaluate(values, block, store, uniform, running):
        noise = type("Fixed", (), {"uniform": staticmethod(lambda shape: uniform)})
        return BasketBound((), (), samples).likelihood(values, running, block, Common({}, 1.0, store), noise)

    first = Running(np.ones((len(baskets), orders + 1), "f"), np.ones(1, "f"), None)
    return lambda uniform=0.5, running=first: evaluate(values, block, store, np.float32(uniform), running)


def test_the_enumerated_baskets_have_probability_one():
    assert sum(probability(basket, horizon=(0, 1)) for basket in BASKETS) == pytest.approx(1)


@pytest.mark.parametrize(("horizon", "haste"), [((), (np.exp(APPEAL)[None], np.full(16, 3.0))), ((0, 1, 3), None)])
def test_with_many_orders_the_bound_is_the_exact_likelihood(horizon, haste):
    exact = sum(np.log(probability(basket, horizon=horizon)) for basket in BASKETS)
    assert bound(BASKETS, 4096, horizon, haste=haste)()[0] == pytest.approx(exact, abs=0.005 * len(BASKETS))


def test_with_few_orders_it_lies_below_and_sampling_items_loses_nothing():
    baskets = BASKETS[1:] * 40
    exact = sum(np.log(probability(basket) / (1 - probability(()))) for basket in BASKETS[1:]) * 40
    every_item, settled = bound(baskets, 2)()
    assert exact - 0.1 * len(baskets) < every_item < exact
    # The chances of inclusion are tenths, so these ten points are every systematic sample.
    sampled, points = bound(baskets, 2, samples=2), np.arange(0.05, 1, 0.1)
    assert np.mean([sampled(point, settled)[0] for point in points]) == pytest.approx(float(every_item), rel=1e-5)
    assert np.mean([sampled(point)[0] for point in points]) < every_item


def test_trips_of_one_length_without_interactions_buy_items_independently():
    values = VALUES | {name: 0 * VALUES[name] for name in ("complement_factors", "substitute_factors", "pairs")}
    chance = 1 - np.exp(-np.exp(APPEAL))
    exact = sum(np.log(np.where(np.isin(range(ITEMS), basket), chance, 1 - chance)).sum() for basket in BASKETS)
    found = bound(BASKETS, 64, values=values | {"log_checkout_shape": np.float32([[7.0]])})()[0]
    assert found == pytest.approx(exact, abs=0.005 * len(BASKETS))


@pytest.mark.parametrize("horizon", [(), (0, 1, 3)])
def test_simulated_demand_and_its_price_effects_match_enumeration(horizon):
    rng, count = np.random.default_rng(0), 2**16
    level, thresholds = np.tile(APPEAL, (count, 1)), rng.standard_exponential((count, ITEMS), "f")
    random = (rng.standard_exponential(count, "f"), thresholds, rng.random(count, "f"))
    trips = Trips(np.zeros(count, int), np.full(count, 1 / count, "f"), level, 0 * level + 2, *random)
    links, simulate = economics.Links.of(VALUES, PAIRS.partners, PAIRS.pair), jax.jit(BasketDemand(()).quantities)
    for prices in ([0.7, 1, 1, 1], [1.4, 1, 0.7, 1]):
        usual = (np.zeros((ITEMS, 0), "f"), np.ones(ITEMS), np.zeros((0, ITEMS)))
        parameters = BasketParameters(trips, links, *usual, np.array(horizon, int), np.array(prices) != 1)
        before, after = (simulate(parameters, Market(range(ITEMS), own))[0] for own in (np.ones(ITEMS), prices))
        exact = purchases(APPEAL, horizon)
        np.testing.assert_allclose(before, exact, rtol=0.02)
        np.testing.assert_allclose(after - before, purchases(APPEAL - 2 * np.log(prices), horizon) - exact, atol=0.003)


def test_exchangeability_is_the_symmetrised_divergence():
    links, popularity, items = economics.Links.of(VALUES, PAIRS.partners, PAIRS.pair), np.exp(APPEAL), np.arange(ITEMS)
    found = relations.exchangeability(links, items, items[:2], popularity)
    for row, column in ((1, 0), (2, 0), (3, 1)):
        others = np.setdiff1d(items, [row, column])
        first, second = (own / own.sum() for own in (popularity * np.exp(INTERACTION[[row, column]]))[:, others])
        assert found[row, column] == pytest.approx((rel_entr(first, second) + rel_entr(second, first)).sum() / 2, 1e-3)
