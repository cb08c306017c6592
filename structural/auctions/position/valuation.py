"""Which advertisers' values the first-order condition identifies, bounds for the rest, and checks of the bids."""

from typing import TYPE_CHECKING

import numpy as np

from structural.auctions.position.click_curves import value_bounds
from structural.auctions.position.equilibrium import best_responses
from structural.auctions.position.market import Game, log_or_absent
from structural.errors import listing
from structural.results.result import Finding

if TYPE_CHECKING:
    from structural.auctions.position.fits import PositionFit

# A 10% change of bid must change the advertiser's position in this many of its logged queries, and this share.
_LEAST_QUERIES, _LEAST_SHARE = 10, 5e-4
_MAX_REGRET = 0.02
_BOUND_DRAWS = 16


def review(fit: "PositionFit") -> tuple[np.ndarray, list[Finding]]:
    """`bounds[advertiser]` and what was found at the point estimate.

    Its columns are the two bounds and their standard errors, or NaN where the value is identified.
    """
    game, bids, names = fit.game(0), np.log(fit.bids), np.array(fit.advertisers, object)
    margins, rates = game.margins(bids)
    silent = (0.1 * rates < np.maximum(_LEAST_QUERIES / fit.evidence.entered, _LEAST_SHARE)) & (
        fit.model.format != "vcg"
    )
    cornered = (fit.bids <= fit.model.reserve * (1 + 1e-9)) & (fit.model.format == "pay_per_bid")
    values, bounds = fit.bids * np.exp(margins), np.full((bids.size, 4), np.nan)
    findings = [Finding("Every advertiser's clicks respond to its bid, so each value is identified.")]
    if (bounded := silent | cornered).any():
        rows = np.append(0, fit.draw_rows(_BOUND_DRAWS, 0))
        found = np.stack(fit.map_draws(lambda row: _bounds(fit.game(row), bids, bounded), rows, "Bounds"))
        errors = np.where(np.isfinite(found), found, 0.0)[1:].std(axis=0, ddof=1)
        bounds[bounded] = np.hstack([found[0], errors])[bounded]
        message = (
            f"The clicks of {listing(names[bounded])} hardly respond to their bids, or those are at the reserve, so "
            "their values are only bounded. valuations() gives the bounds."
        )
        findings = [Finding(message)]
    play = best_responses(game, np.where(bounded, bounds[:, 0], values), bids)
    beaten = np.where(
        bounded, bounds[:, 0] - 3 * bounds[:, 2] > 1.02 * bounds[:, 1] + 3 * bounds[:, 3], play.regret > _MAX_REGRET
    )
    if beaten.any():
        message = (
            f"The bids cannot come from any equilibrium: whatever their values, {listing(names[beaten])} would earn "
            "more with other bids. Check format= and the reserves, and look for budgets or recent changes of bid."
        )
        findings.append(Finding(message, problem=True))
    else:
        findings.append(Finding("Every bid is a best response, given the value that it implies."))
    return bounds, findings + _click_findings(fit, play.clicks, names) + _position_findings(fit)


def _bounds(game: Game, bids: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """From the bids that were not chosen, and from no bid being above its value, which could only lose money."""
    reach = np.ptp(bids + game.market.score) + 3.0
    offsets = reach * np.linspace(-1, 1, 72) * np.abs(np.linspace(-1, 1, 72))
    tried = np.maximum(bids[:, None] + np.append(0.0, offsets[:-1]), log_or_absent(game.market.reserve))
    clicks, spend = np.concatenate([game.curves(bids, part) for part in np.split(tried, 6, axis=1)], axis=2)
    bounds = np.zeros((bids.size, 2))
    for own in np.flatnonzero(bounded):
        bounds[own] = value_bounds(clicks[own] - clicks[own, 0], spend[own] - spend[own, 0], clicks[own].max())
    bounds[:, 0] = np.maximum(bounds[:, 0], np.exp(bids))
    return bounds


def _click_findings(fit: "PositionFit", clicks: np.ndarray, names: np.ndarray) -> list[Finding]:
    seen, expected = fit.evidence.clicks.sum(axis=(1, 2)), fit.evidence.queries * clicks
    missed = np.abs(seen - expected) > 0.15 * expected + 5 * np.sqrt(expected + 1)
    if not missed.any():
        return [Finding("Simulated auctions give each advertiser about the clicks that it got.")]
    message = (
        f"Simulated auctions do not give {listing(names[missed])} the clicks that they got, so their values are in "
        "doubt. Scores may depend on who else enters: fit unlike keywords apart."
    )
    return [Finding(message, problem=True)]


def _position_findings(fit: "PositionFit") -> list[Finding]:
    """The model makes each position worse than the one above, and needs ads to move between them."""
    shown, clicks = fit.evidence.shown, fit.evidence.clicks
    market = fit.market(0)
    signal = market.tilt[0] / market.spread[0]
    expected = (market.clickability[:, None] * (shown * np.exp(signal * fit.evidence.shock)).sum(axis=2)).sum(
        axis=0
    ) * market.effects
    findings = []
    if (np.abs(clicks.sum(axis=(0, 2)) - expected) > 0.03 * expected + 4 * np.sqrt(expected + 1)).any():
        message = (
            "A lower position seems to get more clicks than a higher one, which the model rules out. Check position=."
        )
        findings.append(Finding(message, problem=True))
    if shown.shape[1] > 1 and not ((shown.sum(axis=2) > 0).sum(axis=1) > 1).any():
        message = (
            "No advertiser ever changes position, so position effects cannot be told from clickability and rest on "
            "their prior. Give a prior for 'position' from an experiment."
        )
        findings.append(Finding(message, problem=True))
    return findings
