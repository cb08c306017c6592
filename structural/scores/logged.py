"""The value of a policy from logged decisions, also when each decision depended on the rewards before it.

A policy is a matrix of rows by actions whose rows sum to one, or the difference of two such. For an adaptive log, rows
are in order of time.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show
from structural.results.result import Finding
from structural.scores.averages import average
from structural.scores.formulas import ByArm, Rows, Score, debiased
from structural.tables.logs import DECISION, Assignments, is_bandit_log

ADAPTIVE_ASSUMPTION = (
    "Contexts and rewards do not drift over time, and whether a row is in the log does not depend on its reward."
)
_REFUSED_SHARE, _NOTABLE_SHARE = 0.10, 0.05
_FEW_EFFECTIVE, _FEW_EVENTS = 5, 3
_REFIT_GROWTH = 1.05
_WINDOW, _LEAST_CHANCE, _LEAST_VARIANCE = 0.05, 1e-9, 0.85


class Value(NamedTuple):
    """An estimate, each row's influence on it, how much each row's reward counts in it, and that reward's residual."""

    estimate: float
    influence: Rows
    weights: Rows
    residual: Rows

    @property
    def effective_rows(self) -> float:
        """Kish's effective sample size."""
        scaled = np.abs(self.weights) / (np.abs(self.weights).max() or 1.0)
        return float(scaled.sum() ** 2 / (scaled @ scaled or 1.0))

    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """For the rewards that raise the estimate and those that lower it: their share of its variance, and how fast
        that variance rises with the true value.

        The second follows from the skew of the residuals. An action that has had none of the rare large rewards shows
        no skew, so that of all rows is used if it is greater.
        """
        squares, leans = np.zeros(2), np.zeros(2)
        for side, rows in enumerate((self.weights > 0, self.weights < 0)):
            if rows.any():
                weights, residual = self.weights[rows], self.residual[rows]
                squares[side] = np.sum((weights * residual) ** 2) + 1e-300
                skew = max(_skew(residual), _skew(self.residual), key=abs)
                leans[side] = skew * (weights @ weights) / weights.sum()
        return squares / squares.sum() if squares.any() else np.array([1.0, 0.0]), leans


def _skew(values: Rows) -> float:
    """The third central moment over the second."""
    centred = values - values.mean()
    return float((centred * centred) @ centred / (centred @ centred or 1.0))


def importance_weights(log: Assignments, policy: ByArm) -> Rows:
    return policy[np.arange(len(policy)), log.taken] / log.propensity


def expected_square_weights(log: Assignments, policy: ByArm) -> Rows:
    """The mean square of each row's importance weight over the actions that it could have taken, if that is known."""
    if log.chances is None:
        return importance_weights(log, policy) ** 2
    return np.sum(policy**2 * (log.chances > 0) / np.maximum(log.chances, _LEAST_CHANCE), axis=1)


def doubly_robust(log: Assignments, reward: Rows, predicted: ByArm, policy: ByArm, share: Rows | None = None) -> Value:
    """The mean of the rows' scores, or their sum with each row's `share`. Predictions of zero give plain IPW."""
    weights, residual = importance_weights(log, policy), reward - predicted[np.arange(len(reward)), log.taken]
    scores = debiased(np.vecdot(policy, predicted), weights, residual)
    share = np.full(len(reward), 1 / len(reward)) if share is None else share
    estimate = float(share @ scores)
    influence = share * (scores - estimate) * np.sqrt(len(reward) / (len(reward) - 1))
    return Value(estimate, influence, share * weights, np.where(share > 0, residual, 0.0))


def self_normalised(log: Assignments, reward: Rows, policy: ByArm) -> Value:
    """The weighted mean reward. Its influence treats the sum of the weights as random."""
    weights = importance_weights(log, policy)
    mean = average(Score(reward), weights)
    return Value(float(mean.values[0]), mean.influence[:, 0], weights / weights.sum(), reward)


