"""From a data frame to a policy, with its value judged on rows that did not choose it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from structural import scores
from structural.causal.adjustment.adaptive import is_adaptive
from structural.distributed.calls import collective
from structural.errors import DataError, require_one_of
from structural.forests import CausalFit, CausalForest, InstrumentalForest
from structural.forests.effects import EffectFit
from structural.policy.fits import PolicyTreeFit
from structural.policy.learned import LearnedPolicy
from structural.policy.log_learning import learn_from_log
from structural.policy.trees import PolicyTree
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.tables.frames import position

_METHODS = ("aipw", "ipw", "cate")
_FEWEST_JUDGED = 10


@collective()
def learn(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    covariates: Sequence[str],
    instrument: str | None = None,
    propensity: Any = None,
    control: Any = None,
    cluster: str | None = None,
    weight: str | None = None,
    trees: int = 1000,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> LearnedPolicy:
    """Learn whom to treat so as to raise the outcome: a causal or instrumental forest, and then `from_forest`.

    The arguments are those of `CausalForest.fit` and `InstrumentalForest.fit`; `options` are those of `from_forest`,
    such as `features`, `depth`, `method`, `costs` and `budget`. On a bandit's log no forest is grown: earlier rows
    choose the tree, and later ones judge it with adaptive weights.
    """
    _checked_options(options)
    if is_adaptive(data, treatment):
        shared: dict[str, Any] = {"outcome": outcome, "covariates": covariates, "progress": progress}
        return learn_from_log(data, **shared, control=control, unsupported=(instrument, cluster, weight), **options)
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster}
    roles |= {"weight": weight, "control": control, "propensity": propensity, "seed": seed, "progress": progress}
    if instrument is None:
        return from_forest(CausalForest(trees).fit(data, **roles), seed=seed, **options)
    return from_forest(InstrumentalForest(trees).fit(data, instrument=instrument, **roles), seed=seed, **options)


def from_forest(
    fit: EffectFit,
    *,
    features: Sequence[str] | None = None,
    depth: int = 2,
    method: str = "aipw",
    costs: float | Mapping[Any, float] | None = None,
    budget: float | None = None,
    min_leaf: int | None = None,
    lookahead: int | None = None,
    cuts: int | None = None,
    max_seconds: float = PolicyTree.max_seconds,
    holdout: float = 0.5,
    seed: int = 0,
) -> LearnedPolicy:
    """Choose a policy tree on some of a forest's training rows, and judge it on the rest by doubly robust scores.

    The scores that choose the tree come from a new forest that never sees a held-out outcome.

    Args:
        fit: A causal or instrumental forest.
        features: The covariates that the tree may ask about. By default, all.
        depth: This and `costs`, `budget`, `lookahead`, `cuts` and `max_seconds` are as for `PolicyTree`.
        method: The scores that choose the tree: doubly robust (`"aipw"`), inverse-propensity weighted (`"ipw"`), or
            the forest's estimated effects (`"cate"`).
        min_leaf: By default 1% of the rows that choose the tree, and at least 10.
        holdout: The share of the rows, or of the clusters, that judge it.
        seed: Of that split.
    """
    require_one_of("method", method, _METHODS)
    if not isinstance(fit, EffectFit):
        raise DataError(f"A policy needs a fitted causal or instrumental forest, not {type(fit).__name__}.")
    if not isinstance(holdout, Real) or not 0.05 <= holdout <= 0.95:
        raise DataError(f"holdout= is a share of the rows, between 0.05 and 0.95, not {holdout!r}.")
    if budget is not None or not (costs is None or isinstance(costs, Mapping)):
        fit.treatment.require_control("A budget, or a single cost,")
    wanted = fit.covariates if features is None else np.atleast_1d(features).tolist()
    table = fit.sample.covariates.decode(fit.sample.features)
    table = table.iloc[:, [position(name, fit.covariates, "covariate", "features=") for name in wanted]]
    least = max(10, round(0.01 * (1 - holdout) * len(table))) if min_leaf is None else min_leaf
    limits = {"min_leaf": least, "lookahead": lookahead, "cuts": cuts, "max_seconds": max_seconds}
    model, judging = PolicyTree(depth, costs=costs, budget=budget, **limits), fit.scores()
    part, held_out = fit.holding_out(holdout, seed)
    weights, chooses = fit.sample.weights, part.sample.weights > 0
    choosing = pd.DataFrame(_choosing_scores(part, method), columns=judging.columns)[chooses]
    tree = model.fit(table[chooses], choosing, weights=weights[chooses], progress=fit.progress)

    held_out &= weights > 0
    clusters = None if fit.sample.clusters is None else fit.sample.clusters[held_out]
    matrix, judged = tree.encoding.read(table), (judging.to_numpy()[held_out], weights[held_out], clusters)
    value = tree.value(matrix[held_out], *judged)
    gains = _leaf_gains(
        tree, _rivals(tree, matrix[chooses], choosing.to_numpy(), weights[chooses]), matrix[held_out], *judged
    )
    chosen = Finding(
        f"{method.upper()} scores on {chooses.sum():,} rows chose the tree; {held_out.sum():,} others judged it."
    )
    findings = (*value.findings, chosen, tree.findings[0], *(finding for finding in fit.findings if finding.problem))
    shared = vars(value) | {"description": "Value of the policy on held-out rows", "findings": findings}
    order = tuple(name for name in fit.table_order if name in tree.covariates)
    own = {"tree": tree, "held_out": held_out, "leaf_gains": gains, "table_order": order}
    return LearnedPolicy(**shared | {"assumptions": fit.assumptions}, **own)


def _checked_options(options: Mapping[str, Any]) -> None:
    """Catch a mistake before the forest has been paid for."""
    for name in options:
        require_one_of("option", name, from_forest.__kwdefaults__ or ())
    require_one_of("method", options.get("method", "aipw"), _METHODS)
    PolicyTree(**{name: options[name] for name in ("depth", "costs", "budget", "lookahead", "cuts") if name in options})


def _choosing_scores(fit: EffectFit, method: str) -> np.ndarray:
    arms, effects = fit.treatment.arms, fit.out_of_bag[0]
    if method == "aipw":
        return fit.scores().to_numpy()
    if method == "cate":
        return np.c_[np.zeros(len(effects)), effects if arms else effects * [1, -1]]
    if not isinstance(fit, CausalFit) or arms is None:
        raise DataError("method='ipw' needs a treatment with arms, and no instrument. Use 'aipw' or 'cate'.")
    return fit.scores(doubly_robust=False).to_numpy()


def _rivals(tree: PolicyTreeFit, matrix: np.ndarray, values: np.ndarray, weights: np.ndarray) -> list[int]:
    """For each leaf, the best action other than the control, on the rows that chose the tree."""
    net = (values - tree.costs)[:, 1:]
    return [action or 1 + int((weights[rows] @ net[rows]).argmax()) for _, action, rows in tree.reached(matrix)]


def _leaf_gains(
    tree: PolicyTreeFit,
    actions: list[int],
    matrix: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray | None,
) -> Estimate:
    members = np.column_stack([rows for *_, rows in tree.reached(matrix)])
    units = [rows.sum() if clusters is None else len(np.unique(clusters[rows])) for rows in members.T]
    judged, net = np.array(units) >= min(_FEWEST_JUDGED, max(units)), values - tree.costs
    gains = scores.Score((net[:, actions] - net[:, :1])[:, judged])
    means = scores.average(gains, weights[:, None] * members[:, judged], clusters)
    return means.to_estimate("Gain from treating each leaf", tree.leaves.index[judged].tolist())
