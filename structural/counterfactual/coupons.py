"""`target_coupons`: whom to send a coupon, chosen on one set of information and scored on others."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.choice import ChoiceFit
from structural.counterfactual.basket_coupons import BasketShoppers
from structural.counterfactual.choice_coupons import Panellists
from structural.counterfactual.coupon_plan import CouponPlan
from structural.counterfactual.coupon_sources import Effects, Offer, Source, item_costs
from structural.counterfactual.plan import number
from structural.counterfactual.replay import replay
from structural.counterfactual.shopping_coupons import CategoryShoppers
from structural.distributed.calls import collective
from structural.errors import DataError, StructuralWarning, require_one_of, show
from structural.numerics.precision import in_float64
from structural.results.result import Finding
from structural.shopping import ShopperFit, ShoppingFit
from structural.shopping.columns import Columns
from structural.shopping.data import ShoppingData, require_draws
from structural.shopping.keys import positions
from structural.tables.frames import as_frame, match, position

_CHOOSING_DRAWS = 128


@collective(unchecked=("fit",))
@in_float64
def target_coupons(
    fit: Any,
    item: Any,
    fraction_off: float,
    fraction_targeted: float | None = None,
    *,
    cost: float | Mapping[Any, float] | None = None,
    budget: float | None = None,
    profit: str = "own",
    demographics: Any = None,
    held_out: Any = None,
    cross_check: bool = True,
    outside_share: float | None = None,
    draws: int = 400,
    seed: int = 0,
    progress: bool = True,
) -> CouponPlan:
    """Compare sending a coupon to nobody, at random, by demographics, and by each user's own tastes.

    A user with the coupon pays that much less for the item on every one of their fitted trips.

    Args:
        fit: Of `NestedFactorization`, `Shopper`, or `MixedLogit` on a panel. A `Shopper`'s category is the basket.
        item: What the coupon is for.
        fraction_off: Such as 0.3.
        fraction_targeted: The part of the users who get it.
        cost: Required: the item's marginal cost, or costs by item. A rival without one has the item's ratio of cost
            to mean price.
        budget: In place of a fraction, the most that redemptions may be expected to cost. Targeted lists then stop
            early if nobody else is worth a coupon.
        profit: Choose for the item's `"own"` profit, as its maker would, or the `"category"`'s, as a retailer would.
        demographics: Columns of the data's users, or a table by user. By default the model's, or else all there are.
        held_out: Other trips of the same users, on which the lists are scored again and replayed.
        cross_check: Whether to score on other trips at all. Without `held_out` it splits the fitted trips in two.
        outside_share: For choice data that hold only purchases, the part of occasions assumed to end with none.
        draws, seed, progress: As in `evaluate`.
    """
    require_one_of("profit", profit, ("own", "category"))
    require_draws(draws, seed)
    if cost is None:
        raise DataError(
            "cost= is required: whether a coupon pays turns on the margin of the extra sales that it brings."
        )
    if not 0 < number(fraction_off, "fraction_off=") < 1:
        raise DataError(f"fraction_off= is a fraction between 0 and 1, such as 0.3, not {fraction_off!r}.")
    source = source_of(fit, item, outside_share, progress)
    place = position(item, source.items, "item", "item=")
    costs, assumed = item_costs(
        source, place, cost, fit.data.panel.items if isinstance(fit.data, ShoppingData) else pd.Index(source.items)
    )
    if costs[place] >= source.mean_prices[place]:
        raise DataError(
            f"cost= is {costs[place]:g}, which is not below the item's mean price of {source.mean_prices[place]:g}. "
            "Check its units."
        )
    offer, rule = (
        Offer(place, float(fraction_off), costs),
        _Rule.of(fraction_targeted, budget, profit, _traits(source, demographics)),
    )
    findings = [] if held_out is None else [*source.overlap(held_out), *_absence_findings(source, held_out)]

    choosing, scoring = source.effects(offer, (_CHOOSING_DRAWS, draws), seed)
    if not scoring.redeemed.any():
        raise DataError(f"{show(item)} was on offer on none of the fitted trips.")
    lists = rule.lists(choosing)
    scores = {"model": _score(scoring, lists)}
    if cross_check:
        others, missing = _on_other_trips(source, offer, rule, lists, fit.data, held_out, draws, seed)
        scores, findings = scores | others, findings + missing
    gains, baselines = ({name: score[part] for name, score in scores.items()} for part in (0, 1))
    order = np.lexsort((-rule.gain(choosing), -lists["individual"]))
    table = {
        "send": lists["individual"] > 0,
        "gain": rule.gain(choosing),
        "redeemed": choosing.redeemed.mean(axis=0, dtype=float),
    }
    users = pd.DataFrame(table | {name: lists[name] for name in lists.keys() & {"demographic"}}, source.users).iloc[
        order
    ]
    plan = CouponPlan(
        f"{fraction_off:.0%} off {item} for {users['send'].sum():,} of {len(users):,} users",
        *(users, tuple(lists), gains, baselines, f"{profit}_profit"),
        tuple(_assumptions(source, offer, assumed)),
        (*findings, *_findings(fit, users, gains, tuple(lists), profit, cross_check)),
    )
    plan.warn_of_problems()
    return plan


def source_of(fit: Any, item: Any, outside_share: float | None, progress: bool) -> Source:
    if isinstance(fit, ShoppingFit):
        return CategoryShoppers(fit, item, outside_share, progress)
    if isinstance(fit, ShopperFit):
        return BasketShoppers(fit, outside_share, progress)
    if isinstance(fit, ChoiceFit) and fit.specification.layout.tastes is not None and fit.data.users is not None:
        return Panellists(fit, outside_share, progress)
    raise DataError(
        "Targeting needs each user's own tastes: fit NestedFactorization, Shopper, or MixedLogit to data with user=."
    )


@dataclass(frozen=True)
class _Rule:
    """How lists are made. `traits[user, column]` are the standardised demographics."""

    fraction: float | None
    budget: float | None
    profit: str
    traits: np.ndarray

    @classmethod
    def of(cls, fraction: float | None, budget: float | None, profit: str, traits: np.ndarray) -> "_Rule":
        if (fraction is None) == (budget is None):
            raise DataError("Give either fraction_targeted= or budget=.")
        if fraction is not None and not 0 < number(fraction, "fraction_targeted=") <= 1:
            raise DataError(f"fraction_targeted= is a fraction above 0 and up to 1, not {fraction!r}.")
        if budget is not None and not number(budget, "budget=") > 0:
            raise DataError(f"budget= is an amount of money above 0, not {budget!r}.")
        return cls(fraction, budget, profit, traits)

    def gain(self, effects: Effects) -> np.ndarray:
        return (effects.own + (self.profit == "category") * effects.rivals).mean(axis=0, dtype=float)

    def lists(self, effects: Effects) -> dict[str, np.ndarray]:
        """By policy, each user's chance of getting the coupon."""
        gain, count = self.gain(effects), effects.own.shape[1]
        spend, limit = (
            (np.ones(count), max(1, round(self.fraction * count)))
            if self.fraction
            else (effects.redeemed.mean(axis=0, dtype=float), self.budget)
        )
        lists = {"none": np.zeros(count), "uniform": np.full(count, min(1.0, limit / spend.sum()))}
        if self.traits.shape[1]:
            lists["demographic"] = self._fill(
                self._predicted(gain),
                np.maximum(self._predicted(spend), 0.05 * spend.mean()),
                spend,
                limit,
                whole=False,
            )
        return lists | {"individual": self._fill(gain, spend, spend, limit, whole=True)}

    def _predicted(self, values: np.ndarray) -> np.ndarray:
        """By ridge regression on the demographics; rounded, so that like users tie."""
        traits = self.traits
        slopes = np.linalg.solve(traits.T @ traits + np.eye(traits.shape[1]), traits.T @ (values - values.mean()))
        return (values.mean() + (traits * slopes).sum(axis=1)).astype(np.float32).astype(float)

    def _fill(self, gain: np.ndarray, guess: np.ndarray, spend: np.ndarray, limit: Any, *, whole: bool) -> np.ndarray:
        """The best gain per unit of spending first. Ties share what is left, unless the list must be `whole`."""
        merit = -gain / np.maximum(guess, 1e-300)
        rank = np.argsort(np.argsort(merit, kind="stable")) if whole else np.unique(merit, return_inverse=True)[1]
        needed = np.maximum(np.bincount(rank, spend), 1e-300)
        chance = np.clip((limit - np.cumsum(needed) + needed) / needed, 0, 1)[rank]
        return (np.floor(chance + 1e-9) if whole else chance) * ((gain > 0) | (self.budget is None))


