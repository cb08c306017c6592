"""Predictions of baskets, and their comparison with other models'."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

from structural.errors import DataError, warn
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.results.table import Table
from structural.shopping.baskets import economics, scores
from structural.shopping.baskets.crowds import Crowd
from structural.shopping.baskets.data import uncategorised
from structural.shopping.baskets.demand import BasketDemand, BasketParameters
from structural.shopping.baskets.tastes import Shoppers, next_utility
from structural.shopping.data import ShoppingData
from structural.shopping.keys import positions
from structural.shopping.latent.guides import each_draw
from structural.shopping.latent.labels import located, table_of_draws
from structural.shopping.poisson import PoissonFactorization, PoissonFit


def next_items(shoppers: Shoppers, basket: Any, user: Any, period: Any, count: int, draws: int, seed: int) -> Table:
    baskets, panel = shoppers.baskets, shoppers.baskets.panel
    held = located(basket, panel.items, "item", "basket", allow_none=True)
    when = (
        baskets.period.max(keepdims=True) if period is None else located([period], panel.periods, "period", "period=")
    )
    who = np.zeros(1, int) if user is None else located([user], panel.users, "user", "user=")
    if user is None:
        inputs = dataclasses.replace(baskets.inputs, user_rows=np.array([-1]))
        shoppers = dataclasses.replace(shoppers, baskets=dataclasses.replace(baskets, inputs=inputs))
    offered = panel.available[when[0]] & ~np.isin(np.arange(len(panel.items)), held)
    if not offered.any():
        raise DataError("No other item is on offer in that period.")

    def chances(_: int, rng: np.random.Generator) -> np.ndarray:
        values, taste = shoppers.drawn(who, rng)
        links, appeal = shoppers.tastes.links(values), shoppers.appeal(values, taste, np.zeros(1, int), when)[0]
        inside = (links.between(held, np.arange(len(offered))).sum(axis=0), np.float32([len(held)]))
        return softmax(next_utility(np.where(offered, appeal, economics.OUT), links, *inside, shoppers.tastes.horizon))

    found = np.array(each_draw(chances, draws, seed, "Completing"))
    best = np.argsort(-found.mean(axis=0), kind="stable")[: min(count, offered.sum())]
    return table_of_draws("probability", found[:, best, None], panel.items[best])


@in_float64
def purchase_chances(crowd: Crowd, draws: int, seed: int) -> np.ndarray:
    """By `[trip, item]`, in the order of the table of trips."""
    panel, program = crowd.shoppers.baskets.panel, crowd.program(_chances)
    what = f"Predictions for {len(panel.trip_occasion):,} trips x {len(panel.items):,} items"
    require_memory(2.5 * len(panel.trip_occasion) * len(panel.items), what, "Pass fewer trips.")
    count = len(panel.occasion_user)

    def chunk(at: int, rng: np.random.Generator) -> np.ndarray:
        occasions, total = np.minimum(np.arange(crowd.size) + at * crowd.size, count - 1), 0.0
        for draw in range(draws):
            quantiles = (draw + rng.random(crowd.size)) / draws
            parameters = crowd.draw_for(occasions, np.ones(crowd.size), quantiles, rng, sort=False)
            total += np.asarray(program(parameters, crowd.market))
        return np.minimum(total / draws, 1)

    return np.concatenate(each_draw(chunk, -(-count // crowd.size), seed, "Predicting"), dtype=float)[
        panel.trip_occasion
    ]


def _chances(demand: BasketDemand, parameters: BasketParameters, market: Any) -> Any:
    return parameters.trips.weight[:, None] * demand.walks(parameters, market)[1]


def scorable(shoppers: Shoppers) -> Shoppers:
    if not shoppers.baskets.item.size:
        raise DataError("These trips hold no purchase to score.")
    if (shoppers.baskets.inputs.user_rows < 0).all():
        warn("No user of these trips was in the fit, so each is scored as a new user. Check the users' labels.")
    return shoppers


def comparison(fit: Any, held_out: ShoppingData, others: Mapping[str, Any] | None) -> pd.DataFrame:
    held_out = uncategorised(held_out, "compare()")
    if others is None:
        plain = dataclasses.replace(fit.model, interactions=False, look_ahead=False)
        others = {"no interactions": plain, "Poisson factorization": PoissonFactorization()}
    if not isinstance(others, Mapping):
        raise DataError("others= maps names to models, as in {'poisson': PoissonFactorization()}.")
    baskets, fitted = fit.shoppers(held_out).baskets, fit.shoppers().baskets
    found = {"Shopper": fit.purchase_scores(held_out)}
    for name, other in others.items():
        if isinstance(other, PoissonFactorization | type(fit.model)):
            other = other.fit(fit.data, seed=fit.settings.seed, progress=fit.settings.progress)
        if not isinstance(other, PoissonFit | type(fit)) or (_items(other, fit) < 0).any():
            raise DataError(f"{name!r} must be a Shopper, a PoissonFactorization, or their fit to the same items.")
        if isinstance(other, PoissonFit):
            users = np.vstack([other.user_factors, other.user_factors.mean()])
            users = users[positions(baskets.panel.users, other.catalogue.users)]
            rates = scores.by_rates(baskets, users, other.item_factors.to_numpy()[_items(other, fit)])
            found[name] = scores.purchase_scores(baskets, rates)
        else:
            found[name] = other.purchase_scores(held_out)
    popularity = (fitted.sales + 0.5) / (fitted.panel.period_trips @ fitted.panel.available + 1)
    everyone = np.ones((len(baskets.panel.users), 1))
    found["popularity"] = scores.purchase_scores(baskets, scores.by_rates(baskets, everyone, popularity[:, None]))
    user = np.repeat(baskets.user, baskets.size)
    rows = {name: [*own.mean(axis=0), *_lead(found["Shopper"][:, 0] - own[:, 0], user)] for name, own in found.items()}
    columns = ["item", f"top_{scores.TOP}", "lead", "lead_lower", "lead_upper"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("model")


def _items(other: Any, fit: Any) -> np.ndarray:
    return positions(fit.items, other.data.panel.items)


def _lead(differences: np.ndarray, user: np.ndarray) -> tuple[float, float, float]:
    """The mean, and its 95% interval clustered by user."""
    mean = differences.mean()
    margin = ndtri(0.975) * np.linalg.norm(np.bincount(user, differences - mean)) / len(user)
    return mean, mean - margin, mean + margin
