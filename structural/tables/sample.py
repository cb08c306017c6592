"""A data frame's outcome, treatment, covariate, cluster and weight columns as checked arrays."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from structural.errors import DataError, listing, require_one_of, show, warn
from structural.storable import storable
from structural.tables.frames import as_frame, column_name, match, position, spelling
from structural.tables.values import as_labels, as_numbers, is_categorical, refuse_missing, row_locator

_CONTROL_WORDS = (
    r"(.+ )?(controls?|ctrl)( .+)?",
    r"0|no|none|nothing|off|placebo|hold ?out|baseline|comparison|status quo|usual care",
)


@storable
@dataclass(frozen=True, eq=False)
class Covariates:
    """How columns became a matrix, kept so that new rows are read the same way.

    Attributes:
        names: The columns, in the matrix's order.
        levels: The labels of each categorical column. The matrix holds a label's position.
        allow_missing: Whether a missing value becomes NaN or is refused.
    """

    names: tuple[str, ...]
    levels: Mapping[str, pd.Index]
    allow_missing: bool = False

    @classmethod
    def of(cls, frame: pd.DataFrame, names: Iterable[str], *, allow_missing: bool = False) -> "Covariates":
        """Columns of text or of pandas' `category` type are categorical; all others are numbers."""
        names, locate = tuple(names), row_locator(frame.index)
        labelled = [name for name in names if _holds_labels(frame[name])]
        levels = {name: as_labels(frame[name], locate, fold_case=False, allow_missing=True)[1] for name in labelled}
        return cls(names, levels, allow_missing)

    def read(self, table: Any) -> np.ndarray:
        """The matrix of rows by covariates. An absent column, an infinite value or a new label is a `DataError`."""
        frame = as_frame(table)
        if absent := [name for name in self.names if name not in frame.columns]:
            raise DataError(f"The table lacks the covariates {listing(absent, 20)}, which the fit used. Add them.")
        matrix = np.empty((len(frame), len(self.names)), order="F")
        for place, name in enumerate(self.names):
            values = self._codes(frame[name]) if name in self.levels else _numbers(frame[name])
            matrix[:, place] = _checked(values, frame, name, self.allow_missing)
        return matrix

    def read_new(self, table: Any, table_order: tuple[str, ...], always_observed: np.ndarray) -> np.ndarray:
        """`read`, for prediction by trees. The columns must come in the order of `names`, or of the fitted table."""
        frame = as_frame(table)
        matrix, given = self.read(frame), tuple(name for name in frame.columns if name in self.names)
        if given not in (table_order, self.names):
            moved = [name for name, expected in zip(given, table_order, strict=True) if name != expected]
            raise DataError(
                f"The columns {listing(moved)} are not in the order of the fit, which can mean that their names were "
                "mixed up. If the names are right, pass new[fit.covariates]."
            )
        if (unmet := np.isnan(matrix).any(axis=0) & always_observed).any():
            warn(
                f"{listing(np.array(self.names)[unmet])} had no missing values in the fit, but has some here. "
                "At a split on it, such rows follow the majority."
            )
        return matrix

    def decode(self, matrix: np.ndarray) -> pd.DataFrame:
        """The matrix as a table again, with its labels."""
        table = pd.DataFrame(matrix, columns=list(self.names), copy=False)
        for name, labels in self.levels.items():
            table[name] = pd.Categorical.from_codes(table[name].fillna(-1).astype(int), labels)
        return table

    def indicators(self, matrix: np.ndarray, *, drop_first: bool = True) -> tuple[np.ndarray, list[str]]:
        """The matrix with a 0/1 column `name[label]` for each label of a categorical column, and the column names."""
        blocks, names = [matrix[:, :0]], []
        for column, name in zip(matrix.T, self.names, strict=True):
            if name in self.levels:
                codes = np.arange(int(drop_first), len(self.levels[name]))
                blocks.append(np.where(np.isnan(column)[:, None], np.nan, column[:, None] == codes))
                names += [f"{name}[{self.levels[name][code]}]" for code in codes]
            else:
                blocks.append(column[:, None])
                names.append(name)
        return np.hstack(blocks), names

    def _codes(self, column: pd.Series) -> np.ndarray:
        locate, known = row_locator(column.index), self.levels[str(column.name)]
        codes, labels = as_labels(column, locate, fold_case=False, allow_missing=True)
        places = known.get_indexer(labels)
        for unmatched in np.flatnonzero(places < 0):
            if (found := match(labels[unmatched], known)) is None:
                raise DataError(
                    f"Column {column.name!r} holds {show(labels[unmatched])} in {locate(codes == unmatched, '')}, "
                    f"a label that the fit never saw. It knows {listing(known, 20)}. Recode or remove these rows."
                )
            places[unmatched] = found
        return np.append(places, np.nan)[codes]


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


