"""From a study file's tables to the arguments of Python calls."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from structural.errors import DataError, require_one_of, suggestion


def build(kinds: Iterable[Any], options: dict[str, Any], where: str) -> Any:
    """The object that `type` names. A list given for a starred argument, such as a merger's firms, is spread."""
    kind = named(kinds, options.pop("type", None), where)
    check_options(kind, options, f"{kind.__name__} in {where}")
    starred = [key for key, part in inspect.signature(kind).parameters.items() if part.kind is part.VAR_POSITIONAL]
    spread = [value for key in starred for value in as_list(options.pop(key))]
    return kind(*spread, **options)


def named(kinds: Iterable[Any], name: Any, where: str) -> Any:
    by_name = {kind.__name__: kind for kind in kinds}
    require_one_of(f"In {where}, type", name, by_name)
    return by_name[name]


def check_options(function: Callable[..., Any], options: Mapping[str, Any], where: str, skip: int = 0) -> None:
    """Refuse unknown and missing options. The first `skip` arguments are not the study's to give."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    listed = {part.name: part for part in parameters if part.kind is not part.VAR_KEYWORD}
    if len(listed) == len(parameters):
        require_known(options, listed, where)
    for key, parameter in listed.items():
        if parameter.default is parameter.empty and key not in options:
            raise DataError(f"{where} needs {key} = ...")


def require_known(options: Iterable[str], known: Iterable[str], where: str) -> None:
    known = list(known)
    for key in options:
        if key not in known:
            raise DataError(f"{where} has no option {key!r}. {suggestion(key, known)}")


def as_table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DataError(
            f"{where} must be a table of options" + (", and is missing." if value is None else f", not {value!r}.")
        )
    return dict(value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
