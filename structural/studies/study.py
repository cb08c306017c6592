"""A study file: the Python calls, spelled in TOML."""

import inspect
import tomllib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from structural import choice, counterfactual, datasets
from structural.counterfactual.evaluation import make_plan
from structural.errors import DataError, StructuralWarning, require_one_of, suggestion
from structural.results.checks import PredictiveCheck
from structural.results.intervals import tails
from structural.results.table import Table
from structural.storage.distributions import build_distribution
from structural.tables import read_table

_SECTIONS = ("title", "level", "data", "model", "fit", "counterfactual", "optimal_prices")
_LAYOUTS: dict[str, Callable[..., choice.ChoiceData]] = {
    "long": choice.ChoiceData.from_long,
    "wide": choice.ChoiceData.from_wide,
}
_MODELS = {kind.__name__: kind for kind in (choice.Logit, choice.NestedLogit, choice.MixedLogit)}
_SCENARIOS = {
    name: getattr(counterfactual, name)
    for name in ("PriceChange", "Remove", "Introduce", "FeatureChange", "CostChange", "Tax", "Merger")
}


@dataclass(frozen=True)
class Results:
    """Everything that a study found. `warnings` are those that belong to no one result."""

    title: str
    level: float
    fit: choice.ChoiceFit
    elasticities: Table | None
    check: PredictiveCheck
    outcomes: dict[str, counterfactual.Outcome]
    warnings: list[str]

    @property
    def general_problems(self) -> list[str]:
        return [*self.warnings, *self.fit.diagnostics().problems, *self.check.diagnostics().problems]

    @property
    def problems(self) -> list[str]:
        own = [f"{name}: {f.message}" for name, outcome in self.outcomes.items() for f in outcome.findings if f.problem]
        return self.general_problems + own


@dataclass(frozen=True)
class Study:
    """A study whose calls have been checked but not made. Each question takes the fit."""

    title: str
    level: float
    inputs: list[Path]
    read_data: Callable[[], choice.ChoiceData]
    model: choice.ChoiceModel
    fit_options: dict[str, Any]
    questions: dict[str, partial[Any]]

    @classmethod
    def read(cls, path: Path) -> "Study":
        try:
            text = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
            raise DataError(f"The study {str(path)!r} cannot be read as UTF-8 TOML: {error}") from None
        for section in text:
            if section not in _SECTIONS:
                raise DataError(f"A study has no section {section!r}. {suggestion(section, _SECTIONS)}")
        level = text.get("level", 0.95)
        tails(level)
        read_data, files = _data(_table(text.get("data"), "[data]"), path.parent)
        questions: dict[str, partial[Any]] = {}
        for section, build in (("counterfactual", _counterfactual), ("optimal_prices", _optimal_prices)):
            for entry in _list(text.get(section, [])):
                options = _table(entry, f"[[{section}]]")
                name = str(options.pop("name", f"{section.replace('_', ' ').capitalize()} {len(questions) + 1}"))
                if name in questions:
                    raise DataError(f"Two parts of the study are named {name!r}. Give each its own name.")
                questions[name] = build(options, f"[[{section}]] {name!r}")
        model, options = _model(_table(text.get("model"), "[model]")), _table(text.get("fit", {}), "[fit]")
        return cls(str(text.get("title", path.stem)), level, [path, *files], read_data, model, options, questions)

    def run(self) -> Results:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StructuralWarning)
            data = self.read_data()
            self._rehearse(data)
            early = [str(warning.message) for warning in caught if warning.category is StructuralWarning]
            # From here on each result carries its own problems, and the report shows them.
            fit = self.model.fit(data, **self.fit_options)
            outcomes = {name: question(fit) for name, question in self.questions.items()}
        elasticities = fit.elasticities() if fit.specification.design.price_terms else None
        return Results(self.title, self.level, fit, elasticities, fit.posterior_predictive(), outcomes, early)

    def _rehearse(self, data: choice.ChoiceData) -> None:
        """Catch a misspelt item or firm before the fit has been paid for."""
        if evaluations := [question for question in self.questions.values() if question.func is _evaluate]:
            market = self.model.specify(data).design.market(data)
            for question in evaluations:
                make_plan(market, question.keywords["scenarios"], question.keywords.get("supply"))


def _data(options: dict[str, Any], folder: Path) -> tuple[Callable[[], choice.ChoiceData], list[Path]]:
    if ("file" in options) == ("dataset" in options):
        raise DataError("[data] needs either file = '...' or dataset = '...'.")
    files = [folder / str(options.pop("file"))] if "file" in options else []
    reading = {key: options.pop(key) for key in ("sheet", "decimal", "encoding") if files and key in options}
    read = partial(read_table, *files, **reading) if files else partial(datasets.load, options.pop("dataset"))
    layout = options.pop("layout", "long")
    require_one_of("layout", layout, _LAYOUTS)
    _check_options(_LAYOUTS[layout], options, "[data]", skip=1)
    return lambda: _LAYOUTS[layout](read(), **options), files


def _model(options: dict[str, Any]) -> choice.ChoiceModel:
    if "priors" in options:
        priors = {
            name: _table(prior, f"The prior of {name!r}") for name, prior in _table(options["priors"], "priors").items()
        }
        options["priors"] = {name: build_distribution(prior.pop("type", None), prior) for name, prior in priors.items()}
    return _build(_MODELS, options, "[model]")


def _counterfactual(options: dict[str, Any], where: str) -> partial[Any]:
    entries = _list(options.pop("scenarios", []))
    scenarios = [_build(_SCENARIOS, _table(entry, f"A scenario of {where}"), where) for entry in entries]
    _check_options(counterfactual.evaluate, options, where, skip=2)
    if "supply" in options:
        supply = {"type": "Bertrand", **_table(options["supply"], f"supply in {where}")}
        options["supply"] = _build({"Bertrand": counterfactual.Bertrand}, supply, f"supply in {where}")
    return partial(_evaluate, scenarios=scenarios, **options)


def _evaluate(
    fit: choice.ChoiceFit, scenarios: list[counterfactual.Scenario], **options: Any
) -> counterfactual.Outcome:
    return counterfactual.evaluate(fit, *scenarios, **options)


def _optimal_prices(options: dict[str, Any], where: str) -> partial[Any]:
    _check_options(counterfactual.optimal_prices, options, where, skip=1)
    return partial(counterfactual.optimal_prices, **options)


def _build(kinds: Mapping[str, Any], options: dict[str, Any], where: str) -> Any:
    """The object that `type` names. A list given for a starred argument, such as a merger's firms, is spread."""
    name = options.pop("type", None)
    require_one_of(f"In {where}, type", name, kinds)
    _check_options(kinds[name], options, f"{name} in {where}")
    starred = [
        key for key, part in inspect.signature(kinds[name]).parameters.items() if part.kind is part.VAR_POSITIONAL
    ]
    spread = [value for key in starred for value in _list(options.pop(key))]
    return kinds[name](*spread, **options)


def _check_options(function: Callable[..., Any], options: Mapping[str, Any], where: str, skip: int = 0) -> None:
    parameters = dict(list(inspect.signature(function).parameters.items())[skip:])
    for key in options:
        if key not in parameters:
            raise DataError(f"{where} has no option {key!r}. {suggestion(key, parameters)}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in options:
            raise DataError(f"{where} needs {key} = ...")


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DataError(
            f"{where} must be a table of options" + (", and is missing." if value is None else f", not {value!r}.")
        )
    return dict(value)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
