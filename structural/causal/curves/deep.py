"""Deep IV (Hartford, Lewis, Leyton-Brown and Taddy, 2017)."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from structural.causal.curves.basis import Basis
from structural.causal.curves.curve import Curve
from structural.causal.curves.deep_fit import DeepIVFit, Ensemble
from structural.causal.curves.first_stage import fit_first_stage
from structural.causal.curves.losses import integral_loss
from structural.causal.curves.reading import instrument_features, read_instrumented
from structural.causal.curves.training import Job, Plan, train
from structural.causal.folds import content_order, deal
from structural.distributed.calls import collective
from structural.errors import DataError, require_count, require_one_of
from structural.numerics.precision import in_float64
from structural.results.result import Finding

_FEWEST_ROWS, _VALUES_FOR_BENDS = 300, 3


@dataclass(frozen=True, kw_only=True)
class DeepIV:
    """Two networks: the treatment given the instruments, then a curve whose mean under the first fits the outcome.

    Args:
        hidden: The width of each hidden layer.
        intervals: `"dropout"`, from the spread of the networks and of their dropout masks; or `"split"`, from 2SLS on
            the top layer in a third of the rows, which the curve's networks never see.
        networks: How many of each stage to train. Each holds out its own rows, and stops when their loss does.
        components: Normal components in the first stage of a dose. Arms get a categorical one.
        dropout: The chance that a hidden unit of the curve is dropped.
        learning_rate: Of Adam.
        weight_decay: Of the curve's networks. More makes it smoother.
        max_steps: The most minibatches for one network.
    """

    hidden: tuple[int, ...] = (64, 64)
    intervals: str = "dropout"
    networks: int = 6
    components: int = 5
    dropout: float = 0.05
    learning_rate: float = 0.006
    weight_decay: float = 0.2
    max_steps: int = 50_000

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, list | tuple) or not self.hidden:
            raise DataError(f"hidden= takes the width of each layer, such as (64, 64), not {self.hidden!r}.")
        object.__setattr__(self, "hidden", tuple(self.hidden))
        for width in self.hidden:
            require_count("hidden", width, 1)
        require_one_of("intervals", self.intervals, ("dropout", "split"))
        for name, least in (("networks", 3), ("components", 1), ("max_steps", 1)):
            require_count(name, getattr(self, name), least)
        for name, (low, high) in {
            "dropout": (1e-3, 0.9),
            "learning_rate": (0, np.inf),
            "weight_decay": (0, 100),
        }.items():
            if not isinstance(value := getattr(self, name), Real) or not low <= float(value) <= high:
                raise DataError(f"{name}= must be a number between {low:g} and {high:g}, not {value!r}.")

    @collective()
    @in_float64
    def fit(
        self,
        data: Any,
        *,
        outcome: Any,
        treatment: Any,
        instruments: Any,
        covariates: Any = (),
        cluster: Any = None,
        control: Any = None,
        missing: str = "refuse",
        seed: int = 0,
        progress: bool = True,
    ) -> DeepIVFit:
        """Fit both stages.

        Args:
            data: A pandas or polars data frame.
            outcome: A column of numbers.
            treatment: A dose, such as a price; or arms, as labels or 0/1.
            instruments: Columns of numbers or labels.
            covariates: Columns of numbers or labels. Labels are embedded.
            cluster: A column; rows that share a label are held out together.
            control: The control arm's label. Naming one makes a numeric treatment's values arms.
            missing: `"refuse"` missing values, or `"drop"` their rows.
            seed: Decides the folds, the starting weights and the minibatches.
            progress: Whether long work shows a progress bar.
        """
        require_count("seed", seed, 0)
        roles = {"outcome": outcome, "treatment": treatment, "instruments": instruments, "covariates": covariates}
        sample, dose, findings = read_instrumented(
            data, missing, _FEWEST_ROWS, cluster=cluster, control=control, **roles
        )
        values = len(np.unique(instrument_features(sample)[0], axis=0))
        if dose.arms is None and values < _VALUES_FOR_BENDS:
            findings.append(Finding(f"The instruments take only {values} values, so the curve is held to be a line."))
        basis, generator = Basis.of(dose, bumps=values >= _VALUES_FOR_BENDS), np.random.default_rng(seed)
        plan = Plan(self.hidden, self.learning_rate, 0.01, 0.0, self.max_steps, generator, progress)
        first = fit_first_stage(sample, basis, deal(sample, self.networks, generator), self.components, plan)

        ensemble = Ensemble.untrained(sample, first.without_instruments, self.dropout, seed)
        rows, encoder = ensemble.responses(sample, first.means), ensemble.encoder
        folds = deal(sample, 3 * self.networks, generator)
        aside = (folds >= 2 * self.networks) & (self.intervals == "split")
        folds = np.where(aside, -1, folds % self.networks)
        plan = plan._replace(weight_decay=self.weight_decay, dropout=self.dropout)
        jobs = [Job.holding_out(folds, fold, rows, encoder, len(basis), plan) for fold in range(self.networks)]
        second = train(integral_loss, jobs, plan, "Second stage")

        ensemble = replace(ensemble, networks=tuple(each.weights for each in second))
        losses = float(np.mean([each.loss for each in first.networks])), float(np.mean([each.loss for each in second]))
        findings += [first.relevance, _stopping([each.stopped_early for each in (*first.networks, *second)])]
        fit = DeepIVFit(
            **Curve.describe(sample, content_order(sample)),
            basis=basis,
            findings=tuple(findings),
            ensemble=ensemble,
            split=self.intervals == "split",
            first_stage_loss=losses[0] + (0.0 if basis.arms else np.log(basis.scale * np.sqrt(2 * np.pi))),
            second_stage_loss=losses[1] * ensemble.scale**2,
        )
        fit = fit.refitted(sample, aside if fit.split else ~aside, first.shifts)
        fit.warn_of_problems()
        return fit


def _stopping(stopped: list[bool]) -> Finding:
    if all(stopped):
        return Finding("Every network stopped when its held-out loss no longer fell.")
    unfinished = f"{stopped.count(False)} of {len(stopped)} networks were still improving"
    return Finding(f"{unfinished} when they ran out of steps. Raise max_steps=.", problem=True)
