"""Values from a click curve that the user already has."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from structural.auctions.scenarios import POSITION_FORMATS, AuctionFormat, require_number
from structural.errors import DataError, listing, warn
from structural.results.intervals import tails

# The five-point rule for a first derivative, exact up to the fourth power.
_STENCIL, _WEIGHTS = np.array([-2.0, -1.0, 1.0, 2.0]), np.array([1.0, -8.0, 8.0, -1.0]) / 12
_STEP = 1e-4
_FLAT = 1e-6


def value_bounds(more_clicks: np.ndarray, more_spend: np.ndarray, most_clicks: float) -> tuple[float, float]:
    """The values for which a bid is at least as good as others that would change its clicks and spend so."""
    fewer, more = more_clicks < -1e-3 * most_clicks, more_clicks > 1e-3 * most_clicks
    prices = more_spend / np.where(fewer | more, more_clicks, 1.0)
    return float(prices[fewer].max(initial=0.0)), float(prices[more].min(initial=np.inf))


def invert_clicks(
    bid: Any, clicks: Any, spend: Any = None, *, at: Any = None, format: str | None = None, level: float = 0.95
) -> pd.DataFrame:
    """The value per click at which each `bid` is best: the slope of spend over the slope of clicks.

    Returns a row per bid: `estimate`, `lower`, `upper` and `identified`. Where clicks do not respond, `estimate` is NaN
    and `lower` and `upper` are bounds. Otherwise they are an interval if the curves have draws, and else NaN.

    Args:
        bid: One bid or several.
        clicks: Expected clicks as a function of the bid, or as an array of its values `at` some bids. An array with
            two axes has a row per draw.
        spend: Expected total spend, in the same form. GSP needs it, since the price of a click is not the bid.
        at: The increasing bids at which arrays are tabulated.
        format: Without `spend`: `"pay_per_bid"`, where the value is `b + Q(b) / Q'(b)`, or `"vcg"`, where it is `b`.
        level: Of the interval.
    """
    bids, probabilities = np.atleast_1d(bid), tails(level)
    for one in bids:
        require_number("bid=", one, positive=True)
    rule = None if format is None else AuctionFormat(format).among(POSITION_FORMATS)
    if spend is None and rule not in ("pay_per_bid", "vcg"):
        raise DataError(
            "Clicks alone give a value only under format='pay_per_bid' or 'vcg'. Under GSP, also pass spend=, the "
            "expected total payment at each bid: b + Q(b) / Q'(b) would overstate the value."
        )
    grid = None if callable(clicks) and not np.ndim(spend) else _checked_grid(at, bids)
    click_curve = _curve(clicks, grid, "clicks")
    spend_curve = (lambda points: points * click_curve(points)) if spend is None else _curve(spend, grid, "spend")
    if spend is None and rule == "vcg":
        rows = [(one, one, one, True, True) for one in bids.astype(float)]
    else:
        rows = [_invert(float(one), click_curve, spend_curve, grid, probabilities) for one in bids]
    table = pd.DataFrame(rows, pd.Index(bids, name="bid"), ["estimate", "lower", "upper", "identified", "best"])
    if not (best := table.pop("best")).all():
        warn(
            f"The bids {listing(bids[~best])} cannot come from any equilibrium: whatever the value, another earns more."
        )
    return table


def _checked_grid(at: Any, bids: np.ndarray) -> np.ndarray:
    grid = np.asarray([] if at is None else at)
    if grid.ndim != 1 or grid.size < 3 or grid.dtype.kind not in "iuf" or not (np.diff(grid) > 0).all():
        raise DataError("With arrays, at= must list the bids at which they are tabulated: at least three, increasing.")
    if (outside := (bids < grid[0]) | (bids > grid[-1])).any():
        raise DataError(f"The bids {listing(bids[outside])} lie outside at=, which runs from {grid[0]} to {grid[-1]}.")
    return grid.astype(float)


def _curve(given: Any, grid: np.ndarray | None, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """A function from bids to `[draw, bid]`."""
    if callable(given):

        def evaluate(points: np.ndarray) -> np.ndarray:
            if not np.isfinite(values := np.array([[float(given(point)) for point in points]])).all():
                raise DataError(f"{name}= is not finite at the bid {points[~np.isfinite(values[0])][0]:g}.")
            return values

        return evaluate
    table = np.atleast_2d(given)
    if grid is None or table.ndim != 2 or table.shape[1] != grid.size or table.dtype.kind not in "iuf":
        raise DataError(f"{name}= must be a function, or hold a number for each bid in at=.")
    if not (np.isfinite(table) & (table >= 0)).all():
        raise DataError(f"{name}= holds missing or negative numbers. Correct them.")
    return PchipInterpolator(grid, table, axis=1)


def _invert(
    bid: float,
    clicks: Callable[..., np.ndarray],
    spend: Callable[..., np.ndarray],
    grid: np.ndarray | None,
    probabilities: tuple[float, float],
) -> tuple[float, float, float, bool, bool]:
    near = bid * (1 + _STEP * _STENCIL)
    click_slope, spend_slope = np.broadcast_arrays(clicks(near) @ _WEIGHTS / _STEP, spend(near) @ _WEIGHTS / _STEP)
    # At a tabulated point beside a flat stretch, the interpolant has no slope although differences across it do.
    level, sides = clicks(np.array([bid])), np.abs(np.diff(clicks(np.array([near[0], bid, near[-1]])))).min(axis=1)
    responds = np.minimum(np.abs(click_slope), sides / _STEP) > _FLAT * level[:, 0]
    if np.median(click_slope) < 0 and responds.mean() > 0.5:
        raise DataError(f"clicks= falls as the bid rises through {bid:g}. Smooth the curve, so that it never falls.")
    identified = bool(responds.mean() > 0.5)
    values = np.where(responds & (click_slope > 0), spend_slope / np.where(click_slope > 0, click_slope, 1.0), np.inf)
    lower, upper = 0.0, np.inf
    if grid is not None or not identified:
        tried = np.append(bid, bid * np.geomspace(0.01, 100, 400) if grid is None else grid)
        got, paid = np.median(clicks(tried), axis=0), np.median(spend(tried), axis=0)
        lower, upper = value_bounds(got - got[0], paid - paid[0], got.max())
    if not identified:
        return np.nan, max(lower, bid), upper, False, lower <= 1.02 * upper
    interval = np.quantile(values, probabilities, method="nearest") if values.size > 1 else (np.nan, np.nan)
    return float(np.median(values)), interval[0], interval[1], True, lower <= 1.02 * upper
