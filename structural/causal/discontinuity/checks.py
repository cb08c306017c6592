"""What can be checked of a discontinuity, in words."""

import numpy as np

from structural.causal.discontinuity.estimate import RDEstimate
from structural.causal.robust_sets import set_words
from structural.errors import listing
from structural.results.result import Finding

_ALARM = 0.01
_FEW_VALUES = 10
_FEW_DEGREES = 4


def design_findings(fit: RDEstimate, nearest: np.ndarray) -> list[Finding]:
    """`nearest` is the distance from the cutoff to the first row on each side."""
    return [*_support(fit, nearest), *_first_stage(fit), _density(fit), *_balance(fit)]


def _support(fit: RDEstimate, nearest: np.ndarray) -> list[Finding]:
    widths, rows, values = (fit.sides[name].to_numpy() for name in ("bandwidth", "rows_used", "values_used"))
    used = f"The estimate uses {rows[0]:,} rows within {widths[0]:.4g} below the cutoff"
    findings = [Finding(f"{used} and {rows[1]:,} within {widths[1]:.4g} above.")]
    if values.min() < _FEW_VALUES:
        words = (
            f"{fit.labels[0]!r} takes only {values[0]} distinct values within the bandwidth below the cutoff and "
            f"{values[1]} above, so the estimate leans on the polynomial's shape. Compare other bandwidths."
        )
        findings.append(Finding(words, problem=True))
    elif (nearest > widths / 3).any():
        words = (
            f"The nearest rows lie {nearest[0]:.3g} below the cutoff and {nearest[1]:.3g} above, so the estimate is "
            "an extrapolation. Check cutoff=."
        )
        findings.append(Finding(words, problem=True))
    if np.isfinite(degrees := fit.robust.degrees[0]):
        words = f"The interval is Student's t, with {degrees:.3g} effective degrees of freedom."
        thin = " Few rows or clusters carry the estimate, so it is only a rough guide."
        findings.append(Finding(words + thin * bool(degrees < _FEW_DEGREES), problem=bool(degrees < _FEW_DEGREES)))
    return findings


def _first_stage(fit: RDEstimate) -> list[Finding]:
    if fit.test is None:
        return []
    strength = f"{fit.labels[2]!r} changes by {fit.values[-1]:.3g} at the cutoff, with F = {fit.first_stage_f:,.3g}"
    if not fit.weak:
        return [Finding(f"The first stage is clear: {strength}.")]
    verdict = "There is no clear first stage" if fit.robust.p_values[-1] > 0.05 else "The first stage is weak"
    words = (
        f"{verdict}: {strength}. The estimate and its standard error can mislead. The interval covers the "
        f"weak-instrument-robust Anderson-Rubin set, which at 95% is {set_words(fit.anderson_rubin())}."
    )
    return [Finding(words, problem=True)]


def _density(fit: RDEstimate) -> Finding:
    if fit.density is None:
        return Finding(f"{fit.labels[0]!r} has too few values for a test of its density at the cutoff.")
    if (p_value := fit.density.p_value) >= _ALARM:
        return Finding(f"The test for a jump in the density of {fit.labels[0]!r} at the cutoff has p = {p_value:.2g}.")
    return Finding(
        f"The density of {fit.labels[0]!r} jumps at the cutoff (p = {p_value:.2g}). If units chose their side, the "
        "estimate is not causal. Heaped values, or repeated rows without cluster=, can also cause this: see plot().",
        problem=True,
    )


def _balance(fit: RDEstimate) -> list[Finding]:
    if fit.balance is None:
        return []
    names = np.array(fit.balance.names)
    if not (jumping := fit.balance.p_values < _ALARM / len(names)).any():
        return [Finding("No covariate changes clearly at the cutoff.")]
    words = (
        f"The covariates {listing(names[jumping])} change at the cutoff. Either the two sides are not comparable, or "
        "these are outcomes of the treatment and should be left out. See fit.balance."
    )
    return [Finding(words, problem=True)]
