"""The nested factorization as users write it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np

from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.errors import DataError, listing, require_count, require_one_of
from structural.inference.fits import posterior_findings
from structural.inference.settings import Settings
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.results.result import Finding
from structural.shopping import reports
from structural.shopping.data import ShoppingData, require_shopping_data
from structural.shopping.design import Catalogue, Design
from structural.shopping.fits import ShoppingFit
from structural.shopping.poisson import PoissonFactorization, PoissonFit
from structural.shopping.program import ModelData, sample_posterior, shopping_model
from structural.shopping.runs import Earlier
from structural.shopping.structure import Structure
from structural.shopping.transactions import NO_CATEGORIES
from structural.shopping.variational import Problem
from structural.storable import storable

_AT_BOUND, _FEW_PURCHASES = 0.95, 2.5


@storable
@dataclass(frozen=True)
class NestedFactorization:
    """Which categories a shopper buys on a trip, and which item in each, with tastes shared through latent factors.

    Args:
        factors: Latent factors of taste for items. Their scales are learned, so spare ones shrink away.
        price_factors: Latent factors of the log of price sensitivity.
        category_factors: Latent factors of buying in a category.
        controls: Columns of `prices`, such as promotions, whose coefficients are pooled over categories; or of
            `items`, for which each user has a taste.
        demographics: Columns of `users`, which shift tastes, sensitivity and the appeal of categories.
        residual: Give each user a taste of their own for each item and category, beyond the factors.
        random_price: Give each user a price sensitivity of their own.
        nested: Estimate each category's nesting coefficient. Otherwise it is 1, as in plain logit.
        log_price: Utility falls with the log of price. Otherwise it falls with price.
        affinity: A `PoissonFactorization`, or its fit, whose log rates enter both stages as controls.
        priors: NumPyro distributions for `log_sensitivity`, a control, `lambda`, `intercept`, `category_intercept`,
            or a scale such as `sd[residual]`.
    """

    factors: int = 20
    price_factors: int = 3
    _: KW_ONLY
    category_factors: int = 8
    controls: Sequence[str] = ()
    demographics: Sequence[str] = ()
    residual: bool = True
    random_price: bool = True
    nested: bool = True
    log_price: bool = True
    affinity: PoissonFactorization | PoissonFit | None = None
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("factors", "price_factors", "category_factors"):
            require_count(name, getattr(self, name), 0)
        for name in ("controls", "demographics"):
            value = getattr(self, name)
            object.__setattr__(
                self, name, (value,) if isinstance(value, str) else tuple(() if value is None else value)
            )
        for name in ("residual", "random_price", "nested", "log_price"):
            require_one_of(name, getattr(self, name), (True, False))
        if not isinstance(self.priors, Mapping | None):
            raise DataError("priors= maps names to NumPyro distributions, as in {'lambda': Beta(2, 2)}.")
        if not isinstance(self.affinity, PoissonFactorization | PoissonFit | None):
            raise DataError(f"affinity= takes a PoissonFactorization or its fit, not {type(self.affinity).__name__}.")

    @collective()
    @resumable
    @in_float64
    def fit(
        self, data: ShoppingData, method: str = "svi", *, priors: Mapping[str, Any] | None = None, **options: Any
    ) -> ShoppingFit:
        """Estimate both stages.

        Args:
            data: The training trips.
            method: `"svi"`, stage by stage; or `"mcmc"`, jointly, for a few dozen users.
            priors: Added to the model's own `priors`.
            **options: `seed`, `progress` and the others of `Settings`. `max_steps` counts each stage's epochs.
        """
        require_one_of("method", method, ("svi", "mcmc"))
        model = self if priors is None else dataclasses.replace(self, priors={**(self.priors or {}), **priors})
        problem = model.problem(data, Settings.of(method, options))
        fit = model._by_svi(problem, data, None) if method == "svi" else model._by_mcmc(problem, data)
        found = (*fit.findings, *_nesting_findings(fit), *_sparsity_findings(fit), *data.audit().findings)
        fit = dataclasses.replace(fit, findings=found)
        fit.warn_of_problems()
        return fit

    def prepare(self, data: ShoppingData) -> ModelData:
        """The arrays and priors that `numpyro_model` takes."""
        # NumPyro calls `numpyro_model` while tracing, when even work on constants would give tracers.
        with jax.ensure_compile_time_eval():
            return _model_data(self.problem(data, Settings()))

    def numpyro_model(self, data: ShoppingData | ModelData) -> None:
        """Both stages as one NumPyro function, of `ShoppingData` or (much faster) of `prepare(data)`.

        It evaluates every item on every user-period, so it is for small data. `chosen` and `bought` are observed.
        """
        shopping_model(self.prepare(data) if isinstance(data, ShoppingData) else data)

    def problem(self, data: ShoppingData, settings: Settings) -> Problem:
        if NO_CATEGORIES in require_shopping_data(data, "fit()").notes:
            raise DataError("The items have no category. Give items= a column 'category', or fit Shopper instead.")
        design = Design.bind(data, self.controls, self.demographics, self.log_price)
        rows = len(data.panel.users) + len(data.panel.items)
        factors = self.factors + self.price_factors + self.category_factors
        require_memory(8.0 * rows * factors, f"{factors:,} factors of {rows:,} users and items", "Use fewer factors.")
        # Powers of two, so that similar data share a compiled program.
        units = (2.0 ** np.round(-np.log2(design.controls.spread))).tolist()
        structure = Structure(
            *(self.factors, self.price_factors, self.category_factors),
            *(
                len(design.demographics.names),
                design.attributes.shape[1],
                tuple(zip(design.controls.names, units, strict=True)),
            ),
            *(bool(self.residual), bool(self.random_price), bool(self.nested), self.affinity is not None),
        )
        priors, poisson = structure.priors(self.priors or {}), self.affinity
        if isinstance(poisson, PoissonFactorization):
            poisson = poisson.fit(data, seed=settings.seed, progress=settings.progress)
        affinity = None if poisson is None else poisson.affinity(design.catalogue)
        return Problem(structure, design, affinity, design.inputs(data), priors, settings)

    @in_float64
    def refit_users(self, fit: ShoppingFit, data: ShoppingData, options: dict[str, Any]) -> ShoppingFit:
        if fit.method != "svi" or fit.affinity is not None:
            raise DataError("for_users() needs a fit by SVI without affinity=. Fit the model to the new users instead.")
        settings = _like(fit.settings, options)
        seen = fit.design.inputs(data)
        design = dataclasses.replace(fit.design, catalogue=Catalogue.of(seen.panel))
        problem = Problem(
            fit.structure, design, None, design.inputs(data), fit.structure.priors(self.priors or {}), settings
        )
        own = self._by_svi(problem, data, Earlier(fit.posterior, fit.guides, seen.period_rows))
        own.warn_of_problems()
        return own

    def _by_svi(self, problem: Problem, data: ShoppingData, earlier: Earlier | None) -> ShoppingFit:
        posterior, stages = problem.solve(earlier)
        found = tuple(finding for stage in stages.values() for finding in stage.findings)
        traces = {name: stage.trace for name, stage in stages.items()}
        guides = {name: stage.guides for name, stage in stages.items()}
        return self._result(problem, data, posterior, {}, found, traces, guides)

    def _by_mcmc(self, problem: Problem, data: ShoppingData) -> ShoppingFit:
        posterior, chains = sample_posterior(_model_data(problem), problem.settings)
        fit = self._result(problem, data, posterior, chains.statistics, (), {}, {})
        return dataclasses.replace(fit, findings=tuple(posterior_findings(chains, fit.estimates, problem.settings)))

    def _result(
        self, problem: Problem, data: ShoppingData, posterior: Any, statistics: Any, findings: Any, *rest: Any
    ) -> ShoppingFit:
        structure, design, settings = problem.structure, problem.design, problem.settings
        estimates = reports.estimates(posterior, structure, design, settings)
        return ShoppingFit(
            settings,
            estimates,
            None,
            statistics,
            findings,
            self,
            structure,
            design,
            problem.affinity,
            data.training_only(),
            posterior,
            *rest,
        )


def _like(settings: Settings, options: dict[str, Any]) -> Settings:
    """The number of draws stays, because the tables of items are kept."""
    if fixed := [name for name in ("chains", "draws") if name in options]:
        raise DataError(f"for_users() keeps the fit's draws, and takes no {fixed[0]}=.")
    inherited = {name: getattr(settings, name) for name in ("seed", "chains", "draws", "progress")}
    return Settings.of("svi", inherited | options)


def _model_data(problem: Problem) -> ModelData:
    return ModelData.of(problem.structure, problem.design, problem.affinity, problem.inputs, problem.priors)


def _nesting_findings(fit: ShoppingFit) -> list[Finding]:
    if not fit.structure.nested or "lambda" in (fit.model.priors or {}):
        return []
    pressed = fit.posterior.tables["lambda"].values.mean(axis=0)[:, 0] > _AT_BOUND
    if not pressed.any():
        return []
    message = (
        f"lambda is at its bound of 1 for {listing(fit.design.catalogue.categories[pressed])}: their items are "
        "no closer substitutes for each other than for buying nothing, or deals bring purchases forward."
    )
    return [Finding(message)]


def _sparsity_findings(fit: ShoppingFit) -> list[Finding]:
    panel = fit.data.panel
    pairs = np.count_nonzero(
        np.bincount(panel.purchase_user.astype(np.int64) * len(panel.categories) + panel.purchase_category)
    )
    if fit.method != "svi" or not fit.structure.nested or (mean := len(panel.purchase_item) / pairs) >= _FEW_PURCHASES:
        return []
    message = (
        f"A category's buyers bought in it only {mean:.1f} times each. With so few, SVI puts lambda too low, which "
        "its intervals allow for, and elasticities about 5% too large, which theirs do not. "
        "Use a longer panel or broader categories."
    )
    return [Finding(message, problem=True)]
