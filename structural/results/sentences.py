"""An answer and its interval as a sentence."""

import re

import numpy as np

from structural.results.result import format_number


def change_sentence(
    subject: str, change: float, lower: float, upper: float, level: float, unit: str = "", *, plural: bool = False
) -> str:
    """Such as "The price rises by 4% (95% interval +3% to +5%)." """
    if np.isnan(change):
        return f"{subject} {'are' if plural else 'is'} undefined."
    if max(abs(change), np.nan_to_num(upper - lower)) < 1e-12:
        return f"{subject} {'do' if plural else 'does'} not change."
    words = f"{subject} {'rise' if change > 0 else 'fall'}{'' if plural else 's'} by {rounded(abs(change))}{unit}"
    return f"{words}{interval_words(change, lower, upper, level, unit, plus='+')}."


def is_plural(quantity: str) -> bool:
    """True of `total_clicks`, but not of `consumer_surplus` or `revenue_at_fixed_bids`."""
    noun = re.split("_(?:at|of|per|to|in|on|from)_", quantity)[0]
    return noun.endswith("s") and not noun.endswith(("ss", "us"))


def interval_words(middle: float, lower: float, upper: float, level: float, unit: str = "", plus: str = "") -> str:
    """The interval in brackets after a space, or nothing if it is unknown or has no width."""
    if not upper - lower > 1e-9 * abs(middle):
        return ""
    return f" ({100 * level:g}% interval {rounded(lower, plus)}{unit} to {rounded(upper, plus)}{unit})"


def rounded(value: float, plus: str = "") -> str:
    """Three significant digits."""
    return plus * bool(value > 0) + format_number(float(f"{value:.3g}"))
