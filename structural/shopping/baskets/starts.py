"""Starting values for a model of baskets. From a random start the bound prunes factors before they find a pattern."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from structural.shopping.baskets.data import Baskets
from structural.shopping.baskets.pairs import same_trip_chances
from structural.shopping.starts import leading_factors, price_starts

_DENSE = 256


def first_values(baskets: Baskets, widths: dict[str, int], rng: np.random.Generator) -> dict[str, np.ndarray]:
    panel, sales = baskets.panel, baskets.sales + 0.5
    offered = panel.period_trips @ panel.available + 1
    bought, shares = baskets.by_user.sum(axis=1), sales / sales.sum()
    rows, columns = 1 / np.sqrt(bought + bought.mean()), 1 / np.sqrt(shares + 0.2 / len(shares))
    scaled = sparse.diags_array(rows) @ baskets.by_user @ sparse.diags_array(columns)
    expected = ((rows * bought)[:, None], (shares * columns)[None])
    users, items = leading_factors(scaled, expected, widths["item_factors"], rng)
    up, down = _linked(baskets, widths["complement_factors"], rng)
    return {
        "intercept": np.log(sales / np.maximum(offered - sales / 2, 1))[:, None],
        "user_factors": 0.7 * users,
        "item_factors": 0.8 * items,
        "complement_factors": up,
        "substitute_factors": down,
        "period_factors": 0.5 * rng.standard_normal((len(panel.periods), widths["period_factors"])),
        "log_habit_shape": np.ones((1, widths["log_habit_shape"])),
    } | price_starts(baskets.inputs, widths["item_price_factors"], rng)


def _linked(baskets: Baskets, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvectors of how much more often a user buys two items on one trip than by chance."""
    trips, users, items = baskets.by_trip.astype(float), baskets.by_user.astype(float), len(baskets.sales)
    if not count:
        return np.zeros((items, 0)), np.zeros((items, 0))
    chances, scale = same_trip_chances(baskets), 1 / np.sqrt(baskets.sales + baskets.sales.mean())[:, None]
    diagonal = baskets.sales - (users**2).T @ chances

    def excess(vectors: np.ndarray) -> np.ndarray:
        vectors = scale * vectors.reshape(items, -1)
        together, apart = trips @ vectors, chances[:, None] * (users @ vectors)
        # The jitter gives the solver a spectrum even where no two items were ever bought together.
        return scale * (trips.T @ together - users.T @ apart + (jitter - diagonal)[:, None] * vectors)

    jitter = 1e-3 * rng.standard_normal(items)
    if items <= max(_DENSE, 4 * count):
        vectors = np.hstack([excess(part) for part in np.array_split(np.eye(items), -(-items // 16), axis=1)])
        vectors = np.linalg.eigh(vectors)[1]
    else:
        operator = LinearOperator((items, items), excess, dtype=float)
        vectors = eigsh(operator, 2 * count, which="BE", v0=rng.standard_normal(items), tol=1e-2)[1]
    vectors = np.clip(vectors * np.sqrt(items), -2, 2)
    return vectors[:, ::-1][:, :count], vectors[:, :count]
