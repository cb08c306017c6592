"""What the observed moves say about transition probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from structural.errors import ConvergenceError
from structural.numerics.indexing import get
from structural.numerics.sweeps import sum_by
from structural.storable import storable

_MAX_SWEEPS = 100_000


class Sticks(NamedTuple):
    """Probabilities from fractions: each outcome takes a fraction of what its group has left, and the last the rest.

    `fraction_of[group, place]` points into the fractions, followed by a 1 for the last place and a 0 for padding.
    """

    fraction_of: Int[Array, "group place"]
    slots: Int[Array, " outcome"]
    events: Int[Array, " pair"]
    outcomes: Int[Array, " pair"]
    counts: Float[Array, " event"]

    def probabilities(self, fractions: Float[Array, " fraction"]) -> Float[Array, " outcome"]:
        taken = get(jnp.append(fractions, np.array([1.0, 0.0])), self.fraction_of)
        log_left = get(jnp.append(jnp.log1p(-fractions), np.zeros(2)), self.fraction_of)
        earlier = np.tri(taken.shape[1], k=-1).T
        return get((taken * jnp.exp(log_left @ earlier)).ravel(), self.slots)

    def log_events(self, probabilities: Float[Array, " outcome"]) -> Float[Array, " event"]:
        return jnp.log(sum_by(self.events, get(probabilities, self.outcomes), self.counts.size))


@storable
@dataclass(frozen=True, eq=False)
class Evidence:
    """Counts of events. An event is one outcome or, where the end of the grid hides which it was, several.

    Attributes:
        labels: The variable and the move of each outcome.
        groups: The distribution that each outcome belongs to, ascending from 0.
        events: With `outcomes`, the pairs of an event and one of its outcomes.
    """

    labels: tuple[tuple[str, str], ...]
    groups: np.ndarray
    events: np.ndarray
    outcomes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of_counts(cls, variable: str, moves: Sequence[str], rows: np.ndarray, counts: np.ndarray) -> "Evidence":
        each, groups = np.arange(len(moves)), np.unique(rows, return_inverse=True)[1]
        return cls(tuple((variable, move) for move in moves), groups, each, each, counts)

    @classmethod
    def of_steps(cls, variable: str, steps: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, "Evidence", np.ndarray]:
        """The steps that can occur, the evidence, and each move's event. `side` is 1 for "or more", -1 "or fewer"."""
        keys = 3 * (steps - steps.min()) + side + 1
        counts = np.bincount(keys)
        lengths, sides = np.divmod(np.flatnonzero(counts), 3)
        lengths, sides = lengths + steps.min(), sides - 1
        support = set(lengths[sides == 0].tolist())
        for direction in (1, -1):
            bounds = direction * lengths[sides == direction]
            if bounds.size and all(direction * step < bounds.max() for step in support):
                support.add(int(direction * bounds.max()))
        known = np.array(sorted(support))
        beyond = known - lengths[:, None]
        events, outcomes = np.nonzero((beyond == 0) | (beyond * sides[:, None] > 0))
        labels = tuple((variable, f"{step:+d}") for step in known)
        evidence = cls(labels, np.zeros(known.size, int), events, outcomes, counts[counts > 0])
        return known, evidence, (np.cumsum(counts > 0) - 1)[keys]

    @classmethod
    def joined(cls, parts: Sequence["Evidence"]) -> "Evidence":
        whole = cls((), *np.zeros((4, 0), int))
        for part in parts:
            whole = cls(
                whole.labels + part.labels,
                np.append(whole.groups, part.groups + whole.groups.max(initial=-1) + 1),
                np.append(whole.events, part.events + whole.counts.size),
                np.append(whole.outcomes, part.outcomes + whole.groups.size),
                np.append(whole.counts, part.counts),
            )
        return whole

    @cached_property
    def later(self) -> np.ndarray:
        """How many outcomes follow each in its group. Those with any have a fraction."""
        return np.searchsorted(self.groups, self.groups, side="right") - 1 - np.arange(self.groups.size)

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.later))

    @property
    def sticks(self) -> Sticks:
        place = np.arange(self.groups.size) - np.searchsorted(self.groups, self.groups)
        table = np.full((self.groups.max(initial=0) + 1, place.max(initial=0) + 1), self.size + 1, np.int32)
        table[self.groups, place] = np.where(self.later > 0, np.cumsum(self.later > 0) - 1, self.size)
        slots = self.groups * table.shape[1] + place
        return Sticks._make([table, slots, self.events, self.outcomes, self.counts.astype(float)])

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The maximum-likelihood probabilities. EM shares out the hidden outcomes, and without any takes one sweep."""
        shares = np.ones(self.groups.size)
        for _ in range(_MAX_SWEEPS):
            per_unit = self.counts / np.bincount(self.events, shares[self.outcomes])
            expected = shares * np.bincount(self.outcomes, per_unit[self.events])
            shares, before = expected / np.bincount(self.groups, expected)[self.groups], shares
            if np.abs(shares - before).max(initial=0.0) < 1e-13:
                return shares
        raise ConvergenceError("The increments cannot be estimated: nearly all moves end at the edge. Widen the grid.")

    @property
    def fractions(self) -> np.ndarray:
        return (self.frequencies / (self.frequencies + self.rest(self.frequencies)))[self.later > 0]

    def rest(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over the outcomes that follow each in its group."""
        running = np.cumsum(values)
        return running[np.arange(values.size) + self.later] - running

    def log_slopes(self) -> np.ndarray:
        """Of each estimated log-probability, in the log-odds of each fraction."""
        own, outcome = np.flatnonzero(self.later), np.arange(self.groups.size)[:, None]
        return (outcome == own) - self.fractions * ((outcome >= own) & (self.groups[:, None] == self.groups[own]))

    def covariance(self) -> np.ndarray:
        """Of the log-odds of the estimated fractions."""
        parts = sparse.csr_array((self.frequencies[self.outcomes], (self.events, self.outcomes)))
        scores = parts @ self.log_slopes() / parts.sum(axis=1)[:, None]
        return np.linalg.inv(scores.T * self.counts @ scores)
