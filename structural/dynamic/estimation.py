"""Hand a dynamic model to the inference engine: nested fixed point, pseudo-likelihood, or posterior."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import numpy as np
from scipy.special import logit

from structural.dynamic.first_stage import FirstStage
from structural.dynamic.objective import Criterion, Given, Objective, constrain
from structural.dynamic.parameters import SHARES, Layout, Priors, Values, flatten, sample_parameters
from structural.dynamic.program import ModelData, dynamic_model
from structural.dynamic.ridge import along_ridge, ceiling, off_the_floor, set_apart
from structural.dynamic.specification import Tally
from structural.dynamic.starts import first_point
from structural.errors import ConvergenceError, DataError, listing, require_count, require_one_of
from structural.inference.asymptotics import asymptotic_draws
from structural.inference.chains import require_room_for_draws
from structural.inference.covariance import covariance_of, first_stage_covariance, inverse_information
from structural.inference.estimates import Estimates
from structural.inference.fits import posterior_findings
from structural.inference.mle import Optimum, maximize_likelihood
from structural.inference.nuts import Nuts
from structural.inference.program import Program
from structural.inference.settings import METHODS, Settings
from structural.inference.starts import Gaussian
from structural.inference.svi import fit_svi
from structural.numerics.compilation import compiled
from structural.numerics.linear import inverse_root
from structural.numerics.maximize import Maximum, maximize
from structural.numerics.precision import to_numpy
from structural.numerics.threads import progress_bar
from structural.results.result import Finding
from structural.storable import storable

_ENOUGH_UNITS = 30
_MAX_POLICY_STEPS = 200
# How far one more policy step may move the estimates, in standard errors.
_SETTLED = {"ccp": 0.25, "npl": 1e-7}


@storable
@dataclass(frozen=True)
class DynamicSettings(Settings):
    """The options of `Settings`, and these.

    Attributes:
        likelihood: For `"mle"`: `"two-step"` estimates the transitions first, and `"full"` with the rest.
        steps: For `"ccp"`: the number of policy steps; 1 is Hotz and Miller's estimator. Left out, further steps are
            taken while they move the estimates by over a quarter of a standard error.
    """

    likelihood: str | None = None
    steps: int | None = None
    methods: ClassVar[tuple[str, ...]] = (*METHODS, "ccp", "npl")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.likelihood is not None:
            require_one_of("likelihood", self.likelihood, ("two-step", "full"))
        if self.steps is not None:
            require_count("steps", self.steps, 1)
        for option, method in (("likelihood", "mle"), ("steps", "ccp")):
            if getattr(self, option) is not None and self.method != method:
                raise DataError(f"{option}= applies to method={method!r}, not to method={self.method!r}.")


@dataclass(frozen=True)
class Estimation:
    """`estimates` include the transition probabilities. `model_based` draws have the Hessian's spread."""

    estimates: Estimates
    findings: list[Finding]
    log_likelihood: float | None = None
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    model_based: np.ndarray | None = None


def by_likelihood(data: ModelData, tally: Tally, settings: DynamicSettings, start: Mapping[str, Any]) -> Estimation:
    specification, evidence, count = tally.specification, tally.specification.evidence, settings.chains * settings.kept
    priors, prior = data.priors, Program.of(sample_parameters, data.priors)
    require_room_for_draws(settings, prior.size)
    stage = None if settings.method == "mle" else FirstStage.of(tally)
    given = Given(log_policy=None if stage is None else np.stack([stage.as_policy(stage.log_policy)] * len(data.start)))
    if settings.likelihood != "full" and evidence.size:
        data, given = data._replace(priors=priors._replace(sticks=None)), given._replace(moves=evidence.frequencies)
    values_at = _constrainer(prior, priors, 1 + prior.size + count)
    objective = Objective(Criterion(Program.of(sample_parameters, data.priors)), data, tally, given)

    point, findings = first_point(objective, start, settings)
    optimum = _maximum(objective, point, settings) if stage is None else _iterate(objective, stage, point, settings)
    optimum = set_apart(optimum)
    covariance, inverse, notes = _covariances(objective, optimum, settings)
    point = np.append(optimum.maximum.point, [] if given.moves is None else logit(evidence.fractions))
    reference = values_at(point[None]) if specification.layout.types > 1 else {}

    def report(positions: np.ndarray) -> np.ndarray:
        values = specification.layout.sorted_types(values_at(positions), reference, may_switch=False)
        return flatten(values, specification.variables)

    rng = np.random.default_rng(settings.seed)
    drawn = [asymptotic_draws(point, own, count, rng) for own in (covariance, inverse)]
    if specification.layout.estimates_discount:
        drawn = along_ridge(objective, optimum.maximum, drawn, inverse, settings.progress)
    draws, at_top = drawn[0].reshape(settings.chains, settings.kept, -1), bool(optimum.maximum.at_bound.any())
    estimates = Estimates.from_optimum(specification.variables, report, point, covariance, draws, on_boundary=at_top)
    return Estimation(estimates, [*optimum.findings, *findings, *notes], optimum.maximum.value, {}, report(drawn[1]))


