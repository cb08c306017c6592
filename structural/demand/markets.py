"""Many markets at once: their items end to end for editing, and in padded stacks for compiled loops."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.demand.market import Market
from structural.numerics.batches import map_draws
from structural.numerics.compilation import compiled
from structural.numerics.devices import map_rows
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64, to_device
from structural.numerics.threads import map_threads

# In products of items x items x consumers: the padding that costs as much as compiling one more shape, and the most
# work in one call, which decides how soon Ctrl-C is heard.
_WORTH_A_SHAPE, _MOST_WORK = 2**29, 2**27
# With fewer pairs of an item and a consumer, a search spends longer compiling than running.
_WORTH_OPTIMISING = 200_000


@dataclass(frozen=True)
class Block:
    """Markets padded to one shape. `rows[market, slot]` are rows of `Markets`, and `real` is not padding."""

    markets: np.ndarray
    rows: np.ndarray
    real: np.ndarray
    consumers: int


@dataclass(frozen=True, eq=False)
class Markets:
    """Separate markets of one economy.

    Attributes:
        items: The distinct labels of the items, in the order in which results show them.
        rows: Every market's items end to end, as one `Market` with one type. An item's label recurs.
        market_of_row: Positions in `labels`.
        weights: `[market, consumer]`, ending in zeros where a market has fewer consumers than the largest.
        consumer_features: Arrays of that shape.
        firms: Each row's owner, if it is known.
    """

    labels: pd.Index
    items: tuple[Any, ...]
    rows: Market
    market_of_row: np.ndarray
    weights: np.ndarray
    consumer_features: dict[str, np.ndarray]
    sizes: np.ndarray
    firms: np.ndarray | None = None

    @cached_property
    def blocks(self) -> list[Block]:
        """As few shapes as keep the padding cheap, each cut into blocks of equal length."""
        return [block for blocks in self._cut(lambda *shape: _MOST_WORK / _work(*shape)) for block in blocks]

    def batches(self, size: int) -> list[list[Block]]:
        """For each shape, blocks of about `size` items x consumers."""
        return self._cut(lambda items, consumers: size / (items * consumers))

    def _cut(self, longest: Callable[[int, int], float]) -> list[list[Block]]:
        counts = np.bincount(self.market_of_row, minlength=len(self.labels))
        consumers = self.weights.shape[1] - (self.weights[:, ::-1] != 0).argmax(axis=1)
        order, first = np.argsort(self.market_of_row, kind="stable"), np.cumsum(counts) - counts

        def block(group: np.ndarray, places: np.ndarray) -> Block:
            markets, slots = group[np.minimum(places, group.size - 1)], np.arange(counts[group].max())
            filled = slots < counts[markets, None]
            rows = order[first[markets, None] + slots * filled]
            return Block(markets, rows, filled & (places < group.size)[:, None], int(consumers[group].max()))

        shapes = []
        for group in _alike(np.lexsort((consumers, counts)), counts, consumers):
            parts = int(np.ceil(group.size / max(longest(counts[group].max(), consumers[group].max()), 1)))
            length = -(-group.size // parts)
            shapes.append([block(group, begin + np.arange(length)) for begin in range(0, group.size, length)])
        return shapes

    def only(self, markets: Sequence[int]) -> "Markets":
        """The markets at these positions."""
        kept = np.unique(markets)
        rows = np.flatnonzero(np.isin(self.market_of_row, kept))
        part = self.rows.replace(
            items=tuple(self.rows.items[row] for row in rows),
            prices=self.rows.prices[:, rows],
            available=self.rows.available[:, rows],
            features={name: values[:, rows] for name, values in self.rows.features.items()},
            like=np.arange(rows.size),
        )
        consumers = {name: values[kept] for name, values in self.consumer_features.items()}
        market_of_row, firms = (
            np.searchsorted(kept, self.market_of_row[rows]),
            None if self.firms is None else self.firms[rows],
        )
        return Markets(
            self.labels[kept], self.items, part, market_of_row, self.weights[kept], consumers, self.sizes[kept], firms
        )

    def stack(self, block: Block, rows: Market | None = None) -> Market:
        """The block's markets along a first axis. What all consumers share has one row, and padding is unavailable.

        `rows` is `self.rows` after any changes.
        """
        what = f"A market of {block.rows.shape[1]:,} items and {block.consumers:,} consumers"
        require_memory(8.0 * block.rows.shape[1] * block.consumers, what, "Use fewer agents or nodes.")
        rows = self.rows if rows is None else rows
        slot_of_row = np.zeros(len(rows.like), int)
        slot_of_row[block.rows[block.real]] = np.nonzero(block.real)[1]
        features = {name: values[0, block.rows][:, None] for name, values in rows.features.items()}
        features |= {
            name: values[block.markets, : block.consumers, None] for name, values in self.consumer_features.items()
        }
        padding = (block.rows == block.rows[:, :1]) & (np.arange(block.rows.shape[1]) > 0)
        return rows.replace(
            items=tuple(range(block.rows.shape[1])),
            prices=rows.prices[0, block.rows][:, None],
            available=(rows.available[0, block.rows] & ~padding)[:, None],
            features=features,
            weights=self.weights[block.markets, : block.consumers],
            size=self.sizes[block.markets],
            like=slot_of_row[rows.like[block.rows]],
        )

    def one(self, index: int) -> Market:
        """One market on its own, with its consumers as the types."""
        rows, consumers = np.flatnonzero(self.market_of_row == index), np.flatnonzero(self.weights[index])
        features = {name: values[0, rows] for name, values in self.rows.features.items()}
        features |= {name: values[index, consumers, None] for name, values in self.consumer_features.items()}
        items, weights = [self.rows.items[row] for row in rows], self.weights[index, consumers]
        market = Market(items, self.rows.prices[0, rows], features=features, weights=weights, size=self.sizes[index])
        return market.replace(weights=weights)

    def map(
        self,
        function: Callable[[Any, Any, Any], tuple[Any, Any, Any]],
        static: Hashable,
        draws: Any,
        inputs: Callable[[Block], Any],
        *,
        description: str = "Draws",
        progress: bool = True,
    ) -> tuple[Any, Any, Any]:
        """`function(static, draw, one market's inputs)` for every draw and market.

        It returns three nests of arrays: those whose last axis is the items, those that describe the whole market, and
        those whose last two axes are the items. They come back with a last axis over the rows, the markets and `pairs`.
        """

        def solved(index: int, block: Block) -> Any:
            label = description + (f" {index + 1}/{len(self.blocks)}" if len(self.blocks) > 1 else "")
            alike = sum(other.rows.shape == block.rows.shape for other in self.blocks)
            task, own = (function, static), inputs(block)
            return map_draws(_each_market, task, draws, own, description=label, progress=progress, repeats=alike)

        return self._gather(solved(*numbered) for numbered in enumerate(self.blocks))

    @in_float64
    def prepared(
        self, function: Callable[[Any, Any, Any], tuple[Any, Any, Any]], static: Hashable, like: Any
    ) -> Callable[[Any], tuple[Any, Any, Any]]:
        """`map` of one draw at a time over the markets as they are, for a search that asks again and again."""
        stacks = [to_device(self.stack(block)) for block in self.blocks]
        hasty = sum(block.rows.size * block.consumers for block in self.blocks) < _WORTH_OPTIMISING
        programs = [compiled(_each_market, (function, static), like, stack, hasty=hasty) for stack in stacks]

        def run(draw: Any) -> tuple[Any, Any, Any]:
            def solved(index: int) -> Any:
                return jax.tree.map(lambda leaf: np.asarray(leaf)[None], programs[index](draw, stacks[index]))

            return jax.tree.map(lambda leaf: leaf[0], self._gather(map_threads(solved, range(len(stacks)))))

        return run

    def _gather(self, results: Iterable[tuple[Any, Any, Any]]) -> tuple[Any, Any, Any]:
        found = None
        for block, parts in zip(self.blocks, results, strict=True):
            found = found or self._allocate(parts)
            for wholes, values, places in zip(found, parts, (self._rows, self._markets, self._pairs), strict=True):
                for whole, part in zip(jax.tree.leaves(wholes), jax.tree.leaves(values), strict=True):
                    kept, where = places(block)
                    whole[..., where] = np.moveaxis(part, 1, -kept.ndim)[..., kept]
        assert found is not None
        return found

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and second row of every pair of rows in one market, by first row."""
        counts = np.bincount(self.market_of_row)
        order, partners = np.argsort(self.market_of_row, kind="stable"), counts[self.market_of_row]
        require_memory(4.0 * partners.sum(), "A table of all pairs of items", "Ask for fewer markets with at=.")
        first = np.repeat(np.arange(partners.size), partners)
        slot = np.arange(first.size) - (np.cumsum(partners) - partners)[first]
        return first, order[(np.cumsum(counts) - counts)[self.market_of_row[first]] + slot]

    def _allocate(self, parts: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        counts = np.bincount(self.market_of_row)
        sizes = (int(counts.sum()), counts.size, int(counts @ counts))

        def shape(part: np.ndarray, kind: int) -> tuple[int, ...]:
            return (len(part), *part.shape[2 : part.ndim - (1, 0, 2)[kind]], sizes[kind])

        floats = sum(
            np.prod(shape(leaf, kind), dtype=float) for kind in range(3) for leaf in jax.tree.leaves(parts[kind])
        )
        require_memory(2 * floats, "This result", "Ask for fewer draws, or for fewer markets with at=.")
        by_row, by_market, by_pair = (
            jax.tree.map(lambda part, kind=kind: np.empty(shape(part, kind), part.dtype), parts[kind])
            for kind in range(3)
        )
        return by_row, by_market, by_pair

    def _rows(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        return block.real, block.rows[block.real]

    def _markets(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        return block.real[:, 0], block.markets[block.real[:, 0]]

    def _pairs(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        kept, partners = (
            block.real[:, :, None] & block.real[:, None],
            np.bincount(self.market_of_row)[self.market_of_row],
        )
        return kept, ((np.cumsum(partners) - partners)[block.rows][..., None] + np.arange(kept.shape[2]))[kept]


def _each_market(task: tuple[Callable[..., Any], Hashable], draw: Any, inputs: Any) -> Any:
    return map_rows(lambda own: task[0](task[1], draw, own), inputs)


def _work(items: Any, consumers: Any) -> Any:
    return 1.0 * items * (items + 30) * (consumers + items) + 2e4


def _alike(markets: np.ndarray, items: np.ndarray, consumers: np.ndarray) -> list[np.ndarray]:
    """Markets in order of size, split in two for as long as the best split saves enough padding."""
    count, sizes = np.arange(1, markets.size + 1), (items[markets], consumers[markets])
    below = count * _work(*map(np.maximum.accumulate, sizes))
    above = (count * _work(*(np.maximum.accumulate(size[::-1]) for size in sizes)))[::-1]
    savings = below[-1] - below[:-1] - above[1:]
    if savings.max(initial=0) < _WORTH_A_SHAPE:
        return [markets]
    return [group for half in np.split(markets, [savings.argmax() + 1]) for group in _alike(half, items, consumers)]
