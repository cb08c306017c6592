"""A choice model as a `Demand`. Terms are recomputed from the market, so those built from price follow it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.choice.specification import Specification
from structural.demand.consumers import Consumers
from structural.demand.kernels import Choices, logit, nested_logit
from structural.demand.market import Market
from structural.errors import DataError, listing
from structural.numerics.quasi_random import sobol_normals
from structural.tables.expressions import evaluate
from structural.tables.formulas import Term

MAX_NODES = 1024
_DISTINCT_NODES = 8192

# The last two axes change places when there are few nodes: see `ChoiceDemand._node_axis`.
ByNode = Float[Array, "item type node"]


class ChoiceParameters(NamedTuple):
    """One draw.

    Attributes:
        outside_utility: Of an assumed outside good, `[type, node]`.
        normals: Given users' tastes, `[taste, type, node]`, in place of the population's.
    """

    vector: Any
    outside_utility: Any = None
    normals: Any = None


@dataclass(frozen=True)
class ChoiceDemand:
    """Random tastes are integrated over `nodes` quasi-random points for each consumer type."""

    specification: Specification
    nodes: int = 1

    @classmethod
    def sized_for(cls, specification: Specification, market: Market, evaluations: int) -> "ChoiceDemand":
        """As many nodes per type as a few seconds allow. Types get different nodes, so their errors average out."""
        if specification.layout.tastes is None:
            return cls(specification)
        types, items = market.prices.shape
        affordable = min(2**29 / evaluations, 2**22) / (types * items)
        nodes = np.clip(max(affordable, 2 * MAX_NODES / types), 4, MAX_NODES)
        return cls(specification, 2 ** int(np.log2(nodes)))

    @property
    def has_prices(self) -> bool:
        return bool(self.specification.design.price_terms)

    @property
    def has_surplus(self) -> bool:
        return self.specification.design.money_is_linear

    def types_per_block(self, items: int) -> int:
        """Parameters are the same for every type, so a market may be cut up. A block still sees all the nodes."""
        return max(2**15 // (items * self.nodes), _DISTINCT_NODES // self.nodes if self.nodes > 1 else 64)

    def consumer_weights(self, market: Market, nodes: int) -> Any:
        """Of every node of every type, in the order of a flattened `ByNode`."""
        by_node = market.weights[:, None] * np.full(nodes, 1 / nodes)
        return by_node.swapaxes(-1, self._node_axis).ravel()

    def quantities(self, parameters: ChoiceParameters, market: Market) -> Float[Array, "type item"]:
        return self._probabilities_and_value(parameters, market)[0].mean(axis=self._node_axis).T

    def consumers(self, parameters: ChoiceParameters, market: Market) -> Consumers:
        """Every node of every type is one consumer."""
        layout, bought = self.specification.layout, self._probabilities_and_value(parameters, market)[0]

        def utility(step: Any) -> Array:
            moved = market.replace(prices=market.prices + step * market.inside)
            offered = self._at_each_node(market.available.T)
            return jnp.where(offered, self._utility(parameters, moved), 0.0).reshape(len(bought), -1)

        weights = self.consumer_weights(market, bought.shape[self._node_axis])
        consumers = Consumers(utility, bought.reshape(len(bought), -1), weights)
        if layout.nests is None:
            return consumers
        nest = jnp.asarray(layout.nests.nest_of_item)[market.like]
        return consumers._replace(nest=nest, dissimilarity=layout.dissimilarities(parameters.vector))

    def surplus(self, parameters: ChoiceParameters, market: Market) -> Float[Array, " type"]:
        """The log-sum over the marginal utility of money (Small and Rosen 1981), among those who dislike price."""
        return self.quantities_and_surplus(parameters, market)[1]

    def quantities_and_surplus(self, parameters: ChoiceParameters, market: Market) -> tuple[Array, Array]:
        """Both from one pass over the consumers."""
        bought, value = self._probabilities_and_value(parameters, market)
        money = -self.marginal_utility(parameters, market)[int(np.argmax(market.inside))]
        surplus = jnp.where(money > 0, value / money, 0.0)
        return bought.mean(axis=self._node_axis).T, surplus.mean(axis=self._node_axis)

    def price_lovers(self, parameters: ChoiceParameters, market: Market) -> Array:
        offered = self._at_each_node((market.available & market.inside).T)
        lovers = ((self.marginal_utility(parameters, market) >= 0) & offered).any(axis=0)
        return market.weights @ lovers.mean(axis=self._node_axis)

    def with_outside(self, parameters: ChoiceParameters, market: Market, share: Array) -> ChoiceParameters:
        """Give every consumer an outside good that they take with probability `share` in `market`.

        The data describe buyers only. This keeps their choices among the products exactly as fitted, and does not
        depend on which item is the base; one outside utility for everyone would do neither.
        """
        value = self._choices(parameters, market).inclusive_value
        return parameters._replace(outside_utility=value + jnp.log(share) - jnp.log1p(-share))

    def marginal_utility(self, parameters: ChoiceParameters, market: Market, feature: str | None = None) -> ByNode:
        """The slope of each item's utility in its own price, or in a feature."""

        def utility(step: Array) -> ByNode:
            if feature is None:
                return self._utility(parameters, market.replace(prices=market.prices + step))
            moved = market.features | {feature: market.features[feature] + step}
            return self._utility(parameters, market.replace(features=moved))

        return jax.jvp(utility, (0.0,), (1.0,))[1]

    @property
    def _node_axis(self) -> int:
        """Vector instructions run along the last axis, so it should be a long one. Few nodes mean many types."""
        return -2 if 1 < self.nodes < 64 else -1

    def _at_each_node(self, by_type: Any) -> Array:
        return jnp.expand_dims(by_type, self._node_axis)

    def _probabilities_and_value(self, parameters: ChoiceParameters, market: Market) -> tuple[ByNode, Array]:
        choices = self._choices(parameters, market)
        if parameters.outside_utility is None:
            return choices.probabilities, choices.inclusive_value
        lead = choices.inclusive_value - parameters.outside_utility
        return choices.probabilities * jax.nn.sigmoid(lead), jax.nn.softplus(lead)

    def _choices(self, parameters: ChoiceParameters, market: Market) -> Choices:
        layout = self.specification.layout
        utility, available = self._utility(parameters, market), self._at_each_node(market.available.T)
        if layout.nests is None:
            return logit(utility, available)
        nest = jnp.asarray(layout.nests.nest_of_item)[market.like][:, None, None]
        return nested_logit(utility, available, nest, layout.dissimilarities(parameters.vector))

    def _utility(self, parameters: ChoiceParameters, market: Market) -> ByNode:
        design, layout = self.specification.design, self.specification.layout
        if absent := {*design.encoding.numeric} - {design.price, *market.features}:
            raise DataError(f"The market lacks the features {listing(sorted(absent))}. Start from fit.market().")
        features = market.features | {str(design.price): market.prices}

        def item_values(term: Term) -> Float[Array, "item type"]:
            values = jnp.broadcast_to(evaluate(term.expression, features, jnp), market.prices.shape)
            return (
                values if market.outside is None else jnp.where(market.inside | jnp.isfinite(values), values, 0.0)
            ).T

        def case_values(terms: tuple[Term, ...]) -> Float[Array, "term type"]:
            columns = [jnp.broadcast_to(evaluate(term.expression, features, jnp), (types, 1)) for term in terms]
            return jnp.concatenate([jnp.zeros((types, 0)), *columns], axis=1).T

        types = len(market.weights)
        by_item, by_case = [item_values(term) for term in design.all_item_terms], case_values(design.case_terms)
        shared = parameters.vector if layout.tastes is None else layout.without_tastes(parameters.vector)
        utility = layout.by_item(shared)[:, market.like].T @ by_case
        utility = self._at_each_node(sum((shared[index] * values for index, values in enumerate(by_item)), utility))
        if layout.tastes is None:
            return utility
        normals = parameters.normals
        if normals is None:
            means = layout.taste_means(parameters.vector, case_values(design.demographic_terms))
            normals = self._at_each_node(means) + self._deviations(layout.cholesky(parameters.vector), types)
        for column, taste in zip(layout.tastes.columns, layout.tastes.coefficients(normals), strict=True):
            if column < layout.item_terms:
                values = by_item[column]
            else:
                term, item = layout.case_term_of(column)
                values = (market.like == item)[:, None] * by_case[term]
            utility = utility + self._at_each_node(values) * taste
        return utility

    def _deviations(self, cholesky: Array, types: int) -> Float[Array, "taste type node"]:
        """Types take consecutive stretches of one Sobol sequence; with the most nodes, they all take the first."""
        groups = 1 if self.nodes == MAX_NODES else min(types, _DISTINCT_NODES // self.nodes)
        noise = sobol_normals(len(cholesky), 1, groups * self.nodes, np.random.default_rng(0))[0]
        noise = noise.reshape(len(cholesky), groups, self.nodes)
        deviations = jnp.tensordot(cholesky, np.moveaxis(noise, -1, self._node_axis), 1)
        if groups in (1, types):
            return deviations
        axis = 1 if self._node_axis == -1 else 2
        copies = [-(-types // groups) if along == axis else 1 for along in range(3)]
        return jax.lax.slice_in_dim(jnp.tile(deviations, copies), 0, types, axis=axis)
