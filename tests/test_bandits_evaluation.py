"""Off-policy evaluation, against a peer's figures, closed forms and simulated truth."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed, shared_file
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from statsmodels.stats.proportion import proportion_confint

import structural
from structural import DataError, StructuralWarning, bandits, causal, policy
from structural.scores import logged
from structural.tables.logs import Assignments

WORLD = bandits.LinearEnvironment(["a", "b", "c"], 2, coefficients=[[1, 0], [0, 1], [0, 0]])


def experiment(seed, rows=1000):
    """A fixed policy. Always 'a' is worth 1, always 'b' 0, and 'a' where x is positive 0.5 + 1 / sqrt(2 pi)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    chance = np.where(x > 0.5, 0.25, 0.6)
    first = rng.random(rows) < chance
    columns = {"x": x, "arm": np.where(first, "a", "b"), "propensity": np.where(first, chance, 1 - chance)}
    return pd.DataFrame(columns | {"reward": rng.normal(first * (x + x**2))})


def rule(rows):
    return np.where(rows["x"] > 0, "a", "b")


@pytest.fixture(scope="module")
def agent():
    agent, rounds = bandits.LinTS(WORLD.arms, 2, floor=0.05), WORLD.sample(1500)
    for x, rewards in zip(rounds.contexts, rounds.rewards, strict=True):
        decision = agent.choose(x)
        agent.update(decision, rewards[agent.labels.index(decision.arm)])
    return agent


@pytest.mark.parametrize("name", ["ope_uniform_on_bts", "ope_btsfreq_on_random", "ope_contextual_on_bts"])
def test_the_estimators_match_the_peer(name):
    case = next(case for case in json.loads(shared_file("reference/dynamic.json").read_text()) if case["id"] == name)
    table = pd.read_csv(shared_file(case["data"]))
    own = table["policy"] == name.rpartition("_")[2]
    log, other = table[own], table[~own]
    clicks = other.groupby("item_id")["click"]
    if "btsfreq" in name:
        target = pd.crosstab(other["position"], other["item_id"], normalize="index").loc[log["position"]].to_numpy()
    elif "contextual" in name:
        target = ((np.arange(80) + log[["user_feature_1"]].to_numpy()) % 4 == 0) / 20
    else:
        target = dict.fromkeys(range(80), 1 / 80)
    roles = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    with problems_allowed():
        value = policy.evaluate(log, target, **roles, predictions=(clicks.sum() + 1) / (clicks.size() + 250))
    found = dict(zip(("dm", "ipw", "snipw", "dr"), value.values, strict=True))
    found |= {"ipw_se": value.summary().loc["ipw", "std_error"], "ess": value.effective_sample_size}
    found |= {"mean_weight": value.weights.mean(), "max_weight": value.weights.max()}
    assert found == pytest.approx(case["values"], rel=1e-10)
    ipw = value.summary().loc["ipw"]
    assert (
        ipw["lower"] < ipw["estimate"] - ipw["std_error"]
        and ipw["upper"] < ipw["estimate"] + 2 * ipw["std_error"] + 5 / ipw["ess"]
    )


def test_every_estimator_covers_on_a_fixed_log_with_a_wrong_model():
    truth, covered = 0.5 + (2 * np.pi) ** -0.5, []
    for seed in range(150):
        log = experiment(seed)
        lower, upper = policy.evaluate(log, rule, predictions={"a": "x", "b": 0.0}).interval()
        covered.append((lower < truth) & (truth < upper))
    direct, *others = np.mean(covered, axis=0)
    assert direct > 0.9 and all(0.9 < share < 0.99 for share in others)


def test_a_self_normalised_interval_treats_its_denominator_as_random():
    log = experiment(0)
    near, far = (policy.evaluate(rows, "a").summary() for rows in (log, log.assign(reward=log["reward"] + 1000)))
    assert far.loc["self_normalised", "std_error"] == pytest.approx(near.loc["self_normalised", "std_error"])
    assert far.loc["ipw", "std_error"] > 100 * near.loc["ipw", "std_error"]


def test_rare_events_get_an_interval_like_wilsons():
    log = pd.DataFrame({"arm": "a", "reward": np.arange(2000) < 6})
    lower, upper = policy.evaluate(log, "a", propensity=1.0, methods="self_normalised").interval()
    np.testing.assert_allclose([*lower, *upper], proportion_confint(6, 2000, method="wilson"), rtol=0.01)


def test_an_arm_without_events_keeps_an_interval_and_so_does_its_contrast():
    log = pd.DataFrame({"arm": np.tile(["a", "b"], 200), "reward": np.arange(400) % 40 == 1})
    with pytest.warns(StructuralWarning, match="too few events"):
        values = policy.arm_values(log, propensity=0.5)
    wilson = proportion_confint(np.array([0, 10]), 200, method="wilson")
    np.testing.assert_allclose(values.interval(), wilson, atol=0.003)
    newcombe = 0.05 - np.hypot(0.05 - wilson[0][1], wilson[1][0])
    assert values.contrast({"b": 1, "a": -1}).interval()[0] == pytest.approx(newcombe, abs=0.002)
    assert policy.evaluate(log, "b", baseline="a", propensity=0.5).interval()[0][-1] == pytest.approx(
        newcombe, abs=0.002
    )


