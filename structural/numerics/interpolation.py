"""Piecewise-linear functions, one for each draw."""

import numpy as np
from jaxtyping import Float


def interpolate_rows(
    points: Float[np.ndarray, "*row point"],
    nodes: Float[np.ndarray, "*row node"],
    values: Float[np.ndarray, "*row node"],
) -> Float[np.ndarray, "row point"]:
    """`np.interp` row by row. An argument with one axis serves every row."""
    rows = max(len(part) for part in (points, nodes, values) if part.ndim == 2)
    parts = (np.broadcast_to(part, (rows, part.shape[-1])) for part in (points, nodes, values))
    return np.array([np.interp(*row) for row in zip(*parts, strict=True)])


def node_weights(
    points: Float[np.ndarray, " point"], weights: Float[np.ndarray, " point"], nodes: Float[np.ndarray, " node"]
) -> Float[np.ndarray, " node"]:
    """`w` such that `w @ values` is the weighted sum of `np.interp(points, nodes, values)`, whatever the values."""
    place = np.interp(points, nodes, np.arange(nodes.size))
    below, size = place.astype(int), nodes.size + 1
    upper = weights * (place - below)
    return (np.bincount(below, weights - upper, size) + np.bincount(below + 1, upper, size))[:-1]
