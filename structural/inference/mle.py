"""Maximum likelihood, with checks that the maximum exists and is unique."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from structural.errors import ConvergenceError, listing
from structural.inference.sampling import Sample, ScoreProducts
from structural.inference.settings import Settings
from structural.numerics.linear import dependent_columns
from structural.numerics.maximize import Maximum, maximize
from structural.numerics.threads import progress_bar
from structural.results.result import Finding

_USE_A_PRIOR = "or give them a prior and fit with method='mcmc' or method='svi'"


class Climbable(Protocol):
    """What the search needs of a log-likelihood. `Likelihood` is the usual one."""

    @property
    def has_slope(self) -> bool: ...

    @property
    def sample(self) -> Sample: ...

    @property
    def units(self) -> int: ...

    def slope(self, point: np.ndarray) -> tuple[float, np.ndarray]: ...

    def curvature(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]: ...

    def latest_products(self) -> ScoreProducts: ...


@dataclass(frozen=True)
class Optimum:
    """A checked maximum, with what its covariance needs."""

    maximum: Maximum
    products: ScoreProducts
    sample: Sample
    units: int
    findings: tuple[Finding, ...]


def maximize_likelihood(
    likelihood: Climbable,
    start: np.ndarray,
    names: Sequence[str],
    settings: Settings,
    *,
    metric: np.ndarray | None = None,
    upper: np.ndarray | None = None,
    held: np.ndarray | None = None,
) -> Optimum:
    """Climb from `start`. Raises a `ConvergenceError` that names any parameter that the data do not pin down."""
    held = np.zeros(start.size, bool) if held is None else held
    with progress_bar("Maximising the likelihood", None, settings.progress) as bar:
        maximum = maximize(
            likelihood.curvature,
            start,
            slope=likelihood.slope if likelihood.has_slope else None,
            metric=metric,
            upper=upper,
            held=held,
            max_iterations=settings.max_steps or 500,
            on_iteration=bar.update,
        )
    if not np.isfinite([maximum.value, maximum.information.sum()]).all():
        raise ConvergenceError("The likelihood is not finite at the starting values. Give others with start=.")
    if not maximum.converged:
        maximum = dataclasses.replace(maximum, information=likelihood.curvature(maximum.point)[2])
    products = likelihood.latest_products()
    labels, free = np.asarray(names), ~(held | maximum.at_bound)
    if maximum.converged or settings.max_steps is None:
        step = maximum.last_step
        # On the way to infinity the curvature collapses. If it has not, the extra pass over the data is spared.
        if metric is None or step @ maximum.information @ step < 0.1 * (step @ metric @ step):
            _require_peak(likelihood, maximum, labels, upper)
        _require_curvature(maximum.information[np.ix_(free, free)], labels[free])
    if maximum.converged:
        findings = [Finding(f"The optimiser converged in {maximum.iterations} iterations, at a strict maximum.")]
    else:
        message = (
            f"The optimiser has not converged after {maximum.iterations} iterations, so these are not the "
            "maximum-likelihood estimates. Raise max_steps=, try other start= values, or simplify the model."
        )
        findings = [Finding(message, problem=True)]
    return Optimum(maximum, products, likelihood.sample, likelihood.units, tuple(findings))


def _require_curvature(information: np.ndarray, names: np.ndarray) -> None:
    if (flat := dependent_columns(information, 1e-10)).size:
        raise ConvergenceError(
            f"The Hessian is singular: the data do not identify {listing(names[flat], 10)}, so there are no "
            f"standard errors. Remove one of these parameters, {_USE_A_PRIOR}."
        )


def _require_peak(likelihood: Climbable, maximum: Maximum, names: np.ndarray, upper: np.ndarray | None) -> None:
    """One standard error further along the last step, a real peak has fallen by about a half.

    If the likelihood has not fallen at all, the search stopped only because it had become flat on its way to infinity.
    """
    step = maximum.last_step
    length = np.sqrt(abs(step @ maximum.information @ step))
    if not length > 0:
        return
    beyond = maximum.point + step / length
    if (upper is not None and (beyond > upper).any()) or not likelihood.slope(beyond)[0] > maximum.value - 1e-3:
        return
    reach = np.abs(step) * np.sqrt(np.abs(np.diag(maximum.information)))
    raise ConvergenceError(
        f"The likelihood has no maximum: it keeps rising as {listing(names[reach > 0.05 * reach.max()], 10)} "
        "move towards infinity or the edge of their range, as when variables predict the outcome perfectly. "
        f"Remove one of them, {_USE_A_PRIOR}."
    )
