"""Live agents, against closed forms, brute force and a peer's counts."""

import copy
import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pandas as pd
import pytest
from conftest import shared_file
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy import integrate, optimize, special, stats
from sklearn.datasets import load_digits

import structural
from structural import DataError, bandits
from structural.bandits import chances, regression

AGENTS = {
    "LinTS": lambda **options: bandits.LinTS(3, 2, **options),
    "BLTS": lambda **options: bandits.LinTS(3, 2, balanced=True, **options),
    "LinUCB": lambda **options: bandits.LinUCB(3, 2, **options),
    "BLUCB": lambda **options: bandits.LinUCB(3, 2, balanced=True, **{"floor": 0.05} | options),
    "LogisticTS": lambda **options: bandits.LogisticTS(3, 2, **options),
    "BernoulliTS": lambda **options: bandits.BernoulliTS(3, **options),
    "GaussianTS": lambda **options: bandits.GaussianTS(3, **options),
}
WORLD = bandits.LinearEnvironment(3, 2, binary=True).sample(1500)
every_agent = pytest.mark.parametrize("make", AGENTS.values(), ids=AGENTS)


def contexts_for(agent):
    return WORLD.contexts[:, : len(agent.layout.names)]


def play(agent, start, stop, rewards=WORLD.rewards):
    for x, row in zip(contexts_for(agent)[start:stop], rewards[start:stop], strict=True):
        decision = agent.choose(x)
        agent.update(decision, row[agent.labels.index(decision.arm)])
    return agent


def test_linucb_makes_the_peers_mistakes_on_digits():
    cases = json.loads(shared_file("reference/dynamic.json").read_text())
    expected = next(case for case in cases if case["id"] == "linucb_digits")["values"]
    pixels, labels = load_digits(return_X_y=True)
    contexts = np.c_[np.ones(len(pixels)), pixels / 16]
    for alpha in (0.25, 1):
        for seed, mistakes in enumerate(expected[f"alpha={alpha}"]):
            agent = bandits.LinUCB(arms=10, features=65, alpha=alpha)
            for row in np.random.default_rng(seed).permutation(len(labels)):
                decision = agent.choose(contexts[row])
                agent.update(decision, decision.arm == labels[row])
            assert (agent.log["reward"] == 0).sum() == mistakes


@given(st.integers(0, 999), st.sampled_from([2, 3, 10, 40]), st.sampled_from([0.1, 1.0, 3.0]))
def test_the_chance_of_being_best_matches_a_fine_integral(seed, arms, variety):
    rng = np.random.default_rng(seed)
    mean, spread = rng.normal(size=arms), np.exp(variety * rng.normal(size=arms))
    grid = np.sort((mean[:, None] + spread[:, None] * np.linspace(-6, 6, 200)).ravel())
    below = stats.norm.cdf(grid, mean[:, None], spread[:, None]) + 1e-300
    expected = integrate.trapezoid(below.prod(axis=0) / below, below)
    np.testing.assert_allclose(chances.best_of_normals(mean, spread, None), expected, atol=0.002)


@pytest.mark.parametrize(
    "shapes",
    [[(1, 1), (5, 2), (300, 200)], [(1, 100), (1, 3000), (20, 9000)], [(0.5, 0.5), (0.5, 10)], [(1e6, 1e8), (1, 50)]],
)
def test_the_chance_of_being_the_best_beta_matches_draws(shapes):
    successes, failures = np.array(shapes, float).T
    winners = np.random.default_rng(0).beta(successes, failures, (400_000, len(shapes))).argmax(axis=1)
    np.testing.assert_allclose(chances.best_of_betas(successes, failures, None), np.bincount(winners) / 4e5, atol=0.003)


