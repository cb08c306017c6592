"""Changes to a dynamic model. Agents learn of them at once, and expect them to last."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.dynamic.laws import Law, increments_law
from structural.dynamic.parameters import DISCOUNT, SHARES, Values, require_discount
from structural.dynamic.rules import law_of, rules_by_variable, steps_and_probabilities
from structural.dynamic.specification import Specification
from structural.errors import DataError, listing


@dataclass(frozen=True)
class ParameterChange:
    """New values for parameters, named as in the summary, or for the `discount_factor`.

    Attributes:
        to: The new value.
        by: An amount to add.
        relative: A fraction to add: -0.2 is a fifth less.
        subsidy: Whether someone else pays for the change in utility, or with a tax collects it. Otherwise the change
            is real, as with a better technology.
    """

    to: Mapping[str, Any] | None = None
    by: Mapping[str, Any] | None = None
    relative: Mapping[str, Any] | None = None
    subsidy: bool = False

    def __post_init__(self) -> None:
        parts = [part for part in (self.to, self.by, self.relative) if part is not None]
        if not all(isinstance(part, Mapping) for part in parts) or not any(parts):
            raise DataError("ParameterChange takes to=, by= or relative=, as in by={'replacement_cost': -2}.")
        if len(set(self.names)) < sum(map(len, parts)):
            raise DataError("ParameterChange names a parameter twice. Give each in one of to=, by= and relative=.")
        if self.subsidy and DISCOUNT in {name.partition("[")[0] for name in self.names}:
            raise DataError(
                "A change in the discount factor cannot be a subsidy. Give it a ParameterChange of its own."
            )

    @property
    def names(self) -> list[str]:
        return [str(name) for part in (self.to, self.by, self.relative) for name in part or ()]

    def apply(self, specification: Specification, draws: Values) -> Values:
        layout, changed = dataclasses.replace(specification.layout, estimates_discount=True), dict(draws)
        for given, rule in (
            (self.to, lambda old, new: new),
            (self.by, lambda old, new: old + new),
            (self.relative, lambda old, new: old * (1 + new)),
        ):
            for name, new in layout.checked(given or {}, "ParameterChange", complete=False).items():
                changed[name] = np.where(np.isnan(new), changed[name], rule(changed[name], new))
        require_discount(changed[DISCOUNT], f"The changed {DISCOUNT}")
        if not np.array_equal(changed[SHARES], draws[SHARES]):
            raise DataError(f"ParameterChange cannot change {SHARES!r}: the same units live in both worlds.")
        return changed

    def __str__(self) -> str:
        words = [f"{name} set to {_number(value, '')}" for name, value in (self.to or {}).items()]
        words += [f"{name} {_number(value, '+')}" for name, value in (self.by or {}).items()]
        words += [f"{name} {_number(100 * np.asarray(value), '+')}%" for name, value in (self.relative or {}).items()]
        return ", ".join(words) + " as a subsidy or tax" * self.subsidy


@dataclass(frozen=True)
class TransitionChange:
    """New transitions. Variables that are not named keep theirs, with their uncertainty.

    Attributes:
        to: Transitions in any form that `DynamicChoice` takes, with nothing left to estimate.
        increments: New probabilities for the one variable that moves by `Increments`: of 0, 1, 2, ... steps, or
            `{steps: probability}`.
    """

    to: Any = None
    increments: Sequence[float] | Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        if (self.to is None) == (self.increments is None):
            raise DataError("TransitionChange takes either to= or increments=, as in increments=[0.6, 0.4].")
        if self.increments is not None:
            steps_and_probabilities(self.increments)

    def apply(self, specification: Specification) -> Specification:
        grid, laws = specification.grid, {law.variable: law for law in specification.laws}
        new: dict[str | None, Law]
        if self.increments is not None:
            stepping = [law for law in laws.values() if law.has_increments]
            if len(stepping) != 1 or (name := stepping[0].variable) is None:
                raise DataError("increments= needs exactly one variable that moves by Increments. Use to= instead.")
            new = {
                name: increments_law(
                    name, stepping[0].row_of, len(grid.variables[name]), *steps_and_probabilities(self.increments)
                )
            }
        else:
            rules = rules_by_variable(grid, self.to, complete=None in laws)
            new = {name: law_of(grid, specification.available, name, rule, None).law for name, rule in rules.items()}
        kept = {} if None in laws or None in new else laws
        return dataclasses.replace(specification, laws=tuple((kept | new).values()))

    def __str__(self) -> str:
        if self.increments is None:
            return "new transitions"
        return f"increments with probabilities {listing(steps_and_probabilities(self.increments)[1].round(4))}"


def _number(value: Any, sign: str) -> str:
    return " and ".join(f"{number:{sign}g}" for number in np.ravel(value))
