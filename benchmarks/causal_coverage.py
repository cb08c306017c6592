"""How often 95% intervals hold the truth, over simulated data sets.

python benchmarks/causal_coverage.py [CASE ...] [--sets N]
python benchmarks/causal_coverage.py airline [--sets N]     # Deep IV's error and coverage, beside 2SLS and the sieve
"""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from structural import DataError, StructuralWarning, causal, datasets


def adjusted(
    estimator: Callable[..., Any], design: str, rows: int, columns: int, **options: Any
) -> Callable[[int], Any]:
    def run(seed: int) -> Any:
        table = datasets.simulate_confounding(rows, columns, design=design, seed=seed)
        if estimator in (causal.double_selection, causal.partially_linear):
            # These assume one effect for all.
            table["y"] += table["w"] * (1 - table["effect"])
        return estimator(table, outcome="y", treatment="w", covariates=list(table.columns[:columns]), **options)

    return run


def clustered(seed: int) -> Any:
    """Forty stores each take the treatment whole, more often if they are large, and share a shock."""
    generator = np.random.default_rng([seed, 2])
    table = datasets.simulate_confounding(2000, 10, design="linear", seed=seed)
    store, (size, shock, luck) = generator.integers(40, size=len(table)), generator.standard_normal((3, 40))
    treated = 1.0 * (0.4 * size + luck > 0)[store]
    outcome = table["y"] + (treated - table["w"]) * table["effect"] + (size + 0.5 * shock)[store]
    table = table.assign(w=treated, y=outcome, size=size[store], store=store)
    covariates = [*table.columns[:10], "size"]
    return causal.aipw(table, outcome="y", treatment="w", covariates=covariates, cluster="store", learner="lasso")


def instrumented(rows: int, strength: float, seed: int, *, noise: int = 0, cells: int = 2) -> pd.DataFrame:
    """The effect of `d` is 1. Errors are heteroskedastic, and share a shock within each of 50 groups."""
    generator = np.random.default_rng(seed)
    group, cell = generator.integers([[50], [cells]], size=(2, rows))
    x, z, shock, own = generator.standard_normal((4, rows))
    group_z, group_shock = generator.standard_normal((2, 50))[:, group]
    pull = z if cells == 2 else generator.standard_normal(cells)[cell]
    dose = strength * pull + x + shock
    error = 0.8 * shock + 0.6 * own * (0.5 + np.abs(z))
    table = pd.DataFrame({"x": x, "z": z, "d": dose, "y": dose + x + error, "group": group, "cell": cell})
    table["grouped_z"], table["grouped_d"] = z + group_z, dose + strength * group_z
    table["grouped_y"] = table["grouped_d"] + x + error + group_shock
    return table.join(pd.DataFrame(generator.standard_normal((rows, noise))).add_prefix("n"))


def complied(seed: int) -> Any:
    table = datasets.simulate_confounding(2000, 10, design="linear", seed=seed)
    kind = np.random.default_rng([seed, 1]).standard_normal(len(table))
    taken = np.where(np.abs(kind) < 0.8, table["w"], kind > 0)
    table = table.assign(taken=taken, y=table["y"] + (taken - table["w"]) * table["effect"] + kind)
    roles = {"outcome": "y", "treatment": "taken", "instruments": "w", "covariates": list(table.columns[:10])}
    return causal.late(table, **roles, learner="lasso")


def selected(seed: int) -> Any:
    controls, instruments = (" + ".join(f"n{k}" for k in range(start, 400, 2)) for start in (0, 1))
    formula = f"y ~ x + {controls} + [d ~ z + {instruments}]"
    return causal.iv(instrumented(300, 1.0, seed, noise=400), formula, select="both")


