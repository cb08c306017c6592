"""Policy trees against brute force and policytree's rewards, and policy learning against simulated truth."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import structural
from structural import DataError, policy
from structural.datasets import simulate_effects

COVARIATES = [f"x{k}" for k in range(10)]


def brute_force(x, scores, depth, min_leaf=1, budget=None):
    """The best total score, by listing every tree's reward for each number of rows treated."""

    @functools.cache
    def rewards(rows, depth):
        inside, best = np.array(rows), {}
        options = [(len(rows) * (a > 0 and budget is not None), s) for a, s in enumerate(scores[inside].sum(axis=0))]
        for column in x[inside].T if depth else ():
            sides = [
                np.isnan(column) * (missing > 0) | (column <= cut) for cut in (-np.inf, *column) for missing in (0, 1)
            ]
            for left in {tuple(side) for side in sides if min_leaf <= side.sum() <= len(rows) - min_leaf}:
                halves = (rewards(tuple(inside[np.array(left) == side]), depth - 1).items() for side in (True, False))
                options += [(a + b, r + s) for (a, r), (b, s) in itertools.product(*halves)]
        for used, reward in options:
            best[used] = max(reward, best.get(used, -np.inf))
        return best

    return max(r for used, r in rewards(tuple(range(len(x))), depth).items() if used <= (budget or 0) * len(x) + 1e-9)


def small_problem(seed, rows, actions=3):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.integers(3, size=rows), rng.integers(7, size=rows), rng.random(rows)]
    scores = rng.normal(size=(rows, actions)) if seed % 2 else 1.0 * rng.integers(-2, 3, size=(rows, actions))
    return x, scores


def fitted(x, scores, depth, **options):
    features = pd.DataFrame(x).add_prefix("x")
    tree = policy.PolicyTree(depth, **options).fit(features, pd.DataFrame(scores))
    actions = tree.assign(features).to_numpy()
    assert scores[np.arange(len(x)), actions].sum() == pytest.approx(tree.reward)
    return tree, actions


@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), depth=st.integers(1, 3), min_leaf=st.sampled_from([1, 1, 2, 3, 5]))
def test_the_search_equals_brute_force_with_ties_and_a_minimum_leaf(seed, depth, min_leaf):
    x, scores = small_problem(seed, 18 if depth == 3 else 30)
    tree, _ = fitted(x, scores, depth, min_leaf=min_leaf)
    assert tree.reward == pytest.approx(brute_force(x, scores, depth, min_leaf))
    assert tree.summary()["rows"].min() >= min_leaf


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), depth=st.integers(1, 2), min_leaf=st.integers(1, 4), budget=st.floats(0, 1))
def test_a_budget_is_kept_and_spent_as_brute_force_would(seed, depth, min_leaf, budget):
    x, scores = small_problem(seed, 24, 2 + seed % 3 % 2)
    scores[:, 1:] += 1
    tree, actions = fitted(x, scores, depth, min_leaf=min_leaf, budget=budget)
    assert np.mean(actions > 0) <= budget + 1e-9
    assert tree.reward == pytest.approx(brute_force(x, scores, depth, min_leaf, budget))


@given(seed=st.integers(0, 10**6))
def test_missing_values_go_to_the_better_side(seed):
    x, scores = small_problem(seed, 25)
    x[::4, 1] = np.nan
    assert fitted(x[:, 1:], scores, 2)[0].reward == pytest.approx(brute_force(x[:, 1:], scores, 2))


def policy_scores(rows, features):
    rng = np.random.default_rng([0, rows, features])
    x = rng.random((rows, features))
    means = np.c_[np.zeros(rows), x[:, 0] + x[:, 1] - 1, np.sin(2 * np.pi * x[:, 2]) * x[:, 0]]
    return x, means + 2 * rng.normal(size=means.shape)


@pytest.mark.parametrize(
    ("rows", "features", "depth", "reward"), [(10_000, 10, 2, 2836.784379), (300, 5, 3, 214.582138)]
)
def test_rewards_equal_policytrees(rows, features, depth, reward):
    assert fitted(*policy_scores(rows, features), depth)[0].reward == pytest.approx(reward, abs=1e-6)


def test_looking_ahead_never_loses_and_keeps_a_weighted_budget():
    x, scores = policy_scores(300, 5)
    rewards = [fitted(x, scores, 2)[0], fitted(x, scores, 3, lookahead=2)[0], fitted(x, scores, 5)[0]]
    assert rewards[0].reward < rewards[1].reward < rewards[2].reward
    assert "a better tree may exist" in rewards[2].diagnostics()
    features, weights = pd.DataFrame(x), 0.2 + 3 * x[:, 0]
    tree = policy.PolicyTree(4, budget=0.3).fit(features, pd.DataFrame(scores + np.array([0, 3, 3])), weights=weights)
    assert 0.27 < np.average(tree.assign(features) > 0, weights=weights) <= 0.3


