"""Quadrature rules for expectations over independent standard normals."""

import numpy as np
from jaxtyping import Float


def gauss_hermite(
    dimensions: int, points: int
) -> tuple[Float[np.ndarray, "dimension node"], Float[np.ndarray, " node"]]:
    """The product rule's nodes and weights. It is exact up to degree `2 * points - 1` in each dimension."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    grid = np.indices((points,) * dimensions).reshape(dimensions, points**dimensions)
    return nodes[grid], (weights / weights.sum())[grid].prod(axis=0)
