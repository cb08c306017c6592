"""Confounded and instrumented designs, simulated with the truth beside the data."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from structural.errors import DataError, require_count, require_one_of
from structural.numerics.memory import require_memory

_AIRLINE_CENTRE, _AIRLINE_SCALE = -292.1, 158.0
_CLICK_RATES = np.array([0.30, 0.20, 0.14])


def simulate_confounding(
    rows: int = 2000, covariates: int = 10, *, design: str = "nonlinear", seed: int = 0
) -> pd.DataFrame:
    """Covariates `x0`, `x1`, ..., a 0/1 treatment `w` and an outcome `y`, with each row's `effect` and `propensity`.

    The average effect is 1. In the `"linear"` design the confounding is linear, and fades over the covariates; in the
    `"nonlinear"` one it comes from a square, a product and a step, which a linear model misses.
    """
    require_one_of("design", design, ("linear", "nonlinear"))
    require_count("covariates", covariates, 4)
    generator = checked_generator(rows, covariates, seed)
    x = generator.standard_normal((rows, covariates))
    if design == "linear":
        index = baseline = x @ (1 / np.arange(1, covariates + 1) ** 2)
    else:
        bend, cross, step = x[:, 0] ** 2 - 1, x[:, 1] * x[:, 2], (x[:, 3] > 0.5) - 0.3
        index, baseline = np.tanh(bend / 2) + np.tanh(cross / 2) + step, bend + cross + 2 * step
    propensity, effect = expit(index), 1 + 0.5 * x[:, 0]
    treated = 1.0 * (generator.random(rows) < propensity)
    outcome = baseline + treated * effect + generator.standard_normal(rows)
    return pd.DataFrame(x).add_prefix("x").assign(w=treated, y=outcome, effect=effect, propensity=propensity)


def simulate_airline(rows: int = 5000, *, confounding: float = 0.5, test: bool = False, seed: int = 0) -> pd.DataFrame:
    """The airline design of Hartford, Lewis, Leyton-Brown and Taddy (2017), on the scale of their experiments.

    It has the time of year `t`, the customer type `s`, the fuel cost `z`, the price `p`, standardised sales `y`, and
    their `truth` without noise. `confounding` is the correlation of the shocks to price and sales. With `test`, the
    prices are an even grid over their central 95%, unrelated to anything else.
    """
    if not -1 <= confounding <= 1:
        raise DataError(f"confounding= is a correlation, between -1 and 1, not {confounding!r}.")
    generator = checked_generator(rows, 6, seed)
    time, kind = generator.uniform(0, 10, rows), generator.integers(1, 8, rows)
    fuel, shock, noise = generator.standard_normal((3, rows))
    season = 2 * ((time - 5) ** 4 / 600 + np.exp(-4 * (time - 5) ** 2) + time / 10 - 2)
    price = 25 + (fuel + 3) * season + shock
    price = np.linspace(*np.quantile(price, (0.025, 0.975)), rows) if test else price
    truth = (10 * kind * season + (kind * season - 2) * price - _AIRLINE_CENTRE) / _AIRLINE_SCALE
    sales = truth + confounding * shock + np.sqrt(1 - confounding**2) * noise
    return pd.DataFrame({"t": time, "s": kind, "z": fuel, "p": price, "y": sales, "truth": truth})


def simulate_ad_positions(
    rows: int = 100_000, *, tests: int = 100, advertisers: int = 200, seed: int = 0
) -> pd.DataFrame:
    """Ad impressions: `advertiser`, `brand` query or not, the A/B `test` that ranked it, its `position`, and `click`.

    Ads that suit the query are both placed higher and clicked more, so the raw rates overstate what position does.
    The tests move ads at random. `truth` is the click rate of such an ad if it were put in that position.
    """
    require_count("tests", tests, 2)
    require_count("advertisers", advertisers, 1)
    generator = checked_generator(rows, 10, seed)
    advertiser, test = generator.integers(advertisers, size=rows), generator.integers(tests, size=rows)
    brand, suits = generator.random(rows) < 0.3, generator.uniform(-1, 1, rows)
    quality = generator.uniform(-1, 1, advertisers)[advertiser]
    pull = generator.standard_normal((tests, 3))[test] + (2 * suits + quality)[:, None] * np.array([1, 0, -1])
    place = (generator.random((rows, 1)) > np.cumsum(softmax(pull, axis=1), axis=1)[:, :-1]).sum(axis=1)
    # People who search for a brand find its ad wherever it is.
    truth = np.where(brand, 0.4 + 0.25 * (_CLICK_RATES[place] - _CLICK_RATES[0]), _CLICK_RATES[place]) + 0.03 * quality
    columns = {"advertiser": pd.Categorical(advertiser), "brand": 1 * brand, "test": pd.Categorical(test)}
    clicks = 1 * (generator.random(rows) < truth + 0.1 * suits)
    return pd.DataFrame(columns | {"position": pd.Categorical(place + 1), "click": clicks, "truth": truth})


def checked_generator(rows: int, columns: int, seed: int) -> np.random.Generator:
    require_count("rows", rows, 1)
    require_count("seed", seed, 0)
    require_memory(3 * rows * columns, f"A table of {rows:,} rows", "Simulate fewer.")
    return np.random.default_rng(seed)
