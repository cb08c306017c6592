"""Untreated outcomes as the unknown cells of a matrix of low rank (Athey et al., 2021)."""

from numbers import Real
from typing import Any

import numpy as np

from structural.causal.synthetic.analysis import analyse, check_options
from structural.causal.synthetic.case import Assignment, Case, Imputed, read_case
from structural.causal.synthetic.estimate import SyntheticEstimate
from structural.causal.synthetic.inference import choose_inference
from structural.distributed.calls import collective
from structural.errors import DataError
from structural.numerics.completion import complete, largest_singular_value
from structural.numerics.threads import progress_bar

_FOLDS = 5
_PATH = 0.7 ** np.arange(24)


@collective()
def matrix_completion(
    data: Any,
    *,
    outcome: str,
    unit: str,
    period: str,
    treated: Any,
    start: Any,
    donors: Any = None,
    penalty: float | None = None,
    debias: bool = True,
    inference: str = "auto",
    replications: int = 200,
    seed: int = 0,
) -> SyntheticEstimate:
    """The mean gap from untreated outcomes imputed by unit effects, period effects and a few common factors.

    The panel may have gaps. Arguments not listed here are those of `synthetic_control`.

    Args:
        start: The first treated period, or a mapping that gives each treated unit its own.
        penalty: What the nuclear norm takes off each singular value; by default chosen by cross-validation.
        debias: Shrink strong factors less than weak ones. False gives the plain nuclear-norm estimator.
    """
    check_options(inference, ("bootstrap",), replications, seed)
    if penalty is not None and not (isinstance(penalty, Real) and 0 < penalty < np.inf):
        raise DataError(f"penalty= is a positive number, or None for cross-validation, not {penalty!r}.")
    case = read_case(data, {"outcome": outcome, "unit": unit, "period": period}, treated, start, donors, None)
    kind = choose_inference(case, inference, "bootstrap")
    chosen = _cross_validate(case, debias, seed) if penalty is None else float(penalty)

    def impute(assignment: Assignment) -> Imputed:
        found = complete(*_untreated(case, assignment), chosen, debias)
        return Imputed(found.fitted[: len(assignment.treated)], rank=found.rank)

    return analyse("Matrix completion", case, impute, kind, replications, seed, penalty=chosen)


def _untreated(case: Case, assignment: Assignment) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes, treated units first, and which of them are known and untreated."""
    values = case.values[np.concatenate([assignment.treated, assignment.donors])]
    known = ~np.isnan(values)
    known[: len(assignment.treated)] &= np.arange(values.shape[1]) < assignment.starts[:, None]
    return values, known


def _cross_validate(case: Case, debias: bool, seed: int) -> float:
    """Each fold hides its donors' later outcomes, as treatment hides those of the treated."""
    values, known = _untreated(case, case.actual)
    rng, treated = np.random.default_rng(seed), len(case.actual.treated)
    folds = np.append(np.full(treated, -1), rng.permutation(len(values) - treated) % _FOLDS)
    later = known & (np.arange(values.shape[1]) >= rng.choice(case.actual.starts, len(values))[:, None])
    hidden = [later & (folds == fold)[:, None] for fold in range(folds.max() + 1)]
    top = max(largest_singular_value(values, known), 1e-6 * np.nanstd(values))
    starts: list[Any] = [None] * len(hidden)
    errors: list[float] = []
    with progress_bar("Choosing the penalty", None) as bar:
        for penalty in top * _PATH:
            pairs = list(zip(hidden, starts, strict=True))
            fits = [complete(values, known & ~cells, penalty, debias, start) for cells, start in pairs]
            starts = [fit.fitted for fit in fits]
            errors.append(sum(np.sum((values - fit)[cells] ** 2) for cells, fit in zip(hidden, starts, strict=True)))
            bar.update()
            # The error can be flat between two factors, so the path goes on until it is fitting noise.
            if fits[0].rank > min(values.shape) / 2 and errors[-1] > 0.99 * min(errors[:-1], default=np.inf):
                break
    # Among penalties that predict about equally well, the largest gives the simplest fit.
    return float(top * _PATH[np.argmax(np.array(errors) <= 1.01 * min(errors))])
