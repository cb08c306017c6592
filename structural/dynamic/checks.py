"""Compare a fit with the panel: hazards by state, and statistics of simulated panels."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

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
    simulated, (gone, lengths) = [], _follow_up(tally, firsts, lengths)
    starts = np.cumsum(lengths) - lengths
    with progress_bar("Simulating panels", len(policies), progress) as bar:
        for policy, estimated, weights in zip(policies, moves, type_weights, strict=True):
            cohort = Cohort(
                pick(weights.T + 1e-300, rng.random(firsts.size)), tally.first_states, tally.periods[firsts], lengths
            )
            states, actions = simulate_paths(specification.rows, policy, estimated, cohort, rng)
            kept = ~gone[states]
            found = panel_statistics(specification, states[kept], actions[kept], np.cumsum(kept)[starts] - 1)
            simulated.append(found[observed.index])
            bar.update()
    return PredictiveCheck("posterior", tuple(observed.index), observed.to_numpy(), np.array(simulated))


def _follow_up(tally: Tally, firsts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The states in which a unit has no rows, and how long each unit would have been followed.

    Where rows stop at exit, a history's length is an outcome, and a unit that left would have been seen for longer.
    """
    rows, available, (panel, states, actions) = tally.specification.rows, tally.specification.available, tally.moves
    free = available.sum(axis=0) > 1
    leads = sparse.csr_array(
        (np.ones(rows.targets.size), (rows.owners, rows.targets)), (rows.starts.size - 1, free.size)
    )
    forced = leads[rows.row_of[available.argmax(axis=0), np.arange(free.size)]]
    gone = np.isinf(dijkstra(forced.T, indices=np.flatnonzero(free), unweighted=True, min_only=True))
    if gone[states].any():
        return np.zeros_like(gone), lengths
    lasts = firsts + lengths - 1
    may_have_left = (leads @ gone)[rows.row_of[actions[lasts], states[lasts]]] > 0
    window = np.minimum(len(panel.period.labels) - panel.period.codes[firsts].astype(int), lengths.max())
    return gone, np.where(may_have_left, window, lengths)


def _bins(values: np.ndarray, weights: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's mean value, and each value's bin. Labels and short lists of numbers are left as they are."""
    labels, groups = np.unique(values, return_inverse=True)
    if labels.size <= bins or values.dtype.kind == "U":
        return labels, groups
    groups = groups * bins // labels.size
    return np.bincount(groups, weights * values) / np.bincount(groups, weights), groups
