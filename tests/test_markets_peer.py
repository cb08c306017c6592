"""Against pyblp: its stored answers on the cereal and automobile data, and live runs on small simulated markets."""

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed, reference, shared_file

from structural import ConvergenceError, StructuralWarning, datasets, markets
from structural import counterfactual as cf

ROLES = {"market": "market_ids", "share": "shares", "price": "prices", "firm": "firm_ids"}
NEVO = markets.BLP(
    "prices",
    absorb="product_ids",
    random=dict.fromkeys(["1", "prices", "sugar", "mushy"], "normal"),
    demographics={
        "1": ["income", "age"],
        "prices": ["income", "income_squared", "child"],
        "sugar": ["income", "age"],
        "mushy": ["income", "age"],
    },
)


def rows(values, suffix=""):
    """A reference case's parameters under the names of our summary."""
    found = dict(values["beta" + suffix])
    found |= {f"sd[{name}]": value for name, value in values.get("sigma" + suffix, {}).items()}
    return pd.Series(found | {name.replace(" x ", ":"): value for name, value in values.get("pi" + suffix, {}).items()})


def assert_matches(fit, values):
    summary, errors = fit.summary(), rows(values, "_se")
    assert fit.objective == pytest.approx(values["objective"], abs=1e-5)
    assert ((summary["estimate"] - rows(values)).abs() / errors).max(skipna=False) < 1e-3
    np.testing.assert_allclose(summary["std_error"][errors.index], errors, rtol=1e-3)
    assert fit.own_elasticities()["own_elasticity"].mean() == pytest.approx(values["mean_own_elasticity"], rel=1e-4)


@pytest.fixture(scope="module")
def cereal():
    table = datasets.load("cereal")
    instruments, agents = list(table.filter(like="demand_instruments")), datasets.load("cereal_agents")
    return markets.MarketData(table, item="product_ids", instruments=instruments, agents=agents, **ROLES)


@pytest.fixture(scope="module")
def nevo(cereal):
    return NEVO.fit(cereal, steps=1, start=rows(reference("nevo_rc_at_start")["values"]))


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("kind", ["logit", "nested"])
def test_closed_forms_match(cereal, kind, steps):
    values, model = reference(f"nevo_{kind}_{steps}s")["values"], markets.BLP("prices", absorb="product_ids")
    if kind == "nested":
        count = cereal.table.groupby(["market_ids", "mushy"])["shares"].transform("size")
        model, cereal = markets.BLP("0 + prices", nests="mushy"), cereal.with_instruments(count.to_frame("count"))
    with pytest.warns(StructuralWarning, match="overidentification test rejects"):
        fit = model.fit(cereal, steps=steps)
    expected = [[values["beta"]["prices"], values["beta_se"]["prices"]]]
    expected += [[1 - values["rho"], values["rho_se"]]] if kind == "nested" else []
    np.testing.assert_allclose(fit.summary()[["estimate", "std_error"]], expected, rtol=1e-6)
    assert fit.objective == pytest.approx(values["objective"], rel=1e-6)
    assert np.diag(fit.elasticities()).mean() == pytest.approx(values["mean_own_elasticity"], rel=1e-6)


def test_the_objective_at_nevos_start_matches(cereal):
    values = reference("nevo_rc_at_start")["values"]
    with problems_allowed():
        fit = NEVO.fit(cereal, steps=0, start=rows(values))
    assert fit.objective == pytest.approx(values["objective"], rel=1e-7)
    np.testing.assert_allclose(fit.summary()["estimate"][rows(values).index], rows(values), rtol=1e-7)


def test_nevos_estimates_and_each_rows_figures_match(nevo):
    values, outputs = reference("nevo_rc")["values"], pd.read_csv(shared_file("data/nevo_pyblp_outputs.csv"))
    assert_matches(nevo, values)
    with pytest.warns(StructuralWarning, match="negative or above the price in 4 of 2,256 rows"):
        np.testing.assert_allclose(nevo.costs()["cost"], outputs["cost"], atol=1e-6)
    np.testing.assert_allclose(nevo.residuals()[["mean_utility", "quality"]], outputs[["delta", "xi"]], atol=1e-4)
    assert nevo.diversion_ratios()["outside"].mean() == pytest.approx(values["mean_diversion_to_outside"], rel=1e-5)
    np.testing.assert_allclose(
        nevo.parameter_draws(4000).std(axis=0, ddof=1)[0], values["beta_se"]["prices"], rtol=1e-3
    )


