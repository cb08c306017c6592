"""PC against causal-learn's skeletons, and against every equivalent graph found by brute force."""

from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed
from designs_helpers import assert_complete, reference_case, shared_table
from hypothesis import given, settings
from hypothesis import strategies as st

from structural import DataError, causal, datasets

TABLE = datasets.simulate_graph(8, 500, links=3)


@pytest.mark.parametrize("name", ["airfoil_alpha0.05", "sachs_alpha0.01", "sachs_alpha0.05", "sachs_log_alpha0.01"])
def test_reference(name):
    expected, table = reference_case(f"pc_{name}")["values"], shared_table(name.split("_")[0])
    with problems_allowed():
        graph = causal.discover(np.log(table) if "log" in name else table, alpha=float(name.split("alpha")[1]))
    assert graph.skeleton == sorted(map(tuple, expected["skeleton"]))
    for test in expected["fisher_z_p_values"]:
        assert graph.independence(test["x"], test["y"], test["given"]) == pytest.approx(test["p"], abs=1e-9)


def exact_sample(seed, count=6):
    """Rows whose sample correlations are exactly the population's, so that no test can err."""
    rng = np.random.default_rng(seed)
    slopes = np.triu(rng.random((count, count)) < 0.5, 1) * rng.uniform(0.4, 0.9, (count, count))
    shocks = np.linalg.qr(np.column_stack([np.ones(100), rng.normal(size=(100, count))]))[0][:, 1:]
    names = rng.permutation(list("abcdef"))
    table = pd.DataFrame(shocks @ np.linalg.inv(np.eye(count) - slopes), columns=names)
    return table, {(str(names[cause]), str(names[effect])) for cause, effect in np.argwhere(slopes)}


def colliders(arrows):
    pairs = combinations(sorted(arrows), 2)
    return {(a, b, c) for (a, b), (c, d) in pairs if b == d and not {(a, c), (c, a)} & arrows}


@settings(max_examples=60)
@given(st.integers(0, 9999), st.integers(0, 2))
def test_arrows_are_those_that_all_equivalent_graphs_share(seed, known):
    table, arrows = exact_sample(seed)
    required, wanted = sorted(arrows)[:known], colliders(arrows)
    graphs = {frozenset(tuple(sorted(pair, key=order.index)) for pair in arrows) for order in permutations("abcdef")}
    equivalent = [graph for graph in graphs if colliders(graph) == wanted and graph >= set(required)]
    found = causal.discover(table, alpha=1 - 1e-9, required=required)
    assert found.skeleton == sorted(tuple(sorted(pair)) for pair in arrows)
    assert set(found.directed) == frozenset.intersection(*equivalent)


@given(st.integers(0, 999))
def test_order_names_and_units_change_nothing(seed):
    table, rng = datasets.simulate_graph(10, 150, links=3, seed=seed), np.random.default_rng(seed)
    names = dict(zip(table.columns, rng.permutation(table.columns).tolist(), strict=True))
    moved = (
        (table * 10.0 ** rng.integers(-6, 6, 10) + 1).rename(columns=names).sample(frac=1, axis=1, random_state=seed)
    )
    with problems_allowed():
        first, second = causal.discover(table), causal.discover(moved.sample(frac=1, random_state=seed))
    assert {(names[a], names[b]) for a, b in first.directed} == set(second.directed)
    assert {frozenset((names[a], names[b])) for a, b in first.undirected} == set(map(frozenset, second.undirected))


def test_tiers_and_forbidden_links():
    table = datasets.simulate_graph(6, 20_000)
    arrows = sorted(table.attrs["arrows"])
    assert causal.discover(table, alpha=0.001, tiers=list(table.columns)).directed == arrows
    with problems_allowed():
        assert arrows[0] not in causal.discover(table, forbidden=[arrows[0], arrows[0][::-1]]).skeleton


def test_the_result_states_its_assumptions_and_converts(tmp_path):
    with problems_allowed():
        graph = assert_complete(causal.discover(TABLE, resamples=10), tmp_path)
    assert "hidden common cause" in repr(graph)
    assert "Assumed: No unmeasured variable" in graph.diagnostics()
    assert graph.summary()["link_share"].median() > 0.8
    both_ways = graph.undirected + [pair[::-1] for pair in graph.undirected]
    assert sorted(graph.to_networkx().edges) == sorted(graph.directed + both_ways)


def test_independent_columns_give_an_empty_graph(tmp_path):
    graph = causal.discover(datasets.simulate_graph(3, links=0), alpha=1e-4)
    assert assert_complete(graph, tmp_path).skeleton == []


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"total": TABLE["v1"] + 2 * TABLE["v4"]}, {}, "The columns 'total', 'v1', 'v4' are collinear"),
        ({"one": 1}, {}, "'one' are the same in every row"),
        ({"kind": np.resize(["a", "b", "c"], 500)}, {}, "'kind' hold more than two labels"),
        ({"v1": TABLE["v1"].shift()}, {}, "'v1' is missing"),
        ({}, {"alpha": 5}, "alpha= is a probability"),
        ({}, {"columns": ["v1"]}, "needs two columns"),
        ({}, {"required": [("v1", "v2"), ("v2", "v1")]}, "form a cycle"),
        ({}, {"required": [("v1", "v0")], "tiers": [["v0"], ["v1"]]}, "ruled out"),
        ({}, {"forbidden": ("v1", "v2")}, "list of .cause, effect. pairs"),
        ({}, {"tiers": [["w0"]]}, "names the column 'w0'"),
    ],
)
def test_bad_input(changes, options, message):
    with pytest.raises(DataError, match=message):
        causal.discover(TABLE.assign(**changes), **options)
