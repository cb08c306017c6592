"""How near Shopper and the travel-time factorization come to simulated truth, and how often 95% intervals hold it.

python benchmarks/baskets_coverage.py baskets --seeds 3    20 items
python benchmarks/baskets_coverage.py crowded --seeds 2    14 items, each in nearly a third of the baskets
python benchmarks/baskets_coverage.py ahead --seeds 2      12 items, and shoppers who look ahead
python benchmarks/baskets_coverage.py thin --seeds 3       so few baskets that many pairs go undetected
python benchmarks/baskets_coverage.py places --seeds 10
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from structural import counterfactual as cf
from structural import datasets, shopping

Rows = Iterator[dict[str, Any]]


def basket_rows(fit: shopping.ShopperFit, truth: datasets.BasketTruth) -> Rows:
    true = np.exp(np.log(truth.sensitivity).mean())
    for name, value in (("sensitivity", true), ("mailer", 0.3), ("checkout_shape", truth.checkout_shape)):
        yield {"what": name, "true": value, **fit.summary().loc[name]}
    own = fit.own_elasticities().summary()
    for kind in ("complements", "substitutes", "co_liked"):
        for item, other in getattr(truth, kind):
            true = truth.elasticities(item, trips=2**14)
            pair = fit.complementarity([item, other]).summary().loc[item, other]
            yield {"what": f"complementarity, {kind}", "true": truth.interactions.loc[item, other], **pair}
            cross = fit.elasticities(item, draws=40).summary().loc[other]
            yield {"what": f"cross-price, {kind}", "true": true[other], **cross}
            yield {"what": "own-price", "true": true[item], **own.loc[item]}


def baskets(seed: int) -> Rows:
    data, truth = datasets.simulate_baskets(200, truth=True, seed=seed)
    yield from basket_rows(shopping.Shopper(controls=["mailer"]).fit(data, progress=False), truth)


def crowded(seed: int) -> Rows:
    data, truth = datasets.simulate_baskets(200, 14, basket_size=6, truth=True, seed=seed)
    yield from basket_rows(shopping.Shopper(controls=["mailer"]).fit(data, progress=False), truth)


def ahead(seed: int) -> Rows:
    data, truth = datasets.simulate_baskets(150, 12, look_ahead=True, truth=True, seed=seed)
    yield from basket_rows(shopping.Shopper(controls=["mailer"], look_ahead=True).fit(data, progress=False), truth)


def thin(seed: int) -> Rows:
    data, truth = datasets.simulate_baskets(50, truth=True, seed=seed)
    yield from basket_rows(shopping.Shopper(controls=["mailer"]).fit(data, progress=False), truth)


def places(seed: int) -> Rows:
    data, truth = datasets.simulate_places(truth=True, seed=seed)
    fit = shopping.TravelTimeFactorization(features=["cuisine", "rating"]).fit(data, progress=False)
    logit = shopping.TravelTimeFactorization(0, 0, random_distance=False, habits=False).fit(data, progress=False)
    for name, value in (("sensitivity", np.exp(np.log(truth.sensitivity).mean())), ("appeal[rating]", truth.rating)):
        yield {"what": name, "true": value, **fit.summary().loc[name]}
    closed = truth.shares().idxmax()
    true = (truth.shares(without=closed) - truth.shares()).drop(closed)
    for name, own in (("factorization", fit), ("plain logit", logit)):
        found = cf.evaluate(own, cf.Remove(closed), progress=False).summary().loc["share"]
        for place, value in true.items():
            ends = found.loc[place, ["change", "change_lower", "change_upper"]].set_axis(["estimate", "lower", "upper"])
            yield {"what": f"gain in share, {name}", "true": value, **ends}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["baskets", "crowded", "ahead", "thin", "places"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    table = pd.DataFrame(row for seed in range(1, options.seeds + 1) for row in globals()[options.case](seed))
    table["error"] = (table["estimate"] - table["true"]).abs()
    table["covered"] = table["true"].between(table["lower"], table["upper"])
    groups = table.groupby("what")
    report = groups[["true", "estimate", "error", "covered"]].mean().assign(cases=groups.size())
    print(report.to_string(float_format="{:.4g}".format))
