"""A digest of a call's arguments that is the same in any process that was given the same."""

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from structural.distributed.packing import leaves_of

# These change how a call runs, and not its answer.
_INCIDENTAL = ("progress", "checkpoint")


def fingerprint(value: Any) -> str:
    """Functions count by name alone. The engines compare what they compute."""
    digest = hashlib.sha256()
    for piece in _pieces(value, frozenset()):
        digest.update(piece.encode(errors="backslashreplace") + b"\0" if isinstance(piece, str) else piece.data)
    return digest.hexdigest()


def named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, however they were passed. A method's own object is its `model`."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_options = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named |= value if is_options else {"model" if name == "self" else name: value}
    return {name: value for name, value in named.items() if name not in _INCIDENTAL}


def _pieces(value: Any, within: frozenset[int]) -> Iterator[str | np.ndarray]:
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value.item() if isinstance(value, np.generic) else value)
    elif inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        yield getattr(value, "__qualname__", value.__name__)
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield from (f"{value.dtype}{value.shape}", np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    elif id(value) not in within:
        yield f"{type(value).__name__}("
        for part in _parts(value):
            yield from _pieces(part, within | {id(value)})
        yield ")"


def _parts(value: Any) -> Any:
    if type(value).__module__.startswith("polars"):
        table = value.collect() if hasattr(value, "collect") else value
        return [table.to_pandas() if hasattr(table, "to_pandas") else str(table)]
    if isinstance(value, pd.DataFrame):
        return [value.index, *(column for _, column in value.items())]
    if isinstance(value, pd.Series | pd.Index):
        return [value.name, _hashed(value), getattr(value.dtype, "categories", None)]
    if isinstance(value, np.ndarray | pd.api.extensions.ExtensionArray):
        return [value.shape, _hashed(pd.Series(value.ravel()))]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare]
    if hasattr(value, "__array__"):
        return [np.asarray(leaf) for leaf in leaves_of(value)]
    # What a descriptor of the class has cached on the object depends on what was asked of it so far.
    own = {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if not hasattr(inspect.getattr_static(type(value), name, None), "__get__")
    }
    return sorted(own.items()) or [re.sub(r"0x[0-9a-fA-F]+", "", repr(value))]


def _hashed(values: pd.Series | pd.Index) -> np.ndarray:
    try:
        return pd.util.hash_pandas_object(values, index=False).to_numpy()
    except TypeError:
        return _hashed(values.map(repr))
