"""The base of every result, and findings in plain words."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import pandas as pd

from structural.errors import warn
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True)
class Finding:
    """One thing that was checked. A problem limits how far the result can be trusted."""

    message: str
    problem: bool = False


class Diagnostics(str):
    """Findings as readable text, problems first. `problems` lists them and `ok` says that there are none."""

    findings: tuple[Finding, ...]

    def __new__(cls, findings: Iterable[Finding]) -> "Diagnostics":
        ordered = tuple(sorted(findings, key=lambda finding: not finding.problem))
        text = super().__new__(cls, "\n".join(("PROBLEM: " if f.problem else "") + f.message for f in ordered))
        text.findings = ordered
        return text

    def __getnewargs__(self) -> tuple[tuple[Finding, ...]]:  # type: ignore[override]
        return (self.findings,)

    @property
    def problems(self) -> list[str]:
        return [finding.message for finding in self.findings if finding.problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return str(self)


class Result(ABC):
    """An answer with `summary()`, `plot()`, `diagnostics()`, and a readable form in a terminal or a notebook."""

    findings: tuple[Finding, ...]

    @property
    @abstractmethod
    def title(self) -> str:
        """One line that says what this is."""

    @abstractmethod
    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """The estimates and their intervals."""

    @abstractmethod
    def plot(self, level: float = 0.95) -> "Figure":
        """The summary as a Matplotlib figure."""

    def headline(self, level: float = 0.95) -> list[str]:
        """The answer in a few sentences, if it has a short one."""
        return []

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        """What else a study should write out beside the summary, by name."""
        return {}

    def diagnostics(self) -> Diagnostics:
        """What was checked and what was found, in plain words."""
        return Diagnostics(self.findings)

    def warn_of_problems(self) -> None:
        for problem in Diagnostics(self.findings).problems:
            warn(problem)

    def __repr__(self) -> str:
        table = self.summary().to_string(max_rows=60, float_format=format_number)
        return "\n".join([self.title, table, *(f"PROBLEM: {problem}" for problem in self.diagnostics().problems)])

    def _repr_html_(self) -> str:
        table = self.summary().to_html(max_rows=60, float_format=format_number, border=0)
        problems = "".join(f"<p><b>Problem:</b> {escape(problem)}</p>" for problem in self.diagnostics().problems)
        return f"<div><p><b>{escape(self.title)}</b></p>{table}{problems}</div>"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
