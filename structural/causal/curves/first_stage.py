"""Deep IV's first stage: the treatment's distribution given covariates and instruments, from held-out networks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from structural import scores
from structural.causal.curves.basis import Basis
from structural.causal.curves.losses import Mixture, Treated, arm_deviance, dose_deviance, softmax
from structural.causal.curves.network import Encoder, Inputs, Weights, outputs
from structural.causal.curves.reading import covariate_levels, instrument_features
from structural.causal.curves.training import Job, Plan, Trained, train
from structural.errors import DataError
from structural.results.result import Finding
from structural.scores import Score
from structural.storable import storable
from structural.tables.sample import Sample

_DRAWS, _DRAW_BLOCK = 32, 20_000
_LEAST_T, _WEAK_T = 1.5, 3.0
_USUAL_SPREADS = 2.0


@storable
@dataclass(frozen=True, eq=False)
class TreatmentModel:
    """The treatment's distribution given the covariates alone."""

    encoder: Encoder
    weights: Weights
    basis: Basis

    def centres(self, features: np.ndarray) -> np.ndarray:
        """`[row, function]`: the means of the dose or of the arms' indicators, and zero for the other functions."""
        return _centres(self._raw(features), self.basis)

    def usual_doses(self, features: np.ndarray) -> np.ndarray:
        """`[row, 2]`: two standard deviations either side of the mean dose."""
        mixture = Mixture.of(self._raw(features), np)
        ends = mixture.mean[:, None] + mixture.spread[:, None] * np.array([-_USUAL_SPREADS, _USUAL_SPREADS])
        return self.basis.mean + self.basis.scale * ends

    def _raw(self, features: np.ndarray) -> np.ndarray:
        blanks = np.zeros((len(features), len(self.encoder.levels) - features.shape[1]))
        return outputs(self.weights, self.encoder(np.c_[features, blanks]), np)


class FirstStage(NamedTuple):
    """`means[2, row, function]`: two independent estimates of the basis's mean given covariates and instruments.

    `shifts[row, function]` is what the instruments move the means of the dose or of the arms' indicators by.
    """

    means: np.ndarray
    shifts: np.ndarray
    without_instruments: TreatmentModel
    networks: list[Trained]
    relevance: Finding


def fit_first_stage(sample: Sample, basis: Basis, folds: np.ndarray, components: int, plan: Plan) -> FirstStage:
    """Each fold's rows get the network that held them out: one that had seen a row would know its confounder."""
    assert sample.treatment is not None
    shifters, levels = instrument_features(sample)
    features = np.c_[sample.features, shifters]
    encoder, width = Encoder.of(features, covariate_levels(sample) + levels), basis.arms or 3 * components
    treatment = (sample.treatment.values if basis.arms else basis.standardised(sample.treatment.values)).astype(
        np.float32
    )
    data = Treated(encoder(features), treatment)
    blind = Treated(encoder(np.c_[sample.features, np.zeros(shifters.shape)]), treatment)
    count = folds.max() + 1
    jobs = [Job.holding_out(folds, fold, rows, encoder, width, plan) for rows in (data, blind) for fold in range(count)]
    networks = train(arm_deviance if basis.arms else dose_deviance, jobs, plan, "First stage")
    raw = np.empty((2, len(sample), width), np.float32)
    for place, (job, network) in enumerate(zip(jobs, networks, strict=True)):
        held = folds == place % count
        raw[place // count, held] = outputs(network.weights, Inputs(*(part[held] for part in job.data.inputs)), np)
    aided, unaided = (_centres(each, basis) for each in raw)
    model, relevance = TreatmentModel(encoder, networks[-1].weights, basis), _relevance(sample, basis, aided, unaided)
    return FirstStage(_means(raw[0], basis, plan.generator), aided - unaided, model, networks[:count], relevance)


def _centres(raw: np.ndarray, basis: Basis) -> np.ndarray:
    centres = np.zeros((len(raw), len(basis)))
    if basis.arms:
        centres[:, 1:] = softmax(raw, np)[:, 1:]
    else:
        centres[:, 1] = Mixture.of(raw, np).mean
    return centres


def _means(raw: np.ndarray, basis: Basis, generator: np.random.Generator) -> np.ndarray:
    if basis.arms:
        return np.stack([basis.of_chances(softmax(raw, np))] * 2)

    def averaged(block: np.ndarray) -> np.ndarray:
        return basis.of_standardised(Mixture.of(block, np).draws(_DRAWS, generator)).mean(axis=1)

    blocks = np.array_split(raw, 1 + len(raw) // _DRAW_BLOCK)
    return np.stack([np.vstack([averaged(block) for block in blocks]) for _ in range(2)]).astype(np.float32)


def _relevance(sample: Sample, basis: Basis, aided: np.ndarray, unaided: np.ndarray) -> Finding:
    """Whether the instruments lower the squared error of held-out treatments. If not, the curve is a correlation."""
    assert sample.treatment is not None
    actual, linear = basis(sample.treatment.values), slice(1, basis.arms or 2)
    with_them, without = (np.sum((actual - each)[:, linear] ** 2, axis=1) for each in (aided, unaided))
    gain = scores.average(Score(without - with_them), clusters=sample.clusters).to_estimate("", ["gain"])
    statistic, name = gain.estimate / max(gain.std_error, 1e-300), sample.treatment.name
    words = (
        f"On held-out rows, the instruments explain {gain.estimate / without.mean():.1%} of what the covariates leave "
        f"of {name!r} (t = {statistic:.1f})."
    )
    if statistic < _LEAST_T:
        raise DataError(
            f"{words} That is too little to identify a curve. Use causal.iv, which allows for weak instruments."
        )
    if statistic < _WEAK_T:
        return Finding(f"{words} They are weak, so the curve is unreliable: compare causal.iv.", problem=True)
    return Finding(words)
