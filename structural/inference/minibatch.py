"""Row-wise minibatch SVI for any NumPyro model with a plate of users.

Adam fits independent normal guides. Alone they would make the global unknowns' intervals too narrow, so a few Newton
steps follow, whose Hessian lets every user's guide respond to the global unknowns (Giordano et al. 2018).
That gives these a full covariance, and each user's draws their dependence on them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structural.distributed.calls import from_first, in_parts, of_parts, total
from structural.inference.asymptotics import matched_normals
from structural.inference.chains import Posterior
from structural.inference.plates import CutModel, Part, cut_data, require_same_density
from structural.inference.program import Program
from structural.inference.rowwise import Noise, Normal, Optimiser, Schedule, Slopes, stratified_normals
from structural.inference.settings import Settings
from structural.inference.starts import posterior_slope
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads, progress_bar
from structural.results.result import Finding

_MAX_FULL_RANK, _MAX_EPOCHS, _NEWTON_STEPS, _POINTS = 200, 4000, 8, 16
_TOLERANCE_PER_USER, _SETTLED = 2e-3, 0.3


@dataclass(frozen=True)
class _Objective:
    model: CutModel

    def slopes(
        self, shared: Normal, rows: Normal, settled: Any, block: Part, common: Any, noise: Noise, rate: Any
    ) -> Slopes:
        def bound(shared: Normal, rows: Normal) -> Any:
            density = self.model.log_density(shared.draw(noise), rows.draw(noise), block, *common)
            return density + common[1] * shared.entropy.sum() + rows.entropy.sum(axis=1) @ block.users

        value, slopes = jax.value_and_grad(bound, (0, 1))(shared, rows)
        return Slopes(value, slopes[0], slopes[1], settled)


class _Response(NamedTuple):
    """A block's slope and information in the global unknowns once its rows have adjusted, and how the rows adjust."""

    slope: Any
    information: Any
    row_step: Any
    row_slopes: Any


def fit_by_rows(
    program: Program, arrays: list[Any], settings: Settings, batch_size: int, plate: str | None, user: np.ndarray | None
) -> Posterior:
    """Draws of the program's vector. `user` gives each observation's user, if the data are a long table."""
    model = CutModel.of(program, arrays, plate, None if user is None else len(user))
    shared_at, rows_at = model.positions
    members, blocks = cut_data(list(map(np.asarray, arrays)), len(rows_at), user, batch_size)
    common = (
        [array if own is None else None for array, own in zip(arrays, blocks[0].arrays, strict=True)],
        np.float64(1 / total(len(blocks))),
    )

    def in_blocks(point: np.ndarray) -> float:
        inputs = [
            (point[shared_at], point[rows_at[users]], block, *common)
            for users, block in zip(members, blocks, strict=True)
        ]
        density = compiled(CutModel.log_density, model, *inputs[0])
        return total(sum(float(density(*own)) for own in inputs))

    require_same_density(in_blocks, lambda point: posterior_slope(program, arrays)(point)[0], program.size)
    shared, first = (
        Normal(np.zeros(shape), np.full(shape, -2.0)) for shape in (len(shared_at), rows_at[members[0]].shape)
    )
    rng, schedule = (
        np.random.default_rng(settings.seed),
        Schedule(_TOLERANCE_PER_USER * len(rows_at), settings.max_steps or _MAX_EPOCHS, (0.2, 0.05, 0.01)),
    )
    optimiser = Optimiser(_Objective(model), shared, first, None, blocks[0], common, len(blocks))
    solution = optimiser.run(
        [first] * len(blocks), [None] * len(blocks), blocks, schedule, rng, "SVI", settings.progress
    )
    rows = np.stack([np.hstack(own) for own in solution.rows])
    centre, root, slopes, finding = _full_rank(model, solution.shared, rows, blocks, common, rng, settings.progress)

    # Parts of equal shape have drawn the same numbers so far, and their users' draws must be independent.
    rng = np.random.default_rng([settings.seed, int(members.max())]) if in_parts() else rng
    count, width = settings.chains * settings.kept, rows_at.shape[1]
    offsets, draws = from_first(matched_normals(count, len(centre), rng) @ root.T), np.empty((count, program.size))
    draws[:, shared_at] = centre + offsets
    for users, own, slope in zip(members, rows, slopes, strict=True):
        loc, scale, real = own[:, :width], np.exp(own[:, width:]), users >= 0
        noise = stratified_normals(count, loc.size, rng).reshape(count, *loc.shape)
        moved = 0 if slope is None else np.einsum("ukp,dp->duk", slope[:, :width], offsets)
        draws[:, rows_at[users[real]]] = (loc + scale * noise + moved)[:, real]
    if in_parts():
        columns = rows_at[members[members >= 0]]
        for theirs, values in of_parts([columns, draws[:, columns]]):
            draws[:, theirs] = values
    return Posterior(draws.reshape(settings.chains, settings.kept, -1), {}, (solution.finding("SVI"), finding))


