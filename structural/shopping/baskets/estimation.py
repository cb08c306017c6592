"""The maximisation of a model of baskets, with its orders drawn again as the fit improves.

Uniform orders would understate interactions: a complement follows its partner sooner than at random. Averaging over
many orders mends that, but every epoch would cost as many times more. So before each round of epochs, many orders of
each basket are weighed once, and two are kept by importance resampling. The first round, which is the long one, only
has to come near, so it takes a small sample of the items.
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
from structural.shopping.baskets import economics
from structural.shopping.baskets.data import Baskets, Steps, even_blocks, inclusion, steps_of
from structural.shopping.baskets.objective import BasketBound, Block, Running, Store
from structural.shopping.blocks import by_user, padded
from structural.shopping.factors import Table
from structural.shopping.latent import habits
from structural.shopping.latent.guides import Guides, each_draw
from structural.shopping.latent.objective import Climb

_KEPT, _MIN_ORDERS, _MAX_ORDERS, _MAX_BASKET = 2, 16, 64, 2**14
# Entries of a step's largest array, and of all those that weighing the orders may take before fewer are used.
_BLOCK_CELLS, _WEIGHING_CELLS = 2**19, 2**28
# The gain per purchase below which the bound has stopped rising.
_TOLERANCE = 1e-3
# Learning rates. The finest is for data so small that an epoch has too few steps to average out their noise.
_FAST, _STEADY, _SLOW, _FINEST, _FEW_BLOCKS = 0.1, 0.04, 0.015, 0.005, 16
# New orders take interactions only part of the way, so short rounds come between: more where weighing is cheap.
_SHORT_EPOCHS, _SHORT_STEPS, _MAX_SHORT_ROUNDS = 4, 16, 2
# The items that a step of the first round evaluates, and the entries that an epoch of a later one may take.
_SAMPLES, _EPOCH_CELLS = 128, 2**26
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
        settings = self.settings
        traces: list[pd.DataFrame] = []
        if held is None:
            first = self._resampled(self._refined(climb), climb.first_guides(starts), climb.settled, settings.seed)
            blocks = [own._replace(steps=new.steps) for own, new in zip(climb.blocks, first.blocks, strict=True)]
            climb = dataclasses.replace(climb, blocks=blocks, settled=first.settled)
        rounds = self._rounds(len(climb.members), users_only=held is not None)
        for at, (rates, epochs) in enumerate(rounds, 1):
            left = settings.max_steps and settings.max_steps - sum(map(len, traces))
            own = dataclasses.replace(settings, max_steps=min(filter(None, (left, epochs)), default=None))
            guides, solution = climb.run(starts, tolerance, own, "Baskets", held, rates)
            traces.append(solution.trace)
            if at == len(rounds) or len(solution.trace) == left or not (epochs or solution.converged):
                break
            settings = dataclasses.replace(settings, seed=settings.seed + 1)
            climb, starts = self._resampled(self._refined(climb), guides, solution.settled, settings.seed), solution
        trace = pd.concat(traces, ignore_index=True).rename_axis("epoch")
        solution = solution._replace(trace=trace, converged=solution.converged and at == len(rounds))
        if not self.model.habits:
            return guides, None, solution
        return (
            guides,
            by_user([own.exposure[:, None] * own.relative for own in solution.settled], climb.members),
            solution,
        )

    @property
    def samples(self) -> int:
        """Of the later rounds. Sampling's noise flattens the fit, so they evaluate as many items as they can afford."""
        affordable = 64 * int(_EPOCH_CELLS / self._cells(1) // 64)
        return min(max(self._first_samples, affordable), len(self.baskets.sales))

    def _rounds(self, blocks: int, *, users_only: bool) -> list[tuple[tuple[float, ...], int | None]]:
        """The learning rates of each, and its epochs, or None if it runs until the bound stops rising."""
        if users_only:
            return [((rate,), None) for rate in (_FAST, _STEADY, _SLOW)]
        length = max(_SHORT_EPOCHS, 2 * (_SHORT_STEPS // blocks))
        short = [((_STEADY,), length)] * (_MAX_SHORT_ROUNDS if self._orders > _MIN_ORDERS else 1)
        last = (_SLOW, _FINEST) if blocks <= _FEW_BLOCKS else (_SLOW,)
        return [((_FAST,), None), *short, ((_STEADY,), None), (last, None)]

    @property
    def _first_samples(self) -> int:
        return min(self.model.samples or _SAMPLES, len(self.baskets.sales))

    @property
    def _orders(self) -> int:
        affordable = int(np.clip(_WEIGHING_CELLS / self._cells(self.samples), _MIN_ORDERS, _MAX_ORDERS))
        return self.model.orders or affordable - affordable % 2

    def _cells(self, samples: int) -> float:
        """The entries of one order of every basket."""
        return (len(self.baskets.item) + len(self.baskets.size)) * samples * (1 + len(self.store.horizon) / 4)

    def _first_climb(self) -> Climb:
        baskets, has_habits, rng = self.baskets, self.model.habits, np.random.default_rng([self.settings.seed, 2])
        (users, items), loads = baskets.by_user.shape, np.bincount(baskets.user, baskets.size + 1.0)
        if baskets.size.max() > _MAX_BASKET:
            raise DataError(f"A trip holds {baskets.size.max():,} items. Check the column that identifies trips.")
        require_memory(2.0 * users * items * has_habits, "A habit for each user and item", "Pass habits=False.")
        most = self._cells(self.samples) * loads.max() / loads.sum()
        require_memory(24.0 * most, "The user with most purchases", "Drop that user.")
        cells = _KEPT * self._cells(max(self._first_samples, self.samples // 2))
        members = even_blocks(loads, max(cells, 8 * users * items) / _BLOCK_CELLS)
        steps = padded([steps_of(baskets, own, self.store.partners, _KEPT, rng) for own in members])
        relative = np.ones((members.shape[1], items), np.float32) if has_habits else None
        totals, trips = np.ones((len(steps[0].user), _KEPT + 1), np.float32), baskets.panel.user_trips
        settled = [Running(totals, (trips[own] * (own >= 0)).astype(np.float32), relative) for own in members]
        bound = BasketBound(self.tables, sizes(members.shape[1], self.store), self._first_samples)
        return Climb(bound, members, self._blocks(steps, members, bound.samples), settled, self.store, self.priors)

    def _refined(self, climb: Climb) -> Climb:
        """With the later rounds' sample."""
        bound = BasketBound(self.tables, climb.objective.sizes, self.samples)
        blocks = self._blocks([block.steps for block in climb.blocks], climb.members, bound.samples)
        return dataclasses.replace(climb, objective=bound, blocks=blocks)

    def _blocks(self, steps: list[Steps], members: np.ndarray, samples: int) -> list[Block]:
        exact = samples == len(self.baskets.sales)
        return list(map(Block, steps, [None if exact else inclusion(self.baskets, own, samples) for own in members]))

    def _resampled(self, climb: Climb, guides: Guides, settled: list[Running], seed: int) -> Climb:
        orders = self._orders
        store, example = jax.device_put(self.store), guides.of(user=climb.members[0]).centre()
        weigh = compiled(BasketBound.weigh, climb.objective, example, settled[0], climb.blocks[0], store, np.float32(0))

        def redrawn(at: int, rng: np.random.Generator) -> tuple[Block, Running]:
            users, block, uniform = climb.members[at], climb.blocks[at], np.float32(0.999999 * rng.random())
            values = guides.of(user=users).centre()
            haste = self._haste(values, users, settled[at], block.steps)
            many = steps_of(self.baskets, users, self.store.partners, orders, rng, haste)
            many, known = Steps(*map(_lengthened, many, block.steps)), jax.device_put((values, settled[at]))
            found = [
                weigh(*known, Block(_with_orders(many, slice(own, own + _KEPT)), block.inclusion), store, uniform)
                for own in range(0, orders, _KEPT)
            ]
            weights, totals = np.hstack([own[0] for own in found]), np.hstack([own[1][:, :-1] for own in found])
            # A little of the uniform keeps the weights bounded as the fit moves on.
            chances = 0.95 * softmax(weights, axis=1) + 0.05 / orders
            points = (np.arange(_KEPT) + rng.random((len(chances), 1))) / _KEPT
            kept = (np.cumsum(chances, axis=1)[:, None, :-1] < points[..., None]).sum(axis=2)
            steps = _with_orders(many._replace(offset=many.offset - np.log(orders * chances, dtype=np.float32)), kept)
            totals = np.hstack([np.take_along_axis(totals, kept, axis=1), found[0][1][:, -1:]])
            return Block(steps, block.inclusion), settled[at]._replace(totals=totals)

        blocks, moved = zip(*each_draw(redrawn, len(settled), seed, "Orders", self.settings.progress), strict=True)
        return dataclasses.replace(climb, blocks=blocks, settled=list(moved))

    def _haste(self, values: Any, users: np.ndarray, settled: Running, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """As `steps_of` takes it: rates at usual prices, and each trip's expected length given its basket."""
        rates, shape = economics.rates(economics.taste(values)), np.exp(values["log_checkout_shape"][0, 0])
        if settled.relative is not None:
            chosen, expected = (
                self.baskets.by_user[users].toarray(),
                rates * settled.exposure[:, None] * settled.relative,
            )
            rates = rates * np.exp(habits.log_mean(economics.habit_shape(values), chosen, expected))
        totals = rates.sum(axis=1)[steps.user] * settled.totals[:, :-1].mean(axis=1)
        return rates, (steps.size + shape) / (totals + shape)


def sizes(users: int, store: Store) -> tuple[tuple[str, int], ...]:
    """Pairs are rounded up, so that like data share a compiled program."""
    (periods, items, _), pairs = store.shelf.shape, int(store.pair.max(initial=0))
    return (("user", users), ("item", items), ("period", periods), ("pair", 16 * (pairs // 16 + 1)))


def _lengthened(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.concatenate([values, np.zeros((len(like) - len(values), *values.shape[1:]), values.dtype)])


def _with_orders(steps: Steps, kept: np.ndarray | slice) -> Steps:
    """With only the orders `kept[trip, :]`, or the same slice of every trip's."""
    if isinstance(kept, slice):
        return steps._replace(**{name: getattr(steps, name)[:, kept] for name in ("offset", *_BY_ORDER)})
    cells, offset = (np.arange(len(steps.trip))[:, None], kept[steps.trip]), np.take_along_axis(steps.offset, kept, 1)
    return steps._replace(offset=offset, **{name: getattr(steps, name)[cells] for name in _BY_ORDER})
