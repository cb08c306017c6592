"""How strong the instruments are, and the tests that do not need them to be."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from structural.causal.iv_estimate import TOLERATED_BIAS, critical_f
from structural.causal.linear.covariance import Dependence
from structural.causal.linear.projection import Projection
from structural.causal.robust_sets import MomentTest, RobustTest, SubsetTest, WildTest
from structural.numerics.linear import inverse_root

# Beyond these, a covariance matrix of the moments is too noisy to invert, and a wild bootstrap stands in for it.
_MOST_MOMENTS, _CLUSTERS_PER_MOMENT = 100, 2
_WILD_DRAWS, _WILD_BLOCK_FLOATS = 128, 4e6


class Strength(NamedTuple):
    """`table` has a row for each endogenous term, and `tests` a test."""

    table: pd.DataFrame
    tests: tuple[RobustTest, ...]


def measure_strength(found: Projection, dependence: Dependence, names: tuple[str, ...], seed: int) -> Strength:
    count, explained = found.instrument_count, found.explained
    sums, left = explained.T @ explained, found.unexplained.T @ found.unexplained
    total, degrees = sums + left, found.first_stage_degrees
    many = count > min(
        _MOST_MOMENTS, np.sqrt(len(explained)) / 2, (dependence.clusters or np.inf) / _CLUSTERS_PER_MOMENT
    )
    wild = (many and count > 1) or count > len(found.instruments.names)
    noise = (_WildNoise if wild else _MomentNoise)(found, dependence, seed)
    with np.errstate(divide="ignore", invalid="ignore"):
        table = pd.DataFrame({"partial_r2": np.diag(sums / total)[1:]}, pd.Index(names, name="endogenous"))
        table["classical_f"] = np.diag(sums / left)[1:] * degrees / count
        table["f"] = [noise.robust_f(place) for place in range(1, len(sums))]
        # With several endogenous terms, each is first freed of the others (Sanderson and Windmeijer, 2016).
        freed = [_freed(sums, place) for place in range(1, len(sums))]
        table["effective_f"] = [
            mix @ sums @ mix / noise.expected(mix) * count / (count - len(names) + 1) for mix in freed
        ]
        table["needed"] = [critical_f(noise.effective_count(mix)) for mix in freed]
    if len(names) == 1:
        return Strength(table, (noise.test(),))
    residual = np.append(1, -np.linalg.solve(sums[1:, 1:], sums[1:, 0]))
    design_effect = max(1.0, noise.expected(residual) / (count * (residual @ left @ residual) / degrees))
    orders = [[0, place, *(other for other in range(1, len(sums)) if other != place)] for place in range(1, len(sums))]
    rest = degrees / design_effect, count - len(names) + 1
    return Strength(table, tuple(SubsetTest(sums[np.ix_(o, o)], total[np.ix_(o, o)], *rest) for o in orders))


def _freed(sums: np.ndarray, place: int) -> np.ndarray:
    """The mix of `[y, D]` that is term `place` less its 2SLS fit on the other endogenous terms."""
    others, mix = [other for other in range(1, len(sums)) if other != place], np.eye(len(sums))[place]
    mix[others] = -np.linalg.solve(sums[np.ix_(others, others)], sums[others, place])
    return mix


class _MomentNoise:
    """The sampling noise in the reduced form, from the covariance of orthonormal instruments' moments."""

    def __init__(self, found: Projection, dependence: Dependence, seed: int) -> None:
        instruments = found.instruments.values
        instruments = instruments @ inverse_root(instruments.T @ instruments)
        self._moments, self._dependence, self._degrees = (
            found.partialled.T @ instruments,
            dependence,
            found.first_stage_degrees,
        )
        self._covariance = dependence.covariance(instruments, found.unexplained, found.first_stage_parameters)

    def _of(self, mix: np.ndarray) -> np.ndarray:
        return np.einsum("a,b,aibj->ij", mix, mix, self._covariance.reshape(2 * self._moments.shape))

    def expected(self, mix: np.ndarray) -> float:
        return np.abs(np.trace(self._of(mix)))

    def robust_f(self, place: int) -> float:
        variance, moments = self._of(np.eye(len(self._moments))[place]), self._moments[place]
        return float(moments @ np.linalg.pinv(variance) @ moments / len(moments)) if variance.any() else np.inf

    def effective_count(self, mix: np.ndarray) -> float:
        if not self.expected(mix) > 0:
            return self._moments.shape[1]
        shares, bound = np.linalg.eigvalsh(self._of(mix)) / self.expected(mix), 1 / TOLERATED_BIAS
        return (1 + 2 * bound) / (shares @ shares + 2 * bound * shares[-1])

    def test(self) -> RobustTest:
        kind, clusters, count = self._dependence.kind, self._dependence.clusters, self._moments.shape[1]
        if clusters is None or kind == "hc0":
            return MomentTest(self._moments, self._covariance, self._degrees if kind == "iid" else None)
        # Hotelling's correction for a covariance estimated from few clusters.
        return MomentTest(self._moments, self._covariance, clusters - count, (clusters - count) / (clusters - 1))


class _WildNoise:
    """The same from a wild bootstrap, which needs only to project on the instruments."""

    def __init__(self, found: Projection, dependence: Dependence, seed: int) -> None:
        self._count, generator = found.instrument_count, np.random.default_rng(seed)
        self._observed = found.explained.T @ found.explained
        rows, width = found.joint.shape

        def randomised(columns: np.ndarray, parameters: int, draws: int) -> np.ndarray:
            step, sums = int(np.clip(_WILD_BLOCK_FLOATS // columns.size, 4, draws)), []
            for _ in range(0, draws, step):
                flipped = dependence.multipliers(generator, step)[:, None, :] * columns[:, :, None]
                fitted = found.project(flipped.reshape(rows, -1)).reshape(rows, width, step)
                sums.append(np.einsum("iad,ibd->dab", fitted, fitted))
            return np.concatenate(sums) * dependence.factor(parameters)

        draws = _WILD_DRAWS * int(np.clip(5e4 // rows, 1, 4))
        # The test keeps what the instruments explain in its residuals, as its null hypothesis says it may.
        self._null = randomised(found.partialled, len(found.controls.names), draws)
        self._noise = randomised(found.unexplained, found.first_stage_parameters, draws // 4)

    def expected(self, mix: np.ndarray) -> float:
        return np.mean(self._noise @ mix @ mix)

    def robust_f(self, place: int) -> float:
        return np.nan

    def effective_count(self, mix: np.ndarray) -> float:
        draws = self._noise @ mix @ mix
        return float(np.clip(np.nan_to_num(2 * draws.mean() ** 2 / draws.var(ddof=1), nan=np.inf), 1, self._count))

    def test(self) -> RobustTest:
        return WildTest(self._observed, self._null)
