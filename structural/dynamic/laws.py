"""How each state variable moves, as sparse rows, and their product over the variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from structural.dynamic.grid import Grid, find
from structural.errors import DataError, listing
from structural.numerics.memory import require_memory
from structural.storable import storable

# Wide enough for probabilities held in float32. Rows are then rescaled, since the solver relies on exact sums.
SUM_TOLERANCE = 1e-6


@storable
@dataclass(frozen=True, eq=False)
class Law:
    """The next value of one `variable`, or of the whole state if that is None.

    After action `a` in state `s` it is drawn from row `row_of[a, s]`, whose entries run from `starts[row]` to the next
    row's start. An entry's probability is its weight, times the estimated probability that `outcomes` points to.
    Where the law is one of increments, a row is the position that they start from.
    """

    variable: str | None
    row_of: np.ndarray
    starts: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    outcomes: np.ndarray | None = None
    has_increments: bool = False


class Rows(NamedTuple):
    """The distinct distributions of the whole next state. `outcomes` has a row for each estimated law."""

    row_of: np.ndarray
    starts: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    outcomes: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """Each entry's row."""
        return np.repeat(np.arange(self.starts.size - 1, dtype=np.int32), np.diff(self.starts))

    def probabilities(self, estimated: np.ndarray) -> np.ndarray:
        return self.weights * estimated[self.outcomes].prod(axis=0)


