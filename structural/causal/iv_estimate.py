"""The result of an instrumental-variables estimator."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from structural.causal.robust_sets import RobustTest, set_words
from structural.errors import DataError
from structural.numerics.regression import WEAK_F
from structural.results import plots
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.storable import storable
from structural.tables.frames import position

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOLERATED_BIAS = 0.1


def critical_f(effective_count: float) -> float:
    """Montiel Olea and Pflueger's (2013) simplified threshold: bias over 10% of the worst is rejected at 5%."""
    return float(special.chndtrix(0.95, effective_count, effective_count / TOLERATED_BIAS) / effective_count)


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IVEstimate(Estimate):
    """An `Estimate` whose first rows are instrumented. Where instruments are weak, their intervals allow for it.

    Attributes:
        first_stage: A row per endogenous term: `partial_r2`; the excluded instruments' `classical_f`; their `f` under
            the fit's own covariance; the `effective_f`; and the value of that `needed` to call them strong.
        overidentification: Hansen's J (Sargan's under classical errors) and its p-value, where there is one.
        kappa: The k-class parameter: 1 for 2SLS.
    """

    first_stage: pd.DataFrame
    tests: tuple[RobustTest, ...]
    overidentified: bool = False
    overidentification: tuple[float, float] | None = None
    kappa: float = 1.0

    @property
    def weak(self) -> np.ndarray:
        """For each endogenous term, whether its effective F falls short."""
        return (self.first_stage["effective_f"] < self.first_stage["needed"]).to_numpy()

    def anderson_rubin(self, level: float = 0.95, term: Any = None) -> list[tuple[float, float]]:
        """The effects that cannot be rejected however weak the instruments: intervals, which may be unbounded.

        An empty list means that no one effect satisfies all the instruments.
        """
        if not self.tests:
            raise DataError("There is no endogenous term, so there is no Anderson-Rubin set.")
        place = 0 if term is None else position(term, self.names[: len(self.tests)], "endogenous term", "term=")
        return self.tests[place].accepted(level, self.values[place], 2 * self.std_errors[place])

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The usual interval, or with weak instruments the smallest that holds the Anderson-Rubin set.

        With spare instruments that set shrinks as they disagree, so it is never allowed inside the usual interval.
        """
        lower, upper = super().interval(level)
        for place in np.flatnonzero(self.weak):
            ends = [end for ends in self.anderson_rubin(level, self.names[place]) for end in ends]
            ends += [lower[place], upper[place]] * (self.overidentified or not ends)
            lower[place], upper[place] = min(ends), max(ends)
        return lower, upper

    @property
    def p_values(self) -> np.ndarray:
        p_values = super().p_values
        for place in np.flatnonzero(self.weak):
            p_values[place] = max(self.tests[place].p_values(np.zeros(1))[0], p_values[place] * self.overidentified)
        return p_values

    def plot(self, level: float = 0.95) -> "Figure":
        """The instrumented terms with their intervals. The controls, on scales of their own, would dwarf them."""
        shown = self.summary(level).head(len(self.tests) or None)
        return plots.interval_figure(shown, f"{self.description}, with {level:.0%} intervals")

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"first_stage": self.first_stage} if self.tests else {}

    def strength_findings(self) -> list[Finding]:
        findings = []
        for (name, row), weak in zip(self.first_stage.iterrows(), self.weak, strict=True):
            effective = f"effective F = {row['effective_f']:,.3g}, where {row['needed']:.3g} is needed"
            if not weak:
                findings.append(Finding(f"The instruments of {name!r} are strong: {effective}."))
                continue
            words = (
                f"The instruments of {name!r} are weak ({effective}), so standard errors can mislead. Its own interval "
                f"covers the Anderson-Rubin set, which at 95% is {set_words(self.anderson_rubin(0.95, name))}."
            )
            findings.append(Finding(words, problem=bool(row["effective_f"] < WEAK_F)))
        return findings
