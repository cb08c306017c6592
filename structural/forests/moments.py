"""A forest for the user's own moment condition, `E[moment(parameters(x), row) | x] = 0`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.errors import ConvergenceError, DataError, listing
from structural.forests.fits import ForestFit, Points, with_interval
from structural.forests.neighbours import Neighbourhood
from structural.forests.ranks import padded
from structural.forests.rules import Labels, Rule, small_inverse, times
from structural.numerics.compilation import Fingerprinted, compiled, fingerprinted
from structural.numerics.precision import in_float64
from structural.storable import storable
from structural.tables.values import row_locator

_NEWTON_STEPS, _TOLERANCE = 200, 1e-7


@dataclass(frozen=True)
class Moment:
    """The user's function on plain vectors, as a key for compiled programs."""

    function: Fingerprinted
    parameters: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    @in_float64
    def of(cls, function: Callable[..., Any], parameters: Sequence[str], columns: Sequence[str]) -> "Moment":
        draft = cls(Fingerprinted(function, 0, ""), tuple(parameters), tuple(columns))
        arguments = np.zeros(len(parameters)), np.zeros(len(columns))
        try:
            size = jax.eval_shape(lambda *vectors: draft(*vectors), *arguments).size
        except KeyError as error:
            raise DataError(
                f"The moment function reads {error}, but its parameters are {listing(parameters, 20)} and its columns "
                f"are {listing(columns, 20)}. Add the name to one of them."
            ) from error
        except jax.errors.JAXTypeError as error:
            raise DataError("Write the moment function with jax.numpy, and jnp.where in place of if.") from error
        if size != len(parameters):
            raise DataError(
                f"The moment function returns {size} values; it needs one for each of {listing(parameters)}."
            )
        return replace(draft, function=fingerprinted(function, lambda *vectors: draft(*vectors), *arguments))

    def __call__(self, parameters: Array, row: Array) -> Array:
        named = dict(zip(self.parameters, parameters, strict=True)), dict(zip(self.columns, row, strict=True))
        return jnp.asarray(self.function.value(*named), jnp.float64).ravel()

    @in_float64
    def solve(self, values: np.ndarray, weights: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The root of the weighted moments, and each row's influence on it. NaN if there is none."""
        size = max(1024, 1 << (len(values) - 1).bit_length())
        arguments = np.resize(values, (size, values.shape[1])), padded(weights, size), start
        root, influence = compiled(_newton, self, *arguments)(*arguments)
        return np.asarray(root), np.asarray(influence)[: len(values)]


def _newton(moment: Moment, values: Array, weights: Array, start: Array) -> tuple[Array, Array]:
    """Newton's method. A step is halved until the step that would follow it is shorter, which no unit can distort."""

    def by_row(parameters: Array) -> Array:
        return jax.vmap(moment, (None, 0))(parameters, values)

    def influence(parameters: Array) -> tuple[Array, Array]:
        inverse = jnp.linalg.inv(jax.jacfwd(lambda point: weights @ by_row(point))(parameters))
        return -by_row(parameters) @ inverse.T, inverse

    def iterate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        parameters, _, count = state
        pulls, inverse = influence(parameters)
        step, scale = weights @ pulls, jnp.sqrt(weights @ pulls**2) + 1e-7 * jnp.abs(parameters) + 1e-300
        length = jnp.linalg.norm(step / scale)

        def overshoots(share: Array) -> Array:
            following = inverse @ (weights @ by_row(parameters + share * step))
            return ~(jnp.linalg.norm(following / scale) <= length + _TOLERANCE) & (share > 1e-9)

        return parameters + lax.while_loop(overshoots, lambda share: share / 2, jnp.ones(())) * step, length, count + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] > _TOLERANCE) & (state[2] < _NEWTON_STEPS)

    root, length, _ = lax.while_loop(unfinished, iterate, (start, jnp.array(jnp.inf), jnp.array(0)))
    root = jnp.where(length <= _TOLERANCE, root, jnp.nan)
    return root, influence(root)[0]


