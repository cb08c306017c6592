"""Equilibrium bids in first-price auctions, from known values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.integrate import cumulative_trapezoid

from structural.auctions.scenarios import require_number
from structural.auctions.sealed.equilibrium import bid_functions
from structural.auctions.sealed.ranks import RANKS, rank_at
from structural.errors import DataError, require_count, require_one_of
from structural.numerics.memory import require_memory

_FINE = rank_at(np.linspace(0, 1, 20_001))
_NAMED = {"uniform": stats.uniform(), "lognormal": stats.lognorm(0.4)}


def simulate_bids(
    auctions: int = 1000,
    bidders: int | Sequence[int] | Mapping[Any, int | Sequence[int]] = 3,
    values: Any = "uniform",
    *,
    reserve: float | None = None,
    procurement: bool = False,
    size_effect: float = 0.0,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per bid: `auction`, `bidder`, `bid`, the true `value`, `potential_bidders`, and `group` and `size` if used.

    Bidders know how many others there are. Those whom the reserve keeps away leave no row. Among groups,
    bids with under one chance in ten million of being the highest are interpolated.

    Args:
        auctions: How many are held.
        bidders: A number, or a list from which each auction draws one. For groups, a dictionary of either.
        values: `"uniform"` on (0, 1), `"lognormal"`, `[low, high]` for another uniform, or a frozen SciPy
            distribution. For groups, a dictionary of these. In procurement they are costs.
        reserve: The reserve price of an auction of size zero.
        procurement: The lowest bid wins.
        size_effect: Values, bids and the `reserve` are multiplied by `exp(size_effect * size)`, with `size` standard
            normal.
        seed: The same seed gives the same table.
    """
    require_count("auctions", auctions, 1)
    if reserve is not None:
        require_number("reserve=", reserve)
    options = {
        group: np.atleast_1d(n) for group, n in (bidders.items() if isinstance(bidders, Mapping) else [(0, bidders)])
    }
    for number in np.concatenate(list(options.values())):
        require_count("bidders", number, 0)
    if sum(choices.min() for choices in options.values()) < 2:
        raise DataError("Every auction needs at least two bidders.")
    if isinstance(values, Mapping) and set(values) != set(options):
        raise DataError("bidders= and values= must name the same groups.")
    require_memory(12.0 * auctions * sum(n.max() for n in options.values()), f"{auctions:,} auctions", "Ask for fewer.")
    sign, rng = -1.0 if procurement else 1.0, np.random.default_rng(seed)
    laws = [_distribution(values[group] if isinstance(values, Mapping) else values) for group in options]
    counts = np.column_stack([rng.choice(choices, auctions) for choices in options.values()])
    auction, group = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(laws))
    ranks, floor = rng.random(auction.size), -np.inf if reserve is None else sign * reserve
    value, bid = np.empty((2, auction.size))
    for mix in np.unique(counts, axis=0):
        strategies = _strategies(laws, mix, sign, floor)
        for index in np.flatnonzero(mix):
            rows = (counts == mix).all(axis=1)[auction] & (group == index)
            value[rows] = _quantile(laws[index], ranks[rows], sign)
            bid[rows] = np.minimum(np.interp(value[rows], *strategies[index]), value[rows])

    table = pd.DataFrame({"auction": auction})
    table["bidder"] = table.groupby("auction").cumcount()
    if isinstance(bidders, Mapping):
        table["group"] = pd.Index(list(options))[group]
    size = rng.standard_normal(auctions)[auction]
    scale = np.exp(size_effect * size)
    table = table.assign(
        bid=sign * bid * scale, value=sign * value * scale, potential_bidders=counts.sum(axis=1)[auction]
    )
    table = table.assign(
        **({"size": size} if size_effect else {}), **({} if reserve is None else {"reserve": reserve * scale})
    )
    return table[value >= floor].reset_index(drop=True)


def _distribution(given: Any) -> Any:
    if isinstance(given, str):
        require_one_of("values", given, _NAMED)
        return _NAMED[given]
    if isinstance(given, Sequence) and len(given) == 2 and 0 <= given[0] < given[1]:
        return stats.uniform(given[0], given[1] - given[0])
    if not hasattr(given, "ppf"):
        raise DataError(f"values= takes a name, [low, high] or a frozen SciPy distribution, not {given!r}.")
    return given


def _quantile(law: Any, ranks: np.ndarray, sign: float) -> np.ndarray:
    ranks = np.clip(ranks, 1e-7, 1 - 1e-7)
    return sign * law.ppf(ranks if sign > 0 else 1 - ranks)


def _strategies(laws: list[Any], mix: np.ndarray, sign: float, floor: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each group, increasing signed values and their bids."""
    present = np.flatnonzero(mix)
    if present.size == 1:
        values = _quantile(laws[present[0]], _FINE, sign)
        winning = _FINE ** (mix.sum() - 1)
        values = np.maximum(values, floor)
        bids = values - cumulative_trapezoid(winning, values, initial=0) / np.maximum(winning, 1e-300)
        return [(values, bids)] * len(laws)
    values = np.stack([_quantile(law, RANKS, sign) for law in laws])
    lowest = max(floor, values[present, 0].min())
    return [(np.append(lowest, own), np.append(lowest, bids)) for own, bids in bid_functions(values, mix, lowest)]
