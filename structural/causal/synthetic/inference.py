"""How far an estimate strays when there is no effect: placebos, or resampled units."""

from collections.abc import Iterable
from itertools import combinations
from math import comb
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.causal.synthetic.case import Assignment, Case, Imputed, Imputer
from structural.errors import DataError
from structural.numerics.threads import progress_bar

_MANY_TREATED = 5
_DONORS_PER_TREATED = 4


class Gap(NamedTuple):
    """Treated less imputed outcomes. `scale` says how hard the treated were to predict before the start."""

    path: np.ndarray
    effect: float
    before_rmse: float
    after_rmse: float
    scale: float


def known_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis; NaN where nothing is known."""
    if not np.isnan(total := values.sum(axis=0)).any():
        return total / len(values)
    counts = np.sum(~np.isnan(values), axis=0)
    return np.nansum(values, axis=0) / np.where(counts > 0, counts, np.nan)


def measure(case: Case, assignment: Assignment, imputed: Imputed) -> Gap:
    values = case.values[assignment.treated]
    gaps, start = values - imputed.untreated, assignment.starts.min()
    path, after = known_mean(gaps), np.arange(gaps.shape[1]) >= assignment.starts[:, None]
    before_rmse, after_rmse = (np.sqrt(known_mean(part**2)) for part in (path[:start], path[start:]))
    # Many donors can match even a noisy unit exactly, so its own wobble counts as well as its misfit.
    apart = known_mean(values[:, :start] - known_mean(case.values[assignment.donors, :start]))
    wobble = np.mean(np.diff(apart[~np.isnan(apart)]) ** 2) / 2
    return Gap(path, float(known_mean(gaps[after])), before_rmse, after_rmse, float(np.sqrt(before_rmse**2 + wobble)))


def choose_inference(case: Case, wanted: str, resampling: str) -> str:
    treated, donors = len(case.actual.treated), len(case.actual.donors)
    if wanted == "auto":
        crowded = donors < treated + 2 or (treated >= _MANY_TREATED and donors < _DONORS_PER_TREATED * treated)
        return resampling if crowded else "placebo"
    if wanted != "placebo" and treated == 1:
        raise DataError(f"With one treated unit the {wanted} cannot see its noise. Only inference='placebo' is valid.")
    if wanted == "placebo" and donors < treated + 2:
        raise DataError(f"Placebos for {treated} treated units need {treated + 2} donors. Use inference='bootstrap'.")
    return wanted


def placebo_fields(case: Case, impute: Imputer, actual: Gap, most: int, seed: int) -> dict[str, Any]:
    """Donors are treated in name only, and imputed from the other donors."""
    treated, starts, donors = case.actual
    groups = _placebo_groups(donors, len(treated), most, np.random.default_rng(seed))
    gaps = _refit(case, impute, (Assignment(g, starts, np.setdiff1d(donors, g, True)) for g in groups), len(groups))
    paths, effects, before, after, scales = map(np.array, zip(*gaps, strict=True))
    # Units that were harder to predict than most are allowed larger gaps, the treated one included.
    typical = np.median([*scales, actual.scale]) or np.mean([*scales, actual.scale]) or 1.0
    scaled = effects * max(actual.scale, typical) / np.maximum(scales, typical)
    labels = case.panel.units[np.ravel(groups)] if len(treated) == 1 else pd.RangeIndex(len(groups), name="placebo")
    columns = {"effect": effects, "scaled_effect": scaled, "before_rmse": before, "after_rmse": after}
    return {
        "covariance": effects.var() if len(treated) == 1 else np.mean(scaled**2),
        "degrees_of_freedom": float(min(len(donors), len(groups)) - 1),
        "placebos": pd.DataFrame(columns, labels),
        "placebo_paths": paths,
    }


def bootstrap_fields(case: Case, impute: Imputer, count: int, seed: int) -> dict[str, Any]:
    """Treated units and donors are each drawn with replacement."""
    (treated, starts, donors), rng = case.actual, np.random.default_rng(seed)
    picks = rng.integers(len(treated), size=(count, len(treated)))
    assignments = (Assignment(treated[pick], starts[pick], rng.choice(donors, len(donors))) for pick in picks)
    effects = [gap.effect for gap in _refit(case, impute, assignments, count)]
    fewer = min(len(treated), len(donors))
    return {"covariance": np.var(effects, ddof=1) * fewer / (fewer - 1), "degrees_of_freedom": _degrees(case)}


def jackknife_fields(case: Case, imputed: Imputed) -> dict[str, Any]:
    """Each unit is left out in turn, with the weights held (Arkhangelsky et al., 2021)."""
    weights, start = imputed.weights, case.start
    assert weights is not None
    if weights.max() > 1 - 1e-6:
        raise DataError("One donor has all the weight, so it cannot be left out. Use inference='bootstrap'.")
    changes = case.values[:, start:].mean(axis=1) - case.values[:, :start] @ imputed.time_weights
    treated, donors = changes[case.actual.treated], changes[case.actual.donors]
    shifts = np.append(
        (treated.mean() - treated) / (len(treated) - 1), weights * (donors - weights @ donors) / (1 - weights)
    )
    return {"covariance": (len(shifts) - 1) * shifts.var(), "degrees_of_freedom": _degrees(case)}


def _degrees(case: Case) -> float:
    """Welch's, for two groups of equally noisy units."""
    sizes = np.array([len(case.actual.treated), len(case.actual.donors)])
    return float(np.sum(1 / sizes) ** 2 / np.sum(1 / (sizes**2 * (sizes - 1))))


def _placebo_groups(donors: np.ndarray, size: int, most: int, rng: np.random.Generator) -> np.ndarray:
    if comb(len(donors), size) <= most:
        return np.array(list(combinations(donors, size)))
    if size == 1:
        return np.sort(rng.choice(donors, most, replace=False))[:, None]
    return np.array([rng.choice(donors, size, replace=False) for _ in range(most)])


def _refit(case: Case, impute: Imputer, assignments: Iterable[Assignment], count: int) -> list[Gap]:
    gaps = []
    with progress_bar("Refitting", count) as bar:
        for assignment in assignments:
            gaps.append(measure(case, assignment, impute(assignment)))
            bar.update()
    return gaps
