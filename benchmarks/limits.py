"""Each size limit, overstepped under a cap on memory: python benchmarks/limits.py [CASE ...] [--gb 3]

Each case should be refused at once, or run within the cap. That is on address space, beyond what is used by a first
compilation, so a missing guard shows as a `MemoryError` or a crash and does the machine no harm. Linux only.
"""

import argparse
import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import psutil

import structural
from structural import auctions, bandits, causal, choice, datasets, dynamic, forests, markets, policy, shopping
from structural import counterfactual as cf

HUGE = 10**9
EFFECT = {"outcome": "y", "treatment": "w", "covariates": ["x"]}
PANEL = {"outcome": "y", "unit": "unit", "period": "period"}
MIXED = choice.MixedLogit("x | 0", {"x": "normal"})


def table(rows: int, **cycles: int) -> pd.DataFrame:
    """Noise in the usual roles, and for each keyword a column that cycles through that many labels."""
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(size=(3, rows))
    columns = {"x": x, "z": z, "y": y, "w": rng.integers(2, size=rows), "row": np.arange(rows), "bid": np.exp(x / 4)}
    return pd.DataFrame(columns | {name: (np.arange(rows) % count).astype(str) for name, count in cycles.items()})


def wide(rows: int, columns: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns))).add_prefix("v")


