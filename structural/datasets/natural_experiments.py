"""Cutoffs, rollouts, factor panels and causal graphs, simulated with the truth beside the data."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from structural.datasets.designs import checked_generator
from structural.errors import DataError, require_count, require_one_of


def simulate_cutoff(rows: int = 2000, *, design: str = "sharp", seed: int = 0) -> pd.DataFrame:
    """A running variable `x` with a cutoff at 0, a covariate `z`, a treatment `w` and an outcome `y`.

    A unit of treatment adds 0.5. In the `"sharp"` design everyone above the cutoff is treated; in the `"fuzzy"` one
    the cutoff raises take-up from 20% to 80%; in the `"kink"` design `w` is a dose whose slope rises by 4.
    """
    require_one_of("design", design, ("sharp", "fuzzy", "kink"))
    generator = checked_generator(rows, 6, seed)
    x, reluctance = 2 * generator.beta(2, 2.5, rows) - 1, generator.random(rows)
    z, noise = generator.standard_normal((2, rows))
    w = {"sharp": x >= 0, "fuzzy": reluctance < 0.2 + 0.6 * (x >= 0), "kink": 4 * np.maximum(x, 0)}[design] * 1.0
    y = 0.5 * w + np.sin(2 * x) + x**2 * (x >= 0) + 0.3 * z - 0.5 * reluctance + 0.3 * noise
    return pd.DataFrame({"x": x, "z": z, "w": w, "y": y})


def simulate_rollout(
    cohorts: Mapping[int, int] | None = None, periods: int = 8, *, confounded: bool = False, seed: int = 0
) -> pd.DataFrame:
    """A panel of `unit`, `period`, `first_treated`, a covariate `x`, an outcome `y` and each row's true `effect`.

    The effect starts at 1 and grows by 0.2 a period. Errors are correlated over time.

    Args:
        cohorts: How many units are first treated in each period, with 0 for never. By default 100 in each of periods
            3, 5 and 7, and 200 never.
        periods: The last period; the first is 1.
        confounded: Whether trends depend on `x`, which is higher among the treated.
        seed: For the random draws.
    """
    require_count("periods", periods, 2)
    cohorts = {3: 100, 5: 100, 7: 100, 0: 200} if cohorts is None else cohorts
    if not isinstance(cohorts, Mapping) or not all(str(start).isdigit() for start in cohorts):
        raise DataError(
            f"cohorts= maps each first treated period to a count, as in {{3: 50, 0: 100}}, not {cohorts!r}."
        )
    for count in cohorts.values():
        require_count("cohorts", count, 0)
    units = sum(cohorts.values())
    generator = checked_generator(units * periods, 6, seed)
    first, time = (
        np.repeat([int(start) for start in cohorts], list(cohorts.values()))[:, None],
        np.arange(1, periods + 1),
    )
    x, level = generator.standard_normal((2, units, 1))
    x += 0.5 * (first > 0)
    errors = generator.standard_normal((units, periods))
    for period in range(1, periods):
        errors[:, period] = 0.5 * errors[:, period - 1] + np.sqrt(0.75) * errors[:, period]
    effect = ((first > 0) & (time >= first)) * (1 + 0.2 * (time - first))
    y = level + x + 0.2 * time * (1 + confounded * x) + effect + errors
    return _long(first_treated=first, x=x, y=y, effect=effect)


def simulate_factor_panel(
    units: int = 40, periods: int = 30, *, treated: int = 1, start: int = 21, shift: float = 0.0, seed: int = 0
) -> pd.DataFrame:
    """A panel of `unit`, `period`, an outcome `y` and each row's true `effect`, which is 2 once treated.

    Outcomes are unit and period effects, a trend and two cycles that units feel differently, and noise.

    Args:
        units: How many there are, numbered from 1.
        periods: The last period; the first is 1.
        treated: How many units, from unit 1 on, are treated.
        start: Their first treated period.
        shift: How much more the treated feel the trend, in standard deviations. Above 0, trends are not parallel.
        seed: For the random draws.
    """
    for name, count in {"units": units, "periods": periods, "treated": treated, "start": start}.items():
        require_count(name, count, 1)
    generator = checked_generator(units * periods, 4, seed)
    time, chosen = np.arange(1, periods + 1), np.arange(units)[:, None] < treated
    factors = np.array([4 * time / periods, np.sin(time / 2), np.cos(time / 5)])
    loadings = generator.standard_normal((units, 3)) + shift * chosen * np.array([1, 0, 0])
    effect = 2.0 * (chosen & (time >= start))
    common = 10 + generator.standard_normal((units, 1)) + 0.3 * generator.standard_normal(periods)
    return _long(y=common + loadings @ factors + effect + 0.5 * generator.standard_normal(effect.shape), effect=effect)


def simulate_graph(variables: int = 8, rows: int = 2000, *, links: float = 2.0, seed: int = 0) -> pd.DataFrame:
    """Columns `v0`, `v1`, ... from a random linear causal graph, whose (cause, effect) pairs are in `attrs["arrows"]`.

    A variable has `links` links on average, and is caused only by those with lower numbers.
    """
    require_count("variables", variables, 2)
    generator = checked_generator(rows + variables, variables, seed)
    shape, names = (variables, variables), [f"v{place}" for place in range(variables)]
    arrows = np.triu(generator.random(shape) < links / (variables - 1), 1)
    slopes = arrows * generator.uniform(0.4, 0.8, shape) * generator.choice([-1, 1], shape)
    shocks = generator.standard_normal((rows, variables))
    table = pd.DataFrame(shocks @ np.linalg.inv(np.eye(variables) - slopes), columns=names)
    table.attrs["arrows"] = [(names[cause], names[effect]) for cause, effect in np.argwhere(arrows)]
    return table


def _long(**grids: np.ndarray) -> pd.DataFrame:
    unit, period = np.indices(grids["y"].shape) + 1
    columns = {"unit": unit, "period": period} | grids
    return pd.DataFrame({name: np.broadcast_to(grid, unit.shape).ravel() for name, grid in columns.items()})
