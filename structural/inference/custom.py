"""`structural.fit`: the engine for a user's own NumPyro function."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from structural.distributed.calls import collective, in_parts, is_first
from structural.distributed.checkpoints import require_same_model, resumable
from structural.distributed.pooling import pooled_codes
from structural.errors import ConvergenceError, DataError, require_count, require_one_of
from structural.inference import predictive
from structural.inference.asymptotics import asymptotic_draws
from structural.inference.binding import bind, missing_values_hint, plain_data
from structural.inference.chains import require_room_for_draws
from structural.inference.covariance import covariance_of, inverse_information
from structural.inference.estimates import Estimates, Variable
from structural.inference.fits import posterior_findings
from structural.inference.likelihood import AutodiffTerms, Likelihood
from structural.inference.minibatch import fit_by_rows
from structural.inference.mle import maximize_likelihood
from structural.inference.model_fit import ModelFit, site_axes
from structural.inference.nuts import sample_nuts
from structural.inference.parts import common_sites, parts_findings, require_summable
from structural.inference.plates import user_column
from structural.inference.program import Program
from structural.inference.sampling import Sample
from structural.inference.settings import Settings
from structural.inference.starts import finite_start, has_finite_slope, signature
from structural.inference.svi import fit_svi
from structural.numerics.batches import map_draws
from structural.numerics.compilation import compiled
from structural.numerics.precision import in_float64, to_device
from structural.results.checks import PredictiveCheck
from structural.tables.values import as_labels, row_locator

# With many users, fewer draws than usual are kept unless their number is given.
_MINIBATCH_FLOATS = 2**25


@collective(parts=("data", "cluster"))
@resumable
@in_float64
def fit(
    model: Callable[..., Any],
    data: Any = None,
    method: str = "mcmc",
    *,
    cluster: Any = None,
    start: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    plate: str | None = None,
    user: str | None = None,
    **options: Any,
) -> ModelFit:
    """Fit any NumPyro function by NUTS, SVI or maximum likelihood, in float64.

    Args:
        model: Called as `model(data)`. If its arguments are named like the keys of `data`, it is called with those.
        data: Arrays in any nest of dictionaries and tuples, or a DataFrame, which arrives as a dictionary of columns.
        method: `"mcmc"`, `"svi"` or `"mle"`. MLE ignores the priors, and keeps their supports.
        cluster: For MLE's sandwich errors: a label for each observation, or the key of these labels in `data`.
        start: For MLE: starting values by site.
        batch_size: For SVI on many users: how many a step touches. An epoch is then linear in the users, and
            `max_steps` counts epochs. Arrays with a row per user are sliced for you.
        plate: With `batch_size`, the plate of users; by default the largest with unknowns in it.
        user: With `batch_size` and a row per observation, the key in `data` of each one's position in that plate.
        **options: See `Settings`.
    """
    settings = Settings.of(method, options)
    if method != "mle" and (cluster is not None or start is not None):
        raise DataError("cluster= and start= apply to method='mle'.")
    if (batch_size is not None and method != "svi") or (batch_size is None and (plate, user) != (None, None)):
        raise DataError("batch_size= applies to method='svi', and plate= and user= go with it.")
    data = plain_data(data)
    program, arrays = bind(model, data)
    require_summable(method)
    if in_parts():
        program = dataclasses.replace(program, common=common_sites(model, data, program, arrays))
    require_same_model(lambda: signature(program, arrays))
    shapes = jax.eval_shape(program.constrain, np.zeros(program.size), arrays)
    order = dict.fromkeys([*(site.name for site in program.sites), *shapes])
    variables = [
        Variable(name, tuple(zip(site_axes(name, shape), (tuple(range(n)) for n in shape), strict=True)))
        for name, shape in ((name, shapes[name].shape) for name in order)
    ]
    reported = sum(like.size for like in shapes.values())
    if batch_size is not None:
        require_count("batch_size", batch_size, 2)
        affordable = int(np.clip(_MINIBATCH_FLOATS / (reported * settings.chains), 25, settings.kept))
        settings = dataclasses.replace(settings, draws=settings.draws or affordable)
    require_room_for_draws(settings, reported)

    def report(positions: np.ndarray) -> np.ndarray:
        values = map_draws(Program.constrain, program, positions, arrays, progress=settings.progress)
        return np.concatenate([values[name].reshape(len(positions), -1) for name in order], axis=1, dtype=float)

    try:
        if method == "mle":
            clusters = data.get(cluster, cluster) if isinstance(cluster, str) and isinstance(data, dict) else cluster
            sample = _sample(program, arrays, clusters, cluster if isinstance(cluster, str) else "cluster")
            result = _maximum_likelihood(program, arrays, settings, sample, start or {}, variables, report)
        else:
            program.require_priors(method)
            if batch_size is None:
                posterior = (sample_nuts if method == "mcmc" else fit_svi)(program, arrays, settings)
            else:
                posterior = fit_by_rows(program, arrays, settings, batch_size, plate, user_column(data, user))
            draws = report(posterior.positions.reshape(-1, program.size))
            estimates = Estimates.from_draws(variables, draws.reshape(settings.chains, settings.kept, -1))
            findings = tuple(posterior_findings(posterior, estimates, settings))
            result = ModelFit(settings, estimates, None, posterior.statistics, findings, None, None)
    except ConvergenceError as error:
        if "not finite" in str(error) and (hint := missing_values_hint(data)):
            raise DataError(hint) from error
        raise
    findings = (*result.findings, *parts_findings())
    result = dataclasses.replace(result, findings=findings, model=model, data=data, is_part=in_parts())
    result.warn_of_problems()
    return result


@in_float64
def prior_predictive(
    model: Callable[..., Any], data: Any = None, *, draws: int = 400, seed: int = 0
) -> PredictiveCheck:
    """The mean, spread and extremes of each observed site, beside those of data simulated from the priors."""
    program, arrays = bind(model, plain_data(data))
    program.require_priors("mcmc")
    values = predictive.prior_draws(program, arrays, draws, seed)
    replicates = predictive.replicate(program, values, arrays, seed + 1)
    return predictive.check("prior", predictive.observations(program, values, arrays), replicates)


@dataclass(frozen=True)
class _Observations:
    """The log-likelihood of each observation. Sites of one shape describe the same observations, and are added.

    The sites in `elsewhere` are counted by another process.
    """

    program: Program
    elsewhere: tuple[str, ...]

    @classmethod
    def of(cls, program: Program) -> "_Observations":
        return cls(program, () if is_first() else program.common)

    def __call__(self, vector: Any, arrays: Any) -> Any:
        found = self.program.pointwise(self.program.constrain(vector, arrays), arrays)
        sites = [terms for name, terms in found.items() if name not in self.elsewhere]
        if not sites:
            raise DataError("method='mle' needs observations. Pass them to numpyro.sample as obs=.")
        if len({site.shape for site in found.values()}) == 1:
            return jnp.ravel(sum(sites[1:], sites[0]))
        return jnp.concatenate([jnp.ravel(site) for site in sites])


def _sample(program: Program, arrays: Any, clusters: Any, name: str) -> Sample:
    if clusters is None:
        return Sample()
    count = jax.eval_shape(_Observations.of(program), np.zeros(program.size), arrays).size
    labels = pd.Series(np.ravel(clusters), name=name)
    if len(labels) != count:
        raise DataError(f"cluster= must give a label for each of the {count:,} observations; it gives {len(labels):,}.")
    codes = pooled_codes(*as_labels(labels, row_locator(labels.index), fold_case=False))
    return Sample(clusters=codes, clustered_by=name)


def _maximum_likelihood(
    program: Program,
    arrays: Any,
    settings: Settings,
    sample: Sample,
    start: Mapping[str, Any],
    variables: list[Variable],
    report: Callable[[np.ndarray], np.ndarray],
) -> ModelFit:
    pointwise = _Observations.of(program)
    count = jax.eval_shape(pointwise, np.zeros(program.size), arrays).size
    likelihood = Likelihood(AutodiffTerms(pointwise), [arrays], [count], program.size, sample=sample)
    first = np.zeros(program.size)
    if start:
        for name in start:
            require_one_of("start", name, [site.name for site in program.sites])
        values = to_device({name: np.asarray(value, float) for name, value in start.items()})
        first = np.asarray(compiled(Program.unconstrain, program, values, arrays)(values, arrays))
    rng = np.random.default_rng(settings.seed)
    first = finite_start(has_finite_slope(likelihood.slope), first, rng)
    optimum = maximize_likelihood(likelihood, first, program.names, settings)
    covariance, findings = covariance_of(optimum, settings.covariance)
    point = optimum.maximum.point
    draws = asymptotic_draws(point, covariance, settings.chains * settings.kept, rng)
    estimates = Estimates.from_optimum(
        variables, report, point, covariance, draws.reshape(settings.chains, -1, point.size)
    )
    inverse = inverse_information(optimum.maximum.information, np.zeros(point.size, bool))
    model_based = report(asymptotic_draws(point, inverse, len(draws), rng))
    found = (*optimum.findings, *findings)
    return ModelFit(settings, estimates, optimum.maximum.value, {}, found, None, None, model_based)