def test_a_model_narrows_the_interval_and_clusters_widen_it():
    log = experiment(1, 3000).assign(square=lambda rows: rows["x"] ** 2)
    bare, modelled = policy.evaluate(log, "a"), policy.evaluate(log, "a", covariates=["x", "square"])
    assert abs(modelled.estimate - 1) < 3 * modelled.std_error < 2.4 * bare.std_error
    copies = policy.evaluate(pd.concat([log.assign(user=log.index)] * 4, ignore_index=True), "a", cluster="user")
    assert copies.std_error == pytest.approx(bare.std_error, rel=0.01)


def test_a_gain_is_the_difference_of_two_values():
    log = experiment(2)
    values = [policy.evaluate(log, target).values for target in (rule, "b")]
    np.testing.assert_allclose(policy.evaluate(log, rule, baseline="b").values, values[0] - values[1])


def test_every_way_to_give_a_policy_agrees():
    log = experiment(3).assign(wanted=rule).set_axis(np.arange(1000) * 7)
    table = pd.get_dummies(log["wanted"]) * 1.0
    ways = ["wanted", log["wanted"][::-1], rule(log), table[["b", "a"]][::-1], table.to_numpy(), dict(table)]
    for way in ways:
        np.testing.assert_allclose(policy.evaluate(log, way).values, policy.evaluate(log, rule).values)


def test_adaptive_intervals_cover_where_plain_means_do_not():
    runs = bandits.simulate(
        bandits.GaussianTS(3), bandits.FixedArms([0, 0, 0], 1.0), steps=2000, runs=400, keep_logs=True
    )
    adaptive, plain = [], []
    for run in range(400):
        log = runs.log(run=run)
        with problems_allowed():
            lower, upper = policy.arm_values(log).interval()
        seen = [log["reward"].to_numpy()[log["arm"].to_numpy() == arm] for arm in range(3)]
        adaptive.append(lower * upper < 0)
        plain.append([abs(own.mean()) < 1.96 * own.std(ddof=1) / np.sqrt(len(own)) for own in seen])
    assert np.mean(plain) < 0.93 < np.mean(adaptive) < 0.97


def test_predictions_use_only_earlier_rows():
    rng = np.random.default_rng(0)
    log = Assignments((0, 1), rng.integers(2, size=300), np.full(300, 0.5), None)
    features, reward = rng.normal(size=(300, 2)), rng.normal(size=300)
    before, after = (logged.running_predictions(log, y, features) for y in (reward, reward + (np.arange(300) >= 200)))
    np.testing.assert_array_equal(before[:201], after[:201])
    assert (before[-1] != after[-1]).all()


@given(st.integers(0, 99), st.sampled_from([1e-6, -3.0, 1e6]))
def test_row_order_and_units_do_not_matter(agent, seed, scale):
    log = agent.log.sample(frac=1, random_state=seed)
    changed, plain = policy.arm_values(log.assign(reward=scale * (log["reward"] + 50))), policy.arm_values(agent.log)
    np.testing.assert_allclose(np.sort(np.array(changed.interval()) / scale - 50, axis=0), plain.interval(), atol=1e-8)


def test_aipw_recognises_a_log_after_a_file_or_a_selection(agent, tmp_path):
    agent.log.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    roles = {"outcome": "reward", "treatment": "arm", "covariates": ["x0", "x1"], "control": "c"}
    effect = causal.aipw(pd.read_csv(tmp_path / "log.csv"), **roles)
    gap = policy.arm_values(agent.log).contrast({"b": 1, "c": -1})
    np.testing.assert_allclose(effect.summary().loc["arm[b]"], gap.summary().iloc[0])
    assert (effect.summary()["lower"] * effect.summary()["upper"] < 0).all()
    assert "adaptive" in causal.aipw(agent.log[["x0", "x1", "arm", "reward", "propensity"]], **roles).title
    with pytest.raises(DataError, match="bandit's log"):
        causal.double_selection(agent.log, **roles)


def test_a_tree_and_an_agent_are_judged_on_later_rows(agent):
    early, late = agent.log[:750], agent.log[750:]
    tree = policy.PolicyTree(depth=1).fit(early[["x0", "x1"]], policy.action_scores(early))
    fresh, rounds = bandits.LinUCB(WORLD.arms, 2).warm_start(early), WORLD.sample(20_000)
    contexts = pd.DataFrame(rounds.contexts, columns=["x0", "x1"])
    for target, chosen in ((tree, tree.assign(contexts)), (fresh, fresh.probabilities(contexts).idxmax(axis=1))):
        truth = rounds.means[np.arange(20_000), chosen.map(WORLD.arms.index)].mean()
        value = policy.evaluate(late, target)
        assert value.names == ("adaptive",) and abs(value.estimate - truth) < 3 * value.std_error < 0.5


