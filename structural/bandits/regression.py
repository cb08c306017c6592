"""Ridge regression, one row at a time, in Potter's square-root form.

A block stacks a square matrix `R`, with `R'R` the inverse of `ridge + X'WX`, on one or more rows of coefficients. So
`block @ x` holds both the predictions and a vector whose squared length is their variance. Unlike an inverse that is
updated directly, `R'R` cannot lose positive definiteness to rounding.
"""

import numpy as np

from structural.bandits.arrays import Array, namespace, replaced
from structural.bandits.chances import certain

_ONE = np.ones(1)


def prior_block(precisions: np.ndarray, outputs: int = 1) -> np.ndarray:
    return np.vstack([np.diag(precisions**-0.5), np.zeros((outputs, precisions.size))])


def with_constant(context: Array) -> Array:
    ones = _ONE if context.ndim == 1 else np.ones((len(context), 1))
    return namespace(context).concatenate((ones, context), -1)


def read(block: Array, row: Array) -> tuple[Array, Array]:
    """`block @ row`, which ends with the predictions, and the squared length of the rest."""
    projected = block.dot(row)
    whitened = projected[: row.size]
    variance = whitened.dot(whitened)
    return projected, float(variance) if isinstance(variance, float) else variance


def absorbed(block: Array, projected: Array, variance: Array, weight: Array, steps: Array) -> Array:
    """The block after a row of that weight, with the coefficients moved by `steps` times `R'R @ row`."""
    size, growth = block.shape[1], 1 + weight * variance
    direction = projected[:size].dot(block[:size])
    moves = replaced(projected * (-weight / (growth + growth**0.5)), slice(size, None), steps)
    change = moves[:, None].dot(direction[None])
    change += block
    return change


def learn_assignment(block: Array, context: Array, arm: Array) -> tuple[Array, Array]:
    """One online Newton step of a multinomial logit of the arm on the context, and the arm's chance before it.

    The Hessian is replaced by a bound that all arms share, so that one square root serves them all.
    """
    xp = namespace(block)
    projected, variance = read(block, with_constant(context))
    index = projected[block.shape[1] :]
    odds = xp.exp(index - index[index.argmax()])
    chance = odds / odds.sum()
    # The likeliest arm's chance is the nearest to a half.
    likeliest = chance[chance.argmax()]
    weight = 2 * likeliest * (1 - likeliest) + 0.02
    steps = (certain(arm, index.size) - chance) / (1 + weight * variance)
    return absorbed(block, projected, variance, weight, steps), chance[arm]
