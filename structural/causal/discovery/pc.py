"""The order-independent PC algorithm."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.complete_rows import complete_rows
from structural.causal.discovery.graph import CausalGraph
from structural.causal.discovery.independence import Tester
from structural.causal.discovery.knowledge import Knowledge
from structural.causal.discovery.orientation import on_cycles, orient
from structural.causal.discovery.skeleton import Skeleton, find_skeleton, judge_triples
from structural.distributed.calls import collective
from structural.errors import DataError, listing, require_count
from structural.numerics.linear import dependent_columns
from structural.numerics.memory import require_memory
from structural.numerics.threads import progress_bar
from structural.results.result import Finding
from structural.tables.columns import column_names
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame

_LEAST_ROWS = 10
_SKEWED = 2.0
_CONFLICT_SHARE = 0.25


@collective()
def discover(
    data: Any,
    *,
    columns: Any = None,
    alpha: float = 0.05,
    tiers: Any = None,
    required: Any = None,
    forbidden: Any = None,
    max_conditioning: int | None = None,
    resamples: int = 0,
    missing: str = "refuse",
    seed: int = 0,
) -> CausalGraph:
    """The causal graphs that fit the data's conditional independences, by the PC algorithm with Fisher's z test.

    Args:
        data: A pandas or polars data frame of independent rows.
        columns: The variables; by default every column. They are numbers, or have two labels.
        alpha: The size of each test. A smaller one gives fewer links.
        tiers: Lists of columns, earliest first. Nothing causes a column of an earlier tier.
        required: (cause, effect) pairs that are arrows whatever the data say.
        forbidden: (cause, effect) pairs that cannot be arrows. Forbid both ways to rule out a link.
        max_conditioning: The most variables that one test holds fixed; by default there is no limit.
        resamples: How many bootstrap samples to search again, to see how often each link and arrow comes back.
        missing: `"refuse"` missing values, or `"drop"` and count their rows.
        seed: For the resamples.
    """
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise DataError(f"alpha= is a probability between 0 and 1, such as 0.05, not {alpha!r}.")
    for name, value in {"max_conditioning": max_conditioning or 0, "resamples": resamples, "seed": seed}.items():
        require_count(name, value, 0)
    names, values, findings = _read(data, columns, missing)
    deepest = min(len(values) - 4, len(names) if max_conditioning is None else max_conditioning)
    search = _Search(Knowledge.of(names, tiers, required, forbidden), float(alpha), deepest)
    correlation = _correlation(values)
    _require_distinct(correlation, np.array(names), len(values))
    skeleton, arrows, conflicts = search.run(correlation, len(values))
    sources, targets = np.nonzero(arrows | np.triu(skeleton.linked & ~arrows.T))
    links = {"directed": arrows, "estimate": skeleton.weakest, "conditioned": skeleton.sizes}
    if resamples:
        link_share, arrow_share = search.shares(values, resamples, seed)
        links |= {"link_share": link_share, "arrow_share": np.where(arrows, arrow_share, np.nan)}
    ends = {"source": np.array(names)[sources], "target": np.array(names)[targets]}
    graph = CausalGraph(
        variables=tuple(names),
        links=pd.DataFrame(ends | {name: matrix[sources, targets] for name, matrix in links.items()}),
        correlation=correlation,
        observations=len(values),
        alpha=float(alpha),
        findings=(*_graph_findings(skeleton, arrows, conflicts, names), *_shape_findings(values, names), *findings),
    )
    graph.warn_of_problems()
    return graph


@dataclass(frozen=True)
class _Search:
    knowledge: Knowledge
    alpha: float
    deepest: int

    def run(self, correlation: np.ndarray, rows: int) -> tuple[Skeleton, np.ndarray, np.ndarray]:
        tester, known = Tester(correlation, rows), self.knowledge
        skeleton = find_skeleton(
            tester, known.allowed_links, known.required | known.required.T, self.alpha, self.deepest
        )
        return skeleton, *orient(skeleton.linked, known.directions, *judge_triples(tester, skeleton, self.alpha))

    def shares(self, values: np.ndarray, count: int, seed: int) -> np.ndarray:
        """How often each link and each arrow is found in bootstrap samples."""
        rng, totals = np.random.default_rng(seed), np.zeros((2, *self.knowledge.required.shape))
        values = values[np.lexsort(values.T)]
        with progress_bar("Resampling", count) as bar:
            for _ in range(count):
                resample = values[rng.integers(len(values), size=len(values))]
                skeleton, arrows, _ = self.run(_correlation(resample), len(values))
                totals += (skeleton.linked, arrows)
                bar.update()
        return totals / count


def _read(table: Any, columns: Any, missing: str) -> tuple[list[str], np.ndarray, list[Finding]]:
    """The sorted names, and their standardised values."""
    frame = as_frame(table)
    names = sorted(set(frame.columns if columns is None else column_names(frame, columns, "columns")))
    frame, findings = complete_rows(frame, names, missing)
    if len(names) < 2 or len(frame) < _LEAST_ROWS:
        raise DataError(f"Discovery needs two columns and {_LEAST_ROWS} rows, not {len(names)} and {len(frame)}.")
    require_memory(12 * len(names) ** 2 + 3 * len(names) * len(frame), f"{len(names):,} variables", "Use fewer.")
    reading = Covariates.of(frame, names)
    if labelled := [name for name, labels in reading.levels.items() if len(labels) > 2]:
        raise DataError(
            f"The columns {listing(labelled)} hold more than two labels, and the test is for numbers. Leave them out "
            "with columns=, or give ordered labels their scores."
        )
    values = reading.read(frame)
    if (constant := np.ptp(values, axis=0) == 0).any():
        raise DataError(f"The columns {listing(np.array(names)[constant])} are the same in every row. Leave them out.")
    values -= values.mean(axis=0)
    values /= values.std(axis=0)
    return names, values, findings


def _correlation(values: np.ndarray) -> np.ndarray:
    means = values.mean(axis=0)
    covariance = values.T @ values / len(values) - np.outer(means, means)
    # A rare label can be absent from a resample.
    spread = np.sqrt(np.maximum(np.diag(covariance), 1e-12))
    correlation = covariance / np.outer(spread, spread)
    np.fill_diagonal(correlation, 1.0)
    return correlation


def _require_distinct(correlation: np.ndarray, names: np.ndarray, rows: int) -> None:
    # With as many columns as rows some sum is always exact, so only copies can be told.
    copies = np.flatnonzero((np.abs(correlation) > 1 - 1e-10).sum(axis=0) > 1)
    if (dependent := dependent_columns(correlation, 1e-10) if rows > len(names) + 1 else copies).size:
        raise DataError(
            f"The columns {listing(names[dependent], 20)} are collinear: one is an exact sum of multiples of the "
            "others, so tests that hold them fixed mean nothing. Leave one out."
        )


def _graph_findings(skeleton: Skeleton, arrows: np.ndarray, conflicts: np.ndarray, names: list[str]) -> list[Finding]:
    cut = "" if skeleton.exhausted else " Larger sets were not tried, so some links may be indirect."
    findings = [Finding(f"Tests held up to {skeleton.depth} variables fixed. A missing link may be a weak one.{cut}")]
    if conflicts.any():
        pairs = [f"{names[first]} - {names[second]}" for first, second in np.argwhere(np.triu(conflicts))]
        words = (
            f"The evidence on the direction of {len(pairs):,} links conflicts ({listing(pairs)}), which hidden causes "
            "or errors in the tests can bring about. They are undirected, unless background knowledge directs them."
        )
        findings.append(Finding(words, problem=bool(conflicts.sum() > _CONFLICT_SHARE * skeleton.linked.sum())))
    if (cyclic := on_cycles(arrows).any(axis=1)).any():
        words = f"Background knowledge directs the links among {listing(np.array(names)[cyclic])} in a cycle. Check it."
        findings.append(Finding(words, problem=True))
    return findings


def _shape_findings(values: np.ndarray, names: list[str]) -> list[Finding]:
    if not (skewed := np.abs(np.einsum("rc,rc,rc->c", values, values, values)) > _SKEWED * len(values)).any():
        return []
    words = f"The columns {listing(np.array(names)[skewed])} are very skewed, so a few rows may decide their links."
    return [Finding(f"{words} Compare the graph of their logarithms or ranks.")]
