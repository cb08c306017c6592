"""Scenarios that change who owns what."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.counterfactual.ownership import Stake, checked_stake, profit_weights
from structural.counterfactual.plan import Affine, ByItem, Plan, number
from structural.counterfactual.scenarios import Scenario, spread
from structural.errors import DataError, listing, show


class Deal(Scenario):
    """A change of ownership. It acts only through the prices that firms set."""

    @property
    def needs_supply(self) -> bool:
        return True


@dataclass(frozen=True, init=False)
class Merger(Deal):
    """Put firms under one owner, who keeps the first one's name: `Merger("A", "B")`. Needs supply.

    Args:
        firms: Two or more.
        cost_change: The fraction by which the merged firm's marginal costs change, so -0.05 is a 5% saving; or
            such fractions by item.
    """

    firms: tuple[Any, ...]
    cost_change: ByItem

    def __init__(self, *firms: Any, cost_change: ByItem = 0.0) -> None:
        object.__setattr__(self, "firms", spread(firms))
        object.__setattr__(self, "cost_change", cost_change)

    def apply(self, plan: Plan) -> None:
        plan.require_supply("Merger")
        parties = list(dict.fromkeys(plan.firm(firm, "Merger") for firm in self.firms))
        if len(parties) < 2:
            raise DataError("Merger needs at least two firms, as in Merger('A', 'B').")
        merged = np.isin(plan.changed.owner, parties)
        plan.change(owner=np.where(merged, parties[0], plan.changed.owner))
        plan.absorbed |= set(parties[1:])
        _pool_stakes(plan, parties)
        named, fractions = plan.by_item(self.cost_change, "cost_change=")
        by_item = isinstance(self.cost_change, Mapping | pd.Series)
        outsiders = {*plan.labels[named]} - {*plan.labels[merged]} if by_item else ()
        if outsiders or (fractions < -1).any():
            raise DataError("cost_change= is a fraction, such as -0.05, for items of the merging firms only.")
        plan.change(cost=plan.changed.cost.then(Affine(1 + fractions * merged, 0.0)))

    def __str__(self) -> str:
        saving = self.cost_change
        by_item = isinstance(saving, Mapping | pd.Series)
        costs = ", with cost changes" if by_item else f", costs {saving:+.1%}" if saving else ""
        return f"Merge {' and '.join(map(str, self.firms))}{costs}"


@dataclass(frozen=True, init=False)
class Divest(Deal):
    """Hand items to another firm, as a merger's remedy: `Merger("A", "B"), Divest("yoplait", to="E")`. Needs supply.

    Args:
        items: What is sold. Their marginal costs stay as they are at that point.
        to: The buyer: an existing firm, or the name of a new one.
    """

    items: tuple[Any, ...]
    to: Any

    def __init__(self, *items: Any, to: Any) -> None:
        object.__setattr__(self, "items", spread(items))
        object.__setattr__(self, "to", to)

    def apply(self, plan: Plan) -> None:
        buyer = plan.firm(self.to, "Divest", new=True)
        if not self.items or self.to is None:
            raise DataError("Divest needs the items that are sold and their buyer, as in Divest('yoplait', to='E').")
        plan.change(owner=np.where(plan.named(self.items, "Divest"), buyer, plan.changed.owner))

    def __str__(self) -> str:
        return f"Divest {', '.join(map(str, self.items))} to {self.to}"


@dataclass(frozen=True)
class PartialOwnership(Deal):
    """One firm holds a part of another: `PartialOwnership("A", "B", 0.3)`. It replaces any earlier stake. Needs supply.

    Args:
        holder: The firm that holds the stake.
        target: The firm that it is in.
        share: The holder's fraction of the target's profit.
        control: Its fraction of the target's votes: 0 for a silent stake, `share` for proportional control, and 1 if
            it sets the target's prices.
    """

    holder: Any
    target: Any
    share: float
    control: float = 0.0

    def apply(self, plan: Plan) -> None:
        asker = "PartialOwnership"
        holder, target = (plan.firm(firm, asker) for firm in (self.holder, self.target))
        if holder == target:
            raise DataError(f"{asker} needs two different firms, not {show(self.holder)} twice.")
        stake = checked_stake(number(self.share, asker), number(self.control, asker), asker)
        plan.stakes = {pair: held for pair, held in (plan.stakes | {(holder, target): stake}).items() if any(held)}
        profit_weights(np.array([holder]), plan.stakes)

    def __str__(self) -> str:
        votes = f"{100 * self.control:g}% of its votes" if self.control else "no votes"
        return f"{self.holder} holds {100 * self.share:g}% of {self.target}, with {votes}"


def _pool_stakes(plan: Plan, parties: list[int]) -> None:
    """Stakes between the parties vanish, and those that they hold in others pass to the merged firm."""
    firms = plan.require_supply("Merger")
    pooled: dict[tuple[int, int], Stake] = {}
    if held := [firms[target] for holder, target in plan.stakes if target in parties and holder not in parties]:
        raise DataError(
            f"A third firm holds a stake in {listing(held)}, and a merger does not say what becomes of it. Set it to 0 "
            "with PartialOwnership before the Merger, and state its stake in the merged firm after."
        )
    for (holder, target), stake in plan.stakes.items():
        if target not in parties:
            key = (parties[0] if holder in parties else holder, target)
            pooled[key] = Stake(*np.add(stake, pooled.get(key, 0.0)))
    plan.stakes = pooled
