"""Compiled runs, environments, and agents with a NumPyro model."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn.datasets import load_wine

import structural
from structural import DataError, bandits
from structural.numerics import threads

LINEAR, LOGIT = bandits.LinearEnvironment(3, 3, noise=0.5), bandits.LinearEnvironment(3, 3, binary=True)
CASES = {
    "LinTS": (lambda: bandits.LinTS(3, 3), LINEAR),
    "BLTS": (lambda: bandits.LinTS(3, 3, balanced=True), LINEAR),
    "LinUCB": (lambda: bandits.LinUCB(3, 3), LINEAR),
    "BLUCB": (lambda: bandits.LinUCB(3, 3, balanced=True), LINEAR),
    "LogisticTS": (lambda: bandits.LogisticTS(3, 3), LOGIT),
    "BernoulliTS": (lambda: bandits.BernoulliTS(3), bandits.FixedArms([0.1, 0.2, 0.3])),
    "GaussianTS": (lambda: bandits.GaussianTS(3), bandits.FixedArms([500, 503, 506], noise=10)),
}
PRICES = np.array([3, 4, 5, 6, 7, 8])


def replay(agent, log, batch=1):
    """Each decision's probabilities in a live agent that has seen the same earlier batches."""
    found = []
    for start in range(0, len(log), batch):
        found.append(agent.probabilities(log[start : start + batch]).to_numpy())
        agent.choose_batch(log[start : start + batch])
        agent.warm_start(log[start : start + batch])
    return np.concatenate(found)


@pytest.mark.parametrize(("make", "environment"), CASES.values(), ids=CASES)
def test_regret_flattens_and_the_live_agent_agrees(make, environment):
    agent = make()
    regret = bandits.simulate(agent, environment, steps=4000, runs=10, keep_logs=True)
    early = regret.curves[0, :, 20].mean() / regret.steps[20]
    assert regret.summary()["late"].item() < early / 5
    log = regret.log(run=3)[:40]
    np.testing.assert_allclose(replay(agent, log), log.filter(like="propensity["), atol=1e-6)


def test_tiny_features_cost_no_regret_and_the_live_agent_agrees():
    class Tiny(bandits.LinearEnvironment):
        def draw(self, rng, count):
            contexts, *rest = super().draw(rng, count)
            return contexts * [1e-6, 1e-3, 1e4], *rest

    agent, options = bandits.LinTS(3, 3), {"steps": 1000, "runs": 10, "keep_logs": True}
    usual, tiny = (bandits.simulate(agent, world, **options) for world in (LINEAR, Tiny(3, 3, noise=0.5)))
    assert tiny.estimate < 1.25 * usual.estimate
    log = tiny.log()[:36]
    np.testing.assert_allclose(replay(agent, log), log.filter(like="propensity["), atol=1e-6)


def test_sampling_without_propensities_has_their_frequencies():
    rng, agent = np.random.default_rng(0), bandits.LinTS(3, 3, floor=0.1)
    decisions = agent.choose_batch(rng.normal(size=(20, 3)))
    agent.update_batch(decisions, rng.normal([decision.arm for decision in decisions]))
    arms = agent.core.sample(agent.state, np.full((40_000, 3), 0.5), rng.random(40_000), rng.normal(size=(40_000, 3)))
    np.testing.assert_allclose(np.bincount(arms) / len(arms), agent.probabilities([[0.5] * 3]).iloc[0], atol=0.008)


def test_rewards_wait_for_the_end_of_a_batch():
    log = bandits.simulate(bandits.LinTS(3, 3), LINEAR, steps=1100, runs=2, batch=300, keep_logs=True).log()
    np.testing.assert_allclose(replay(bandits.LinTS(3, 3), log, 300), log.filter(like="propensity["), atol=1e-9)


def test_regret_is_what_the_log_lost_and_repeats_on_one_thread(monkeypatch, tmp_path):
    agents = {"$ts$": bandits.LinTS(3, 3), "_ucb": bandits.LinUCB(3, 3)}
    regret = bandits.simulate(agents, LINEAR, steps=1500, runs=4, keep_logs=True, seed=5)
    log = regret.log("_ucb", 2)
    means = log[["x0", "x1", "x2"]].to_numpy() @ LINEAR.coefficients.T
    lost = np.append(0, np.cumsum(means.max(axis=1) - means[np.arange(1500), log["arm"]]))
    np.testing.assert_allclose(regret.curves[1, 2], lost[regret.steps], atol=1e-9)
    gaps = regret.curves[0, :, -1] - regret.curves[1, :, -1]
    assert regret.contrast({"$ts$": 1, "_ucb": -1}).std_error == pytest.approx(gaps.std(ddof=1) / 2)

    monkeypatch.setattr(threads, "_pool", lambda process: threads.ThreadPoolExecutor(1))
    structural.save(bandits.simulate(agents, LINEAR, steps=1500, runs=4, keep_logs=True, seed=5), tmp_path / "again")
    again = structural.load(tmp_path / "again")
    pd.testing.assert_frame_equal(again.log("_ucb", 2), log, check_exact=True)
    assert again.idata["posterior"]["regret"].shape == (1, 4, 2, 201)
    figure = again.plot()
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [r"\$ts\$", "_ucb"]
    pyplot.close(figure)