def choices(rows: int, **cycles: int) -> choice.ChoiceData:
    long = table(rows, **{"item": 2} | cycles).assign(case=lambda t: t["row"] // 2, chosen=lambda t: t["row"] % 2)
    long["chosen"] ^= long["w"].to_numpy()[::2].repeat(2)
    long["price"] = 5 + long["z"] / 2 - long["chosen"] / 2
    return choice.ChoiceData.from_long(long, case="case", item="item", chosen="chosen", price="price")


def shares(count: int, items: int, **options: Any) -> markets.MarketData:
    rows = table(count * items).assign(market=lambda t: t["row"] // items, item=lambda t: t["row"] % items)
    rows = rows.assign(
        price=9 + rows["z"], share=np.exp(rows["y"] / 9 - rows["z"] / 2) / (9 * items), firm=rows["item"]
    )
    roles = {name: name for name in ("market", "item", "share", "price", "firm")}
    return markets.MarketData(rows, **roles, instruments=["z", "bid"], **options)


def bids(rows: int, per_auction: Any, **options: Any) -> auctions.BidData:
    sales = table(rows, group=9).assign(auction=lambda t: t["row"] // per_auction)
    return auctions.BidData(sales, auction="auction", bid="bid", **options)


def search(advertisers: int, slots: int) -> Any:
    log = table(2 * advertisers, advertiser=advertisers).assign(query=lambda t: t["row"] // advertisers, bid=1.0)
    place = 1 + log["row"] % advertisers
    log = log.assign(score=1 / place, position=place.where(place <= slots, 0), clicks=1 * (place == 1))
    return auctions.PositionAuction().fit(auctions.SearchLog(log))


def grid(units: int, periods: int) -> pd.DataFrame:
    return table(units * periods).assign(unit=lambda t: t["row"] // periods, period=lambda t: t["row"] % periods)


def levels(data: dict[str, Any]) -> None:
    level = numpyro.sample("level", dist.Normal().expand(data["y"].shape).to_event(1))
    numpyro.sample("y", dist.Normal(level), obs=data["y"])


@cache
def logit() -> Any:
    return choice.Logit("price").fit(choices(400), "mle")


@cache
def first_price() -> Any:
    return auctions.FirstPrice().fit(bids(300, 3), "gpv")


@cache
def buses() -> dynamic.DecisionData:
    roles = {"unit": "bus", "period": "month", "state": "state", "action": "decision"}
    return dynamic.DecisionData(datasets.simulate_buses(20, 120), **roles)


@cache
def shoppers() -> shopping.ShoppingData:
    return datasets.simulate_shopping(40, 2, 3)


def blp(data: markets.MarketData, **options: Any) -> Any:
    return markets.BLP("price + x", **options).fit(data)


def synthetic(estimator: Callable[..., Any], units: int, periods: int, **options: Any) -> Any:
    return estimator(grid(units, periods), **PANEL, treated=[0, 1, 2], start=periods - 2, **options)


CASES: dict[str, Callable[[], Any]] = {
    "categories": lambda: choice.Logit("x + C(label)").fit(choices(4000, label=1001)),
    "choice items": lambda: choice.Logit("x").fit(choices(200_000, item=50_000)),
    "choice draws": lambda: choice.Logit("x").fit(choices(400), draws=HUGE),
    "choice chains": lambda: MIXED.fit(choices(400), chains=10**7),
    "choice simulations": lambda: MIXED.fit(choices(400), "mle", simulations=HUGE),
    "prior draws": lambda: choice.Logit("x").prior_predictive(choices(400), draws=HUGE),
    "simulated choices": lambda: datasets.simulate_choices(choice.Logit("x | 0"), {"x": 1.0}, users=HUGE),
    "own model by mle": lambda: structural.fit(levels, {"y": np.zeros(10**5)}, "mle", draws=4),
    "own model by svi": lambda: structural.fit(levels, {"y": np.zeros(10**5)}, "svi", draws=4),
    "own model by mcmc": lambda: structural.fit(levels, {"y": np.zeros(10**6)}),
    "own prior draws": lambda: structural.prior_predictive(levels, {"y": np.zeros(10**3)}, draws=HUGE),
    "market nodes": lambda: blp(shares(20, 5, integration=markets.QuasiRandom(2**24)), random={"x": "normal"}),
    "market quadrature": lambda: blp(shares(20, 5, integration=markets.Quadrature(10**5)), random={"x": "normal"}),
    "market items by nodes": lambda: blp(
        shares(2, 20_000, integration=markets.QuasiRandom(2**16)), random={"x": "normal"}
    ),
    "market elasticities": lambda: blp(shares(2, 30_000)).elasticities(),
    "market merger": lambda: cf.evaluate(blp(shares(2, 30_000)), cf.Merger(0, 1), draws=0),
    "market costs": lambda: blp(shares(2, 30_000)).costs(),
    "simulated markets": lambda: datasets.simulate_markets(markets=HUGE),
    "states": lambda: dynamic.BusEngine(HUGE).fit(buses()),
    "types": lambda: dynamic.BusEngine(types=7, varying=["maintenance"]),
    "simulated buses": lambda: datasets.simulate_buses(HUGE),
    "path": lambda: cf.evaluate(
        dynamic.BusEngine().fit(buses(), "mle"), cf.ParameterChange(by={"maintenance": 1}), periods=HUGE
    ),
    "bidder groups": lambda: bids(900, 9, group="group"),
    "bidders": lambda: bids(5010, 501),
    "bidder mixes": lambda: auctions.FirstPrice().fit(
        auctions.BidData(table(8514).assign(n=np.arange(2, 131).repeat(np.arange(2, 131))), auction="n", bid="bid")
    ),
    "bootstrap": lambda: auctions.FirstPrice().fit(bids(300, 3), "gpv", draws=HUGE),
    "new bidders": lambda: cf.evaluate(first_price(), cf.Bidders(501)),
    "advertisers": lambda: search(201, 3),
    "positions": lambda: search(40, 31),
    "simulated queries": lambda: datasets.simulate_search(queries=HUGE),
    "covariate labels": lambda: causal.aipw(table(10**5, x=50_000).assign(x=lambda t: "a" + t["x"]), **EFFECT),
    "folds": lambda: causal.aipw(table(400), **EFFECT, folds=HUGE),
    "repeats": lambda: causal.aipw(table(400), **EFFECT, repeats=HUGE),
    "iv dummies": lambda: causal.iv(table(10**6, a=1000), "y ~ C(a) + [x ~ z]"),
    "sieve terms": lambda: causal.SieveIV(degree=60).fit(
        table(10**5), outcome="y", treatment="x", instruments=["z"], covariates=["bid"]
    ),
    "network": lambda: causal.DeepIV(hidden=(10**5, 10**5)).fit(
        table(400), outcome="y", treatment="x", instruments=["z"]
    ),
    "panel": lambda: causal.did(
        table(10**5).assign(unit=lambda t: t["row"], period=lambda t: t["row"]), **PANEL, first_treated="w"
    ),
    "donors": lambda: synthetic(causal.synthetic_did, 40_000, 6, replications=19),
    "resamples": lambda: synthetic(causal.synthetic_did, 20, 8, inference="bootstrap", replications=HUGE),
    "graph": lambda: causal.discover(wide(20, 30_000)),
    "graph plot": lambda: causal.discover(wide(500, 101), alpha=0.001).plot(),
    "conditioning sets": lambda: causal.discover(wide(2000, 400).pipe(lambda t: t.add(t.sum(axis=1), axis=0))),
    "trees": lambda: forests.CausalForest(HUGE).fit(table(400), **EFFECT),
    "forest covariates": lambda: forests.RegressionForest().fit(
        data := wide(50, 32_770), outcome="v0", covariates=list(data)[1:]
    ),
    "forest labels": lambda: forests.CausalForest().fit(
        table(10**5, x=65_534).assign(x=lambda t: "a" + t["x"]), **EFFECT
    ),
    "arms": lambda: forests.CausalForest().fit(table(4000, w=21), **EFFECT, control="0"),
    "classes": lambda: forests.ProbabilityForest().fit(table(4000, y=101), outcome="y", covariates=["x"]),
    "groups": lambda: forests.CausalForest(100).fit(data := table(2000), **EFFECT).average_effect(by=data["row"] % 101),
    "policy search": lambda: policy.PolicyTree(3).fit(wide(50_000, 30), wide(50_000, 2)),
    "agent arms": lambda: bandits.BernoulliTS(10**6 + 1),
    "agent features": lambda: bandits.LinTS(10, 10**5),
    "batch": lambda: bandits.BernoulliTS(10).choose_batch(HUGE),
    "steps": lambda: bandits.simulate(bandits.LinTS(2, 2), bandits.LinearEnvironment(2, 2), steps=HUGE, keep_logs=True),
    "factors": lambda: shopping.NestedFactorization(10**8).fit(shoppers()),
    "poisson factors": lambda: shopping.PoissonFactorization(10**8).fit(shoppers()),
    "basket factors": lambda: shopping.Shopper(10**8).fit(shoppers()),
    "place factors": lambda: shopping.TravelTimeFactorization(10**8).fit(datasets.simulate_places(30, 8)),
    "simulated shoppers": lambda: datasets.simulate_shopping(HUGE),
    "simulated cutoff": lambda: datasets.simulate_cutoff(HUGE),
    "simulated panel": lambda: datasets.simulate_factor_panel(HUGE),
}


def outcome(case: Callable[[], Any]) -> str:
    try:
        case()
    except structural.DataError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    return "ran"


if __name__ == "__main__":
    warnings.simplefilter("ignore", structural.StructuralWarning)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--gb", type=float, default=3.0)
    arguments, failures = parser.parse_args(), 0
    jax.jit(lambda x: x @ x)(np.ones((512, 512))).block_until_ready()
    cap = psutil.Process().memory_info().vms + int(arguments.gb * 1e9)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for name in arguments.cases:
        print(f"{name:24}", end="", flush=True)
        began, words = time.process_time(), outcome(CASES[name])
        print(f"{time.process_time() - began:5.1f} s  {words[:130]}", flush=True)
        failures += words.startswith("FAILED")
    sys.exit(failures > 0)
