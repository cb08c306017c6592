"""How sales moved when prices moved, beside how a fit says that they should have.

For an item, a group of users and two adjacent spells, the sales of the later spell out of the two are binomial, with
log-odds `log(trips after / trips before) + drift + elasticity * change in log price`. The item's and the group's levels
drop out. The same equation is fitted to the sales that happened and to those that were predicted.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri, stdtrit

from structural.shopping import ShoppingData
from structural.shopping.panel import Panel
from structural.tables.frames import match

THIRDS = ("most elastic", "middle", "least elastic")


class Spells(NamedTuple):
    """For each trip, whether it is in the spell that starts its period, and in the one that ends it."""

    opening: np.ndarray
    closing: np.ndarray


def adjacent_days(data: ShoppingData, panel: Panel) -> Spells | None:
    """Each period's first day and the day before it, if trips have a `day`. Little but prices differs between them."""
    if (column := match("day", data.trips.columns)) is None:
        return None
    days = data.trips.iloc[:, column]
    if not pd.api.types.is_numeric_dtype(days):
        dates = pd.to_datetime(days, errors="coerce", format="ISO8601").dt.tz_localize(None)
        days = (dates.dt.normalize() - pd.Timestamp(0)).dt.days
    days, period = days.to_numpy(float, na_value=np.nan), panel.occasion_period[panel.trip_occasion]
    first = pd.Series(days).groupby(period).min().reindex(range(len(panel.periods) + 1)).to_numpy()
    spells = Spells(days == first[period], days == first[period + 1] - 1)
    return spells if spells.closing.any() else None


def thirds(elasticities: np.ndarray, trips: np.ndarray) -> np.ndarray:
    """For each `[user, item]`, which third of the trips the user's elasticity falls in."""
    order = np.argsort(elasticities, axis=0, kind="stable")
    found = np.empty(elasticities.shape, np.int64)
    np.put_along_axis(
        found, order, (3 * (np.cumsum(trips[order], axis=0) - trips[order] / 2) // trips.sum()).astype(int), axis=0
    )
    return found


def spell_totals(
    panel: Panel, spells: Spells, category: int, purchases: np.ndarray, chances: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """`[spell, (trips, sold, predicted), third, period, item]` for one category, given `chances[item, occasion]`."""
    items, periods = panel.items_of(category), len(panel.periods)
    shape = (len(THIRDS), periods, len(chances))
    cells = (group[panel.occasion_user].T * periods + panel.occasion_period) * len(chances) + np.arange(len(chances))[
        :, None
    ]
    sold_in = cells[panel.purchase_item[purchases] - items.start, panel.purchase_occasion[purchases]]
    found = []
    for inside in spells:
        trips = np.broadcast_to(np.bincount(panel.trip_occasion, inside), chances.shape)
        parts = ((cells, trips), (sold_in, inside[panel.purchase_trip[purchases]]), (cells, trips * chances))
        found.append([np.bincount(at.ravel(), values.ravel(), np.prod(shape)).reshape(shape) for at, values in parts])
    return np.array(found)


def responses(totals: np.ndarray, changes: np.ndarray, category_of_item: np.ndarray) -> pd.DataFrame:
    """By third: the realised and predicted elasticity and their gap. Errors are clustered by category and period."""
    after, before, change = totals[0, :, :, 1:], totals[1, :, :, :-1], changes[1:]
    clusters = np.arange(len(change))[:, None] * (category_of_item.max() + 1) + category_of_item
    rows = {}
    for third, label in enumerate(THIRDS):
        used = (after[0, third] > 0) & (before[0, third] > 0) & np.isfinite(change)
        late, early = after[:, third, used], before[:, third, used]
        realised, predicted = (
            _elasticity(late[at], early[at], np.log(late[0] / early[0]), change[used], clusters[used]) for at in (1, 2)
        )
        # Predictions carry no sampling noise: their scatter around the line is not an error of theirs.
        rows[label, "realised"] = (realised[0], _error(realised[1], realised[2]))
        rows[label, "predicted"] = (predicted[0], np.nan)
        rows[label, "gap"] = (realised[0] - predicted[0], _error(realised[1] - predicted[1], realised[2]))
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows), ["estimate", "std_error"])


def _error(influence: np.ndarray, binomial: float) -> float:
    """Widened so that a normal 95% interval is Student's. A few clusters can agree by chance, hence the floor."""
    freedom = max(len(influence) - 1, 1)
    widening = np.sqrt(len(influence) / freedom) * stdtrit(freedom, 0.975) / ndtri(0.975)
    return float(np.maximum(widening * np.linalg.norm(influence), binomial))


def _elasticity(
    late: np.ndarray, early: np.ndarray, offset: np.ndarray, change: np.ndarray, clusters: np.ndarray
) -> tuple[float, np.ndarray, float]:
    """The estimate, each cluster's influence on it, and its binomial standard error."""
    terms, both, estimate = np.column_stack([np.ones_like(change), change]), late + early, np.zeros(2)
    for _ in range(50):
        chance = expit(offset + terms @ estimate)
        information = terms.T @ (terms * (both * chance * (1 - chance))[:, None])
        if np.linalg.det(information) < 1e-9:
            break
        influence = np.linalg.solve(information, terms.T * (late - both * chance))
        estimate += np.clip(influence.sum(axis=1), -2, 2)
        if np.abs(influence.sum(axis=1)).max() < 1e-8:
            by_cluster = np.bincount(np.unique(clusters, return_inverse=True)[1], influence[1])
            return estimate[1], by_cluster, np.sqrt(np.linalg.inv(information)[1, 1])
    return np.nan, np.array([np.nan]), np.nan
