"""Whether a panel's prices and availability could have been known before the shopper chose.

Till data show a price only when someone buys. A table built from them can give the choice away, which raises every
held-out score, so no validation can catch it. Both tests look for one symptom: offers that never go unsold.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from structural.errors import listing
from structural.results import plots
from structural.results.result import Finding, Result
from structural.shopping.panel import Panel
from structural.storable import storable
from structural.tables.frames import match
from structural.tables.values import as_flags, row_locator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# No honest offer is taken on more than this part of all trips, nor is honest demand more elastic than this.
_MAX_RATE, _MAX_SENSITIVITY = 0.5, 10.0
# A leak leaves too few offers unsold, in a panel thin enough that a fair part of them should be.
_SHORTFALL, _THIN, _STANDARD_ERRORS = 0.7, 0.15, 5.0
_MANY_IMPUTED, _OUTLIER = 0.2, 8.0


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """What `ShoppingData.audit` found. `diagnostics()` gives the verdicts.

    Attributes:
        by_item: Each item's purchases, the spread of its log price, and the parts of its prices imputed and missing.
    """

    measures: dict[str, float]
    by_item: pd.DataFrame
    findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return "Audit of prices and availability"

    @property
    def ok(self) -> bool:
        return self.diagnostics().ok

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per measure. They are counts of these data, and have no intervals."""
        return pd.Series(self.measures).rename_axis("measure").to_frame("value")

    def plot(self, level: float = 0.95) -> "Figure":
        """How much the items' prices move, and how much of them was filled in."""
        figure, axes = plots.new_figure(2, 2.8)
        for panel, column, label in zip(
            axes, ("price_spread", "imputed"), ("Spread of log price", "Part of prices imputed"), strict=True
        ):
            values = self.by_item[column].dropna()
            panel.hist(values, bins=20, range=(0, 1 if column == "imputed" else max([0.05, *values])), color=plots.INK)
            panel.locator_params(axis="y", integer=True)
            panel.set(xlabel=label, ylabel="Items")
        return figure

    def headline(self, level: float = 0.95) -> list[str]:
        return [finding.message for finding in self.findings]


def audit_panel(panel: Panel, prices: pd.DataFrame, notes: tuple[str, ...]) -> Audit:
    imputed = np.zeros(panel.prices.shape, bool)
    if (column := match("imputed", prices.columns)) is not None:
        imputed = as_flags(prices.iloc[:, column], row_locator(prices.index))[panel.price_rows] & panel.available
    offered = panel.available & (panel.period_trips > 0)[:, None]
    logs = pd.DataFrame(np.where(offered, np.log(panel.prices), np.nan))
    by_item = pd.DataFrame(
        {
            "purchases": panel.sales.sum(axis=0),
            "price_spread": logs.std(ddof=0).to_numpy(),
            "imputed": imputed.sum(axis=0) / np.maximum(panel.available.sum(axis=0), 1),
            "unavailable": 1 - panel.available.mean(axis=0),
        },
        panel.items,
    )
    fixed = ((logs.max() - logs.min()).fillna(0) < 1e-9).to_numpy()
    sensitivity, error = pooled_sensitivity(panel)
    unsold_prices, unsold_offers = _unsold_prices(panel, offered, sensitivity), _unsold_offers(panel, offered)
    total = max(len(panel.purchase_item), 1)
    measures = {
        "prices imputed": imputed.sum() / panel.available.sum(),
        "purchases at imputed prices": panel.sales[imputed].sum() / total,
        "purchases that were the item's only sale in the period": (panel.sales == 1).sum() / total,
        "item-periods unavailable": 1 - panel.available.mean(),
        "items whose price never moves": fixed.sum(),
        "pooled log-price coefficient": -sensitivity,
        **dict(zip(("prices unsold", "prices expected to go unsold"), unsold_prices[:2], strict=True)),
        **dict(zip(("offers unsold", "offers expected to go unsold"), unsold_offers[:2], strict=True)),
    }
    findings = [
        _price_finding(sensitivity, error, *unsold_prices),
        _availability_finding(
            *unsold_offers, varies=bool((offered.any(axis=0) & ~offered[panel.period_trips > 0].all(axis=0)).any())
        ),
        _imputed_finding(measures, known=column is not None),
        _fixed_finding(panel.items[fixed], len(fixed)),
        *_outlier_findings(panel),
        *map(Finding, notes),
    ]
    return Audit({name: float(value) for name, value in measures.items()}, by_item, tuple(findings))


def pooled_sensitivity(panel: Panel) -> tuple[float, float]:
    """Minus the log-price coefficient of a logit within categories with item intercepts, and its standard error."""
    category, sales = panel.category_of_item, panel.sales
    buyers = panel.by_category(sales)[:, category]
    logs = np.nan_to_num(np.log(panel.prices) - pd.DataFrame(np.log(panel.prices)).mean().to_numpy())
    appeal, slope, information = sales.sum(axis=0) + 0.5, 0.0, 0.0
    for _ in range(40):
        weights = appeal * np.exp(np.clip(-slope * logs, -200, 200)) * panel.available
        shares = weights / np.maximum(panel.by_category(weights), 1e-300)[:, category]
        expected = buyers * shares
        centred = logs - panel.by_category(shares * logs)[:, category]
        centred -= (expected * centred).sum(axis=0) / np.maximum(expected.sum(axis=0), 1e-300)
        information = float((expected * centred**2).sum()) + 1e-9
        step = float(np.clip(((expected - sales) * centred).sum() / information, -3, 3))
        ratio = (sales.sum(axis=0) + 0.5) / (expected.sum(axis=0) + 0.5)
        slope, appeal = slope + step, appeal * ratio
        if abs(step) < 1e-3 and np.abs(ratio - 1).max() < 1e-2:
            break
    return slope, information**-0.5


