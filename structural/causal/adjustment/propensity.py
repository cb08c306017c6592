"""Estimators built on a logit propensity: weighting and matching."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from structural import scores
from structural.causal.adjustment.comparison import Comparison, inverse_weights
from structural.causal.adjustment.effect import AverageEffect
from structural.causal.adjustment.regression import confounders, weighted_residuals
from structural.causal.learners import indicator_matrix
from structural.distributed.calls import collective
from structural.errors import DataError, require_count
from structural.numerics.cross_fitted import fit_folds
from structural.results.result import Finding
from structural.scores import ESTIMANDS, Average, Score

_ROWS_PER_COLUMN = 10


class _Logit(NamedTuple):
    columns: np.ndarray
    index: np.ndarray
    chances: np.ndarray
    findings: list[Finding]


@collective()
def ipw(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    covariates: Any = (),
    estimand: str = "ate",
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    missing: str = "refuse",
) -> AverageEffect:
    """The difference of two means, weighted by a logit propensity. The error allows for estimating the logit.

    With over one covariate for ten rows of the smaller arm, a lasso first keeps those that predict the treatment or
    the outcome. The arguments are those of `aipw`.
    """
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, estimand, list(ESTIMANDS), missing=missing, control=control, **roles)
    comparison.require_arms("ipw", binary=True)
    sample, received, logit = comparison.sample, comparison.treatment.indicators, _logit(comparison)
    row_weights = inverse_weights(received, logit.chances, estimand)
    mass = received * row_weights[:, None]
    means = scores.average(Score(mass * sample.outcome[:, None], mass), sample.weights)
    influence = means.influence[:, 1] - means.influence[:, 0]
    # A row's log weight moves with the logit's index at this rate: that of the tilt, less that of its own arm.
    chance = expit(logit.index)
    tilt = {"ate": 0.0, "att": 1 - chance, "atc": -chance, "overlap": 1 - 2 * chance}[estimand]
    slope = (influence * (tilt - (comparison.treated - chance))) @ logit.columns
    curvature = logit.columns * (sample.weights * chance * (1 - chance))[:, None]
    inverse = np.linalg.pinv(curvature.T @ logit.columns, hermitian=True)
    influence += sample.weights * (comparison.treated - chance) * (logit.columns @ (inverse @ slope))
    mean = Average(np.diff(means.values), influence[:, None], sample.clusters)
    options = {"propensity": logit.chances, "row_weights": row_weights}
    assumed = ["The log odds of treatment are linear in the covariates."]
    return comparison.result("propensity weighting", mean, logit.findings, assumptions=assumed, **options)


@collective()
def matching(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    covariates: Any = (),
    estimand: str = "ate",
    neighbours: int = 5,
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    missing: str = "refuse",
) -> AverageEffect:
    """Nearest neighbours on a logit propensity, with replacement and all ties, and a regression for the gaps left.

    `neighbours` is how many rows of the other arm each row is matched to. The other arguments are those of `aipw`.
    """
    require_count("neighbours", neighbours, 1)
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, estimand, ["ate", "att", "atc"], missing=missing, control=control, **roles)
    comparison.require_arms("matching", binary=True)
    sample, logit = comparison.sample, _logit(comparison)
    row_weights, predicted = comparison.target.copy(), np.zeros((len(sample), 2))
    for arm in (0, 1):
        donors = (comparison.treated == arm) & (sample.weights > 0)
        seekers = (comparison.treated != arm) & (comparison.target > 0)
        if donors.sum() < neighbours:
            raise DataError(f"An arm has only {donors.sum()} rows, fewer than neighbours={neighbours}. Lower it.")
        pairs = logit.index[donors], sample.weights[donors], logit.index[seekers], sample.weights[seekers]
        row_weights[donors] += _times_matched(*pairs, neighbours)
        columns = logit.columns[:, 1:]
        one_fold = np.zeros(len(sample), int)
        fits = fit_folds(columns, sample.outcome, sample.weights * donors, one_fold, logistic=False, lasso=False)
        predicted[:, arm] = fits.averaged(columns)
    mean = weighted_residuals(comparison, predicted, row_weights)
    options = {"propensity": logit.chances, "row_weights": row_weights}
    assumed = ["The log odds of treatment, or the outcome in each arm, is linear in the covariates."]
    return comparison.result("propensity matching", mean, logit.findings, assumptions=assumed, **options)


def _logit(comparison: Comparison) -> _Logit:
    sample, arms, estimand, _ = comparison
    (matrix, names), findings = indicator_matrix(sample), []
    if _ROWS_PER_COLUMN * len(names) > arms.indicators.sum(axis=0).min():
        kept, finding = confounders(comparison)
        unchosen = set(sample.covariates.names) - {sample.covariates.names[place] for place in kept}
        matrix, findings = matrix[:, [name not in unchosen for name in names]], [finding]
    fits = fit_folds(matrix, arms.values, sample.weights, np.zeros(len(sample), int), logistic=True, lasso=False)
    index = fits.averaged(matrix)
    chances = np.c_[expit(-index), expit(index)]
    chances, finding = scores.check_overlap(chances, arms.indicators, arms.arms or (), estimand, name=repr(arms.name))
    spread = matrix.std(axis=0)
    standardised = (matrix - matrix.mean(axis=0)) / np.where(spread > 0, spread, np.inf)
    return _Logit(np.c_[np.ones(len(sample)), standardised], index, chances, [*findings, finding])


def _times_matched(
    donors: np.ndarray, donor_weights: np.ndarray, seekers: np.ndarray, seeker_weights: np.ndarray, neighbours: int
) -> np.ndarray:
    """How much of the seekers' weight each unit of a donor's weight carries. Matches are runs of sorted donors."""
    order = np.argsort(donors)
    ranked = np.pad(donors[order], neighbours, constant_values=(-np.inf, np.inf))
    window = np.searchsorted(ranked, seekers)[:, None] + np.arange(-neighbours, neighbours)
    # Rounding must not decide between donors that are equally near.
    radius = np.sort(np.abs(ranked[window] - seekers[:, None]), axis=1)[:, neighbours - 1] + 1e-9
    first, last = np.searchsorted(donors[order], [seekers - radius, seekers + radius])
    cumulative = np.append(0.0, np.cumsum(donor_weights[order]))
    share, size = seeker_weights / (cumulative[last] - cumulative[first]), len(donors) + 1
    carried = np.empty(len(donors))
    carried[order] = np.cumsum(np.bincount(first, share, size) - np.bincount(last, share, size))[:-1]
    return np.maximum(carried, 0.0)