CASES: dict[str, Callable[[int], Any]] = {
    "aipw-nonlinear": adjusted(causal.aipw, "nonlinear", 2000, 10),
    "aipw-repeated": adjusted(causal.aipw, "linear", 500, 10, learner="lasso", repeats=3),
    "aipw-wide": adjusted(causal.aipw, "linear", 1000, 500, learner="lasso"),
    "aipw-clustered": clustered,
    "partially-linear": adjusted(causal.partially_linear, "linear", 1000, 10, learner="lasso"),
    "ipw": adjusted(causal.ipw, "linear", 2000, 10),
    "matching": adjusted(causal.matching, "linear", 2000, 10),
    "double-selection-wide": adjusted(causal.double_selection, "linear", 400, 500),
    "balancing-wide": adjusted(causal.residual_balancing, "linear", 1000, 500),
    "outcome-forest": adjusted(causal.outcome_model, "nonlinear", 2000, 10),
    "outcome-bart": adjusted(causal.outcome_model, "nonlinear", 1000, 10, model="bart"),
    "late": complied,
    "iv": lambda seed: causal.iv(instrumented(1000, 0.5, seed), "y ~ x + [d ~ z]"),
    "iv-weak": lambda seed: causal.iv(instrumented(1000, 0.05, seed), "y ~ x + [d ~ z]"),
    "iv-clustered": lambda seed: causal.iv(
        instrumented(1000, 0.5, seed), "grouped_y ~ x + [grouped_d ~ grouped_z]", cluster="group"
    ),
    "iv-many-weak": lambda seed: causal.iv(instrumented(3000, 0.15, seed, cells=200), "y ~ x + [d ~ C(cell)]"),
    "iv-selected-wide": selected,
}


def coverage(name: str, sets: int) -> None:
    rows, in_set, refused = [], [], 0
    for seed in range(sets):
        try:
            fit = CASES[name](seed)
        except DataError:
            refused += 1
            continue
        rows.append(fit.summary().iloc[0])
        if "weak" in name:
            in_set.append(any(lower <= 1 <= upper for lower, upper in fit.anderson_rubin()))
    table = pd.DataFrame(rows)
    covered = ((table["lower"] <= 1) & (table["upper"] >= 1)).mean()
    spread = f"sd {table['estimate'].std():.3f}, median error {table['std_error'].median():.3f}"
    bias = table["estimate"].median() - 1
    print(f"{name}: {covered:.1%} of {len(table)}; bias {bias:+.3f}, {spread}; {refused} refused", flush=True)
    if in_set:
        print(f"{name}: the Anderson-Rubin set itself covers {np.mean(in_set):.1%}", flush=True)


def airline(sets: int) -> None:
    roles = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}
    contestants = [("Deep IV", causal.DeepIV(), rows) for rows in (1000, 5000, 20_000)]
    contestants += [("Deep IV, split", causal.DeepIV(intervals="split"), 5000)]
    contestants += [(f"Sieve of degree {degree}", causal.SieveIV(degree), 5000) for degree in (1, 2, 3)]
    for name, model, rows in contestants:
        errors, covered = [], []
        for seed in range(100, 100 + sets):
            test = datasets.simulate_airline(test=True, seed=1000 + seed)
            options = {"seed": seed, "progress": False} if isinstance(model, causal.DeepIV) else {}
            predicted = model.fit(datasets.simulate_airline(rows, seed=seed), **roles, **options).predict(test)
            errors.append(np.mean((predicted["estimate"] - test["truth"]) ** 2))
            covered.append(test["truth"].between(predicted["lower"], predicted["upper"]).mean())
        words = f"MSE {np.mean(errors):.3f} (at most {max(errors):.3f}), coverage {np.mean(covered):.1%}"
        print(f"{name}, {rows:,} rows: {words}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join([*CASES, "airline"]))
    parser.add_argument("--sets", type=int, help="500 by default, and 10 for airline")
    options = parser.parse_args()
    warnings.simplefilter("ignore", StructuralWarning)
    for name in options.cases:
        airline(options.sets or 10) if name == "airline" else coverage(name, options.sets or 500)


if __name__ == "__main__":
    main()
