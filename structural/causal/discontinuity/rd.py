"""Sharp, fuzzy and kink designs by local polynomials."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.discontinuity.bandwidths import RULES, choose_bandwidths, has_mass_points, reference_bandwidth
from structural.causal.discontinuity.bins import binned_means, fitted_curve
from structural.causal.discontinuity.checks import design_findings
from structural.causal.discontinuity.density import density_test
from structural.causal.discontinuity.estimate import RDEstimate
from structural.causal.discontinuity.jumps import Jump, limits
from structural.causal.discontinuity.reading import Split, split_at_cutoff
from structural.causal.discontinuity.sides import KERNELS, LocalFit, Side, adjustment
from structural.causal.robust_sets import MomentTest
from structural.causal.small_samples import RowwiseEstimate
from structural.distributed.calls import collective
from structural.errors import DataError, listing, require_count, require_one_of
from structural.results.result import Finding

_HIGHEST_ORDER = 3
_ROWS = ("effect", "reduced_form", "first_stage")


@collective()
def rd(
    data: Any,
    *,
    outcome: str,
    running: str,
    cutoff: float = 0,
    treatment: str | None = None,
    covariates: Any = (),
    cluster: str | None = None,
    weight: str | None = None,
    kink: bool = False,
    order: int | None = None,
    kernel: str = "triangular",
    bandwidth: Any = "mse",
    bias_bandwidth: Any = None,
    covariance: str = "neighbours",
    small_sample: bool = True,
    bins: int = 20,
    control: Any = None,
    missing: str = "refuse",
) -> RDEstimate:
    """The effect at a cutoff: the outcome just above it, less the outcome just below.

    Args:
        data: A pandas or polars data frame.
        outcome: The outcome's column.
        running: The column that decides treatment. Rows at the cutoff count as above it.
        cutoff: Where treatment changes.
        treatment: For a fuzzy design, the treatment received or its dose. The outcome's jump is divided by its jump.
        covariates: Columns fixed before treatment, which sharpen the estimate.
        cluster: A column of labels. Rows that share one may be dependent.
        weight: A column of sampling weights.
        kink: Estimate the change in slope, not in level.
        order: Of the local polynomial: 1 by default, and 2 for a kink.
        kernel: `"triangular"`, `"epanechnikov"` or `"uniform"`.
        bandwidth: `"mse"`, `"mse_each_side"`, `"coverage"`, a number, or a pair for below and above.
        bias_bandwidth: A number or a pair. By default it is chosen with the bandwidth, or equals one that is given.
        covariance: Without clusters, where residuals come from: `"neighbours"`, `"hc0"` or `"hc1"`.
        small_sample: Widen intervals that rest on few rows or clusters.
        bins: The most bins on each side of the plot.
        control: The untreated label of `treatment`, where it is not obvious.
        missing: `"refuse"` missing values, or `"drop"` and count their rows.
    """
    derivative = int(bool(kink))
    order = derivative + 1 if order is None else order
    require_count("order", order, derivative)
    require_one_of("order", order, range(derivative, _HIGHEST_ORDER + 1))
    require_count("bins", bins, 1)
    require_one_of("kernel", kernel, KERNELS)
    require_one_of("covariance", covariance, ("neighbours", "hc0", "hc1"))
    roles = {"outcome": outcome, "treatment": treatment, "covariates": covariates, "cluster": cluster, "weight": weight}
    split = split_at_cutoff(data, running, cutoff, roles | {"control": control}, missing, kernel, covariance)
    sides = split.sides
    widths, bias_widths = _bandwidths(sides, bandwidth, bias_bandwidth, order, derivative)
    pairs = [(side, side.fit(width, order)) for side, width in zip(sides, widths, strict=True)]
    _require_variation(split, pairs)
    halves = [
        limits(side, near, side.fit(width, order + 1), derivative)
        for (side, near), width in zip(pairs, bias_widths, strict=True)
    ]
    plain, corrected = (Jump(parts, small_sample) for parts in zip(*halves, strict=True))
    mixes, kept = adjustment(pairs)
    design = f"{'Sharp' if treatment is None else 'Fuzzy'} regression {'kink' if kink else 'discontinuity'}"
    fit = RDEstimate(
        **_effects(design, split, plain, corrected, mixes),
        observations=sum(len(side.distance) for side in sides),
        assumptions=_assumptions(split.labels, kink),
        sides=_sides_table(pairs, bias_widths),
        density=density_test(sides, reference_bandwidth(sides)),
        balance=_balance(split, corrected, kept),
        bins=pd.concat([binned_means(*pair, cutoff, bins) for pair in pairs], ignore_index=True),
        curves=pd.concat([fitted_curve(*pair, cutoff) for pair in pairs], ignore_index=True),
        cutoff=float(cutoff),
        labels=split.labels,
    )
    nearest = np.array([side.distance[0] for side in sides])
    fit = replace(fit, findings=(*design_findings(fit, nearest), *_data_findings(split, kept)))
    fit.warn_of_problems()
    return fit


def _bandwidths(sides: list[Side], main: Any, bias: Any, order: int, derivative: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(main, str):
        require_one_of("bandwidth", main, RULES)
        widths, bias_widths = choose_bandwidths(sides, main, order, derivative)
    else:
        widths = bias_widths = _pair("bandwidth", main)
    return widths, bias_widths if bias is None else _pair("bias_bandwidth", bias)


def _pair(argument: str, given: Any) -> np.ndarray:
    widths = np.ravel(given)
    if widths.dtype.kind not in "iuf" or widths.size not in (1, 2) or not (np.isfinite(widths) & (widths > 0)).all():
        raise DataError(f"{argument}= takes a positive number, or a pair for below and above, not {given!r}.")
    return widths * np.ones(2)


def _require_variation(split: Split, pairs: list[tuple[Side, LocalFit]]) -> None:
    for place, label in enumerate(split.labels[1:]):
        ends = [extreme(side.columns[place, : fit.rows]) for side, fit in pairs for extreme in (np.min, np.max)]
        if np.ptp(ends) == 0:
            lack = "there is no first stage" if place else "it shows no effect"
            raise DataError(f"{label!r} is the same in every row near the cutoff, so {lack}. Check cutoff=.")
    for side, fit in pairs:
        if side.clusters is not None and np.ptp(side.clusters[: fit.rows]) == 0:
            raise DataError(
                f"The rows just {side.name} the cutoff are all in one cluster, so no standard error exists. "
                "Use finer clusters or a wider bandwidth."
            )


def _effects(design: str, split: Split, plain: Jump, corrected: Jump, mixes: np.ndarray) -> dict[str, Any]:
    """The fields that hold estimates. A ratio's bias and variance are those of its linear approximation."""
    names, values, rows = _ROWS[: 2 * len(mixes) - 1], mixes @ plain.values, mixes
    if fuzzy := len(mixes) == 2:
        _require_first_stage(split, plain, values[1])
        ratio = values[0] / values[1]
        values, rows = np.append(ratio, values), np.vstack([(mixes[0] - ratio * mixes[1]) / values[1], mixes])
    robust = _robust(
        f"{design}, bias-corrected", names, values + rows @ (corrected.values - plain.values), corrected, rows
    )
    covariance = rows @ plain.covariance @ rows.T
    fields = {"description": design, "names": names, "values": values, "covariance": covariance, "robust": robust}
    if fuzzy:
        degrees = None if np.isinf(robust.degrees[0]) else float(robust.degrees[0])
        fields["test"] = MomentTest(
            robust.values[1:, None], robust.covariance[1:, 1:] * robust.stretch[1:].max() ** 2, degrees
        )
    return fields


