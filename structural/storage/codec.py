"""Results as JSON and arrays."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform

# Importing a family marks its classes as storable.
from structural import (  # noqa: F401
    auctions,
    bandits,
    causal,
    choice,
    counterfactual,
    dynamic,
    forests,
    markets,
    policy,
    shopping,
)
from structural.bandits.memory import Memory
from structural.errors import DataError
from structural.results.table import Table
from structural.storable import CLASSES, stored_name
from structural.storage.distributions import build_distribution, distribution_arguments


class Encoder:
    """Everything but a JSON scalar becomes `{kind: contents}`. Arrays are set aside in `arrays`."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if dataclasses.is_dataclass(value) and CLASSES.get(name := stored_name(type(value))) is type(value):
            value = value.snapshot() if isinstance(value, Memory) else value
            fields = {
                field.name: self.encode(getattr(value, field.name)) if field.metadata.get("stored", True) else None
                for field in dataclasses.fields(value)
                if field.init
            }
            return {"object": [name, fields]}
        kind, parts = self._parts(value)
        return {kind: parts if kind == "array" else [self.encode(part) for part in parts]}

    def _parts(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Table):
            return "table", value.parts()
        if isinstance(value, pd.DataFrame):
            titles = value.columns.names if any(value.columns.names) else ()
            return "frame", [value.index, {name: value[name] for name in value.columns}, *titles]
        if isinstance(value, pd.RangeIndex):
            return "range", [value.start, value.stop, value.step, value.name]
        if isinstance(value, pd.MultiIndex):
            return "multi_index", [value.get_level_values(level) for level in range(value.nlevels)]
        if isinstance(value, pd.Index):
            return "index", [pd.Series(value), value.name]
        if isinstance(value, pd.Series):
            if isinstance(value.dtype, np.dtype) and value.dtype.kind != "O":
                return "column", [value.to_numpy()]
            codes, labels = pd.factorize(value)
            order = value.cat.categories.tolist() if isinstance(value.dtype, pd.CategoricalDtype) else None
            return "labels", [codes, labels.tolist(), order]
        if isinstance(value, Distribution | Transform):
            return "distribution", [type(value).__name__, distribution_arguments(value)]
        if isinstance(value, datetime.date | np.datetime64):
            return "date" if type(value) is datetime.date else "time", [str(value)]
        if isinstance(value, pd.Period):
            return "period", [str(value), value.freqstr]
        if isinstance(value, pd.Interval):
            return "interval", [value.left, value.right, value.closed]
        if isinstance(value, Mapping):
            return "mapping", list(value.items())
        if isinstance(value, tuple | list | set | range):
            return "tuple" if isinstance(value, tuple) else "list", value
        if hasattr(value, "__array__"):
            if (array := np.asarray(value)).dtype.kind == "O":
                return "objects", [array.ravel().tolist(), array.shape]
            self.arrays.append(array)
            return "array", len(self.arrays) - 1
        raise DataError(
            f"A {type(value).__name__} in the data or the model cannot be saved. Use arrays, numbers and text."
        )


def _labels(codes: np.ndarray, labels: list[Any], order: list[Any] | None) -> pd.Series:
    column = pd.Series(labels).reindex(codes).reset_index(drop=True)
    return column if order is None else column.astype(pd.CategoricalDtype(order))


def _frame(index: pd.Index, columns: Mapping[Any, pd.Series], *titles: Any) -> pd.DataFrame:
    frame = pd.DataFrame(columns, pd.RangeIndex(len(index))).set_axis(index)
    return frame.rename_axis(columns=list(titles)) if titles else frame


_BUILDERS: dict[str, Callable[..., Any]] = {
    "table": lambda quantity, values, draws: Table.of(quantity, values, lambda: draws),
    "frame": _frame,
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi_index": lambda *levels: pd.MultiIndex.from_arrays(levels),
    "index": lambda column, name: pd.Index(column, name=name),
    "column": pd.Series,
    "labels": _labels,
    "distribution": build_distribution,
    "date": datetime.date.fromisoformat,
    "time": pd.Timestamp,
    "period": pd.Period,
    "interval": pd.Interval,
    "mapping": lambda *pairs: dict(pairs),
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "objects": lambda values, shape: np.array(values, object).reshape(shape),
}


@dataclasses.dataclass(frozen=True)
class Decoder:
    read_array: Callable[[int], np.ndarray]

    def decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, parts),) = value.items()
        if kind == "array":
            return self.read_array(int(parts))
        if kind == "object":
            return CLASSES[parts[0]](**{name: self.decode(part) for name, part in dict(parts[1]).items()})
        return _BUILDERS[kind](*map(self.decode, parts))
