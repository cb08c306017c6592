"""Kernel regression on a few weighted points, as matrices that can be applied to many resamples at once."""

import numpy as np
from jaxtyping import Float

Points = Float[np.ndarray, " point"]


def smoother(
    targets: Float[np.ndarray, " target"], points: Points, precision: Points, bandwidth: np.ndarray, degree: int
) -> Float[np.ndarray, "*bandwidth target point"]:
    """The weights of a local polynomial with a Gaussian kernel, which has no boundary bias of the first order.

    The last axis of `bandwidth` runs over the targets.
    """
    gap = (points - targets[:, None]) / bandwidth[..., None]
    weight = precision * np.exp(-(gap**2 - (gap**2).min(axis=-1, keepdims=True)) / 2)
    powers = np.stack([(points - targets[:, None]) ** power for power in range(degree + 1)], axis=1)
    weighted = powers * weight[..., None, :]
    gram = weighted @ powers.swapaxes(1, 2)
    # Where one point has all the weight, the ridge leaves that point's value instead of a singular system.
    gram += 1e-10 * gram[..., :1, :1] * np.diag(np.arange(degree + 1) > 0)
    return (np.linalg.inv(gram)[..., :1, :] @ weighted)[..., 0, :]
