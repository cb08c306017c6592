"""From a model as it was written and some data to a `Specification`, and to the `Markets` that its demand reads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.demand.market import WAS, Market
from structural.demand.markets import Markets
from structural.errors import DataError, listing, show
from structural.markets import demand, micro
from structural.markets.agents import Agents
from structural.markets.data import MarketData, as_list
from structural.markets.micro import MicroMoment
from structural.markets.specification import Specification
from structural.markets.terms import bind_formula, bind_term, term_matrix, used_features
from structural.tables.expressions import columns_of
from structural.tables.formulas import Binder, Term
from structural.tables.frames import match, position, spelling
from structural.tables.values import row_locator

if TYPE_CHECKING:
    from structural.markets.models import BLP

SIGNS = {"normal": 0, "lognormal": 1, "-lognormal": -1}


def specify(model: "BLP", data: MarketData) -> Specification:
    binder = Binder(data.frame, data.locate)
    linear = bind_formula(binder, model.formula, absorbed=bool(model.absorb))

    def terms_named(text: Any) -> tuple[Term, ...]:
        found = match(str(text), [term.name for term in linear])
        return bind_term(binder, text) if found is None else (linear[found],)

    signs = {term: SIGNS[kind] for text, kind in (model.random or {}).items() for term in terms_named(text)}
    tastes, demographics, shifts = list(signs), [], []  # type: ignore[var-annotated]
    agents = _agent_binder(data, bool(model.demographics))
    for text, columns in (model.demographics or {}).items():
        for taste in terms_named(text):
            for term in (term for column in as_list(columns) for term in bind_term(agents, column)):
                shifts.append((_place(tastes, taste), _place(demographics, term)))
    costs = None if model.costs is None else bind_formula(binder, model.costs, absorbed=bool(model.absorb_costs))
    logged = {term.expression for term, sign in signs.items() if sign}
    specification = Specification(
        data.price,
        binder.encoding,
        tuple(term for term in linear if term.expression not in logged),
        tuple(tastes),
        tuple(signs.values()),
        model.correlated,
        agents.encoding,
        tuple(demographics),
        tuple(shifts),
        () if model.nests is None else tuple(data.labels(model.nests, "nests=")[1].tolist()),
        model.shared,
        model.bounded,
        costs,
        model.log_costs,
    )
    _check(specification, data)
    return specification


def build_markets(
    model: "BLP", specification: Specification, data: MarketData, *, estimating: bool = False
) -> tuple[Markets, Agents]:
    """For `estimating`, the markets carry the micro moments' arrays, and only the features that cannot be avoided."""
    moments = tuple(model.micro) if estimating else ()
    binder = _agent_binder(data, bool(moments or specification.demographics), specification)
    surveyed = [_one_term(binder, moment.demographic) for moment in moments]
    agents = Agents.of(data, len(specification.signs), [*specification.demographics, *surveyed], binder.encoding)
    names = [f"{demand.NODE}{index}" for index in range(len(agents.nodes))]
    names += [f"{demand.DEMOGRAPHIC}{index}" for index in range(len(specification.demographics))]
    names += [f"{micro.OF}{index}" for index in range(len(moments))]

    terms = [
        *specification.tastes,
        *(specification.price_terms if estimating else (*specification.linear, *(specification.costs or ()))),
    ]
    columns = used_features(terms, specification.encoding, data.frame, data.locate)
    features = {WAS + name: values for name, values in columns.items()}
    features |= {name: values for name, values in columns.items() if name != specification.price}
    features |= _share_features(model, specification, data, agents) | _micro_features(moments, data)

    firms = None
    if data.firm is not None:
        features[demand.FIRM], labels = data.labels(data.firm)
        firms = np.array(labels.tolist(), object)[features[demand.FIRM]]
    prices = np.zeros(len(data.frame)) if data.price is None else data.numbers(data.price)
    rows = Market(range(prices.size), prices, features=features).replace(
        items=tuple(data.items[data.item_of_row].tolist())
    )
    consumers = dict(zip(names, [*agents.nodes, *agents.values], strict=True))
    return Markets(
        data.markets, tuple(data.items.tolist()), rows, data.market_of_row, agents.weights, consumers, data.sizes, firms
    ), agents


def _share_features(
    model: "BLP", specification: Specification, data: MarketData, agents: Agents
) -> dict[str, np.ndarray]:
    shares, market, nest = data.shares, data.market_of_row, np.zeros(len(data.frame), int)
    if model.nests is not None:
        codes, labels = data.labels(model.nests, "nests=")
        nest = np.array([position(label, specification.nests, "nest", "The data") for label in labels])[codes]
    outside = agents.weights.sum(axis=1) - np.bincount(market, shares)
    nest_totals = pd.Series(shares).groupby([market, nest]).transform("sum").to_numpy()
    return {
        demand.SHARE: shares,
        demand.LOG_ODDS: np.log(shares / outside[market]),
        demand.LOG_WITHIN: np.log(shares / nest_totals),
        demand.NEST: nest,
    }