def by_posterior(data: ModelData, tally: Tally, settings: Settings, start: Mapping[str, Any]) -> Estimation:
    specification, prior = tally.specification, Program.of(sample_parameters, data.priors)
    require_room_for_draws(settings, prior.size)
    values_at = _constrainer(prior, data.priors, settings.chains * settings.kept)
    program, sampler = Program(dynamic_model, prior.sites), None
    if settings.method == "mcmc":
        sampler = Nuts(program, data, settings, whitened=True, borrows_slope=True, scalar=data.is_small)
    objective = Objective(Criterion(prior, with_prior=True), data, tally, Given())
    point, findings = first_point(objective, start, settings)
    with progress_bar("Finding the mode", None, settings.progress) as bar:
        mode = maximize(objective.curvature, point, max_iterations=200, on_iteration=bar.update)
    root, data = inverse_root(mode.information), jax.device_put(objective.data)
    if sampler is None:
        posterior = fit_svi(program, data, settings, mode.point, np.linalg.norm(root, axis=1))
    else:
        posterior = sampler.sample(data, Gaussian(mode.point, root), slope=objective.slope)
    values = values_at(posterior.positions.reshape(-1, prior.size))
    values = specification.layout.sorted_types(values, values_at(mode.point[None]), may_switch=True)
    draws = flatten(values, specification.variables).reshape(settings.chains, settings.kept, -1)
    estimates = Estimates.from_draws(specification.variables, draws)
    return Estimation(
        estimates, posterior_findings(posterior, estimates, settings) + findings, None, posterior.statistics
    )


def identification_findings(layout: Layout, estimates: Estimates) -> list[Finding]:
    """Weak identification that leaves the Hessian regular, but the intervals unreliable."""
    draws, problems = estimates.split(estimates.draws.reshape(-1, estimates.estimate.size)), []
    for pair in itertools.combinations(range(layout.types), 2):
        gaps = np.hstack(
            [np.diff(draws[name][:, pair], axis=1).reshape(len(draws[name]), -1) for name in layout.varying]
        )
        if (np.minimum((gaps > 0).mean(axis=0), (gaps < 0).mean(axis=0)) > 0.025).all():
            problems.append(f"The data do not tell types {pair[0]} and {pair[1]} apart. Use fewer types.")
    if layout.types > 1 and (np.quantile(draws[SHARES], 0.025, axis=0) < 1e-3).any():
        problems.append("A type's share may be zero, so its parameters are not pinned down. Use fewer types.")
    return [Finding(message, problem=True) for message in problems]


def _constrainer(prior: Program, priors: Priors, rows: int) -> Callable[[np.ndarray], Values]:
    """A function from up to `rows` unconstrained vectors to their values. It compiles while the search runs."""
    program = compiled(_constrain_rows, prior, np.zeros((rows, prior.size)), priors, scalar=True)

    def values_at(positions: np.ndarray) -> Values:
        values = to_numpy(program(np.resize(positions, (rows, prior.size)), priors))
        return {name: value[: len(positions)] for name, value in values.items()}

    return values_at


def _constrain_rows(prior: Program, positions: Any, priors: Priors) -> Values:
    return jax.vmap(lambda vector: constrain(prior, vector, priors))(positions)


def _maximum(objective: Objective, start: np.ndarray, settings: Settings) -> Optimum:
    """The checked maximum, with its derivatives taken at the point itself and not one step short of it."""
    optimum = maximize_likelihood(objective, start, objective.criterion.prior.names, settings, upper=ceiling(objective))
    value, _, information = objective.curvature(optimum.maximum.point)
    maximum = dataclasses.replace(optimum.maximum, value=value, information=information)
    return dataclasses.replace(optimum, maximum=maximum, products=objective.latest_products())


