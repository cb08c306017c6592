"""Steps a second with 10 arms and 20 features, beside mabwiser and Vowpal Wabbit.

python benchmarks/bandits_speed.py PYTHON_WITH_PEERS   # the comparison
python benchmarks/bandits_speed.py PYTHON_WITH_PEERS turns   # the closest races, in many short turns
python benchmarks/bandits_speed.py shapes              # other sizes, and the other public calls
python benchmarks/bandits_speed.py long                # ten million updates
"""

import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import in_fresh_process, measure

ARMS, FEATURES = 10, 20
LIVE_STEPS, MABWISER_STEPS, SIMULATED_STEPS, RUNS = 10_000, 600, 20_000, 100


def world(steps: int, arms: int = ARMS, features: int = FEATURES) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(features, arms)) / np.sqrt(features)
    contexts = rng.normal(size=(steps, features))
    return contexts, contexts @ coefficients + rng.normal(size=(steps, 1))


def play(agent: Any, contexts: np.ndarray, rewards: np.ndarray) -> None:
    for context, row in zip(contexts, rewards, strict=True):
        decision = agent.choose(context)
        agent.update(decision, row[decision.arm])


def ours(mode: str, name: str, runs: int = RUNS) -> tuple[int, Callable[[], None]]:
    from structural import bandits

    def agent() -> Any:
        kind = bandits.LinTS if "TS" in name else bandits.LinUCB
        return kind(ARMS, FEATURES, balanced=name.startswith("B"), **({"alpha": 1.0} if name.endswith("=1") else {}))

    if mode == "live":
        rounds = world(LIVE_STEPS)
        return LIVE_STEPS, lambda: play(agent(), *rounds)

    def simulate() -> None:
        bandits.simulate(agent(), bandits.LinearEnvironment(), steps=SIMULATED_STEPS, runs=runs, progress=False)

    return SIMULATED_STEPS * runs, simulate


def mabwiser(name: str) -> tuple[int, Callable[[], None]]:
    from mabwiser.mab import MAB, LearningPolicy

    contexts, rewards = world(MABWISER_STEPS)

    def run() -> None:
        agent = MAB(list(range(ARMS)), getattr(LearningPolicy, name)(alpha=1.0))
        agent.fit(list(range(ARMS)), np.diag(rewards), contexts[:ARMS])
        for context, row in zip(contexts[:, None], rewards, strict=True):
            arm = agent.predict(context)
            agent.partial_fit([arm], [row[arm]], context)

    return MABWISER_STEPS, run


def vowpal_wabbit() -> tuple[int, Callable[[], None]]:
    """Its quickest contextual learner, epsilon-greedy. It takes text, which is made from the arrays."""
    from vowpalwabbit import Workspace

    contexts, rewards = world(LIVE_STEPS)
    template = "| " + " ".join(f"x{k}:%.5f" for k in range(FEATURES))
    uniforms = np.random.default_rng(1).random(LIVE_STEPS).tolist()

    def run() -> None:
        agent = Workspace(f"--cb_explore {ARMS} --epsilon 0.05 --quiet")
        lines = (template % tuple(context.tolist()) for context in contexts)
        for line, row, uniform in zip(lines, rewards.tolist(), uniforms, strict=True):
            chances, arm = agent.predict(line), 0
            while (uniform := uniform - chances[arm]) > 0 and arm < ARMS - 1:
                arm += 1
            agent.learn(f"{arm + 1}:{-row[arm]:.5f}:{chances[arm]:.5f} {line}")

    return LIVE_STEPS, run


def compare(peers: str) -> None:
    """The machine's speed drifts, so each job is set against Vowpal Wabbit's rate just before and just after it."""

    def rates(*job: str) -> dict[str, float]:
        python = peers if job[0] in ("vw", "mabwiser") else sys.executable
        found = in_fresh_process(__file__, "job", *job, python=python)
        return {key: found["steps"] / found[key] for key in ("first", "repeat")} | {"peak GB": found["peak_gb"]}

    jobs = 3 * [("live", "LinUCB"), ("simulated", "LinUCB"), ("simulated", "LinTS")]
    jobs += [("live", name) for name in ("LinUCB=1", "BLUCB", "LinTS", "BLTS")]
    jobs += [("simulated", "BLUCB"), ("simulated", "BLTS"), ("mabwiser", "LinUCB"), ("mabwiser", "LinTS")]
    peer, results = [rates("vw")], {}
    for job in jobs:
        own = rates(*job)
        peer.append(rates("vw"))
        own["against vw"] = own["repeat"] / statistics.mean(run["repeat"] for run in peer[-2:])
        results.setdefault(job, []).append(own)
        print(*job, {key: round(value, 2) for key, value in own.items()}, flush=True)
    for job, runs in (results | {("vw",): peer}).items():
        print("median", *job, {key: round(statistics.median(run[key] for run in runs), 2) for key in runs[0]})


