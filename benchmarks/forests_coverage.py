"""How often the 95% intervals of averages, projections, rankings and policy values cover the truth.

python benchmarks/forests_coverage.py [--datasets 200] [--cases ...]
"""

import argparse
import functools
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from structural import StructuralWarning, forests, policy
from structural.datasets import simulate_effects
from structural.results.estimate import Estimate

ROWS, TREES = 2000, 400
ROLES = {"outcome": "y", "treatment": "w", "covariates": [f"x{k}" for k in range(10)], "progress": False}
# A quantity's name, its estimate and row, and the truth.
Trials = Iterator[tuple[str, Estimate, int, float]]


@functools.cache
def population(design: str) -> pd.DataFrame:
    return simulate_effects(design=design, rows=200_000, seed=10**6)


def policy_trial(fit: forests.CausalFit | forests.InstrumentalFit, design: str, cost: float) -> Trials:
    learned, everyone = policy.from_forest(fit, features=["x0", "x1", "x5"], costs=cost), population(design)
    yield "policy's gain", learned, 1, np.mean((everyone["effect"] - cost) * learned.assign(everyone))


def confounded(seed: int) -> Trials:
    fit, everyone = forests.CausalForest(TREES).fit(simulate_effects(seed=seed), **ROLES), population("confounded")
    for estimand in ("ate", "att", "overlap"):
        yield estimand, fit.average_effect(estimand), 0, everyone["effect"].mean()
    yield "projection", fit.best_linear_projection(["x0"]), 1, np.polyfit(everyone["x0"], everyone["effect"], 1)[0]
    qini = np.cov(everyone["x0"], everyone["effect"])[0, 1]
    yield "qini", fit.rank_effect("x0"), 1, qini
    yield from policy_trial(fit, "confounded", 2.8)


def no_effect(seed: int) -> Trials:
    fit = forests.CausalForest(TREES).fit(simulate_effects(design="no_effect", seed=seed), **ROLES)
    yield "ate", fit.average_effect(), 0, 0.0
    yield "autoc", fit.rank_effect(), 0, 0.0


def clustered(seed: int) -> Trials:
    """Fifty clusters, each with its own covariates, and its own shock to the outcome and to the effect."""
    table, rng, cluster = (
        simulate_effects(design="no_effect", seed=seed),
        np.random.default_rng(seed),
        np.arange(ROWS) % 50,
    )
    table[["x0", "x1"]] = table[["x0", "x1"]].to_numpy()[cluster]
    table["y"] += rng.normal(size=50)[cluster] + table["w"] * rng.normal(size=50)[cluster]
    fit = forests.CausalForest(TREES).fit(table.assign(cluster=cluster), cluster="cluster", **ROLES)
    yield "ate", fit.average_effect(), 0, 0.0
    table["w"] = rng.permutation(np.arange(50) % 2)[cluster]
    table["y"] = table["x0"] + table["w"] + rng.normal(size=50)[cluster] + rng.standard_normal(ROWS)
    fit = forests.CausalForest(TREES).fit(table.assign(cluster=cluster), cluster="cluster", **ROLES)
    yield "ate of treating whole clusters", fit.average_effect(), 0, 1.0


def continuous(seed: int) -> Trials:
    fit = forests.CausalForest(TREES).fit(simulate_effects(design="continuous", seed=seed), **ROLES)
    yield "ate", fit.average_effect(), 0, population("continuous")["effect"].mean()


def uneven_dose(seed: int) -> Trials:
    """A price that varies four times as widely where its effect is a third as large."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((ROWS, 10))).add_prefix("x")
    effect, spread = np.where(table["x0"] > 0, [[-1.0], [2.0]], [[-3.0], [0.5]])
    price = 10 + spread * rng.standard_normal(ROWS)
    fit = forests.CausalForest(TREES).fit(table.assign(w=price, y=effect * price + rng.standard_normal(ROWS)), **ROLES)
    yield "ate", fit.average_effect(), 0, -2.0


def linear(seed: int) -> Trials:
    """Quality, the sum of three normal covariates, raises both price and sales, or the chance of treatment."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((ROWS, 10))).add_prefix("x")
    quality = table["x0"] + table["x1"] + table["x2"]
    price, treated = quality / 2 + rng.standard_normal(ROWS), quality / 2 > rng.logistic(size=ROWS)
    for name, w, y in (("ate of a price", price, 3 * quality - price), ("ate", treated, quality - treated)):
        fit = forests.CausalForest(TREES).fit(table.assign(w=w, y=y + rng.standard_normal(ROWS)), **ROLES)
        yield name, fit.average_effect(), 0, -1.0


def arms(seed: int) -> Trials:
    fit = forests.CausalForest(TREES).fit(simulate_effects(design="arms", seed=seed), **ROLES)
    for row, arm in enumerate("bc"):
        yield f"ate of {arm}", fit.average_effect(), row, 0.0


def instrument(seed: int) -> Trials:
    fit = forests.InstrumentalForest(TREES).fit(
        simulate_effects(design="instrument", seed=seed), instrument="z", **ROLES
    )
    for estimand in ("ate", "late"):
        yield estimand, fit.average_effect(estimand), 0, 1.0
    yield from policy_trial(fit, "instrument", 1.0)


CASES = {
    case.__name__: case
    for case in (confounded, no_effect, clustered, continuous, uneven_dose, linear, arms, instrument)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    options = parser.parse_args()
    warnings.simplefilter("ignore", StructuralWarning)
    for case in options.cases:
        rows = []
        for seed in range(options.datasets):
            for name, estimate, row, truth in CASES[case](seed):
                found = estimate.summary().iloc[row]
                covered = found["lower"] <= truth <= found["upper"]
                rows.append((name, covered, found["estimate"] - truth, found["std_error"]))
        trials = pd.DataFrame(rows, columns=[case, "coverage", "bias", "std_error"]).groupby(case, sort=False)
        print(trials.mean().assign(spread=trials["bias"].std()).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
