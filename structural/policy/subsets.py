"""The rows at one node of a policy tree, and the best rule on them with at most one split."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Cut(NamedTuple):
    """The first `size` rows in the order of `feature` go left."""

    feature: int
    size: int
    left: "Cut | int"
    right: "Cut | int"


# A tree is a cut, or one action for every row.
Tree = Cut | int


@dataclass(frozen=True, eq=False)
class Subset:
    """Action 0 is the control. Every other action uses up a row's `usage` of the budget.

    Attributes:
        values: Features by all rows.
        rewards: All rows by actions. They are whole numbers, so sums are exact and equal trees tie exactly.
        usage: For all rows; zeros without a budget.
        order: Features by this subset's rows, in rising order of each.
    """

    values: np.ndarray
    rewards: np.ndarray
    usage: np.ndarray
    order: np.ndarray

    def __len__(self) -> int:
        return self.order.shape[1]

    @property
    def rows(self) -> np.ndarray:
        return self.order[0]

    @cached_property
    def steps(self) -> np.ndarray:
        """Features by gaps between neighbouring rows: true where they differ, so that a cut can fall there."""
        ordered = np.take_along_axis(self.values, self.order, axis=1)
        return ordered[:, 1:] != ordered[:, :-1]

    def barriers(self, min_leaf: int) -> np.ndarray:
        """Features by gaps: zero where a cut is allowed, and minus infinity elsewhere."""
        barriers = np.where(self.steps, 0.0, -np.inf)
        barriers[:, : min_leaf - 1] = barriers[:, max(len(self) - min_leaf, 0) :] = -np.inf
        return barriers

    def side(self, feature: int, size: int, right: bool) -> "Subset":
        inside = np.zeros(len(self.rewards), bool)
        inside[self.order[feature, size:] if right else self.order[feature, :size]] = True
        order = self.order.ravel()
        kept = np.compress(inside[order], order).reshape(len(self.order), -1)
        return Subset(self.values, self.rewards, self.usage, kept)

    def children(self, cut: Cut) -> tuple["Subset", "Subset"]:
        return self.side(cut.feature, cut.size, False), self.side(cut.feature, cut.size, True)

    def outcome(self, tree: Tree) -> tuple[float, int]:
        """A tree's reward, and how much of the budget it uses."""
        if isinstance(tree, Cut):
            left, right = (child.outcome(rule) for child, rule in zip(self.children(tree), tree[2:], strict=True))
            return left[0] + right[0], left[1] + right[1]
        return float(self.rewards[self.rows, tree].sum()), int(_whole(self.usage[self.rows].sum())) * (tree > 0)

    def frontier(self, min_leaf: int, budget: int) -> np.ndarray:
        """Entry k is the reward of the best rule with at most one split that uses k of the budget, or less."""
        best = np.full(budget + 2, -np.inf)
        for rewards, used in self._options(min_leaf):
            np.maximum.at(best, np.minimum(used, budget + 1).ravel(), rewards.ravel())
        return np.maximum.accumulate(best[:-1])

    def stump(self, min_leaf: int, budget: int) -> Tree:
        """The best rule with at most one split, within the budget. Of equals, the simplest."""
        options = [np.where(used <= budget, rewards, -np.inf) for rewards, used in self._options(min_leaf)]
        kind = int(np.argmax([option.max(initial=-np.inf) for option in options]))
        if kind == 0:
            return int(options[0].argmax())
        feature, gap = map(int, np.unravel_index(options[kind].argmax(), options[kind].shape))
        sides = np.split(self.rewards[self.order[feature], 1:], [gap + 1])
        left, right = (1 + int(side.sum(axis=0).argmax()) for side in sides)
        return Cut(feature, gap + 1, left * (kind != 2), right * (kind != 1))

    def _options(self, min_leaf: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Rewards and usage: of each action for all; then, by feature and cut, of treating the left, right or both."""
        totals, everyone = self.rewards[self.rows].sum(axis=0), self.usage[self.rows].sum()
        options = [(totals, _whole(everyone) * (np.arange(len(totals)) > 0))]
        allowed = self.barriers(min_leaf)
        control, *treated, used = (
            column[self.order[:, :-1]].cumsum(axis=1) for column in (*self.rewards.T, self.usage)
        )
        left = allowed + np.max(treated, axis=0)
        right = allowed + np.max([total - part for total, part in zip(totals[1:], treated, strict=True)], axis=0)
        options += [(left + totals[0] - control, _whole(used)), (control + right, _whole(everyone - used))]
        return [*options, (left + right, np.broadcast_to(_whole(everyone), left.shape))][: 3 + (len(totals) > 2)]


def _whole(usage: np.ndarray) -> np.ndarray:
    """Rounded up, so that no rounding of weights can break the budget."""
    return np.ceil(usage - 1e-7).astype(np.int64)
