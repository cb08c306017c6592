"""The changes that can be asked about. They apply in the order given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.counterfactual.plan import Affine, ByItem, Economy, Plan
from structural.demand.market import OBSERVED, Market
from structural.errors import DataError, listing, show
from structural.tables.frames import match, position


class Scenario(ABC):
    """A change to the market or its firms. `str(scenario)` says it in words."""

    @abstractmethod
    def apply(self, plan: Plan) -> None: ...

    @property
    def needs_supply(self) -> bool:
        """Whether it has no meaning unless firms set prices."""
        return False


@dataclass(frozen=True, kw_only=True)
class _Adjustment(Scenario):
    relative: ByItem | None = None
    by: ByItem | None = None
    to: Any = None

    def _affine(self, plan: Plan, *, lowest: float = -np.inf) -> tuple[np.ndarray, Affine]:
        name, count = type(self).__name__, len(plan.changed.market.items)
        if self.relative is None and self.by is None and self.to is None:
            raise DataError(f"{name} needs relative=, by= or to=.")
        (scaled, relative), (shifted, by), (fixed, to) = (
            plan.by_item({} if values is None else values, name) for values in (self.relative, self.by, self.to)
        )
        if (twice := 1 * scaled + shifted + fixed > 1).any():
            items = pd.unique(plan.labels[twice])
            raise DataError(f"{name} changes {listing(items)} in two ways. Give each item one, or use two scenarios.")
        if (relative < lowest).any():
            raise DataError(f"{name}'s relative= is a fraction, so -0.1 is a 10% cut; {relative.min():g} is too low.")
        return scaled | shifted | fixed, Affine(np.where(fixed, np.zeros(count), 1 + relative), by + to)

    def _words(self, what: str) -> str:
        styles = ((self.relative, "by {:+.4g}%", 100), (self.by, "by {:+.4g}", 1), (self.to, "to {}", None))
        return f"Change the {what} of {_in_words(styles) or 'nothing'}"


@dataclass(frozen=True, kw_only=True)
class PriceChange(_Adjustment):
    """Change prices. With supply, the named items are held at their new prices and all others respond.

    Args:
        relative: Fractions by item, so `{"dannon": 0.10}` is a 10% rise. One number applies to every product.
        by: Amounts to add.
        to: New prices.
    """

    def apply(self, plan: Plan) -> None:
        named, change = self._affine(plan, lowest=-1)
        plan.change(price=plan.changed.price.then(change), pinned=plan.changed.pinned | named)

    def __str__(self) -> str:
        return self._words("price")


@dataclass(frozen=True, kw_only=True)
class CostChange(_Adjustment):
    """Change marginal costs, with `relative`, `by` and `to` as in `PriceChange`. Needs supply."""

    def apply(self, plan: Plan) -> None:
        plan.require_supply("CostChange")
        plan.change(cost=plan.changed.cost.then(self._affine(plan, lowest=-1)[1]))

    @property
    def needs_supply(self) -> bool:
        return True

    def __str__(self) -> str:
        return self._words("cost")


@dataclass(frozen=True)
class FeatureChange(_Adjustment):
    """Change a feature of items, with `relative`, `by` and `to` as in `PriceChange`. Every term built from it follows.

    A categorical feature takes `to` alone, as in `FeatureChange("size", to={"dannon": "large"})`.
    """

    feature: str

    def apply(self, plan: Plan) -> None:
        market = plan.changed.market
        name = _feature_name(market, self.feature, "FeatureChange")
        if name in market.features:
            change = self._affine(plan)[1]
            plan.change(market=market.replace(features=market.features | {name: change(market.features[name])}))
            return
        if self.to is None or self.relative is not None or self.by is not None:
            raise DataError(f"{show(name)} holds categories, so FeatureChange can only set it with to=.")
        products = [item for item, inside in zip(market.items, market.inside, strict=True) if inside]
        features = dict(market.features)
        for item, level in (self.to if isinstance(self.to, Mapping) else dict.fromkeys(products, self.to)).items():
            indicators = _indicators(market, name)
            chosen = position(level, indicators, f"{name} category", "FeatureChange")
            is_item = plan.named([item], "FeatureChange")
            for index, key in enumerate(indicators.values()):
                features[key] = np.where(is_item, float(index == chosen), features[key])
        plan.change(market=market.replace(features=features))

    def __str__(self) -> str:
        return self._words(self.feature)


@dataclass(frozen=True, init=False)
class Remove(Scenario):
    """Take items off the market: `Remove("hiland")`."""

    items: tuple[Any, ...]

    def __init__(self, *items: Any) -> None:
        object.__setattr__(self, "items", spread(items))

    def apply(self, plan: Plan) -> None:
        market = plan.changed.market
        gone = plan.named(self.items, "Remove")
        plan.change(market=market.replace(available=market.available & ~gone))

    def __str__(self) -> str:
        return f"Remove {', '.join(map(str, self.items))}"


@dataclass(frozen=True)
class Introduce(Scenario):
    """Add an item that starts as a copy of another: its intercept, nest, features and availability.

    Args:
        item: The new label.
        like: The item to copy.
        price: Held at this. Left out, it is the copy's price or, with supply, the price its firm would set.
        features: Those that differ from the copy's.
        firm: The owner, new or not; by default the copy's.
        cost: The marginal cost; by default the copy's.
    """

    item: Any
    _: KW_ONLY
    like: Any
    price: float | None = None
    features: Mapping[str, Any] | None = None
    firm: Any = None
    cost: float | None = None

    def apply(self, plan: Plan) -> None:
        if match(self.item, plan.changed.market.items) is not None:
            raise DataError(f"Introduce adds {show(self.item)}, which already exists. Give the new item a new label.")
        sources = plan.changed.market.places(self.like, "Introduce")
        if not plan.changed.market.inside[sources].all():
            raise DataError(f"Introduce cannot copy {show(self.like)}, which is the outside good.")
        # A copy of an item that an earlier scenario removed takes that item's place on the shelf.
        offered = plan.baseline.market.available[:, sources] | plan.changed.market.available[:, sources]
        plan.baseline = _with_copies(plan.baseline, sources, self.item, np.zeros_like(offered))
        plan.changed = _with_copies(plan.changed, sources, self.item, offered)
        for feature, value in (self.features or {}).items():
            _feature_name(plan.changed.market, feature, "Introduce's features=")
            FeatureChange(feature, to={self.item: value}).apply(plan)
        if self.price is not None:
            PriceChange(to={self.item: self.price}).apply(plan)
        if self.cost is not None:
            plan.require_supply("Introduce's cost=")
            CostChange(to={self.item: self.cost}).apply(plan)
        if self.firm is not None:
            plan.changed.owner[-sources.size :] = plan.firm(self.firm, "Introduce's firm=", new=True)

    @property
    def needs_supply(self) -> bool:
        return self.firm is not None or self.cost is not None

    def __str__(self) -> str:
        return f"Introduce {self.item}, like {self.like}" + ("" if self.price is None else f", at {self.price:g}")


@dataclass(frozen=True, kw_only=True)
class Tax(Scenario):
    """Tax sales; a negative tax is a subsidy. Without supply it is passed on in full. Prices include the tax.

    Args:
        per_unit: An amount by item, or one for every product.
        rate: A fraction of the seller's price, by item or for every product.
    """

    per_unit: ByItem | None = None
    rate: ByItem | None = None

    def apply(self, plan: Plan) -> None:
        if self.per_unit is None and self.rate is None:
            raise DataError("Tax needs per_unit= or rate=.")
        rate, amount = (plan.by_item({} if part is None else part, "Tax")[1] for part in (self.rate, self.per_unit))
        if (rate <= -1).any():
            raise DataError(f"Tax's rate= is a fraction, so 0.2 is 20%; {rate.min():g} is too low.")
        tax = Affine(1 + rate, amount)
        plan.change(tax=plan.changed.tax.then(tax), price=plan.changed.price.then(tax))

    def __str__(self) -> str:
        return "Tax " + _in_words(((self.per_unit, "{:g} per unit", 1), (self.rate, "{:g}%", 100)))


def _in_words(styles: tuple[tuple[Any, str, int | None], ...]) -> str:
    """Each style is some values by item, a format for them, and what to multiply numbers by."""
    return ", ".join(
        f"{item} {style.format(value if unit is None else value * unit)}"
        for values, style, unit in styles
        if values is not None
        for item, value in (values.items() if isinstance(values, Mapping | pd.Series) else [("every product", values)])
    )


def spread(labels: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(labels[0]) if len(labels) == 1 and isinstance(labels[0], list | tuple | set) else labels


def _indicators(market: Market, name: str) -> dict[str, str]:
    """The 0/1 feature of each category of a categorical column."""
    return {key[len(name) + 1 : -1]: key for key in market.features if key.startswith(f"{name}[") and key[-1] == "]"}


def _feature_name(market: Market, wanted: str, asker: str) -> str:
    names = {key if key[-1] != "]" else key[: key.index("[")]: key for key in market.features}
    names = {name: key for name, key in names.items() if key == name or name not in ("control", "first_stage")}
    names |= {wanted: wanted} if wanted in market.features else {}
    names = {name: key for name, key in names.items() if not name.startswith(OBSERVED)}
    if match(wanted, names) is None:
        raise DataError(
            f"{asker} names {show(wanted)}, which is not among the model's features ({listing(names, 20) or 'none'}). "
            "To change prices, use PriceChange."
        )
    name = list(names)[position(wanted, names, "feature", asker)]
    if market.features[names[name]].shape[1] == 1 < len(market.items):
        raise DataError(
            f"{show(name)} is the same for every item of a case, so it describes consumers, and {asker} cannot "
            "change it. Edit the data, and compare fit.predict() before and after."
        )
    return name


def _with_copies(economy: Economy, sources: np.ndarray, label: Any, offered: np.ndarray) -> Economy:
    market, count = economy.market, len(economy.market.items)
    columns = np.append(np.arange(count), sources)
    market = market.replace(
        items=(*market.items, *[label] * sources.size),
        prices=market.prices[:, columns],
        available=np.column_stack([market.available, offered]),
        features={name: value[:, columns] if value.shape[1] > 1 else value for name, value in market.features.items()},
        like=market.like[columns],
    )
    longer = Economy(market, *jax.tree.map(lambda values: values[columns], economy[1:]))
    longer.pinned[count:] = False
    return longer