@every_agent
def test_propensities_are_the_frequencies_of_repeated_choices(make):
    agent = play(make(), 0, 30)
    decisions = agent.choose_batch(np.repeat(contexts_for(agent)[:1], 10_000, axis=0))
    probabilities, arms = decisions[0].probabilities, np.array([decision.arm for decision in decisions])
    errors = np.sqrt(probabilities * (1 - probabilities) / len(arms))
    assert (np.abs(np.bincount(arms, minlength=3) / len(arms) - probabilities) <= 4 * errors + 1e-12).all()
    np.testing.assert_allclose([decision.propensity for decision in decisions], probabilities[arms])


def test_thompson_probabilities_are_those_of_sampling_the_reported_posterior():
    agent = play(bandits.LinTS(["c", "a", "b"], 2, balanced=True, floor=0, intercept=False), 0, 40)
    draws = agent.idata["posterior"]["coefficient"]
    winners = (draws.to_numpy() @ [0.3, -1.0]).argmax(axis=-1).ravel()
    probabilities = agent.probabilities([[0.3, -1.0]])
    assert list(probabilities.columns) == list(draws["arm"].to_numpy()) == ["c", "a", "b"]
    np.testing.assert_allclose(probabilities.iloc[0], np.bincount(winners, minlength=3) / winners.size, atol=0.025)


@every_agent
def test_probabilities_respect_the_floor_and_availability_from_the_first_step(make):
    agent, rng = make(floor=0.1), np.random.default_rng(0)
    for step, x in enumerate(contexts_for(agent)[:100]):
        offered = (rng.random(3) < 0.6) | (np.arange(3) == step % 3)
        decision = agent.choose(x * (step > 0), available=offered if step % 2 else np.flatnonzero(offered))
        assert decision.probabilities.sum() == pytest.approx(1)
        assert (decision.probabilities[offered] >= 0.1 - 1e-12).all() and not decision.probabilities[~offered].any()
        assert offered[decision.arm] and decision.propensity == decision.probabilities[decision.arm]
        agent.update(decision, WORLD.rewards[step, decision.arm])


@pytest.mark.parametrize("balanced", [False, True])
def test_the_posterior_is_weighted_ridge_regression(balanced):
    agent = play(bandits.LinTS(3, 2, balanced=balanced, clip=0.2, ridge=3.0, noise=0.5, intercept=False), 0, 300)
    for arm, rows in agent.log.groupby("arm"):
        x = rows[["x0", "x1"]].to_numpy()
        weights = 1 / np.maximum(rows["propensity"].to_numpy(), 0.2 if balanced else 1)
        inverse = np.linalg.inv(3 * np.eye(2) + x.T * weights @ x)
        np.testing.assert_allclose(agent.summary().loc[arm, "estimate"], inverse @ (x.T * weights @ rows["reward"]))
        np.testing.assert_allclose(agent.covariance(arm), 0.25 * inverse * (weights @ weights) / weights.sum())


def test_linucb_spreads_its_first_batch_over_the_arms():
    assert [decision.arm for decision in bandits.LinUCB(4).choose_batch(100)] == [0, 1, 2, 3] * 25


def test_choices_are_independent_of_a_generator_with_the_same_seed():
    arms = [decision.arm for decision in bandits.BernoulliTS(2, seed=0).choose_batch(2000)]
    assert abs(np.corrcoef(arms, np.random.default_rng(0).random(2000))[0, 1]) < 0.1


def test_an_unplayed_arm_starts_at_the_prior():
    np.testing.assert_allclose(bandits.LinUCB(3, 2, ridge=4.0, alpha=1).covariance(1), np.eye(2) / 4)


@pytest.mark.parametrize("kind", [bandits.LinTS, bandits.LinUCB, bandits.LogisticTS])
def test_alpha_of_zero_is_greedy(kind):
    agent = kind(3, 2, alpha=0).warm_start(play(bandits.LinTS(3, 2), 0, 60).log)
    best = agent.predict(WORLD.contexts[:50])["estimate"].unstack().idxmax(axis=1)
    assert [(d.arm, d.propensity) for d in agent.choose_batch(WORLD.contexts[:50])] == [(arm, 1) for arm in best]


