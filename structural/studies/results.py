"""Everything that a study found, and the tables that it writes."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from structural.results.outcome import Outcome
from structural.results.result import Result
from structural.results.table import Table


@dataclass(frozen=True, eq=False)
class Part:
    """One result of a study, with what the report shows of it. A plain DataFrame is its own summary."""

    name: str
    result: Any
    level: float

    @cached_property
    def summary(self) -> pd.DataFrame:
        return self.result.summary(self.level) if self.has_plot else self.result

    @property
    def has_plot(self) -> bool:
        return isinstance(self.result, Result | Table)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return self.result.tables(self.level) if self._is_result else {}

    @cached_property
    def headline(self) -> list[str]:
        return self.result.headline(self.level) if self._is_result else []

    @property
    def title(self) -> str:
        return self.result.title if self._is_result else ""

    @property
    def findings(self) -> tuple[Any, ...]:
        return self.result.findings if self._is_result else ()

    @property
    def problems(self) -> list[str]:
        return [finding.message for finding in self.findings if finding.problem]

    @property
    def assumptions(self) -> tuple[str, ...]:
        return getattr(self.result, "assumptions", ()) if self._is_result else ()

    @property
    def is_outcome(self) -> bool:
        return isinstance(self.result, Outcome)

    @property
    def _is_result(self) -> bool:
        return isinstance(self.result, Result)


class Results:
    """The fit, the answers to the study's questions, and the exhibits that its family always shows."""

    def __init__(
        self,
        title: str,
        level: float,
        fit: Result,
        answers: dict[str, Any],
        exhibits: dict[str, Any],
        caveats: list[str],
        warnings: list[str],
    ) -> None:
        self.title, self.level, self.caveats = title, level, caveats
        self.fit = Part("Estimates", fit, level)
        self.answers = [Part(name, result, level) for name, result in answers.items()]
        self.exhibits = [Part(name, result, level) for name, result in exhibits.items()]
        owned = {problem for part in self.answers for problem in part.problems}
        others = [problem for part in (self.fit, *self.exhibits) for problem in part.problems]
        self.general_problems = list(dict.fromkeys([*(text for text in warnings if text not in owned), *others]))

    @property
    def problems(self) -> list[str]:
        own = [f"{part.name}: {problem}" for part in self.answers for problem in part.problems]
        return self.general_problems + own

    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table by its file name. The counterfactuals share one."""
        found = [("estimates", self.fit.summary), *self.fit.tables.items()]
        if outcomes := {part.name: part.summary for part in self.answers if part.is_outcome}:
            found.append(("counterfactuals", pd.concat(outcomes, names=["name"])))
        for part in (*self.exhibits, *self.answers):
            found += [] if part.is_outcome and part in self.answers else [(part.name, part.summary)]
            found += [(f"{part.name[:60]} {key}", table) for key, table in part.tables.items()]
        files: dict[str, pd.DataFrame] = {}
        for name, table in found:
            stem = re.sub(r"[^a-z0-9]+", "_", name.lower())[:100].strip("_") or "table"
            while f"{stem}.csv" in files:
                stem += "_2"
            files[f"{stem}.csv"] = table
        return files
