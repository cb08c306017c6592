"""Fits with a treatment: averages, projections and tests of their effects, all from doubly robust scores."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from structural import scores
from structural.errors import DataError, listing, require_one_of, show, warn
from structural.forests import ranking, selection
from structural.forests.average_effects import AverageEffects
from structural.forests.averaged import AveragedFit
from structural.forests.calibration import Calibration
from structural.forests.training import Training
from structural.results.estimate import Estimate
from structural.results.result import Diagnostics, Finding
from structural.scores import Average, Score
from structural.tables.frames import position
from structural.tables.treatment import Treatment

_FEW_ROWS = 10
DESCRIPTIONS = scores.ESTIMANDS | {"late": "Average effect on compliers"}


def doses(treatment: Treatment) -> np.ndarray:
    """Rows by effects: the dose, or an indicator for each arm but the control."""
    return treatment.values[:, None] if treatment.arms is None else treatment.indicators[:, 1:]


def expected_outcomes(training: Training, expected_treatment: np.ndarray, instruments: np.ndarray) -> np.ndarray:
    """The outcome given the covariates. `instruments` are residuals: of the instrument, or else of the treatment."""
    assert training.sample.treatment is not None
    received = doses(training.sample.treatment)
    return training.expected_outcome(received, expected_treatment, training.rough_effects(received, instruments))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EffectFit(AveragedFit):
    """What causal and instrumental forests share.

    Attributes:
        expected_outcome: Each training row's outcome given its covariates, out of bag.
        expected_treatment: The same for the treatment: rows by effects.
        outcome_given: Whether `expected_outcome` is the user's own.
    """

    assumptions: ClassVar[tuple[str, ...]]
    expected_outcome: np.ndarray
    expected_treatment: np.ndarray
    outcome_given: bool = False

    @property
    @abstractmethod
    def estimands(self) -> tuple[str, ...]:
        """What `average_effect` can estimate for this kind of treatment."""

    @abstractmethod
    def _score(self, estimand: str, rows: np.ndarray) -> tuple[Score, tuple[Finding, ...]]:
        """The score of these rows, with a column for each effect, and what was found about their overlap."""

    @abstractmethod
    def scores(self) -> pd.DataFrame:
        """Each training row's doubly robust score for each action, ready for `policy.PolicyTree`."""

    @property
    def treatment(self) -> Treatment:
        assert self.sample.treatment is not None
        return self.sample.treatment

    @property
    def outputs(self) -> Sequence[Any]:
        arms = self.treatment.arms
        return (self.treatment.name,) if arms is None or len(arms) == 2 else arms[1:]

    @property
    def title(self) -> str:
        return super().title.replace(" for ", f" for the effect of {self.treatment.name!r} ({self._compared}) on ", 1)

    @property
    def _compared(self) -> str:
        arms = self.treatment.arms
        return "per unit" if arms is None else f"{listing(arms[1:])} against {show(arms[0])}"

    def average_effect(self, estimand: str = "ate", *, subset: Any = None, by: Any = None) -> Estimate:
        """The doubly robust average of the effects, with a row for each arm and group.

        Args:
            estimand: `"ate"` for everyone; `"att"` or `"atc"` for the treated or the controls of a binary treatment;
                `"overlap"` to weight rows by how much their treatment varies; `"late"` for the compliers with a binary
                instrument.
            subset: True for the training rows to average over, or the name of a 0/1 covariate.
            by: A covariate's name, or a label for each training row: one average for each label.

        Subsets and groups must not depend on the outcome or the treatment, nor on this forest's own estimates.
        """
        require_one_of("estimand", estimand, self.estimands)
        groups, parts, findings = selection.groups(self.sample, subset, by), [], []
        for label, rows in groups.items():
            try:
                part, found = self._average(estimand, rows)
            except DataError as error:
                raise error if by is None else DataError(f"In the group {show(label)}: {error}") from None
            parts.append(part)
            findings += [f if by is None else Finding(f"Group {show(label)}: {f.message}", f.problem) for f in found]
        values, influence = (np.concatenate([part[field] for part in parts], axis=-1) for field in (0, 1))
        names = [(label, output) for label in groups for output in self.outputs]
        names = [name[1] if by is None else name[0] if len(self.outputs) == 1 else name for name in names]
        details = {"observations": int(sum(rows.sum() for rows in groups.values()))}
        if by is None and subset is None and estimand == "ate":
            row_scores = self._effect_scores(self.sample.weights > 0)[0]
            details["scores"] = pd.DataFrame(row_scores, self.sample.index, list(self.outputs)).squeeze(axis=1)
        average = Average(values, influence, self.sample.clusters)
        description = f"{DESCRIPTIONS[estimand]} ({self._compared})" + (f" by {by!r}" if isinstance(by, str) else "")
        return AverageEffects(**vars(self._reported(average, description, names, findings, **details)))

    def best_linear_projection(
        self, columns: Any = None, *, estimand: str = "ate", subset: Any = None, arm: Any = None
    ) -> Estimate:
        """The regression of the true effects on some columns, with intervals that hold if it is not linear.

        Args:
            columns: Covariates' names, or a table with a row for each training row. By default, every covariate.
            estimand: `"overlap"` weights rows by the variation in their treatment, and needs less overlap.
            subset: As for `average_effect`.
            arm: Which arm's effect, if there are several.
        """
        require_one_of("estimand", estimand, [name for name in self.estimands if name in ("ate", "overlap")])
        rows, output = selection.chosen_rows(self.sample, subset), self._output(arm)
        regressors, names = selection.regressors(self.sample, columns, rows)
        score, findings = self._score(estimand, rows)
        share = np.broadcast_to(np.reshape(score.denominator, -1), rows.sum())
        ratio = score.numerator.reshape(rows.sum(), -1)[:, output] / np.where(share == 0, 1, share)
        clusters = None if self.sample.clusters is None else self.sample.clusters[rows]
        average = scores.project(ratio, regressors, names, self.sample.weights[rows] * share, clusters)
        return self._reported(
            average, "Best linear projection of the effect", names, findings, main=min(1, len(names) - 1)
        )

    def calibration(self, *, arm: Any = None) -> Calibration:
        """Regress the scores on the mean out-of-bag effect and on each row's distance from it.

        A coefficient near 1 means that part is well calibrated. The p-values are one-sided: a small one for
        `differential` shows that the forest has found real heterogeneity (Chernozhukov and others, 2018).
        """
        output, weights = self._output(arm), self.sample.weights
        effect = self.out_of_bag[0][:, output]
        mean = np.average(effect, weights=weights)
        regressors, names = np.c_[np.full(len(effect), mean), effect - mean], ("mean", "differential")
        if self.kind == "Causal" and len(self.outputs) == 1:
            target, regressors = self._regression.outcomes[:, 0], regressors * self._regression.treatments
        else:
            target = self._effect_scores(weights > 0)[0][:, output]
        return Calibration.of(scores.project(target, regressors, names, weights, self.sample.clusters))

    def rank_effect(
        self, priority: Any = None, *, weighting: str = "autoc", subset: Any = None, arm: Any = None, seed: int = 0
    ) -> ranking.RankEffect:
        """How much more those whom a rule puts first gain than the average row (Yadlowsky and others, 2025).

        Args:
            priority: A covariate's name, or a number for each training row; higher is treated sooner. It must not have
                been learned from these rows' outcomes. By default a new forest learns it on a random half of the
                rows, and it is judged on the other half.
            weighting: `"autoc"` has more power when few rows gain, and `"qini"` when many do.
            subset: As for `average_effect`.
            arm: Which arm's effect, if there are several.
            seed: Of the halves and the bootstrap.
        """
        require_one_of("weighting", weighting, ranking.WEIGHTINGS)
        rows, output = selection.chosen_rows(self.sample, subset), self._output(arm)
        if priority is None:
            half, held_out = self.holding_out(0.5, seed)
            ranks, rows = half.out_of_bag[0][:, output], rows & held_out
        else:
            ranks = selection.priorities(self.sample, priority, self.out_of_bag[0][:, output])
        row_scores, findings = self._effect_scores(rows)
        units = self._grove.rows.in_table_order(self._grove.rows.clusters)[rows]
        arrays = row_scores[rows, output], ranks[rows], self.sample.weights[rows], units
        return ranking.rank_effect(*arrays, weighting, seed, findings, self.assumptions)

    def holding_out(self, share: float, seed: int = 0) -> tuple[Self, np.ndarray]:
        """The fit grown again without the outcomes of a random share of the rows (or clusters), and those rows."""
        training, held_out = self._training(seed).split(share)
        training.model.require_rows(training.rows, self._regression.treated)
        expected = expected_outcomes(training, self.expected_treatment, self._regression.instruments)
        draft = replace(self, sample=training.sample, expected_outcome=expected)
        own = {name: value for name, value in vars(draft).items() if name.startswith("expected_")}
        return training.averaged(type(self), draft._regression, False, **own), held_out

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """The average effects that the data can support: `ate`, `att`, `overlap` and so on."""
        tables = {name: estimate.summary(level) for name, estimate in self._supported.items()}
        if not tables:
            return super().summary(level)
        table = pd.concat(tables, names=["estimand", "arm"])
        return table.droplevel("arm") if len(self.outputs) == 1 else table

    def headline(self, level: float = 0.95) -> list[str]:
        first = list(self._supported.values())[:1]
        return AverageEffects(**vars(first[0])).headline(level) if first else []

    def diagnostics(self) -> Diagnostics:
        """What was checked, and then what is assumed."""
        return Diagnostics([*self.findings, *(Finding(f"Assumed: {words}") for words in self.assumptions)])

    @property
    def idata(self) -> Any:
        """Draws of the first average effect in the summary, labelled for ArviZ."""
        return self.average_effect(next(iter(self._supported), "ate")).idata

    @cached_property
    def _supported(self) -> dict[str, Estimate]:
        found = {}
        for estimand in self.estimands:
            with contextlib.suppress(DataError):
                average, findings = self._average(estimand, self.sample.weights > 0)
                if not any(finding.problem for finding in findings):
                    found[estimand] = average.to_estimate(f"{DESCRIPTIONS[estimand]} ({self._compared})", self.outputs)
        return found

    def _training(self, seed: int) -> Training:
        return Training(self.model, self.sample, self._grove.rows, seed, self.progress, self.table_order)

    @cached_property
    def _variance(self) -> np.ndarray:
        """That of a dose, or of a numeric instrument, given the covariates."""
        return self._training(self.seed).variance(self._regression.instruments[:, 0])

    @cached_property
    def _evenly_weighted(self) -> tuple[np.ndarray, np.ndarray]:
        """Effects and residuals for the scores that divide by `_variance`.

        The forest weights neighbours by that variance, so rows where it is low borrow the effects of rows where it is
        high. Its estimate is too high in just those rows, so the score would not undo that. This helper forest gives
        every neighbour the same say, and the outcome is then learned again without its effects.
        """
        training, regression = self._training(self.seed), self._regression
        variance = np.maximum(self._variance, scores.variance_floor(self._variance))[:, None]
        effects = training.out_of_bag(replace(regression, instruments=regression.instruments / variance), "effects")
        expected = self.expected_outcome
        if not self.outcome_given:
            expected = training.expected_outcome(doses(self.treatment), self.expected_treatment, effects)
        return effects[:, 0], self.sample.outcome - expected - (effects * regression.treatments)[:, 0]

    def _effect_scores(self, rows: np.ndarray) -> tuple[np.ndarray, tuple[Finding, ...]]:
        """All rows by effects. Those outside `rows` keep the forest's estimate."""
        score, findings = self._score("ate", rows)
        by_row = self.out_of_bag[0].copy()
        by_row[rows] = score.numerator.reshape(rows.sum(), -1)
        return by_row, findings

    def _action_scores(self) -> pd.DataFrame:
        """Gains over the control arm, or over keeping a dose as it is."""
        gain, findings = self._effect_scores(self.sample.weights > 0)
        for problem in Diagnostics(findings).problems:
            warn(problem)
        if self.treatment.arms is None:
            return pd.DataFrame(gain * [0, 1, -1], self.sample.index, ["keep", "raise", "lower"])
        return pd.DataFrame(gain * [0, 1], self.sample.index, list(self.treatment.arms))

    def _average(self, estimand: str, rows: np.ndarray) -> tuple[Average, tuple[Finding, ...]]:
        if rows.sum() < 2 or np.ptp(self.treatment.values[rows]) == 0:
            raise DataError(f"{self.treatment.name!r} does not vary among these {rows.sum():,} rows. Take more rows.")
        score, findings = self._score(estimand, rows)
        counts = rows @ self.treatment.indicators if self.treatment.arms else rows.sum(keepdims=True)
        if counts.min() < _FEW_ROWS:
            words = f"This average rests on only {counts.min():.0f} rows{' of one arm' * bool(self.treatment.arms)}"
            findings += (Finding(f"{words}, too few to trust its interval. Use larger groups.", problem=True),)
        part = scores.average(score, self.sample.weights[rows])
        influence = np.zeros((len(rows), len(part.values)))
        influence[rows] = part.influence
        return Average(part.values, influence, self.sample.clusters), findings

    def _reported(
        self, average: Average, description: str, names: Sequence[Any], findings: Sequence[Finding], **more: Any
    ) -> Estimate:
        estimate = average.to_estimate(
            description, names, findings=tuple(findings), assumptions=self.assumptions, **more
        )
        estimate.warn_of_problems()
        return estimate

    def _output(self, arm: Any) -> int:
        if arm is None and len(self.outputs) > 1:
            raise DataError(f"There is an effect for each of {listing(self.outputs, 20)}. Choose one with arm=.")
        return 0 if arm is None else position(arm, (self.treatment.arms or ())[1:], "arm", "arm=")