def test_an_empty_context_is_an_ordinary_bandit():
    rewards = 1000 + np.random.default_rng(0).normal([0, 0.1, 0.2], 2, (600, 3))
    agent = play(bandits.LinTS(3, 0, floor=0.2), 0, 600, rewards)
    seen = agent.log.groupby("arm")["reward"]
    np.testing.assert_allclose(agent.summary()["estimate"], seen.mean())
    np.testing.assert_allclose(agent.summary()["std_error"], seen.sem(), rtol=0.15)
    pd.testing.assert_frame_equal(play(bandits.GaussianTS(3, floor=0.2), 0, 600, rewards).log, agent.log)


def test_the_beta_posterior_counts_successes():
    agent = play(bandits.BernoulliTS(3, prior=(2, 5)), 0, 200)
    seen = agent.log.groupby("arm")["reward"]
    exact = stats.beta(2 + seen.sum(), 5 + seen.size() - seen.sum())
    np.testing.assert_allclose(agent.summary(0.9), np.c_[exact.mean(), exact.std(), exact.ppf(0.05), exact.ppf(0.95)])


def test_the_logistic_posterior_is_near_the_batch_fit():
    agent = play(bandits.LogisticTS(3, 2, floor=1 / 3, intercept=False), 0, 1500)
    for arm, rows in agent.log.groupby("arm"):
        x = rows[["x0", "x1"]].to_numpy()
        mode = optimize.fsolve(lambda b, x, y: b - x.T @ (y - special.expit(x @ b)), [0, 0], (x, rows["reward"]))
        errors = np.sqrt(np.diag(np.linalg.inv(np.eye(2) + x.T * stats.logistic.pdf(x @ mode) @ x)))
        assert (np.abs(agent.summary().loc[arm, "estimate"] - mode) < 0.3 * errors).all()
        np.testing.assert_allclose(agent.summary().loc[arm, "std_error"], errors, rtol=0.1)


def test_estimated_propensities_approach_a_true_multinomial_logit():
    rng, block = np.random.default_rng(0), regression.prior_block(np.ones(3), 3)
    contexts = rng.normal(size=(3000, 2))
    index = contexts @ [[1, 0, -1], [0, 1, 0]] + [0.5, 0, 0]
    arms, estimates = (index + rng.gumbel(size=index.shape)).argmax(axis=1), []
    for x, arm in zip(contexts, arms, strict=True):
        block, chance = regression.learn_assignment(block, x, arm)
        estimates.append(chance)
    truth = np.exp(index[np.arange(3000), arms]) / np.exp(index).sum(axis=1)
    assert np.abs(estimates - truth)[-500:].mean() < 0.03


@pytest.mark.parametrize("name", ["LinTS", "BLTS", "LinUCB", "BLUCB", "GaussianTS"])
def test_the_rewards_units_change_no_decision(name):
    rewards = np.random.default_rng(0).normal(WORLD.means)
    cents, dollars = (play(AGENTS[name](), 0, 200, scale * rewards).log for scale in (100, 1))
    pd.testing.assert_frame_equal(cents.drop(columns="reward"), dollars.drop(columns="reward"), atol=1e-6)


@every_agent
def test_updating_in_pieces_equals_one_fit(make):
    agent = play(make(), 0, 120)
    whole, pieces = make().warm_start(agent.log), make().warm_start(agent.log[:50]).warm_start(agent.log[50:])
    pd.testing.assert_frame_equal(whole.summary(), agent.summary())
    pd.testing.assert_frame_equal(pieces.summary(), agent.summary())


def test_a_long_ill_conditioned_history_stays_accurate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200_000, 1)) + rng.normal(size=(200_000, 2)) * 1e-4 + 1000
    log = pd.DataFrame(x, columns=["x0", "x1"]).assign(arm=0, reward=x @ [2, -1] + rng.normal(size=len(x)))
    exact = np.linalg.lstsq(np.r_[x, 1e-3 * np.eye(2)], np.r_[log["reward"], 0, 0])[0]
    own = bandits.LinTS(3, 2, ridge=1e-6, intercept=False).warm_start(log).summary().loc[0]
    assert (np.abs(own["estimate"] - exact) < 1e-4 * own["std_error"]).all()


