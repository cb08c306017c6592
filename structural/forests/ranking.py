"""The rank-weighted average effect (Yadlowsky, Fleming, Shah, Brunskill and Wager, 2025)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from structural.errors import DataError
from structural.forests import plots
from structural.forests.fits import with_interval
from structural.forests.settings import stream
from structural.results.estimate import Estimate
from structural.results.intervals import COLUMNS
from structural.results.result import Finding
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WEIGHTINGS = ("autoc", "qini")
_SHARES = np.arange(1, 51) / 50
_REPLICATES = 300
_FEWEST_UNITS = 20


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RankEffect(Estimate):
    """The rows `autoc` and `qini`: areas under `curve`, the second weighted by the share treated."""

    shares: np.ndarray
    gains: np.ndarray
    gain_errors: np.ndarray

    def curve(self, level: float = 0.95) -> pd.DataFrame:
        """For each share of the rows, taken in order of priority: their average effect less that of all rows."""
        columns = dict(zip(COLUMNS, with_interval(self.gains, self.gain_errors, level), strict=True))
        return pd.DataFrame(columns, pd.Index(self.shares, name="share"))

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"curve": self.curve(level)}

    def plot(self, level: float = 0.95) -> "Figure":
        """The curve, with a pointwise band."""
        return plots.curve_figure(self.curve(level), f"Gain from targeting, with a {level:.0%} band")


def rank_effect(
    scores: np.ndarray,
    priority: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    weighting: str,
    seed: int,
    findings: tuple[Finding, ...],
    assumptions: tuple[str, ...],
) -> RankEffect:
    """Errors come from a bootstrap of random halves of the `units`. Rows of equal priority are taken evenly."""
    levels, tier = np.unique(-priority, return_inverse=True)
    names, units = np.unique(units, return_inverse=True)
    if len(names) < _FEWEST_UNITS:
        raise DataError(f"A ranking cannot be judged on {len(names)} rows or clusters. It needs {_FEWEST_UNITS}.")

    def measures(counted: np.ndarray) -> np.ndarray:
        return _areas_and_curve(*(np.bincount(tier, part, len(levels)) for part in (counted, counted * scores)))

    rng, found = np.random.default_rng(stream(seed, "bootstrap")), measures(weights)
    halves = (rng.integers(2, size=len(names), dtype=np.int8) for _ in range(_REPLICATES))
    replicates = np.stack([measures(weights * half[units]) for half in halves if half.any()])
    estimate = RankEffect(
        description="Rank-weighted average effect",
        names=WEIGHTINGS,
        values=found[:2],
        covariance=np.cov(replicates[:, :2].T),
        main=WEIGHTINGS.index(weighting),
        observations=len(scores),
        findings=findings,
        assumptions=assumptions,
        shares=_SHARES,
        gains=found[2:],
        gain_errors=replicates[:, 2:].std(axis=0, ddof=1),
    )
    estimate.warn_of_problems()
    return estimate


def _areas_and_curve(weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    """From each tier's weight and summed score. The excess gain G(q) of the first share q is linear within a tier, so
    the integrals of G(q) / q and of G(q) are exact."""
    present = weight > 0
    width = weight[present] / weight.sum()
    slope = total[present] / weight[present] - total.sum() / weight.sum()
    share, gain = np.cumsum(width), np.cumsum(width * slope)
    gain[-1] = 0  # as it is but for rounding
    autoc = np.sum((gain[:-1] - slope[1:] * share[:-1]) * np.diff(np.log(share)))
    qini = width @ (gain - width * slope / 2)
    return np.r_[autoc, qini, np.interp(_SHARES, np.r_[0, share / share[-1]], np.r_[0, gain]) / _SHARES]
