"""Linear and logistic regression, plain or lasso, fitted once without each fold.

The folds advance together, so they share each pass over the rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from structural.numerics.lasso import solve_lasso

_PATH_RATIO, _PATH_STEPS, _PATIENCE = 0.6, 18, 2
_RELAXED = 0.01
_ALL_AT_ONCE = 64
_HALVINGS = 20


class FoldFits(NamedTuple):
    """`slopes[column, fold]` and `intercepts[fold]`, each from the rows outside that fold."""

    intercepts: np.ndarray
    slopes: np.ndarray

    def held_out(self, features: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Each row's linear index from the fit that did not see it."""
        return np.take_along_axis(features @ self.slopes + self.intercepts, folds[:, None], axis=1)[:, 0]

    def averaged(self, features: np.ndarray) -> np.ndarray:
        return features @ self.slopes.mean(axis=1) + self.intercepts.mean()


def fit_folds(
    features: np.ndarray, target: np.ndarray, weights: np.ndarray, folds: np.ndarray, *, logistic: bool, lasso: bool
) -> FoldFits:
    """Rows of zero weight are not learned from. If all rows are in one fold, there is one fit, to all of them.

    The lasso's penalty follows the loss on the held-out folds, and is then all but lifted from the chosen columns.
    For a logit it is lifted only if that lowers the loss.
    """
    problem = _Problem(features, target, weights, folds, logistic)
    best = _along_path(problem) if lasso else problem.minimise(problem.null(), 0.0, tolerance=1e-19, steps=100).point
    slopes = best[1:] / problem.scale[:, None]
    return FoldFits(best[0] - problem.centre @ slopes, slopes)


class _State(NamedTuple):
    point: np.ndarray
    mean: np.ndarray
    pull: np.ndarray
    loss: np.ndarray
    held_out_loss: float