def adaptive_value(log: Assignments, reward: Rows, predicted: ByArm, policy: ByArm) -> Value:
    """Doubly robust scores, weighted so that each adds about the same variance (Hadad and others, 2021).

    A row's share is one over the root of the expected square weight in the rows just before it. The row's own figure
    would tilt the average towards some contexts. `predicted` must come from earlier rows alone.
    """
    squares, rows = expected_square_weights(log, policy), np.arange(1, len(reward))
    # Without every action's chance, only rows that took the action show it, so the window must reach back to some.
    since = rows // 2 if log.chances is None else (rows * (1 - _WINDOW)).astype(int)
    running = np.append(0, np.cumsum(squares))
    share = np.append(0, np.maximum((running[rows] - running[since]) / (rows - since), 1) ** -0.5)
    value = doubly_robust(log, reward, predicted, policy, share := share / share.sum())
    if not (variance := value.influence @ value.influence) or not value.weights.any():
        return value
    # An action that was rare in some contexts may never have been taken there, and then the scores look too steady.
    # Weighting the residuals gives those contexts their due, and the model of rewards is at its worst in them.
    mean_square = np.average(value.residual**2, weights=np.abs(value.weights))
    unseen = (share**2 @ squares - value.weights @ value.weights) * mean_square
    # No residual speaks for an extrapolation, so it may be wrong by its own size, taken as two standard errors.
    growth = (
        max(1 + unseen / variance, _LEAST_VARIANCE) + _extrapolated(log, predicted, policy, share) ** 2 / variance / 4
    )
    return value._replace(influence=value.influence * np.sqrt(growth))


def _extrapolated(log: Assignments, predicted: ByArm, policy: ByArm, share: Rows) -> float:
    """How far the estimate is moved by predictions for rows where an action was less likely than any time it was taken.

    Each prediction is measured from the action's mean prediction where it was taken.
    """
    if log.chances is None:
        return 0.0
    moves = []
    for action in np.flatnonzero(policy.any(axis=0)):
        if (taken := log.taken == action).any():
            beyond = log.chances[:, action] < log.propensity[taken].min()
            distance = predicted[beyond, action] - predicted[taken, action].mean()
            moves.append((share[beyond] * policy[beyond, action]) @ distance)
    return float(np.linalg.norm(moves))


def running_predictions(log: Assignments, reward: Rows, features: np.ndarray) -> ByArm:
    """Each action's reward in each row, by a ridge regression on earlier rows, shrunk to their mean reward."""
    count, actions = len(reward), len(log.actions)
    features = features[:, np.ptp(features, axis=0) > 0]
    design = np.column_stack([np.ones(count), (features - features.mean(axis=0)) / features.std(axis=0)])
    size, reward, origin = design.shape[1], reward - reward[0], reward[0]
    gram = np.tile(np.diag([1.0] + [2.0 * size] * (size - 1)), (actions, 1, 1))
    moments, predicted, start, end = np.zeros((actions, size)), np.zeros((count, actions)), 0, 1
    while end < count:
        for action in np.unique(taken := log.taken[start:end]):
            rows = start + np.flatnonzero(taken == action)
            gram[action] += design[rows].T @ design[rows]
            moments[action] += reward[rows] @ design[rows]
        prior = np.eye(size)[0] * moments[:, 0].sum() / end
        start, end = end, min(count, int(end * _REFIT_GROWTH) + 1)
        predicted[start:end] = design[start:end] @ np.linalg.solve(gram, (moments + prior)[..., None])[..., 0].T
    return predicted + origin


def check_support(log: Assignments, policy: ByArm, subject: str) -> list[Finding]:
    """Whether the policy takes actions that the log never could. Over 10% of its decisions is refused."""
    if log.chances is None:
        impossible, words = np.bincount(log.taken, minlength=len(log.actions)) == 0, "that the log never took"
    else:
        impossible, words = log.chances == 0, "that the log never could: their propensity in that row is zero"
    stranded = (policy * impossible).mean(axis=0)
    if not stranded.any():
        return []
    actions = [log.actions[action] for action in np.flatnonzero(stranded)]
    words = f"In {100 * stranded.sum():.3g}% of its decisions, {subject} takes actions ({listing(actions)}) {words}."
    remedy = "Keep the policy to actions that the log could take, or collect a log with a floor on the propensities."
    if stranded.sum() > _REFUSED_SHARE:
        raise DataError(f"{words} So the log cannot tell its value. {remedy}")
    return [Finding(f"{words} Their rewards are guessed, and the interval does not allow for that. {remedy}", True)]


