"""Auction speed: the timber bids beside simple-fpa, and a search log of 20 advertisers and 100,000 queries.

    python benchmarks/auctions_speed.py --timber timber_bids.csv --peer PYTHON

The timber bids are `data/haile_data.csv` in the simple-fpa package. PYTHON is an interpreter with simple-fpa,
statsmodels, seaborn, multiprocess, numba and setuptools<80. Without --timber, only the search log is timed.
"""

import argparse
import time
import warnings

import pandas as pd
from harness import in_fresh_process, measure

COVARIATES = "log(adv_value) + log(hhi) + log(volume_total_1) + C(year) + C(forest)"


def peer(path: str) -> None:
    from simple_fpa import Model

    table = pd.read_csv(path)

    def run() -> None:
        model = Model(data=table.copy(), auctionid_columns=["auctionid"], bid_column="actual_bid")
        model.residualize(["adv_value", "hhi", "volume_total_1"], ["year", "forest"], "multiplicative")
        model.trim_residuals(5)
        model.fit(smoothing_rate=0.33, trim_percent=5, boundary="reflect")
        model.predict()

    measure(run)


def timber(path: str, method: str) -> None:
    from structural import auctions

    table = pd.read_csv(path)
    model = auctions.FirstPrice(rivals="unknown", trim=0.05) if method == "like_peer" else auctions.FirstPrice()

    def run() -> None:
        data = auctions.BidData(table, auction="auctionid", bid="actual_bid", covariates=COVARIATES)
        fit = model.fit(data, "mcmc" if method == "mcmc" else "gpv", progress=False)
        fit.valuations()
        if method == "mcmc":
            fit.reserve_curve(progress=False).best()

    measure(run)


def search(path: str) -> None:
    from structural import auctions
    from structural import counterfactual as cf

    table = pd.read_parquet(path)

    def run() -> dict[str, float]:
        began = time.perf_counter()
        fit = auctions.PositionAuction().fit(auctions.SearchLog(table), progress=False)
        fit.valuations()
        valued = time.perf_counter() - began
        out = cf.evaluate(fit, auctions.QualityScores(squash=0.5), draws=200, progress=False)
        return {"fit_and_values": valued, "converged": float(out.converged.mean())}

    measure(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timber")
    parser.add_argument("--peer")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=["simple-fpa", "like_peer", "gpv", "mcmc", "search"])
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        warnings.simplefilter("ignore")
        name, path = options.run
        return peer(path) if name == "simple-fpa" else search(path) if name == "search" else timber(path, name)
    for name in options.only:
        if name == "search":
            print(name, time_search(options.runs), flush=True)
        elif options.timber and (options.peer or name != "simple-fpa"):
            python = {"python": options.peer} if name == "simple-fpa" else {}
            print(
                name, in_fresh_process(__file__, "--run", name, options.timber, runs=options.runs, **python), flush=True
            )


def time_search(runs: int) -> dict[str, float]:
    import tempfile

    from structural.datasets import simulate_search

    with tempfile.TemporaryDirectory() as folder:
        table = simulate_search(20, 100_000, effects=(1.0, 0.7, 0.5, 0.35, 0.25), query_sd=0.2, score_signal=0.5)
        table.to_parquet(path := f"{folder}/log.parquet")
        return in_fresh_process(__file__, "--run", "search", path, runs=runs)


if __name__ == "__main__":
    main()
