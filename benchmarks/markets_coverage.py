"""How often 95% intervals from shares cover the truth: python benchmarks/markets_coverage.py [--gmm N] [--mcmc N]

Each data set has 80 markets of up to 6 items. The true merger comes from plain NumPy, with the true costs.
"""

import argparse
import warnings

import numpy as np
import pandas as pd

from structural import StructuralWarning, datasets, markets
from structural import counterfactual as cf

MODEL, RULE = markets.BLP("1 + price + quality + size", {"quality": "normal"}), markets.Quadrature(9)
TRUTH = pd.Series({"1": 0.5, "price": -1.5, "quality": 1.0, "size": 0.5, "sd[quality]": 1.0})
ROLES = {name: name for name in ("market", "item", "share", "price", "firm")}


def true_price_rise(table: pd.DataFrame) -> float:
    """Of item 0 when firms 0 and 1 merge, by the iteration of Morrow and Skerlos (2011) on all the markets at once."""
    wide = table.set_index(["market", "item"]).to_xarray()
    quality, size, unobserved, cost, before = (
        wide[name].to_numpy() for name in ("quality", "size", "true_quality", "true_cost", "price")
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(RULE.points)
    rest = (TRUTH["1"] + TRUTH["size"] * size + unobserved)[..., None] + quality[..., None] * (
        TRUTH["quality"] + TRUTH["sd[quality]"] * nodes
    )
    merged = np.arange(cost.shape[1]) % 3 < 2
    prices, weights = before, weights / weights.sum()
    for _ in range(200):
        appeal = np.nan_to_num(np.exp(rest + TRUTH["price"] * prices[..., None]))
        bought = appeal / (1 + appeal.sum(axis=1, keepdims=True))
        earned = (merged[:, None] == merged) @ (bought * np.nan_to_num(prices - cost)[..., None])
        prices = cost - 1 / TRUTH["price"] + (bought * earned) @ weights / np.maximum(bought @ weights, 1e-300)
    return float(np.nanmean((prices - before)[:, 0]))


def covered(method: str, seed: int) -> pd.Series:
    table = datasets.simulate_markets(MODEL, TRUTH.to_dict(), markets=80, items=6, firms=3, integration=RULE, seed=seed)
    data = markets.MarketData(table, **ROLES, instruments=["wage", "freight"], integration=RULE)
    data = data.with_instruments(markets.differentiation_instruments(data, "quality", "quadratic"))
    options = {"chains": 1, "warmup": 60, "draws": 200} if method == "mcmc" else {}
    fit = MODEL.fit(data, method, starts=1, seed=seed, progress=False, **options)
    summary = fit.summary()
    rise = cf.evaluate(fit, cf.Merger(0, 1), draws=100, progress=False).summary().loc["price", 0]
    found = (summary["lower"] < TRUTH) & (summary["upper"] > TRUTH)
    return pd.Series({**found, "merger": rise["change_lower"] < true_price_rise(table) < rise["change_upper"]})


def covered_with_clusters(seed: int) -> pd.Series:
    """A logit with 20 instruments for 50 clusters, where plain two-step errors are far too small."""
    rng, market = np.random.default_rng(seed), np.arange(50).repeat(10)
    z = rng.normal(size=(500, 20)) + rng.normal(size=(50, 20))[market]
    quality = 0.3 * (rng.normal(size=500) + rng.normal(size=50)[market])
    price = 5 + z.sum(axis=1) / 9 + 0.2 * quality
    appeal = np.exp(2 - price + quality)
    table = pd.DataFrame(z).assign(t=market, p=price, s=appeal / (1 + np.bincount(market, appeal)[market]))
    data = markets.MarketData(table, market="t", share="s", price="p", instruments=range(20), cluster="t")
    rows = {
        f"small_sample={small}": markets.BLP("p").fit(data, small_sample=small, draws=4).summary().loc["p"]
        for small in (None, False)
    }
    return pd.Series({name: row["lower"] < -1 < row["upper"] for name, row in rows.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore", StructuralWarning)
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("gmm", "mcmc", "clusters"):
        parser.add_argument(f"--{name}", type=int, default=100, help="data sets")
    for name, count in vars(parser.parse_args()).items():
        found = [covered_with_clusters(seed) if name == "clusters" else covered(name, seed) for seed in range(count)]
        print(f"{name}, {count} data sets:", pd.DataFrame(found).mean().round(3).to_dict(), flush=True)