def entries_of(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For all the entries of `rows` in turn: which of `rows` each belongs to, and its position among all entries."""
    lengths = np.diff(starts)[rows]
    require_memory(12.0 * lengths.sum(), f"Transitions with {lengths.sum():,} possible moves", "Use a coarser grid.")
    owners = np.repeat(np.arange(rows.size, dtype=np.int32), lengths)
    return owners, np.arange(owners.size) + (starts[rows] - np.cumsum(lengths) + lengths)[owners]


def combine(grid: Grid, available: np.ndarray, laws: Sequence[Law]) -> Rows:
    """The product of the laws, which are independent given the state and the action."""
    cells = np.flatnonzero(available)
    joint = np.zeros(cells.size, np.int64)
    for law in laws:
        _, first, joint = np.unique(joint * law.starts.size + law.row_of.flat[cells], True, True)
    owners, targets, weights = np.arange(first.size), np.zeros(first.size, np.int32), np.ones(first.size)
    outcomes: list[np.ndarray] = []
    for law in laws:
        source, entries = entries_of(law.starts, law.row_of.flat[cells[first]][owners])
        stride = 1 if law.variable is None else grid.stride(law.variable)
        owners, weights = owners[source], weights[source] * law.weights[entries]
        targets = targets[source] + stride * law.targets[entries]
        outcomes = [ids[source] for ids in outcomes] + ([] if law.outcomes is None else [law.outcomes[entries]])
    row_of = np.zeros(available.shape, np.int32)
    row_of.flat[cells] = joint
    starts = np.searchsorted(owners, np.arange(first.size + 1))
    return Rows(
        row_of, starts, targets.astype(np.int32), weights, np.array(outcomes, np.int32).reshape(-1, owners.size)
    )


def increments_law(
    variable: str, origins: np.ndarray, size: int, steps: np.ndarray, weights: np.ndarray, outcomes: Any = None
) -> Law:
    """Each of `steps` from `origins[action, state]`, stopping at the ends of the grid."""
    require_memory(12.0 * size * steps.size, f"{steps.size:,} increments from {size:,} states", "Use a coarser grid.")
    targets = np.clip(np.arange(size)[:, None] + steps, 0, size - 1).ravel()
    ids = None if outcomes is None else np.tile(outcomes, size)
    return Law(variable, origins, steps.size * np.arange(size + 1), targets, np.tile(weights, size), ids, True)


def matrix_law(grid: Grid, available: np.ndarray, variable: str | None, given: Any) -> Law:
    """From one matrix, or from one for each action. Equal rows are kept once."""
    asker = "transitions" if variable is None else f"The transitions of {variable!r}"
    own = np.arange(grid.size) if variable is None else grid.positions[variable]
    size = int(own.max()) + 1
    labels = grid.index if variable is None else pd.Index(grid.variables[variable])
    matrices = [
        _aligned(part, labels, asker) for part in ([given] if is_matrix(given) else grid.by_action(given, asker))
    ]
    stacked = sparse.vstack([_square(matrix, size, asker) for matrix in matrices], format="csr")
    row_of = own + size * (np.arange(len(grid.actions)) % len(matrices))[:, None]
    owners = np.repeat(np.arange(stacked.shape[0]), np.diff(stacked.indptr))
    invalid = np.bincount(owners, ~(stacked.data >= 0), stacked.shape[0]) > 0
    if (bad := invalid[row_of] & available).any():
        raise DataError(f"{asker} hold a negative or missing probability in {grid.describe(bad)}. Correct these rows.")
    sums = np.bincount(owners, stacked.data, stacked.shape[0])
    if (bad := (np.abs(sums - 1) > SUM_TOLERANCE)[row_of] & available).any():
        transposed = all(np.allclose(_square(matrix, size, asker).sum(axis=0), 1) for matrix in matrices)
        remedy = "The columns do, so transpose the matrices." if transposed else "Divide each row by its sum."
        raise DataError(
            f"{asker} need rows that sum to one, but they sum to {listing(np.round(sums[row_of][bad], 8), 3)} in "
            f"{grid.describe(bad)}. A row is today's state and a column tomorrow's. {remedy}"
        )
    weights = stacked.data / sums[owners]
    digests = np.zeros(stacked.shape[0], np.uint64)
    np.add.at(digests, owners, pd.util.hash_array(pd.util.hash_array(weights) + stacked.indices.astype(np.uint64)))
    _, first, same = np.unique(digests, return_index=True, return_inverse=True)
    return Law(variable, first[same][row_of], stacked.indptr, stacked.indices, weights)


def is_matrix(given: Any) -> bool:
    if sparse.issparse(given) or hasattr(given, "ndim"):
        return given.ndim == 2
    return isinstance(given, Sequence) and len(given) > 0 and not sparse.issparse(given[0]) and np.ndim(given[0]) == 1


def matrices_in(given: Any) -> list[Any]:
    """The matrices of transitions given for the whole state; none if they are given some other way."""
    parts = list(given.values()) if isinstance(given, Mapping) else given
    if is_matrix(parts):
        return [parts]
    is_list = hasattr(parts, "__len__") and not isinstance(parts, str)
    return list(parts) if is_list and all(is_matrix(part) for part in parts) else []


def _aligned(matrix: Any, labels: pd.Index, asker: str) -> Any:
    """A labelled table in the order of the grid."""
    if not isinstance(matrix, pd.DataFrame) or all(axis.equals(pd.RangeIndex(len(axis))) for axis in matrix.axes):
        return matrix
    places = [
        labels.get_indexer(axis) if labels.nlevels > 1 else find(axis.to_numpy(), np.array(labels.tolist()))
        for axis in matrix.axes
    ]
    if not all(np.array_equal(np.sort(own), np.arange(len(labels))) for own in places):
        raise DataError(
            f"{asker} are labelled {listing(matrix.index)} by {listing(matrix.columns)}, which are not the states "
            f"{listing(labels)}. Label them so, or pass .to_numpy() in that order."
        )
    return matrix.to_numpy()[np.ix_(*map(np.argsort, places))]


def _square(matrix: Any, size: int, asker: str) -> sparse.csr_array:
    try:
        matrix = matrix if sparse.issparse(matrix) else np.asarray(matrix, float)
    except (TypeError, ValueError):
        raise DataError(f"{asker} must be matrices of probabilities, not {type(matrix).__name__}.") from None
    if matrix.shape != (size, size):
        raise DataError(
            f"{asker} need matrices of shape {(size, size)}, a row and a column a state, not {matrix.shape}."
        )
    square = sparse.csr_array(matrix, dtype=float, copy=True)
    square.sum_duplicates()
    square.eliminate_zeros()
    return square
