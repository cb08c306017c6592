"""Categorical features: each tree puts their labels in an order of its own, and then splits them like numbers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from structural.forests.ranks import Categories
from structural.forests.rules import Rule
from structural.forests.sampling import scramble, uniform
from structural.numerics.indexing import add, get


def order_labels(rule: Rule, categories: Categories, ranks: Array, columns: Array, grows: Array, salt: Array) -> Array:
    """A rank for each label: by the mean influence of its rows, among those that grow the tree.

    An order fitted to noise would draw splits away from real signal, the more so the more labels there are. So a
    feature whose labels explain no more than chance would (by a chi-squared test) is put in random order.
    """
    count = len(categories.owner)
    if count == 0:
        return jnp.zeros(0, jnp.uint16)
    influence = _root_influence(rule, columns, grows, salt)
    places = categories.offsets + ranks[:, categories.features]
    tallies = jnp.stack([influence, grows.astype(jnp.float32)], axis=1)[:, None]
    sums, rows = add(jnp.zeros((count, 2), jnp.float32), places, tallies).T
    explained = sums**2 / jnp.maximum(rows, 1) * grows.sum(dtype=jnp.float32) / (influence**2).sum()
    by_label = jnp.stack([explained, (rows > 0).astype(jnp.float32)], axis=1)
    statistic, degrees = add(jnp.zeros((len(categories.features), 2), jnp.float32), categories.owner, by_label).T
    informative = statistic > degrees + 2 * jnp.sqrt(2 * degrees)
    key = jnp.where(informative[categories.owner], sums / (rows + 1), uniform(salt + 1, np.arange(count)))
    place = jnp.arange(count, dtype=jnp.int32)
    owner, _, labels = lax.sort((categories.owner, key, place), num_keys=2)
    return jnp.zeros(count, jnp.uint16).at[labels].set((1 + place - categories.offsets[owner]).astype(jnp.uint16))


def recode(ranks: Array, categories: Categories, label_ranks: Array) -> Array:
    """`ranks` with each categorical feature in one tree's order."""
    if len(label_ranks) == 0:
        return ranks
    recoded = get(label_ranks, categories.offsets + ranks[:, categories.features])
    return ranks.at[:, categories.features].set(recoded, unique_indices=True)


def _root_influence(rule: Rule, columns: Array, grows: Array, salt: Array) -> Array:
    """One of the rule's labels at the root, chosen at random, for the rows that grow the tree."""
    estimate = rule.start(columns[0])
    for _ in range(rule.passes):
        summaries = jax.vmap(rule.summarise, (0, None))(columns, estimate)
        estimate = rule.update(jnp.where(grows, summaries.T, 0).sum(axis=-1).T, estimate)
    labels = jax.vmap(rule.relabel, (0, None))(columns, estimate).labels
    return jnp.where(grows, labels[:, scramble(salt + 2, 0) % labels.shape[1]], 0)
