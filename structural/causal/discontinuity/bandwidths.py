"""Bandwidths that minimise mean squared error (Calonico, Cattaneo and Titiunik, 2014).

Each bandwidth needs the size of a higher derivative, which needs a bandwidth: a chain of three, from a global fit down.
"""

from dataclasses import dataclass

import numpy as np

from structural.causal.discontinuity.sides import KERNELS, LocalFit, Side, adjustment
from structural.errors import DataError

RULES = ("mse", "mse_each_side", "coverage")
_TIED_SHARE = 0.2
_PILOT_VALUES = 10
_WILD = 500
_JUST_OVER = 1 + 1e-8


def has_mass_points(sides: list[Side]) -> bool:
    return any(len(side.starts) <= (1 - _TIED_SHARE) * len(side.distance) for side in sides)


def reference_bandwidth(sides: list[Side]) -> float:
    """Silverman's rule, in which tied rows count once."""
    below, above = (side.distance for side in sides)
    rows = len(below) + len(above)

    def quartile(share: float) -> float:
        places = np.array([np.ceil(rows * share) - 1, np.floor(rows * share)], int) - len(below)
        return float(np.mean([above[place] if place >= 0 else -below[-1 - place] for place in places]))

    mean = (above.sum() - below.sum()) / rows
    deviation = np.sqrt((np.sum((above - mean) ** 2) + np.sum((below + mean) ** 2)) / (rows - 1))
    spread = min(deviation, (quartile(0.75) - quartile(0.25)) / 1.349 or deviation)
    return KERNELS[sides[0].kernel] * spread * sum(len(side.starts) for side in sides) ** -0.2


def choose_bandwidths(sides: list[Side], rule: str, order: int, derivative: int) -> tuple[np.ndarray, np.ndarray]:
    """The bandwidths below and above the cutoff: for the estimate, and for its bias."""
    for side in sides:
        if len(side.starts) < order + 5:
            raise DataError(
                f"The running variable has {len(side.starts)} distinct values {side.name} the cutoff, and choosing a "
                f"bandwidth takes {order + 5}. Give one with bandwidth=."
            )
    floor = max(side.reach(_PILOT_VALUES) for side in sides) * _JUST_OVER
    ranges = np.array([_extent(side, floor) for side in sides]) * _JUST_OVER
    pilot = max(min(reference_bandwidth(sides), ranges.max()), floor)
    chain = _Chain(sides, pilot, rule == "mse_each_side", _treatment_is_noisy(sides, pilot, order))
    curvature = np.maximum(chain.step(order + 2, order + 2, ranges, regularise=False), floor)
    bias = chain.step(order + 1, order + 1, curvature)
    main = chain.step(order, derivative, bias)
    if rule == "coverage":
        count = sum(len(side.distance if side.clusters is None else np.unique(side.clusters)) for side in sides)
        main = chain.bounded(main * count ** (-order / ((3 + order) * (3 + 2 * order))), order)
    return main, bias


def _extent(side: Side, floor: float) -> float:
    """The distance of the last row, but for outliers so wild that no polynomial could be fitted through them."""
    limit = _WILD * max(side.distance[len(side.distance) // 2], floor / _PILOT_VALUES)
    return float(side.distance[np.searchsorted(side.distance, limit, "right") - 1])


def _treatment_is_noisy(sides: list[Side], pilot: float, order: int) -> bool:
    """Where the treatment follows a rule on one side, the ratio's bandwidth is undefined, and the outcome's serves."""
    if sides[0].responses == 1:
        return False
    for side in sides:
        fit = side.fit(pilot, order)
        treatment = side.columns[1, : fit.rows]
        if np.std(treatment - fit.predict(side.distance[: fit.rows])[1]) <= 1e-7 * np.abs(treatment).max():
            return False
    return True


@dataclass(frozen=True)
class _Chain:
    sides: list[Side]
    pilot: float
    each_side: bool
    ratio: bool

    def step(self, order: int, power: int, wider: np.ndarray, regularise: bool = True) -> np.ndarray:
        """The best bandwidth for one coefficient of a polynomial, with the next derivative fitted within `wider`."""
        terms = [
            self._terms(side, order, power, width, regularise) for side, width in zip(self.sides, wider, strict=True)
        ]
        variance, bias, doubt = np.transpose(terms)
        if not self.each_side:
            variance, bias, doubt = variance.sum(), bias[1] - bias[0], doubt.sum()
        with np.errstate(divide="ignore", invalid="ignore"):
            balance = (2 * power + 1) * variance / (2 * (order + 1 - power) * (bias**2 + doubt))
        return self.bounded(
            self.pilot * np.nan_to_num(balance, nan=np.inf) ** (1 / (2 * order + 3)) * np.ones(2), order
        )

    def bounded(self, widths: np.ndarray, order: int) -> np.ndarray:
        """No wider than the data, and wide enough to leave the polynomial a spare value."""
        least = np.array([side.reach(order + 3) for side in self.sides])
        widest = max(side.distance[-1] for side in self.sides)
        return np.clip(widths, least if self.each_side else least.max(), widest)

    def _terms(self, side: Side, order: int, power: int, wider: float, regularise: bool) -> tuple[float, float, float]:
        """The variance and bias at the pilot bandwidth, and three times the variance of that bias."""
        near, far = side.fit(self.pilot, order), side.fit(wider, order + 1)
        mixes = adjustment([(side, near)])[0]
        mix, levels = mixes[0], mixes @ (near.coefficient(power) + side.centres * (power == 0)) * side.sign**power
        if self.ratio:
            mix = (mix - levels[0] / levels[1] * mixes[1]) / levels[1]
        bias = side.sign**power * near.bias(power) * (mix @ far.coefficient(order + 1))
        doubt = 3 * near.bias(power) ** 2 * _variance(side, far, mix, order + 1) if regularise else 0.0
        return _variance(side, near, mix, power), bias, doubt


def _variance(side: Side, fit: LocalFit, mix: np.ndarray, power: int) -> float:
    scores = np.einsum("c,cr->r", mix, side.residuals(fit, fit.rows)) * fit.weights(power)
    return float(side.variance(scores[None], fit.parameters)[0, 0])
