"""Where to begin, and on what scale: a finite starting point, and the Laplace approximation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.distributed.calls import in_parts, is_first, total
from structural.errors import ConvergenceError
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.numerics.compilation import Compiled, compiled
from structural.numerics.linear import inverse_root
from structural.numerics.maximize import Slope, finite_difference_curvature, maximize
from structural.numerics.threads import map_threads, progress_bar

# About how many gradients a search for the mode, or a variational fit, takes.
_SLOPES = 500


@dataclass(frozen=True)
class Gaussian:
    """`mean + root @ u` for standard normal `u`: a guess at the posterior that samplers use as their coordinates."""

    mean: np.ndarray
    root: np.ndarray


@dataclass(frozen=True)
class PosteriorSlope:
    """A `Slope` over all the parts of the data."""

    executable: Compiled
    data: Any

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        return total(self.own(vector))

    def at_each(self, vectors: np.ndarray) -> list[tuple[float, np.ndarray]]:
        return total(map_threads(self.own, vectors))

    def own(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.executable(vector, self.data)
        return float(value), np.asarray(gradient)


def posterior_slope(program: Program, data: Any) -> PosteriorSlope:
    """The log-density and its gradient. If the data are in parts, the first brings the priors and each its rows."""
    function = Program.rows_slope if in_parts() and not is_first() else Program.slope
    return PosteriorSlope(compiled(function, program, np.zeros(program.size), data, calls=_SLOPES), data)


def signature(program: Program, data: Any, points: Any = None) -> np.ndarray:
    """This part's log-density and gradient at these points, or else all parts' at fixed ones.

    They show an edit of the model, or what it reads outside its data.
    """
    slope = posterior_slope(program, data)
    if points is not None:
        return np.array([np.append(*slope.own(point)) for point in points])
    points = np.array([[0.01], [0.1], [1.0]]) * np.random.default_rng(0).standard_normal((3, program.size))
    return np.array([np.append(*found) for found in slope.at_each(points)])


def finite_start(is_finite: Callable[[np.ndarray], bool], first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`first` if the model is finite there, or else a random point at which it is."""
    if is_finite(first):
        return first
    for radius in np.tile([1.0, 0.1, 2.0, 0.01, 5.0], 20):
        if is_finite(candidate := rng.uniform(-radius, radius, first.size)):
            return candidate
    raise ConvergenceError(
        "The model's log-density or its gradient is not finite at any of 100 starting points. Check that the "
        "observations lie in the support of their distribution, and that no scale can be zero or negative."
    )


def has_finite_slope(slope: Slope) -> Callable[[np.ndarray], bool]:
    return lambda vector: all(np.isfinite(part).all() for part in slope(vector))


def laplace(slope: Slope, start: np.ndarray, scale: np.ndarray, progress: bool) -> Gaussian:
    """The normal approximation at the posterior mode. `scale` is a rough posterior spread of each coordinate."""
    curvature = finite_difference_curvature(slope, scale)
    with progress_bar("Finding the mode", None, progress) as bar:
        mode = maximize(
            curvature, start, slope=slope, metric=curvature(start)[2], max_iterations=200, on_iteration=bar.update
        )
    if not np.isfinite(mode.information).all():
        return Gaussian(start, np.diag(scale))
    return Gaussian(mode.point, inverse_root(mode.information))


def trusted_laplace(program: Program, data: Any, settings: Settings) -> Gaussian | None:
    """The Laplace approximation of a small model, if the posterior is about as wide as it says."""
    if program.size > 50:
        return None
    rng = np.random.default_rng(settings.seed)
    slope = posterior_slope(program, data)
    start = finite_start(has_finite_slope(slope), np.zeros(program.size), rng)
    guess = laplace(slope, start, np.full(program.size, 0.1), settings.progress)
    noise = rng.standard_normal((20, program.size))
    log_weights = [slope(guess.mean + guess.root @ draw)[0] + draw @ draw / 2 for draw in noise]
    return guess if np.isfinite(log_weights).all() and np.std(log_weights) < 1 else None