@every_agent
def test_a_batch_equals_single_calls(make):
    single, batched = play(make(), 0, 2), play(make(), 0, 2)
    contexts, rewards = contexts_for(single)[:40], WORLD.rewards[:40, 0]
    ones, many = [single.choose(x) for x in contexts], batched.choose_batch(contexts)
    for decision, reward in zip(ones, rewards, strict=True):
        single.update(decision, reward)
    batched.update_batch(many, rewards)
    pd.testing.assert_frame_equal(batched.log, single.log)
    pd.testing.assert_frame_equal(batched.summary(), single.summary())


@given(st.permutations(range(12)))
def test_the_order_of_rewards_does_not_matter(order):
    agents = [play(AGENTS["BLTS"](), 0, 10) for _ in range(2)]
    for agent, rows in zip(agents, (range(12), order), strict=True):
        decisions = agent.choose_batch(WORLD.contexts[:12])
        for row in rows:
            agent.update(agent.decision(decisions[row].id), WORLD.means[row, 0])
    pd.testing.assert_frame_equal(agents[0].summary(), agents[1].summary())
    pd.testing.assert_frame_equal(agents[0].log, agents[1].log)


@pytest.mark.parametrize("keep_log", [True, False])
def test_a_logit_is_not_misled_when_sales_are_reported_first(keep_log, tmp_path):
    sold = 1.0 * (np.random.default_rng(0).random(400) < special.expit(WORLD.contexts[:400, 0] - 2))
    orderly, agent = bandits.LogisticTS(3, 2), bandits.LogisticTS(3, 2, keep_log=keep_log)
    orderly.update_batch(orderly.choose_batch(WORLD.contexts[:400]), sold)
    decisions = agent.choose_batch(WORLD.contexts[:400])
    agent.update_batch([decisions[row] for row in np.flatnonzero(sold)], sold[sold > 0])
    structural.save(agent, tmp_path / "agent")
    (agent := structural.load(tmp_path / "agent")).choose([0, 0])
    for row in np.flatnonzero(sold == 0):
        agent.update(decisions[row], 0)
    pd.testing.assert_frame_equal(agent.summary(), orderly.summary())
    gaps = bandits.LogisticTS(3, 2).warm_start(orderly.log.sort_values("reward")).summary() - orderly.summary()
    assert (gaps["estimate"].abs() < 0.5 * orderly.summary()["std_error"]).all()


@every_agent
def test_a_saved_agent_continues_exactly(make, tmp_path):
    agent = play(make(seed=3), 0, 30)
    waiting = agent.choose_batch(contexts_for(agent)[:3])
    structural.save(agent, tmp_path / "agent")
    twins = [structural.load(tmp_path / "agent"), pickle.loads(pickle.dumps(agent)), copy.deepcopy(agent)]
    for each in (agent, *twins):
        assert each.pending == waiting
        each.update(waiting[1], 1)
        play(each, 30, 80)
    for twin in twins:
        pd.testing.assert_frame_equal(twin.log, agent.log, check_exact=True)
        pd.testing.assert_frame_equal(twin.summary(), agent.summary(), check_exact=True)


@every_agent
def test_a_state_is_not_changed_by_later_updates(make):
    agent = play(make(), 0, 3)
    before, held = copy.deepcopy(agent.state), agent.state
    agent.core.update(held, contexts_for(agent)[0], 1, 1.0, 0.5)
    play(agent, 3, 6)
    np.testing.assert_equal(held, before)


