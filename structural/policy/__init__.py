"""Policies learned from data, and their value."""

from structural.policy.evaluation import PolicyValue, action_scores, arm_values, evaluate
from structural.policy.fits import PolicyTreeFit
from structural.policy.learned import LearnedPolicy
from structural.policy.learning import from_forest, learn
from structural.policy.trees import PolicyTree

__all__ = [
    "LearnedPolicy",
    "PolicyTree",
    "PolicyTreeFit",
    "PolicyValue",
    "action_scores",
    "arm_values",
    "evaluate",
    "from_forest",
    "learn",
]
