"""`aipw` on a bandit's log, where cross-fitting and equal weights would give too narrow an interval."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.adjustment.effect import AverageEffect
from structural.causal.learners import indicator_matrix
from structural.errors import DataError, show
from structural.results.result import Finding
from structural.scores import ESTIMANDS, logged
from structural.scores.logged_estimate import LoggedEstimate
from structural.storable import storable
from structural.tables import logs
from structural.tables.columns import column_names
from structural.tables.frames import as_frame, position
from structural.tables.sample import read_sample
from structural.tables.treatment import usual_control


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AdaptiveEffect(LoggedEstimate, AverageEffect):
    """Each arm's effect against the control, from adaptively weighted scores. It has no `scores` of its own."""


def is_adaptive(data: Any, treatment: Any) -> bool:
    """Whether the table is a bandit's log, and the treatment is the arm that the bandit chose."""
    frame = as_frame(data)
    return logs.is_bandit_log(frame) and column_names(frame, treatment, "treatment") == [logs.ARM]


def adaptive_aipw(
    data: Any, *, outcome: Any, covariates: Any, estimand: str, control: Any, cluster: Any, weight: Any, missing: str
) -> AdaptiveEffect:
    """The propensities are those in the log, and the outcome model is a ridge regression on earlier rows."""
    if estimand != "ate" or cluster is not None or weight is not None:
        raise DataError(
            "These rows are a bandit's log, from which only the average effect can be estimated with a valid interval. "
            "Leave out estimand=, cluster= and weight=."
        )
    frame = as_frame(data)
    frame = frame.iloc[logs.time_order(frame)]
    sample = read_sample(frame, outcome=outcome, covariates=covariates, missing=missing)
    frame = frame if sample.kept is None else frame[sample.kept]
    log = logs.Assignments.read(frame, logs.ARM, None)
    if len(log.actions) < 2:
        raise DataError(f"Column {logs.ARM!r} is {show(log.actions[0])} in every row, so there is nothing to compare.")
    base = usual_control(log.actions) if control is None else position(control, log.actions, "arm", "control=")
    base = base or 0
    predicted = logged.running_predictions(log, sample.outcome, indicator_matrix(sample)[0])
    values, findings = logged.values_of_actions(log, sample.outcome, predicted, adaptive=True)
    method = "These rows are a bandit's log, so its own propensities and a model of earlier rows replace the learners."
    by_arm = LoggedEstimate.of(
        values,
        description=f"{ESTIMANDS['ate']} against {show(log.actions[base])} for {sample.outcome_name}, by adaptive AIPW",
        names=log.actions,
        findings=(Finding(method), *logged.check_complete(frame), *findings),
        assumptions=(logged.ADAPTIVE_ASSUMPTION,),
    )
    each, others = np.eye(len(values)), [arm for arm in range(len(values)) if arm != base]
    binary = (log.actions, base) == ((0, 1), 0)
    names = [logs.ARM if binary else f"{logs.ARM}[{log.actions[arm]}]" for arm in others]
    order = [base, *others]
    chances = None if log.chances is None else pd.DataFrame(log.chances, frame.index, log.actions).iloc[:, order]
    effects = by_arm.combined(each[others] - each[base], names)
    effect = AdaptiveEffect(**vars(effects), propensity=chances, received=np.argsort(order)[log.taken])
    effect.warn_of_problems()
    return effect
