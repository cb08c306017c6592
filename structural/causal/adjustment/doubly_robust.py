"""Cross-fitted estimators that need only one of two models to be right: `aipw` and `partially_linear`."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from structural import scores
from structural.causal.adjustment.adaptive import adaptive_aipw, is_adaptive
from structural.causal.adjustment.comparison import Comparison, inverse_weights
from structural.causal.adjustment.effect import AverageEffect
from structural.causal.labels import lost_degrees
from structural.causal.learners import CrossFitter, check_shock, learner_name, require_learner
from structural.distributed.calls import collective
from structural.errors import DataError, listing
from structural.numerics.threads import progress_bar
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.scores import ESTIMANDS, Average, Score
from structural.tables.columns import column_names, read_numbers
from structural.tables.frames import position


class Split(NamedTuple):
    """One split's scores, and the two mean squares whose product scales the bias from an omitted confounder."""

    score: Score
    residual: np.ndarray
    weight_square: Score
    propensity: np.ndarray | None
    findings: tuple[Finding, ...]


@collective()
def aipw(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    covariates: Any = (),
    estimand: str = "ate",
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    learner: Any = "auto",
    treatment_learner: Any = None,
    propensity: Any = None,
    folds: int | str = 5,
    repeats: int = 1,
    missing: str = "refuse",
    seed: int = 0,
    progress: bool = True,
) -> AverageEffect:
    """Cross-fitted augmented inverse-propensity weighting: right if the outcome model or the propensity is.

    A bandit's log is recognised, and gets adaptively weighted scores from its own propensities.

    Args:
        data: A pandas or polars data frame.
        outcome: A column of numbers, or of yes and no.
        treatment: A 0/1 column, or labels of two or more arms.
        covariates: Columns of numbers or labels, measured before the treatment.
        estimand: `"ate"`, `"att"`, `"atc"` or `"overlap"`.
        cluster: A column; rows that share a label may be dependent.
        weight: A column of sampling weights.
        control: The control arm's label.
        learner: `"auto"`, `"forest"`, `"lasso"`, `"linear"` (a logit for 0/1 targets), or a scikit-learn estimator.
        treatment_learner: For the propensity, if not the same.
        propensity: If it is known: a number or a column, or a mapping from each arm to one.
        folds: How many, or a column that assigns them.
        repeats: How many random splits to average the scores over.
        missing: `"refuse"` missing values, or `"drop"` their rows.
        seed: Decides the folds and the forests.
        progress: Whether long work shows a progress bar.
    """
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    if is_adaptive(data, treatment):
        del roles["treatment"]
        return adaptive_aipw(data, estimand=estimand, control=control, missing=missing, **roles)
    comparison = Comparison.read(data, estimand, list(ESTIMANDS), missing=missing, control=control, **roles)
    comparison.require_arms("aipw" if estimand == "ate" else f"estimand={estimand!r}", binary=estimand != "ate")
    treatment_learner = second_learner(learner, treatment_learner)
    known = None if propensity is None else known_propensities(comparison, propensity)

    def fit(fitter: CrossFitter) -> Split:
        return aipw_split(comparison, fitter, learner, treatment_learner, known)

    fits = over_splits(fit, comparison, comparison.treated, folds, repeats, seed, progress)
    return _result(comparison, f"AIPW with {learner_name(learner)} learners", fits)


@collective()
def partially_linear(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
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
) -> AverageEffect:
    """The slope in `outcome = slope * treatment + f(covariates) + noise`, for a dose or a 0/1 treatment.

    If the slope varies, this is its average, weighted by the treatment's variance given the covariates. The arguments
    are those of `aipw`.
    """
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, "slope", ["slope"], missing=missing, **roles)
    sample, dose = comparison.sample, comparison.treatment
    if dose.arms is not None:
        comparison.require_arms("partially_linear", binary=True)
    treatment_learner = second_learner(learner, treatment_learner)

    def fit(fitter: CrossFitter) -> Split:
        left, shock = fitter.residual(learner, sample.outcome), fitter.residual(treatment_learner, dose.values)
        unexplained, score = check_shock(dose.name, dose.values, shock), scores.partially_linear_score(left, shock)
        residual = left - scores.average(score, sample.weights).values * shock
        chance = np.clip(dose.values - shock, 0, 1)
        chances = None if dose.arms is None else np.c_[1 - chance, chance]
        return Split(score, residual, Score(np.ones(len(sample)), shock**2), chances, (unexplained,))

    fits = over_splits(fit, comparison, None if dose.arms is None else dose.values, folds, repeats, seed, progress)
    return _result(comparison, f"the partially linear model with {learner_name(learner)} learners", fits)


def second_learner(learner: Any, treatment_learner: Any) -> Any:
    require_learner("learner", learner)
    require_learner("treatment_learner", chosen := learner if treatment_learner is None else treatment_learner)
    return chosen


def over_splits(
    fit: Callable[[CrossFitter], Any],
    comparison: Comparison,
    strata: np.ndarray | None,
    folds: Any,
    repeats: int,
    seed: int,
    progress: bool,
) -> list[Any]:
    fits, assignments = [], comparison.splits(folds, repeats, seed, strata)
    with progress_bar("Cross-fitting", repeats, progress) as bar:
        for repeat, assignment in enumerate(assignments):
            fits.append(fit(CrossFitter(comparison.sample, assignment, seed * repeats + repeat, progress)))
            bar.update()
    return fits


def pooled(by_split: Sequence[Score]) -> Score:
    """Each row's score, averaged over the splits."""
    numerators, denominators = zip(*by_split, strict=True)
    return Score(np.mean(numerators, axis=0), np.mean(denominators, axis=0))


