"""How often the nested factorization's intervals cover a simulated truth, and how SVI's compare with NUTS's.

python benchmarks/shopping_coverage.py truth [DATA_SETS]
python benchmarks/shopping_coverage.py thin [DATA_SETS]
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
from structural.counterfactual.coupon_sources import Offer, source_of
from structural.counterfactual.replay import replay

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from shopping_helpers import true_coupon_gains, true_own_elasticities


def one_data_set(seed: int) -> pd.DataFrame:
    data, truth = datasets.simulate_shopping(500, 6, 5, 30, trips=40, truth=True, seed=seed)
    model = shopping.NestedFactorization(controls=["mailer"], demographics=["income"])
    fit = model.fit(data, seed=seed, progress=False)
    plan = cf.target_coupons(fit, 0, 0.3, 0.3, cost=0.5, cross_check=False, draws=100)
    gain = true_coupon_gains(data, truth, 0, 0.3, 0.5)[plan.recipients].sum()
    parts = {
        "elasticity": fit.own_elasticities().summary().assign(truth=true_own_elasticities(data, truth)),
        "lambda": fit.summary().filter(like="lambda", axis=0).assign(truth=truth.nesting),
        "coupon gain": plan.summary().loc[[("model", "individual", "own_profit")]].assign(truth=gain),
        "replayed gain": pd.DataFrame([replayed(fit, truth, place) for place in range(5)]).dropna(),
    }
    return pd.concat({name: part.reset_index(drop=True) for name, part in parts.items()})


def replayed(fit: shopping.ShoppingFit, truth: Any, place: int) -> dict[str, float]:
    """For the best 30% of users by their true gains, a list that has not seen these trips."""
    gains, source = true_coupon_gains(fit.data, truth, place, 0.3, 0.5), source_of(fit, place, None, False)
    offer, best = Offer(place, 0.3, np.full(5, 0.5)), gains > np.quantile(gains, 0.7)
    history = source.history(fit.data, offer)
    found = replay(history, offer, best[None] * 1.0, history.trips.sum(), 400, 0)
    draws = np.full(2, np.nan) if found is None else found[0][:, 0, 0]
    columns = (draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975]), gains[best].sum())
    return dict(zip(("estimate", "std_error", "lower", "upper", "truth"), columns, strict=True))


def one_thin_data_set(seed: int) -> pd.DataFrame:
    data, truth = datasets.simulate_shopping(6000, 10, 20, 52, purchase_rate=0.03, truth=True, seed=seed)
    fit = shopping.NestedFactorization(controls=["mailer"]).fit(data, progress=False)
    rows, own = fit.summary(), fit.own_elasticities("c0", draws=100).summary()
    parts = {
        "elasticity": own.assign(truth=true_own_elasticities(data, truth, [0])),
        "lambda": rows.filter(like="lambda", axis=0).assign(truth=truth.nesting),
        "mailer": rows.loc[["mailer"]].assign(truth=truth.mailer),
    }
    return pd.concat({name: part.reset_index(drop=True) for name, part in parts.items()})


def truth(data_sets: str = "20") -> None:
    report(pd.concat([one_data_set(seed) for seed in range(int(data_sets))]))


def thin(data_sets: str = "8") -> None:
    report(pd.concat([one_thin_data_set(seed) for seed in range(1, int(data_sets) + 1)]))


def report(rows: pd.DataFrame) -> None:
    rows["covered"] = rows["truth"].between(rows["lower"], rows["upper"])
    rows["z"] = (rows["estimate"] - rows["truth"]) / rows["std_error"]
    groups = rows.groupby(level=0)
    print(groups[["estimate", "truth", "covered", "z"]].mean().assign(z_spread=groups["z"].std(), count=groups.size()))


def nuts() -> None:
    data = datasets.simulate_shopping(40, 2, 3, 12, trips=60, purchase_rate=0.5)
    model = shopping.NestedFactorization(1, 0, category_factors=0, controls=["mailer"])
    fits = {"svi": model.fit(data), "nuts": model.fit(data, "mcmc", chains=2, warmup=250, draws=250)}
    tables = {name: pd.concat([fit.own_elasticities(draws=500).summary(), fit.summary()]) for name, fit in fits.items()}
    table = pd.concat({name: rows[["estimate", "std_error"]] for name, rows in tables.items()}, axis=1)
    table["width", "ratio"] = table["svi", "std_error"] / table["nuts", "std_error"]
    print(table.round(3), fits["nuts"].diagnostics(), sep="\n")
    print(
        "Median width of SVI's intervals for elasticities over NUTS's:",
        np.median(table["width", "ratio"].iloc[:6]).round(2),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", StructuralWarning)
    {"truth": truth, "thin": thin, "nuts": nuts}[sys.argv[1] if sys.argv[1:] else "truth"](*sys.argv[2:])
