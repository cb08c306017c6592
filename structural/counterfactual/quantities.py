"""From the solver's arrays to the quantities that a counterfactual reports."""

import numpy as np

from structural.counterfactual.plan import Plan
from structural.results.outcome import ALL, Quantity


def collect(
    raw: dict[str, np.ndarray],
    plan: Plan,
    costs: np.ndarray,
    converged: np.ndarray,
    has_surplus: np.ndarray,
    *,
    has_prices: bool,
) -> dict[str, Quantity]:
    """The quantities that this counterfactual can speak of, from the arrays of one market's draws."""
    market, sets_prices = plan.changed.market, plan.firms is not None
    offered = market.available.any(axis=0) | plan.baseline.market.available.any(axis=0)
    products = offered & market.inside

    def with_change(levels: np.ndarray) -> np.ndarray:
        return np.concatenate([levels, np.diff(levels, axis=1)], axis=1)

    def quantity(values: np.ndarray, items: np.ndarray | None = None, valid: np.ndarray = converged) -> Quantity:
        labels = ALL if items is None else tuple(item for item, kept in zip(market.items, items, strict=True) if kept)
        values = values[..., None] if items is None else values[..., items]
        return Quantity(labels, np.where(valid[:, None, None], values, np.nan)[:, None])

    found = {"share": quantity(with_change(raw["share"]), offered)}
    if not has_prices:
        return found
    found = {"price": quantity(with_change(raw["price"]), products), **found}
    if (costed := products & (sets_prices | np.isfinite(costs))).any():
        found["profit"] = quantity(with_change(raw["profit"]), costed)
    else:
        found["revenue"] = quantity(with_change(raw["revenue"]), products)
    surplus = with_change(raw.get("consumer_surplus", np.full((len(converged), 2), np.nan)))
    surplus[:, 2] = raw.get("area", surplus[:, 2])
    found["consumer_surplus"] = quantity(surplus, valid=has_surplus)
    taxes = with_change(raw["tax_revenue"])
    if (plan.changed.tax.factor != 1).any() or plan.changed.tax.shift.any():
        found["tax_revenue"] = quantity(taxes)
    if sets_prices:
        profits = with_change(raw["profit"][..., products].sum(axis=2))
        found["welfare"] = quantity(surplus + profits + taxes, valid=has_surplus)
        before = np.where(plan.baseline.market.available.any(axis=0), raw["cost"], np.nan)
        levels = np.stack([before, plan.changed.cost(raw["cost"][:, market.like])], axis=1)
        found["cost"] = quantity(with_change(levels), products)
    return found
