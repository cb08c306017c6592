"""A user's NumPyro function and data, in the form that the compilation cache needs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.inference.program import Program
from structural.numerics.compilation import fingerprinted
from structural.numerics.precision import to_device
from structural.tables.frames import as_frame


@dataclass(frozen=True)
class _BoundModel:
    """A function of the data's arrays alone. Two are equal when they trace to the same computation."""

    call: Callable[[list[Any]], Any] = field(compare=False)
    computation: str

    def __call__(self, arrays: list[Any]) -> Any:
        return self.call(arrays)


def plain_data(data: Any) -> Any:
    """A private copy of the data, with tables as dictionaries of columns and arrays as NumPy."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and all(isinstance(entry, Real) for entry in node)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, pd.DataFrame) or (type(leaf).__module__.startswith("polars") and hasattr(leaf, "columns")):
            return {name: convert(column) for name, column in as_frame(leaf).items()}
        if isinstance(leaf, pd.Series) and pd.api.types.is_numeric_dtype(leaf) and leaf.hasnans:
            return leaf.to_numpy(np.float64, na_value=np.nan, copy=True)
        return np.array(leaf) if hasattr(leaf, "__array__") or is_numbers(leaf) else leaf

    return jax.tree.map(convert, data, is_leaf=is_numbers)


def bind(function: Callable[..., Any], data: Any) -> tuple[Program, list[Any]]:
    """The program and its arrays. Anything in `data` that is not a numeric array is fixed when compiling."""
    if not callable(function):
        raise DataError(f"The model must be a NumPyro function of the data, not {type(function).__name__}.")
    leaves, structure = jax.tree.flatten(data)
    moving = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"]
    arrays = to_device([leaves[i] for i in moving])
    fixed = [None if i in moving else leaf for i, leaf in enumerate(leaves)]

    def call(arrays: list[Any]) -> Any:
        filled = list(fixed)
        for index, array in zip(moving, arrays, strict=True):
            filled[index] = array
        return _call(function, jax.tree.unflatten(structure, filled))

    try:
        program = Program.of(call, arrays)

        def computation(vector: Any, arrays: list[Any]) -> Any:
            values = program.constrain(vector, arrays)
            return program.log_density(vector, arrays), values, program.pointwise(values, arrays)

        digest = fingerprinted(function, computation, np.zeros(program.size), arrays).computation
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise DataError(
            "The model uses a data array where Python needs a concrete value, as in int(user.max()) or a NumPy "
            "call. Use jax.numpy, and pass sizes as plain Python numbers in the data."
        ) from error
    return Program(_BoundModel(call, digest), program.sites), arrays


def missing_values_hint(data: Any) -> str:
    """Names the arrays with missing values, which are the usual reason that a model is nowhere finite."""
    gaps = {
        jax.tree_util.keystr(path, simple=True) or "data": int((~np.isfinite(leaf)).sum())
        for path, leaf in jax.tree.leaves_with_path(data)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and not np.isfinite(leaf).all()
    }
    if not gaps:
        return ""
    return f"{listing(gaps)} in the data hold {sum(gaps.values()):,} missing or infinite values. Fill or remove them."


def _call(function: Callable[..., Any], data: Any) -> Any:
    """`function(data)`, or with `data` spread over the arguments if the function takes several."""
    parameters = inspect.signature(function).parameters
    if isinstance(data, Mapping) and parameters.keys() & data.keys():
        return function(**{name: value for name, value in data.items() if name in parameters})
    if isinstance(data, tuple) and len(parameters) >= len(data) > 1 and not hasattr(data, "_fields"):
        return function(*data)
    return function(data) if parameters else function()
