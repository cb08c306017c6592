"""Narrow a shopping fit to the categories that a question touches. The others cannot respond, and cost time."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from structural.counterfactual.plan import Plan
from structural.counterfactual.scenarios import Scenario
from structural.demand.market import Market
from structural.errors import DataError
from structural.results.outcome import Outcome, Quantity
from structural.shopping import ShoppingData, ShoppingFit
from structural.shopping.demand import CategoryDemand
from structural.shopping.design import Design
from structural.shopping.economics import LOG_PRICE_CEILING
from structural.tables.frames import match, position

DRAWS = 200


def for_items(fit: ShoppingFit, items: Iterable[Any], at: Any, asker: str) -> tuple[CategoryDemand, Any]:
    """The fit within these items' categories, and what is left of `at`."""
    catalogue = fit.design.catalogue
    named = [position(item, catalogue.items, "item", asker) for item in (at.items if isinstance(at, Market) else items)]
    categories = catalogue.categories[np.unique(fit.design.category_of_item[named or [0]])]
    if isinstance(at, ShoppingData):
        return fit.within(categories, at), None
    if not isinstance(at, Market | Mapping | pd.Series | None):
        raise DataError(f"at= takes ShoppingData, a Market or prices by item, not {type(at).__name__}.")
    narrowed = fit.within(categories)
    return narrowed, at if isinstance(at, Market) else inside(narrowed, at)


def inside(narrowed: CategoryDemand, values: Any) -> Any:
    """A mapping by item, without the items of other categories."""
    if not isinstance(values, Mapping | pd.Series):
        return values
    items, kept = narrowed.inputs.panel.items.tolist(), set(narrowed.items.tolist())
    return {item: value for item, value in values.items() if (at := match(item, items)) is None or at in kept}


def for_scenarios(fit: ShoppingFit, scenarios: Sequence[Any], supply: Any, at: Any) -> tuple[CategoryDemand, Any]:
    if supply is not None:
        if not isinstance(getattr(supply, "firms", None), Mapping | pd.Series):
            raise DataError(
                "supply= takes Bertrand(firms={item: firm, ...}), with every item of the categories to solve."
            )
        return for_items(fit, supply.firms.keys(), at, "firms=")
    return for_items(fit, fit.design.catalogue.items[touched(fit.design, scenarios)], at, "at=")


def touched(design: Design, scenarios: Sequence[Any]) -> np.ndarray:
    """The items that the scenarios reprice, remove, copy or alter."""
    count = len(design.catalogue.items)
    # No scenario would set a control to this, so any that sets one shows.
    features = {name: np.full(count, np.pi) for name in design.controls.names}
    plan = Plan.of(Market(design.catalogue.items, design.reference_prices, features=features))
    for scenario in scenarios:
        if isinstance(scenario, Scenario):
            scenario.apply(plan)
    before, after = plan.baseline.market, plan.changed.market
    altered = (before.available != after.available).any(axis=0)
    for name, values in after.features.items():
        altered |= (values != before.features[name]).any(axis=0)
    priced = plan.changed.pinned | (plan.changed.price.factor != 1) | (plan.changed.price.shift != 0)
    return np.bincount(after.like, priced | altered, count) > 0


def with_other_categories(outcome: Outcome, narrowed: CategoryDemand, size: float | None) -> Outcome:
    """The outcome with a row for every item, and with what the narrowing assumed."""
    panel = narrowed.inputs.panel
    others = np.setdiff1d(np.flatnonzero(panel.period_trips @ panel.available), narrowed.items)
    trips, prices = panel.period_trips, np.nan_to_num(panel.prices[:, others])
    observed = {
        "price": trips @ prices / (trips @ panel.available[:, others]),
        "share": panel.sales[:, others].sum(axis=0) / trips.sum(),
        "revenue": (size or 1.0) * (panel.sales[:, others] * prices).sum(axis=0) / trips.sum(),
    }
    quantities = dict(outcome.quantities)
    for name in observed.keys() & quantities.keys():
        own = quantities[name]
        levels = np.broadcast_to(np.outer([1, 1, 0], observed[name]), (*own.values.shape[:-1], len(others)))
        quantities[name] = Quantity(
            (*own.items, *panel.items[others].tolist()), np.concatenate([own.values, levels], axis=-1)
        )
    tail = f", which is linear in price beyond {LOG_PRICE_CEILING:g} times the mean" * narrowed.fit.design.log_price
    notes = [
        *assumptions(narrowed),
        "An item that goes, comes or alters is valued by its whole demand curve. Above the observed prices that rests "
        f"on the form of utility{tail}.",
        *["Other categories do not respond, and are shown as observed."] * bool(others.size),
    ]
    return dataclasses.replace(outcome, quantities=quantities, assumptions=(*outcome.assumptions, *notes))


def assumptions(narrowed: CategoryDemand) -> list[str]:
    found, used, total = (
        ["A consumer is one shopping trip."],
        len(narrowed.sample[0]),
        len(narrowed.inputs.panel.occasion_user),
    )
    if used < total:
        found.append(f"{used:,} of the {total:,} user-periods stand for all; the intervals leave out that sampling.")
    return found
