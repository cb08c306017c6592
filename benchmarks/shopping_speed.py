"""The nested factorization against bemb on the Complete Journey panel, and on simulated panels of up to 10M purchases.

python benchmarks/shopping_speed.py journey [PYTHON_WITH_BEMB]
python benchmarks/shopping_speed.py scale [USERS ...]
python benchmarks/shopping_speed.py large USERS [MOST_EPOCHS]
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import in_fresh_process, measure

import structural
from structural import datasets, shopping
from structural.inference import Settings
from structural.numerics.precision import in_float64

JOURNEY = shopping.NestedFactorization(controls=["mailer", "display"])


def export(data: shopping.ShoppingData, path: Path) -> None:
    """The arrays that the fit itself sees. Purchases by users with no training trip are left out."""
    problem = JOURNEY.problem(data, Settings())
    train, arrays = problem.inputs, {}
    for name, inputs in (("train", train), ("test", problem.design.inputs(data.test))):
        user = inputs.user_rows[inputs.panel.purchase_user]
        columns = {"user": user, "item": inputs.panel.purchase_item, "period": inputs.panel.purchase_period}
        arrays |= {f"{name}_{key}": values[user >= 0] for key, values in columns.items()}
    offers = {
        "price": train.price_term,
        "controls": train.controls.transpose(1, 2, 0),
        "available": train.panel.available,
    }
    np.savez(path, users=len(train.panel.users), category=train.panel.category_of_item, **offers, **arrays)


def journey(peer: str | None = None) -> None:
    data = datasets.complete_journey()
    fit = JOURNEY.fit(data, progress=False)
    print(data, fit.score(data.test).round(4).to_dict(), sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        structural.save(fit, saved := Path(folder) / "fit.structural")
        for job in ("item_stage", "both_stages"):
            print(job, in_fresh_process(__file__, job, saved, runs=1))
        if peer:
            export(data, arrays := Path(folder) / "panel.npz")
            print("bemb", in_fresh_process(Path(__file__).with_name("shopping_bemb.py"), arrays, python=peer))


def item_stage(saved: str) -> None:
    data = structural.load(saved).data

    @in_float64
    def run() -> None:
        JOURNEY.problem(data, Settings(progress=False)).fit_items(np.random.default_rng(0))

    measure(run)


def both_stages(saved: str) -> None:
    data = structural.load(saved).data
    measure(lambda: JOURNEY.fit(data, progress=False) and None)


def scale(*users: str) -> None:
    for count in users or ("10000", "30000"):
        print(f"{int(count):,} users", in_fresh_process(__file__, "large", count, "4"))


def large(users: str, epochs: str | None = None) -> None:
    """5,000 items in 250 categories, and about 100 purchases on 30 trips for each user."""
    data = datasets.simulate_shopping(int(users), 250, 20, 52, trips=30, purchase_rate=0.0136)

    def run() -> dict[str, float]:
        began = time.perf_counter()
        fit = shopping.NestedFactorization(controls=["mailer"]).fit(data, max_steps=epochs and int(epochs))
        found = {
            "purchases": len(data.purchases),
            "seconds": time.perf_counter() - began,
            "converged": "not converged" not in fit.diagnostics(),
        }
        estimates = fit.summary()["estimate"]
        found |= {f"{stage}_epochs": len(trace) for stage, trace in fit.traces.items()}
        return (
            found
            | {f"{stage}_epoch_seconds": float(trace["seconds"].median()) for stage, trace in fit.traces.items()}
            | {"mailer": estimates["mailer"], "lambda": estimates.filter(like="lambda").mean()}
        )

    measure(run, repeat=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore", structural.StructuralWarning)
    jobs = {job.__name__: job for job in (journey, scale, item_stage, both_stages, large)}
    jobs[sys.argv[1] if sys.argv[1:] else "journey"](*sys.argv[2:])
