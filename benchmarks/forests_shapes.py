"""Time the forests' and policies' other calls, on shapes that nothing was tuned to.

python benchmarks/forests_shapes.py [names]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from forests_speed import policy_scores

from structural import forests, policy
from structural.datasets import simulate_effects


def timed(name: str, call: Callable[[], Any]) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    print(f"{name:72}{time.perf_counter() - wall:7.2f} s {time.process_time() - cpu:7.2f} CPU s", flush=True)
    return result


def roles(table: pd.DataFrame, **more: Any) -> dict[str, Any]:
    return {"outcome": "y", "covariates": list(table.filter(regex="^x")), "progress": False} | more


def causal() -> None:
    table = simulate_effects(rows=10_000, features=12)
    fit = timed("Causal forest, 10,000 x 12", lambda: forests.CausalForest().fit(table, **roles(table, treatment="w")))
    timed("  predict one row", lambda: fit.predict(table[:1]))
    timed("  summary", fit.summary)
    timed("  rank_effect", fit.rank_effect)
    timed("  weights of 1,000 rows", lambda: fit.weights(table[:1000]))
    timed("  local linear prediction of 1,000 rows", lambda: fit.predict(table[:1000], linear=True, progress=False))
    timed("  policy of depth 2", lambda: policy.from_forest(fit, costs=2.8))


def messy() -> None:
    table, rng = simulate_effects(rows=10_000, features=12), np.random.default_rng(0)
    table = table.assign(x3=table["x3"].mask(table["x4"] > 0.8), x5=rng.integers(500, size=10_000).astype(str) + "a")
    options = roles(table, treatment="w", cluster="g")
    table["g"] = rng.integers(300, size=10_000)
    timed("  with missing values, 500 labels and clusters", lambda: forests.CausalForest().fit(table, **options))


def kinds() -> None:
    arms, wide = simulate_effects("arms", rows=10_000, features=12), simulate_effects(rows=2000, features=1000)
    timed("  with three arms", lambda: forests.CausalForest().fit(arms, **roles(arms, treatment="w")))
    timed("Causal forest, 2,000 x 1,000", lambda: forests.CausalForest().fit(wide, **roles(wide, treatment="w")))
    table = simulate_effects("spread", rows=10_000, features=12)
    timed("Regression forest, 10,000 x 12", lambda: forests.RegressionForest().fit(table, **roles(table)))
    fit = timed("Quantile forest, 10,000 x 12", lambda: forests.QuantileForest().fit(table, **roles(table)))
    timed("  predict 1,000 rows", lambda: fit.predict(table[:1000], progress=False))


def policies() -> None:
    for rows, features, options in [
        (100_000, 10, {"depth": 2}),
        (10_000, 10, {"depth": 2, "min_leaf": 100}),
        (10_000, 10, {"depth": 2, "budget": 0.3}),
        (10_000, 10, {"depth": 5}),
        (1000, 8, {"depth": 3, "min_leaf": 20}),
        (5000, 8, {"depth": 3, "cuts": 20}),
    ]:
        model, data = policy.PolicyTree(**options), policy_scores(rows, features)
        timed(f"Policy tree, {rows:,} x {features}, {options}", lambda: model.fit(*data, progress=False))  # noqa: B023


if __name__ == "__main__":
    for case in (causal, messy, kinds, policies):
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            case()
