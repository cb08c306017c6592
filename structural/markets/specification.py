"""A model bound to the columns of some data: its terms, the parameter vector's layout, and the summary's rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from structural.errors import DataError, listing
from structural.inference.estimates import Variable
from structural.storable import storable
from structural.tables.expressions import columns_of, degree_in
from structural.tables.formulas import Encoding, Term
from structural.tables.frames import position


@storable
@dataclass(frozen=True)
class Specification:
    """The vector holds, in order: `linear` coefficients, the `log_means` of lognormal tastes, demographic `shifts`,
    the Cholesky entries of the tastes' `spreads`, the logs of the nests' `lambdas`, and `costs` coefficients.

    Attributes:
        tastes: The terms whose coefficients differ between consumers; first those with a random part.
        signs: For each taste with a random part: 0 if normal, and 1 or -1 if lognormal.
        shifts: Pairs of a taste and a demographic term.
        nests: The nests' labels. `shared` gives them one parameter.
        symmetric: Whether the nodes are, so that the sign of a spread means nothing.
        absorbed: The tastes whose mean is hidden in the fixed effects.
    """

    price: str | None
    encoding: Encoding
    linear: tuple[Term, ...]
    tastes: tuple[Term, ...] = ()
    signs: tuple[int, ...] = ()
    correlated: bool = False
    agent_encoding: Encoding = Encoding()  # noqa: RUF009
    demographics: tuple[Term, ...] = ()
    shifts: tuple[tuple[int, int], ...] = ()
    nests: tuple[Any, ...] = ()
    shared: bool = True
    bounded: bool = True
    costs: tuple[Term, ...] | None = None
    log_costs: bool = False
    symmetric: bool = True
    absorbed: tuple[Term, ...] = ()

    def __post_init__(self) -> None:
        counts = Counter(self.names) | Counter(variable.name for variable, _ in self._variables)
        if clashes := [name for name, count in counts.items() if count > 1]:
            raise DataError(f"The model has two parameters named {listing(clashes)}. Remove or rename one of them.")

    @cached_property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each Cholesky entry."""
        rows, columns = np.tril_indices(len(self.signs))
        kept = (rows == columns) | self.correlated
        return rows[kept], columns[kept]

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        tastes = [term.name for term in self.tastes]
        spreads = [
            f"{'log_sd' if self.signs[row] else 'sd'}[{tastes[row]}]"
            if row == column
            else f"corr[{tastes[column]}, {tastes[row]}]"
            for row, column in zip(*self.entries, strict=True)
        ]
        return {
            "linear": [term.name for term in self.linear],
            "log_means": [f"log_mean[{name}]" for name, sign in zip(tastes, self.signs, strict=False) if sign],
            "shifts": [f"{tastes[taste]}:{self.demographics[term].name}" for taste, term in self.shifts],
            "spreads": spreads,
            "lambdas": ["lambda"] * bool(self.nests) if self.shared else [f"lambda[{nest}]" for nest in self.nests],
            "costs": [f"cost[{term.name}]" for term in self.costs or ()],
        }

    @cached_property
    def names(self) -> list[str]:
        """A name for each place in the vector. Cholesky entries take the name of the row that they mostly decide."""
        return [name for names in self._names.values() for name in names]

    @cached_property
    def places(self) -> dict[str, np.ndarray]:
        """Where each part of the vector is. `sds` are the diagonal entries among the `spreads`."""
        ends = np.cumsum([len(names) for names in self._names.values()])
        places = dict(zip(self._names, np.split(np.arange(self.size), ends[:-1]), strict=True))
        return places | {"sds": places["spreads"][np.equal(*self.entries)]}

    @property
    def size(self) -> int:
        return len(self.names)

    def involves_price(self, term: Term) -> bool:
        return self.price in columns_of(term.expression)

    @property
    def price_terms(self) -> list[Term]:
        return list(filter(self.involves_price, (*self.linear, *self.tastes)))

    @property
    def money_is_linear(self) -> bool:
        """Whether each consumer has one marginal utility of money, whatever the item and its price."""
        expressions = [term.expression for term in self.price_terms]
        return all(len(columns_of(e)) == 1 == degree_in(e, str(self.price)) for e in expressions) and bool(expressions)

    @cached_property
    def searched(self) -> np.ndarray:
        """The places that the moments are not linear in. With a cost side, price coefficients are among them."""
        priced = [self.costs is not None and self.involves_price(term) for term in self.linear]
        others = (self.places[part] for part in ("log_means", "shifts", "spreads", "lambdas"))
        return np.concatenate([np.flatnonzero(priced), *others])

    @cached_property
    def loadings(self) -> np.ndarray:
        """The place of each taste's coefficient on each node, each demographic and a constant; `size` for none."""
        nodes, places = len(self.signs), self.places
        table = np.full((len(self.tastes), nodes + len(self.demographics) + 1), self.size)
        table[self.entries], table[np.flatnonzero(self.signs), -1] = places["spreads"], places["log_means"]
        for place, (taste, term) in zip(places["shifts"], self.shifts, strict=True):
            table[taste, nodes + term] = place
        return table

    @cached_property
    def upper(self) -> np.ndarray:
        return np.where(np.isin(np.arange(self.size), self.places["lambdas"]) & self.bounded, 0.0, np.inf)

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable, _ in self._variables]

    @cached_property
    def reported(self) -> np.ndarray:
        """The place in the vector behind each row of the summary."""
        return np.array([place for _, places in self._variables for place in places], int)

    @cached_property
    def _variables(self) -> list[tuple[Variable, list[int]]]:
        def scalars(part: str) -> list[tuple[Variable, list[int]]]:
            return [(Variable(self.names[place]), [place]) for place in self.places[part]]

        def labelled(name: str, axis: str, part: str) -> list[tuple[Variable, list[int]]]:
            places = [place for place in self.places[part] if self.names[place].startswith(f"{name}[")]
            labels = tuple(self.names[place][len(name) + 1 : -1] for place in places)
            return [(Variable(name, ((axis, labels),)), places)] if places else []

        return [
            *scalars("linear"),
            *labelled("sd", "normal_taste", "spreads"),
            *labelled("log_mean", "lognormal_taste", "log_means"),
            *labelled("log_sd", "lognormal_taste", "spreads"),
            *labelled("corr", "taste_pair", "spreads"),
            *scalars("shifts"),
            *(scalars("lambdas") if self.shared else labelled("lambda", "nest", "lambdas")),
            *labelled("cost", "cost_term", "costs"),
        ]

    def cholesky(self, vectors: np.ndarray) -> np.ndarray:
        factor = np.zeros((*vectors.shape[:-1], len(self.signs), len(self.signs)))
        factor[..., *self.entries] = vectors[..., self.places["spreads"]]
        return factor

    def interpretable(self, vectors: np.ndarray) -> np.ndarray:
        """Rows of vectors, with dissimilarities, standard deviations and correlations in place of what codes them."""
        values, factor, (rows, columns) = vectors.copy(), self.cholesky(vectors), self.entries
        values[:, self.places["lambdas"]] = np.exp(values[:, self.places["lambdas"]])
        spread = np.linalg.norm(factor, axis=2)
        products = (factor[:, rows] * factor[:, columns]).sum(axis=2) / np.maximum(
            spread[:, rows] * spread[:, columns], 1e-300
        )
        spread = spread if self.symmetric else np.copysign(spread, vectors[:, self.places["sds"]])
        values[:, self.places["spreads"]] = np.where(rows == columns, spread[:, rows], products)
        return values

    def report(self, vectors: np.ndarray) -> np.ndarray:
        """Rows of vectors as rows of the summary's values."""
        return self.interpretable(vectors)[:, self.reported]

    def vector(self, rows: Mapping[str, float], asker: str, default: np.ndarray | None = None) -> np.ndarray:
        """The vector with these summary rows. Those left out come from `default`; without one, only `corr` may be."""
        values = np.full(self.size, np.nan) if default is None else self.interpretable(default[None])[0]
        if default is None:
            values[np.setdiff1d(self.places["spreads"], self.places["sds"])] = 0.0
        if not hasattr(rows, "items"):
            raise DataError(f"{asker} maps rows of the summary to numbers, as in {{{self.names[-1]!r}: 0.5}}.")
        for name, value in rows.items():
            values[position(name, self.names, "parameter", asker)] = value if isinstance(value, Real) else np.nan
        if (missing := ~np.isfinite(values)).any():
            raise DataError(f"{asker} needs a finite value for {listing(np.array(self.names)[missing], 20)}.")
        if (values[self.places["lambdas"]] <= 0).any():
            raise DataError(f"{asker} gives a lambda that is not positive.")
        values[self.places["lambdas"]] = np.log(values[self.places["lambdas"]])
        spread, correlation = values[self.places["sds"]], np.tril(self.cholesky(values), -1)
        correlation += correlation.T + np.eye(spread.size)
        if np.linalg.eigvalsh(correlation).min(initial=1.0) < -1e-9:
            raise DataError(f"{asker} gives correlations that no distribution has.")
        factor = np.abs(spread)[:, None] * np.linalg.cholesky(
            correlation + 2e-9 * (1 - np.eye(spread.size)) * -correlation
        )
        values[self.places["spreads"]] = (factor * np.where(spread < 0, -1.0, 1.0))[self.entries]
        return values
