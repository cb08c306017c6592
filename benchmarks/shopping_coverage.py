"""How often the nested factorization's intervals cover a simulated truth, and how SVI's compare with NUTS's.

python benchmarks/shopping_coverage.py truth ordinary|busy|short|thin [DATA_SETS]
python benchmarks/shopping_coverage.py replay [DATA_SETS]
python benchmarks/shopping_coverage.py nuts
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from structural import StructuralWarning, datasets, shopping
from structural import counterfactual as cf
from structural.counterfactual.coupon_sources import Offer
from structural.counterfactual.coupons import source_of
from structural.counterfactual.replay import replay

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from shopping_helpers import true_coupon_gains, true_own_elasticities

# Users, categories, items in each and periods; trips per user; the purchase rate; and items that get a coupon.
DESIGNS = {
    "ordinary": ((500, 6, 5, 30), 40, 0.3, 2),
    "busy": ((300, 2, 4, 25), 20, 0.85, 4),
    "short": ((1500, 5, 6, 12), 8, 0.12, 3),
    "thin": ((6000, 10, 20, 52), 30, 0.03, 0),
}
FIRST_SEED = 100


def simulated(design: str, seed: int) -> Any:
    sizes, trips, rate, _ = DESIGNS[design]
    return datasets.simulate_shopping(*sizes, trips=trips, purchase_rate=rate, truth=True, seed=FIRST_SEED + seed)


def row(draws: np.ndarray, truth: float) -> dict[str, float]:
    columns = (draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975]), truth)
    return dict(zip(("estimate", "std_error", "lower", "upper", "truth"), columns, strict=True))


def one_data_set(design: str, seed: int) -> pd.DataFrame:
    """The elasticities are those of the first two categories."""
    data, truth = simulated(design, seed)
    fit = shopping.NestedFactorization(controls=["mailer"]).fit(data, seed=seed, progress=False)
    rows, own = fit.summary(), fit.own_elasticities(["c0", "c1"], draws=100).summary()
    tastes = fit.aisle(fit.sampler(100, 0), fit.inputs(None), 0).tastes(np.arange(len(data.panel.users)))
    spread = np.log(tastes.sensitivity[:, 0]).std(axis=1)
    gains = []
    for item in range(DESIGNS[design][-1]):
        plan = cf.target_coupons(fit, item, 0.3, 0.3, cost=0.5, cross_check=False, draws=200, progress=False)
        true = true_coupon_gains(data, truth, item, 0.3, 0.5)[plan.recipients].sum()
        gains.append(row(plan.gains["model"][:, -1, 0], true))
    parts = {
        "elasticity": own.assign(truth=true_own_elasticities(data, truth, [0, 1])),
        "lambda": rows.filter(like="lambda", axis=0).assign(truth=truth.nesting),
        "mailer": rows.loc[["mailer"]].assign(truth=truth.mailer),
        "spread of sensitivity": pd.DataFrame([row(spread, np.log(truth.sensitivity[0]).std())]),
        "coupon gain": pd.DataFrame(gains),
    }
    return pd.concat({name: part.reset_index(drop=True) for name, part in parts.items() if len(part)})


def truth(design: str = "ordinary", data_sets: str = "12") -> None:
    report(pd.concat([one_data_set(design, seed) for seed in range(int(data_sets))]))


def replays(data_sets: str = "60") -> None:
    """For the best 30% of users by their true gains, a list that has not seen these trips."""
    rows, fit = [], None
    for seed in range(int(data_sets)):
        data, truth = simulated("ordinary", seed)
        # A replay asks a fit only for its labels and the names of its controls.
        fit = fit or shopping.NestedFactorization(controls=["mailer"]).fit(data, progress=False)
        for place in range(5):
            gains, offer = true_coupon_gains(data, truth, place, 0.3, 0.5), Offer(place, 0.3, np.full(5, 0.5))
            history, best = source_of(fit, place, None, False).history(data, offer), gains > np.quantile(gains, 0.7)
            found = replay(history, offer, best[None] * 1.0, history.trips.sum(), 400, 0)
            rows += [] if isinstance(found, str) else [row(found.gains[:, 0, 0], gains[best].sum())]
    report(pd.concat({"replayed gain": pd.DataFrame(rows)}))


def report(rows: pd.DataFrame) -> None:
    rows["covered"] = rows["truth"].between(rows["lower"], rows["upper"])
    rows["z"] = (rows["estimate"] - rows["truth"]) / rows["std_error"]
    groups = rows.groupby(level=0)
    means = groups[["estimate", "truth", "std_error", "covered", "z"]].mean()
    print(means.assign(z_spread=groups["z"].std(), count=groups.size()).round(3).to_string())


def nuts() -> None:
    data = datasets.simulate_shopping(40, 2, 3, 12, trips=60, purchase_rate=0.5)
    model = shopping.NestedFactorization(1, 0, category_factors=0, controls=["mailer"])
    fits = {"svi": model.fit(data), "nuts": model.fit(data, "mcmc", chains=2, warmup=250, draws=250)}
    tables = {name: pd.concat([fit.own_elasticities(draws=500).summary(), fit.summary()]) for name, fit in fits.items()}
    table = pd.concat({name: rows[["estimate", "std_error"]] for name, rows in tables.items()}, axis=1)
    table["width", "ratio"] = table["svi", "std_error"] / table["nuts", "std_error"]
    print(table.round(3).to_string(), fits["nuts"].diagnostics(), sep="\n")
    print(
        "Median width of SVI's intervals for elasticities over NUTS's:",
        np.median(table["width", "ratio"].iloc[:6]).round(2),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", StructuralWarning)
    {"truth": truth, "replay": replays, "nuts": nuts}[sys.argv[1] if sys.argv[1:] else "truth"](*sys.argv[2:])
