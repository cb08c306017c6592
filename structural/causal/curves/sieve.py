"""Sieve 2SLS (Newey and Powell, 2003): polynomials of the treatment and covariates, instrumented by polynomials."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from structural.causal.curves.basis import Basis
from structural.causal.curves.curve import Curve
from structural.causal.curves.reading import covariate_levels, instrument_features, read_instrumented
from structural.causal.curves.series import Series, products
from structural.causal.folds import content_order
from structural.distributed.calls import collective
from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.numerics.regression import regress
from structural.results.result import Finding
from structural.storable import storable

_ROWS_PER_TERM, _MOST_TERMS = 5, 2000
_WEAK_F = 5.0


@storable
@dataclass(frozen=True, eq=False)
class Polynomials:
    """Products of standardised columns, up to `degree` of them. A label's indicator counts as a column."""

    levels: tuple[int, ...]
    centre: np.ndarray
    scale: np.ndarray
    degree: int

    @classmethod
    def of(cls, features: np.ndarray, levels: tuple[int, ...], degree: int, rows: int) -> "Polynomials":
        width = sum(count - 1 if count else 1 for count in levels)
        found = cls(levels, features.mean(axis=0), np.where((spread := features.std(axis=0)) > 0, spread, 1.0), degree)
        if math.comb(width + degree, degree) > 1e6 or len(found.factors) > min(_MOST_TERMS, rows / _ROWS_PER_TERM):
            raise DataError(
                f"Polynomials of degree {degree} in {width:,} columns have too many terms for {rows:,} rows (at most "
                f"one for {_ROWS_PER_TERM} rows, and {_MOST_TERMS:,}). Lower degree=, or use DeepIV."
            )
        return found

    @property
    def factors(self) -> list[tuple[tuple[int, int], ...]]:
        """Each product, as pairs of a column and a label; label 0 stands for the number itself."""
        single = [(place, label) for place, count in enumerate(self.levels) for label in range(bool(count), count or 1)]
        every = (itertools.combinations_with_replacement(single, size) for size in range(self.degree + 1))
        return [
            product
            for product in itertools.chain.from_iterable(every)
            if not any(first[0] == second[0] and first[1] for first, second in itertools.pairwise(product))
        ]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        standardised, factors = (features - self.centre) / self.scale, self.factors
        require_memory(6 * len(features) * len(factors), f"{len(factors):,} polynomial terms", "Lower degree=.")
        values = np.ones((len(features), len(factors)), order="F")
        for term, product in enumerate(factors):
            for place, label in product:
                values[:, term] *= features[:, place] == label if label else standardised[:, place]
        return values


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SieveFit(Curve):
    """A fitted `SieveIV`. Its intervals cover sampling error, and not the polynomials' distance from the truth."""

    polynomials: Polynomials
    series: Series

    @property
    def title(self) -> str:
        return f"Sieve 2SLS of {self.outcome} on {self.treatment}, with {len(self.series.pairs)} terms"

    def _coefficients(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.series(self.polynomials(features), len(self.basis))


@dataclass(frozen=True)
class SieveIV:
    """2SLS on every product of the treatment and the covariates up to `degree`.

    The instruments are the products of instruments and covariates up to `instrument_degree`, by default the same.
    """

    degree: int = 3
    instrument_degree: int | None = None

    def __post_init__(self) -> None:
        require_count("degree", self.degree, 1)
        require_count("instrument_degree", self.instrument_degree or self.degree, self.degree)

    @collective()
    def fit(
        self,
        data: Any,
        *,
        outcome: Any,
        treatment: Any,
        instruments: Any,
        covariates: Any = (),
        cluster: Any = None,
        control: Any = None,
        missing: str = "refuse",
    ) -> SieveFit:
        """The arguments are those of `DeepIV.fit`."""
        roles = {"outcome": outcome, "treatment": treatment, "instruments": instruments, "covariates": covariates}
        sample, dose, findings = read_instrumented(data, missing, 20, cluster=cluster, control=control, **roles)
        basis, rows = Basis.of(dose, self.degree), len(sample)
        polynomials = Polynomials.of(sample.features, covariate_levels(sample), self.degree, rows)
        powers = np.minimum(np.arange(len(basis)), 1 if basis.arms else self.degree)
        pairs = np.argwhere(
            np.array([len(product) for product in polynomials.factors])[:, None] + powers <= self.degree
        )
        require_memory(6.0 * rows * len(pairs), f"A curve of {len(pairs):,} terms", "Lower degree=.")
        functions = polynomials(sample.features)
        terms = products(functions, basis(dose.values), pairs)
        shifters, levels = instrument_features(sample)
        exogenous, levels = np.c_[sample.features, shifters], covariate_levels(sample) + levels
        exogenous = Polynomials.of(exogenous, levels, self.instrument_degree or self.degree, rows)(exogenous)
        first_stage = regress(exogenous, terms)
        series = Series.fit(sample.outcome, pairs, terms, terms - first_stage.residuals, sample.clusters)
        endogenous = regress(terms, terms[:, :0]).kept & (pairs[:, 1] > 0)
        controlled = regress(functions, terms[:, endogenous])
        excluded = first_stage.kept.sum() - controlled.kept.sum()
        findings.append(_strength(controlled.residuals, first_stage.residuals[:, endogenous], excluded))
        described = Curve.describe(sample, content_order(sample))
        fit = SieveFit(**described, basis=basis, findings=tuple(findings), polynomials=polynomials, series=series)
        fit.warn_of_problems()
        return fit


def _strength(total: np.ndarray, unexplained: np.ndarray, instruments: int) -> Finding:
    """Cragg and Donald's statistic: the F of the combination of terms that the instruments move least."""
    orthonormal = unexplained @ np.linalg.inv(regress(total, total[:, :0]).triangle)
    left = max(np.linalg.eigvalsh(orthonormal.T @ orthonormal)[-1], 1e-300)
    statistic = (1 / left - 1) * (len(total) - instruments) / (instruments - total.shape[1] + 1)
    words = f"The least identified part of the curve has a first-stage F of {statistic:.3g}"
    if statistic >= _WEAK_F:
        return Finding(f"{words}.")
    return Finding(
        f"{words}, so the curve and its intervals are unreliable. Lower degree=, or use DeepIV.", problem=True
    )
