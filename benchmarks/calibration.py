"""Simulation-based calibration (Talts et al. 2018): python benchmarks/calibration.py [FAMILY ...] [--datasets N]

Parameters are drawn from their prior, data from the model, and the posterior from the data. If the posterior is right,
the share of its draws below the truth is uniform over the data sets. The data are small, so that the prior and the
likelihood both count, and of one shape, so that each family compiles once.
"""

import argparse
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import integrate, special, stats

from structural import ConvergenceError, DataError, StructuralWarning, auctions, bandits, choice, datasets, dynamic
from structural import markets as shares

SAMPLER = {"chains": 1, "warmup": 150, "draws": 300, "progress": False}
Generator = np.random.Generator


def drawn(prior: dist.Distribution, rng: Generator, size: int | None = None) -> Any:
    """By NumPy, so that the truth owes nothing to the code under test."""
    if isinstance(prior, dist.Beta):
        return rng.beta(prior.concentration1, prior.concentration0)
    noise = prior.scale * rng.standard_normal(size)
    if isinstance(prior, dist.HalfNormal):
        return abs(noise)
    return np.exp(prior.loc + noise) if isinstance(prior, dist.LogNormal) else prior.loc + noise


def truth_from(priors: Mapping[str, Any], rng: Generator) -> dict[str, float]:
    return {name: float(drawn(prior, rng)) for name, prior in priors.items()}


def seed_of(rng: Generator) -> int:
    return int(rng.integers(2**31))


def ranks(draws: np.ndarray, truth: Any, rng: Generator) -> np.ndarray:
    """The truth's rank among `draws[draw, :]`, spread over its own step so that it is uniform from 0 to 1."""
    return ((draws < truth).sum(axis=0) + rng.random(draws.shape[1])) / (len(draws) + 1)


def fitted_ranks(model: Any, data: Any, truth: Mapping[str, float], rng: Generator, **options: Any) -> pd.Series:
    estimates = model.fit(data, "mcmc", seed=seed_of(rng), **SAMPLER, **options).estimates
    draws = pd.DataFrame(estimates.draws[0], columns=estimates.rows)[list(truth)]
    return pd.Series(ranks(draws.to_numpy(), list(truth.values()), rng), list(truth))


def choices(model: Any, users: int, rng: Generator) -> pd.Series:
    truth = truth_from(model.priors, rng)
    table = datasets.simulate_choices(model, truth, users=users, cases=5, seed=seed_of(rng))
    roles = {name: name for name in ("case", "item", "chosen", "user", "price")}
    return fitted_ranks(model, choice.ChoiceData.from_long(table, **roles), truth, rng)


def nested_logit(rng: Generator) -> pd.Series:
    priors = {"price": dist.Normal(-1.0, 0.5), "quality": dist.Normal(0.5, 0.5), "lambda": dist.Beta(4.0, 2.0)}
    nests = {"first": ["a", "b"], "second": ["c", "d"]}
    return choices(choice.NestedLogit("price + quality | 0", nests, shared=True, priors=priors), 16, rng)


def mixed_logit(rng: Generator) -> pd.Series:
    priors = {"quality": dist.Normal(0.5, 0.5), "sd[quality]": dist.HalfNormal(1.0)}
    priors |= {"log_mean[price]": dist.Normal(0.0, 0.4), "log_sd[price]": dist.HalfNormal(0.5)}
    tastes = {"price": "-lognormal", "quality": "normal"}
    return choices(choice.MixedLogit("price + quality | 0", tastes, priors=priors), 32, rng)


def blp(rng: Generator) -> pd.Series:
    priors = {"1": dist.Normal(0.5, 0.3), "price": dist.Normal(-1.5, 0.2), "quality": dist.Normal(1.0, 0.3)}
    priors["sd[quality]"] = dist.LogNormal(-0.2, 0.3)
    model, rule = shares.BLP("1 + price + quality", {"quality": "normal"}, priors=priors), shares.Quadrature(5)
    truth = truth_from(priors, rng)
    sizes = {"markets": 48, "items": 4, "firms": 2, "missing": 0.0}
    table = datasets.simulate_markets(model, truth, **sizes, integration=rule, seed=seed_of(rng))
    roles = {name: name for name in ("market", "item", "share", "price", "firm")}
    data = shares.MarketData(table, **roles, instruments=["wage", "freight"], integration=rule)
    data = data.with_instruments(shares.differentiation_instruments(data, "quality", "quadratic"))
    return fitted_ranks(model, data, truth, rng, starts=1)


def bus_engine(rng: Generator) -> pd.Series:
    priors = {"replacement_cost": dist.Normal(4.0, 1.0), "maintenance": dist.LogNormal(0.0, 0.5)}
    truth, bus = truth_from(priors, rng), functools.partial(dynamic.BusEngine, 16, 0.95, scale=0.1)
    table = bus(increments=rng.dirichlet([8.0, 8.0])).simulate(truth, 8, 25, seed=seed_of(rng))
    data = dynamic.DecisionData(table, unit="unit", period="period", state="state", action="action")
    return fitted_ranks(bus(priors=priors | {"transitions": dist.Dirichlet(np.full(2, 8.0))}), data, truth, rng)


def first_price(rng: Generator) -> pd.Series:
    """This model tunes its prior to the data, so there is none to draw from. Values have a random beta law instead."""
    grid = np.linspace(0, 1, 4001)
    values = 1 + stats.beta(*rng.uniform(1, 4, 2)).ppf(grid)
    bids = np.append(1, integrate.cumulative_trapezoid(values, grid**2) / grid[1:] ** 2)
    table = {"auction": np.arange(200).repeat(3), "bid": np.interp(rng.random(600), grid, bids)}
    truth = {f"value[{share:.0%}]": np.interp(share, grid, values) for share in (0.1, 0.5, 0.9)}
    return fitted_ranks(auctions.FirstPrice(), auctions.BidData(table, auction="auction", bid="bid"), truth, rng)


