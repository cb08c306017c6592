"""Scenarios for models of baskets and of places.

Their draws are made one at a time, each with its own sample of users that leans to those whom the scenario touches.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from structural.counterfactual.checks import extrapolation_findings
from structural.counterfactual.plan import Plan, number
from structural.counterfactual.preparation import prepare
from structural.counterfactual.quantities import with_change
from structural.counterfactual.scenarios import Introduce, Scenario
from structural.counterfactual.setting import Setting
from structural.counterfactual.supply import item_values
from structural.demand.market import Market
from structural.errors import DataError, listing, require_count
from structural.numerics.precision import in_float64
from structural.results.outcome import ALL, Outcome, Quantity
from structural.results.result import Finding
from structural.shopping import PlacesFit, ShopperFit
from structural.shopping.baskets.demand import BasketDemand
from structural.shopping.baskets.doubts import spilled
from structural.shopping.latent.guides import each_draw
from structural.shopping.places.economics import choose

# The point estimate is a mean over draws: at the mean of a user's tastes their rare choices would be far too rare.
_POINT_DRAWS = 32


@in_float64
def solve_baskets(
    fit: ShopperFit,
    scenarios: Sequence[Scenario],
    *,
    costs: Mapping[Any, float] | None = None,
    margin: float | None = None,
    at: Any = None,
    size: float | None = None,
    draws: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Outcome:
    """`costs` are by item. `margin` gives every other item a cost of that fraction below its mean price."""
    if any(isinstance(scenario, Introduce) for scenario in scenarios):
        raise DataError("Shopper cannot Introduce an item: only baskets that hold it can show what it goes with.")
    crowd = fit.crowd(at)
    setting, plan, _, notes = prepare(Setting.of(fit, None, crowd.market, None, size, one_price=False), scenarios, None)
    before, after = plan.baseline.market, plan.changed.market
    after = after.replace(prices=plan.changed.price(after.prices))
    if (free := ((after.prices <= 0) & after.available).any(axis=0)).any():
        raise DataError(f"Utility falls with the log of price, so {listing(plan.labels[free])} cannot be free.")
    if (after.prices != before.prices).any():
        fit.require_prices()
    fit.require_pairs()
    costs = _costs(before, costs, margin)
    crowd = dataclasses.replace(crowd, focus=_touched(before, after))
    program = crowd.program(BasketDemand.quantities)
    doubts = None if draws == 0 else fit.doubts(crowd.focus)
    takings = [before.prices, plan.changed.tax.undo(after.prices), after.prices]

    def totals(_: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        parameters = jax.device_put(crowd.draw(rng))
        bought = [before.weights[:, None] * np.asarray(program(parameters, market)) for market in (before, after)]
        bought[1] = spilled(bought[0], bought[1], doubts, rng)
        sums = [before.size * (bought[min(at, 1)] * prices).sum(axis=0) for at, prices in enumerate(takings)]
        return {"share": np.sum(bought, axis=1), "revenue": np.array(sums[:2]), "tax": np.sum(sums[2] - sums[1])}

    raw, count = _over_draws(totals, 100 if draws is None else draws, seed, progress)
    prices = np.broadcast_to([market.item_means(market.prices) for market in (before, after)], raw["share"].shape)
    prices = np.where([market.available.any(axis=0) for market in (before, after)], prices, np.nan)
    profit = raw["revenue"] - before.size * raw["share"] * costs
    sold, costed = before.available.any(axis=0), np.isfinite(costs) & before.available.any(axis=0)
    found = {"price": _by_item(prices, plan, sold), "share": _by_item(raw["share"], plan, sold)}
    found["revenue"] = _by_item(raw["revenue"], plan, sold)
    found |= {"profit": _by_item(profit, plan, costed)} if costed.any() else {}
    found |= {"basket_size": _overall(raw["share"].sum(axis=2)), "basket_revenue": _overall(raw["revenue"].sum(axis=2))}
    if np.array_equal(costed, sold):
        found["basket_profit"] = _overall(profit[..., sold].sum(axis=2))
    if raw["tax"].any():
        found["tax_revenue"] = _overall(raw["tax"][:, None] * [0, 1])
    notes += [
        "A consumer is one shopping trip, and shoppers make the same trips whatever the prices.",
        f"Each draw simulates {crowd.size:,} trips of its own, so the intervals include that noise.",
    ]
    notes += ["Trips that ended empty went unrecorded; figures are per recorded trip."] * fit.tastes.never_empty
    findings = [
        Finding("There is no surplus in money: choosing item by item, a shopper maximises no utility of the basket."),
        Finding("Effects on other items come from which items share baskets, not from how they responded to prices."),
        *extrapolation_findings(prices[:, 1], np.ones((len(prices), 1), bool), setting),
    ]
    return _outcome(fit, scenarios, found, count, (*setting.assumptions, *notes), findings)


def solve_places(
    fit: PlacesFit,
    scenarios: Sequence[Scenario],
    *,
    at: Any = None,
    size: float | None = None,
    draws: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Outcome:
    """`size` is the number of visits that `visits` and `travel_surplus` are for."""
    visitors = fit.visitors(at)
    plan = prepare(Setting.of(fit, None, visitors.market, None, size, one_price=False), scenarios, None)[1]
    before, after, demand = plan.baseline.market, plan.changed.market, visitors.demand
    if (plan.changed.price(after.prices) != before.prices).any() or plan.changed.pinned.any():
        raise DataError("A model of places has no price. To vary a price level, make it a feature of places.")
    extra, touched, interest = len(after.items) - len(visitors.market.items), _touched(before, after), []
    for users in visitors.chunks:
        parameters = visitors.draw_for(users, None, np.random.default_rng(seed), extra)
        travels = [demand.travels(parameters, market) for market in (before, after)]
        if (stranded := ~travels[1].available.any(axis=1) & (visitors.weights[users] > 0)).any():
            names = listing(visitors.visits.users[users[stranded]])
            raise DataError(
                f"The scenario leaves the users {names} with no place in reach, and staying home is not modelled."
            )
        interest.append(sum(choose(own.utility, own.available)[0] @ touched for own in travels))
    leaning = np.concatenate(interest)
    raw, count = _over_draws(
        lambda _, rng: demand.totals(visitors.draw(rng, leaning, extra), (before, after)),
        *(200 if draws is None else draws, seed, progress),
    )
    shown = before.available[0] | after.available[0]
    found = {"share": _by_item(raw["share"], plan, shown)}
    found |= {} if size is None else {"visits": _by_item(before.size * raw["share"], plan, shown)}
    found["distance"] = _overall(raw["distance"])
    found["travel_surplus"] = Quantity(
        ALL, before.size * raw["travel_surplus"].reshape(-1, 1, 1, 1) * [[np.nan], [np.nan], [1]]
    )
    notes = [
        "The baseline has the places that are open in the last period. Users make as many visits whatever is open.",
        "travel_surplus is the shortening of every journey that users would value as much. "
        "It is per visit, unless size= is given.",
    ]
    notes += ["A new place has the unobserved quality of the one that it is like, but none of its regulars."] * bool(
        extra
    )
    notes += [
        "A changed feature brings what goes with it among the existing places, which need not be its effect."
    ] * any(not np.array_equal(before.features[name], after.features[name]) for name in fit.columns.names)
    notes += [f"Each draw has a sample of {visitors.size:,} users of its own."] * (visitors.size < len(leaning))
    return _outcome(
        fit,
        scenarios,
        found,
        count,
        notes,
        [Finding("There is no surplus in money: visits have no price."), *visitors.extrapolations(after.features)],
    )


def _costs(market: Market, costs: Any, margin: Any) -> np.ndarray:
    found = item_values(market, costs, "costs=")
    if (found < 0).any():
        raise DataError("costs= are marginal costs, so they cannot be negative.")
    if margin is None:
        return found
    if not 0 <= number(margin, "margin=") <= 1:
        raise DataError(f"margin= is a fraction of the price, such as 0.3, not {margin!r}.")
    return np.where(np.isnan(found), (1 - margin) * market.item_means(market.prices), found)


def _touched(before: Market, after: Market) -> np.ndarray:
    pairs = [(before.prices, after.prices), (before.available, after.available)]
    pairs += [(values, after.features[name]) for name, values in before.features.items()]
    return np.any([(old != new).any(axis=0) for old, new in pairs], axis=0)


def _over_draws(totals: Callable[..., Any], draws: int, seed: int, progress: bool) -> tuple[dict[str, np.ndarray], int]:
    require_count("draws", draws, 0)
    require_count("seed", seed, 0)
    found = each_draw(totals, draws or _POINT_DRAWS, seed, "Counterfactual", progress)
    raw = {name: np.array([own[name] for own in found], float) for name in found[0]}
    return raw if draws else {name: values.mean(axis=0, keepdims=True) for name, values in raw.items()}, draws


def _by_item(levels: np.ndarray, plan: Plan, kept: np.ndarray) -> Quantity:
    return Quantity(tuple(plan.labels[kept]), with_change(levels[..., kept])[:, None])


def _overall(levels: np.ndarray) -> Quantity:
    return Quantity(ALL, with_change(levels)[:, None, :, None])


def _outcome(
    fit: Any,
    scenarios: Sequence[Any],
    found: dict[str, Quantity],
    draws: int,
    notes: Sequence[str],
    findings: list[Finding],
) -> Outcome:
    problems = tuple(finding for finding in fit.findings if finding.problem)
    title, solved = "; ".join(map(str, scenarios)) or "No change", np.ones((max(draws, 1), 1), bool)
    return Outcome(title, found, solved, draws > 0, tuple(notes), tuple(findings), problems)
