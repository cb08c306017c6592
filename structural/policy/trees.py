"""The specification of a policy tree, and its fit to features and scores."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np

from structural.distributed.calls import collective
from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.numerics.threads import cores, progress_bar
from structural.policy.fits import PolicyTreeFit, read_scores, read_weights
from structural.policy.questions import Branch, Question, possible_questions
from structural.policy.search import Search
from structural.policy.subsets import Cut, Subset, Tree
from structural.results.result import Finding
from structural.storable import storable
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame, position
from structural.tables.treatment import usual_control

# Measured on one core, with scores that are mostly noise.
_SECONDS_PER_STEP, _SECONDS_PER_CELL, _BOUNDS_PER_ROOT_ROW = 1e-9, 3e-8, 6.0
_ROWS_AT_PAR = 12_000


@storable
@dataclass(frozen=True)
class PolicyTree:
    """The shallow tree that assigns actions with the largest total score (Zhou, Athey and Wager, 2023).

    Args:
        depth: The most questions asked of a row. The search is exact to depth 3, or to depth 2 with a budget.
        min_leaf: The fewest rows in a leaf.
        costs: What each action but the control costs a row, in the scores' units; or a cost for each action's label.
        budget: The largest share of the rows that may get any action but the control.
        control: The action that treats nobody. By default one whose label reads so, such as "none"; else the first.
        lookahead: Choose each split as the root of the exact tree of this depth. By default 2 beyond depth 3.
        cuts: Try only this many thresholds for a feature, at its quantiles. By default, every one.
        max_seconds: A search that is expected to take longer is refused before it starts.
    """

    depth: int = 2
    _: KW_ONLY
    min_leaf: int = 1
    costs: float | Mapping[Any, float] | None = None
    budget: float | None = None
    control: Any = None
    lookahead: int | None = None
    cuts: int | None = None
    max_seconds: float = 1200.0

    def __post_init__(self) -> None:
        for name in ("depth", "min_leaf", *(name for name in ("lookahead", "cuts") if getattr(self, name) is not None)):
            require_count(name, getattr(self, name), 1)
        if (self.lookahead or 0) > self._deepest_exact:
            raise DataError(f"lookahead= can be at most {self._deepest_exact} here: no deeper search is exact.")
        if self.budget is not None and not (isinstance(self.budget, Real) and 0 <= float(self.budget) <= 1):
            raise DataError(f"budget= is a share of the rows, between 0 and 1, not {self.budget!r}.")
        costs = self.costs.values() if isinstance(self.costs, Mapping) else [0 if self.costs is None else self.costs]
        if not all(isinstance(cost, Real) and math.isfinite(cost) for cost in costs):
            raise DataError(
                "costs= takes a number, or {action: number}. Subtract costs that vary by row from the scores."
            )
        if not isinstance(self.max_seconds, Real) or not self.max_seconds > 0:
            raise DataError(f"max_seconds= must be a positive number, not {self.max_seconds!r}.")

    @collective()
    def fit(self, features: Any, scores: Any, *, weights: Any = None, progress: bool = True) -> PolicyTreeFit:
        """Search for the tree.

        Args:
            features: A table of the columns that the tree may ask about: numbers or labels, possibly missing.
            scores: A table with the same rows and a column for each action: what that action is worth to the row.
            weights: A weight for each row, in the total score and in the budget.
            progress: Whether a long search shows a bar.
        """
        frame = as_frame(features)
        covariates = Covariates.of(frame, frame.columns, allow_missing=True)
        matrix, (actions, values) = covariates.read(frame), read_scores(scores, features, len(frame))
        weights = read_weights(weights, features, len(frame))
        if len(frame) < 2 * self.min_leaf:
            raise DataError(f"There are too few rows to split with min_leaf={self.min_leaf}: {len(frame):,}. Lower it.")
        control = (
            (usual_control(actions) or 0)
            if self.control is None
            else position(self.control, actions, "action", "control=")
        )
        order = [control, *(action for action in range(len(actions)) if action != control)]
        actions = tuple(actions[action] for action in order)
        values = values[:, order] - (costs := self._costs(actions))
        rule = self._search(
            possible_questions(covariates, matrix), matrix, values * weights[:, None], weights, progress
        )
        return PolicyTreeFit.of(self, rule, covariates, actions, costs, matrix, values, weights, self._findings())

    @property
    def _deepest_exact(self) -> int:
        return 3 if self.budget is None else 2

    @property
    def _lookahead(self) -> int:
        return min(self.depth, self.lookahead or (self.depth if self.depth <= self._deepest_exact else 2))

    def _costs(self, actions: tuple[Any, ...]) -> np.ndarray:
        if not isinstance(self.costs, Mapping):
            return (np.arange(len(actions)) > 0) * float(self.costs or 0)
        costs = np.zeros(len(actions))
        for action, cost in self.costs.items():
            costs[position(action, actions, "action", "costs=")] = cost
        return costs

    def _search(
        self, questions: list[Question], matrix: np.ndarray, rewards: np.ndarray, weights: np.ndarray, progress: bool
    ) -> Branch | int:
        count, actions = rewards.shape
        floats = count * (len(questions) * (12 + 3 * actions) + cores() * 14 * actions**2)
        require_memory(floats, f"A policy search on {count:,} rows", "Use fewer rows, features or actions.")
        keys = np.stack([question.key(matrix) for question in questions])
        values = keys if self.cuts is None else np.stack([_binned(key, self.cuts) for key in keys])
        usage = weights / weights.mean() * (self.budget is not None)
        rows = Subset(values, _whole_numbers(rewards), usage, np.argsort(values, axis=1))
        self._require_time(rows)
        with progress_bar("Searching", None, progress) as bar:
            search = Search(self.min_leaf, self._lookahead, self.budget is not None, bar)
            return _in_words(
                search.tree(rows, self.depth, int((self.budget or 0) * count + 1e-9)), rows, keys, questions
            )

    def _expected_seconds(self, rows: Subset) -> float:
        if self._lookahead == 1:
            return 0.0
        levels, count, actions = rows.steps.sum(axis=1) + 1, len(rows), rows.rewards.shape[1]
        sweep = (
            2 * len(levels) * count * np.sum(np.log2(levels) + 3) * (2 + actions * (actions - 1)) * _SECONDS_PER_STEP
        )
        bounds = np.minimum(2 * levels, _BOUNDS_PER_ROOT_ROW * np.sqrt(count)).sum()
        if self.budget is not None:
            seconds = bounds * count * len(levels) * _SECONDS_PER_CELL
        else:
            # A step slows down as the segment trees outgrow the cache.
            sweeps = bounds / 2 * (count / _ROWS_AT_PAR) ** 0.25 if self._lookahead == 3 else 1
            seconds = sweep * sweeps * (2 if self.min_leaf > 1 else 1)
        return float(seconds * (self.depth - self._lookahead + 1) / cores())

    def _require_time(self, rows: Subset) -> None:
        if (seconds := self._expected_seconds(rows)) > self.max_seconds:
            time = f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:,.1f} minutes"
            raise DataError(
                f"An exact search to depth {self._lookahead} on {len(rows):,} rows and {len(rows.order):,} features "
                f"would take about {time}. Pass lookahead={self._lookahead - 1}, which is far quicker and nearly as "
                "good; or cuts=20; or fewer features. To run it anyway, raise max_seconds=."
            )

    def _findings(self) -> tuple[Finding, ...]:
        among = "" if self.cuts is None else f", among {self.cuts} thresholds a feature"
        if self._lookahead == self.depth:
            return (Finding(f"The search was exact: no tree of depth {self.depth} scores more on these rows{among}."),)
        return (
            Finding(f"Each split was chosen by looking {self._lookahead} levels ahead, so a better tree may exist."),
        )


def _whole_numbers(rewards: np.ndarray) -> np.ndarray:
    """Gains over the control, on the finest grid on which float64 adds any of them without rounding."""
    gains = rewards - rewards[:, :1]
    exponent = np.frexp(np.abs(gains).max(axis=1).sum())[1]
    return np.round(np.ldexp(gains, 49 - exponent))


def _binned(key: np.ndarray, cuts: int) -> np.ndarray:
    finite = key[np.isfinite(key)]
    if len(np.unique(finite)) <= cuts + 1:
        return key
    edges = np.quantile(finite, np.arange(1, cuts + 1) / (cuts + 1), method="lower")
    return np.where(np.isfinite(key), np.searchsorted(edges, key), key)


def _in_words(tree: Tree, rows: Subset, keys: np.ndarray, questions: list[Question]) -> Branch | int:
    if not isinstance(tree, Cut):
        return int(tree)
    left, right = rows.children(tree)
    yes, no = _in_words(tree.left, left, keys, questions), _in_words(tree.right, right, keys, questions)
    if yes == no and not isinstance(yes, Branch):
        return yes
    return Branch(
        questions[tree.feature].between(keys[tree.feature, left.rows], keys[tree.feature, right.rows]), yes, no
    )
