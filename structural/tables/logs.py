"""Logs of decisions: the action taken, its probability and its reward."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError, listing
from structural.tables.columns import read_numbers
from structural.tables.frames import column_name, match, position
from structural.tables.values import as_labels, row_locator

DECISION, ARM, REWARD, PROPENSITY = "decision", "arm", "reward", "propensity"
_BY_ARM = re.compile(r"propensity\[(.*)\]", re.DOTALL)
# In a frame's `attrs`, which outlive a selection of its columns. The columns outlive a CSV file.
_FEATURES = "bandit_features"


def is_reserved(name: str) -> bool:
    return name in (DECISION, ARM, REWARD, PROPENSITY) or bool(_BY_ARM.fullmatch(name))


def bandit_log(
    numbers: np.ndarray,
    contexts: pd.DataFrame,
    labels: Sequence[Any],
    arms: np.ndarray,
    rewards: np.ndarray,
    chances: np.ndarray,
) -> pd.DataFrame:
    """The table that `is_bandit_log` recognises. `arms` are positions among the `labels`."""
    own = {ARM: pd.Index(labels)[arms], REWARD: rewards, PROPENSITY: chances[np.arange(len(arms)), arms]}
    by_arm = pd.DataFrame(chances, columns=[f"{PROPENSITY}[{label}]" for label in labels])
    log = pd.concat([pd.DataFrame({DECISION: numbers}), contexts, pd.DataFrame(own), by_arm], axis=1)
    log.attrs[_FEATURES] = list(contexts.columns)
    return log


def is_bandit_log(frame: pd.DataFrame) -> bool:
    """Whether an agent wrote these rows, so that each one's arm depended on the rewards before it."""
    return _FEATURES in frame.attrs or (DECISION in frame.columns and any(map(_BY_ARM.fullmatch, frame.columns)))


def feature_names(frame: pd.DataFrame) -> list[str]:
    """The context of a bandit's log. A column that was added later may have been measured after the decision."""
    names = list(frame.columns)
    between = names[names.index(DECISION) + 1 : names.index(ARM)]
    known = frame.attrs.get(_FEATURES, between)
    return [name for name in known if name in names and not is_reserved(name)]


def read_propensity(frame: pd.DataFrame, given: Any) -> np.ndarray:
    """The probability of the action that each row took, from a column or one number."""
    if isinstance(given, Real):
        values, name = np.full(len(frame), float(given)), "propensity="
    else:
        values, name = read_numbers(frame, column := column_name(frame, given, "propensity=")), f"Column {column!r}"
    if (bad := ~((values > 0) & (values <= 1 + 1e-9))).any():
        raise DataError(
            f"{name} is {listing(np.unique(values[bad]), 3)} in {row_locator(frame.index)(bad, name)}. An action that "
            "was taken had a probability above 0 and at most 1. Correct these values; do not round small ones."
        )
    return values


@dataclass(frozen=True, eq=False)
class Assignments:
    """What was done in each row, and how likely it was.

    Attributes:
        actions: Their labels.
        taken: Each row's action, as a position.
        propensity: Its probability.
        chances: Rows by actions, if the log has every action's probability.
    """

    actions: tuple[Any, ...]
    taken: np.ndarray
    propensity: np.ndarray
    chances: np.ndarray | None

    @classmethod
    def read(cls, frame: pd.DataFrame, action: str, propensity: Any) -> "Assignments":
        """`propensity` is a column or a number, or a mapping from each action to one. None finds the usual columns."""
        codes, seen = as_labels(frame[action], row_locator(frame.index), fold_case=False)
        if propensity is None or (isinstance(propensity, str) and propensity == PROPENSITY):
            propensity = _columns_by_arm(frame, types.is_numeric_dtype(seen)) or PROPENSITY
            if PROPENSITY in frame.columns:
                read_propensity(frame, PROPENSITY)
        if not isinstance(propensity, Mapping):
            return cls(tuple(seen.tolist()), codes.astype(int), read_propensity(frame, propensity), None)
        if unlisted := [label for label in seen if match(label, propensity) is None]:
            raise DataError(f"The actions {listing(unlisted)} were taken, but no propensity is given for them.")
        taken = np.array([position(label, propensity, "action", action) for label in seen])[codes]
        chances = np.column_stack([_column_or_number(frame, given) for given in propensity.values()])
        if (bad := ~((chances >= 0).all(axis=1) & (np.abs(chances.sum(axis=1) - 1) < 1e-3))).any():
            raise DataError(
                f"The actions' propensities are negative or do not sum to 1 in {row_locator(frame.index)(bad, '')}. "
                "Give one for every action that the log could take."
            )
        own = pd.DataFrame({PROPENSITY: chances[np.arange(len(taken)), taken]}, frame.index)
        return cls(tuple(propensity), taken, read_propensity(own, PROPENSITY), chances)

    def rows(self, order: np.ndarray) -> "Assignments":
        chances = None if self.chances is None else self.chances[order]
        return Assignments(self.actions, self.taken[order], self.propensity[order], chances)


def time_order(frame: pd.DataFrame, column: Any = None) -> np.ndarray:
    """The rows' positions, earliest first: by that column, by a bandit's decision numbers, or as they stand."""
    if column is None and not is_bandit_log(frame):
        return np.arange(len(frame))
    if column is None and DECISION not in frame.columns:
        return np.argsort(frame.index.to_numpy(), kind="stable")
    times = frame[column_name(frame, DECISION if column is None else column, "order=")]
    if not types.is_numeric_dtype(times) and not types.is_datetime64_any_dtype(times):
        times = pd.to_datetime(times, format="ISO8601", errors="coerce", utc=True)
    if times.isna().any():
        where = row_locator(frame.index)(times.isna().to_numpy(), "")
        raise DataError(f"Column {times.name!r} is not a number or a time in {where}, so their order is unknown.")
    return times.argsort(kind="stable").to_numpy()


def _columns_by_arm(frame: pd.DataFrame, numeric: bool) -> dict[Any, str]:
    columns = {found[1]: name for name in frame.columns if (found := _BY_ARM.fullmatch(name))}
    labels = pd.to_numeric(pd.Series(list(columns), dtype=str), errors="coerce")
    return dict(zip(labels.tolist(), columns.values(), strict=True)) if numeric and labels.notna().all() else columns


def _column_or_number(frame: pd.DataFrame, given: Any) -> np.ndarray:
    if isinstance(given, Real):
        return np.full(len(frame), float(given))
    return read_numbers(frame, column_name(frame, given, "propensity="))
