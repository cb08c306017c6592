"""A counterfactual's answer in sentences."""

import numpy as np
import pandas as pd

from structural.counterfactual import OptimalPrices, Outcome
from structural.results.result import format_number

_MENTIONED = 2


def headline(outcome: Outcome, level: float) -> list[str]:
    """The largest uncertain changes, then consumer surplus, each with its interval."""
    absolute, relative = outcome.summary(level), outcome.summary(level, relative=True)
    sentences = []
    if isinstance(outcome, OptimalPrices):
        now = absolute.loc["price", "baseline"]
        prices = list(outcome.prices.items())[: 2 * _MENTIONED]
        sentences += [
            f"The best price of {item} is {_number(best)}, against {_number(now.loc[item])} now."
            for item, best in prices
        ]
        quantity = "profit"
    else:
        quantity = "price" if "welfare" in outcome.quantities and "price" in outcome.quantities else "share"
    changes = relative.loc[quantity].dropna(subset="change")
    sizes = changes["change"].abs()
    for item in sizes[sizes > max(1e-9, 0.2 * sizes.max())].nlargest(_MENTIONED).index:
        sentences.append(_sentence(f"The {quantity} of {item}", 100 * changes.loc[item], "%", level))
    if "consumer_surplus" in outcome.quantities:
        surplus = absolute.loc["consumer_surplus"].iloc[0]
        undefined = "Consumer surplus is undefined."
        sentences.append(
            undefined if np.isnan(surplus["change"]) else _sentence("Consumer surplus", surplus, "", level)
        )
    return sentences or ["Nothing changes."]


def _sentence(subject: str, row: pd.Series, unit: str, level: float) -> str:
    change, lower, upper = row[["change", "change_lower", "change_upper"]]
    if max(abs(change), np.nan_to_num(upper - lower)) < 1e-12:
        return f"{subject} does not change."
    words = f"{subject} {'rises' if change > 0 else 'falls'} by {_number(abs(change))}{unit}"
    if not upper - lower > 1e-9 * abs(change):
        return f"{words}."
    return f"{words} ({100 * level:g}% interval {_number(lower, '+')}{unit} to {_number(upper, '+')}{unit})."


def _number(value: float, plus: str = "") -> str:
    return plus * bool(value > 0) + format_number(float(f"{value:.3g}"))
