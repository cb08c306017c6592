"""Who gets which position and what they pay. The formats share the allocation, and differ only in their `Steps`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from structural.auctions.scenarios import POSITION_FORMATS, AuctionFormat, require_number
from structural.errors import DataError


class Steps(NamedTuple):
    """What changes when a bidder passes its k-th highest rival, and so rises from position k + 1 to k.

    It gains `clicks`, and its payment rises by `passed` times the price that matches that rival, less `spared` times
    the price that matches the next one, plus `own` times its own bid.
    """

    clicks: Float[Any, " slot"]
    passed: Float[Any, " slot"]
    spared: Float[Any, " slot"]
    own: Float[Any, " slot"]

    @classmethod
    def of(cls, format: str, effects: np.ndarray, progress: float = 1.0) -> "Steps":
        """`progress` below one gives a rule part of the way from VCG to `format`."""
        below = np.append(effects[1:], 0.0)
        gain = effects - below
        spared = progress * below * (format == "gsp")
        own = progress * gain * (format == "pay_per_bid")
        return cls(gain, gain + spared - own, spared, own)


def allocate(
    steps: Steps,
    bids: Float[np.ndarray, "*query bidder"],
    scores: Float[np.ndarray, "query bidder"],
    reserve: float = 0.0,
    rank_reserve: float = 0.0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bidder's position (0 if not shown), its position effect, and its price per click.

    A score of zero is an absent bidder, and a tie goes to the earlier bidder.
    """
    slots, ranked = steps.clicks.size, np.where(bids >= reserve, bids * scores, 0.0)
    order = np.argsort(-ranked, axis=1, kind="stable")
    place = np.argsort(order, axis=1)
    shown = (place < slots) & (ranked > 0) & (ranked >= rank_reserve)
    # For a bidder in position k or above, the k-th highest rival is the (k + 1)-th of everyone.
    rivals = np.pad(np.take_along_axis(ranked, order, axis=1), ((0, 0), (0, slots + 2)))[:, 1 : slots + 2]
    effect, payment = np.zeros((2, *scores.shape))
    for slot in range(slots):
        this, following = (
            np.maximum(np.maximum(rivals[:, [k]], rank_reserve) / np.where(shown, scores, 1.0), reserve)
            for k in (slot, slot + 1)
        )
        passes = shown & (place <= slot)
        effect += passes * steps.clicks[slot]
        payment += passes * (steps.passed[slot] * this - steps.spared[slot] * following + steps.own[slot] * bids)
    return np.where(shown, place + 1, 0), effect, payment / np.where(shown, effect, 1.0)


def checked_effects(effects: Sequence[float], argument: str) -> np.ndarray:
    if np.ndim(effects) != 1 or not len(effects):
        raise DataError(f"{argument} lists the clicks of each position, such as [1, 0.6, 0.3], not {effects!r}.")
    for effect in effects:
        require_number(f"Each of {argument}", effect, positive=True)
    if (np.diff(effects) > 0).any():
        raise DataError(f"{argument} must not rise from one position to the next, but is {list(effects)}.")
    return np.asarray(effects, float)


def run_auction(
    bids: Any,
    effects: Sequence[float],
    scores: Any = None,
    *,
    format: str = "gsp",
    reserve: float = 0.0,
    rank_reserve: float = 0.0,
) -> pd.DataFrame:
    """One position auction: a row per bidder with its `position` (0 if not shown), `clicks`, `price` and `payment`.

    Args:
        bids: Per click: a list, or a dictionary or Series by bidder.
        effects: The clicks that each position brings.
        scores: Bids are ranked by bid times score. Equal unless given.
        format: `"gsp"`, `"vcg"` or `"pay_per_bid"`.
        reserve: The least price per click.
        rank_reserve: The least bid times score that is shown.
    """
    bids = pd.Series(bids)
    scores = pd.Series(1.0 if scores is None else scores, bids.index)
    for name, numbers in (("bids", bids), ("scores", scores), ("the reserves", (reserve, rank_reserve))):
        for number in numbers:
            require_number(f"Each of {name}", number)
    steps = Steps.of(AuctionFormat(format).among(POSITION_FORMATS), checked_effects(effects, "effects="))
    found = allocate(steps, bids.to_numpy(float), scores.to_numpy(float)[None], reserve, rank_reserve)
    position, clicks, price = (part[0] for part in found)
    return pd.DataFrame({"position": position, "clicks": clicks, "price": price, "payment": clicks * price}, bids.index)
