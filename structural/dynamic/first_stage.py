"""Choice probabilities estimated without the model: a multinomial logit on polynomials of the state."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import log_softmax

from structural.dynamic.specification import Tally
from structural.numerics.maximize import maximize
from structural.numerics.memory import require_memory

_MAX_DEGREE, _MAX_TERMS = 6, 100
# The precision of a weak prior on each coefficient, which keeps probabilities off zero where an action is never seen.
_RIDGE = 0.01


@dataclass(frozen=True, eq=False)
class FirstStage:
    """Arrays run over actions, then over places: a place is a period and a state."""

    degree: int
    basis: np.ndarray
    log_policy: np.ndarray
    information: np.ndarray
    shape: tuple[int, int, int]

    @classmethod
    def of(cls, tally: Tally) -> "FirstStage":
        """The degree is chosen by Akaike's criterion."""
        periods, actions, states = shape = tally.specification.cells
        what = f"A first stage on {periods * states:,} states and periods"
        require_memory(3.0 * _MAX_TERMS * periods * states, what, "Use method='mle'.")
        counts = tally.counts.swapaxes(0, 1).reshape(actions, -1)
        barred = np.where(np.tile(tally.specification.available, periods), 0.0, -np.inf)
        seen = counts.any(axis=0)
        candidates = []
        for degree, basis in _bases(tally, seen):
            coefficients, value, information = _logit(basis[seen], counts[:, seen], barred[:, seen])
            log_policy = _log_policy(coefficients, basis, barred)
            candidates.append((value - coefficients.size, cls(degree, basis, log_policy, information, shape)))
            candidates = [max(candidates, key=lambda candidate: candidate[0])]
        return candidates[0][1]

    def as_policy(self, table: np.ndarray) -> np.ndarray:
        """`table[..., action, place]` by period, action and state, with zeros where an action is unavailable."""
        periods, actions, states = self.shape
        table = np.where(np.isfinite(self.log_policy), table, 0.0)
        return table.reshape(*table.shape[:-2], actions, periods, states).swapaxes(-3, -2)

    def influence(self, slopes: np.ndarray) -> np.ndarray:
        """What one more choice in each cell does to quantities whose `slopes` in the log-policy are given."""
        policy = np.exp(self.log_policy)
        slopes = slopes.reshape(-1, *self.shape).swapaxes(1, 2).reshape(-1, *policy.shape)
        by_coefficient = (slopes - policy * slopes.sum(axis=1, keepdims=True))[:, 1:] @ self.basis
        pulls = np.linalg.solve(self.information, by_coefficient.reshape(len(slopes), -1).T).T
        logits = np.pad(pulls.reshape(by_coefficient.shape) @ self.basis.T, ((0, 0), (1, 0), (0, 0)))
        return self.as_policy(logits - (policy * logits).sum(axis=1, keepdims=True)).reshape(len(slopes), -1)


def _bases(tally: Tally, seen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Legendre polynomials of rising total degree. Beyond the states in the data they stay level."""
    periods, _, states = tally.specification.cells
    axes = [np.tile(place, periods) for place in tally.specification.grid.positions.values()]
    tables = []
    for axis in [*axes, np.repeat(np.arange(periods), states)]:
        levels = np.unique(axis[seen])
        if levels.size > 1:
            tables.append(legvander(np.interp(axis, levels[[0, -1]], [-1, 1]), min(levels.size - 1, _MAX_DEGREE)))
    columns = [np.ones(seen.size)]
    yield 0, np.column_stack(columns)
    for degree in range(1, _MAX_DEGREE + 1):
        for factors in itertools.combinations_with_replacement(range(len(tables)), degree):
            powers = {axis: factors.count(axis) for axis in factors}
            if all(power < tables[axis].shape[1] for axis, power in powers.items()):
                columns.append(np.prod([tables[axis][:, power] for axis, power in powers.items()], axis=0))
            if len(columns) > _MAX_TERMS:
                return
        yield degree, np.column_stack(columns)


def _log_policy(coefficients: np.ndarray, basis: np.ndarray, barred: np.ndarray) -> np.ndarray:
    return log_softmax(np.pad(coefficients.reshape(-1, basis.shape[1]) @ basis.T, ((1, 0), (0, 0))) + barred, axis=0)


def _logit(basis: np.ndarray, counts: np.ndarray, barred: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    visits, others = counts.sum(axis=0), range(1, len(counts))

    def curvature(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        log_policy = _log_policy(coefficients, basis, barred)
        policy = np.exp(log_policy)
        value = counts[counts > 0] @ log_policy[counts > 0] - _RIDGE * coefficients @ coefficients / 2
        gradient = ((counts - visits * policy)[1:] @ basis).ravel() - _RIDGE * coefficients
        blocks = [[basis.T * (visits * policy[a] * ((a == b) - policy[b])) @ basis for b in others] for a in others]
        return value, gradient, np.block(blocks) + _RIDGE * np.eye(coefficients.size)

    best = maximize(curvature, np.zeros(len(others) * basis.shape[1]))
    return best.point, best.value, best.information
