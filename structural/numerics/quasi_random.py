"""Low-discrepancy normal nodes for integrals over tastes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri
from scipy.stats import qmc

_HALTON_BURN_IN = 100


def halton_normals(dimensions: int, start: int, count: int) -> Float[np.ndarray, "dimension node"]:
    """Nodes `start` to `start + count` of the unscrambled Halton sequence, after its first hundred.

    This is the rule of Train (2009), xlogit and mlogit, so simulated likelihoods match theirs exactly.
    """
    return halton_normals_at(dimensions, np.arange(start, start + count))


def halton_normals_at(dimensions: int, index: np.ndarray) -> Float[np.ndarray, "dimension node"]:
    return ndtri(np.stack([_radical_inverse(index + _HALTON_BURN_IN, base) for base in _primes(dimensions)]))


def sobol_normals(
    dimensions: int, groups: int, count: int, rng: np.random.Generator
) -> Float[np.ndarray, "group dimension node"]:
    """One scrambled Sobol net, with an independent random digital shift for each group.

    Each group's nodes are balanced on their own, and the groups' integration errors average out.
    """
    return sobol_source(dimensions, groups, count, rng)(slice(None))


def sobol_source(dimensions: int, groups: int, count: int, rng: np.random.Generator) -> Callable[[Any], np.ndarray]:
    """`sobol_normals` of any groups, on request. A group's nodes do not depend on how many groups there are."""
    bits = 30
    net = qmc.Sobol(dimensions, bits=bits, rng=rng).random_base2(int(count - 1).bit_length())[:count]
    digits = np.ascontiguousarray(net.T * 2**bits).astype(np.uint32)
    shifts = rng.integers(2**bits, size=(groups, dimensions, 1), dtype=np.uint32)
    return lambda which: ndtri(((digits ^ shifts[which]) + 0.5) / 2**bits)


def _primes(count: int) -> list[int]:
    primes: list[int] = []
    candidate = 2
    while len(primes) < count:
        if all(candidate % prime for prime in primes):
            primes.append(candidate)
        candidate += 1
    return primes


def _radical_inverse(index: np.ndarray, base: int) -> np.ndarray:
    # SciPy reverses one digit at a time and cannot skip ahead cheaply; a table reverses many at once.
    table = np.zeros(1)
    while table.size < 1024:
        table = np.add.outer(np.arange(base) / (base * table.size), table).ravel()
    value, scale, largest = np.zeros(index.size), 1.0, int(index.max())
    while largest > 0:
        largest //= table.size
        index, digits = np.divmod(index, table.size)
        value += scale * table[digits]
        scale /= table.size
    return value
