"""A dynamic model solved at known parameters."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.dynamic.parameters import Values
from structural.dynamic.solved import Solved
from structural.dynamic.specification import Specification
from structural.errors import require_count
from structural.results.result import Finding, Result
from structural.storable import NOT_STORED, storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Solution(Result, Solved):
    """A model at known parameters. It answers the same questions as a fit, with no uncertainty."""

    specification: Specification
    point: Values
    mass: np.ndarray
    findings: tuple[Finding, ...]
    fingerprint: np.ndarray
    built_in: Any
    model: Any = field(default=None, metadata=NOT_STORED)

    @property
    def title(self) -> str:
        return f"Values and choice probabilities in {self.specification.grid.size:,} states"

    @property
    def population(self) -> np.ndarray:
        periods = self.specification.cells[0]
        return np.tile(np.outer(np.arange(periods) == 0, self.mass), (self.specification.layout.types, 1, 1))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per state: its `value`, and the probability of each action."""
        return pd.concat([self.values(), self.policy()], axis=1)

    def plot(self, level: float = 0.95) -> "Figure":
        """The policy."""
        return self.policy(draws=2).plot(level)

    def parameter_draws(self, draws: int, seed: int = 0) -> Values:
        """The known parameters: once if `draws=0`, else twice, so that their spread is zero."""
        require_count("draws", draws, 0)
        return {name: np.repeat(value, 2 if draws else 1, axis=0) for name, value in self.point.items()}
