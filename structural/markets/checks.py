"""Checks of a fit: patterns in its unobserved qualities, and the sign of its price coefficient."""

from collections.abc import Iterator

import numpy as np

from structural.demand.protocol import LOVERS_FOR_PRICES
from structural.markets.demand import ShareDemand
from structural.markets.equations import least_squares
from structural.markets.moments import Moments
from structural.markets.terms import term_matrix
from structural.markets.uncertainty import lift
from structural.results.checks import PredictiveCheck
from structural.results.result import Finding
from structural.tables.expressions import evaluate

_MOST_SQUARES = 10


def resampled_qualities(moments: Moments, point: np.ndarray, draws: int, seed: int) -> Iterator[np.ndarray]:
    """The unobserved qualities, and then `draws` wild-bootstrap copies: each row's or cluster's gets a random sign.

    All are residuals of a linearised 2SLS fit, so that the copies lose to estimation what the original did.
    """
    equation, errors, rng = moments.equations[0], moments.errors(point)[0], np.random.default_rng(seed)
    slopes = moments.error_slopes(lift(moments, point))[0]
    response = least_squares(equation.basis.T @ slopes, np.eye(equation.basis.shape[1]))
    groups = np.arange(errors.size) if moments.clusters is None else moments.clusters
    for draw in range(draws + 1):
        copy = equation.absorb(errors * rng.choice([-1.0, 1.0], moments.groups)[groups]) if draw else errors
        yield copy - slopes @ (response @ (equation.basis.T @ copy))


def quality_check(moments: Moments, point: np.ndarray, draws: int, seed: int) -> PredictiveCheck:
    """Correlations that the moments do not force to zero, but that are zero if the model and its errors are right."""
    data, layout, equation = moments.data, moments.specification, moments.equations[0]
    values = term_matrix(layout.linear, layout.encoding, data.frame, data.locate)
    curved = [index for index in np.flatnonzero(~equation.endogenous) if np.unique(values[:, index]).size > 2]
    columns = {
        f"{layout.linear[i].name} squared": (values[:, i] - values[:, i].mean()) ** 2 for i in curved[:_MOST_SQUARES]
    }
    columns["the number of items"] = np.bincount(data.market_of_row)[data.market_of_row] * 1.0
    # What the instruments and the fixed effects already span has nothing left to show.
    rests = {name: equation.absorb(column - column.mean()) for name, column in columns.items()}
    rests = {name: rest - equation.basis @ (equation.basis.T @ rest) for name, rest in rests.items()}
    rests = {
        n: r / np.linalg.norm(r) for n, r in rests.items() if np.linalg.norm(r) > 1e-6 * np.linalg.norm(columns[n])
    }
    groupings = {"its market's other items": data.market_of_row, "its item's other markets": data.item_of_row}
    groupings = {name: groups for name, groups in groupings.items() if 1 < groups.max() + 1 < groups.size}
    groupings = {n: g for n, g in groupings.items() if np.abs(equation.absorb(np.cos(g + 1.0))).max() > 1e-6}

    def statistics(errors: np.ndarray) -> list[float]:
        unit = errors / np.linalg.norm(errors)
        shared = [((np.bincount(g, unit) ** 2).sum() - 1) / (np.bincount(g)[g].mean() - 1) for g in groupings.values()]
        return [*shared, *(rest @ unit for rest in rests.values())]

    found = np.array([statistics(errors) for errors in resampled_qualities(moments, point, draws, seed)])
    names = tuple(f"correlation of quality with {name}" for name in (*groupings, *rests))
    return PredictiveCheck("posterior", names, found[0], found[1:])


def price_findings(moments: Moments, point: np.ndarray) -> list[Finding]:
    """Who likes higher prices at the estimate, judged at each market's first item. NumPy spares a compilation."""
    layout, markets = moments.specification, moments.markets
    if not layout.price_terms:
        return []
    first = np.unique(markets.market_of_row, return_index=True)[1]
    features = {name: values[0, first, None] for name, values in markets.rows.features.items()}
    prices = markets.rows.prices[0, first, None]
    step = 1e-6 * (np.abs(prices) + 1e-6 * np.abs(prices).max())
    tastes = ShareDemand(layout).tastes(point, markets.consumer_features, np) if layout.tastes else ()
    change = np.zeros(markets.weights.shape)
    for term, coefficient in zip(
        (*layout.linear, *layout.tastes), (*point[layout.places["linear"]], *tastes), strict=True
    ):
        if layout.involves_price(term):
            after, before = (
                evaluate(term.expression, features | {str(layout.price): at}, np) for at in (prices + step, prices)
            )
            change += coefficient * (after - before)
    lovers = (markets.weights * (change >= 0)).sum(axis=1) / markets.weights.sum(axis=1)
    if not lovers.any():
        return [Finding("At the estimate, every consumer dislikes higher prices.")]
    message = f"At the estimate, {lovers.mean():.3%} of consumers like higher prices"
    if lovers.max() <= LOVERS_FOR_PRICES:
        return [Finding(message + ".")]
    random = any(map(layout.involves_price, layout.tastes))
    remedy = "Make the price coefficient '-lognormal'." if random else "Check the instruments."
    failing = f"{(lovers > LOVERS_FOR_PRICES).sum():,} of {lovers.size:,} markets"
    return [Finding(f"{message}, so {failing} have no optimal prices and no surplus. {remedy}", problem=True)]
