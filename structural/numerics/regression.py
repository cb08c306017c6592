"""Least squares that sets collinear columns aside, later ones first."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

# Staiger and Stock's (1997) rule of thumb for a first stage.
WEAK_F = 10.0
_COLLINEAR = 1e-8
_BLOCK_ROWS = 4096


class Regression(NamedTuple):
    """`kept` marks the regressors that were used. `triangle` is their R factor, so `triangle.T @ triangle` is X'X."""

    kept: np.ndarray
    triangle: np.ndarray
    coefficients: np.ndarray
    residuals: np.ndarray

    @property
    def inverse_gram(self) -> np.ndarray:
        inverse = np.linalg.inv(self.triangle)
        return inverse @ inverse.T


def regress(regressors: np.ndarray, targets: np.ndarray, norms: np.ndarray | None = None) -> Regression:
    """Each column of `targets` on `regressors`.

    A regressor is dropped if the earlier ones leave under 1e-8 of its length. Give `norms` if it has been shortened
    already, as by absorbing fixed effects.
    """
    count = regressors.shape[1]
    if not count:
        return Regression(np.zeros(0, bool), np.zeros((0, 0)), np.zeros((0, targets.shape[1])), targets)
    factor = _triangle(regressors, targets)
    kept = _independent(factor[:, :count], np.linalg.norm(factor[:, :count], axis=0) if norms is None else norms)
    if not kept.all():
        factor = np.linalg.qr(factor[:, np.append(kept, np.ones(targets.shape[1], bool))], "r")
    rank = int(kept.sum())
    coefficients = np.linalg.solve(factor[:rank, :rank], factor[:rank, rank:])
    padded = np.zeros((count, targets.shape[1]))
    padded[kept] = coefficients
    return Regression(kept, factor[:rank, :rank], coefficients, targets - regressors @ padded)


def _triangle(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The R factor of both together, from blocks of rows that fit in the processor's cache."""
    step = max(_BLOCK_ROWS, 8 * (regressors.shape[1] + targets.shape[1]))
    blocks = [
        np.linalg.qr(np.hstack([regressors[start : start + step], targets[start : start + step]]), "r")
        for start in range(0, len(targets), step)
    ]
    return blocks[0] if len(blocks) == 1 else np.linalg.qr(np.vstack(blocks), "r")


def _independent(columns: np.ndarray, norms: np.ndarray) -> np.ndarray:
    if len(columns) >= len(norms) and (np.abs(np.diag(columns)) > _COLLINEAR * norms).all():
        return np.ones(len(norms), bool)
    basis, kept = np.zeros((len(norms), len(columns))), np.zeros(len(norms), bool)
    for place, column in enumerate(columns.T):
        # Twice, because one pass of Gram-Schmidt leaves rounding error along the earlier columns.
        for _ in range(2):
            column = column - (basis[:place] @ column) @ basis[:place]
        if (length := linalg.norm(column)) > _COLLINEAR * norms[place]:
            basis[place], kept[place] = column / length, True
    return kept
