"""The rule for missing values that the research designs share."""

from collections.abc import Iterable

import pandas as pd

from structural.causal.samples import dropped_rows
from structural.errors import require_one_of
from structural.results.result import Finding
from structural.tables.sample import rows_with_values
from structural.tables.values import refuse_missing, row_locator


def complete_rows(frame: pd.DataFrame, names: Iterable[str], missing: str) -> tuple[pd.DataFrame, list[Finding]]:
    """The rows that have a value in every named column, and a count of the others if `missing` lets them be dropped."""
    require_one_of("missing", missing, ("refuse", "drop"))
    sparse = [name for name in names if frame[name].hasnans]
    if not sparse:
        return frame, []
    if missing == "refuse":
        remedy = " With missing='drop' they are left out and counted."
        refuse_missing(sparse[0], frame[sparse[0]].isna().to_numpy(), row_locator(frame.index), remedy)
    kept = frame[rows_with_values(frame, sparse)]
    return kept, dropped_rows(len(frame) - len(kept))
