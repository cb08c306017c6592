"""The linear equations of mean utility and of marginal cost, with their instruments."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from structural.errors import DataError, listing
from structural.markets.data import MarketData
from structural.markets.terms import term_matrix
from structural.numerics.absorb import Absorber
from structural.numerics.linear import dependent_columns
from structural.numerics.memory import require_memory
from structural.tables.expressions import columns_of
from structural.tables.formulas import Encoding, Term

# A row that is fitted almost exactly says nothing of its error, however much its residual is scaled up.
_LEAST_LEFT = 0.1


@dataclass(frozen=True)
class Equation:
    """`outcome = terms @ vector[places] + effects + error`, where the error is orthogonal to the instruments.

    Attributes:
        terms: With the fixed effects removed.
        basis: An orthonormal basis of the instruments, likewise. Its first columns span the exogenous terms.
        absorbed: How many parameters the fixed effects take, if none is nested in another.
    """

    places: np.ndarray
    terms: np.ndarray
    endogenous: np.ndarray
    basis: np.ndarray
    absorb: Absorber
    absorbed: int

    @classmethod
    def of(
        cls,
        data: MarketData,
        terms: Sequence[Term],
        encoding: Encoding,
        places: np.ndarray,
        *,
        endogenous: Collection[str],
        instruments: Sequence[str],
        effects: Sequence[str],
    ) -> "Equation":
        require_memory(
            6.0 * len(data.frame) * (len(terms) + len(instruments)),
            f"A table of {len(terms):,} terms and {len(instruments):,} instruments",
            "Use absorb= in place of dummies.",
        )
        codes = [data.labels(name, "absorb=")[0] for name in effects]
        absorb, absorbed = Absorber(codes), sum(int(own.max()) for own in codes) + bool(codes)
        names, raw = [term.name for term in terms], term_matrix(terms, encoding, data.frame, data.locate)
        values = _checked(raw, absorb, names, "terms", effects)
        marked = np.array(
            [any(encoding.source(c) in endogenous for c in columns_of(t.expression)) for t in terms], bool
        )
        exogenous = [term for term, own in zip(terms, marked, strict=True) if not own]
        excluded = [name for name in instruments if ("column", name) not in [term.expression for term in exogenous]]
        raw = np.column_stack([raw[:, ~marked], *map(data.numbers, excluded)])
        whole = _checked(raw, absorb, [*(term.name for term in exogenous), *excluded], "instruments", effects)
        return cls(places, values, marked, np.linalg.qr(whole)[0], absorb, absorbed)

    @property
    def excluded(self) -> np.ndarray:
        """The part of the basis that the exogenous terms do not span."""
        return self.basis[:, (~self.endogenous).sum() :]

    @property
    def shrinkage(self) -> np.ndarray:
        """Of each row's error by the fit: evenly by the exogenous terms, and by the instruments as in HC4."""
        rows, leverage = len(self.basis), (self.excluded**2).sum(axis=1)
        left = max(1 - (self.absorbed + (~self.endogenous).sum()) / rows, _LEAST_LEFT)
        power = np.minimum(4, rows * leverage / max(self.excluded.shape[1], 1))
        return np.sqrt(left * np.maximum((1 - leverage) ** power, _LEAST_LEFT))

    def errors(self, outcome: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.absorb(outcome) - self.terms @ vector[self.places]

    def two_stage(self, outcome: np.ndarray, more: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The 2SLS coefficients of the terms and of `more` endogenous columns, and the errors."""
        columns = np.column_stack([self.terms, self.absorb(more)])
        coefficients = least_squares(self.basis.T @ columns, self.basis.T @ outcome)
        return coefficients, self.absorb(outcome) - columns @ coefficients


def least_squares(columns: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """With the columns scaled first, so that their units do not decide which count as dependent."""
    scale = np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    return (np.linalg.lstsq(columns / scale, outcome)[0].T / scale).T


def _checked(raw: np.ndarray, absorb: Absorber, names: list[str], kind: str, effects: Sequence[str]) -> np.ndarray:
    values, labels = absorb(raw), np.array(names, object)
    if (gone := np.linalg.norm(values, axis=0) <= 1e-9 * np.linalg.norm(raw, axis=0)).any():
        cause = f"are collinear with the fixed effects of {listing(effects)}" if effects else "are zero in every row"
        raise DataError(f"The {kind} {listing(labels[gone], 10)} {cause}, so they say nothing. Remove them.")
    if (dependent := dependent_columns(values.T @ values)).size:
        raise DataError(
            f"The {kind} {listing(labels[dependent], 10)} are collinear: one is a combination of the others"
            f"{' and the fixed effects' * bool(effects)}. Remove one of them."
        )
    return values
