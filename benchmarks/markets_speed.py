"""Demand from shares beside pyblp: python benchmarks/markets_speed.py [JOB ...] [--only structural|pyblp]

Each contestant runs in a fresh process. Its first call starts after the imports and the reading of the tables.
"""

import argparse
import importlib.util
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import in_fresh_process, measure

DRAWS = 500
TASTES, DEMOGRAPHICS = ["1", "prices", "sugar", "mushy"], ["income", "income_squared", "age", "child"]
SIGMA = [0.3302, 2.4526, 0.0163, 0.2441]
PI = np.array([[5.4819, 0, 0.2037, 0], [15.8935, -1.2, 0, 2.6342], [-0.2506, 0, 0.0511, 0], [1.265, 0, -0.8091, 0]])
ROLES = {"market": "market_ids", "item": "product_ids", "share": "shares", "price": "prices", "firm": "firm_ids"}
LARGE_TRUTH = {
    "1": -1.5,
    "price": -2.0,
    "quality": 1.0,
    "size": 0.5,
    "sd[price]": 0.3,
    "sd[quality]": 1.0,
    "sd[size]": 1.0,
}
LARGE_START = {"sd[prices]": 0.15, "sd[quality]": 0.5, "sd[size]": 0.5}


def write_large(folder: Path) -> None:
    """1,000 markets of 50 items and 200 agents, with three random coefficients."""
    from structural import datasets, markets

    rng = np.random.default_rng(0)
    agents = pd.DataFrame(rng.standard_normal((200_000, 3)), columns=["nodes0", "nodes1", "nodes2"])
    agents = agents.assign(market=np.arange(1000).repeat(200), weights=1 / 200)
    model = markets.BLP("1 + price + quality + size", dict.fromkeys(["price", "quality", "size"], "normal"))
    table = datasets.simulate_markets(model, LARGE_TRUTH, markets=1000, items=50, firms=10, missing=0, agents=agents)
    data = markets.MarketData(table, market="market", item="item", share="share", firm="firm")
    built = markets.differentiation_instruments(data, "quality + size + I(wage + 0.5 * freight)", "quadratic")
    instruments = pd.concat([table[["wage", "freight"]], built], axis=1)
    instruments.columns = [f"demand_instruments{index}" for index in range(instruments.shape[1])]
    table.rename(columns=ROLES).join(instruments).to_parquet(folder / "products.parquet")
    agents.rename(columns=ROLES).to_parquet(folder / "agents.parquet")