def _micro_features(moments: Sequence[MicroMoment], data: MarketData) -> dict[str, np.ndarray]:
    features: dict[str, np.ndarray] = {}
    binder = Binder(data.frame, data.locate)
    for index, moment in enumerate(moments):
        terms = [_one_term(binder, text) for text in (moment.among, moment.times)]
        among, times = term_matrix(terms, binder.encoding, data.frame, data.locate).T
        if moment.markets is not None:
            surveyed = [position(label, data.markets, "market", "A MicroMoment") for label in as_list(moment.markets)]
            among = among * np.isin(data.market_of_row, surveyed)
        if not np.isin(among, (0, 1)).all() or not among.any():
            raise DataError(
                f"A MicroMoment's among= must be 1 for some items of its markets and 0 for the others, but "
                f"{show(moment.among)} is not. Write a comparison, such as 'I(sugar > 10)'."
            )
        features |= {f"{micro.AMONG}{index}": among, f"{micro.TIMES}{index}": times}
    return features


def micro_columns(moments: Sequence[MicroMoment], data: MarketData) -> tuple[str, ...]:
    binder = Binder(data.frame, data.locate)
    for moment in moments:
        _one_term(binder, moment.among), _one_term(binder, moment.times)
    return binder.encoding.columns


def _agent_binder(data: MarketData, needed: bool, fitted: Specification | None = None) -> Binder:
    if data.agents is None and needed:
        raise DataError("Demographics and micro moments need consumers. Pass agents= to MarketData, a row for each.")
    frame = pd.DataFrame() if data.agents is None else data.agents
    known = (
        ()
        if fitted is None
        else (dict.fromkeys(fitted.agent_encoding.numeric), dict(fitted.agent_encoding.categorical))
    )
    return Binder(frame, row_locator(frame.index), *known)


def _one_term(binder: Binder, text: str) -> Term:
    terms = bind_term(binder, text)
    if len(terms) != 1:
        raise DataError(
            f"A MicroMoment needs one number from {text!r}. For a category, write \"I(column == 'value')\"."
        )
    return terms[0]


def _place(terms: list[Term], term: Term) -> int:
    if term not in terms:
        terms.append(term)
    return terms.index(term)


def _check(specification: Specification, data: MarketData) -> None:
    terms = (*specification.linear, *specification.tastes, *(specification.costs or ()))
    if not specification.size:
        raise DataError("The model has no parameters. Add terms to the formula.")
    if outcome := [term.name for term in terms if data.share in columns_of(term.expression)]:
        raise DataError(
            f"{listing(outcome)} is built from the shares, which the model explains. For nests, use nests=."
        )
    if data.price is None and (
        unnamed := [c for c in specification.encoding.numeric if spelling(c) in ("price", "prices")]
    ):
        raise DataError(
            f"The formula uses {unnamed[0]!r}, which would be taken for an exogenous feature. Name it with price= in "
            "MarketData."
        )
    if data.price is not None:
        _refuse_hidden_prices(specification, data, data.price)
    if specification.costs is None:
        return
    if data.firm is None or not specification.price_terms:
        raise DataError(
            "costs= recovers marginal costs from who owns what and how demand responds to price. Name the owners' "
            "column with firm= and the price with price= in MarketData, and use the price in the formula."
        )
    if priced := [term.name for term in specification.costs if specification.involves_price(term)]:
        raise DataError(f"costs= explains marginal cost, so it cannot hold {listing(priced)}. Use cost shifters.")


def _refuse_hidden_prices(specification: Specification, data: MarketData, price: str) -> None:
    """A column computed from the price would be taken as exogenous, and would stay put when the price moves."""
    numeric = data.frame.select_dtypes("number").iloc[:: max(1, len(data.frame) // 500)].astype(float)
    if price not in numeric or numeric[price].nunique() < 20:
        return
    used = {column for term in (*specification.linear, *specification.tastes) for column in columns_of(term.expression)}
    for name in sorted(used & {*numeric} - {price}):
        values, others = numeric[name], numeric.drop(columns=[name, price]).to_numpy()
        if values.nunique() < 20:
            continue
        with np.errstate(all="ignore"):
            ratio = (values / numeric[price]).to_numpy()[:, None]
            product = any(np.isclose(ratio, part, rtol=1e-5, atol=0).all(axis=0).any() for part in (others, 1 / others))
        if product or abs(values.rank().corr(numeric[price].rank())) > 0.99999:
            raise DataError(
                f"Column {name!r} was computed from the price, {price!r}, so it is not exogenous and must move with "
                f"it. Write it in the formula instead, as in log({price}), I({price} / 100) or {price}:size."
            )
