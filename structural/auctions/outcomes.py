"""Turning solved draws into an `Outcome`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from structural.errors import ConvergenceError
from structural.results.outcome import ALL, Quantity
from structural.results.result import Finding, Result


def paired(before: np.ndarray, after: np.ndarray, solved: np.ndarray, items: Sequence[Any] = ALL) -> Quantity:
    """From values by draw, or by draw and item."""
    worlds = np.stack([before, after, after - before], axis=1).reshape(solved.size, 1, 3, -1)
    return Quantity(tuple(items), np.where(solved[:, None, None, None], worlds, np.nan))


def equilibrium_finding(solved: np.ndarray, regret: np.ndarray, remedy: str) -> Finding:
    """`regret` is the share of their profit that bidders could add by deviating."""
    if not solved.any():
        raise ConvergenceError(
            f"No equilibrium was found: at every candidate, some bidder gains by deviating. {remedy}"
        )
    if solved.all():
        return Finding(
            f"Every equilibrium passed a check of best responses: deviating gains at most {max(regret.max(), 0):.2%}."
        )
    message = (
        f"{(~solved).sum():,} of {solved.size:,} draws have no equilibrium that passes a check of best responses. "
        f"They are marked in `converged`, and the summary rests on the others. {remedy}"
    )
    return Finding(message, problem=bool(solved.mean() < 0.99))


def problems_of(fit: Result) -> tuple[Finding, ...]:
    return tuple(finding for finding in fit.findings if finding.problem)
