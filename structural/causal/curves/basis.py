"""Functions of the treatment. A response curve is a sum of them, with coefficients that depend on the covariates."""

from dataclasses import dataclass

import numpy as np

from structural.storable import storable
from structural.tables.treatment import Treatment

_BUMPS, _BUMP_HEIGHT = 7, 0.5
_STEP = 1e-5


@storable
@dataclass(frozen=True)
class Basis:
    """For arms, an indicator of each. For a dose, its powers up to `degree`, and Gaussian bumps at `centres`.

    Bumps fade away from the data, so a curve of degree one continues beyond them as a straight line.
    """

    arms: int = 0
    mean: float = 0.0
    scale: float = 1.0
    degree: int = 1
    centres: tuple[float, ...] = ()

    @classmethod
    def of(cls, treatment: Treatment, degree: int = 1, *, bumps: bool = False) -> "Basis":
        if treatment.arms is not None:
            return cls(arms=len(treatment.arms))
        mean, scale = float(treatment.values.mean()), float(treatment.values.std())
        ends = (np.quantile(treatment.values, (0.01, 0.99)) - mean) / scale
        centres = tuple(np.linspace(*ends, _BUMPS).tolist()) if bumps and ends[1] > ends[0] else ()
        return cls(0, mean, scale, degree, centres)

    def __len__(self) -> int:
        return self.arms or 1 + self.degree + len(self.centres)

    def standardised(self, doses: np.ndarray) -> np.ndarray:
        return (doses - self.mean) / self.scale

    def __call__(self, doses: np.ndarray) -> np.ndarray:
        """The functions along a new last axis."""
        if self.arms:
            return self.of_chances(1.0 * (doses[..., None] == np.arange(self.arms)))
        return self.of_standardised(self.standardised(doses))

    def of_standardised(self, doses: np.ndarray) -> np.ndarray:
        powers = [doses**power for power in range(self.degree + 1)]
        width = self.centres[1] - self.centres[0] if self.centres else 1.0
        bumps = [_BUMP_HEIGHT * np.exp(-(((doses - centre) / width) ** 2) / 2) for centre in self.centres]
        return np.stack([*powers, *bumps], axis=-1)

    def of_chances(self, chances: np.ndarray) -> np.ndarray:
        """Their exact means under these chances of the arms. The first is a constant; the others are contrasts."""
        return np.concatenate([np.ones_like(chances[..., :1]), chances[..., 1:]], axis=-1)

    def slope(self, doses: np.ndarray) -> np.ndarray:
        step = _STEP * self.scale
        return (self(doses + step) - self(doses - step)) / (2 * step)