def _traits(source: Source, demographics: Any) -> np.ndarray:
    table, used = source.demographics()
    if demographics is None:
        counts = table.nunique()
        # Without names to go by, a text column that differs for most users is an identifier.
        numeric = table.dtypes.map(pd.api.types.is_numeric_dtype).astype(bool)
        names: Sequence[str] = used or list(
            table.columns[(counts > 1) & (numeric | (counts <= min(50, len(table) / 5)))]
        )
    elif isinstance(demographics, str | list | tuple):
        names = [demographics] if isinstance(demographics, str) else demographics
    else:
        table = as_frame(demographics)
        key = next((at for name in (source.users.name, "user") if (at := match(name, table.columns)) is not None), None)
        table = table if key is None else table.set_index(table.columns[key])
        if table.index.has_duplicates or ((rows := positions(source.users, table.index)) < 0).all():
            raise DataError("demographics= needs one row for each user, labelled by a 'user' column or by its index.")
        table, names = table.reset_index(drop=True).reindex(rows), list(table.columns)
    return Columns.bind(table, names, "demographics=").standardised(table)


def _score(effects: Effects, lists: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    chances = np.stack(list(lists.values()))
    gains = np.stack([np.einsum("du,lu->dl", part, chances) for part in (effects.own, effects.rivals)], axis=2)
    return _with_total(gains), effects.baseline.sum(axis=1, dtype=float)


def _with_total(gains: np.ndarray) -> np.ndarray:
    return np.concatenate([gains, gains.sum(axis=2, keepdims=True)], axis=2)


def _on_other_trips(
    source: Source,
    offer: Offer,
    rule: _Rule,
    lists: dict[str, np.ndarray],
    fitted: Any,
    held_out: Any,
    draws: int,
    seed: int,
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], list[Finding]]:
    """The scores, and why there is no replay if there is none."""
    names = ("held_out", "replay")
    with warnings.catch_warnings():
        # What is amiss with the data has been said of the fit.
        warnings.simplefilter("ignore", StructuralWarning)
        if held_out is None:
            names, (first, held_out) = ("split", "split_replay"), source.halves(seed)
            lists = rule.lists(source.effects(offer, (_CHOOSING_DRAWS,), seed, first)[0])
        scores = {names[0]: _score(source.effects(offer, (draws,), seed + 1, held_out)[0], lists)}
    on_offer = source.history(fitted, offer).trips.sum()
    replayed = replay(source.history(held_out, offer), offer, np.stack(list(lists.values())), on_offer, draws, seed)
    if isinstance(replayed, str):
        return scores, [Finding(f"There is no replay: on the other trips {replayed}.")]
    return scores | {names[1]: (_with_total(replayed.gains), replayed.baseline)}, []


