"""How often the 95% intervals of the research designs cover a simulated truth.

    python benchmarks/designs_coverage.py [rd] [did] [synthetic] [--sets N] [--only WORDS ...]

Rows marked as tests give how often a true hypothesis survives at 5%.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from structural import StructuralWarning, causal
from structural.datasets import simulate_cutoff, simulate_factor_panel, simulate_rollout

PANEL = {"outcome": "y", "unit": "unit", "period": "period"}
Hits = dict[str, bool]


def covers(fit: Any, truth: float, row: int = 0) -> bool:
    lower, upper = fit.interval()
    return bool(lower[row] <= truth <= upper[row])


def cutoff(seed: int, rows: int, design: str = "sharp", clusters: int = 0, whole: bool = False, **options: Any) -> Hits:
    """With `whole`, a cluster's rows have neighbouring values of the running variable."""
    table, rng = simulate_cutoff(rows, design=design, seed=seed), np.random.default_rng([1, seed])
    if clusters:
        noisy = (table["x"] + 0.05 * rng.standard_normal(rows)).rank().to_numpy(int) - 1
        table["group"] = noisy * clusters // rows if whole else rng.integers(clusters, size=rows)
        table["y"] += 0.2 * rng.standard_normal(clusters)[table["group"]]
        options["cluster"] = "group"
    if design != "sharp":
        options |= {"treatment": "w", "kink": design == "kink"}
    fit = causal.rd(table, outcome="y", running="x", **options)
    return {"effect": covers(fit, 0.5)} | ({} if whole else {"density test": fit.density.p_value > 0.05})


def weak_cutoff(seed: int, jump: float = 0.1) -> Hits:
    table, reluctance = simulate_cutoff(2000, seed=seed), np.random.default_rng([1, seed]).random(2000)
    taken = 1.0 * (reluctance < 0.4 + jump * table["w"])
    table = table.assign(y=table["y"] + 0.5 * (taken - table["w"]) - reluctance, w=taken)
    fit = causal.rd(table, outcome="y", running="x", treatment="w")
    return {"interval": covers(fit, 0.5), "set": any(low <= 0.5 <= high for low, high in fit.anderson_rubin())}


def rounded_cutoff(seed: int) -> Hits:
    table = simulate_cutoff(5000, seed=seed)
    return {
        "effect": covers(
            causal.rd(table.assign(x=(np.floor(50 * table["x"]) + 0.5) / 50), outcome="y", running="x"), 0.5
        )
    }


def lee(seed: int) -> Hits:
    """The strongly curved design that Calonico, Cattaneo and Titiunik (2014) fit to Lee's elections."""
    rng = np.random.default_rng(seed)
    x = 2 * rng.beta(2, 4, 500) - 1
    below, above = [7.33, 21.54, 20.21, 7.18, 1.27, 0.48], [3.56, -9.01, 7.99, -3.0, 0.84, 0.52]
    y = np.where(x < 0, np.polyval(below, x), np.polyval(above, x)) + 0.1295 * rng.standard_normal(500)
    return {"effect": covers(causal.rd(pd.DataFrame({"x": x, "y": y}), outcome="y", running="x"), 0.04)}


def rollout(
    seed: int, cohorts: dict[int, int], size: int = 0, gaps: float = 0.0, lopsided: int = 0, **options: Any
) -> Hits:
    """With `size`, cohorts count clusters of so many units, which share a shock in each period."""
    counts = {start: count * max(size, 1) for start, count in cohorts.items()}
    table, rng = (
        simulate_rollout(counts, confounded="covariates" in options, seed=seed),
        np.random.default_rng([1, seed]),
    )
    if size:
        table["state"] = (table["unit"] - 1) // size
        table["y"] += 0.5 * rng.standard_normal((sum(cohorts.values()), 8))[table["state"], table["period"] - 1]
        options["cluster"] = "state"
    if "weight" in options:
        table["size"] = rng.lognormal(size=sum(counts.values()))[table["unit"] - 1]
    if lopsided:
        table["size"], options["weight"] = np.where(table["unit"] == 1, lopsided, 1), "size"
    # Equal effects make the truth the same whichever cohorts the sample holds.
    table["y"] += (table["effect"] > 0) - table["effect"]
    fit = causal.did(table[rng.random(len(table)) >= gaps], **PANEL, first_treated="first_treated", **options)
    study = fit.event_study()
    (lower, upper), truth = study.band(), np.array(study.names) >= 0
    hits = {"overall": covers(fit, 1), "first cohort": covers(fit.by_cohort(), 1)}
    return hits | {"band": ((lower <= truth) & (truth <= upper)).all(), "pre-trend test": fit.pre_trend_p_value > 0.05}


