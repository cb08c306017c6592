"""A treatment or an instrument: a dose, or arms of which one is the control."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show
from structural.storable import storable
from structural.tables.columns import (
    holds_labels,
    read_numbers,
)
from structural.tables.frames import position, spelling
from structural.tables.values import as_labels, row_locator

_CONTROL_WORDS = (
    r"(.+ )?(controls?|ctrl)( .+)?",
    r"0|no|none|nothing|off|placebo|hold ?out|baseline|comparison|status quo|usual care",
)


@storable
@dataclass(frozen=True, eq=False)
class Treatment:
    """A treatment or an instrument.

    Attributes:
        name: Its column.
        values: The dose; or, with arms, each row's position among them as a float, so a binary one is 0 or 1.
        arms: The labels, the control first. None for a continuous treatment.
        control_guessed: Whether the control is merely the label that sorts first.
    """

    name: str
    values: np.ndarray
    arms: tuple[Any, ...] | None
    control_guessed: bool = False

    @property
    def binary(self) -> bool:
        return self.arms is not None and len(self.arms) == 2

    def require_control(self, need: str) -> None:
        """Refuse to guess the control where a wrong guess would go unnoticed."""
        if self.control_guessed:
            raise DataError(
                f"{need} depends on which arm of {self.name!r} is the control, and the labels "
                f"{listing(self.arms or ())} do not say. Name it with control=."
            )

    @property
    def indicators(self) -> np.ndarray:
        """Rows by arms, 1 where the row received the arm."""
        return 1.0 * (self.values[:, None] == np.arange(len(self.arms or ())))


def read_treatment(frame: pd.DataFrame, name: str, control: Any = None) -> Treatment:
    """Labels are arms, and so are 0/1 and yes/no. Other numbers are a dose, unless `control` names one of them.

    Without `control`, the control is the label that reads like one ("control", "none", "no coupon", "untreated"), or
    else the first in sorted or category order.
    """
    if holds_labels(frame[name]):
        codes, labels = as_labels(frame[name], row_locator(frame.index), fold_case=True)
    else:
        numbers = read_numbers(frame, name)
        if control is None and np.ptp(numbers) > 0 and not np.isin(numbers, (0, 1)).all():
            return Treatment(name, numbers, None)
        codes, labels = as_labels(pd.Series(numbers), row_locator(frame.index), fold_case=False)
    if len(labels) == 1:
        raise DataError(
            f"Column {name!r} is {show(labels[0])} in every row, so there is nothing to compare. "
            "An effect needs rows with different values of it."
        )
    named = usual_control(labels) if control is None else position(control, labels, "arm", "control=")
    first, guessed = named or 0, named is None and labels.is_monotonic_increasing
    order = [first, *(arm for arm in range(len(labels)) if arm != first)]
    return Treatment(name, np.argsort(order)[codes].astype(np.float64), tuple(labels[order].tolist()), guessed)


def usual_control(labels: Iterable[Any]) -> int | None:
    """The position of the one label that reads like a control, if there is one."""
    words = [re.sub(r"[\W_]+", " ", spelling(label)).strip() for label in labels]
    negated = "|".join(re.escape(word) for word in words)
    for pattern in (*_CONTROL_WORDS, rf"(no|not|non|without) .+|(no|not|non|un)({negated})|untreated|unexposed"):
        if len(found := [place for place, word in enumerate(words) if re.fullmatch(pattern, word)]) == 1:
            return found[0]
    return None
