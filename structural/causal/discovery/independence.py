"""Fisher's z tests of partial correlations, many at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations, islice

import numpy as np
from jaxtyping import Float, Int
from scipy import special

_BATCH_FLOATS = 2**17
_FLOOR = 1e-14


@dataclass(frozen=True, eq=False)
class Tester:
    correlation: Float[np.ndarray, "variable variable"]
    rows: int

    def partial(
        self, node: int, targets: np.ndarray, sets: Int[np.ndarray, "set size"]
    ) -> Float[np.ndarray, "set target"]:
        """The correlation of `node` with each target given each set; NaN where the set holds the target."""
        columns = self.correlation[:, np.append(targets, node)]
        shared = np.tile(columns[node], (len(sets), 1))
        left = np.ones(shared.shape)
        # Gram-Schmidt, one conditioning variable at a time, for every set at once.
        within = self.correlation[sets.T[:, None], sets.T]
        loadings = columns[sets.T]
        for step, loading in enumerate(loadings):
            length = np.sqrt(np.maximum(within[step, step], _FLOOR))
            loading /= length[:, None]
            later = within[step, step + 1 :] / length
            within[step + 1 :, step + 1 :] -= later[:, None] * later
            loadings[step + 1 :] -= later[:, :, None] * loading
            shared -= loading * loading[:, -1:]
            left -= loading * loading
        left = np.maximum(left, _FLOOR)
        partial = np.clip(shared[:, :-1] / np.sqrt(left[:, :-1] * left[:, -1:]), -1 + _FLOOR, 1 - _FLOOR)
        return np.where((sets.T[:, :, None] == targets).any(axis=0), np.nan, partial)

    def threshold(self, size: int, alpha: float) -> float:
        """The largest partial correlation that passes for independence."""
        return float(np.tanh(-special.ndtri(alpha / 2) / np.sqrt(self.rows - size - 3)))

    def p_values(self, partial: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
        return 2 * special.ndtr(-np.sqrt(self.rows - sizes - 3) * np.arctanh(np.abs(partial)))


def subsets(pool: np.ndarray, size: int, targets: int) -> Iterator[np.ndarray]:
    """Every subset of that size, in batches that keep a test's arrays small."""
    if size == 0:
        yield np.zeros((1, 0), int)
        return
    members = chain.from_iterable(combinations(pool.tolist(), size))
    batch = size * max(_BATCH_FLOATS // (size * (targets + size)), 1)
    while (found := np.fromiter(islice(members, batch), int)).size:
        yield found.reshape(-1, size)
