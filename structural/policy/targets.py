"""A policy, however it was given, as each action's probability in each row of a log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError, listing, show, suggestion
from structural.numerics.memory import require_memory
from structural.tables.columns import read_numbers
from structural.tables.frames import match
from structural.tables.values import row_locator


def read_target(target: Any, frame: pd.DataFrame, actions: tuple[Any, ...], argument: str) -> pd.DataFrame:
    """A column for each action that the policy may take, under its own label for it."""
    if hasattr(target, "probabilities") and hasattr(target, "choose"):
        target = target.probabilities(frame)
    elif hasattr(target, "assign") and hasattr(target, "covariates"):
        target = target.assign(frame[[name for name in target.covariates if name in frame.columns]])
    elif callable(target):
        target = target(frame)
    if type(target).__module__.startswith("polars"):
        target = target.to_pandas()
    if isinstance(target, Mapping):
        if not all(np.ndim(value) == 0 or len(value) == len(frame) for value in target.values()):
            raise DataError(f"{argument}= must give each action one probability, or one for each row of the log.")
        target = pd.DataFrame(
            {action: _beside(value, frame, argument) for action, value in target.items()}, frame.index
        )
    elif types.is_scalar(target):
        if match(target, actions) is None and target not in frame.columns:
            known = suggestion(target, actions)
            raise DataError(f"{argument}={show(target)} is no column, and an action that the log never took. {known}")
        target = frame[target] if match(target, actions) is None else np.full(len(frame), target)
    elif not types.is_list_like(target):
        raise DataError(f"{argument}= takes actions, their probabilities or a policy, not {type(target).__name__}.")
    target = _beside(target, frame, argument)
    return _indicators(target, frame, argument) if np.ndim(target) == 1 else _checked(target, frame, actions, argument)


def with_actions_of(actions: tuple[Any, ...], tables: list[pd.DataFrame]) -> tuple[Any, ...]:
    """The log's actions, and then any others that the tables give a probability."""
    known = list(actions)
    for table in tables:
        known += [label for label in table.columns[table.any()] if match(label, known) is None]
    return tuple(known)


def by_action(table: pd.DataFrame, actions: tuple[Any, ...]) -> np.ndarray:
    matrix = np.zeros((len(table), len(actions)))
    for label, column in table.items():
        if (place := match(label, actions)) is not None:
            matrix[:, place] += column.to_numpy()
    return matrix


def read_predictions(given: Any, frame: pd.DataFrame, actions: tuple[Any, ...], needed: np.ndarray) -> np.ndarray:
    """Rows by actions, from a table with a column for each action, or a mapping from each to a number or a column."""
    if isinstance(given, pd.Series):
        given = given.to_dict()
    if isinstance(given, Mapping):
        given = {key: frame.get(value, value) if isinstance(value, str) else value for key, value in given.items()}
        given = pd.DataFrame({key: _beside(value, frame, "predictions") for key, value in given.items()}, frame.index)
    table = _numbers(_beside(given, frame, "predictions"), actions, "predictions")
    if absent := [actions[place] for place in np.flatnonzero(needed) if match(actions[place], table.columns) is None]:
        raise DataError(f"predictions= lacks the actions {listing(absent)}, which the policy takes. Add them.")
    return by_action(table, actions)


def _beside(values: Any, frame: pd.DataFrame, argument: str) -> Any:
    """The values in the order of the log's rows. Pandas objects are matched by their index."""
    if types.is_scalar(values):
        return values
    if len(values) != len(frame):
        raise DataError(f"{argument}= has {len(values):,} rows and the log has {len(frame):,}. Give one for each row.")
    if not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(frame.index):
        return values
    if values.index.is_unique and frame.index.is_unique and frame.index.isin(values.index).all():
        return values.loc[frame.index]
    if not values.index.equals(pd.RangeIndex(len(frame))):
        raise DataError(f"{argument}= and the log are indexed differently. Give them the same index, or pass an array.")
    return values.set_axis(frame.index)


def _indicators(chosen: Any, frame: pd.DataFrame, argument: str) -> pd.DataFrame:
    codes, labels = pd.factorize(pd.Series(chosen))
    if (codes < 0).any():
        raise DataError(f"{argument}= names no action in {row_locator(frame.index)(codes < 0, '')}. Fill these in.")
    remedy = "It takes actions, or a table with a column of probabilities for each action."
    require_memory(4 * len(codes) * len(labels), f"{argument}= with {len(labels):,} different actions", remedy)
    return pd.DataFrame(1.0 * (codes[:, None] == np.arange(len(labels))), columns=list(labels))


def _numbers(given: Any, actions: tuple[Any, ...], argument: str) -> pd.DataFrame:
    if not isinstance(given, pd.DataFrame):
        if np.shape(given)[1:] != (len(actions),):
            raise DataError(f"{argument}= needs a column for each of the {len(actions)} actions {listing(actions)}.")
        given = pd.DataFrame(given, columns=list(actions))
    if given.columns.has_duplicates:
        raise DataError(f"{argument}= has more than one column for an action. Keep one.")
    return pd.DataFrame({label: read_numbers(given, label) for label in given.columns})


def _checked(given: Any, frame: pd.DataFrame, actions: tuple[Any, ...], argument: str) -> pd.DataFrame:
    table = _numbers(given, actions, argument)
    if (bad := ((table < 0).any(axis=1) | ((table.sum(axis=1) - 1).abs() > 1e-3)).to_numpy()).any() or table.empty:
        raise DataError(
            f"The probabilities of {argument}= are negative or do not sum to 1 in {row_locator(frame.index)(bad, '')}."
        )
    return table.div(table.sum(axis=1), axis=0)
