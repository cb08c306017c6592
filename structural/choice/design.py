"""A formula bound to choice data: which terms enter utility, and how to compute them on any data."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.choice.control import FirstStage, fit_first_stage
from structural.choice.data import ChoiceData
from structural.choice.parts import PartBinder
from structural.demand.market import Market
from structural.distributed.calls import in_parts
from structural.distributed.pooling import anywhere
from structural.errors import DataError, listing, show
from structural.numerics.memory import require_memory
from structural.storable import storable
from structural.tables.expressions import columns_of, degree_in
from structural.tables.formulas import Binder, Encoding, Term, parse_formula, refuse_term, term_values
from structural.tables.frames import match, position
from structural.tables.values import refuse_missing

Features = dict[str, np.ndarray]
INTERCEPT = Term("intercept", ("number", 1.0))


@storable
@dataclass(frozen=True)
class Design:
    """Utility is `item_terms @ beta + case_terms @ gamma[:, item]`, with `gamma` zero for the `base` item.

    Attributes:
        demographics: Case-level terms that shift the means of random tastes, by the text that named them.
        consumer_features: The features that describe who is choosing rather than what is on offer.
    """

    items: tuple[Any, ...]
    base: int
    outside: int | None
    price: str | None
    encoding: Encoding
    item_terms: tuple[Term, ...]
    case_terms: tuple[Term, ...]
    demographics: tuple[tuple[str, tuple[Term, ...]], ...]
    consumer_features: tuple[str, ...]
    first_stage: FirstStage | None = None

    @property
    def all_item_terms(self) -> tuple[Term, ...]:
        """The user's terms, then the control function's."""
        return self.item_terms + (() if self.first_stage is None else self.first_stage.terms)

    @property
    def demographic_terms(self) -> tuple[Term, ...]:
        return tuple(term for _, terms in self.demographics for term in terms)

    @property
    def other_items(self) -> tuple[Any, ...]:
        return self.items[: self.base] + self.items[self.base + 1 :]

    @property
    def coefficient_names(self) -> list[str]:
        by_item = [f"{term.name}[{item}]" for term in self.case_terms for item in self.other_items]
        return [term.name for term in self.all_item_terms] + by_item

    @property
    def price_terms(self) -> list[Term]:
        return [term for term in self.item_terms if self.price in columns_of(term.expression)]

    @property
    def money_is_linear(self) -> bool:
        """Whether each consumer values money at one rate for all items and prices, which the log-sum formula needs."""
        allowed = {self.price, *self.consumer_features}
        return bool(self.price_terms) and all(
            degree_in(term.expression, str(self.price)) == 1 and columns_of(term.expression) <= allowed
            for term in self.price_terms
        )

    def item_positions(self, data: ChoiceData) -> np.ndarray:
        """Each row's item, as a position in `items`."""
        if not isinstance(data, ChoiceData):
            raise DataError(f"Expected ChoiceData, not {type(data).__name__}. Use ChoiceData.from_long or from_wide.")
        if tuple(data.items) == self.items:
            return data.item_of_row
        places = np.array([-1 if (at := match(item, self.items)) is None else at for item in data.items], np.int32)
        if (places < 0).any():
            raise DataError(
                f"The model was not fitted with {listing(data.items[places < 0])}, found in "
                f"{data.locate(places[data.item_of_row] < 0)}. It knows {listing(self.items, 10)}. "
                "To add a new item to a market, use counterfactual.Introduce."
            )
        return places[data.item_of_row]

    def outside_rows(self, data: ChoiceData) -> np.ndarray:
        return self.item_positions(data) == (-1 if self.outside is None else self.outside)

    def features(self, data: ChoiceData) -> Features:
        """Everything that the terms read, by row."""
        outside = self.outside_rows(data)
        if self.outside is not None and not outside.any():
            label = show(self.items[self.outside])
            raise DataError(f"The model has the outside good {label}, and these data do not. Pass outside={label}.")
        features = self.encoding.features(data.frame, data.locate)
        for name in sorted(features.keys() - set(self.consumer_features)) if self.outside is not None else ():
            # Blank means zero for the outside good, unless its other rows show that it has real values.
            own = features[name][outside]
            if anywhere(np.nan_to_num(own).any()) and np.isnan(own).any():
                refuse_missing(self.encoding.source(name), outside & np.isnan(features[name]), data.locate)
        if self.price is not None and self.outside is not None:
            features[self.price] = np.where(outside & np.isnan(features[self.price]), 0.0, features[self.price])
        for name in self.consumer_features:
            remedy = (
                "Terms after the bar, and demographics, describe the case rather than its items. Correct these rows, "
                "or move the term before the bar."
            )
            values = data.per_case(features[name], self.encoding.source(name), remedy)
            if outside.any():
                features[name] = np.where(outside, values[data.case_of_row], features[name])
        if self.first_stage is not None:
            columns = [self.row_values(term, data, features) for term in self.first_stage.inputs]
            features |= self.first_stage.features(columns, self.item_positions(data), self.outside)
        return features

    def row_values(self, term: Term, data: ChoiceData, features: Features, rows: slice = slice(None)) -> np.ndarray:
        """A term's value on some rows. The outside good's is zero wherever it is undefined, as `log(price)` is."""
        size = len(data.item_of_row[rows])
        values = np.broadcast_to(term_values(term, {k: features[k][rows] for k in columns_of(term.expression)}), size)
        if np.isfinite(values.sum()):
            return values
        bad = ~np.isfinite(values)
        if rows != slice(None) and (self.outside is None or not data.is_outside[rows][bad].all()):
            return self.row_values(term, data, features)[rows]
        if rows == slice(None) and (unexplained := bad & ~self.outside_rows(data)).any():
            refuse_term(term, unexplained, features, self.encoding, data.locate)
        return np.where(bad, 0.0, values)

    def case_values(self, terms: Sequence[Term], data: ChoiceData, features: Features) -> np.ndarray:
        """`values[term, case]` of case-level terms."""
        values = [self.row_values(term, data, features)[data.starts[:-1]] for term in terms]
        return np.reshape(values, (len(terms), len(data.cases)))

    def market(self, data: ChoiceData) -> Market:
        """The data as one market with a consumer type per case."""
        features, positions = self.features(data), self.item_positions(data)
        for term in (*self.item_terms, *self.case_terms, *self.demographic_terms):
            self.row_values(term, data, features)
        shape = (len(data.cases), len(self.items))
        what = f"A market of {shape[0]:,} cases by {shape[1]:,} items"
        require_memory(3 * shape[0] * shape[1] * (len(features) + 1), what, "Pass a sample of the cases.")
        cells = (data.case_of_row, positions)
        available = np.zeros(shape, bool)
        available[cells] = True

        def grid(name: str) -> np.ndarray:
            values = features[name].astype(float)
            if name in self.consumer_features:
                return values[data.starts[:-1], None]
            # An item that is not on offer still needs numbers on which every term is finite.
            filler = np.full(shape[1], values[np.argmax(~data.is_outside)])
            filler[positions] = values
            full = np.repeat(filler[None], shape[0], axis=0)
            full[cells] = values
            return full

        grids = {name: grid(name) for name in features}
        prices = np.zeros(shape) if self.price is None else grids.pop(self.price)
        outside = None if self.outside is None else self.items[self.outside]
        return Market(self.items, prices, available=available, features=grids, weights=data.weights, outside=outside)


