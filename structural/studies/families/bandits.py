"""What a simulation of bandits, or a study of a log of decisions, may name."""

from typing import Any

from structural import bandits, policy
from structural.studies.family import Family
from structural.studies.options import as_table, build

_AGENTS = (bandits.LinTS, bandits.LinUCB, bandits.LogisticTS, bandits.BernoulliTS, bandits.GaussianTS)


def simulate(
    environment: bandits.Environment,
    agents: Any,
    steps: int | None = None,
    runs: int = 20,
    batch: int = 1,
    seed: int = 0,
) -> bandits.Regret:
    """`bandits.simulate`, with each agent as a table of options. The environment gives arms and features."""
    sizes = {"arms": environment.arms, "features": environment.features}
    tables = {name: as_table(agent, f"The agent {name!r}") for name, agent in as_table(agents, "agents").items()}
    built = {name: build(_AGENTS, sizes | options, f"the agent {name!r}") for name, options in tables.items()}
    return bandits.simulate(built, environment, steps=steps, runs=runs, batch=batch, seed=seed)


SIMULATIONS = Family(
    estimators=(simulate,),
    layouts={
        "classification": bandits.ClassificationEnvironment,
        "linear": bandits.LinearEnvironment,
        "misspecified": bandits.MisspecifiedEnvironment,
        "fixed": bandits.FixedArms,
    },
)
LOGS = Family(estimators=(policy.evaluate, policy.arm_values))
