"""Arms, contexts and rewards as the user gives them, checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError, listing, require_count, show
from structural.storable import storable
from structural.tables import logs
from structural.tables.columns import read_numbers
from structural.tables.frames import as_frame, position, spelling

# Squares of squares must not overflow.
_LARGEST = 1e50
_MOST = 10**6
_NUMBERS = (float, int, np.number, np.bool_)


@storable
@dataclass(frozen=True)
class Layout:
    """The arms' labels and the features' names. `named` is false if the names are only `x0`, `x1`, ..."""

    labels: tuple[Any, ...]
    names: tuple[str, ...]
    named: bool

    @classmethod
    def of(cls, arms: Any, features: Any) -> "Layout":
        labels, names = _counted_or_listed("arms", arms, 2), _counted_or_listed("features", features, 0)
        if not all(isinstance(label, str) or (isinstance(label, Real) and math.isfinite(label)) for label in labels):
            raise DataError(f"arms= takes a count, or labels that are text or finite numbers, not {listing(labels)}.")
        if len({isinstance(label, str) for label in labels}) > 1:
            raise DataError(f"arms= mixes text and numbers: {listing(labels)}. Use one kind of label.")
        named = types.is_list_like(features)
        names = tuple(str(name).strip() if named else f"x{name}" for name in names)
        if taken := [name for name in names if logs.is_reserved(name)]:
            raise DataError(f"The log has its own columns {listing(taken)}. Give these features other names.")
        return cls(labels, names, named)

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {label: place for place, label in enumerate(self.labels)}

    def arm(self, label: Any, asker: str) -> int:
        if not types.is_scalar(label) or pd.isna(label):
            raise DataError(f"{asker} takes labels of arms, such as {show(self.labels[0])}, not {label!r}.")
        place = self._places.get(label)
        return position(label, self.labels, "arm", asker) if place is None else place

    def arms(self, column: pd.Series) -> np.ndarray:
        codes, labels = pd.factorize(column, use_na_sentinel=False)
        return np.array([self.arm(label, f"Column {column.name!r}") for label in labels])[codes]

    def context(self, given: Any) -> np.ndarray:
        """One context, as a private copy."""
        if type(given) is not np.ndarray:
            if isinstance(given, pd.DataFrame) and len(given) == 1:
                return self.contexts(given)[0]
            if isinstance(given, Mapping) or (isinstance(given, pd.Series) and self._by_name(given.index)):
                self._require_names(given.keys())
                given = [given[name] for name in self.names]
        context = _floats(() if given is None else given, "A context")
        if context.shape != (len(self.names),):
            if context.size != len(self.names) or context.shape[:-1] not in ((), (1,)):
                several = " For several contexts, use choose_batch." * (context.ndim == 2)
                raise DataError(
                    f"A context must be {len(self.names)} numbers, one for each feature, but this has the shape "
                    f"{context.shape}.{several}"
                )
            context = context.ravel()
        if not math.hypot(*context.tolist()) < _LARGEST:
            self._require_finite(context[None])
        return context

    def contexts(self, given: Any) -> np.ndarray:
        """A row for each context. Without features, their number will do."""
        if not self.names and hasattr(given, "__index__") and np.ndim(given) == 0:
            require_count("contexts", given, 0)
            return np.empty((given, 0))
        if isinstance(given, list) and given and isinstance(given[0], Mapping):
            given = pd.DataFrame(given)
        if hasattr(given, "columns") or isinstance(given, Mapping):
            if not self.names:
                return np.empty((len(given), 0))
            frame = as_frame(given)
            if by_name := self._by_name(frame.columns):
                self._require_names(frame.columns)
            given = np.array([read_numbers(frame, name) for name in (self.names if by_name else frame.columns)]).T
        matrix = np.ascontiguousarray(_floats(given, "The contexts"))
        if matrix.ndim != 2 or matrix.shape[1] != len(self.names):
            raise DataError(
                f"The contexts must have a row each and {len(self.names)} columns, one for each feature, but have the "
                f"shape {matrix.shape}."
            )
        self._require_finite(matrix)
        return matrix

    def available(self, given: Any, rows: int | None = None) -> np.ndarray:
        """A mask of the arms, from their labels or from True and False. With `rows`, it may have a row for each."""
        if isinstance(given, Mapping):
            given = pd.Series(given)
        if isinstance(given, pd.DataFrame) or (isinstance(given, pd.Series) and given.dtype == bool):
            order = [self.arm(label, "available=") for label in given.axes[-1]]
            given = given.to_numpy()[..., np.argsort(order)]
        given = given if isinstance(given, np.ndarray) else list(given) if types.is_list_like(given) else [given]
        mask = np.array(given, object) if isinstance(given, list) else given
        if mask.size and isinstance(mask.flat[0], bool | np.bool_):
            if mask.shape not in ((len(self.labels),), (rows, len(self.labels))):
                raise DataError(f"available= needs True or False for each of the {len(self.labels)} arms.")
            mask = mask.astype(bool)
        else:
            places = [self.arm(label, "available=") for label in given]
            if len(set(places)) < len(places):
                raise DataError("available= names an arm twice. Give labels, or True and False rather than 1 and 0.")
            mask = np.isin(np.arange(len(self.labels)), places)
        if not mask.any(axis=-1).all():
            raise DataError("available= leaves no arm to choose. Offer at least one.")
        return mask if rows is None else np.broadcast_to(mask, (rows, len(self.labels)))

    def _by_name(self, given: pd.Index) -> bool:
        return self.named or all(name in given for name in self.names)

    def _require_names(self, given: Any) -> None:
        if absent := [name for name in self.names if name not in given]:
            raise DataError(f"The context lacks the features {listing(absent, 20)}. Add them.")

    def _require_finite(self, matrix: np.ndarray) -> None:
        if (bad := ~(np.abs(matrix) < _LARGEST)).any():
            rows = f" (row {listing(np.flatnonzero(bad.any(axis=1)))})" if len(matrix) > 1 else ""
            raise DataError(
                f"The context is missing, infinite or beyond {_LARGEST:g} in "
                f"{listing(np.array(self.names)[bad.any(axis=0)])}{rows}. Fill in or rescale these values."
            )


def read_reward(given: Any, binary: bool) -> float:
    if isinstance(given, _NUMBERS) or (np.ndim(given) == 0 and hasattr(given, "__float__")):
        reward = float(given) if type(given) is not int or abs(given) < _LARGEST else math.inf
        if reward in (0, 1) if binary else abs(reward) < _LARGEST:
            return reward
    if binary:
        raise DataError(f"This agent takes rewards of 0 or 1, not {show(given)}. For amounts, use GaussianTS or LinTS.")
    raise DataError(f"A reward must be one finite number, not {show(given)}. If it will never be known, use discard.")


def read_rewards(given: Any, binary: bool) -> np.ndarray:
    rewards = _floats(given, "The rewards")
    if rewards.ndim != 1:
        raise DataError(f"The rewards must be one number for each decision, not of the shape {rewards.shape}.")
    if (bad := ~np.isin(rewards, (0, 1)) if binary else ~(np.abs(rewards) < _LARGEST)).any():
        read_reward(rewards[bad][0], binary)
    return rewards


def require_number(argument: str, value: Any, low: float, high: float = _LARGEST, *, above: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high or (above and number == low):
        limits = f"{'above' if above else 'of at least'} {low:g}" + f" and at most {high:.4g}" * (high < _LARGEST)
        raise DataError(f"{argument}= must be a finite number {limits}, not {value!r}.")


def require_flag(argument: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise DataError(f"{argument}= takes True or False, not {value!r}.")


def _floats(given: Any, subject: str) -> np.ndarray:
    try:
        return np.array(given, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{subject} must hold only numbers ({error}). Code labels as 0/1 columns.") from None


def _counted_or_listed(argument: str, given: Any, fewest: int) -> tuple[Any, ...]:
    if not types.is_list_like(given):
        require_count(argument, given, fewest)
        if given > _MOST:
            raise DataError(f"{argument}= can be at most {_MOST:,}, not {given:,}.")
        return tuple(range(given))
    if isinstance(given, set | frozenset):
        raise DataError(f"{argument}= needs an order. Give a list, not a set.")
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in given)
    if len({spelling(label) for label in labels}) < max(len(labels), fewest):
        raise DataError(f"{argument}= needs at least {fewest} labels, none of them repeated, not {listing(labels)}.")
    return labels
