"""Each user's own tastes given their history, and the likelihood of each case."""

from typing import Any

import numpy as np

from structural.choice.hierarchy import ChoiceHierarchy, Panel
from structural.choice.layout import Layout
from structural.choice.problem import Problem
from structural.choice.program import choice_distribution
from structural.inference.hierarchical import sample_users
from structural.numerics.batches import map_draws
from structural.numerics.memory import require_memory


def user_draws(problem: Problem, vectors: np.ndarray, seed: int, progress: bool) -> np.ndarray:
    """`normals[draw, taste, user]`, one for each draw of the parameters."""
    layout = problem.specification.layout
    rows, columns = layout.random.entries
    # A spread estimated at exactly zero has no density to sample from; a millionth of its range changes nothing.
    diagonal = layout.size - rows.size + np.flatnonzero(rows == columns)
    vectors = vectors.copy()
    spreads: np.ndarray = vectors[:, diagonal]
    floor: np.ndarray = 1e-6 * abs(spreads).max(axis=0) + 1e-30
    vectors[:, diagonal] = np.where(abs(spreads) < floor, floor, spreads)
    return sample_users(
        ChoiceHierarchy(layout), Panel.of(layout, problem.strips, problem.demographics), vectors, seed, progress
    )


def case_log_likelihood(problem: Problem, vectors: np.ndarray, seed: int, progress: bool) -> np.ndarray:
    """`[draw, case]`, weighted. Random tastes are the user's own, so leaving one out predicts their next choice."""
    layout, cases = problem.specification.layout, len(problem.data.cases)
    what = f"The log-likelihood of {cases:,} cases under {len(vectors):,} draws"
    require_memory(2 * len(vectors) * cases, what, "Fit with fewer draws=.")
    normals = None if layout.tastes is None else user_draws(problem, vectors, seed, progress)
    return map_draws(
        _log_likelihood, layout, (vectors, normals), (problem.cases, problem.user_of_case), progress=progress
    )


def _log_likelihood(layout: Layout, draw: tuple[Any, Any], arrays: tuple[Any, Any]) -> Any:
    cases, user_of_case = arrays
    return cases.weight * choice_distribution(layout, draw[0], cases, draw[1], user_of_case).log_probabilities[0]
