"""Totals over a large market, a block of consumer types at a time."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np

from structural.demand.market import Market
from structural.numerics.batches import map_draws
from structural.numerics.threads import progress_bar

Cut = Callable[[Market], Market]


def sum_over_types(
    function: Callable[[Any, Any, Any], Any],
    static: Hashable,
    draws: Any,
    shared: Callable[[Cut], Any],
    *,
    types: int,
    block: int | None,
    description: str = "Draws",
    progress: bool = True,
) -> Any:
    """`map_draws` of a function whose outputs are weighted sums over types.

    A `block` that stays in the processor's cache for all the draws is several times faster than the whole market,
    and bounds the memory. `shared(cut)` builds the function's last argument, with `cut` applied to its markets.
    """
    if block is None or types <= 4 * block:
        return map_draws(
            function, static, draws, shared(lambda whole: whole), description=description, progress=progress
        )
    total, count = None, -(-types // block)
    block = -(-types // count)
    with progress_bar(description, count, progress) as bar:
        for begin in range(0, types, block):
            cut = partial(_block, np.arange(begin, begin + block))
            found = map_draws(function, static, draws, shared(cut), progress=False, repeats=count)
            total = found if total is None else jax.tree.map(np.add, total, found)
            bar.update()
    return total


def _block(rows: np.ndarray, market: Market) -> Market:
    """Rows past the end pad the last block to the same shape, with no weight."""
    part = market.of_types(rows % len(market.weights))
    return part.replace(weights=part.weights * (rows < len(market.weights)))