def _unsold(sold: np.ndarray, trips: np.ndarray, rate: np.ndarray) -> tuple[float, float, int]:
    """The part of some offers that nobody took, the part expected if every trip bought at `rate`, and their number.

    Real demand is uneven, which leaves more unsold than this and never fewer.
    """
    chance = (1 - np.minimum(rate, _MAX_RATE)) ** trips
    return float((sold == 0).sum() / max(sold.size, 1)), float(chance.sum() / max(sold.size, 1)), sold.size


def _unsold_offers(panel: Panel, offered: np.ndarray) -> tuple[float, float, int]:
    period, item = np.nonzero(offered)
    rate = panel.sales.sum(axis=0) / np.maximum(panel.period_trips @ offered, 1)
    return _unsold(panel.sales[period, item], panel.period_trips[period], rate[item])


def _unsold_prices(panel: Panel, offered: np.ndarray, sensitivity: float) -> tuple[float, float, int]:
    """Over the distinct prices of each item. A low one is allowed to sell as much more as plausible demand would."""
    period, item = np.nonzero(offered)
    cells = {
        "item": item,
        "price": panel.prices[period, item],
        "sold": panel.sales[period, item],
        "trips": panel.period_trips[period],
    }
    levels = pd.DataFrame(cells).groupby(["item", "price"], as_index=False).sum()
    lift = (levels["price"] / levels.groupby("item")["price"].transform("median")) ** -np.clip(sensitivity, 0, 4)
    totals = levels.assign(trips=levels["trips"] * lift).groupby("item")[["sold", "trips"]].transform("sum")
    return _unsold(
        levels["sold"].to_numpy(), levels["trips"].to_numpy(), (lift * totals["sold"] / totals["trips"]).to_numpy()
    )


def _too_few(observed: float, expected: float, count: int) -> bool:
    certain = (expected - observed) * count > _STANDARD_ERRORS * np.sqrt(expected * count)
    return bool(expected > _THIN and observed < _SHORTFALL * expected and certain)


def _price_finding(sensitivity: float, error: float, observed: float, expected: float, count: int) -> Finding:
    signs = []
    if _too_few(observed, expected, count):
        signs.append(f"only {observed:.0%} of the distinct prices went unsold, where at least {expected:.0%} should")
    if sensitivity > _MAX_SENSITIVITY and (
        sensitivity > 2 * _MAX_SENSITIVITY or sensitivity - 2 * error > _MAX_SENSITIVITY
    ):
        signs.append(f"the pooled log-price coefficient is {-sensitivity:.1f}")
    if not signs:
        return Finding("There is no sign that prices depend on the shopper's own choice.")
    message = (
        f"Prices seem to depend on the shopper's own choice: {', and '.join(signs)}. This leak arises when the chosen "
        "item has the price paid and the others their regular price. Elasticities and scores will be wrong: give all "
        "items prices from one source, as ShoppingData.from_transactions does."
    )
    return Finding(message, problem=True)


def _availability_finding(observed: float, expected: float, count: int, *, varies: bool) -> Finding:
    if not (varies and _too_few(observed, expected, count)):
        return Finding("There is no sign that availability depends on the shopper's own choice.")
    message = (
        f"Availability seems to depend on the shopper's own choice: only {observed:.0%} of the available item-periods "
        f"went unsold, where at least {expected:.0%} should. This leak arises when an item counts as available only "
        "where it was sold. Elasticities and scores will be wrong: price every item on the shelf, or pool the stores."
    )
    return Finding(message, problem=True)


def _imputed_finding(measures: dict[str, float], *, known: bool) -> Finding:
    if not known:
        return Finding("No price is marked as imputed: prices has no column 'imputed'.")
    share = measures["prices imputed"]
    bought = measures["purchases at imputed prices"]
    message = f"{share:.1%} of prices are imputed, and {bought:.1%} of purchases were made at one."
    if share <= _MANY_IMPUTED:
        return Finding(message)
    remedy = "A deal is seen only if someone buys, which overstates elasticities. Use longer periods or fewer items."
    return Finding(f"{message} {remedy}", problem=True)


def _fixed_finding(items: pd.Index, total: int) -> Finding:
    if items.empty:
        return Finding("Every item's price moves.")
    message = (
        f"The price of {len(items):,} of {total:,} items ({listing(items)}) never moves, so their elasticities are "
    )
    return Finding(
        message + ("the prior's alone." if len(items) == total else "borrowed from the other items."), problem=True
    )


def _outlier_findings(panel: Panel) -> list[Finding]:
    odd = np.abs(np.log(panel.prices / pd.DataFrame(panel.prices).median().to_numpy())) > np.log(_OUTLIER)
    if not odd.any():
        return []
    cells = [(panel.items[item], panel.periods[period]) for period, item in np.argwhere(odd)[:4]]
    message = f"{odd.sum():,} prices are over {_OUTLIER:g} times above or below their item's median"
    return [Finding(f"{message} (item, period = {listing(cells, 3)}). Check them for typing errors.", problem=True)]
