"""Race the average-effect and IV estimators against DoubleML and pyfixest.

    python benchmarks/causal_speed.py [JOB ...] [--peer-python PATH] [--data FOLDER] [--runs N]

Each contestant runs in a fresh process. The clock starts with the data frame in memory and the libraries imported.
PATH is a Python that has doubleml and pyfixest. FOLDER holds ak80.csv.xz, from the R package ManyIV.
"""

import argparse
import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import in_fresh_process, measure

JOBS = {
    "aipw": "AIPW, 100,000 x 50, lasso outcome and logit propensity",
    "aipw-lasso": "The same with a cross-validated lasso logit",
    "absorbed": "2SLS, 1M rows, two absorbed effects, clustered",
    "birth": "Quarter of birth, 1,523 instruments",
    "small": "2SLS on 3,010 rows",
    "default": "AIPW with the default learners, 100,000 x 50",
    "deep": "Deep IV, 5,000 rows",
}
RACED = ("aipw", "aipw-lasso", "absorbed")
COVARIATES = [f"x{k}" for k in range(50)]


def confounded(rows: int = 100_000) -> pd.DataFrame:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.standard_normal((rows, 50)), columns=COVARIATES)
    index = table.to_numpy() @ np.arange(1.0, 51) ** -2
    treated = 1.0 * (generator.logistic(size=rows) < index)
    return table.assign(w=treated, y=index + treated * (1 + table["x0"] / 2) + generator.standard_normal(rows))


def instrumented(rows: int = 1_000_000) -> pd.DataFrame:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.standard_normal((rows, 7)), columns=[*COVARIATES[:5], "z1", "z2"])
    table["f1"], table["f2"] = generator.integers([[10_000], [1000]], size=(2, rows))
    effects = generator.standard_normal(10_000)[table["f1"]] + generator.standard_normal(1000)[table["f2"]]
    controls, (shock, noise) = table[COVARIATES[:5]].sum(axis=1), generator.standard_normal((2, rows))
    table["z1"] += effects / 2
    table["d"] = 0.5 * table["z1"] + 0.3 * table["z2"] + 0.2 * controls + effects + shock
    return table.assign(y=table["d"] + 0.1 * controls + effects + shock / 2 + noise)


def ours(job: str, folder: Path) -> Callable[[], dict[str, float]]:
    from structural import causal, datasets

    fit: Callable[[], Any]
    if job == "absorbed":
        formula = "y ~ x0 + x1 + x2 + x3 + x4 + [d ~ z1 + z2]"
        fit = functools.partial(causal.iv, instrumented(), formula, absorb=["f1", "f2"], cluster="f1")
    elif job == "birth":
        table = pd.read_csv(folder / "ak80.csv.xz")
        fit = functools.partial(causal.iv, table, "lwage ~ [education ~ qob:C(yob):sob]", absorb="yob:sob")
    elif job == "small":
        fit = functools.partial(causal.iv, datasets.load("schooling"), "lwage ~ exper + black + [educ ~ nearc4]")
    elif job == "deep":
        roles = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}
        fit = functools.partial(causal.DeepIV().fit, datasets.simulate_airline(), **roles, progress=False)
    else:
        learners = {"aipw": ("lasso", "logit"), "aipw-lasso": ("lasso", "lasso"), "default": ("auto", "auto")}[job]
        options = dict(zip(("learner", "treatment_learner"), learners, strict=True), progress=False)
        fit = functools.partial(causal.aipw, confounded(), outcome="y", treatment="w", covariates=COVARIATES, **options)
    return lambda: fit().summary().iloc[0, :2].to_dict()


def peer(job: str, folder: Path) -> Callable[[], dict[str, float]]:
    if job == "absorbed":
        import pyfixest

        table = instrumented()

        def run() -> dict[str, float]:
            fit = pyfixest.feols("y ~ x0 + x1 + x2 + x3 + x4 | f1 + f2 | d ~ z1 + z2", table, vcov={"CRV1": "f1"})
            return {"estimate": float(fit.coef()["d"]), "std_error": float(fit.se()["d"])}

        return run
    import doubleml
    from sklearn.linear_model import LassoCV, LogisticRegression, LogisticRegressionCV

    table, logit = confounded(), LogisticRegression() if job == "aipw" else LogisticRegressionCV()

    def run_doubleml() -> dict[str, float]:
        fit = doubleml.DoubleMLIRM(doubleml.DoubleMLData(table, "y", "w", COVARIATES), LassoCV(), logit).fit()
        return {"estimate": float(fit.coef[0]), "std_error": float(fit.se[0])}

    return run_doubleml


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--peer-python", help="leave out to time structural alone")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--runs", type=int, default=3, help="report the median of this many processes")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        warnings.simplefilter("ignore")
        run = (ours if options.contestant == "structural" else peer)(options.jobs[0], options.data)
        return measure(run, repeat=options.jobs[0] not in ("default", "aipw-lasso"))
    for job in options.jobs:
        if job == "birth" and not (options.data / "ak80.csv.xz").exists():
            print(f"\n{JOBS[job]}: skipped, because --data has no ak80.csv.xz")
            continue
        pythons = {"structural": sys.executable} | ({"peer": options.peer_python} if job in RACED else {})
        arguments = __file__, job, "--data", options.data, "--contestant"
        report = pd.DataFrame(
            {
                who: in_fresh_process(*arguments, who, runs=options.runs, python=path)
                for who, path in pythons.items()
                if path
            }
        ).T
        print(f"\n{JOBS[job]}\n{report.round(4).to_string()}", flush=True)
        if len(report) > 1:
            print(f"speed: {report['first'].iloc[1] / report['first'].iloc[0]:.2f}x")


if __name__ == "__main__":
    main()
