"""The covariance of a GMM estimate, and draws from its asymptotic distribution."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from structural.errors import ConvergenceError, DataError, listing
from structural.inference.asymptotics import asymptotic_draws
from structural.inference.estimates import Estimates
from structural.inference.settings import Settings
from structural.markets.equations import least_squares
from structural.markets.gmm import Optimum
from structural.markets.moments import Moments
from structural.markets.specification import Specification
from structural.markets.starts import typical_sizes
from structural.numerics.linear import dependent_columns
from structural.results.result import Finding

# With symmetric nodes the moments have no slope in a spread of zero, so slopes are taken at least this far from it.
_SMALLEST_SPREAD = 0.02
# A spread within this many of its errors of zero has a variance within two of its own.
_NEAR_ZERO = 4.0
# Intervals stay the textbook ones unless leverage widens one of them by this factor.
_NOTICEABLE = 1.04


@dataclass(frozen=True)
class Linearisation:
    """The estimator near its estimate. `sensitivity` turns a change in the moments into minus the change in it.

    `hidden` is the part of the moments' covariance that the residuals do not show, where that matters.
    """

    optimum: Optimum
    lifted: np.ndarray
    values: np.ndarray
    jacobian: np.ndarray
    moment_covariance: np.ndarray
    sensitivity: np.ndarray
    corrected: np.ndarray | None = None
    hidden: np.ndarray | None = None

    @classmethod
    def of(cls, moments: Moments, optimum: Optimum) -> "Linearisation":
        layout, vector = moments.specification, optimum.vector
        if moments.groups <= layout.searched.size + moments.equations[0].endogenous.sum():
            raise DataError(f"{moments.groups} clusters are too few for clustered errors. Use finer clusters, or none.")
        values, covariance, lifted = moments.at(vector)[0], moments.covariance(vector), lift(moments, vector)
        jacobian = moments.at(lifted)[1]
        weighted = optimum.weights @ jacobian
        flat = (
            np.arange(layout.size)
            if not np.isfinite(weighted).all()
            else dependent_columns(weighted.T @ weighted, 1e-13)
        )
        if flat.size:
            raise ConvergenceError(
                f"The moments do not identify {listing([layout.names[place] for place in flat], 10)}, so there are no "
                "standard errors. Remove one of these parameters, or add instruments or micro moments that bear on it."
            )
        return cls(optimum, lifted, values, jacobian, covariance, least_squares(weighted, optimum.weights))

    @property
    def covariance(self) -> np.ndarray:
        plain = self.sensitivity @ self.moment_covariance @ self.sensitivity.T
        return plain if self.corrected is None else self.corrected

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @property
    def widened(self) -> np.ndarray:
        """The covariance behind draws and intervals."""
        return self.covariance + (0.0 if self.hidden is None else self.sensitivity @ self.hidden @ self.sensitivity.T)


def with_leverage(moments: Moments, local: Linearisation) -> Linearisation:
    """Residuals are smaller than errors, above all in the few rows whose extreme instruments reveal a taste's spread,
    and when fixed effects are many (Cribari-Neto 2004)."""
    if moments.clusters is not None:
        return local
    sides = list(zip(moments.equations, moments.errors(local.optimum.vector), strict=True))
    parts = np.hstack([own.basis * (error * np.sqrt(own.shrinkage**-2 - 1))[:, None] for own, error in sides])
    wider = dataclasses.replace(local, hidden=np.pad(parts.T @ parts, (0, moments.surveyed.size)))
    return wider if (np.diag(wider.widened) > (_NOTICEABLE * local.errors) ** 2).any() else local


def with_estimated_weights(moments: Moments, local: Linearisation, steps: int) -> Linearisation:
    """Errors that allow for two things: the weights depend on the estimate before them (Windmeijer 2005), and they are
    themselves noisy when moments are many for the clusters (Hwang and Sun 2018). Both make plain errors too small."""
    if (previous := local.optimum.previous) is None:
        return local
    weights, groups = local.optimum.weights, moments.by_group(previous)
    pull = (weights.T @ (weights @ local.values))[: groups.shape[1]]
    along = groups @ pull if moments.clusters is None else (groups @ pull)[moments.clusters]
    pulls = np.split(pull, np.cumsum([equation.basis.shape[1] for equation in moments.equations])[:-1])
    sides = list(zip(moments.equations, moments.error_slopes(local.lifted), pulls, strict=True))
    # The slope of `covariance @ pull` in each parameter, through each of the covariance's two factors.
    first = np.vstack([equation.basis.T @ (slopes * (along - along.mean())[:, None]) for equation, slopes, _ in sides])
    pulled = np.sum([slopes * (equation.basis @ own)[:, None] for equation, slopes, own in sides], axis=0)
    feedback = local.sensitivity[:, : pull.size] @ (
        first + groups.T @ moments.cluster_sums(pulled - pulled.mean(axis=0))
    )
    influence = least_squares(moments.first_weights @ local.jacobian, moments.first_weights)
    for _ in range(steps - 1):
        influence = local.sensitivity + feedback @ influence
    # The estimate has a t distribution with this much freedom, and is given that distribution's variance.
    freedom = moments.groups - 1 - (moments.count - previous.size)
    noise = (moments.groups + local.optimum.objective) / max(freedom - 2, 1)
    root = np.linalg.solve(weights.T, influence.T)
    return dataclasses.replace(local, corrected=noise * root.T @ root)


def lift(moments: Moments, vector: np.ndarray) -> np.ndarray:
    """The vector with every spread far enough from zero for the moments to have a slope in it."""
    places, lifted = moments.specification.places["sds"], vector.copy()
    if moments.specification.symmetric:
        least = _SMALLEST_SPREAD * typical_sizes(moments)[places]
        lifted[places] = np.copysign(np.maximum(np.abs(vector[places]), least), vector[places])
    return lifted


def asymptotic_estimates(
    layout: Specification, local: Linearisation, settings: Settings
) -> tuple[Estimates, np.ndarray, list[Finding]]:
    """The summary's rows, and `draws[chain, draw, :]` of the vector."""
    point, covariance, sds = local.optimum.vector, local.covariance, layout.places["sds"]
    rng, count = np.random.default_rng(settings.seed), settings.chains * settings.kept
    distance = np.abs(point[sds]) / local.errors[sds]
    near = (distance < _NEAR_ZERO) & layout.symmetric
    if near.any():
        draws = _draws_by_variance(layout, local, near, count, rng)
    else:
        draws = asymptotic_draws(point, local.widened, count, rng, layout.upper)
    draws = draws.reshape(settings.chains, settings.kept, -1)
    at_bound = point >= layout.upper
    estimates = Estimates.from_optimum(
        layout.variables, layout.report, point, covariance, draws, on_boundary=bool(at_bound.any())
    )
    findings = []
    if local.hidden is not None:
        widening = np.sqrt(np.diag(local.widened)) / local.errors
        estimates = dataclasses.replace(estimates, interval_error=estimates.draws.std(axis=(0, 1), ddof=1))
        findings.append(
            Finding(
                f"Intervals and draws are up to {widening.max() - 1:.0%} wider than std_error implies "
                f"({layout.names[widening.argmax()]!r}), to allow for influential rows and for the terms fitted."
            )
        )
    if near.any():
        # Delta-method errors of a spread grow without limit as it nears zero.
        vanishing = sds[distance < 1]
        unstable = np.isin(
            layout.reported, layout.places["spreads"] if layout.correlated and vanishing.size else vanishing
        )
        errors = np.where(unstable, estimates.draws.std(axis=(0, 1), ddof=1), estimates.std_error)
        redrawn = np.isin(layout.reported, layout.places["spreads"] if layout.correlated else sds[near])
        estimates = dataclasses.replace(estimates, std_error=errors, normal=estimates.normal & ~redrawn)
        names = listing([layout.names[place] for place in sds[near]])
        findings.append(Finding(f"{names} may be zero, so the draws and intervals are those of the variances."))
    return estimates, draws, findings


