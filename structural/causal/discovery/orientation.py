"""Arrows from background knowledge, colliders and Meek's (1995) rules. `arrows[a, b]` means that a causes b."""

import numpy as np
from scipy.sparse import csgraph


def on_cycles(arrows: np.ndarray) -> np.ndarray:
    component = csgraph.connected_components(arrows, connection="strong")[1]
    return arrows & (component[:, None] == component)


def orient(
    linked: np.ndarray, known: np.ndarray, triples: np.ndarray, votes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The arrows, and the links on which the evidence conflicts.

    Each round's proposals are weighed together. Those that oppose each other or close a cycle are left undirected,
    since to keep the first would make the graph depend on the order of the columns.
    """
    arrows, proposed = known & linked, np.zeros_like(linked)
    proposed[triples[votes > 0, 0], triples[votes > 0, 1]] = True
    conflicts, chains = np.zeros_like(linked), triples[votes < 0]
    while True:
        clashing = proposed & (proposed.T | arrows.T)
        proposed &= ~clashing & ~arrows
        clashing |= proposed & on_cycles(arrows | proposed)
        conflicts |= clashing | clashing.T
        arrows |= proposed & ~clashing
        free = linked & ~arrows & ~arrows.T & ~conflicts
        if not (proposed := _implied(linked, arrows, free, chains)).any():
            return arrows, conflicts


def _implied(linked: np.ndarray, arrows: np.ndarray, free: np.ndarray, chains: np.ndarray) -> np.ndarray:
    """`chains` are the unshielded triples that are known not to be colliders."""
    first, middle, last = chains.T
    implied = np.zeros_like(linked)
    onward = arrows[first, middle]
    implied[middle[onward], last[onward]] = True
    steps = arrows.astype(np.float32)
    two_steps = steps @ steps > 0
    for node in np.flatnonzero(free.any(axis=1)):
        ends, others = chains[middle == node][:, ::2].T
        # Were the arrow to point at this node, avoiding a cycle would make it a collider of the two ends.
        implied[node] |= (arrows[ends] & arrows[others]).any(axis=0)
        implied[node, others[two_steps[ends, others]]] = True
    return (implied | two_steps) & free
