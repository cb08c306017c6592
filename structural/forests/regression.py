"""The local solver that regression, class, causal and instrumental forests share: an instrumented regression."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from structural.forests.rules import ArmsRule, EffectRule, MeanRule, Rule


@dataclass(frozen=True, eq=False)
class LocalRegression:
    """`E[(1, Z)' (Y - a - W b) | x] = 0`. The estimate is `b`; or, with no treatments, `a` for each outcome.

    Arrays are rows by columns. Trees work in float32, so each is first brought to the scale of one.
    """

    weights: np.ndarray
    outcomes: np.ndarray
    treatments: np.ndarray
    instruments: np.ndarray

    @classmethod
    def of_means(cls, weights: np.ndarray, outcomes: np.ndarray) -> "LocalRegression":
        outcomes = outcomes.reshape(len(weights), -1)
        return cls(weights, outcomes, outcomes[:, :0], outcomes[:, :0])

    @property
    def effects(self) -> int:
        return self.treatments.shape[1]

    @property
    def treated(self) -> bool:
        return self.effects > 0

    @property
    def outputs(self) -> int:
        return self.effects or self.outcomes.shape[1]

    @property
    def rule(self) -> Rule:
        return EffectRule() if self.outputs == 1 else ArmsRule() if self.treated else MeanRule()

    @property
    def columns(self) -> np.ndarray:
        """What the rule reads."""
        # Around zero float32 keeps rounding errors, which would split a node whose rows all have the median.
        outcomes, treatments, instruments = (part * (np.abs(part) > 1e-12) for part in self._standardised)
        if self.outputs > 1:
            return np.c_[self.weights, outcomes, treatments]
        causes = np.c_[treatments, instruments] if self.treated else np.ones((len(outcomes), 2))
        return np.c_[self.weights, outcomes, causes]

    @property
    def width(self) -> int:
        """How many `statistics` there are."""
        return (1 + self.effects) * (1 + self.effects + self.outcomes.shape[1])

    @property
    def statistics(self) -> np.ndarray:
        """What a leaf averages: the weighted products of `(1, Z)` with `(1, W, Y)`."""
        outcomes, treatments, instruments = self._standardised
        ones = np.ones(len(self.weights))
        left = self.weights[:, None] * np.c_[ones, instruments]
        return (left[:, :, None] * np.c_[ones, treatments, outcomes][:, None]).reshape(len(ones), -1)

    def solve(self, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimates from each row's mean `statistics`, and their gradients in them. NaN where there is no solution."""
        size = 1 + self.effects
        means = means.reshape(len(means), size, -1)
        design = means[:, :, :size]
        solvable = np.abs(np.linalg.det(design)) > 1e-9 * design[:, 0, 0] ** size
        inverse = np.linalg.inv(np.where(solvable[:, None, None], design, np.eye(size)))
        coefficients = inverse @ means[:, :, size:]
        outcomes = np.broadcast_to(np.eye(self.outcomes.shape[1]), (len(means), *2 * self.outcomes.shape[1:]))
        residual = np.concatenate([-coefficients, outcomes], axis=1)
        wanted = slice(int(self.treated), None)
        gradient = np.einsum("rci,rjo->rcoij", inverse[:, wanted], residual).reshape(len(means), self.outputs, -1)
        return np.where(solvable[:, None], coefficients[:, wanted].reshape(len(means), -1), np.nan), gradient

    def in_units(self, estimate: np.ndarray, std_error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `solve` found, in the data's own units."""
        (centre, scale), (_, per) = self._units[:2]
        return estimate * scale / per + (0 if self.effects else centre), std_error * scale / per

    @cached_property
    def _units(self) -> list[tuple[np.ndarray, float]]:
        units = []
        for part in (self.outcomes, self.treatments, self.instruments):
            used = part[self.weights > 0]
            centre = np.median(used, axis=0) if used.size else np.zeros(0)
            units.append((centre, float(np.abs(used - centre).mean() or 1.0) if used.size else 1.0))
        return units

    @property
    def _standardised(self) -> list[np.ndarray]:
        parts = self.outcomes, self.treatments, self.instruments
        used = self.weights[:, None] > 0
        return [used * (part - centre) / scale for part, (centre, scale) in zip(parts, self._units, strict=True)]