def factors(seed: int, estimator: str, units: int, treated: int, shift: float = 0.0) -> Hits:
    table = simulate_factor_panel(units, treated=treated, shift=shift, seed=seed)
    options = {"replications": 50} if treated > 1 else {}
    fit = getattr(causal, estimator)(table, **PANEL, treated=range(1, treated + 1), start=21, **options)
    return {"effect": covers(fit, 2)}


LARGE = {3: 100, 5: 100, 7: 100, 0: 200}
DESIGNS: dict[str, dict[str, Callable[[int], Hits]]] = {
    "rd": {
        "sharp, 2,000 rows": partial(cutoff, rows=2000),
        "sharp, 200 rows": partial(cutoff, rows=200),
        "covariate": partial(cutoff, rows=2000, covariates=["z"]),
        "fuzzy": partial(cutoff, rows=2000, design="fuzzy"),
        "fuzzy, weak": weak_cutoff,
        "fuzzy, F near 12": partial(weak_cutoff, jump=0.33),
        "kink": partial(cutoff, rows=5000, design="kink"),
        "100 mass points": rounded_cutoff,
        "10 clusters": partial(cutoff, rows=2000, clusters=10),
        "50 clusters": partial(cutoff, rows=2000, clusters=50),
        "50 clusters along the running variable": partial(cutoff, rows=2000, clusters=50, whole=True),
        "Lee, 500 rows": lee,
    },
    "did": {
        "500 units": partial(rollout, cohorts=LARGE),
        "covariate": partial(rollout, cohorts=LARGE, covariates=["x"]),
        "weights, a fifth of rows missing": partial(rollout, cohorts=LARGE, gaps=0.2, weight="size"),
        "cohorts of 5, 20 controls": partial(rollout, cohorts={3: 5, 5: 5, 7: 5, 0: 20}),
        "cohorts of 8, 25 controls, covariate": partial(rollout, cohorts={3: 8, 5: 8, 0: 25}, covariates=["x"]),
        "cohorts of 1, 30 controls": partial(rollout, cohorts={3: 1, 4: 1, 5: 1, 6: 1, 7: 1, 0: 30}),
        "cohorts of 10, none never treated": partial(rollout, cohorts={3: 10, 5: 10, 7: 10, 8: 10}),
        "12 clusters, 6 treated": partial(rollout, cohorts={3: 3, 6: 3, 0: 6}, size=10),
        "30 clusters, 3 treated": partial(rollout, cohorts={5: 3, 0: 27}, size=5),
        "lopsided weights of 39, 1 and 1": partial(rollout, cohorts={5: 3, 0: 40}, lopsided=39),
        "one treated unit": partial(rollout, cohorts={5: 1, 0: 30}),
    },
    "synthetic": {
        f"{estimator}, {treated} of {units}": partial(factors, estimator=estimator, units=units, treated=treated)
        for estimator in ("synthetic_control", "synthetic_did", "matrix_completion")
        for treated, units in ((1, 40), (1, 12), (4, 40), (15, 40))
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(DESIGNS))
    parser.add_argument("--sets", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=[""], help="designs whose names hold any of these")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", StructuralWarning)
    for family in arguments.families:
        for name, design in DESIGNS[family].items():
            if any(words in name for words in arguments.only):
                rates = pd.DataFrame([design(seed) for seed in range(arguments.sets)]).mean()
                print(f"{family}, {name}:", "; ".join(f"{row} {rate:.1%}" for row, rate in rates.items()), flush=True)


if __name__ == "__main__":
    main()
