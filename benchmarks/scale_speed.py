"""One process on one core beside two on a core each, and the cost of a checkpoint. Linux only.

python benchmarks/scale_speed.py [scale]
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from structural import choice, counterfactual, datasets, forests

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from distributed_pair import Pair, alone, nodes_of

MIXED = choice.MixedLogit("price + quality", random={"price": "-lognormal", "quality": "normal"})
TRUTH = {"log_mean[price]": 0.2, "log_sd[price]": 0.3, "quality": 0.7, "sd[quality]": 0.6}
INTERCEPTS = {"intercept[b]": 0.3, "intercept[c]": -0.4, "intercept[d]": 0.1}


def seconds(pair: Pair, *calls: Callable[[], Any]) -> float:
    began = time.perf_counter()
    pair.results(*calls)
    return time.perf_counter() - began


def compare(pair: Pair, job: str, whole: Callable[[], Any], *parts: Callable[[], Any]) -> None:
    """Repeat calls, with the time that it takes to send the data and the result. `int` leaves a process idle."""
    pair.results(*(parts or [whole]))
    two = seconds(pair, *(parts or [whole]))
    if parts:
        pair.results(partial(alone, whole), int)
    one = seconds(pair, partial(alone, whole), int)
    print(f"{job}: one process {one:.2f} s, two {two:.2f} s, {one / two:.2f}x", flush=True)


def main(scale: float, folder: Path) -> None:
    table = datasets.simulate_choices(MIXED, TRUTH | INTERCEPTS, users=int(4000 * scale))
    data = choice.ChoiceData.from_long(table, case="case", item="item", chosen="chosen", user="user", price="price")
    first, few = data.user_of_case % 2 == 0, data.of_cases(data.user_of_case < 400 * scale)
    with Pair(folder) as pair:
        pair.results(*(partial(os.sched_setaffinity, 0, {core}) for core in sorted(os.sched_getaffinity(0))[:2]))
        fits = [partial(MIXED.fit, own, "mle", simulations=200) for own in (data, *map(data.of_cases, (first, ~first)))]
        compare(pair, "Users", *fits)
        compare(pair, "Chains", sample := partial(choice.Logit("price + quality").fit, few, draws=500))
        saved = seconds(pair, partial(sample, checkpoint=folder / "run"))
        print(f"Chains with a checkpoint: two {saved:.2f} s", flush=True)
        rise = counterfactual.PriceChange(relative={"a": 0.1})
        compare(pair, "Draws", partial(counterfactual.evaluate, pair.results(sample)[0], rise, at=data, draws=200))
        rows = table[: int(10_000 * scale)]
        grow = partial(forests.RegressionForest(trees=500).fit, rows, outcome="chosen", covariates=["price", "quality"])
        compare(pair, "Trees", partial(nodes_of, grow))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(float(sys.argv[1]) if sys.argv[1:] else 1.0, Path(name))
