"""A log of decisions, read for off-policy evaluation, and the model of its rewards."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.folds import deal
from structural.causal.learners import CrossFitter, indicator_matrix, require_learner
from structural.errors import DataError, listing, require_count
from structural.numerics.memory import require_memory
from structural.numerics.threads import progress_bar
from structural.results.result import Finding
from structural.scores import logged
from structural.tables import logs
from structural.tables.frames import as_frame, column_name
from structural.tables.sample import Sample, read_sample

_FEWEST_ROWS, _ROWS_FOR_A_MODEL, _FOLDS = 10, 30, 5
_DRIFT_ERRORS = 6
_FIXED_ASSUMPTION = "The log's policy did not learn from these rows, and its propensities are right."


@dataclass(frozen=True, eq=False)
class Log:
    """`frame` keeps the user's order of rows. `order` sorts them by time, as `sample` and `assignments` are sorted."""

    frame: pd.DataFrame
    order: np.ndarray
    sample: Sample
    assignments: logs.Assignments
    adaptive: bool
    findings: tuple[Finding, ...]

    @classmethod
    def read(
        cls,
        table: Any,
        *,
        action: Any,
        reward: Any,
        propensity: Any,
        covariates: Any,
        cluster: Any,
        adaptive: Any,
        order: Any,
    ) -> "Log":
        frame = as_frame(table)
        if adaptive not in (None, True, False):
            raise DataError(f"adaptive= takes True or False, not {adaptive!r}.")
        if len(frame) < _FEWEST_ROWS:
            raise DataError(f"The log has {len(frame)} rows, too few for an interval. Collect more.")
        action, recognised = column_name(frame, action, "action="), logs.is_bandit_log(frame)
        learned = bool(recognised or order is not None if adaptive is None else adaptive)
        if learned and cluster is not None:
            raise DataError("Adaptive weights take each row to be a new unit, so they cannot go with cluster=.")
        if covariates is None and recognised and {logs.DECISION, logs.ARM} <= set(frame.columns):
            covariates = logs.feature_names(frame)
        places = logs.time_order(frame, order) if learned else np.arange(len(frame))
        sample = read_sample(frame.iloc[places], outcome=reward, covariates=covariates, cluster=cluster)
        if action in sample.covariates.names:
            raise DataError(f"The action {action!r} cannot also be a covariate. Leave it out of covariates=.")
        assignments = logs.Assignments.read(frame, action, propensity).rows(places)
        size = len(assignments.actions)
        require_memory(8 * len(frame) * size, f"{len(frame):,} rows of {size:,} actions", "Group the actions.")
        used = listing(sample.covariates.names, 10) or "no covariates; name some in covariates= to narrow the interval"
        findings = [*logged.check_complete(frame), Finding(f"Unless it is given, the model of rewards uses {used}.")]
        if recognised and not learned:
            findings.append(Finding("A bandit wrote this log, so these intervals may be too narrow.", problem=True))
        elif adaptive is None and not learned and _drifts(assignments):
            words = (
                "The propensities change down the rows, as when a bandit is learning, and then these intervals may be "
                "too narrow. Pass adaptive=True, with order= if the rows are not in order of time; or adaptive=False."
            )
            findings.append(Finding(words, problem=True))
        return cls(frame, places, sample, assignments, learned, tuple(findings))

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (logged.ADAPTIVE_ASSUMPTION if self.adaptive else _FIXED_ASSUMPTION,)

    def with_actions(self, actions: tuple[Any, ...]) -> "Log":
        """The same log, where the further actions had no chance."""
        old = self.assignments
        chances = None if old.chances is None else np.pad(old.chances, ((0, 0), (0, len(actions) - len(old.actions))))
        return dataclasses.replace(self, assignments=dataclasses.replace(old, actions=actions, chances=chances))

    def predictions(self, learner: Any, needed: np.ndarray, seed: int, progress: bool) -> np.ndarray:
        """Each `needed` action's reward in each row, from earlier rows or from the other folds."""
        require_count("seed", seed, 0)
        sample, taken = self.sample, self.assignments.taken
        if self.adaptive:
            if learner is not None:
                raise DataError(
                    "An adaptive log is modelled by a ridge regression on earlier rows. Leave out learner=."
                )
            return logged.running_predictions(self.assignments, sample.outcome, indicator_matrix(sample)[0])
        require_learner("learner", learner := "lasso" if learner is None else learner)
        folds = deal(sample, _FOLDS, np.random.default_rng(seed), taken)
        fitter, predicted = CrossFitter(sample, folds, seed, progress), np.zeros((len(sample), len(needed)))
        with progress_bar("Modelling rewards", int(needed.sum()), progress) as bar:
            for action in np.flatnonzero(needed):
                own = taken == action
                enough = own.sum() >= _ROWS_FOR_A_MODEL and len(np.unique(folds[own])) > 1
                predicted[:, action] = fitter.predict(learner, sample.outcome, own) if enough else sample.outcome.mean()
                bar.update()
        return predicted


def _drifts(log: logs.Assignments) -> bool:
    """Whether some action's log propensity follows the row number."""
    table = pd.DataFrame({"row": np.arange(len(log.taken)), "chance": np.log(log.propensity)})
    centred = table - table.groupby(log.taken).transform("mean")
    products = (centred["row"] * centred["chance"].round(9)).to_numpy()
    total, squares = (np.bincount(log.taken, part) for part in (products, products**2))
    return bool((total**2 > _DRIFT_ERRORS**2 * squares).any())
