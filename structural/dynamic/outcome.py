"""The result of a counterfactual in a dynamic model."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from structural.dynamic.curves import Curves
from structural.dynamic.parameters import DISCOUNT, SHARES, Values
from structural.dynamic.scenarios import ParameterChange, TransitionChange
from structural.dynamic.specification import Specification
from structural.errors import ConvergenceError, listing
from structural.results.intervals import quantiles
from structural.results.outcome import ALL, WORLDS, Outcome, Quantity
from structural.results.result import Finding
from structural.results.sentences import change_sentence
from structural.storable import storable

_ENDS = (
    "Units leave their states for good, as by exit, so shares and mean states are discounted averages from the change "
    "on and not long-run ones. A unit that has left goes on counting, with the action that its final state allows."
)
_EQUIVALENT = "Other utility functions fit the same choices equally well and give other answers"


@storable
@dataclass(frozen=True, eq=False, repr=False)
class DynamicOutcome(Outcome):
    """The baseline and the counterfactual, paired draw by draw.

    `share` and `mean_state` are long-run averages, or averages over what is left of a finite horizon.
    `consumer_surplus`, `subsidy_cost` and `welfare` are per unit and period: flows with the same present value.

    Attributes:
        normalisation: Why the changes depend on how utility is normalised; None if they do not.
        notes: That, and whatever else is printed below the summary.
    """

    paths: np.ndarray
    first_period: int
    normalisation: str | None
    notes: tuple[str, ...]

    def path(self) -> Curves:
        """Each action's share and each state variable's mean, period by period from the change: medians over draws."""
        actions, variables = (self.quantities[q].items if q in self.quantities else () for q in ("share", "mean_state"))
        columns = [f"share of {action}" for action in actions] + [f"mean {name}" for name in variables]
        periods = self.first_period + np.arange(self.paths.shape[2])
        index = pd.MultiIndex.from_product([WORLDS[:2], periods], names=["world", "period"])
        draws = self.paths[self.solved[:, 0]].reshape(-1, len(index), len(columns))
        table = pd.DataFrame(quantiles(draws, 0.5), index, pd.Index(columns, name="quantity"))
        return Curves.along("period", "path", table, lambda: draws.repeat(1 if len(draws) > 1 else 2, axis=0))

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"path": self.path().summary(level)}

    def headline(self, level: float = 0.95) -> list[str]:
        sentences, summary = super().headline(level), self.summary(level)
        for name, subject in (("subsidy_cost", "Spending on subsidies"), ("welfare", "Welfare")):
            if name in self.quantities:
                change, lower, upper = summary.loc[(name, "all"), ["change", "change_lower", "change_upper"]]
                sentences.append(change_sentence(subject, change, lower, upper, level))
        return [*sentences, *self.notes]

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *(f"NOTE: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(f"<p><b>Note:</b> {escape(note)}</p>" for note in self.notes)


@dataclass(frozen=True)
class Context:
    """What was asked, for saying what the answer rests on. `ends` is set if units leave their states for good."""

    specification: Specification
    scenarios: tuple[Any, ...]
    before: Values
    after: Values
    first: int
    from_steady_state: bool
    closed_classes: int
    ends: bool
    is_fixed_shift: bool


def collect(
    raw: dict[str, np.ndarray], context: Context, money: np.ndarray | None, fit_problems: tuple[Finding, ...]
) -> DynamicOutcome:
    """From arrays by draw, type and world."""
    specification, shares = context.specification, context.before[SHARES]
    solved = np.all([np.isfinite(part).reshape(len(shares), -1).all(axis=1) for part in raw.values()], axis=0)
    if solved.mean() <= 0.5:
        raise ConvergenceError(
            f"The model has no finite solution in {(~solved).sum():,} of {solved.size:,} draws. Check that the changed "
            "parameters leave utility finite, and that the chain settles within a million periods."
        )

    def average(name: str, scale: Any = 1.0) -> np.ndarray:
        return np.einsum("dk,dk...->d...", np.where(solved[:, None], shares * scale, np.nan), raw[name])

    def quantity(items: tuple[Any, ...], levels: np.ndarray) -> Quantity:
        levels = levels.reshape(len(levels), 1, 2, len(items))
        return Quantity(items, np.concatenate([levels, np.diff(levels, axis=2)], axis=2))

    actions, variables = specification.grid.actions, tuple(specification.grid.numeric_columns)
    lasting = average("discounted" if context.ends else "lasting")
    quantities = {"share": quantity(actions, lasting[..., : len(actions)])}
    if variables:
        quantities["mean_state"] = quantity(variables, lasting[..., len(actions) :])
    same_patience = np.array_equal(context.before[DISCOUNT], context.after[DISCOUNT])
    if same_patience:
        surplus, subsidy = (average(name, 1.0 if money is None else money) for name in ("surplus", "subsidy"))
        subsidy[solved, 0] = 0.0
        quantities["consumer_surplus"] = quantity(ALL, surplus)
        if any(getattr(scenario, "subsidy", False) for scenario in context.scenarios):
            quantities |= {"subsidy_cost": quantity(ALL, subsidy), "welfare": quantity(ALL, surplus - subsidy)}
    normalisation = _normalisation(context, same_patience)
    findings = [
        Finding(normalisation or "The changes do not depend on how utility is normalised; the levels of surplus do.")
    ]
    findings += _findings(context, solved, same_patience)
    description = "; ".join(map(str, context.scenarios))
    assumptions = _assumptions(context, money is not None, "welfare" in quantities) + (normalisation,) * bool(
        normalisation
    )
    notes = ((normalisation,) if normalisation else ()) + (_ENDS,) * context.ends
    first = specification.periods[context.first] if specification.periods else 0
    common = (description, quantities, solved[:, None], len(shares) > 1, assumptions, tuple(findings), fit_problems)
    return DynamicOutcome(*common, average("path"), first, normalisation, notes)


def _normalisation(context: Context, same_patience: bool) -> str | None:
    """Choices identify utility only up to a function of the state (Magnac and Thesmar 2002).

    Adding a known amount to utility has the same effect under all of them. In general nothing else does (Kalouptsidi,
    Scott and Souza-Rodrigues 2021).
    """
    subject = "This answer can depend on how utility is normalised"
    if not same_patience or any(isinstance(scenario, TransitionChange) for scenario in context.scenarios):
        changed = "transitions" if same_patience else "discount factor"
        return (
            f"{subject}, since it changes the {changed}. {_EQUIVALENT}: check that yours is the true one in each state."
        )
    changes = [scenario for scenario in context.scenarios if isinstance(scenario, ParameterChange)]
    if scaled := [name for change in changes for part in (change.to, change.relative) for name in part or ()]:
        return (
            f"{subject}, since the size of the change is taken from the estimated level of {listing(scaled)}. "
            "Adding a known amount with by= does not."
        )
    if not context.is_fixed_shift:
        return f"{subject}, since the change in utility depends on the estimates. {_EQUIVALENT}."
    return None


def _findings(context: Context, solved: np.ndarray, same_patience: bool) -> list[Finding]:
    findings = [Finding(f"Both worlds were solved in every one of {solved.size:,} draws.")]
    if not solved.all():
        message = f"{(~solved).sum():,} of {solved.size:,} draws have no solution, and are left out of the summary."
        findings = [Finding(message, problem=True)]
    if context.ends:
        findings.append(Finding(_ENDS))
    if context.closed_classes > 1 and context.specification.periods is None:
        message = f"The states fall into {context.closed_classes:,} closed sets, so the long run depends on the start."
        findings.append(Finding(message))
    if not same_patience:
        findings.append(Finding("Surplus is left out: it cannot be compared between two discount factors."))
    return findings


def _assumptions(context: Context, in_money: bool, has_welfare: bool) -> tuple[Any, ...]:
    start = "in the old steady state" if context.from_steady_state else "spread over the states as observed or started"
    start = "each in its own first period and state" if context.specification.periods else start
    units = "money" if in_money else "units of utility, in which a shock has a scale of one"
    return (
        f"The change is a surprise, and is expected to last. It finds units {start}.",
        f"Surplus and costs are per unit and period, as flows with the same present value, in {units}.",
        *["Money is worked out for each draw and type, so the worth of a change made with by= differs between them."]
        * in_money,
        *["Welfare is surplus less the subsidy's cost. It counts no benefit to anyone else."] * has_welfare,
    )
