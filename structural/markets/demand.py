"""The random-coefficients (nested) logit as a `Demand`. A market's agents are its consumer types.

Consumer `i` gets `mean_utility[j] + sum_k x[j, k] * taste[k, i]` from item `j`, and zero from the outside good. Mean
utilities come from the observed shares, and then move with the linear terms as prices and features do.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from structural.demand.consumers import ByConsumer, Consumers
from structural.demand.kernels import Choices, logit, nested_logit
from structural.demand.market import OBSERVED, Market
from structural.markets.inversion import logit_utility, utility_shifts, with_derivatives
from structural.markets.specification import Specification
from structural.tables.expressions import columns_of, evaluate
from structural.tables.formulas import Term

# The features that a market of this demand carries, beside each column and its observed value, `WAS + column`.
SHARE, LOG_ODDS, LOG_WITHIN, NEST, FIRM, NODE, DEMOGRAPHIC, WAS = (
    OBSERVED + name for name in ("share", "log_odds", "log_within", "nest", "firm", "node", "demographic", "=")
)
# Mean utilities that are known, as in a simulation, and take the place of the shares.
UTILITY = OBSERVED + "utility"


class Calibrated(NamedTuple):
    """One draw in one market: `mean_utility[item]` at the observed prices and features, and `tastes[taste, type]`."""

    vector: Any
    mean_utility: Any
    tastes: Any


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
        found = Calibrated(vector, logit_utility(seen.features[LOG_ODDS][0], seen.features[LOG_WITHIN][0], own), None)
        found = found._replace(
            tastes=self.tastes(
                vector,
                {name: values[:, 0] for name, values in seen.features.items() if name.startswith((NODE, DEMOGRAPHIC))},
                jnp,
            )
        )
        if UTILITY in seen.features:
            return found._replace(mean_utility=seen.features[UTILITY][0])
        if not found.tastes:
            return found
        # Exact while shares are small, and otherwise too low: the side from which the iteration converges fast.
        frozen = jax.lax.stop_gradient(found)
        spread = self._utility(frozen._replace(mean_utility=jnp.zeros_like(shares)), seen)
        start = frozen._replace(
            mean_utility=frozen.mean_utility - logsumexp(spread, axis=1, b=seen.weights / seen.weights.sum())
        )
        outside = jax.nn.sigmoid(-self._choices(start, seen).inclusive_value)
        tolerance = float(jnp.finfo(shares.dtype).eps) ** (0.5 if differentiable else 0.75)
        shifts = utility_shifts(self.consumers(start, seen), outside, shares, sold, tolerance)
        found = found._replace(mean_utility=start.mean_utility + shifts)
        if not differentiable:
            return found
        return found._replace(
            mean_utility=with_derivatives(found.mean_utility, self.consumers(found, seen), shares, sold)
        )

    def tastes(self, vector: Any, consumers: Mapping[str, Any], backend: ModuleType) -> list[Any]:
        """Each consumer's coefficient on each term, less any part that is in the linear coefficients."""
        layout, places = self.specification, self.specification.places
        normals: list[Any] = [0.0] * len(layout.tastes)
        for place, taste in zip(places["log_means"], np.flatnonzero(layout.signs), strict=True):
            normals[taste] += vector[place]
        for place, (taste, term) in zip(places["shifts"], layout.shifts, strict=True):
            normals[taste] += vector[place] * consumers[f"{DEMOGRAPHIC}{term}"]
        for place, taste, node in zip(places["spreads"], *layout.entries, strict=True):
            normals[taste] += vector[place] * consumers[f"{NODE}{node}"]
        signs = np.pad(layout.signs, (0, len(normals) - len(layout.signs)))
        return [
            int(sign) * backend.exp(normal) if sign else normal for sign, normal in zip(signs, normals, strict=True)
        ]

    def quantities(self, parameters: Any, market: Market) -> Float[Array, "type item"]:
        return self.consumers(parameters, market).probabilities.T

    def consumers(self, parameters: Any, market: Market) -> Consumers:
        found = self.calibrate(parameters, market)
        choices = self._choices(found, market)
        bought = choices.probabilities * jax.nn.sigmoid(choices.inclusive_value)

        def utility(step: Any) -> ByConsumer:
            return self._utility(found, market.replace(prices=market.prices + step))

        return Consumers(utility, bought, market.weights, *self._nests(found.vector, market))

    def surplus(self, parameters: Any, market: Market) -> Float[Array, " type"]:
        """The log-sum over the marginal utility of money (Small and Rosen 1981), among those who dislike price."""
        found = self.calibrate(parameters, market)
        money = -self.consumers(found, market).slopes()[0]
        return jnp.where(money > 0, jax.nn.softplus(self._choices(found, market).inclusive_value) / money, 0.0)

    def price_lovers(self, parameters: Any, market: Market) -> Array:
        likes = (self.consumers(parameters, market).slopes() >= 0) & market.available.T
        return (market.weights * likes.any(axis=0)).sum() / market.weights.sum()

    def _choices(self, found: Calibrated, market: Market) -> Choices:
        """Among the products alone."""
        utility, (nest, dissimilarity) = self._utility(found, market), self._nests(found.vector, market)
        if nest is None:
            return logit(utility, market.available.T)
        return nested_logit(utility, market.available.T, nest[:, None], dissimilarity)

    def _nests(self, vector: Array, market: Market) -> tuple[Any, Any]:
        layout = self.specification
        if not layout.nests:
            return None, None
        dissimilarity = jnp.broadcast_to(jnp.exp(vector[layout.places["lambdas"]]), len(layout.nests))
        return jnp.asarray(market.features[NEST][0]).astype(int), dissimilarity

    def _utility(self, found: Calibrated, market: Market) -> ByConsumer:
        layout = self.specification
        now, was = market.features | {str(layout.price): market.prices}, _observed_features(market)

        def values(term: Term, features: Mapping[str, Any]) -> Any:
            return jnp.transpose(evaluate(term.expression, features, jnp))

        utility = found.mean_utility[market.like][:, None]
        for place, term in enumerate(layout.linear):
            # A term cannot have moved if the market leaves its columns out, or holds the very arrays observed.
            if any(now.get(column) is not was.get(column) for column in columns_of(term.expression)):
                utility += found.vector[place] * (values(term, now) - values(term, was))
        for term, taste in zip(layout.tastes, found.tastes, strict=True):
            utility += values(term, now) * taste
        return jnp.broadcast_to(utility, (len(market.items), len(market.weights)))


def as_observed(market: Market, price: str | None) -> Market:
    """The market before any changes. Items that were introduced, and padding, are copies of others."""
    was, sold = _observed_features(market), market.like == jnp.arange(len(market.items))
    return market.replace(
        prices=was.get(str(price), market.prices), features=market.features | was, available=sold[None]
    )


def _observed_features(market: Market) -> dict[str, Any]:
    return {name.removeprefix(WAS): values for name, values in market.features.items() if name.startswith(WAS)}
