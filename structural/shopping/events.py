"""How well a fit predicts held-out trips in the periods when prices or the shelf changed."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln, ndtri, xlogy

from structural.results.intervals import COLUMNS, tails
from structural.shopping.forecasts import FLOOR, Forecast, bernoulli
from structural.shopping.keys import positions
from structural.shopping.panel import Panel

EVENTS = ("all", "own_price", "cross_price", "out_of_stock")
ITEM_GROUPS, MEASURES = ("all", "popular", "less common"), ("aggregate", "individual")
# Smaller moves are rounding, or a change in which store's price was the commonest.
MIN_CHANGE = 0.05


class Mean(NamedTuple):
    estimate: float
    std_error: float


class Score(NamedTuple):
    """A mean log-likelihood, as the sum and the number of observations of each independent cluster, by its label."""

    totals: pd.Series
    counts: pd.Series
    item_periods: int

    def gap_error(self, other: "Score") -> float:
        """Of the difference in means. Models meet the same surprises, which cancel cluster by cluster."""
        if not (self.item_periods and other.item_periods):
            return np.nan
        return _error(self._influence().sub(other._influence(), fill_value=0).to_numpy())

    def _influence(self) -> pd.Series:
        seen = self.counts > 0
        return pd.Series(_influences(self.totals.to_numpy(), self.counts.to_numpy()), self.counts.index[seen])


def price_changes(panel: Panel) -> np.ndarray:
    """By `[period, item]`, the change in log price since the period before; NaN unless on offer in both."""
    return np.diff(np.log(panel.prices), axis=0, prepend=np.nan)


def event_masks(panel: Panel) -> np.ndarray:
    """By `[event, period, item]`, whether the item is on offer and the event concerns it.

    An own-price event is a move in its price; a cross-price event, in that of another item of its category while its
    own stays; an out-of-stock event, another item's leaving the shelf.
    """
    moved = np.abs(np.nan_to_num(price_changes(panel))) >= MIN_CHANGE
    gone = np.diff(panel.available.astype(np.int8), axis=0, prepend=0) < 0
    rival_moved, rival_gone = (panel.by_category(part)[:, panel.category_of_item] > 0 for part in (moved, gone))
    return (
        np.stack([panel.available, moved, rival_moved & ~moved, rival_gone])
        & panel.available
        & (panel.period_trips > 0)[:, None]
    )


def popular_items(training: Panel, items: pd.Index) -> np.ndarray:
    """The best sellers that together make half of the training purchases."""
    sales = np.append(training.sales.sum(axis=0), 0)[positions(items, training.items)]
    ranked = np.sort(sales)[::-1]
    return sales >= ranked[np.searchsorted(np.cumsum(ranked), ranked.sum() / 2)]


def event_scores(forecast: Forecast, popular: np.ndarray) -> dict[tuple[str, str, str], Score]:
    """Mean log-likelihoods by event, group of items and measure.

    `individual` is per trip and item, of whether it was bought. `aggregate` is per item and period, of its total sales
    as a Poisson count. Errors are clustered by user and by item.
    """
    panel = forecast.panel
    masks = event_masks(panel)[:, None] & np.stack([popular | True, popular, ~popular])[:, None]
    totals, counts = np.zeros((2, *masks.shape[:2], len(panel.users)))
    expected = np.zeros(panel.prices.shape)
    for category, purchases in forecast.categories("Scoring events"):
        items, chances = panel.items_of(category), forecast.everywhere(category)
        scores = bernoulli(forecast.bought(category, purchases), panel.occasion_trips, chances)
        for place, own in enumerate(chances):
            expected[:, items.start + place] = np.bincount(
                panel.occasion_period, own * panel.occasion_trips, len(expected)
            )
        for event, group in np.ndindex(len(EVENTS), 2):
            if (mask := masks[event, 1 + group, :, items]).any():
                mask = mask[panel.occasion_period].T
                totals[event, [0, 1 + group]] += np.bincount(
                    panel.occasion_user, (scores * mask).sum(axis=0), len(panel.users)
                )
                counts[event, [0, 1 + group]] += np.bincount(
                    panel.occasion_user, panel.occasion_trips * mask.sum(axis=0), len(panel.users)
                )
    poisson = xlogy(panel.sales, np.maximum(expected, FLOOR)) - expected - gammaln(panel.sales + 1)
    rows = {}
    for event, group in np.ndindex(masks.shape[:2]):
        mask, label = masks[event, group], (EVENTS[event], ITEM_GROUPS[group])
        by_item = (pd.Series(part.sum(axis=0), panel.items) for part in (poisson * mask, mask))
        by_user = (pd.Series(part[event, group], panel.users) for part in (totals, counts))
        rows[*label, "aggregate"] = Score._make([*by_item, int(mask.sum())])
        rows[*label, "individual"] = Score._make([*by_user, int(mask.sum())])
    return rows


def score_table(scores: dict[tuple[str, str, str], Score]) -> pd.DataFrame:
    rows = [
        (*clustered_mean(own.totals.to_numpy(), own.counts.to_numpy()), own.item_periods) for own in scores.values()
    ]
    index = pd.MultiIndex.from_tuples(scores, names=["event", "items", "measure"])
    return pd.DataFrame(rows, index, ["estimate", "std_error", "item_periods"])


def by_user(panel: Panel, purchase_values: np.ndarray) -> Mean:
    """The mean of a value of each purchase."""
    sums = np.bincount(panel.purchase_user, purchase_values, len(panel.users))
    return clustered_mean(sums, np.bincount(panel.purchase_user, minlength=len(panel.users)))


def clustered_mean(totals: np.ndarray, counts: np.ndarray) -> Mean:
    """From each independent cluster's sum and number of observations."""
    if not counts.any():
        return Mean(np.nan, np.nan)
    return Mean(totals.sum() / counts.sum(), _error(_influences(totals, counts)))


def _influences(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How far each cluster that has observations moves the mean."""
    return (totals - totals.sum() / counts.sum() * counts)[counts > 0] / counts.sum()


def _error(influences: np.ndarray) -> float:
    clusters = len(influences)
    return float(np.sqrt((influences**2).sum() * clusters / (clusters - 1))) if clusters > 1 else np.nan


def with_intervals(table: pd.DataFrame, level: float) -> pd.DataFrame:
    """`table`, which has `estimate` and `std_error`, with the normal interval after them."""
    lower, upper = (table["estimate"] + ndtri(tail) * table["std_error"] for tail in tails(level))
    return table.assign(lower=lower, upper=upper)[[*COLUMNS, *table.columns.drop(COLUMNS[:2])]]
