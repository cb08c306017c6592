"""A study file: the Python calls, spelled in TOML."""

import inspect
import tomllib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from structural import counterfactual
from structural.errors import DataError, StructuralWarning, require_one_of, suggestion
from structural.results.intervals import tails
from structural.storage.distributions import build_distribution
from structural.studies.families import FAMILIES
from structural.studies.family import Family
from structural.studies.options import as_list, as_table, build, check_options, named, require_known
from structural.studies.results import Results
from structural.studies.sources import Sources, resolved

_SECTIONS = ("title", "level", "data", "model", "fit")


@dataclass(frozen=True)
class Question:
    """`ask(fit, *scenarios, **options)`."""

    ask: Callable[..., Any]
    scenarios: list[Any]
    options: dict[str, Any]


@dataclass(frozen=True)
class _Estimator:
    """A function of the table, standing where a model would."""

    estimate: Callable[[Any], Any]

    def fit(self, data: Any) -> Any:
        return self.estimate(data)


@dataclass(frozen=True)
class Study:
    """A study whose calls have been checked but not made."""

    title: str
    level: float
    inputs: list[Path]
    family: Family
    read_data: Callable[[], Any]
    model: Any
    fit_options: dict[str, Any]
    questions: dict[str, Question]

    @classmethod
    def read(cls, path: Path) -> "Study":
        try:
            text = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
            raise DataError(f"The study {str(path)!r} cannot be read as UTF-8 TOML: {error}") from None
        _require_sections(text, FAMILIES, "A study")
        family, model = _model(as_table(text.get("model"), "[model]"))
        _require_sections(text, [family], f"A study of {text['model']['type']}")
        level, sources = text.get("level", 0.95), Sources(path.parent)
        tails(level)
        read_data = _data(as_table(text.get("data"), "[data]"), family, sources)
        options = sources.within(as_table(text.get("fit", {}), "[fit]"), "[fit]")
        if isinstance(options.get("checkpoint"), str):
            options["checkpoint"] = path.parent / options["checkpoint"]
        check_options(model.fit, {key: options[key] for key in options if key != "data"}, "[fit]", skip=1)
        questions = _questions(text, family, sources)
        title = str(text.get("title", path.stem))
        return cls(title, level, [path, *sources.files], family, read_data, model, options, questions)

    def run(self) -> Results:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StructuralWarning)
            data = self.read_data()
            options = resolved(self.fit_options, data)
            fitted = options.pop("data", data)
            asked = {name: resolved(question.options, data) for name, question in self.questions.items()}
            for name, question in self.questions.items():
                # Catch a misspelt item or firm before the fit has been paid for.
                if question.ask is counterfactual.evaluate:
                    self.family.rehearse(self.model, fitted, question.scenarios, asked[name])
            fit = self.model.fit(fitted, **options)
            answers = {name: q.ask(fit, *q.scenarios, **asked[name]) for name, q in self.questions.items()}
            exhibits = dict(self.family.exhibits(fit))
        warned = [str(warning.message) for warning in caught if warning.category is StructuralWarning]
        return Results(self.title, self.level, fit, answers, exhibits, list(self.family.caveats(fit)), warned)


def _question_sections(family: Family) -> list[str]:
    return [*["counterfactual"] * bool(family.scenarios), *family.questions]


def _require_sections(text: dict[str, Any], families: list[Family], subject: str) -> None:
    known = dict.fromkeys([*_SECTIONS, *(name for family in families for name in _question_sections(family))])
    for section in text:
        if section not in known:
            raise DataError(f"{subject} has no section {section!r}. {suggestion(section, known)}")


def _model(options: dict[str, Any]) -> tuple[Family, Any]:
    families = {kind: family for family in FAMILIES for kind in (*family.models, *family.estimators)}
    family = families[kind := named(families, options.get("type"), "[model]")]
    if kind in family.estimators:
        check_options(kind, arguments := {key: options[key] for key in options if key != "type"}, "[model]", skip=1)
        return family, _Estimator(partial(kind, **arguments))
    if "priors" in options:
        given = as_table(options["priors"], "priors")
        priors = {name: as_table(prior, f"The prior of {name!r}") for name, prior in given.items()}
        options["priors"] = {name: build_distribution(prior.pop("type", None), prior) for name, prior in priors.items()}
    return family, build(family.models, options, "[model]")


def _data(options: dict[str, Any], family: Family, sources: Sources) -> Callable[[], Any]:
    source = sources.take(options, "[data]")
    layouts = family.layouts or {"table": _the_table}
    layout = options.pop("layout", next(iter(layouts)))
    require_one_of("layout", layout, layouts)
    options = sources.within(options, "[data]")
    if source is None:
        if next(iter(inspect.signature(layouts[layout]).parameters)) not in options:
            raise DataError("[data] needs either file = '...' or dataset = '...'.")
        check_options(layouts[layout], options, "[data]")
        return lambda: layouts[layout](**resolved(options))
    if options or sources.files:
        check_options(layouts[layout], options, "[data]", skip=1)

    def read() -> Any:
        table = source.read(None)
        # A loader or a simulator may return data that are ready to fit.
        if not options and not isinstance(table, pd.DataFrame):
            return table
        check_options(layouts[layout], options, "[data]", skip=1)
        return layouts[layout](table, **resolved(options))

    return read


def _the_table(table: pd.DataFrame) -> pd.DataFrame:
    return table


def _questions(text: dict[str, Any], family: Family, sources: Sources) -> dict[str, Question]:
    questions: dict[str, Question] = {}
    for section in _question_sections(family):
        for entry in as_list(text.get(section, [])):
            options = as_table(entry, f"[[{section}]]")
            name = str(options.pop("name", f"{section.replace('_', ' ').capitalize()} {len(questions) + 1}"))
            if name in questions:
                raise DataError(f"Two parts of the study are named {name!r}. Give each its own name.")
            options = sources.within(options, where := f"[[{section}]] {name!r}")
            if section == "counterfactual":
                questions[name] = _counterfactual(options, family, where)
            else:
                check_options(family.questions[section], options, where, skip=1)
                questions[name] = Question(family.questions[section], [], _with_supply(options, where))
    return questions


def _counterfactual(options: dict[str, Any], family: Family, where: str) -> Question:
    entries = as_list(options.pop("scenarios", []))
    scenarios = [build(family.scenarios, as_table(entry, f"A scenario of {where}"), where) for entry in entries]
    parameters = inspect.signature(family.solver).parameters.values()
    require_known(options, [part.name for part in parameters if part.kind is part.KEYWORD_ONLY], where)
    return Question(counterfactual.evaluate, scenarios, _with_supply(options, where))


def _with_supply(options: dict[str, Any], where: str) -> dict[str, Any]:
    if "supply" not in options:
        return options
    supply = {"type": "Bertrand", **as_table(options["supply"], f"supply in {where}")}
    return options | {"supply": build([counterfactual.Bertrand], supply, f"supply in {where}")}
