"""Treatments whose effect varies with covariates, simulated with the truth beside the data."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit

from structural.errors import require_count, require_one_of
from structural.numerics.memory import require_memory

Columns = dict[str, np.ndarray]


def _two_steps(x: np.ndarray) -> np.ndarray:
    return (1 + expit(20 * (x[:, :2] - 1 / 3))).prod(axis=1)


def _hump(x: np.ndarray) -> np.ndarray:
    """A propensity between 0.25 and 0.78: a quarter of one plus the Beta(2, 4) density."""
    return (1 + 20 * x[:, 2] * (1 - x[:, 2]) ** 3) / 4


def _binary(rng: np.random.Generator, base: np.ndarray, effect: np.ndarray, propensity: np.ndarray) -> Columns:
    w = 1.0 * (rng.random(base.size) < propensity)
    y = base + (w - 0.5) * effect + rng.standard_normal(base.size)
    return {"w": w, "y": y, "effect": effect, "propensity": propensity}


def _randomized(x: np.ndarray, rng: np.random.Generator) -> Columns:
    return _binary(rng, np.zeros(len(x)), _two_steps(x), np.full(len(x), 0.5))


def _confounded(x: np.ndarray, rng: np.random.Generator) -> Columns:
    return _binary(rng, 2 * x[:, 2] - 1, _two_steps(x), _hump(x))


def _no_effect(x: np.ndarray, rng: np.random.Generator) -> Columns:
    return _binary(rng, 2 * x[:, 2] - 1, np.zeros(len(x)), _hump(x))


def _discrete(x: np.ndarray, rng: np.random.Generator) -> Columns:
    x[:] = np.floor(x * np.resize([2, 5, 3], x.shape[1]))
    return _binary(rng, x[:, 2] - x[:, 3], x[:, 0] + 0.5 * (x[:, 1] > 1) - 0.75, 0.3 + 0.2 * x[:, 2])


def _continuous(x: np.ndarray, rng: np.random.Generator) -> Columns:
    w = 2 * x[:, 2] + (0.5 + x[:, 3]) * rng.standard_normal(len(x))
    effect = 2 * np.maximum(x[:, 0] - 0.3, 0) - 0.5
    return {"w": w, "y": 2 * x[:, 2] + w * effect + rng.standard_normal(len(x)), "effect": effect}


def _arms(x: np.ndarray, rng: np.random.Generator) -> Columns:
    draw = rng.random(len(x))
    arm = (draw > 0.2 + 0.3 * x[:, 2]).astype(int) + (draw > 0.75)
    effects = np.stack([np.zeros(len(x)), 3 * x[:, 0] - 1.5, 2 * (x[:, 1] > 0.5) - 1.0])
    y = 2 * x[:, 2] + effects[arm, np.arange(len(x))] + rng.standard_normal(len(x))
    return {"w": np.array(["a", "b", "c"])[arm], "y": y, "effect_b": effects[1], "effect_c": effects[2]}


def _instrument(x: np.ndarray, rng: np.random.Generator) -> Columns:
    z = 1.0 * (rng.random(len(x)) < 0.3 + 0.3 * x[:, 2])
    hidden = rng.standard_normal(len(x))
    w = z * (rng.random(len(x)) < expit(1 + 2 * hidden))
    effect = 4 * np.maximum(x[:, :2] - 0.5, 0).sum(axis=1)
    return {"z": z, "w": w, "y": 2 * x[:, 2] + w * effect + hidden, "effect": effect}


def _spread(x: np.ndarray, rng: np.random.Generator) -> Columns:
    mean, scale = 0.8 * (x[:, 1] > 0.5), 1.0 + (x[:, 0] > 0.5)
    return {"y": mean + scale * rng.standard_normal(len(x)), "mean": mean, "scale": scale}


def _smooth(x: np.ndarray, rng: np.random.Generator) -> Columns:
    mean = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return {"y": mean + 5 * rng.standard_normal(len(x)), "mean": mean}


_DESIGNS: dict[str, Callable[[np.ndarray, np.random.Generator], Columns]] = {
    "confounded": _confounded,
    "randomized": _randomized,
    "no_effect": _no_effect,
    "discrete": _discrete,
    "continuous": _continuous,
    "arms": _arms,
    "instrument": _instrument,
    "spread": _spread,
    "smooth": _smooth,
}


def simulate_effects(
    rows: int = 2000, covariates: int = 10, *, design: str = "confounded", seed: int = 0
) -> pd.DataFrame:
    """Covariates `x0`, `x1`, ..., a treatment `w` and an outcome `y`, with each row's true `effect`.

    Args:
        rows: How many rows.
        covariates: How many. Those after the fifth are always noise.
        design: `"confounded"`, `"randomized"` and `"no_effect"` follow Wager and Athey (2018), and `"discrete"` has
            covariates with two to five values; these four also give the true `propensity`. `"continuous"` has a
            dose. `"arms"` has the arms a, b and c, with `effect_b` and `effect_c`. `"instrument"` has an instrument
            `z` and a hidden confounder. Two have no treatment and give the true `mean`: `"smooth"` is Friedman's
            (1991) function, and `"spread"` is normal with a `scale` that varies.
        seed: The same seed gives the same table.
    """
    require_one_of("design", design, _DESIGNS)
    require_count("rows", rows, 1)
    require_count("covariates", covariates, 5)
    require_memory(2 * rows * (covariates + 8), f"{rows:,} rows", "Simulate fewer rows.")
    rng = np.random.default_rng(seed)
    x = rng.random((rows, covariates))
    columns = _DESIGNS[design](x, rng)
    return pd.DataFrame(x).add_prefix("x").assign(**columns)
