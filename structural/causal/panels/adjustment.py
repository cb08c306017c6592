"""One two-period comparison of treated units with controls (Sant'Anna and Zhao, 2020)."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from structural.errors import DataError, listing
from structural.numerics.regression import regress

METHODS = ("dr", "ipw", "regression")
# Treated units for each coefficient: too few for a logit, and few enough for it to separate them by chance.
_TOO_FEW, _SEPARABLE = 3, 10
_UNMATCHED_LIMIT = 0.25
_NEWTON_STEPS = 30


@dataclass(eq=False)
class Notes:
    """What the comparisons had to work around, gathered so that each thing is said once."""

    collinear: dict[str, None] = field(default_factory=dict)
    unweighted: dict[object, None] = field(default_factory=dict)
    unmatched: dict[object, None] = field(default_factory=dict)
    skipped: list[tuple[object, object]] = field(default_factory=list)


class Comparison:
    """Everything that does not depend on the outcome, so that a cohort's periods can share it.

    `treated` and `controls` are sampling weights over all units, zero outside each group.

    Attributes:
        mass: The treated units' total weight.
        matched: Each control's weight in the estimate. These also add up to `mass`.
        inflation: How much fitting the covariates shrinks the controls' squared residuals.
    """

    def __init__(self, treated: np.ndarray, controls: np.ndarray) -> None:
        self.treated, self.controls, self.mass = treated, controls, treated.sum()
        self.matched, self.inflation = controls * (self.mass / controls.sum()), 1.0
        self.counts = np.count_nonzero(treated), np.count_nonzero(controls)

    def effect(self, change: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The effect, and `mass` times the influence on it of each treated unit and each control."""
        gain, trend = self.treated @ change / self.mass, self.matched @ change / self.mass
        return gain - trend, self.treated * (change - gain), self.matched * (trend - change)


class AdjustedComparison(Comparison):
    """With a regression among the controls, weights from a logit, or both."""

    def __init__(
        self,
        treated: np.ndarray,
        controls: np.ndarray,
        features: np.ndarray,
        names: list[str],
        method: str,
        cohort: object,
        notes: Notes,
    ) -> None:
        super().__init__(treated, controls)
        self.basis = basis = _basis(treated, controls, features, np.array(names), cohort, notes)
        self.reweighted = np.zeros(len(treated))
        self.weighted = method != "regression" and self._reweight(cohort, notes)
        self.regressed = method != "ipw" or not self.weighted
        if method != "regression" and not self.weighted:
            notes.unweighted[cohort] = None
        self.matched = self.reweighted
        if self.regressed:
            self.solver = np.linalg.solve((basis * controls) @ basis.T, basis * controls)
            self.matched = self.reweighted + (basis @ (treated - self.reweighted)) @ self.solver
            self.inflation = max(self.counts[1] - 1, 1) / max(self.counts[1] - len(basis), 1)

    def _reweight(self, cohort: object, notes: Notes) -> bool:
        """Weight the controls by their odds of treatment, unless the cohort is too small for that."""
        if (per_coefficient := self.counts[0] / len(self.basis)) < _TOO_FEW:
            return False
        weights = self.treated + self.controls
        index, self.information = _logit(self.basis, self.treated, weights)
        odds = np.exp(np.minimum(index, 50))
        # One control like such a unit would have to stand in for the whole cohort.
        unmatched = self.treated @ (odds > self.mass / self.controls.sum() * max(self.counts[1], 50)) / self.mass
        if unmatched > _UNMATCHED_LIMIT / 5:
            notes.unmatched[cohort] = None
        if unmatched > _UNMATCHED_LIMIT:
            if per_coefficient < _SEPARABLE:
                return False
            raise DataError(
                f"There is almost no overlap: by their covariates, {unmatched:.0%} of cohort {cohort} resemble no "
                "control. Leave out the covariates that tell them apart, drop those units, or extrapolate with "
                "method='regression'."
            )
        surprise = self.treated - weights * expit(index)
        self.surprises = [self.basis * (surprise * (side > 0)) for side in (self.treated, self.controls)]
        self.reweighted = self.controls * odds * (self.mass / (self.controls @ odds))
        return True

    def effect(self, change: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        residuals = change - (self.solver @ change) @ self.basis if self.regressed else change
        gain, trend = self.treated @ residuals / self.mass, self.reweighted @ residuals / self.mass
        own, other = self.treated * (residuals - gain), self.reweighted * trend - self.matched * residuals
        if self.weighted:
            slope = np.linalg.solve(self.information, self.basis @ (self.reweighted * (residuals - trend)))
            own -= slope @ self.surprises[0]
            other -= slope @ self.surprises[1]
        return gain - trend, own, other


def _basis(
    treated: np.ndarray, controls: np.ndarray, features: np.ndarray, names: np.ndarray, cohort: object, notes: Notes
) -> np.ndarray:
    """A constant and the covariates that can be told apart, made orthonormal; zero for units outside the comparison."""
    used = (treated + controls) > 0
    terms = np.vstack([used, np.where(used, features, 0.0)])
    everyone = regress(terms.T, np.zeros((len(used), 0)))
    notes.collinear |= dict.fromkeys(names[~everyone.kept[1:]].tolist())
    terms, count = terms[everyone.kept], np.count_nonzero(controls)
    if count <= len(terms) > 1:
        raise DataError(
            f"Cohort {cohort} has {count} controls in some period, too few to adjust for {len(terms) - 1} covariates. "
            "Use fewer covariates, or leave out the periods with few controls."
        )
    if not (seen := regress(terms[:, controls > 0].T, np.zeros((count, 0))).kept).all():
        raise DataError(
            f"There is no overlap: {listing(names[everyone.kept[1:]][~seen[1:]])} sets units of cohort {cohort} apart "
            "from every control. Leave it out, merge its rare labels, or drop those units."
        )
    return np.linalg.inv(everyone.triangle).T @ terms * np.sqrt(used.sum())


def _logit(basis: np.ndarray, successes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index and the information. A whisper of a ridge keeps both finite if some controls resemble no one."""
    ridge, share = 1e-12 * weights.sum() * np.eye(len(basis)), successes.sum() / weights.sum()
    index = np.full(len(weights), np.log(share / (1 - share)))
    for _ in range(_NEWTON_STEPS):
        chance = expit(index)
        information = (basis * (weights * chance * (1 - chance))) @ basis.T + ridge
        slope = basis @ (successes - weights * chance)
        step = np.linalg.solve(information, slope)
        move, gain = step @ basis, slope @ step / weights.mean()
        while gain > 1 and _deviance(index + move, successes, weights) > _deviance(index, successes, weights):
            move /= 2
        index += move
        if gain < 1e-12:
            break
    return index, information


def _deviance(index: np.ndarray, successes: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (np.maximum(index, 0) + np.log1p(np.exp(-np.abs(index)))) - successes @ index)
