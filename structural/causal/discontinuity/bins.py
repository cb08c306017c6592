"""The tables behind the binned plot."""

import numpy as np
import pandas as pd

from structural.causal.discontinuity.sides import LocalFit, Side

_ROLES = ("outcome", "treatment")
_BANDWIDTHS_SHOWN = 4


def binned_means(side: Side, fit: LocalFit, cutoff: float, bins: int) -> pd.DataFrame:
    """Bins of equal width, out to four bandwidths. With few distinct values, each bin has the same number of them."""
    reach = min(_BANDWIDTHS_SHOWN * fit.bandwidth, side.distance[-1])
    rows = int(np.searchsorted(side.distance, reach, "right"))
    if (values := int(np.searchsorted(side.starts, rows))) <= 5 * bins:
        starts = side.starts[: values : -(-values // bins)]
        step = (side.distance[rows - 1] - side.distance[0]) / max(values - 1, 1)
        edges = np.append(side.distance[starts], side.distance[rows - 1] + step) - step / 2
    else:
        edges = np.linspace(0, reach, bins + 1)
        starts = np.searchsorted(side.distance, edges[:-1])
    counts = np.diff(starts, append=rows)
    filled, weights = counts > 0, None if side.weights is None else side.weights[:rows]
    starts, counts = starts[filled], counts[filled]

    def mean(column: np.ndarray) -> np.ndarray:
        if weights is None:
            return np.add.reduceat(column, starts) / counts
        return np.add.reduceat(column * weights, starts) / np.add.reduceat(weights, starts)

    table = {
        "running": cutoff + side.sign * mean(side.distance[:rows]),
        "start": (cutoff + edges[:-1] if side.sign > 0 else cutoff - edges[1:])[filled],
        "width": np.diff(edges)[filled],
        "rows": counts,
    }
    for role, column, centre in zip(_ROLES[: side.responses], side.columns[:, :rows], side.centres, strict=False):
        means = mean(column)
        variances = np.maximum(mean(column**2) - means**2, 0) / np.where(counts > 1, counts - 1, np.nan)
        table |= {role: means + centre, f"{role}_std_error": np.sqrt(variances)}
    return pd.DataFrame(table)[:: side.sign]


def fitted_curve(side: Side, fit: LocalFit, cutoff: float) -> pd.DataFrame:
    grid = np.linspace(0, min(fit.bandwidth, side.distance[-1]), 30)
    curves = dict(zip(_ROLES[: side.responses], fit.predict(grid) + side.centres[:, None], strict=False))
    return pd.DataFrame({"side": side.name, "running": cutoff + side.sign * grid, **curves})
