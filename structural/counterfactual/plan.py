"""Scenarios as arrays, so that one compiled program serves every scenario on a market of the same shape."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.counterfactual.ownership import Stake
from structural.demand.market import Market
from structural.errors import DataError, show
from structural.tables.frames import match, position

ByItem = float | Mapping[Any, float]


class Affine(NamedTuple):
    """`value * factor + shift`, by item. Baseline prices and costs differ by draw, so changes are kept in this form."""

    factor: Any
    shift: Any

    @classmethod
    def identity(cls, count: int) -> "Affine":
        return cls(np.ones(count), np.zeros(count))

    def __call__(self, value: Any) -> Any:
        return value * self.factor + self.shift

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.factor * other.factor, other(self.shift))

    def undo(self, value: Any) -> Any:
        return (value - self.shift) / self.factor


class Economy(NamedTuple):
    """One state of the world.

    Attributes:
        price: From the baseline's prices to these: final for `pinned` items and without supply, a start otherwise.
        cost: From the baseline's marginal costs to these.
        tax: From what the seller receives to what the consumer pays.
        owner: Each item's firm, or -1.
        interest: The weight that item `j`'s owner gives item `k`'s profit. It is filled in last, market by market.
    """

    market: Market
    price: Affine
    cost: Affine
    tax: Affine
    pinned: Any
    owner: Any
    interest: Any = None

    @classmethod
    def unchanged(cls, market: Market, owner: np.ndarray) -> "Economy":
        same = Affine.identity(len(market.items))
        return cls(market, same, same, same, np.zeros(len(market.items), bool), owner)


@dataclass
class Plan:
    """The baseline, and the world that scenarios edit one after another. `firms` is None without supply."""

    baseline: Economy
    changed: Economy
    firms: list[Any] | None
    baseline_stakes: dict[tuple[int, int], Stake] = field(default_factory=dict)
    stakes: dict[tuple[int, int], Stake] = field(default_factory=dict)
    absorbed: frozenset[int] = frozenset()

    @classmethod
    def of(cls, market: Market, firms: list[Any] | None = None, owner: np.ndarray | None = None) -> "Plan":
        economy = Economy.unchanged(market, np.full(len(market.items), -1) if owner is None else owner)
        return cls(economy, economy, firms)

    @property
    def labels(self) -> np.ndarray:
        return np.fromiter(self.changed.market.items, object)

    def change(self, **parts: Any) -> None:
        self.changed = self.changed._replace(**parts)

    def places(self, label: Any, asker: str) -> np.ndarray:
        """The positions of a product that is still on offer: one in each market that has it."""
        market = self.changed.market
        places = product_places(market, label, asker)
        if not market.available[:, places].any():
            raise DataError(f"{asker} names {show(label)}, which is not on offer at that point.")
        return places

    def item(self, label: Any, asker: str) -> int:
        """The position of a product that is still on offer, in a single market."""
        return int(self.places(label, asker)[0])

    def named(self, labels: Iterable[Any], asker: str) -> np.ndarray:
        return self.by_item(dict.fromkeys(labels, 0.0), asker)[0]

    def by_item(self, values: ByItem, asker: str) -> tuple[np.ndarray, np.ndarray]:
        """Which items are named, and their values. A single number stands for every product."""
        market = self.changed.market
        if not isinstance(values, Mapping | pd.Series):
            return market.inside, np.where(market.inside, number(values, asker), 0.0)
        named, found = np.zeros(len(market.items), bool), np.zeros(len(market.items))
        for label, value in values.items():
            places = self.places(label, asker)
            named[places], found[places] = True, number(value, f"{asker} for {show(label)}")
        return named, found

    def firm(self, label: Any, asker: str, *, new: bool = False) -> int:
        """The position of a firm that no merger has absorbed. With `new`, an unknown label founds one."""
        firms = self.require_supply(asker)
        if new and match(label, firms) is None:
            firms.append(label)
        if (index := position(label, firms, "firm", asker)) in self.absorbed:
            raise DataError(
                f"{asker} names {show(label)}, which an earlier merger absorbed. Name the firm that took it."
            )
        return index

    def require_supply(self, asker: str) -> list[Any]:
        if self.firms is None:
            raise DataError(
                f"{asker} acts through the prices that firms set, so it needs to know who owns what. "
                "Pass supply=Bertrand(firms={item: firm, ...}), or name the owners' column with firm= in MarketData."
            )
        return self.firms

    @property
    def only_prices_change(self) -> bool:
        before, after = self.baseline.market, self.changed.market
        pairs = [(before.available, after.available), *((before.features[k], v) for k, v in after.features.items())]
        return all(old is new or np.array_equal(old, new, equal_nan=True) for old, new in pairs)


def product_places(market: Market, label: Any, asker: str) -> np.ndarray:
    places = market.places(label, asker)
    if market.outside is not None and market.items[places[0]] == market.outside:
        raise DataError(f"{asker} names {show(label)}, which is the outside good and has no price, cost or owner.")
    return places


def number(value: Any, asker: str) -> float:
    if not isinstance(value, Real | np.bool_) or not np.isfinite(float(value)):
        raise DataError(f"{asker} needs a finite number, not {value!r}.")
    return float(value)
