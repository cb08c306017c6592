"""Race the choice models against xlogit and bayesm.

    python benchmarks/choice_speed.py [JOB ...] [--data FOLDER] [--rscript PATH] [--runs N]

Each contestant runs in a fresh process, one at a time. The clock starts with the data frame in memory and the
libraries imported, and covers checking the data, compiling, fitting and standard errors. Peak memory is the whole
process's. FOLDER holds electricity.csv (from R's mlogit) and camera.csv (from R's bayesm, in long form).
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from harness import in_fresh_process, measure

HERE = Path(__file__).parent
ELECTRICITY = ["pf", "cl", "loc", "wk", "tod", "seas"]
CAMERA = ["canon", "sony", "nikon", "panasonic", "pixels", "zoom", "video", "swivel", "wifi", "price"]
JOBS = {
    "panel": "Panel mixed logit, 5,000 people",
    "electricity": "Panel mixed logit, Electricity, 600 draws",
    "large": "Conditional logit, 1M choices x 10 x 10",
    "camera": "Hierarchical logit on camera",
    "yogurt": "Logit on Yogurt by MLE",
}
SIMULATIONS = {"panel": 100, "electricity": 600}


def simulated_panel(people: int, periods: int, items: int, features: int, spread: float) -> pd.DataFrame:
    """Standard normal features, and normal tastes whose means run evenly from -1 to 1."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(people, periods * items, features))
    tastes = np.linspace(-1, 1, features) + spread * rng.normal(size=(people, features))
    utility = (values @ tastes[..., None]).reshape(-1, items) + rng.gumbel(size=(people * periods, items))
    table = pd.DataFrame(values.reshape(-1, features)).add_prefix("x")
    table["chosen"] = (utility == utility.max(axis=1, keepdims=True)).ravel().astype(int)
    table["case"], table["item"] = np.divmod(np.arange(len(table)), items)
    table["user"] = table["case"] // periods
    return table


def workload(job: str, folder: Path) -> pd.DataFrame:
    """The job's data in long form: features, then `chosen`, `case`, `item` and `user`."""
    if job == "panel":
        return simulated_panel(5000, 10, 4, 6, 0.5)
    if job == "large":
        return simulated_panel(100_000, 10, 10, 10, 0.0)
    if job == "camera":
        table = pd.read_csv(folder / "camera.csv")
        case = table.groupby(["id", "task"]).ngroup()
        return table[CAMERA].assign(chosen=table["choice"], case=case, item=table["alt"], user=table["id"])
    from structural import choice, datasets

    if job == "electricity":
        data = choice.ChoiceData.from_wide(pd.read_csv(folder / "electricity.csv"), chosen="choice", user="id", sep="")
        return data.to_long()[[*ELECTRICITY, "chosen", "case", "item", "user"]]
    table = choice.ChoiceData.from_wide(datasets.load("yogurt"), chosen="choice", user="id").to_long()
    brands = pd.get_dummies(table["item"], drop_first=True, dtype=float)
    return (
        table[["price", "feat"]]
        .join(brands)
        .join(table[["chosen", "case"]])
        .assign(item=table["item"].factorize()[0], user=table["user"])
    )


def ours(job: str, table: pd.DataFrame) -> Callable[[], dict[str, float]]:
    from numpyro.distributions import InverseWishart, Normal

    from structural import StructuralWarning, choice

    warnings.simplefilter("ignore", StructuralWarning)
    features = list(table.columns[:-4])
    formula, normals = " + ".join(features) + " | 0", dict.fromkeys(features, "normal")

    def run() -> dict[str, float]:
        data = choice.ChoiceData.from_long(table, case="case", item="item", chosen="chosen", user="user")
        if job == "camera":
            priors = {"covariance": InverseWishart(13.0, 13 * np.eye(10))} | dict.fromkeys(features, Normal(0, 30))
            fit = choice.MixedLogit(formula, normals, correlated=True, priors=priors).fit(data, progress=False)
            return {"ess": float(fit.summary().loc[features, "ess"].min())}
        if job == "yogurt":
            model: choice.ChoiceModel = choice.Logit("price + feat")
        else:
            model = choice.MixedLogit(formula, normals) if job in SIMULATIONS else choice.Logit(formula)
        fit = model.fit(data, "mle", simulations=SIMULATIONS.get(job, 500), progress=False)
        fit.summary()
        return {"log_likelihood": fit.log_likelihood}

    return run


