"""`validate`: whether a shopping fit predicts what happened when prices and the shelf changed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.counterfactual import price_responses
from structural.counterfactual.price_responses import THIRDS, Spells
from structural.distributed.calls import collective
from structural.errors import DataError, listing
from structural.results import plots
from structural.results.result import Finding, Result
from structural.results.sentences import interval_words, rounded
from structural.shopping import ShoppingData, ShoppingFit, events
from structural.shopping.comparison import overlap_findings
from structural.shopping.forecasts import Forecast, Forecaster
from structural.shopping.responses import reference_elasticities
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DESIGNS = {"response": "From one period to the next", "adjacent_days": "Across the night when prices change"}
# Several gaps are looked at, and a small one changes no decision.
_NO_DAYS = "The adjacent-day check needs a `day` column in trips, and trips on both sides of a change of period."
_STANDARD_ERRORS, _MATERIAL = 3.0, 0.25


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Validation(Result):
    """What `validate` measured, by `check`, `group` and `measure`.

    | check | group | measure |
    | --- | --- | --- |
    | `overall`, `stale_prices` | `all` | log-likelihood, and its loss with last period's prices: `item`, `category` |
    | `own_price`, `cross_price`, `out_of_stock` | of items | log-likelihood: `aggregate`, `individual` |
    | `response`, `adjacent_days` | third of users | elasticity: `realised`, `predicted`, `gap` |
    """

    scores: pd.DataFrame
    trips: int
    findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return f"Validation on {self.trips:,} held-out trips"

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per check, group and measure. The intervals are for the noise in the held-out trips."""
        return events.with_intervals(self.scores, level)

    def plot(self, level: float = 0.95) -> "Figure":
        """Realised elasticities, with the predicted as crosses; or else the scores."""
        summary = self.summary(level)
        designs = [name for name in _DESIGNS if name in summary.index.get_level_values("check")]
        if not designs:
            return plots.interval_figure(summary, self.title)
        figure, axes = plots.new_figure(len(designs), 2.4, width=4.2)
        for panel, name in zip(axes, designs, strict=True):
            realised, predicted = (
                summary.xs((name, kind), level=("check", "measure")) for kind in ("realised", "predicted")
            )
            plots.interval_panel(
                panel, list(realised.index), realised["estimate"], realised["lower"], realised["upper"], _DESIGNS[name]
            )
            panel.plot(predicted["estimate"], np.arange(len(predicted)), "x", color=plots.ACCENT, markersize=8, mew=2)
        figure.suptitle(f"Elasticity by third of users: realised ({level:.0%}) and predicted (x)", fontsize=11)
        return figure

    def headline(self, level: float = 0.95) -> list[str]:
        rows = dict(self.summary(level).iterrows())

        def words(key: tuple[str, str, str]) -> str:
            estimate, lower, upper = rows[key][["estimate", "lower", "upper"]]
            return rounded(estimate) + interval_words(estimate, lower, upper, level)

        sentences = ["No held-out price differs from that of the period before."]
        if rows[stale := ("stale_prices", "all", "item")]["estimate"]:
            sentences = [f"Last period's prices would lose {words(stale)} of log-likelihood per purchase."]
        for third in (THIRDS[0], THIRDS[-1]):
            if (key := ("response", third, "realised")) in rows:
                sentences.append(
                    f"The {third} third responded with an elasticity of {words(key)}, "
                    f"against {words(('response', third, 'predicted'))} predicted."
                )
        return sentences