def seconds(run: Callable[[], None]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def turns(peers: str) -> None:
    """Both contestants stay loaded and alternate, so that a pair of timings meets the same state of the machine."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([peers, __file__, "serve"], **pipes) as peer:

        def peers_step() -> float:
            print(file=peer.stdin, flush=True)
            return float(peer.stdout.readline()) / LIVE_STEPS

        for job, pairs in ((("live", "LinUCB"), 12), (("simulated", "LinUCB"), 5), (("simulated", "LinTS"), 5)):
            steps, run = ours(*job, runs=20)
            run()
            ratios = np.array([peers_step() / (seconds(run) / steps) for _ in range(pairs)])
            print(*job, "against vw, quartiles:", np.quantile(ratios, [0.25, 0.5, 0.75]).round(2), flush=True)


def timed(name: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    began = time.perf_counter()
    result = call(*arguments, **options)
    print(f"{name}: {time.perf_counter() - began:.3f} s", flush=True)
    return result


def shapes() -> None:
    from structural import bandits, causal, policy

    for arms, features in ((2, 2), (100, 20), (10, 200), (1000, 10)):
        contexts, rewards = world(1000, arms, features)
        for kind in (bandits.LinUCB, bandits.LinTS, bandits.LogisticTS):
            timed(
                f"1,000 steps of {kind.__name__}({arms}, {features})", play, kind(arms, features), contexts, rewards > 0
            )
    timed("1,000 steps of BernoulliTS(10)", play, bandits.BernoulliTS(10), np.empty((1000, 0)), world(1000)[1] > 0)
    agent, (contexts, rewards) = bandits.LinTS(ARMS, FEATURES, floor=0.02), world(500_000)
    decisions = timed("choose_batch, 500,000 rows", agent.choose_batch, contexts)
    timed("update_batch", agent.update_batch, decisions, rewards[np.arange(500_000), [d.arm for d in decisions]])
    timed("warm_start", bandits.LinTS(ARMS, FEATURES).warm_start, log := timed("log", getattr, agent, "log"))
    timed("evaluate, adaptive", policy.evaluate, log, 0)
    timed("arm_values", policy.arm_values, log)
    timed("aipw", causal.aipw, log, outcome="reward", treatment="arm", covariates=[f"x{k}" for k in range(FEATURES)])


def long() -> None:
    """Correlated features of unequal scale, against least squares from sums kept in extended precision."""
    import pandas as pd

    from structural import bandits

    new = bandits.LinTS(ARMS, FEATURES, noise=1.0, ridge=1.0, intercept=False, keep_log=False)
    rng, agent = np.random.default_rng(0), copy.deepcopy(new)
    mixing = (np.eye(FEATURES) + 1) * np.geomspace(0.01, 100, FEATURES)
    sums = np.zeros((ARMS, FEATURES + 1, FEATURES + 1), np.longdouble) + np.eye(FEATURES + 1)
    for _ in range(50):
        contexts, arms = rng.normal(size=(200_000, FEATURES)) @ mixing, rng.integers(ARMS, size=200_000)
        rows = np.c_[contexts, contexts[:, :ARMS][np.arange(200_000), arms] + rng.normal(size=200_000)]
        agent.warm_start(pd.DataFrame(rows, columns=[*agent.layout.names, "reward"]).assign(arm=arms))
        sums += [rows[arms == arm].T @ rows[arms == arm] for arm in range(ARMS)]
    covariance = np.linalg.inv(sums[:, :-1, :-1].astype(float))
    mean, errors = covariance @ sums[:, :-1, -1:].astype(float), np.sqrt(np.diagonal(covariance, 0, 1, 2)).ravel()
    summary = agent.summary()
    print(f"largest error of a mean: {np.abs((summary['estimate'] - mean.ravel()) / errors).max():.1g} posterior sd")
    print(f"largest relative error of a posterior sd: {np.abs(summary['std_error'] / errors - 1).max():.1g}")
    rounds = world(2000)
    for _ in range(4):
        timed("2,000 live steps of a new agent", play, new, *rounds)
        timed("2,000 live steps after 10,000,000 updates", play, agent, *rounds)


if __name__ == "__main__":
    if sys.argv[1] == "job":
        peer = {"vw": vowpal_wabbit, "mabwiser": mabwiser}.get(sys.argv[2])
        steps, run = peer(*sys.argv[3:]) if peer else ours(*sys.argv[2:])
        measure(lambda: run() or {"steps": steps})
    elif sys.argv[1] == "serve":
        run = vowpal_wabbit()[1]
        for _ in sys.stdin:
            print(seconds(run), flush=True)
    elif sys.argv[2:] == ["turns"]:
        turns(sys.argv[1])
    else:
        {"shapes": shapes, "long": long}.get(sys.argv[1], lambda: compare(sys.argv[1]))()
