"""Write a small saved file of each kind, from simulated data: python tests/saved/specimens.py [FAMILY ...]

Each family has a folder, whose `answers.json` holds what its results said before they were saved. Later releases must
open these files and give the same answers. So once a format is released, add files and never write these again.
"""

import argparse
import dataclasses
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import structural
from structural import auctions, bandits, causal, choice, datasets, dynamic, forests, markets, policy, shopping
from structural import counterfactual as cf
from structural.choice.parts import Whole

FOLDER = Path(__file__).parent
FEW = {"chains": 1, "draws": 20}
COVARIATES = ["x0", "x1"]
ROLES = {"outcome": "y", "treatment": "w", "covariates": COVARIATES}
NEW = pd.DataFrame({"x0": [0.2, 0.7], "x1": [0.6, 0.3], "t": [2.0, 7.0], "s": [1, 5], "p": [16.0, 19.0]})


def level_model(data):
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal())), obs=data["y"])


def reward_model(context, arm, reward):
    numpyro.sample("reward", dist.Normal(numpyro.sample("slope", dist.Normal()) * arm), obs=reward)


def mean_moment(parameters, row):
    return (row["y"] - parameters["mean"],)


def choice_results():
    tastes = choice.MixedLogit("price + quality | 0", {"quality": "normal"}, priors={"price": dist.Normal(-1.0, 2.0)})
    table = datasets.simulate_choices(tastes, {"price": -2.0, "quality": 0.5, "sd[quality]": 0.8}, users=40, cases=4)
    table["cost"] = table["price"] + np.random.default_rng(1).random(len(table))
    data = choice.ChoiceData.from_long(table, case="case", item="item", chosen="chosen", user="user", price="price")
    logit = choice.Logit("price + quality", instruments=["cost"]).fit(data, "mle", **FEW)
    nested = choice.NestedLogit("price + quality | 0", {"x": ["a", "b"], "y": ["c", "d"]}, shared=True)
    pricing = {"supply": cf.Bertrand({item: item for item in "abcd"}), "outside_share": 0.5, "draws": 10}
    return {
        "logit": logit,
        "logit_of_parts": dataclasses.replace(logit, whole=Whole(parts=2, cases=320, users=80)),
        "nested_logit": nested.fit(data, "mle", **FEW),
        "mixed_logit": tastes.fit(data, "mcmc", warmup=50, **FEW),
        "elasticities": logit.elasticities(draws=10),
        "predictive_check": logit.posterior_predictive(20),
        "merger": cf.evaluate(logit, cf.Merger("a", "b"), **pricing),
        "screens": cf.merger_screens(logit, cf.Merger("a", "b"), **pricing),
        "optimal_prices": cf.optimal_prices(logit, ["a"], {"a": 1.0}, outside_share=0.5, draws=10),
        "own_model": structural.fit(level_model, {"y": np.linspace(0, 1, 20)}, "mle", **FEW),
    }


def markets_results():
    table = datasets.simulate_markets(markets=20, items=4, firms=2, missing=0.0)
    roles = {name: name for name in ("market", "item", "share", "price", "firm")}
    data = markets.MarketData(table, **roles, instruments=["wage", "freight"], integration=markets.Quadrature(5))
    data = data.with_instruments(markets.differentiation_instruments(data, "quality", "quadratic"))
    agents = pd.DataFrame({"income": [0.0, 1.0, 2.0]})
    surveyed = markets.MarketData(table, **roles, instruments=["wage", "freight"], agents=agents)
    sampled = dataclasses.replace(data, integration=markets.QuasiRandom(8))
    model = markets.BLP("1 + price + quality + size", {"quality": "normal"})
    micro = [markets.MicroMoment("income", 1.05, observations=200)]
    return {
        "blp": model.fit(data, starts=1, **FEW),
        "quasi_random": model.fit(sampled, starts=1, **FEW),
        "micro_moments": markets.BLP("1 + price + quality", demographics={"1": ["income"]}, micro=micro).fit(
            surveyed, starts=1, **FEW
        ),
    }


def dynamic_results():
    model, truth = dynamic.BusEngine(12, 0.9, scale=0.1), {"replacement_cost": 3.0, "maintenance": 1.5}
    solution = dynamic.BusEngine(12, 0.9, scale=0.1, increments=[0.4, 0.6]).solve(truth)
    data = dynamic.DecisionData(solution.simulate(10, 20), unit="unit", period="period", state="state", action="action")
    fit = model.fit(data, "mle", **FEW)
    subsidy = cf.evaluate(fit, cf.ParameterChange(by={"replacement_cost": -1}), draws=10, periods=5)
    return {"bus_engine": fit, "solution": solution, "subsidy": subsidy}


