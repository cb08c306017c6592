"""Joint draws of the price responses, in place of SVI's independent guides.

An independent guide gives each unknown the variance it would have if all the others were known. Three things are far
from known: users' tastes, whether a deal sold more through its price or through its advertising, and whether a
category's good week came from its prices or from the week itself.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from structural.inference.asymptotics import matched_normals
from structural.numerics.compilation import compiled
from structural.shopping.category_stage import Visits
from structural.shopping.panel import tally
from structural.shopping.posterior import Pooled

_GRID = 200
# The relative error of a normal guide in the variance of a user's inclusive value, as simulations show it.
_GUIDE_ERROR = 0.1


def coefficient_noise(
    information: np.ndarray,
    nesting_noise: np.ndarray,
    scales: np.ndarray,
    common_precision: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """`[draw, category, coefficient]` around the estimates, given how far each draw of `lambda` is from its own.

    A category's coefficient is a common one plus a deviation whose prior has these `scales`. `information` is by
    category, with `lambda` first.
    """
    (count, categories), size = nesting_noise.shape, len(scales)
    own, pooling = information[:, 1:, 1:], np.diag(scales**-2.0)
    covariance = np.linalg.inv(own + pooling)
    passed = covariance @ pooling
    common = np.linalg.inv(np.diag(common_precision) + (own @ passed).sum(axis=0))
    pushed = -nesting_noise[..., None] * information[:, 1:, 0]
    centre = np.einsum("dci,cij->dj", pushed, passed) @ common
    centre += matched_normals(count, size, rng) @ np.linalg.cholesky((common + common.T) / 2).T
    noise = np.stack([matched_normals(count, size, rng) for _ in range(categories)], axis=1)
    found = np.einsum("cij,dcj->dci", covariance, pushed) + np.einsum("cij,dj->dci", passed, centre)
    return found + np.einsum("cij,dcj->dci", np.linalg.cholesky(covariance), noise)


def nesting_precisions(
    peak: np.ndarray, information: np.ndarray, missing: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Of each estimate of `lambda`, when the category's other coefficients, with priors of these `scales`, may adjust.

    The estimate rests on the guides' account of the `missing` information, and their error in it is counted too.
    """
    cross = information[:, 1:, :1]
    shared = cross.mT @ np.linalg.solve(information[:, 1:, 1:] + np.diag(scales**-2.0), cross)
    own = np.maximum(information[:, 0, 0] - shared[:, 0, 0], 1e-9)
    return own / (1 + (_GUIDE_ERROR * peak * missing) ** 2 / own)


def nesting_draws(
    peak: np.ndarray, precisions: np.ndarray, prior: Any, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`[draw, category]` from the prior times a normal likelihood, placed so that their product peaks at `peak`."""
    reach = np.minimum(6 / np.sqrt(precisions), 5.0)
    lowest = np.maximum(peak - reach, float(prior.support.lower_bound))
    highest = np.minimum(peak + reach, float(getattr(prior.support, "upper_bound", np.inf)))
    edges = np.linspace(lowest, highest, _GRID + 1, axis=1)
    grid, draws = (edges[:, 1:] + edges[:, :-1]) / 2, []
    for points, ends, density, middle, precision in zip(
        grid, edges, _density(prior, grid), peak, precisions, strict=True
    ):
        tilt = np.interp(middle, points, np.gradient(density, points))
        draws.append(_grid_draws(density - tilt * points - precision * (points - middle) ** 2 / 2, ends, count, rng))
    return np.column_stack(draws)


def spread_draws(guides: Pooled, prior: Any, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Of the prior scale of users' entries, and how far each draw raises the variance of the entries themselves.

    The likelihood is that of a variance, from alike users whose estimates are as reliable as the guides say. It is
    placed so that the posterior of the scale's log peaks at the fitted value.
    """
    signal = (guides.loc.astype(float) / guides.prior_scale) ** 2 + 1e-12
    reliability = np.clip(np.average(1 - (guides.scale / guides.prior_scale) ** 2, weights=signal), 1e-3, 0.999)
    users = signal.sum() / reliability
    reach = min(5 / np.sqrt(users) / reliability, 3.0)
    edges = np.linspace(-1.5 * reach, reach, _GRID + 1)
    logs = (edges[1:] + edges[:-1]) / 2
    density = _density(prior, guides.prior_scale * np.exp(logs)) + logs
    observed = 1 - np.interp(0, logs, np.gradient(density, logs)) / (users * reliability)
    variance = 1 + reliability * np.expm1(2 * logs)
    drawn = _grid_draws(density - users / 2 * (np.log(variance) + observed / variance), edges, count, rng)
    return guides.prior_scale * np.exp(drawn), guides.prior_scale**2 * np.expm1(2 * drawn) * (1 - reliability**2)


def prior_precision(prior: Any, draws: np.ndarray) -> float:
    """Minus the curvature of the prior's log-density over the range of these draws."""
    points = np.linspace(draws.min(), draws.max(), 3, dtype=float)
    return max(0.0, float(np.nan_to_num(-np.diff(_density(prior, points), 2)[0] / (points[1] - points[0]) ** 2)))


def period_slopes(
    blocks: Sequence[Visits], period: np.ndarray, offered: np.ndarray, nesting: np.ndarray, scale: float
) -> np.ndarray:
    """How far each `[period, category]` effect must fall as `lambda` rises, if purchases are to stay as they were.

    `scale` is that of the period effects.
    """
    weights, pulls = np.zeros((2, *period.shape))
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
        weights += sums(visits.period, weight, len(period))
        pulls += sums(visits.period, weight * visits.lift, len(period))
    weights, pulls = (part * len(blocks) / len(blocks[::step]) for part in (weights, pulls))
    ease = 1 / (weights + scale**-2)
    level = (pulls * (1 - weights * ease)).sum(axis=0) / np.maximum((weights * (1 - weights * ease)).sum(axis=0), 1e-9)
    return level + (pulls - level * weights) * ease


def _grid_draws(log_density: np.ndarray, edges: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    mass = np.append(0, np.cumsum(softmax(log_density)))
    return np.interp((rng.permutation(count) + 0.5) / count, mass / mass[-1], edges)


def _density(prior: Any, points: np.ndarray) -> np.ndarray:
    return np.asarray(compiled(_log_density, None, prior, points)(prior, points), float)


def _log_density(_: None, prior: Any, points: Any) -> Any:
    return prior.log_prob(points)
