"""Causal forests beside R's grf, and policy trees, each timed in a fresh process.

    python benchmarks/forests_speed.py --rscript PATH [--cases small medium large] [--only grf|structural]

A fit includes its nuisance forests, and out-of-bag effects with their intervals. Prediction is for 10,000 new rows,
with intervals. Where grf grows fewer than 2,000 trees, its times are scaled to 2,000 in proportion.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import in_fresh_process, measure

TREES, NEW_ROWS = 2000, 10_000
# name: rows, features, grf's trees
FORESTS = {"small": (2000, 10, 2000), "medium": (20_000, 20, 400), "large": (200_000, 20, 64)}
# name: rows, features, depth
POLICIES = {"depth2": (10_000, 10, 2), "depth3": (300, 5, 3)}


def tables(case: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    from structural.datasets import simulate_effects

    rows, features = FORESTS[case][:2]
    table = simulate_effects(rows=rows + NEW_ROWS, covariates=features)
    return table[:rows], table[rows:]


def policy_scores(rows: int, features: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng([0, rows, features])
    x = rng.random((rows, features))
    means = np.c_[np.zeros(rows), x[:, 0] + x[:, 1] - 1, np.sin(2 * np.pi * x[:, 2]) * x[:, 0]]
    return pd.DataFrame(x).add_prefix("x"), pd.DataFrame(means + 2 * rng.normal(size=means.shape), columns=[*"abc"])


def time_forest(case: str) -> None:
    from structural.forests import CausalForest

    (train, test), model = tables(case), CausalForest(TREES)

    def run() -> dict[str, float]:
        began = time.perf_counter()
        fit = model.fit(train, outcome="y", treatment="w", covariates=list(train.filter(regex="^x")), progress=False)
        fit.predict()
        fitted = time.perf_counter()
        error = fit.predict(test, progress=False)["estimate"] - test["effect"]
        seconds.append((fitted - began, time.perf_counter() - fitted))
        return {"fit": seconds[0][0], "predict": seconds[0][1], "rmse": float(np.sqrt((error**2).mean()))}

    seconds: list[tuple[float, float]] = []
    measure(run, repeat=case in ("small", "medium"))


def time_policy(case: str) -> None:
    from structural.policy import PolicyTree

    features, scores = policy_scores(*POLICIES[case][:2])
    measure(lambda: {"reward": PolicyTree(POLICIES[case][2]).fit(features, scores, progress=False).reward})


def ours(case: str) -> dict[str, float]:
    found = in_fresh_process(__file__, "--run", case, runs=3 if case in ("small", "depth2", "depth3") else 1)
    if case in FORESTS:
        first = found.pop("first")
        if "repeat" in found:
            found["repeat"] -= first - found["fit"]
    return found


def grf(case: str, rscript: str) -> dict[str, float]:
    trees, (train, test) = FORESTS[case][2], tables(case)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / name for name in ("train.csv", "test.csv", "answer.csv")]
        train.to_csv(files[0], index=False)
        test.to_csv(files[1], index=False)
        script = Path(__file__).with_name("forests_grf.R")
        subprocess.run([rscript, script, "causal", *files, str(trees), str(os.cpu_count()), "intervals"], check=True)
        seconds = pd.read_csv(files[2]).iloc[0] * TREES / trees
    fit = seconds["fit_seconds"] + seconds["interval_seconds"]
    return {"fit": fit, "fit_without_intervals": seconds["fit_seconds"], "predict": seconds["predict_seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--cases", nargs="+", default=[*FORESTS, *POLICIES], choices=[*FORESTS, *POLICIES])
    parser.add_argument("--only", choices=["grf", "structural"])
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return (time_forest if options.run in FORESTS else time_policy)(options.run)
    for case in options.cases:
        results = {} if options.only == "grf" else {"structural": ours(case)}
        if options.only != "structural" and case in FORESTS:
            results["grf"] = grf(case, options.rscript)
        for name, found in results.items():
            print(f"{case:13}{name:11}", *(f"{key} {value:.9g}" for key, value in found.items()), sep="  ")
        sys.stdout.flush()
    return None


if __name__ == "__main__":
    main()
