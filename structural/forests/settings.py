"""The settings that every kind of forest shares."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import numpy as np

from structural.errors import DataError, require_count
from structural.forests.grove import Grove, grower
from structural.forests.ranks import Rows
from structural.forests.rules import Rule
from structural.forests.splitting import Limits, Shape
from structural.numerics.memory import require_memory


@dataclass(frozen=True)
class Forest:
    """How the trees are grown.

    Args:
        trees: How many; an odd number is rounded up. Intervals need more trees than estimates do.
        min_leaf: The fewest rows in a child, among those that grow the tree. With a treatment, a child needs that
            many on each side of the node's mean treatment.
        features_per_split: How many covariates a split may choose from. By default 20 more than the square root of
            their number, or nine tenths of them if that is fewer.
        sample_fraction: The share of the rows, or of the clusters, that a tree sees. At most 0.5.
        grow_fraction: The share of those that choose the splits. The rest fill the leaves.
        min_share: The least share of its parent that a child holds: of the treatment's variation, or else of rows.
    """

    trees: int = 2000
    _: KW_ONLY
    min_leaf: int = 5
    features_per_split: int | None = None
    sample_fraction: float = 0.5
    grow_fraction: float = 0.5
    min_share: float = 0.05

    def __post_init__(self) -> None:
        require_count("trees", self.trees, 4)
        require_count("min_leaf", self.min_leaf, 1)
        if self.features_per_split is not None:
            require_count("features_per_split", self.features_per_split, 1)
        bounds = {"sample_fraction": (0.001, 0.5), "grow_fraction": (0.05, 0.95), "min_share": (0, 0.45)}
        for name, (low, high) in bounds.items():
            if not isinstance(value := getattr(self, name), Real) or not low <= float(value) <= high:
                raise DataError(f"{name}= must be a number between {low} and {high}, not {value!r}.")

    def tried_features(self, features: int) -> int:
        usual = min(math.ceil(math.sqrt(features)) + 20, math.ceil(0.9 * features))
        return min(self.features_per_split or usual, features)

    def rows_needed(self, treated: bool) -> int:
        """Below this many rows, most trees cannot make a single split."""
        return math.ceil(2 * (1 + treated) * self.min_leaf / (self.sample_fraction * self.grow_fraction))

    def require_rows(self, rows: Rows, treated: bool) -> None:
        if rows.weighted < (needed := self.rows_needed(treated)):
            raise DataError(
                f"There are too few rows for min_leaf={self.min_leaf}: {rows.weighted:,}, where a tree needs "
                f"{needed:,} to make one split. Lower min_leaf=, or bring more rows."
            )

    def prepare(self, rows: Rows, rule: Rule, columns: int) -> None:
        """Start to compile the grower."""
        grower(rows, self._shape(rows, rule), columns)

    def grow(
        self,
        rows: Rows,
        rule: Rule,
        columns: np.ndarray,
        seed: int,
        description: str | None,
        treated: bool = False,
        bag_size: int = 2,
    ) -> Grove:
        count, least = self.trees + self.trees % 2, (1 + treated) * self.min_leaf
        leaves = 1 + 0.65 * len(rows) * self.sample_fraction * self.grow_fraction / least
        floats = count * (2 * leaves + len(rows.categories.owner) / 2)
        require_memory(floats, f"A forest of {count:,} trees on {len(rows):,} rows", SMALLER_FOREST)
        limits = Limits.of(least, treated * self.min_leaf, self.min_share, self.tried_features(rows.ranks.shape[1]))
        in_half = 2 * self.sample_fraction
        subsampling = seed, bag_size, in_half * self.grow_fraction, in_half * (1 - self.grow_fraction)
        return Grove.grow(rows, columns, self._shape(rows, rule), limits, subsampling, count, description)

    def _shape(self, rows: Rows, rule: Rule) -> Shape:
        """Reading a whole row is quicker than picking from it, unless most of it is left out."""
        features = rows.ranks.shape[1]
        width = max(self.tried_features(features), Forest().tried_features(features))
        return Shape(rule, features if 3 * width > 2 * features else width, rows.has_missing)


SMALLER_FOREST = "Grow fewer trees, raise min_leaf=, or lower sample_fraction=."


def stream(seed: int, purpose: str) -> int:
    """A seed for one of the forests of a fit."""
    require_count("seed", seed, 0)
    return int(np.random.SeedSequence([seed, *purpose.encode()]).generate_state(1)[0])
