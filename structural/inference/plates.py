"""Cut a user's NumPyro model and its data into blocks of users, without the model's knowing.

Arrays with a row per user, or per observation, are sliced, and the plates of those sizes shrink to match. Whether that
leaves the model's density unchanged is checked, not assumed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_feasible
from numpyro.primitives import Messenger

from structural.distributed.calls import in_parts, is_first, of_parts, total
from structural.errors import DataError, listing, require_one_of, suggestion
from structural.inference.program import Program
from structural.inference.rowwise import TOGETHER, rows_of, user_blocks


class Part(NamedTuple):
    """One block's slices of the arrays, None for those that are whole, and which users and observations are real."""

    arrays: list[Any]
    users: Any
    observations: Any


@dataclass(frozen=True)
class CutModel:
    """Attributes:
    axes: For each of the program's sites, its axis of users; None for a global site.
    observations: How many the whole data have, if they come in a long table.
    """

    program: Program
    plate: str
    axes: tuple[int | None, ...]
    observations: int | None

    @classmethod
    def of(cls, program: Program, arrays: list[Any], plate: str | None, observations: int | None) -> "CutModel":
        frames: dict[str, dict[str, Any]] = {}

        def record(arrays: list[Any]) -> None:
            model = handlers.substitute(handlers.seed(program.model, 0), substitute_fn=init_to_feasible)
            trace = handlers.trace(model).get_trace(arrays)
            for site in program.sites:
                own = trace[site.name]
                frames[site.name] = {
                    frame.name: (frame.size, len(own["fn"].batch_shape) + frame.dim)
                    for frame in own["cond_indep_stack"]
                }

        jax.eval_shape(record, arrays)
        sizes = {name: size for own in frames.values() for name, (size, _) in own.items()}
        if not sizes:
            raise DataError("batch_size= needs each user's unknowns inside a numpyro.plate over the users.")
        plate = max(sizes, key=sizes.__getitem__) if plate is None else plate
        require_one_of("plate", plate, sizes)
        return cls(
            program, plate, tuple(frames[site.name].get(plate, (0, None))[1] for site in program.sites), observations
        )

    @property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Where in the program's vector the global unknowns stand, and those of each `[user, column]`."""
        places = self.program.unflatten(np.arange(self.program.size)).values()
        shared = [np.ravel(own) for own, axis in zip(places, self.axes, strict=True) if axis is None]
        rows = [
            np.moveaxis(own, axis, 0).reshape(own.shape[axis], -1)
            for own, axis in zip(places, self.axes, strict=True)
            if axis is not None
        ]
        return np.concatenate([np.zeros(0, int), *shared]), np.hstack(rows)

    def log_density(self, shared: Any, rows: Any, part: Part, whole: list[Any], share: Any) -> Any:
        """The block's terms, and `share` of those that belong to no user."""
        raw, jacobians = self._unflatten(shared, rows), {}

        def value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["name"] not in raw:
                return None
            transform = biject_to(site["fn"].support)
            found = transform(raw[site["name"]])
            jacobians[site["name"]] = transform.log_abs_det_jacobian(raw[site["name"]], found)
            return found

        arrays = [entire if own is None else own for own, entire in zip(part.arrays, whole, strict=True)]
        with _Shrunk(self, part) as shrunk:
            trace = handlers.trace(handlers.substitute(self.program.model, substitute_fn=value)).get_trace(arrays)
        density = 0.0
        for name, site in trace.items():
            if site["type"] == "sample":
                scale = (1.0 if site["scale"] is None else site["scale"]) / math.prod(
                    shrunk.ratios.get(frame.name, 1) for frame in site["cond_indep_stack"]
                )
                terms = scale * site["fn"].log_prob(site["value"])
                jacobian = jnp.asarray(jacobians.get(name, 0.0))
                terms += jacobian.sum(tuple(range(terms.ndim, jacobian.ndim)))
                density += self._weighted(terms, site, part, share)
        return density

    def _weighted(self, terms: Any, site: dict[str, Any], part: Part, share: Any) -> Any:
        dims = [terms.ndim + frame.dim for frame in site["cond_indep_stack"] if frame.name == self.plate]
        if dims:
            return jnp.where(part.users, jnp.moveaxis(terms, dims[0], -1), 0.0).sum()
        for real in (part.observations, part.users):
            if site["is_observed"] and real is not None and len(real) in terms.shape:
                return jnp.where(real, jnp.moveaxis(terms, terms.shape.index(len(real)), -1), 0.0).sum()
        return share * terms.sum()

    def _unflatten(self, shared: Any, rows: Any) -> dict[str, Any]:
        raw, used = {}, [0, 0]
        for site, axis in zip(self.program.sites, self.axes, strict=True):
            shape = site.shape if axis is None else site.shape[:axis] + site.shape[axis + 1 :]
            side = int(axis is not None)
            own = (shared, rows)[side][..., used[side] : used[side] + math.prod(shape)]
            raw[site.name] = (
                own.reshape(shape) if axis is None else jnp.moveaxis(own.reshape(len(rows), *shape), 0, axis)
            )
            used[side] += math.prod(shape)
        return raw


