"""Whether the instruments are strong, whether they agree, and what else limits a fit."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from structural.errors import listing
from structural.markets.equations import least_squares
from structural.markets.moments import Moments
from structural.markets.outcomes import LOWEST_COST
from structural.markets.uncertainty import Linearisation
from structural.numerics.regression import WEAK_F
from structural.results.result import Finding
from structural.tables.frames import match

# Below the first F, 2SLS is noticeably biased. Below the second, instruments explain little more than noise would.
_IRRELEVANT = 2.0
_REJECTED = 0.001
_FEW_CLUSTERS = 30


def instrument_strength(moments: Moments, local: Linearisation) -> pd.DataFrame:
    """First stages of the demand equation, with the slope of mean utility in each searched parameter as a regressor.

    `f_statistic` is the effective F of Montiel Olea and Pflueger (2013). `conditional_f` is the same for what the
    other regressors cannot explain (Sanderson and Windmeijer 2016): for a linear term or a nest, the other such.
    """
    layout, equation = moments.specification, moments.equations[0]
    slopes = moments.invert(local.lifted[layout.searched]).rows[1:, 0]
    curved = ~np.isin(layout.searched, equation.places)
    places = np.append(equation.places[equation.endogenous], layout.searched[curved])
    columns = np.column_stack([equation.terms[:, equation.endogenous], equation.absorb(slopes[curved].T)])
    included, excluded = equation.basis[:, : (~equation.endogenous).sum()], equation.excluded
    columns -= included @ (included.T @ columns)
    explained, means = excluded.T @ columns, ~np.isin(places, [*layout.places["shifts"], *layout.places["spreads"]])

    def effective_f(column: np.ndarray, used: int) -> float:
        if (spare := excluded.shape[1] - used) <= 0:
            return 0.0
        fitted = excluded.T @ column
        noise = (moments.cluster_sums(excluded * (column - excluded @ fitted)[:, None]) ** 2).sum()
        return float(fitted @ fitted / max(noise, 1e-300) * excluded.shape[1] / spare)

    rows = []
    for index, column in enumerate(columns.T):
        others = (np.arange(places.size) != index) & (means | ~means[index])
        rest = column - columns[:, others] @ least_squares(explained[:, others], explained[:, index])
        rows.append((effective_f(column, 0), effective_f(rest, others.sum())))
    names = pd.Index([layout.names[place] for place in places], name="parameter")
    return pd.DataFrame(np.reshape(rows, (-1, 2)), names, ["f_statistic", "conditional_f"])


def overidentification(
    moments: Moments, local: Linearisation, steps: int, small_sample: bool
) -> tuple[float, int, float]:
    """Hansen's J, its degrees of freedom and its p-value. After one step, it is that of a linearised second."""
    degrees, statistic = moments.count - moments.specification.size, local.optimum.objective
    if steps < 2 and degrees:
        if (weights := moments.efficient_weights(local.moment_covariance)) is None:
            return np.nan, degrees, np.nan
        values, jacobian = weights @ local.values, weights @ local.jacobian
        statistic = float(((values - jacobian @ least_squares(jacobian, values)) ** 2).sum())
    if not degrees:
        return 0.0, 0, np.nan
    # With a covariance from few units, J is distributed as Hotelling's statistic.
    left = moments.groups - degrees
    p_value = (
        fdtrc(degrees, left, statistic * left / (moments.groups * degrees))
        if small_sample
        else chdtrc(degrees, statistic)
    )
    return statistic, degrees, float(p_value)


def strength_findings(moments: Moments, strength: pd.DataFrame) -> list[Finding]:
    layout, conditional = moments.specification, strength["conditional_f"]
    tastes = conditional.index.isin([layout.names[p] for part in ("shifts", "spreads") for p in layout.places[part]])
    helped = layout.costs is not None or bool(moments.surveyed.size)
    findings = []
    if len(weak := conditional[~tastes & (conditional < WEAK_F)]):
        message = (
            f"The instruments are weak for {listing(weak.index)} (first-stage F as low as {weak.min():.1f}; {WEAK_F:g} "
            "is needed), so estimates may be biased and intervals too narrow. Find stronger ones, such as cost "
            "shifters."
        )
        findings.append(Finding(message, problem=True))
    elif (~tastes).any():
        names, least = listing(conditional.index[~tastes]), conditional[~tastes].min()
        findings.append(Finding(f"The instruments are strong for {names}: the first-stage F is at least {least:,.3g}."))
    if len(weak := conditional[tastes & (conditional < WEAK_F)]):
        message = (
            f"The instruments are weak for the tastes {listing(weak.index)} (conditional F as low as {weak.min():.1f})"
        )
        if helped:
            return [*findings, Finding(f"{message}, which therefore rest on the cost side or the micro moments.")]
        message += ", so their intervals may be too narrow. Differentiation instruments or micro moments would help."
        findings.append(Finding(message, problem=bool(weak.min() < _IRRELEVANT)))
    return findings


