"""From the solver's arrays to the quantities that a counterfactual reports."""

import numpy as np

from structural.counterfactual.plan import Plan
from structural.counterfactual.setting import Setting
from structural.results.outcome import ALL, Quantity


def collect(
    raw: dict[str, np.ndarray],
    plan: Plan,
    setting: Setting,
    costs: np.ndarray,
    converged: np.ndarray,
    has_surplus: np.ndarray,
    *,
    has_prices: bool,
) -> dict[str, Quantity]:
    """The quantities that this counterfactual can speak of. They are taken out of `raw`, which can be large."""
    market, sets_prices = plan.changed.market, plan.firms is not None
    offered = market.available.any(axis=0) | plan.baseline.market.available.any(axis=0)
    products, market_of = offered & market.inside, setting.market_of(market)

    def by_item(levels: np.ndarray, kept: np.ndarray) -> Quantity:
        codes, labels = setting.item_codes(plan.labels[kept])
        values = with_change(levels if kept.all() else levels[..., kept])
        np.copyto(values, np.nan, where=~converged[:, None, market_of[kept]])
        return Quantity(
            labels, values[:, None], None if setting.markets is None else np.stack([market_of[kept], codes])
        )

    def overall(values: np.ndarray, valid: np.ndarray = converged) -> Quantity:
        return Quantity(ALL, np.where(valid[:, None], values, np.nan).swapaxes(1, 2)[..., None])

    found = {"share": by_item(raw.pop("share"), offered)}
    if not has_prices:
        return found
    found = {"price": by_item(raw.pop("price"), products), **found}
    if (costed := products & (sets_prices | np.isfinite(costs))).any():
        found["profit"] = by_item(raw["profit"], costed)
    else:
        found["revenue"] = by_item(raw.pop("revenue"), products)
    taxes = with_change(raw["tax_revenue"])
    surplus = with_change(raw.get("consumer_surplus", np.nan * raw["tax_revenue"]))
    surplus[:, 2] = raw.get("area", surplus[:, 2])
    found["consumer_surplus"] = overall(surplus, has_surplus)
    if (plan.changed.tax.factor != 1).any() or plan.changed.tax.shift.any():
        found["tax_revenue"] = overall(taxes)
    if sets_prices:
        profits = with_change(market_totals(np.where(products, raw.pop("profit"), 0.0), market_of))
        found["welfare"] = overall(surplus + profits + taxes, has_surplus)
        raw["cost"][:, 0, ~plan.baseline.market.available.any(axis=0)] = np.nan
        found["cost"] = by_item(raw.pop("cost"), products)
        found["hhi"] = overall(with_change(raw["hhi"]))
    return found


def market_totals(values: np.ndarray, market_of: np.ndarray) -> np.ndarray:
    """Sums over the last axis, market by market."""
    order = np.argsort(market_of, kind="stable")
    return np.add.reduceat(values[..., order], np.flatnonzero(np.diff(market_of[order], prepend=-1)), axis=-1)


def with_change(levels: np.ndarray) -> np.ndarray:
    """The two worlds along the second axis, and then their difference."""
    return np.concatenate([levels, np.diff(levels, axis=1)], axis=1)