class _Shrunk(Messenger):
    """Gives the plates of users and of observations a block's size. `ratios` are the factors that NumPyro then adds."""

    def __init__(self, model: CutModel, part: Part) -> None:
        super().__init__()
        self._model, self._part = model, part
        self.ratios: dict[str, float] = {}

    def __enter__(self) -> "_Shrunk":
        super().__enter__()
        return self

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "plate":
            size, is_users = message["args"][0], message["name"] == self._model.plate
            if is_users or size == self._model.observations:
                length = len(self._part.users if is_users else self._part.observations)
                message["args"], message["value"] = (size, length), jnp.arange(length)
                self.ratios[message["name"]] = size / length

    def postprocess_message(self, message: dict[str, Any]) -> None:
        # The data are sliced already, so the plate must not slice them again.
        if message["type"] == "subsample":
            message["type"] = "sliced"


def user_column(data: Any, user: str | None) -> np.ndarray | None:
    if user is None and in_parts():
        raise DataError("With data in parts, batch_size= needs a row per observation, and user= to say whose it is.")
    if user is None:
        return None
    if not isinstance(data, Mapping) or user not in data:
        raise DataError(
            f"user={user!r} is no key of the data. {suggestion(user, data if isinstance(data, Mapping) else ())}"
        )
    if not isinstance(data[user], np.ndarray) or data[user].dtype.kind not in "iu" or data[user].ndim != 1:
        raise DataError(f"user={user!r} must hold each observation's position in the plate of users, as whole numbers.")
    return data[user]


def cut_data(
    arrays: list[np.ndarray], count: int, user: np.ndarray | None, batch_size: int
) -> tuple[np.ndarray, list[Part]]:
    """`members[block, slot]`, and the blocks. Padding repeats real rows, so that the model is finite on it."""
    if user is not None and (outside := (user < 0) | (user >= count)).any():
        raise DataError(f"user= holds {listing(np.unique(user[outside]))}, outside the plate's 0 to {count - 1}.")
    loads = np.ones(count, int) if user is None else np.bincount(user, minlength=count)
    members = (_own_blocks if in_parts() else user_blocks)(loads, 2 * count / batch_size)
    order = None if user is None else np.argsort(user, kind="stable")
    # Observations are told from users by their number, so the two must differ.
    length = max(np.where(members < 0, 0, loads[members]).sum(axis=1).max(), members.shape[1] + 1)

    def part(users: np.ndarray) -> Part:
        if order is None:
            return Part([_sliced(array, {count: users}) for array in arrays], users >= 0, None)
        rows, slots = rows_of(users, np.append(0, np.cumsum(loads)))
        taken = {count: users, len(order): np.resize(order[rows], length)}
        sliced = [
            np.resize(slots, length) if np.array_equal(array, user) else _sliced(array, taken) for array in arrays
        ]
        return Part(sliced, users >= 0, np.arange(length) < len(rows))

    return members, [part(users) for users in members]


def _own_blocks(loads: np.ndarray, wanted: float) -> np.ndarray:
    """`user_blocks` of the users in this part of the data, as many as in each other part."""
    if (shared := (parts := total((loads > 0).astype(np.int32))) > 1).any():
        raise DataError(
            f"{shared.sum():,} of {shared.size:,} users are in more than one part of the data (user = "
            f"{listing(np.flatnonzero(shared))}). Keep a user's rows in one part, and number users across all parts."
        )
    own = np.flatnonzero((loads > 0) | ((parts == 0) & is_first()))
    members = user_blocks(loads[own], min(wanted, min(of_parts(len(own))) // TOGETHER * TOGETHER))
    return np.where(members < 0, -1, own[members])


def _sliced(array: np.ndarray, taken: Mapping[int, np.ndarray]) -> np.ndarray | None:
    axis = next((axis for axis, length in enumerate(array.shape) if length in taken), None)
    return None if axis is None else np.take(array, taken[array.shape[axis]], axis)


def require_same_density(
    blocks: Callable[[np.ndarray], float], whole: Callable[[np.ndarray], float], size: int
) -> None:
    point = 0.1 * np.random.default_rng(0).standard_normal(size)
    remedy = (
        "With batch_size=, users must be independent given the global unknowns, and every array with a row per user or "
        "per observation must come in through the data. Name a long table's column of user positions with user=, and "
        "centre or scale columns before the model, not in it."
    )
    try:
        found = blocks(point)
    except (TypeError, ValueError, AssertionError, IndexError) as error:
        raise DataError(f"The model cannot be run on a block of users ({error}). {remedy}") from error
    if not np.isfinite(expected := whole(point)):
        return
    if not abs(found - expected) <= 1e-9 * (abs(expected) + size):
        raise DataError(f"The model's density changes when it is cut into blocks of users. {remedy}")
