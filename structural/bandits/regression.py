"""Ridge regression, one row at a time, in Potter's square-root form.

A block stacks a square matrix `R`, with `R'R` the inverse of `ridge + X'WX`, on one or more rows of coefficients. So
`block @ x` holds both the predictions and a vector whose squared length is their variance. Unlike an inverse that is
updated directly, `R'R` cannot lose positive definiteness to rounding.
"""

import numpy as np

from structural.bandits.arrays import Array, namespace


def prior_block(precisions: np.ndarray, outputs: int = 1) -> np.ndarray:
    return np.vstack([np.diag(precisions**-0.5), np.zeros((outputs, precisions.size))])


def with_constant(context: Array) -> Array:
    xp = namespace(context)
    return xp.concatenate([xp.ones((*context.shape[:-1], 1)), context], axis=-1)


def read(block: Array, row: Array) -> tuple[Array, Array, Array]:
    """`R @ row`, its squared length, and the predictions."""
    projected, size = block @ row, block.shape[1]
    whitened = projected[:size]
    return whitened, whitened @ whitened, projected[size:]


def absorbed(block: Array, whitened: Array, variance: Array, weight: Array, steps: Array) -> Array:
    """The block after a row of that weight, with the coefficients moved by `steps` times `R'R @ row`."""
    xp, growth = namespace(block), 1 + weight * variance
    direction = whitened @ block[: block.shape[1]]
    moves = xp.concatenate([whitened * (-weight / (growth + growth**0.5)), steps])
    return block + moves[:, None] * direction


def learn_assignment(block: Array, context: Array, arm: Array) -> tuple[Array, Array]:
    """One online Newton step of a multinomial logit of the arm on the context, and the arm's chance before it.

    The Hessian is replaced by a bound that all arms share, so that one square root serves them all.
    """
    xp = namespace(block)
    whitened, variance, index = read(block, with_constant(context))
    odds = xp.exp(index - index.max())
    chance = odds / odds.sum()
    weight = 2 * (chance * (1 - chance)).max() + 0.02
    steps = ((xp.arange(index.size) == arm) - chance) / (1 + weight * variance)
    return absorbed(block, whitened, variance, weight, steps), chance[arm]
