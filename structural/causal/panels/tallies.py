"""Averages of effects with their influence functions, and the intervals that small cohorts call for."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from structural.numerics.satterthwaite import effective_count, residual_moments

# With this many effective clusters on both sides the usual normal interval is kept.
ENOUGH = 100
_DOMINANT = 0.8


class Row(NamedTuple):
    """An estimate with each cluster's influence on it. `placebo` says that one cluster is nearly all of a side."""

    value: float
    influence: np.ndarray
    degrees: float = np.inf
    stretch: float = 1.0
    placebo: bool = False


@dataclass(eq=False)
class Tally:
    """An average over treated unit-periods of total weight `mass`. The arrays are by cluster, and add up across cells.

    Attributes:
        own: `mass` times each cluster's influence as a treated one.
        treated: Its weight as a treated one.
        other: `mass` times its influence as a control.
        matched: Its weight as a control.
        inflation: How much fitting covariates has shrunk the controls' squared residuals.
        known_sizes: A cell's `sizes`, where its arrays have been rotated and no longer show them.
    """

    mass: float
    value: float
    inflation: float
    own: np.ndarray
    treated: np.ndarray
    other: np.ndarray
    matched: np.ndarray
    known_sizes: tuple[float, ...] | None = None

    @property
    def sizes(self) -> tuple[float, ...]:
        """The effective numbers of treated and control clusters."""
        return self.known_sizes or (effective_count(self.treated), effective_count(self.matched))

    def scaled(self, factor: float) -> "Tally":
        """A copy that counts `factor` times as much in a sum."""
        own, treated, other, matched = (factor * part for part in (self.own, self.treated, self.other, self.matched))
        return replace(self, mass=factor * self.mass, own=own, treated=treated, other=other, matched=matched)

    def add(self, more: "Tally", *, fixed_shares: bool = False) -> None:
        """Take in another average. Unless their shares are fixed, the gap between the two adds to the variance."""
        share = more.mass / (self.mass + more.mass)
        gap = more.value - self.value
        self.own += more.own
        if not fixed_shares:
            self.own -= share * gap * self.treated
            self.own += (1 - share) * gap * more.treated
        self.treated += more.treated
        self.other += more.other
        self.matched += more.matched
        self.mass, self.value = self.mass + more.mass, self.value + share * gap
        self.inflation += share * (more.inflation - self.inflation)

    def row(self, small_sample: bool) -> Row:
        influence = (self.own + self.other) / self.mass
        if min(self.sizes) >= ENOUGH:
            return Row(self.value, influence)
        treated = _Group.of(self.own / self.mass, self.treated / self.mass, 1.0)
        controls = _Group.of(self.other / self.mass, self.matched / self.mass, self.inflation)
        if treated.single or controls.single or treated.dominated != controls.dominated:
            return self._placebo_row(treated, controls)
        if not small_sample or not influence.any():
            return Row(self.value, influence)
        stretch = np.linalg.norm(treated.scores + controls.scores) / np.linalg.norm(influence)
        return Row(self.value, influence, _degrees(treated, controls), float(stretch))

    def _placebo_row(self, treated: "_Group", controls: "_Group") -> Row:
        """A lone cluster's error is unseen, so it is taken to vary as much as those of the other group do."""
        lone, many = (treated, controls) if treated.dominated and not controls.single else (controls, treated)
        influence = many.scores * np.sqrt(1 + lone.shares @ lone.shares / (many.shares @ many.shares))
        return Row(self.value, influence, _degrees(many), placebo=True)

    @property
    def measurable(self) -> bool:
        """Whether either side has the two clusters that an error needs."""
        return any(np.count_nonzero(np.abs(weights) > 1e-9 * self.mass) > 1 for weights in (self.treated, self.matched))


class _Group(NamedTuple):
    """The treated or the controls: each cluster's share, and its score with its own leverage undone."""

    shares: np.ndarray
    boost: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, shares: np.ndarray, inflation: float) -> "_Group":
        # What is left of a cluster's variance in its residual, if large clusters are less noisy, or if they are not.
        left = np.minimum(1 - shares, 1 - 2 * shares + shares @ shares)
        boost = np.maximum(left, 1e-8) ** -0.5
        return cls(shares, boost, scores * boost * np.sqrt(inflation))

    @property
    def single(self) -> bool:
        return np.count_nonzero(np.abs(self.shares) > 1e-9) < 2

    @property
    def dominated(self) -> bool:
        return bool(np.abs(self.shares).max() > _DOMINANT * np.abs(self.shares).sum())


def _degrees(*groups: _Group) -> float:
    """Satterthwaite's, were every cluster's mean equally noisy."""
    shares, boosted = np.array([g.shares for g in groups]).T, np.array([g.shares * g.boost for g in groups]).T
    fitted = np.diag((shares**2).sum(axis=0))
    return max(residual_moments((boosted**2).sum(axis=1), boosted, boosted * shares, fitted)[1], 1.0)


def pooled(tallies: list[Tally], factors: list[float] | None = None, *, fixed_shares: bool = False) -> Tally:
    """The average of these, each counted by its mass times its factor."""
    factors = factors or [1.0] * len(tallies)
    total = tallies[0].scaled(factors[0])
    for tally, factor in zip(tallies[1:], factors[1:], strict=True):
        total.add(tally if factor == 1 else tally.scaled(factor), fixed_shares=fixed_shares)
    return total
