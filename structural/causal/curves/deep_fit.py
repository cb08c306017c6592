"""A fitted Deep IV curve, and its two kinds of interval."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from structural.causal.curves.curve import Curve
from structural.causal.curves.first_stage import TreatmentModel
from structural.causal.curves.losses import Responses
from structural.causal.curves.network import Encoder, Inputs, Weights, outputs, top_layer
from structural.causal.curves.reading import covariate_levels
from structural.causal.curves.series import Series, products
from structural.storable import storable
from structural.tables.sample import Sample

_MASKS = 16
_POOLING_ROWS, _MOST_POOLING = 250, 0.1
_COMPONENTS, _ROWS_PER_TERM = 8, 40


@storable
@dataclass(frozen=True, eq=False)
class Ensemble:
    """The second-stage networks.

    They fit a standardised outcome, on the treatment less its mean given the covariates. That keeps the slope from
    competing with the level for the same variation, so early stopping shrinks it far less. They also read that mean,
    since what sets prices often shifts demand.
    """

    treatment_model: TreatmentModel
    encoder: Encoder
    centre: float
    scale: float
    dropout: float
    seed: int
    networks: tuple[Weights, ...] = ()

    @classmethod
    def untrained(cls, sample: Sample, treatment_model: TreatmentModel, dropout: float, seed: int) -> "Ensemble":
        features = _with_centres(sample.features, treatment_model.centres(sample.features), treatment_model)
        levels = covariate_levels(sample) + (0,) * (features.shape[1] - sample.features.shape[1])
        moments = float(sample.outcome.mean()), float(sample.outcome.std())
        return cls(treatment_model, Encoder.of(features, levels), *moments, dropout, seed)

    def responses(self, sample: Sample, means: np.ndarray) -> Responses:
        inputs, centres = self._inputs(sample.features)
        outcome = (sample.outcome - self.centre) / self.scale
        # Like a prior, the penalty is worth a fixed number of rows, so it fades as the data grow.
        pooling = np.full(len(sample), min(_MOST_POOLING, _POOLING_ROWS / len(sample)))
        first, second = means - centres
        return Responses(inputs, *(part.astype(np.float32) for part in (outcome, first, second, pooling)))

    def each(self, features: np.ndarray) -> np.ndarray:
        """The coefficients `[network, row, function]`, in the outcome's units."""
        inputs, centres = self._inputs(features)
        coefficients = self._in_units([outputs(weights, inputs, np) for weights in self.networks], centres)
        coefficients[..., 0] += self.centre
        return coefficients

    def dropout_deviations(self, features: np.ndarray) -> np.ndarray:
        """What each network's coefficients move by under fixed masks, which are the same for every row."""
        generator, (inputs, centres), moves = np.random.default_rng(self.seed), self._inputs(features), []
        for weights in self.networks:
            shapes = [(_MASKS, 1, len(bias)) for bias in weights["biases"][:-1]]
            masks = [(generator.random(shape) >= self.dropout) / np.float32(1 - self.dropout) for shape in shapes]
            moves.extend(outputs(weights, inputs, np, masks) - outputs(weights, inputs, np))
        return self._in_units(moves, centres) / np.sqrt(len(moves))

    def top_layers(self, features: np.ndarray) -> np.ndarray:
        inputs, _ = self._inputs(features)
        return np.hstack([top_layer(weights, inputs, np) for weights in self.networks]).astype(float)

    def _inputs(self, features: np.ndarray) -> tuple[Inputs, np.ndarray]:
        centres = self.treatment_model.centres(features)
        return self.encoder(_with_centres(features, centres, self.treatment_model)), centres

    def _in_units(self, raw: list[np.ndarray], centres: np.ndarray) -> np.ndarray:
        return _uncentred(self.scale * np.array(raw, float), centres)


def _uncentred(coefficients: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """From coefficients of the functions less `centres` to those of the functions themselves."""
    constant = coefficients[..., :1] - np.sum(coefficients * centres, axis=-1, keepdims=True)
    return np.concatenate([constant, coefficients[..., 1:]], axis=-1)


def _with_centres(features: np.ndarray, centres: np.ndarray, treatment_model: TreatmentModel) -> np.ndarray:
    return np.c_[features, centres[:, 1 : treatment_model.basis.arms or 2]]


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DeepIVFit(Curve):
    """A fitted `DeepIV`. To choose among settings, lower the first held-out loss and then the second.

    Attributes:
        first_stage_loss: The treatment's mean negative log-likelihood on held-out rows.
        second_stage_loss: The mean squared error of the outcome given covariates and instruments, on held-out rows.
    """

    ensemble: Ensemble
    first_stage_loss: float
    second_stage_loss: float
    split: bool
    directions: np.ndarray | None = None
    series: Series | None = None

    @property
    def title(self) -> str:
        intervals = "data splitting" if self.split else "dropout"
        return f"Deep IV of {self.outcome} on {self.treatment}, with intervals by {intervals}"

    def refitted(self, sample: Sample, rows: np.ndarray, shifts: np.ndarray) -> "DeepIVFit":
        """The fit with a correction by 2SLS on these rows, which undoes the networks' shrinkage of the average effect.

        After a split the correction also varies along the top layers' main directions.
        """
        assert sample.treatment is not None
        linear = self.basis.arms or 2
        count = min(_COMPONENTS, int(rows.sum()) // (_ROWS_PER_TERM * linear)) * self.split
        fit = dataclasses.replace(self, directions=self._main_directions(count) if count else None)
        features, actual = sample.features[rows], self.basis(sample.treatment.values[rows])
        functions = fit._functions(features)
        pairs = np.argwhere(np.ones((functions.shape[1], linear)))
        left = sample.outcome[rows] - np.sum(self.ensemble.each(features).mean(axis=0) * actual, axis=1)
        terms = products(functions, actual - self.ensemble.treatment_model.centres(features), pairs)
        instruments = products(functions, np.c_[np.ones(len(left)), shifts[rows, 1:]], pairs)
        clusters = None if sample.clusters is None else sample.clusters[rows]
        return dataclasses.replace(fit, series=Series.fit(left, pairs, terms, instruments, clusters))

    def _main_directions(self, count: int) -> np.ndarray:
        units = self.ensemble.top_layers(self.typical_features)
        _, lengths, directions = np.linalg.svd(units - units.mean(axis=0), full_matrices=False)
        count = min(count, int(np.sum(lengths > 1e-4 * np.linalg.norm(units))))
        return directions[:count].T / lengths[:count]

    def _functions(self, features: np.ndarray) -> np.ndarray:
        ones = np.ones((len(features), 1))
        return ones if self.directions is None else np.c_[ones, self.ensemble.top_layers(features) @ self.directions]

    def _coefficients(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.series is not None
        each, centres = self.ensemble.each(features), self.ensemble.treatment_model.centres(features)
        mean = each.mean(axis=0)
        # Each network leaves out one fold, so their spread is scaled up as a jackknife's is.
        between = (each - mean) * np.sqrt((len(each) - 1) / len(each))
        correction, sandwich = (
            _uncentred(part, centres) for part in self.series(self._functions(features), len(self.basis))
        )
        masked = between[:0] if self.split else self.ensemble.dropout_deviations(features)
        return mean + correction, np.concatenate([between, sandwich, masked])

    def _usual_doses(self, features: np.ndarray) -> np.ndarray:
        return np.clip(self.ensemble.treatment_model.usual_doses(features), *self.dose_range)
