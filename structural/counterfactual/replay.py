"""What a list of users did when the item really was on deal: a score for a coupon that uses no model of their tastes.

A Poisson regression compares each user's purchases with their own at other prices, holding the item's promotions and
its rivals' prices fixed: a deal is advertised, and a coupon's price cut is not. The elasticity that it finds is applied
to what the list bought. Prices were not randomised, so this is observational.
"""

import numpy as np
from scipy import sparse

from structural.counterfactual.coupon_sources import History, Offer

# The regular price is this quantile of the prices that trips faced, and a deal is this much below it.
_REGULAR, _DEAL = 0.75, 0.1
_MIN_PURCHASES, _MAX_ERROR = 10, 2.0
_NEWTON_STEPS, _RIDGE = 30, 1e-4


def replay(
    history: History, offer: Offer, lists: np.ndarray, trips: float, draws: int, seed: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Gains by `[draw, list, (own, rivals)]` and the item's baseline profit by draw, scaled to that many `trips`.

    `lists[list, user]` are the chances of being sent the coupon. Draws reweight the clusters (Rubin's Bayesian
    bootstrap). A list whose purchases do not show the effect of price gets NaN; None means that there were no deals.
    """
    if not history.user.size:
        return None
    regular = np.quantile(history.price, _REGULAR, weights=history.trips, method="inverted_cdf")
    deal = history.price <= (1 - _DEAL) * regular
    if not deal.any():
        return None
    clusters, chances = _indicators(history.cluster), lists[:, history.user]
    spread = history.controls.std(axis=0)
    regressors = np.column_stack([np.log(history.price), history.controls[:, spread > 1e-6] / spread[spread > 1e-6]])
    fits = [
        _elasticity(history, regressors, counts * chance, clusters)
        for counts in (history.bought, history.rivals_bought)
        for chance in chances
    ]
    elasticities, influences = map(np.array, zip(*fits, strict=True))
    revenue = history.bought * history.price
    profit = revenue - offer.costs[offer.place] * history.bought
    columns = np.vstack([*(chances * part for part in (profit, revenue, history.rival_profit)), profit, history.trips])
    columns, rng = np.vstack([influences, (clusters @ columns.T).T]), np.random.default_rng(seed)
    sums = np.stack([np.einsum("kc,c->k", columns, rng.standard_exponential(columns.shape[1])) for _ in range(draws)])
    errors = np.linalg.norm(influences, axis=1)
    moved = np.where(errors < _MAX_ERROR, elasticities + sums[:, : len(fits)] - influences.sum(axis=1), np.nan)
    lift, diversion = np.split((1 - offer.fraction_off) ** moved, 2, axis=1)
    profits, revenues, rivals = np.split(sums[:, len(fits) : -2], 3, axis=1)
    gains = np.stack([lift * (profits - offer.fraction_off * revenues) - profits, (diversion - 1) * rivals], axis=2)
    thin = np.minimum(*((chances > 0) @ (history.bought * spell) for spell in (deal, ~deal))) < _MIN_PURCHASES
    gains[:, thin] = np.where(lists[thin].any(axis=1), np.nan, 0)[:, None]
    return gains * (trips / sums[:, -1])[:, None, None], sums[:, -2] * trips / sums[:, -1]


def _elasticity(
    history: History, regressors: np.ndarray, counts: np.ndarray, clusters: sparse.csr_array
) -> tuple[float, np.ndarray]:
    """The first regressor's coefficient, with an effect for each user, and how far each cluster moves it."""
    if not (rows := np.flatnonzero(np.bincount(history.user, counts)[history.user] > 0)).size:
        return 0.0, np.zeros(clusters.shape[0])
    users, counts, clusters = _indicators(history.user[rows]), counts[rows], clusters[:, rows]

    def users_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return users.T @ ((users @ (weights[:, None] * values)) / (users @ weights)[:, None])

    trips = history.trips[rows].astype(float)
    centred = regressors[rows] - users_mean(regressors[rows], trips)
    # The ridge keeps a control that repeats another, or that the list never bought under, from running away.
    slopes, ridge = np.zeros(centred.shape[1]), _RIDGE * np.eye(centred.shape[1])
    for _ in range(_NEWTON_STEPS):
        weights = trips * np.exp(np.clip(np.einsum("nk,k->n", centred, slopes), -50, 50))
        expected = weights * (users.T @ ((users @ counts) / (users @ weights)))
        within = centred - users_mean(centred, weights)
        scores = clusters @ ((counts - expected)[:, None] * within)
        parts = np.stack([clusters @ ((expected * column)[:, None] * within) for column in within.T], axis=1)
        step = np.linalg.solve(whole := parts.sum(axis=0) + ridge, scores.sum(axis=0) - _RIDGE * slopes)
        slopes += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-4:
            break
    if np.linalg.inv(whole)[0, 0] > _MAX_ERROR**2:
        return np.nan, np.zeros(len(scores))
    # A jackknife, because a few deal periods carry most of the information.
    return float(slopes[0]), np.linalg.solve(whole - parts, scores[..., None])[:, 0, 0]


def _indicators(labels: np.ndarray) -> sparse.csr_array:
    """`[label, row]`."""
    codes = np.unique(labels, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