def _absence_findings(source: Source, held_out: Any) -> list[Finding]:
    seen = held_out.panel.users if isinstance(held_out, ShoppingData) else held_out.users
    if (absent := float((positions(source.users, seen) < 0).mean())) == 1:
        raise DataError(
            "held_out= has none of the fitted users, so it cannot score their list. "
            "Hold out trips, not users, and use the same labels."
        )
    message = f"{absent:.0%} of the users have no held-out trips. The held-out scores know nothing of them."
    return [Finding(message, problem=absent > 0.5)] * (absent >= 0.05)


def _assumptions(source: Source, offer: Offer, assumed: bool) -> list[str]:
    cost, price = offer.costs[offer.place], source.mean_prices[offer.place]
    rivals = " Rivals without a cost of their own have the same ratio." * assumed
    return [
        f"The item costs {cost:g}, which is {cost / price:.0%} of its mean price.{rivals}",
        f"Money is over the {source.trips:,.0f} fitted trips. A coupon is used on every purchase of the item, "
        "on top of any deal, and costs nothing to send.",
        "A replay takes the coupon to work as real price cuts did, net of the model's controls and of rivals' prices.",
        *source.assumptions,
    ]


def _findings(
    fit: Any, users: pd.DataFrame, gains: dict[str, np.ndarray], policies: tuple[str, ...], profit: str, checked: bool
) -> list[Finding]:
    found = [
        Finding(f"In the fit: {finding.message}", True)
        for finding in fit.findings
        if finding.problem and "never moves" not in finding.message
    ]
    wanted = {score: values[:, -1, 0 if profit == "own" else 2] for score, values in gains.items()}
    if (losing := int((users["send"] & (users["gain"] < 0)).sum())) or wanted["model"].mean() <= 0:
        verdict = "Sending no coupon beats this list. " * bool(wanted["model"].mean() < 0)
        found.append(
            Finding(
                f"{verdict}{losing:,} of its users are expected to lose money; "
                f"{(users['gain'] > 0).sum():,} users in all would gain."
            )
        )
    for score in wanted.keys() & {"replay", "split_replay"}:
        if wanted["model"].mean() > 0 > np.quantile(wanted[score], 0.975):
            found.append(
                Finding(
                    "The model expects a gain, but at real deal prices these users brought a loss. Test it first.",
                    True,
                )
            )
    if not checked:
        found.append(
            Finding("Only the model that chose the list has scored it. On real data that overstates the gain.")
        )
    return found + [Finding("No demographics are known, so that policy is left out.")] * ("demographic" not in policies)
