"""Starting values for fitting a choice model."""

import dataclasses

import numpy as np

from structural.choice.cases import CaseLikelihood
from structural.choice.priors import Priors, site_values, typical_sizes
from structural.choice.problem import Problem
from structural.distributed.calls import total
from structural.inference.likelihood import AutodiffTerms, Likelihood
from structural.inference.program import Program
from structural.numerics.compilation import compiled
from structural.numerics.maximize import maximize


def neutral_point(problem: Problem, spread: np.ndarray) -> np.ndarray:
    """No effects, nests a little short of plain logit, and tastes with a moderate, uncorrelated spread."""
    layout = problem.specification.layout
    point = np.zeros(layout.size)
    if layout.nests is not None:
        point[layout.coefficients :] = np.log(0.8)
    if layout.tastes is not None:
        rows, columns = layout.tastes.entries
        sizes = typical_sizes(problem.specification, spread, problem.demographics)
        point[-rows.size :] = 0.5 * (rows == columns) * sizes[-rows.size :]
    return point


def rough_maximum(problem: Problem, likelihood: Likelihood, first: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """A start near the top: with the nests held, since they mean nothing at zero utility; on a sample, if large."""
    layout = problem.specification.layout
    if layout.nests is None and not likelihood.has_slope:
        return first, None
    step = 16 if likelihood.has_slope else 1
    sample = likelihood.every(step)
    held = layout.held | (np.arange(layout.size) >= layout.coefficients)
    rough = maximize(sample.curvature, first, held=held, max_iterations=5)
    trusted = layout.nests is None and np.linalg.eigvalsh(rough.information[np.ix_(~held, ~held)])[0] > 0
    return rough.point, rough.information * likelihood.units / sample.units if trusted else None


def pooled_logit(problem: Problem) -> Likelihood:
    layout = dataclasses.replace(problem.specification.layout, tastes=None)
    return Likelihood(AutodiffTerms(CaseLikelihood(layout)), *problem.blocks, layout.size)


def from_pooled_logit(problem: Problem, pooled: Likelihood, spread: np.ndarray) -> np.ndarray:
    layout = problem.specification.layout
    size, point = layout.coefficients, neutral_point(problem, spread)
    # A light ridge keeps the start finite when only the priors identify the model.
    ridge = 0.04 * spread**2

    def curvature(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, information = pooled.curvature(coefficients)
        return value - ridge @ coefficients**2 / 2, gradient - ridge * coefficients, information + np.diag(ridge)

    point[:size] = maximize(curvature, np.zeros(size), held=layout.held[:size], max_iterations=5).point
    for column, sign in zip(layout.random.columns, layout.random.signs, strict=True):
        if sign:
            point[column] = np.log(max(sign * point[column], 0.05 / spread[column]))
    return point


def unconstrained_start(
    problem: Problem, prior: Program, priors: Priors, point: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`point` in the sampler's coordinates, and a rough posterior spread of each, from how far a small change goes."""
    specification = problem.specification
    values = specification.interpretable(point[None])[0]
    units = total(problem.demographics.shape[1] if specification.layout.tastes else len(problem.data.cases))
    nudge = 1e-6 * typical_sizes(specification, spread, problem.demographics)
    here, nearby = (site_values(priors, at) for at in (values, values + nudge))
    unconstrain = compiled(Program.unconstrain, prior, here, priors)
    start, moved = (np.asarray(unconstrain(at, priors)) for at in (here, nearby))
    # A value outside a replaced prior's support has no coordinate; zero is the middle of that support.
    scale = np.abs(moved - start) * 1e6
    scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1.0) / np.sqrt(units)
    return np.where(np.isfinite(start), start, 0.0), scale
