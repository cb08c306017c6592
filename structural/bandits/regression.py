"""Ridge regression, one row at a time, in Potter's square-root form.

A block stacks a square matrix `R`, with `R'R` the inverse of `ridge + X'WX`, on one or more rows of coefficients. So
`block @ x` holds both the predictions and a vector whose squared length is their variance. Unlike an inverse that is
updated directly, `R'R` cannot lose positive definiteness to rounding.
"""

import numpy as np

from structural.bandits.arrays import Array, ending_with, entry, namespace, with_outer
from structural.bandits.chances import certain


def prior_block(precisions: np.ndarray, outputs: int = 1, origins: np.ndarray | None = None) -> np.ndarray:
    """With `origins`, the first precision is that of the prediction there, and not of the intercept at zero."""
    root = np.diag(precisions**-0.5)
    if origins is not None:
        root[1:, 0] = -origins * root.diagonal()[1:]
    return np.vstack([root, np.zeros((outputs, precisions.size))])


def with_constant(context: Array) -> Array:
    if isinstance(context, np.ndarray) and context.ndim == 1:
        row = np.empty(context.size + 1)
        row[0], row[1:] = 1.0, context
        return row
    return namespace(context).concatenate((np.ones((*context.shape[:-1], 1)), context), -1)


def read(block: Array, row: Array) -> tuple[Array, Array, Array]:
    """`block @ row`, which ends with the predictions; the same with zeros for them; and that one's squared length."""
    projected = block.dot(row)
    whitened = ending_with(projected.copy(), len(row), 0.0)
    variance = whitened.dot(whitened)
    return projected, whitened, float(variance) if isinstance(variance, float) else variance


def change(block: Array, whitened: Array, variance: Array, weight: Array, steps: Array) -> tuple[Array, Array]:
    """Two vectors whose outer product adds a row of that weight, and moves the coefficients by `steps * R'R @ row`."""
    growth = 1.0 + weight * variance
    moves = ending_with(whitened * (-weight / (growth + growth**0.5)), block.shape[1], steps)
    return moves, whitened.dot(block)


def learn_assignment(block: Array, context: Array, arm: Array) -> tuple[Array, Array]:
    """One online Newton step of a multinomial logit of the arm on the context, and the arm's chance before it.

    The Hessian is replaced by a bound that all arms share, so that one square root serves them all.
    """
    xp = namespace(block)
    projected, whitened, variance = read(block, with_constant(context))
    index = projected[block.shape[1] :]
    odds = xp.exp(index - entry(index, index.argmax()))
    # The likeliest arm has odds of one, and the chance that is nearest to a half.
    likeliest = 1 / odds.sum()
    chance = odds * likeliest
    weight = 2 * likeliest * (1 - likeliest) + 0.02
    steps = (certain(arm, index.size) - chance) / (1 + weight * variance)
    left, right = change(block, whitened, variance, weight, steps)
    return with_outer(block[None], 0, block, left, right)[0], entry(chance, arm)
