"""Peak memory of a default causal forest on 1,000,000 rows and 20 covariates.

    python benchmarks/forests_memory.py [--distinct 16] [--trees 2000]

Growing the trees takes most of a fit's time and little of its memory. With `--distinct`, each forest grows that many
and repeats them up to its full number. Every tree is still stored, filled and predicted from as in any fit, so the
memory is that of the full forest, but the time and the estimates are not.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import measure

from structural.datasets import simulate_effects
from structural.forests import CausalForest, grove


def repeating(grower: Callable[..., Any], distinct: int) -> Callable[..., Any]:
    def repeating_grower(*shapes: Any) -> Callable[..., Any]:
        program, grown = grower(*shapes), {}

        def grow(data: Any, plan: Any, limits: Any, first: np.int32, count: np.int32) -> Any:
            if (tree := first % distinct) not in grown:
                grown[tree] = program(data, plan, limits, tree, count)
            return grown[tree]

        return grow

    return repeating_grower


def fit_and_predict(table: Any, trees: int) -> dict[str, float]:
    covariates, began = list(table.filter(regex="^x")), time.perf_counter()
    fit = CausalForest(trees).fit(table, outcome="y", treatment="w", covariates=covariates)
    fit.predict()
    seconds = time.perf_counter() - began
    fit.predict(table[:10_000])
    fit.summary()
    return {"fit": seconds, "nodes": len(fit.trees.nodes), "cpu_seconds": time.process_time()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distinct", type=int)
    parser.add_argument("--trees", type=int, default=2000)
    options = parser.parse_args()
    if options.distinct:
        grove.grower = repeating(grove.grower, options.distinct)
    table = simulate_effects(rows=1_000_000, covariates=20)
    measure(lambda: fit_and_predict(table, options.trees), repeat=False)


if __name__ == "__main__":
    main()
