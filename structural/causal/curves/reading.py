"""The table behind a response curve."""

from dataclasses import replace
from typing import Any

import numpy as np

from structural.causal.folds import content_order
from structural.causal.samples import dropped_rows, require_varying_outcome
from structural.errors import DataError, require_one_of
from structural.results.result import Finding
from structural.tables.sample import Sample, read_sample
from structural.tables.treatment import Treatment


def read_instrumented(
    data: Any, missing: str, fewest_rows: int, **roles: Any
) -> tuple[Sample, Treatment, list[Finding]]:
    require_one_of("missing", missing, ("refuse", "drop"))
    sample = read_sample(data, missing=missing, **roles)
    if sample.treatment is None or not sample.instruments:
        raise DataError("treatment= and instruments= must each name a column.")
    if len(sample) < fewest_rows:
        raise DataError(f"A flexible curve needs at least {fewest_rows} rows, not {len(sample)}. Use causal.iv.")
    require_varying_outcome(sample)
    # Minibatches go by position, so the rows are put in an order that does not depend on the table's.
    order = content_order(sample)
    dose, *instruments = (replace(own, values=own.values[order]) for own in (sample.treatment, *sample.instruments))
    columns = {name: getattr(sample, name) for name in ("index", "outcome", "features", "clusters", "weights")}
    ordered = {name: values[order] for name, values in columns.items() if values is not None}
    return (
        replace(sample, treatment=dose, instruments=tuple(instruments), **ordered),
        dose,
        dropped_rows(sample.dropped),
    )


def instrument_features(sample: Sample) -> tuple[np.ndarray, tuple[int, ...]]:
    """The instruments as columns, and each one's number of labels, which is zero for a number."""
    levels = tuple(0 if each.arms is None or each.binary else len(each.arms) for each in sample.instruments)
    return np.column_stack([each.values for each in sample.instruments]), levels


def covariate_levels(sample: Sample) -> tuple[int, ...]:
    return tuple(len(sample.covariates.levels.get(name, ())) for name in sample.covariates.names)
