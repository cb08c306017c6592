"""Whether each row could have received the arms that an estimand compares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from structural.errors import DataError, show
from structural.results.result import Finding
from structural.scores.formulas import ByArm

FLOOR = 0.01
_REFUSED_SHARE = 0.10
_WARNED_SHARE = 0.01
_REMEDY = (
    "Ask for estimand='att' or estimand='overlap', which need less overlap; or keep only rows that could have "
    "received any arm; or leave out covariates that merely encode the treatment."
)


def check_overlap(
    propensity: ByArm,
    received: ByArm,
    arms: Sequence[Any],
    estimand: str = "ate",
    *,
    name: str = "the treatment",
    remedy: str = _REMEDY,
) -> tuple[ByArm, Finding]:
    """Propensities raised to a floor, and a finding on how many needed it. Refuses if too many did.

    The floor is 0.01, or a tenth of an arm's share of the rows if that is less, so a rare arm is no fault in itself.
    The average effect needs every arm to be possible for every row. The effect on the treated needs the treated to
    have had a chance of being controls, and the reverse for `"atc"`. Overlap weights need some rows with both.
    More than 1% of the target's rows under the floor is a problem, and more than 10% is refused.
    """
    floor = np.minimum(FLOOR, received.mean(axis=0) / 10)
    low = propensity < floor
    spans = f"{propensity[:, 1:].min():.3g} to {propensity[:, 1:].max():.3g}"
    if estimand == "overlap":
        if low.any(axis=1).mean() > 0.99:
            raise DataError(f"No overlap: the covariates all but determine {name}. Leave out those that encode it.")
        return propensity, Finding(f"Propensities run from {spans}; overlap weights discount the extreme ones.")
    if estimand != "ate":
        target = int(estimand == "att")
        floor[target] = 0.0
        low = (propensity < floor)[received[:, target] == 1]
    raised, stranded = np.maximum(propensity, floor), low.any(axis=1)
    if not stranded.any():
        return raised, Finding(f"Propensities run from {spans}: no row lacks overlap.")
    arm = int(low.sum(axis=0).argmax())
    whose = {"ate": "rows", "att": "treated rows", "atc": "control rows"}[estimand]
    words = (
        f"{stranded.sum():,} of {stranded.size:,} {whose} have almost no chance of some arm of {name} "
        f"(for {low[:, arm].sum():,} of them, under {floor[arm]:.2g} for arm {show(arms[arm])})"
    )
    if stranded.mean() > _REFUSED_SHARE:
        raise DataError(f"No overlap: {words}, so the data do not say what it would do to them. {remedy}")
    if stranded.mean() > _WARNED_SHARE:
        return raised, Finding(f"Poor overlap: {words}, so their effects are extrapolated. {remedy}", problem=True)
    return raised, Finding(f"{words}; these propensities were raised to that floor.")