def auctions_results():
    bids = auctions.BidData(datasets.simulate_bids(60), auction="auction", bid="bid")
    sealed = auctions.FirstPrice().fit(bids, "gpv", chains=1, draws=8)
    log = auctions.SearchLog(datasets.simulate_search(3, 400, effects=(1.0, 0.5)))
    return {
        "first_price": sealed,
        "reserve_curve": sealed.reserve_curve(reserves=[0.2, 0.4, 0.6], draws=8),
        "position_auction": auctions.PositionAuction().fit(log, "svi", simulations=64, **FEW),
    }


def causal_results():
    table = datasets.simulate_effects(design="instrument", rows=300, covariates=5)
    table = table.assign(test=np.arange(300) % 60, second=table["x2"] + table["y"] / 10)
    effect = causal.aipw(table, **ROLES, learner="linear")
    sales = datasets.simulate_airline(400)
    demand = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}
    return {
        "aipw": effect,
        "sensitivity": effect.sensitivity(outcome_share=0.03, treatment_share=0.03),
        "iv": causal.iv(table, "y ~ x0 + [w ~ z]"),
        "iv_of_two": causal.iv(table, "y ~ [w + second ~ z + x2]"),
        "iv_of_many": causal.iv(table, "y ~ [w ~ z + C(test)]"),
        "sieve_iv": causal.SieveIV(degree=1).fit(sales, **demand),
        "deep_iv": causal.DeepIV(hidden=(4,), networks=3, components=2, max_steps=300).fit(sales, **demand),
    }


def designs_results():
    panel = {"outcome": "y", "unit": "unit", "period": "period"}
    rollout = causal.did(datasets.simulate_rollout({0: 15, 3: 10}, 4), **panel, first_treated="first_treated")
    regions = datasets.simulate_factor_panel(8, 10, start=8)
    return {
        "discontinuity": causal.rd(datasets.simulate_cutoff(300), outcome="y", running="x"),
        "did": rollout,
        "event_study": rollout.event_study(),
        "synthetic_control": causal.synthetic_control(regions, **panel, treated=1, start=8),
        "graph": causal.discover(datasets.simulate_graph(4, 100)),
    }


def forests_results():
    table = datasets.simulate_effects(design="instrument", rows=200, covariates=5)
    roles, small = {"outcome": "y", "covariates": COVARIATES}, {"trees": 20, "min_leaf": 5}
    fit = forests.CausalForest(**small).fit(table, **ROLES)
    moments = forests.MomentForest(**small, moment=mean_moment, parameters=["mean"])
    return {
        "causal_forest": fit,
        "regression_forest": forests.RegressionForest(**small).fit(table, **roles),
        "probability_forest": forests.ProbabilityForest(**small).fit(table, outcome="w", covariates=COVARIATES),
        "quantile_forest": forests.QuantileForest(**small, quantiles=[0.5]).fit(table, **roles),
        "instrumental_forest": forests.InstrumentalForest(**small).fit(table, **ROLES, instrument="z"),
        "moment_forest": moments.fit(table, columns=["y"], covariates=COVARIATES),
        "average_effects": fit.average_effect(by=table["x0"] > table["x0"].median()),
        "projection": fit.best_linear_projection(["x0"]),
        "calibration": fit.calibration(),
        "rank_effect": fit.rank_effect(table["x0"]),
        "policy_tree": policy.PolicyTree(1).fit(table[COVARIATES], pd.DataFrame({"none": 0, "ad": table["x0"] - 0.5})),
        "learned_policy": policy.from_forest(fit, depth=1),
    }


def bandits_results():
    world, rng = bandits.LinearEnvironment(2, 2), np.random.default_rng(0)
    agents = {"linear": bandits.LinTS(2, 2, floor=0.2), "upper_bound": bandits.LinUCB(2, 2, balanced=True)}
    regret = bandits.simulate(agents["linear"], world, steps=120, runs=2, keep_logs=True)
    agents |= {"logistic": bandits.LogisticTS(2, 2), "bernoulli": bandits.BernoulliTS(2)}
    agents |= {"gaussian": bandits.GaussianTS(2), "model_agent": bandits.ModelTS(2, model=reward_model)}
    for agent in agents.values():
        for _ in range(30):
            agent.update(agent.choose(rng.normal(size=2) if agent.features else None), rng.integers(2))
    log, roles = regret.log(), {"outcome": "reward", "treatment": "arm", "covariates": COVARIATES}
    values = policy.arm_values(log)
    return agents | {
        "regret": regret,
        "arm_values": values,
        "contrast": values.contrast({1: 1, 0: -1}),
        "adaptive_effect": causal.aipw(log, **roles),
        "learned_from_log": policy.learn(log, **roles, depth=1),
    }


