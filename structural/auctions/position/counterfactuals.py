"""Counterfactuals of a position auction: the new equilibrium, beside the figures with bids held fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from structural.auctions.outcomes import equilibrium_finding, paired, problems_of
from structural.auctions.position.equilibrium import MAX_REGRET, Play, best_responses, equilibrium, revenue_range
from structural.auctions.position.market import Game, log_or_absent
from structural.auctions.position.responses import ABSENT
from structural.auctions.position.rules import apply
from structural.auctions.scenarios import Slots, describe, require_number
from structural.errors import DataError, listing, show
from structural.results.outcome import Outcome, Quantity
from structural.results.result import Finding, format_number
from structural.tables.frames import position

if TYPE_CHECKING:
    from structural.auctions.position.fits import PositionFit

_REMEDY = (
    "When scores vary only a little, advertisers who are close can gain by just passing one another, and no standing "
    "bids are stable. Try a larger squash=, or add AuctionFormat('vcg')."
)


def solve_scenarios(
    fit: "PositionFit",
    scenarios: Sequence[Any],
    draws: int,
    seed: int,
    progress: bool,
    values: Mapping[Any, float] | None,
) -> Outcome:
    rows, assumed, observed = fit.draw_rows(draws, seed), _assumed_values(fit, values), np.log(fit.bids)
    _require_falling_effects(fit, scenarios)

    # All bounded values move together from their lower bounds to their upper ones, and dwell at both ends, so that an
    # interval spans what the bounds allow. Row 0 is the point estimate.
    along = dict(zip(rows.tolist(), (1 - np.cos(np.pi * (np.arange(rows.size) + 0.5) / rows.size)) / 2, strict=True))
    lower, upper = fit.widened_bounds().T
    span = np.where(np.isfinite(upper), np.maximum(upper - lower, 0.0), 0.0)

    def games(row: int) -> tuple[Game, Game, np.ndarray, np.ndarray]:
        before = fit.game(row)
        market, present = apply(before.market, scenarios, fit.advertisers)
        bounded = np.where(np.isnan(assumed), lower + along.get(row, 0.5) * span, assumed)
        worth = np.where(fit.identified, fit.implied_values(before), bounded)
        return before, Game(market, before.queries), worth, present

    def solve(row: int, shading: np.ndarray | None) -> dict[str, np.ndarray]:
        before, after, worth, present = games(row)
        fixed = np.where(present & (fit.bids >= after.market.reserve), observed, ABSENT)
        play = None
        if (before.steady or not fit.identified.all()) and after.market.format == before.market.format != "vcg":
            play = _undisturbed(best_responses(before, worth, observed), after, worth * present, fixed)
        play = play or equilibrium(after, worth * present, None if shading is None else log_or_absent(worth) + shading)
        worlds = np.stack([before.outcomes(observed), (play.clicks, play.spend), after.outcomes(fixed)])
        return {"value": worth, "bid": play.bids, "worlds": worlds, "regret": play.regret.max()}

    point = solve(0, None)
    shading = np.where(point["bid"] > ABSENT, point["bid"] - np.log(point["value"]), 0.0)
    if not point["regret"] <= MAX_REGRET:
        # Each failure takes the whole search, so a few are tried before hundreds are.
        trial = np.array([solve(row, shading)["regret"] for row in rows[:4]])
        equilibrium_finding(trial <= MAX_REGRET, trial, _REMEDY)
    solutions = fit.map_draws(lambda row: solve(row, shading), rows, "Equilibria", progress) if draws else [point]
    found = {name: np.stack([solution[name] for solution in solutions]) for name in point}
    solved = found["regret"] <= MAX_REGRET
    _, after, worth, present = games(0)
    findings = (
        equilibrium_finding(solved, found["regret"], _REMEDY),
        *_range_findings([point["worlds"][1, 1].sum(), *revenue_range(after, worth * present)]),
        *_bound_findings(fit, assumed, point["worlds"]),
    )
    quantities, assumptions = _quantities(fit, found, solved), _assumptions(fit, scenarios)
    return Outcome(describe(scenarios), quantities, solved[:, None], draws > 0, assumptions, findings, problems_of(fit))


def _undisturbed(observed: Play, after: Game, values: np.ndarray, fixed: np.ndarray) -> Play | None:
    """The old bids, if the new rules give nobody a new reason to move. Where clicks do not respond, many would do."""
    play = best_responses(after, values, fixed)
    added = play.regret - observed.regret
    priced_out = (fixed <= ABSENT) & (values > after.market.reserve)
    return replace(play, regret=added) if added.max() < 1e-6 and not priced_out.any() else None


def _range_findings(revenues: list[float]) -> list[Finding]:
    if max(revenues) <= 1.02 * min(revenues):
        return []
    message = (
        "Scores hardly vary, so GSP has a range of equilibria, with revenues from "
        f"{format_number(min(revenues))} to {format_number(max(revenues))} at least. The intervals are for one of "
        "them: the old bids if they still hold, or else the nearest to the lowest envy-free bids."
    )
    return [Finding(message, problem=True)]


def _quantities(fit: "PositionFit", found: dict[str, np.ndarray], solved: np.ndarray) -> dict[str, Quantity]:
    clicks, spend = found["worlds"].transpose(2, 1, 0, 3)
    gain = found["value"] * clicks
    totals = {"revenue": spend, "bidder_surplus": gain - spend, "welfare": gain, "total_clicks": clicks}
    quantities = {}
    for name, (before, after, fixed) in ((name, worlds.sum(axis=-1)) for name, worlds in totals.items()):
        quantities[name] = paired(before, after, solved)
        quantities[f"{name}_at_fixed_bids"] = paired(before, fixed, solved)
    bids = np.where(found["bid"] > ABSENT, np.exp(found["bid"]), 0.0)
    quantities["bid"] = paired(np.broadcast_to(fit.bids, bids.shape), bids, solved, fit.advertisers)
    for name, worlds in (("clicks", clicks), ("profit", gain - spend)):
        quantities[name] = paired(worlds[0], worlds[1], solved, fit.advertisers)
        quantities[f"{name}_at_fixed_bids"] = paired(worlds[0], worlds[2], solved, fit.advertisers)
    return quantities


def _assumed_values(fit: "PositionFit", values: Mapping[Any, float] | None) -> np.ndarray:
    assumed = np.full(fit.bids.size, np.nan)
    if not isinstance(values, Mapping | None):
        raise DataError(f"values= takes a dictionary from advertiser to value per click, not {values!r}.")
    for name, value in (values or {}).items():
        own = position(name, fit.advertisers, "advertiser", "values=")
        require_number(f"The value of {show(name)}", value, positive=True)
        lower, upper = fit.widened_bounds()[own]
        if fit.identified[own]:
            raise DataError(
                f"The value of {show(name)} follows from its bid. values= is for those that are only bounded."
            )
        if not 0.999 * lower <= value <= 1.001 * upper:
            raise DataError(
                f"The value of {show(name)} must lie within its bounds, {lower:.4g} to {upper:.4g}, not {value}."
            )
        assumed[own] = value
    return assumed


def _require_falling_effects(fit: "PositionFit", scenarios: Sequence[Any]) -> None:
    for index, scenario in enumerate(scenarios):
        if isinstance(scenario, Slots) and scenario.effects is not None and len(scenario.effects):
            last = apply(fit.market(0), scenarios[:index], fit.advertisers)[0].effects[-1]
            if scenario.effects[0] > last:
                raise DataError(
                    f"An added position cannot get more clicks than the last fitted one, whose effect is {last:.3g}."
                )


def _bound_findings(fit: "PositionFit", assumed: np.ndarray, worlds: np.ndarray) -> list[Finding]:
    bounded = ~fit.identified & np.isnan(assumed)
    if not bounded.any():
        return []
    clicks = worlds[:, 0]
    message = (
        f"The values of {listing(np.array(fit.advertisers, object)[bounded])} are only bounded. Estimates put them "
        "midway, and intervals range over their bounds. One with no upper bound stays at its lower one, so its profit "
        "and welfare may be understated. Try others with values=."
    )
    return [Finding(message, problem=bool((clicks[:, bounded].sum(axis=1) > 0.01 * clicks.sum(axis=1)).any()))]


def _assumptions(fit: "PositionFit", scenarios: Sequence[Any]) -> tuple[str, ...]:
    words = [
        "Figures are expectations per query.",
        "Advertisers maximise expected profit, with one value for every click and no budget.",
        "Who enters which query, and how users click in each position, do not respond to the new rules.",
    ]
    if any(isinstance(s, Slots) and s.effects is None and s.count > fit.evidence.shown.shape[1] for s in scenarios):
        words.append("Clicks in the added positions go on falling at the fitted positions' average rate.")
    return tuple(words)
