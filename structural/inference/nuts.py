"""NumPyro's No-U-Turn sampler, compiled once and run in threads."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from structural.distributed.checkpoints import require_same_model, settled
from structural.inference.chains import Chains, Posterior, require_room_for_draws
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.inference.starts import Gaussian, finite_start, signature, trusted_laplace
from structural.numerics.compilation import compiled
from structural.numerics.maximize import Slope
from structural.numerics.precision import to_device
from structural.numerics.threads import progress_bar

_MAX_DENSE = 25


def sample_nuts(program: Program, data: Any, settings: Settings, guess: Gaussian | None = None) -> Posterior:
    """Sample the posterior, in coordinates whitened by its normal approximation if it has a good one.

    With a `guess` the chains start within it. Otherwise they start far apart, so that R-hat can reveal other modes.
    """
    require_room_for_draws(settings, program.size)
    own = guess or trusted_laplace(program, data, settings)
    return Nuts(program, data, settings, whitened=own is not None).sample(data, own, scattered=guess is None)


class Nuts:
    """A sampler that compiles in the background, so that its guess can be found meanwhile.

    With `borrows_slope`, `sample` is given a guess and the log-density's slope, so starting compiles no model.
    """

    def __init__(
        self,
        program: Program,
        data: Any,
        settings: Settings,
        *,
        whitened: bool,
        borrows_slope: bool = False,
        scalar: bool = False,
    ) -> None:
        self._program, self._settings, vector = program, settings, np.zeros(program.size)
        kernel = _kernel(program, settings.warmup, settings.target_accept, not whitened and program.size <= _MAX_DENSE)
        shared = (data, (vector, np.zeros((program.size, program.size))) if whitened else None)
        first = ParamInfo(vector, *((np.zeros(()), vector) if borrows_slope else (None, None)))
        self._start = compiled(_Kernel.start, kernel, np.zeros(2, np.uint32), first, shared, scalar=scalar)
        self._chains = Chains(_Kernel.step, kernel, self._start.output, shared, scalar)

    def sample(
        self, data: Any, guess: Gaussian | None, *, scattered: bool = False, slope: Slope | None = None
    ) -> Posterior:
        settings, chains = self._settings, self._chains
        require_same_model(lambda: signature(self._program, data))
        guess = None if guess is None else Gaussian(*settled((guess.mean, guess.root)))
        shared = (data, None if guess is None else to_device((guess.mean, guess.root)))

        def start(key: np.ndarray, position: np.ndarray) -> Any:
            if slope is None or guess is None:
                return self._start(key, ParamInfo(position, None, None), shared)
            value, gradient = slope(guess.mean + guess.root @ position)
            return self._start(key, ParamInfo(position, np.asarray(-value), -gradient @ guess.root), shared)

        for rng in np.random.default_rng(settings.seed).spawn(settings.chains):
            key = rng.integers(2**32, size=2, dtype=np.uint32)

            def is_finite(position: np.ndarray, key: np.ndarray = key) -> bool:
                state = start(key, position)
                return bool(np.isfinite(state.potential_energy) and np.isfinite(state.z_grad).all())

            first = rng.uniform(-2, 2, self._program.size)
            if scattered and guess is not None:
                first = np.linalg.solve(guess.root, first - guess.mean)
            chains.states.append(start(key, finite_start(is_finite, first, rng)))

        def witness(states: list[Any]) -> np.ndarray:
            points = np.array([state.z for state in states])
            return signature(self._program, data, points if guess is None else guess.mean + points @ guess.root.T)

        chains.witness = witness
        with progress_bar("MCMC", settings.chains * (settings.warmup + settings.kept), settings.progress) as bar:
            chains.run(settings.warmup, shared, bar, keep=False)
            posterior = chains.sample(settings, shared, bar)
        require_same_model(lambda: witness(chains.states))
        if guess is None:
            return posterior
        return dataclasses.replace(posterior, positions=guess.mean + posterior.positions @ guess.root.T)


class _Kernel:
    """NumPyro's `init_kernel` leaves settings behind for `sample_kernel`, so the two are built and kept as a pair."""

    def __init__(self, program: Program, warmup: int, target_accept: float, dense: bool) -> None:
        def potential(data: Any, whitening: Any) -> Callable[[Any], Any]:
            if whitening is None:
                return lambda position: -program.log_density(position, data)
            return lambda position: -program.log_density(whitening[0] + whitening[1] @ position, data)

        start, self._step = hmc(potential_fn_gen=potential, algo="NUTS")
        self._start = functools.partial(
            start, num_warmup=warmup, target_accept_prob=target_accept, dense_mass=dense, trajectory_length=None
        )

    def start(self, key: Any, first: ParamInfo, shared: Any) -> Any:
        state = self._start(first, model_args=shared, rng_key=jax.random.wrap_key_data(key, impl="threefry2x32"))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)

    def step(self, state: Any, shared: Any) -> tuple[Any, dict[str, Any]]:
        state = self._step(state, shared)
        return state, {
            "position": state.z,
            "diverging": state.diverging,
            "energy": state.energy,
            "lp": -state.potential_energy,
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
        }


_kernel = functools.lru_cache(maxsize=64)(_Kernel)
