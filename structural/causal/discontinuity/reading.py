"""A table as the two sides of a cutoff."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from structural.causal.complete_rows import complete_rows
from structural.causal.discontinuity.sides import Side
from structural.causal.learners import indicator_matrix
from structural.causal.samples import require_varying_outcome
from structural.errors import DataError
from structural.results.result import Finding
from structural.tables.columns import column_names, read_numbers
from structural.tables.frames import as_frame
from structural.tables.sample import read_sample


class Split(NamedTuple):
    """`labels` names the running variable and the responses."""

    sides: list[Side]
    labels: tuple[str, ...]
    covariates: list[str]
    findings: list[Finding]


def split_at_cutoff(
    table: Any, running: Any, cutoff: float, roles: dict[str, Any], missing: str, kernel: str, covariance: str
) -> Split:
    """`roles` holds arguments of `read_sample`. Rows at the cutoff are above it, and rows of no weight are left out."""
    if not isinstance(cutoff, Real) or not np.isfinite(cutoff):
        raise DataError(f"cutoff= is a number on the scale of the running variable, not {cutoff!r}.")
    frame = as_frame(table)
    (name,) = column_names(frame, [running], "running")
    named = {role: column_names(frame, names, role) for role, names in roles.items() if role != "control"}
    if name in named["outcome"] + named["treatment"]:
        raise DataError(f"Column {name!r} is the running variable, so it cannot also be the outcome or the treatment.")
    frame, findings = complete_rows(frame, [name, *(column for names in named.values() for column in names)], missing)
    if frame[name].dtype.kind in "mM":
        raise DataError(f"Column {name!r} holds dates or durations. Turn it into a number, such as days to the cutoff.")
    if str(frame[name].dtype).lower().startswith(("float32", "float[")):
        # In single precision 2.3 is a little under 2.3, which would put the rows at the cutoff below it.
        cutoff = float(np.float32(cutoff))
    sample, score = read_sample(frame, **roles), read_numbers(frame, name) - cutoff
    require_varying_outcome(sample)
    if (cause := sample.treatment) is not None and cause.arms is not None and not cause.binary:
        raise DataError(f"Column {cause.name!r} has {len(cause.arms)} labels. The treatment must be two, or a number.")
    features, covariates = indicator_matrix(sample) if named["covariates"] else (sample.features, [])
    responses = [sample.outcome, *([] if cause is None else [cause.values])]
    order = np.argsort(score)
    if named["weight"]:
        order = order[sample.weights[order] > 0]
    score, columns = score[order], [*responses, *features.T]
    if (below := int(np.searchsorted(score, 0.0))) in (0, len(score)):
        raise DataError(
            f"No row has {name!r} {'below' if below == 0 else 'at or above'} the cutoff of {cutoff:g}: it runs from "
            f"{score[0] + cutoff:g} to {score[-1] + cutoff:g}. Set cutoff= to the value at which treatment changes."
        )
    centres, sides = np.array([column.mean() for column in columns]), []
    for sign, part in ((-1, slice(below - 1, None, -1)), (1, slice(below, None))):
        rows, values = order[part], np.empty((len(columns), len(score[part])))
        for place, column in enumerate(columns):
            np.subtract(column[rows], centres[place], out=values[place])
        weights = sample.weights[rows] if named["weight"] else None
        clusters = None if sample.clusters is None else sample.clusters[rows]
        sides.append(
            Side(sign, np.abs(score[part]), values, centres, len(responses), weights, clusters, kernel, covariance)
        )
    labels = (name, sample.outcome_name, *named["treatment"])
    return Split(sides, labels, covariates, findings)
