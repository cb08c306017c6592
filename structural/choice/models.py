"""The choice models as users write them."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import numpy as np

from structural.choice.data import ChoiceData
from structural.choice.design import Design, bind_design
from structural.choice.estimation import by_likelihood, by_posterior
from structural.choice.findings import hidden_price_findings
from structural.choice.fits import ChoiceFit
from structural.choice.layout import Layout, Nests, Tastes
from structural.choice.parts import joined
from structural.choice.priors import sample_parameters
from structural.choice.problem import Problem
from structural.choice.program import ModelData, choice_model
from structural.choice.simulation import check_choices, simulate_choices
from structural.choice.specification import Specification
from structural.distributed.calls import collective, in_parts
from structural.distributed.checkpoints import resumable
from structural.distributed.pooling import pooled_codes
from structural.errors import DataError, listing, require_count, require_one_of, show
from structural.inference.parts import parts_findings, require_summable
from structural.inference.predictive import prior_draws
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.numerics.precision import in_float64, to_device, to_numpy
from structural.results.checks import PredictiveCheck
from structural.results.result import Finding
from structural.storable import storable
from structural.tables.formulas import parse_formula
from structural.tables.frames import match, position

_SIGNS = {"normal": 0, "lognormal": 1, "-lognormal": -1}


@dataclass(frozen=True)
class ChoiceModel:
    """What `Logit`, `NestedLogit` and `MixedLogit` share.

    Args:
        formula: Item terms, then after a bar case terms, which get a coefficient per item: `"price + feat | income"`.
            Each item but the base has an intercept; `"| 0"` drops them.
        base: The item whose intercept and case coefficients are zero: by default the outside good, or the first.
        priors: NumPyro distributions by summary row (`"price"`, `"sd[feat]"`) or by variable (`"intercept"`).
        instruments: Terms that move the price but not utility. They add a control function.
        endogenous: The column that the instruments are for, if it is not the price.
    """

    formula: str
    _: KW_ONLY
    base: Any = None
    priors: Mapping[str, Any] | None = None
    instruments: Sequence[str] = ()
    endogenous: str | None = None

    def __post_init__(self) -> None:
        for text in (self.formula, *_as_list(self.instruments)):
            parse_formula(text)
        if self.priors is not None and not isinstance(self.priors, Mapping):
            raise DataError("priors= maps names to NumPyro distributions, as in {'price': Normal(-1, 0.5)}.")

    @collective(parts=("data",))
    @resumable
    @in_float64
    def fit(
        self,
        data: ChoiceData,
        method: str = "mcmc",
        *,
        simulations: int = 500,
        cluster: str | None = None,
        start: Mapping[str, float] | None = None,
        priors: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ChoiceFit:
        """Estimate the model.

        Args:
            data: The choices.
            method: `"mcmc"`, `"svi"` or `"mle"`.
            simulations: Quasi-random tastes per user, when a mixed logit is fitted by MLE or SVI.
            cluster: For MLE, the column to cluster errors by, instead of the user. With instruments, under any
                method, it also clusters the first stage.
            start: For MLE, starting values by summary row.
            priors: Added to the model's own `priors`.
            **options: `seed`, `chains`, `warmup`, `draws`, `covariance` and the others of `Settings`.
        """
        settings = Settings.of(method, options)
        require_count("simulations", simulations, 2)
        model = self if priors is None else dataclasses.replace(self, priors={**(self.priors or {}), **priors})
        _require_choices(data)
        if method != "mle" and (start is not None or (cluster is not None and not self.instruments)):
            raise DataError("start= and cluster= apply to method='mle'.")
        require_summable(method)
        data, places, whole = joined(data) if in_parts() else (data, None, None)
        codes = None if cluster is None else pooled_codes(*data.case_labels(cluster, "cluster"))
        problem = Problem(model.specify(data, codes), data, blocked=method == "mle", places=places)
        design = problem.specification.design
        if method == "mle":
            solution = by_likelihood(problem, settings, start or {}, _clusters(problem, codes, cluster), simulations)
        else:
            solution = by_posterior(problem, settings, model.priors or {}, simulations)
        findings = solution.findings + hidden_price_findings(design, data, problem.features) + parts_findings()
        if design.first_stage is not None:
            findings.append(design.first_stage.finding)
        if method == "mle" and model.priors:
            findings.append(Finding("Maximum likelihood does not use the priors; 'mcmc' and 'svi' do.", problem=True))
        fit = ChoiceFit(
            settings,
            solution.estimates,
            solution.log_likelihood,
            solution.statistics,
            tuple(findings),
            model,
            problem.specification,
            data.with_columns(design.encoding.columns),
            solution.point,
            solution.draws,
            solution.simulation_error,
            solution.hessian_draws,
            whole,
        )
        fit.warn_of_problems()
        return fit

    def specify(self, data: ChoiceData, cluster: np.ndarray | None = None) -> Specification:
        design = bind_design(
            self.formula,
            data,
            base=self.base,
            demographics=self.demographic_formulas(),
            instruments=_as_list(self.instruments),
            endogenous=self.endogenous,
            cluster=cluster,
        )
        first_stage = 0 if design.first_stage is None else len(design.first_stage.kept)
        layout = Layout(len(design.all_item_terms), len(design.case_terms), len(design.items), design.base, first_stage)
        return self._complete(design, layout, data)

    @in_float64
    def prepare(self, data: ChoiceData) -> ModelData:
        """The arrays and priors that `numpyro_model` takes."""
        # NumPyro calls `numpyro_model` while tracing, when even work on constants would give tracers.
        with jax.ensure_compile_time_eval():
            problem = Problem(self.specify(data), data)
            priors = problem.priors(self.priors or {}, problem.checked_spread(has_priors=True))
            return to_numpy(ModelData(priors, problem.cases, problem.user_of_case, problem.demographics))

    def numpyro_model(self, data: ChoiceData | ModelData) -> None:
        """The model as a NumPyro function, of `ChoiceData` or (much faster) of `prepare(data)`.

        The site `parameters` holds the parameter vector, and `choice` is observed.
        """
        choice_model(self.prepare(data) if isinstance(data, ChoiceData) else data)

    @in_float64
    def simulate(self, data: ChoiceData, parameters: Mapping[str, float], seed: int = 0) -> ChoiceData:
        """The same cases, with choices drawn from the model. `parameters` gives a value for each summary row."""
        problem = Problem(self.specify(data), data)
        vector = problem.specification.vector(parameters, "parameters=")
        picks = simulate_choices(problem, vector[None], seed)[0]
        return dataclasses.replace(data, chosen_rows=np.flatnonzero(data.item_of_row == picks[data.case_of_row]))

    @in_float64
    def prior_predictive(self, data: ChoiceData, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """Compare the observed shares, repeat purchases and prices paid with what the priors alone produce."""
        _require_choices(data)
        problem = Problem(self.specify(data), data)
        priors = to_device(problem.priors(self.priors or {}, problem.checked_spread(has_priors=True)))
        vectors = prior_draws(Program.of(sample_parameters, priors), priors, draws, seed)["parameters"]
        return check_choices("prior", problem, vectors, seed + 1)

    def demographic_formulas(self) -> list[str]:
        return []

    def _complete(self, design: Design, layout: Layout, data: ChoiceData) -> Specification:
        return Specification(design, layout)


@storable
@dataclass(frozen=True)
class Logit(ChoiceModel):
    """Conditional logit: everyone has the same tastes. For the arguments, see `ChoiceModel`."""


@storable
@dataclass(frozen=True)
class NestedLogit(ChoiceModel):
    """Nested logit: items of one nest are closer substitutes. Within a nest, utilities are divided by its `lambda`.

    Args:
        nests: The items of each nest. Every item but the outside good needs one; a nest of one item has no `lambda`.
        shared: One `lambda` for all nests.
        bounded: Keep each `lambda` in (0, 1], where the model is consistent with utility maximisation.
    """

    nests: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    _: KW_ONLY
    shared: bool = False
    bounded: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.nests, Mapping) or not self.nests:
            raise DataError("nests= maps each nest's name to its items, as in {'big': ['dannon', 'yoplait'], ...}.")

    def _complete(self, design: Design, layout: Layout, data: ChoiceData) -> Specification:
        members = {
            str(name): [position(item, design.items, "item", f"The nest {show(name)}") for item in _as_list(items)]
            for name, items in self.nests.items()
        }
        counts = Counter(item for items in members.values() for item in items)
        if repeated := [design.items[item] for item, count in counts.items() if count > 1]:
            raise DataError(f"{listing(repeated)} is listed more than once in nests=. Each item has one nest.")
        if loose := [item for at, item in enumerate(design.items) if at not in counts and at != design.outside]:
            raise DataError(f"{listing(loose)} is in no nest. Add it to one, or give it a nest of its own.")
        nest_of_item = np.full(layout.items, len(members))
        for nest, items in enumerate(members.values()):
            nest_of_item[items] = nest
        labels = [name for name, items in members.items() if len(items) > 1]
        if not labels or np.ptp(nest_of_item) == 0:
            raise DataError("The nests must group some items together but not all: otherwise this is plain Logit.")
        parameter_of_nest = [(0 if self.shared else labels.index(name)) if name in labels else -1 for name in members]
        parameter_of_nest += [-1] * (len(counts) < layout.items)
        nests = Nests(tuple(nest_of_item.tolist()), tuple(parameter_of_nest), self.bounded)
        return Specification(design, dataclasses.replace(layout, nests=nests), () if self.shared else tuple(labels))


@storable
@dataclass(frozen=True)
class MixedLogit(ChoiceModel):
    """Mixed logit: each user has their own tastes, drawn once from the population.

    Args:
        random: `"normal"`, `"lognormal"` or `"-lognormal"` for each random coefficient. A key is a summary row of
            the plain logit, or a whole term such as `"intercept"`.
        correlated: Estimate the tastes' correlations. Their prior is `priors["corr"]`, or `priors["covariance"]`.
        demographics: Columns that shift a taste's mean, or the mean of its log, as in `{"price": ["income"]}`.
    """

    random: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    correlated: bool = False
    demographics: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.random, Mapping) or not self.random:
            raise DataError("random= maps coefficients to distributions, as in {'price': '-lognormal'}.")
        for name, distribution in self.random.items():
            require_one_of(f"random[{name!r}]", distribution, _SIGNS)

    def demographic_formulas(self) -> list[str]:
        return list(dict.fromkeys(text for texts in (self.demographics or {}).values() for text in _as_list(texts)))

    def _complete(self, design: Design, layout: Layout, data: ChoiceData) -> Specification:
        names = design.coefficient_names

        def columns_named(key: str, asker: str) -> list[int]:
            if match(key, names) is None and (
                group := [at for at, name in enumerate(names) if name.startswith(f"{key}[")]
            ):
                return group
            return [position(key, names, "coefficient", asker)]

        signs = {column: _SIGNS[kind] for key, kind in self.random.items() for column in columns_named(key, "random=")}
        if layout.first_stage and any(layout.control <= column < layout.item_terms for column in signs):
            raise DataError("The control function's coefficient cannot be random. Remove it from random=.")
        terms, shifts = design.demographic_terms, []
        for key, texts in (self.demographics or {}).items():
            for column in columns_named(key, "demographics="):
                if column not in signs:
                    raise DataError(
                        f"demographics= shifts {key!r}, which is not random. Add it to random=, or write the "
                        f"interaction in the formula, as in '{key}:{_as_list(texts)[0]}'."
                    )
                own = [term for text in _as_list(texts) for term in dict(design.demographics)[text]]
                shifts += [(list(signs).index(column), terms.index(term)) for term in own]
        tastes = Tastes(tuple(signs), tuple(signs.values()), self.correlated, tuple(shifts), len(terms))
        return Specification(design, dataclasses.replace(layout, tastes=tastes))


def _as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else list(values or ())


def _require_choices(data: ChoiceData) -> None:
    if not isinstance(data, ChoiceData):
        raise DataError(f"Expected ChoiceData, not {type(data).__name__}. Use ChoiceData.from_long or from_wide.")
    if data.chosen_rows is None:
        raise DataError("These data have no choices. Name the column that holds them with chosen=.")


def _clusters(problem: Problem, codes: np.ndarray | None, name: str | None) -> tuple[np.ndarray | None, str | None]:
    """The cluster of each of the likelihood's units, and what they are called."""
    data, by_user = problem.data, problem.specification.layout.tastes is not None
    if codes is not None:
        remedy = "A user's choices share their tastes, so clusters must hold whole users."
        return problem.per_user(codes, f"The cluster {name!r}", remedy) if by_user else codes, name
    if data.users is None:
        return None, None
    return None if by_user else problem.user_places[data.user_of_case], str(data.users.name)
