"""A controlled Markov chain in JAX: expectations, and the linear system that every solver here comes down to.

With `P` the chain under a policy, that system is `B = I - discount * P + discount * 1 e0'`. It gives values relative
to the first state. Unlike `I - discount * P`, it stays well conditioned as the discount factor nears one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool, Float, Int

from structural.dynamic.laws import Rows, entries_of
from structural.numerics.aggregation import Aggregation
from structural.numerics.envelope import Envelope, cheapest_ordering
from structural.numerics.indexing import get
from structural.numerics.memory import require_memory
from structural.numerics.sweeps import Factors, Length, Operator, Sweeps, iterate, sum_by

States = Float[Array, " state"]
Cells = Float[Array, "action state"]

# Costs in multiplications of the sparse factorisation: of an iterative solve per link, and of LAPACK's per entry.
_ITERATIVE_COST, _DENSE_COST = 1500, 0.04
_MAX_ENVELOPE = 30_000_000


class Links(NamedTuple):
    """The entries of `discount * P`: each is a cell's discounted probability times a row's entry.

    A row that many cells share, as after a replacement, becomes a node of its own, so that it fills in one column
    of the factors and not many. Links into and out of such nodes point one past the end, at a 1.
    """

    cells: Int[Array, " link"]
    entries: Int[Array, " link"]
    solver: Envelope | Sweeps
    coarse: Aggregation | None


class Chain(NamedTuple):
    """The arrays of `Rows`. Without `links`, the moves are held and solved as a dense matrix.

    Rows of about one length are padded into a table with a column for each, which needs no `owners`.
    """

    available: Bool[Array, "action state"]
    row_of: Int[Array, "action state"]
    owners: Int[Array, " entry"] | None
    targets: Int[Array, "*entry"]
    weights: Float[Array, "*entry"]
    outcomes: tuple[Int[Array, "*entry"], ...]
    rows: Length
    links: Links | None

    @classmethod
    def of(cls, rows: Rows, available: np.ndarray) -> "Chain":
        size, count, owners = available.shape[1], rows.starts.size - 1, rows.owners
        arrays: list[Any] = [owners, rows.targets, rows.weights, tuple(rows.outcomes)]
        if (links := _links(rows, available)) is None:
            floats = 4.0 * (count + available.size) * size
            require_memory(floats, f"Dense transitions among {size:,} states", "Use a coarser grid.")
            if not rows.outcomes.size:
                matrix = np.bincount(owners * np.int64(size) + rows.targets, rows.weights, count * size)
                arrays = [None, owners[:0], matrix.reshape(count, size), ()]
        elif (width := np.diff(rows.starts).max()) * count <= 2 * owners.size:
            slots = np.append((np.arange(owners.size) - rows.starts[owners]) * count + owners, width * count)

            def table(values: np.ndarray) -> np.ndarray:
                return np.bincount(slots[:-1], values, slots[-1]).astype(values.dtype).reshape(width, count)

            arrays = [None, *jax.tree.map(table, arrays[1:])]
            links = links._replace(entries=slots.astype(np.int32)[links.entries])
        return cls._make([available, rows.row_of, *arrays, Length(count), links])

    @property
    def size(self) -> int:
        return self.available.shape[1]

    def moves(self, estimated: Float[Array, " outcome"]) -> Array:
        """The probability of each entry, or the dense matrix by row and state."""
        moves = self.weights
        for outcomes in self.outcomes:
            moves = moves * get(estimated, outcomes)
        if self.links is None and self.owners is not None:
            return jnp.zeros((int(self.rows), self.size), moves.dtype).at[self.owners, self.targets].add(moves)
        return moves

    def expect(self, moves: Array, values: States) -> Cells:
        """The mean of next period's `values` after each action in each state."""
        if self.links is None:
            return get(moves @ values, self.row_of)
        parts = moves * get(values, self.targets)
        return get(
            parts.sum(axis=0) if self.owners is None else sum_by(self.owners, parts, int(self.rows)), self.row_of
        )

    def advance(self, moves: Array, mass: Cells) -> States:
        """Where the `mass` that takes each action in each state is next period."""
        by_row = sum_by(self.row_of, mass, int(self.rows))
        if self.links is None:
            return by_row @ moves
        return sum_by(self.targets, moves * (by_row if self.owners is None else get(by_row, self.owners)), self.size)

    def blank_factors(self) -> Any:
        """Zeros in the shape of a `System`'s factors, to start a loop with."""
        if (links := self.links) is None:
            return jnp.zeros((self.size, self.size)), jnp.zeros(self.size, np.int32)
        solvers = (links.solver, links.coarse and links.coarse.envelope)
        return tuple(own and Factors(jnp.zeros(len(own.steps)), jnp.zeros(int(own.size))) for own in solvers)


