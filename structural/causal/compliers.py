"""`late`: the effect on those whom an instrument moves, with flexible controls."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural import scores
from structural.causal.adjustment.comparison import Comparison
from structural.causal.adjustment.doubly_robust import over_splits, pooled, second_learner
from structural.causal.iv_estimate import IVEstimate, critical_f
from structural.causal.labels import label_codes
from structural.causal.learners import CrossFitter, check_shock, learner_name
from structural.causal.linear.design import Block, Design
from structural.causal.linear.iv import EXCLUSION, estimate_design
from structural.causal.robust_sets import MomentTest
from structural.causal.samples import dropped_rows
from structural.distributed.calls import collective
from structural.errors import DataError
from structural.results.result import Finding
from structural.scores import Average, Score
from structural.tables.treatment import Treatment

_MONOTONE = "The instruments move everyone's treatment the same way, if at all."
_REMEDY = "Keep only rows for which the instrument could have gone either way, or leave out covariates that encode it."


class _Ratio(NamedTuple):
    score: Score
    overlap: Finding


class _Residuals(NamedTuple):
    values: np.ndarray
    findings: list[Finding]


@collective()
def late(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    instruments: Any,
    covariates: Any = (),
    cluster: Any = None,
    weight: Any = None,
    learner: Any = "auto",
    treatment_learner: Any = None,
    folds: int | str = 5,
    repeats: int = 1,
    missing: str = "refuse",
    seed: int = 0,
    progress: bool = True,
) -> IVEstimate:
    """The local average treatment effect.

    With one binary instrument, the rows are the effect on compliers, the `intention_to_treat` and the `first_stage`.
    With others, it is 2SLS on cross-fitted residuals: an average over compliers, weighted by the instruments' pull.
    `treatment_learner` also learns the instruments. The other arguments are those of `aipw`.
    """
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, "late", ["late"], missing=missing, instruments=instruments, **roles)
    sample, learners = comparison.sample, (learner, second_learner(learner, treatment_learner))
    if not sample.instruments:
        raise DataError("instruments= must name at least one column.")
    if comparison.treatment.arms is not None and not comparison.treatment.binary:
        raise DataError(
            f"Column {comparison.treatment.name!r} has more than two arms. Use iv, with an instrument for each."
        )
    plan = folds, repeats, seed, progress
    if len(sample.instruments) == 1 and (assigned := sample.instruments[0]).binary:
        fits = over_splits(lambda fitter: _ratio(comparison, fitter, *learners), comparison, assigned.values, *plan)
        estimate = _compliers(comparison, fits)
    else:
        parts = over_splits(lambda fitter: _residuals(comparison, fitter, *learners), comparison, None, *plan)
        estimate = _partially_linear(comparison, parts, seed)
    adjusted = f", with {learner_name(learner)} learners" * bool(sample.covariates.names)
    estimate = dataclasses.replace(
        estimate,
        description=f"Local average treatment effect for {sample.outcome_name}{adjusted}",
        findings=(*dropped_rows(sample.dropped), *estimate.findings),
        assumptions=(EXCLUSION, _MONOTONE),
    )
    estimate.warn_of_problems()
    return estimate


def _ratio(comparison: Comparison, fitter: CrossFitter, learner: Any, treatment_learner: Any) -> _Ratio:
    sample, taken, assigned = comparison.sample, comparison.treated, comparison.sample.instruments[0]
    comparison.require_rows(assigned)
    fitter.require_spread(assigned)
    chances, labels = fitter.propensities(treatment_learner, assigned), assigned.arms or ()
    chances, overlap = scores.check_overlap(
        chances, assigned.indicators, labels, name=repr(assigned.name), remedy=_REMEDY
    )
    predicted, take_up = (
        fitter.by_arm(learner, sample.outcome, assigned),
        fitter.by_arm(treatment_learner, taken, assigned),
    )
    chance = np.where(assigned.values == 1, chances[:, 1], 1 - chances[:, 0])
    return _Ratio(scores.late_score(sample.outcome, taken, assigned.values, predicted, take_up, chance), overlap)


def _compliers(comparison: Comparison, fits: list[_Ratio]) -> IVEstimate:
    sample, score, name = comparison.sample, pooled([fit.score for fit in fits]), comparison.names[0]
    parts = scores.average(Score(np.c_[score.numerator, score.denominator]), sample.weights)
    if abs(parts.values[1]) < 1e-12 * comparison.treated.std():
        raise DataError(f"The instrument does not move {comparison.treatment.name!r} at all, so nobody is a complier.")
    ratio = scores.average(score, sample.weights)
    joint = Average(np.append(ratio.values, parts.values), np.c_[ratio.influence, parts.influence], sample.clusters)
    base = joint.to_estimate("", [name, "intention_to_treat", "first_stage"], scores=comparison.scores(ratio))
    with np.errstate(divide="ignore"):
        strength = parts.values[1] ** 2 / base.covariance[2, 2]
    first_stage = pd.DataFrame(
        {"f": strength, "effective_f": strength, "needed": critical_f(1)}, pd.Index([name], name="endogenous")
    )
    # The score test takes its variance about zero, as its hypothesis says, and not about the mean.
    uncentred = sample.weights[:, None] * np.c_[score.numerator, score.denominator] / len(sample)
    test = MomentTest(parts.values[:, None], *scores.covariance_of(uncentred, sample.clusters))
    estimate = IVEstimate(**vars(base), first_stage=first_stage, tests=(test,))
    overlap = max((fit.overlap for fit in fits), key=lambda finding: finding.problem)
    return dataclasses.replace(
        estimate,
        findings=(overlap, *base.findings, *comparison.thin(sample.instruments[0]), *estimate.strength_findings()),
    )


def _instrument_columns(instruments: tuple[Treatment, ...]) -> dict[str, np.ndarray]:
    columns = {}
    for instrument in instruments:
        if instrument.arms is None or instrument.binary:
            columns[instrument.name] = instrument.values
        else:
            labels = [f"{instrument.name}[{arm}]" for arm in instrument.arms[1:]]
            columns |= dict(zip(labels, instrument.indicators[:, 1:].T, strict=True))
    return columns


def _residuals(comparison: Comparison, fitter: CrossFitter, learner: Any, treatment_learner: Any) -> _Residuals:
    sample = comparison.sample
    columns = {comparison.treatment.name: comparison.treated} | _instrument_columns(sample.instruments)
    shocks = {name: fitter.residual(treatment_learner, values) for name, values in columns.items()}
    findings = [check_shock(name, columns[name], shock) for name, shock in shocks.items()]
    return _Residuals(np.column_stack([fitter.residual(learner, sample.outcome), *shocks.values()]), findings)


def _partially_linear(comparison: Comparison, parts: list[_Residuals], seed: int) -> IVEstimate:
    sample = comparison.sample
    residuals = np.mean([part.values for part in parts], axis=0)[kept := sample.weights > 0]
    design = Design(
        Block((sample.outcome_name,), residuals[:, :1]),
        Block((), residuals[:, :0]),
        Block(tuple(comparison.names), residuals[:, 1:2]),
        Block(tuple(_instrument_columns(sample.instruments)), residuals[:, 2:]),
        clusters=() if sample.clusters is None else (np.unique(sample.clusters[kept], return_inverse=True)[1],),
        weights=sample.weights[kept],
        absorbed=[np.unique(codes[kept], return_inverse=True)[1] for codes in label_codes(sample).values()],
        findings=tuple(parts[0].findings),
    )
    return estimate_design(design, "2sls", "hc1", None, seed)
