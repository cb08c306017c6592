"""Hand a choice model to the inference engine: by maximum likelihood, or for its posterior."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.choice.cases import CaseLikelihood
from structural.choice.findings import nest_findings, panel_findings
from structural.choice.hierarchy import ChoiceHierarchy, Panel
from structural.choice.priors import Priors, sample_parameters
from structural.choice.problem import Problem
from structural.choice.program import ModelData, choice_model
from structural.choice.simulated import SimulatedTerms, UserBlock, simulation_mean_square, user_blocks
from structural.choice.starts import from_pooled_logit, neutral_point, pooled_logit, rough_maximum, unconstrained_start
from structural.distributed.pooling import anywhere
from structural.inference.asymptotics import asymptotic_draws
from structural.inference.chains import require_room_for_draws
from structural.inference.covariance import covariance_of, first_stage_covariance, inverse_information
from structural.inference.estimates import Estimates
from structural.inference.fits import posterior_findings
from structural.inference.hierarchical import sample_hierarchy
from structural.inference.likelihood import AutodiffTerms, Likelihood
from structural.inference.mle import maximize_likelihood
from structural.inference.nuts import sample_nuts
from structural.inference.program import Program
from structural.inference.sampling import Sample
from structural.inference.settings import Settings
from structural.inference.starts import Gaussian, finite_start, has_finite_slope, laplace, posterior_slope
from structural.inference.svi import fit_svi
from structural.numerics.batches import map_draws
from structural.numerics.precision import to_device
from structural.results.result import Finding

_MAX_SIMULATION_ERROR = 0.5


@dataclass(frozen=True)
class Solution:
    """The parameter vector's point value and `draws[chain, draw, :]`, and everything reported about them."""

    point: np.ndarray
    draws: np.ndarray
    estimates: Estimates
    findings: list[Finding]
    log_likelihood: float | None = None
    statistics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    simulation_error: np.ndarray | None = None
    hessian_draws: np.ndarray | None = None


def by_likelihood(
    problem: Problem, settings: Settings, start: Mapping[str, float], clusters: tuple[Any, Any], simulations: int
) -> Solution:
    specification, layout = problem.specification, problem.specification.layout
    spread = problem.checked_spread(has_priors=False)
    require_room_for_draws(settings, layout.size)
    first = specification.vector(start, "start=", neutral_point(problem, spread))
    sample = Sample(problem.scaled_weights, problem.weight_scale, problem.data.weights_are_counts, *clusters)
    metric = None
    if layout.tastes is None:
        many = bool(anywhere(len(problem.blocks[0]) > 16))
        likelihood = Likelihood(
            AutodiffTerms(CaseLikelihood(layout)), *problem.blocks, layout.size, slopes=many, sample=sample
        )
        if not start:
            first, metric = rough_maximum(problem, likelihood, first)
    else:
        blocks, counts = _user_blocks(problem, simulations, settings.seed, whole=False)
        pooled = pooled_logit(problem)
        likelihood = Likelihood(SimulatedTerms(layout), blocks, counts, layout.size, slopes=True, sample=sample)
        first = specification.vector(start, "start=", from_pooled_logit(problem, pooled, spread))
        metric = likelihood.outer_product(first) if likelihood.units > 2 * layout.size else None

    optimum = maximize_likelihood(
        likelihood, first, specification.names, settings, metric=metric, upper=layout.upper, held=layout.held
    )
    point, information = optimum.maximum.point, optimum.maximum.information
    covariance, findings = covariance_of(optimum, settings.covariance, layout.held)
    if (first_stage := specification.design.first_stage) is not None:
        error = point[layout.control] ** 2 * np.array(first_stage.covariance)
        covariance += first_stage_covariance(information, layout.held, error)
    rng = np.random.default_rng(settings.seed)
    draws = asymptotic_draws(point, covariance, settings.chains * settings.kept, rng, layout.upper)
    draws = draws.reshape(settings.chains, settings.kept, -1)
    at_bound = optimum.maximum.at_bound
    estimates = Estimates.from_optimum(
        specification.variables, specification.report, point, covariance, draws, on_boundary=bool(at_bound.any())
    )
    findings = [*optimum.findings, *findings, *nest_findings(problem, point, at_bound)]
    solution = Solution(point, draws, estimates, findings, optimum.maximum.value * problem.weight_scale)
    inverse = inverse_information(information, layout.held)
    hessian_draws = asymptotic_draws(point, inverse, settings.chains * settings.kept, rng, layout.upper)
    solution = dataclasses.replace(solution, hessian_draws=hessian_draws)
    if layout.tastes is None:
        return solution
    return _with_simulation_error(solution, problem, blocks, inverse, settings.seed)


