"""Counterfactuals of a first-price fit: other rules, and the curve of revenue against the reserve."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from structural.auctions.outcomes import equilibrium_finding, paired, problems_of
from structural.auctions.scenarios import Bidders, RemoveBidder, Reserve, SetAside, describe
from structural.auctions.sealed.equilibrium import MAX_REGRET
from structural.auctions.sealed.outcomes import Primitives, Totals, expected_outcomes, needs_solver
from structural.auctions.sealed.ranks import RANKS
from structural.auctions.sealed.reserves import ReserveCurve
from structural.auctions.sealed.rules import Rules
from structural.errors import DataError, warn
from structural.numerics.threads import progress_bar
from structural.results.outcome import Outcome
from structural.results.result import Diagnostics, Finding, format_number

if TYPE_CHECKING:
    from structural.auctions.sealed.fits import FirstPriceFit

_ONE = np.ones(1)


class _Comparison:
    """The observed rules and the changed ones, on the same draws."""

    def __init__(
        self, fit: "FirstPriceFit", scenarios: Sequence[Any], draws: int | None, seed: int, outside: Any
    ) -> None:
        self.observed = Rules.observed(fit.data, fit.sample)
        self.changed = self.observed.after(scenarios)
        self.solves = needs_solver(self.observed) or needs_solver(self.changed)
        rows = fit.draw_rows((200 if self.solves else 1000) if draws is None else draws, seed)
        self.primitives = Primitives.of(fit.sample, fit.values[rows], fit.excluded[rows], fit.excluded[0])
        self.has_outside = outside is not None or fit.sample.sign > 0
        self.outside = fit.sample.sign * fit.data.by_auction(0.0 if outside is None else outside, "outside_value=")

    def solve(self, rules: Rules, prices: np.ndarray, progress: bool) -> tuple[Totals, Totals, np.ndarray, Finding]:
        with progress_bar("Equilibria", None, progress) as bar:
            before = expected_outcomes(self.primitives, self.observed, _ONE, self.outside, bar)
            after = expected_outcomes(self.primitives, rules, prices, self.outside, bar)
        regret = np.nan_to_num(np.fmax(before.regret, after.regret), posinf=np.inf)
        solved = regret <= MAX_REGRET
        finding = Finding("Outcomes are in closed form, since bidders are alike or bid their values.")
        if self.solves:
            finding = equilibrium_finding(solved, regret, "Try fewer groups, or AuctionFormat('second_price').")
        return before, after, solved, finding


def solve_scenarios(
    fit: "FirstPriceFit", scenarios: Sequence[Any], draws: int | None, seed: int, progress: bool, outside: Any
) -> Outcome:
    comparison = _Comparison(fit, scenarios, draws, seed, outside)
    comparison.changed.require_identified()
    before, after, solved, finding = comparison.solve(comparison.changed, _ONE, progress)
    sign = fit.sample.sign

    def totals(world: Totals) -> dict[str, np.ndarray]:
        found = {"revenue" if sign > 0 else "payment": sign * world.revenue, "bidder_surplus": world.surplus.sum(-1)}
        found |= {} if sign > 0 else {"production_cost": -world.value.sum(-1)}
        found |= {"welfare": (world.value - world.outside).sum(-1)} if comparison.has_outside else {}
        # The solver stops just short of the lowest rank, and a certain sale must not seem to change.
        return found | {"sale_probability": world.wins.sum(-1).round(8)}

    old, new = totals(before), totals(after)
    quantities = {name: paired(old[name], new[name], solved) for name in old}
    if fit.data.group is not None:
        groups = fit.data.groups[1].tolist()
        quantities["win_probability"] = paired(before.wins, after.wins, solved, groups)
        quantities["group_surplus"] = paired(before.surplus, after.surplus, solved, groups)
    findings = (
        finding,
        *_lone_findings(comparison.observed, comparison.changed),
        *_tail_findings(fit),
        *_baseline_findings(fit, comparison, before),
    )
    assumptions = _assumptions(fit, scenarios, outside)
    return Outcome(
        describe(scenarios), quantities, solved[:, None], draws != 0, assumptions, findings, problems_of(fit)
    )


def _lone_findings(observed: Rules, changed: Rules) -> list[Finding]:
    alone = (changed.bidders.sum(axis=1) == 1) & (observed.bidders.sum(axis=1) > 1) & (changed.reserve == 0)
    if not alone.any():
        return []
    message = (
        f"{alone.sum():,} auctions are left with one bidder and no reserve, so they sell for nothing. Add a Reserve."
    )
    return [Finding(message, problem=True)]


def _baseline_findings(fit: "FirstPriceFit", comparison: _Comparison, before: Totals) -> list[Finding]:
    """Under the observed rules, the model should earn what the auctions did. Trimming gives that up by design."""
    if fit.model.trim:
        return []
    used, best = fit.sample.cell >= 0, np.full(fit.sample.market.size, -np.inf)
    np.maximum.at(best, fit.data.auctions[0][used], fit.sample.sign * fit.data.bids[used])
    best = np.abs(best[np.isfinite(best)])
    fitted = abs(np.nanmedian(before.revenue)) / comparison.primitives.sold
    words = f"The model's mean winning bid is {format_number(fitted)}, and the data's {format_number(best.mean())}"
    if abs(fitted - best.mean()) < max(0.05 * best.mean(), 4 * best.std() / np.sqrt(best.size)):
        return [Finding(f"{words}.")]
    return [Finding(f"{words}, so these levels cannot be trusted. Check the covariates, with amounts in logs.", True)]


def _tail_findings(fit: "FirstPriceFit") -> list[Finding]:
    margins = fit.sample.sizes @ (fit.values[0] - fit.bids[0]) * np.gradient(RANKS)
    if (share := margins[RANKS > 0.99].sum() / margins.sum()) < 0.3:
        return []
    message = (
        f"The most aggressive 1% of bids imply {share:.0%} of all bidders' margins, so the levels of surplus and "
        "welfare rest on a few bids. Revenue, and changes from a reserve, depend on them far less."
    )
    return [Finding(message, problem=True)]


def _assumptions(fit: "FirstPriceFit", scenarios: Sequence[Any], outside: Any) -> tuple[str, ...]:
    words = ["Figures are expectations per auction, for risk-neutral bidders with independent private values."]
    entry = any(isinstance(scenario, Bidders | SetAside | RemoveBidder) for scenario in scenarios)
    words.append(f"The new rules do not change who could bid{', except as the scenarios say' * entry}.")
    if fit.data.reserves is None and any(isinstance(scenario, Reserve) for scenario in scenarios):
        words.append("The observed auctions had no reserve that kept bidders away.")
    if outside is None and fit.sample.sign > 0:
        words.append("An unsold item is worth nothing to the seller; outside_value= gives it a value.")
    return tuple(words)


def reserve_curve(
    fit: "FirstPriceFit",
    scenarios: Sequence[Any],
    reserves: Any,
    times: str | None,
    outside: Any,
    draws: int | None,
    seed: int,
    progress: bool,
) -> ReserveCurve:
    comparison = _Comparison(fit, scenarios, draws, seed, outside)
    sample, changed = fit.sample, comparison.changed
    if not comparison.has_outside:
        raise DataError(
            "In procurement, the best reserve depends on what the buyer pays when no bid is accepted. Give that cost "
            "as outside_value=, a number or a column."
        )
    if any(isinstance(scenario, Reserve) for scenario in scenarios):
        raise DataError("The curve sets the reserve itself. Pass the prices to try as reserves=.")
    if times is None and reserves is None:
        observed = fit.data.reserves
        varies = observed is not None and np.ptp(observed) > 0 and observed.min() > 0
        times = "reserve" if varies else "typical_bid" if np.ptp(sample.typical_bid) > 0 and observed is None else None
    rules = dataclasses.replace(changed, reserve=sample.sign * changed.unit(times))
    prices = _default_prices(fit, rules, 25 if comparison.solves else 81) if reserves is None else _checked(reserves)
    lenient = prices[0 if sample.sign > 0 else -1]
    dataclasses.replace(rules, reserve=lenient * rules.reserve).require_identified()
    before, after, solved, finding = comparison.solve(rules, prices, progress)
    whole = comparison.primitives.weight @ comparison.outside

    def payoff(world: Totals) -> np.ndarray:
        return np.where(solved[:, None], sample.sign * (world.revenue + whole - world.outside.sum(-1)), np.nan)

    findings = (finding, *_baseline_findings(fit, comparison, before))
    for problem in Diagnostics(findings).problems:
        warn(problem)
    findings += tuple(Finding(f"In the fit: {problem.message}", True) for problem in problems_of(fit))
    name = "total_cost" if sample.sign < 0 else "revenue" if outside is None else "seller_payoff"
    return ReserveCurve(name, times, prices, payoff(after), payoff(before)[:, 0], after.wins.sum(-1), findings)


def _checked(reserves: Any) -> np.ndarray:
    if np.ndim(reserves) != 1 or len(reserves) < 2:
        raise DataError(f"reserves= lists at least two prices, not {reserves!r}. For one, evaluate a Reserve.")
    return np.unique([float(Reserve(price).price) for price in reserves])


def _default_prices(fit: "FirstPriceFit", rules: Rules, count: int) -> np.ndarray:
    """From the most lenient reserve that is allowed or matters, to one that keeps most of the keenest bidders away."""
    sample, unit = fit.sample, np.abs(rules.reserve)
    kept = (sample.market >= 0) & (unit > 0)
    if not kept.any():
        raise DataError("The column that times= names is zero throughout.")
    low, high = np.array([np.interp([0.01, 0.9], RANKS, curve) for curve in fit.values[0]]).T
    sizes = sample.sizes
    groups = sample.cells[:, 1]
    high = np.max(np.bincount(groups, sizes * high) / np.bincount(groups, sizes))
    ends = [(sample.shift + sample.scale * end)[kept] / unit[kept] for end in (low.min(), high)]
    start, stop = np.quantile(ends[0], 0.1), np.quantile(ends[1], 0.75)
    if fit.data.reserves is not None:
        observed = sample.sign * fit.data.reserves[kept, None] * (rules.factor if sample.binding else 1.0)
        start = np.max(observed / unit[kept, None])
        stop = max(stop, start + 0.1 * abs(start))
    return np.unique(np.maximum(sample.sign * np.linspace(start, stop, count), 0.0))
