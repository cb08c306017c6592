"""Accuracy and the coverage of 95% intervals for auctions, over many simulated data sets.

python benchmarks/auctions_coverage.py [--first-price 100] [--position 40] [--score-sd 0.3 0.05] [--methods mcmc gpv]
"""

import argparse
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import integrate, stats

from structural import ConvergenceError, StructuralWarning, auctions, datasets
from structural import counterfactual as cf

# Each design is 3,000 auctions: the values' distribution, the numbers of bidders, and the reserve to try.
DESIGNS = {
    "uniform, 3 bidders": (stats.uniform(), [3], 0.5),
    "uniform, 2 to 5 bidders": (stats.uniform(), [2, 3, 4, 5], 0.5),
    "lognormal, 3 bidders": (stats.lognorm(0.4), [3], 0.9),
    "beta(2, 3), 2 bidders": (stats.beta(2, 3), [2], 0.35),
}


def true_revenue(law: Any, bidders: int, reserve: float) -> float:
    """The expected virtual value of the winner (Myerson 1981)."""

    def density(value: float) -> float:
        return bidders * (value * law.pdf(value) - law.sf(value)) * law.cdf(value) ** (bidders - 1)

    return integrate.quad(density, reserve, law.ppf(1 - 1e-10))[0]


def revenue_from_values(values: np.ndarray, bidders: int, reserve: float) -> float:
    """The estimate of someone who sees the values, over every way of drawing that many. It has sampling error alone."""
    below = np.linspace(0, 1, values.size + 1)
    second = np.diff(bidders * below ** (bidders - 1) - (bidders - 1) * below**bidders)
    return second @ np.maximum(np.sort(values), reserve) - reserve * np.mean(values < reserve) ** bidders


def covers(row: pd.Series, truth: float) -> bool:
    return bool(row["change_lower"] <= truth <= row["change_upper"])


def first_price(design: str, method: str, seed: int) -> dict[str, float]:
    law, bidders, reserve = DESIGNS[design]
    table = datasets.simulate_bids(3000, bidders, law, seed=seed)
    fit = auctions.FirstPrice().fit(auctions.BidData(table, auction="auction", bid="bid"), method, progress=False)
    values, shares = fit.valuations(), table.groupby("auction").size().value_counts(normalize=True)
    before, after = (sum(p * true_revenue(law, n, price) for n, p in shares.items()) for price in (0.0, reserve))
    revenue = cf.evaluate(fit, cf.Reserve(reserve), draws=400, progress=False).summary().loc[("revenue", "all")]
    seen = sum(p * revenue_from_values(table["value"].to_numpy(), n, reserve) for n, p in shares.items())
    return {
        "value_rmse_%": 100 * np.sqrt(np.mean((values["estimate"] - table["value"]) ** 2)) / np.ptp(table["value"]),
        "revenue_error_%": 100 * abs(revenue["counterfactual"] / after - 1),
        "revenue_error_seeing_values_%": 100 * abs(seen / after - 1),
        "value_coverage": table["value"].between(values["lower"], values["upper"]).mean(),
        "change_coverage": covers(revenue, after - before),
        "warned": not fit.diagnostics().ok,
    }


def position(method: str, score_sd: float, seed: int) -> dict[str, float]:
    """Each seed draws new advertisers. The truth is the revenue of 100,000 auctions that are actually run."""
    design = {"advertisers": 8, "score_sd": score_sd, "query_sd": 0.2, "score_signal": 0.5, "seed": seed}
    try:
        worlds = [datasets.simulate_search(queries=100_000, format=format, **design) for format in ("gsp", "vcg")]
    except ConvergenceError:
        return {"no_equilibrium": True}
    gsp, vcg = ((world["price"] * world["click_rate"]).sum() / 100_000 for world in worlds)
    log, draws = worlds[0][worlds[0]["query"] < 50_000], 50 if method == "svi" else None
    fit = auctions.PositionAuction().fit(auctions.SearchLog(log), method, draws=draws, progress=False)
    values, truth = fit.valuations(), log.groupby("advertiser")["value"].first().to_numpy()
    revenue = cf.evaluate(fit, cf.AuctionFormat("vcg"), draws=100, progress=False).summary().loc[("revenue", "all")]
    # One who is always first or always last bids its value, which is then its own bound up to rounding.
    covered, known = (values["lower"] <= truth + 1e-9) & (truth - 1e-9 <= values["upper"]), values["identified"]
    return {
        "value_error_%": 100 * np.abs(values["estimate"] / truth - 1).mean(),
        "vcg_revenue_error_%": 100 * abs(revenue["counterfactual"] / vcg - 1),
        "value_coverage": covered.mean(),
        "identified": known.mean(),
        "missed_by_interval": (known & ~covered).mean(),
        "change_coverage": covers(revenue, vcg - gsp),
        "warned": not fit.diagnostics().ok,
        "no_equilibrium": False,
    }


def show(name: str, rows: list[dict[str, float]]) -> None:
    table = pd.DataFrame(rows).astype(float)
    worst = {f"worst {column}": table[column].max() for column in table if column.endswith("%")}
    figures = ", ".join(f"{key} {value:.3f}" for key, value in (table.mean().to_dict() | worst).items())
    print(f"{name} ({len(rows)} data sets): {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-price", type=int, default=100)
    parser.add_argument("--position", type=int, default=40)
    parser.add_argument("--score-sd", nargs="+", type=float, default=[0.3, 0.05, 0.0])
    parser.add_argument("--methods", nargs="+", default=["mcmc", "gpv"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", StructuralWarning)
    for method in options.methods if options.first_price else ():
        for design in DESIGNS:
            show(f"{design}, {method}", [first_price(design, method, seed) for seed in range(options.first_price)])
    for score_sd in options.score_sd if options.position else ():
        rows = [position(options.methods[0], score_sd, seed) for seed in range(options.position)]
        show(f"GSP to VCG, score_sd {score_sd}, {options.methods[0]}", rows)


if __name__ == "__main__":
    main()
