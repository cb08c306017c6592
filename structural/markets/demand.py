"""The random-coefficients (nested) logit as a `Demand`. A market's agents are its consumer types.

Consumer `i` gets `mean_utility[j] + sum_k x[j, k] * taste[k, i]` from item `j`, and zero from the outside good. Mean
utilities come from the observed shares, and then move with the linear terms as prices and features do.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.demand.consumers import ByConsumer, Consumers, Items
from structural.demand.kernels import Choices, logit, nested_logit
from structural.demand.market import OBSERVED, WAS, Market
from structural.markets.inversion import logit_utility, utility_shifts, with_derivatives
from structural.markets.specification import Specification
from structural.tables.expressions import columns_of, evaluate
from structural.tables.formulas import Term

# The features that a market of this demand carries, beside each column and its observed value, `WAS + column`.
SHARE, LOG_ODDS, LOG_WITHIN, NEST, FIRM, NODE, DEMOGRAPHIC = (
    OBSERVED + name for name in ("share", "log_odds", "log_within", "nest", "firm", "node", "demographic")
)
# Mean utilities that are known, as in a simulation, and take the place of the shares.
UTILITY = OBSERVED + "utility"


class Calibrated(NamedTuple):
    """One draw in one market, at the observed prices and features.

    Attributes:
        tastes: `[taste, type]`.
        deviations: `[item, type]`: what they add to the mean utility.
    """

    vector: Any
    mean_utility: Any
    tastes: Any = ()
    deviations: Any = 0.0


@dataclass(frozen=True)
class ShareDemand:
    """Its methods take a parameter vector or, to spare an inversion, what `calibrate` made of one."""

    specification: Specification

    @property
    def has_prices(self) -> bool:
        return bool(self.specification.price_terms)

    @property
    def has_surplus(self) -> bool:
        return self.specification.money_is_linear

    def calibrate(self, parameters: Any, market: Market, *, differentiable: bool = False) -> Calibrated:
        """Invert the shares that were observed, whatever has been changed in `market` since."""
        if isinstance(parameters, Calibrated):
            return parameters
        vector, seen = jnp.asarray(parameters), as_observed(market, self.specification.price)
        shares, sold = seen.features[SHARE][0], seen.available[0]
        nest, dissimilarity = self._nests(vector, seen)
        own = 1.0 if nest is None else dissimilarity[nest]
        found = Calibrated(vector, logit_utility(seen.features[LOG_ODDS][0], seen.features[LOG_WITHIN][0], own))
        if terms := self.specification.tastes:
            consumers = {name: values[:, 0] for name, values in seen.features.items()}
            tastes, first = (
                self.tastes(vector, consumers, jnp),
                {name: v[0] for name, v in _observed_features(seen).items()},
            )
            values = jnp.stack(
                [jnp.broadcast_to(evaluate(term.expression, first, jnp), shares.shape) for term in terms]
            )
            found = found._replace(tastes=tastes, deviations=values.T @ tastes)
        if UTILITY in seen.features:
            return found._replace(mean_utility=seen.features[UTILITY][0])
        if not terms:
            return found
        # Right to within the log of the number of consumers while shares are small, however far apart their tastes.
        frozen = jax.lax.stop_gradient(found)
        start = frozen._replace(
            mean_utility=frozen.mean_utility - (frozen.deviations + jnp.log(seen.weights)).max(axis=1) - 2
        )
        outside = jnp.exp(-self._choices(start, seen).inclusive_value)
        tolerance = float(jnp.finfo(shares.dtype).eps) ** (0.5 if differentiable else 0.75)
        shifts = utility_shifts(self.consumers(start, seen), outside, shares, sold, tolerance)
        found = found._replace(mean_utility=start.mean_utility + shifts)
        if not differentiable:
            return found
        return found._replace(
            mean_utility=with_derivatives(found.mean_utility, self.consumers(found, seen), shares, sold)
        )

    def tastes(self, vector: Any, consumers: Mapping[str, Any], backend: ModuleType) -> Any:
        """`[taste, ...]`: each consumer's coefficient on each term, less any part in the linear coefficients."""
        layout = self.specification
        names = [f"{NODE}{index}" for index in range(len(layout.signs))]
        names += [f"{DEMOGRAPHIC}{index}" for index in range(len(layout.demographics))]
        sources = backend.stack([*(consumers[name] for name in names), backend.ones_like(consumers[names[0]])])
        normals = backend.tensordot(backend.append(vector, 0.0)[layout.loadings], sources, 1)
        if not any(layout.signs):
            return normals
        signs = np.pad(layout.signs, (0, len(normals) - len(layout.signs))).tolist()
        return backend.stack(
            [sign * backend.exp(row) if sign else row for sign, row in zip(signs, normals, strict=True)]
        )

    def quantities(self, parameters: Any, market: Market) -> Float[Array, "type item"]:
        return self.consumers(parameters, market).probabilities.T

    def consumers(self, parameters: Any, market: Market) -> Consumers:
        found = self.calibrate(parameters, market)
        bought = self._choices(found, market).probabilities

        def utility(step: Any) -> ByConsumer:
            return self._utility(found, market.replace(prices=market.prices + step))

        return Consumers(utility, bought, market.weights, *self._nests(found.vector, market))

    def surplus(self, parameters: Any, market: Market) -> Float[Array, " type"]:
        """The log-sum over the marginal utility of money (Small and Rosen 1981), among those who dislike price."""
        found = self.calibrate(parameters, market)
        money = -self.consumers(found, market).slopes()[0]
        return jnp.where(money > 0, self._choices(found, market).inclusive_value / money, 0.0)

    def price_lovers(self, parameters: Any, market: Market) -> Array:
        likes = (self.consumers(parameters, market).slopes() >= 0) & market.available.T
        return (market.weights * likes.any(axis=0)).sum() / market.weights.sum()

    def moved_costs(self, parameters: Any, market: Market, costs: Items) -> Items:
        """Marginal costs after the changes in `market` to the features that the cost side has coefficients for."""
        layout, vector = self.specification, self.calibrate(parameters, market).vector
        moved = [
            vector[layout.places["costs"][index]] * change[0]
            for index, change in self._changes(layout.costs or (), market)
        ]
        return costs * jnp.exp(sum(moved, 0.0)) if layout.log_costs else sum(moved, costs)

    def _changes(self, terms: Sequence[Term], market: Market) -> Iterator[tuple[int, Float[Array, "type item"]]]:
        """How far each term is from its observed value. It cannot have moved if the market leaves its columns out,
        or holds the very arrays observed."""
        was = _observed_features(market)
        now = was | market.features | {str(self.specification.price): market.prices}
        for index, term in enumerate(terms):
            if any(now.get(column) is not was.get(column) for column in columns_of(term.expression)):
                yield index, evaluate(term.expression, now, jnp) - evaluate(term.expression, was, jnp)

    def _choices(self, found: Calibrated, market: Market) -> Choices:
        utility, (nest, dissimilarity) = self._utility(found, market), self._nests(found.vector, market)
        if nest is None:
            return logit(utility, market.available.T, outside=True)
        return nested_logit(utility, market.available.T, nest[:, None], dissimilarity, outside=True)

    def _nests(self, vector: Array, market: Market) -> tuple[Any, Any]:
        layout = self.specification
        if not layout.nests:
            return None, None
        dissimilarity = jnp.broadcast_to(jnp.exp(vector[layout.places["lambdas"]]), len(layout.nests))
        return jnp.asarray(market.features[NEST][0]).astype(int), dissimilarity

    def _utility(self, found: Calibrated, market: Market) -> ByConsumer:
        layout = self.specification
        utility = found.mean_utility[:, None] + found.deviations
        utility = utility if market.like is None else utility[market.like]
        for index, change in self._changes((*layout.linear, *layout.tastes), market):
            taste = index - len(layout.linear)
            utility += change.T * (found.vector[index] if taste < 0 else found.tastes[taste])
        return jnp.broadcast_to(utility, (len(market.items), len(market.weights)))


def as_observed(market: Market, price: str | None) -> Market:
    """The market before any changes. Items that were introduced, and padding, are copies of others."""
    if market.like is None:
        return market
    was, sold = _observed_features(market), market.like == jnp.arange(len(market.items))
    prices = was.get(str(price), market.prices)
    return market.replace(prices=prices, features=market.features | was, available=sold[None], like=None)


def _observed_features(market: Market) -> dict[str, Any]:
    return {name.removeprefix(WAS): values for name, values in market.features.items() if name.startswith(WAS)}
