"""Estimators built on a linear outcome model: double selection and approximate residual balancing."""

from numbers import Real
from typing import Any

import numpy as np

from structural import scores
from structural.causal.adjustment.comparison import Comparison
from structural.causal.adjustment.effect import AverageEffect
from structural.causal.labels import lost_degrees, with_label_means, without_labels
from structural.causal.learners import CrossFitter, check_shock, indicator_matrix, is_binary
from structural.distributed.calls import collective
from structural.errors import DataError, listing
from structural.numerics.balancing import balancing_weights
from structural.numerics.cross_fitted import fit_folds
from structural.numerics.lasso import select_columns
from structural.numerics.regression import regress
from structural.results.result import Finding
from structural.scores import Average, Score
from structural.tables.sample import Sample

_SPARSE = "The outcome is close to linear in a few of the covariates."
_POOR_BALANCE, _NO_BALANCE, _FEW_EFFECTIVE = 0.25, 0.5, 30


@collective()
def double_selection(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    covariates: Any = (),
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    missing: str = "refuse",
) -> AverageEffect:
    """Least squares on the treatment and every covariate that a lasso keeps for it or for the outcome.

    This is Belloni, Chernozhukov and Hansen's (2014) estimator, for a dose or for arms. If the effect varies, it is an
    average weighted by the treatment's variance given the covariates. The arguments are those of `aipw`.
    """
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, "slope", ["slope"], missing=missing, control=control, **roles)
    if comparison.treatment.arms is not None:
        comparison.require_arms("double_selection", binary=False)
    sample, doses, (chosen, finding) = comparison.sample, _doses(comparison), confounders(comparison)
    free = _free(sample, np.c_[sample.outcome, doses, sample.features[:, chosen]])
    root, first = np.sqrt(sample.weights)[:, None], 1 + doses.shape[1]
    fitted = regress(free[:, first:] * root, free[:, 1:first] * root)
    controls = free[:, first:][:, fitted.kept]
    unexplained = check_shock(comparison.treatment.name, doses, free[:, 1:first] - controls @ fitted.coefficients)
    labels = [*comparison.names, *(sample.covariates.names[place] for place in chosen[fitted.kept])]
    every = scores.project(free[:, 0], np.c_[free[:, 1:first], controls], labels, sample.weights)
    mean = Average(every.values[: first - 1], every.influence[:, : first - 1] * lost_degrees(sample), sample.clusters)
    assumed = ["The outcome and the treatment are close to linear in a few of the covariates."]
    return comparison.result("double selection", mean, [finding, unexplained], assumptions=assumed)


@collective()
def residual_balancing(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    covariates: Any = (),
    estimand: str = "ate",
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    evenness: float = 0.5,
    missing: str = "refuse",
    seed: int = 0,
) -> AverageEffect:
    """A lasso of the outcome in each arm, plus its residuals under weights that balance the covariates' means.

    This is Athey, Imbens and Wager's (2018) estimator, which needs no model of the treatment. `evenness` is their
    zeta: nearer 1 prefers even weights, nearer 0 balance. The other arguments are those of `aipw`.
    """
    if not isinstance(evenness, Real) or not 0 < evenness < 1:
        raise DataError(f"evenness= must lie between 0 and 1, not {evenness!r}.")
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, estimand, ["ate", "att", "atc"], missing=missing, control=control, **roles)
    comparison.require_arms("residual_balancing", binary=True)
    sample, (folds,) = comparison.sample, comparison.splits(5, 1, seed, comparison.treated)
    CrossFitter(sample, folds, seed).require_spread(comparison.treatment)
    matrix, names = indicator_matrix(sample)
    spreads = [1.0 if is_binary(column) else column.std() or np.inf for column in matrix.T]
    scaled, target_mass = matrix / spreads, sample.weights * comparison.target
    target = target_mass @ scaled / target_mass.sum()
    row_weights, gaps = np.zeros(len(sample)), np.zeros(len(names))
    predicted, held_out = np.zeros((2, len(sample), 2))
    for arm in (0, 1):
        rows = (comparison.treated == arm) & (sample.weights > 0)
        shares = balancing_weights(scaled[rows], target, sample.weights[rows], evenness)
        row_weights[rows] = shares * target_mass.sum() / sample.weights[rows]
        gaps = np.maximum(gaps, np.abs(shares @ scaled[rows] - target))
        fits = fit_folds(matrix, sample.outcome, sample.weights * rows, folds, logistic=False, lasso=True)
        own = sample.outcome, sample.weights * rows
        predicted[:, arm] = with_label_means(sample, fits.averaged(matrix), *own, None)
        held_out[:, arm] = with_label_means(sample, fits.held_out(matrix, folds), *own, folds)
    # A lasso's own residuals understate the noise, so the error comes from held-out ones.
    mean = weighted_residuals(comparison, held_out, row_weights)
    mean = mean._replace(values=weighted_residuals(comparison, predicted, row_weights).values)
    findings = _balance_findings(gaps, names, sample.weights * row_weights, comparison)
    return comparison.result("residual balancing", mean, findings, row_weights=row_weights, assumptions=[_SPARSE])


