"""Labelled parameters: their draws, point values and errors, whichever method produced them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from structural.inference.convergence import mixing
from structural.results.inference_data import coordinate
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.storable import storable


@storable
@dataclass(frozen=True)
class Variable:
    """A named array of parameters. Each axis has a name and its labels."""

    name: str
    axes: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for _, labels in self.axes)

    @property
    def rows(self) -> list[str]:
        cells = itertools.product(*(labels for _, labels in self.axes))
        return [f"{self.name}[{', '.join(map(str, cell))}]" if cell else self.name for cell in cells]


@storable
@dataclass(frozen=True, eq=False)
class Estimates:
    """One column per row of the summary. Rows marked `normal` are exactly normal, and get exact intervals.

    These rest on `interval_error` if there is one, as when a small sample makes them wider than `std_error` implies.
    """

    variables: tuple[Variable, ...]
    draws: np.ndarray
    estimate: np.ndarray
    std_error: np.ndarray
    normal: np.ndarray
    interval_error: np.ndarray | None = None

    @classmethod
    def from_draws(cls, variables: Sequence[Variable], draws: np.ndarray) -> "Estimates":
        mean, spread = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1), ddof=1)
        return cls(tuple(variables), draws, mean, spread, np.zeros(mean.size, bool))

    @classmethod
    def from_optimum(
        cls,
        variables: Sequence[Variable],
        report: Callable[[np.ndarray], np.ndarray],
        point: np.ndarray,
        covariance: np.ndarray,
        draws: np.ndarray,
        *,
        on_boundary: bool = False,
    ) -> "Estimates":
        """Delta-method errors of `report`, which maps rows of unconstrained parameters to rows of reported ones.

        On a boundary the delta method does not hold, and the errors are the spread of the draws.
        """
        flat = draws.reshape(-1, point.size)
        steps = 1e-6 * np.maximum(np.sqrt(np.diag(covariance)), 1e-300)
        shifted = point + np.diag(np.maximum(steps, 1e-9 * np.abs(point)))
        values = report(np.concatenate([point[None], shifted, flat]))
        estimate, nearby, drawn = values[0], values[1 : 1 + point.size], values[1 + point.size :]
        jacobian = (nearby - estimate).T / (np.diag(shifted) - point)
        error = np.sqrt(np.maximum(((jacobian @ covariance) * jacobian).sum(axis=1), 0.0))
        curvature = np.abs(drawn - estimate - (flat - point) @ jacobian.T).max(axis=0)
        if on_boundary:
            error = drawn.std(axis=0, ddof=1)
        normal = (curvature <= 1e-4 * error) & (not on_boundary)
        return cls(tuple(variables), drawn.reshape(*draws.shape[:2], -1), estimate, error, normal)

    @cached_property
    def rows(self) -> list[str]:
        return [row for variable in self.variables for row in variable.rows]

    @cached_property
    def mixing(self) -> tuple[np.ndarray, np.ndarray]:
        return mixing(self.draws)

    def summary(self, level: float) -> pd.DataFrame:
        probabilities = tails(level)
        error = self.std_error if self.interval_error is None else self.interval_error
        bounds = self.estimate + ndtri(probabilities)[:, None] * error
        if not self.normal.all():
            draws = self.draws[..., ~self.normal]
            bounds[:, ~self.normal] = quantiles(draws.reshape(-1, draws.shape[2]), probabilities)
        columns = np.column_stack([self.estimate, self.std_error, *bounds])
        return pd.DataFrame(columns, index=pd.Index(self.rows, name="parameter"), columns=COLUMNS)

    def split(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """An array whose last axis runs over the rows, as one array per variable."""
        ends = np.cumsum([math.prod(variable.shape) for variable in self.variables])
        parts = zip(self.variables, np.split(flat, ends[:-1], axis=-1), strict=True)
        return {variable.name: part.reshape(flat.shape[:-1] + variable.shape) for variable, part in parts}

    def dataset(self) -> xr.Dataset:
        draws = self.split(self.draws)
        coordinates = {axis: coordinate(labels) for variable in self.variables for axis, labels in variable.axes}
        # xarray cannot hold a variable with the name of an axis.
        taken = {"chain", "draw", *coordinates}
        arrays = {
            v.name + "_" * (v.name in taken): (("chain", "draw", *(axis for axis, _ in v.axes)), draws[v.name])
            for v in self.variables
        }
        return xr.Dataset(arrays, coordinates)
