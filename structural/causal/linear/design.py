"""A table and an equation as checked arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.causal.linear import effects
from structural.causal.linear.formula import Equation, term_text
from structural.errors import DataError, listing, require_one_of
from structural.numerics.memory import require_memory
from structural.results.result import Finding
from structural.tables.columns import column_names, read_weights
from structural.tables.expressions import columns_of
from structural.tables.formulas import Binder, ParsedTerm, Term, refuse_term, term_values
from structural.tables.frames import as_frame, column_name, match
from structural.tables.values import as_labels, is_categorical, row_locator

# An instrument with more categories than this is handled through its codes, and never written out as columns.
MOST_WRITTEN_OUT = 50
INTERCEPT = "intercept"


class Block(NamedTuple):
    """Named columns."""

    names: tuple[str, ...]
    values: np.ndarray

    def only(self, kept: np.ndarray) -> "Block":
        places = np.arange(len(self.names))[kept]
        whole = len(places) == len(self.names)
        return self if whole else Block(tuple(self.names[place] for place in places), self.values[:, places])


@dataclass(frozen=True, eq=False)
class Design:
    """One linear equation. `cells` are categorical instruments, and `absorbed` fixed effects, both as codes."""

    outcome: Block
    controls: Block
    endogenous: Block
    instruments: Block
    cells: dict[str, np.ndarray] = field(default_factory=dict)
    absorbed: Sequence[np.ndarray] = ()
    clusters: Sequence[np.ndarray] = ()
    periods: np.ndarray | None = None
    weights: np.ndarray | None = None
    findings: tuple[Finding, ...] = ()

    def __len__(self) -> int:
        return len(self.outcome.values)


def read_design(
    table: Any, equation: Equation, *, absorb: Any, cluster: Any, weight: Any, period: Any, missing: str
) -> Design:
    require_one_of("missing", missing, ("refuse", "drop"))
    frame = as_frame(table)
    absorbed, clusters = _crossings(frame, absorb, "absorb"), _crossings(frame, cluster, "cluster")
    weights, periods = column_names(frame, weight, "weight"), column_names(frame, period, "period")
    if len(clusters) > 2:
        raise DataError(f"cluster= takes one column or two, not {len(clusters)}.")
    terms = (equation.outcome, *equation.controls, *equation.endogenous, *equation.instruments)
    used = [column_name(frame, name, "The formula") for term in terms for _, part in term for name in columns_of(part)]
    used += [name for names in (*absorbed, *clusters, weights, periods) for name in names]
    frame, findings = _usable_rows(frame[list(dict.fromkeys(used))], absorbed, weights, missing)
    cells = {term_text(term): codes for term in equation.instruments if (codes := _cells(frame, term)) is not None}
    written_out = tuple(term for term in equation.instruments if term_text(term) not in cells)
    outcome, controls, endogenous, instruments = _blocks(
        frame, equation._replace(instruments=written_out), has_effects=bool(absorbed)
    )
    return Design(
        outcome,
        controls,
        endogenous,
        instruments,
        cells=cells,
        absorbed=[effects.cell_codes(frame, names) for names in absorbed],
        clusters=[effects.cell_codes(frame, names) for names in clusters],
        periods=_periods(frame, periods[0]) if periods else None,
        weights=read_weights(frame, weights[0]) if weights else None,
        findings=tuple(findings),
    )


def _crossings(frame: pd.DataFrame, wanted: Any, role: str) -> list[list[str]]:
    """The columns of each effect: `"state:year"` has two, unless a column has that very name."""
    entries = [] if wanted is None else list(wanted) if isinstance(wanted, list | tuple) else [wanted]
    crossed = [isinstance(entry, str) and match(entry, frame.columns) is None for entry in entries]
    return [
        column_names(frame, [name.strip() for name in entry.split(":")] if split else entry, role)
        for entry, split in zip(entries, crossed, strict=True)
    ]


def _usable_rows(
    frame: pd.DataFrame, absorbed: list[list[str]], weights: list[str], missing: str
) -> tuple[pd.DataFrame, list[Finding]]:
    findings = []

    def without(rows: np.ndarray, reason: str) -> pd.DataFrame:
        if rows.all():
            raise DataError(f"No row is left once those {reason} are dropped. Check the columns that are used.")
        if rows.any():
            findings.append(Finding(f"Dropped {rows.sum():,} of {rows.size:,} rows {reason}."))
        return frame[~rows] if rows.any() else frame

    if missing == "drop":
        frame = without(frame.isna().any(axis=1).to_numpy(), "with a missing value")
    elif (gaps := frame.isna()).any(axis=None):
        counts = ", ".join(f"{name!r} in {count:,}" for name, count in gaps.sum().items() if count)
        raise DataError(
            f"Values are missing in {row_locator(frame.index)(gaps.any(axis=1).to_numpy(), None)}: {counts}. "
            "Fill them in, or pass missing='drop' to leave these rows out."
        )
    if weights:
        frame = without(read_weights(frame, weights[0]) == 0, "with a weight of zero")
    codes = [effects.cell_codes(frame, names) for names in absorbed]
    frame = without(effects.singletons(codes, len(frame)), "that are alone in a level of a fixed effect")
    return frame, findings


def _cells(frame: pd.DataFrame, term: ParsedTerm) -> np.ndarray | None:
    """The codes of an instrument that is a product of categorical columns with many combinations."""
    names = []
    for _, expression in term:
        forced = expression[0] == "C"
        source = expression[1] if forced else expression
        if source[0] != "column":
            return None
        names.append(column_name(frame, source[1], "The formula"))
        if not forced and not is_categorical(frame[names[-1]]):
            return None
    codes = effects.cell_codes(frame, names)
    return codes if effects.levels(codes) > MOST_WRITTEN_OUT else None


def _blocks(frame: pd.DataFrame, equation: Equation, *, has_effects: bool) -> list[Block]:
    locate = row_locator(frame.index)
    binder, constant = Binder(frame, locate), has_effects or equation.has_intercept
    controls = binder.bind(equation.controls, has_constant=constant)

    def beside_controls(terms: tuple[ParsedTerm, ...]) -> tuple[Term, ...]:
        # Which category is left out of a product depends on the controls, too.
        both = binder.bind((*equation.controls, *terms), has_constant=constant)
        return both[len(binder.bind(equation.controls, has_constant=constant)) :] if terms else ()

    outcome = binder.bind((equation.outcome,), has_constant=False)
    if len(outcome) != 1:
        raise DataError(f"The outcome must be numbers, not categories such as {listing([t.name for t in outcome])}.")
    if equation.has_intercept and not has_effects:
        controls = (Term(INTERCEPT, ("number", 1.0)), *controls)
    parts = [outcome, controls, beside_controls(equation.endogenous), beside_controls(equation.instruments)]
    width = sum(map(len, parts))
    remedy = "Give categorical controls in absorb=, which never writes them out."
    require_memory(5 * len(frame) * width, f"{width:,} columns of {len(frame):,} rows", remedy)
    features = binder.encoding.features(frame, locate)

    def block(terms: tuple[Term, ...]) -> Block:
        values = np.empty((len(frame), len(terms)), order="F")
        for place, term in enumerate(terms):
            values[:, place] = term_values(term, features)
            if not (finite := np.isfinite(values[:, place])).all():
                refuse_term(term, ~finite, features, binder.encoding, locate)
        return Block(tuple(term.name for term in terms), values)

    return list(map(block, parts))


def _periods(frame: pd.DataFrame, name: str) -> np.ndarray:
    codes, labels = as_labels(frame[name], row_locator(frame.index), fold_case=False)
    if pd.api.types.is_string_dtype(labels) and not isinstance(frame[name].dtype, pd.CategoricalDtype):
        raise DataError(f"Column {name!r} holds text such as {listing(labels, 3)}. Make it numbers or dates, in order.")
    return codes
