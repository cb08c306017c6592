"""What is on offer, at what prices, to which kinds of consumer."""

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.tables.frames import position

# Features whose names start with this record what was observed. They are a demand's own, and no scenario changes them.
OBSERVED = "#"
# `WAS + name` is the observed value of a feature. Where it exists, a feature that has not changed may be left out.
WAS = OBSERVED + "="


@jax.tree_util.register_pytree_node_class
class Market:
    """Items offered to types of consumer. Inside a `Demand` the arrays are JAX arrays.

    Args:
        items: Their labels.
        prices: By `[type, item]`, or by item alone if every type pays the same.
        available: Whether each type can buy each item; by default, yes.
        features: Arrays by name: `[type, item]` or `[item]` for a feature of items, `[type, 1]` for one of consumers.
        weights: Each type's part of the population; equal by default, and rescaled to sum to one.
        size: The number of consumers. Profit and surplus are per consumer when it is 1.
        outside: The item that means no purchase, if one does.

    Attributes:
        like: For each item, the position of the original item whose own parameters it uses. It differs from the
            item's position only for items added by `Introduce`.
    """

    prices: Any
    available: Any
    features: dict[str, Any]
    weights: Any
    size: Any
    like: Any

    def __init__(
        self,
        items: Sequence[Any],
        prices: Any,
        *,
        available: Any = True,
        features: Mapping[str, Any] | None = None,
        weights: Any = None,
        size: float = 1.0,
        outside: Any = None,
    ) -> None:
        self.items = tuple(items)
        self.outside = None if outside is None else self.items[position(outside, self.items, "item", "outside=")]
        arrays = {name: np.atleast_2d(np.asarray(value, float)) for name, value in (features or {}).items()}
        prices, available = np.atleast_2d(np.asarray(prices, float), np.asarray(available, bool))
        column = np.ones((1, 1)) if weights is None else np.asarray(weights, float).reshape(-1, 1)
        try:
            parts = (prices, available, column, *arrays.values())
            types, count = np.broadcast_shapes((1, len(self.items)), *(part.shape for part in parts))
        except ValueError:
            count = -1
        if count != len(self.items) or len(set(self.items)) < count:
            raise DataError(
                f"A Market needs distinct items, and arrays shaped [type, item] for these: {listing(self.items)}."
            )
        self.prices, self.available = (np.broadcast_to(part, (types, count)) for part in (prices, available))
        self.features = {name: np.broadcast_to(value, (types, value.shape[1])) for name, value in arrays.items()}
        if not (np.isfinite(prices).all() and np.isfinite(column).all() and column.min() >= 0 < column.max()):
            raise DataError("A Market's prices must be finite, and its weights not negative or all zero.")
        if not 0 < size < np.inf:
            raise DataError(f"A market's size is a positive number of consumers, not {size!r}.")
        self.weights = np.broadcast_to(column[:, 0], types) / np.broadcast_to(column[:, 0], types).sum()
        self.size, self.like = np.float64(size), np.arange(count)

    @property
    def inside(self) -> np.ndarray:
        """Which items are products rather than the outside good."""
        if self.outside is None:
            return np.ones(len(self.items), bool)
        return np.array([item != self.outside for item in self.items])

    def places(self, label: Any, asker: str) -> np.ndarray:
        """Where an item stands. It has several places if this holds the items of several markets, end to end."""
        if vars(self).get("_listed") is not self.items:
            self._listed, self._places = self.items, pd.RangeIndex(len(self.items)).groupby(item_codes(self.items)[0])
            self._codes = {item: code for code, item in enumerate(dict.fromkeys(self.items))}
        known = isinstance(label, Hashable) and label in self._codes
        return np.asarray(self._places[self._codes[label] if known else position(label, self._codes, "item", asker)])

    def replace(self, **changes: Any) -> "Market":
        """A copy with some attributes changed. Nothing is checked, so it works on JAX arrays too."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def item_means(self, values: Any) -> Any:
        """The mean of `values[type, item]` over the consumers who are offered each item."""
        offered = self.weights[:, None] * self.available
        reach = offered.sum(axis=0)
        return ((offered + (reach == 0) * self.weights[:, None]) * values).sum(axis=0) / (reach + (reach == 0))

    def at_means(self, features: Collection[str] | None = None) -> "Market":
        """The same consumers, all facing each item's mean price, and its mean of `features` (by default, of all)."""
        return self.averaged(self.features if features is None else features).distinct()

    def averaged(self, features: Collection[str]) -> "Market":
        def mean(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(self.item_means(values), values.shape) if values.shape[1] > 1 else values

        changed = {name: mean(self.features[name]) for name in features}
        return self.replace(prices=mean(self.prices), features=self.features | changed)

    def distinct(self) -> "Market":
        """The same market with identical types merged, in an order that does not depend on their order here."""
        keys = np.zeros(len(self.weights), np.uint64)
        for values in (self.prices, self.available, *self.features.values()):
            if values.strides[0]:
                keys = (
                    keys * np.uint64(1_000_003) + pd.util.hash_pandas_object(pd.DataFrame(values), index=False).values
                )
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return self.of_types(first).replace(weights=np.bincount(group, self.weights))

    def of_types(self, rows: np.ndarray) -> "Market":
        """The market of these types alone. Their weights are not rescaled."""
        features = {name: values[rows] for name, values in self.features.items()}
        return self.replace(
            prices=self.prices[rows], available=self.available[rows], features=features, weights=self.weights[rows]
        )

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return tuple(getattr(self, name) for name in _ARRAYS), (self.items, self.outside)

    @classmethod
    def tree_unflatten(cls, labels: tuple[Any, ...], arrays: Sequence[Any]) -> "Market":
        market = cls.__new__(cls)
        vars(market).update(zip(_ARRAYS, arrays, strict=True), items=labels[0], outside=labels[1])
        return market

    def __repr__(self) -> str:
        return f"Market of {listing(self.items, 10)}, with {self.weights.shape[0]:,} consumer types"


def item_codes(items: Sequence[Any], order: Sequence[Any] = ()) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each item's position among the distinct labels, and those labels: in `order`, then in order of appearance."""
    present = dict.fromkeys(items)
    codes = {item: code for code, item in enumerate(dict.fromkeys([*filter(present.__contains__, order), *present]))}
    return np.fromiter(map(codes.__getitem__, items), int, len(items)), tuple(codes)


_ARRAYS = ("prices", "available", "features", "weights", "size", "like")
