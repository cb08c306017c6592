"""What a list of users did when the item really was on deal: a score for a coupon that uses no model of their tastes.

A Poisson regression compares each user's purchases with their own at other prices, holding the item's promotions and
its rivals' prices fixed: a deal is advertised, and a coupon's price cut is not. The elasticity that it finds is applied
to what the list bought. Prices were not randomised, so this is observational.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from structural.counterfactual.coupon_sources import History, Offer

# The regular price is this quantile of the prices that trips faced, and a deal is this much below it.
_REGULAR, _DEAL = 0.75, 0.1
_MIN_PURCHASES, _SPARE_CLUSTERS, _MAX_ERROR = 3, 8, 2.0
# How far a list's elasticity may be from that of all users. It matters only to a list that bought very little.
_LIST_SPREAD = 2.5
# The deepest cuts reach the most sensitive users, which offsets from a quarter to nearly all of the saturation.
_SATURATION = 0.5
_NEWTON_STEPS, _RIDGE = 30, 1e-4


class Replay(NamedTuple):
    """`gains[draw, list, (own, rivals)]`, and the item's `baseline` profit by draw."""

    gains: np.ndarray
    baseline: np.ndarray


class _Elasticity(NamedTuple):
    """`influence` is how far each cluster moves it. `variance` is what independent purchases would leave."""

    estimate: float
    influence: np.ndarray
    variance: float

    def errors(self, weighted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """From draws of the `weighted` influences. A few clusters can agree by chance, so `variance` is a floor."""
        unseen = max(0.0, self.variance - self.influence @ self.influence)
        return weighted - self.influence.sum() + np.sqrt(unseen) * rng.standard_normal(len(weighted))


def replay(history: History, offer: Offer, lists: np.ndarray, trips: float, draws: int, seed: int) -> Replay | str:
    """Scaled to that many `trips` with the item on offer; or else why these trips cannot show what a cut does.

    `lists[list, user]` are the chances of being sent the coupon. Draws reweight the clusters (Rubin's Bayesian
    bootstrap).
    """
    if not history.user.size:
        return "the item was never on offer"
    regular = np.quantile(history.price, _REGULAR, weights=history.trips, method="inverted_cdf")
    if not (deal := history.price <= (1 - _DEAL) * regular).any():
        return f"the item was never at least {_DEAL:.0%} below its regular price"
    sent, chances = np.flatnonzero(lists.any(axis=1)), lists[:, history.user]
    if ((chances[sent] > 0) @ history.bought < _MIN_PURCHASES).any():
        return f"the users on a list bought the item fewer than {_MIN_PURCHASES} times"
    clusters, outcomes = _indicators(history.cluster), (history.bought, history.rivals_bought)
    # With fewer, a period's own shock passes for the effect of price, and the clusters cannot measure that error.
    if clusters.shape[0] < (needed := 1 + history.controls.shape[1] + _SPARE_CLUSTERS):
        return f"the item was on offer in fewer than {needed} periods, or to fewer users where there are no periods"
    everyone = [_elasticity(history, outcomes[0], clusters), _elasticity(history, outcomes[1], clusters, 0.0)]
    if everyone[0].variance > _MAX_ERROR**2:
        return "too little was bought at prices that moved apart from promotions and rivals' prices"

    def reweighted(*columns: np.ndarray) -> np.ndarray:
        rng, table = np.random.default_rng(seed), np.stack(columns)
        return np.stack([np.einsum("kc,c->k", table, rng.standard_exponential(table.shape[1])) for _ in range(draws)]).T

    cut, profit = np.log1p(-offer.fraction_off), history.bought * (history.price - offer.costs[offer.place])
    gains, rng = np.zeros((draws, len(lists), 2)), np.random.default_rng([seed, 1])
    for at in sent:
        # Chances scaled to a top of one, since a list that is sent at random learns from everyone's purchases.
        own, rivals = (
            _elasticity(history, counts * chances[at] / chances[at].max(), clusters, pooled.estimate)
            for counts, pooled in zip(outcomes, everyone, strict=True)
        )
        damping, pressure = _saturation(history, chances[at], deal, cut, own.estimate, rivals.estimate)
        with_coupon = (profit - offer.fraction_off * history.price * history.bought) * damping
        parts = (clusters @ (chances[at] * part) for part in (profit, with_coupon, history.rival_profit))
        before, after, others, own_moves, rival_moves = reweighted(*parts, own.influence, rivals.influence)
        gains[:, at, 0] = _ratios(cut, own.estimate, own.errors(own_moves, rng)) * after - before
        gains[:, at, 1] = (_ratios(cut * pressure, rivals.estimate, rivals.errors(rival_moves, rng)) - 1) * others
    baseline, seen = reweighted(clusters @ profit, clusters @ history.trips)
    return Replay(gains * (trips / seen)[:, None, None], baseline * trips / seen)


def _ratios(cut: float, elasticity: float, errors: np.ndarray) -> np.ndarray:
    """Of sales after and before a `cut` in log price. Their mean is the estimate's: noise alone would raise it."""
    noise = np.exp(cut * errors)
    return np.exp(cut * elasticity) * noise / noise.mean()


def _saturation(
    history: History, chance: np.ndarray, deal: np.ndarray, cut: float, own: float, rivals: float
) -> tuple[np.ndarray, float]:
    """A coupon on top of a deal takes the item's share of its category beyond any that was seen.

    As in a nested logit, the log-odds of the item against its rivals are taken to stay linear in log price, and the
    rivals' elasticity to grow with the item's share. Returns the factor on each occasion's sales beyond a constant
    elasticity, and that on the rivals' elasticity.
    """
    logs, slope = np.log(history.price), rivals - own
    mine, theirs = chance * history.bought, chance * history.rivals_bought
    if slope <= 0 or not theirs.any():
        return np.ones(len(logs)), 1.0
    odds = np.log(mine.sum() / theirs.sum()) + slope * np.average(logs, weights=mine + theirs)
    observed = np.mean([np.average(logs[spell], weights=history.trips[spell]) for spell in (deal, ~deal)])
    seen, reached = expit(odds - slope * observed), expit(odds - slope * (logs + cut / 2))
    flattening = _SATURATION * np.clip(rivals / seen, 0, slope) * (reached - seen)
    return np.exp(cut * flattening), np.average(reached, weights=theirs) / seen


def _elasticity(
    history: History, counts: np.ndarray, clusters: sparse.csr_array, expected_value: float | None = None
) -> _Elasticity:
    """Of `counts` in the item's price, with an effect for each user, and a wide prior around any `expected_value`."""
    centre, precision = (0.0, _RIDGE) if expected_value is None else (expected_value, _LIST_SPREAD**-2)
    if not (rows := np.flatnonzero(np.bincount(history.user, counts)[history.user] > 0)).size:
        return _Elasticity(centre, np.zeros(clusters.shape[0]), 1 / precision)
    users, counts, clusters = _indicators(history.user[rows]), counts[rows], clusters[:, rows]

    def users_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return users.T @ ((users @ (weights[:, None] * values)) / (users @ weights)[:, None])

    spread, trips = history.controls.std(axis=0), history.trips[rows].astype(float)
    regressors = np.column_stack([np.log(history.price), history.controls[:, spread > 1e-6] / spread[spread > 1e-6]])
    centred = regressors[rows] - users_mean(regressors[rows], trips)
    # The ridge keeps a control that repeats another, or that the list never bought under, from running away.
    first = np.arange(centred.shape[1]) == 0
    slopes, ridge = centre * first, np.diag(np.where(first, precision, _RIDGE))
    for _ in range(_NEWTON_STEPS):
        weights = trips * np.exp(np.clip(np.einsum("nk,k->n", centred, slopes), -50, 50))
        expected = weights * (users.T @ ((users @ counts) / (users @ weights)))
        within = centred - users_mean(centred, weights)
        scores = clusters @ ((counts - expected)[:, None] * within)
        parts = np.stack([clusters @ ((expected * column)[:, None] * within) for column in within.T], axis=1)
        whole = parts.sum(axis=0) + ridge
        step = np.linalg.solve(whole, scores.sum(axis=0) - ridge @ (slopes - centre * first))
        slopes += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-4:
            break
    # A jackknife, because a few deal periods carry most of the information.
    influence = np.linalg.solve(whole - parts, scores[..., None])[:, 0, 0]
    return _Elasticity(float(slopes[0]), influence, float(np.linalg.inv(whole)[0, 0]))


def _indicators(labels: np.ndarray) -> sparse.csr_array:
    """`[label, row]`."""
    codes = np.unique(labels, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
