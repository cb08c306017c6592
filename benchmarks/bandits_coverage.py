"""How often 95% intervals from a bandit's log cover the truth.

python benchmarks/bandits_coverage.py [RUNS] [START_OF_THE_DESIGNS_NAMES]
"""

import sys
import warnings

import numpy as np
from scipy import stats

from structural import StructuralWarning, bandits, policy

STEPS = 2000


class Curved(bandits.Environment):
    """Rewards that neither the agent's model nor the evaluation's fits. The arms are worth 0.4, 0.2 and 0."""

    arms, features = 3, 2

    def draw(self, rng: np.random.Generator, count: int) -> bandits.Rounds:
        x = rng.standard_normal((count, 2))
        means = [0.4, 0.2, 0] + x @ [[0.3, 0.5, 0], [0, 0.2, -0.3]] + (x[:, :1] ** 2 - 1) * [0.3, 0, -0.3]
        return bandits.Rounds(x, means, means + rng.standard_normal((count, 1)))


class Kinked(bandits.Environment):
    """Where the agent stops playing the first arm, it is far worse than a line predicts."""

    arms, features = 3, 1
    worth = (stats.norm.pdf(0) - 3 * (stats.norm.pdf(0.5) - 0.5 * stats.norm.sf(0.5)), 0.2, 0.1)

    def draw(self, rng: np.random.Generator, count: int) -> bandits.Rounds:
        x = rng.standard_normal((count, 1))
        means = [0, 0.2, 0.1] + (np.maximum(x, 0) + 3 * np.minimum(x + 0.5, 0)) * [1, 0, 0]
        return bandits.Rounds(x, means, means + 0.3 * rng.standard_normal((count, 1)))


class Revenue(bandits.Environment):
    """One visitor in ten buys, and baskets are lognormal. The arms are worth 20, 25 and 30."""

    arms = 3

    def draw(self, rng: np.random.Generator, count: int) -> bandits.Rounds:
        means, luck = np.tile([20.0, 25, 30], (count, 1)), 10 * (rng.random((count, 1)) < 0.1)
        return bandits.Rounds(np.empty((count, 0)), means, means * luck * rng.lognormal(-0.5, 1, (count, 1)))


def designs() -> dict[str, tuple[bandits.Agent, bandits.Environment, list[float], int]]:
    normal = {"equal": [1, 1, 1], "close": [0.9, 1, 1.1], "far apart": [0.5, 1, 1.5]}
    found = {f"Normal, {name}": (bandits.GaussianTS(3), bandits.FixedArms(m, 1.0), m, 1) for name, m in normal.items()}
    found["Normal, close, batches of 200"] = (*found["Normal, close"][:3], 200)
    found["Clicks"] = bandits.BernoulliTS(3), bandits.FixedArms(rates := [0.10, 0.12, 0.15]), rates, 1
    found["Rare clicks"] = bandits.BernoulliTS(3), bandits.FixedArms(rates := [0.01, 0.02, 0.04]), rates, 100
    found["Revenue"] = bandits.GaussianTS(3), Revenue(), [20, 25, 30], 25
    found["Contextual, LinTS"] = bandits.LinTS(3, 2), Curved(), [0.4, 0.2, 0], 1
    found["Contextual, LinUCB, floor 0.05"] = (
        bandits.LinUCB(3, 2, floor=0.05),
        *found["Contextual, LinTS"][1:],
    )
    found["Contextual, kinked"] = bandits.LinTS(3, 1), Kinked(), list(Kinked.worth), 1
    return found


def main(runs: int, prefix: str) -> None:
    warnings.simplefilter("ignore", StructuralWarning)
    print("design: adaptive coverage of each arm, and of the last less the first | plain means")
    for name, (agent, environment, truth, batch) in designs().items():
        if not name.startswith(prefix):
            continue
        result = bandits.simulate(agent, environment, steps=STEPS, runs=runs, batch=batch, keep_logs=True, seed=1)
        adaptive, plain, wanted = [], [], np.append(truth, truth[2] - truth[0])
        for run in range(runs):
            values = policy.arm_values(log := result.log(run=run))
            lower, upper = np.hstack([values.interval(), values.contrast({2: 1, 0: -1}).interval()])
            seen = log.groupby("arm")["reward"]
            adaptive.append((lower <= wanted) & (wanted <= upper))
            plain.append((seen.mean() - truth).abs() <= 1.96 * seen.sem())
        print(
            f"{name}: {100 * np.mean(adaptive, axis=0).round(3)} | {100 * np.mean(plain, axis=0).round(3)}", flush=True
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, "".join(sys.argv[2:]))
