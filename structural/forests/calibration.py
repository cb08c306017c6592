"""The result of the calibration test."""

from dataclasses import dataclass

import numpy as np

from structural.results.estimate import Estimate
from structural.results.sentences import rounded
from structural.scores import Average
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration(Estimate):
    """The rows `mean` and `differential`, which is the headline. Each is 1 for a well calibrated forest.

    The p-values are one-sided. Without heterogeneity, leaving a row out pushes its estimate away from its own outcome,
    so a negative `differential` is common and shows nothing.
    """

    @classmethod
    def of(cls, average: Average) -> "Calibration":
        estimate = average.to_estimate("Calibration of the out-of-bag effects", ("mean", "differential"), main=1)
        return cls(**vars(estimate))

    @property
    def p_values(self) -> np.ndarray:
        """For the hypothesis that a row is zero or less."""
        two_sided = super().p_values
        return np.where(self.values > 0, two_sided / 2, 1 - two_sided / 2)

    def headline(self, level: float = 0.95) -> list[str]:
        verdict = "has found" if self.p_value < 1 - level else "shows no clear sign of"
        return [f"The forest {verdict} differences in the effect between rows (p = {rounded(self.p_value)})."]
