"""Off-policy evaluation: what a policy would have earned, from the log of another."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.learners import is_binary
from structural.distributed.calls import collective
from structural.errors import DataError, require_one_of, warn
from structural.policy import targets
from structural.policy.fits import PolicyTreeFit
from structural.policy.learned import LearnedPolicy
from structural.policy.logs import Log
from structural.results.result import Finding
from structural.scores import arm_scores, logged
from structural.scores.averages import few_clusters
from structural.scores.logged import Value
from structural.scores.logged_estimate import LoggedEstimate
from structural.storable import storable
from structural.tables.logs import Assignments

_FIXED = ("direct", "ipw", "self_normalised", "doubly_robust")
_METHODS = (*_FIXED, "adaptive")


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PolicyValue(LoggedEstimate):
    """Mean rewards that were estimated from a log, each with its effective sample size.

    Attributes:
        weights: After `evaluate`, each row's importance weight: the policy's chance of its action over the log's.
    """

    weights: pd.Series | None = None


@collective()
def evaluate(
    log: Any,
    target: Any,
    *,
    baseline: Any = None,
    action: Any = "arm",
    reward: Any = "reward",
    propensity: Any = None,
    covariates: Any = None,
    methods: str | Sequence[str] | None = None,
    predictions: Any = None,
    learner: Any = None,
    cluster: Any = None,
    adaptive: bool | None = None,
    order: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> PolicyValue:
    """The mean reward of a policy, with a row for each method. The policy must not have been learned from these rows.

    Args:
        log: A table with a row per decision. An agent's log needs no further argument.
        target: The policy: one action; a column or an array of actions; a table or a mapping of each action's
            probability; a policy tree; an agent; or a function from the log to one of these.
        baseline: A second policy. The estimates are then the target's gain over it.
        action: The column of actions taken.
        reward: The column of rewards.
        propensity: The chance of the action taken, as a column or a number; or a mapping from every action to one. By
            default, the columns `propensity[action]`, or else `propensity`.
        covariates: Columns for the model of rewards. By default an agent's features, or none.
        methods: Of `"direct"`, `"ipw"`, `"self_normalised"`, `"doubly_robust"` and `"adaptive"`. By default the first
            four, or only the last for an adaptive log. The last one named is the headline.
        predictions: Your own expected rewards, made without these rows: a table or a mapping, by action.
        learner: As for `causal.aipw`; by default `"lasso"`.
        cluster: A column; rows that share a label may be dependent.
        adaptive: Whether earlier rewards shaped later decisions. By default, true of an agent's log or with `order`.
        order: The column of times in an adaptive log, if its rows are not in order.
        seed: Decides the folds.
        progress: Whether long work shows a progress bar.
    """
    roles = {"action": action, "reward": reward, "propensity": propensity, "covariates": covariates}
    read = Log.read(log, **roles, cluster=cluster, adaptive=adaptive, order=order)
    names = _methods(methods, read.adaptive)
    given = {"target": target} | ({} if baseline is None else {"baseline": baseline})
    tables = [targets.read_target(policy, read.frame, read.assignments.actions, key) for key, policy in given.items()]
    read = read.with_actions(targets.with_actions_of(read.assignments.actions, tables))
    taken, rewards = read.assignments, read.sample.outcome
    policies = [targets.by_action(table, taken.actions)[read.order] for table in tables]
    findings = [*read.findings, *logged.check_frequencies(taken)]
    for key, policy in zip(given, policies, strict=True):
        findings += [*logged.check_support(taken, policy, f"the {key}"), *_check_weights(taken, policy, key)]
    net = policies[0] if baseline is None else policies[0] - policies[1]
    if not net.any():
        raise DataError("The target and the baseline act alike in every row, so there is no gain to estimate.")

    if predictions is not None:
        predicted = targets.read_predictions(predictions, read.frame, taken.actions, net.any(axis=0))[read.order]
    else:
        modelled = not {"ipw", "self_normalised"}.issuperset(names)
        predicted = read.predictions(learner, net.any(axis=0), seed, progress) if modelled else np.zeros(net.shape)
    for source, policy in zip(given.values(), policies, strict=True):
        _require_unseen(source, read, logged.doubly_robust(taken, rewards, predicted, policy).estimate)
    values = [_value(name, taken, rewards, predicted, policies, net) for name in names]
    findings.append(logged.check_evidence(values[-1], rewards, "this estimate"))
    if read.adaptive and set(names) != {"adaptive"}:
        words = "On an adaptive log only the 'adaptive' row has a valid interval; the others may be too narrow."
        findings.append(Finding(words, problem=True))
    weights = logged.importance_weights(taken, policies[0])[np.argsort(read.order)]
    subject = "Value of the policy" if baseline is None else "Gain over the baseline"
    result = _result(read, values, findings, subject, names=names, main=len(names) - 1)
    result = dataclasses.replace(result, is_rate=result.is_rate and baseline is None)
    if "direct" in names:
        gap = result.values[names.index("direct")] - logged.doubly_robust(taken, rewards, predicted, net).estimate
        result = dataclasses.replace(
            result, covariance=result.covariance + gap**2 * np.diag(np.array(names) == "direct")
        )
    return dataclasses.replace(result, weights=pd.Series(weights, read.frame.index, name="weight"))


@collective()
def arm_values(
    log: Any,
    *,
    action: Any = "arm",
    reward: Any = "reward",
    propensity: Any = None,
    covariates: Any = None,
    learner: Any = None,
    cluster: Any = None,
    adaptive: bool | None = None,
    order: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> PolicyValue:
    """The mean reward of always taking each action, by doubly robust scores, adaptively weighted for an adaptive log.

    `contrast({"b": 1, "a": -1})` compares two actions. The arguments are those of `evaluate`.
    """
    roles = {"action": action, "reward": reward, "propensity": propensity, "covariates": covariates}
    read = Log.read(log, **roles, cluster=cluster, adaptive=adaptive, order=order)
    actions = read.assignments.actions
    predicted = read.predictions(learner, np.ones(len(actions), bool), seed, progress)
    values, findings = logged.values_of_actions(read.assignments, read.sample.outcome, predicted, read.adaptive)
    subject = f"Value of each action, by {'adaptively weighted ' * read.adaptive}AIPW"
    return _result(read, values, [*read.findings, *findings], subject, names=actions)


@collective()
def action_scores(
    log: Any,
    *,
    action: Any = "arm",
    reward: Any = "reward",
    propensity: Any = None,
    covariates: Any = None,
    learner: Any = None,
    adaptive: bool | None = None,
    order: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Each row's doubly robust score for each action, for `PolicyTree.fit`. Judge the tree by `evaluate` on other rows.

    The arguments are those of `evaluate`.
    """
    roles = {"action": action, "reward": reward, "propensity": propensity, "covariates": covariates}
    read = Log.read(log, **roles, cluster=None, adaptive=adaptive, order=order)
    taken, each = read.assignments, np.eye(len(read.assignments.actions))
    predicted = read.predictions(learner, np.ones(len(each), bool), seed, progress)
    for finding in (*logged.check_complete(read.frame), *logged.check_actions(taken)):
        if finding.problem:
            warn(finding.message)
    scores = arm_scores(read.sample.outcome, each[taken.taken], predicted, taken.propensity[:, None])
    return pd.DataFrame(scores[np.argsort(read.order)], read.frame.index, list(taken.actions))


