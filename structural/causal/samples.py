"""The checks that every estimator of an effect makes of its sample."""

import numpy as np

from structural.errors import DataError
from structural.results.result import Finding
from structural.tables.sample import Sample


def require_varying_outcome(sample: Sample) -> None:
    if np.ptp(sample.outcome) == 0:
        raise DataError(f"The outcome {sample.outcome_name!r} is the same in every row, so it shows no effect.")


def dropped_rows(count: int) -> list[Finding]:
    return [Finding(f"Dropped {count:,} rows with a missing value.")] if count else []