@given(seed=st.integers(0, 10**6))
def test_row_order_and_units_change_nothing(seed):
    x, scores = small_problem(seed, 60)
    order = np.random.default_rng(seed).permutation(60)
    np.testing.assert_array_equal(fitted(np.exp(x[order]), 8 * scores[order], 2)[1], fitted(x, scores, 2)[1][order])


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(0)
    features = pd.DataFrame({"city": rng.choice(["Oslo", "$x$", "<b>"], 200), "age": rng.integers(20, 60, 200)})
    return features, pd.DataFrame({"coupon": 1.0 + 2 * ((features.city == "<b>") & (features.age > 40)), "none": 0.0})


def test_costs_labels_printing_and_saving(shop, tmp_path):
    features, scores = shop
    tree = policy.PolicyTree(2, costs={"coupon": 2}, control="none").fit(features, scores)
    assert tree.assign(features).eq("coupon").equals(scores["coupon"] > 2)
    assert "city is '<b>'" in repr(tree) and "age <= 40.5" in repr(tree) and "<b>'" not in tree._repr_html_()
    assert tree.evaluate(features, scores).estimate == pytest.approx(np.mean(scores["coupon"] > 2))
    tree.plot().canvas.draw()
    structural.save(tree, tmp_path / "tree")
    assert structural.load(tmp_path / "tree").assign(features).equals(tree.assign(features))
    assert policy.PolicyTree(3).fit(features, scores).summary().index.tolist() == ["everyone"]


def test_bad_input_is_named(shop):
    features, scores = shop
    tree = policy.PolicyTree(1).fit(features, scores)
    for call, words in [
        (lambda: tree.assign(features[["age"]]), "lacks the covariates 'city'"),
        (lambda: tree.assign(features[["age", "city"]]), "not in the order"),
        (lambda: tree.assign(features.assign(city="Rome")), "'Rome'.*never saw"),
        (lambda: policy.PolicyTree().fit(features, scores.assign(none=np.inf)), "'none' is missing or infinite"),
        (lambda: policy.PolicyTree().fit(features, scores[::-1]), "indexed differently"),
        (lambda: policy.PolicyTree().fit(features, scores[["none"]]), "two or more actions"),
        (lambda: policy.PolicyTree(min_leaf=101).fit(features, scores), "too few rows"),
        (lambda: policy.PolicyTree(budget=30), "between 0 and 1"),
        (lambda: fitted(*policy_scores(50_000, 30), 3), r"about [\d.,]+ hours. Pass lookahead=2"),
    ]:
        with pytest.raises(DataError, match=words):
            call()


@pytest.mark.parametrize(
    ("design", "options"),
    [
        ("confounded", {"costs": 2.8}),
        ("confounded", {"costs": 2.8, "method": "ipw", "propensity": "propensity"}),
        ("confounded", {"costs": 2.8, "method": "cate", "budget": 0.3}),
        ("instrument", {"costs": 1.0, "instrument": "z"}),
    ],
)
def test_a_learned_policy_gains_what_its_interval_says(design, options, tmp_path):
    table, new = simulate_effects(design=design, seed=2), simulate_effects(design=design, rows=50_000, seed=1)
    roles = {"outcome": "y", "treatment": "w", "covariates": COVARIATES, "features": ["x1", "x0", "x5"]}
    learned = policy.learn(table, **roles, trees=200, **options)
    net, gain = new["effect"] - options["costs"], learned.summary(0.99).loc["gain over always 0"]
    true_gain = np.mean(net * learned.assign(new))
    assert gain["lower"] < true_gain < gain["upper"]
    assert true_gain > 0.5 * np.maximum(net, 0).mean()
    assert learned.assign(new).mean() < options.get("budget", 1) + 0.04
    structural.save(learned, tmp_path / "policy")
    assert structural.load(tmp_path / "policy").leaves().equals(learned.leaves())


def test_held_out_outcomes_do_not_choose_the_tree():
    table, roles = simulate_effects(), {"outcome": "y", "treatment": "w", "covariates": COVARIATES}
    first = policy.learn(table, **roles, trees=100, costs=2.8, method="cate")
    table.loc[first.held_out, "y"] *= -1
    second = policy.learn(table, **roles, trees=100, costs=2.8, method="cate")
    assert second.tree.rule == first.tree.rule and second.estimate != first.estimate
