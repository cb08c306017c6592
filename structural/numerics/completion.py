"""Fill the unknown cells of a matrix that is row effects, column effects, a part of low rank, and noise."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from structural.errors import ConvergenceError

_STEPS = 2000


class Completion(NamedTuple):
    fitted: np.ndarray
    rank: int


def additive_fit(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Least squares of the known cells on row and column effects."""
    if values.shape[1] > len(values):
        return additive_fit(values.T, known.T).T
    counts, values = np.maximum(known.sum(axis=1), 1), np.where(known, values, 0.0)
    shares, means = known / counts[:, None], values.sum(axis=1) / counts
    system = np.diag(known.sum(axis=0) + 1e-9) - shares.T @ known
    columns = np.linalg.solve(system + 1.0, values.sum(axis=0) - means @ known)
    return (means - shares @ columns)[:, None] + columns


def largest_singular_value(values: np.ndarray, known: np.ndarray) -> float:
    """The penalty above which the part of low rank is zero."""
    return float(np.linalg.norm(np.where(known, values - additive_fit(values, known), 0.0), 2))


def complete(
    values: np.ndarray, known: np.ndarray, penalty: float, debias: bool, start: np.ndarray | None = None
) -> Completion:
    """Minimise half the squared error in the known cells, plus `penalty` times the nuclear norm of the low-rank part.

    That takes `penalty` off each singular value `s`. With `debias`, only `penalty^4 / s^3` is taken off, which leaves
    strong factors nearly whole. Given the unknown cells the fit is closed-form and its loss smooth, so L-BFGS searches
    over those cells. From a `start` the search is rough, as suits a path of penalties.
    """
    if values.shape[1] > len(values):
        found = complete(values.T, known.T, penalty, debias, None if start is None else start.T)
        return Completion(found.fitted.T, found.rank)
    base = additive_fit(values, known) if start is None else start
    filled, unknown = np.ascontiguousarray(np.where(known, values, base) / penalty), np.flatnonzero(~known)

    def objective(cells: np.ndarray) -> tuple[float, np.ndarray]:
        filled.flat[unknown] = cells
        loss, residuals, _ = _shrink(filled, debias)
        return loss, residuals.flat[unknown]

    if unknown.size:
        options = {"maxiter": _STEPS, "ftol": 1e-13, "gtol": 1e-3 if start is not None else 1e-6}
        search = minimize(objective, filled.flat[unknown], jac=True, method="L-BFGS-B", options=options)
        if np.abs(search.jac).max() > 1e-2:
            raise ConvergenceError("The matrix could not be completed. Raise penalty=, or drop units with few periods.")
        filled.flat[unknown] = search.x
    _, residuals, rank = _shrink(filled, debias)
    return Completion(penalty * (filled - residuals), rank)


def _shrink(filled: np.ndarray, debias: bool) -> tuple[float, np.ndarray, int]:
    """The loss, residuals and rank of a full matrix under a penalty of one."""
    centred = filled - filled.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    squares, vectors = np.linalg.eigh(centred.T @ centred)
    strong = squares > 1
    sizes, vectors = np.sqrt(squares[strong]), vectors[:, strong]
    loss = squares[~strong].sum() / 2 + np.sum(1 - sizes**-2 / 2 if debias else sizes - 0.5)
    kept = 1 - (sizes**-4 if debias else 1 / sizes)
    return float(loss), centred - (centred @ vectors * kept) @ vectors.T, int(strong.sum())
