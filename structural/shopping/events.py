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


def event_scores(forecast: Forecast, popular: np.ndarray) -> pd.DataFrame:
    """Mean log-likelihoods by event, group of items and measure, with their errors and the number of item-periods.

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
        rows[*label, "aggregate"] = (*clustered_mean((poisson * mask).sum(axis=0), mask.sum(axis=0)), mask.sum())
        rows[*label, "individual"] = (*clustered_mean(totals[event, group], counts[event, group]), mask.sum())
    index = pd.MultiIndex.from_tuples(rows, names=["event", "items", "measure"])
    return pd.DataFrame(list(rows.values()), index, ["estimate", "std_error", "item_periods"])


def by_user(panel: Panel, purchase_values: np.ndarray) -> Mean:
    """The mean of a value of each purchase."""
    sums = np.bincount(panel.purchase_user, purchase_values, len(panel.users))
    return clustered_mean(sums, np.bincount(panel.purchase_user, minlength=len(panel.users)))


def clustered_mean(totals: np.ndarray, counts: np.ndarray) -> Mean:
    """From each independent cluster's sum and number of observations."""
    clusters = np.count_nonzero(counts)
    if not clusters:
        return Mean(np.nan, np.nan)
    mean = totals.sum() / counts.sum()
    variance = ((totals - mean * counts) ** 2).sum() * clusters / (clusters - 1) if clusters > 1 else np.nan
    return Mean(mean, np.sqrt(variance) / counts.sum())


def with_intervals(table: pd.DataFrame, level: float) -> pd.DataFrame:
    """`table`, which has `estimate` and `std_error`, with the normal interval after them."""
    lower, upper = (table["estimate"] + ndtri(tail) * table["std_error"] for tail in tails(level))
    return table.assign(lower=lower, upper=upper)[[*COLUMNS, *table.columns.drop(COLUMNS[:2])]]
