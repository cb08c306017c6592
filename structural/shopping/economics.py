"""The nested factorization's equations, for NumPy and JAX arrays alike.

    utility[u, i, t] = taste[u, i] + controls[i, t] - sensitivity[u, i] * price_term[i, t]
    P(i | category)  = exp(utility[i] - inclusive),  inclusive = log sum_j exp(utility[j]) over available items
    P(category)      = logistic(appeal[u, c] + period[c, t] + nesting[c] * (inclusive - reference[u, c]))

`reference` is the user's inclusive value on the reference shelf. Item choices say nothing of its level, so it is
taken out. Items run along the second last axis, and users or occasions along the last.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Values = Mapping[str, Any]
# Terms whose sum is a table by column and user. Each pairs `[..., column, width]` with `[..., user, width]`.
Terms = list[tuple[Any, Any]]
ABSENT = -1e30
# Were utility to follow the log for ever, a user with a sensitivity under 1 would pay without limit to keep an item.
LOG_PRICE_CEILING = 4.0


class Choice(NamedTuple):
    """`within[..., item, occasion]` is conditional on a purchase. `inclusive` is `ABSENT` with nothing on offer."""

    within: Any
    inclusive: Any


def price_term(prices: Any, reference: Any, log_price: bool) -> Any:
    """Either way, sensitivity is the elasticity of utility at the reference price, whatever the currency.

    Above `LOG_PRICE_CEILING` times the reference price, the log gives way to its tangent.
    """
    xp, ratio = prices.__array_namespace__(), prices / reference
    if not log_price:
        return ratio - 1
    return xp.where(
        ratio > LOG_PRICE_CEILING, math.log(LOG_PRICE_CEILING) + ratio / LOG_PRICE_CEILING - 1, xp.log(ratio)
    )


def price_term_slope(term: Any, log_price: bool) -> Any:
    """In the log of price."""
    return term.__array_namespace__().maximum(1 + term - math.log(LOG_PRICE_CEILING), 1) if log_price else 1 + term


def choose(utility: Any, available: Any) -> Choice:
    xp = utility.__array_namespace__()
    utility = xp.where(available, utility, ABSENT)
    top = utility.max(axis=-2, keepdims=True)
    weights = xp.exp(utility - top)
    total = weights.sum(axis=-2, keepdims=True)
    return Choice(weights * ((top > ABSENT) / total), (top + xp.log(total))[..., 0, :])


def reference_value(taste: Any, presence: Any) -> Any:
    """The inclusive value at mean prices, with each item counted for the part of the time that it is on offer."""
    xp = taste.__array_namespace__()
    return choose(taste + xp.log(xp.maximum(presence, 1e-6))[..., None], presence[..., None] >= 0).inclusive


def purchase_odds(appeal: Any, nesting: Any, inclusive: Any) -> Any:
    """The log-odds of buying in the category. `appeal` holds every other term, the reference value included."""
    xp = inclusive.__array_namespace__()
    offered = inclusive > ABSENT / 2
    return xp.where(offered, appeal + nesting * xp.where(offered, inclusive, 0), ABSENT)


def logistic(odds: Any) -> Any:
    xp = odds.__array_namespace__()
    return xp.where(odds > ABSENT / 2, 1 / (1 + xp.exp(-xp.maximum(odds, -60))), 0)


def utility(taste: Any, sensitivity: Any, price_term: Any, slopes: Any, controls: Any) -> Any:
    """`slopes` are by `[..., item, control]`, and `controls` by `[control, item, occasion]`."""
    found = taste - sensitivity * price_term
    for at, values in enumerate(controls):
        found += slopes[..., at, None] * values
    return found


def taste_terms(values: Values) -> Terms:
    """All of taste but the residual and the affinity."""
    return [
        (values["intercept"], values["one"]),
        (values["item_factors"], values["user_factors"]),
        (values["demographic_taste"], values["demographics"]),
        (values["attributes"], values["attribute_taste"]),
    ]


def sensitivity_terms(values: Values) -> Terms:
    """Of the log of sensitivity, which keeps it positive. `category_sensitivity` is given by item."""
    by_item = values["log_sensitivity"] + values["category_sensitivity"] + values["item_sensitivity"]
    by_user = (values["demographics"] * values["demographic_sensitivity"]).sum(axis=-1, keepdims=True)
    by_user = by_user + values["user_sensitivity"].sum(axis=-1, keepdims=True)
    return [
        (by_item, values["one"]),
        (by_item * 0 + 1, by_user),
        (values["item_price_factors"], values["user_price_factors"]),
    ]


def control_slopes(values: Values, names: Sequence[str], units: Any) -> Any:
    """`[..., category, control]`."""
    own = values["category_controls"] * units
    return own + own.__array_namespace__().concatenate([values[name] for name in names], axis=-1) if names else own


def appeal_terms(values: Values) -> Terms:
    intercept = values["category_intercept"]
    return [
        (intercept, values["one"]),
        (intercept * 0 + 1, values["user_activity"].sum(axis=-1, keepdims=True)),
        (values["category_factors"], values["user_category_factors"]),
        (values["demographic_appeal"], values["demographics"]),
    ]


def stacked(terms: Terms) -> tuple[Any, Any]:
    """Two matrices whose product is the sum of the terms. Leading axes broadcast."""
    xp = terms[0][0].__array_namespace__()
    leading = xp.broadcast_shapes(*(part.shape[:-2] for term in terms for part in term))
    sides = [[xp.broadcast_to(part, leading + part.shape[-2:]) for part in side] for side in zip(*terms, strict=True)]
    return xp.concatenate(sides[0], axis=-1), xp.concatenate(sides[1], axis=-1)


def total(terms: Terms) -> Any:
    """`[..., column, user]`."""
    columns, users = stacked(terms)
    return columns @ users.mT


def affinity(columns: Any, users: Any) -> Any:
    """The log of a Poisson factorization's purchase rate, `[column, user]`, as a control."""
    return columns.__array_namespace__().log(columns @ users.mT)
