"""Each market's consumers: their weights, their nodes of unobserved taste, and their demographics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from structural.errors import DataError, listing
from structural.markets.data import MarketData
from structural.markets.integration import Integration, default_rule
from structural.markets.terms import term_matrix
from structural.tables.formulas import Encoding, Term
from structural.tables.frames import match, spelling
from structural.tables.values import as_labels, as_numbers, refuse_missing, row_locator

# Weights that were rounded before they were stored may sum to a little over one.
_ROUNDING = 0.01


@dataclass(frozen=True)
class Agents:
    """Arrays by `[market, consumer]`, after a first axis of dimensions or terms. `rule` built the nodes, if any did."""

    weights: np.ndarray
    nodes: np.ndarray
    values: np.ndarray
    rule: Integration | None = None
    finer_rule: Integration | None = None

    @classmethod
    def of(cls, data: MarketData, dimensions: int, terms: Sequence[Term], encoding: Encoding) -> "Agents":
        """With nodes for that many random coefficients, and the values of these terms of the agents' columns."""
        count, frame = len(data.markets), data.agents
        weights, nodes, values = np.ones((count, 1)), None, np.zeros((0, count, 1))
        if frame is not None and (dimensions or terms):
            given = _given_nodes(frame, dimensions, data.integration)
            columns = [_weights(frame), *(() if given is None else given)]
            columns += list(term_matrix(terms, encoding, frame, row_locator(frame.index)).T)
            arranged = _by_market(np.array(columns), frame, data)
            weights, nodes, values = np.split(arranged, [1, len(columns) - len(terms)])
            weights, nodes = (
                _checked_weights(weights[0], data, equal="weights" not in frame),
                None if given is None else nodes,
            )
        if nodes is not None or not dimensions:
            return cls(weights, np.zeros((0, *weights.shape)) if nodes is None else nodes, values)
        rule = data.integration or default_rule(dimensions, weights.shape[1])
        expanded, nodes = rule.expand(weights, dimensions)
        values = np.repeat(values, expanded.shape[1] // weights.shape[1], axis=2)
        return cls(expanded, nodes, values, rule, rule.finer(dimensions, weights.shape[1]))

    @property
    def symmetric(self) -> bool:
        """Whether reversing a node's sign leaves the distribution as it is, so that a spread's sign means nothing."""
        if self.rule is not None:
            return True
        for index, node in enumerate(self.nodes):
            others = [1.0, node**2, *np.delete(self.nodes, index, axis=0), *self.values]
            terms = [self.weights * node * other for other in others]
            if any((np.abs(term.sum(axis=1)) > 1e-7 * np.abs(term).sum(axis=1)).any() for term in terms):
                return False
        return True


def has_nodes(agents: pd.DataFrame | None) -> bool:
    return agents is not None and bool(agents.columns.str.fullmatch(r"nodes\d+").any())


def _column(frame: pd.DataFrame, name: str) -> np.ndarray:
    locate = row_locator(frame.index)
    if not np.isfinite(values := as_numbers(frame[name], locate)).all():
        refuse_missing(name, ~np.isfinite(values), lambda *bad: f"the agents, in {locate(*bad)}")
    return values


def _weights(frame: pd.DataFrame) -> np.ndarray:
    if "weights" in frame:
        return _column(frame, "weights")
    if near := [name for name in frame.columns if spelling(name) in ("weight", "weights")]:
        raise DataError(
            f"The agents have a column {near[0]!r}. Name it 'weights' if it holds their weights, or else rename it."
        )
    return np.ones(len(frame))


def _given_nodes(frame: pd.DataFrame, dimensions: int, rule: Integration | None) -> list[np.ndarray] | None:
    names = [f"nodes{index}" for index in range(dimensions)]
    if not has_nodes(frame):
        return None
    if rule is not None:
        raise DataError(
            "The agents have nodes, and integration= would build others. Drop their nodes, or integration=."
        )
    if absent := [name for name in names if name not in frame]:
        raise DataError(
            f"The model has {dimensions} random coefficients, but the agents lack {listing(absent)}. Add them, or "
            "drop every nodes column to have them built."
        )
    return [_column(frame, name) for name in names]


def _by_market(columns: np.ndarray, frame: pd.DataFrame, data: MarketData) -> np.ndarray:
    """`columns[column, row]` as `[column, market, agent]`, in an order that their rows' order does not decide."""
    count = len(data.markets)
    if (found := match(data.market, frame.columns)) is None:
        wanted = set(data.markets.astype(str))
        for name, column in frame.items():
            if "market" in spelling(name) or (count > 2 and wanted <= set(map(str, column.unique()))):
                raise DataError(
                    f"The agents have no column {data.market!r}, but their column {name!r} seems to name the markets. "
                    f"Rename it to {data.market!r}, or drop it if every agent serves every market."
                )
        if "weights" in frame and columns[0].sum() > 1 + _ROUNDING:
            raise DataError(
                f"The agents have no column {data.market!r}, so they would serve every market, but their weights sum "
                f"to {columns[0].sum():.4g}. Add the market column, or make the weights sum to one."
            )
        return np.repeat(columns[:, None, np.lexsort(columns)], count, axis=1)
    codes, labels = as_labels(frame.iloc[:, found], row_locator(frame.index), fold_case=False)
    known = {str(label): index for index, label in enumerate(data.markets)}
    market = np.array([known.get(str(label), -1) for label in labels])[codes]
    columns, market = columns[:, market >= 0], market[market >= 0]
    sizes = np.bincount(market, minlength=count)
    if (empty := sizes == 0).any():
        raise DataError(
            f"The agents have no rows for {empty.sum():,} of {count:,} markets ({data.market} = "
            f"{listing(data.markets[empty])}). Add them, or drop these markets."
        )
    slots = np.arange(sizes.max())
    filled = slots < sizes[:, None]
    arranged = columns[:, np.lexsort((*columns, market))[(np.cumsum(sizes) - sizes)[:, None] + slots * filled]]
    arranged[0] *= filled
    return arranged


def _checked_weights(weights: np.ndarray, data: MarketData, *, equal: bool) -> np.ndarray:
    """Weights below one in all leave the rest of the market to consumers who never buy, as importance sampling does."""
    totals = weights.sum(axis=1)
    if equal:
        return weights / totals[:, None]
    sold = np.bincount(data.market_of_row, data.shares)
    if (bad := (weights < 0).any(axis=1) | (totals > 1 + _ROUNDING) | (totals <= sold)).any():
        raise DataError(
            f"The agents' weights are negative or do not sum to one (as in {totals[bad][0]:.4g}) in {bad.sum():,} of "
            f"{bad.size:,} markets ({data.market} = {listing(data.markets[bad])}). Divide them by their market's total."
        )
    return weights