def test_without_a_log_memory_is_bounded_and_old_decisions_still_count():
    lean, full = bandits.LinUCB(3, 2, keep_log=False), bandits.LinUCB(3, 2)
    for agent in (lean, full):
        oldest = agent.choose([1.0, 2.0])
        play(agent, 0, 1500).update(oldest, 5.0)
    assert len(lean.memory.rows) <= 256
    pd.testing.assert_frame_equal(lean.summary(), full.summary())


def test_threads_may_share_an_agent(tmp_path):
    agent = bandits.LinTS(3, 2)
    with ThreadPoolExecutor(4) as pool:
        work = pool.map(lambda part: play(agent, 200 * part, 200 * part + 200), range(4))
        for _ in range(3):
            structural.save(agent, tmp_path / "agent")
            saved = structural.load(tmp_path / "agent")
            assert saved.state["counts"].sum() == saved.state["totals"][0] == len(saved.log)
        list(work)
    assert agent.log["decision"].tolist() == list(range(800))
    pd.testing.assert_frame_equal(bandits.LinTS(3, 2).warm_start(agent.log).summary(), agent.summary())


def test_named_features_are_read_by_name_and_copied():
    agent, buffer = bandits.LinTS(["$a$", "b"], ["age", "income"]), np.array([1.0, 2.0])
    row = {"income": 2, "other": "text", "age": 1}
    decisions = [agent.choose(x) for x in (buffer, row, pd.Series(row), pd.DataFrame([row]))]
    buffer[:] = 0
    agent.update_batch([*decisions, *agent.choose_batch([row])], np.ones(5))
    assert agent.log[["age", "income"]].to_numpy().tolist() == [[1, 2]] * 5


@every_agent
def test_an_agent_is_a_result(make):
    agent = play(make(), 0, 50)
    np.testing.assert_allclose(
        az.summary(agent.idata, kind="stats")["mean"].astype(float), agent.summary()["estimate"], atol=0.06
    )
    assert "50 rewards" in repr(agent) and agent.diagnostics().ok
    pyplot.close(agent.plot())


@pytest.mark.parametrize("kind", [bandits.LinTS, bandits.LinUCB])
@pytest.mark.parametrize("offset", [0, 1000])
def test_an_offset_in_the_rewards_does_not_stop_learning(kind, offset):
    rewards = offset + np.random.default_rng(0).normal(WORLD.means, 0.1)
    arms = play(kind(3, 2), 0, 600, rewards).log["arm"]
    lost = WORLD.means[:600].max(axis=1, keepdims=True) - WORLD.means[:600]
    assert lost[np.arange(600), arms].mean() < 0.15 * lost.mean()


def test_a_live_agent_warns_of_a_missing_intercept_and_of_tiny_features():
    with pytest.warns(structural.StructuralWarning, match="intercept=True"):
        play(bandits.LinUCB(3, 2, alpha=1), 0, 300, WORLD.rewards + 5)
    agent = bandits.LinTS(3, 2, ridge=1)
    with pytest.warns(structural.StructuralWarning, match="scale of 'x1'"):
        agent.update_batch(agent.choose_batch(WORLD.contexts[:300] * [1, 0.01]), WORLD.rewards[:300, 0])


@pytest.mark.parametrize("name", ["LinTS", "BLUCB", "LogisticTS"])
def test_the_default_prior_follows_the_features_units_and_origin(name):
    past = pd.DataFrame(WORLD.contexts[:150], columns=["x0", "x1"]).assign(arm=np.arange(150) % 3)
    past["reward"] = WORLD.rewards[past.index, past["arm"]]
    found = []
    for units, origins in (([1, 1], 0), ([1e-9, 1e6], [0, 2e9]), ([0.01, 50], [0, 1e4])):
        moved = past.assign(**(past[["x0", "x1"]] * units + origins))
        agent = AGENTS[name]().warm_start(moved[:20]).warm_start(moved[20:])
        pd.testing.assert_frame_equal(AGENTS[name]().warm_start(moved).summary(), agent.summary())
        found.append(agent.predict(moved))
    np.testing.assert_allclose(found[1], found[2], atol=1e-6)
    # A measured unit is not exactly one, so the standardised features get a slightly different prior.
    assert ((found[1] - found[0])["estimate"].abs() < 0.5 * found[0]["std_error"]).all()


