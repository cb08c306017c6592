"""What the estimators of average effects share: reading the arms, and turning influence into a result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.causal.adjustment.effect import AverageEffect
from structural.causal.folds import deal, given_folds
from structural.causal.labels import thin_labels
from structural.causal.learners import indicator_matrix
from structural.causal.samples import dropped_rows, require_varying_outcome
from structural.errors import DataError, listing, require_count, require_one_of
from structural.numerics.memory import require_memory
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.scores import ESTIMANDS, Average
from structural.tables import logs
from structural.tables.frames import as_frame
from structural.tables.sample import Sample, read_sample
from structural.tables.treatment import Treatment

_FEWEST_ROWS, _FEW_UNITS = 5, 10
UNCONFOUNDED = "Given the covariates, the treatment is as good as random, and it does not affect them."


class Comparison(NamedTuple):
    """`frame` holds the rows of the table that `sample` kept."""

    sample: Sample
    treatment: Treatment
    estimand: str
    frame: pd.DataFrame

    @classmethod
    def read(cls, data: Any, estimand: str, allowed: Sequence[str], *, missing: str, **roles: Any) -> "Comparison":
        require_one_of("missing", missing, ("refuse", "drop"))
        require_one_of("estimand", estimand, allowed)
        sample = read_sample(data, missing=missing, **roles)
        if sample.treatment is None:
            raise DataError("treatment= must name a column.")
        require_varying_outcome(sample)
        frame = as_frame(data)
        if logs.is_bandit_log(frame) and sample.treatment.name == logs.ARM:
            raise DataError(
                "These rows are a bandit's log, on which this estimator is biased and its interval too narrow. Use "
                "causal.aipw or policy.evaluate, which weight it adaptively."
            )
        return cls(sample, sample.treatment, estimand, frame if sample.kept is None else frame[sample.kept])

    def splits(self, folds: Any, repeats: int, seed: int, strata: np.ndarray | None) -> list[np.ndarray]:
        """The folds of each repeat. `folds` is their number, or the name of a column that assigns them."""
        require_count("repeats", repeats, 1)
        require_count("seed", seed, 0)
        if isinstance(folds, str):
            if repeats > 1:
                raise DataError("A column of folds fixes one split, so it cannot go with repeats=.")
            return [given_folds(self.frame, folds, self.sample.clusters)]
        require_count("folds", folds, 2)
        require_memory(4.0 * repeats * len(self.sample), f"{repeats:,} repeats", "Ask for fewer.")
        return [deal(self.sample, folds, generator, strata) for generator in np.random.default_rng(seed).spawn(repeats)]

    def require_arms(self, estimator: str, *, binary: bool) -> None:
        name, arms = self.treatment.name, self.treatment.arms
        if arms is None:
            raise DataError(
                f"{estimator} compares arms, but column {name!r} holds numbers other than 0 and 1, such as "
                f"{listing(np.unique(self.treatment.values), 4)}. If they are labels, name one with control=. If they "
                "are a dose, use partially_linear."
            )
        if binary and not self.treatment.binary:
            raise DataError(
                f"{estimator} compares two arms, but column {name!r} has {len(arms)}. Use aipw, with estimand='ate'."
            )
        self.require_rows(self.treatment)

    def require_rows(self, arms: Treatment) -> None:
        for label, count, units in zip(arms.arms or (), *self._counts(arms), strict=True):
            if count < _FEWEST_ROWS or units < 2:
                raise DataError(
                    f"Column {arms.name!r} is {label!r} in only {count} rows, or only in one cluster: too few for a "
                    "standard error. Merge or drop that arm."
                )

    def thin(self, arms: Treatment) -> list[Finding]:
        """Problems with arms that a bandit chose, that lie in few clusters, or that many labels of a covariate lack."""
        if arms.arms is None:
            return []
        findings = (
            [] if self.estimand in ("slope", "overlap") else thin_labels(self.sample, arms.indicators, self.target)
        )
        if logs.is_bandit_log(self.frame):
            words = "These rows are a bandit's log, so this interval may be too narrow."
            findings.append(Finding(f"{words} Use aipw with treatment='arm', or policy.evaluate.", True))
        if (fewest := self._counts(arms)[1].min()) < _FEW_UNITS:
            units = "rows" if self.sample.clusters is None else "clusters"
            findings.append(
                Finding(f"An arm of {arms.name!r} has only {fewest} {units}, so the interval is too narrow.", True)
            )
        return findings

    def _counts(self, arms: Treatment) -> tuple[np.ndarray, np.ndarray]:
        """Each arm's rows, and its independent units."""
        inside = arms.indicators.T * self.sample.weights > 0
        if self.sample.clusters is None:
            return inside.sum(axis=1), inside.sum(axis=1)
        return inside.sum(axis=1), np.array([len(np.unique(self.sample.clusters[rows])) for rows in inside])

    @property
    def treated(self) -> np.ndarray:
        return self.treatment.values

    @property
    def target(self) -> np.ndarray:
        """1 for the rows whose average effect is wanted."""
        return {"att": self.treated, "atc": 1 - self.treated}.get(self.estimand, np.ones(len(self.sample)))

    @property
    def names(self) -> list[str]:
        """The treatment's column for a dose or a 0/1 treatment, and otherwise `column[arm]`."""
        name, arms = self.treatment.name, self.treatment.arms
        return [name] if arms is None or arms == (0, 1) else [f"{name}[{arm}]" for arm in arms[1:]]

    def result(
        self,
        method: str,
        mean: Average,
        findings: Sequence[Finding],
        *,
        propensity: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
        bias_scales: Sequence[Estimate] = (),
        assumptions: Sequence[str] = (),
    ) -> AverageEffect:
        """`row_weights` are those that make each arm stand for the target, before the sampling weights."""
        sample, arms = self.sample, self.treatment.arms
        against = "" if arms is None or arms == (0, 1) else f" against {arms[0]!r}"
        subject = ESTIMANDS.get(self.estimand, "Effect of one more unit")
        base = mean.to_estimate(
            f"{subject}{against} for {sample.outcome_name}, by {method}",
            self.names,
            findings=(*dropped_rows(sample.dropped), *findings, *self.thin(self.treatment)),
            assumptions=(UNCONFOUNDED, *assumptions),
            scores=self.scores(mean) if len(mean.influence) == len(sample) else None,
            observations=len(sample),
        )
        effect = AverageEffect(
            **vars(base),
            propensity=None if propensity is None else pd.DataFrame(propensity, sample.index, list(arms or ())),
            received=None if arms is None else self.treated.astype(np.int16),
            balance=None if row_weights is None else self.balance(row_weights),
            bias_scales=tuple(bias_scales),
        )
        effect.warn_of_problems()
        return effect

    def balance(self, row_weights: np.ndarray) -> pd.DataFrame:
        matrix, names = indicator_matrix(self.sample)
        received = self.treatment.indicators * self.sample.weights[:, None]
        before, after = ((mass / mass.sum(axis=0)).T for mass in (received, received * row_weights[:, None]))
        centred = matrix - matrix.mean(axis=0)
        spread = np.sqrt(np.maximum(np.mean(before @ centred**2 - (before @ centred) ** 2, axis=0), 0))
        columns = {}
        for label, shares in (("before", before), ("after", after)):
            gaps = (shares[1:] - shares[0]) @ centred / np.where(spread > 0, spread, np.inf)
            columns[label] = np.take_along_axis(gaps, np.abs(gaps).argmax(axis=0)[None], axis=0)[0]
        return pd.DataFrame(columns, pd.Index(names, name="covariate"))

    def scores(self, mean: Average) -> pd.Series | pd.DataFrame:
        weights = self.sample.weights[:, None]
        scores = mean.values + len(weights) * mean.influence / np.where(weights > 0, weights, np.inf)
        table = pd.DataFrame(scores, self.sample.index, self.names)
        return table.iloc[:, 0] if table.shape[1] == 1 else table


def inverse_weights(received: np.ndarray, propensity: np.ndarray, estimand: str) -> np.ndarray:
    """Each row's weight: the target's density over that of the row's own arm."""
    tilts = {
        "ate": 1.0,
        "att": propensity[:, 1],
        "atc": propensity[:, 0],
        "overlap": propensity[:, 0] * propensity[:, 1],
    }
    return tilts[estimand] / np.maximum((received * propensity).sum(axis=1), 1e-300)