def test_a_policy_learned_from_a_log_is_judged_net_of_costs_on_later_rows(agent, tmp_path):
    roles = {"outcome": "reward", "treatment": "arm", "covariates": ["x0", "x1"], "control": "c"}
    learned = policy.learn(agent.log, **roles, depth=1, costs={"a": 0.1})
    rounds = WORLD.sample(20_000)
    chosen = learned.assign(pd.DataFrame(rounds.contexts, columns=["x0", "x1"])).map(WORLD.arms.index)
    truth = (rounds.means - [0.1, 0, 0])[np.arange(20_000), chosen].mean()
    assert agent.log["decision"][learned.held_out].min() == 750
    assert (np.abs(learned.values[:4] - truth - [0, 0, 0.1, 0]) < 3 * learned.std_errors[:4]).all()
    dearer = policy.learn(agent.log, **roles, depth=1, costs={"a": 1.1, "b": 1, "c": 1})
    np.testing.assert_allclose(dearer.values, learned.values - [1, 0, 0, 0, 0])
    structural.save(learned, tmp_path / "learned")
    pd.testing.assert_frame_equal(structural.load(tmp_path / "learned").leaves(), learned.leaves())


def test_a_value_is_a_result(agent, tmp_path):
    values = policy.arm_values(agent.log)
    structural.save(values, tmp_path / "values")
    pd.testing.assert_frame_equal(structural.load(tmp_path / "values").summary(), values.summary())
    np.testing.assert_allclose(np.quantile(values.draws(40_000), [0.025, 0.975], axis=0), values.interval(), atol=0.01)
    assert np.abs(values.summary(1 - values.p_value).iloc[0][["lower", "upper"]]).min() < 1e-9
    assert values.idata["posterior"]["estimate"].shape == (4, 1000, 3)
    pyplot.close(values.plot())


def test_actions_that_the_log_never_could_take_are_named(agent):
    certain = bandits.simulate(bandits.LinUCB(WORLD.arms, 2), WORLD, steps=300, runs=2, keep_logs=True).log()
    with pytest.raises(DataError, match="never could"):
        policy.evaluate(certain, "a")
    with pytest.raises(DataError, match="never could"):
        causal.aipw(certain, outcome="reward", treatment="arm")
    with pytest.warns(StructuralWarning, match=r"In 2% of its decisions.*'new'"):
        policy.evaluate(agent.log, {"a": 0.98, "new": 0.02})
    log = experiment(0).assign(arm=lambda rows: rows["arm"].where(rows["x"] < 0.5, "b"))
    with pytest.warns(StructuralWarning, match="never could"):
        policy.evaluate(log.assign(propensity=log["propensity"].where(log["x"] < 0.5, 1.0)), "a")


def test_missing_decisions_warn(agent):
    with pytest.warns(StructuralWarning, match="missing from the log"):
        policy.arm_values(agent.log.query("reward > -1"))


def test_an_unmarked_adaptive_log_and_fixed_log_methods_warn(agent):
    log = bandits.simulate(bandits.GaussianTS(3), bandits.FixedArms([0, 0, 0.3], 1.0), runs=2, keep_logs=True).log()
    with pytest.warns(StructuralWarning, match="adaptive=True"):
        policy.evaluate({name: log[name].to_numpy() for name in ("arm", "reward", "propensity")}, 2)
    with pytest.warns(StructuralWarning, match="too narrow"):
        policy.evaluate(agent.log, "a", methods=["ipw", "adaptive"])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda agent: policy.evaluate(experiment(0).assign(propensity=0.0), "a"), "above 0"),
        (lambda agent: policy.evaluate(agent.log.assign(propensity=0.0), "a"), "above 0"),
        (lambda agent: policy.evaluate(agent.log.assign(reward=np.nan), "a"), "missing"),
        (lambda agent: policy.evaluate(agent.log, "z"), "never took"),
        (lambda agent: policy.evaluate(agent.log, {"a": 0.5, "b": 0.6}), "sum to 1"),
        (lambda agent: policy.evaluate(agent.log, ["a", "b"]), "2 rows"),
        (lambda agent: policy.evaluate(agent.log, agent), "these very rows"),
        (
            lambda agent: policy.evaluate(agent.log[900:], bandits.LinUCB(WORLD.arms, 2).warm_start(agent.log)),
            "very rows",
        ),
        (
            lambda agent: policy.evaluate(
                agent.log, policy.PolicyTree(1).fit(agent.log[["x0"]], policy.action_scores(agent.log))
            ),
            "very rows",
        ),
        (lambda agent: policy.arm_values(pd.concat([agent.log[:500], agent.log])), "repeat an earlier row"),
        (lambda agent: policy.evaluate(agent.log, "a", baseline="a"), "act alike"),
        (lambda agent: policy.arm_values(agent.log.query("arm != 'c'")), "Keep every row"),
        (lambda agent: policy.action_scores(agent.log.query("arm != 'c'")), "Keep every row"),
        (lambda agent: policy.evaluate(experiment(0), "a", methods="adaptive"), "order"),
        (lambda agent: causal.aipw(agent.log, outcome="reward", treatment="arm", estimand="att"), "only the average"),
    ],
)
def test_bad_input_is_refused(agent, call, words):
    with pytest.raises(DataError, match=words):
        call(agent)
