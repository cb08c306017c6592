"""Whether each row could have received the arms that an estimand compares, and whether an instrument moves it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from structural.errors import DataError, show
from structural.numerics.regression import WEAK_F
from structural.results.result import Finding
from structural.scores.averages import average
from structural.scores.formulas import ByArm, Rows, partially_linear_score

FLOOR = 0.01
_REFUSED_SHARE = 0.10
_WARNED_SHARE = 0.01
_LEAST_UNEXPLAINED = 0.05
_REMEDY = (
    "Ask for estimand='att' or estimand='overlap', which need less overlap; or keep only rows that could have "
    "received any arm; or leave out covariates that merely encode the treatment."
)


def check_overlap(
    propensity: ByArm,
    received: ByArm,
    arms: Sequence[Any],
    estimand: str = "ate",
    *,
    name: str = "the treatment",
    remedy: str = _REMEDY,
) -> tuple[ByArm, Finding]:
    """Propensities raised to a floor, and a finding on how many needed it. Refuses if too many did.

    The floor is 0.01, or a tenth of an arm's share of the rows if that is less, so a rare arm is no fault in itself.
    The average effect needs every arm to be possible for every row. The effect on the treated needs the treated to
    have had a chance of being controls, and the reverse for `"atc"`. Overlap weights need only `require_variation`.
    More than 1% of the target's rows under the floor is a problem, and more than 10% is refused.
    """
    floor = np.minimum(FLOOR, received.mean(axis=0) / 10)
    low = propensity < floor
    spans = f"{propensity[:, 1:].min():.3g} to {propensity[:, 1:].max():.3g}"
    if estimand == "overlap":
        require_variation(received, propensity, name)
        return propensity, Finding(f"Propensities run from {spans}; overlap weights discount the extreme ones.")
    if estimand != "ate":
        target = int(estimand == "att")
        floor[target] = 0.0
        low = (propensity < floor)[received[:, target] == 1]
    raised, stranded = np.maximum(propensity, floor), low.any(axis=1)
    if not stranded.any():
        return raised, Finding(f"Propensities run from {spans}: no row lacks overlap.")
    arm = int(low.sum(axis=0).argmax())
    whose = {"ate": "rows", "att": "treated rows", "atc": "control rows"}[estimand]
    words = (
        f"{stranded.sum():,} of {stranded.size:,} {whose} have almost no chance of some arm of {name} "
        f"(for {low[:, arm].sum():,} of them, under {floor[arm]:.2g} for arm {show(arms[arm])})"
    )
    if stranded.mean() > _REFUSED_SHARE:
        raise DataError(f"No overlap: {words}, so the data do not say what it would do to them. {remedy}")
    if stranded.mean() > _WARNED_SHARE:
        return raised, Finding(f"Poor overlap: {words}, so their effects are extrapolated. {remedy}", problem=True)
    return raised, Finding(f"{words}; these propensities were raised to that floor.")


def require_variation(received: ByArm, expected: ByArm, name: str, least: float = _LEAST_UNEXPLAINED) -> None:
    """Refuse a treatment of whose variance the covariates leave less than this share unexplained, out of sample."""
    if (np.mean((received - expected) ** 2, axis=0) <= least * received.var(axis=0)).any():
        raise DataError(
            f"No overlap: the covariates all but determine {name}, so no similar rows differ in it. Leave out "
            "covariates that merely encode it. If a rule assigned it, this method cannot find its effect."
        )


def check_known(
    received: Rows, claimed: Rows, weights: Rows, clusters: np.ndarray | None, subject: str
) -> list[Finding]:
    """Test a propensity, or an expected dose, that the user gave: residuals must be unrelated to it and average zero.

    A gap of over four standard errors is a problem, and is refused if it also exceeds 5% of the treatment's spread.
    """
    mean, findings = np.average(claimed, weights=weights), []
    tilt = (claimed - mean) / claimed.std() if np.ptp(claimed) > 0 else np.zeros(len(claimed))
    faults = (
        f"has a mean of {np.average(received, weights=weights):.3g}, not {mean:.3g}",
        "does not rise in step with it",
    )
    for direction, fault in zip((1.0, tilt), faults, strict=True):
        gaps = weights * (received - claimed) * direction / weights.sum()
        if abs(gaps.sum()) > 4 * np.linalg.norm(gaps if clusters is None else np.bincount(clusters, gaps)):
            words = f"The data contradict propensity=: {subject} {fault}. Correct it, or leave it out to estimate it."
            if abs(gaps.sum()) > 0.05 * received.std():
                raise DataError(words)
            findings.append(Finding(words, problem=True))
    return findings


def variance_floor(variance: Rows) -> float:
    """The least conditional variance that a score divides by: 2% of the mean."""
    return 0.02 * float(variance.mean())


def check_variation(variance: Rows, name: str) -> tuple[Rows, Finding]:
    """Overlap for a dose: its variance given the covariates, raised to the floor, and a finding."""
    return _floored(variance, variance_floor(variance), f"{name} hardly varies given the covariates", "'overlap'")


def check_compliance(compliance: Rows, name: str) -> tuple[Rows, Finding]:
    """The instrument's effect on the treatment given the covariates, kept beyond a tenth of its mean, and a finding."""
    mean = compliance.mean()
    words = f"{name} hardly moves the treatment, or moves it the other way,"
    floored, finding = _floored(compliance / mean, 0.1, words, "'late' or 'overlap'")
    return floored * mean, finding


def check_strength(
    treatment_residual: Rows, instrument_residual: Rows, weights: Rows, clusters: np.ndarray | None, name: str
) -> Finding:
    """The robust first-stage F statistic of one instrument. Below 10 it is a problem."""
    slope = average(partially_linear_score(treatment_residual, instrument_residual), weights, clusters)
    estimate = slope.to_estimate("", [name])
    statistic = estimate.estimate**2 / max(estimate.std_error**2, 1e-300)
    if statistic >= WEAK_F:
        return Finding(f"The first-stage F statistic of {name} is {statistic:,.4g}.")
    words = f"{name} is a weak instrument (first-stage F = {statistic:.2g}), so estimates and intervals are unreliable."
    return Finding(f"{words} Find a stronger one, or more rows.", problem=True)


def _floored(divisor: Rows, floor: float, fault: str, safer: str) -> tuple[Rows, Finding]:
    low = divisor < floor
    words = f"{fault} in {low.sum():,} of {low.size:,} rows"
    remedy = f"Ask for estimand={safer}, where such rows count for little, or leave them out."
    if low.mean() > _REFUSED_SHARE:
        raise DataError(f"No overlap: {words}, so the data do not say what the effect is for them. {remedy}")
    if not low.any():
        return divisor, Finding(f"There is no row where {fault.rstrip(',')}.")
    problem = bool(low.mean() > _WARNED_SHARE)
    return np.maximum(divisor, floor), Finding(f"{words}." + problem * f" {remedy}", problem)
