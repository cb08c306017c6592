"""Whether the bids could have come from an equilibrium with independent private values."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.special import factorial, ndtri
from scipy.stats import chi2, norm

from structural.auctions.sealed.data import BidData
from structural.auctions.sealed.entry import Entry, refuse_unequal_competition
from structural.auctions.sealed.histograms import Histogram
from structural.auctions.sealed.sample import Sample
from structural.results.result import Finding

# Hundreds of comparisons are made, and a false alarm on sound data should be rare.
_Z_LIMIT = 4.75
_MIN_CORRELATION = 0.05
_MEHLER_TERMS = 40


@dataclass(frozen=True)
class Dependence:
    """What bids' ranks go with. A bid has `rivals` on average, whose ranks have this `correlation` with its own."""

    correlation: float
    rivals: float
    findings: tuple[Finding, ...]

    def covariance(self, ranks: np.ndarray) -> np.ndarray:
        """Of the shares of bids below these ranks, times the number of bids.

        Independent bids give a Brownian bridge. Correlation, taken to be a normal copula's and expanded by Mehler's
        formula, adds only smooth terms: it blurs where the bids lie, but hardly how dense they are.
        """
        scores, orders = ndtri(ranks), np.arange(1, _MEHLER_TERMS + 1)
        terms = norm.pdf(scores)[:, None] * hermevander(scores, _MEHLER_TERMS - 1)
        weights = (2 * np.sin(np.pi * self.correlation / 6)) ** orders / factorial(orders)
        return np.minimum.outer(ranks, ranks) - np.outer(ranks, ranks) + self.rivals * (terms * weights) @ terms.T


def dependence(sample: Sample, cells: list[Histogram], data: BidData) -> Dependence:
    owner = data.auctions[0][np.concatenate([cell.rows for cell in cells])]
    score = np.sqrt(12) * np.concatenate([(np.arange(cell.rows.size) + 0.5) / cell.rows.size - 0.5 for cell in cells])
    sizes = np.bincount(owner)
    pairs = max(sizes @ (sizes - 1.0), 1.0)
    correlation = float((np.sum(np.bincount(owner, score) ** 2) - score @ score) / pairs)
    findings = _count_findings(sample, cells, owner, score, data) + _spread_findings(sample, cells, owner, score)
    if abs(correlation) < max(_MIN_CORRELATION, _Z_LIMIT * np.sqrt(2 / pairs)):
        message = f"Bids in the same auction are not notably correlated (rank correlation {correlation:.2f})."
        return Dependence(0.0, 0.0, (Finding(message), *findings))
    message = (
        f"Bids in the same auction are correlated (rank correlation {correlation:.2f}), which independent private "
        "values rule out. Bidders probably know something about the item that the covariates omit, and then their "
        "margins are overstated. Add covariates=, with amounts in logs."
    )
    return Dependence(max(correlation, 0.0), pairs / owner.size, (Finding(message, problem=True), *findings))


def _correlation_within(cells: list[Histogram], feature: np.ndarray, score: np.ndarray) -> float:
    parts = np.split(feature, np.cumsum([cell.rows.size for cell in cells])[:-1])
    feature = np.concatenate([part - part.mean() for part in parts])
    return float(np.corrcoef(feature, score)[0, 1]) if feature.std() > 0 else 0.0


def _count_findings(
    sample: Sample, cells: list[Histogram], owner: np.ndarray, score: np.ndarray, data: BidData
) -> list[Finding]:
    """Within a market, nobody knows how many will bid, so bids cannot depend on that number."""
    known = sample.markets[0].potential is not None
    if known and not sample.binding:
        return []
    correlation = _correlation_within(cells, data.counts.sum(axis=1)[owner], score)
    if abs(correlation) < max(0.03, 3.5 / np.sqrt(owner.size)):
        return []
    evidence = f"Bids go with the number of bids in their auction (correlation {correlation:.2f})"
    if known and data.potential is None:
        refuse_unequal_competition(evidence)
    remedy = "Check potential_bidders=." if known else "Try rivals='known'."
    return [Finding(f"{evidence}: bidders know more of the competition than the model allows. {remedy}", problem=True)]


