"""How often the nested factorization's intervals cover a simulated truth, and how SVI's compare with NUTS's.

python benchmarks/shopping_coverage.py truth [DATA_SETS]
python benchmarks/shopping_coverage.py nuts
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from structural import StructuralWarning, datasets, shopping
from structural import counterfactual as cf

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from shopping_helpers import true_coupon_gains, true_own_elasticities


def one_data_set(seed: int) -> pd.DataFrame:
    data, truth = datasets.simulate_shopping(500, 6, 5, 30, trips=40, truth=True, seed=seed)
    model = shopping.NestedFactorization(controls=["mailer"], demographics=["income"])
    fit = model.fit(data, seed=seed, progress=False)
    plan = cf.target_coupons(fit, 0, 0.3, 0.3, cost=0.5, cross_check=False, draws=100)
    gain = true_coupon_gains(data, truth, 0, 0.3, 0.5)[plan.recipients].sum()
    parts = {
        "elasticity": fit.own_elasticities(draws=60).summary().assign(truth=true_own_elasticities(data, truth)),
        "lambda": fit.summary().filter(like="lambda", axis=0).assign(truth=truth.nesting),
        "coupon gain": plan.summary().loc[[("model", "individual", "own_profit")]].assign(truth=gain),
    }
    return pd.concat({name: part.reset_index(drop=True) for name, part in parts.items()})


def truth(data_sets: str = "20") -> None:
    rows = pd.concat([one_data_set(seed) for seed in range(int(data_sets))])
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
    {"truth": truth, "nuts": nuts}[sys.argv[1] if sys.argv[1:] else "truth"](*sys.argv[2:])