def by_posterior(problem: Problem, settings: Settings, replaced: Mapping[str, Any], simulations: int) -> Solution:
    specification, layout = problem.specification, problem.specification.layout
    spread = problem.checked_spread(has_priors=True)
    priors = to_device(problem.priors(replaced, spread))
    prior = Program.of(sample_parameters, priors)
    weights = problem.scaled_weights
    # A weight multiplies a user's integrated log-likelihood, which a sampler of their tastes cannot express.
    integrated = layout.tastes is not None and (
        settings.method == "svi" or (weights is not None and not np.allclose(weights, 1.0))
    )
    blocks = _user_blocks(problem, simulations, settings.seed, whole=True)[0] if integrated else []
    first = neutral_point(problem, spread)
    if layout.tastes is not None:
        first = from_pooled_logit(problem, pooled_logit(problem), spread)
    start, scale = unconstrained_start(problem, prior, priors, first, spread)

    if layout.tastes is not None and not integrated:
        panel = to_device(Panel.of(layout, problem.strips, problem.demographics))._replace(priors=priors)
        users = np.repeat(first[list(layout.tastes.columns), None], problem.demographics.shape[1], axis=1)
        guess = Gaussian(start, np.diag(scale))
        posterior = sample_hierarchy(ChoiceHierarchy(layout, prior), panel, settings, guess, users)
    else:
        data = ModelData(priors, simulated=blocks[0]) if integrated else ModelData(priors, problem.cases)
        program = Program(choice_model, prior.sites)
        if settings.method == "svi":
            posterior = fit_svi(program, data, settings, start, scale)
        else:
            slope = posterior_slope(program, data)
            start = finite_start(has_finite_slope(slope), start, np.random.default_rng(settings.seed))
            posterior = sample_nuts(program, data, settings, laplace(slope, start, scale, settings.progress))

    flat = map_draws(_parameters, prior, posterior.positions.reshape(-1, prior.size), priors)
    shape = (settings.chains, settings.kept, -1)
    estimates = Estimates.from_draws(specification.variables, specification.report(flat).reshape(shape))
    means = dict(zip(estimates.rows, estimates.estimate, strict=True))
    point = specification.vector(means, "The posterior mean")
    findings = posterior_findings(posterior, estimates, settings)
    if layout.upper is not None:
        findings += nest_findings(problem, point, (flat > np.log(0.95)).mean(axis=0) * np.isfinite(layout.upper) > 0.5)
    else:
        findings += nest_findings(problem, point, np.zeros(layout.size, bool))
    if layout.tastes is None and problem.data.user_of_case is not None:
        findings += panel_findings(problem, point)
    solution = Solution(point, flat.reshape(shape), estimates, findings, statistics=posterior.statistics)
    if integrated:
        return _with_simulation_error(solution, problem, blocks, np.atleast_2d(np.cov(flat.T)), settings.seed)
    return solution


def _parameters(prior: Program, position: Any, priors: Priors) -> Any:
    return prior.constrain(position, priors)["parameters"]


def _user_blocks(problem: Problem, simulations: int, seed: int, *, whole: bool) -> tuple[list[UserBlock], list[int]]:
    weights = np.ones(problem.demographics.shape[1]) if problem.scaled_weights is None else problem.scaled_weights
    layout, places = problem.specification.layout, problem.places
    return user_blocks(
        layout, problem.strips, problem.demographics, weights, simulations, seed, whole=whole, places=places
    )


def _with_simulation_error(
    solution: Solution, problem: Problem, blocks: list[UserBlock], response: np.ndarray, seed: int
) -> Solution:
    specification, estimates = problem.specification, solution.estimates
    mean_square = simulation_mean_square(
        specification.layout, solution.point, blocks, response, seed, problem.user_places
    )
    errors = Estimates.from_optimum(
        specification.variables, specification.report, solution.point, mean_square, solution.point[None, None]
    ).std_error
    relative = errors / np.maximum(estimates.std_error, 1e-300)
    worst, simulations = int(relative.argmax()), blocks[0].nodes.shape[2]
    message = (
        f"With {simulations:,} simulations per user, simulation error is up to {relative[worst]:.2f} standard errors "
        f"({estimates.rows[worst]!r})."
    )
    if too_large := bool(relative[worst] > _MAX_SIMULATION_ERROR):
        message += " Raise simulations=, or use method='mcmc', which has none."
    findings = [*solution.findings, Finding(message, too_large)]
    return dataclasses.replace(solution, findings=findings, simulation_error=errors)
