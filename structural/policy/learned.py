"""A learned policy: its tree, and its value on rows that did not choose it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.policy import drawing
from structural.policy.fits import PolicyTreeFit
from structural.results.estimate import Estimate
from structural.results.intervals import COLUMNS
from structural.results.sentences import interval_words, rounded
from structural.storable import storable
from structural.tables.frames import as_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedPolicy(Estimate):
    """A policy tree and its value, net of costs, on held-out rows. With an instrument or a dose, the value is the gain
    over doing nothing.

    Attributes:
        tree: The fitted tree.
        held_out: True for the rows that judged it.
        leaf_gains: In each leaf, the gain of its action over the control; where it is the control, the gain that the
            best other action would have had.
    """

    tree: PolicyTreeFit
    held_out: np.ndarray
    leaf_gains: Estimate
    table_order: tuple[str, ...]

    @property
    def covariates(self) -> list[str]:
        return self.tree.covariates

    def assign(self, features: Any) -> pd.Series:
        """Each row's action."""
        frame = as_frame(features)
        if tuple(name for name in frame.columns if name in self.covariates) == self.table_order:
            frame = frame[self.covariates]
        return self.tree.assign(frame)

    def leaves(self, level: float = 0.95) -> pd.DataFrame:
        """A row per leaf: its `action` and `share`, and `leaf_gains` with intervals. Too small a leaf has none."""
        return self.tree.leaves[["action", "share"]].join(self.leaf_gains.summary(level)[COLUMNS])

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"leaves": self.leaves(level)}

    def headline(self, level: float = 0.95) -> list[str]:
        gain, share = self.summary(level).iloc[1], self.values[-1]
        interval = interval_words(gain["estimate"], gain["lower"], gain["upper"], level)
        return [
            f"The policy treats {share:.0%} of rows. Its {gain.name} is {rounded(gain['estimate'])} a row{interval}."
        ]

    def plot(self, level: float = 0.95) -> "Figure":
        """The tree, with each leaf's gain on the held-out rows."""
        words = [
            (
                drawing.action_words(leaf.action),
                f"{leaf.share:.0%} of rows",
                *_gain_words(leaf.estimate, leaf.lower, leaf.upper),
            )
            for leaf in self.leaves(level).itertuples()
        ]
        title = f"Policy tree, with the gain from treating each leaf (held-out rows, {level:.0%} intervals)"
        return drawing.tree_figure(self.tree.rule, self.tree.encoding, words, title)

    def __repr__(self) -> str:
        return f"{self.tree!r}\n\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return self.tree._repr_html_() + super()._repr_html_()


def _gain_words(gain: float, lower: float, upper: float) -> tuple[str, ...]:
    return () if np.isnan(gain) else (f"gain {rounded(gain, '+')}", f"[{rounded(lower)}, {rounded(upper)}]")