def test_every_post_merger_price_matches(cereal):
    values, outputs = reference("nevo_merger")["values"], pd.read_csv(shared_file("data/nevo_pyblp_outputs.csv"))
    with problems_allowed():
        fit = NEVO.fit(cereal, steps=0, start=rows(reference("nevo_rc")["values"]))
        outcome = cf.evaluate(fit, cf.Merger(1, 2), draws=0)
    posterior, summary = outcome.idata.posterior, outcome.summary()
    for name in ("price", "share"):
        found = posterior[name].sel(world="counterfactual").squeeze().to_series()
        found = found.loc[list(zip(outputs["market_ids"], outputs["product_ids"], strict=True))]
        np.testing.assert_allclose(found, outputs[f"post_{name}"], atol=1e-8)
    ours = [*outcome.hhi()[["baseline", "change"]], *summary.loc[("consumer_surplus", "all"), ["baseline", "change"]]]
    theirs = [values[name]["mean"] for name in ("hhi_pre", "hhi_change", "cs_pre", "cs_change")]
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert 94 * summary.loc["profit", "change"].sum() == pytest.approx(values["profit_change_total"], rel=1e-6)


def test_nevos_unsolved_draws_are_counted_and_left_out(nevo, cereal):
    with pytest.warns(StructuralWarning) as caught:
        outcome = cf.evaluate(nevo, cf.Merger(1, 2), draws=30)
    solved, agents = outcome.converged.to_numpy(), cereal.agents
    draws = pd.DataFrame(nevo.parameter_draws(30), columns=nevo.specification.names)
    shifts = draws[["sd[prices]", "prices:income", "prices:income_squared", "prices:child"]].to_numpy()
    slopes = (
        draws[["prices"]].to_numpy() + shifts @ agents[["nodes1", "income", "income_squared", "child"]].to_numpy().T
    )
    wrong_sign = pd.DataFrame(slopes.T >= 0).groupby(agents["market_ids"]).any().to_numpy().T
    assert wrong_sign.any()
    assert not (solved & wrong_sign).any()
    assert f"{(~solved).any(axis=1).sum()} of 30 draws" in str(caught[0].message)
    assert f"in {wrong_sign.sum()}, over 1% of consumers like higher prices" in str(caught[0].message)
    assert np.array_equal(np.isnan(outcome.idata.posterior["price"].to_numpy()[0]).all(axis=(2, 3)), ~solved)


def test_the_ragged_automobile_markets_match_and_are_not_priced():
    table = datasets.load("automobiles")
    instruments = ["hpwt", *table.filter(like="demand_instruments")]
    data = markets.MarketData(
        table, item="car_ids", instruments=instruments, integration=markets.Quadrature(7), **ROLES
    )
    model = markets.BLP("1 + prices + hpwt + air + mpd + space", {"prices": "normal", "hpwt": "normal"})
    with problems_allowed():
        fit = model.fit(data, steps=1, start={"sd[prices]": 0.1, "sd[hpwt]": 1.0})
    assert_matches(fit, reference("blp_autos_rc")["values"])
    with pytest.raises(ConvergenceError, match="second-order conditions"):
        cf.evaluate(fit, cf.Merger(18, 19), draws=0)


@pytest.fixture(scope="module")
def pyblp():
    module = pytest.importorskip("pyblp")
    module.options.verbose = False
    return module


def peer_table(table, **instruments):
    renamed = {"market": "market_ids", "firm": "firm_ids", "share": "shares", "price": "prices", "item": "product_ids"}
    columns = {
        f"{side}_instruments{i}": table[name] for side, names in instruments.items() for i, name in enumerate(names)
    }
    return table.rename(columns=renamed).assign(clustering_ids=table["market"], **columns)


def test_built_instruments_match(pyblp):
    table = datasets.load("automobiles")
    data, formulation = markets.MarketData(table, **ROLES), pyblp.Formulation("0 + hpwt + air")
    expected = pyblp.build_blp_instruments(pyblp.Formulation("1 + hpwt + air"), table)
    np.testing.assert_allclose(markets.blp_instruments(data, "hpwt + air"), expected, atol=1e-10)
    for kind in ("local", "quadratic"):
        expected = pyblp.build_differentiation_instruments(formulation, table, version=kind)
        np.testing.assert_allclose(markets.differentiation_instruments(data, "hpwt + air", kind), expected, atol=1e-9)


