"""The scores of a fitted instrumental forest."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from structural import scores
from structural.forests.causal import effect_regression, with_control
from structural.forests.effects import EffectFit
from structural.forests.regression import LocalRegression
from structural.results.result import Finding
from structural.scores import Score
from structural.storable import storable
from structural.tables.treatment import Treatment

_REMEDY = "Ask for estimand='overlap', which discounts such rows, or keep only the others."


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InstrumentalFit(EffectFit):
    """A fitted `InstrumentalForest`. `expected_instrument` is each row's instrument given its covariates."""

    kind: ClassVar[str] = "Instrumental"
    assumptions: ClassVar[tuple[str, ...]] = (
        "Given the covariates, the instrument is as good as random, and moves the outcome only through the treatment.",
        "The instrument moves nobody's treatment the other way. Each effect is that on the compliers with those "
        "covariates; it holds for others only if the effect does not differ among rows with the same covariates.",
    )
    expected_instrument: np.ndarray

    @property
    def instrument(self) -> Treatment:
        return self.sample.instruments[0]

    @property
    def estimands(self) -> tuple[str, ...]:
        return ("ate", "late", "overlap") if self.instrument.binary else ("ate", "overlap")

    @cached_property
    def compliance(self) -> pd.Series:
        """For each training row, the instrument's effect on the treatment, from a causal forest, out of bag."""
        regression = self._regression
        first_stage = LocalRegression(regression.weights, regression.treatments, *2 * [regression.instruments])
        estimate = self._training(self.seed).out_of_bag(first_stage, "compliance")
        return pd.Series(estimate[:, 0], self.sample.index, name="compliance")

    def scores(self) -> pd.DataFrame:
        """Each training row's doubly robust score for the gain from each action, ready for `policy.PolicyTree`."""
        return self._action_scores()

    @cached_property
    def _regression(self) -> LocalRegression:
        residual = self.instrument.values[:, None] - self.expected_instrument
        return effect_regression(self.sample, self.expected_outcome, self.expected_treatment, residual)

    def _score(self, estimand: str, rows: np.ndarray) -> tuple[Score, tuple[Finding, ...]]:
        regression, name = self._regression, repr(self.instrument.name)
        outcome, treatment, instrument = (
            part[rows, 0] for part in (regression.outcomes, regression.treatments, regression.instruments)
        )
        clusters = None if self.sample.clusters is None else self.sample.clusters[rows]
        strength = scores.check_strength(treatment, instrument, self.sample.weights[rows], clusters, name)
        if estimand == "overlap":
            return scores.partially_linear_score(outcome, treatment, instrument), (strength,)
        if self.instrument.binary:
            arrays = with_control(self.expected_instrument[rows]), self.instrument.indicators[rows]
            chances, spread = scores.check_overlap(*arrays, self.instrument.arms or (), name=name, remedy=_REMEDY)
            chance = chances[:, 1] / chances.sum(axis=1)
            variance, effect = chance * (1 - chance), self.out_of_bag[0][rows, 0]
            residual = outcome - effect * treatment
        else:
            variance, spread = scores.check_variation(self._variance[rows], name)
            effect, residual = (part[rows] for part in self._evenly_weighted)
        compliance = self.compliance.to_numpy()[rows]
        if estimand == "late":
            return self._late_score(rows, chance, effect, compliance), (strength, spread)
        compliance, moved = scores.check_compliance(compliance, name)
        weights = scores.instrument_weights(instrument, variance, compliance)
        return Score(scores.debiased(effect, weights, residual)), (strength, spread, moved)

    def _late_score(self, rows: np.ndarray, chance: np.ndarray, effect: np.ndarray, compliance: np.ndarray) -> Score:
        shift = compliance[:, None] * (np.arange(2) - chance[:, None])
        predicted = self.expected_outcome[rows, None] + effect[:, None] * shift
        observed = self.sample.outcome[rows], self.treatment.values[rows], self.instrument.values[rows]
        return scores.late_score(*observed, predicted, self.expected_treatment[rows] + shift, chance)
