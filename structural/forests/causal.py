"""The scores of a fitted causal forest: for two arms, for several, and for a small rise in a dose."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from structural import scores
from structural.errors import warn
from structural.forests.effects import EffectFit, doses
from structural.forests.regression import LocalRegression
from structural.results.result import Finding
from structural.scores import Score
from structural.storable import storable
from structural.tables.sample import Sample
from structural.tables.treatment import Treatment


def effect_regression(
    sample: Sample, expected_outcome: np.ndarray, expected_treatment: np.ndarray, instrument: np.ndarray | None = None
) -> LocalRegression:
    """The regression of residual on residual, in which errors in the expectations matter only to second order."""
    assert sample.treatment is not None
    treatments = doses(sample.treatment) - expected_treatment
    outcomes = (sample.outcome - expected_outcome)[:, None]
    return LocalRegression(sample.weights, outcomes, treatments, treatments if instrument is None else instrument)


def with_control(propensity: np.ndarray) -> np.ndarray:
    return np.clip(np.c_[1 - propensity.sum(axis=1), propensity], 0, 1)


def check_arms(
    propensity: np.ndarray, treatment: Treatment, rows: np.ndarray, estimand: str
) -> tuple[np.ndarray, Finding]:
    """`check_overlap`, offering only the remedies that this treatment has."""
    remedy = {} if treatment.binary else {"remedy": "Keep the rows, or the arms, for which every choice was possible."}
    arrays = propensity, treatment.indicators[rows], treatment.arms or ()
    return scores.check_overlap(*arrays, estimand, name=repr(treatment.name), **remedy)


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CausalFit(EffectFit):
    """A fitted `CausalForest`."""

    kind: ClassVar[str] = "Causal"
    assumptions: ClassVar[tuple[str, ...]] = (
        "The covariates hold everything that moves both the treatment and the outcome.",
        "No covariate is itself changed by the treatment, and one row's treatment does not change another's outcome.",
    )

    @property
    def estimands(self) -> tuple[str, ...]:
        if self.treatment.arms is None:
            return "ate", "overlap"
        return tuple(scores.ESTIMANDS) if self.treatment.binary else ("ate",)

    @property
    def propensity(self) -> pd.DataFrame:
        """Each training row's chance of each arm; for a dose, its expected value."""
        if self.treatment.arms is None:
            return pd.DataFrame(self.expected_treatment, self.sample.index, [self.treatment.name])
        return pd.DataFrame(with_control(self.expected_treatment), self.sample.index, list(self.treatment.arms))

    def scores(self, *, doubly_robust: bool = True) -> pd.DataFrame:
        """Each training row's doubly robust score for each action, ready for `policy.PolicyTree`.

        With arms, a score is for the outcome under that arm; `doubly_robust=False` gives inverse-propensity scores.
        With a dose, it is for the gain per unit if the dose is left alone (`keep`), or is changed a little (`raise`,
        `lower`). A row of zero weight gets the forest's prediction.
        """
        if self.treatment.arms is None:
            return self._action_scores()
        rows, by_arm = self.sample.weights > 0, self._predicted * doubly_robust
        by_arm[rows], finding = self._arm_scores(rows, by_arm)
        if finding.problem:
            warn(finding.message)
        return pd.DataFrame(by_arm, self.sample.index, list(self.treatment.arms))

    @cached_property
    def _regression(self) -> LocalRegression:
        return effect_regression(self.sample, self.expected_outcome, self.expected_treatment)

    @property
    def _predicted(self) -> np.ndarray:
        """The outcome expected under each arm."""
        effects = self.out_of_bag[0]
        control = self.expected_outcome - np.sum(self.expected_treatment * effects, axis=1)
        return np.c_[control, control[:, None] + effects]

    def _checked_propensity(self, estimand: str, rows: np.ndarray) -> tuple[np.ndarray, Finding]:
        propensity, treatment = with_control(self.expected_treatment[rows]), self.treatment
        return check_arms(propensity, treatment, rows, estimand)

    def _arm_scores(self, rows: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, Finding]:
        propensity, finding = self._checked_propensity("ate", rows)
        arrays = self.sample.outcome[rows], self.treatment.indicators[rows], predicted[rows]
        return scores.arm_scores(*arrays, propensity), finding

    def _score(self, estimand: str, rows: np.ndarray) -> tuple[Score, tuple[Finding, ...]]:
        if self.treatment.arms is None:
            return self._dose_score(estimand, rows)
        if estimand == "ate":
            by_arm, finding = self._arm_scores(rows, self._predicted)
            return Score(by_arm[:, 1:] - by_arm[:, :1]), (finding,)
        propensity, finding = self._checked_propensity(estimand, rows)
        treated = 1 - propensity[:, 0] if estimand == "att" else propensity[:, 1]
        arrays = self.sample.outcome[rows], self.treatment.values[rows], self._predicted[rows]
        return scores.binary_score(*arrays, treated, estimand), (finding,)

    def _dose_score(self, estimand: str, rows: np.ndarray) -> tuple[Score, tuple[Finding, ...]]:
        outcome, dose = self._regression.outcomes[rows, 0], self._regression.treatments[rows, 0]
        if estimand == "overlap":
            return scores.partially_linear_score(outcome, dose), ()
        variance, finding = scores.check_variation(self._variance[rows], repr(self.treatment.name))
        effect, residual = (part[rows] for part in self._evenly_weighted)
        return Score(scores.debiased(effect, scores.shift_weights(dose, variance), residual)), (finding,)
