"""From moments to estimates and draws, by GMM, MCMC or SVI."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from structural.errors import DataError, require_count
from structural.inference.chains import require_room_for_draws
from structural.inference.estimates import Estimates
from structural.inference.fits import posterior_findings
from structural.inference.nuts import sample_nuts
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.inference.starts import finite_start, has_finite_slope, laplace, posterior_slope
from structural.inference.svi import fit_svi
from structural.markets import posterior
from structural.markets.binding import build_markets, specify
from structural.markets.data import MarketData
from structural.markets.equations import least_squares
from structural.markets.gmm import minimise, next_weights
from structural.markets.moments import Moments
from structural.markets.outcomes import Inverter
from structural.markets.starts import starting_points, typical_sizes
from structural.markets.uncertainty import Linearisation, with_estimated_weights, with_leverage
from structural.numerics.batches import map_draws
from structural.numerics.compilation import compiled
from structural.numerics.precision import to_device
from structural.results.result import Finding
from structural.storable import storable

if TYPE_CHECKING:
    from structural.markets.models import BLP

# How far, in standard errors, a finer integration rule may move an estimate before the rule is replaced or warned of.
_REFINE_ABOVE, _WARN_ABOVE, _REFINEMENTS = 0.25, 0.5, 2


@storable
@dataclass(frozen=True)
class GMMSettings(Settings):
    """`Settings`, with those of the GMM estimate that every method of `BLP` starts from.

    Attributes:
        steps: 1 weights the moments as 2SLS does, 2 by their covariance at that estimate, and more iterate. 0 keeps
            the tastes at `start`.
        starts: How many points to search from. Left out, it is 1 with `start=`, and otherwise 4.
        small_sample: Whether errors and the overidentification test allow for the weights having been estimated. Left
            out, they do with clusters, or with fewer than 50 rows for each moment that is spare. Intervals also allow
            for influential rows, unless it is False, or is left out of a fit with under two steps.
    """

    steps: int = 2
    starts: int | None = None
    small_sample: bool | None = None
    methods: ClassVar[tuple[str, ...]] = ("gmm", "mcmc", "svi")

    def __post_init__(self) -> None:
        if self.covariance is not None:
            raise DataError("Errors are always robust here. To cluster them, pass cluster= instead of covariance=.")
        super().__post_init__()
        require_count("steps", self.steps, 0 if self.method == "gmm" else 1)
        if self.starts is not None:
            require_count("starts", self.starts, 1)

    @property
    def allows_for_leverage(self) -> bool:
        return self.steps > 1 if self.small_sample is None else self.small_sample

    def is_small_sample(self, moments: Moments) -> bool:
        if self.small_sample is not None:
            return self.small_sample
        return moments.clusters is not None or moments.groups < 50 * (moments.count - moments.specification.size)


def by_moments(
    model: "BLP", data: MarketData, settings: GMMSettings, start: Mapping[str, float] | None
) -> tuple[Moments, Linearisation, list[Finding]]:
    """The GMM estimate. Nodes that the user left to the default are refined until they make little difference."""
    specification, refinements = specify(model, data), _REFINEMENTS * (data.integration is None) * (settings.steps > 0)
    moments = Moments(model, specification, data)
    require_room_for_draws(settings, specification.size)
    count = settings.starts or (4 if start is None and specification.tastes else 1)
    points, searches = starting_points(moments, start, count, settings.seed), []  # type: ignore[var-annotated]
    while True:
        finer = None
        if moments.agents.finer_rule is not None:
            finer_data = dataclasses.replace(data, integration=moments.agents.finer_rule)
            finer = Inverter(moments.outcomes, build_markets(model, specification, finer_data, estimating=True)[0])
        optimum = minimise(moments, points, settings.steps, settings.max_steps or 200, settings.progress)
        local, searches = Linearisation.of(moments, optimum), searches or list(optimum.findings[:-1])
        findings = [*searches, *optimum.findings[-1:]]
        if settings.is_small_sample(moments):
            local = with_estimated_weights(moments, local, settings.steps)
        if settings.allows_for_leverage:
            local = with_leverage(moments, local)
        if finer is None:
            return moments, local, findings
        shifts = np.abs(local.sensitivity @ (moments.at(optimum.vector, finer)[0] - local.values)) / local.errors
        if shifts.max() <= _REFINE_ABOVE or not refinements:
            return moments, local, [*findings, _integration_finding(moments, np.nan_to_num(shifts, nan=np.inf))]
        moments, points, refinements = Moments(model, specification, finer_data), [optimum.vector], refinements - 1


def model_data(moments: Moments, local: Linearisation, priors: Mapping[str, Any]) -> posterior.ModelData:
    """The efficient weights, lowered by one factor if errors that allow for their being estimated are wider."""
    weights = next_weights(moments, local.optimum.vector, local.hidden)
    if local.corrected is not None:
        implied = np.linalg.norm(least_squares(weights @ local.jacobian, np.eye(len(weights))), axis=1)
        weights = weights / max(1.0, np.sqrt(np.mean(np.diag(local.widened) / implied**2)))
    return posterior.prepare(moments, weights, priors)


def by_posterior(
    moments: Moments, local: Linearisation, settings: GMMSettings, priors: Mapping[str, Any]
) -> tuple[Estimates, np.ndarray, dict[str, np.ndarray], list[Finding]]:
    """The summary's rows, `draws[chain, draw, :]` of the vector, the sampler's statistics, and findings."""
    layout, prepared = moments.specification, model_data(moments, local, priors)
    data, sizes = to_device(prepared), typical_sizes(moments)
    program = Program.of(posterior.share_model, data)
    slope = posterior_slope(program, data)
    values = posterior.site_values(prepared, local.optimum.vector, 0.1 * sizes)
    start = np.asarray(compiled(Program.unconstrain, program, values, data)(values, data))
    start = finite_start(has_finite_slope(slope), start, np.random.default_rng(settings.seed))
    errors = {
        name: min(local.errors[place], sizes[place])
        for name, place in prepared.sites
        if _is_unbounded(prepared.priors[name])
    }
    scale = program.spread(lambda site: errors.get(site.name, 1.0 if site.name == "linear_noise" else 0.1))
    if settings.method == "svi":
        found = fit_svi(program, data, settings, start, scale)
    else:
        found = sample_nuts(program, data, settings, laplace(slope, start, scale, settings.progress))
    flat = map_draws(_parameters, program, found.positions.reshape(-1, program.size), data, progress=settings.progress)
    shape = (settings.chains, settings.kept, -1)
    estimates = Estimates.from_draws(layout.variables, layout.report(flat).reshape(shape))
    return estimates, flat.reshape(shape), found.statistics, posterior_findings(found, estimates, settings)


def _is_unbounded(prior: Any) -> bool:
    return not (hasattr(prior.support, "lower_bound") or hasattr(prior.support, "upper_bound"))


def _parameters(program: Program, position: Any, data: posterior.ModelData) -> Any:
    return program.constrain(position, data)["parameters"]


def _integration_finding(moments: Moments, shifts: np.ndarray) -> Finding:
    message = (
        f"Tastes are integrated by {moments.agents.rule}. A finer rule would move the estimates by up to "
        f"{shifts.max():.2f} standard errors ({moments.specification.names[shifts.argmax()]!r})."
    )
    if too_large := bool(shifts.max() > _WARN_ABOVE):
        message += f" Pass integration={moments.agents.finer_rule} to MarketData."
    return Finding(message, too_large)
