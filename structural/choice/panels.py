"""Cases grouped by user, for the likelihoods in which a user's tastes are shared by all their choices.

Padding every user to the longest history would waste most of the work on a real panel. Histories are cut into
strips of one short length instead, and only each user's last strip is padded.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.choice.cases import Cases, column_differences
from structural.choice.layout import Layout
from structural.numerics.memory import require_memory

# A strip's denominators are multiplied before one log is taken. Each is kept below items * exp(_HEADROOM), which
# limits a strip's length; and past exp(_HEADROOM), the chosen item's 1 is lost to rounding in any case.
_HEADROOM = 37.0
_LOG_OF_LARGEST_FLOAT = 705.0


class Strips(NamedTuple):
    """Every coefficient's variable, as the difference of each rejected item from the chosen one."""

    differences: Any  # [strip, rejected item, case, coefficient]
    offset: Any  # [strip, rejected item, case]: minus infinity where there is no such item or case
    user: Any  # [strip], ascending


def cut_strips(layout: Layout, cases: Cases, user_of_case: np.ndarray) -> Strips:
    cases = Cases(*map(np.asarray, cases))
    counts = np.bincount(user_of_case)
    longest = int(_LOG_OF_LARGEST_FLOAT / (_HEADROOM + np.log(len(cases.item))))
    # A strip costs about as much to start as one more case would.
    length = min(range(1, longest + 1), key=lambda length: (-(-counts // length)).sum() * (length + 1))
    per_user = -(-counts // length)
    order = np.argsort(user_of_case, kind="stable")
    rank = np.arange(order.size) - np.repeat(counts.cumsum() - counts, counts)
    strip, place = np.empty((2, order.size), np.int64)
    strip[order], place[order] = np.repeat(per_user.cumsum() - per_user, counts) + rank // length, rank % length

    shape = (int(per_user.sum()), len(cases.item) - 1, length)
    what = f"A mixed logit with {order.size:,} cases, {shape[1] + 1:,} items and {layout.coefficients:,} coefficients"
    require_memory(3.0 * np.prod(shape) * layout.coefficients, what, "Use fewer cases, or drop intercepts with '| 0'.")
    differences, offset = np.zeros((*shape, layout.coefficients)), np.full(shape, -np.inf)
    for column in range(layout.coefficients):
        differences[strip, :, place, column] = column_differences(layout, cases, column).T
    offset[strip, :, place] = np.where(cases.available[1:], 0.0, -np.inf).T
    return Strips(differences, offset, np.repeat(np.arange(counts.size), per_user))


def strip_logit(
    advantage: Float[Array, "rejected case batch"],
) -> tuple[Float[Array, " batch"], Float[Array, "rejected case batch"]]:
    """The log-probability of a strip's choices, and each rejected item's probability, from its utility advantage.

    This is `kernels.logit` arranged for speed: no exponential for the chosen item, and one log per strip.
    """
    excess = jax.lax.stop_gradient(jnp.maximum(advantage.max(axis=0) - _HEADROOM, 0.0))
    weights = jnp.exp(advantage - excess)
    total = 1 + weights.sum(axis=0)
    return -jnp.log(total.prod(axis=0)) - excess.sum(axis=0), weights * (1 / total)
