"""Agents that learn which action to take while taking it, and simulations of their regret."""

from structural.bandits.agent import Agent
from structural.bandits.agents import BernoulliTS, GaussianTS, LinTS, LinUCB, LogisticTS
from structural.bandits.decision import Decision
from structural.bandits.environments import (
    ClassificationEnvironment,
    Environment,
    FixedArms,
    LinearEnvironment,
    MisspecifiedEnvironment,
    Rounds,
)
from structural.bandits.model_agent import ModelTS
from structural.bandits.regret import Regret
from structural.bandits.simulation import simulate

__all__ = [
    "Agent",
    "BernoulliTS",
    "ClassificationEnvironment",
    "Decision",
    "Environment",
    "FixedArms",
    "GaussianTS",
    "LinTS",
    "LinUCB",
    "LinearEnvironment",
    "LogisticTS",
    "MisspecifiedEnvironment",
    "ModelTS",
    "Regret",
    "Rounds",
    "simulate",
]
