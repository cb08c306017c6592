"""The outcome and the endogenous terms, less what the controls explain, and less what the instruments explain too."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from structural.causal.linear import effects
from structural.causal.linear.design import INTERCEPT, Block, Design
from structural.errors import DataError, listing
from structural.numerics.absorb import Absorber
from structural.numerics.regression import Regression, regress
from structural.results.result import Finding


@dataclass(frozen=True, eq=False)
class Partialling:
    """Removes fixed effects. Its results are multiplied by the root of the weights, so later steps can forget them."""

    absorber: Absorber
    root_weights: np.ndarray | None

    @classmethod
    def of(cls, codes: list[np.ndarray], weights: np.ndarray | None) -> "Partialling":
        return cls(Absorber(effects.finest(codes), weights), None if weights is None else np.sqrt(weights)[:, None])

    def weigh(self, values: np.ndarray) -> np.ndarray:
        return values if self.root_weights is None else values * self.root_weights

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.weigh(self.absorber(values))

    def again(self, weighted: np.ndarray) -> np.ndarray:
        """For values that have been weighted already."""
        return self(weighted if self.root_weights is None else weighted / self.root_weights)

    def norms(self, values: np.ndarray) -> np.ndarray:
        weighted = self.weigh(values)
        return np.sqrt(np.einsum("ij,ij->j", weighted, weighted))


@dataclass(frozen=True, eq=False)
class Projection:
    """Every array is weighted and free of the fixed effects. Columns of the three `[y, D]` arrays: outcome first.

    Attributes:
        joint: `[y, D]`.
        on_controls: The regression of `[y, D]` on the controls.
        unexplained: The residuals of `[y, D]` on controls and instruments.
        instruments: The written-out instruments, free of the controls.
        instrument_count: The rank that all the instruments add.
        project: Takes columns to what the instruments explain of them beyond the controls.
    """

    joint: np.ndarray
    controls: Block
    on_controls: Regression
    unexplained: np.ndarray
    instruments: Block
    instrument_count: int
    absorbed_rank: int
    project: Callable[[np.ndarray], np.ndarray]
    findings: tuple[Finding, ...]

    @property
    def partialled(self) -> np.ndarray:
        return self.on_controls.residuals

    @property
    def explained(self) -> np.ndarray:
        return self.partialled - self.unexplained

    @property
    def first_stage_parameters(self) -> int:
        return len(self.controls.names) + self.instrument_count

    @property
    def first_stage_degrees(self) -> int:
        return len(self.joint) - self.absorbed_rank - self.first_stage_parameters


def project(design: Design) -> Projection:
    """Controls and instruments that add nothing are dropped and named. Losing identification is an error."""
    partial = Partialling.of(list(design.absorbed), design.weights)
    raw = np.hstack([design.outcome.values, design.endogenous.values])
    joint, controls, instruments = partial(raw), partial(design.controls.values), partial(design.instruments.values)
    both = regress(controls, np.hstack([joint, instruments]), partial.norms(design.controls.values))
    width = joint.shape[1]
    on_controls = both._replace(coefficients=both.coefficients[:, :width], residuals=both.residuals[:, :width])
    free = Block(design.instruments.names, both.residuals[:, width:])
    first_stage = regress(free.values, on_controls.residuals, partial.norms(design.instruments.values))
    kept, free = Block(design.controls.names, controls).only(both.kept), free.only(first_stage.kept)
    absorbed_rank = effects.rank(design.absorbed)
    if design.cells:
        count, residual = _with_cells(design, absorbed_rank + len(kept.names))
        unexplained = residual(on_controls.residuals)

        def explain(columns: np.ndarray) -> np.ndarray:
            return _less(kept.values, on_controls, partial.again(columns)) - residual(columns)
    else:
        count, unexplained = len(free.names), first_stage.residuals

        def explain(columns: np.ndarray) -> np.ndarray:
            return columns - _less(free.values, first_stage, columns)

    findings = _dropped("control", design.controls, both.kept) + _dropped(
        "instrument", design.instruments, first_stage.kept
    )
    found = Projection(joint, kept, on_controls, unexplained, free, count, absorbed_rank, explain, tuple(findings))
    _require_identified(design, found, partial.norms(raw))
    return found


def _less(regressors: np.ndarray, regression: Regression, columns: np.ndarray) -> np.ndarray:
    return columns - regressors @ (regression.inverse_gram @ (regressors.T @ columns)) if regressors.size else columns


def _with_cells(design: Design, control_rank: int) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
    """Categorical instruments are absorbed as fixed effects are. Returns the rank added, and the residual maker."""
    codes = [*design.absorbed, *design.cells.values()]
    partial, raw = Partialling.of(codes, design.weights), np.hstack([design.controls.values, design.instruments.values])
    dense = partial(raw)
    regression = regress(dense, dense[:, :0], partial.norms(raw))
    dense = dense[:, regression.kept]
    count = effects.rank(codes) + dense.shape[1] - control_rank
    return count, lambda columns: _less(dense, regression, partial.again(columns))


def _dropped(role: str, block: Block, kept: np.ndarray) -> list[Finding]:
    if kept.all():
        return []
    names = [name for name, used in zip(block.names, kept, strict=True) if not used]
    reason = "constant, absorbed by the fixed effects, or collinear with earlier terms"
    # Categories that add nothing are routine; a plain column that the user asked for is a surprise.
    surprising = any("[" not in name and name != INTERCEPT for name in names)
    return [
        Finding(f"Dropped {len(names)} {role}{'s' * (len(names) > 1)} ({listing(names, 10)}): {reason}.", surprising)
    ]


def _require_identified(design: Design, found: Projection, norms: np.ndarray) -> None:
    names, dropped = np.array(design.endogenous.names), " ".join(finding.message for finding in found.findings)
    if found.first_stage_degrees < 1:
        raise DataError(
            f"The {len(design):,} rows are no more than the controls, effects and instruments, which therefore fit "
            "them exactly. Use fewer terms, or let select= choose among them."
        )
    if np.linalg.norm(found.partialled[:, 0]) <= 1e-12 * norms[0]:
        raise DataError(f"The outcome {design.outcome.names[0]!r} is constant, or the controls fit it exactly.")
    nothing = found.joint[:, :0]
    if not (kept := regress(found.partialled[:, 1:], nothing, norms[1:]).kept).all():
        raise DataError(
            f"The effect of {listing(names[~kept])} is not identified: it is constant, absorbed by the fixed effects, "
            "or collinear with other terms. Leave out the controls or effects that determine it."
        )
    if found.instrument_count < len(names):
        raise DataError(
            f"There are {len(names)} endogenous terms ({listing(names)}) but only {found.instrument_count} usable "
            f"instruments, so the effect is not identified. Each needs its own. {dropped}".strip()
        )
    if not (kept := regress(found.explained[:, 1:], nothing, norms[1:]).kept).all():
        raise DataError(
            f"The effect of {listing(names[~kept])} is not identified: the instruments do not move it apart from the "
            "other terms. Add an instrument that does."
        )
