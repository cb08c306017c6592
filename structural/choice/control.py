"""A control function for an endogenous price (Petrin and Train 2010).

The first stage regresses price on the instruments and everything exogenous. Its residual stands for what buyers
and sellers saw and the analyst did not, and enters utility as one more feature.

The residual is estimated: with an error `d` in the first-stage coefficients, the true one is `residual - W @ d`.
So the regressors `W` also enter utility, with coefficients `-control * d`. They are zero at the point estimate
and vary over draws, which carries the first stage's uncertainty into every method and every counterfactual.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import qr

from structural.choice.data import ChoiceData
from structural.distributed.calls import total
from structural.distributed.pooling import distinct_count, moments, outer_products
from structural.errors import DataError, listing
from structural.numerics.linear import dependent_columns
from structural.numerics.memory import require_memory
from structural.numerics.regression import WEAK_F
from structural.results.result import Finding
from structural.storable import storable
from structural.tables.formulas import Term


@storable
@dataclass(frozen=True)
class FirstStage:
    """`inputs` are the endogenous column, the instruments, the exogenous item terms, and `by_item` case terms."""

    inputs: tuple[Term, ...]
    by_item: int
    items: int
    kept: tuple[int, ...]
    coefficients: tuple[float, ...]
    covariance: tuple[tuple[float, ...], ...]
    f_statistic: float

    @property
    def terms(self) -> tuple[Term, ...]:
        """The residual, then the regressors."""
        names = [f"control[{self.inputs[0].name}]", *(f"first_stage[{index}]" for index in self.kept)]
        return tuple(Term(name, ("column", name)) for name in names)

    @property
    def finding(self) -> Finding:
        if self.f_statistic >= WEAK_F:
            return Finding(f"The first stage's F statistic is {self.f_statistic:,.1f}; its uncertainty is included.")
        message = (
            f"The instruments are weak (first-stage F = {self.f_statistic:.1f}, below {WEAK_F:.0f}), so the "
            "estimates and their intervals are unreliable. Find instruments that move the price more."
        )
        return Finding(message, problem=True)

    def features(self, columns: Sequence[np.ndarray], items: np.ndarray, outside: int | None) -> dict[str, np.ndarray]:
        regressors = _regressors(columns, self.by_item, items, self.items, outside)[:, self.kept]
        residual = np.where(items == outside, 0.0, columns[0] - regressors @ np.array(self.coefficients))
        return {term.name: values for term, values in zip(self.terms, [residual, *regressors.T], strict=True)}


def fit_first_stage(
    inputs: tuple[Term, ...],
    instruments: int,
    by_item: int,
    columns: Sequence[np.ndarray],
    data: ChoiceData,
    outside: int | None,
    cluster: np.ndarray | None,
) -> FirstStage:
    """Weighted least squares over the products' rows, with errors clustered by market."""
    regressors = _regressors(columns, by_item, data.item_of_row, len(data.items), outside)
    case_of_row = data.case_of_row
    weights = np.ones(case_of_row.size) if data.weights is None else data.weights[case_of_row]
    gram = total(regressors.T @ (regressors * weights[:, None]))
    kept = np.append(np.arange(instruments), instruments + _independent(gram[instruments:, instruments:]))
    if dependent_columns(gram[np.ix_(kept, kept)]).size:
        raise DataError(
            f"The instruments {listing([term.name for term in inputs[1 : 1 + instruments]])} are collinear with each "
            "other or with the formula's terms. An instrument must move the price and stay out of utility."
        )
    regressors, bread = regressors[:, kept], np.linalg.inv(gram[np.ix_(kept, kept)])
    coefficients = bread @ total(regressors.T @ (weights * columns[0]))
    residual = np.where(data.is_outside, 0.0, columns[0] - regressors @ coefficients)
    if not moments(residual)[1] > 1e-8 * moments(columns[0])[1]:
        raise DataError(f"The instruments determine {inputs[0].name!r} exactly, which leaves nothing to control for.")

    markets, keys = pd.factorize(_markets(columns[: 1 + instruments], data) if cluster is None else cluster)
    if (count := distinct_count(keys)) <= kept.size:
        raise DataError(f"The first stage has {kept.size} coefficients but only {count} markets or clusters.")
    scores = np.stack([np.bincount(markets[case_of_row], weights * residual * column) for column in regressors.T])
    covariance = bread @ outer_products(keys, scores.T) @ bread
    excluded = coefficients[:instruments]
    strength = excluded @ np.linalg.solve(covariance[:instruments, :instruments], excluded) / instruments
    return FirstStage(
        inputs,
        by_item,
        len(data.items),
        tuple(kept.tolist()),
        tuple(coefficients.tolist()),
        tuple(map(tuple, covariance.tolist())),
        float(strength),
    )


def _regressors(
    columns: Sequence[np.ndarray], by_item: int, items: np.ndarray, count: int, outside: int | None
) -> np.ndarray:
    require_memory(4 * items.size * (len(columns) + by_item * count), "The first stage", "Use fewer case-level terms.")
    split = len(columns) - by_item
    crossed = [column * (items == item) for column in columns[split:] for item in range(count)]
    return np.column_stack([*columns[1:split], np.ones(items.size), *crossed]) * (items != outside)[:, None]


def _independent(gram: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1.0))
    triangle, order = qr(gram / np.outer(scale, scale), mode="r", pivoting=True)
    return np.sort(order[np.abs(np.diag(triangle)) > 1e-10])


def _markets(columns: Sequence[np.ndarray], data: ChoiceData) -> np.ndarray:
    """Cases that face the same prices and instruments are one observation of price setting, however many they are."""
    rows = pd.DataFrame(np.column_stack([data.item_of_row, *columns]))
    return np.add.reduceat(pd.util.hash_pandas_object(rows, index=False).to_numpy(), data.starts[:-1])