def agreement_findings(test: tuple[float, int, float]) -> list[Finding]:
    statistic, degrees, p_value = test
    if not np.isfinite(p_value):
        cause = "too few clusters" if degrees else "only as many moments as parameters"
        return [Finding(f"With {cause}, the instruments cannot be tested against one another.")]
    result = f"(J = {statistic:,.1f} on {degrees} degrees of freedom, p = {p_value:.2g})"
    if p_value >= _REJECTED:
        return [
            Finding(f"The overidentification test does not reject the model at the {_REJECTED:.1%} level {result}.")
        ]
    message = (
        f"The overidentification test rejects the model {result}: the moments disagree, so an instrument is invalid, "
        "tastes are misspecified, or errors need cluster=. Compare fits on subsets of the instruments."
    )
    return [Finding(message, problem=True)]


def error_findings(moments: Moments, local: Linearisation) -> list[Finding]:
    data = moments.data
    units = f"{moments.groups:,} " + ("rows" if data.cluster is None else f"clusters of {data.cluster!r}")
    weights = ", and allows for the estimated weights" * (local.corrected is not None)
    findings = [Finding(f"Uncertainty is robust to any variance of the errors, over {units}{weights}.")]
    if moments.groups < _FEW_CLUSTERS:
        findings.append(Finding(f"With only {units}, intervals tend to be too narrow.", problem=True))
    return findings


def model_findings(moments: Moments, vector: np.ndarray) -> list[Finding]:
    layout, data, findings = moments.specification, moments.data, []
    if data.price is not None and not layout.price_terms and not moments.equations[0].endogenous.any():
        message = (
            f"No term is built from the price, {data.price!r}, so nothing is instrumented and prices cannot change."
        )
        findings.append(Finding(message, problem=True))
    if (negative := moments.markets.rows.prices[0] < 0).any():
        findings.append(Finding(f"Prices are negative in {data.locate(negative)}. Check them.", problem=True))
    if data.agents is not None and (layout.tastes or moments.surveyed.size) and match(data.market, data.agents) is None:
        findings.append(Finding(f"The agents have no column {data.market!r}, so all of them serve every market."))
    lambdas = layout.places["lambdas"]
    if (beyond := lambdas[vector[lambdas] >= 0]).size:
        names = listing([layout.names[place] for place in beyond])
        message = (
            f"{names} is at its bound of 1: the data see no closer substitutes within nests. bounded=False frees it."
        )
        findings.append(
            Finding(message if layout.bounded else f"{names} is above 1, which no utility maximiser's is.", True)
        )
    if (totals := moments.agents.weights.sum(axis=1)).min() < 0.99:
        message = (
            f"The agents' weights sum to as little as {totals.min():.3g}. The other consumers are taken never to buy."
        )
        findings.append(Finding(message))
    if layout.costs is not None and layout.log_costs:
        costs = moments.invert(vector[layout.searched]).rows[0, 1]
        if (low := costs < np.log(LOWEST_COST * moments.markets.rows.prices[0])).any():
            message = (
                f"Marginal costs are negative or under {LOWEST_COST:.0%} of the price in {data.locate(low)}. Their "
                "logs were continued as a line, and may sway the estimates. Compare log_costs=False."
            )
            findings.append(Finding(message, problem=True))
    known = {term.expression for term in (*layout.linear, *layout.absorbed)}
    signs = (*layout.signs, *[0] * len(layout.tastes))
    if zero := [
        t.name for t, sign in zip(layout.tastes, signs, strict=False) if not sign and t.expression not in known
    ]:
        findings.append(Finding(f"{listing(zero)} is not in the formula, so its coefficient has no constant part."))
    return findings
