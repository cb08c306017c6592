"""Which rows each tree sees.

Every draw is a hash of the seed, the tree and the row's cluster. So no subsample is stored, and no result depends on
which thread grew which tree.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

OUT_OF_BAG, GROW, FILL, UNUSED, ANY = range(5)


class Subsampling(NamedTuple):
    """Trees come in little bags that share a random half of the clusters (Athey, Tibshirani and Wager, 2019).

    Within its half, a tree takes a cluster to `GROW` its splits with chance `grow`, or to `FILL` its leaves with
    chance `fill`. It is honest because no cluster does both.
    """

    seed: Any
    bag_size: Any
    grow: Any
    fill: Any


def scramble(salt: Any, counter: Any) -> Array:
    """32 random bits for each counter, by MurmurHash3's finaliser. In a loop, a PRNG key costs far more."""
    bits = (lax.convert_element_type(counter, jnp.uint32) * np.uint32(0x9E3779B1)) ^ salt
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def uniform(salt: Array, counter: Array) -> Array:
    return (scramble(salt, counter) >> 8).astype(jnp.float32) * 2.0**-24


def tree_salt(plan: Subsampling, tree: Array) -> Array:
    """The randomness of one tree's splits."""
    return scramble(plan.seed, 3 * tree)


def roles(plan: Subsampling, tree: Array, clusters: Array) -> Array:
    """What one tree does with each row."""
    bag = lax.div(tree, plan.bag_size)
    # The first two bags take opposite halves, so that every row is out of bag at least once.
    inside = (uniform(scramble(plan.seed, 3 * jnp.maximum(bag, 1) + 1), clusters) < 0.5) ^ (bag == 0)
    draw = uniform(scramble(plan.seed, 3 * tree + 2), clusters)
    return inside * (np.int8(GROW) + (draw >= plan.grow) + (draw >= plan.grow + plan.fill))
