"""Labelled draws for whichever ArviZ is installed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing


def to_arviz(groups: Mapping[str, xr.Dataset]) -> Any:
    """An `xarray.DataTree` for ArviZ 1, or an `InferenceData` for ArviZ 0, which accepts nothing else."""
    groups = {name: _numbered(group) for name, group in groups.items() if group.data_vars}
    if version("arviz").startswith("0."):
        import arviz

        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def coordinate(labels: Sequence[Any]) -> np.ndarray:
    """Labels as plain NumPy values, which netCDF can store and ArviZ can print."""
    labels = list(labels)
    if all(isinstance(label, int | np.integer) for label in labels):
        return np.array(labels)
    return np.array([", ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in labels])


def on_request(dims: Sequence[str], shape: Sequence[int], dtype: Any, compute: Callable[[], np.ndarray]) -> xr.Variable:
    """A variable that is computed when first read, so that `idata` is free until ArviZ needs the large groups."""
    return xr.Variable(dims, indexing.LazilyIndexedArray(_Deferred(tuple(shape), np.dtype(dtype), compute)))


class _Deferred(BackendArray):
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, compute: Callable[[], np.ndarray]) -> None:
        self.shape, self.dtype = shape, dtype
        self._values = functools.cache(lambda: np.asarray(compute(), dtype).reshape(shape))

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, lambda part: self._values()[part])

    def __reduce__(self) -> tuple[Any, ...]:
        return indexing.NumpyIndexingAdapter, (self._values(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Deferred":
        return self


def _numbered(group: xr.Dataset) -> xr.Dataset:
    return group.assign_coords({dim: np.arange(size) for dim, size in group.sizes.items() if dim not in group.coords})
