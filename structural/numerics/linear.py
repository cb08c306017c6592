"""Small dense linear algebra that does not depend on the units of the variables."""

import numpy as np
from jaxtyping import Float

Matrix = Float[np.ndarray, "n n"]


def scaled_eigen(matrix: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Eigenvalues (ascending) and eigenvectors of a symmetric matrix scaled to a unit diagonal, and the scale."""
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scale = np.where(scale > 0, scale, 1.0)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / (2 * np.outer(scale, scale)))
    return values, vectors, scale


def inverse_root(matrix: Matrix, floor: float = 1e-12) -> Matrix:
    """`R` with `R @ R.T` the inverse of `matrix`, once its eigenvalues are made positive."""
    values, vectors, scale = scaled_eigen(matrix)
    return vectors / np.sqrt(np.maximum(np.abs(values), floor)) / scale[:, None]


def root(covariance: Matrix) -> Matrix:
    """`R` with `R @ R.T` equal to a covariance that may be singular."""
    values, vectors, scale = scaled_eigen(covariance)
    return scale[:, None] * (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T


def dependent_columns(gram: Matrix, tolerance: float = 1e-11) -> np.ndarray:
    """Positions that take part in a direction along which `gram` is zero or negative."""
    values, vectors, _ = scaled_eigen(gram)
    weight = np.linalg.norm(vectors[:, values < tolerance], axis=1)
    return np.flatnonzero(weight > 0.01 * weight.max(initial=0.0))
