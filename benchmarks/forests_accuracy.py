"""Error and coverage of the forests beside R's grf, on the same simulated data, each with its defaults.

    python benchmarks/forests_accuracy.py --rscript PATH --keep FOLDER

grf's predictions are kept in FOLDER and reused.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm

from structural.datasets.heterogeneous import simulate_effects

ROWS, TREES = 2000, 2000
# name: the design, the number of features, the kind of forest
CASES = {
    "confounding": ("confounded", 10, "causal"),
    "no effect": ("no_effect", 10, "causal"),
    "instrument": ("instrument", 10, "instrumental"),
    "discrete features": ("discrete", 10, "causal"),
    "quantiles": ("spread", 10, "quantile"),
    "regression": ("smooth", 10, "regression"),
    "48 noise features": ("randomized", 50, "causal"),
    "continuous treatment": ("continuous", 10, "causal"),
    "three arms": ("arms", 10, "arms"),
    "local linear": ("smooth", 10, "local_linear"),
}


def tables(case: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    design, features, _ = CASES[case]
    table = simulate_effects(design=design, rows=ROWS + 500, covariates=features, seed=seed)
    return table[:ROWS], table[ROWS:]


def truth(kind: str, test: pd.DataFrame) -> np.ndarray:
    if kind == "quantile":
        return np.concatenate([test["mean"] + test["scale"] * norm.ppf(level) for level in (0.1, 0.5, 0.9)])
    return test.filter(regex="^(effect|mean)").to_numpy().ravel("F")


def grf(case: str, seed: int, rscript: str, folder: Path) -> pd.DataFrame:
    answer = folder / f"{case}-{seed}.csv"
    if not answer.exists():
        files = [folder / "train.csv", folder / "test.csv"]
        for table, file in zip(tables(case, seed), files, strict=True):
            table.to_csv(file, index=False)
        script = Path(__file__).with_name("forests_grf.R")
        subprocess.run([rscript, script, CASES[case][2], *files, answer, str(TREES), "1"], check=True)
    return pd.read_csv(answer)


def ours(case: str, seed: int) -> pd.DataFrame:
    from structural import forests

    (train, test), kind = tables(case, seed), CASES[case][2]
    roles = {"outcome": "y", "covariates": list(train.filter(regex="^x")), "progress": False}
    if kind == "instrumental":
        fit = forests.InstrumentalForest(trees=TREES).fit(train, treatment="w", instrument="z", **roles)
    elif kind in ("causal", "arms"):
        fit = forests.CausalForest(trees=TREES).fit(train, treatment="w", **roles)
    else:
        fit = (forests.QuantileForest if kind == "quantile" else forests.RegressionForest)(TREES).fit(train, **roles)
    answer = fit.predict(test, progress=False, **({"linear": True} if kind == "local_linear" else {}))
    return pd.DataFrame({name: answer[name].to_numpy().ravel("F") for name in ("estimate", "std_error")})


def grade(answer: pd.DataFrame, true: np.ndarray) -> dict[str, float]:
    error, std_error = answer["estimate"] - true, answer["std_error"]
    covered = (error.abs() <= 1.96 * std_error).where(std_error.notna()).mean()
    return {"rmse": np.sqrt((error**2).mean()), "coverage": covered, "std_error": std_error.mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--only-grf", action="store_true")
    options = parser.parse_args()
    options.keep.mkdir(exist_ok=True)
    rows = []
    for seed in range(options.repeats):
        for case in options.cases:
            true = truth(CASES[case][2], tables(case, seed)[1])
            rows.append({"case": case, "by": "grf"} | grade(grf(case, seed, options.rscript, options.keep), true))
            if not options.only_grf:
                rows.append({"case": case, "by": "structural"} | grade(ours(case, seed), true))
    print(pd.DataFrame(rows).groupby(["case", "by"], sort=False).mean().unstack().round(3).to_string())


if __name__ == "__main__":
    main()
