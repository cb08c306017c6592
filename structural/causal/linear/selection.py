"""Post-lasso selection of controls and instruments (Chernozhukov, Hansen and Spindler, 2015)."""

import dataclasses

import numpy as np
from scipy import sparse, special

from structural.causal.linear import effects
from structural.causal.linear.covariance import Dependence
from structural.causal.linear.design import INTERCEPT, Block, Design
from structural.causal.linear.projection import Partialling, project
from structural.causal.linear.strength import Strength, measure_strength
from structural.errors import DataError, listing
from structural.numerics.absorb import dummies
from structural.numerics.lasso import select_columns
from structural.numerics.regression import regress
from structural.results.result import Finding

CHOICES = (None, "instruments", "controls", "both")


def select(design: Design, what: str) -> Design:
    """Keep the chosen columns. A control stays if it predicts the outcome, a treatment or an instrument."""
    candidates = np.array([what != "instruments" and name != INTERCEPT for name in design.controls.names], bool)
    chooser, findings = _Chooser(design, design.controls.only(~candidates).values), []
    optional = chooser.free(design.controls.values[:, candidates])
    if what != "controls":
        chosen = _instruments(design, chooser, optional)
        offered = len(design.instruments.names) + sum(map(effects.levels, design.cells.values()))
        findings.append(
            Finding(f"The lasso kept {len(chosen.names)} of {offered:,} instruments: {listing(chosen.names, 10)}.")
        )
        design = dataclasses.replace(design, instruments=chosen, cells={})
    if candidates.any():
        targets = chooser.free(np.hstack([design.outcome.values, design.endogenous.values, design.instruments.values]))
        chosen_controls = np.flatnonzero(candidates)[chooser.union(optional, targets)]
        names = [design.controls.names[place] for place in chosen_controls]
        findings.append(Finding(f"The lasso kept {len(names)} of {candidates.sum():,} controls: {listing(names, 10)}."))
        candidates[chosen_controls] = False
        design = dataclasses.replace(design, controls=design.controls.only(~candidates))
    return dataclasses.replace(design, findings=(*design.findings, *findings))


def honest_strength(chosen: Strength, offered: Design, dependence: Dependence, seed: int) -> Strength:
    """The best of many instruments looks strong by luck, so chosen ones must clear twice what luck would give.

    If they do not, the robust sets come from all the instruments, as no test is valid on those that won a search.
    """
    count = len(offered.instruments.names) + sum(map(effects.levels, offered.cells.values()))
    table = chosen.table.assign(needed=np.maximum(chosen.table["needed"], 2 * special.chdtri(1, 0.05 / count)))
    if (table["effective_f"] >= table["needed"]).all():
        return Strength(table, chosen.tests)
    if count >= len(offered) / 2:
        raise DataError(
            f"The instruments that the lasso chose have an effective F of {table['effective_f'].min():.3g}, near what "
            f"the best of {count:,} would reach by luck. Offer fewer instruments."
        )
    return Strength(table, measure_strength(project(offered), dependence, offered.endogenous.names, seed).tests)


class _Chooser:
    """Lassos in which the fixed effects and `fixed` controls are not penalised."""

    def __init__(self, design: Design, fixed: np.ndarray) -> None:
        self.partial = Partialling.of(list(design.absorbed), design.weights)
        self._fixed, self._norms = self.partial(fixed), self.partial.norms(fixed)
        self._clusters = min(design.clusters, key=effects.levels) if design.clusters else None

    def free(self, values: np.ndarray) -> np.ndarray:
        residuals = self._free_weighted(self.partial.weigh(values))
        # What is left of an absorbed column is rounding error, which a scale-free penalty would take seriously.
        return residuals * (np.linalg.norm(residuals, axis=0) > 1e-8 * self.partial.norms(values))

    def _free_weighted(self, values: np.ndarray) -> np.ndarray:
        blocks = np.array_split(self.partial.again(values), 1 + values.shape[1] // 50, axis=1)
        return np.hstack([regress(self._fixed, block, self._norms).residuals for block in blocks])

    def union(self, columns: np.ndarray | sparse.csc_array, targets: np.ndarray) -> np.ndarray:
        chosen = [select_columns(columns, target, self._clusters, self._free_weighted) for target in targets.T]
        return np.unique(np.concatenate(chosen))


def _instruments(design: Design, chooser: _Chooser, controls: np.ndarray) -> Block:
    written = np.hstack([controls, chooser.free(design.instruments.values)])
    root_weights = None if design.weights is None else np.sqrt(design.weights)
    cells = [dummies([codes], root_weights) for codes in design.cells.values()]
    columns = sparse.hstack([sparse.csc_array(written), *cells], format="csc") if cells else written
    chosen = chooser.union(columns, chooser.free(design.endogenous.values)) - controls.shape[1]
    dense = design.instruments.only(chosen[(chosen >= 0) & (chosen < len(design.instruments.names))])
    names, values, first = list(dense.names), [dense.values], len(design.instruments.names)
    for name, codes in design.cells.items():
        own = chosen[(chosen >= first) & (chosen < first + effects.levels(codes))] - first
        names += [f"{name}[cell {code}]" for code in own]
        values.append(1.0 * (codes[:, None] == own))
        first += effects.levels(codes)
    if len(names) < len(design.endogenous.names):
        raise DataError(
            f"The lasso found {len(names)} instruments that stand out from noise, too few for "
            f"{listing(design.endogenous.names)}. Leave out select=, and read the Anderson-Rubin set."
        )
    return Block(tuple(names), np.hstack(values))
