"""`iv`: a linear equation with endogenous terms."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.iv_estimate import IVEstimate
from structural.causal.linear import selection
from structural.causal.linear.covariance import Dependence
from structural.causal.linear.design import INTERCEPT, Design, read_design
from structural.causal.linear.estimators import METHODS, overidentification, solve
from structural.causal.linear.formula import parse_equation
from structural.causal.linear.projection import Projection, project
from structural.causal.linear.strength import Strength, measure_strength
from structural.distributed.calls import collective
from structural.errors import DataError, require_count, require_one_of
from structural.results.result import Finding
from structural.scores.averages import few_clusters

_FEW_EFFECTIVE_CLUSTERS = 6
EXCLUSION = (
    "The instruments are as good as random given the controls, and reach the outcome only through the treatment."
)
_EXOGENEITY = "With no instrument, a coefficient is an effect only if nothing omitted is related to its term."


@collective()
def iv(
    data: Any,
    formula: str,
    *,
    absorb: Any = None,
    cluster: Any = None,
    method: str = "2sls",
    covariance: str = "hc1",
    weight: Any = None,
    period: Any = None,
    lags: int | None = None,
    select: str | None = None,
    missing: str = "refuse",
    seed: int = 0,
) -> IVEstimate:
    """Linear instrumental variables. `estimate` is the coefficient of the first endogenous term.

    Args:
        data: A pandas or polars data frame.
        formula: Such as `"lwage ~ exper + [educ ~ nearc4]"`. Without brackets it is least squares.
        absorb: Columns whose fixed effects are removed. `"state:year"` has an effect for each combination.
        cluster: A column, or two for two-way clustering.
        method: `"2sls"`, `"liml"`, `"fuller"` or `"gmm"` (two-step).
        covariance: `"hc1"`, `"hc0"` (no small-sample factor, with clusters too), `"iid"` or `"hac"`.
        weight: A column of sampling weights.
        period: For HAC errors, the column of time. Rows that share a period are summed, as in Driscoll-Kraay.
        lags: For HAC errors; by default `4 (periods / 100) ** (2 / 9)`.
        select: `"instruments"`, `"controls"` or `"both"`, to keep only those that a lasso chooses.
        missing: `"refuse"` missing values, or `"drop"` their rows.
        seed: For the wild bootstrap that measures the strength of many instruments.
    """
    require_one_of("method", method, METHODS)
    require_one_of("select", select, selection.CHOICES)
    equation = parse_equation(formula)
    if select in ("instruments", "both") and not equation.instruments:
        raise DataError(f"select={select!r} needs instruments in the formula, as in 'y ~ x + [d ~ z1 + z2]'.")
    design = read_design(data, equation, absorb=absorb, cluster=cluster, weight=weight, period=period, missing=missing)
    chosen = design if select is None else selection.select(design, select)
    offered = dataclasses.replace(design, controls=chosen.controls) if select in ("instruments", "both") else None
    estimate = estimate_design(chosen, method, covariance, lags, seed, offered)
    estimate.warn_of_problems()
    return estimate


def estimate_design(
    design: Design, method: str, covariance: str, lags: int | None, seed: int, offered: Design | None = None
) -> IVEstimate:
    """`offered` is the design with every instrument, if those of `design` were chosen from it."""
    require_count("seed", seed, 0)
    if method == "gmm" and design.cells:
        raise DataError(
            f"GMM cannot weight as many moments as {next(iter(design.cells))!r} has categories. Use method='liml' or "
            "'fuller', or select='instruments'."
        )
    found, endogenous = project(design), design.endogenous.names
    names = (*endogenous, *found.controls.names)
    if not names:
        raise DataError("The formula has no term that the fixed effects leave anything of.")
    dependence = Dependence.of(design, covariance, lags, found.absorbed_rank)
    solution = solve(method, found, dependence)
    no_strength = Strength(pd.DataFrame(columns=["effective_f", "needed"], dtype=float), ())
    strength = measure_strength(found, dependence, endogenous, seed) if endogenous else no_strength
    strength = strength if offered is None else selection.honest_strength(strength, offered, dependence, seed)
    hansen = overidentification(found, dependence)
    estimator = METHODS[method] if endogenous else "Least squares"
    estimate = IVEstimate(
        description=f"{estimator} for {design.outcome.names[0]}, with {dependence.words}",
        names=names,
        values=solution.coefficients,
        covariance=solution.covariance,
        main=int(names[0] == INTERCEPT and len(names) > 1),
        degrees_of_freedom=dependence.degrees(len(names)),
        observations=len(design),
        assumptions=(EXCLUSION if endogenous else _EXOGENEITY,),
        first_stage=strength.table,
        tests=strength.tests,
        overidentified=found.instrument_count > len(endogenous),
        overidentification=hansen,
        kappa=solution.kappa,
    )
    findings = [*design.findings, *found.findings, *_thin_clusters(found, dependence), *estimate.strength_findings()]
    if estimate.overidentified and estimate.weak.any() and method in ("2sls", "gmm"):
        findings.append(Finding(f"Weak instruments pull {estimator} towards least squares; method='fuller' much less."))
    return dataclasses.replace(estimate, findings=(*findings, *_agreement(hansen)))


def _thin_clusters(found: Projection, dependence: Dependence) -> list[Finding]:
    """Too few clusters, or too few that carry the first term's variation (Carter, Schnepel and Steigerwald, 2017)."""
    if dependence.clusters is None:
        return []
    if few := few_clusters(dependence.clusters):
        return few
    if found.instrument_count:
        variation = found.explained[:, 1]
    else:
        place = int(found.controls.names[0] == INTERCEPT and len(found.controls.names) > 1)
        variation = found.controls.values @ found.on_controls.inverse_gram[:, place]
    carried = np.bincount(dependence.groups[0][0], variation**2)
    if (effective := carried.sum() ** 2 / (carried @ carried)) >= _FEW_EFFECTIVE_CLUSTERS:
        return []
    words = f"The estimate rests on about {effective:.0f} of the {dependence.clusters:,} clusters"
    return [Finding(f"{words}, so its interval is too narrow.", problem=True)]


def _agreement(hansen: tuple[float, float] | None) -> list[Finding]:
    if hansen is None:
        return []
    words = f"The overidentification test gives {hansen[0]:.3g} (p = {hansen[1]:.2g})"
    if hansen[1] >= 0.01:
        return [Finding(f"{words}.")]
    return [Finding(f"{words}: the instruments disagree, so one is invalid or the effect varies.", problem=True)]
