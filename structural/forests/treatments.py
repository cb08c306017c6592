"""The forests that estimate a treatment's effect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from structural import scores
from structural.distributed.calls import collective
from structural.errors import DataError, listing, show
from structural.forests.causal import CausalFit, check_arms, effect_regression, with_control
from structural.forests.effects import doses, expected_outcomes
from structural.forests.instrumental import InstrumentalFit
from structural.forests.settings import Forest
from structural.forests.training import Training
from structural.results.result import Finding
from structural.storable import storable
from structural.tables.columns import read_numbers
from structural.tables.frames import as_frame, column_name, position
from structural.tables.sample import Sample
from structural.tables.treatment import Treatment
from structural.tables.values import row_locator

_MOST_ARMS = 20
Known = str | float | Mapping[Any, str | float] | None


@storable
@dataclass(frozen=True)
class CausalForest(Forest):
    """How a treatment's effect varies with covariates that hold all confounders. It takes the settings of `Forest`."""

    @collective()
    def fit(
        self,
        data: Any,
        *,
        outcome: str,
        treatment: str,
        covariates: Sequence[str],
        cluster: str | None = None,
        weight: str | None = None,
        control: Any = None,
        propensity: Known = None,
        expected_outcome: str | float | None = None,
        tune: bool = False,
        seed: int = 0,
        progress: bool = True,
    ) -> CausalFit:
        """Take out what the covariates predict of the outcome and the treatment, and grow the forest on the rest.

        Args:
            data: A pandas or polars data frame.
            outcome: A column of numbers, or of yes and no.
            treatment: A column of 0 and 1, of labels (arms), or of other numbers (a dose, with effects per unit).
            covariates: Columns of numbers or labels. Values may be missing.
            cluster: Rows with the same label here are sampled together, and errors allow for their dependence.
            weight: A column of sampling weights.
            control: The arm that the others are compared with. It also makes a numeric treatment one of arms,
                and is required for two numbers other than 0 and 1.
            propensity: If it is known: the chance of treatment (or the expected dose), as a number or a column; for
                several arms, one for each arm's label. By default a forest estimates it, out of bag.
            expected_outcome: Your own estimate of the outcome given the covariates, made without the row itself.
            tune: Choose the settings by their out-of-bag loss, if some clearly beat the given ones.
            seed: The same seed gives the same forest, whatever the order of the rows or the number of cores.
            progress: Whether long work shows a bar.
        """
        roles = {"treatment": treatment, "control": control}
        training = Training.of(self, data, seed, progress, outcome, covariates, cluster, weight, **roles)
        sample, frame = training.sample, as_frame(data)
        cause = _checked(sample.treatment, "treatment", _MOST_ARMS, sample.weights)
        known = _known_treatment(frame, propensity, cause, "propensity"), _known_outcome(frame, expected_outcome)
        unknown = [values for values, given in zip((doses(cause), sample.outcome), known, strict=True) if given is None]
        training.prepare(unknown, effect_regression(sample, sample.outcome, 0 * doses(cause)))
        expected = training.expected_treatment(cause, "propensity") if known[0] is None else known[0]
        findings = _overlap_findings(cause, expected, sample, known[0] is not None)
        outcomes = expected_outcomes(training, expected, doses(cause) - expected) if known[1] is None else known[1]
        regression = effect_regression(sample, outcomes, expected)
        own = {"expected_outcome": outcomes, "expected_treatment": expected, "outcome_given": known[1] is not None}
        return training.averaged(CausalFit, regression, tune, *findings, **own)


@storable
@dataclass(frozen=True)
class InstrumentalForest(Forest):
    """How a confounded treatment's effect varies, from one instrument. It takes the settings of `Forest`."""

    @collective()
    def fit(
        self,
        data: Any,
        *,
        outcome: str,
        treatment: str,
        instrument: str,
        covariates: Sequence[str],
        cluster: str | None = None,
        weight: str | None = None,
        control: Any = None,
        propensity: str | float | None = None,
        expected_outcome: str | float | None = None,
        tune: bool = False,
        seed: int = 0,
        progress: bool = True,
    ) -> InstrumentalFit:
        """As `CausalForest.fit`. The treatment and the `instrument` are each binary or numeric.

        Here `propensity` is that of the instrument: its known chance of being on, or its expected value.
        """
        roles = {"treatment": treatment, "instruments": instrument, "control": control}
        training = Training.of(self, data, seed, progress, outcome, covariates, cluster, weight, **roles)
        sample, frame = training.sample, as_frame(data)
        if len(sample.instruments) != 1:
            raise DataError("instrument= takes one column. Combine several into their prediction of the treatment.")
        cause = _checked(sample.treatment, "treatment", 2, sample.weights)
        lever = _checked(sample.instruments[0], "instrument", 2, sample.weights)
        known = _known_treatment(frame, propensity, lever, "propensity"), _known_outcome(frame, expected_outcome)
        training.prepare([sample.outcome], effect_regression(sample, sample.outcome, 0 * doses(cause)))
        levers = training.expected_treatment(lever, "instrument") if known[0] is None else known[0]
        findings = _overlap_findings(lever, levers, sample, known[0] is not None)
        expected = training.expected_treatment(cause, "propensity")
        residuals = (doses(cause) - expected)[:, 0], (doses(lever) - levers)[:, 0]
        strength = scores.check_strength(*residuals, sample.weights, sample.clusters, repr(lever.name))
        outcomes = expected_outcomes(training, expected, doses(lever) - levers) if known[1] is None else known[1]
        regression = effect_regression(sample, outcomes, expected, doses(lever) - levers)
        own = {"expected_outcome": outcomes, "expected_treatment": expected, "expected_instrument": levers}
        return training.averaged(
            InstrumentalFit, regression, tune, *findings, strength, outcome_given=known[1] is not None, **own
        )