PAST = pd.DataFrame({"x0": [1.0, 2], "x1": [0.0, 1], "arm": [0, 1], "reward": [1.0, 0], "propensity": [0.5, 0.5]})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda agent, waiting: agent.choose([1, 2, 3]), "must be 2 numbers"),
        (lambda agent, waiting: agent.choose(), "must be 2 numbers"),
        (lambda agent, waiting: agent.choose([1, np.nan]), "infinite.*'x1'"),
        (lambda agent, waiting: agent.choose([1, "a"]), "only numbers"),
        (lambda agent, waiting: agent.choose_batch([[1, 2], [1e200, 0]]), r"'x0' \(row 1\)"),
        (lambda agent, waiting: agent.choose([1, 2], available=[7]), "arm 7"),
        (lambda agent, waiting: agent.choose([1, 2], available=[]), "no arm"),
        (lambda agent, waiting: agent.choose([1, 2], available=[1, 0, 1]), "True and False"),
        (lambda agent, waiting: agent.update(waiting, np.inf), "finite"),
        (lambda agent, waiting: agent.update(waiting, None), "finite"),
        (lambda agent, waiting: agent.update(dataclasses.replace(waiting, id=0), 1.0), "already"),
        (lambda agent, waiting: agent.update(waiting.arm, 1.0), "Expected the Decision"),
        (lambda agent, waiting: agent.update(dataclasses.replace(waiting, context=np.ones(2)), 1), "not this agent's"),
        (lambda agent, waiting: agent.decision(99), "not made"),
        (lambda agent, waiting: agent.update(dataclasses.replace(waiting, arm=9), 1.0), "not this agent's"),
        (lambda agent, waiting: agent.update(dataclasses.replace(waiting, propensity=0.0), 1.0), "not this agent's"),
        (lambda agent, waiting: agent.update_batch([waiting, waiting], [1, 1]), "twice"),
        (lambda agent, waiting: agent.update_batch([waiting, 0], [1, 1]), "Expected the Decision"),
        (lambda agent, waiting: agent.warm_start(PAST.assign(arm=[0, 5])), "arm 5"),
        (lambda agent, waiting: agent.warm_start(PAST.assign(propensity=[0.5, 0])), "above 0"),
        (lambda agent, waiting: agent.warm_start(PAST.drop(columns="propensity")), "propensity="),
        (lambda agent, waiting: agent.warm_start(PAST.assign(reward=[1, np.nan])), "missing"),
    ],
)
def test_bad_input_leaves_the_agent_unchanged(call, words):
    agent, twin = (play(AGENTS["BLTS"](), 0, 5) for _ in range(2))
    waiting, _ = agent.choose([1, 2]), twin.choose([1, 2])
    with pytest.raises(DataError, match=words):
        call(agent, waiting)
    for each in (agent, twin):
        play(each, 5, 10).update(waiting, 1.0)
    pd.testing.assert_frame_equal(agent.log, twin.log, check_exact=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bandits.LinTS(1, 2), "at least 2"),
        (lambda: bandits.LinTS(["a", "a"], 2), "repeated"),
        (lambda: bandits.LinTS(3, ["reward"]), "other names"),
        (lambda: bandits.LinTS(3, 2, floor=0.5), "at most 0.3333"),
        (lambda: bandits.LinUCB(3, 2, alpha=-1), "alpha="),
        (lambda: bandits.LinUCB(1000, 100_000), "memory"),
        (lambda: bandits.BernoulliTS(3, 2), "LogisticTS"),
        (lambda: play(bandits.BernoulliTS(3), 0, 1, WORLD.means), "0 or 1"),
    ],
)
def test_bad_settings_are_refused(call, words):
    with pytest.raises(DataError, match=words):
        call()
