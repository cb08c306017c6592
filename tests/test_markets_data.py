"""Bad input is refused with its cause, before anything compiles."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import compilations, problems_allowed
from markets_fixtures import LOGIT, MIXED, logit_fit, logit_table, market_data

from structural import ConvergenceError, DataError, StructuralWarning, markets
from structural import counterfactual as cf
from structural.markets import BLP, MicroMoment
from structural.markets.agents import Agents
from structural.tables.formulas import Encoding

PEOPLE = pd.DataFrame({"market": np.arange(60).repeat(2), "weights": 0.5, "income": np.tile([1.0, 2.0], 60)})
INCOME = BLP("price", demographics={"price": ["income"]})


def changed(column, markets, value):
    return lambda table: table.assign(**{column: table[column].mask(table["market"].isin(markets), value)})


def to_one(table):
    return changed("share", [4, 9], table["share"] / table.groupby("market")["share"].transform("sum"))(table)


def same(table):
    return table


REFUSALS = [
    (changed("share", [3, 7], 0.0), {}, LOGIT, r"zero or negative in \d+ of \d+ rows \(market = 3, 7\)"),
    (to_one, {}, LOGIT, r"sums to one or more .* \(market = 4, 9\)"),
    (lambda t: t.assign(share=100 * t["share"]), {}, LOGIT, "write 5% as 0.05"),
    (changed("price", [5], np.nan), {}, LOGIT, r"'price' is missing .*market = 5"),
    (changed("size", [6], np.nan), {}, LOGIT, r"'size' is missing .*market = 6"),
    (changed("firm", [2], np.nan), {}, LOGIT, r"'firm' is missing .*market = 2"),
    (lambda t: pd.concat([t, t.tail(1)]), {}, LOGIT, r"may appear once .*market = 59"),
    (same, {"size": "wage"}, LOGIT, "one positive size for each market"),
    (same, {"instruments": ["wages"]}, LOGIT, "Did you mean 'wage'"),
    (same, {"instruments": []}, LOGIT, r"fewer moments \(3\) than parameters \(4\): 'price' need 1"),
    (same, {"instruments": ["wage"]}, MIXED, r"'price', 'sd\[quality\]' need 2 .* there are 1 \('wage'\)"),
    (
        lambda t: t.assign(z=2 * t["wage"] - t["size"]),
        {"instruments": ["wage", "freight", "z"]},
        LOGIT,
        "'size', 'wage', 'z' are collinear",
    ),
    (same, {"instruments": ["wage", "wage"]}, LOGIT, "lists 'wage' twice"),
    (
        same,
        {"instruments": ["wage", "nest"]},
        BLP("price", absorb="item"),
        "instruments 'nest' are collinear with the fixed",
    ),
    (same, {}, BLP("price + nest", absorb="item"), "terms 'nest' are collinear with the fixed effects of 'item'"),
    (same, {"firm": None}, BLP("price", costs="wage"), "who owns what"),
    (same, {}, BLP("price", costs="price"), "cannot hold 'price'"),
    (same, {"price": None}, LOGIT, "Name it with price="),
    (lambda t: t.assign(lp=np.log(t["price"])), {}, BLP("lp"), "'lp' was computed from the price"),
    (lambda t: t.assign(ps=t["price"] * t["size"]), {}, BLP("price + ps"), "'ps' was computed from the price"),
    (same, {}, BLP("price + log(share)"), "built from the shares"),
    (same, {}, BLP("price | size"), "has a bar"),
    (same, {}, BLP("price", nests="item"), "No market has two items in the nest"),
    (same, {}, INCOME, "Pass agents="),
    (same, {"agents": PEOPLE.query("market != 8")}, INCOME, r"no rows for 1 of 60 markets \(market = 8\)"),
    (same, {"agents": PEOPLE.assign(weights=1.0)}, INCOME, "do not sum to one"),
    (
        same,
        {"agents": PEOPLE.rename(columns={"market": "city"}).drop(columns="weights")},
        INCOME,
        "'city' seems to name",
    ),
    (same, {"agents": PEOPLE.assign(nodes1=0.0)}, MIXED, "lack 'nodes0'"),
    (same, {"agents": PEOPLE}, BLP("price", micro=[MicroMoment("income", 1, 9, among="size")]), "among= must be 1"),
    (same, {"cluster": "nest"}, LOGIT, "is singular.*steps=1"),
]


@pytest.mark.parametrize(("edit", "roles", "model", "message"), REFUSALS, ids=[case[3][:30] for case in REFUSALS])
def test_bad_input_is_refused_before_compiling(edit, roles, model, message):
    table = edit(logit_table())
    with compilations() as seen, pytest.raises(DataError, match=message):
        model.fit(market_data(table, **roles))
    assert not seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mle"}, "The choices are 'gmm', 'mcmc', 'svi'"),
        ({"steps": -1}, "steps= must be"),
        ({"start": {"prise": 1}}, "Did you mean 'price'"),
        ({"covariance": "hessian"}, "pass cluster="),
        ({"method": "svi", "priors": {"sd": dist.HalfNormal()}}, "has no prior here"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(DataError, match=message):
        LOGIT.fit(market_data(logit_table()), **options)


def test_questions_without_an_answer_are_refused():
    ownerless, fit = LOGIT.fit(market_data(logit_table(), firm=None)), logit_fit()
    for call, message in [
        (lambda: cf.evaluate(ownerless, cf.Merger(0, 1)), "who owns what.*firm= in MarketData"),
        (ownerless.costs, "who owns what"),
        (lambda: cf.evaluate(fit, cf.Merger(0, 7)), "firm 7"),
        (lambda: cf.evaluate(fit, at=99), "market 99"),
        (lambda: cf.evaluate(fit, outside_share=0.5), "already has an outside good"),
        (lambda: cf.optimal_prices(fit, [0], {0: 1.0}), "needs one market"),
        (lambda: fit.predict(logit_table().assign(item=lambda t: t["item"] + 1)), "unobserved quality is unknown"),
        (lambda: markets.blp_instruments(fit.data, "price"), "exogenous features"),
    ]:
        with pytest.raises(DataError, match=message):
            call()


def test_weak_and_invalid_instruments_are_pointed_out():
    table = logit_table().assign(noise=lambda t: np.random.default_rng(0).normal(size=len(t)))
    with pytest.warns(StructuralWarning) as caught:
        LOGIT.fit(market_data(table, instruments=["noise"]))
    assert "instruments are weak for 'price'" in str(caught[0].message)
    with pytest.warns(StructuralWarning, match="overidentification test rejects"):
        LOGIT.fit(market_data(table, instruments=["wage", "true_quality"]))


def test_a_nest_parameter_is_kept_in_its_range():
    table = logit_table()
    within = np.log(table["share"] / table.groupby(["market", "nest"])["share"].transform("sum"))
    data = market_data(table.assign(within=within), instruments=["wage", "freight", "within"])

    def fit(extra, **options):
        tilted = data.table.assign(size=table["size"] + extra * within)
        with problems_allowed():
            return BLP("1 + price + quality + size", nests="nest", **options).fit(
                market_data(tilted, instruments=data.instruments)
            )

    bounded, free = fit(1.0), fit(1.0, bounded=False)
    assert free.summary().loc["lambda", "estimate"] > 1.2
    assert bounded.summary().loc["lambda", ["estimate", "upper"]].tolist() == [1, 1]
    assert any("at its bound" in problem for problem in bounded.diagnostics().problems)
    with pytest.raises(ConvergenceError, match="needs it above 0"):
        fit(-4.0)


@pytest.mark.parametrize("rule", [None, markets.Quadrature(3), markets.QuasiRandom(40)])
def test_built_nodes_are_standard_normal_in_every_market(rule):
    agents = Agents.of(market_data(logit_table(), integration=rule), 3, (), Encoding())
    np.testing.assert_allclose(np.einsum("ti,kti->tk", agents.weights, agents.nodes), 0, atol=1e-12)
    second = np.einsum("ti,kti,lti->tkl", agents.weights, agents.nodes, agents.nodes)
    np.testing.assert_allclose(second, np.tile(np.eye(3), (60, 1, 1)), atol=1e-12)
