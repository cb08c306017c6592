"""How well each purchase is predicted from the rest of its basket."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from structural.errors import DataError
from structural.inference.rowwise import ranges
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads, progress_bar
from structural.shopping.baskets.data import Baskets
from structural.shopping.baskets.economics import OUT
from structural.shopping.baskets.tastes import Shoppers, next_utility
from structural.shopping.latent.guides import each_draw

_CELLS, _MAX_POINTWISE, TOP = 2**19, 2**36, 10
# Given some trips, the trip of each of their purchases, the purchases' items, and which items are in the rest of each
# purchase's basket: the utility of every item, by `[purchase, item]`.
Utilities = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def purchase_scores(baskets: Baskets, utilities: Utilities, width: int = 1) -> np.ndarray:
    """By `[purchase, :]`: the item's log-probability given the rest of the basket, and whether it is in the top."""
    chunks = _chunks(baskets, width)
    with progress_bar("Scoring baskets", len(chunks)) as bar:
        return np.concatenate(map_threads(partial(_scores, baskets, utilities), chunks, bar), dtype=float)


def by_draw(shoppers: Shoppers, draws: int, seed: int) -> np.ndarray:
    """That log-probability by `[draw, purchase]`."""
    baskets = shoppers.baskets
    what = f"The log-likelihood of {len(baskets.item):,} purchases under {draws:,} draws"
    require_memory(2.0 * draws * len(baskets.item), what, "Fit with fewer draws=, or use fit.score().")
    if draws * len(baskets.item) * len(baskets.sales) > _MAX_POINTWISE:
        raise DataError(f"{what} would take too long. Fit with fewer draws=, or use fit.score().")
    chunks = _chunks(baskets, 1 + len(shoppers.tastes.horizon))

    def of_draw(_: int, rng: np.random.Generator) -> np.ndarray:
        values, taste = shoppers.drawn(np.arange(len(baskets.panel.users)), rng)
        utilities = by_model(shoppers, lambda users: (_of_users(values, shoppers.guides.axes, users), taste[users]))
        return np.concatenate([_scores(baskets, utilities, trips)[:, 0] for trips in chunks])

    return np.array(each_draw(of_draw, draws, seed, "Log-likelihood"))


def _of_users(values: dict[str, np.ndarray], axes: dict[str, str], users: np.ndarray) -> dict[str, np.ndarray]:
    return {name: table[users] if axes[name] == "user" else table for name, table in values.items()}


def _chunks(baskets: Baskets, width: int) -> list[np.ndarray]:
    cells, filled = baskets.starts[1:] * len(baskets.sales) * width // _CELLS, np.flatnonzero(baskets.size)
    return np.split(filled, np.flatnonzero(np.diff(cells[filled])) + 1)


def _scores(baskets: Baskets, utilities: Utilities, trips: np.ndarray) -> np.ndarray:
    item = baskets.item[ranges(baskets.starts[trips], baskets.size[trips])]
    trip, rows = np.repeat(np.arange(len(trips)), baskets.size[trips]), np.arange(len(item))
    rest = baskets.by_trip[trips].toarray().astype(bool)[trip]
    rest[rows, item] = False
    found = utilities(trips, trip, item, rest)
    found = found - found.max(axis=1, keepdims=True)
    own = found[rows, item]
    return np.column_stack([own - np.log(np.exp(found).sum(axis=1)), (found >= own[:, None]).sum(axis=1) <= TOP])


def by_model(shoppers: Shoppers, tastes_of: Callable[[np.ndarray], Any] | None = None) -> Utilities:
    """`tastes_of(users)` is as `Shoppers.typical`, the default."""
    baskets = shoppers.baskets

    def utilities(trips: np.ndarray, trip: np.ndarray, item: np.ndarray, rest: np.ndarray) -> np.ndarray:
        users, user = np.unique(baskets.user[trips], return_inverse=True)
        values, taste = (tastes_of or shoppers.typical)(users)
        links, appeal = shoppers.tastes.links(values), shoppers.appeal(values, taste, user, baskets.period[trips])
        own, sizes = links.between(item, np.arange(rest.shape[1])), baskets.size[trips]
        pull, count = np.add.reduceat(own, np.cumsum(sizes) - sizes)[trip] - own, np.float32(sizes[trip, None] - 1)
        return next_utility(np.where(rest, np.float32(OUT), appeal[trip]), links, pull, count, shoppers.tastes.horizon)

    return utilities


def by_rates(baskets: Baskets, users: np.ndarray, items: np.ndarray) -> Utilities:
    """For a model in which purchases come at the rates `users @ items.T`, whatever else is in the basket."""

    def utilities(trips: np.ndarray, trip: np.ndarray, item: np.ndarray, rest: np.ndarray) -> np.ndarray:
        appeal = (
            np.log(users[baskets.user[trips]] @ items.T, dtype=np.float32) + baskets.shelf[baskets.period[trips], :, 0]
        )
        return np.where(rest, np.float32(OUT), appeal[trip])

    return utilities
