"""What the purchases say of a category's `lambda`, sensitivity and controls, given that users' tastes are not known.

A guide's own spread treats every user's tastes as known, which with thin histories overstates the information several
times. By Fisher's identity, the score with the tastes integrated out is the posterior mean of the score given them, and
the information is that score's variance.
"""

from collections.abc import Sequence

import numpy as np

from structural.shopping import economics
from structural.shopping.panel import Panel
from structural.shopping.tastes import Aisle

_PURCHASES = 1024


def category_information(
    aisles: Sequence[Aisle], purchases: np.ndarray, period_scale: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Of `lambda`, the log of sensitivity and the controls' coefficients, net of period effects with that scale.

    Also returns the information on `lambda` that is missing because tastes are not known. The two `aisles` hold
    independent draws, so that products of their mean scores carry no noise from the draws.
    """
    panel = aisles[0].inputs.panel
    size = 2 + len(aisles[0].inputs.controls)
    if not purchases.size:
        return np.zeros((size, size)), 0.0
    user = panel.purchase_user[purchases]
    spare = 1 - np.bincount(user)[user] / panel.user_trips[user]
    kept, period, counts = _by_period(panel, purchases, rng)
    both, sampled = (
        np.stack([_scores(aisle, purchases[kept], spare[kept], rng) for aisle in aisles]),
        np.bincount(period),
    )
    (first, second), missing = both[:, :-1], (both[:, -1] * (counts / sampled)[period]).sum() / 2
    own = np.einsum("in,jn->ij", first * (counts / sampled)[period], second)
    # A period's effect absorbs a part of what its purchases share, which pairs of distinct purchases measure.
    pinned = counts * spare.mean() * period_scale**2
    shared = counts * pinned / (1 + pinned) / np.maximum(sampled * (sampled - 1), 1)
    sums = [np.stack([np.bincount(period, row) for row in scores]) for scores in (first, second)]
    own -= np.einsum("it,jt->ij", sums[0] * shared, sums[1]) - np.einsum("in,jn->ij", first * shared[period], second)
    units = np.sqrt(np.abs(np.diag(own))) + 1e-9
    values, vectors = np.linalg.eigh((own + own.T) / 2 / np.outer(units, units))
    return (vectors * np.maximum(values, 0)) @ vectors.T * np.outer(units, units), float(missing)


def _by_period(panel: Panel, purchases: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A sample with two or more of each period's purchases, each one's period among these, and the periods' totals."""
    _, period, counts = np.unique(panel.purchase_period[purchases], return_inverse=True, return_counts=True)
    order = np.argsort(period + rng.random(len(period)))
    rank = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    kept = order[rank < np.maximum(2, counts * _PURCHASES / len(order))[period[order]]]
    return kept, period[kept], counts


def _scores(aisle: Aisle, purchases: np.ndarray, spare: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[unknown, purchase]`, of the choice and its timing, and last the variance over draws of the score of `lambda`.

    `spare` is the part of the user's trips with no purchase.
    """
    parts = aisle.chunks(np.arange(len(purchases)))
    return np.hstack([_chunk_scores(aisle, purchases[part], spare[part], rng) for part in parts]).astype(float)


def _chunk_scores(aisle: Aisle, purchases: np.ndarray, spare: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    panel, draws = aisle.inputs.panel, aisle.sampler.draws
    user = panel.purchase_user[purchases]
    tastes = aisle.tastes(user)

    def visit(periods: np.ndarray) -> tuple[economics.Choice, list[np.ndarray], np.ndarray]:
        price, controls, available = (np.moveaxis(part[..., periods], -2, -3) for part in aisle.offers)
        utility = economics.utility(tastes.taste, tastes.sensitivity, price, aisle.slopes, controls)
        choice, regressors = economics.choose(utility, available), [-tastes.sensitivity * price, *controls]
        return choice, regressors, np.stack([(choice.within * part).sum(axis=1) for part in regressors])

    here, regressors, means = visit(panel.purchase_period[purchases][None])
    turns = (np.arange(draws)[:, None] + rng.random(len(user))) / draws
    there, _, other_means = visit(panel.period_of_trip(user, turns))
    offered = there.inclusive > economics.ABSENT / 2
    weights = offered * np.exp(aisle.nesting * np.clip(there.inclusive - tastes.reference, -30, 30))
    weights *= np.sqrt(spare) / np.maximum(weights.sum(axis=0), 1e-30)
    lift = np.where(offered, here.inclusive - there.inclusive, 0)
    found = (np.concatenate([lift[None], aisle.nesting * (means - other_means)]) * weights).sum(axis=1)
    place, columns = panel.purchase_item[purchases] - aisle.items[0], np.arange(len(user))
    found[1:] += np.stack([part[:, place, columns].mean(axis=0) for part in regressors]) - means.mean(axis=1)
    return np.vstack([found, spare * (here.inclusive - tastes.reference).var(axis=0)])
