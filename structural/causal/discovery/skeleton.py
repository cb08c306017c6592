"""Which pairs are linked, and which triples are colliders, whatever their order (Colombo and Maathuis, 2014)."""

from math import comb
from typing import NamedTuple

import numpy as np

from structural.causal.discovery.independence import Tester, subsets
from structural.errors import DataError
from structural.numerics.threads import progress_bar

MOST_SETS = 20_000_000


class Skeleton(NamedTuple):
    """For linked pairs, `weakest` is the partial correlation nearest to independence and `sizes` its set's size.

    `depth` is the largest set that was tried, and `exhausted` says that no larger one existed.
    """

    linked: np.ndarray
    weakest: np.ndarray
    sizes: np.ndarray
    depth: int
    exhausted: bool


def find_skeleton(tester: Tester, allowed: np.ndarray, required: np.ndarray, alpha: float, deepest: int) -> Skeleton:
    """Neighbours are fixed while all sets of one size are tried, so no deletion depends on another of that size."""
    weakest, sizes = np.clip(tester.correlation, -1 + 1e-14, 1 - 1e-14), np.zeros(allowed.shape, int)
    linked, size = required | (allowed & (np.abs(weakest) > tester.threshold(0, alpha))), 0
    while size < deepest and (degrees := linked.sum(axis=1)).max() > size + 1:
        size += 1
        count = sum(comb(degree, size) for degree in degrees[degrees > size].tolist())
        if count > MOST_SETS:
            raise DataError(
                f"The graph is too dense: {count:,} sets of {size} variables would be tested, and the limit is "
                f"{MOST_SETS:,}. Set max_conditioning={size - 1}, lower alpha=, or use fewer columns."
            )
        frozen, threshold = linked.copy(), tester.threshold(size, alpha)
        with progress_bar(f"Testing sets of {size}", count) as bar:
            for node in np.flatnonzero(degrees > size):
                for sets in subsets(np.flatnonzero(frozen[node]), size, degrees[node]):
                    if not (targets := np.flatnonzero(linked[node])).size:
                        break
                    partial = np.nan_to_num(tester.partial(node, targets, sets), copy=False, nan=1 - 1e-14)
                    least = partial[np.abs(partial).argmin(axis=0), np.arange(len(targets))]
                    gone = targets[(np.abs(least) <= threshold) & ~required[node, targets]]
                    linked[node, gone] = linked[gone, node] = False
                    before = _strength(tester, weakest[node, targets], sizes[node, targets])
                    weaker = _strength(tester, least, size) < before
                    for pair in ((node, targets[weaker]), (targets[weaker], node)):
                        weakest[pair], sizes[pair] = least[weaker], size
                    bar.update(len(sets))
    return Skeleton(linked, weakest, sizes, size, bool(linked.sum(axis=1).max() <= size + 1))


def _strength(tester: Tester, partial: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
    return np.sqrt(tester.rows - sizes - 3) * np.arctanh(np.abs(partial))


def judge_triples(tester: Tester, skeleton: Skeleton, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Each unshielded triple `a - b - c`, both ways round, with a vote: above zero if `b` is a collider.

    The vote is the number of sets of either end's neighbours that separate the ends and lack `b`, less those that hold
    it.
    """
    linked = skeleton.linked
    steps = linked.astype(np.float32)
    apart = (steps @ steps > 0) & ~linked & ~np.eye(len(linked), dtype=bool)
    triples, votes = [np.zeros((0, 3), int)], [np.zeros(0)]
    with progress_bar("Finding colliders", int(apart.any(axis=1).sum())) as bar:
        for node in np.flatnonzero(apart.any(axis=1)):
            neighbours, ends = np.flatnonzero(linked[node]), np.flatnonzero(apart[node])
            tally = np.zeros((len(neighbours), len(ends)))
            for size in range(min(len(neighbours), skeleton.depth) + 1):
                for sets in subsets(neighbours, size, len(ends)):
                    separates = np.abs(tester.partial(node, ends, sets)) <= tester.threshold(size, alpha)
                    # A set of common neighbours is counted again from the other end.
                    counted = separates * np.where(linked[:, ends][sets.T].all(axis=0), 0.5, 1.0)
                    tally += (1.0 - 2 * (sets.T[:, None] == neighbours[:, None]).any(axis=0)) @ counted
            middle, end = np.nonzero(linked[np.ix_(neighbours, ends)])
            triples.append(np.column_stack([np.full(len(end), node), neighbours[middle], ends[end]]))
            votes.append(tally[middle, end])
            bar.update()
    found, halves = np.vstack(triples), np.concatenate(votes)
    # Triples are in lexical order, so sorting them by their other end first pairs each with its mirror image.
    return found, halves + halves[np.lexsort(found.T)]