def _draws_by_variance(
    layout: Specification, local: Linearisation, near: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Near zero it is a variance whose estimate is normal, up to its bound, and not the spread (Ketz 2019)."""
    point, (rows, columns) = local.optimum.vector, layout.entries
    changed = layout.correlated | near[rows]
    places = layout.places["spreads"][changed]
    factor, units = layout.cholesky(local.lifted), layout.cholesky(np.eye(layout.size)[places])
    slopes = np.eye(layout.size)
    slopes[np.ix_(places, places)] = -(units @ factor.T + factor @ units.swapaxes(1, 2))[:, rows, columns][:, changed].T
    # Covariances are drawn with their signs reversed, so that zero is an upper bound of the variances.
    centre, upper, factor = point.copy(), layout.upper.copy(), layout.cholesky(point)
    centre[places], upper[np.intersect1d(places, layout.places["sds"])] = (
        -(factor @ factor.T)[rows, columns][changed],
        0.0,
    )
    draws = asymptotic_draws(centre, slopes @ local.widened @ slopes.T, count, rng, upper)
    signs = np.where(np.diag(factor) < 0, -1.0, 1.0)
    if not layout.correlated:
        draws[:, places] = signs[near] * np.sqrt(-draws[:, places])
        return draws
    scale = np.linalg.norm(layout.cholesky(local.lifted), axis=1)
    values, vectors = np.linalg.eigh(-layout.cholesky(draws) / np.outer(scale, scale))
    nearest = (vectors * np.maximum(values, 1e-10)[:, None]) @ vectors.swapaxes(1, 2)
    draws[:, places] = (scale[:, None] * np.linalg.cholesky(nearest) * signs)[:, rows, columns]
    return draws