def _iterate(objective: Objective, stage: FirstStage, point: np.ndarray, settings: DynamicSettings) -> Optimum:
    """The pseudo-likelihood's maximum after its policy steps, with scores that allow for the first stage."""
    point, steps, moved = _take_policy_steps(objective, point, settings)
    optimum = _maximum(objective, point, settings)
    if settings.steps is None and not moved < _SETTLED[settings.method]:
        raise ConvergenceError(f"The policy steps have not settled after {steps} rounds. Use method='mle'.")
    # Each further step leaves only the square of the first stage's error, which no longer shows in the variance.
    if steps == 1 and objective.tally.specification.layout.types == 1:
        scores = objective.latest.scores + stage.influence(objective.latest.crossed.log_policy)
        optimum = dataclasses.replace(optimum, products=objective.products(scores))
    advice = " Leave steps= out, or use method='npl'." * (moved > 2 * _SETTLED["ccp"])
    message = (
        f"The first stage is a logit on polynomials of degree {stage.degree} in the state. After {steps} policy "
        f"step{'s' * (steps > 1)}, another would move the estimates by {moved:.2f} standard errors.{advice}"
    )
    problems = [finding for finding in optimum.findings if finding.problem]
    return dataclasses.replace(optimum, findings=(*problems, Finding(message, bool(advice))))


def _take_policy_steps(
    objective: Objective, point: np.ndarray, settings: DynamicSettings
) -> tuple[np.ndarray, int, float]:
    """Maximise, replace the policy by the best response to it, and repeat (Aguirregabiria and Mira 2002).

    Returns the estimates, the steps taken, and how many standard errors one more would move them.
    """

    def climb(start: np.ndarray) -> Maximum:
        return maximize(objective.curvature, off_the_floor(objective, start), upper=ceiling(objective))

    best, last = climb(point), settings.steps or _MAX_POLICY_STEPS
    with progress_bar("Policy steps", settings.steps, settings.progress) as bar:
        for steps in range(1, last + 1):
            followed = objective.given
            objective.given = followed._replace(log_policy=objective.evaluate(best.point).behaviour)
            after = climb(best.point)
            shift = after.point - best.point
            moved = float(np.sqrt(abs(shift @ after.information @ shift)))
            if steps == last or not after.converged or (settings.steps is None and moved < _SETTLED[settings.method]):
                break
            best = after
            bar.update()
    objective.given = followed
    return best.point, steps, moved


def _covariances(
    objective: Objective, optimum: Optimum, settings: Settings
) -> tuple[np.ndarray, np.ndarray, list[Finding]]:
    """The covariance of all coordinates, the model-based one, and how they were found.

    Choices and moves have uncorrelated scores, so the two stages are independent given the model.
    """
    free, evidence = optimum.maximum.point.size, objective.tally.specification.evidence
    # Given the model, a unit's scores are uncorrelated over time, so a few long histories need no clustering.
    kind = settings.covariance or ("hessian" if objective.units < max(_ENOUGH_UNITS, 2 * free) else None)
    own, findings = covariance_of(optimum, kind)
    inverse = inverse_information(optimum.maximum.information, np.zeros(free, bool))
    if objective.given.moves is None:
        return own, inverse, findings
    first_stage = evidence.covariance()
    crossed = objective.latest.crossed.moves * evidence.frequencies @ evidence.log_slopes()
    own, inverse = (np.pad(block, (0, evidence.size)) for block in (own, inverse))
    information = np.pad(np.hstack([optimum.maximum.information, -crossed]), ((0, evidence.size), (0, 0)))
    added = first_stage_covariance(information, np.arange(len(own)) >= free, first_stage)
    if settings.covariance not in ("hessian", "opg"):
        return (
            own + added,
            inverse + added,
            [*findings, Finding("They include the error of the estimated transitions.")],
        )
    rise = np.sqrt(1 + np.diag(added)[:free] / np.diag(own)[:free]) - 1
    worst = listing([objective.criterion.prior.names[rise.argmax()]])
    message = (
        f"They take the transitions as known; allowing for their error would raise that of {worst} by "
        f"{rise.max():.1%}. Leave covariance= out to include it."
    )
    own[free:, free:] = added[free:, free:]
    return own, inverse + added, [*findings, Finding(message, problem=bool(rise.max() > 0.05))]