def shopping_results():
    train, test = datasets.simulate_shopping(30, 2, 3, 10, trips=14.0, purchase_rate=0.5).split(0.3)
    poisson = shopping.PoissonFactorization(2)
    model = shopping.NestedFactorization(2, 1, category_factors=1, controls=["mailer"], affinity=poisson)
    fit = model.fit(train, **FEW)
    return {
        "factorization": fit,
        "poisson": poisson.fit(train, **FEW),
        "audit": train.audit(),
        "validation": cf.validate(fit, test),
        "coupons": cf.target_coupons(fit, item=0, fraction_off=0.3, fraction_targeted=0.3, cost=0.5, draws=10),
        "comparison": shopping.compare(train, test, {"habits": shopping.PastShares()}),
    }


def baskets_results():
    baskets, town = datasets.simulate_baskets(25, 14, 8, trips=8.0), datasets.simulate_places(30, 8, visits=8.0)
    return {
        "shopper": shopping.Shopper(2, 1).fit(baskets, **FEW),
        "places": shopping.TravelTimeFactorization(2, 1, features=["rating"]).fit(town, **FEW),
    }


def change(*scenarios):
    return lambda fit: cf.evaluate(fit, *scenarios, draws=0).summary()["change"]


def chances(agent):
    return agent.probabilities(NEW[COVARIATES] if agent.features else 1)


FAMILIES = {name.removesuffix("_results"): own for name, own in globals().items() if name.endswith("_results")}
FUNCTIONS = {"own_model": level_model, "model_agent": reward_model, "moment_forest": mean_moment}
# What a result must still work out, beyond its summary.
QUESTIONS = {
    **dict.fromkeys(["logit", "nested_logit", "mixed_logit"], change(cf.PriceChange(relative={"a": 0.1}))),
    **dict.fromkeys(["blp", "factorization"], change(cf.PriceChange(relative={0: 0.1}))),
    **dict.fromkeys(["linear", "upper_bound", "logistic", "bernoulli", "gaussian"], chances),
    **dict.fromkeys(["policy_tree", "learned_policy", "learned_from_log"], lambda tree: tree.assign(NEW).astype(str)),
    **dict.fromkeys(["causal_forest", "regression_forest", "sieve_iv", "deep_iv"], lambda fit: fit.predict(NEW)),
    **dict.fromkeys(["iv", "iv_of_two", "iv_of_many"], lambda fit: fit.summary(0.8)),
    "bus_engine": change(cf.ParameterChange(by={"replacement_cost": -1})),
    "first_price": change(cf.Reserve(0.4)),
    "position_auction": lambda fit: fit.valuations(),
    "shopper": lambda fit: fit.complementarity(["pasta", "sauce"]),
    "places": change(cf.Remove("place 1")),
    "did": lambda fit: fit.by_cohort().summary(),
    "graph": lambda graph: graph.independence("v0", "v3", ["v1"]),
    "aipw": lambda effect: effect.sensitivity(outcome_share=0.1, treatment_share=0.1).summary(),
}


def answers(name, result):
    """As JSON holds them: each table's cells, by its columns' names."""
    found = {"summary": result.summary()} | ({"question": QUESTIONS[name](result)} if name in QUESTIONS else {})
    tables = {key: pd.DataFrame([own] if np.isscalar(own) else own) for key, own in found.items()}
    return {
        f"{key}: {column}": json.loads(cells.head(6).to_json(orient="values"))
        for key, table in tables.items()
        for column, cells in table.items()
    }


def opened(path):
    return structural.load(path, model=FUNCTIONS.get(path.stem))


def write(family):
    results, folder = FAMILIES[family](), FOLDER / family
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    expected = {name: answers(name, result) for name, result in results.items()}
    for name, result in results.items():
        structural.save(result, folder / f"{name}.structural")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(own)}" for name, own in expected.items())
    (folder / "answers.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", structural.StructuralWarning)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    for family in parser.parse_args().families:
        write(family)
