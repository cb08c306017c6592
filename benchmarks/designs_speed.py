"""Race the research designs against rdrobust, diff-diff, pysyncon and causal-learn.

    python benchmarks/designs_speed.py [JOB ...] [--peer-python PATH] [--runs N]

Each contestant runs in a fresh process. The clock starts with the data frame in memory and the libraries imported.
PATH is a Python that has the four peers.
"""

import argparse
import sys
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from harness import in_fresh_process, measure

JOBS = {
    "rd": "RD, 1M rows, with bandwidth selection",
    "did": "Staggered DiD, 100,000 x 10, with the event study",
    "did-dr": "The same, doubly robust in one covariate",
    "placebos": "Synthetic control, 200 units x 40 periods, with every placebo",
    "pc": "PC, 50 variables, 5,000 rows",
    "rd-small": "RD, 1,300 rows",
    "did-small": "DiD, 500 x 10",
    "sdid": "Synthetic DiD, 200 x 40, with every placebo",
    "completion": "Matrix completion, 40 x 40, with cross-validation and every placebo",
}
RACED = ("rd", "did", "did-dr", "placebos", "pc")
START, SAMPLED = 31, 10
Run = Callable[[], dict[str, float]]


def table_for(job: str) -> pd.DataFrame:
    """Written out here because the peers' Python cannot import structural."""
    rng = np.random.default_rng(0)
    if job.startswith("rd"):
        x = rng.uniform(-1, 1, 1300 if job == "rd-small" else 1_000_000)
        return pd.DataFrame({"x": x, "y": np.sin(2 * x) + np.where(x < 0, 0, 0.5 + x**2) + rng.normal(0, 0.5, x.size)})
    if job == "pc":
        slopes = np.triu(rng.random((50, 50)) < 3 / 49, 1) * rng.uniform(0.4, 0.8, (50, 50))
        return pd.DataFrame(rng.standard_normal((5000, 50)) @ np.linalg.inv(np.eye(50) - slopes)).add_prefix("v")
    if job.startswith("did"):
        units = 500 if job == "did-small" else 100_000
        unit, period = np.indices((units, 10)).reshape(2, -1) + 1
        first, x = rng.choice([0, 0, 4, 6, 8], units)[unit - 1], rng.standard_normal(units)[unit - 1]
        effect = ((first > 0) & (period >= first)) * (1 + (period - first) / 10)
        y = x + period * (1 + x) / 10 + effect + rng.standard_normal(unit.size)
        return pd.DataFrame({"unit": unit, "period": period, "first": first, "x": x, "y": y})
    units = 40 if job == "completion" else 200
    y = rng.standard_normal((units, 3)) @ rng.standard_normal((3, 40)).cumsum(axis=1) + rng.standard_normal((units, 40))
    y[0, START - 1 :] += 2
    unit, period = np.indices(y.shape).reshape(2, -1) + 1
    return pd.DataFrame({"unit": unit, "period": period, "y": y.ravel()})


def ours(job: str, table: pd.DataFrame) -> Run:
    from structural import causal

    panel = {"outcome": "y", "unit": "unit", "period": "period"}

    def run() -> dict[str, float]:
        if job == "pc":
            return {"answer": len(causal.discover(table).skeleton)}
        if job.startswith("rd"):
            return {"answer": causal.rd(table, outcome="y", running="x").estimate}
        if job.startswith("did"):
            fit = causal.did(table, **panel, first_treated="first", covariates=["x"] * (job == "did-dr"))
            fit.event_study().summary()
            return {"answer": fit.estimate}
        others = {"sdid": causal.synthetic_did, "completion": causal.matrix_completion}
        return {"answer": others.get(job, causal.synthetic_control)(table, **panel, treated=1, start=START).estimate}

    return run


def peer(job: str, table: pd.DataFrame) -> Run:
    if job == "rd":
        from rdrobust import rdrobust

        return lambda: {"answer": float(rdrobust(table["y"], table["x"]).coef.iloc[0, 0])}
    if job == "pc":
        from causallearn.search.ConstraintBased.PC import pc

        return lambda: {"answer": int(np.count_nonzero(pc(table.to_numpy(), show_progress=False).G.graph)) // 2}
    if job == "placebos":
        return pysyncon_placebos(table)
    from diff_diff import CallawaySantAnna

    roles = {"outcome": "y", "unit": "unit", "time": "period", "first_treat": "first", "aggregate": "event_study"}
    roles |= {"covariates": ["x"]} if job == "did-dr" else {}
    return lambda: {"answer": float(CallawaySantAnna(base_period="universal").fit(table, **roles).overall_att)}


def pysyncon_placebos(table: pd.DataFrame) -> Run:
    """Its quickest route to the same weights: matrices, with the predictors' importance given and not searched for.

    All 200 fits take it minutes, so only the first `SAMPLED` are run, and `main` scales their time.
    """
    from pysyncon import Synth

    def run() -> dict[str, float]:
        wide = table.pivot(index="period", columns="unit", values="y")
        before, effects = wide.loc[: START - 1], []
        for unit in wide.columns[:SAMPLED]:
            donors, synth = wide.columns.difference([1, unit]), Synth()
            # It standardises each predictor, which this importance undoes.
            importance = before[[*donors, unit]].var(axis=1).to_numpy()
            data = {"X0": before[donors], "X1": before[unit], "Z0": before[donors], "Z1": before[unit]}
            synth.fit(**data, custom_V=importance / importance.sum())
            effects.append((wide[unit] - wide[donors] @ synth.W).loc[START:].mean())
        return {"answer": float(effects[0])}

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--peer-python", help="leave out to time structural alone")
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many processes")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        warnings.simplefilter("ignore")
        job, is_ours = options.jobs[0], options.contestant == "structural"
        return measure((ours if is_ours else peer)(job, table_for(job)), repeat=is_ours or job != "placebos")
    for job in options.jobs:
        pythons = {"structural": sys.executable, "peer": options.peer_python if job in RACED else None}
        timings = {
            who: in_fresh_process(__file__, job, "--contestant", who, runs=options.runs, python=path)
            for who, path in pythons.items()
            if path
        }
        report = pd.DataFrame(timings).T
        if job == "placebos" and len(report) > 1:
            report.loc["peer", ["first", "repeat"]] = report.loc["peer", "first"] * 200 / SAMPLED
        print(f"\n{JOBS[job]}\n{report.round(4).to_string()}", flush=True)
        if len(report) > 1:
            print("speed-up:", (report.iloc[1] / report.iloc[0])[["first", "repeat"]].round(1).to_dict())


if __name__ == "__main__":
    main()