@storable
@dataclass(frozen=True, eq=False)
class Sample:
    """The checked arrays of one analysis, in the order of the table's rows.

    Attributes:
        index: The table's row labels.
        outcome_name: The outcome's column.
        outcome: Its values.
        covariates: How `features` was read.
        features: Rows by covariates.
        treatment: None if there is none.
        instruments: One for each column named.
        clusters: Each row's cluster, numbered from zero; None if rows are independent.
        weights: Sampling weights with a mean of one; all ones if none were given.
        kept: Which rows of the table these are, where those with missing values were to be dropped.
    """

    index: pd.Index
    outcome_name: str
    outcome: np.ndarray
    covariates: Covariates
    features: np.ndarray
    treatment: Treatment | None
    instruments: tuple[Treatment, ...]
    clusters: np.ndarray | None
    weights: np.ndarray
    kept: np.ndarray | None = None

    @property
    def dropped(self) -> int:
        return 0 if self.kept is None else len(self.kept) - len(self)

    def __len__(self) -> int:
        return len(self.outcome)


def read_sample(
    table: Any,
    *,
    outcome: Any,
    treatment: Any = None,
    instruments: Any = (),
    covariates: Any = (),
    cluster: Any = None,
    weight: Any = None,
    control: Any = None,
    missing: str = "refuse",
) -> Sample:
    """Read the columns of one analysis. Every fault is a `DataError` that names the column and the rows.

    Args:
        table: A pandas or polars data frame.
        outcome: A column of numbers, or of yes and no.
        treatment: See `read_treatment`.
        instruments: Columns read as the treatment is.
        covariates: Columns of numbers or labels.
        cluster: A column of labels. Rows that share one may be dependent.
        weight: A column of sampling weights.
        control: The label of the control arm. It is required for two labels of which neither reads like one.
        missing: `"refuse"` missing values, `"drop"` their rows, or `"keep"` them as NaN in the covariates alone.
    """
    require_one_of("missing", missing, ("refuse", "drop", "keep"))
    frame = as_frame(table)
    given = {"outcome": [outcome], "treatment": treatment, "instruments": instruments, "covariates": covariates}
    roles = {role: column_names(frame, names, role) for role, names in given.items()}
    _require_distinct(roles)
    roles |= {"cluster": column_names(frame, cluster, "cluster"), "weight": column_names(frame, weight, "weight")}
    for role in ("treatment", "cluster", "weight"):
        if len(roles[role]) > 1:
            raise DataError(f"{role}= takes one column, not {listing(roles[role])}.")
    kept = None
    if missing == "drop":
        kept = rows_with_values(frame, [name for names in roles.values() for name in names])
        frame = frame[kept]
    cause = read_treatment(frame, roles["treatment"][0], control) if roles["treatment"] else None
    if cause is not None and cause.binary:
        cause.require_control("The sign of an effect")
    encoding = Covariates.of(frame, roles["covariates"], allow_missing=missing == "keep")
    return Sample(
        index=frame.index,
        outcome_name=roles["outcome"][0],
        outcome=read_numbers(frame, roles["outcome"][0]),
        covariates=encoding,
        features=encoding.read(frame),
        treatment=cause,
        instruments=tuple(read_treatment(frame, name) for name in roles["instruments"]),
        clusters=read_clusters(frame, roles["cluster"][0]) if roles["cluster"] else None,
        weights=read_weights(frame, roles["weight"][0]) if roles["weight"] else np.ones(len(frame)),
        kept=kept,
    )