def check_evidence(value: Value, reward: Rows, subject: str) -> Finding:
    """Whether enough rows agree with the policy."""
    effective, rewards = value.effective_rows, reward[value.weights != 0]
    if not rewards.size:
        raise DataError(f"No usable row of the log bears on {subject}, so the log cannot tell it. Collect more rows.")
    words = f"For {subject}, the effective sample size is {effective:,.0f} of {len(reward):,} rows"
    if effective < _FEW_EFFECTIVE:
        return Finding(f"{words}: too few to trust the interval. Collect more, with a higher floor.", True)
    if rewards.size - np.unique(rewards, return_counts=True)[1].max() < _FEW_EVENTS:
        return Finding(f"{words}, but their rewards hardly vary: too few events to trust the interval.", True)
    return Finding(f"{words}.")


def check_complete(frame: pd.DataFrame) -> list[Finding]:
    """Whether a bandit's log has each of its decisions once."""
    if not is_bandit_log(frame) or DECISION not in frame.columns or frame[DECISION].dtype.kind not in "iuf":
        return []
    distinct, span = frame[DECISION].nunique(), int(frame[DECISION].max() - frame[DECISION].min()) + 1
    if distinct < len(frame) and (repeats := frame.duplicated().sum()) > max(10, _NOTABLE_SHARE * len(frame)):
        raise DataError(f"{repeats:,} rows of the log repeat an earlier row. Use log.drop_duplicates().")
    if span - distinct <= _NOTABLE_SHARE * span:
        return []
    words = (
        f"{span - distinct:,} of {span:,} decisions are missing from the log. The estimates are biased if that depends "
        "on the reward, as when sales are reported sooner than non-sales. Cut the log before its first pending "
        "decision. Selecting rows by their context alone does no harm."
    )
    return [Finding(words, problem=True)]


def check_frequencies(log: Assignments) -> list[Finding]:
    """Whether each action was taken about as often as its propensities say. Dropping rows by action breaks that."""
    if log.chances is None:
        return []
    counts, expected = np.bincount(log.taken, minlength=len(log.actions)), log.chances.sum(axis=0)
    excess = np.abs(counts - expected) / np.sqrt(np.sum(log.chances * (1 - log.chances), axis=0) + 2)
    if excess[worst := int(excess.argmax())] > 5:
        raise DataError(
            f"The log contradicts its propensities: {listing([log.actions[worst]])} was taken {counts[worst]:,} times, "
            f"where they imply about {expected[worst]:,.0f}. Keep every row, whatever its action or its reward."
        )
    return [Finding("Each action was taken about as often as its propensities say.")]


def check_actions(log: Assignments) -> list[Finding]:
    """Whether the log can tell the value of always taking each action."""
    findings = check_frequencies(log)
    for action, always in zip(log.actions, np.eye(len(log.actions)), strict=True):
        findings += check_support(log, always[None], f"always playing {show(action)}")
    if untaken := [log.actions[place] for place in np.setdiff1d(np.arange(len(log.actions)), log.taken)]:
        raise DataError(f"The log never took {listing(untaken)}, so it cannot tell their value. Collect more rows.")
    return findings


def values_of_actions(
    log: Assignments, reward: Rows, predicted: ByArm, adaptive: bool
) -> tuple[list[Value], list[Finding]]:
    """The value of always taking each action, and what was checked."""
    values, findings = [], check_actions(log)
    for action, always in zip(log.actions, np.eye(len(log.actions)), strict=True):
        policy = np.broadcast_to(always, predicted.shape)
        values.append((adaptive_value if adaptive else doubly_robust)(log, reward, predicted, policy))
        findings.append(check_evidence(values[-1], reward, f"the value of always playing {show(action)}"))
    return values, findings
