"""A user's utility function, as arrays by action and state, and the agent whose problem they define."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from structural.dynamic.bellman import Agent
from structural.dynamic.grid import Grid
from structural.dynamic.parameters import DISCOUNT, Layout, Values
from structural.errors import DataError, suggestion
from structural.numerics.batches import map_draws
from structural.numerics.compilation import fingerprinted


@dataclass(frozen=True, eq=False)
class Preferences:
    """`utility(parameters, state, period)` and `terminal(parameters, state)`. Either may take fewer arguments."""

    utility: Callable[..., Any]
    terminal: Callable[..., Any] | None
    grid: Grid
    periods: tuple[int, ...] | None

    def tables(self, parameters: Values) -> tuple[Array, Array | None]:
        """Utility by action and state, and with a finite horizon by period first; and the value left at the end."""
        parameters = _Parameters(parameters)
        if self.periods is None:
            return self._cells(_call(self.utility, parameters, self.grid.state)), None
        utility = jax.vmap(lambda period: self._cells(_call(self.utility, parameters, self.grid.state, period)))
        left = 0.0 if self.terminal is None else _call(self.terminal, parameters, self.grid.state)
        return utility(jnp.asarray(self.periods)), self.grid.over_states(left, "terminal()", jnp).astype(float)

    def _cells(self, given: Any) -> Array:
        actions, states = len(self.grid.actions), self.grid.size
        if isinstance(given, Mapping | list | tuple):
            parts = self.grid.by_action(given, "utility()")
            return jnp.stack([self.grid.over_states(part, "Each action's utility", jnp) for part in parts], dtype=float)
        if actions == states or np.shape(given) not in ((states, actions), (actions, states)):
            raise DataError(
                f"utility() returned an array of shape {np.shape(given)}, which does not tell {states:,} states from "
                f"{actions} actions. Return a dictionary with each action's utility."
            )
        return jnp.asarray(given.T if len(given) == states else given, float)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Payoffs:
    """Preferences as a key of compiled programs: two are equal when they trace to the same computation.

    `restricted` is set if some action is unavailable in some state.
    """

    preferences: Preferences = field(compare=False)
    layout: Layout
    computation: str
    restricted: bool

    @classmethod
    def of(cls, preferences: Preferences, layout: Layout, available: np.ndarray) -> "Payoffs":
        like = {name: np.zeros(shape) for name, shape in layout.shapes}
        try:
            digest = fingerprinted(None, lambda parameters: preferences.tables(parameters), like).computation
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise DataError(
                "utility() uses a parameter or the period where Python needs a concrete value, as in an `if` or a "
                "NumPy call. Use jax.numpy, such as jnp.where and jnp.log."
            ) from error
        return cls(preferences, layout, digest, not available.all())

    def agent(self, values: Values, kind: Any, available: Array, moves: Array) -> Agent:
        """The problem of type `kind`."""
        own = values | {name: jnp.asarray(values[name])[kind] for name in self.layout.varying}
        parameters = {name: own[name] for name, _ in self.layout.shapes}
        tables = _masked(self.preferences) if self.restricted else None
        utility, terminal = self.preferences.tables(parameters) if tables is None else tables(parameters, available)
        return Agent(utility, moves, own[DISCOUNT], terminal)

    def over_types(self, function: Callable[[Any], Any]) -> Any:
        """`function` of each type's number, stacked."""
        if self.layout.types == 1:
            return jax.tree.map(lambda leaf: leaf[None], function(0))
        return jax.lax.map(function, np.arange(self.layout.types))


def utilities(payoffs: Payoffs, available: np.ndarray, draws: Values) -> np.ndarray:
    """Every type's utilities and terminal values, a flat row for each draw."""
    return map_draws(_utilities, payoffs, draws, available)


def _utilities(payoffs: Payoffs, values: Values, available: Array) -> Array:
    agents = payoffs.over_types(lambda kind: payoffs.agent(values, kind, available, jnp.zeros(0)))
    return ravel_pytree((agents.utility, agents.terminal))[0]


def _masked(preferences: Preferences) -> Callable[[Values, Array], Any]:
    """`tables` with zeros for unavailable actions.

    Their utility may be undefined, and going backwards through it would make every slope NaN. So the slopes are
    found going forwards, and masked too.
    """

    def plain(parameters: Values, available: Array) -> Any:
        utility, terminal = preferences.tables(parameters)
        return jnp.where(available, utility, 0.0), terminal

    def push(primals: Any, tangents: Any) -> Any:
        point, rebuild = ravel_pytree(primals[0])
        slopes = jax.jacfwd(lambda point: plain(rebuild(point), primals[1]))(point)
        return masked(*primals), jax.tree.map(lambda slope: slope @ ravel_pytree(tangents[0])[0], slopes)

    masked = jax.custom_jvp(plain)
    masked.defjvp(push)
    return masked


class _Parameters(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise DataError(
            f"utility() reads the parameter {name!r}, which priors= does not name. {suggestion(name, self)}"
        )


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` of as many of the arguments as it has without a default."""
    parts = inspect.signature(function).parameters.values()
    needed = sum(part.default is part.empty and part.kind <= part.POSITIONAL_OR_KEYWORD for part in parts)
    if needed > len(arguments):
        raise DataError(
            f"{getattr(function, '__name__', 'utility')}() takes {needed} arguments. It may take the parameters and "
            "the state, and with a finite horizon utility may take the period too."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        return function(*(arguments if any(part.kind is part.VAR_POSITIONAL for part in parts) else arguments[:needed]))
