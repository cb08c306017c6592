"""`learn` on a bandit's log: earlier rows choose the tree, and later ones judge it with adaptive weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, show
from structural.policy.learned import LearnedPolicy
from structural.policy.logs import Log
from structural.policy.trees import PolicyTree
from structural.results.result import Finding
from structural.scores import arm_scores, logged
from structural.scores.logged import Value
from structural.scores.logged_estimate import LoggedEstimate
from structural.storable import storable
from structural.tables import logs
from structural.tables.frames import position

_FEWEST_JUDGED = 10


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedFromLog(LoggedEstimate, LearnedPolicy):
    """A `LearnedPolicy` whose held-out rows are the last of a bandit's log."""


def learn_from_log(
    data: Any,
    *,
    outcome: str,
    covariates: Sequence[str],
    unsupported: Sequence[Any] = (),
    features: Sequence[str] | None = None,
    method: str = "aipw",
    min_leaf: int | None = None,
    holdout: float = 0.5,
    progress: bool = True,
    **options: Any,
) -> LearnedFromLog:
    """`unsupported` holds the arguments of `learn` that must be None here. `options` are those of `PolicyTree`."""
    if method != "aipw" or any(argument is not None for argument in unsupported):
        raise DataError("These rows are a bandit's log, so leave out method=, instrument=, cluster= and weight=.")
    if not isinstance(holdout, float) or not 0.05 <= holdout <= 0.95:
        raise DataError(f"holdout= is a share of the rows, between 0.05 and 0.95, not {holdout!r}.")
    roles: dict[str, Any] = {"propensity": None, "cluster": None, "adaptive": True, "order": None}
    log = Log.read(data, action=logs.ARM, reward=outcome, covariates=covariates, **roles)
    sample, actions = log.sample, log.assignments.actions
    wanted = sample.covariates.names if features is None else np.atleast_1d(features).tolist()
    table = sample.covariates.decode(sample.features)
    table = table.iloc[:, [position(name, sample.covariates.names, "covariate", "features=") for name in wanted]]
    predicted, each = log.predictions(None, np.ones(len(actions), bool), 0, progress), np.eye(len(actions))
    scores = arm_scores(sample.outcome, each[log.assignments.taken], predicted, log.assignments.propensity[:, None])
    split = round((1 - holdout) * len(table))
    model = PolicyTree(min_leaf=max(10, round(0.01 * split)) if min_leaf is None else min_leaf, **options)
    tree = model.fit(table[:split], pd.DataFrame(scores[:split], columns=list(actions)), progress=progress)

    places = np.array([actions.index(action) for action in tree.actions])
    costs, late = tree.costs[np.argsort(places)], log.assignments.rows(np.arange(split, len(table)))
    net, matrix = sample.outcome[split:] - costs[late.taken], tree.encoding.read(table)

    def value_of(policy: np.ndarray) -> Value:
        return logged.adaptive_value(late, net, predicted[split:] - costs, policy)

    chosen = tree.choices(matrix[split:])
    policy, treats = each[places[chosen]], 1.0 * (chosen > 0)
    findings = [*logged.check_frequencies(log.assignments), *logged.check_support(late, policy, "the tree")]
    for action, always in zip(actions, each, strict=True):
        findings += logged.check_support(late, always * np.ones_like(policy), f"always playing {show(action)}")
    values = [value_of(policy), *(value_of(policy - each[place]) for place in places)]
    values.append(Value(treats.mean(), (treats - treats.mean()) / len(treats), np.full(len(net), 1 / len(net)), treats))
    findings.append(logged.check_evidence(values[0], sample.outcome[split:], "the tree's value"))
    findings.append(Finding(f"The first {split:,} rows chose the tree; the last {len(net):,} judged it."))

    gains = {}
    for label, action, rows in tree.reached(matrix):
        rival = action or 1 + int((scores[:split][rows[:split]].mean(axis=0) - costs)[places[1:]].argmax())
        if (inside := rows[split:]).sum() >= min(_FEWEST_JUDGED, len(net) / len(tree.leaves)):
            gains[label] = value_of(np.outer(inside / inside.mean(), each[places[rival]] - each[places[0]]))
    result = LearnedFromLog.of(
        values,
        description="Value of the policy on later rows",
        names=("value", *(f"gain over always {show(action)}" for action in tree.actions), "share treated"),
        findings=(*log.findings, *findings, tree.findings[0]),
        assumptions=log.assumptions,
        tree=tree,
        held_out=np.argsort(log.order) >= split,
        leaf_gains=LoggedEstimate.of(list(gains.values()), description="Gain from treating each leaf", names=gains),
        table_order=tuple(name for name in log.frame.columns if name in tree.covariates),
    )
    result.warn_of_problems()
    return result
