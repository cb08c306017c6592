"""The states and actions of a model, and where a panel's rows lie among them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from structural.dynamic.data import Column, Panel
from structural.errors import DataError, listing, require_count
from structural.numerics.memory import require_memory
from structural.storable import storable
from structural.tables.frames import position, spelling

_TRUTHS = {"false": 0, "no": 0, "n": 0, "true": 1, "yes": 1, "y": 1}


@storable
@dataclass(frozen=True, eq=False)
class Grid:
    """Every combination of the `variables`' values, the last varying fastest. Without `named`, there is only one."""

    variables: dict[str, np.ndarray]
    actions: tuple[Any, ...]
    named: bool

    @classmethod
    def of(cls, states: Any, actions: Any) -> "Grid":
        named = isinstance(states, Mapping)
        variables = {str(name): _values(name, own) for name, own in (states if named else {"state": states}).items()}
        labels = tuple(_values("actions", actions).tolist())
        if len(labels) < 2 or not variables:
            raise DataError("A model needs at least two actions and one state variable.")
        grid = cls(variables, labels, named)
        require_memory(40.0 * grid.size * len(labels), f"A model with {grid.size:,} states", "Use a coarser grid.")
        return grid

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values in self.variables.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def positions(self) -> dict[str, np.ndarray]:
        """Each variable's position among its own values, by state."""
        return dict(zip(self.variables, np.unravel_index(np.arange(self.size), self.shape), strict=True))

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {name: values[self.positions[name]] for name, values in self.variables.items()}

    @property
    def numeric_columns(self) -> dict[str, np.ndarray]:
        return {name: values.astype(float) for name, values in self.columns.items() if values.dtype.kind in "if"}

    @property
    def state(self) -> Any:
        """What a user's functions receive: an array over all states, or a dictionary of them."""
        return _State(self.columns) if self.named else self.columns["state"]

    @cached_property
    def index(self) -> pd.Index:
        index = pd.MultiIndex.from_product(list(self.variables.values()), names=list(self.variables))
        return index if index.nlevels > 1 else index.get_level_values(0)

    def stride(self, variable: str) -> int:
        return math.prod(self.shape[list(self.variables).index(variable) + 1 :])

    def describe(self, cells: np.ndarray) -> str:
        """The first few true cells of a mask by action and state, in words."""
        actions, states = np.nonzero(cells)
        pairs = [(self.actions[action], self.index[state]) for action, state in zip(actions[:4], states, strict=False)]
        return f"{cells.sum():,} of {cells.size:,} cells (action, state = {listing(pairs, 3)})"

    def by_action(self, given: Any, asker: str, default: Any = None) -> list[Any]:
        """A dictionary by action, or a list in their order, as a list."""
        if not isinstance(given, Mapping):
            if not hasattr(given, "__len__") or len(given) != len(self.actions):
                raise DataError(f"{asker} must give one entry for each of the actions {listing(self.actions)}.")
            return list(given)
        found = {position(label, self.actions, "action", asker): value for label, value in given.items()}
        if default is None and (missing := [a for i, a in enumerate(self.actions) if i not in found]):
            raise DataError(f"{asker} has no entry for the action {listing(missing)}. Give one for every action.")
        return [found.get(index, default) for index in range(len(self.actions))]

    def over_states(self, value: Any, asker: str, backend: Any = np) -> Any:
        if np.shape(value) not in ((), (1,), (self.size,)):
            raise DataError(
                f"{asker} must be a number, or an array with one for each of the {self.size:,} states, "
                f"not of shape {np.shape(value)}."
            )
        return backend.broadcast_to(value, (self.size,))

    def mass_at(self, states: Any) -> np.ndarray:
        """Equal shares in a list of states, or all in one. Each is a value, or a dictionary of values by variable."""
        if states is None:
            return np.eye(1, self.size)[0]
        is_one = isinstance(states, Mapping) or np.ndim(states) == 0
        given = [states] if is_one else states
        listed: list[Any] = [state if isinstance(state, Mapping) else {None: state} for state in given]
        found = []
        for name, values in self.variables.items():
            wanted = [state.get(name, state.get(None) if len(self.variables) == 1 else None) for state in listed]
            found.append(find(np.array(wanted), values))
            if not listed or (found[-1] < 0).any():
                raise DataError(
                    f"start= must give {name!r} one of its values ({listing(values)}), not {listing(wanted)}."
                )
        return np.bincount(np.ravel_multi_index(found, self.shape), minlength=self.size) / len(listed)

    def states_of(self, panel: Panel) -> np.ndarray:
        """Each row's state."""
        states = np.zeros(panel.order.size, np.int32)
        for variable, name in self.columns_in(panel).items():
            column, values = panel.states[name], self.variables[variable]
            found = find(column.labels.to_numpy(), values)
            if (found < 0).any():
                from_one = np.array_equal(values, np.arange(values.size)) and 0 not in found
                raise DataError(
                    f"Column {column.name!r} is off the grid in {panel.locate((found < 0)[column.codes])}: it holds "
                    f"{listing(column.labels[found < 0], 3)}, and the model's {len(values):,} values run from "
                    f"{listing(values[:1])} to {listing(values[-1:])}. Round or cap the column, or widen states=."
                    + " If it counts from 1, subtract 1."
                    * from_one
                )
            states += (found * self.stride(variable)).astype(np.int32)[column.codes]
        return states

    def columns_in(self, panel: Panel) -> dict[str, str]:
        """The panel's name for each state variable."""
        names = list(panel.states)
        if len(names) != len(self.variables):
            raise DataError(
                f"The model's state variables are {listing(self.variables)}, but the data have {listing(names)}. "
                "Pass a column for each variable in DecisionData(state=[...])."
            )
        if len(names) == 1:
            return dict.fromkeys(self.variables, names[0])
        return {name: names[position(name, names, "state variable", "The model")] for name in self.variables}

    def actions_of(self, panel: Panel) -> np.ndarray:
        """Each row's action. Numbers count from 0 where the model's actions are words."""
        column: Column = panel.action
        known = np.array(self.actions)
        found = find(column.labels.to_numpy(), known)
        if (found < 0).all() and known.dtype.kind == "U":
            found = find(column.labels.to_numpy(), np.arange(known.size))
        if (found < 0).any():
            raise DataError(
                f"Column {column.name!r} holds {listing(column.labels[found < 0], 3)} in "
                f"{panel.locate((found < 0)[column.codes])}, but the model's actions are {listing(self.actions, 10)}. "
                "Use these labels, or their positions from 0."
            )
        return found.astype(np.int32)[column.codes]


