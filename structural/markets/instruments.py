"""Instruments built from the features of an item's rivals, and approximate optimal ones built from a fit."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from structural.errors import DataError, require_one_of
from structural.markets.binding import build_markets
from structural.markets.data import MarketData
from structural.markets.demand import UTILITY, ShareDemand
from structural.markets.effects import predicted_shares
from structural.markets.fits import BLPFit
from structural.markets.moments import Moments
from structural.markets.outcomes import Inverter, Outcomes
from structural.markets.terms import bind_formula, term_matrix
from structural.markets.uncertainty import lift
from structural.numerics.precision import in_float64
from structural.tables.expressions import columns_of
from structural.tables.formulas import Binder


def blp_instruments(data: MarketData, formula: str) -> pd.DataFrame:
    """Each term's sum over the firm's other items in the market, `own_sum[...]`, and its rivals', `rival_sum[...]`.

    The formula's intercept gives the numbers of such items. Without `firm=` every other item is a rival. Columns that
    are the same in every row are left out. Add the result with `data.with_instruments`.
    """
    names, values = _exogenous_terms(data, formula, absorbed=False)
    market, firm = (_totals(values, groups) for groups in (data.market_of_row, _firm_in_market(data)))
    return _frame(data, "sum", names, firm - values, market - firm)


def differentiation_instruments(data: MarketData, formula: str, kind: str = "local") -> pd.DataFrame:
    """How crowded each item's part of the market is, in each term (Gandhi and Houde 2019).

    `"local"` counts the other items within one standard deviation of the pairwise differences; `"quadratic"` sums the
    squared differences. Columns are `own_local[...]`, `rival_local[...]` and so on, as in `blp_instruments`.
    """
    require_one_of("kind", kind, ("local", "quadratic"))
    names, values = _exogenous_terms(data, formula, absorbed=True)
    values = values - _totals(values, data.market_of_row) / _totals(np.ones((len(values), 1)), data.market_of_row)

    def squared_differences(groups: np.ndarray) -> np.ndarray:
        return (
            _totals(values**2, groups)
            - 2 * values * _totals(values, groups)
            + np.bincount(groups)[groups, None] * values**2
        )

    groups = (data.market_of_row, _firm_in_market(data))
    market, firm = map(squared_differences, groups)
    if kind == "local":
        counts = np.bincount(data.market_of_row)
        reach = np.sqrt(market.sum(axis=0) / max(counts @ (counts - 1), 1))
        market, firm = (np.column_stack(list(_neighbours(values, reach, own))) for own in groups)
    return _frame(data, kind, names, firm, market - firm)


@in_float64
def optimal_instruments(fit: BLPFit) -> MarketData:
    """The fit's data with approximate optimal instruments in place of its own (Reynaert and Verboven 2014).

    Each is the slope of unobserved quality, or cost, in one parameter, where qualities are zero and endogenous columns
    take their first-stage predictions. Fit the model again to the result, with `start=fit.summary()["estimate"]`.
    """
    moments, layout = fit.moments(), fit.specification
    expected, demand = _expected_data(moments), moments.equations[0]
    point, terms = (
        lift(moments, fit.point),
        term_matrix(layout.linear, layout.encoding, expected.frame, expected.locate),
    )
    observed = term_matrix(layout.linear, layout.encoding, fit.data.frame, fit.data.locate)
    utility = (
        moments.invert(point[layout.searched]).rows[0, 0]
        - moments.errors(point)[0]
        + (terms - observed) @ point[demand.places]
    )

    markets = build_markets(fit.model, layout, expected)[0]
    rows = markets.rows.replace(features=markets.rows.features | {UTILITY: utility[None]})
    markets, back = dataclasses.replace(markets, rows=rows), np.argsort(expected.order)
    shares = markets.map(predicted_shares, ShareDemand(layout), point[None], markets.stack, progress=False)[0][0]
    expected = dataclasses.replace(expected, table=expected.table.assign(**{expected.share: shares[back]}))
    markets = build_markets(fit.model, layout, expected, estimating=True)[0]
    slopes = Inverter(Outcomes(layout, moments.outcomes.micro), markets)(point[layout.searched]).rows[1:]

    columns: list[dict[str, np.ndarray]] = [{}, {}]
    for index, (equation, prefix) in enumerate(zip(moments.equations, ("optimal", "optimal_cost"), strict=False)):
        own = terms if index == 0 else term_matrix(layout.costs or (), layout.encoding, expected.frame, expected.locate)
        candidates = dict(zip(layout.searched, slopes[:, index], strict=True))
        candidates |= dict(zip(equation.places[equation.endogenous], own.T[equation.endogenous], strict=True))
        basis = equation.basis[:, : (~equation.endogenous).sum()]
        for place, values in sorted(candidates.items()):
            rest = equation.absorb(values)
            rest = rest - basis @ (basis.T @ rest)
            if np.linalg.norm(rest) > 1e-5 * np.linalg.norm(values):
                basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
                columns[index][f"{prefix}[{layout.names[place]}]"] = values[back]
    table = fit.data.table.assign(**columns[0], **columns[1])
    return dataclasses.replace(fit.data, table=table, instruments=tuple(columns[0]), cost_instruments=tuple(columns[1]))


def _expected_data(moments: Moments) -> MarketData:
    """With each endogenous column at its regression on all the instruments, those of costs included."""
    data, absorb = moments.data, moments.equations[0].absorb
    instruments = absorb(np.hstack([equation.basis for equation in moments.equations]))
    predicted, back = {}, np.argsort(data.order)
    for name in filter(None, moments.endogenous):
        values = data.numbers(name)
        fitted = values - absorb(values) + instruments @ np.linalg.lstsq(instruments, absorb(values), rcond=1e-8)[0]
        # A prediction outside the observed range could be a negative price, whose log does not exist.
        predicted[name] = np.clip(fitted, values.min(), values.max())[back]
    return dataclasses.replace(data, table=data.table.assign(**predicted))


def _exogenous_terms(data: MarketData, formula: str, *, absorbed: bool) -> tuple[list[str], np.ndarray]:
    binder = Binder(data.frame, data.locate)
    terms = bind_formula(binder, formula, absorbed=absorbed)
    if not terms or any({data.price, data.share} & columns_of(term.expression) for term in terms):
        raise DataError(
            f"Instruments are built from exogenous features, and {formula!r} has none, or has the price or the share. "
            "In place of the price, use its prediction from cost shifters."
        )
    names = [term.name for term in terms]
    return names, term_matrix(terms, binder.encoding, data.frame, data.locate)


def _firm_in_market(data: MarketData) -> np.ndarray:
    if data.firm is None:
        return np.arange(len(data.frame))
    codes, firms = data.labels(data.firm)
    return np.unique(data.market_of_row * len(firms) + codes, return_inverse=True)[1]


def _totals(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(groups, column) for column in values.T])[groups]


def _neighbours(values: np.ndarray, reach: np.ndarray, groups: np.ndarray) -> Iterator[np.ndarray]:
    """By column, how many other rows of the group lie within `reach`. Complex numbers sort by group, then value."""
    for column, width in zip(values.T, reach, strict=True):
        keys = groups + 1j * column
        ordered = np.sort(keys)
        within = np.searchsorted(ordered, keys + 1j * width, "left") - np.searchsorted(
            ordered, keys - 1j * width, "right"
        )
        yield np.maximum(within - 1.0, 0.0)


def _frame(data: MarketData, kind: str, names: list[str], own: np.ndarray, rival: np.ndarray) -> pd.DataFrame:
    labels = np.array([f"{whose}_{kind}[{name}]" for whose in ("own", "rival") for name in names])
    values = np.hstack([own, rival])[np.argsort(data.order)]
    varies = np.ptp(values, axis=0) > 1e-10 * np.tile(np.abs(own + rival).max(axis=0), 2)
    return pd.DataFrame(values[:, varies], data.table.index, labels[varies])
