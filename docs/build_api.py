"""Write docs/api.md from the docstrings: `make docs`."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import structural
from structural import bandits, choice, inference
from structural.results.checks import PredictiveCheck
from structural.results.estimate import Estimate
from structural.results.result import Diagnostics, Result
from structural.results.table import Table

PAGE = Path(__file__).with_name("api.md")
TOP_LEVEL = [
    "fit",
    "prior_predictive",
    "save",
    "load",
    "read_table",
    "DataError",
    "ConvergenceError",
    "StructuralWarning",
]
PACKAGES = [
    *("choice", "shopping", "markets", "dynamic", "auctions", "counterfactual", "demand"),
    *("causal", "forests", "policy", "bandits", "scores", "datasets", "distributed"),
]


def members(package: str) -> list[Any]:
    """A package's public names, less those that it only passes on from another public package."""
    module = getattr(structural, package)
    values = [getattr(module, name) for name in getattr(module, "__all__", ())]
    others = set(PACKAGES) - {package}
    return [value for value in values if callable(value) and value.__module__.split(".")[1] not in others]


SECTIONS = {
    "structural": [getattr(structural, name) for name in TOP_LEVEL],
    **{f"structural.{name}": members(name) for name in PACKAGES},
    "Results and options": [
        inference.Settings,
        inference.Fit,
        inference.ModelFit,
        Estimate,
        Table,
        PredictiveCheck,
        Diagnostics,
    ],
}
# Users receive these rather than construct them.
RETURNED = (Result, choice.ChoiceData, Table, Diagnostics, Exception)
# Public to the package's other layers, but not to users.
INTERNAL = re.compile(
    r"_.*|apply|of|title|locate.*|per_case|varies_within_case|case_labels|with_columns|ownership|known_costs|"
    r"of_types|averaged|with_model|headline|tables|parts|has_seen|combined|layout"
)


def signature(value: Any) -> str:
    parameters = [
        parameter.replace(
            annotation=parameter.empty, **({"default": ...} if "factory" in repr(parameter.default) else {})
        )
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "")


def prose(value: Any) -> str:
    """The docstring as Markdown, with its Args and Attributes as lists."""
    text, *lists = re.split(r"^(Args|Attributes):\n", inspect.getdoc(value) or "", flags=re.MULTILINE)
    for heading, body in zip(lists[::2], lists[1::2], strict=True):
        entries = re.sub(r"^    (\S[^:]*):", r"- `\1`:", re.sub(r"\n {8}", " ", body), flags=re.MULTILINE)
        text += ("Attributes:\n\n" if heading == "Attributes" else "") + entries
    return text.strip()


def entry(value: Any) -> list[str]:
    returned = isinstance(value, type) and issubclass(value, RETURNED) and bandits.Agent not in value.__mro__[1:]
    constructed = not (returned or inspect.isabstract(value))
    constructed = constructed and not getattr(value, "_is_protocol", False)
    lines = [f"### {value.__name__}"]
    if constructed:
        lines.append(f"```python\n{value.__name__}{signature(value)}\n```")
    lines.append(prose(value))
    if not isinstance(value, type):
        return lines
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    for name in vars(value):
        member = None if name in fields or INTERNAL.fullmatch(name) else getattr(value, name)
        if inspect.isroutine(member) and not hasattr(member, "attrname") and member.__doc__:
            lines += [f"#### `{value.__name__}.{name}{signature(member)}`", prose(member)]
        elif (isinstance(member, property) or hasattr(member, "attrname")) and member.__doc__:
            lines += [f"#### `{value.__name__}.{name}`", prose(member)]
    return lines


def render() -> str:
    lines = ["# API reference", "Built from the docstrings by `make docs`."]
    for title, values in SECTIONS.items():
        lines += [f"## {title}", *(line for value in values for line in entry(value))]
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
