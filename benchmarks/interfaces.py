"""Time what users call, on shapes that nothing was tuned to: python benchmarks/interfaces.py [SHAPE ...]

Each line is one call in a running process: the first time, the repeat, and the process's peak memory so far.
"""

import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import structural
from structural import choice, datasets
from structural import counterfactual as cf

MIXED = choice.MixedLogit("price + quality", {"price": "-lognormal", "quality": "normal"})
# name: (model, method, items, users, cases per user)
SHAPES = {
    "small": (MIXED, "mcmc", 3, 60, 6),
    "many-users": (MIXED, "mcmc", 4, 5000, 10),
    "one-case-each": (MIXED, "mcmc", 4, 3000, 1),
    "many-items": (choice.Logit("price + quality"), "mle", 200, 2000, 10),
    "many-items-mixed": (MIXED, "mle", 30, 500, 10),
    "many-cases": (choice.Logit("price + quality | income"), "mle", 5, 20_000, 10),
}


def timed(name: str, call: Callable[[], Any]) -> Any:
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    print(f"  {name:28s} {seconds[0]:7.2f} s {seconds[1]:7.2f} s {peak:6.2f} GB", flush=True)
    return result


def run(shape: str) -> None:
    model, method, count, users, cases = SHAPES[shape]
    items = [f"item{index}" for index in range(count)]
    truth = {"log_mean[price]": 0.6, "log_sd[price]": 0.25, "sd[quality]": 0.5} if model is MIXED else {"price": -1.8}
    truth |= {"quality": 0.5} | {f"intercept[{item}]": 4 - np.log(count) for item in items}
    truth |= {f"income[{item}]": 0.1 for item in items if "income" in model.formula}
    table = datasets.simulate_choices(model, truth, items=items, users=users, cases=cases, outside="none")
    roles = {"case": "case", "item": "item", "chosen": "chosen", "user": "user", "price": "price", "outside": "none"}
    supply = cf.Bertrand({item: index for index, item in enumerate(items)})

    print(f"{shape}: {type(model).__name__} by {method}; {count} items, {users:,} users, {cases} cases each")
    data = timed("from_long", lambda: choice.ChoiceData.from_long(table, **roles))
    fit = timed("fit", lambda: model.fit(data, method, progress=False))
    timed("predict", fit.predict)
    timed("elasticities", fit.elasticities)
    timed("elasticities, 200 draws", lambda: fit.elasticities(draws=200).summary())
    timed("price change, 1,000 draws", lambda: cf.evaluate(fit, cf.PriceChange(relative=0.1), progress=False))
    timed("merger, 200 draws", lambda: cf.evaluate(fit, cf.Merger(0, 1), supply=supply, draws=200, progress=False))
    timed(
        "optimal price, 200 draws", lambda: cf.optimal_prices(fit, items[:1], {items[0]: 1}, draws=200, progress=False)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit"
        timed("save and load", lambda: (structural.save(fit, path), structural.load(path)))
    for problem in fit.diagnostics().problems:
        print(f"  problem: {problem}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", structural.StructuralWarning)
    for name in sys.argv[1:] or SHAPES:
        run(name)