def xlogit(job: str, table: pd.DataFrame) -> Callable[[], dict[str, float]]:
    from xlogit import MixedLogit, MultinomialLogit

    features = list(table.columns[:-4])

    def run() -> dict[str, float]:
        shared = {"X": table[features], "y": table["chosen"], "varnames": features, "verbose": 0}
        shared |= {"alts": table["item"], "ids": table["case"]}
        if job in SIMULATIONS:
            model = MixedLogit()
            model.fit(**shared, panels=table["user"], randvars=dict.fromkeys(features, "n"), n_draws=SIMULATIONS[job])
        else:
            model = MultinomialLogit()
            model.fit(**shared, skip_std_errs=job == "large")
        return {"log_likelihood": float(model.loglikelihood)}

    return run


def contest(who: str, job: str, folder: Path) -> None:
    """Run inside the contestant's own process."""
    names = json.loads((folder / "columns.json").read_text())
    table = pd.DataFrame({name: np.load(folder / f"{name}.npy") for name in names}, copy=False)
    measure({"structural": ours, "xlogit": xlogit}[who](job, table), repeat=who == "structural")


def bayesm(rscript: str, folder: Path) -> dict[str, float]:
    """Two chains at once, so that bayesm has both cores too."""
    from structural.inference.convergence import mixing

    files = [folder / f"chain{seed}.csv" for seed in (1, 2)]
    commands = [[rscript, str(HERE / "camera_bayesm.R"), str(seed), str(file)] for seed, file in enumerate(files, 1)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    seconds, peaks = np.array([process.communicate()[0].split()[-2:] for process in processes], float).T
    ess = mixing(np.stack([pd.read_csv(file).to_numpy() for file in files]))[1].min()
    return {"first": seconds.max(), "ess": float(ess), "peak_gb": peaks.sum()}


def race(job: str, options: argparse.Namespace, folder: Path) -> None:
    table = workload(job, options.data)
    (folder / "columns.json").write_text(json.dumps(list(table.columns)))
    for name in table.columns:
        np.save(folder / f"{name}.npy", table[name].to_numpy())
    del table

    def contestant(who: str) -> dict[str, float]:
        return in_fresh_process(__file__, job, "--contestant", who, "--data", folder, runs=options.runs)

    results = {"structural": contestant("structural")}
    if job == "camera" and options.rscript and not options.alone:
        results["bayesm"] = bayesm(options.rscript, folder)
    elif job != "camera" and not options.alone:
        results["xlogit"] = contestant("xlogit")
    report = pd.DataFrame(results).T
    speed = report.get("ess", 1.0) / report["first"]
    print(f"\n{JOBS[job]}\n{report.round(3).to_string()}")
    if len(report) > 1:
        memory = report["peak_gb"]
        print(f"speed: {speed.iloc[0] / speed.iloc[1]:.2f}x; memory: {memory.iloc[0] / memory.iloc[1]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, default=HERE.parent.parent / "shared" / "data")
    parser.add_argument("--rscript", default=shutil.which("Rscript"), help="an Rscript that has bayesm")
    parser.add_argument("--runs", type=int, default=3, help="report the median of this many processes")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        return contest(options.contestant, options.jobs[0], options.data)
    for job in options.jobs:
        if job in ("electricity", "camera") and not (options.data / f"{job}.csv").exists():
            print(f"\n{JOBS[job]}: skipped, because --data has no {job}.csv")
            continue
        with tempfile.TemporaryDirectory() as folder:
            race(job, options, Path(folder))


if __name__ == "__main__":
    main()
