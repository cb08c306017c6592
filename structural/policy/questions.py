"""A policy tree in the user's terms: yes-or-no questions about named columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from structural.errors import show
from structural.storable import storable
from structural.tables.covariates import Covariates


@storable
@dataclass(frozen=True)
class Question:
    """Whether a column is at most `threshold`; or, if it is categorical, whether it has the label at `label`.

    `missing` is the answer for a missing value, and `saw_missing` whether the fit had any to learn that from.
    """

    column: int
    label: int | None = None
    threshold: float = 0.0
    missing: bool = False
    saw_missing: bool = False

    def key(self, features: np.ndarray) -> np.ndarray:
        """A number for each row. The answer is yes for those up to the threshold."""
        values = features[:, self.column]
        key = values if self.label is None else 1.0 * (values != self.label)
        return np.where(np.isnan(values), -np.inf if self.missing else np.inf, key)

    def between(self, yes: np.ndarray, no: np.ndarray) -> "Question":
        """The question that parts these keys. Its threshold has few digits, so the printed rule is the exact one."""
        low, high = float(yes.max()), float(no.min())
        saw_missing = bool(np.isinf([yes.min(), no.max()]).any())
        if np.isinf([low, high]).any():
            return replace(self, threshold=low if low < -_LARGEST else _LARGEST, saw_missing=True)
        rounded = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 18))
        threshold = next((value for value in rounded if low < value < high), low)
        missing = self.missing if saw_missing else len(yes) >= len(no)
        return replace(self, threshold=threshold, missing=missing, saw_missing=saw_missing)

    def words(self, covariates: Covariates, answer: bool = True) -> str:
        name = covariates.names[self.column]
        if abs(self.threshold) >= _LARGEST:
            return f"{name} is {'missing' if answer == self.missing else 'known'}"
        if self.label is None:
            words = f"{name} {'<=' if answer else '>'} {repr(self.threshold).removesuffix('.0')}"
        else:
            words = f"{name} is {'' if answer else 'not '}{show(covariates.levels[name][self.label])}"
        return f"({words} or missing)" if self.saw_missing and answer == self.missing else words


_LARGEST = float(np.finfo(float).max)


@storable
@dataclass(frozen=True)
class Branch:
    """Each side is another branch, or the position of an action."""

    question: Question
    yes: "Branch | int"
    no: "Branch | int"


def possible_questions(covariates: Covariates, features: np.ndarray) -> list[Question]:
    """One for each number and for each label against the rest; twice over where missing values can go either way."""
    questions = []
    for column, name in enumerate(covariates.names):
        labels = len(covariates.levels.get(name, ()))
        sides = (False, True) if np.isnan(features[:, column]).any() else (False,)
        for label in range(1 if labels == 2 else labels) if labels else [None]:
            questions += [Question(column, label, missing=missing) for missing in sides]
    return questions


def leaves(
    rule: Branch | int, features: np.ndarray, covariates: Covariates, rows: np.ndarray, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each leaf's conditions in words, its action, and which of `rows` reach it."""
    if not isinstance(rule, Branch):
        yield " and ".join(path) or "everyone", rule, rows
        return
    yes = rule.question.key(features) <= rule.question.threshold
    for answer, side in ((True, rule.yes), (False, rule.no)):
        words = rule.question.words(covariates, answer)
        yield from leaves(side, features, covariates, rows & (yes == answer), (*path, words))
