"""The tables that a study names: files, data sets, simulations, and parts of its own data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from structural import datasets
from structural.errors import DataError, require_one_of
from structural.studies.options import as_table, check_options, named
from structural.tables import read_table

_READING = ("sheet", "decimal", "encoding", "codes")


@dataclass(frozen=True)
class Source:
    """A value that is read only when the study runs. `read` is given the study's data, once there are any."""

    read: Callable[[Any], Any]


@dataclass
class Sources:
    """Finds the sources among a study's options, and keeps the list of files that they read."""

    folder: Path
    files: list[Path] = field(default_factory=list)

    def take(self, options: dict[str, Any], where: str) -> Source | None:
        """Remove `file` or `dataset`, and what goes with it, from `options`."""
        if "file" in options and "dataset" in options:
            raise DataError(f"{where} needs either file = '...' or dataset = '...', not both.")
        if "file" in options:
            self.files.append(path := self.folder / str(options.pop("file")))
            reading = {key: options.pop(key) for key in _READING if key in options}
            return Source(lambda _: read_table(path, **reading))
        return _dataset(options.pop("dataset"), where) if "dataset" in options else None

    def within(self, options: Mapping[str, Any], where: str) -> dict[str, Any]:
        """`options`, with a source for each value such as `{ file = "agents.csv" }` or `{ part = "test" }`."""
        return {key: self._value(value, f"{key} in {where}") for key, value in options.items()}

    def _value(self, value: Any, where: str) -> Any:
        if isinstance(value, dict) and set(value) == {"part"}:
            return Source(lambda data: _part(data, value["part"]))
        if isinstance(value, dict) and set(value) <= {"file", "dataset", *_READING}:
            return self.take(dict(value), where) or value
        return value


def resolved(options: Mapping[str, Any], data: Any = None) -> dict[str, Any]:
    return {key: value.read(data) if isinstance(value, Source) else value for key, value in options.items()}


def _dataset(entry: Any, where: str) -> Source:
    if isinstance(entry, str):
        return Source(lambda _: datasets.load(entry))
    options, where = as_table(entry, f"dataset in {where}"), f"the dataset of {where}"
    make = named([getattr(datasets, name) for name in datasets.__all__], options.pop("type", None), where)
    check_options(make, options, f"{make.__name__} in {where}")
    return Source(lambda _: make(**options))


def _part(data: Any, name: Any) -> Any:
    parts = data._asdict() if hasattr(data, "_asdict") else getattr(data, "__dict__", {})
    require_one_of("part", name, [key for key in parts if not key.startswith("_")])
    return parts[name]
