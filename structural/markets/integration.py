"""Rules that build the nodes of unobserved tastes, for agents who come without them."""

from dataclasses import dataclass

import numpy as np

from structural.errors import DataError, require_count
from structural.numerics.memory import require_memory
from structural.numerics.quadrature import gauss_hermite
from structural.numerics.quasi_random import sobol_normals
from structural.storable import storable

# Somewhat beyond this, the Gauss-Hermite weights overflow.
_MOST_POINTS = 300


@storable
@dataclass(frozen=True)
class Quadrature:
    """The Gauss-Hermite product rule with this many `points` for each random coefficient, given to every agent."""

    points: int = 7

    def __post_init__(self) -> None:
        require_count("points", self.points, 2)
        if self.points > _MOST_POINTS:
            raise DataError(f"points= is {self.points:,}; the limit is {_MOST_POINTS}. For more, use QuasiRandom.")

    def expand(self, weights: np.ndarray, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
        """Each of `weights[market, agent]` as several consumers in a row: their weights, and nodes by dimension."""
        _require_room(weights.size * float(self.points) ** dimensions, dimensions)
        nodes, parts = gauss_hermite(dimensions, self.points)
        expanded = (weights[..., None] * parts).reshape(len(weights), -1)
        return expanded, np.broadcast_to(np.tile(nodes, weights.shape[1])[:, None], (dimensions, *expanded.shape))

    def finer(self, dimensions: int, agents: int) -> "Integration":
        points = 2 * self.points + 1 if dimensions < 3 else self.points + (self.points + 1) // 2
        return (
            Quadrature(points)
            if dimensions < 4 and points <= _MOST_POINTS
            else QuasiRandom(4 * agents * self.points**dimensions)
        )


@storable
@dataclass(frozen=True)
class QuasiRandom:
    """At least `draws` scrambled Sobol nodes in each market, shared out among its agents.

    They come in mirrored pairs with exactly unit covariance, and differ between markets so that errors average out.
    """

    draws: int = 256
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("draws", self.draws, 2)
        require_count("seed", self.seed, 0)

    def expand(self, weights: np.ndarray, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
        """Each of `weights[market, agent]` as several consumers in a row: their weights, and nodes by dimension."""
        pairs = -(-max(self.draws, 8 * dimensions) // (2 * int((weights > 0).sum(axis=1).min())))
        _require_room(2.0 * weights.size * pairs, dimensions)
        half = sobol_normals(dimensions, len(weights), weights.shape[1] * pairs, np.random.default_rng(self.seed))
        nodes = np.stack([half, -half], axis=-1).reshape(len(weights), dimensions, -1)
        expanded = np.repeat(weights / (2 * pairs), 2 * pairs, axis=1)
        covariance = (nodes * (expanded / expanded.sum(axis=1, keepdims=True))[:, None]) @ nodes.swapaxes(1, 2)
        return expanded, (np.linalg.inv(np.linalg.cholesky(covariance)) @ nodes).swapaxes(0, 1)

    def finer(self, dimensions: int, agents: int) -> "Integration":
        return QuasiRandom(4 * max(self.draws, 2 * agents), self.seed + 1)


Integration = Quadrature | QuasiRandom


def default_rule(dimensions: int, agents: int) -> Integration:
    """Quadrature while its nodes are few."""
    points = {1: 9, 2: 7, 3: 5}.get(dimensions)
    return Quadrature(points) if points and agents * points**dimensions <= 512 else QuasiRandom()


def _require_room(consumers: float, dimensions: int) -> None:
    what = f"Integrating over {consumers:,.0f} consumers in all"
    require_memory(4 * consumers * (dimensions + 1), what, "Use fewer points or draws, or QuasiRandom for Quadrature.")