class System(NamedTuple):
    """`B` for one policy. Derivatives pass through `times`, and never through the factors."""

    chain: Chain
    moves: Array
    policy: Cells
    discount: Float[Array, ""]
    factors: Any

    @classmethod
    def of(cls, chain: Chain, moves: Array, policy: Cells, discount: Any) -> "System":
        fixed, weights = lax.stop_gradient((moves, discount * policy))
        if (links := chain.links) is None:
            factors = lu_factor(jnp.eye(chain.size) - (weights[..., None] * get(fixed, chain.row_of)).sum(axis=0))
        else:
            entries = get(jnp.append(weights, 1.0), links.cells) * get(jnp.append(fixed, 1.0), links.entries)
            factors = links.solver.factor(entries), links.coarse and links.coarse.factor(entries)
        return cls(chain, moves, policy, discount, factors)

    def times(self, x: States, transposed: bool = False) -> States:
        if transposed:
            return x - self.discount * self.chain.advance(self.moves, self.policy * x).at[0].add(-x.sum())
        return x - self.discount * ((self.policy * self.chain.expect(self.moves, x)).sum(axis=0) - x[0])

    def solve(self, right: States, transposed: bool = False) -> States:
        return lax.custom_linear_solve(
            lambda x: self.times(x, transposed),
            right,
            lambda _, right: self.invert(right, transposed),
            lambda _, right: self.invert(right, not transposed),
        )

    def invert(self, right: States, transposed: bool = False, tolerance: float = 1e-11) -> States:
        """`solve` with no derivatives. Only an iterative solver needs the `tolerance`."""
        if (links := self.chain.links) is None or isinstance(links.solver, Envelope):
            return self._relative(partial(self._apply, transposed=transposed), right, transposed)
        times, sweep = (partial(method, transposed=transposed) for method in (self.times, self._apply))
        if (coarse := links.coarse) is None:
            return iterate(times, sweep, right, tolerance)

        def two_levels(right: States) -> States:
            smooth = self._relative(partial(coarse.solve, self.factors[1], transposed=transposed), right, transposed)
            return smooth + sweep(right - times(smooth))

        return iterate(times, two_levels, right, tolerance)

    def _relative(self, invert: Operator, right: States, transposed: bool) -> States:
        """From an inverse of `I - discount * P`, whose eigenvector of ones makes the correction this short."""
        if transposed:
            return invert(right - (np.arange(right.size) == 0) * self.discount * right.sum())
        solution = invert(right)
        return solution - self.discount * solution[0]

    def _apply(self, right: States, transposed: bool) -> States:
        if (links := self.chain.links) is None:
            return lu_solve(self.factors, right, trans=int(transposed))
        padded = lax.pad(right, np.zeros((), right.dtype), [(0, links.solver.size - right.size, 0)])
        return self.factors[0].solve(links.solver.steps, padded, transposed=transposed)[: right.size]


def long_run(chain: Chain, moves: Array, policy: Cells, mass: States) -> States:
    """The share of time spent in each state, in the long run, starting from `mass`. NaN if it does not settle.

    This is discounted occupancy with a discount factor of almost one, so cycles and closed classes need no care.
    """
    discount = 1 - float(jnp.finfo(policy.dtype).eps) ** 0.5
    system = System.of(chain, moves, policy, discount)

    def settle(mass: States, _: None) -> tuple[States, Array]:
        change = system.solve(discount * (chain.advance(moves, policy * mass) - mass), transposed=True)
        return (mass + change) / (mass + change).sum(), jnp.abs(change).sum()

    mass, changes = lax.scan(settle, mass, length=3)
    return jnp.where(changes[-1] < 1e-5, jnp.maximum(mass, 0.0), jnp.nan)


def _links(rows: Rows, available: np.ndarray) -> Links | None:
    """The sparse system and its cheapest solver, or None if a dense solve is cheaper still."""
    size, lengths = available.shape[1], np.diff(rows.starts)
    dense_cost = _DENSE_COST * size**3 / 3 + available.size * size
    cells = np.flatnonzero(available)
    states, used = cells % size, rows.row_of.flat[cells]
    users = np.bincount(used, minlength=lengths.size)
    shared = (users > 4) & ((users - 1) * (lengths - 1) >= 8)
    if 4 * np.where(shared, users + lengths, users * lengths).sum() > dense_cost:
        return None
    node_of, by_node = size + np.cumsum(shared) - 1, shared[used]
    owners, entries = entries_of(rows.starts, used[~by_node])
    hubs, hub_entries = entries_of(rows.starts, np.flatnonzero(shared))
    origins, ends, link_cells, link_entries = (
        np.concatenate(parts).astype(np.int32)
        for parts in (
            (states[~by_node][owners], states[by_node], size + hubs),
            (rows.targets[entries], node_of[used[by_node]], rows.targets[hub_entries]),
            (cells[~by_node][owners], cells[by_node], np.full(hubs.size, available.size)),
            (entries, np.full(by_node.sum(), rows.targets.size), hub_entries),
        )
    )
    last_user = np.zeros(lengths.size, int)
    np.maximum.at(last_user, used, states)
    natural = np.argsort(np.append(np.arange(size), last_user[shared]), kind="stable")
    ordering = cheapest_ordering(origins, ends, natural)
    direct_cost = ordering.operations if ordering.entries <= _MAX_ENVELOPE else np.inf
    # Exact factors make a fit's many derivatives cheap. The largest models are mostly just solved, so that counts less.
    iterative_cost = _ITERATIVE_COST * min(origins.size, 100_000 + origins.size / 5)
    if dense_cost < min(direct_cost, iterative_cost):
        return None
    if direct_cost <= iterative_cost:
        return Links._make([link_cells, link_entries, Envelope.of(ordering, origins, ends), None])
    levels = Sweeps.of(natural, origins, ends), Aggregation.of(natural.size, origins, ends)
    return Links._make([link_cells, link_entries, *levels])