def _full_rank(
    model: CutModel,
    shared: Normal,
    rows: np.ndarray,
    blocks: list[Part],
    common: Any,
    rng: np.random.Generator,
    progress: bool,
) -> tuple[np.ndarray, np.ndarray, list[Any], Finding]:
    """The global unknowns' centre and covariance root, and the rows' slopes in them. Success also moves `rows`."""
    size = len(shared.loc)
    independent = (shared.loc, np.diag(np.exp(shared.log_scale)), [None] * len(blocks))
    if not 0 < size <= _MAX_FULL_RANK:
        message = f"{size:,} global unknowns are treated as independent, which can make their intervals too narrow."
        return *independent, Finding(message, problem=size > 0)
    require_memory(
        3.0 * rows.size * size, f"The response of every user to {size} global unknowns", "Use fewer of either."
    )
    seeds, shape = rng.integers(2**32, size=len(blocks)), (rows.shape[1], rows.shape[2] // 2)
    respond = compiled(_respond, model, shared.loc, rows[0], np.zeros((_POINTS, *shape)), blocks[0], common)
    centre, moved = shared.loc, rows

    def response(at: int) -> _Response:
        noise = stratified_normals(_POINTS, shape[0] * shape[1], np.random.default_rng(seeds[at])).reshape(-1, *shape)
        return _Response(*map(np.asarray, respond(centre, moved[at], noise, blocks[at], common)))

    with progress_bar("Covariance", None, progress) as bar:
        for _ in range(_NEWTON_STEPS):
            found = _Response(*map(np.stack, zip(*map_threads(response, range(len(blocks)), bar), strict=True)))
            information, slope = total((found.information.sum(axis=0), found.slope.sum(axis=0)))
            if not (np.isfinite(information).all() and np.linalg.eigvalsh(information)[0] > 0):
                break
            covariance = np.linalg.inv(information)
            step = covariance @ slope
            change, width = found.row_step + found.row_slopes @ step, shape[1]
            change[..., width:] = np.clip(change[..., width:], -1, 1)
            centre, moved = centre + step, moved + change
            if np.abs(step / np.sqrt(np.diag(covariance))).max() < _SETTLED:
                rows[...] = moved
                message = (
                    "The global unknowns have a full covariance. Each user's own are independent normals given them."
                )
                return centre, np.linalg.cholesky(covariance), list(found.row_slopes), Finding(message)
    message = (
        "The bound has no clear maximum in the global unknowns, so they may be wrong and their intervals too narrow. "
        "Put the data on a scale near 1, check that the model is identified, or use method='mcmc'."
    )
    return *independent, Finding(message, problem=True)


def _respond(model: CutModel, centre: Any, rows: Any, noise: Any, block: Part, common: Any) -> _Response:
    """`rows[user]` holds a guide's means and then the logs of its spreads."""
    size, width = len(centre), rows.shape[1] // 2

    def bound(centre: Any, rows: Any) -> Any:
        draws = rows[:, :width] + jnp.exp(rows[:, width:]) * noise
        return (
            jax.vmap(lambda own: model.log_density(centre, own, block, *common))(draws).mean()
            + rows[:, width:].sum(axis=1) @ block.users
        )

    (slope, row_slope), push = jax.linearize(jax.grad(bound, (0, 1)), centre, rows)
    # Users do not interact, so one product gives a column of every user's own Hessian.
    by_shared, by_rows = jax.lax.map(
        lambda unit: push(unit[:size], jnp.broadcast_to(unit[size:], rows.shape)), jnp.eye(size + 2 * width)
    )
    cross, own = jnp.moveaxis(by_rows[:size], 0, -1), -jnp.moveaxis(by_rows[size:], 0, -1)
    # At the optimum a spread's precision is the mean curvature, which these few points give far better than its slope.
    curvature = jnp.diagonal(own, axis1=1, axis2=2)
    excess = jnp.exp(2 * rows[:, width:]) * curvature[:, :width]
    row_slope = row_slope.at[:, width:].set(-curvature[:, width:] * jnp.log(jnp.where(excess > 0, excess, 1.0)) / 2)
    own = jnp.where(block.users[:, None, None], own, jnp.eye(2 * width))
    solved = jnp.linalg.solve(own, jnp.concatenate([row_slope[..., None], cross], axis=2))
    explained = jnp.einsum("ukp,ukq->pq", cross, solved)
    return _Response(slope + explained[:, 0], -by_shared[:size] - explained[:, 1:], solved[..., 0], solved[..., 1:])
