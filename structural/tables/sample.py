"""A data frame's outcome, treatment, covariate, cluster and weight columns as checked arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, require_one_of
from structural.storable import storable
from structural.tables.columns import column_names, read_clusters, read_numbers, read_weights
from structural.tables.covariates import Covariates
from structural.tables.frames import as_frame
from structural.tables.treatment import Treatment, read_treatment


@storable
@dataclass(frozen=True, eq=False)
class Sample:
    """The checked arrays of one analysis, in the order of the table's rows.

    Attributes:
        index: The table's row labels.
        outcome_name: The outcome's column.
        outcome: Its values.
        covariates: How `features` was read.
        features: Rows by covariates.
        treatment: None if there is none.
        instruments: One for each column named.
        clusters: Each row's cluster, numbered from zero; None if rows are independent.
        weights: Sampling weights with a mean of one; all ones if none were given.
        kept: Which rows of the table these are, where those with missing values were to be dropped.
    """

    index: pd.Index
    outcome_name: str
    outcome: np.ndarray
    covariates: Covariates
    features: np.ndarray
    treatment: Treatment | None
    instruments: tuple[Treatment, ...]
    clusters: np.ndarray | None
    weights: np.ndarray
    kept: np.ndarray | None = None

    @property
    def dropped(self) -> int:
        return 0 if self.kept is None else len(self.kept) - len(self)

    def __len__(self) -> int:
        return len(self.outcome)


def read_sample(
    table: Any,
    *,
    outcome: Any,
    treatment: Any = None,
    instruments: Any = (),
    covariates: Any = (),
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    missing: str = "refuse",
) -> Sample:
    """Read the columns of one analysis. Every fault is a `DataError` that names the column and the rows.

    Args:
        table: A pandas or polars data frame.
        outcome: A column of numbers, or of yes and no.
        treatment: See `read_treatment`.
        instruments: Columns read as the treatment is.
        covariates: Columns of numbers or labels.
        cluster: A column of labels. Rows that share one may be dependent.
        weight: A column of sampling weights.
        control: The label of the control arm. It is required for two labels of which neither reads like one.
        missing: `"refuse"` missing values, `"drop"` their rows, or `"keep"` them as NaN in the covariates alone.
    """
    require_one_of("missing", missing, ("refuse", "drop", "keep"))
    frame = as_frame(table)
    given = {"outcome": [outcome], "treatment": treatment, "instruments": instruments, "covariates": covariates}
    roles = {role: column_names(frame, names, role) for role, names in given.items()}
    _require_distinct(roles)
    roles |= {"cluster": column_names(frame, cluster, "cluster"), "weight": column_names(frame, weight, "weight")}
    for role in ("treatment", "cluster", "weight"):
        if len(roles[role]) > 1:
            raise DataError(f"{role}= takes one column, not {listing(roles[role])}.")
    kept = None
    if missing == "drop":
        kept = rows_with_values(frame, [name for names in roles.values() for name in names])
        frame = frame[kept]
    cause = read_treatment(frame, roles["treatment"][0], control) if roles["treatment"] else None
    if cause is not None and cause.binary:
        cause.require_control("The sign of an effect")
    encoding = Covariates.of(frame, roles["covariates"], allow_missing=missing == "keep")
    return Sample(
        index=frame.index,
        outcome_name=roles["outcome"][0],
        outcome=read_numbers(frame, roles["outcome"][0]),
        covariates=encoding,
        features=encoding.read(frame),
        treatment=cause,
        instruments=tuple(read_treatment(frame, name) for name in roles["instruments"]),
        clusters=read_clusters(frame, roles["cluster"][0]) if roles["cluster"] else None,
        weights=read_weights(frame, roles["weight"][0]) if roles["weight"] else np.ones(len(frame)),
        kept=kept,
    )


def rows_with_values(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Which rows have a value in every named column. If none has, that is a `DataError`."""
    kept = frame[names].notna().all(axis=1).to_numpy()
    if not kept.any():
        raise DataError("Every row has a missing value in some column that is used. Leave out the sparse columns.")
    return kept


def _require_distinct(roles: Mapping[str, list[str]]) -> None:
    seen: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if name in seen:
                places = f"twice in {role}=" if seen[name] == role else f"in both {seen[name]}= and {role}="
                raise DataError(f"Column {name!r} is named {places}. A column can play one role, once.")
            seen[name] = role
