"""A fitted policy tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show
from structural.policy import drawing
from structural.policy.questions import Branch, leaves
from structural.results.estimate import Estimate
from structural.results.result import Finding, Result
from structural.scores import Score, average
from structural.storable import storable
from structural.tables import sample
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OPTIMISM = "Scores on the rows that chose the tree overstate its value. Use evaluate on other rows, or policy.learn."


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PolicyTreeFit(Result):
    """A rule that assigns actions. `print` shows it.

    Attributes:
        model: The `PolicyTree` that was fitted.
        rule: The tree.
        actions: Their labels, the control first.
        costs: Each one's cost.
        reward: The tree's total score, net of costs, on the rows that chose it.
    """

    model: Any
    rule: Branch | int
    encoding: Covariates
    always_observed: np.ndarray
    actions: tuple[Any, ...]
    costs: np.ndarray
    reward: float
    leaves: pd.DataFrame
    findings: tuple[Finding, ...]

    @classmethod
    def of(
        cls,
        model: Any,
        rule: Branch | int,
        encoding: Covariates,
        actions: tuple[Any, ...],
        costs: np.ndarray,
        features: np.ndarray,
        scores: np.ndarray,
        weights: np.ndarray,
        findings: tuple[Finding, ...],
    ) -> "PolicyTreeFit":
        found = list(leaves(rule, features, encoding, np.ones(len(features), bool)))
        totals = np.array([weights[rows] @ scores[rows, action] for _, action, rows in found])
        mass = np.array([weights[rows].sum() for *_, rows in found])
        columns = {"action": [actions[action] for _, action, _ in found], "rows": [rows.sum() for *_, rows in found]}
        columns |= {"share": mass / mass.sum(), "mean_score": totals / np.where(mass > 0, mass, 1)}
        return cls(
            model=model,
            rule=rule,
            encoding=encoding,
            always_observed=~np.isnan(features).any(axis=0),
            actions=actions,
            costs=costs,
            reward=float(totals.sum()),
            leaves=pd.DataFrame(columns, pd.Index([words for words, *_ in found], name="leaf")),
            findings=(*findings, Finding(_OPTIMISM)),
        )

    @property
    def title(self) -> str:
        return f"Policy tree chosen on {self.leaves['rows'].sum():,} rows; the control is {show(self.actions[0])}"

    @property
    def covariates(self) -> list[str]:
        return list(self.encoding.names)

    def assign(self, features: Any) -> pd.Series:
        """Each row's action, as a column label of the scores."""
        frame = as_frame(features)
        chosen = self.choices(self.encoding.read_new(frame, self.encoding.names, self.always_observed))
        return pd.Series(pd.Index(self.actions, tupleize_cols=False)[chosen], frame.index, name="action")

    def evaluate(self, features: Any, scores: Any, *, weights: Any = None, clusters: Any = None) -> Estimate:
        """The tree's mean score net of costs, and its gain over giving everyone each action.

        The intervals hold if the scores are doubly robust, and these rows had no part in choosing the tree.
        """
        frame = as_frame(features)
        matrix = self.encoding.read_new(frame, self.encoding.names, self.always_observed)
        actions, values = read_scores(scores, features, len(frame))
        if set(actions) != set(self.actions):
            raise DataError(
                f"The scores have the actions {listing(actions)}, but the tree has {listing(self.actions)}."
            )
        if clusters is not None:
            clusters = sample.read_clusters(_beside(clusters, features, len(frame), "clusters"), "clusters")
        values = values[:, [actions.index(action) for action in self.actions]]
        return self.value(matrix, values, read_weights(weights, features, len(frame)), clusters)

    def value(
        self, matrix: np.ndarray, scores: np.ndarray, weights: np.ndarray, clusters: np.ndarray | None
    ) -> Estimate:
        """`evaluate` on checked arrays, with scores in the order of `actions`."""
        chosen, net = self.choices(matrix), scores - self.costs
        own = net[np.arange(len(net)), chosen]
        names = "value", *(f"gain over always {show(action)}" for action in self.actions), "share treated"
        means = average(Score(np.c_[own, own[:, None] - net, chosen > 0]), weights, clusters)
        return means.to_estimate("Value of the policy", names)

    def choices(self, matrix: np.ndarray) -> np.ndarray:
        """Each row's action, as its position in `actions`."""
        return sum(action * rows for _, action, rows in self.reached(matrix))

    def reached(self, matrix: np.ndarray) -> Iterator[tuple[str, int, np.ndarray]]:
        return leaves(self.rule, matrix, self.encoding, np.ones(len(matrix), bool))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per leaf: its `action`, `rows`, `share` and `mean_score`. Rows that chose the tree give no interval."""
        return self.leaves.copy()

    def plot(self, level: float = 0.95) -> "Figure":
        """The tree."""
        words = [(drawing.action_words(leaf.action), f"{leaf.share:.0%} of rows") for leaf in self.leaves.itertuples()]
        return drawing.tree_figure(self.rule, self.encoding, words, self.title)

    def __repr__(self) -> str:
        words = (f"{show(leaf.action)}  ({leaf.share:.1%} of rows)" for leaf in self.leaves.itertuples())
        return "\n".join([self.title, *drawing.lines(self.rule, self.encoding, words)])

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def read_scores(scores: Any, features: Any, count: int) -> tuple[tuple[Any, ...], np.ndarray]:
    """The actions, labelled as the user labelled them, and rows by actions."""
    frame = as_frame(scores)
    if frame.shape[1] < 2:
        raise DataError("The scores need a column for each of two or more actions. Add one of zeros for doing nothing.")
    _require_same_rows(scores, len(frame), features, count, "scores")
    actions = tuple((scores if isinstance(scores, pd.DataFrame) else frame).columns.tolist())
    return actions, np.column_stack([sample.read_numbers(frame, name) for name in frame.columns])


def read_weights(weights: Any, features: Any, count: int) -> np.ndarray:
    return (
        np.ones(count)
        if weights is None
        else sample.read_weights(_beside(weights, features, count, "weights"), "weights")
    )


def _beside(values: Any, features: Any, count: int, name: str) -> pd.DataFrame:
    if np.ndim(values) != 1:
        raise DataError(f"{name}= takes a value for each row.")
    _require_same_rows(values, len(values), features, count, name)
    return pd.DataFrame({name: np.asarray(values)})


def _require_same_rows(given: Any, length: int, features: Any, count: int, name: str) -> None:
    if length != count:
        raise DataError(f"The features have {count:,} rows and the {name} have {length:,}. Give one for each row.")
    if isinstance(given, pd.Series | pd.DataFrame) and isinstance(features, pd.DataFrame):
        # Rows numbered from zero carry no labels of their own, unless the other side has those numbers shuffled.
        indexes = features.index, given.index
        plain = [index.equals(pd.RangeIndex(count)) for index in indexes]
        if not indexes[0].equals(indexes[1]) and (not any(plain) or indexes[0].isin(indexes[1]).all()):
            raise DataError(f"The features and the {name} are indexed differently. Put them in the same order.")
