"""Each arm's probability of being chosen. Arms are on the last axis, and `available` is a mask or None.

An agent computes these probabilities and then draws from them, so the propensity that it logs is exact whatever the
error of the integration.
"""

import numpy as np

from structural.bandits.arrays import Array, larger, namespace, special

# The normal distribution function is within 0.00015 of the logistic function of this cubic (Bowling and others, 2009).
_LINEAR, _CUBIC = 1.5976, 0.070566
_FEW_NODES, _MANY_NODES = np.linspace(0, 1, 24), np.linspace(0, 1, 96)
_FEW_ARMS = 16
_EVEN_SPREADS = 2.0


def best(scores: Array, available: Array | None) -> Array:
    """The best arm, or the first of several."""
    return _masked(scores, available).argmax(-1)


def certain(arm: Array, arms: int) -> Array:
    if isinstance(arm, (int, np.integer)):
        chances = np.zeros(arms)
        chances[arm] = 1.0
        return chances
    return 1.0 * (arm[..., None] == np.arange(arms))


def resolvable(mean: Array, spread: Array) -> Array:
    """The spread, kept above rounding so that certain arms with equal means share their chance."""
    return spread + (1e-9 * spread.max(-1, keepdims=True) + 1e-12 * abs(mean) + 1e-100)


def best_of_normals(mean: Array, spread: Array, available: Array | None) -> Array:
    """The probability that each of several independent normal variables is the largest."""
    xp = namespace(mean)
    mean, spread = _masked(mean, available), resolvable(mean, spread)
    nodes, widths = _nodes(mean, spread, 3.5, _FEW_NODES if mean.shape[-1] <= _FEW_ARMS else _MANY_NODES)
    sharpness = 1 / spread
    score = xp.minimum(xp.maximum((nodes[..., None, :] - mean[..., None]) * sharpness[..., None], -9.0), 9.0)
    square = score * score
    odds = xp.exp(score * (-_LINEAR - _CUBIC * square))
    below = 1 / (1 + odds)
    density_over_below = odds * below * (_LINEAR + 3 * _CUBIC * square)
    weights = below.prod(-2) * widths
    return _normalised(xp.vecdot(density_over_below, weights[..., None, :]) * sharpness, available)


def best_of_betas(successes: Array, failures: Array, available: Array | None) -> Array:
    """The same for beta variables, integrated over their log odds."""
    xp, log_gamma = namespace(successes), special(successes).gammaln
    spread = xp.sqrt(1 / successes + 1 / failures + 0.5 / successes**2 + 0.5 / failures**2)
    nodes, widths = _nodes(_masked(xp.log(successes / failures), available), spread, 6.0, _MANY_NODES)
    nodes, total = nodes[..., None, :], successes + failures
    constant = log_gamma(total) - log_gamma(successes) - log_gamma(failures)
    log_density = constant[:, None] + successes[:, None] * nodes - total[:, None] * xp.logaddexp(0.0, nodes)
    mass = xp.exp(log_density) * widths[..., None, :]
    if available is not None:
        mass = mass * available[..., None]
    below = xp.maximum(1 - mass.sum(-1, keepdims=True) + mass.cumsum(-1) - mass / 2, 1e-12)
    return _normalised(xp.vecdot(mass / below, below.prod(-2, keepdims=True)), available)


def best_of_draws(values: Array, available: Array | None) -> Array:
    """The share of the draws, on the last axis but one, in which each arm is the best. Ties are shared."""
    values = _masked(values, None if available is None else available[..., None, :])
    wins = values == values.max(-1, keepdims=True)
    return (wins / wins.sum(-1, keepdims=True)).mean(-2)


def floored(chances: Array, floor: Array, available: Array | None) -> Array:
    """Give each available arm `floor`, and share what is left by `chances`."""
    if available is None:
        return floor + chances * larger(1.0 - floor * chances.shape[-1], 0.0)
    least = floor * available
    return least + chances * larger(1.0 - least.sum(-1, keepdims=True), 0.0)


def drawn(chances: Array, uniform: Array) -> Array:
    """The arm in whose part of the unit interval `uniform` falls."""
    running = chances.cumsum(-1)
    return (running > (uniform * running[..., -1])[..., None]).argmax(-1)


def _masked(scores: Array, available: Array | None) -> Array:
    return scores if available is None else namespace(scores).where(available, scores, -np.inf)


def _normalised(mass: Array, available: Array | None) -> Array:
    mass = mass if available is None else mass * available
    return mass / mass.sum(-1, keepdims=True)


def _nodes(mean: Array, spread: Array, reach: float, unit: np.ndarray) -> tuple[Array, Array]:
    """Trapezoid nodes and widths over the range of the largest variable.

    That range starts at the highest lower bound, so no arm that matters is much narrower than the one that sets it.
    The nodes are even near that arm and geometric beyond, which resolves rivals that are many times wider.
    """
    xp = namespace(mean)
    lower = mean - reach * spread
    bottom, top = lower.max(-1, keepdims=True), (mean + reach * spread).max(-1, keepdims=True)
    own = xp.where(lower == bottom, spread, np.inf).min(-1, keepdims=True)
    centre, scale = bottom + reach * own, _EVEN_SPREADS * own
    first = -np.arcsinh(reach / _EVEN_SPREADS)
    length = xp.arcsinh((top - centre) / scale) - first
    rising = xp.exp(first + length * unit)
    falling = 1 / rising
    return centre + scale / 2 * (rising - falling), scale * length / (2 * unit.size - 2) * (rising + falling)
