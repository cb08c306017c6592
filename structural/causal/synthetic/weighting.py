"""Synthetic control and synthetic difference-in-differences."""

from typing import Any

import numpy as np

from structural.causal.synthetic.analysis import analyse, check_options
from structural.causal.synthetic.case import Assignment, Imputed, read_case
from structural.causal.synthetic.estimate import SyntheticEstimate
from structural.causal.synthetic.inference import choose_inference
from structural.causal.synthetic.predictors import Predictors, earlier_periods
from structural.distributed.calls import collective
from structural.numerics.simplex import simplex_weights

_JACKKNIFE_DONORS = 10


@collective()
def synthetic_control(
    data: Any,
    *,
    outcome: str,
    unit: str,
    period: str,
    treated: Any,
    start: Any,
    donors: Any = None,
    predictors: Any = None,
    importance: Any = "fit",
    fit_periods: Any = None,
    inference: str = "auto",
    replications: int = 500,
    missing: str = "refuse",
    seed: int = 0,
) -> SyntheticEstimate:
    """The mean gap, from `start` on, between the treated and the mix of donors that tracked them best before.

    Args:
        data: A pandas or polars data frame, with a row for each unit and period.
        outcome: The outcome's column.
        unit: The column of units.
        period: The column of periods: numbers, dates or pandas periods.
        treated: The treated unit's label, or a list. Several are matched as their mean.
        start: The first treated period.
        donors: The untreated units that may be used; by default all.
        predictors: What to match instead of every earlier outcome. A column stands for its mean before the start, and
            a pair such as `("sales", [1980, 1981])` for its mean in those periods.
        importance: Of the standardised predictors: what best tracks the outcome (`"fit"`), `"equal"`, or numbers.
        fit_periods: The periods in which the outcome is tracked; by default all before the start.
        inference: `"placebo"`, `"bootstrap"`, or `"auto"`: placebos unless the treated are many beside the donors.
        replications: The most placebos or resamples.
        missing: `"refuse"` gaps in the outcome, or `"drop"` the donors that have any.
        seed: For resamples, and for placebos when not all are used.
    """
    check_options(inference, ("bootstrap",), replications, seed)
    case = read_case(data, {"outcome": outcome, "unit": unit, "period": period}, treated, start, donors, str(missing))
    kind = choose_inference(case, inference, "bootstrap")
    tracked = case.values[:, earlier_periods(fit_periods, case, "fit_periods=")]
    matched = None if predictors is None else Predictors.of(case, predictors, importance)

    def impute(assignment: Assignment) -> Imputed:
        gaps = _gaps(tracked, assignment)
        weights = simplex_weights(gaps) if matched is None else matched.solve(assignment, gaps)[0]
        return Imputed(weights @ case.values[assignment.donors], weights)

    balance = None if matched is None else matched.balance(case.actual, _gaps(tracked, case.actual))
    return analyse("Synthetic control", case, impute, kind, replications, seed, balance=balance)


@collective()
def synthetic_did(
    data: Any,
    *,
    outcome: str,
    unit: str,
    period: str,
    treated: Any,
    start: Any,
    donors: Any = None,
    inference: str = "auto",
    replications: int = 500,
    missing: str = "refuse",
    seed: int = 0,
) -> SyntheticEstimate:
    """A difference-in-differences between weighted donors and weighted earlier periods (Arkhangelsky et al., 2021).

    The donors need only move in parallel with the treated, at any level. The arguments are those of
    `synthetic_control`. `inference` may also be `"jackknife"`, which `"auto"` prefers from ten donors on.
    """
    check_options(inference, ("bootstrap", "jackknife"), replications, seed)
    case = read_case(data, {"outcome": outcome, "unit": unit, "period": period}, treated, start, donors, str(missing))
    kind = choose_inference(
        case, inference, "jackknife" if len(case.actual.donors) >= _JACKKNIFE_DONORS else "bootstrap"
    )
    before, after = case.values[:, : case.start], case.values[:, case.start :]
    noise = np.diff(before[case.actual.donors]).var(ddof=1)
    ridge = case.start * np.sqrt(len(case.actual.treated) * after.shape[1]) * noise
    shifts = before - after.mean(axis=1, keepdims=True)

    def impute(assignment: Assignment) -> Imputed:
        gaps, changes = _gaps(before, assignment), shifts[assignment.donors]
        weights = simplex_weights(gaps - gaps.mean(axis=0), ridge)
        time_weights = simplex_weights(changes - changes.mean(axis=0))
        return Imputed(weights @ case.values[assignment.donors] - time_weights @ gaps @ weights, weights, time_weights)

    return analyse("Synthetic difference-in-differences", case, impute, kind, replications, seed)


def _gaps(values: np.ndarray, assignment: Assignment) -> np.ndarray:
    """Periods by donors: each donor less the mean of the treated."""
    return (values[assignment.donors] - values[assignment.treated].mean(axis=0)).T