class _Problem:
    """Standardised columns behind a column of ones, with the rows in order of fold.

    Each column is contiguous, so a pass over the few that a lasso has chosen reads no others.
    """

    def __init__(
        self, features: np.ndarray, target: np.ndarray, weights: np.ndarray, folds: np.ndarray, logistic: bool
    ) -> None:
        rows, count = np.flatnonzero(weights > 0), int(folds.max()) + 1
        rows = rows[np.argsort(folds[rows], kind="stable")]
        self.logistic, self.target, self.weights = logistic, target[rows, None], weights[rows]
        self.x = np.ones((len(rows), features.shape[1] + 1), order="F")
        values, shares = self.x[:, 1:], self.weights / self.weights.sum()
        np.take(features.T, rows, axis=1, out=values.T, mode="clip")
        self.centre = shares @ values
        values -= self.centre
        spread = np.sqrt(np.einsum("i,ij,ij->j", shares, values, values))
        self.scale = np.where(spread > 1e-10 * np.abs(self.centre), spread, np.inf)
        values /= self.scale
        self.bounds = np.searchsorted(folds[rows], np.arange(count + 1))
        self.own = folds[rows, None] == np.arange(count)
        trained = self.weights[:, None] * (~self.own | (count == 1))
        self.totals = trained.sum(axis=0)
        self.shares = trained / self.totals
        self.working = np.arange(self.x.shape[1]) < (1 if self.x.shape[1] > _ALL_AT_ONCE else np.inf)
        self._grams, self._held = np.zeros((count, 0, 0)), self.x[:, :0]

    @property
    def _chosen(self) -> np.ndarray:
        """The working columns. Every other has a coefficient of zero."""
        if self._held.shape[1] != self.working.sum():
            self._held = self.x if self.working.all() else self.x.T[self.working].T
        return self._held

    def null(self) -> _State:
        point, mean = np.zeros((self.x.shape[1], len(self.totals))), self.target[:, 0] @ self.shares
        point[0] = logit(np.clip(mean, 1e-9, 1 - 1e-9)) if self.logistic else mean
        return self.at(point)

    def at(self, point: np.ndarray) -> _State:
        index = self._chosen @ point[self.working]
        mean, losses = (expit(index) if self.logistic else index), self._losses(index, self.target)
        pull = self.x.T @ (self.shares * (self.target - mean))
        return _State(point, mean, pull, np.einsum("ik,ik->k", self.shares, losses), self.weights @ losses[self.own])

    def held_out_loss(self, point: np.ndarray) -> float:
        blocks = np.split(self._chosen, self.bounds[1:-1])
        index = np.concatenate([block @ own for block, own in zip(blocks, point[self.working].T, strict=True)])
        return self.weights @ self._losses(index, self.target[:, 0])

    def _losses(self, index: np.ndarray, target: np.ndarray) -> np.ndarray:
        if self.logistic:
            return np.maximum(index, 0) + np.log1p(np.exp(-np.abs(index))) - target * index
        return (target - index) ** 2 / 2

    def minimise(self, state: _State, penalty: float, tolerance: float, steps: int) -> _State:
        """Proximal Newton steps, until they gain less than `tolerance` times the loss."""
        gain = np.inf
        for step in range(steps):
            entering = ~self.working & (np.abs(state.pull).max(axis=1) > penalty)
            if step and not entering.any() and (not self.logistic or gain <= tolerance):
                break
            self.working |= entering | (np.abs(state.pull).max(axis=1) > 0.8 * penalty)
            self._update_curvature(state)
            change = self.newton_point(state, np.full_like(state.point, penalty)) - state.point
            moved = change[self.working].T
            gain = np.max(np.einsum("ki,kij,kj->k", moved, self._grams, moved) / np.maximum(state.loss, 1e-300))
            state = self._descend(state, change, penalty)
        return state

    def newton_point(self, state: _State, penalties: np.ndarray) -> np.ndarray:
        point, working = state.point.copy(), self.working
        penalties[0] = 0.0
        for fold, gram in enumerate(self._grams):
            start = state.point[working, fold]
            linear = gram @ start + state.pull[working, fold]
            point[working, fold] = solve_lasso(gram, linear, penalties[working, fold], start)
        return point

    def _update_curvature(self, state: _State) -> None:
        """One pass gives every fold's matrix. Taking each row's largest curvature among the folds keeps steps safe."""
        if not self.logistic and self._grams.shape[1] == self.working.sum():
            return
        curvature = self.weights * ((state.mean * (1 - state.mean)).max(axis=1) + 1e-12 if self.logistic else 1.0)
        scaled = self._chosen * np.sqrt(curvature)[:, None]
        blocks = np.stack([block.T @ block for block in np.split(scaled, self.bounds[1:-1])])
        others = np.ones((1, 1)) if len(blocks) == 1 else 1 - np.eye(len(blocks))
        self._grams = np.tensordot(others / self.totals[:, None], blocks, 1)

    def _descend(self, state: _State, change: np.ndarray, penalty: float) -> _State:
        def objective(at: _State) -> np.ndarray:
            return at.loss + penalty * np.abs(at.point[1:]).sum(axis=0)

        for _ in range(_HALVINGS):
            trial = self.at(state.point + change)
            if not (worse := objective(trial) > objective(state) * (1 + 1e-12)).any():
                break
            change = change * np.where(worse, 0.5, 1.0)
        return trial


def _along_path(problem: _Problem) -> np.ndarray:
    state = problem.null()
    best, least, since = state.point, state.held_out_loss, 0
    largest = np.abs(state.pull[1:]).max(initial=0.0)
    for step in range(1, _PATH_STEPS + 1 if largest > 0 else 0):
        penalty = largest * _PATH_RATIO**step
        state = problem.minimise(state, penalty, tolerance=5e-3, steps=10)
        relaxed = problem.newton_point(state, np.where(state.point != 0, _RELAXED * penalty, 1e300))
        since += 1
        # Shrinking a mean leaves confounding that held-out loss barely notices; odds are steadier when shrunk.
        candidates = [(relaxed, problem.held_out_loss(relaxed)), (state.point, state.held_out_loss)]
        for point, loss in candidates[: 1 + problem.logistic]:
            if loss < least:
                # A gain far below one row's worth of loss is no reason to go on.
                best, least, since = point, loss, since * (loss > least * (1 - 0.1 / len(problem.x)))
        if since >= _PATIENCE + (step < 4) or np.count_nonzero(state.point, axis=0).max() > len(problem.x) / 2:
            break
    return best