def _require_first_stage(split: Split, plain: Jump, jump: float) -> None:
    size = sum(np.abs(part.side.columns[1, : len(part.weights)]) @ np.abs(part.weights) for part in plain.limits)
    if abs(jump) <= 1e-10 * size:
        raise DataError(
            f"{split.labels[2]!r} does not change at all at the cutoff, so there is no first stage. Check cutoff=, and "
            "use kink=True if only its slope changes."
        )


def _robust(words: str, names: tuple[str, ...], values: np.ndarray, jump: Jump, rows: np.ndarray) -> RowwiseEstimate:
    degrees, stretch = np.transpose([jump.allowance(row) for row in rows])
    covariance = rows @ jump.covariance @ rows.T
    return RowwiseEstimate(
        description=words,
        names=names,
        values=values,
        covariance=covariance,
        degrees=degrees,
        stretch=stretch,
    )


def _balance(split: Split, corrected: Jump, kept: np.ndarray) -> RowwiseEstimate | None:
    if not kept.any():
        return None
    rows = np.eye(len(split.sides[0].columns))[split.sides[0].responses :][kept]
    names = tuple(np.array(split.covariates)[kept].tolist())
    return _robust("Change in each covariate at the cutoff", names, rows @ corrected.values, corrected, rows)


def _sides_table(pairs: list[tuple[Side, LocalFit]], bias_widths: np.ndarray) -> pd.DataFrame:
    columns = {
        "bandwidth": [fit.bandwidth for _, fit in pairs],
        "bias_bandwidth": bias_widths,
        "rows": [len(side.distance) for side, _ in pairs],
        "rows_used": [fit.rows for _, fit in pairs],
        "values_used": [side.values_within(fit.bandwidth) for side, fit in pairs],
    }
    return pd.DataFrame(columns, pd.Index([side.name for side, _ in pairs], name="side"))


def _data_findings(split: Split, kept: np.ndarray) -> list[Finding]:
    findings = list(split.findings)
    if has_mass_points(split.sides):
        values = sum(len(side.starts) for side in split.sides)
        words = f"{split.labels[0]!r} has mass points: {values:,} distinct values."
        findings.append(Finding(f"{words} If the rows that share one are a single event, name it in cluster=."))
    if not kept.all():
        dropped = listing(np.array(split.covariates)[~kept])
        findings.append(Finding(f"Dropped {dropped}: near the cutoff, constant or collinear with other terms."))
    return findings


def _assumptions(labels: tuple[str, ...], kink: bool) -> tuple[str, ...]:
    smooth = "have no kink at" if kink else "be continuous through"
    assumptions = [
        f"Without the treatment, the mean of {labels[1]!r} would {smooth} the cutoff: nothing else changes there, and "
        f"units cannot set {labels[0]!r} precisely.",
        "The effect is that for units at the cutoff, and may differ elsewhere.",
    ]
    moved = "The cutoff moves everyone's treatment the same way, and the effect is for those whom it moves."
    return (*assumptions, *[moved] * (len(labels) > 2))