class _State(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> Any:
        return self[list(self)[position(name, self, "state variable", "A function of the state")]]


def find(wanted: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The position of each wanted label among `values`, or -1. Numbers may be off by rounding, words by case."""
    if values.dtype.kind == "U":
        exact = {label: place for place, label in enumerate(values.tolist())}
        loose = {spelling(label): place for label, place in exact.items()}
        return np.array([exact.get(label, loose.get(spelling(label), -1)) for label in wanted.tolist()], int)
    if wanted.dtype.kind not in "biuf":
        wanted = pd.to_numeric([_TRUTHS.get(spelling(label), str(label)) for label in wanted], errors="coerce")
    order = np.argsort(values)
    ranked = values[order].astype(float)
    nearest = np.searchsorted((ranked[1:] + ranked[:-1]) / 2, wanted)
    spacing = np.diff(ranked).min() if ranked.size > 1 else 1.0
    return np.where(np.abs(ranked[nearest] - wanted) <= 1e-3 * spacing, order[nearest], -1)


def _values(name: Any, given: Any) -> np.ndarray:
    if np.ndim(given) == 0 and not isinstance(given, range):
        require_count("states" if name == "state" else str(name), given, 1)
        require_memory(10.0 * given, f"A model with {given:,} states", "Use a coarser grid.")
        return np.arange(given)
    values = np.array(given if hasattr(given, "dtype") else list(given))
    values = values.astype({"b": int, "i": int, "u": int, "f": float}.get(values.dtype.kind, str))
    is_finite = values.dtype.kind != "f" or np.isfinite(values).all()
    if values.ndim != 1 or not values.size or np.unique(values).size < values.size or not is_finite:
        raise DataError(f"{name!r} must be a count, or a flat list of distinct numbers or labels.")
    return values
