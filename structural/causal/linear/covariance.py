"""How the errors of a linear equation may depend on one another."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from structural.causal.linear import effects
from structural.causal.linear.design import Design
from structural.errors import DataError, require_count, require_one_of
from structural.numerics.absorb import dummies

KINDS = ("hc1", "hc0", "iid", "hac")


@dataclass(frozen=True, eq=False)
class Dependence:
    """Sums products of scores within clusters, across nearby periods, or row by row.

    Attributes:
        groups: Codes, each with the sign of its term: two-way clustering adds two and subtracts their crossing.
        lags: For HAC errors, the last lag with weight in Bartlett's kernel.
        absorbed: How many absorbed parameters count against the degrees of freedom.
    """

    kind: str
    rows: int
    groups: tuple[tuple[np.ndarray, int], ...]
    clusters: int | None
    lags: int
    absorbed: int

    @classmethod
    def of(cls, design: Design, kind: str, lags: int | None, absorbed_rank: int) -> "Dependence":
        require_one_of("covariance", kind, KINDS)
        if design.clusters and kind in ("iid", "hac"):
            raise DataError(f"cluster= and covariance={kind!r} are two rules for the errors. Choose one.")
        if (kind == "hac") != (design.periods is not None) or (lags is not None and kind != "hac"):
            raise DataError("covariance='hac' needs period=, the column of time; period= and lags= serve only it.")
        if design.periods is not None:
            # Newey and West's (1994) rule of thumb.
            lags = int(4 * (effects.levels(design.periods) / 100) ** (2 / 9)) if lags is None else lags
            require_count("lags", lags, 0)
            if lags >= effects.levels(design.periods) - 1:
                raise DataError(f"lags={lags} needs more than the {effects.levels(design.periods)} periods there are.")
            return cls(kind, len(design), ((design.periods, 1),), None, lags, absorbed_rank)
        if not design.clusters:
            return cls(kind, len(design), (), None, 0, absorbed_rank)
        clusters = sorted(design.clusters, key=effects.levels)
        if effects.levels(clusters[0]) < 2:
            raise DataError("cluster= puts every row in one cluster, so no standard error exists. Use finer ones.")
        groups = [(codes, 1) for codes in clusters] + [(effects.crossed(clusters), -1)] * (len(clusters) - 1)
        # As in fixest, effects that lie within the clusters cost no degrees of freedom.
        counted = [codes for codes in design.absorbed if not any(effects.nested_in(codes, c) for c in clusters)]
        if len(counted) < len(design.absorbed):
            absorbed_rank = 1 + sum(effects.levels(codes) - 1 for codes in counted)
        return cls(kind, len(design), tuple(groups), effects.levels(clusters[0]), 0, absorbed_rank)

    @property
    def words(self) -> str:
        if self.clusters is not None:
            return f"errors clustered{' two ways' * (len(self.groups) > 1)} in {self.clusters:,} groups"
        return {"iid": "classical errors", "hac": f"HAC errors with {self.lags} lags"}.get(
            self.kind, f"{self.kind.upper()} errors"
        )

    def degrees(self, parameters: int) -> int | None:
        """For Student's t; None where the convention is the normal."""
        if self.kind == "hc0":
            return None
        return self.rows - parameters - self.absorbed if self.clusters is None else self.clusters - 1

    def covariance(self, columns: np.ndarray, residuals: np.ndarray, parameters: int) -> np.ndarray:
        """The covariance of `columns.T @ residuals`, flattened with the residuals' columns outermost."""
        residuals = residuals.reshape(self.rows, -1)
        if self.kind == "iid":
            return np.kron(residuals.T @ residuals / self.rows, columns.T @ columns) * self.factor(parameters)
        scores = (residuals[:, :, None] * columns[:, None, :]).reshape(self.rows, -1)
        total = sum(sign * self._products(dummies([codes]).T @ scores) for codes, sign in self.groups)
        if len(self.groups) > 1:
            # Two-way clustering can subtract too much.
            scale = np.sqrt(np.abs(np.diag(total))) + np.finfo(float).tiny
            values, vectors = np.linalg.eigh(total / scale / scale[:, None])
            total = (vectors * np.maximum(values, 0)) @ vectors.T * scale * scale[:, None]
        return (total if self.groups else scores.T @ scores) * self.factor(parameters)

    def factor(self, parameters: int) -> float:
        """The small-sample correction of a variance."""
        left = self.rows - parameters - self.absorbed
        if self.kind == "hc0":
            return 1.0
        return (
            self.rows / left if self.clusters is None else self.clusters / (self.clusters - 1) * (self.rows - 1) / left
        )

    def multipliers(self, generator: np.random.Generator, draws: int) -> np.ndarray:
        """Random factors for a wild bootstrap, by row and draw: of unit variance, and as dependent as the errors."""
        codes = self.groups[0][0] if self.groups else np.arange(self.rows)
        signs = 2.0 * generator.integers(2, size=(effects.levels(codes) + self.lags, draws), dtype=np.int8) - 1
        if self.lags:
            signs = ndimage.convolve1d(signs, np.ones(self.lags + 1), axis=0, mode="wrap") / np.sqrt(self.lags + 1)
        return signs[codes] if self.groups else signs

    def _products(self, totals: np.ndarray) -> np.ndarray:
        if not self.lags:
            return totals.T @ totals
        bartlett = 1 - np.abs(np.arange(-self.lags, self.lags + 1)) / (self.lags + 1)
        return totals.T @ ndimage.convolve1d(totals, bartlett, axis=0, mode="constant")
