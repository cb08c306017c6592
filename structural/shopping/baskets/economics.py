"""The equations of a basket, for NumPy and JAX arrays alike. Items run along the last axis.

    appeal[u, i, t] = taste[u, i] + season[t, i] + controls[t, i] - sensitivity[u, i] * log(price[t, i] / usual[i])
    utility[i]      = appeal[i] + mean of interaction[i, k] over the items k already in the basket + look-ahead

While a trip lasts, each item that is not yet in the basket enters it at the rate `exp(utility)`, so the next item is
a logit choice. A trip's length is gamma with mean one. At a shape of one, checkout is one more logit alternative.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

Values = Mapping[str, Any]
# The utility of an item that is off the shelf or in the basket already, and the most that any may have.
OUT, _HIGHEST = -1e4, 20.0


class Links(NamedTuple):
    """Interactions: `giving @ taking.T`, both by `[item, factor]`, plus each item's `strengths` with its `partners`."""

    giving: Any
    taking: Any
    partners: Any
    strengths: Any

    @classmethod
    def of(cls, values: Values, partners: Any, pair: Any) -> "Links":
        """Symmetric, because without the order of a basket the data cannot say which item drew the other."""
        up, down = values["complement_factors"], values["substitute_factors"]
        xp = up.__array_namespace__()
        strengths = xp.where(pair < 0, 0, values["pairs"].sum(axis=1)[pair])
        return cls(xp.concatenate([up, down], axis=1), xp.concatenate([up, -down], axis=1), partners, strengths)

    def between(self, rows: Any, columns: Any) -> Any:
        """`[..., column]`, for `rows` of any shape."""
        found = self.giving[rows] @ self.taking[columns].T
        for at in range(self.partners.shape[1]):
            found = found + (self.partners[rows, at][..., None] == columns) * self.strengths[rows, at][..., None]
        return found


class Ahead(NamedTuple):
    """The items that a shopper thinks ahead to, along the last axis: their `appeal`, and the basket's `pull` on them.

    `links` and `distinct` have an axis before that for the item that would be chosen first.
    """

    appeal: Any
    pull: Any
    links: Any
    distinct: Any


def taste(values: Values) -> Any:
    """`[user, item]`, without habits."""
    return values["intercept"].T + values["user_level"] + values["user_factors"] @ values["item_factors"].T


def sensitivity(values: Values) -> Any:
    """`[user, item]`."""
    logs = values["log_sensitivity"] + values["item_sensitivity"].T + values["user_sensitivity"]
    logs = logs + values["user_price_factors"] @ values["item_price_factors"].T
    return logs.__array_namespace__().exp(logs)


def season(values: Values, periods: Any, items: Any = slice(None)) -> Any:
    """`[period, item]`."""
    return values["period_level"][periods] + values["period_factors"][periods] @ values["item_seasons"][items].T


def control_slopes(values: Values) -> Any:
    """`[item, control]`, per standard deviation of the control."""
    return values["controls"] + values["item_controls"]


def habit_shape(values: Values) -> Any:
    """By item. The lower it is, the more users differ beyond the factors."""
    logs = values["log_habit_shape"][0] + values["item_habit"][:, 0]
    return logs.__array_namespace__().exp(logs)


def appeal(level: Any, sensitivity: Any, slopes: Any, shelf: Any) -> Any:
    """`shelf[..., :]` holds zero or `OUT`, the log of relative price, and then the controls."""
    found = level + shelf[..., 0] - sensitivity * shelf[..., 1]
    for at in range(slopes.shape[-1]):
        found = found + slopes[..., at] * shelf[..., 2 + at]
    return found


def utility(appeal: Any, pull: Any, count: Any, ahead: Ahead | None = None) -> Any:
    """For a basket of `count[..., 1]` items, whose interactions with each item sum to `pull`.

    Looking ahead adds what the item would do to the expected value of the best next choice, checkout included.
    """
    xp = appeal.__array_namespace__()
    mean, later = 1 / xp.maximum(count, 1), 1 / (count + 1)
    if ahead is None:
        return appeal + mean * pull
    now = rates(ahead.appeal + mean * ahead.pull)[..., None, :]
    then = rates((ahead.appeal + later * ahead.pull)[..., None, :] + later[..., None] * ahead.links)
    with_item, without = (1 + (part * ahead.distinct).sum(axis=-1) for part in (then, now))
    return appeal + mean * pull + xp.log(with_item / without)


def rates(utility: Any) -> Any:
    xp = utility.__array_namespace__()
    return xp.exp(xp.minimum(utility, _HIGHEST))


def chance_of_any(total_rate: Any, shape: Any) -> Any:
    """That a trip ends with something in the basket."""
    xp = total_rate.__array_namespace__()
    return -xp.expm1(-shape * xp.log1p(total_rate / shape))


def by_order(chosen: Any, totals: Any, size: Any, shape: Any) -> Any:
    """The part of `log_probability`'s integrand that differs between orders."""
    return chosen - (size[:, None] + shape) * jnp.log1p(totals / shape)


def log_probability(chosen: Any, totals: Any, size: Any, shape: Any, never_empty: Any) -> Any:
    """An unbiased estimate of each basket's probability, in logs, from some random times at which its items entered.

    Args:
        chosen: By `[trip, order]`, the summed utilities of the items as they entered.
        totals: By `[trip, order]`, the mean over the trip of the sum of all rates; in a last column, that sum at first.
            The result is convex in these.
        size: The number of items in each basket.
        shape: Of the length of trips.
        never_empty: One if empty trips go unrecorded, else zero.
    """
    constant = gammaln(size + shape) - gammaln(shape) - size * jnp.log(shape) - jnp.log(1.0 * chosen.shape[1])
    recorded = never_empty * jnp.log(chance_of_any(totals[:, -1] + 1e-12, shape))
    return (
        jax.nn.logsumexp(by_order(chosen, totals[:, :-1], size, shape), axis=1)
        + constant.astype(chosen.dtype)
        - recorded
    )