def _methods(given: Any, adaptive: bool) -> tuple[str, ...]:
    if given is None:
        return ("adaptive",) if adaptive else _FIXED
    names = tuple(dict.fromkeys(np.atleast_1d(given).tolist()))
    for name in names or (None,):
        require_one_of("methods", name, _METHODS)
    if "adaptive" in names and not adaptive:
        raise DataError("The 'adaptive' method needs the rows' order in time. Pass adaptive=True, or order=.")
    return names


def _value(
    method: str,
    log: Assignments,
    reward: np.ndarray,
    predicted: np.ndarray,
    policies: list[np.ndarray],
    net: np.ndarray,
) -> Value:
    if method == "adaptive":
        return logged.adaptive_value(log, reward, predicted, net)
    if method == "self_normalised":
        first, *others = (logged.self_normalised(log, reward, policy) for policy in policies)
        for other in others:
            first = Value._make([*(own - theirs for own, theirs in zip(first[:3], other[:3], strict=True)), reward])
        return first
    value = logged.doubly_robust(log, reward, np.zeros(net.shape) if method == "ipw" else predicted, net)
    # Only the weighted residuals can show that the model is off, so the direct estimate is no surer than they are.
    return value._replace(estimate=float(np.vecdot(net, predicted).mean())) if method == "direct" else value


def _check_weights(log: Assignments, policy: np.ndarray, key: str) -> list[Finding]:
    """Importance weights average one, unless the policy strays where the log does not go."""
    weights = logged.importance_weights(log, policy)
    if not weights.any():
        raise DataError(f"The {key} never agrees with the log, so the log cannot tell its value. Collect more rows.")
    words = f"The {key}'s importance weights average {weights.mean():.3g} and reach {weights.max():,.4g}"
    if log.chances is not None or abs(weights.mean() - 1) <= 0.02 + 4 * weights.std() / np.sqrt(len(weights)):
        return [Finding(f"{words}.")]
    reason = "in some contexts it takes actions that the log never could, or the propensities are wrong"
    return [Finding(f"{words}. They should average 1: {reason}. The estimates may be biased.", problem=True)]


def _require_unseen(source: Any, log: Log, value: float) -> None:
    """Refuse a policy that is known to have been chosen on these rows. `value` is its mean doubly robust score."""
    frame = log.frame
    if isinstance(source, LearnedPolicy):
        seen = len(source.held_out) == len(frame) and _same_leaves(source.tree, frame[~source.held_out])
    elif isinstance(source, PolicyTreeFit):
        costs = source.costs[source.choices(source.encoding.read(frame))].mean()
        seen = _same_leaves(source, frame) and np.isclose(source.reward / len(frame), value - costs, rtol=1e-6, atol=0)
    else:
        seen = hasattr(source, "has_seen") and source.has_seen(frame, log.sample.outcome[np.argsort(log.order)])
    if seen:
        raise DataError(
            "The policy learned from these very rows, so they would flatter it. Evaluate it on other rows: for "
            "example, learn it from the first half of the log, and evaluate it on the second."
        )


def _same_leaves(tree: PolicyTreeFit, frame: pd.DataFrame) -> bool:
    counts = [rows.sum() for *_, rows in tree.reached(tree.encoding.read(frame))]
    return len(counts) > 1 and counts == tree.leaves["rows"].tolist()


def _result(log: Log, values: list[Value], findings: list[Finding], subject: str, **fields: Any) -> PolicyValue:
    clusters = log.sample.clusters
    few = few_clusters(None if clusters is None else int(clusters.max()) + 1)
    details = {"description": subject, "findings": (*findings, *few), "assumptions": log.assumptions}
    result = PolicyValue.of(values, clusters, is_rate=is_binary(log.sample.outcome), **details, **fields)
    result.warn_of_problems()
    return result
