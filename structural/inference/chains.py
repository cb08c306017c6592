"""Run Markov chains side by side in threads and processes, for any transition kernel."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from structural.distributed.calls import spread
from structural.distributed.checkpoints import Stage
from structural.distributed.packing import leaves_of, rebuilt
from structural.inference.convergence import MAX_R_HAT, MIN_ESS, mixing
from structural.inference.settings import Settings
from structural.numerics.batches import concatenate, first_rows, scan_first, steps_per_call
from structural.numerics.compilation import compiled
from structural.numerics.devices import ASSUMED_STEPS
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads
from structural.results.result import Finding

# (static, state, shared) -> (state, record). A record holds the "position" and the sampler's statistics.
Transition = Callable[[Any, Any, Any], tuple[Any, dict[str, Any]]]
_MAX_THINNING = 8
# Chains stop this often, to be saved and to hear of another process's failure.
_SECONDS_PER_TURN = 10.0
# Of all the chains in a usual run.
_ITERATIONS = 6000


@dataclass(frozen=True)
class Posterior:
    """Unconstrained draws, `positions[chain, draw, :]`, and what the method has to say about them."""

    positions: np.ndarray
    statistics: dict[str, np.ndarray]
    findings: tuple[Finding, ...] = ()


class Chains:
    """The states of several chains, and a compiled kernel that advances them.

    Each state carries its own random key, so neither where it runs nor the length of a call changes the draws.
    """

    def __init__(self, transition: Transition, static: Hashable, like: Any, shared: Any, scalar: bool = False) -> None:
        self._advance = compiled(
            _advance, (transition, static), like, shared, 1, scalar=scalar, calls=_ITERATIONS / ASSUMED_STEPS
        )
        self._steps = 1
        self.states: list[Any] = []
        self.witness: Callable[[list[Any]], np.ndarray] | None = None

    def run(
        self, iterations: int, shared: Any, bar: tqdm, *, keep: bool = True, saved: bool = True
    ) -> dict[str, np.ndarray]:
        """Advance every chain, and return the records by chain and iteration. A checkpoint holds them if `saved`."""
        stop, stage, shown = threading.Event(), Stage("chains", self.witness, enabled=saved), bar.n
        first = [[0] * len(self.states), [[] for _ in self.states]]
        states, (done, records) = stage.resumed(list(self.states), first)

        def take_turn(chain: int) -> tuple[list[Any], int, Any]:
            own: list[Any] = []
            state, reached, until = states[chain], done[chain], time.perf_counter() + _SECONDS_PER_TURN
            while not own or (reached < iterations and time.perf_counter() < until and not stop.is_set()):
                count, began = min(self._steps, iterations - reached), time.perf_counter()
                state, buffers = jax.block_until_ready(self._advance(state, shared, count))
                self._steps = steps_per_call((time.perf_counter() - began) / count, buffers)
                own.append(first_rows(buffers, count) if keep else {})
                reached += count
                bar.update(count)
            return leaves_of(state), reached, concatenate(own)

        self._advance.wait()
        try:
            while running := [chain for chain, reached in enumerate(done) if reached < iterations]:
                turns = spread(lambda own: map_threads(take_turn, own), running)
                for chain, (leaves, reached, own) in zip(running, turns, strict=True):
                    states[chain], done[chain] = rebuilt(states[chain], leaves), reached
                    records[chain].append(own)
                stage.save(states, [done, records], now=min(done) == iterations)
                bar.update(shown + sum(done) - bar.n)
        finally:
            stop.set()
        bar.update(shown + sum(done) - bar.n)
        self.states = states
        return jax.tree.map(lambda *chains: np.stack(chains), *map(concatenate, records))

    def sample(self, settings: Settings, shared: Any, bar: tqdm) -> Posterior:
        """The kept draws. Unless their number was set, the run is doubled and thinned while that is likely to help."""
        records = self.run(settings.kept, shared, bar)
        thinning = 1
        while settings.draws is None and thinning < _MAX_THINNING and _needs_longer(records["position"]):
            bar.total += thinning * settings.kept * settings.chains
            more = [_thin(self.run(settings.kept, shared, bar), thinning) for _ in range(thinning)]
            records = _thin(concatenate([records, *more], axis=1), 2)
            thinning *= 2
        notes = (Finding(f"The chains ran {thinning} times the usual length, and were thinned."),) * (thinning > 1)
        return Posterior(records.pop("position"), records, notes)


def require_room_for_draws(settings: Settings, parameters: int) -> None:
    draws = settings.chains * settings.kept
    what = f"Keeping {draws:,} draws of {parameters:,} parameters"
    require_memory(4 * draws * parameters, what, "Ask for fewer draws or chains.")


def _needs_longer(positions: np.ndarray) -> bool:
    r_hat, ess = (np.nan_to_num(values, nan=1.0) for values in mixing(positions))
    # A margin, because the reported parameters are functions of these coordinates and mix a little differently.
    short = r_hat.max() > 1 + 0.8 * (MAX_R_HAT - 1) or ess.min() < 1.2 * MIN_ESS
    return bool(short and r_hat.max() < 1.3)


def _thin(records: dict[str, np.ndarray], step: int) -> dict[str, np.ndarray]:
    thinned = {name: values[:, step - 1 :: step] for name, values in records.items()}
    # A divergence must not vanish because its iteration was not kept.
    return thinned | {"diverging": records["diverging"].reshape(len(records["diverging"]), -1, step).any(axis=2)}


def _advance(kernel: tuple[Transition, Hashable], state: Any, shared: Any, count: Any) -> tuple[Any, Any]:
    transition, static = kernel
    return scan_first(lambda state, _: transition(static, state, shared), state, count)
