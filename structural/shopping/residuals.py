"""The guide of `total = factors + residual`, where each residual is normal with a learned scale.

Each entry keeps a quadratic, `pull * total - curvature * total**2 / 2`, that stands in for its log-likelihood, and the
guide is that times the prior *given the factors*. A residual can thus offset the factors' noise, as it does in the
posterior. Independent guides would charge the factors for it, and the bound would prefer to have none.

Choices say nothing of a shift in all of a choice set's totals. There the quadratics apply to `total - shift`, and the
shift is integrated out. Ignoring that would understate the residuals' scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Sums over each entry's choice set, shaped to broadcast against the entries.
SetSums = Callable[[Any], Any]
_FLOOR = 1e-6


class Given(NamedTuple):
    """The residual over its scale is `scale * pressure + root(variance) * noise + along * (a noise for its set)`."""

    pressure: Any
    variance: Any
    along: Any
    shift: Any

    def residual(self, scale: Any, noise: Any, set_noise: Any) -> Any:
        spread = self.variance.__array_namespace__().sqrt(self.variance)
        return scale**2 * self.pressure + scale * spread * noise + scale * self.along * set_noise

    def excess(self, scale: Any) -> Any:
        """Of the standardised residual's mean square over one. Its sum is the bound's slope in the log of the scale."""
        return (scale * self.pressure) ** 2 + self.variance + self.along**2 - 1

    def passed_on(self, slope: Any, sums: SetSums | None) -> Any:
        """The bound's slope in the factors, given the log-likelihood's in the total."""
        rest = slope - self.pressure
        return self.pressure + self.variance * rest + (0 if sums is None else self.along * sums(self.along * rest))


class Residuals(NamedTuple):
    """Two numbers an entry, moved by natural gradients (Khan and Lin 2017), where Adam would keep six."""

    pull: Any
    curvature: Any

    @classmethod
    def first(cls, shape: tuple[int, ...]) -> "Residuals":
        return cls(np.zeros(shape, np.float32), np.zeros(shape, np.float32))

    def given(self, factors: Any, scale: Any, sums: SetSums | None) -> Given:
        curvature = self.curvature + _FLOOR
        variance = 1 / (1 + scale**2 * curvature)
        weight = curvature * variance
        surprise = variance * self.pull - weight * factors
        if sums is None:
            return Given(surprise, variance, 0.0, 0.0)
        precision = sums(weight)
        shift = -sums(surprise) / precision
        return Given(
            surprise + weight * shift, variance, weight * (scale / factors.__array_namespace__().sqrt(precision)), shift
        )

    def bend(self, change: Any, sums: SetSums | None) -> Any:
        """How far the quadratics' slopes fall when the totals move by `change`."""
        curvature = self.curvature + _FLOOR
        return curvature * (change if sums is None else change - sums(curvature * change) / sums(curvature))

    def bound(self, given: Given, scale: Any, sums: SetSums | None) -> Any:
        """Minus the divergence from the prior."""
        xp = given.variance.__array_namespace__()
        terms = xp.log(given.variance) - given.excess(scale)
        if sums is not None:
            # The determinant's last factor belongs to the set, so it is shared out among the entries.
            curvature = self.curvature + _FLOOR
            terms += curvature * (xp.log(sums(curvature) / sums(curvature * given.variance)) / sums(curvature))
        return terms.sum() / 2

    def moved(self, mean: Any, total: Any, slope: Any, curvature: Any, sums: SetSums | None, rate: Any) -> "Residuals":
        """From the log-likelihood's derivatives at a drawn `total`. It and its `mean` are net of the shift."""
        change = curvature - self.curvature
        if sums is not None:
            change += self.curvature**2 / sums(self.curvature + _FLOOR)
        pull = slope + self.curvature * total + change * mean
        return Residuals(self.pull + rate * (pull - self.pull), self.curvature + rate * change)
