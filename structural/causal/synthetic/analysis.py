"""From a way of imputing untreated outcomes to a checked estimate."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from structural.causal.synthetic import inference
from structural.causal.synthetic.case import Case, Imputer
from structural.causal.synthetic.estimate import SyntheticEstimate
from structural.errors import require_count, require_one_of
from structural.numerics.memory import require_memory
from structural.results.result import Finding

_SHORT = 5
_RANKS_FOR_95 = 19
_POOR_FIT = 3.0
_ASSUMPTIONS = (
    "Whatever tied the treated units to the donors before the start would have held afterwards.",
    "The treatment was not anticipated, did not reach the donors, and was the only shock peculiar to the treated.",
)


def check_options(wanted: str, kinds: tuple[str, ...], replications: int, seed: int) -> None:
    require_one_of("inference", wanted, ("auto", "placebo", *kinds))
    require_count("replications", replications, _RANKS_FOR_95)
    require_memory(100.0 * replications, f"{replications:,} replications", "Ask for fewer.")
    require_count("seed", seed, 0)


def analyse(
    description: str, case: Case, impute: Imputer, kind: str, replications: int, seed: int, **extras: Any
) -> SyntheticEstimate:
    imputed = impute(case.actual)
    gap = inference.measure(case, case.actual, imputed)
    if kind == "placebo":
        errors = inference.placebo_fields(case, impute, gap, replications, seed)
    elif kind == "bootstrap":
        errors = inference.bootstrap_fields(case, impute, replications, seed)
    else:
        errors = inference.jackknife_fields(case, imputed)
    treated, _, donors = case.actual
    observed = inference.known_mean(case.values[treated])
    fit = SyntheticEstimate(
        description=description,
        names=("att",),
        values=np.array([gap.effect]),
        observations=int(np.count_nonzero(~np.isnan(case.values[[*treated, *donors]]))),
        assumptions=_ASSUMPTIONS,
        outcome=case.outcome,
        treated=tuple(case.panel.units[treated]),
        paths=pd.DataFrame(
            {"observed": observed, "synthetic": observed - gap.path, "gap": gap.path}, case.panel.periods
        ),
        start=case.start,
        inference=kind,
        donors=case.panel.units[donors],
        donor_shares=imputed.weights,
        period_shares=imputed.time_weights,
        rank=imputed.rank,
        **errors,
        **extras,
    )
    fit = replace(fit, findings=(*_fit_findings(fit), _inference_finding(fit), *case.findings))
    fit.warn_of_problems()
    return fit


def _fit_findings(fit: SyntheticEstimate) -> list[Finding]:
    words = f"Over the {fit.start} periods before treatment, the gap's root mean square is {fit.before_rmse:.3g}"
    poor = False
    if fit.placebos is not None:
        misfits = fit.placebos["before_rmse"]
        words += f", against {misfits.median():.3g} for the median placebo"
        poor = fit.before_rmse > max(misfits.quantile(0.9), _POOR_FIT * misfits.median(), 1e-6 * fit.std_error)
    # A gap that is on one side of zero throughout is a difference in level, which carries over into the estimate.
    before = fit.paths["gap"].iloc[: fit.start]
    poor |= fit.period_shares is None and abs(before.mean()) > max(2 * before.std(), fit.std_error / 2)
    remedy = "Add donors more like the treated, or compare the other synthetic estimators; some allow a gap in level."
    findings = [
        Finding(f"{words}. The fit is poor, so the estimate may be bias. {remedy}" if poor else f"{words}.", bool(poor))
    ]
    if fit.start < _SHORT:
        findings.append(Finding(f"With {fit.start} periods before treatment, a close fit may be luck.", problem=True))
    return findings


def _inference_finding(fit: SyntheticEstimate) -> Finding:
    if fit.placebos is None:
        return Finding(f"Errors are from a {fit.inference} over {len(fit.treated) + len(fit.donors):,} units.")
    count = len(fit.placebos)
    words = (
        f"Inference is by {count:,} placebos, which takes the treated to be like donors that are as hard to predict."
    )
    if len(fit.treated) == 1:
        words += f" No p-value can be below {1 / (count + 1):.2g}."
        words += " So the 95% interval also takes the placebos to be normal." * (count < _RANKS_FOR_95)
    return Finding(words)
