"""The one market in which firms set prices, and how faithfully it stands for the cases that were observed."""

from typing import Any

import numpy as np

from structural.choice.demand import ChoiceDemand, ChoiceParameters
from structural.choice.specification import Specification
from structural.demand.market import Market
from structural.demand.responses import shares
from structural.errors import show
from structural.numerics.batches import map_draws
from structural.tables.expressions import degree_in

# A share is distorted when it moves by more than both of these.
_POINTS, _FRACTION = 0.05, 0.2


def one_price_market(specification: Specification, point: ChoiceParameters, market: Market) -> tuple[Market, list[str]]:
    """Mean prices, and mean features too unless that would distort the fitted shares.

    Only features that enter linearly are averaged: the mean of a 0/1 column passes `feat > 0` for everyone. A control
    function's residual is never averaged, since its mean is zero by construction.
    """
    design = specification.design
    control = {term.name for term in design.all_item_terms[len(design.item_terms) :]}
    linear = [
        name
        for name in market.features
        if name not in control and all(degree_in(term.expression, name) <= 1 for term in design.item_terms)
    ]
    demand = ChoiceDemand.sized_for(specification, market, 2**12)
    versions = (market, market.averaged(()), market.averaged(linear))
    fitted, own_features, mean_features = (map_draws(shares, demand, point, version)[0] for version in versions)
    if _distortion(own_features, mean_features, market.items):
        chosen, baseline = versions[1], own_features
        note = "Each case keeps its own item features, because averaging them would distort the shares."
    else:
        chosen, baseline = versions[2], mean_features
        note = "Features that enter utility linearly are at each item's mean."
    assumptions = [note] * any(values.shape[1] > 1 for values in market.features.values())
    if gap := _distortion(fitted, baseline, market.items):
        assumptions.append(
            f"Prices vary so much between cases that one price per item is a real change: {gap}. If the cases "
            "belong to different markets, pass one market's data with at=."
        )
    return chosen.distinct(), assumptions


def _distortion(before: np.ndarray, after: np.ndarray, items: tuple[Any, ...]) -> str:
    excess = np.abs(after - before) - np.maximum(_POINTS, _FRACTION * before)
    worst = int(excess.argmax())
    words = f"it moves the share of {show(items[worst])} from {before[worst]:.1%} to {after[worst]:.1%}"
    return words if excess[worst] > 0 else ""
