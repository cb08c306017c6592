"""What a fitted choice model says about behaviour: predictions, substitution and willingness to pay."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from structural.choice.demand import MAX_NODES, ChoiceDemand, ChoiceParameters
from structural.choice.design import term_columns
from structural.choice.specification import Specification
from structural.demand import responses
from structural.demand.blocks import sum_over_types
from structural.demand.market import Market
from structural.errors import DataError, warn
from structural.numerics.batches import map_draws
from structural.numerics.devices import map_rows
from structural.numerics.memory import require_memory
from structural.results.table import Table
from structural.tables.frames import position

_PREDICTION_FLOATS = 2**21


def probabilities(specification: Specification, parameters: ChoiceParameters, market: Market) -> np.ndarray:
    """`[draw, type, item]`, a block of types at a time. Every type gets the same nodes, wherever it stands."""
    types, items = market.prices.shape
    draws = len(parameters.vector)
    require_memory(3 * draws * types * items, f"Predictions for {draws:,} draws", "Ask for fewer draws or cases.")
    integrated = specification.layout.tastes is not None and parameters.normals is None
    demand = ChoiceDemand(specification, MAX_NODES if integrated else 1)
    # A block's length is a power of two, so new data of another length seldom need compiling.
    length = 2 ** int(np.log2(max(1, min(2 * types - 1, _PREDICTION_FLOATS // (items * demand.nodes)))))
    parts = []
    for begin in range(0, types, length):
        rows = np.minimum(np.arange(begin, begin + length), types - 1)
        own = parameters if parameters.normals is None else parameters._replace(normals=parameters.normals[:, :, rows])
        parts.append(map_draws(_quantities, demand, own, market.of_types(rows), description="Predicting"))
    return np.concatenate(parts, axis=1)[:, :types]


def _quantities(demand: ChoiceDemand, parameters: ChoiceParameters, market: Market) -> Any:
    """With many nodes, one type at a time, whose consumers then stay in the processor's cache."""
    if demand.nodes == 1:
        return demand.quantities(parameters, market)
    types = np.arange(len(market.weights))[:, None]
    return map_rows(lambda row: demand.quantities(parameters, market.of_types(row))[0], types)


class Effects:
    """Tables of one market's responses, at the point estimate and lazily for each draw."""

    def __init__(self, specification: Specification, market: Market, point: Any, draws: Callable[[], Any]) -> None:
        self._specification, self._market, self._point, self._draws = specification, market, point, draws
        self._offered = market.weights @ market.available > 0
        self._priced = self._offered & market.inside

    def elasticities(self) -> Table:
        self._require_price()
        axes = (("share", self._offered), ("price", self._priced))
        return self._table("elasticity", responses.elasticities, *axes, relative=True)

    def diversion_ratios(self) -> Table:
        self._require_price()
        axes = (("from", self._priced), ("to", self._offered))
        return self._table("diversion_ratio", lambda _, slopes: responses.diversion_ratios(slopes), *axes)

    def marginal_effects(self, feature: str) -> Table:
        name = self._feature(feature)
        moved = None if name == self._specification.design.price else name
        columns = None if moved is not None and self._market.features[name].shape[1] == 1 else self._priced
        axes = (("share", self._offered), (name, columns))
        return self._table("marginal_effect", lambda _, slopes: slopes, *axes, feature=moved)

    def willingness_to_pay(self, quantile: float) -> Table:
        self._require_price()
        design, market = self._specification.design, self._market.at_means()
        used = term_columns([term for term in design.item_terms if term not in design.price_terms])
        features = tuple(
            name for name in self._market.features if name in used and name not in design.consumer_features
        )
        if not features or not 0 < quantile < 1:
            raise DataError("Willingness to pay needs a feature besides price, and a quantile= between 0 and 1.")
        if len(market.weights) > MAX_NODES:
            rows = np.searchsorted(market.weights.cumsum(), (np.arange(MAX_NODES) + 0.5) / MAX_NODES)
            market = market.of_types(rows).replace(weights=np.full(MAX_NODES, 1 / MAX_NODES))
        demand = ChoiceDemand.sized_for(self._specification, market, 2**27)

        def values(parameters: Any) -> np.ndarray:
            ratios, lovers = map_draws(_money_values, (demand, features), parameters, market)
            if np.mean(lovers > 0.01) > 0.025:
                warn(
                    f"{np.mean(lovers):.1%} of consumers, over the draws, like higher prices, so their willingness to "
                    "pay has no meaning and these figures are unreliable. Use random={'price': '-lognormal'}."
                )
            weights = demand.consumer_weights(market, demand.nodes)
            return np.quantile(ratios, quantile, axis=2, weights=weights, method="inverted_cdf")[..., None]

        frame = pd.DataFrame(values(self._point)[0], pd.Index(features, name="feature"), ["estimate"])
        return Table.of("willingness_to_pay", frame, lambda: values(self._draws()))

    def _require_price(self) -> None:
        if not self._specification.design.price_terms:
            raise DataError("The model has no price. Name it with price= in ChoiceData, and use it in the formula.")

    def _feature(self, wanted: str) -> str:
        design = self._specification.design
        terms = (*design.item_terms, *design.case_terms, *design.demographic_terms)
        known = sorted(term_columns(terms))
        return known[position(wanted, known, "feature", "marginal_effects()")]

    def _table(
        self,
        quantity: str,
        from_slopes: Callable[[np.ndarray, np.ndarray], np.ndarray],
        rows: tuple[str, np.ndarray],
        columns: tuple[str, np.ndarray | None],
        *,
        feature: str | None = None,
        relative: bool = False,
    ) -> Table:
        """A function of the shares and their slopes in a `feature`, or else in prices."""
        market, items = self._market, pd.Index(self._market.items)
        passes = 2 if feature is None else len(items)

        def values(parameters: Any) -> np.ndarray:
            demand = ChoiceDemand.sized_for(self._specification, market, len(parameters.vector) * passes)
            block = demand.types_per_block(len(items))
            found = sum_over_types(
                _slopes,
                (demand, feature, relative),
                parameters,
                lambda cut: cut(market),
                types=len(market.weights),
                block=block,
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                matrices = from_slopes(*found)[:, rows[1]]
            return matrices if columns[1] is None else matrices[:, :, columns[1]]

        header = pd.Index([columns[0]]) if columns[1] is None else items[columns[1]].rename(columns[0])
        frame = pd.DataFrame(values(self._point)[0], items[rows[1]].rename(rows[0]), header)
        return Table.of(quantity, frame, lambda: values(self._draws()))


def _slopes(task: tuple[ChoiceDemand, str | None, bool], parameters: Any, market: Market) -> Any:
    demand, feature, relative = task
    if feature is None:
        return responses.price_jacobian(demand, parameters, market, relative=relative)
    return responses.feature_jacobian(demand, parameters, market, feature)


def _money_values(task: tuple[ChoiceDemand, tuple[str, ...]], parameters: Any, market: Market) -> tuple[Any, Any]:
    """Each consumer's price rise that offsets one unit of each feature, averaged over the products."""
    demand, features = task
    inside = np.flatnonzero(market.inside)
    money = -demand.marginal_utility(parameters, market)[inside]
    ratios = [(demand.marginal_utility(parameters, market, name)[inside] / money).mean(axis=0) for name in features]
    return jnp.stack(ratios).reshape(len(features), -1), demand.price_lovers(parameters, market)
