"""Rewards in an order that says nothing of their values, for a core whose posterior depends on the order.

Sales tend to be reported before non-sales. A logit that learns them so grows sure of a high rate, and never recovers.
"""

import numpy as np

from structural.bandits.core import Core, Observations
from structural.bandits.memory import Memory

# The backlog is learned again each time that it has grown by this much, which bounds the mean cost of a step.
_LEAST_GROWTH, _GROWTH = 50, 0.25
_CLUMPED_ERRORS = 3.0


def unclumped(rows: Observations) -> Observations:
    """The rows, shuffled if their rewards of 0 and 1 come in far fewer runs than chance would give."""
    count, ones = len(rows.reward), rows.reward.sum()
    expected = 2 * ones * (count - ones) / max(count, 1)
    error = np.sqrt(expected * max(expected - 1, 0) / max(count - 1, 1))
    if np.count_nonzero(np.diff(rows.reward)) >= expected - _CLUMPED_ERRORS * error:
        return rows
    order = np.random.default_rng(0).permutation(count)
    return Observations(*(column[order] for column in rows))


def expect(memory: Memory, numbers: list[int]) -> None:
    """Before these decisions' rewards are learned: if one is out of turn, keep the state to start again from."""
    if memory.backlog is None:
        if numbers == list(range(first := memory.oldest_pending(), first + len(numbers))):
            return
        memory.backlog = {"state": memory.lend(), "first": first, "last": first, "due": _LEAST_GROWTH}
    last, due = max([memory.backlog["last"], *numbers]), memory.backlog["due"] - len(numbers)
    memory.backlog = memory.backlog | {"last": last, "due": due}


def settle(memory: Memory, core: Core) -> None:
    """Learn the backlog again in the order of the decisions, if it is complete or has grown enough."""
    if (backlog := memory.backlog) is None:
        return
    oldest = memory.oldest_pending()
    if oldest <= backlog["last"] and backlog["due"] > 0:
        return
    settled = core.update_many(backlog["state"], memory.rewarded(backlog["first"], oldest, core.arms))
    ahead = memory.rewarded(oldest, backlog["last"] + 1, core.arms)
    backlog = backlog | {"state": settled, "first": oldest, "due": max(_LEAST_GROWTH, _GROWTH * len(ahead.arm))}
    memory.state, memory.backlog = core.update_many(settled, ahead), backlog if len(ahead.arm) else None