def bind_design(
    formula: str,
    data: ChoiceData,
    *,
    base: Any,
    demographics: Sequence[str],
    instruments: Sequence[str],
    endogenous: str | None,
    cluster: np.ndarray | None,
) -> Design:
    if not isinstance(data, ChoiceData):
        raise DataError(f"Expected ChoiceData, not {type(data).__name__}. Use ChoiceData.from_long or from_wide.")
    parts = parse_formula(formula)
    if len(parts) > 2:
        raise DataError(f"The formula {formula!r} has more than one bar. Write 'item terms | case terms'.")
    binder = (PartBinder if in_parts() else Binder)(data.frame, data.locate)
    if data.price is not None:
        binder.number(data.price, "price=")
    has_intercepts = all(() in part for part in parts)
    item_terms = binder.bind(parts[0], has_constant=True)
    case_terms = (INTERCEPT,) * has_intercepts + binder.bind(sum(parts[1:], ()), has_constant=has_intercepts)
    shifts = tuple((text, binder.bind(parse_formula(text)[0], has_constant=True)) for text in demographics)
    excluded = binder.bind(parse_formula(" + ".join(instruments))[0], has_constant=True) if instruments else ()
    if not item_terms and not case_terms:
        raise DataError(f"The formula {formula!r} has no terms.")
    suspect = data.price if endogenous is None else binder.number(endogenous, "endogenous=")

    items = tuple(data.items.tolist())
    outside = None if data.outside is None else items.index(data.outside)
    personal = term_columns([*case_terms, *(term for _, terms in shifts for term in terms)])
    if data.price in personal:
        raise DataError(f"The price {data.price!r} differs between items, so it belongs before the bar.")
    features = binder.encoding.features(data.frame, data.locate)
    unpriced = term_columns([term for term in item_terms if data.price not in columns_of(term.expression)])
    consumer_features = tuple(
        name
        for name, values in features.items()
        if name in personal or (name != data.price and not anywhere(_describes_items(values, data, name in unpriced)))
    )
    base = (outside or 0) if base is None else position(base, items, "item", "base=")
    design = Design(
        items, base, outside, data.price, binder.encoding, item_terms, case_terms, shifts, consumer_features
    )
    if not instruments:
        if endogenous is not None:
            raise DataError(f"endogenous={endogenous!r} needs instruments=.")
        return design
    if suspect is None or suspect not in term_columns(item_terms):
        raise DataError("instruments= needs the data's price=, or the column named by endogenous=, in the formula.")
    exogenous = tuple(term for term in item_terms if suspect not in columns_of(term.expression))
    inputs = (Term(suspect, ("column", suspect)), *excluded, *exogenous, *case_terms)
    features = design.features(data)
    columns = [design.row_values(term, data, features) for term in inputs]
    first_stage = fit_first_stage(inputs, len(excluded), len(case_terms), columns, data, outside, cluster)
    return dataclasses.replace(design, first_stage=first_stage)


def term_columns(terms: Sequence[Term]) -> frozenset[str]:
    return frozenset().union(*(columns_of(term.expression) for term in terms))


def _describes_items(values: np.ndarray, data: ChoiceData, stands_without_price: bool) -> bool:
    first = values[: data.starts[1]]
    if np.fmax.reduce(first) > np.fmin.reduce(first) or data.varies_within_case(values).any():
        return True
    # Blank on the outside good and used on its own, it is a feature that all the products share.
    return bool(stands_without_price and np.isnan(values[data.is_outside]).any())