def position_auction(rng: Generator) -> pd.Series:
    moments = {"entry": (1.0, 0.3), "score": (0.0, 0.2), "score_sd": (-1.0, 0.2), "clickability": (-1.5, 0.3)}
    moments |= {"position": (0.5, 0.5), "score_signal": (0.5, 0.3), "query_variance": (0.04, 0.005)}
    priors, queries = {name: dist.Normal(*own) for name, own in moments.items()}, 400
    site = {name: drawn(prior, rng, 3) for name, prior in priors.items()}
    own = {name: np.exp(site[name]) for name in ("score", "score_sd", "clickability")}
    own["entry"], second, signal = (
        special.expit(site["entry"]),
        special.expit(site["position"][0]),
        site["score_signal"][0],
    )
    enters, bids = rng.random((queries, 3)) < own["entry"], np.array([1.0, 1.1, 1.2])
    shock = rng.normal(0, own["score_sd"], (queries, 3)) + rng.normal(0, site["query_variance"][0] ** 0.5, (queries, 1))
    scores = own["score"] * np.exp(shock)
    place = stats.rankdata(-bids * scores * enters, "ordinal", axis=1).astype(int)
    clicks = rng.poisson(own["clickability"] * np.array([0, 1, second, 0])[place] * np.exp(signal * shock))
    query, advertiser = np.nonzero(enters)
    table = {"query": query, "advertiser": advertiser, "bid": bids[advertiser], "score": scores[enters]}
    table |= {"position": place[enters] % 3, "clicks": clicks[enters]}
    truth = {f"{name}[0]": value[0] for name, value in own.items()} | {"position[2]": second, "score_signal": signal}
    return fitted_ranks(auctions.PositionAuction(priors=priors), auctions.SearchLog(table), truth, rng, simulations=64)


def played(agent: Any, reward: Callable[[Any], np.ndarray], rng: Generator, features: int = 0) -> Any:
    """After 60 decisions of its own, since a posterior must hold however the data were chosen."""
    for _ in range(60):
        context = rng.standard_normal(features) if features else None
        decision = agent.choose(context)
        agent.update(decision, reward(context)[decision.arm])
    return agent


def bernoulli_agent(rng: Generator) -> pd.Series:
    truth = rng.random(2)
    agent = played(bandits.BernoulliTS(2, seed=seed_of(rng)), lambda _: rng.binomial(1, truth), rng)
    return pd.Series(stats.beta.cdf(truth, *agent.state["shapes"].T))


def index_agent(binary: bool, rng: Generator) -> pd.Series:
    truth, options = rng.standard_normal((2, 2)), {"ridge": 1.0, "intercept": False, "seed": seed_of(rng)}
    if binary:
        agent = played(bandits.LogisticTS(2, 2, **options), lambda x: rng.binomial(1, special.expit(truth @ x)), rng, 2)
    else:
        agent = played(bandits.LinTS(2, 2, noise=1.0, **options), lambda x: rng.normal(truth @ x), rng, 2)
    summary = agent.summary()
    return pd.Series(stats.norm.cdf(truth.ravel(), summary["estimate"], summary["std_error"]))


def sales(context: Any, price: Any, sold: Any) -> None:
    level, slope = numpyro.sample("level", dist.Normal(1.0, 0.5)), numpyro.sample("slope", dist.HalfNormal(0.5))
    numpyro.sample(
        "sold", dist.Poisson(numpyro.deterministic("expected_reward", np.e ** (level - slope * price))), obs=sold
    )


def model_agent(rng: Generator) -> pd.Series:
    truth = truth_from({"level": dist.Normal(1.0, 0.5), "slope": dist.HalfNormal(0.5)}, rng)
    rates = np.exp(truth["level"] - truth["slope"] * np.arange(3))
    agent = played(bandits.ModelTS(3, model=sales, seed=seed_of(rng)), lambda _: rng.poisson(rates), rng)
    draws = agent.idata.posterior
    return pd.Series(
        ranks(np.column_stack([np.ravel(draws[name]) for name in truth]), list(truth.values()), rng), list(truth)
    )


FAMILIES = {own.__name__: own for own in (nested_logit, mixed_logit, blp, bus_engine, first_price, position_auction)}
FAMILIES |= {"bernoulli_agent": bernoulli_agent, "model_agent": model_agent}
FAMILIES |= {
    "linear_agent": functools.partial(index_agent, False),
    "logistic_agent": functools.partial(index_agent, True),
}


def calibrate(family: str, count: int, seed: int) -> None:
    """A refusal depends on the data alone, so leaving those data sets out keeps the ranks uniform."""
    rows = []
    for rng in np.random.default_rng(seed).spawn(count):
        try:
            rows.append(FAMILIES[family](rng))
        except (DataError, ConvergenceError) as error:
            print(f"Refused: {error}")
    found = pd.DataFrame(rows)
    report = {f"in {level:.0%}": ((found - 0.5).abs() < level / 2).mean() for level in (0.5, 0.95)}
    report |= {"mean rank": found.mean(), "p of uniform": found.apply(lambda own: stats.kstest(own, "uniform").pvalue)}
    print(f"{family}, {len(found)} of {count} data sets\n{pd.DataFrame(report).round(3)}\n", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", StructuralWarning)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.families:
        calibrate(name, arguments.datasets, arguments.seed)
