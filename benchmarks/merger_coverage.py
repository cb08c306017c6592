"""How often the 95% interval of a merger's price effect covers the truth.

    python benchmarks/merger_coverage.py [DESIGN ...] [--sets N]

Each data set is simulated from a known model with an observed outside good. The true effect comes from the solver
below, which shares no code with the package: Gauss-Hermite quadrature and SciPy's root finder.
"""

import argparse
import warnings

import numpy as np
from scipy.optimize import fsolve
from scipy.special import softmax

from structural import StructuralWarning, choice, datasets
from structural import counterfactual as cf

ITEMS = ["a", "b", "c", "d"]
INTERCEPTS = np.array([3.0, 2.7, 2.4, 2.1])
LOG_MEAN, LOG_SD, QUALITY = 0.6, 0.25, 0.5
MIXED = choice.MixedLogit("price + quality", {"price": "-lognormal"})
DESIGNS = {
    "logit-mle": (choice.Logit("price + quality"), "mle"),
    "mixed-mle": (MIXED, "mle"),
    "mixed-svi": (MIXED, "svi"),
    "mixed-mcmc": (MIXED, "mcmc"),
}


def true_effect(prices: np.ndarray, quality: np.ndarray, log_sd: float) -> float:
    """The rise in a's price when its owner buys b, with costs that make `prices` optimal beforehand."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    alpha, weights = np.exp(LOG_MEAN + log_sd * nodes), weights / weights.sum()

    def markups(prices: np.ndarray, same_owner: np.ndarray) -> np.ndarray:
        utility = INTERCEPTS + QUALITY * quality - np.outer(alpha, prices)
        bought = softmax(np.column_stack([utility, np.zeros(alpha.size)]), axis=1)[:, :-1]
        slopes = (bought.T * weights * alpha) @ bought - np.diag((weights * alpha) @ bought)
        return np.linalg.solve(-same_owner * slopes, weights @ bought)

    costs, merged = prices - markups(prices, np.eye(4)), np.eye(4)
    merged[:2, :2] = 1
    return fsolve(lambda new: new - costs - markups(new, merged), prices, xtol=1e-12)[0] - prices[0]


def run(design: str, sets: int) -> None:
    model, method = DESIGNS[design]
    log_sd = LOG_SD if model is MIXED else 0.0
    truth = {"log_mean[price]": LOG_MEAN, "log_sd[price]": log_sd} if log_sd else {"price": -np.exp(LOG_MEAN)}
    truth |= {"quality": QUALITY} | {f"intercept[{item}]": value for item, value in zip(ITEMS, INTERCEPTS, strict=True)}
    supply = cf.Bertrand({item: item.upper() for item in ITEMS})
    rows = []
    for seed in range(sets):
        table = datasets.simulate_choices(model, truth, items=ITEMS, users=150, cases=8, outside="none", seed=seed)
        roles = {"case": "case", "item": "item", "chosen": "chosen", "user": "user", "price": "price"}
        data = choice.ChoiceData.from_long(table, **roles, outside="none")
        fit = model.fit(data, method, seed=seed, simulations=100, warmup=200, draws=250, progress=False)
        outcome = cf.evaluate(fit, cf.Merger("A", "B"), supply=supply, draws=500, progress=False)
        means = table.groupby("item")[["price", "quality"]].mean().loc[ITEMS]
        effect = true_effect(means["price"].to_numpy(), means["quality"].to_numpy(), log_sd)
        found = outcome.summary().loc[("price", "a")]
        covered = found["change_lower"] <= effect <= found["change_upper"]
        rows.append((covered, effect, found["change"], float(outcome.converged.mean())))
    covered, effect, estimate, solved = np.mean(rows, axis=0)
    print(
        f"{design}: {covered:.1%} of {sets} intervals cover; mean effect {effect:.4f}, mean estimate {estimate:.4f}; "
        f"{solved:.2%} of draws solved",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS), help=", ".join(DESIGNS))
    parser.add_argument("--sets", type=int, default=200)
    options = parser.parse_args()
    # The chains are short to keep 200 fits affordable, which the diagnostics would point out every time.
    warnings.simplefilter("ignore", StructuralWarning)
    for name in options.designs:
        run(name, options.sets)