def rows_with_values(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Which rows have a value in every named column. If none has, that is a `DataError`."""
    kept = frame[names].notna().all(axis=1).to_numpy()
    if not kept.any():
        raise DataError("Every row has a missing value in some column that is used. Leave out the sparse columns.")
    return kept


def column_names(frame: pd.DataFrame, wanted: Any, role: str) -> list[str]:
    """The frame's own spelling of no column (None), one, or a list of them."""
    if isinstance(wanted, pd.DataFrame | pd.Series):
        raise DataError(f"{role}= takes column names, not values. Add the values to the table and give their name.")
    wanted = [] if wanted is None else list(wanted) if types.is_list_like(wanted) else [wanted]
    if not all(types.is_scalar(name) for name in wanted):
        raise DataError(f"{role}= takes a column's name, not a list or the column's values.")
    return [column_name(frame, name, f"{role}=") for name in wanted]


def read_numbers(frame: pd.DataFrame, name: str) -> np.ndarray:
    """A column as finite float64 numbers."""
    return _checked(np.array(_numbers(frame[name])), frame, name, allow_missing=False)


def read_treatment(frame: pd.DataFrame, name: str, control: Any = None) -> Treatment:
    """Labels are arms, and so are 0/1 and yes/no. Other numbers are a dose, unless `control` names one of them.

    Without `control`, the control is the label that reads like one ("control", "none", "no coupon", "untreated"), or
    else the first in sorted or category order.
    """
    if _holds_labels(frame[name]):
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


def read_clusters(frame: pd.DataFrame, name: str) -> np.ndarray:
    codes, labels = as_labels(frame[name], row_locator(frame.index), fold_case=False)
    if len(labels) < 2:
        raise DataError(f"Column {name!r} puts every row in one cluster, so no standard error exists. Use finer ones.")
    return codes.astype(np.int32)


def read_weights(frame: pd.DataFrame, name: str) -> np.ndarray:
    weights = read_numbers(frame, name)
    if (weights < 0).any():
        where = row_locator(frame.index)(weights < 0, name)
        raise DataError(f"Column {name!r} is negative in {where}. Weights must be zero or more.")
    if not weights.any():
        raise DataError(f"Column {name!r} gives every row a weight of zero. Some weights must be positive.")
    return weights / weights.mean()


def _holds_labels(column: pd.Series) -> bool:
    if types.is_datetime64_any_dtype(column) or types.is_timedelta64_dtype(column):
        raise DataError(f"Column {column.name!r} holds dates or durations. Turn it into a number, such as days.")
    return is_categorical(column)


def _numbers(column: pd.Series) -> np.ndarray:
    return as_numbers(column, row_locator(column.index))


def _checked(values: np.ndarray, frame: pd.DataFrame, name: str, allow_missing: bool) -> np.ndarray:
    if allow_missing and (infinite := np.isinf(values)).any():
        where = row_locator(frame.index)(infinite, name)
        raise DataError(f"Column {name!r} is infinite in {where}. Replace these values, with NaN if they are unknown.")
    if not allow_missing and not (finite := np.isfinite(values)).all():
        refuse_missing(name, ~finite, row_locator(frame.index))
    return values


def _require_distinct(roles: Mapping[str, list[str]]) -> None:
    seen: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if name in seen:
                places = f"twice in {role}=" if seen[name] == role else f"in both {seen[name]}= and {role}="
                raise DataError(f"Column {name!r} is named {places}. A column can play one role, once.")
            seen[name] = role