def test_nests_lognormal_tastes_costs_and_micro_moments_match_at_once(pyblp):
    rng, count = np.random.default_rng(0), 40
    agents = pd.DataFrame(rng.standard_normal((count * 12, 3)), columns=["nodes0", "nodes1", "income"])
    agents = agents.assign(market=np.arange(count).repeat(12), weights=1 / 12)
    options = {"correlated": True, "demographics": {"quality": ["income"]}, "nests": "nest", "shared": False}
    options |= {"random": {"price": "-lognormal", "quality": "normal"}, "costs": "1 + wage", "log_costs": True}
    truth = {"1": 1, "quality": 0.5, "log_mean[price]": 0.5, "log_sd[price]": 0.2, "sd[quality]": 0.6}
    truth |= {"corr[price, quality]": 0.3, "quality:income": 0.5, "lambda[0]": 0.6, "lambda[1]": 0.8}
    truth |= {"cost[1]": 0.1, "cost[wage]": 0.6}
    table = datasets.simulate_markets(
        markets.BLP("1 + quality", **options), truth, markets=count, noise=0.1, agents=agents
    )
    table = table.assign(
        square=table["quality"] ** 2, crowd=table.groupby(["market", "nest"])["item"].transform("size")
    )
    table = table.assign(
        high=table["crowd"] * table["nest"], curve=table["wage"] ** 2, both=table["wage"] * table["quality"]
    )
    instruments = ["wage", "square", "crowd", "high", "nest", "curve", "both"]
    roles = {name: name for name in ("market", "item", "share", "price", "firm")}
    data = markets.MarketData(
        table, **roles, instruments=instruments, cost_instruments=["quality", "crowd"], agents=agents, cluster="market"
    )
    micro = [
        markets.MicroMoment("income", 0.12, 400),
        markets.MicroMoment("income", 0.2, 400, times="quality"),
    ]
    with problems_allowed():
        fit = markets.BLP("1 + quality", micro=micro, **options).fit(data, steps=12, start=truth, small_sample=False)
    estimate, errors = fit.summary()["estimate"], fit.summary()["std_error"]

    formulas = [
        pyblp.Formulation(text) for text in ("1 + quality", "0 + I(-prices) + quality", "1 + wage", "0 + one + income")
    ]
    products = peer_table(table, demand=instruments, supply=["quality", "crowd"]).assign(nesting_ids=table["nest"])
    people = agents.rename(columns={"market": "market_ids"}).assign(one=1.0)
    problem = pyblp.Problem(formulas[:3], products, formulas[3], people, rc_types=["log", "linear"], costs_type="log")
    survey = pyblp.MicroDataset("survey", 400, lambda t, p, a: np.ones((a.size, p.size)))
    values = (
        lambda t, p, a: a.demographics[:, [1]] + 0 * p.X2[:, 1],
        lambda t, p, a: a.demographics[:, [1]] * p.X2[:, 1],
    )
    moments = [
        pyblp.MicroMoment(f"moment {i}", ours.value, pyblp.MicroPart(f"part {i}", survey, values[i]))
        for i, ours in enumerate(micro)
    ]
    at = {
        "sigma": fit.specification.cholesky(fit.point),
        "pi": np.diag(estimate[["log_mean[price]", "quality:income"]]),
        "rho": 1 - estimate[["lambda[0]", "lambda[1]"]].to_numpy(),
        "micro_moments": moments,
        "check_optimality": "gradient",
        "optimization": pyblp.Optimization("return"),
    }
    peer = problem.solve(**at, method="1s", se_type="clustered", W_type="clustered")
    for _ in range(6):
        peer = problem.solve(
            **at, method="1s", W=peer.updated_W, delta=peer.delta, se_type="clustered", W_type="clustered"
        )

    assert fit.objective == pytest.approx(peer.objective.item(), rel=1e-3)
    assert np.abs(peer.gradient.ravel() * np.sqrt(np.diag(peer.parameter_covariances) / problem.N)[:7]).max() < 0.02
    linear = ["1", "quality", "cost[1]", "cost[wage]"]
    np.testing.assert_allclose(estimate[linear], np.append(peer.beta, peer.gamma), atol=1e-4)
    ours = errors[[*linear, "log_sd[price]", "log_mean[price]", "quality:income", "lambda[0]", "lambda[1]"]]
    theirs = np.concatenate(
        [peer.beta_se.ravel(), peer.gamma_se.ravel(), peer.sigma_se[0, :1], np.diag(peer.pi_se), peer.rho_se.ravel()]
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)

    with problems_allowed():
        merged = cf.evaluate(fit, cf.Merger(0, 1), draws=0).idata.posterior.sel(world="counterfactual", chain=0, draw=0)
        through = cf.pass_through(fit, at=3, draws=0).summary()["estimate"].unstack()
    prices = peer.compute_prices(firm_ids=table["firm"].replace(1, 0).to_numpy(), costs=peer.compute_costs())
    np.testing.assert_allclose(merged["price"].to_series().dropna(), prices.ravel(), rtol=1e-8)
    np.testing.assert_allclose(merged["consumer_surplus"], peer.compute_consumer_surpluses(prices).ravel(), rtol=1e-7)
    np.testing.assert_allclose(through, peer.compute_passthrough(market_id=3), atol=1e-7)
