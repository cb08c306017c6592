"""What the user knows about the graph beforehand."""

from typing import Any, NamedTuple

import numpy as np
from pandas.api import types

from structural.causal.discovery.orientation import on_cycles
from structural.errors import DataError, listing
from structural.tables.frames import position


class Knowledge(NamedTuple):
    """Matrices of cause by effect."""

    required: np.ndarray
    forbidden: np.ndarray

    @classmethod
    def of(cls, names: list[str], tiers: Any, required: Any, forbidden: Any) -> "Knowledge":
        needed, barred = _arrows(required, names, "required="), _arrows(forbidden, names, "forbidden=")
        rank = _ranks(tiers, names)
        barred |= rank[:, None] > rank
        for clash, fault in (
            (needed & barred, "are ruled out by forbidden= or tiers="),
            (on_cycles(needed), "form a cycle"),
        ):
            if clash.any():
                pairs = [f"{names[cause]} -> {names[effect]}" for cause, effect in np.argwhere(clash)]
                raise DataError(f"The required arrows {listing(pairs)} {fault}. Remove one of the statements.")
        return cls(needed, barred)

    @property
    def allowed_links(self) -> np.ndarray:
        return ~(self.forbidden & self.forbidden.T) & ~np.eye(len(self.required), dtype=bool)

    @property
    def directions(self) -> np.ndarray:
        """The way that each pair must point, if it is linked."""
        return self.required | (self.forbidden.T & ~self.forbidden)


def _arrows(pairs: Any, names: list[str], asker: str) -> np.ndarray:
    arrows = np.zeros((len(names), len(names)), bool)
    pairs = [] if pairs is None else list(pairs) if types.is_list_like(pairs) else [pairs]
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] == pair[1]:
            raise DataError(
                f"{asker} takes a list of (cause, effect) pairs, such as [('cost', 'price')], not {pair!r}."
            )
        arrows[tuple(position(name, names, "column", asker) for name in pair)] = True
    return arrows


def _ranks(tiers: Any, names: list[str]) -> np.ndarray:
    """NaN for a column in no tier."""
    ranks = np.full(len(names), np.nan)
    if tiers is not None and not isinstance(tiers, tuple | list):
        raise DataError("tiers= takes lists of columns, earliest first, such as [['cost'], ['price', 'sales']].")
    for rank, tier in enumerate(tiers or ()):
        for name in tier if types.is_list_like(tier) else [tier]:
            if not np.isnan(ranks[place := position(name, names, "column", "tiers=")]):
                raise DataError(f"tiers= names {name!r} twice. A column belongs to one tier at most.")
            ranks[place] = rank
    return ranks
