"""What a choice model's estimates say about the model itself."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import spearmanr

from structural.choice.cases import CaseLikelihood
from structural.choice.data import ChoiceData
from structural.choice.design import Design, term_columns
from structural.choice.problem import Problem
from structural.distributed.calls import of_parts, total
from structural.errors import listing, show
from structural.inference.likelihood import AutodiffTerms, Likelihood
from structural.inference.sampling import Sample
from structural.numerics.linear import inverse_root
from structural.results.result import Finding


def nest_findings(problem: Problem, point: np.ndarray, at_bound: np.ndarray) -> list[Finding]:
    layout, names = problem.specification.layout, np.array(problem.specification.names)
    if layout.nests is None:
        return []
    if at_bound.any():
        message = (
            f"The bound lambda <= 1 binds for {listing(names[at_bound])}: the data do not find these items closer "
            "substitutes than the rest. Reconsider the nests, or lift the bound with bounded=False."
        )
        return [Finding(message, problem=True)]
    if (above := (np.arange(layout.size) >= layout.coefficients) & (point > 0)).any():
        message = (
            f"{listing(names[above])} is above 1, which is not consistent with utility maximisation everywhere. "
            "Substitution and surplus may be meaningless; reconsider the nests."
        )
        return [Finding(message, problem=True)]
    return []


def panel_findings(problem: Problem, point: np.ndarray) -> list[Finding]:
    """A posterior takes each choice as independent. Say so when a user's choices plainly are not."""
    layout, data = problem.specification.layout, problem.data
    assert data.users is not None
    if layout.first_stage or not 2 * layout.size < total(len(data.users)) < total(len(data.cases)):
        return []
    sample = Sample(problem.scaled_weights, clusters=problem.user_places[data.user_of_case])
    likelihood = Likelihood(AutodiffTerms(CaseLikelihood(layout)), *problem.blocks, layout.size, sample=sample)
    likelihood.curvature(point)
    products = likelihood.latest_products()
    factor = inverse_root(products.by_observation)
    inflation = np.sqrt(np.trace(factor.T @ products.by_cluster @ factor) / layout.size)
    message = (
        f"A user's choices resemble each other more than this model allows, so its intervals are too narrow, "
        f"roughly {inflation:.1f} times. Use MixedLogit, or method='mle', whose errors are clustered by user."
    )
    return [Finding(message, problem=True)] if inflation > 1.5 else []


def hidden_price_findings(design: Design, data: ChoiceData, features: Mapping[str, np.ndarray]) -> list[Finding]:
    """Spot a column that was computed from price beforehand, and so would stay put when price moves."""
    if design.price is None:
        return []
    suspects = sorted(set().union(*of_parts(_computed_from_price(design, data, features))))
    message = (
        f"{listing(suspects)} looks computed from {show(design.price)}, but elasticities and counterfactuals would "
        f"hold it fixed when the price moves. Write it in the formula instead, as in log({design.price}) or "
        f"{design.price}:income."
    )
    return [Finding(message, problem=True)] if suspects and design.price_terms else []


def _computed_from_price(design: Design, data: ChoiceData, features: Mapping[str, np.ndarray]) -> list[str]:
    rows = np.flatnonzero(~data.is_outside[:2000])
    price = features[str(design.price)][rows]
    if np.unique(price).size < 4:
        return []
    same_case = np.diff(np.searchsorted(data.starts, rows, side="right")) == 0
    suspects = []
    for name in sorted(term_columns(design.item_terms) - {design.price, *design.consumer_features}):
        values = features[name][rows].astype(float)
        if np.unique(values).size < 4:
            continue
        crossed = (values[1:] * price[:-1])[same_case], (values[:-1] * price[1:])[same_case]
        proportional = same_case.sum() > 10 and np.allclose(*crossed, rtol=1e-6, atol=0)
        if proportional or abs(spearmanr(values, price).statistic) > 0.99999:
            suspects.append(name)
    return suspects
