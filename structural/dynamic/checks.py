"""Compare a fit with the panel: hazards by state, and statistics of simulated panels."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from structural.dynamic.curves import Curves
from structural.dynamic.simulation import Cohort, panel_statistics, pick, simulate_paths
from structural.dynamic.specification import Tally
from structural.errors import require_count
from structural.numerics.threads import progress_bar
from structural.results.checks import PredictiveCheck
from structural.tables.frames import position


def hazards(
    tally: Tally, visits: np.ndarray, by: str | None, bins: int, policies: Callable[[int], np.ndarray], draws: int
) -> Curves:
    """`visits[type, period, state]` weigh the `policies` of that many draws."""
    require_count("bins", bins, 1)
    specification, totals = tally.specification, visits.sum(axis=0).ravel()
    periods, actions, states = specification.cells
    axes = {name: np.tile(values, periods) for name, values in specification.grid.columns.items()}
    axes |= {"period": np.repeat(specification.periods, states)} if specification.periods else {}
    seen = np.flatnonzero(totals)
    name = max(axes, key=lambda name: np.unique(axes[name][seen]).size) if by is None else by
    name = list(axes)[position(name, axes, "state variable", "by=")]
    labels, groups = _bins(axes[name][seen], totals[seen], bins)
    members = sparse.csr_array((np.ones(seen.size), (seen, groups)), (totals.size, labels.size))
    observed = (tally.counts.swapaxes(0, 1).reshape(actions, -1) @ members).T

    def fitted(count: int) -> np.ndarray:
        expected = np.einsum("dktas,kts->dats", policies(count), visits).reshape(-1, totals.size) @ members
        return expected.reshape(-1, actions, labels.size).swapaxes(1, 2) / observed.sum(axis=1, keepdims=True)

    table = pd.DataFrame(fitted(0)[0], pd.Index(labels, name=name), pd.Index(specification.grid.actions, name="action"))
    return Curves.along(name, "fitted_hazard", table, lambda: fitted(draws), observed)


def simulated_panels(
    tally: Tally, policies: np.ndarray, moves: np.ndarray, type_weights: np.ndarray, seed: int, progress: bool
) -> PredictiveCheck:
    """Each argument array has a leading axis of draws; `type_weights` are by type and unit."""
    specification, firsts = tally.specification, np.flatnonzero(tally.moves.panel.is_first)
    lengths, rng = np.diff(firsts, append=tally.periods.size), np.random.default_rng(seed)
    observed = panel_statistics(specification, tally.moves.states, tally.moves.actions, firsts).dropna()
    simulated = []
    with progress_bar("Simulating panels", len(policies), progress) as bar:
        for policy, estimated, weights in zip(policies, moves, type_weights, strict=True):
            cohort = Cohort(
                pick(weights.T + 1e-300, rng.random(firsts.size)), tally.first_states, tally.periods[firsts], lengths
            )
            paths = simulate_paths(specification.rows, policy, estimated, cohort, rng)
            simulated.append(panel_statistics(specification, *paths, firsts)[observed.index])
            bar.update()
    return PredictiveCheck("posterior", tuple(observed.index), observed.to_numpy(), np.array(simulated))


def _bins(values: np.ndarray, weights: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's mean value, and each value's bin. Labels and short lists of numbers are left as they are."""
    labels, groups = np.unique(values, return_inverse=True)
    if labels.size <= bins or values.dtype.kind == "U":
        return labels, groups
    groups = groups * bins // labels.size
    return np.bincount(groups, weights * values) / np.bincount(groups, weights), groups
