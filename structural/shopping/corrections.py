"""Widen SVI's independent guides where the posterior's correlations matter for price responses.

An independent guide gives each unknown the variance it would have if all the others were known. Two things are far from
known: whether a deal sold more through its price or through its advertising, and whether a category's good week came
from its prices or from the week itself.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from structural.inference.asymptotics import matched_normals
from structural.numerics.compilation import compiled
from structural.shopping.category_stage import Visits
from structural.shopping.design import Inputs
from structural.shopping.panel import tally

_GRID = 200


def regressor_products(inputs: Inputs) -> np.ndarray:
    """By category, cross-products of minus the price term and the controls, net of item and choice-set means."""
    panel, found = inputs.panel, []
    for category in range(len(panel.categories)):
        items = panel.items_of(category)
        sales = panel.sales[:, items]
        shares = (sales.sum(axis=0) + 0.5) * panel.available[:, items]
        shares = shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-9)
        weights = shares * sales.sum(axis=1, keepdims=True)
        values = np.concatenate([-inputs.price_term[None, :, items], inputs.controls[..., items]]).astype(float)
        for _ in range(2):
            values -= (shares * values).sum(axis=2, keepdims=True)
            values -= (weights * values).sum(axis=1, keepdims=True) / np.maximum(weights.sum(axis=0), 1e-9)
        values = (values * np.sqrt(weights)).reshape(len(values), -1)
        found.append(np.einsum("ik,jk->ij", values, values))
    return np.array(found)


def correlated_noise(
    scale: np.ndarray, prior_scale: np.ndarray, products: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`[draw, row, coefficient]`, whose precision has the guide's diagonal and the regressors' correlations."""
    norms = np.sqrt(np.diagonal(products, axis1=1, axis2=2)) + 1e-12
    informed = np.sqrt(np.clip(1 - (scale / prior_scale) ** 2, 0, 1 - 1e-6)) / norms
    precision = np.where(np.eye(scale.shape[1]), 1, products * informed[:, :, None] * informed[:, None])
    roots = np.linalg.cholesky(np.linalg.inv(precision))
    noise = np.stack([matched_normals(count, scale.shape[1], rng) for _ in roots], axis=1)
    return np.einsum("rij,drj->dri", roots, noise) * scale


def nesting_information(
    blocks: Sequence[Visits], period: np.ndarray, offered: np.ndarray, nesting: np.ndarray, scales: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """What the data say of each `lambda` once the intercept and the user and period effects may adjust to it.

    `scales` are those of the user and the period effects. Also returns how far each period's effect adjusts.
    """
    weights, pulls = np.zeros((2, *period.shape))
    squares = np.zeros(period.shape[1])
    columns = np.arange(period.shape[1])

    def sums(rows: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
        cells = (np.repeat(rows, len(columns)), np.tile(columns, len(rows)))
        return tally(*cells, (count, len(columns)), values.ravel())

    # A large panel's blocks are alike, so some of them stand for all.
    step = -(-len(blocks) // 16)
    for visits in blocks[::step]:
        repeats, slots = visits.weight[visits.slot], len(visits.bought)
        trips = visits.trips[:, None] * repeats * offered[visits.period]
        # Each user's purchases, spread over their trips, are all that the weights need of the users' tables.
        relative = np.exp(period[visits.period] + nesting * visits.lift)
        rate = visits.bought / np.maximum(sums(visits.slot, trips * relative, slots), 1e-9)
        chance = np.minimum(rate[visits.slot] * relative, 0.95)
        weight = trips * chance * (1 - chance)
        mass, pull = (sums(visits.slot, part, slots) for part in (weight, weight * visits.lift))
        own = pull / (mass + scales[0] ** -2)
        rest = visits.lift - own[visits.slot]
        weights += sums(visits.period, weight, len(period))
        pulls += sums(visits.period, weight * rest, len(period))
        squares += (weight * rest**2).sum(axis=0) + (own**2).sum(axis=0) / scales[0] ** 2
    weights, pulls, squares = (part * len(blocks) / len(blocks[::step]) for part in (weights, pulls, squares))
    ease = 1 / (weights + scales[1] ** -2)
    level = (pulls * (1 - weights * ease)).sum(axis=0) / np.maximum((weights * (1 - weights * ease)).sum(axis=0), 1e-9)
    slopes = level + (pulls - level * weights) * ease
    information = np.maximum(squares - (slopes * pulls).sum(axis=0), 1e-9)
    return information, slopes


def nesting_draws(
    centre: np.ndarray, information: np.ndarray, prior: Any, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`[draw, category]` from the prior times a normal likelihood, placed so that the mean is `centre`."""
    reach = np.minimum(6 / np.sqrt(information), 5.0)
    lowest = np.maximum(centre - reach, float(prior.support.lower_bound))
    highest = np.minimum(centre + reach, float(getattr(prior.support, "upper_bound", np.inf)))
    edges = np.linspace(lowest, highest, _GRID + 1, axis=1)
    grid = (edges[:, 1:] + edges[:, :-1]) / 2
    draws = []
    densities = np.asarray(compiled(_log_density, None, prior, grid)(prior, grid))
    for points, ends, density, middle, precision in zip(grid, edges, densities, centre, information, strict=True):
        density = density - precision * (points - middle) ** 2 / 2
        for _ in range(20):
            weights = softmax(density)
            mean = weights @ points
            density = density + (middle - mean) / (weights @ (points - mean) ** 2 + 1e-12) * points
        mass = np.append(0, np.cumsum(weights))
        draws.append(np.interp((rng.permutation(count) + 0.5) / count, mass / mass[-1], ends))
    return np.column_stack(draws)


def _log_density(_: None, prior: Any, points: Any) -> Any:
    return prior.log_prob(points)
