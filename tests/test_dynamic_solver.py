"""The fixed point, its derivatives and its linear solvers, against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dynamic_cases import (
    STEPS,
    TRUTH,
    machine,
    machine_arrays,
    machine_utility,
    normal_priors,
    panel,
    steady_state,
    value_iteration,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import logsumexp

from structural import ConvergenceError, dynamic
from structural.dynamic import chain as chains
from structural.numerics.aggregation import Aggregation
from structural.numerics.envelope import Envelope, cheapest_ordering
from structural.numerics.precision import in_float64
from structural.numerics.sweeps import Sweeps


def linear_model(moves, discount, **options):
    """Two actions; the second costs `cost`, and the first `upkeep` times how far along the state is."""

    def utility(p, state):
        return [-p["upkeep"] * state / state.size, -p["cost"]]

    return dynamic.DynamicChoice(utility, moves, discount, normal_priors("upkeep", "cost"), **options)


def scattered(size, rng):
    """A few moves from each state to anywhere, and from one state to everywhere."""
    matrix = np.zeros((size, size))
    np.add.at(matrix, (np.arange(3 * size) // 3, rng.integers(size, size=3 * size)), rng.random(3 * size))
    matrix[5] = 1.0
    return sparse.csr_array(matrix / matrix.sum(axis=1, keepdims=True))


@pytest.fixture(params=["dense", "envelope", "iterative"])
def backend(request, monkeypatch):
    monkeypatch.setattr(chains, "_DENSE_COST", 0 if request.param == "dense" else 1e9)
    monkeypatch.setattr(chains, "_ITERATIVE_COST", 0 if request.param == "iterative" else 1e9)
    return {"dense": type(None), "envelope": Envelope, "iterative": Sweeps}[request.param]


def test_every_linear_solver_gives_the_same_policy_steady_state_and_derivatives(backend):
    rng, point = np.random.default_rng(0), {"upkeep": 2.0, "cost": 1.0}
    moves = [scattered(60, rng), sparse.csr_array(np.tile(rng.dirichlet(np.ones(60)), (60, 1)))]
    dense, model = np.stack([matrix.toarray() for matrix in moves]), linear_model(moves, 0.9)

    def brute(theta):
        return value_iteration(np.stack([-theta[0] * np.arange(60) / 60, np.full(60, -theta[1])]), dense, 0.9)

    solution, theta = model.solve(point), np.array([2.0, 1.0])
    assert isinstance(getattr(solution.specification.chain.links, "solver", None), backend)
    values, policy = brute(theta)
    np.testing.assert_allclose(solution.values()["value"], values, rtol=1e-10)
    np.testing.assert_allclose(solution.stationary_distribution()["share"], steady_state(policy, dense), atol=1e-10)

    table = solution.simulate(30, 20)
    found = model.log_likelihood(panel(table, "state"), point)

    def total(theta):
        return np.log(brute(theta)[1][table["action"], table["state"]]).sum()

    def slope(theta):
        return np.array([total(theta + step) - total(theta - step) for step in 1e-4 * np.eye(2)]) / 2e-4

    assert found.value == pytest.approx(total(theta), abs=1e-8)
    np.testing.assert_allclose(found.gradient, slope(theta), atol=1e-6)
    hessian = np.array([slope(theta + step) - slope(theta - step) for step in 1e-3 * np.eye(2)]) / 2e-3
    np.testing.assert_allclose(found.hessian, hessian, rtol=1e-5)


def test_rules_by_variable_and_unavailable_actions_match_the_model_written_out():
    values, policy = value_iteration(*machine_arrays(TRUTH), 0.9)
    solution = machine().solve(TRUTH)
    np.testing.assert_allclose(solution.values()["value"], values, rtol=1e-11)
    np.testing.assert_allclose(solution.values(relative=True)["value"], values - values[0], atol=1e-11)
    np.testing.assert_allclose(solution.policy().T, policy, atol=1e-12)
    assert solution.policy().loc[(1, 1.4), "repair"] == 0


def test_a_finite_horizon_matches_backward_induction():
    def ageing(p, state, period):
        return machine_utility(p | {"upkeep": p["upkeep"] * (period - 20)}, state)

    model = machine(utility=ageing, horizon=range(21, 26), terminal=lambda p, state: -p["replace"] * state["wear"] / 8)
    policy, values = model.solve(TRUTH).policy(), -TRUTH["replace"] * np.repeat(np.arange(8), 3) / 8
    for period in range(25, 20, -1):
        utility, moves = machine_arrays(TRUTH | {"upkeep": TRUTH["upkeep"] * (period - 20)})
        worth = utility + 0.9 * moves @ values
        values = logsumexp(worth, axis=0)
        np.testing.assert_allclose(policy.loc[period].T, np.exp(worth - values), atol=1e-12)


@pytest.mark.parametrize("discount", [0.9999, 1 - 1e-9])
def test_a_very_patient_agent_satisfies_the_bellman_equation(discount):
    solution = dynamic.BusEngine(90, discount, increments=STEPS).solve({"replacement_cost": 10, "maintenance": 2.3})
    values = solution.values(relative=True)["value"].to_numpy()
    future = discount * sum(chance * values[np.minimum(np.arange(90) + step, 89)] for step, chance in enumerate(STEPS))
    gain = np.logaddexp(-0.0023 * np.arange(90) + future, -10 + future[0]) - values
    assert np.ptp(gain) < 1e-12
    assert (1 - discount) * solution.values()["value"][0] == pytest.approx(gain[0], rel=1e-9)


def test_a_hundred_thousand_states_are_solved_without_a_dense_matrix():
    model = dynamic.BusEngine(100_000, 0.9999, increments=STEPS, scale=1e-6)
    solution = model.solve({"replacement_cost": 10, "maintenance": 2.0})
    values = solution.values()["value"].to_numpy()
    future = 0.9999 * sum(p * values[np.minimum(np.arange(100_000) + j, 99_999)] for j, p in enumerate(STEPS))
    np.testing.assert_allclose(np.logaddexp(-2e-6 * np.arange(100_000) + future, -10 + future[0]), values, atol=1e-9)


def test_the_long_run_of_a_cycle_and_of_separate_classes_follows_the_start():
    swap = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1.0]])
    solution = linear_model([swap, swap], 0.9).solve({"upkeep": 1, "cost": 1}, start=[0, 0, 0, 2])
    np.testing.assert_allclose(solution.stationary_distribution()["share"], [0.375, 0.375, 0.25], atol=1e-7)


def test_utility_may_be_undefined_where_an_action_is_unavailable():
    def utility(p, state):
        return machine_utility(p, state) | {"repair": -p["repair"] * jnp.log(state["wear"] - 1.0)}

    model = machine(utility=utility)
    found = model.log_likelihood(panel(machine().simulate(TRUTH, 20, 10)), TRUTH)
    assert np.isfinite(found.hessian).all(axis=None) and (np.diag(found.hessian) < 0).all()


def test_no_fixed_point_is_a_convergence_error():
    def utility(p, state):
        return machine_utility(p | {"upkeep": jnp.log(p["upkeep"])}, state)

    with pytest.raises(ConvergenceError, match="no finite solution"):
        machine(utility=utility).solve(TRUTH | {"upkeep": -1.0})


def test_an_edited_global_reaches_the_next_solve_and_is_caught_in_an_old_one():
    scale = [1.0]
    model = machine(utility=lambda p, state: machine_utility(p | {"upkeep": scale[0] * p["upkeep"]}, state))
    old = model.solve(TRUTH)
    scale[0] = 2.0
    values = value_iteration(*machine_arrays(TRUTH | {"upkeep": 2 * TRUTH["upkeep"]}), 0.9)[0]
    np.testing.assert_allclose(model.solve(TRUTH).values()["value"], values)
    with pytest.raises(ValueError, match="has changed"):
        old.values()


def test_a_fine_grid_is_grouped_and_a_chain_that_mixes_quickly_is_not():
    size, rows = 200**2, np.arange(4 * 200**2) // 4
    neighbours = np.clip(rows + np.tile([-200, -1, 1, 200], size), 0, size - 1)
    assert size / 100 < Aggregation.of(size, rows, neighbours).envelope.size < size / 10
    assert Aggregation.of(size, rows, np.random.default_rng(0).permutation(rows)) is None


@in_float64
def test_envelope_factors_solve_a_shuffled_band_with_a_full_column():
    rng, size = np.random.default_rng(0), 200
    rows = np.arange(4 * size) // 4
    columns = np.where(np.arange(rows.size) % 4 == 3, 77, np.clip(rows + np.arange(rows.size) % 4 - 1, 0, size - 1))
    shuffle = rng.permutation(size)
    rows, columns = shuffle[rows], shuffle[columns]
    ordering = cheapest_ordering(rows, columns, np.arange(size))
    assert ordering.entries < 8 * size
    envelope = jax.device_put(Envelope.of(ordering, rows, columns))

    @jax.jit
    def solve(entries, right):
        factors = envelope.factor(entries)
        return [factors.solve(envelope.steps, right, transposed=side) for side in (False, True)]

    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        rng = np.random.default_rng(seed)
        entries, right = 0.9999 * rng.dirichlet(np.ones(4), size).ravel(), rng.normal(size=size)
        matrix = np.eye(size) - sparse.csr_array((entries, (rows, columns)), (size, size))
        plain, transposed = map(np.asarray, solve(entries, right))
        np.testing.assert_allclose([matrix @ plain, matrix.T @ transposed], [right, right], atol=1e-8)

    check()
