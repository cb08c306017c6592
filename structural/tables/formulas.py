"""Formulas: from text to terms, and from a table to the features that the terms read."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from structural.errors import DataError, listing, show
from structural.storable import storable
from structural.tables.expressions import Expression, columns_of, evaluate, parse_expression
from structural.tables.frames import column_name, position, spelling
from structural.tables.values import Locator, as_labels, as_numbers, is_categorical, refuse_missing

MAX_LEVELS = 1000

# A parsed term is a product of factors, each with the text that the user wrote. The empty product is the intercept.
ParsedTerm = tuple[tuple[str, Expression], ...]


@storable
@dataclass(frozen=True)
class Term:
    """One column of a design matrix."""

    name: str
    expression: Expression


def parse_formula(text: str) -> tuple[tuple[ParsedTerm, ...], ...]:
    """The terms of each part between bars, in the order written, an intercept included unless removed."""
    if not isinstance(text, str) or not text.strip():
        raise DataError(f"A formula is text such as 'price + feat', not {text!r}.")
    return _parse(text)


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> tuple[tuple[ParsedTerm, ...], ...]:
    try:
        formula = Formula(text, _ordering="none")
    except (FormulaicError, SyntaxError, ValueError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise DataError(f"The formula {text!r} cannot be read: {reason} Put `backticks` around odd names.") from None
    if hasattr(formula, "lhs"):
        raise DataError(f"The formula {text!r} has a left-hand side. The data name the outcome; drop the '~' part.")

    tokens = [token.token for token in tokenize(text)]
    for before, token in itertools.pairwise(tokens):
        if token == "/" or (token in ("**", "^") and before != ")"):
            raise DataError(
                f"In the formula {text!r}, {token} is not arithmetic. Write I(price**2) or I(price / income)."
            )

    def factor(source: Any) -> tuple[str, Expression]:
        is_name = source.eval_method.value == "lookup"
        return source.expr, ("column", source.expr) if is_name else parse_expression(source.expr)

    parts = formula.root if type(formula).__name__ == "StructuredFormula" else (formula,)
    return tuple(
        tuple(tuple(factor(source) for source in term.factors if source.expr != "1") for term in part) for part in parts
    )


def indicator_name(column: str, level: Any) -> str:
    return f"{column}[{level}]"


@storable
@dataclass(frozen=True)
class Encoding:
    """The columns that some terms read, and the categories that were seen when the terms were bound."""

    numeric: tuple[str, ...] = ()
    categorical: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.numeric, *dict(self.categorical)]))

    def source(self, feature: str) -> str:
        """The column behind a feature."""
        for column, levels in self.categorical:
            if any(indicator_name(column, level) == feature for level in levels):
                return column
        return feature

    def features(self, frame: pd.DataFrame, locate: Locator) -> dict[str, np.ndarray]:
        """Each numeric column, and a 0/1 column for each category. Missing values are NaN."""
        found = {name: as_numbers(frame[column_name(frame, name, "The model")], locate) for name in self.numeric}
        for name, levels in self.categorical:
            column = frame[column_name(frame, name, "The model")]
            codes, labels = as_labels(column, locate, fold_case=True, allow_missing=True)
            known = {spelling(level): index for index, level in enumerate(levels)}
            codes = np.array([*(known.get(spelling(label), -2) for label in labels), -1])[codes]
            if (unseen := codes == -2).any():
                raise DataError(
                    f"Column {name!r} holds {listing(column[unseen].unique())} in {locate(unseen, name)}, which the "
                    f"model has no coefficient for. It knows {listing(levels, 10)}. Recode these values, or fit "
                    "the model on data that include them."
                )
            for index, level in enumerate(levels):
                found[indicator_name(name, level)] = np.where(codes < 0, np.nan, codes == index).astype(np.float16)
        return found


@dataclass
class Binder:
    """Turns parsed terms into design columns for one table, and records the `Encoding` they need."""

    frame: pd.DataFrame
    locate: Locator
    _numeric: dict[str, None] = field(default_factory=dict)
    _levels: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    @property
    def encoding(self) -> Encoding:
        return Encoding(tuple(self._numeric), tuple(self._levels.items()))

    def bind(self, parsed: tuple[ParsedTerm, ...], *, has_constant: bool) -> tuple[Term, ...]:
        """The columns of every term but the intercept.

        A categorical factor loses its first level when the term without that factor is in the model, as in R.
        """
        present = {frozenset(text for text, _ in term) for term in parsed if term}
        terms = []
        for term in filter(None, parsed):
            choices = []
            for text, expression in term:
                rest = frozenset(other for other, _ in term) - {text}
                choices.append(self._columns(text, expression, drop_first=rest in present if rest else has_constant))
            has_constant = has_constant or (len(term) == 1 and len(choices[0]) > 1)
            for factors in itertools.product(*choices):
                product = functools.reduce(lambda a, b: ("multiply", a, b), (f.expression for f in factors))
                terms.append(Term(":".join(factor.name for factor in factors), product))
        return tuple(terms)

    def number(self, wanted: str, asker: str) -> str:
        """Register a numeric column, and return its name in the table."""
        name = column_name(self.frame, wanted, asker)
        self._numeric[name] = None
        return name

    def _columns(self, text: str, expression: Expression, *, drop_first: bool) -> list[Term]:
        forced = expression[0] == "C" and expression[1][0] == "column"
        if forced or expression[0] == "column":
            name = column_name(self.frame, (expression[1] if forced else expression)[1], "The formula")
            if forced or (name not in self._numeric and self._is_categorical(name)):
                levels, prefix = self._categories(name), "T." if drop_first else ""
                if drop_first and len(levels) < 2:
                    raise DataError(f"Column {name!r} holds only {listing(levels)}. Remove it from the formula.")
                return [
                    Term(f"{text}[{prefix}{level}]", ("column", indicator_name(name, level)))
                    for level in levels[drop_first:]
                ]
        return [Term(text, self._resolve(expression))]

    def _is_categorical(self, name: str) -> bool:
        return is_categorical(self.frame[name])

    def _labels(self, name: str) -> pd.Index:
        return as_labels(self.frame[name], self.locate, fold_case=True, allow_missing=True)[1]

    def _moments(self, values: np.ndarray) -> tuple[int, float, float]:
        return (values.size, values.mean(), values.std(ddof=1)) if values.size > 1 else (values.size, 0.0, 0.0)

    def _categories(self, name: str) -> tuple[Any, ...]:
        labels = self._labels(name)
        if len(labels) > MAX_LEVELS:
            raise DataError(
                f"Column {name!r} has {len(labels):,} categories, such as {listing(labels, 3)}; the limit is "
                f"{MAX_LEVELS:,}. Group them, or convert the column if it is meant to hold numbers."
            )
        self._levels[name] = tuple(labels.tolist())
        return self._levels[name]

    def _resolve(self, expression: Expression) -> Expression:
        operation, *operands = expression
        if operation == "number":
            return expression
        if operation == "column":
            return ("column", self.number(operands[0], "The formula"))
        if operation == "is":
            name = column_name(self.frame, operands[0][1], "The formula")
            levels = self._categories(name)
            return ("column", indicator_name(name, levels[position(operands[1], levels, "category", "The formula")]))
        if operation == "C":
            raise DataError("C() takes the name of one column, and cannot stand inside another function.")
        inner = tuple(self._resolve(operand) for operand in operands)
        if operation not in ("center", "scale"):
            return (operation, *inner)
        with np.errstate(all="ignore"):
            values = evaluate(inner[0], self.encoding.features(self.frame, self.locate), np)
        count, mean, spread = self._moments(np.atleast_1d(values)[np.isfinite(np.atleast_1d(values))])
        if count < 2:
            raise DataError(f"{operation}() of {listing(columns_of(inner[0]))} has no finite values to work with.")
        centred = ("subtract", inner[0], ("number", float(mean)))
        return centred if operation == "center" else ("divide", centred, ("number", float(spread) or 1.0))


def term_values(term: Term, features: Mapping[str, np.ndarray]) -> np.ndarray:
    """A term's values in NumPy. Those that are not finite are left for the caller to report."""
    with np.errstate(all="ignore"):
        return evaluate(term.expression, features, np)


def refuse_term(
    term: Term, bad: np.ndarray, features: Mapping[str, np.ndarray], encoding: Encoding, locate: Locator
) -> NoReturn:
    """Explain why a term is not finite on the `bad` rows: a missing input, or arithmetic such as `log(0)`."""
    for feature in sorted(columns_of(term.expression)):
        if (missing := bad & ~np.isfinite(features[feature])).any():
            refuse_missing(encoding.source(feature), missing, locate)
    raise DataError(
        f"The term {show(term.name)} is not finite in {locate(bad, None)}, as when the log of zero is taken. "
        "Correct these values or change the term."
    )