@dataclass(frozen=True)
class MomentRule(Rule):
    """Columns: those that the moment reads. A node takes Newton steps from the whole sample's root, `centre`.

    `scale` is the spread of one row's influence on each parameter. It bounds a step, and puts the labels of the
    `targets` on a par.
    """

    moment: Moment
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    targets: tuple[int, ...]
    passes: ClassVar[int] = 3

    def start(self, row: Array) -> tuple[Array, Array]:
        return jnp.zeros(len(self.centre)), jnp.zeros((len(self.centre),) * 2)

    def summarise(self, row: Array, estimate: tuple[Array, Array]) -> Array:
        slopes = jax.jacfwd(self._moments)(estimate[0], row)
        return row[0] * jnp.column_stack([self._moments(estimate[0], row), slopes])

    def update(self, totals: Array, estimate: tuple[Array, Array]) -> tuple[Array, Array]:
        # Elimination without pivots needs a positive definite matrix, so this solves the normal equations.
        norms = jnp.sqrt(times(totals[:, 1:] ** 2, jnp.ones(len(totals))))
        slopes, product = totals[:, 1:] / norms[:, None], jax.vmap(times, (None, 1), 1)
        inverse = product(small_inverse(product(slopes.T, slopes)), slopes.T) / norms
        return estimate[0] - jnp.clip(times(inverse, totals[:, 0]), -2, 2), inverse

    def relabel(self, row: Array, estimate: tuple[Array, Array]) -> Labels:
        return Labels(row[0] * times(estimate[1][np.array(self.targets)], self._moments(estimate[0], row)))

    def _moments(self, offset: Array, row: Array) -> Array:
        return self.moment(np.array(self.centre) + np.array(self.scale) * offset, row[1:].astype(jnp.float64))


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MomentFit(ForestFit):
    """A fitted `MomentForest`. `fit.predict(new)["estimate"]` has a column for each of `parameters`.

    Attributes:
        values: Rows by the `columns` that the moment function reads.
        overall: The parameters that fit the whole sample.
    """

    kind: ClassVar[str] = "Moment"
    parameters: tuple[str, ...]
    columns: tuple[str, ...]
    values: np.ndarray
    overall: np.ndarray

    @property
    def outputs(self) -> Sequence[Any]:
        return self.parameters

    def with_model(self, model: Callable[..., Any]) -> "MomentFit":
        """The loaded fit with its moment function, which a file does not hold."""
        fit = replace(self, model=replace(self.model, moment=model))  # type: ignore[call-arg]
        root, influence = fit._moment.solve(self.values, self.sample.weights / len(self.values), self.overall)
        if not (np.abs(root - self.overall) <= 1e-4 * influence.std(axis=0) + 1e-9 * np.abs(root)).all():
            raise DataError("model= is not the moment function that this forest was fitted with. Pass the same one.")
        return fit

    @cached_property
    def _moment(self) -> Moment:
        if (function := getattr(self.model, "moment", None)) is None:
            raise DataError("A saved file does not hold your moment function. Use structural.load(path, model=moment).")
        return Moment.of(function, self.parameters, self.columns)

    def _estimates(self, points: Points, level: float, description: str | None) -> tuple[np.ndarray, ...]:
        moment = self._moment

        def solver(_: int, around: Neighbourhood) -> np.ndarray:
            root, influence = moment.solve(self.values[around.rows], around.weights, self.overall)
            return np.stack([root, around.std_error(influence)])

        answers = self._neighbours.solve(points.query, solver, (2, len(self.parameters)), description)
        if (failed := ~np.isfinite(answers).all(axis=(1, 2))).any():
            raise ConvergenceError(
                f"The moments have no root among the neighbours of {row_locator(points.index)(failed, '')}. "
                "Widen the neighbourhoods with a larger min_leaf= or more trees."
            )
        return with_interval(answers[:, 0], answers[:, 1], level)
