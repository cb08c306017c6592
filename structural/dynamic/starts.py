"""Where the search begins. A mixture of types has several peaks, so it is begun in several places."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro.distributions import constraints
from scipy.special import logit

from structural.dynamic.objective import Objective
from structural.dynamic.parameters import DISCOUNT, SHARES, Priors, require_discount
from structural.errors import ConvergenceError, DataError
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.inference.starts import finite_start, has_finite_slope
from structural.numerics.compilation import compiled
from structural.numerics.linear import inverse_root
from structural.numerics.maximize import maximize
from structural.numerics.precision import to_device
from structural.numerics.threads import progress_bar
from structural.results.result import Finding

_STARTS = 8


def first_point(objective: Objective, start: Mapping[str, Any], settings: Settings) -> tuple[np.ndarray, list[Finding]]:
    """The coordinates at `start`. Others begin at their prior's centre or mid-range, and moves at their frequencies."""
    prior, priors = objective.criterion.prior, objective.data.priors
    point = prior.spread(lambda site: _centre(priors.by_name.get(site.name), site.shape))
    if priors.sticks is not None:
        fractions = objective.tally.specification.evidence.fractions
        point[-fractions.size :] = logit(fractions)
    if start:
        point = unconstrained(prior, priors, start, "start=", point)
    rng = np.random.default_rng(settings.seed)
    try:
        point = finite_start(has_finite_slope(lambda point: objective.curvature(point)[:2]), point, rng)
    except ConvergenceError:
        raise ConvergenceError(
            "The Bellman equation has no finite solution at any of 100 starting values. Check that utility is finite "
            "wherever an action is available; rule the others out with available=."
        ) from None
    if priors.layout.types == 1 or any(key.partition("[")[0] in priors.layout.varying for key in start):
        return point, []
    return _best_of_several(objective, point, rng, settings)


def unconstrained(prior: Program, priors: Priors, given: Any, asker: str, point: np.ndarray) -> np.ndarray:
    """`point` with the `given` parameters put in."""
    values = priors.layout.checked(given, asker, complete=False)
    values = to_device({name: value for name, value in values.items() if not np.isnan(value).all()})
    if DISCOUNT in values:
        require_discount(np.asarray(values[DISCOUNT]), f"{DISCOUNT} in {asker}")
    found = np.asarray(compiled(Program.unconstrain, prior, values, priors)(values, priors))
    named = prior.spread(lambda site: site.name in values)
    if not np.isfinite(found[named]).all():
        raise DataError(f"{asker} must give all of a parameter's entries, inside the support of its prior.")
    return np.where(named, found, point)


def _centre(prior: Any, shape: tuple[int, ...]) -> np.ndarray:
    is_real = prior is not None and isinstance(prior.support, type(constraints.real))
    return np.broadcast_to(np.asarray(getattr(prior, "loc", 0.0) if is_real else 0.0, float), shape)


def _best_of_several(
    objective: Objective, point: np.ndarray, rng: np.random.Generator, settings: Settings
) -> tuple[np.ndarray, list[Finding]]:
    """Fit one pooled type, then split it in random directions, each on the scale of one unit's uncertainty."""
    layout, tie, varying = objective.data.priors.layout, *_ties(objective)

    def pooled(shift: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, information = objective.curvature(point + tie @ shift)
        return value, tie.T @ gradient, tie.T @ information @ tie

    with progress_bar("Trying starting values", _STARTS, settings.progress) as bar:
        one = maximize(pooled, np.zeros(tie.shape[1]), max_iterations=50)
        centre, peaks = point + tie @ one.point, []
        own = tie[varying].any(axis=0)
        spread = inverse_root(one.information[np.ix_(own, own)] / objective.units)
        for scale in np.resize([1.0, 0.4, 2.0], _STARTS):
            start = centre.copy()
            moves = scale * spread @ rng.standard_normal((len(spread), layout.types))
            columns = tie[varying][:, own].argmax(axis=1)
            start[varying] += moves[columns, _occurrence(columns)]
            peaks.append(maximize(objective.curvature, start, max_iterations=100))
            bar.update()
    values = np.nan_to_num([peak.value for peak in peaks], nan=-np.inf)
    agreeing = int((values > values.max() - 1e-3).sum())
    message = f"{agreeing} of {_STARTS} starting points reached the highest peak."
    advice = " A higher one may exist: try another seed=, or fewer types." * (agreeing == 1)
    return peaks[values.argmax()].point, [Finding(message + advice, problem=agreeing == 1)]


def _ties(objective: Objective) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that copies pooled coordinates to every type, leaving shares and moves out; and which rows vary."""
    layout = objective.data.priors.layout
    pooled, known = [], {variable.name for variable in layout.variables} - {SHARES}
    for site in objective.criterion.prior.sites:
        size = site.size // (layout.types if site.name in layout.varying else 1)
        pooled += [(site.name, index % size) if site.name in known else None for index in range(site.size)]
    columns = [key for key in dict.fromkeys(pooled) if key is not None]
    tie = np.array([[key == column for column in columns] for key in pooled], float)
    return tie, tie @ (tie.sum(axis=0) > 1) > 0


def _occurrence(labels: np.ndarray) -> np.ndarray:
    """How many times each label has appeared before."""
    return np.tril(labels[:, None] == labels, -1).sum(axis=1)