@collective(unchecked=("fit",))
def validate(fit: Any, held_out: ShoppingData, *, seed: int = 0) -> Validation:
    """Test a shopping fit on held-out trips, where prices moved or items left the shelf.

    Overall fit mostly measures habit. These checks isolate what a counterfactual relies on. With a `day` column in the
    trips, the last day of each period is also compared with the first day of the next.

    Args:
        fit: Of `NestedFactorization`, or of another shopping model, which has no elasticities to check.
        held_out: Trips that were not fitted, with the prices of consecutive periods.
        seed: Decides the draws that predictions average over.
    """
    if not isinstance(fit, Forecaster):
        raise DataError(
            f"validate() takes the fit of a shopping model by category, such as NestedFactorization, "
            f"not {type(fit).__name__}."
        )
    forecast = fit.forecast(held_out, seed=seed)
    panel = forecast.panel
    popular = events.popular_items(fit.data.panel, panel.items)
    by_event = events.score_table(events.event_scores(forecast, popular)).drop("all", level="event")
    previous = np.vstack([panel.prices[:1], panel.prices[:-1]])
    stale = fit.forecast(held_out, np.where(np.isnan(previous), panel.prices, previous), seed)
    parts = [_overall(forecast, stale), by_event[by_event.pop("item_periods") > 0]]
    findings = overlap_findings(fit.data, held_out)
    if absent := [name for name in events.EVENTS[1:] if name not in parts[1].index.get_level_values("event")]:
        findings.append(Finding(f"The held-out periods have no {listing(absent)} event."))
    if isinstance(fit, ShoppingFit):
        found = _responses(fit, held_out, forecast, seed)
        parts.append(pd.concat(found).dropna(subset="estimate"))
        findings += [_response_finding(name, table) for name, table in found.items()]
        findings += [Finding(_NO_DAYS)] * (len(found) < 2)
    scores = pd.concat(parts).rename_axis(["check", "group", "measure"])
    result = Validation(scores, len(held_out.trips), tuple(findings))
    result.warn_of_problems()
    return result


def _overall(fresh: Forecast, stale: Forecast) -> pd.DataFrame:
    panel, rows = fresh.panel, {}
    items, (trips, decisions) = fresh.item_scores(), fresh.category_scores()
    losses = (items - stale.item_scores(), trips - stale.category_scores()[0])
    for check, (by_purchase, by_occasion) in {"overall": (items, trips), "stale_prices": losses}.items():
        rows[check, "all", "item"] = events.by_user(panel, by_purchase)
        rows[check, "all", "category"] = events.clustered_mean(
            *(np.bincount(panel.occasion_user, part) for part in (by_occasion, decisions))
        )
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows))


def _responses(fit: ShoppingFit, held_out: ShoppingData, forecast: Forecast, seed: int) -> dict[str, pd.DataFrame]:
    panel, every = forecast.panel, np.ones(len(held_out.trips), bool)
    both = {"response": Spells(every, every), "adjacent_days": price_responses.adjacent_days(held_out, panel)}
    designs = {name: spells for name, spells in both.items() if spells is not None}
    totals: dict[str, list[np.ndarray]] = {name: [] for name in designs}
    inputs, sampler = fit.inputs(held_out), fit.sampler(16, seed)
    for category, purchases in forecast.categories("Price responses"):
        group = price_responses.thirds(reference_elasticities(fit.aisle(sampler, inputs, category)), panel.user_trips)
        chances = forecast.everywhere(category)
        for name, spells in designs.items():
            totals[name].append(price_responses.spell_totals(panel, spells, category, purchases, chances, group))
    changes = events.price_changes(panel)
    return {
        name: price_responses.responses(np.concatenate(parts, axis=-1), changes, panel.category_of_item)
        for name, parts in totals.items()
    }


def _response_finding(design: str, table: pd.DataFrame) -> Finding:
    gaps, predicted = (table.xs(kind, level=1) for kind in ("gap", "predicted"))
    if gaps["estimate"].isna().all():
        return Finding(f"{_DESIGNS[design]}, too few purchases saw a price change to measure a response.")
    wide = gaps["estimate"].abs() > np.maximum(
        _STANDARD_ERRORS * gaps["std_error"], _MATERIAL * predicted["estimate"].abs()
    )
    if not wide.any():
        margin = f"both {_MATERIAL:.0%} and {_STANDARD_ERRORS:g} standard errors"
        return Finding(f"{_DESIGNS[design]}, no third of the users missed its predicted response by {margin}.")
    message = f"{_DESIGNS[design]}, the response of {listing(gaps.index[wide])} users is far from the predicted one."
    return Finding(f"{message} Look for promotions or seasons that the controls omit.", problem=True)