def confounders(comparison: Comparison) -> tuple[np.ndarray, Finding]:
    """The numeric covariates that a lasso keeps for the outcome or for the treatment, once labels are absorbed."""
    sample, names = comparison.sample, comparison.sample.covariates.names
    numeric, root = np.flatnonzero([name not in sample.covariates.levels for name in names]), np.sqrt(sample.weights)
    columns, targets = (
        _free(sample, v) * root[:, None]
        for v in (sample.features[:, numeric], np.c_[sample.outcome, _doses(comparison)])
    )
    kept = numeric[
        np.unique(np.concatenate([select_columns(columns, target, sample.clusters) for target in targets.T]))
    ]
    chosen = listing([names[place] for place in kept], 10) or "none"
    return kept, Finding(f"The lasso kept {len(kept)} of {len(numeric):,} numeric covariates: {chosen}.")


def _free(sample: Sample, values: np.ndarray) -> np.ndarray:
    """Less their means and the labels' effects. A column that only rounding keeps from zero becomes zero."""
    free = without_labels(sample, values - sample.weights @ values / len(sample))
    return free * (np.linalg.norm(free, axis=0) > 1e-10 * np.linalg.norm(values, axis=0))


def weighted_residuals(comparison: Comparison, predicted: np.ndarray, row_weights: np.ndarray) -> Average:
    """The target's mean predicted effect, plus the weighted residuals of the treated less those of the controls."""
    sample, treated = comparison.sample, comparison.treated
    residual = sample.outcome - np.where(treated == 1, predicted[:, 1], predicted[:, 0])
    guess = comparison.target * (predicted[:, 1] - predicted[:, 0])
    score = Score(scores.debiased(guess, (2 * treated - 1) * row_weights, residual), comparison.target)
    return scores.average(score, sample.weights, sample.clusters)


def _doses(comparison: Comparison) -> np.ndarray:
    treatment = comparison.treatment
    return treatment.values[:, None] if treatment.arms is None else treatment.indicators[:, 1:]


def _balance_findings(gaps: np.ndarray, names: list[str], mass: np.ndarray, comparison: Comparison) -> list[Finding]:
    by_arm = comparison.treatment.indicators * mass[:, None]
    effective = by_arm.sum(axis=0) ** 2 / (by_arm**2).sum(axis=0)
    sizes = Finding(
        f"The weights leave {effective[0]:,.0f} controls' and {effective[1]:,.0f} treated rows' worth of data."
    )
    if not names:
        return [sizes]
    worst = f"an arm's mean of {names[gaps.argmax()]!r} is {gaps.max():.2g} standard deviations from the target's"
    words = f"after weighting, {worst}. {sizes.message}"
    remedy = "Ask for estimand='att', or keep only rows that could have received either arm."
    # Weights that near the target only by resting on a handful of rows are no better than those that miss it.
    strained = (effective < np.minimum(_FEW_EFFECTIVE, comparison.treatment.indicators.sum(axis=0) / 4)).any()
    if gaps.max() > (_POOR_BALANCE if strained else _NO_BALANCE):
        raise DataError(f"No overlap: {words} {remedy}")
    if gaps.max() > _POOR_BALANCE or strained:
        return [Finding(f"Poor overlap: {words} {remedy}", problem=True)]
    return [Finding(f"At worst, {words}")]
