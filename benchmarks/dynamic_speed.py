"""Race the dynamic models against ruspy, and time MCMC, large state spaces and long panels.

    python benchmarks/dynamic_speed.py [JOB ...] [--data FOLDER] [--ruspy PYTHON] [--runs N]

Each contestant runs in a fresh process, one at a time. The clock starts with the data frame in memory and the
libraries imported. Ours covers checking the data, compiling, fitting, standard errors and draws; ruspy's covers its
criterion and SciPy's L-BFGS-B with its analytic gradient, and no standard errors. FOLDER holds Rust's raw files, which
are otherwise downloaded. PYTHON has ruspy 2.0 from github.com/OpenSourceEconomics/ruspy; PyPI's ruspy is unrelated.
"""

import argparse
import json
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import in_fresh_process, measure

Run = Callable[[], dict[str, float] | None]
# States, miles in a state, and the scale of the maintenance cost.
GRIDS = {"small": (90, 5000, 0.001), "large": (1000, 450, 0.00009), "mcmc": (90, 5000, 0.001)}
SHAPES = ("mileage", "walk", "mileage_and_price", "plane", "random")
SIZE, ROWS = 100_000, (10**4, 10**5, 10**6, 10**7)


def ours(job: str, table: pd.DataFrame) -> Run:
    from structural import dynamic

    def run() -> dict[str, float]:
        data = dynamic.DecisionData(
            table, unit="bus", period="month", state="state", action="decision", increment="increment"
        )
        model = dynamic.BusEngine(GRIDS[job][0], 0.9999, scale=GRIDS[job][2])
        fit = model.fit(data, "mcmc" if job == "mcmc" else "mle", progress=False)
        summary = fit.summary()
        return {"ess": summary["ess"].min()} if job == "mcmc" else {"log_likelihood": fit.log_likelihood}

    return run


def ruspy(job: str, table: pd.DataFrame) -> Run:
    from ruspy.estimation.criterion_function import get_criterion_function
    from scipy.optimize import minimize

    frame = table.rename(columns={"increment": "usage"}).set_index(["bus", "month"])
    model = {"discount_factor": 0.9999, "num_states": GRIDS[job][0], "maint_cost_func": "linear"}
    setup = {"model_specifications": model | {"cost_scale": GRIDS[job][2]}, "method": "NFXP"}

    def run() -> dict[str, float]:
        functions = get_criterion_function(setup, frame)[0]
        # The start of ruspy's own replication of Table IX.
        found = minimize(
            functions["criterion_function"], [2.0, 10.0], jac=functions["criterion_derivative"], method="L-BFGS-B"
        )
        return {"log_likelihood": -found.fun}

    return run


def shape(job: str) -> Run:
    """One solve on 100,000 states at a discount factor of 0.9999, from building the model to its policy."""
    import numpyro.distributions as dist
    from scipy import sparse

    from structural import dynamic

    wear, walk = dynamic.Increments([0.3, 0.6, 0.1], after={"replace": 0}), {-1: 0.3, 0: 0.4, 1: 0.3}
    pushed = dynamic.Increments(walk, after=lambda state, action: np.maximum(state["x"] - (action == "replace"), 0))
    rng = np.random.default_rng(0)

    def scattered() -> Any:
        return sparse.csr_array((np.full(5 * SIZE, 0.2), (np.arange(5 * SIZE) // 5, rng.integers(SIZE, size=5 * SIZE))))

    states, transitions = {
        "mileage": lambda: ({"x": SIZE}, {"x": wear}),
        "walk": lambda: ({"x": SIZE}, {"x": pushed}),
        "mileage_and_price": lambda: ({"x": 2000, "y": 50}, {"x": wear, "y": dynamic.Increments(walk)}),
        "plane": lambda: ({"x": 317, "y": 317}, {"x": pushed, "y": dynamic.Increments(walk)}),
        "random": lambda: ({"x": SIZE}, [scattered(), scattered()]),
    }[job]()

    def utility(parameters: Any, state: Any) -> dict[str, Any]:
        price = 1 + state["y"] / states["y"] if "y" in states else 1.0
        return {"keep": -parameters["upkeep"] * state["x"] / states["x"], "replace": -parameters["cost"] * price}

    def run() -> None:
        priors = dict.fromkeys(("upkeep", "cost"), dist.Normal(0, 10))
        model = dynamic.DynamicChoice(utility, transitions, 0.9999, priors, states=states, actions=["keep", "replace"])
        model.solve({"upkeep": 2.0, "cost": 5.0}).policy()

    return run


def rows() -> Run:
    """Compiled fits of ever more buses, each seen for 100 months: reading the table, counting it, and the whole fit."""
    from structural import datasets, dynamic

    def seconds(work: Callable[[], Any]) -> float:
        return min(timeit.repeat(work, number=1, repeat=2))

    def one_size(count: int) -> dict[str, float]:
        table, model = datasets.simulate_buses(count // 100, 100), dynamic.BusEngine()
        read = partial(dynamic.DecisionData, table, unit="bus", period="month", state="state", action="decision")
        data = read()
        jobs = {"read": read, "count": lambda: model.prepare(data), "fit": lambda: model.fit(data, "mle")}
        return {f"{name} {count}": seconds(work) for name, work in jobs.items()}

    return lambda: {key: value for count in ROWS for key, value in one_size(count).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=[*GRIDS, *SHAPES, "rows"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--ruspy")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--contestant", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        (job,), (who, file) = options.jobs, options.contestant
        if job not in GRIDS:
            return measure(rows() if job == "rows" else shape(job), repeat=False)
        run = {"ours": ours, "ruspy": ruspy}[who](job, pd.read_csv(file))
        return measure(run, repeat=(who, job) != ("ruspy", "large"))

    from structural.datasets.buses import rust_buses

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "buses.csv"
        for job in options.jobs:
            if job in GRIDS:
                rust_buses(4, folder=options.data, bin_miles=GRIDS[job][1]).to_csv(file)
            found = {"ours": in_fresh_process(__file__, job, "--contestant", "ours", file, runs=options.runs)}
            if options.ruspy and job in ("small", "large"):
                arguments = (__file__, job, "--contestant", "ruspy", file)
                found["ruspy"] = in_fresh_process(*arguments, runs=options.runs, python=options.ruspy)
            print(job, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
