"""Starting values for factors. From a random start the bound prunes them before they have found their pattern."""

import numpy as np
from scipy import sparse

from structural.shopping.design import Inputs
from structural.shopping.panel import Panel

_OVERSAMPLING, _POWER_STEPS = 6, 4
_COLUMN_SPREAD, _USER_SPREAD = 0.8, 0.7


def item_starts(panel: Panel, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Intercepts, item factors and user factors, from how each user's shares within categories differ from all's."""
    users, category = len(panel.users), panel.category_of_item
    rate = (panel.sales.sum(axis=0) + 0.5) / (panel.by_category(panel.sales)[:, category] * panel.available + 1e-3).sum(
        0
    ).clip(1)
    shares = rate / panel.by_category(rate)[category]
    sizes = np.diff(panel.category_starts)
    intercept = np.log(shares) - (panel.by_category(np.log(shares)) / sizes)[category]
    keys = panel.purchase_user.astype(np.int64) * len(sizes) + panel.purchase_category
    lengths = np.bincount(keys, minlength=users * len(sizes))
    weights = 1 / (lengths[keys] + 2.0)
    bought = sparse.csr_array((weights, (panel.purchase_user, panel.purchase_item)), (users, len(category)))
    member = sparse.csr_array((np.ones(len(category)), (np.arange(len(category)), category)))
    scale = sparse.diags_array(1 / np.sqrt(shares + 0.2 / sizes[category]))
    expected = (bought @ member, member.T @ sparse.diags_array(shares) @ scale)
    left, right = leading_factors(bought @ scale, expected, count, rng)
    return {
        "intercept": intercept[:, None],
        "item_factors": _COLUMN_SPREAD * right,
        "user_factors": _USER_SPREAD * left,
    }


def price_starts(inputs: Inputs, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """From how much less each user paid than an item's other buyers, by category and beyond what they save in all."""
    panel, shape = inputs.panel, (len(inputs.panel.users), len(inputs.panel.categories))
    usual = (panel.sales * inputs.price_term).sum(axis=0) / np.maximum(panel.sales.sum(axis=0), 1)
    saving = usual[panel.purchase_item] - inputs.price_term[panel.purchase_period, panel.purchase_item]
    user, category = panel.purchase_user, panel.purchase_category
    lengths = np.bincount(user, minlength=shape[0])
    saving -= (np.bincount(user, saving, shape[0]) / np.maximum(lengths, 1))[user]
    norms = (
        np.sqrt(np.bincount(category, saving**2, shape[1]) + 1e-9)[category] * np.sqrt(lengths + lengths.mean())[user]
    )
    nothing = (np.zeros((shape[0], 0)), np.zeros((0, shape[1])))
    left, right = leading_factors(sparse.csr_array((saving / norms, (user, category)), shape), nothing, count, rng)
    return {
        "item_price_factors": _COLUMN_SPREAD * right[panel.category_of_item],
        "user_price_factors": _USER_SPREAD * left,
    }


def category_starts(
    counts: np.ndarray, trips: np.ndarray, count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Intercepts, activities, category factors and user factors, from `counts[user, category]` over `trips` of each."""
    rate = (counts.sum(axis=0) + 0.5) / (trips.sum() + 1)
    activity = (counts.sum(axis=1) + 3) / (trips * rate.sum() + 3)
    roots = np.sqrt(trips * activity + 1 / rate.mean())
    scaled = sparse.csr_array(counts / roots[:, None] / np.sqrt(rate))
    left, right = leading_factors(scaled, ((trips * activity / roots)[:, None], np.sqrt(rate)[None]), count, rng)
    return {
        "category_intercept": np.log(rate / (1 - rate))[:, None],
        "user_activity": 2 * np.log(activity)[:, None],
        "category_factors": _COLUMN_SPREAD * right,
        "user_category_factors": _USER_SPREAD * left,
    }


def leading_factors(
    matrix: sparse.sparray, expected: tuple[np.ndarray, np.ndarray], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The singular vectors of `matrix - expected[0] @ expected[1]`, which is never formed, at unit spread."""
    found = [0.3 * rng.standard_normal((size, count)) for size in matrix.shape]
    rank = min(count + _OVERSAMPLING, *matrix.shape)
    if not count:
        return found[0], found[1]
    right = rng.standard_normal((matrix.shape[1], rank))
    for _ in range(_POWER_STEPS):
        left = matrix @ right - expected[0] @ (expected[1] @ right)
        right = np.linalg.qr(matrix.T @ left - expected[1].T @ (expected[0].T @ left))[0]
    left = matrix @ right - expected[0] @ (expected[1] @ right)
    turn = np.linalg.eigh(left.T @ left)[1][:, ::-1][:, :count]
    for target, vectors in zip(found, (left @ turn, right @ turn), strict=True):
        target[:, : turn.shape[1]] = np.clip(vectors / (np.sqrt((vectors**2).mean(axis=0)) + 1e-9), -3, 3)
    return found[0], found[1]
