"""`y ~ controls + [endogenous ~ instruments]`, cut into its parts."""

import re
from typing import NamedTuple

from structural.errors import DataError
from structural.tables.expressions import columns_of
from structural.tables.formulas import ParsedTerm, parse_formula

_EXAMPLE = "'lwage ~ exper + [educ ~ nearc4]'"


class Equation(NamedTuple):
    outcome: ParsedTerm
    controls: tuple[ParsedTerm, ...]
    endogenous: tuple[ParsedTerm, ...]
    instruments: tuple[ParsedTerm, ...]

    @property
    def has_intercept(self) -> bool:
        return () in self.controls


def parse_equation(text: str) -> Equation:
    if not isinstance(text, str):
        raise DataError(f"A formula is text such as {_EXAMPLE}, not {text!r}.")
    # Quoted names may hold the symbols that give the formula its shape.
    bare = re.sub(r"`[^`]*`|'[^']*'|\"[^\"]*\"", lambda quoted: "_" * len(quoted[0]), text)
    if "|" in bare:
        raise DataError(f"The formula {text!r} has a '|'. Write it as {_EXAMPLE}, and give fixed effects in absorb=.")
    shape = re.fullmatch(r"([^~\[\]]+)~([^~\[\]]*)(?:\[([^~\[\]]+)~([^~\[\]]+)\]([^~\[\]]*))?", bare)
    if shape is None or not _stands_alone(shape[2], shape[5]):
        raise DataError(
            f"The formula {text!r} should look like {_EXAMPLE}: an outcome, then controls and one pair of brackets, "
            "joined by '+'. Put every endogenous term, interactions too, inside the brackets."
        )
    outcome, before, endogenous, instruments, after = (text[slice(*shape.span(group))] for group in range(1, 6))
    controls = f"1 + {before.strip().removesuffix('+')} {after}" if before.strip() else f"1 {after}"
    if len(outcomes := _terms(outcome)) != 1:
        raise DataError(f"The formula {text!r} needs one outcome before its '~'. For arithmetic, write I(a + b).")
    equation = Equation(outcomes[0], parse_formula(controls)[0], _terms(endogenous), _terms(instruments))
    _require_one_role(equation)
    _require_exogenous(equation)
    return equation


def _stands_alone(before: str, after: str | None) -> bool:
    if after is None:
        return bool(before.strip())
    return before.strip()[-1:] in ("", "+") and after.strip()[:1] in ("", "+", "-")


def _terms(text: str) -> tuple[ParsedTerm, ...]:
    return tuple(filter(None, parse_formula(text)[0])) if text.strip() else ()


def term_text(term: ParsedTerm) -> str:
    return ":".join(text for text, _ in term)


def _require_one_role(equation: Equation) -> None:
    roles = {
        "the outcome": [equation.outcome],
        "a control": filter(None, equation.controls),
        "endogenous": equation.endogenous,
        "an instrument": equation.instruments,
    }
    seen: dict[frozenset[str], str] = {}
    for role, terms in roles.items():
        for term in terms:
            if (earlier := seen.setdefault(frozenset(text for text, _ in term), role)) != role:
                raise DataError(
                    f"{term_text(term)!r} is both {earlier} and {role}. Write each term once: controls serve as "
                    "their own instruments."
                )


def _require_exogenous(equation: Equation) -> None:
    def columns(term: ParsedTerm) -> frozenset[str]:
        return frozenset().union(*(columns_of(expression) for _, expression in term))

    endogenous = {name for term in equation.endogenous if len(columns(term)) == 1 for name in columns(term)}
    for term in (*equation.controls, *equation.instruments):
        if shared := columns(term) & endogenous:
            raise DataError(
                f"{term_text(term)!r} is built from {min(shared)!r}, so it is endogenous too. Write it before the '~' "
                "in the brackets, with an instrument of its own."
            )
