"""A design and a layout together, and the translation between the parameter vector and the summary's rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from structural.choice.design import Design
from structural.choice.layout import Layout
from structural.errors import DataError, listing
from structural.inference.estimates import Variable
from structural.storable import storable
from structural.tables.frames import position


@storable
@dataclass(frozen=True)
class Specification:
    """A model bound to the columns and items of some data. `nest_labels` is empty if the nests share a parameter."""

    design: Design
    layout: Layout
    nest_labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        rows = [row for variable, _ in self._variables for row in variable.rows]
        counts = Counter(rows) | Counter(variable.name for variable, _ in self._variables)
        if clashes := [name for name, count in counts.items() if count > 1]:
            raise DataError(f"The model has two parameters named {listing(clashes)}. Remove or rename one of them.")

    @cached_property
    def taste_names(self) -> list[str]:
        return [self.design.coefficient_names[column] for column in self.layout.random.columns]

    @cached_property
    def names(self) -> list[str]:
        """A name for each place in the vector. Cholesky entries take the name of the row that they mostly decide."""
        names, layout = self.design.coefficient_names, self.layout
        if layout.nests is not None:
            names += [f"lambda[{label}]" for label in self.nest_labels] or ["lambda"]
        if (tastes := layout.tastes) is not None:
            for column, sign in zip(tastes.columns, tastes.signs, strict=True):
                names[column] = f"log_mean[{names[column]}]" if sign else names[column]
            terms = self.design.demographic_terms
            names += [f"{self.taste_names[taste]}:{terms[term].name}" for taste, term in tastes.shifts]
            for row, column in zip(*tastes.entries, strict=True):
                spread = f"{'log_sd' if tastes.signs[row] else 'sd'}[{self.taste_names[row]}]"
                names.append(spread if row == column else f"corr[{self.taste_names[column]}, {self.taste_names[row]}]")
        return names

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable, _ in self._variables]

    @cached_property
    def reported(self) -> np.ndarray:
        """The place in the vector behind each row of the summary."""
        return np.concatenate([places for _, places in self._variables])

    @cached_property
    def _variables(self) -> list[tuple[Variable, list[int]]]:
        design, layout, tastes = self.design, self.layout, self.layout.tastes
        logged = [] if tastes is None else [c for c, sign in zip(tastes.columns, tastes.signs, strict=True) if sign]
        found: list[tuple[Variable, list[int]]] = []

        def add(name: str, axis: str, labelled: Mapping[Any, int]) -> None:
            if labelled:
                found.append((Variable(name, ((axis, tuple(labelled)),)), list(labelled.values())))

        def add_scalars(places: range) -> None:
            found.extend((Variable(self.names[place]), [place]) for place in places if place not in logged)

        add_scalars(range(layout.item_terms - layout.first_stage))
        for index, term in enumerate(design.case_terms):
            first = layout.item_terms + index * (layout.items - 1)
            kept = {item: first + at for at, item in enumerate(design.other_items) if first + at not in logged}
            add(term.name, "item" if len(kept) == layout.items - 1 else f"{term.name}_item", kept)
        if self.nest_labels:
            add("lambda", "nest", {label: layout.coefficients + at for at, label in enumerate(self.nest_labels)})
        elif layout.nests is not None:
            add_scalars(range(layout.coefficients, layout.size))
        if tastes is not None:
            first = layout.coefficients + len(tastes.shifts)
            add_scalars(range(layout.coefficients, first))
            entries = {pair: first + at for at, pair in enumerate(zip(*tastes.entries, strict=True))}
            named = list(enumerate(self.taste_names))
            add("sd", "normal_taste", {name: entries[k, k] for k, name in named if not tastes.signs[k]})
            add("log_mean", "lognormal_taste", {name: tastes.columns[k] for k, name in named if tastes.signs[k]})
            add("log_sd", "lognormal_taste", {name: entries[k, k] for k, name in named if tastes.signs[k]})
            add("corr", "taste_pair", {self.names[at][5:-1]: at for (i, j), at in entries.items() if i != j})
        return found

    def interpretable(self, vectors: np.ndarray) -> np.ndarray:
        """Rows of vectors, with dissimilarities, standard deviations and correlations in place of what codes them."""
        values, layout = vectors.copy(), self.layout
        if layout.nests is not None:
            values[:, layout.coefficients :] = np.exp(values[:, layout.coefficients :])
        if (tastes := layout.tastes) is not None:
            rows, columns = tastes.entries
            cholesky = np.zeros((len(values), tastes.count, tastes.count))
            cholesky[:, rows, columns] = values[:, -rows.size :]
            covariance = cholesky @ cholesky.swapaxes(1, 2)
            spread = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
            correlation = covariance[:, rows, columns] / np.maximum(spread[:, rows] * spread[:, columns], 1e-300)
            values[:, -rows.size :] = np.where(rows == columns, spread[:, rows], correlation)
        return values

    def report(self, vectors: np.ndarray) -> np.ndarray:
        """Rows of vectors as rows of the summary's values."""
        return self.interpretable(vectors)[:, self.reported]

    def vector(self, rows: Mapping[str, float], asker: str, default: np.ndarray | None = None) -> np.ndarray:
        """The vector with these summary rows. Those left out come from `default`; without one, only `corr` may be."""
        layout = self.layout
        values = np.full(layout.size, np.nan) if default is None else self.interpretable(default[None])[0]
        known = [self.names[place] for place in self.reported]
        for name, value in dict(rows).items():
            values[self.reported[position(name, known, "parameter", asker)]] = value
        optional = layout.held | np.array([name.startswith("corr[") for name in self.names])
        values = np.where(optional & np.isnan(values), 0.0, values)
        if (missing := ~np.isfinite(values)).any():
            raise DataError(f"{asker} needs a finite value for {listing(np.array(self.names)[missing], 20)}.")
        if layout.nests is not None:
            if (values[layout.coefficients :] <= 0).any():
                raise DataError(f"{asker} gives a lambda that is not positive.")
            values[layout.coefficients :] = np.log(values[layout.coefficients :])
        if (tastes := layout.tastes) is not None:
            row, column = tastes.entries
            correlation = np.eye(tastes.count)
            correlation[row, column] = correlation[column, row] = np.where(row == column, 1.0, values[-row.size :])
            if np.linalg.eigvalsh(correlation)[0] <= 0 or (values[-row.size :][row == column] < 0).any():
                raise DataError(f"{asker} gives a negative sd, or correlations that no distribution has.")
            cholesky = values[-row.size :][row == column, None] * np.linalg.cholesky(correlation)
            values[-row.size :] = cholesky[row, column]
        return values
