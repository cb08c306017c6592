"""Users and purchases in blocks of one shape, so that one compiled step serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from structural.inference.rowwise import ranges
from structural.storable import storable

# What a row costs beside its entries, in entries.
_ROW_OVERHEAD = 6
_MAX_WIDTH = 64


@storable
@dataclass(frozen=True, eq=False)
class Shelves:
    """Items in rows of one width. A category takes as many rows as it needs, so a large one pads no others.

    Attributes:
        items: By `[shelf, place]`; -1 for an empty place.
        starts: The first shelf of each category, and then the number of shelves.
    """

    items: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, category_starts: np.ndarray, purchases: np.ndarray) -> "Shelves":
        """With the width at which these `purchases` by category are cheapest to evaluate."""
        sizes, widths = np.diff(category_starts), np.arange(1, _MAX_WIDTH + 1)
        width = int(widths[np.argmin((-(-sizes // widths[:, None]) @ (purchases + 1)) * (widths + _ROW_OVERHEAD))])
        starts = np.append(0, np.cumsum(-(-sizes // width)))
        items = np.full(starts[-1] * width, -1, np.int32)
        items[ranges(starts[:-1] * width, sizes)] = np.arange(category_starts[-1])
        return cls(items.reshape(-1, width), starts)

    @property
    def slots(self) -> np.ndarray:
        """Each item's position among all the places."""
        return np.flatnonzero(self.items >= 0)


def padded(blocks: Sequence[Any]) -> list[Any]:
    """Each array lengthened with zeros to a little beyond its longest counterpart, so that like data compile once."""
    lengths = jax.tree.map(lambda *arrays: _rounded(max(map(len, arrays))), *blocks)

    def pad(array: np.ndarray, length: int) -> np.ndarray:
        return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)])

    return [jax.tree.map(pad, block, lengths) for block in blocks]


def by_user(parts: Sequence[np.ndarray], members: np.ndarray) -> np.ndarray:
    """The blocks' rows as one table in the users' order."""
    order = np.argsort(members.ravel())
    return np.concatenate(parts)[order[(members < 0).sum() :]]


def _rounded(length: int) -> int:
    step = max(64, 2 ** (length.bit_length() - 5))
    return (length // step + 1) * step
