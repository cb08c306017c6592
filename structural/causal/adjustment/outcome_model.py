"""The average of a flexible outcome model's predicted effects: from forests, or from BART."""

from typing import Any

import numpy as np

from structural import scores
from structural.causal.adjustment.comparison import Comparison, inverse_weights
from structural.causal.adjustment.effect import AverageEffect
from structural.causal.adjustment.regression import weighted_residuals
from structural.causal.learners import CrossFitter, is_binary
from structural.distributed.calls import collective
from structural.errors import DataError, require_one_of
from structural.inference.convergence import mixing
from structural.results.result import Finding
from structural.scores import Average

_BART_CHAINS, _BART_DRAWS, _BART_WARMUP, _BART_TREES = 2, 1000, 1000, 100


@collective()
def outcome_model(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    covariates: Any,
    estimand: str = "ate",
    model: str = "forest",
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    missing: str = "refuse",
    seed: int = 0,
    progress: bool = True,
) -> AverageEffect:
    """Predict every row's outcome under both arms, and average the difference.

    `model` is `"forest"`, or `"bart"`, which needs the `bart` extra. A flexible model smooths away part of the
    confounding, so both start from a lasso's trend and use the propensity: the forest's predictions are shifted along
    it (targeting), and BART takes it as a covariate. The other arguments are those of `aipw`.
    """
    require_one_of("model", model, ("forest", "bart"))
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    comparison = Comparison.read(data, estimand, ["ate", "att", "atc"], missing=missing, control=control, **roles)
    comparison.require_arms("outcome_model", binary=True)
    sample, arms = comparison.sample, comparison.treatment
    if model == "bart" and sample.clusters is not None:
        raise DataError("BART takes rows to be independent, so it cannot use cluster=. Use model='forest'.")
    fitter = CrossFitter(sample, comparison.splits(5, 1, seed, comparison.treated)[0], seed, progress)
    fitter.require_spread(arms)
    chances = fitter.propensities("auto", arms)
    chances, overlap = scores.check_overlap(chances, arms.indicators, arms.arms or (), estimand, name=repr(arms.name))
    row_weights = inverse_weights(arms.indicators, chances, estimand)
    mean, finding = _bart(comparison, fitter, chances) if model == "bart" else _targeted(comparison, fitter, chances)
    method = "averaging BART" if model == "bart" else "averaging targeted forests"
    return comparison.result(method, mean, [overlap, finding], propensity=chances, row_weights=row_weights)


def _targeted(comparison: Comparison, fitter: CrossFitter, chances: np.ndarray) -> tuple[Average, Finding]:
    """Shift each arm's predictions along its inverse propensity until their weighted residuals sum to zero."""
    sample, received = comparison.sample, comparison.treatment.indicators
    predicted = fitter.by_arm("forest", sample.outcome, comparison.treatment)
    plain = np.average(predicted[:, 1] - predicted[:, 0], weights=sample.weights * comparison.target)
    direction = np.column_stack([inverse_weights(np.eye(2)[arm], chances, comparison.estimand) for arm in (0, 1)])
    own = received * direction * sample.weights[:, None]
    predicted += (
        direction * np.sum(own * (sample.outcome[:, None] - predicted), axis=0) / np.sum(own * direction, axis=0)
    )
    mean = weighted_residuals(comparison, predicted, (received * direction).sum(axis=1))
    return mean, Finding(f"Before targeting, the forests' average effect was {plain:.4g}.")


def _bart(comparison: Comparison, fitter: CrossFitter, chances: np.ndarray) -> tuple[Average, Finding]:
    sample, mass = comparison.sample, comparison.sample.weights * comparison.target
    trend = fitter.common_index("auto", sample.outcome, comparison.treatment)
    # Trees flatten a steep trend, and what they leave of it confounds. A probit can only take it as a covariate.
    outcome = sample.outcome if is_binary(sample.outcome) else sample.outcome - trend
    columns = np.c_[fitter.matrix, chances[:, 1], trend]
    by_draw, by_row = _bart_effects(outcome, comparison.treated, columns, mass / mass.sum(), fitter.seed)
    r_hat, effective = (float(value[0]) for value in mixing(by_draw.reshape(_BART_CHAINS, -1, 1)))
    words = f"BART's draws of the effect have an R-hat of {r_hat:.3g} and are worth {effective:,.0f} independent ones."
    # The posterior is that of this sample's average; the spread of effects over rows adds the population's part.
    spread = mass * (by_row - by_draw.mean()) / mass.sum()
    influence = np.append(spread, by_draw.std(ddof=1))[:, None]
    mean = Average(np.array([by_draw.mean()]), influence, sample.clusters)
    return mean, Finding(words + " Compare it with aipw." * (r_hat > 1.2), problem=r_hat > 1.2)


def _bart_effects(
    outcome: np.ndarray, treated: np.ndarray, columns: np.ndarray, shares: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The average effect in each draw, and each row's effect averaged over the draws."""
    try:
        from bartz.BART import mc_gbart
    except ImportError:
        raise DataError("model='bart' needs the 'bart' extra. Run: pip install bartz") from None
    binary = is_binary(outcome)
    # BART works in float32, which ranks survive whatever the units.
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in columns.T]).astype(np.float32)
    scale = 1.0 if binary else outcome.std()
    fit = mc_gbart(
        np.c_[ranks, treated].astype(np.float32),
        (outcome if binary else (outcome - outcome.mean()) / scale).astype(np.float32),
        x_test=np.c_[ranks, 1 - treated].astype(np.float32),
        type="pbart" if binary else "wbart",
        usequants=True,
        ntree=_BART_TREES,
        ndpost=_BART_DRAWS,
        nskip=_BART_WARMUP,
        keepevery=2,
        mc_cores=_BART_CHAINS,
        printevery=None,
        seed=seed,
        bart_kwargs={"num_chain_devices": None},
    )
    own, other = (fit.prob_train, fit.prob_test) if binary else (fit.yhat_train, fit.yhat_test)
    gaps, signs = np.asarray(own) - np.asarray(other), scale * (2 * treated - 1)
    return gaps @ (signs * shares), signs * gaps.mean(axis=0)
