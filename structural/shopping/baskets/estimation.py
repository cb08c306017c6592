"""The maximisation of a model of baskets, with its orders drawn again as the fit improves.

Uniform orders would understate interactions: a complement follows its partner sooner than at random. Averaging over
many orders mends that, but every epoch would cost as many times more. So at the start and at each plateau, many orders
of each basket are weighed once, and two are kept by importance resampling.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import softmax

from structural.errors import DataError
from structural.inference.rowwise import Solution
from structural.inference.settings import Settings
from structural.numerics.compilation import compiled
from structural.numerics.memory import require_memory
from structural.shopping.baskets.data import Baskets, Steps, even_blocks, inclusion, steps_of
from structural.shopping.baskets.objective import BasketBound, Block, Running, Store
from structural.shopping.blocks import by_user, padded
from structural.shopping.factors import Table
from structural.shopping.latent.guides import Guides, each_draw
from structural.shopping.latent.objective import Climb

_KEPT, _MIN_ORDERS, _MAX_ORDERS, _MAX_BASKET = 2, 16, 64, 2**14
# Entries of a step's largest array, and of all those that weighing the orders may take before fewer are used.
_BLOCK_CELLS, _WEIGHING_CELLS = 2**19, 2**28
# The gain per purchase below which the bound has stopped rising, and the learning rate of each round.
_TOLERANCE, _RATES = 1e-3, (0.1, 0.04, 0.015)
_EPOCH_CELLS, _MIN_SAMPLES, _MAX_SAMPLES = 2**25, 128, 512
_BY_ORDER = ("item", "gap", "joined")


@dataclass(frozen=True, eq=False)
class Estimation:
    """`model` is a `Shopper`."""

    model: Any
    baskets: Baskets
    store: Store
    tables: tuple[Table, ...]
    priors: dict[str, Any]
    settings: Settings

    def run(self, starts: Any, held: Guides | None = None) -> tuple[Guides, np.ndarray | None, Solution]:
        """The guides, the `Tastes.exposure`, and the last round's solution with the trace of them all."""
        climb, tolerance = self._first_climb(), _TOLERANCE * max(len(self.baskets.item), 1)
        settings, traces = self.settings, []
        if held is None:
            climb = self._resampled(climb, climb.first_guides(starts), climb.settled, settings.seed)
        for rate in _RATES:
            guides, solution = climb.run(starts, tolerance, settings, "Baskets", held, (rate,))
            traces.append(solution.trace)
            left = settings.max_steps and settings.max_steps - len(solution.trace)
            if rate == _RATES[-1] or not solution.converged or left == 0:
                break
            settings = dataclasses.replace(settings, max_steps=left, seed=settings.seed + 1)
            climb, starts = self._resampled(climb, guides, solution.settled, settings.seed), solution
        trace = pd.concat(traces, ignore_index=True).rename_axis("epoch")
        solution = solution._replace(trace=trace, converged=solution.converged and rate == _RATES[-1])
        if not self.model.habits:
            return guides, None, solution
        return (
            guides,
            by_user([own.exposure[:, None] * own.relative for own in solution.settled], climb.members),
            solution,
        )

    @property
    def samples(self) -> int:
        """Sampling's noise flattens the fit a little, so small data get as many items as a large epoch would cost."""
        affordable = _EPOCH_CELLS / (len(self.baskets.item) + len(self.baskets.size))
        wanted = self.model.samples or int(np.clip(64 * (affordable // 64), _MIN_SAMPLES, _MAX_SAMPLES))
        return min(wanted, len(self.baskets.sales))

    @property
    def _width(self) -> float:
        return self.samples * (1 + len(self.store.horizon) / 4)

    def _first_climb(self) -> Climb:
        baskets, habits, rng = self.baskets, self.model.habits, np.random.default_rng([self.settings.seed, 2])
        (users, items), loads = baskets.by_user.shape, np.bincount(baskets.user, baskets.size + 1.0)
        if baskets.size.max() > _MAX_BASKET:
            raise DataError(f"A trip holds {baskets.size.max():,} items. Check the column that identifies trips.")
        require_memory(2.0 * users * items * habits, "A habit for each user and item", "Pass habits=False.")
        require_memory(24.0 * loads.max() * self._width, "The user with most purchases", "Drop that user.")
        members = even_blocks(loads, max(_KEPT * loads.sum() * self._width, 8 * users * items) / _BLOCK_CELLS)
        steps = padded([steps_of(baskets, own, self.store.partners, _KEPT, rng) for own in members])
        samples = self.samples
        chances = [inclusion(baskets, own, samples) if samples < items else None for own in members]
        relative = np.ones((members.shape[1], items), np.float32) if habits else None
        totals, trips = np.ones((len(steps[0].user), _KEPT + 1), np.float32), baskets.panel.user_trips
        settled = [Running(totals, (trips[own] * (own >= 0)).astype(np.float32), relative) for own in members]
        bound = BasketBound(self.tables, sizes(members.shape[1], self.store), samples)
        return Climb(bound, members, list(map(Block, steps, chances)), settled, self.store, self.priors)

    def _resampled(self, climb: Climb, guides: Guides, settled: list[Running], seed: int) -> Climb:
        cells = (len(self.baskets.item) + len(self.baskets.size)) * self._width
        orders = self.model.orders or 2 * (int(np.clip(_WEIGHING_CELLS / cells, _MIN_ORDERS, _MAX_ORDERS)) // 2)
        store, example = jax.device_put(self.store), guides.of(user=climb.members[0]).centre()
        weigh = compiled(BasketBound.weigh, climb.objective, example, settled[0], climb.blocks[0], store, np.float32(0))

        def redrawn(at: int, rng: np.random.Generator) -> tuple[Block, Running]:
            users, block, uniform = climb.members[at], climb.blocks[at], np.float32(0.999999 * rng.random())
            many = Steps(
                *map(_lengthened, steps_of(self.baskets, users, self.store.partners, orders, rng), block.steps)
            )
            known = jax.device_put((guides.of(user=users).centre(), settled[at]))
            pairs = (
                _with_orders(many, np.broadcast_to([own, own + 1], block.steps.offset.shape))
                for own in range(0, orders, 2)
            )
            found = [weigh(*known, Block(steps, block.inclusion), store, uniform) for steps in pairs]
            weights, totals = (np.hstack(part) for part in zip(*found, strict=True))
            # A little of the uniform keeps the weights bounded as the fit moves on.
            chances = 0.95 * softmax(weights, axis=1) + 0.05 / orders
            points = (np.arange(_KEPT) + rng.random((len(chances), 1))) / _KEPT
            kept = (np.cumsum(chances, axis=1)[:, None, :-1] < points[..., None]).sum(axis=2)
            offset = -np.log(orders * np.take_along_axis(chances, kept, axis=1), dtype=np.float32)
            totals = np.hstack([np.take_along_axis(totals, kept, axis=1), settled[at].totals[:, -1:]])
            steps = _with_orders(many, kept)._replace(offset=offset)
            return Block(steps, block.inclusion), settled[at]._replace(totals=totals)

        blocks, moved = zip(*each_draw(redrawn, len(settled), seed, "Orders", self.settings.progress), strict=True)
        return dataclasses.replace(climb, blocks=blocks, settled=list(moved))


def sizes(users: int, store: Store) -> tuple[tuple[str, int], ...]:
    """Pairs are rounded up, so that like data share a compiled program."""
    (periods, items, _), pairs = store.shelf.shape, int(store.pair.max(initial=0))
    return (("user", users), ("item", items), ("period", periods), ("pair", 16 * (pairs // 16 + 1)))


def _lengthened(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.concatenate([values, np.zeros((len(like) - len(values), *values.shape[1:]), values.dtype)])


def _with_orders(steps: Steps, kept: np.ndarray) -> Steps:
    """With only the orders `kept[trip, :]`."""
    cells = (np.arange(len(steps.trip))[:, None], kept[steps.trip])
    return steps._replace(offset=steps.offset[:, :_KEPT], **{name: getattr(steps, name)[cells] for name in _BY_ORDER})