def aipw_split(
    comparison: Comparison, fitter: CrossFitter, learner: Any, treatment_learner: Any, known: np.ndarray | None
) -> Split:
    sample, arms, estimand, _ = comparison
    fitter.require_spread(arms)
    received = arms.indicators
    if known is None:
        chances = fitter.propensities(treatment_learner, arms)
        chances, finding = scores.check_overlap(chances, received, arms.arms or (), estimand, name=repr(arms.name))
    else:
        pairs = zip(arms.arms or (), received.T, known.T, strict=True)
        checks = [(got, given, sample.weights, sample.clusters, f"arm {arm!r}") for arm, got, given in pairs][1:]
        doubts = [finding for check in checks for finding in scores.check_known(*check)]
        chances, finding = known, doubts[0] if doubts else Finding("The propensities were given, and fit the data.")
    predicted = fitter.by_arm(learner, sample.outcome, arms)
    residual = sample.outcome - (received * predicted).sum(axis=1)
    if arms.binary:
        # Each arm's chance was floored on its own, and a row divides by that of the arm it received.
        treated = np.where(arms.values == 1, chances[:, 1], 1 - chances[:, 0])
        score = scores.binary_score(sample.outcome, arms.values, predicted, treated, estimand)
    else:
        by_arm = scores.arm_scores(sample.outcome, received, predicted, chances)
        score = Score(by_arm[:, 1:] - by_arm[:, :1])
    return Split(score, residual, _weight_square(comparison, chances), chances, (finding,))


def _weight_square(comparison: Comparison, chances: np.ndarray) -> Score:
    """The mean square of the residuals' weights `a`, as `2 m(a) - a^2`, which small errors in them do not move."""
    received, estimand = comparison.treatment.indicators, comparison.estimand
    if estimand == "overlap":
        return Score(np.ones(len(received)), (comparison.treated - chances[:, 1]) ** 2)
    if estimand == "ate":
        each = 2 / chances - received / chances**2
        return Score(each[:, 1:] + each[:, :1])
    target = comparison.target
    odds = chances[:, int(estimand == "att")] / chances[:, int(estimand != "att")]
    share = np.average(target, weights=comparison.sample.weights)
    return Score(2 * target * (1 + odds) - target - (1 - target) * odds**2, share * (2 * target - share))


def known_propensities(comparison: Comparison, given: Any) -> np.ndarray:
    arms, frame = comparison.treatment.arms or (), comparison.frame
    if not isinstance(given, Mapping):
        if len(arms) > 2:
            raise DataError(f"With the arms {listing(arms)}, propensity= maps each to a number or a column.")
        given = {arms[1]: given}
    chances = np.full((len(comparison.sample), len(arms)), np.nan)
    for arm, value in given.items():
        if not isinstance(value, Real):
            value = read_numbers(frame, column_names(frame, value, "propensity")[0])
        chances[:, position(arm, arms, "arm", "propensity=")] = value
    if np.isnan(chances[0]).sum() == 1:
        chances = np.where(np.isnan(chances), 1 - np.nansum(chances, axis=1, keepdims=True), chances)
    if (bad := ~((chances > 0).all(axis=1) & (np.abs(chances.sum(axis=1) - 1) < 1e-3))).any():
        raise DataError(
            f"propensity= must give every arm a chance above 0, and sum to 1, but does not in {bad.sum():,} of "
            f"{bad.size:,} rows (row {listing(comparison.sample.index[bad])}). Leave out rows whose arm was certain."
        )
    return chances


def _result(comparison: Comparison, method: str, fits: list[Split]) -> AverageEffect:
    sample = comparison.sample
    mean = scores.average(pooled([fit.score for fit in fits]), sample.weights, sample.clusters)
    if comparison.estimand == "slope":
        mean = mean._replace(influence=mean.influence * lost_degrees(sample))
    findings = list(max((fit.findings for fit in fits), key=lambda found: any(f.problem for f in found)))
    if len(fits) > 1:
        each = [scores.average(fit.score, sample.weights).values[0] for fit in fits]
        findings.append(Finding(f"The {len(fits)} splits alone give {min(each):.4g} to {max(each):.4g}."))
    chances = row_weights = None
    if fits[0].propensity is not None:
        chances = np.mean([fit.propensity for fit in fits], axis=0)
        estimand = comparison.estimand.replace("slope", "overlap")
        row_weights = inverse_weights(comparison.treatment.indicators, chances, estimand)
    scales = _bias_scales(comparison, mean, fits)
    return comparison.result(method, mean, findings, propensity=chances, row_weights=row_weights, bias_scales=scales)


def _bias_scales(comparison: Comparison, mean: Average, fits: list[Split]) -> list[Estimate]:
    """For each row of the result, the effect and the scale of its possible bias, with their joint covariance."""
    sample = comparison.sample
    noise = scores.average(pooled([Score(fit.residual**2) for fit in fits]), sample.weights)
    square = scores.average(pooled([fit.weight_square for fit in fits]), sample.weights)
    if not ((square.values > 0).all() and noise.values > 0):
        return []
    scale = np.sqrt(noise.values * square.values)
    influence = scale / 2 * (noise.influence / noise.values + square.influence / square.values)
    pairs = zip(mean.values, scale, mean.influence.T, influence.T, strict=True)
    return [
        Average(np.array([effect, size]), np.c_[own, other], sample.clusters).to_estimate("", ["effect", "scale"])
        for effect, size, own, other in pairs
    ]