def test_a_classification_run_meets_each_row_once():
    table = load_wine(as_frame=True).frame.assign(kind=lambda rows: np.where(rows["ash"] > 2.3, "high", "low"))
    environment = bandits.ClassificationEnvironment(table, "target")
    regret = bandits.simulate(bandits.LinUCB(environment.arms, environment.features), environment, keep_logs=True)
    log = regret.log()
    np.testing.assert_allclose(
        np.sort(log["x1"]), np.sort(table["alcohol"] - table["alcohol"].mean()) / table["alcohol"].std(ddof=0)
    )
    assert regret.curves[0, 0, -1] == (log["reward"] == 0).sum()
    assert regret.estimate < 0.25 * len(table)


def test_what_does_not_fit_is_refused():
    class Broken(bandits.Environment):
        arms, features = 3, 3

        def draw(self, rng, count):
            return LINEAR.draw(rng, count)._replace(means=np.zeros((count, 2)))

    for agent, environment, words in [
        (bandits.LinTS(3, 2), LINEAR, "does not fit"),
        (bandits.LogisticTS(3, 3), LINEAR, "0 or 1"),
        (bandits.LinTS(3, 3), Broken(), "means must be"),
    ]:
        with pytest.raises(DataError, match=words):
            bandits.simulate(agent, environment)
    with pytest.raises(DataError, match="memory"):
        bandits.simulate(bandits.LinTS(3, 3), LINEAR, steps=10**12, keep_logs=True)


def regression(context, arm, reward):
    slopes = numpyro.sample("slopes", dist.Normal(1, 0.2).expand([2]))
    with numpyro.plate("rows", len(arm)):
        numpyro.sample("reward", dist.Normal(slopes[arm] * context[:, 0], 3), obs=reward)


def demand(context, price, profit):
    utility = numpyro.sample("appeal", dist.Normal(0, 3)) - numpyro.sample("slope", dist.LogNormal(-1, 1)) * price
    numpyro.sample("bought", dist.Bernoulli(logits=utility), obs=profit > 0)
    numpyro.deterministic("expected_reward", (price - 2) * jax.nn.sigmoid(utility))


class Shop(bandits.Environment):
    arms = tuple(PRICES)

    def draw(self, rng, count):
        chances = np.tile(1 / (1 + np.exp(0.6 * PRICES - 3)), (count, 1))
        bought = rng.random((count, 1)) < chances
        return bandits.Rounds(np.empty((count, 0)), (PRICES - 2) * chances, (PRICES - 2) * bought)


def test_a_model_agent_finds_the_conjugate_posterior_and_continues_once_loaded(tmp_path):
    rng = np.random.default_rng(0)
    past = pd.DataFrame({"x0": rng.normal(size=700), "arm": rng.choice(["a", "b"], 700)})
    past["reward"] = rng.normal(past["x0"] * np.where(past["arm"] == "a", 2, 0), 3)
    agent = bandits.ModelTS(["a", "b"], 1, model=regression, growth=0, draws=1000).warm_start(past)
    sums = past.assign(xx=past["x0"] ** 2 / 9, xy=past["x0"] * past["reward"] / 9).groupby("arm").sum()
    np.testing.assert_allclose(agent.summary()["estimate"], (25 + sums["xy"]) / (25 + sums["xx"]), atol=0.02)
    np.testing.assert_allclose(agent.summary()["std_error"], (25 + sums["xx"]) ** -0.5, rtol=0.12)
    assert agent.diagnostics().ok and agent.idata["posterior"]["slopes"].shape == (2, 500, 2)

    waiting = agent.choose([0.5])
    structural.save(agent, tmp_path / "agent")
    with pytest.raises(DataError, match="model="):
        structural.load(tmp_path / "agent").choose([1.0])
    with pytest.raises(DataError, match="not the agent's own"):
        structural.load(tmp_path / "agent", model=lambda context, arm, reward: demand(context, arm, reward))
    twin = structural.load(tmp_path / "agent", model=regression)
    for each in (agent, twin):
        each.update(waiting, 1.0)
        for x in past["x0"][:30]:
            each.update(each.choose([x]), x)
    assert agent.state["fitted"] == 725
    pd.testing.assert_frame_equal(twin.log, agent.log, check_exact=True)
    pd.testing.assert_frame_equal(twin.summary(), agent.summary(), check_exact=True)


def test_a_logit_demand_model_learns_the_best_prices():
    regret = bandits.simulate(bandits.ModelTS(PRICES, model=demand), Shop(), steps=2000, runs=4, keep_logs=True)
    assert regret.summary()["late"].item() < regret.curves[0, :, 10].mean() / regret.steps[10] / 4
    assert regret.log()["arm"][-500:].isin([5, 6]).mean() > 0.9


def test_unusable_models_and_rewards_are_refused():
    def silent(context, price, profit):
        numpyro.sample("bought", dist.Bernoulli(logits=numpyro.sample("a", dist.Normal()) - price), obs=profit > 0)

    def by_row(context, arm, reward):
        numpyro.sample("y", dist.Normal(numpyro.sample("own", dist.Normal().expand(arm.shape))), obs=reward)

    def counts(context, arm, reward):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential().expand([2]))[arm]), obs=reward)

    for model, words in ((silent, "expected_reward"), (by_row, "'own' have a value for each row")):
        with pytest.raises(DataError, match=words):
            bandits.ModelTS(2, model=model)
    agent = bandits.ModelTS(2, model=counts)
    decision = agent.choose()
    with pytest.raises(DataError, match="no probability"):
        agent.update(decision, -1)
    agent.update(decision, 3)
    assert agent.log["reward"].tolist() == [3]
