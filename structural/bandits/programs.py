"""The core of Thompson sampling over a NumPyro model: draws by NUTS, renewed in batches from where they stood."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.infer.hmc import hmc
from numpyro.primitives import Messenger

from structural.bandits import chances
from structural.bandits.arrays import Array, State, namespace
from structural.bandits.core import Core, Observations
from structural.errors import ConvergenceError, DataError, listing
from structural.inference.binding import bind
from structural.inference.program import Program
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64, to_numpy

EXPECTED, CHAINS = "expected_reward", 2
_PAGE, _FIRST_PAGES, _ENLARGEMENT = 256, 64, 8
_WARMUP, _MAX_DENSE, _TREE_DEPTH = 100, 50, 8
_CONTEXTS_AT_ONCE = 16


def _observes(site: dict[str, Any]) -> bool:
    """NumPyro adds the Jacobian of a constrained unknown as an observed site, but it belongs to the prior."""
    return site["type"] == "sample" and site["is_observed"] and not re.fullmatch("_.*_log_det", site["name"])


class _Counted(Messenger):
    """Leaves the rows that only fill a page out of the likelihood."""

    def __init__(self, counted: Array) -> None:
        super().__init__()
        self.counted = counted

    def process_message(self, message: dict[str, Any]) -> None:
        if _observes(message):
            if (shape := jnp.shape(message["value"]) or message["fn"].batch_shape)[:1] == self.counted.shape:
                batch_axes = max(len(shape) - len(message["fn"].event_shape), 1)
                message["fn"] = message["fn"].mask(self.counted.reshape(-1, *[1] * (batch_axes - 1)))
            else:
                raise DataError(f"The site {message['name']!r} must observe a value for each row of the context.")


def program_of(model: Callable[..., Any], features: int, arm_values: tuple[Any, ...]) -> Program:
    """The model as a program of the arrays `[context, arm, reward, counted]`, with an `expected_reward` site."""

    def paged(data: tuple[Array, ...]) -> None:
        context, arm, reward, counted = data
        with _Counted(counted), handlers.trace() as sites:
            model(context, jnp.asarray(arm_values)[arm], reward)
        observed = [site for site in sites.values() if _observes(site)]
        if not observed:
            raise DataError("The model observes nothing. Pass the reward, or a function of it, to a site as obs=.")
        if EXPECTED in sites:
            if jnp.shape(sites[EXPECTED]["value"]) != reward.shape:
                raise DataError(f"The site {EXPECTED!r} must hold one number for each row of the context.")
        elif len(observed) == 1 and observed[0]["value"] is reward:
            numpyro.deterministic(EXPECTED, jnp.broadcast_to(observed[0]["fn"].mean, reward.shape))
        else:
            raise DataError(
                f"The model does not observe the reward itself, so it must say what to maximise: add "
                f"numpyro.deterministic({EXPECTED!r}, ...), with a value for each row."
            )

    def blank(rows: int) -> tuple[np.ndarray, ...]:
        return np.zeros((rows, features)), np.zeros(rows, int), np.ones(rows), np.ones(rows, bool)

    program, other = (bind(paged, blank(rows))[0] for rows in (_PAGE, 3))
    program.require_priors("mcmc")
    if by_row := [site.name for site in set(program.sites) - set(other.sites)]:
        raise DataError(f"The unknowns {listing(by_row)} have a value for each row. Sum or integrate them out.")
    return program


@dataclass(frozen=True, kw_only=True)
class ProgramCore(Core):
    """`positions` are unconstrained draws and `values` the same by site, given the first `fitted` of the `rows`.

    A row is a context, an arm and a reward. The likelihood is summed a page of rows at a time, so one compiled
    program serves any number of them.
    """

    program: Program
    batch: int
    growth: float
    draws: int

    @in_float64
    def init(self, seed: int) -> State:
        key = np.random.default_rng(seed).integers(2**32, size=2, dtype=np.uint32)
        rows = np.zeros((_PAGE * _FIRST_PAGES, self.features + 2))
        return {"counts": np.zeros(self.arms), "rows": rows, "key": key} | self._run(ProgramCore._prior, key)

    def preferences(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        return chances.best_of_draws(self.expected(state, context), available)

    def expected(self, state: State, context: Array) -> Array:
        """The expected reward by context, draw and arm."""
        if namespace(context) is not np:
            return self._expected(state["positions"], context)
        if context.ndim == 1:
            values = self._run(ProgramCore._expected, state["positions"], context)
        else:
            starts = range(0, len(context), _CONTEXTS_AT_ONCE)
            parts = (context.take(np.arange(start, start + _CONTEXTS_AT_ONCE), 0, mode="clip") for start in starts)
            values = np.concatenate([self._run(ProgramCore._expected, state["positions"], part) for part in parts])
            values = values[: len(context)]
        if np.isnan(values).any():
            raise DataError("The model's expected reward is not a number at this context. Check the model and priors.")
        return values

    def absorb(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        if namespace(state["rows"]) is np:
            return self.update_many(state, Observations(context[None], np.array([arm]), np.array([reward]), None))
        rows = state["rows"].at[state["counts"].sum().astype(int)].set(jnp.append(context, jnp.array([arm, reward])))
        state = state | {"rows": rows, "counts": state["counts"].at[arm].add(1)}
        unchanged = {name: state[name] for name in ("positions", "values", "fitted", "diverging")}
        return state | jax.lax.cond(self._due(state), lambda: self._posterior(state), lambda: unchanged)

    def own(self, state: State) -> State:
        """Nothing that a state counts is ever overwritten, and a copy of its rows would grow with time."""
        return state

    def update_many(self, state: State, rows: Observations, progress: bool = False) -> State:
        new = np.column_stack([rows.context, rows.arm, rows.reward])
        self._require_possible(state, new)
        state, start = self.with_room(state, len(new)), int(state["counts"].sum())
        # Written in place, past the rows that the earlier state counts, so that a step's cost does not grow.
        state["rows"][start : start + len(new)] = new
        state = state | {"counts": state["counts"] + np.bincount(rows.arm, minlength=self.arms)}
        return self.refitted(state) if self._due(state) else state

    def refitted(self, state: State) -> State:
        fresh = self._run(ProgramCore._posterior, state)
        if not np.isfinite(fresh["positions"]).all():
            raise ConvergenceError("The model's posterior could not be sampled. Check its scales and its priors.")
        return state | fresh

    def with_room(self, state: State, rewards: int) -> State:
        size, needed = len(state["rows"]), state["counts"].sum() + rewards
        if size >= needed:
            return state
        while size < needed:
            size *= _ENLARGEMENT
        require_memory(2 * size * (self.features + 2), f"Keeping {needed:,.0f} rewards", "Use LinTS or LogisticTS.")
        rows = np.zeros((size, self.features + 2))
        rows[: len(state["rows"])] = state["rows"]
        return state | {"rows": rows}

    def _due(self, state: State) -> Array:
        waiting = state["counts"].sum() - state["fitted"]
        return (waiting >= self.batch) & (waiting >= self.growth * state["fitted"])

    @in_float64
    def _run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return to_numpy(compiled(method, self, *arguments)(*arguments))

    def _require_possible(self, state: State, rows: np.ndarray) -> None:
        """One row outside the model's support would stop every later refit."""
        size = 1 if len(rows) == 1 else _PAGE
        for start in range(0, len(rows), size):
            page = rows.take(np.arange(start, start + size), 0, mode="clip")
            if not self._run(ProgramCore._possible, state["positions"][:: self.draws // 8], page):
                raise DataError(
                    f"The model gives no probability to some of the rewards {listing(np.unique(page[:, -1]))}. "
                    "Check them against the distribution that it observes."
                )

    def _possible(self, positions: Array, rows: Array) -> Array:
        def possible(position: Array) -> Array:
            arrays = _arrays(rows, len(rows))
            sites = self.program.observed_sites(self.program.constrain(position, arrays), arrays).values()
            inside = [jnp.all(site["fn"].support(site["value"])) for site in sites if site["value"].size]
            return jnp.all(jnp.array(inside)) & jnp.isfinite(self.program.log_density(position, arrays))

        return jax.vmap(possible)(positions).any()

    def _expected(self, positions: Array, context: Array) -> Array:
        count = int(np.prod(context.shape[:-1]))
        contexts = jnp.repeat(context.reshape(count, self.features), self.arms, axis=0)
        rows = jnp.column_stack([contexts, jnp.tile(jnp.arange(self.arms), count), jnp.ones(len(contexts))])
        values = jax.vmap(lambda position: self.program.constrain(position, _arrays(rows, 0))[EXPECTED])(positions)
        return jnp.moveaxis(values.reshape(self.draws, *context.shape[:-1], self.arms), 0, -2)

    def _described(self, positions: Array, fitted: Array, diverging: Array) -> State:
        arrays = _arrays(jnp.ones((1, self.features + 2)), 0)
        values = jax.vmap(lambda position: self.program.constrain(position, arrays))(positions)
        values = {site.name: values[site.name] for site in self.program.sites}
        return {"positions": positions, "values": values, "fitted": fitted, "diverging": diverging}

    def _prior(self, key: Array) -> State:
        arrays = _arrays(jnp.ones((1, self.features + 2)), 0)

        def draw(key: Array) -> Array:
            sites = handlers.trace(handlers.seed(self.program.model, key)).get_trace(arrays)
            return self.program.unconstrain({s.name: sites[s.name]["value"] for s in self.program.sites}, arrays)

        positions = jax.vmap(draw)(jax.random.split(_key(key), self.draws))
        return self._described(positions, jnp.zeros((), float), jnp.zeros(self.draws, bool))

    def _posterior(self, state: State) -> State:
        count = state["counts"].sum()
        key = jax.random.fold_in(_key(state["key"]), count.astype(int))
        density = _log_density(self.program, state["rows"], count.astype(int))

        def renew(round_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
            return _sample(density, last[0], jax.random.fold_in(key, round_))

        # The last draws give the sampler its coordinates. After a leap in the data they must first catch up.
        rounds = jnp.where(count > 3 * state["fitted"], 3, 1)
        positions, diverging = jax.lax.fori_loop(0, rounds, renew, (state["positions"], state["diverging"]))
        return self._described(positions, count, diverging)


def _key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _arrays(rows: Array, count: Array) -> list[Array]:
    """What the program takes. Rows past `count` are not in the likelihood."""
    return [rows[:, :-2], rows[:, -2].astype(int), rows[:, -1], jnp.arange(len(rows)) < count]


def _log_density(program: Program, rows: Array, count: Array) -> Callable[[Array], Array]:
    """The posterior given the first `count` rows. The loop's length is not fixed, so it sums the gradient itself."""

    def on_page(position: Array, start: Array, end: Array) -> tuple[Array, Array]:
        page = jax.lax.dynamic_slice_in_dim(rows, start, _PAGE)
        filled = jnp.where((jnp.arange(_PAGE) < count - start)[:, None], page, rows[0])
        return program.slope(position, _arrays(filled, end - start))

    def slope(position: Array) -> tuple[Array, Array]:
        pages = (count + _PAGE - 1) // _PAGE

        def add(page: Array, total: tuple[Array, Array]) -> tuple[Array, Array]:
            return jax.tree.map(jnp.add, total, on_page(position, page * _PAGE, count))

        # Each page's density includes the prior, which must count once.
        prior = program.slope(position, _arrays(rows[:1], 0))
        return jax.lax.fori_loop(0, pages, add, jax.tree.map(lambda part: (1 - pages) * part, prior))

    density = jax.custom_vjp(lambda position: slope(position)[0])
    density.defvjp(slope, lambda gradient, cotangent: (cotangent * gradient,))
    return density


def _sample(density: Callable[[Array], Array], last: Array, key: Array) -> tuple[Array, Array]:
    """As many new draws as `last`, by chains that resume in coordinates whitened by it, and which of them diverged."""
    draws, size = last.shape
    centre, spread = last.mean(0), last.std(0) + 1e-12
    scaled = (last - centre) / spread
    mixing = jnp.linalg.cholesky(scaled.T @ scaled / draws + 1e-8 * jnp.eye(size)) if size <= _MAX_DENSE else None

    def position(white: Array) -> Array:
        return centre + spread * (white if mixing is None else white @ mixing.T)

    start, step = hmc(lambda white: -density(position(white)), algo="NUTS")
    start = functools.partial(start, num_warmup=_WARMUP, trajectory_length=None, max_tree_depth=_TREE_DEPTH)

    def advance(state: Any, _: None) -> tuple[Any, tuple[Array, Array]]:
        state = step(state)
        return state, (state.z, state.diverging)

    def chain(beginning: tuple[Array, Array]) -> tuple[Array, Array]:
        first = beginning[0] if mixing is None else jax.scipy.linalg.solve_triangular(mixing, beginning[0], lower=True)
        white, diverging = jax.lax.scan(advance, start(first, rng_key=beginning[1]), length=_WARMUP + each)[1]
        return white[_WARMUP:], diverging[_WARMUP:]

    each = draws // CHAINS
    white, diverging = jax.lax.map(chain, (scaled[each - 1 :: each], jax.random.split(key, CHAINS)))
    return position(white.reshape(draws, size)), diverging.ravel()
