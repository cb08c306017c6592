"""How often the 95% intervals of dynamic models cover the truth.

python benchmarks/dynamic_coverage.py [DESIGN ...] [--datasets N]
"""

import argparse
import warnings
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from structural import ConvergenceError, StructuralWarning, dynamic
from structural import counterfactual as cf

DEMAND = np.array([[0.8, 0.2, 0.0], [0.1, 0.8, 0.1], [0.0, 0.2, 0.8]])
BUS = {"replacement_cost": 10.0, "maintenance": 2.3}
ENTRY = {"slope": 0.6, "fixed_cost": 1.4, "entry_cost": 2.5}
TYPES = {"slope": 0.6, "fixed_cost[0]": 0.8, "fixed_cost[1]": 1.8, "entry_cost": 2.5}
TYPES |= {"type_share[0]": 0.6, "type_share[1]": 0.4}


def profit(parameters: Any, state: Any) -> dict[str, Any]:
    active = parameters["slope"] * state["demand"] - parameters["fixed_cost"]
    return {"out": 0.0, "in": active - parameters["entry_cost"] * (1 - state["incumbent"])}


def entry(known: bool, **options: Any) -> dynamic.DynamicChoice:
    demand = DEMAND if known else dynamic.Frequencies(by_action=False)
    transitions = {"incumbent": lambda state, action: action == "in", "demand": demand}
    states, priors = {"incumbent": [0, 1], "demand": [1.0, 2.0, 3.0]}, dict.fromkeys(ENTRY, dist.Normal(0, 5))
    return dynamic.DynamicChoice(profit, transitions, 0.95, priors, states=states, actions=["out", "in"], **options)


def buses(known: bool) -> dynamic.BusEngine:
    return dynamic.BusEngine(increments=[0.39, 0.6, 0.01] if known else None)


def patient(known: bool) -> dynamic.BusEngine:
    return dynamic.BusEngine(discount_factor="estimate", increments=[0.39, 0.6, 0.01] if known else None)


def mixture(known: bool) -> dynamic.DynamicChoice:
    return entry(known, types=2, varying=["fixed_cost"])


# The model, its truth, units, periods, the methods, the subsidised parameter and the action that it favours.
DESIGNS = {
    "buses": (buses, BUS, 37, 117, ("mle", "ccp"), "replacement_cost", "replace"),
    "buses_mcmc": (buses, BUS, 37, 117, ("mcmc",), "replacement_cost", "replace"),
    "patient": (patient, BUS | {"discount_factor": 0.99}, 100, 120, ("mle",), "replacement_cost", "replace"),
    "entry": (entry, ENTRY, 200, 10, ("mle", "ccp"), "entry_cost", "in"),
    "types": (mixture, TYPES, 300, 20, ("mle",), "entry_cost", "in"),
}


def coverage(design: str, datasets: int) -> pd.DataFrame:
    model, truth, units, periods, methods, cost, action = DESIGNS[design]
    solution, subsidy = model(True).solve(truth), cf.ParameterChange(by={cost: -1.0}, subsidy=True)
    effects = cf.evaluate(solution, subsidy, periods=1).summary()["change"][
        [("share", action), ("subsidy_cost", "all")]
    ]
    states, rows = list(solution.specification.grid.variables), []
    for seed in range(datasets):
        table = solution.simulate(units, periods, seed=seed)
        data = dynamic.DecisionData(table, unit="unit", period="period", state=states, action="action")
        for method in methods:
            try:
                fit = model(False).fit(data, method, seed=seed, draws=500, warmup=150, progress=False)
            except ConvergenceError:
                rows.append({"method": method, "fitted": False})
                continue
            summary = fit.summary().loc[list(truth)]
            found = cf.evaluate(fit, subsidy, draws=400, periods=1, progress=False).summary().loc[effects.index]
            covered = pd.Series(truth).between(summary["lower"], summary["upper"]).to_dict()
            covered |= effects.between(found["change_lower"], found["change_upper"]).droplevel(1).to_dict()
            rows.append({"method": method, "fitted": True} | covered)
    return pd.DataFrame(rows).set_index("method").astype(float).groupby(level=0).mean().T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--datasets", type=int, default=200)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", StructuralWarning)
    for name in arguments.designs:
        print(f"{name}, {arguments.datasets} data sets\n{coverage(name, arguments.datasets).round(3)}", flush=True)
