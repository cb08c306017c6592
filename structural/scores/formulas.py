"""The scores. Each is a model's guess plus a weighted residual, and has the right mean if either part is right.

Every prediction passed in must have been made without the row's own data: cross-fitted, or out of bag.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from structural.errors import require_one_of

Rows = Float[np.ndarray, " row"]
ByArm = Float[np.ndarray, "row arm"]

ESTIMANDS = {
    "ate": "Average treatment effect",
    "att": "Average effect on the treated",
    "atc": "Average effect on the controls",
    "overlap": "Overlap-weighted average effect",
}


class Score(NamedTuple):
    """An estimand that solves `E[numerator - estimand * denominator] = 0`. A plain mean has a denominator of one.

    The numerator has a value for each row, or a column for each of several estimands.
    """

    numerator: np.ndarray
    denominator: np.ndarray | float = 1.0


def debiased(guess: np.ndarray, weight: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """The common form of Athey and Wager (2021): `guess + weight * residual`."""
    return guess + weight * residual


def arm_scores(outcome: Rows, received: ByArm, predicted: ByArm, propensity: ByArm) -> ByArm:
    """Each row's score for its outcome under each arm: `mu_a + 1{W = a} (Y - mu_a) / e_a`.

    `received` is 1 for the row's own arm, and only that arm's propensity is read, so logged propensities can be
    passed as one column. Predictions of zero give inverse-propensity scores.
    """
    weight = np.divide(received, propensity, out=np.zeros(received.shape), where=received != 0)
    return debiased(predicted, weight, outcome[:, None] - predicted)


def binary_score(outcome: Rows, treated: Rows, predicted: ByArm, propensity: Rows, estimand: str = "ate") -> Score:
    """The score of one of `ESTIMANDS`. `predicted` holds the control and the treated outcome, in that order.

    The effect on the treated reads only the control column, and that on the controls only the treated one.
    Overlap weights are `e (1 - e)`.
    """
    require_one_of("estimand", estimand, ESTIMANDS)
    control, treatment = predicted.T
    if estimand == "ate":
        arms = arm_scores(outcome, np.c_[1 - treated, treated], predicted, np.c_[1 - propensity, propensity])
        return Score(arms[:, 1] - arms[:, 0])
    if estimand == "att":
        odds = np.divide(propensity, 1 - propensity, out=np.zeros(len(outcome)), where=treated == 0)
        return Score((treated - odds) * (outcome - control), treated)
    if estimand == "atc":
        mirrored = binary_score(outcome, 1 - treated, predicted[:, ::-1], 1 - propensity, "att")
        return Score(-mirrored.numerator, mirrored.denominator)
    return partially_linear_score(outcome - control - propensity * (treatment - control), treated - propensity)


def partially_linear_score(
    outcome_residual: Rows, treatment_residual: Rows, instrument_residual: Rows | None = None
) -> Score:
    """Robinson's (1988) regression of residual on residual, instrumented if there is an instrument."""
    instrument = treatment_residual if instrument_residual is None else instrument_residual
    return Score(instrument * outcome_residual, instrument * treatment_residual)


def late_score(
    outcome: Rows, treatment: Rows, instrument: Rows, predicted: ByArm, take_up: ByArm, propensity: Rows
) -> Score:
    """The effect on compliers: a binary instrument's effect on the outcome over its effect on the treatment.

    `predicted` and `take_up` are the outcome and the treatment expected with the instrument off and on, and
    `propensity` is the chance that it is on.
    """
    reduced_form = binary_score(outcome, instrument, predicted, propensity)
    return Score(reduced_form.numerator, binary_score(treatment, instrument, take_up, propensity).numerator)


def instrument_weights(instrument_residual: Rows, instrument_variance: Rows, compliance: Rows) -> Rows:
    """Weights for `debiased` that recover the average of `Cov(Y, Z | x) / Cov(W, Z | x)` (Aronow and Carnegie, 2013).

    `compliance` is the instrument's effect on the treatment given x. A binary instrument's variance is `z (1 - z)`.
    """
    return instrument_residual / (instrument_variance * compliance)


def shift_weights(treatment_residual: Rows, treatment_variance: Rows) -> Rows:
    """Weights for `debiased` that recover the effect of a small rise in a continuous treatment, per unit of it.

    They are minus the slope of the treatment's log density if it is normal given x, and right for any density if the
    outcome is linear in the treatment given x.
    """
    return treatment_residual / treatment_variance