def _checked(column: Treatment | None, role: str, most_arms: int, weights: np.ndarray) -> Treatment:
    if column is None:
        raise DataError(f"{role}= needs a column's name.")
    if np.ptp(column.values[weights > 0]) == 0:
        raise DataError(f"Column {column.name!r} does not vary among the rows of positive weight. Check the weights.")
    if column.arms is None and role == "treatment" and len(values := np.unique(column.values)) == 2:
        raise DataError(
            f"Column {column.name!r} holds only {listing(values)}, so it has two arms, and the numbers do not say "
            "which is the control. Name it with control=."
        )
    if column.arms is not None:
        if len(column.arms) > most_arms:
            raise DataError(
                f"Column {column.name!r} has {len(column.arms):,} labels ({listing(column.arms)}), and this forest "
                f"takes a {role} with up to {most_arms}. Merge some, or give it as a number."
            )
        counts = (weights > 0) @ column.indicators
        if rare := [arm for arm, count in zip(column.arms, counts, strict=True) if count < 10]:
            raise DataError(
                f"Column {column.name!r} is {listing(rare)} in too few rows. A forest needs 10 for each arm."
            )
    return column


def _overlap_findings(cause: Treatment, expected: np.ndarray, sample: Sample, known: bool) -> list[Finding]:
    """Refuses if the covariates determine the treatment. Where they do for some rows only, that is a problem."""
    name, rows, findings = repr(cause.name), sample.weights > 0, []
    if known:
        subjects = [name] if cause.arms is None else [f"{name} = {show(arm)}" for arm in cause.arms[1:]]
        for received, claimed, subject in zip(doses(cause).T, expected.T, subjects, strict=True):
            findings += scores.check_known(received, claimed, sample.weights, sample.clusters, subject)
    if cause.arms is None:
        if not sample.instruments and len(values := np.unique(cause.values)) <= 5:
            words = f"{name} takes only the values {listing(values)}, and is read as a dose. For arms, pass control=."
            findings.append(Finding(words))
        return findings + _dose_findings(cause.values[rows], expected[rows, 0], name, known)
    if cause.control_guessed:
        findings.append(
            Finding(f"The control is {show(cause.arms[0])}, which sorts first. To change it, pass control=.")
        )
    check_arms(with_control(expected[rows]), cause, rows, "overlap")
    try:
        return [*findings, check_arms(with_control(expected[rows]), cause, rows, "ate")[1]]
    except DataError as error:
        return [*findings, Finding(f"{error} The forest's estimates for such rows are extrapolated.", problem=True)]


def _dose_findings(dose: np.ndarray, expected: np.ndarray, name: str, known: bool) -> list[Finding]:
    scores.require_variation(dose[:, None], expected[:, None], name, least=1e-12 if known else 0.005)
    findings, explained = [], 1 - np.mean((dose - expected) ** 2) / dose.var()
    if explained > 0.95 and not known:
        words = f"The covariates explain {explained:.1%} of the variance of {name}, so what is left may be mostly the "
        findings.append(Finding(words + "helper forest's error. Pass its expected value as propensity=.", problem=True))
    return findings


def _known(frame: pd.DataFrame, given: Any, argument: str) -> np.ndarray:
    if isinstance(given, str):
        return read_numbers(frame, column_name(frame, given, f"{argument}="))
    if not isinstance(given, Real) or not np.isfinite(float(given)):
        raise DataError(f"{argument}= takes a number or a column's name. Add its values to the table as a column.")
    return np.full(len(frame), float(given))


def _known_outcome(frame: pd.DataFrame, given: Any) -> np.ndarray | None:
    return None if given is None else _known(frame, given, "expected_outcome")


def _known_treatment(frame: pd.DataFrame, given: Known, cause: Treatment, argument: str) -> np.ndarray | None:
    """Rows by effects, or None."""
    if given is None:
        return None
    if cause.arms is None:
        return _known(frame, given, argument)[:, None]
    if not isinstance(given, Mapping):
        cause.require_control(f"A single {argument}=")
        given = {cause.arms[1]: given}
    by_arm = {position(arm, cause.arms, "arm", f"{argument}="): value for arm, value in given.items()}
    if len(by_arm) < len(cause.arms) - 1:
        raise DataError(
            f"{argument}= needs a number or a column for each arm: {{arm: chance}} for {listing(cause.arms)}."
        )
    chances = np.zeros((len(frame), len(cause.arms)))
    for arm, value in by_arm.items():
        chances[:, arm] = _known(frame, value, argument)
    for arm in set(range(len(cause.arms))) - set(by_arm):
        chances[:, arm] = 1 - chances.sum(axis=1)
    impossible = np.sum(chances * cause.indicators, axis=1) <= 0
    if (bad := (chances < -1e-9).any(axis=1) | (np.abs(chances.sum(axis=1) - 1) > 0.02) | impossible).any():
        raise DataError(
            f"{argument}= is impossible in {row_locator(frame.index)(bad, '')}. A row's chances must lie between 0 "
            "and 1, sum to 1, and be positive for the arm that it received."
        )
    chances /= chances.sum(axis=1, keepdims=True)
    return chances[:, 1:]
