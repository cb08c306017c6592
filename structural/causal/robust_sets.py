"""Anderson-Rubin tests of one coefficient, which hold however weak the instruments, and the sets that invert them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from structural.results.intervals import tails
from structural.results.sentences import rounded
from structural.storable import storable

_GRID = 801


class RobustTest(ABC):
    """Tests whether the instruments are unrelated to `y - b d`. Its parts are kept for `y` and `d` separately."""

    @abstractmethod
    def p_values(self, candidates: np.ndarray) -> np.ndarray: ...

    def accepted(self, level: float, centre: float, scale: float) -> list[tuple[float, float]]:
        """The intervals of coefficients that are not rejected. The search is finest within `scale` of `centre`."""
        size = 2 * tails(level)[0]

        def margin(angles: np.ndarray) -> np.ndarray:
            return self.p_values(centre + scale * np.tan(np.atleast_1d(angles))) - size

        angles = np.linspace(-np.pi / 2, np.pi / 2, _GRID) * (1 - 1e-9)
        inside = margin(angles) >= 0
        crossings = [
            optimize.brentq(lambda angle: margin(angle)[0], angles[place], angles[place + 1], xtol=1e-14)
            for place in np.flatnonzero(np.diff(inside))
        ]
        ends = [-np.inf] * int(inside[0]) + (centre + scale * np.tan(crossings)).tolist() + [np.inf] * int(inside[-1])
        return list(zip(ends[::2], ends[1::2], strict=True))


def _contrasts(candidates: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(candidates)), -candidates])


@storable
@dataclass(frozen=True, eq=False)
class MomentTest(RobustTest):
    """A Wald test of the instruments' moments, `moments[2, q]`, whose covariance is `covariance[2q, 2q]`.

    With `degrees`, `statistic * shrink / q` is referred to F; without, the statistic to chi-squared.
    """

    moments: np.ndarray
    covariance: np.ndarray
    degrees: float | None = None
    shrink: float = 1.0

    def statistics(self, candidates: np.ndarray) -> np.ndarray:
        contrasts, count = _contrasts(candidates), self.moments.shape[1]
        blocks = self.covariance.reshape(2, count, 2, count)
        variances = np.einsum("ca,cb,aibj->cij", contrasts, contrasts, blocks, optimize=True)
        scale = np.sqrt(np.einsum("cii->ci", variances)) + np.finfo(float).tiny
        moments = contrasts @ self.moments / scale
        correlations = variances / scale[:, :, None] / scale[:, None, :] + 1e-13 * np.eye(count)
        return np.sum(moments * np.linalg.solve(correlations, moments[..., None])[..., 0], axis=1)

    def p_values(self, candidates: np.ndarray) -> np.ndarray:
        count, statistics = self.moments.shape[1], self.statistics(candidates)
        if self.degrees is None:
            return special.chdtrc(count, statistics)
        return special.fdtrc(count, self.degrees, statistics * self.shrink / count)


@storable
@dataclass(frozen=True, eq=False)
class WildTest(RobustTest):
    """For many instruments: what they explain of `y - b d`, against what they explain once its signs are randomised.

    `observed[2, 2]` and `randomised[draw, 2, 2]` are explained sums of squares. The reference is the scaled
    chi-squared that has the draws' mean and variance.
    """

    observed: np.ndarray
    randomised: np.ndarray

    def p_values(self, candidates: np.ndarray) -> np.ndarray:
        contrasts = _contrasts(candidates)
        observed = np.einsum("ca,ab,cb->c", contrasts, self.observed, contrasts)
        draws = np.einsum("ca,dab,cb->dc", contrasts, self.randomised, contrasts)
        mean, variance = draws.mean(axis=0), draws.var(axis=0, ddof=1) * (1 + 1 / len(draws))
        return special.chdtrc(2 * mean**2 / variance, 2 * mean * observed / variance)


@storable
@dataclass(frozen=True, eq=False)
class SubsetTest(RobustTest):
    """One of several endogenous terms, with the others at their least favourable values (Guggenberger et al., 2012).

    `explained` and `total` are sums of squares of `[y, d, others]`. The statistic is the homoskedastic one, times
    `scale`, which holds the degrees of freedom and any allowance for dependent errors.
    """

    explained: np.ndarray
    total: np.ndarray
    scale: float
    restrictions: int

    def p_values(self, candidates: np.ndarray) -> np.ndarray:
        size = len(self.total)
        mixes = np.tile(np.eye(size)[:, 1:], (len(candidates), 1, 1))
        mixes[:, :2, 0] = _contrasts(candidates)
        explained, total = (mixes.mT @ matrix @ mixes for matrix in (self.explained, self.total))
        whiten = np.linalg.inv(np.linalg.cholesky(total))
        share = np.clip(np.linalg.eigvalsh(whiten @ explained @ whiten.mT)[:, 0], 0, 1 - 1e-15)
        return special.chdtrc(self.restrictions, self.scale * share / (1 - share))


def set_words(intervals: list[tuple[float, float]]) -> str:
    return " or ".join(f"[{rounded(lower)}, {rounded(upper)}]" for lower, upper in intervals) or "empty"
