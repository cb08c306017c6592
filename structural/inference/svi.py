"""Stochastic variational inference with a Gaussian guide and a stopping rule.

The guide is full-rank over the global parameters and mean-field over large per-user or per-item tables.
It is fitted in rounds. Each round runs Adam in the coordinates in which the current guide is standard normal,
so one learning rate and one tolerance, both in posterior standard deviations, suit every model.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.linalg import solve_triangular
from scipy.stats import genpareto

from structural.distributed.calls import from_first
from structural.distributed.checkpoints import Stage, require_same_model
from structural.errors import ConvergenceError
from structural.inference.asymptotics import matched_normals
from structural.inference.chains import Posterior, require_room_for_draws
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.inference.starts import (
    PosteriorSlope,
    finite_start,
    has_finite_slope,
    laplace,
    posterior_slope,
    signature,
)
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.numerics.threads import progress_bar
from structural.results.result import Finding

_MAX_FULL_RANK = 200
_TOLERANCE = 0.05
_TRAVEL_RATE, _POLISH_RATE = 0.1, 0.02
_FIRST_ROUND = 25
_ADAM = optax.scale_by_adam(b2=0.99, eps=0.1)


class _Guide(NamedTuple):
    """A normal whose `joint` coordinates have the covariance root `root`, and the others the spreads `scale`."""

    joint: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    scale: np.ndarray

    def offset(self, noise: np.ndarray) -> np.ndarray:
        offset = np.empty_like(noise)
        offset[..., self.joint] = noise[..., self.joint] @ self.root.T
        offset[..., ~self.joint] = noise[..., ~self.joint] * self.scale
        return offset

    def whiten_gradient(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return gradient[..., self.joint] @ self.root, gradient[..., ~self.joint] * self.scale

    def moved(self, move: dict[str, Any]) -> "_Guide":
        shift = np.empty(self.mean.size)
        shift[self.joint], shift[~self.joint] = move["joint"], move["table"]
        root = self.root @ _triangle(move["root"], np)
        return _Guide(self.joint, self.mean + self.offset(shift), root, self.scale * np.exp(move["scale"]))

    def log_weights(self, slope: PosteriorSlope, noise: np.ndarray) -> np.ndarray:
        """log(posterior / guide) up to a constant of the model: their mean is the evidence lower bound."""
        values = np.array([value for value, _ in slope.at_each(self.mean + self.offset(noise))])
        entropy = np.linalg.slogdet(self.root)[1] + np.log(self.scale).sum() + (noise**2).sum(axis=1) / 2
        return np.nan_to_num(values + entropy, nan=-np.inf, neginf=-np.inf)


class _Round(NamedTuple):
    """A round's Adam steps so far: the guide's `move`, and its `total` over those in the round's second half."""

    move: dict[str, Any]
    total: dict[str, Any]
    adam: Any
    steps: int = 0
    failures: int = 0

    @classmethod
    def around(cls, guide: _Guide) -> "_Round":
        full, table = np.zeros(len(guide.root)), np.zeros(guide.scale.size)
        move = {"joint": full, "root": np.diag(full), "table": table, "scale": table}
        return cls(move, move, optax.ScaleByAdamState(np.zeros((), np.int32), move, move))

    def mean_move(self) -> dict[str, Any]:
        if self.failures > self.steps / 2:
            raise ConvergenceError("SVI failed: the model's gradient is not finite at most draws. Try method='mcmc'.")
        return jax.tree.map(lambda part: part / (self.steps - self.steps // 2), self.total)


def fit_svi(
    program: Program, data: Any, settings: Settings, start: np.ndarray | None = None, scale: np.ndarray | None = None
) -> Posterior:
    """Draws from the fitted guide. `start` and `scale` are rough guesses at the posterior's centre and spread."""
    require_room_for_draws(settings, program.size)
    joint = program.spread(lambda site: program.size <= _MAX_FULL_RANK or not site.in_plate or start is not None)
    what = f"A full-rank guide over {joint.sum():,} parameters"
    require_memory(10 * joint.sum() ** 2, what, "Put per-user and per-item parameters inside a numpyro.plate.")
    require_same_model(lambda: signature(program, data))

    def witness(state: tuple[Any, ...]) -> np.ndarray:
        reached, noise = state[0].moved(state[1].move), np.random.default_rng(0).standard_normal((2, program.size))
        return signature(program, data, reached.mean + reached.offset(np.vstack([noise, -3 * noise])))

    rng, stage = np.random.default_rng(settings.seed), Stage("SVI", witness)
    slope = posterior_slope(program, data)
    start = finite_start(has_finite_slope(slope), np.zeros(program.size) if start is None else start, rng)
    scale = np.full(program.size, 0.1) if scale is None else scale
    guide = _Guide(joint, start, np.diag(scale[joint]), scale[~joint])
    if joint.all() and not stage.is_resumed:
        guide = from_first(_better_start(slope, guide, settings, rng))

    budget, fresh = settings.max_steps or 20_000, _Round.around(guide)
    like = (np.zeros((2, len(guide.root))), np.zeros((2, guide.scale.size)))
    update = compiled(_update, None, fresh.move, fresh.adam, like, like, _POLISH_RATE)
    first = (guide, fresh, 0, _FIRST_ROUND, np.inf)
    (guide, current, steps, length, change), rng.bit_generator.state = stage.resumed(first, rng.bit_generator.state)
    with progress_bar("SVI", None, settings.progress) as bar:
        while steps < budget and change > _TOLERANCE:
            length = min(length, budget - steps)
            rate = _TRAVEL_RATE if 0.5 < change < np.inf else _POLISH_RATE
            while current.steps < length:
                current = _step(slope, update, guide, current, rate, rng, counts=current.steps >= length // 2)
                stage.save((guide, current, steps, length, change), rng.bit_generator.state)
                bar.update()
            move, current = current.mean_move(), fresh
            guide, steps = guide.moved(move), steps + length
            # Table entries are many and noisy: asking the worst of them to settle would never end.
            typical = [np.sqrt(np.mean(move[name] ** 2)) for name in ("table", "scale") if move[name].size]
            spread = np.log(np.linalg.norm(_triangle(move["root"], np), axis=1))
            change = max(*np.abs([*move["joint"], *spread, *typical]), 0.0 if length >= _FIRST_ROUND else np.inf)
            # A round that moved nearly as far as its rate allows is still travelling; any other is averaging noise.
            length = length if change > 0.4 * rate * length else min(2 * length, 1600)
    stage.save((guide, current, steps, length, change), rng.bit_generator.state, now=True)

    findings = (_stopping_finding(change, steps), _accuracy_finding(guide, slope, rng))
    noise = matched_normals(settings.chains * settings.kept, program.size, rng)
    return Posterior((guide.mean + guide.offset(noise)).reshape(settings.chains, settings.kept, -1), {}, findings)


def _better_start(slope: PosteriorSlope, plain: _Guide, settings: Settings, rng: np.random.Generator) -> _Guide:
    mode = laplace(slope, plain.mean, np.diag(plain.root), settings.progress)
    # In a hierarchical model the mode can sit in the neck of a funnel, far from the mass. The bound tells.
    noise = rng.standard_normal((8, plain.mean.size))
    # Rounding can flip the sign of an eigenvector, and with it every draw. The triangular root is unique.
    upper = np.linalg.qr(mode.root.T, mode="r")
    curved = plain._replace(mean=mode.mean, root=upper.T * np.sign(np.diag(upper)))
    return max(curved, plain, key=lambda guide: guide.log_weights(slope, noise).mean())


def _step(
    slope: PosteriorSlope,
    update: Any,
    guide: _Guide,
    current: _Round,
    rate: float,
    rng: np.random.Generator,
    *,
    counts: bool,
) -> _Round:
    move, total, adam, steps, failures = current
    noise, moved = np.outer([1.0, -1.0], rng.standard_normal(guide.mean.size)), guide.moved(move)
    gradients = np.stack([gradient for _, gradient in slope.at_each(moved.mean + moved.offset(noise))])
    if is_finite := bool(np.isfinite(gradients).all()):
        parts = (noise[:, guide.joint], noise[:, ~guide.joint])
        move, adam = update(move, adam, parts, guide.whiten_gradient(gradients), rate)
        move = jax.tree.map(np.asarray, move)
    total = jax.tree.map(np.add, total, move) if counts else total
    return _Round(move, total, adam, steps + 1, failures + (not is_finite))


def _triangle(raw: Any, backend: Any) -> Any:
    # Each row has up to n free entries, whose noise would otherwise add up to far more than the learning rate.
    return backend.tril(raw, -1) / np.sqrt(max(len(raw), 1)) + backend.diag(backend.exp(backend.diag(raw)))


def _update(_: None, move: Any, state: Any, noise: Any, gradients: Any, rate: Any) -> tuple[Any, Any]:
    """One Adam step on the path derivative (Roeder et al. 2017), which has no noise once the guide is exact."""
    joint_pull = gradients[0] + solve_triangular(_triangle(move["root"], jnp).T, noise[0].T).T
    table_pull = gradients[1] + noise[1] * jnp.exp(-move["scale"])

    def loss(move: Any) -> Any:
        joint = move["joint"] + noise[0] @ _triangle(move["root"], jnp).T
        table = move["table"] + noise[1] * jnp.exp(move["scale"])
        return -((joint * joint_pull).sum() + (table * table_pull).sum()) / len(joint)

    direction, state = _ADAM.update(jax.grad(loss)(move), state)
    return optax.apply_updates(move, jax.tree.map(lambda part: -rate * part, direction)), state


def _stopping_finding(change: float, steps: int) -> Finding:
    if change <= _TOLERANCE:
        return Finding(f"SVI converged in {steps:,} steps: its last round moved the fit {change:.3f} standard errors.")
    message = f"SVI has not converged after {steps:,} steps. Raise max_steps=, or use method='mcmc'."
    return Finding(message, problem=True)


def _accuracy_finding(guide: _Guide, slope: PosteriorSlope, rng: np.random.Generator) -> Finding:
    """Judge the guide by its importance weights (Yao et al. 2018): even weights mean that it is the posterior."""
    if guide.scale.size:
        message = (
            f"{guide.scale.size:,} parameters inside plates are treated as independent, which can make the intervals "
            "of the other parameters too narrow. Confirm them with method='mcmc'."
        )
        return Finding(message, problem=True)
    log_weights = guide.log_weights(slope, rng.standard_normal((30, guide.mean.size)))
    if np.isfinite(log_weights).all() and log_weights.std() < 0.5:
        return Finding(f"The posterior is close to normal (spread of log importance weights {log_weights.std():.2f}).")
    log_weights = np.append(log_weights, guide.log_weights(slope, rng.standard_normal((370, guide.mean.size))))
    weights = np.sort(np.exp(log_weights - log_weights.max()))
    shape = genpareto.fit((weights[-60:] - weights[-61]) / weights[-60:].mean(), floc=0)[0]
    if shape < 0.7 or weights.sum() ** 2 / (weights**2).sum() > 0.25 * weights.size:
        return Finding(f"A normal approximates the posterior adequately (Pareto k {shape:.2f}).")
    message = (
        f"The posterior is far from normal (Pareto k {shape:.2f}; the limit is 0.7), so SVI's intervals are "
        "probably too narrow. Use method='mcmc'."
    )
    return Finding(message, problem=True)
