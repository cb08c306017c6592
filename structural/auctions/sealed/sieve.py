"""The NumPyro model of the bid distribution.

Each cell's bids are the symmetric equilibrium bids of some increasing value quantile function, which for symmetric
bidders is the real one. The log of its slope is a power of each tail plus a cosine series. Cells of a group share one
series, and each adds a smaller one of its own. The likelihood is the joint normal limit of the order statistics, so
its cost does not grow with the number of bids.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from structural.auctions.sealed.entry import Entry
from structural.auctions.sealed.inversion import rival_mix
from structural.auctions.sealed.ranks import RANKS, SEGMENTS, full_ranks, rank_at

COSINES, CELL_TERMS = 28, 13
SITES = ("level", "log_spread", "tails", "shape", "cell_level", "cell_spread", "cell_shape")
_SHARPNESS = 4.0


def _basis() -> np.ndarray:
    place, order = (np.arange(SEGMENTS) + 0.5) / SEGMENTS, np.arange(1, COSINES + 1)[:, None]
    middle = rank_at(place)
    return np.vstack(
        [np.ones(SEGMENTS), -np.log(2 * middle), -np.log(2 - 2 * middle), np.cos(np.pi * order * place) / order**1.25]
    )


BASIS = _basis()


def site_shapes(groups: int, cells: int) -> dict[str, tuple[int, int]]:
    shapes = {"level": (groups, 1), "log_spread": (groups, 1), "tails": (groups, 2), "shape": (groups, COSINES)}
    return shapes | (
        {"cell_level": (cells, 1), "cell_spread": (cells, 1), "cell_shape": (cells, CELL_TERMS - 1)}
        if cells > groups
        else {}
    )


def log_curve(sites: Mapping[str, Any], group: Any, xp: Any) -> tuple[Any, Any]:
    """By cell: the median value, and the log of the value's slope on each segment of the ranks."""
    level = sites["level"][..., group, :]
    log_slope = (xp.concatenate([sites[name] for name in SITES[1:4]], axis=-1) @ BASIS)[..., group, :]
    if "cell_level" in sites:
        return level + sites["cell_level"], log_slope + sites["cell_spread"] + sites["cell_shape"] @ BASIS[1:CELL_TERMS]
    return level, log_slope


def value_curve(sites: Mapping[str, Any], data: Mapping[str, Any], xp: Any) -> Any:
    """By cell: the median value, then the slopes.

    The bids pin down sums of slopes, which an exponential would bend into a thin curved ridge that samplers cross
    slowly. So around the `pilot` estimate the exponential is replaced by its tangent, bent only to stay positive.
    """
    level, log_slope = log_curve(sites, data["group"], xp)
    ratio = xp.logaddexp(0.0, _SHARPNESS * (1 + log_slope - data["pilot"])) / _SHARPNESS
    return xp.concatenate([level, xp.exp(data["pilot"]) * ratio], axis=-1)


def first_price_model(data: Mapping[str, Any]) -> None:
    """The NumPyro function. `data` comes from `FirstPrice.prepare`."""
    shapes = site_shapes(len(data["groups"]), len(data["group"]))
    sites = {
        name: numpyro.sample(name, data["priors"][name].expand(shape).to_event(2)) for name, shape in shapes.items()
    }
    expected = (data["design"] * value_curve(sites, data, jnp)[:, None, :]).sum(axis=-1)
    numpyro.sample("order_statistics", dist.Normal(expected).to_event(2), obs=data["observed"])


@dataclass(frozen=True)
class Bidding:
    """The bid at some ranks and its slope, as linear functions of a value curve: `[rank, 1 + segment]`."""

    bids: np.ndarray
    slopes: np.ndarray

    @classmethod
    def at(cls, ranks: np.ndarray, entry: Entry, group: int, binding: bool) -> "Bidding":
        """From `b(u) = v(u) - integral of W dv up to u, over W(u)`, for the chance `W` of winning."""
        excluded, sizes = entry.excluded[0, group], entry.sizes
        own = full_ranks(excluded, ranks)[:, None]
        mix = rival_mix(sizes, entry.shares[0], own[:, 0])
        passed = np.minimum(full_ranks(excluded), own) / own
        area = sum(share[:, None] * passed**size / size for size, share in zip(sizes, mix.T, strict=True))
        markdown = np.diff(area, axis=1) * own / (1 - excluded)
        # Under a binding reserve the lowest value is known. Otherwise the curve hangs from its median.
        rise = np.diff(np.minimum(RANKS, ranks[:, None]), axis=1) - np.diff(np.minimum(RANKS, 0.5)) * (not binding)
        slopes = markdown * (mix @ (sizes - 1.0))[:, None] * (1 - excluded) / own
        level = np.full((ranks.size, 1), float(not binding))
        return cls(np.hstack([level, rise - markdown]), np.hstack([0 * level, slopes]))