def tables(job: str, folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    if job == "large":
        return pd.read_parquet(folder / "products.parquet"), pd.read_parquet(folder / "agents.parquet")
    source = Path(importlib.util.find_spec("pyblp").origin).parent / "data"
    return pd.read_csv(source / "nevo_products.csv"), pd.read_csv(source / "nevo_agents.csv")


def ours(job: str, folder: Path) -> None:
    from structural import counterfactual as cf
    from structural import markets

    products, agents = tables(job, folder)

    def estimate() -> Any:
        instruments = list(products.filter(like="demand_instruments"))
        data = markets.MarketData(products, **ROLES, instruments=instruments, agents=agents)
        if job == "large":
            model = markets.BLP("1 + prices + quality + size", dict.fromkeys(["prices", "quality", "size"], "normal"))
            return model.fit(data, steps=1, start=LARGE_START, progress=False)
        shifts = {f"{TASTES[row]}:{DEMOGRAPHICS[column]}": PI[row, column] for row, column in np.argwhere(PI)}
        start = {f"sd[{name}]": value for name, value in zip(TASTES, SIGMA, strict=True)} | shifts
        demographics = {name: np.array(DEMOGRAPHICS)[row != 0].tolist() for name, row in zip(TASTES, PI, strict=True)}
        model = markets.BLP("prices", dict.fromkeys(TASTES, "normal"), demographics=demographics, absorb="product_ids")
        return model.fit(data, steps=1, start=start, progress=False)

    def merger() -> dict[str, float]:
        outcome = cf.evaluate(fit, cf.Merger(1, 2), draws=DRAWS, progress=False)
        return {"answer": outcome.summary().loc["price", "change"].mean()}

    if job != "merger":
        return measure(lambda: {"answer": estimate().objective})
    fit = estimate()
    draws = pd.DataFrame(fit.parameter_draws(DRAWS), columns=fit.specification.names)
    draws.to_parquet(folder / "draws.parquet")
    return measure(merger)


def peer(job: str, folder: Path, draws: int) -> None:
    import pyblp

    pyblp.options.verbose = False
    products, agents = tables(job, folder)
    terms = pyblp.Formulation
    formulas = (terms("0 + prices", absorb="C(product_ids)"), terms("1 + prices + sugar + mushy"))
    demographics = terms("0 + " + " + ".join(DEMOGRAPHICS))

    def estimate() -> dict[str, float]:
        # The optimiser of pyblp's tutorial. By default it checks the Hessian, as we do; other jobs spare it that.
        options = {
            "optimization": pyblp.Optimization("bfgs", {"gtol": 1e-5}),
            "method": "1s",
            "check_optimality": "both" if job == "nevo" else "gradient",
        }
        if job == "large":
            both = (terms("1 + prices + quality + size"), terms("0 + prices + quality + size"))
            results = pyblp.Problem(both, products, agent_data=agents).solve(
                np.diag(list(LARGE_START.values())), **options
            )
        else:
            results = pyblp.Problem(formulas, products, demographics, agents).solve(np.diag(SIGMA), PI, **options)
        return {"answer": results.objective.item()}

    def merger() -> dict[str, float]:
        """For each of our draws: invert the shares, recover costs, solve, and measure shares, profits and surplus."""
        changes, merged = [], products["firm_ids"].replace(2, 1).to_numpy()
        rest = {"agent_formulation": demographics, "agent_data": agents, "xi": np.zeros(len(products))}
        table, both = products.assign(appeal=products["sugar"]), (terms("0 + prices + appeal"), formulas[1])
        for _, draw in pd.read_parquet(folder / "draws.parquet").head(draws).iterrows():
            sigma = np.diag([draw[f"sd[{name}]"] for name in TASTES])
            pi = np.array([[draw.get(f"{name}:{column}", 0.0) for column in DEMOGRAPHICS] for name in TASTES])
            # The leanest public way to invert shares at given parameters: no gradient and no standard errors.
            economy = pyblp.Simulation(both, table, [draw["prices"], 1], sigma, pi, **rest)
            results = economy.replace_exogenous("appeal", error_behavior="warn")
            costs = results.compute_costs()
            prices = results.compute_prices(firm_ids=merged, costs=costs)
            results.compute_profits(prices, results.compute_shares(prices), costs)
            results.compute_consumer_surpluses(prices) - results.compute_consumer_surpluses()
            changes.append(np.nanmean(prices.ravel() - products["prices"]))
        return {"answer": float(np.median(changes))}

    measure(merger if job == "merger" else estimate, repeat=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["nevo", "nevo-no-hessian", "merger", "large"])
    parser.add_argument("--only", choices=["structural", "pyblp"])
    parser.add_argument("--runs", type=int, default=3, help="fresh processes of ours; pyblp runs once")
    parser.add_argument("--peer-draws", type=int, default=40, help=f"pyblp's time is scaled from these to {DRAWS}")
    parser.add_argument("--folder", type=Path, help="keeps the simulated tables between runs")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        warnings.simplefilter("ignore")
        job, folder = options.jobs[0], options.folder
        return ours(job, folder) if options.only == "structural" else peer(job, folder, options.peer_draws)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        for job in options.jobs:
            if job == "large" and not (folder / "agents.parquet").exists():
                write_large(folder)
            seconds = {}
            for who in [options.only] if options.only else ["structural", "pyblp"]:
                arguments = (job, "--worker", "--only", who, "--folder", folder, "--peer-draws", options.peer_draws)
                found = in_fresh_process(__file__, *arguments, runs=options.runs if who == "structural" else 1)
                seconds[who] = found["first"] * (DRAWS / options.peer_draws if (job, who) == ("merger", "pyblp") else 1)
                repeat = f", repeat {found['repeat']:.2f} s" if "repeat" in found else ""
                print(
                    f"{job}, {who}: {seconds[who]:.2f} s{repeat}, {found['peak_gb']:.2f} GB; answer "
                    f"{found['answer']:.7g}"
                )
            if len(seconds) == 2:
                print(f"{job}: {seconds['pyblp'] / seconds['structural']:.1f} times as fast", flush=True)
    return None


if __name__ == "__main__":
    main()
