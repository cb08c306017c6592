"""Time Shopper on the Complete Journey's 2,000 commonest items, and its epochs on simulated data of growing size.

python benchmarks/baskets_speed.py journey    the fit, and with --compare its held-out scores beside simpler models'
python benchmarks/baskets_speed.py sampled    some households' fit with the whole data's sample of items, and with all
python benchmarks/baskets_speed.py scaling    seconds per epoch at that size and at ten times it
python benchmarks/baskets_speed.py places     the travel-time factorization
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

from harness import peak_gb

import structural
from structural import counterfactual as cf
from structural import datasets, shopping
from structural.shopping.baskets import estimation


def timed(name: str, call: Callable[[], Any]) -> Any:
    began = time.perf_counter()
    result = call()
    print(f"{name}: {time.perf_counter() - began:.1f} s, peak {peak_gb():.2f} GB", flush=True)
    return result


def journey(options: argparse.Namespace) -> None:
    data = timed("data", datasets.complete_journey_baskets)
    fit = timed("fit", lambda: shopping.Shopper(controls=["mailer", "display"]).fit(data, progress=False))
    print(fit, f"{len(fit.trace)} epochs of {fit.trace['seconds'].median():.2f} s", sep="\n")
    if options.save:
        structural.save(fit, options.save)
    if options.compare:
        print(fit.compare(data.test).to_string(), flush=True)
        print(timed("score", lambda: fit.score(data.test)))
        timed("own elasticities", fit.own_elasticities)
        timed("price change", lambda: cf.evaluate(fit, cf.PriceChange(relative={fit.items[0]: -0.2}), progress=False))


def sampled(options: argparse.Namespace) -> None:
    data = datasets.complete_journey_baskets().training_only()
    data = data.select(data.trips["user"].isin(data.panel.users[::32]).to_numpy())
    found = {}
    for name, cells in (("sampled", options.samples * (len(data.purchases) + len(data.trips))), ("exact", 2**40)):
        # Data as small as these would get the exact softmax by default.
        with mock.patch.object(estimation, "_EPOCH_CELLS", cells):
            fit = shopping.Shopper(controls=["mailer", "display"], orders=16).fit(data, progress=False)
        found[name] = fit.own_elasticities(draws=50).summary()
        print(name, fit, f"mean own elasticity {found[name]['estimate'].mean():.4f}", sep="\n", flush=True)
    gaps = (found["sampled"]["estimate"] - found["exact"]["estimate"]) / found["exact"]["std_error"]
    print("Gaps in own elasticities, in standard errors:", gaps.describe(percentiles=[0.025, 0.975]), sep="\n")


def scaling(options: argparse.Namespace) -> None:
    # `orders` matters only between rounds of epochs.
    for users in (2_400, 24_000):
        data = datasets.simulate_baskets(users, 2000, 52, trips=35, basket_size=5)
        model = shopping.Shopper(controls=["mailer"], orders=2)
        # The first epoch waits for the compiler.
        seconds = model.fit(data, max_steps=2, progress=False).trace["seconds"].iloc[-1]
        count = len(data.purchases)
        print(
            f"{count:,} purchases: {seconds:.2f} s per epoch, {1e6 * seconds / count:.2f} us each, {peak_gb():.2f} GB"
        )


def places(options: argparse.Namespace) -> None:
    data = datasets.simulate_places(5_000, 400)
    model = shopping.TravelTimeFactorization(features=["cuisine", "rating"])
    fit = timed("fit", lambda: model.fit(data, progress=False))
    print(data, f"{len(fit.trace)} epochs of {fit.trace['seconds'].median():.3f} s", sep="\n")
    timed("closing", lambda: cf.evaluate(fit, cf.Remove("place 0"), progress=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["journey", "sampled", "scaling", "places"])
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--save", help="where to save the Complete Journey fit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", structural.StructuralWarning)
    globals()[arguments.case](arguments)