def _spread_findings(sample: Sample, cells: list[Histogram], owner: np.ndarray, score: np.ndarray) -> list[Finding]:
    if sample.binding or not sample.coefficients.size:
        return []
    index = (sample.shift if sample.shift.any() else np.log(sample.scale))[owner]
    correlation = _correlation_within(cells, index, np.abs(score))
    if abs(correlation) < max(_MIN_CORRELATION, _Z_LIMIT / np.sqrt(owner.size)):
        return []
    used, other = ("shift", "multiplicative") if sample.shift.any() else ("scale", "additive")
    message = (
        f"The covariates do more than {used} the bids: the spread that is left goes with their effect (correlation "
        f"{correlation:.2f}). Try heterogeneity={other!r}, or fit small and large items apart."
    )
    return [Finding(message, problem=True)]


def equilibrium_findings(
    sample: Sample, cells: list[Histogram], resampled: list[np.ndarray], entries: list[Entry], rng: np.random.Generator
) -> list[Finding]:
    """Every bid is a best response for some value only if the expected payment is convex in the chance of winning."""
    findings = []
    if (atom := max(cell.largest_atom for cell in cells)) > 0.03:
        message = (
            f"The bids cannot come from any equilibrium: {atom:.0%} of those with one number of bidders are the same "
            "amount, and a bidder would gain by bidding a little more. Look for a default entry, a cap or collusion."
        )
        findings.append(Finding(message, problem=True))
    scores = [
        _concavity(cell, _win_chances(sample, cells, resampled, entries, index, rng))
        for index, cell in enumerate(cells)
        if cell.bids.size >= 200
    ]
    if not scores:
        return [*findings, Finding("There are too few bids to test whether they could come from an equilibrium.")]
    worst, rank = max(scores)
    if worst <= _Z_LIMIT:
        return findings or [
            Finding("The bids could come from an equilibrium: implied values do not fall as bids rise.")
        ]
    message = (
        f"The bids cannot come from any equilibrium of this model: the values that they imply fall as bids rise, near "
        f"the {rank if sample.sign > 0 else 1 - rank:.0%} quantile of bids (z = {worst:.1f}). Increasing values have "
        "been imposed. Look for unlike items or bidders in one pool, an unrecorded reserve, or collusion."
    )
    return [*findings, Finding(message, problem=True)]


def _win_chances(
    sample: Sample,
    cells: list[Histogram],
    resampled: list[np.ndarray],
    entries: list[Entry],
    own: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """At a cell's edges, by bootstrap draw."""
    market, group = sample.cells[own]
    potential, entry = sample.markets[market].potential, entries[market]
    if potential is None:
        return sum(
            size * share * resampled[own] ** (size - 1)
            for size, share in zip(entry.sizes, entry.shares[0], strict=True)
        )
    chance, bids = np.ones_like(resampled[own]), cells[own].bids[cells[own].edges]
    for other in np.flatnonzero(sample.cells[:, 0] == market):
        rival, kind, ranks = cells[other], sample.cells[other, 1], resampled[other]
        if other != own:
            between = np.diff(np.searchsorted(rival.bids, bids), prepend=0, append=rival.bids.size)
            ranks = np.cumsum(rng.dirichlet(between + 0.5, len(chance)), axis=1)[:, :-1]
        excluded = entry.excluded[0, kind]
        chance *= (excluded + (1 - excluded) * ranks) ** (potential[kind] - (kind == group))
    return chance


def _concavity(cell: Histogram, chance: np.ndarray) -> tuple[float, float]:
    """The largest z-score of a bid that its neighbours on both sides beat, and that bid's rank."""
    bids, worst = cell.bids[cell.edges], (-np.inf, 0.5)
    for step in (2, 4, 8):
        low, middle, high = slice(None, -2 * step), slice(step, -step), slice(2 * step, None)
        with np.errstate(all="ignore"):
            below, above = chance[:, low] / chance[:, middle], chance[:, middle] / chance[:, high]
            # The value that is indifferent between the lower two bids, less that between the upper two, times a
            # positive factor that clears the noisy denominators.
            excess = (bids[middle] - bids[low]) * below * (1 - above) - (bids[high] - bids[middle]) * (1 - below)
            scores = np.nan_to_num(excess.mean(axis=0) / excess.std(axis=0), nan=-np.inf, posinf=-np.inf)
        if scores.size:
            worst = max(worst, (float(scores.max()), float(cell.ranks[middle][scores.argmax()])))
    return worst


def misfit_finding(misfit: float, freedom: float) -> Finding:
    words = f"chi-square {misfit:,.0f} on {freedom:,.0f} degrees of freedom"
    if misfit < 2 * freedom or chi2.sf(misfit, max(freedom, 1.0)) > 1e-6:
        return Finding(f"The fitted bid distribution matches the bids ({words}).")
    message = f"The fitted bid distribution misses the bids ({words}). Compare the values with method='gpv'."
    return Finding(message, problem=True)
