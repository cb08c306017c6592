"""The model as users write it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.errors import DataError, require_one_of
from structural.markets import identification
from structural.markets.binding import SIGNS, micro_columns
from structural.markets.checks import price_findings
from structural.markets.data import MarketData, as_list
from structural.markets.estimation import GMMSettings, by_moments, by_posterior, model_data
from structural.markets.fits import BLPFit
from structural.markets.micro import MicroMoment
from structural.markets.posterior import ModelData, share_model
from structural.markets.uncertainty import asymptotic_estimates
from structural.numerics.precision import in_float64, to_numpy
from structural.results.result import Finding
from structural.storable import storable
from structural.tables.formulas import parse_formula
from structural.tables.frames import column_name


@storable
@dataclass(frozen=True)
class BLP:
    """Demand from market shares (Berry, Levinsohn and Pakes 1995). Without `random` and `nests` it is the logit by IV.

    Args:
        formula: The terms of mean utility, such as `"1 + prices + hpwt"`. `"0 + ..."` or `absorb` drops the intercept.
        random: `"normal"`, `"lognormal"` or `"-lognormal"` for each term whose coefficient differs between consumers;
            `"1"` is the constant. A normal one's mean is its coefficient in the formula, if it has one.
        correlated: Estimate the correlations of the random coefficients.
        demographics: The agents' columns that shift a coefficient, or its log, as in `{"prices": ["income"]}`.
        absorb: The columns whose values each get a fixed effect.
        endogenous: Columns besides the price that are related to unobserved quality, and so need instruments.
        nests: The column that puts items in nests. Within a nest, utilities are divided by `lambda`.
        shared: One `lambda` for all nests.
        bounded: Keep each `lambda` in (0, 1], where the model is consistent with utility maximisation.
        costs: The terms of marginal cost. They add the moments of Bertrand pricing, and the rows `cost[...]`.
        log_costs: Whether `costs` explains the log of marginal cost.
        absorb_costs: Fixed effects in marginal cost.
        micro: `MicroMoment`s to match.
        priors: NumPyro distributions by summary row (`"prices"`, `"sd[1]"`) or by variable (`"sd"`, `"corr"`).
    """

    formula: str
    random: Mapping[str, str] | None = None
    _: KW_ONLY
    correlated: bool = False
    demographics: Mapping[str, Sequence[str]] | None = None
    absorb: str | Sequence[str] | None = None
    endogenous: Sequence[str] = ()
    nests: str | None = None
    shared: bool = True
    bounded: bool = True
    costs: str | None = None
    log_costs: bool = False
    absorb_costs: str | Sequence[str] | None = None
    micro: Sequence[MicroMoment] = ()
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for text in (self.formula, *as_list(self.costs)):
            parse_formula(text)
        examples = {"random": "'normal'", "demographics": "['income']", "priors": "Normal(-1, 0.5)"}
        for name, example in examples.items():
            if not isinstance(getattr(self, name), Mapping | None):
                raise DataError(f"{name}= is a dictionary, as in {{'prices': {example}}}.")
        for name, distribution in (self.random or {}).items():
            require_one_of(f"random[{name!r}]", distribution, SIGNS)
        if not isinstance(self.nests, str | None):
            raise DataError("nests= names the column that holds each item's nest.")
        if self.costs is None and (self.log_costs or self.absorb_costs):
            raise DataError(
                "log_costs= and absorb_costs= describe a cost side. Give its terms with costs=, as in '1 + wage'."
            )
        moments = [self.micro] if isinstance(self.micro, MicroMoment) else self.micro
        # A study file spells each moment as a table of its arguments.
        moments = tuple(MicroMoment(**moment) if isinstance(moment, Mapping) else moment for moment in moments)
        if not all(isinstance(moment, MicroMoment) for moment in moments):
            raise DataError("micro= is a list, as in [MicroMoment('income', 4.2, observations=500)].")
        object.__setattr__(self, "micro", moments)

    @collective()
    @resumable
    @in_float64
    def fit(
        self,
        data: MarketData,
        method: str = "gmm",
        *,
        start: Mapping[str, float] | None = None,
        cluster: str | None = None,
        priors: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> BLPFit:
        """Estimate the model.

        Args:
            data: The shares.
            method: `"gmm"`, or `"mcmc"` or `"svi"` on the quasi-posterior that the GMM objective defines.
            start: Starting values by summary row. Those of linear coefficients are not needed.
            cluster: The column to cluster by, in place of the data's.
            priors: Added to the model's own `priors`.
            **options: `steps`, `starts`, `seed`, `chains`, `warmup`, `draws` and the others of `GMMSettings`.
        """
        settings: Any = GMMSettings.of(method, options)
        model = self if priors is None else dataclasses.replace(self, priors={**(self.priors or {}), **priors})
        if not isinstance(data, MarketData):
            raise DataError(
                f"Expected MarketData, not {type(data).__name__}. Name the columns with markets.MarketData(...)."
            )
        data = data if cluster is None else dataclasses.replace(data, cluster=cluster)
        moments, local, findings = by_moments(model, data, settings, start)
        layout, point, statistics = moments.specification, local.optimum.vector, {}  # type: ignore[var-annotated]
        strength = identification.instrument_strength(moments, local)
        test = identification.overidentification(moments, local, settings.steps, settings.is_small_sample(moments))
        if method == "gmm":
            estimates, vectors, notes = asymptotic_estimates(layout, local, settings)
            notes += [Finding("GMM does not use the priors; 'mcmc' and 'svi' do.", problem=True)] * bool(model.priors)
        else:
            estimates, vectors, statistics, notes = by_posterior(moments, local, settings, model.priors or {})
            point = layout.vector(dict(zip(estimates.rows, estimates.estimate, strict=True)), "The posterior mean")
        findings += (
            notes + identification.strength_findings(moments, strength) + identification.agreement_findings(test)
        )
        findings += identification.error_findings(moments, local)
        findings += identification.model_findings(moments, point) + price_findings(moments, point)
        objective = local.optimum.objective * (moments.logit[2] ** 2 if settings.steps < 2 else 1.0)
        kept = model._used(moments.data, layout.encoding.columns)
        kept = dataclasses.replace(kept, integration=moments.agents.rule)
        fit = BLPFit(
            settings,
            estimates,
            None,
            statistics,
            tuple(findings),
            model,
            layout,
            kept,
            point,
            vectors,
            objective,
            test,
            strength,
        )
        fit.warn_of_problems()
        return fit

    @in_float64
    def prepare(self, data: MarketData) -> ModelData:
        """The arrays and priors that `numpyro_model` takes. It runs GMM, whose estimate sets the weights."""
        moments, local, _ = by_moments(self, data, GMMSettings("gmm"), None)
        return to_numpy(model_data(moments, local, self.priors or {}))

    def numpyro_model(self, data: ModelData) -> None:
        """The model as a NumPyro function of `prepare(data)`. The site `parameters` holds the parameter vector."""
        if not isinstance(data, ModelData):
            raise DataError("numpyro_model takes model.prepare(data), which holds the weights of the moments.")
        share_model(data)

    def _used(self, data: MarketData, columns: Sequence[str]) -> MarketData:
        named = (
            name for part in (self.absorb, self.absorb_costs, self.endogenous, self.nests) for name in as_list(part)
        )
        named = (column_name(data.table, name, "The model") for name in named)
        return data.with_columns([*columns, *named, *micro_columns(self.micro, data)])
