"""Time a GPU against its host's CPU: python benchmarks/gpu_speed.py [JOB ...] [--devices cpu gpu default]

Each figure is a fresh process. `gpu` insists on the GPU, and `default` lets the package choose. The first call starts
with the data in memory, and includes compiling. `answer` shows whether the devices agree.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import pandas as pd
from choice_speed import simulated_panel
from harness import in_fresh_process, measure

from structural import StructuralWarning, causal, choice, datasets, markets, shopping
from structural import counterfactual as cf

Job = Callable[[], float]
ROLES = {"case": "case", "item": "item", "chosen": "chosen", "user": "user"}


def mixed_logit(method: str, users: int) -> Job:
    """Ten choices each among four items, and six normal tastes."""
    data = choice.ChoiceData.from_long(simulated_panel(users, 10, 4, 6, 0.5), **ROLES)
    features = [f"x{index}" for index in range(6)]
    model = choice.MixedLogit(" + ".join(features) + " | 0", dict.fromkeys(features, "normal"))
    options = {"simulations": 1000} if method == "mle" else {"draws": 500}
    return lambda: model.fit(data, method, progress=False, **options).summary().loc["sd[x0]", "estimate"]


def factorization(users: int, categories: int) -> Job:
    """Categories of 20 items, and about 100 purchases on 30 trips for each user."""
    data = datasets.simulate_shopping(users, categories, 20, 52, trips=30, purchase_rate=3.4 / categories)
    model = shopping.NestedFactorization(controls=["mailer"])
    return lambda: model.fit(data, progress=False).summary().loc["mailer", "estimate"]


def scenario(items: int, users: int, merger: bool) -> Job:
    """1,000 draws of a mixed logit with incomes: a merger of two items' owners, or a price rise in every case."""
    model = choice.MixedLogit("price + quality | income", {"price": "-lognormal", "quality": "normal"})
    names = [f"item{index}" for index in range(items)]
    truth = {"log_mean[price]": 0.6, "log_sd[price]": 0.25, "quality": 0.5, "sd[quality]": 0.5}
    truth |= {f"intercept[{name}]": 4 - np.log(items) for name in names} | {f"income[{name}]": 0.1 for name in names}
    table = datasets.simulate_choices(model, truth, items=names, users=users, cases=10, outside="none")
    data = choice.ChoiceData.from_long(table, **ROLES, price="price", outside="none")
    with jax.default_device("cpu"):
        fit = model.fit(data, "mle", simulations=100, progress=False)
    supply = cf.Bertrand({name: index for index, name in enumerate(names)}) if merger else None
    change = cf.Merger(0, 1) if merger else cf.PriceChange(relative={"item0": 0.1})
    return lambda: cf.evaluate(fit, change, supply=supply, progress=False).summary().loc[("share", "item0"), "change"]


def market_merger(count: int, items: int, draws: int) -> Job:
    """A BLP model with 200 agents in each market."""
    rng = np.random.default_rng(0)
    agents = pd.DataFrame(rng.standard_normal((200 * count, 2)), columns=["nodes0", "nodes1"])
    agents = agents.assign(market=np.arange(count).repeat(200), weights=1 / 200)
    model = markets.BLP("1 + price + quality", {"price": "normal", "quality": "normal"})
    truth = {"1": -1.0, "price": -1.5, "quality": 1.0, "sd[price]": 0.15, "sd[quality]": 0.5}
    table = datasets.simulate_markets(model, truth, markets=count, items=items, firms=5, missing=0, agents=agents)
    roles = {"market": "market", "item": "item", "share": "share", "price": "price", "firm": "firm"}
    built = markets.differentiation_instruments(
        markets.MarketData(table, **roles), "quality + I(wage + 0.5 * freight)", "quadratic"
    )
    data = markets.MarketData(table.join(built), **roles, instruments=["wage", "freight", *built], agents=agents)
    with jax.default_device("cpu"):
        fit = model.fit(data, steps=1, start={"sd[price]": 0.15, "sd[quality]": 0.5}, progress=False)
    merger = cf.Merger(*np.unique(table["firm"])[:2])
    return lambda: cf.evaluate(fit, merger, draws=draws, progress=False).summary().loc["price", "change"].mean()


def deep_iv(rows: int, width: int) -> Job:
    table, test = datasets.simulate_airline(rows), datasets.simulate_airline(2000, test=True)
    roles = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}
    fit = partial(causal.DeepIV(hidden=(width, width)).fit, table, **roles, progress=False)
    return lambda: ((fit().predict(test)["estimate"] - test["truth"]) ** 2).mean()


JOBS: dict[str, Callable[[], Job]] = {
    "mle-small": partial(mixed_logit, "mle", 2000),
    "mle": partial(mixed_logit, "mle", 100_000),
    "mcmc-small": partial(mixed_logit, "mcmc", 500),
    "mcmc": partial(mixed_logit, "mcmc", 10_000),
    "factorization-small": partial(factorization, 1000, 25),
    "factorization": partial(factorization, 20_000, 250),
    "merger-small": partial(scenario, 4, 300, True),
    "merger": partial(scenario, 30, 1000, True),
    "price-change": partial(scenario, 10, 10_000, False),
    "markets-small": partial(market_merger, 50, 10, 200),
    "markets": partial(market_merger, 500, 30, 500),
    "deep-iv-small": partial(deep_iv, 5000, 64),
    "deep-iv": partial(deep_iv, 200_000, 64),
    "deep-iv-wide": partial(deep_iv, 50_000, 256),
}


def contest(job: str, device: str, repeat: bool) -> None:
    warnings.simplefilter("ignore", StructuralWarning)
    run, gpu = JOBS[job](), jax.local_devices()[0]
    jax.config.update("jax_default_device", None if device == "default" else device)

    def answer() -> dict[str, float]:
        return {"answer": float(run()), "gpu_gb": (gpu.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9}

    measure(answer, repeat=repeat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--devices", nargs="+", default=["cpu", "gpu", "default"])
    parser.add_argument("--once", action="store_true", help="leave out the repeat")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        return contest(options.jobs[0], options.contestant, not options.once)
    for job in options.jobs:
        for device in options.devices:
            found = in_fresh_process(__file__, job, "--contestant", device, *["--once"] * options.once)
            print(f"{job:20s} {device:8s}", *(f"{name} {value:.6g}" for name, value in found.items()), flush=True)


if __name__ == "__main__":
    main()
